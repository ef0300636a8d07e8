"""What the controller knows of tensors and meshes. Both sides describe a result with the same code."""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from viceroy._base import torch_private

# For each dimension of the mesh: the axis that is split along it, None for a copy on each proc, or torch's
# name for another placement.
Placements = tuple[int | str | None, ...]


@functools.cache
def anchor_fake_device() -> None:
    """Keeps a thread alive that holds torch's fake GPU.

    Before torch 2.13, on a machine with no GPU, that dies with the first thread that has used fake tensors.
    """
    if torch.__version__ >= "2.13":
        return
    made = threading.Event()

    def keep() -> None:
        try:
            torch_private.keep_fake_gpu()
        finally:
            made.set()
        threading.Event().wait()

    threading.Thread(target=keep, name="viceroy-fake-device", daemon=True).start()
    made.wait()


class Unsupported(NotImplementedError):
    pass


class Grid(NamedTuple):
    """A mesh, as plain data. Its ranks are those of all the engine's procs."""

    labels: tuple[str, ...]
    sizes: tuple[int, ...]
    ranks: tuple[int, ...]

    def points(self) -> dict[int, dict[str, int]]:
        indices = itertools.product(*map(range, self.sizes))
        return {r: dict(zip(self.labels, at, strict=True)) for r, at in zip(self.ranks, indices, strict=True)}

    def along(self, dims: Sequence[str], rank: int) -> tuple[int, ...]:
        """The ranks that differ from this one only in `dims`."""
        points, fixed = self.points(), [label for label in self.labels if label not in dims]
        return tuple(r for r, point in points.items() if all(point[d] == points[rank][d] for d in fixed))


class Meta(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device
    nbytes: int  # Of the storage.
    conj: bool = False
    neg: bool = False
    placements: Placements | None = None  # Only for a sharded tensor, whose shape is the global one.

    @staticmethod
    def of(tensor: torch.Tensor) -> Meta:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise Unsupported("a distributed tensor cannot be sparse, nested or quantized")
        device = tensor.device
        if device.index is not None:  # Each proc has its own GPU, and calls it the first.
            device = torch.device(device.type, 0)
        shape, stride, offset = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        if (spec := torch_private.spec_of(tensor)) is not None:
            placements = tuple(
                p.dim if type(p).__name__ == "Shard" else None if p.is_replicate() else repr(p)
                for p in spec.placements
            )
            span = offset + 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, stride, strict=True))
            nbytes = span * tensor.dtype.itemsize
            return Meta(shape, stride, offset, tensor.dtype, device, nbytes, placements=placements)
        nbytes = tensor.untyped_storage().nbytes()
        return Meta(shape, stride, offset, tensor.dtype, device, nbytes, tensor.is_conj(), tensor.is_neg())

    @staticmethod
    def dense(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Meta:
        with torch_private.without_dispatch():
            return Meta.of(torch.empty(shape, dtype=dtype, device="meta"))._replace(device=device)

    def blank(self, device: str | None = None, zeroed: bool = False) -> torch.Tensor:
        """A new tensor with this layout."""
        make = torch.zeros if zeroed else torch.empty
        flat = make(self.nbytes // self.dtype.itemsize, dtype=self.dtype, device=device or self.device.type)
        return self.flag(flat.as_strided(self.shape, self.stride, self.offset).detach())

    def flag(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.conj or self.neg:
            torch_private.set_conj(tensor, self.conj)
            torch_private.set_neg(tensor, self.neg)
        return tensor

    def __str__(self) -> str:
        sharded = "" if self.placements is None else f" sharded as {self.placements}"
        return f"{self.dtype}{list(self.shape)} on {self.device.type}{sharded}"


@dataclasses.dataclass(frozen=True, slots=True)
class Slot:
    """Stands for a tensor: an index into a call's inputs, followed by its outputs."""

    index: int


class Output(NamedTuple):
    meta: Meta | None  # None for an OpaqueRef.
    alias: int | None = None  # The slot whose storage it shares.


class Outcome(NamedTuple):
    """All that a call does, apart from the values."""

    result: Any = None  # With a Slot for each tensor.
    outputs: tuple[Output, ...] = ()
    writes: tuple[int, ...] = ()
    # Each input whose layout changes, and the output that it becomes.
    reshaped: tuple[tuple[int, int], ...] = ()


class Opaque:
    """The base of OpaqueRef, which a function may take and return as it does a tensor."""


def walk(function: Callable[[Any], Any], tree: Any) -> Any:
    """Maps the leaves of nested tuples, lists and dicts."""
    if isinstance(tree, tuple | list):
        items = [walk(function, item) for item in tree]
        return getattr(type(tree), "_make", type(tree))(items)
    if isinstance(tree, dict):
        mapped = copy.copy(tree)
        for key, item in tree.items():
            mapped[key] = walk(function, item)
        return mapped
    return function(tree)


def storage_of(value: Any) -> int | None:
    if not isinstance(value, torch.Tensor):
        return None
    return torch_private.storage_identity(torch_private.local(value))


def _version(value: Any) -> int:
    return (
        torch_private.version_of(value) if isinstance(value, torch.Tensor) and not value.is_inference() else 0
    )


def _meta(value: Any) -> Meta | None:
    return Meta.of(value) if isinstance(value, torch.Tensor) else None


def observe(
    function: Callable[[list[Any]], Any], inputs: Sequence[Any], exact: bool = False
) -> tuple[Outcome, list[Any]]:
    """Calls a function on real or fake tensors. Gives what it did, and its outputs.

    Unless `exact`, even an input that is returned is an output: `lambda x: x` predicts any result like `x`.
    """
    # Several placeholders may share one value, and a change of layout is meant for only one of them.
    values = [value.detach() if isinstance(value, torch.Tensor) else value for value in inputs]
    before = [(_meta(value), _version(value), storage_of(value)) for value in values]
    result = function(values.copy())
    slots = {id(value): index for index, value in enumerate(values)}
    storages = {storage: index for index, (_, _, storage) in reversed(list(enumerate(before)))}
    outputs: list[Output] = []

    def add(value: Any) -> int:
        index, meta, storage = len(values), _meta(value), storage_of(value)
        outputs.append(Output(meta, storages.get(storage) if storage else None))
        storages.setdefault(storage, index)
        values.append(value)
        return index

    def leaf(value: Any) -> Any:
        if not isinstance(value, torch.Tensor | Opaque):
            return value
        if not exact or id(value) not in slots:
            slots[id(value)] = add(value)
        return Slot(slots[id(value)])

    writes = tuple(i for i, (_, version, _) in enumerate(before) if _version(values[i]) != version)
    reshaped = tuple(
        (i, add(values[i]))
        for i, (meta, _, storage) in enumerate(before)
        if (_meta(values[i]), storage_of(values[i])) != (meta, storage)
    )
    result = walk(leaf, result)
    return Outcome(result, tuple(outputs), writes, reshaped), values[len(inputs) :]
