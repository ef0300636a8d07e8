"""Meshes of actors."""

from __future__ import annotations

import marshal
import math
import pickle
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from viceroy import config
from viceroy._core import Cause, Kind, Message, Packed, ProcList, Route, Slice

from ._actor import Interface, check_arguments
from ._context import actor_path, context, new_id
from ._endpoint import Endpoint, NotAnEndpoint
from ._errors import MeshFailure, SupervisionError, printable
from ._ownership import Owned
from ._pickling import NOTHING, pack
from ._saving import may_save
from ._shape import Point, Shape, Shaped
from .futures import Future, Replies, failed, join
from .source import find_unpicklable, sources_of

if TYPE_CHECKING:
    from ._procs import ProcMesh

T = TypeVar("T")


class ActorMesh(Shaped, Generic[T]):
    """A handle on actors of one class, one in each proc. Their endpoints are its attributes."""

    _owned: Owned | None = None
    _placed: Future[None] | None = None

    def __init__(
        self, id: int, name: str, parent: str, interface: Interface, procs: ProcMesh, shape: Shape
    ) -> None:
        self._id, self._name, self._parent, self._interface = id, name, parent, interface
        self._procs, self._shape = procs, shape

    @property
    def initialized(self) -> Future[None]:
        """Ready when the actors have been placed, which may be before their `__init__` has run."""
        return self._placed or join()

    def stop(self, reason: str = "stopped by client") -> Future[None]:
        """Lets the actors finish their queues, stop what they own and clean up. The procs go on.

        The future raises TimeoutError if they are not done in time. They still stop once they are.
        """
        if self._owned is None:
            return failed(NotImplementedError(f"only the owner of {self._name} can stop it"))
        grace = config.seconds("stop_actor_timeout") + config.seconds("cleanup_timeout")
        if len(self) < len(self._procs):
            return self._stop(reason, grace)
        return self._owned.stop(reason, grace)

    def __getattr__(self, name: str) -> Any:
        interface = vars(self).get("_interface")
        if interface and name in interface.endpoints:
            found: Endpoint[..., Any] = Endpoint(self, name, *interface.endpoints[name])
            return vars(self).setdefault(name, found)
        if interface and name in interface.methods and not name.startswith("__"):
            return NotAnEndpoint(self, name)
        raise AttributeError(f"{interface and interface.class_name} has no endpoint named {name!r}")

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._interface.endpoints]

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorMesh, (self._id, self._name, self._parent, self._interface, self._procs, self._shape)

    def __repr__(self) -> str:
        return f"ActorMesh({self._interface.class_name} {self._name}, {self.extent})"

    def _view(self, shape: Shape) -> Any:
        view: ActorMesh[T] = ActorMesh(
            self._id, self._name, self._parent, self._interface, self._procs, shape
        )
        view._owned, view._placed = self._owned, self._placed
        return view

    def _list(self, only: int | None = None) -> ProcList:
        ranks = self._shape.ranks()
        return self._procs._list(ranks if only is None else [ranks[only]])

    def _where(self, only: int | None = None) -> ProcMesh:
        """The procs of these actors in the same shape, or the proc of one."""
        places = self._procs.region.ranks()
        ranks, sizes = [places[rank] for rank in self._shape.ranks()], self.extent.sizes
        if only is not None:
            return self._procs._only(ranks[only])
        steps = [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]
        strides = [ranks[step] - ranks[0] if size > 1 else 1 for step, size in zip(steps, sizes, strict=True)]
        region = Shape(self.extent, Slice(offset=ranks[0], sizes=sizes, strides=strides))
        if region.ranks() != ranks:
            raise ValueError(f"the procs of {self._name} are not evenly spaced in the shape {self.extent}")
        return self._procs._view(region)

    def _failure(self, ranks: list[int], cause: Cause) -> MeshFailure:
        path = actor_path(
            self._parent, self._interface.class_name, self._name, Point(ranks[0], self._procs.extent)
        )
        return MeshFailure.of(self._name, path, ranks, cause)

    def _start(self, recipe: Packed, ranks: list[int]) -> Future[None]:
        def placed(replies: list[Message]) -> None:
            for reply in replies:
                if reply.kind is Kind.ENDED:
                    raise SupervisionError.of(
                        f"{self._name}.__init__()", self._failure([reply.rank], reply.cause())
                    )

        runs = [ranks] if len(ranks) == len(self._procs) else [[rank] for rank in ranks]
        selector = marshal.dumps((self._name, self._interface.class_name, self._interface.is_async))
        routes = [
            (Route(self._procs._list(run), Kind.SPAWN, self._id, selector, run[0]), len(run)) for run in runs
        ]
        return join([Replies(route.call(recipe, True, None), count, placed) for route, count in routes])

    def _stop(self, reason: str, grace: float) -> Future[None]:
        def check(replies: list[Message]) -> None:
            ranks = self._shape.ranks()
            if late := sorted(ranks[reply.rank] for reply in replies if reply.kind is Kind.CANCEL):
                raise TimeoutError(
                    f"ranks {late} of {self._name} are still working {grace:g} s after stop(). "
                    "To wait longer, raise the setting stop_actor_timeout"
                )

        call = Route(self._list(), Kind.STOP, self._id, printable(reason).encode()).call(NOTHING, True, grace)
        return Replies(call, len(self), check)


def select(mesh: T, region: Shape) -> T:
    """The view of a mesh that has this shape, whose ranks are those of the mesh as it was spawned."""
    whole: Any = mesh
    if not set(region.ranks()) <= set(whole._shape.ranks()):
        raise ValueError(f"{region} is not within {whole!r}")
    view: T = whole._view(region)
    return view


def spawn(
    procs: ProcMesh, name: str, cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> ActorMesh[Any]:
    if not isinstance(name, str):
        raise TypeError(f"spawn takes a name and then a class, but its first argument is {name!r}")
    interface = Interface.of(cls)
    check_arguments(f"{cls.__name__}()", interface.constructor, 1 + len(args), tuple(kwargs))
    owner = context().actor_instance
    try:
        recipe = pack((procs, owner._identity, sources_of(cls), cls, args, kwargs))
    except (TypeError, pickle.PicklingError) as error:
        if (culprit := find_unpicklable(cls, args, kwargs)) is None:
            raise
        raise type(error)(f"cannot spawn {name}: {culprit}: {error}") from error
    mesh: ActorMesh[Any] = ActorMesh(new_id(), name, str(owner), interface, procs, Shape.of(procs.extent))
    if procs._owned and procs._owned.stopped is not None:
        raise RuntimeError(f"cannot spawn {name}: its proc mesh has been stopped")
    mesh._owned = Owned(
        owner,
        mesh._id,
        mesh._list(),
        procs=procs,
        describe=mesh._view(mesh._shape)._failure,
        start=lambda ranks: mesh._start(recipe, ranks),
        stop=mesh._stop,
    )
    if procs._owned:
        procs._owned.used, procs._owned.hurried = True, False
        procs._owned.saves |= may_save(cls)
    mesh._placed = mesh._start(recipe, mesh._shape.ranks())
    return mesh
