"""`breakpoint()` in an actor: a pdb whose terminal is the program's debug controller."""

from __future__ import annotations

import bdb
import collections
import functools
import io
import pdb
import socket
import sys
import threading
from types import FrameType
from typing import Any

from viceroy import _core
from viceroy._base.text import say
from viceroy._core import Message

from .. import _async_runner, _runner, main_thread, tracing
from .._context import context
from .._errors import ActorError, SupervisionError, format_error
from .._frames import HANDLERS, call_in, frames_under
from ..futures import Future
from . import debug_controller
from .controller import DebugSessionInfo

_RUNNERS = (_runner.__name__, _async_runner.__name__, main_thread.__name__, tracing.__name__)


def _result(future: Future[Any]) -> Any:
    future.wait()  # An async actor's loop is meant to stand still.
    return future.get()


class _Session(pdb.Pdb):
    """It lasts until the thread is let go, or until the call that it began in has ended."""

    def __init__(self, frames: list[FrameType]) -> None:
        self._output = io.StringIO()
        keyboard: Any = self
        super().__init__(stdin=keyboard, stdout=self._output, nosigint=True, readrc=False)
        self.prompt = ""
        self._instance = context().actor_instance
        self._key = self._instance.proc_id, threading.get_ident()
        self._runner = _runner.runners.get(threading.get_ident())
        self._handler = next((frame for frame in frames if frame.f_code in HANDLERS), None)
        self._controller: Any = None
        self._over = False

    def _tell(self, endpoint: str, *arguments: object) -> str | None:
        """Passes on what pdb has printed. None if the controller has gone, as after a takeover."""
        output = self._output.getvalue()
        self._forget_output()
        try:
            if self._controller is None:
                self._controller = debug_controller()
            call = getattr(self._controller, endpoint).call_one(self._key, output, *arguments)
            return str(_result(call))
        except (SupervisionError, ActorError):
            return None

    def _forget_output(self) -> None:
        self._output.seek(0)
        self._output.truncate()

    def readline(self) -> str:
        instance, (frame, line) = self._instance, self.stack[self.curindex]
        place = socket.gethostname(), frame.f_code.co_qualname, line, frame.f_code.co_filename
        info = DebugSessionInfo(instance.name.rstrip("."), instance.rank.rank, dict(instance.rank), *place)
        if (command := self._tell("stopped", info, instance.proc)) is None:
            say(f"{info} goes on, because the program's client has gone")
            self.clear_all_breaks()
        return "continue\n" if command is None else command + "\n"

    def do_clear(self, arg: str) -> bool | None:
        if arg:
            return super().do_clear(arg)
        self.clear_all_breaks()  # Pdb would ask first, on this process's own input.
        return None

    do_cl = do_clear

    def end(self) -> None:
        if not self._over:
            self._over = True
            self.clear_all_breaks()
            self.set_continue()
            self._tell("ended")

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        if self._over or (frame and frame.f_globals.get("__name__") in _RUNNERS):  # It has left the endpoint.
            self._forget_output()
            return self.end()
        _core.count_debugged(1)
        if self._runner:
            self._runner.paused = True
        try:
            super().interaction(frame, traceback)
        finally:
            _core.count_debugged(-1)
            if self._runner:
                self._runner.paused = False
        if sys.gettrace() is None:
            self.end()

    def dispatch_return(self, frame: FrameType, arg: Any) -> Any:
        if frame is self._handler:
            # A coroutine's frame also returns at each `await`, and its call is then still listed.
            port = frame.f_locals["message"].port
            if port not in getattr(self._runner, "_running", ()):
                return self.end()
        return super().dispatch_return(frame, arg)


def stop_at(frame: FrameType, header: str | None) -> None:
    """Starts a pdb in that frame, and tells the program's debug controller."""
    frames = frames_under(frame)
    if (call := call_in(frames)) and (runner := _runner.runners.get(threading.get_ident())):
        runner.debugged = runner.debugged or collections.deque(maxlen=1024)
        runner.debugged.append(call.popped)
        runner.post_mortem = functools.partial(_post_mortem, runner)
    session = _Session(frames)
    if header is not None:
        session.message(header)
    session.set_trace(frame)


def _post_mortem(runner: _runner.Runner, call: Message, error: BaseException) -> None:
    """Opens the debugger on a call that has raised, if that call had met a breakpoint."""
    if call.popped not in (runner.debugged or ()) or not isinstance(error, Exception):
        return
    if not isinstance(error, bdb.BdbQuit):
        sys.settrace(None)
        session = _Session([])
        session.message(f"Post-mortem of:\n{format_error(error).rstrip()}")
        session.reset()
        session.interaction(
            None, error.__traceback__ and (error.__traceback__.tb_next or error.__traceback__)
        )
