"""Program-wide singletons, which live in the client."""

from __future__ import annotations

from typing import Any, TypeVar

from . import runtime
from ._actor import Actor, endpoint
from ._context import context, this_proc
from ._errors import MeshFailure
from .futures import Future

T = TypeVar("T")


class Controllers(Actor):
    def __init__(self) -> None:
        self._meshes: dict[str, Any] = {}
        self._failures: dict[str, MeshFailure] = {}

    @endpoint
    def get(self, name: str, cls: type[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name in self._failures:
            raise RuntimeError(f"the controller {name} has failed: {self._failures[name].report()}")
        if name not in self._meshes:
            self._meshes[name] = this_proc().spawn(name, cls, *args, **kwargs)
        return self._meshes[name]

    def __supervise__(self, failure: MeshFailure) -> bool:
        self._failures[failure.mesh_name] = failure
        return True


def get_or_spawn_controller(name: str, Class: type[T], *args: Any, **kwargs: Any) -> Future[T]:
    """The one actor of this name in the whole program. The first request spawns it."""
    context()
    assert runtime.controllers is not None
    return runtime.controllers.get.call_one(name, Class, args, kwargs)
