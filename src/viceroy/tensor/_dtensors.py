"""The steps for sharded tensors, each of which is a DTensor on its workers."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from typing import Any

import torch
import torch.distributed as dist

from viceroy._base import torch_private

from ._calls import Call, Operator
from ._executor import Executor, Op
from ._failures import Tainted
from ._meta import Grid, Meta, Outcome, Placements, Unsupported, storage_of, walk
from ._random import FORGOTTEN, Forgotten, Generators, draw, seed_of


@functools.cache
def _api() -> Any:
    """Imports DTensor at first use. The import is slow, and most programs do not need it."""
    import torch.distributed.tensor

    return torch.distributed.tensor


def _device_mesh(executor: Executor, grid: Grid, device: str) -> Any:
    if (grid, device) not in executor.device_meshes:
        groups = [executor.group(grid.along([dim], executor.rank)) for dim in grid.labels]
        ranks = torch.tensor(grid.ranks).view(grid.sizes)
        # DTensor's caches take meshes of equal ranks and names for the same, whatever their groups.
        names = tuple(f"{dim}@{executor.groups.name}.{executor.stream}" for dim in grid.labels)
        mesh = _api().DeviceMesh.from_group(groups, device, ranks, mesh_dim_names=names)
        executor.device_meshes[grid, device] = mesh
    return executor.device_meshes[grid, device]


def _placements(axes: Placements) -> list[Any]:
    return [_api().Replicate() if axis is None else _api().Shard(axis) for axis in axes]


def _without_sums(tensor: Any) -> list[Any]:
    return [_api().Replicate() if p.is_partial() else p for p in tensor.placements]


@dataclasses.dataclass(kw_only=True, eq=False)
class Collective(Call):
    """A call in which DTensor may communicate. The controller cannot tell whether it will.

    Its first run is a trial, on which all procs agree. Later, a proc whose inputs are tainted runs it on
    zeros in the same layouts, so that its peers do not wait.
    """

    agrees: bool = True
    layouts: list[tuple[Meta, Any]] = dataclasses.field(default_factory=list)

    def observe(self, op: Op, values: Op) -> tuple[Outcome, list[Any]]:
        found = super().observe(op, values)
        inputs = self.executor.read(self.inputs(op))
        self.layouts = [(Meta.of(torch_private.local(t)), torch_private.spec_of(t)) for t in inputs]
        self.agrees = False
        return found

    def fail(self, op: Op, error: BaseException) -> None:
        if self.layouts and self.executor.failure_of(self.inputs(op)):
            inputs = []
            for meta, spec in self.layouts:
                zeros = meta.blank(zeroed=True)
                inputs.append(zeros if spec is None else _api().DTensor(zeros, spec, requires_grad=False))
            try:
                self.compute(inputs, op[2 + self.count + len(self.outcome.outputs) :])
            except Exception as second:  # DTensor communicates before it computes.
                error = error if isinstance(error, Tainted) else second
        super().fail(op, error)


@dataclasses.dataclass(kw_only=True, eq=False)
class ShardedOperator(Collective, Operator):
    simple: bool = True  # Whether DTensor can be called with no adapting before or after.

    def compute(self, inputs: list[Any], values: Op) -> Any:
        api = _api()
        mesh = next(t.device_mesh for t in inputs if isinstance(t, api.DTensor))

        def replicate(tensor: Any) -> Any:
            if isinstance(tensor, api.DTensor) or tensor.dim() == 0:
                return tensor
            self.simple = False
            return api.DTensor.from_local(tensor, mesh, _placements((None,) * mesh.ndim))

        def settle(value: Any) -> Any:
            """Resolves a masked partial sum at once, since its mask can be used only once."""
            if not isinstance(value, api.DTensor):
                return value
            if self.name == "aten.empty_like.default" and any(p.is_partial() for p in value.placements):
                self.simple = False  # Dropout fills one as its mask, which must not be summed.
                return api.DTensor.from_local(
                    value.to_local(), mesh, _without_sums(value), shape=value.shape, stride=value.stride()
                )
            usual = [api.Replicate() if hasattr(p, "mask_buffer") else p for p in value.placements]
            if usual == list(value.placements):
                return value
            self.simple = False
            return value.redistribute(mesh, usual)

        return walk(settle, super().compute([replicate(tensor) for tensor in inputs], values))

    def run(self, op: Op) -> None:
        if self.run_checked(op) and self.simple and not self.outcome.reshaped:
            vars(self)["run"] = self.compile()


class _Seeded(torch_private.TorchDispatchMode):
    """Seeds only the local operators. A stream that held the generator in a collective could deadlock."""

    def __init__(self, generators: Generators, device: str, seed: int) -> None:
        super().__init__()
        self._generators, self._device, self._seed = generators, device, seed

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _api().DTensor in types:
            return NotImplemented
        # DTensor also runs an operator on fake tensors, and only on its first use.
        if torch.Tag.nondeterministic_seeded not in func.tags or torch_private.active_fake_mode():
            return func(*args, **kwargs or {})
        with self._generators.aside(self._device, self._seed):
            self._seed = seed_of(self._seed, 1 << 24)  # For the next, if DTensor has decomposed the operator.
            return func(*args, **kwargs or {})


@dataclasses.dataclass(kw_only=True, eq=False)
class ShardedRandomOperator(ShardedOperator):
    """Procs that hold the same shard of the result draw the same numbers. Its ops carry a ticket too."""

    simple: bool = False
    splits: list[bool] | None = None  # Whether the result is split, for each dimension of the mesh.

    def compute(self, inputs: list[Any], values: Op) -> Any:
        written = [inputs[index] for index in self.outcome.writes]
        if any(p.is_partial() for tensor in written for p in tensor.placements):
            raise Unsupported(f"{self.name} cannot fill a tensor with a pending sum; reshard() it first")
        inputs = [_summed(tensor) for tensor in inputs]
        first = next(t for t in written + inputs if isinstance(t, _api().DTensor))
        seed, splits = self._shared_seed(values), self.splits or _splits(first)
        result = self._compute(inputs, values, first.device.type, seed, splits)
        if self.splits is None and not written:
            self.splits = _splits(result[0] if isinstance(result, tuple | list) else result)
            if self.splits != splits:  # DTensor has resharded the inputs, so the seeds were wrong.
                result = self._compute(inputs, values, first.device.type, seed, self.splits)
        return result

    def _shared_seed(self, values: Op) -> int:
        """A seed from the first proc, since the program may have seeded each proc differently."""
        executor, ranks, seed = self.executor, self.grid.ranks, torch.tensor([-1])
        if executor.rank == ranks[0]:
            ticket = executor.ticket(*values[-2:])
            with contextlib.suppress(Forgotten), executor.generators.drawing("cpu", *ticket):
                seed = torch.tensor(draw(1))
        if len(ranks) > 1:
            dist.broadcast(seed, ranks[0], group=executor.group(ranks))
        if seed < 0:  # On all procs, so that none waits for another.
            raise Forgotten(FORGOTTEN)
        return int(seed)

    def _compute(self, inputs: list[Any], values: Op, device: str, seed: int, splits: list[bool]) -> Any:
        shard, position = 0, self.grid.ranks.index(self.executor.rank)
        for size, is_split in zip(reversed(self.grid.sizes), reversed(splits), strict=True):
            position, index = divmod(position, size)
            shard = shard * size + index * is_split
        # DTensor's own seeding is only for GPUs, and needs every proc of the spawn.
        with (
            torch_private.without_dtensor_seeding(),
            _Seeded(self.executor.generators, device, seed_of(seed, shard)),
        ):
            return super().compute(inputs, values)


def _summed(tensor: Any) -> Any:
    """Resolves a pending sum first, since few random operators are linear."""
    if not any(p.is_partial() for p in getattr(tensor, "placements", ())):
        return tensor
    return tensor.redistribute(placements=_without_sums(tensor))


def _splits(tensor: Any) -> list[bool]:
    return [not (p.is_replicate() or p.is_partial()) for p in tensor.placements]


@dataclasses.dataclass(kw_only=True, eq=False)
class Distribute(Collective):
    """Shards a tensor or an op's value, reshards a sharded one, or with no `axes` gathers it."""

    axes: Placements | None
    device: str

    def compute(self, inputs: list[Any], values: Op) -> Any:
        api, (tensor,) = _api(), inputs or values
        mesh = _device_mesh(self.executor, self.grid, self.device)
        if not isinstance(tensor, api.DTensor):
            assert self.axes is not None
            whole = tensor.to(self.device, copy=True)
            placed = api.distribute_tensor(
                whole, mesh, _placements(self.axes), src_data_rank=0 if inputs else None
            )
        else:
            placed = tensor.redistribute(mesh, _placements(self.axes or (None,) * mesh.ndim))
        local = torch_private.local(placed)
        local = local.wait() if hasattr(local, "wait") else local
        # The result is no view of the input, and must not keep a whole tensor alive for one piece.
        if storage_of(local) == storage_of(tensor) or local.untyped_storage().nbytes() > local.nbytes:
            local = local.clone()
        return (
            local
            if self.axes is None
            else api.DTensor(local, torch_private.spec_of(placed), requires_grad=False)
        )

    def run(self, op: Op) -> None:
        if self.tried is not None:
            self.run_checked(op)
        else:
            self.executor.values[op[2 + self.count]] = self.compute(
                self.executor.read(self.inputs(op)), op[3:]
            )
