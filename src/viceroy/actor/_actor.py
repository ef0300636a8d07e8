"""Defining actors, and what a mesh needs to know of their class."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import logging
import weakref
from collections.abc import Awaitable, Callable
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Literal,
    NamedTuple,
    ParamSpec,
    Protocol,
    Self,
    TypeVar,
    overload,
)

import cloudpickle

if TYPE_CHECKING:
    from ._channel import Port
    from ._endpoint import Endpoint
    from ._shape import Extent
    from .futures import Future

P = ParamSpec("P")
R = TypeVar("R")

_MESH_ATTRIBUTES = {"slice", "split", "flatten", "rename", "size", "sizes", "extent", "stop", "initialized"}


class Actor:
    """The base of every actor. To a type checker, the mesh that `spawn` returns has the actor's type."""

    @functools.cached_property
    def logger(self) -> logging.Logger:
        """A logger with the name of the actor's class."""
        logger = logging.getLogger(type(self).__name__)
        logger.setLevel(logging.DEBUG)
        return logger

    if TYPE_CHECKING:

        def slice(self, /, **dims: Any) -> Self: ...
        def split(self, /, **dims: Any) -> Self: ...
        def rename(self, /, **names: str) -> Self: ...
        def flatten(self, name: str) -> Self: ...
        def __len__(self) -> int: ...
        @property
        def extent(self) -> Extent: ...
        @property
        def sizes(self) -> dict[str, int]: ...
        def stop(self, reason: str = ...) -> Future[None]: ...
        @property
        def initialized(self) -> Future[None]: ...


@dataclasses.dataclass
class EndpointProperty(Generic[P, R]):
    """What `@endpoint` leaves in a class. It is called only through a mesh."""

    _method: Callable[..., Any]
    _explicit_response_port: bool = False
    _concurrent: bool = False
    _propagate: Any = None
    _instrument: bool = True

    if TYPE_CHECKING:

        def __get__(self, instance: object, owner: object = None) -> Endpoint[P, R]: ...


class _Returning(Protocol):
    @overload
    def __call__(self, method: Callable[Concatenate[Any, P], Awaitable[R]], /) -> EndpointProperty[P, R]: ...
    @overload
    def __call__(self, method: Callable[Concatenate[Any, P], R], /) -> EndpointProperty[P, R]: ...


class _Sending(Protocol):
    def __call__(self, method: Callable[Concatenate[Any, Port[R], P], Any], /) -> EndpointProperty[P, R]: ...


class _Decorator:
    def __init__(self, concurrent: bool) -> None:
        self._concurrent = concurrent

    @overload
    def __call__(self, method: Callable[Concatenate[Any, P], Awaitable[R]], /) -> EndpointProperty[P, R]: ...
    @overload
    def __call__(self, method: Callable[Concatenate[Any, P], R], /) -> EndpointProperty[P, R]: ...
    @overload
    def __call__(
        self, /, *, explicit_response_port: Literal[True], propagate: Any = ..., instrument: bool = ...
    ) -> _Sending: ...
    @overload
    def __call__(
        self, /, *, explicit_response_port: Literal[False] = ..., propagate: Any = ..., instrument: bool = ...
    ) -> _Returning: ...
    def __call__(
        self,
        method: Any = None,
        /,
        *,
        explicit_response_port: bool = False,
        propagate: Any = None,
        instrument: bool = True,
    ) -> Any:
        if method is None:
            return lambda method: self._wrap(method, explicit_response_port, propagate, instrument)
        return self._wrap(method, explicit_response_port, propagate, instrument)

    def _wrap(
        self, method: Any, explicit_response_port: bool, propagate: Any, instrument: bool
    ) -> EndpointProperty[Any, Any]:
        if isinstance(method, EndpointProperty):
            raise ValueError("use one of @endpoint and @concurrent_endpoint, not both")
        if self._concurrent and not inspect.iscoroutinefunction(method):
            raise ValueError(f"@concurrent_endpoint needs an `async def`, which {method.__name__} is not")
        return EndpointProperty(method, explicit_response_port, self._concurrent, propagate, instrument)


endpoint = _Decorator(concurrent=False)
"""Makes a method callable through a mesh. An actor runs one at a time, to its end."""

concurrent_endpoint = _Decorator(concurrent=True)
"""Like `endpoint`, but the actor goes on to its next message while the body runs as a task."""


# Each parameter's name and kind, and whether it has a default. Annotations and defaults may not pickle.
Parameters = tuple[tuple[str, int, bool], ...]


def _parameters(function: Any) -> Parameters:
    return tuple(
        (p.name, int(p.kind), p.default is not p.empty)
        for p in inspect.signature(function).parameters.values()
    )


def check_arguments(what: str, parameters: Parameters, count: int, names: tuple[str, ...]) -> None:
    if (problem := _binding_problem(parameters, count, names)) is not None:
        raise TypeError(f"{what}: {problem}")


@functools.lru_cache(maxsize=1024)
def _binding_problem(parameters: Parameters, count: int, names: tuple[str, ...]) -> str | None:
    make: Any = inspect.Parameter
    signature = inspect.Signature(
        [make(name, kind, default=None if optional else make.empty) for name, kind, optional in parameters]
    )
    try:
        signature.bind(*range(count), **dict.fromkeys(names))
    except TypeError as error:
        return str(error)
    return None


class Interface(NamedTuple):
    """Travels in a mesh handle in place of the class, which the holder may be unable to import."""

    class_name: str
    is_async: bool
    constructor: Parameters
    endpoints: dict[
        str, tuple[Parameters, bool, bytes]
    ]  # With whether each takes a port, and its `propagate`.
    methods: frozenset[str]

    @staticmethod
    def of(cls: type) -> Interface:
        if not (isinstance(cls, type) and issubclass(cls, Actor)):
            raise ValueError(f"{cls!r} must be a subclass of viceroy.actor.Actor to be spawned")
        if cls not in _interfaces:
            _interfaces[cls] = _inspect(cls)
        return _interfaces[cls]


_interfaces: weakref.WeakKeyDictionary[type, Interface] = weakref.WeakKeyDictionary()


def pickled_rule(propagate: Any) -> bytes:
    """It may need torch, so only a holder of the mesh that calls `rref` unpickles it."""
    return b"" if propagate is None else bytes(cloudpickle.dumps(propagate))


def _inspect(cls: type[Actor]) -> Interface:
    members = {name: member for base in reversed(cls.__mro__[:-1]) for name, member in vars(base).items()}
    found = {name: member for name, member in members.items() if isinstance(member, EndpointProperty)}
    if clashes := sorted(_MESH_ATTRIBUTES & found.keys()):
        raise ValueError(
            f"{cls.__name__} cannot have endpoints named {clashes}: every mesh has those attributes"
        )
    functions = {name: member._method for name, member in found.items()}
    if "__cleanup__" in members:
        functions["__cleanup__"] = members["__cleanup__"]
    awaited = [name for name, function in functions.items() if inspect.iscoroutinefunction(function)]
    if awaited and len(awaited) < len(functions):
        raise ValueError(
            f"{cls.__name__} mixes `async def` ({', '.join(awaited)}) with `def` "
            f"({', '.join(functions.keys() - awaited)}); its endpoints and __cleanup__ must be of one kind"
        )
    return Interface(
        f"{cls.__module__}.{cls.__qualname__}",
        bool(awaited),
        _parameters(members.get("__init__", lambda self: None)),
        {
            name: (
                _parameters(member._method),
                member._explicit_response_port,
                pickled_rule(member._propagate),
            )
            for name, member in found.items()
        },
        frozenset(name for name, member in members.items() if inspect.isroutine(member)),
    )
