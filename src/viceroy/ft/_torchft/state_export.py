"""A Manager's state on its way to a healer: a description, and large tensors that are read in place."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from viceroy import _core
from viceroy._base import torch_private
from viceroy._base.tensors import is_sharded, local
from viceroy.ft._state import snapshot

_INLINE_BYTES = 4096
_MOST_TENSORS = 60_000  # A transport has 65,536 keys. Any further tensors are sent inline.


def _sharding(tensor: Any) -> str:
    return repr((tensor.device_mesh.shape, tensor.device_mesh.mesh_dim_names, tensor.placements))


def _export(tensor: Tensor) -> Any:
    return torch.utils.dlpack.to_dlpack(tensor.view(-1).view(torch.uint8))


def describe(state: Callable[[], Any]) -> tuple[bytes, list[Any]]:
    """Returns the state's description, and the tensors that a healer reads in place.

    If `state` raises, the traceback is sent as the description. So the error ends the healer, and not every
    donor.
    """
    exported: list[Any] = []
    known: dict[object, tuple[int, Tensor]] = {}  # Tied weights travel once.

    def refer(value: object) -> object:
        if not isinstance(value, Tensor):
            return None
        part = local(value).detach()
        if type(part) is not Tensor or part.layout != torch.strided or part.is_quantized:
            raise TypeError(f"only dense tensors and DTensors can be healed, not this {type(part).__name__}")
        sharding = (_sharding(value), tuple(value.shape), value.stride()) if is_sharded(value) else None
        # The tensor keeps its order in memory, since fused optimizers expect that to match the parameter's.
        order = [*range(part.dim())]
        if not part.is_contiguous():
            order.sort(key=part.stride, reverse=True)
        part = part.permute(order)
        if part.nbytes < _INLINE_BYTES or len(exported) == _MOST_TENSORS:
            return snapshot.encode(part), (), "", order, part.is_cuda, sharding
        key = part.data_ptr(), part.shape, part.stride(), part.dtype
        if key not in known:
            known[key] = len(exported), part
            exported.append(_export(part.contiguous()))
        dtype = str(part.dtype).removeprefix("torch.")
        return known[key][0], tuple(part.shape), dtype, order, part.is_cuda, sharding

    try:
        return snapshot.encode(state(), refer), exported
    except Exception:
        return snapshot.encode(traceback.format_exc()), []


def _in_place(description: bytes, targets: object) -> dict[int, Tensor]:
    """The tensors in `targets` that match one of the donor's large ones in path, shape, type and layout."""
    offered = dict(torch_private.tree_flatten_with_path(targets)[0])
    outline = snapshot.decode(description, lambda reference: SimpleNamespace(reference=reference))
    room: dict[int, Tensor] = {}
    taken = set()
    for path, leaf in torch_private.tree_flatten_with_path(outline)[0]:
        if not isinstance(leaf, SimpleNamespace) or not isinstance(target := offered.get(path), Tensor):
            continue
        source, shape, dtype, order, *_ = leaf.reference
        if isinstance(source, bytes) or source in room or target.dim() != len(order):
            continue
        part = local(target).detach().permute(order)
        fits = (part.shape, part.dtype) == (shape, getattr(torch, dtype)) and part.is_contiguous()
        if fits and part.data_ptr() not in taken:
            room[source] = part
            taken.add(part.data_ptr())
    return room


@dataclass(frozen=True)
class Room:
    state: dict[str, Any]
    tensors: dict[int, Tensor]
    """The state's tensors that are still to be filled, by their index among the donor's."""
    kind: _core.Destination

    def exported(self) -> list[Any]:
        return [_export(self.tensors[index]) for index in range(len(self.tensors))]


def make_room(
    description: bytes,
    device: torch.device,
    own_state: Callable[[], Any],
    targets: object,
    earlier: Room | None,
) -> Room:
    """Builds the state that a heal will fill. It reuses an `earlier` try's tensors, which may be right."""
    room = _in_place(description, targets) if targets else {}
    kind = _core.Destination.own if room else _core.Destination.used if earlier else _core.Destination.fresh
    taken = {tensor.data_ptr() for tensor in room.values()}
    used = {at: t for at, t in earlier.tensors.items() if t.data_ptr() not in taken} if earlier else {}
    examples: dict[str, Any] = {}

    def note(value: object) -> object:
        if isinstance(value, Tensor) and is_sharded(value):
            examples[_sharding(value)] = value
        return 0 if isinstance(value, Tensor) else None

    def resolve(reference: Any) -> Tensor:
        source, shape, dtype, order, on_gpu, sharding = reference
        where = device if on_gpu else torch.device("cpu")
        if isinstance(source, bytes):
            part: Tensor = snapshot.decode(source).to(where)
        elif source in room:
            part = room[source]
        elif source in used and (used[source].shape, used[source].dtype) == (shape, getattr(torch, dtype)):
            part = room[source] = used[source]
        else:
            try:
                part = torch.empty(shape, dtype=getattr(torch, dtype), device=where)
            except torch.OutOfMemoryError:
                part = torch.empty(shape, dtype=getattr(torch, dtype))
            room[source] = part
        part = part.permute([order.index(dim) for dim in range(len(order))])
        if not sharding:
            return part
        from torch.distributed.tensor import DTensor

        if not examples:  # The donor's mesh names the donor's process groups, so a local mesh is needed.
            snapshot.encode(own_state(), note)
        if (example := examples.get(sharding[0])) is None:
            raise ValueError(f"the donor has a tensor that is sharded like none here: {sharding[0]}")
        spec = torch_private.spec_like(example, torch.Size(sharding[1]), sharding[2], part.dtype)
        return DTensor(part, spec, requires_grad=False)  # Unlike from_local, this never moves the part.

    state = snapshot.decode(description, resolve)
    if isinstance(state, str):
        raise RuntimeError(f"the donor could not give its state:\n{state}")
    return Room(state, room, kind)
