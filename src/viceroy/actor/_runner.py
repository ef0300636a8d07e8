"""Runs one actor on a thread of its own: its messages, its hooks and its end."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import inspect
import marshal
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from viceroy import config
from viceroy._core import Cause, Kind, Message, Queue

from . import _saving, runtime, source, tracing
from ._actor import EndpointProperty
from ._channel import Port, UndeliverableMessageEnvelope
from ._context import Context, Creator, Instance, actor_path, current
from ._errors import ActorError, MeshFailure, format_error, printable
from ._frames import handles_message
from ._ownership import Owned, any_answers, failure_of, procs_to_await, stop_owned
from ._pickling import pack
from ._procs import ProcMesh
from ._shape import Extent, Point
from .futures import Future

if TYPE_CHECKING:
    import asyncio

_CALL = Kind.CALL
runners: dict[int, Runner] = {}  # By thread.
os.register_at_fork(after_in_child=runners.clear)


class End(BaseException):
    """Unwinds an actor that has stopped or failed."""

    def __init__(self, cause: Cause, error: BaseException | None = None) -> None:
        self.cause = cause
        self.error = error or (RuntimeError(cause.text) if cause.fault else None)

    @staticmethod
    def of(what: str, error: BaseException) -> End:
        if isinstance(error, End):
            return error
        return End(Cause(printable(f"{what} raised {error!r}"), traceback=format_error(error)), error)


@dataclasses.dataclass(frozen=True, slots=True)
class Handler:
    name: str
    function: Callable[..., Any]
    takes_port: bool
    concurrent: bool
    context: Context
    instrument: bool


class Runner:
    """What actors of `def` and of `async def` endpoints have in common."""

    paused = False  # At a breakpoint.
    debugged: collections.deque[float] | None = None  # When each call that has met one was taken up.
    post_mortem: Callable[[Message, BaseException], None] | None = None  # The first breakpoint sets it.

    def __init__(self, request: Message, mailbox: Queue, proc: ProcMesh) -> None:
        self._request: Message | None = request
        self._mailbox, self._proc = mailbox, proc
        self._name, self._class_name, _ = marshal.loads(request.selector)
        self._instance: Instance | None = None
        self._actor: Any = None
        self._handlers: dict[bytes, Handler] = {}
        self._cleanup_due = 0.0  # Once it has begun to end: until when that is waited for.
        self._awaited: list[Owned] = []  # Its procs, by then.

    def run(self) -> None:
        runners[threading.get_ident()] = self
        try:
            self._run()
        except BaseException as error:
            # Such as code that stops the actor's loop. However the thread ends, callers must hear of it.
            self._leave(End.of("the actor's thread", error).cause)

    def _leave(self, cause: Cause) -> None:
        runners.pop(threading.get_ident(), None)
        while self._instance is not None and self._instance._at_end:
            self._instance._at_end.pop()()
        self._mailbox.end(cause)

    def _run(self) -> None:
        raise NotImplementedError

    def _construct(self) -> None:
        assert self._request is not None
        request, self._request = self._request, None
        try:
            procs, creator, sources, cls, args, kwargs = request.load()
            source.remember(sources)
            rank = Point(request.rank, procs.extent)
            path = actor_path(creator.path, self._class_name, self._name, rank)
            identity = Creator(rank, self._proc, procs, self._name, self._class_name, creator, path)
            self._instance = Instance(identity, self._mailbox)
            current.set(Context(self._instance, rank))
            self._actor = cls(*args, **kwargs)
        except BaseException as error:
            raise End.of("__init__", error) from None

    def _title(self, handler: Handler) -> str:
        return f"{self._name.rstrip('.')}.{handler.name}"

    def _handler(self, message: Message) -> Handler:
        key = message.handler_key
        if (handler := self._handlers.get(key)) is None:
            assert self._instance is not None
            name, takes_port, labels, sizes = marshal.loads(message.selector)
            member: Any = getattr(type(self._actor), name)
            declared = isinstance(member, EndpointProperty)
            function = member._method.__get__(self._actor) if declared else getattr(self._actor, name)
            context = Context(self._instance, Point(message.rank, Extent(labels, sizes)))
            if len(self._handlers) >= 1024:
                self._handlers.clear()
            handler = self._handlers[key] = Handler(
                name,
                function,
                takes_port,
                declared and member._concurrent,
                context,
                not declared or member._instrument,
            )
        current.set(handler.context)
        if tracing.sink is not None and handler.instrument:
            timed = tracing.around(handler.function, f"{self._title(handler)}()", message)
            return dataclasses.replace(handler, function=timed)
        return handler

    @staticmethod
    def _reply_port(message: Message, port: Port[Any] | None) -> Port[Any]:
        # A caller that has died is no fault of the actor that answers it.
        return port._answering(message) if port else Port(message.sender, message.port, message.rank, False)

    def _succeed(self, message: Message, port: Port[Any] | None, result: object) -> None:
        if port is not None:
            self._reply_port(message, port).send(result)
        elif message.port:
            message.reply(pack(result))

    def _fail(
        self, message: Message, port: Port[Any] | None, handler: Handler, error: BaseException, started: bool
    ) -> None:
        """Sends the error to whoever waits for it. If nobody does, the actor fails."""
        if self.post_mortem:
            self.post_mortem(message, error)
        what = f"{self._title(handler)}()"
        answerable = (isinstance(error, Exception) or handler.concurrent) and not (
            started and handler.takes_port
        )
        if not answerable or (port is None and not message.port):
            raise End.of(what, error) from None
        # The first frame is this module's.
        error.__traceback__ = error.__traceback__ and (error.__traceback__.tb_next or error.__traceback__)
        wrapped = ActorError(error, f"Actor call {self._title(handler)} failed.")
        if port is not None:
            self._reply_port(message, port).exception(wrapped)
        else:
            message.reply_error(pack(wrapped))

    def _control(self, message: Message) -> None:
        """Handles whatever is neither a call nor a directive."""
        assert self._instance is not None
        if message.kind is Kind.STOP:
            raise End(Cause(f"it was stopped: {message.selector.decode()}", fault=False))
        if message.kind is Kind.ORPHANED and not runtime.leased:
            raise End(Cause("its owner has gone"))
        if message.kind is Kind.ERROR:
            raise End(Cause(f"it aborted: {message.raw.decode()}"))
        if message.kind is Kind.REFUSED:
            envelope = UndeliverableMessageEnvelope.of(self._instance, message)
            hook = getattr(self._actor, "_handle_undeliverable_message", None)
            if not (hook and hook(envelope)):
                raise End(Cause(str(envelope)))

    @contextlib.contextmanager
    def _supervising(self, failure: MeshFailure) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            end = End.of("__supervise__", error)
            text = f"{end.cause.text} while handling this failure: {failure.report()}"
            raise End(Cause(text, traceback=end.cause.traceback), error) from None

    @staticmethod
    def _escalate(failure: MeshFailure) -> End:
        text = f"it did not handle the failure of {failure.path}: {failure.cause}"
        return End(
            Cause(text, True, failure.traceback, failure.signal, failure.exit_code),
            RuntimeError(failure.report()),
        )

    def is_cleaning_up(self) -> bool:
        """Whether it has begun to end, and a cleanup of its own or in its procs may be saving work."""
        if time.monotonic() >= self._cleanup_due:
            return False
        return (_saving.may_save(self._actor) and not _saving.has_stalled()) or any_answers(self._awaited)

    @contextlib.contextmanager
    def _reporting_after(self, seconds: float, cause: Cause) -> Iterator[None]:
        """If the block takes longer, others hear that the actor has ended, and the block goes on."""
        timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), self._mailbox.end, [cause])
        timer.daemon = True
        with contextlib.suppress(RuntimeError):  # Python 3.12 starts none at exit, which has its own limit.
            timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _stop_owned(self, end: End) -> Iterator[Future[None]]:
        if (instance := self._instance) is not None:
            self._awaited, self._cleanup_due = procs_to_await(instance), math.inf
            # Whoever waits for news of a failure should not also wait long for a child that is stuck.
            grace = config.seconds("cleanup_timeout" if end.cause.fault else "stop_actor_timeout")
            is_news = end.cause.fault and (instance._owned or instance._exiting)
            with self._reporting_after(grace + 2, end.cause) if is_news else contextlib.nullcontext():
                yield from stop_owned(instance, "its owner has ended", grace, failed=end.cause.fault)

    @contextlib.contextmanager
    def _cleaning_up(self, end: End) -> Iterator[None]:
        usual = config.seconds("cleanup_timeout")
        limit = config.cleanup_seconds("cleanup_timeout") if _saving.may_save(self._actor) else usual
        if _saving.watch:
            _saving.watch.begin()
        self._awaited = []  # They have gone.
        self._cleanup_due = time.monotonic() + limit
        late = end.cause if end.cause.fault else Cause(f"__cleanup__ took more than {limit:g} s")
        try:
            with self._reporting_after(usual if end.cause.fault else limit, late):
                yield
        except BaseException as error:
            if not end.cause.fault:
                end.cause = End.of("__cleanup__", error).cause


class SyncRunner(Runner):
    _loop: asyncio.AbstractEventLoop | None = None

    def _run(self) -> None:
        try:
            self._construct()
            while True:
                self._handle(self._mailbox.next(True))
        except BaseException as error:
            end = End.of("the actor", error)
        for stopping in self._stop_owned(end):
            stopping.exception()
        if cleanup := getattr(self._actor, "__cleanup__", None):
            with self._cleaning_up(end):
                cleanup(end.error)
        if self._loop is not None:
            self._loop.close()
        self._leave(end.cause)

    @handles_message
    def _handle(self, message: Message) -> None:
        # A proc that wakes has cold caches, so a repeated call touches as few objects as it can.
        handler, port, started = self._handlers.get(message.handler_key), None, False
        if handler is None or tracing.sink is not None or current.get(None) is not handler.context:
            if message.kind is not _CALL:
                return self._supervise(message) if message.kind is Kind.DIRECTIVE else self._control(message)
            handler = self._handler(message)
        try:
            args, kwargs, port = message.load()
            started = True
            if handler.takes_port:
                self._finish(handler.function(self._reply_port(message, port), *args, **kwargs))
            else:
                result = handler.function(*args, **kwargs)
                if port is not None or not message.reply_if_plain(result):
                    self._succeed(message, port, self._finish(result))
        except BaseException as error:
            self._fail(message, port, handler, error, started)

    def _supervise(self, message: Message) -> None:
        failure = failure_of(message.directive())
        hook = getattr(self._actor, "__supervise__", None)
        with self._supervising(failure):
            if not (hook and self._finish(hook(failure))):
                raise self._escalate(failure)

    def _finish(self, result: Any) -> Any:
        """A hook, or a method called through as_endpoint, may be `async def` in any actor."""
        if not inspect.iscoroutine(result):
            return result
        import asyncio

        self._loop = self._loop or asyncio.new_event_loop()
        return self._loop.run_until_complete(result)
