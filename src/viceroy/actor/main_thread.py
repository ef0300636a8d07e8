"""A proc's main thread, which is kept free for scripts: only there does Python run signal handlers."""

from __future__ import annotations

import contextvars
import functools
import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from viceroy._core import Message

from . import runtime
from ._frames import call_in, frames_under, handles_message
from ._runner import runners

if TYPE_CHECKING:
    from concurrent.futures import Future

R = TypeVar("R")
P = ParamSpec("P")

# At most one for each actor, which waits for it. None ends the proc.
_tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
_busy = threading.Lock()


def serve(root: Callable[[], None]) -> None:
    """Runs `root` on another thread, and tasks on the main thread, until `root` has returned."""

    def run_root() -> None:
        try:
            root()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        if not _busy.acquire(blocking=False):  # The script has had its time to end.
            os._exit(0)
        _tasks.put(None)

    threading.Thread(target=run_root, name="viceroy-root", daemon=True).start()
    while task := _tasks.get():
        if _busy.acquire(blocking=False):
            task()
        del task


@handles_message
def carry_out(
    function: Callable[[], Any], outcome: Future[Any], caller: int, message: Message | None
) -> None:
    """Runs an actor's task on the main thread.

    Meanwhile that thread stands for the actor, so that the debugger and the inspector find it, and its call
    in `message`.
    """
    if runner := runners.pop(caller, None):
        runners[threading.get_ident()] = runner
    try:
        finish = functools.partial(outcome.set_result, function())
    except BaseException as error:
        finish = functools.partial(outcome.set_exception, error)
    if runtime.is_client():  # The script has forked, and this is its child, where no actor waits.
        os._exit(finish.func == outcome.set_exception)
    if runner:
        runners[caller] = runners.pop(threading.get_ident())
    _busy.release()
    finish()


def on_main_thread(function: Callable[P, R]) -> Callable[P, R]:
    """Makes calls of the function take turns on a proc's main thread. In a client it changes nothing."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if runtime.is_client() or threading.current_thread() is threading.main_thread():
            return function(*args, **kwargs)
        from concurrent.futures import Future

        outcome = Future[R]()
        call = functools.partial(contextvars.copy_context().run, function, *args, **kwargs)
        message = call_in(frames_under(sys._getframe()))
        _tasks.put(functools.partial(carry_out, call, outcome, threading.get_ident(), message))
        return outcome.result()

    return wrapper
