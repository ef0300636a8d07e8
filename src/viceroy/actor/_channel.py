"""Ports: addresses to which anyone can send, and from which one actor receives."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from viceroy import config
from viceroy._core import ANY, NO_SENDER, Kind, Message, ProcList, Queue, Route

from ._context import Instance, context
from ._pickling import pack
from .futures import Future, Wait

R = TypeVar("R")
ProcAddress = tuple[str, tuple[int, int]]

_UNRANKED = 2**32 - 1


class Port(Generic[R]):
    """Sends without blocking, in order. It can be pickled, and many may hold it."""

    def __init__(
        self, proc: ProcAddress, port: int, rank: int = _UNRANKED, return_undeliverable: bool = True
    ) -> None:
        self._proc, self._port, self._rank = proc, port, rank
        self.return_undeliverable = return_undeliverable
        self._routes: dict[Kind, Route] = {}

    def send(self, obj: R) -> None:
        """Sends a value, and does not wait for it to be received."""
        self._send(Kind.VALUE, obj)

    def exception(self, obj: Exception) -> None:
        """The receiver raises `obj`."""
        self._send(Kind.ERROR, obj)

    def _send(self, kind: Kind, obj: object) -> None:
        sender = context().actor_instance._id
        if kind not in self._routes:
            host, (mesh, rank) = self._proc
            to, limit = ProcList(mesh, [host], 1, [rank]), config.get("send_queue_limit")
            self._routes[kind] = Route(to, kind, rank=self._rank, port=self._port, queue_limit=limit)
        if self._port:
            self._routes[kind].send(pack(obj), sender if self.return_undeliverable else NO_SENDER)

    def _answering(self, call: Message) -> Port[R]:
        return Port(self._proc, self._port, call.rank, self.return_undeliverable)

    def __reduce__(self) -> tuple[Any, ...]:
        return Port, (self._proc, self._port, self._rank, self.return_undeliverable)


class Finishing(Port[Any]):
    """Travels in a call in place of a port, so that the caller is answered with `finish(result)`."""

    def __init__(self, finish: Callable[[Any], Any], proc: ProcAddress = ("", (0, 0)), *rest: Any) -> None:
        super().__init__(proc, *rest or (0,))
        self._finish = finish

    def send(self, obj: Any) -> None:
        super().send(self._finish(obj))

    def _answering(self, call: Message) -> Port[Any]:
        return Finishing(self._finish, call.sender, call.port, call.rank, False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Finishing, (self._finish, *super().__reduce__()[1])


class _Next(Future[Any]):
    """Takes its message only when waited on, so a wait that is given up loses nothing."""

    def __init__(self, receiver: PortReceiver[Any]) -> None:
        self._receiver = receiver
        self._lock = threading.Lock()

    def _advance(self) -> Wait | None:
        with self._lock:
            if self._outcome is None:
                message = self._receiver._queue.pop(ANY)
                if message is None:
                    return self._receiver._queue, ANY
                try:
                    self._outcome = self._receiver._read(message), None
                except Exception as error:
                    self._outcome = None, error
        return None


class PortReceiver(Generic[R]):
    """The receiving end of a `Channel`."""

    def __init__(self, queue: Queue, once: bool, with_ranks: bool = False) -> None:
        self._queue, self._once, self._with_ranks = queue, once, with_ranks
        self._spent = False

    def recv(self) -> Future[R]:
        """The next message."""
        if self._spent:
            raise ValueError("this channel was opened for one message, which has been received")
        return _Next(self)

    def ranked(self) -> PortReceiver[tuple[int, R]]:
        """A receiver of the same messages, each as (rank, value)."""
        return PortReceiver(self._queue, self._once, with_ranks=True)

    def _read(self, message: Message) -> Any:
        self._spent = self._once
        if message.kind is Kind.ERROR:
            raise message.load()
        if self._with_ranks and message.rank == _UNRANKED:
            raise ValueError("a ranked receiver got a message that has no rank")
        return (message.rank, message.load()) if self._with_ranks else message.load()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a PortReceiver cannot be pickled; send its Port")


class Channel(Generic[R]):
    """Opens a port and the receiver of what is sent to it."""

    @staticmethod
    def open(once: bool = False) -> tuple[Port[R], PortReceiver[R]]:
        """With `once`, the receiver takes only one message."""
        proc = context().actor_instance.proc
        queue = Queue.open()
        return Port(proc._address(), queue.id), PortReceiver(queue, once)

    @staticmethod
    def open_ranked(once: bool = False) -> tuple[Port[R], PortReceiver[tuple[int, R]]]:
        """As `open`, but each message comes as (rank, value)."""
        port, receiver = Channel[R].open(once)
        return port, receiver.ranked()


class UndeliverableMessageEnvelope:
    """Tells an actor of a message of its own that found no receiver."""

    def __init__(self, sender: object, dest: str, error: str) -> None:
        self._sender, self._dest, self._error = sender, dest, error

    def sender(self) -> object:
        """The id of the actor that sent it."""
        return self._sender

    def dest(self) -> str:
        """Where it was to go."""
        return self._dest

    def error_msg(self) -> str:
        """Why it could not be delivered."""
        return self._error

    def __str__(self) -> str:
        return f"a message to {self._dest} could not be delivered: {self._error}"

    @staticmethod
    def of(sender: Instance, bounce: Message) -> UndeliverableMessageEnvelope:
        host, (mesh, rank) = bounce.sender
        receiver = f"actor {bounce.actor:x}" if bounce.actor else "a port"
        return UndeliverableMessageEnvelope(
            sender.actor_id, f"{receiver} in proc {mesh:x}[{rank}]@{host}", bounce.cause().text
        )
