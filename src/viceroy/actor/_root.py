"""The root of a process: starts its actors, and hears of the faults that no actor owns."""

from __future__ import annotations

import logging
import marshal
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from viceroy import _core
from viceroy._core import Cause, Kind, Message, Queue, Route

from . import config, runtime
from ._channel import UndeliverableMessageEnvelope
from ._context import Context, Creator, Instance, current
from ._debug.hook import breakpoint_hook
from ._errors import ActorError, MeshFailure, format_error, printable
from ._launch import Surroundings
from ._ownership import failure_of, stop_owned
from ._pickling import NOTHING, pack
from ._procs import ProcMesh
from ._recovery import restart
from ._runner import Runner, SyncRunner
from ._shape import Point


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

    def stop_all(self, reason: str, grace: float, request: Message | None = None) -> None:
        """Stops the actors of this process, and whatever the root owns elsewhere.

        It answers the request only if all actors have ended, so that the owner knows when work was lost.
        """
        deadline = time.monotonic() + grace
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
        if request and not any(thread.is_alive() for thread in threads.values()):
            request.reply(NOTHING)
        next(stopping)._block(grace + 1)
        _core.flush_node(2.0)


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
