"""Calling endpoints."""

from __future__ import annotations

import functools
import marshal
import os
import pickle
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Generic, Literal, NoReturn, ParamSpec, Protocol, TypeVar

from viceroy import config
from viceroy._base import extensions
from viceroy._core import Call, Cause, Kind, Message, Packed, Route

from . import tracing
from ._actor import Parameters, check_arguments, pickled_rule
from ._channel import Finishing, Port
from ._context import context
from ._errors import CallCancelled, SupervisionError
from ._pickling import pack
from ._shape import Shape
from ._values import ValueMesh
from .futures import Future, Replies, _check_timeout, returns_future

if TYPE_CHECKING:
    from ._mesh import ActorMesh
    from ._procs import ProcMesh

P = ParamSpec("P")
R = TypeVar("R")
A = TypeVar("A")

_VALUE = Kind.VALUE


class Endpoint(Generic[P, R]):
    """One method of every member of a mesh. Each adverb has sent its message by the time it returns."""

    def __init__(
        self,
        mesh: ActorMesh[Any],
        method: str,
        parameters: Parameters | None,
        takes_port: bool,
        propagate: bytes = b"",
        timeout: float | None = None,
        backpressure: int | None = None,
    ) -> None:
        context()  # A handle that was unpickled may be this process's first use of the runtime.
        self._mesh, self._method, self._parameters, self._takes_port = mesh, method, parameters, takes_port
        self._propagate, self._timeout, self._backpressure = propagate, timeout, backpressure
        self._name = f"{mesh._name.rstrip('.')}.{method}()"
        self._count = len(mesh)
        self._all = self._route(None)
        self._where: Callable[..., ProcMesh] = mesh._where
        self._checked_count = -1

    def options(self, *, timeout: float | None = None, backpressure: int | None = None) -> Endpoint[P, R]:
        """The same endpoint, with other rules for its calls.

        After `timeout` seconds a call is cancelled, and raises TimeoutError. With `backpressure`, a send
        blocks while a member has that many bytes from this process unread.
        """
        if timeout is not None:
            _check_timeout(timeout)
        if backpressure is not None and backpressure <= 0:
            raise ValueError(f"backpressure must be a positive number of bytes, not {backpressure}")
        rules = self._propagate, timeout, backpressure
        return Endpoint(self._mesh, self._method, self._parameters, self._takes_port, *rules)

    def call(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[ValueMesh[R]]:
        """Calls every member. If some raise, the lowest rank's error is raised once all have replied."""
        return Replies(self._call(None, args, kwargs), self._count, self._all_values)

    def call_settled(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[ValueMesh[R | Exception]]:
        """Calls every member, and gives each one's value or else its error, dead members included."""
        return Replies(self._call(None, args, kwargs, settle=True), self._count, self._all_outcomes)

    def call_one(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Calls a mesh of one actor, and gives its value."""
        if self._count != 1:
            raise ValueError(
                f"call_one needs a mesh of one actor, and this has the shape {self._mesh.extent}"
            )
        return Replies(self._call(None, args, kwargs), 1, self._one_value)

    def choose(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Calls one member, picked at random."""
        return Replies(self._call(self._any(), args, kwargs), 1, self._one_value)

    def stream(self, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[Future[R]]:
        """Calls every member. The futures give the replies in order of arrival."""
        call = self._call(None, args, kwargs)
        return (Replies(call, 1, self._one_value, first) for first in range(self._count))

    def broadcast(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Calls every member, and wants no reply. An exception fails the actor that raised it."""
        sender = context().actor_instance._id
        if tracing.sink is None:
            return self._all.send(self._prepare(self._all, None, args, kwargs), sender)
        with tracing.timed("send", f"broadcast {self._name}"):
            self._all.send(self._prepare(self._all, None, args, kwargs), sender)

    def rref(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Calls every member in order with the tensor operations, and gives distributed tensors."""
        rref = extensions.load("Endpoint.rref")

        def call(finish: Callable[[Any], Any], args: Any, kwargs: Any) -> Future[ValueMesh[Any]]:
            packed = self._prepare(self._all, None, args, kwargs, Finishing(finish))
            return Replies(self._all.call(packed, True, self._timeout), self._count, self._all_outcomes)

        self._check(args, kwargs)
        propagate = pickle.loads(self._propagate) if self._propagate else None
        result: R = rref(self._name, self._mesh._where(), propagate, call, args, kwargs)
        return result

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{self._name} is an endpoint: use .call(), .call_one() or .broadcast()")

    def __reduce__(self) -> tuple[Any, ...]:
        rules = self._propagate, self._timeout, self._backpressure
        return Endpoint, (self._mesh, self._method, self._parameters, self._takes_port, *rules)

    def _route(self, rank: int | None) -> Route:
        mesh = self._mesh
        selector = marshal.dumps((self._method, self._takes_port, mesh.extent.labels, mesh.extent.sizes))
        limit = self._backpressure or config.get("send_queue_limit")
        return Route(mesh._list(rank), Kind.CALL, mesh._id, selector, rank or 0, 0, limit)

    def _any(self) -> int:
        return int.from_bytes(os.urandom(8)) % self._count  # The program may have seeded `random`.

    def _check(self, args: Any, kwargs: Any) -> None:
        if self._parameters is not None:
            check_arguments(self._name, self._parameters, 1 + self._takes_port + len(args), tuple(kwargs))
            self._checked_count = -1 if kwargs else len(args)

    def _prepare(
        self,
        route: Route,
        only: int | None,
        args: Any,
        kwargs: Any,
        port: Port[R] | None = None,
        settle: bool = False,
    ) -> Packed:
        if kwargs or len(args) != self._checked_count:
            self._check(args, kwargs)
        if self._backpressure and not route.wait_for_room(self._timeout):
            raise TimeoutError(f"{self._name} found no room in the mailbox within {self._timeout} s")
        if (owned := self._mesh._owned) is not None and not settle:
            if owned.stopped is not None:
                raise self._lost(0, Cause(owned.stopped, fault=False))
            if ended := route.first_ended():
                raise self._lost(*ended)
        return pack(
            (args, kwargs, port), self._where if only is None else functools.partial(self._where, only)
        )

    def _call(self, only: int | None, args: Any, kwargs: Any, settle: bool = False) -> Call:
        route = self._all if only is None else self._route(only)
        if tracing.sink is None:
            return route.call(self._prepare(route, only, args, kwargs, None, settle), settle, self._timeout)
        with tracing.timed("send", f"send {self._name}") as details:
            call = route.call(self._prepare(route, only, args, kwargs, None, settle), settle, self._timeout)
            details["port"] = call.port
        return call

    def _lost(self, rank: int, cause: Cause) -> SupervisionError:
        return SupervisionError.of(self._name, self._mesh._failure([self._mesh._shape.ranks()[rank]], cause))

    def _error(self, reply: Message) -> Exception:
        if reply.kind is Kind.ENDED:
            return self._lost(reply.rank, reply.cause())
        if reply.kind is not Kind.CANCEL:
            error: Exception = reply.load()
            return error
        if reply.raw == b"deadline":
            return TimeoutError(f"{self._name} did not finish within {self._timeout} s, and was cancelled")
        return CallCancelled(f"{self._name} was cancelled")

    def _one_value(self, replies: list[Message]) -> Any:
        if replies[0].kind is not _VALUE:
            raise self._error(replies[0])
        return replies[0].load()

    def _all_values(self, replies: list[Message]) -> ValueMesh[Any]:
        ordered = replies.copy()
        for reply in replies:
            if reply.kind is not _VALUE:
                raise self._error(min((r for r in replies if r.kind is not _VALUE), key=lambda r: r.rank))
            ordered[reply.rank] = reply
        return ValueMesh(Shape.of(self._mesh.extent), ordered)

    def _all_outcomes(self, replies: list[Message]) -> ValueMesh[Any]:
        outcomes: dict[int, Any] = {r.rank: r if r.kind is _VALUE else self._error(r) for r in replies}
        return ValueMesh.from_indexed(Shape.of(self._mesh.extent), outcomes.items())


class NotAnEndpoint:
    """What a mesh gives for a method that has no `@endpoint`."""

    def __init__(self, mesh: ActorMesh[Any], method: str) -> None:
        self._mesh, self._method = mesh, method

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            f"{self._mesh._interface.class_name}.{self._method} is not annotated as an endpoint"
        )

    call = call_one = choose = stream = broadcast = rref = __call__


def as_endpoint(
    method: Any, *, propagate: Any = None, explicit_response_port: bool = False
) -> Endpoint[..., Any]:
    """Makes an undecorated method of a spawned mesh callable."""
    if not isinstance(method, NotAnEndpoint):
        raise ValueError("as_endpoint needs an undecorated method of a spawned actor mesh")
    return Endpoint(method._mesh, method._method, None, explicit_response_port, pickled_rule(propagate))


def send(
    endpoint: Endpoint[..., R],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    port: Port[R] | None = None,
    selection: Literal["all", "choose"] = "all",
) -> None:
    """Calls an endpoint. Each reply goes to `port`, tagged with its rank."""
    if selection not in ("all", "choose"):
        raise ValueError(f"selection must be 'all' or 'choose', not {selection!r}")
    only = None if selection == "all" else endpoint._any()
    route = endpoint._all if only is None else endpoint._route(only)
    route.send(endpoint._prepare(route, only, args, kwargs, port), context().actor_instance._id)


def cancel(future: Future[Any]) -> bool:
    """Gives up a call: where it is still queued it never runs, and an `async def` is cancelled.

    Returns False if the call had already ended.
    """
    if not isinstance(future, Replies):
        raise TypeError("only the future of an endpoint call can be cancelled")
    return future._call.cancel()


class _Streams(Protocol):
    def stream(self, *args: Any, **kwargs: Any) -> Iterator[Future[Any]]: ...


class Accumulator(Generic[A]):
    """Folds an endpoint's replies as they arrive."""

    def __init__(self, endpoint: _Streams, identity: A, combine: Callable[[A, Any], A]) -> None:
        self._endpoint, self._identity, self._combine = endpoint, identity, combine

    def accumulate(self, /, *args: Any, **kwargs: Any) -> Future[A]:
        """Calls every member, and combines the values in order of arrival."""
        return self._fold(self._endpoint.stream(*args, **kwargs))

    @returns_future
    async def _fold(self, replies: Iterator[Future[Any]]) -> A:
        total = self._identity
        for reply in replies:
            total = self._combine(total, await reply)
        return total
