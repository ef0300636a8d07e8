"""Tensors that are split over a mesh, and computed on in their global shape."""

from __future__ import annotations

import fnmatch
import functools
from collections.abc import Mapping
from typing import Any, TypeVar

import torch

from viceroy._base import torch_private

from ._dtensors import Distribute
from ._engine import BYTES_PER_OP, Mesh
from ._meta import Meta, Placements
from ._plans import Plan, place_of, plans, remember, signature
from ._scope import active_mesh, scope
from ._tensor import MIXED, Tensor

M = TypeVar("M", bound=torch.nn.Module)


def _placements(mesh: Mesh, tensor: torch.Tensor, axes: Mapping[str, int | None]) -> Placements:
    mesh.procs.size(list(axes))
    if not mesh.grid.labels:
        raise ValueError("a tensor cannot be sharded over a mesh of no dimensions")
    for dim, axis in axes.items():
        if axis is not None and not (isinstance(axis, int) and -tensor.dim() <= axis < tensor.dim()):
            raise IndexError(f"{dim}={axis!r} is no axis of a tensor of shape {list(tensor.shape)}")
    return tuple(None if (axis := axes.get(dim)) is None else axis % tensor.dim() for dim in mesh.grid.labels)


def _place(tensor: torch.Tensor, axes: Placements | None) -> Tensor:
    inputs = [tensor] if isinstance(tensor, Tensor) else []
    place = place_of("shard", inputs)
    values: tuple[torch.Tensor, ...] = ()
    if not inputs:
        with torch_private.without_dispatch():
            values = (tensor.detach().to("cpu", copy=True),)
        place.outbox.weigh(tensor.nbytes // BYTES_PER_OP)
    key = "place", place, axes, signature(inputs) if inputs else Meta.of(tensor)
    if (plan := plans.get(key)) is None:
        place.outbox.engine.connect()
        step = Distribute(
            name="shard", grid=place.mesh.grid, count=len(inputs), axes=axes, device=tensor.device.type
        )
        (plan := Plan(place, step, MIXED)).try_out(inputs, values)
        remember(key, plan)
        values = values if scope.recording else ()  # The trial has used them, and only a replay would again.
    placed: Tensor = plan.issue(inputs, values)
    return placed


def _layout(tensor: Tensor) -> Placements | None:
    """Where the gradient of a tensor belongs."""
    if (placements := tensor._ref.meta.placements) is None:
        return None
    return tuple(axis if isinstance(axis, int) else None for axis in placements)


def _to(tensor: Tensor, axes: Placements | None) -> Tensor:
    return tensor if tensor._ref.meta.placements == axes else _Reshard.apply(tensor, axes)


class _Reshard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axes: Placements | None) -> Tensor:
        ctx.axes = _layout(tensor)
        return _place(tensor, axes)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _to(grads[0], ctx.axes), None


def reshard(tensor: Tensor, axes: Mapping[str, int | None] | None) -> Tensor:
    if tensor.sharding is None:
        raise TypeError("this tensor is not sharded; use shard()")
    return _to(tensor, None if axes is None else _placements(tensor._ref.place.mesh, tensor, axes))


def shard(tensor: torch.Tensor, /, **axes: int | None) -> Tensor:
    """Splits an axis along each named dimension of the mesh, and copies the tensor along the others.

    A local tensor goes to the active mesh. Of a distributed one, the first proc's value is used.
    """
    if isinstance(tensor, Tensor):
        return _to(tensor, _placements(tensor._ref.place.mesh, tensor, axes))
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"shard takes a tensor, not {type(tensor).__name__}; a module needs shard_module")
    return _place(tensor, _placements(active_mesh(), tensor, axes))


def shard_module(module: M, rules: Mapping[str, Mapping[str, int | None]] | None = None) -> M:
    """Shards every parameter and buffer in place, by the first rule whose pattern matches its name.

    The rest are copied to every proc. Each gradient is brought to the layout of its parameter.
    """
    rules = rules or {}
    named = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    for pattern in rules:
        if not any(fnmatch.fnmatchcase(name, pattern) for name, _ in named):
            raise ValueError(f"{pattern!r} matches no parameter or buffer of {type(module).__name__}")
    done: dict[int, Any] = {}  # Tied weights stay tied.
    for name, tensor in named:
        if id(tensor) not in done:
            axes = next((axes for pattern, axes in rules.items() if fnmatch.fnmatchcase(name, pattern)), {})
            done[id(tensor)] = sharded = shard(tensor.detach(), **axes)
            if isinstance(tensor, torch.nn.Parameter):
                done[id(tensor)] = parameter = torch.nn.Parameter(sharded, tensor.requires_grad)
                if tensor.requires_grad:
                    parameter.register_hook(functools.partial(_to, axes=_layout(sharded)))
    for name, tensor in named:
        path, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(path), attribute, done[id(tensor)])
    return module
