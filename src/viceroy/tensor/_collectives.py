"""Combining tensors across a mesh, and moving them to another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch

from viceroy.actor import ProcMesh

from ._borrows import move
from ._calls import Rank
from ._engine import mesh_of
from ._meta import Grid, Meta, Outcome, Output, Slot, walk
from ._packing import dimensions
from ._plans import Plan, check_writes, place_of, plans, remember, signature, state_of
from ._scope import Stream, activate, scope
from ._tensor import MIXED, VARIES, Tensor
from ._transfers import REDUCTIONS, Reduce, Send

T = TypeVar("T")


def _not_sharded(name: str, tensor: Tensor) -> Meta:
    if tensor.sharding is not None:
        raise TypeError(f"{name} does not take a sharded tensor; use reshard() or full_tensor()")
    return tensor._ref.meta


def reduce_one(
    tensor: Tensor, dims: str | Sequence[str], reduction: str, scatter: bool, mesh: Any, out: Tensor | None
) -> Tensor:
    if mesh is not None:
        raise NotImplementedError("reduce does not take mesh=; follow it with to_mesh()")
    if out is not None and not isinstance(out, Tensor):
        raise TypeError("reduce cannot write to a local tensor")
    inputs = [tensor] if out is None or out is tensor else [tensor, out]
    if torch.is_grad_enabled() and any(t.requires_grad for t in inputs):
        raise TypeError("reduce has no derivative, and was given a tensor that requires grad; detach() it")
    key = (
        "reduce",
        dims if isinstance(dims, str) else tuple(dims),
        reduction,
        scatter,
        out is None,
        signature(inputs),
    )
    plan = plans.get(key) or remember(key, _plan_reduce(inputs, dims, reduction, scatter, out))
    result: Tensor = plan.issue(inputs)
    return result


def _plan_reduce(
    inputs: list[Tensor], dims: str | Sequence[str], reduction: str, scatter: bool, out: Tensor | None
) -> Plan:
    place, meta = place_of("reduce", inputs), _not_sharded("reduce", inputs[0])
    procs = place.mesh.procs
    dims, shape, fractional = (
        dimensions(dims, procs),
        meta.shape,
        meta.dtype.is_floating_point or meta.dtype.is_complex,
    )
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {', '.join(REDUCTIONS)}, not {reduction!r}")
    if (scatter or reduction == "stack") and len(dims) != 1:
        raise ValueError(f"stack and scatter need exactly one dimension, not {dims}")
    if (
        (reduction in ("band", "bor", "bxor") and fractional)
        or (reduction == "avg" and not fractional)
        or (reduction in ("product", "min", "max") and meta.dtype.is_complex)
    ):
        raise TypeError(f"the reduction {reduction!r} is not defined for {meta.dtype}")
    if scatter and shape[:1] != (procs.size(dims),):
        raise TypeError(
            f"to scatter along {dims[0]}, the first axis of {list(shape)} must be {procs.size(dims)}"
        )
    shape = (procs.size(dims),) * (reduction == "stack") + (shape[1:] if scatter else shape)
    made = Meta.dense(shape, meta.dtype, meta.device)
    outcome = Outcome(Slot(1), (Output(made),))
    if out is not None:
        if out is inputs[0] and (scatter or reduction == "stack"):
            raise ValueError("reduce_ can neither scatter nor stack")
        if str(_not_sharded("reduce", out)) != str(made):
            raise TypeError(f"reduce gives {made}, and out is {out._ref.meta}")
        outcome = Outcome(Slot(len(inputs) - 1), writes=(len(inputs) - 1,))
        check_writes("reduce", inputs, outcome.writes)
    place.outbox.engine.connect()
    step = Reduce(
        name="reduce",
        grid=place.mesh.grid,
        count=len(inputs),
        outcome=outcome,
        dims=dims,
        reduction=reduction,
        scatter=scatter,
        source=meta,
    )
    alike = procs.size(dims) == len(procs) and not scatter
    return Plan(place, step, MIXED if alike else MIXED | VARIES if scatter else MIXED | state_of(inputs))


def send(tensor: Tensor, picked: dict[str, Any], procs: ProcMesh, stream: Stream | None) -> Tensor:
    if not isinstance(procs, ProcMesh):
        raise TypeError(f"to_mesh takes a proc mesh, not {procs!r}")
    key = "send", repr(picked), procs, signature([tensor])
    plan = plans.get(key) or remember(key, _plan_send(tensor, picked, procs))
    sent: Tensor = plan.issue([tensor])
    return sent if stream in (None, scope.stream) else move(sent, stream)


def _plan_send(tensor: Tensor, picked: dict[str, Any], procs: ProcMesh) -> Plan:
    place, meta = place_of("to_mesh", [tensor]), _not_sharded("to_mesh", tensor)
    engine, source = place.outbox.engine, place.mesh.procs.slice(**picked)
    if procs.all_procs != engine.procs:
        raise ValueError("to_mesh needs two views of the procs of one spawn_procs() call")
    if any(procs.sizes.get(dim) != size for dim, size in source.extent.items()):
        raise ValueError(f"to_mesh needs each dimension of {source.extent} in {procs.extent}, with that size")
    origin: Grid = engine.mesh(source).grid
    senders = {tuple(point.values()): rank for rank, point in origin.points().items()}
    target = engine.mesh(procs)
    routes = [
        (senders[tuple(at[dim] for dim in origin.labels)], rank) for rank, at in target.grid.points().items()
    ]
    engine.connect()
    step = Send(
        name="to_mesh",
        grid=place.mesh.grid,
        count=1,
        outcome=Outcome(Slot(1), (Output(Meta.dense(meta.shape, meta.dtype, meta.device)),)),
        routes=tuple(routes),
        agrees=bool(state_of([tensor]) & MIXED),
    )
    return Plan(place, step, state_of([tensor]) & VARIES if len(source) > 1 else 0, target.on(scope.stream))


def _each(tree: T, function: Callable[[Any], Any]) -> T:
    mapped: T = walk(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, tree)
    return mapped


def _each_distributed(name: str, tree: T, function: Callable[..., Any], *arguments: Any) -> T:
    def one(tensor: torch.Tensor) -> Any:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} was given a local tensor")
        return function(tensor, *arguments)

    return _each(tree, one)


def reduce(
    tensors: T,
    dims: str | Sequence[str],
    reduction: str = "sum",
    scatter: bool = False,
    mesh: ProcMesh | None = None,
) -> T:
    """`Tensor.reduce` on each tensor in nested containers."""
    return _each_distributed("reduce", tensors, Tensor.reduce, dims, reduction, scatter, mesh)


def reduce_(
    tensors: T,
    dims: str | Sequence[str],
    reduction: str = "sum",
    scatter: bool = False,
    mesh: ProcMesh | None = None,
) -> T:
    """As `reduce`, in place."""
    return _each_distributed("reduce_", tensors, Tensor.reduce_, dims, reduction, scatter, mesh)


def to_mesh(tensors: T, mesh: ProcMesh, stream: Stream | None = None) -> T:
    """`Tensor.to_mesh` on each tensor in nested containers. Each proc gets a copy of a local one."""

    def one(tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, Tensor):
            return tensor.to_mesh(mesh, stream)
        with activate(mesh), (stream or scope.stream).activate():
            lifted: torch.Tensor = torch.ops.aten.lift_fresh(tensor.detach().cpu())
            return lifted.to(tensor.device.type)

    return _each(tensors, one)


class Slicing(Generic[T]):
    """Tensors, and the procs that a following `to_mesh` sends them from."""

    def __init__(self, tensors: T, dims: dict[str, Any]) -> None:
        self._tensors, self._dims = tensors, dims
        _each_distributed("slice_mesh", tensors, lambda t: t.mesh.slice(**dims))

    def to_mesh(self, mesh: ProcMesh, stream: Stream | None = None) -> T:
        """Copies of the chosen procs' tensors, on the procs of that mesh."""
        return _each(self._tensors, lambda t: send(t, self._dims, mesh, stream))


def slice_mesh(tensors: T, /, **dims: Any) -> Slicing[T]:
    """Picks the procs that a following `to_mesh` sends from."""
    return Slicing(tensors, dims)


def rank_tensor(procs: ProcMesh, dims: str | Sequence[str]) -> Tensor:
    """Each proc's index along those dimensions, as a scalar."""
    place, names = mesh_of(procs).on(scope.stream), dimensions(dims, procs)
    if (plan := plans.get(key := ("rank", place, names))) is None:
        outcome = Outcome(Slot(0), (Output(Meta.dense((), torch.int64, torch.device("cpu"))),))
        plan = remember(
            key, Plan(place, Rank(grid=place.mesh.grid, count=0, outcome=outcome, dims=names), VARIES)
        )
    rank: Tensor = plan.issue([])
    return rank
