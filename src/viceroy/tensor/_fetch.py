"""Bringing values back to the controller."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import torch

from viceroy._base import torch_private
from viceroy._base.extras import install_command
from viceroy.actor import Future, returns_future

from ._calls import unpack
from ._engine import Mesh, wait
from ._executor import Executor
from ._packing import Packer
from ._plans import place_of
from ._scope import no_mesh, scope
from ._tensor import Handle, Tensor, placeholder

T = TypeVar("T")


def check_may_wait(name: str) -> None:
    if scope.coalescing:
        raise NotImplementedError(
            f"{name} needs a value from the procs, which cannot be fetched while coalescing"
        )
    if scope.recording:
        raise NotImplementedError(
            f"{name} needs a tensor's value, which a replay could not act on. "
            "If an optimizer asked for it, give that fused=True, or if it has no such option, "
            "step it outside the replayed function"
        )


def _read(ids: list[int], rank: int | None, executor: Executor) -> list[Any] | None:
    """Every proc looks for a failure, and one or all send the values."""

    def on_cpu(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        value = value.cpu().resolve_conj().resolve_neg()
        return value.clone() if value.untyped_storage().nbytes() != value.nbytes else value

    values = executor.read(ids)
    return list(map(on_cpu, values)) if rank in (None, executor.rank) else None


def _whole(handles: Sequence[Handle]) -> list[Handle]:
    def whole(handle: Handle) -> Handle:
        if not isinstance(handle, Tensor) or handle.sharding is None:
            return handle
        with handle.stream.activate():
            return placeholder(handle._ref).full_tensor()  # type: ignore[no-any-return]

    return list(map(whole, handles))


def position_of(mesh: Mesh, shard: dict[str, int] | None, coordinates: dict[str, int]) -> int:
    point, position = {**(shard or {}), **coordinates}, 0
    mesh.procs.size(list(point))
    for dim, size in mesh.procs.extent.items():
        if not 0 <= (index := point.get(dim, 0)) < size:
            raise IndexError(f"{dim}={index} is not within {mesh.procs.extent}")
        position = position * size + index
    return position


@returns_future
async def _ready(value: Any) -> Any:
    return value


def fetch_shard(obj: T, shard: dict[str, int] | None = None, **coordinates: int) -> Future[T]:
    """A copy of `obj` in which each distributed tensor is one proc's, and each sharded one is whole."""
    check_may_wait("fetch_shard")
    data = (packer := Packer()).pack(obj)
    if not packer.handles:
        return _ready(obj)
    place = place_of("fetch_shard", packer.handles, any_stream=True)
    position, handles = position_of(place.mesh, shard, coordinates), _whole(packer.handles)
    question = functools.partial(_read, [h._ref.id for h in handles], place.mesh.grid.ranks[position])
    return place.ask(question).map(lambda answers: unpack(data, answers.get(position).__getitem__))


def inspect(obj: T, shard: dict[str, int] | None = None, **coordinates: int) -> T:
    """Waits for `fetch_shard`."""
    return wait(fetch_shard(obj, shard, **coordinates))


def show(obj: T, shard: dict[str, int] | None = None, **coordinates: int) -> Any:
    """Draws what `inspect` gives, with the package torchshow."""
    try:
        import torchshow
    except ImportError as error:
        raise ModuleNotFoundError(f"show needs torchshow: {install_command('show')}") from error
    value = inspect(obj, shard, **coordinates)
    with no_mesh.activate():
        return torchshow.show(value)


def common_value(tensor: Tensor) -> torch.Tensor:
    """Fetches the value. It must be the same on every proc, since one program cannot branch on several."""
    check_may_wait("reading a tensor")
    place, (whole,) = place_of("reading a tensor", [tensor], any_stream=True), _whole([tensor])
    (first,), *others = wait(place.ask(functools.partial(_read, [whole._ref.id], None))).values()
    with torch_private.without_dispatch():
        if not all(((first == other) | ((first != first) & (other != other))).all() for (other,) in others):
            raise ValueError("this tensor differs between procs; reduce() it, or inspect() one proc's")
    value: torch.Tensor = first
    return value
