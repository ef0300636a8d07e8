"""The root of a process: starts its actors, and hears of the faults that no actor owns."""

from __future__ import annotations

import contextlib
import logging
import marshal
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from viceroy import _core
from viceroy._base.text import say
from viceroy._core import Cause, Kind, Message, Queue, Route

from . import _saving, config, runtime
from ._channel import UndeliverableMessageEnvelope
from ._context import Context, Creator, Instance, current
from ._debug.hook import breakpoint_hook
from ._errors import ActorError, MeshFailure, format_error, printable
from ._launch import Surroundings
from ._ownership import any_answers, failure_of, procs_to_await, stop_owned
from ._pickling import NOTHING, pack
from ._procs import ProcMesh
from ._recovery import restart
from ._runner import Runner, SyncRunner, runners
from ._shape import Point

_POLL_SECONDS = 0.1
_QUIET_SECONDS = 10.0


class Root:
    def __init__(self, context: Context, on_fault: Callable[[MeshFailure], None]) -> None:
        self.context, self._on_fault = context, on_fault
        self._instance = context.actor_instance
        self._threads: dict[int, threading.Thread] = {}
        self._deferred: list[Message] | None = None  # While the bootstrap runs.
        self._broken: BaseException | None = None

    def bootstrap(self, function: Callable[[], None]) -> None:
        """Holds back other processes' requests until `function` has run. It may itself spawn actors here."""

        def run() -> None:
            current.set(self.context)
            try:
                function()
            except BaseException as error:
                self._broken = error
            self._instance._mailbox.push_urgent(Kind.VALUE, "")

        self._deferred = []
        threading.Thread(target=run, name="bootstrap", daemon=True).start()

    def serve(self) -> Message:
        """Returns the request to stop."""
        here = self._instance.proc._address()
        while True:
            batch = [self._instance._mailbox.next(False)]
            if self._deferred is not None:
                if batch[0].kind is Kind.VALUE:
                    batch, self._deferred = self._deferred, None
                elif batch[0].sender != here:
                    self._deferred += batch
                    continue
            while batch:
                if batch[0].kind is Kind.STOP:
                    return batch[0]
                self._handle(batch.pop(0))

    def _handle(self, message: Message) -> None:
        if message.kind is Kind.CALL and self._broken is not None:
            message.reply_error(pack(ActorError(self._broken, "The proc's bootstrap failed.")))
        elif message.kind is Kind.CALL:
            message.reply(NOTHING)
        elif message.kind is Kind.SPAWN and self._broken is not None:
            text = printable(f"its proc's bootstrap raised {self._broken!r}")
            Queue.of_actor(message.actor).end(Cause(text, traceback=format_error(self._broken)))
        elif message.kind is Kind.SPAWN:
            self._threads = {id: thread for id, thread in self._threads.items() if thread.is_alive()}
            if thread := start_actor(message, self._instance.proc):
                self._threads[message.actor] = thread
        elif message.kind is Kind.DIRECTIVE and message.directive().restart_after is not None:
            restart(message.directive())
        elif message.kind is Kind.DIRECTIVE:
            self._on_fault(failure_of(message.directive()))
        elif message.kind is Kind.PROBE:
            from ._probe import answer

            answer(message)
        elif message.kind is Kind.REFUSED:
            self.fail(str(UndeliverableMessageEnvelope.of(self._instance, message)))
        elif message.kind is Kind.ERROR:
            self.fail(f"it aborted: {message.raw.decode()}")

    def fail(self, text: str) -> None:
        self._on_fault(MeshFailure.of(self._instance.name, str(self._instance), [0], Cause(text)))

    @contextlib.contextmanager
    def putting_off_kill(self, first: float, usual: float, longest: float) -> Iterator[None]:
        """The agent kills a proc `first` seconds after its stop.

        This makes that `usual` seconds, or up to `longest` during a cleanup.
        """
        last, done, proc = time.monotonic() + longest, threading.Event(), self._instance.proc
        owns_procs = bool(procs_to_await(self._instance))

        def put_off() -> None:
            moved = first > usual
            while not done.is_set() or moved:
                busy = not done.wait(_POLL_SECONDS) and (owns_procs or _some_clean_up())
                left = max(last - time.monotonic(), 0)
                if _saving.watch:  # A cleanup that is stuck may hold the GIL, and so stop this thread.
                    left = min(left, _saving.watch.patience)
                # Each time, since an owner that ends sets the usual limit again.
                if busy or moved:
                    proc._end(proc.region.ranks(), left if busy else min(left, usual)).wait(0)
                moved = busy

        thread = threading.Thread(target=put_off, name="viceroy-grace", daemon=True)
        if max(first, longest) > usual:
            with contextlib.suppress(RuntimeError):  # No thread can start.
                thread.start()
        yield
        done.set()
        if thread.is_alive():
            thread.join()

    def stop_all(self, reason: str, grace: float, longest: float, request: Message | None = None) -> None:
        """Stops the actors of this process, and whatever the root owns elsewhere.

        They have `grace` seconds, or up to `longest` once they are cleaning up.
        It answers the request only if all actors have ended, so that the owner knows when work was lost.
        """
        began, told = time.monotonic(), not runtime.is_client()

        def wait_while(busy: Callable[[], bool]) -> None:
            nonlocal told
            while (waited := time.monotonic() - began) < longest and busy():
                if not told and (told := waited > _QUIET_SECONDS):
                    say(f"waiting up to {longest:g} s for actors to clean up")
                time.sleep(_POLL_SECONDS)

        deadline = began + grace
        stopping = stop_owned(self._instance, reason, grace)
        next(stopping)._block(grace)
        threads = dict(self._threads)
        for actor in threads:
            Route(self._instance.proc._list(), Kind.STOP, actor, reason.encode()).send(
                NOTHING, _core.NO_SENDER
            )
        for thread in threads.values():
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))
        wait_while(_some_clean_up)
        late = time.monotonic() + 1.0  # An actor's thread outlasts its cleanup by a moment.
        for thread in threads.values():
            if request and thread.ident not in runners:
                thread.join(max(late - time.monotonic(), 0))
        if request and not any(thread.is_alive() for thread in threads.values()):
            request.reply(NOTHING)
        procs, gone = procs_to_await(self._instance), next(stopping)
        gone._block(grace + 1)
        wait_while(lambda: not gone._block(0) and any_answers(procs))
        _core.flush_node(2.0)


def _some_clean_up() -> bool:
    others = [runner for thread, runner in list(runners.items()) if thread != threading.get_ident()]
    return any(runner.is_cleaning_up() for runner in others)


def start_root(
    procs: ProcMesh,
    rank: int,
    path: str,
    on_fault: Callable[[MeshFailure], None],
    inherited: Surroundings | None,
) -> Root:
    """Makes the root of this process, which is the proc of that rank. A client inherits nothing."""
    point = Point(rank, procs.extent)
    identity = Creator(point, procs._only(rank), procs, "root", "", None, path)
    runtime.inherited = inherited
    root = runtime.root = Root(Context(Instance(identity, Queue.of_actor(0)), point), on_fault)
    _prefix_log_records(root)
    if sys.breakpointhook is sys.__breakpointhook__ and not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = breakpoint_hook
    return root


def _prefix_log_records(root: Root) -> None:
    make_record = logging.getLogRecordFactory()

    def make_prefixed(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        is_current = root is runtime.root  # A forked child has another root, or none.
        if config.prefix_python_logs_with_actor and is_current and isinstance(record.msg, str) and record.msg:
            prefix = f"[actor={(current.get() or root.context).actor_instance}] "
            record.msg = (prefix.replace("%", "%%") if record.args else prefix) + record.msg
        return record

    logging.setLogRecordFactory(make_prefixed)


def _kind_of_runner(is_async: bool) -> type[Runner]:
    if not is_async:
        return SyncRunner
    from ._async_runner import AsyncRunner  # A client often does without asyncio.

    return AsyncRunner


def start_actor(request: Message, proc: ProcMesh) -> threading.Thread | None:
    mailbox = Queue.of_actor(request.actor)
    if mailbox is None:
        return None
    name, _, is_async = marshal.loads(request.selector)
    runner = _kind_of_runner(is_async)(request, mailbox, proc)
    thread = threading.Thread(target=runner.run, name=name, daemon=True)
    request.reply(pack(None))
    try:
        thread.start()
    except RuntimeError as error:
        mailbox.end(Cause(f"it got no thread: {error}"))
        return None
    return thread
