"""Placeholders: what the controller holds in place of the workers' values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from viceroy._base import torch_private
from viceroy.actor import ProcMesh

from . import _operations
from ._engine import Place, new_id
from ._meta import Meta, Opaque
from ._scope import Stream, misuse, on_mesh, scope

if TYPE_CHECKING:
    from ._collectives import Slicing

# The bits of a storage's state. The first two pass from inputs to outputs.
VARIES = 1  # The procs may hold different values.
MIXED = 2  # It depends on a collective, so one proc's failure may have made the others' values wrong.
KNOWN = 4  # The controller has a copy of this scalar.
FROZEN = 8  # It is part of a read-only borrow.
LENT = 16  # It is borrowed mutably.
RETURNED = 32  # It is a borrow's alias, and the borrow was dropped.
INHERITED = VARIES | MIXED


class Storage:
    """Shared by the views of one tensor."""

    readers = 0
    constant: torch.Tensor

    def __init__(self, state: int) -> None:
        self.state = state


class Ref:
    """One value on each proc of a mesh, which is freed with this object."""

    __slots__ = ("__weakref__", "id", "meta", "place", "storage")

    def __init__(self, place: Place, meta: Any, storage: Storage) -> None:
        self.id, self.place, self.storage = new_id(), place, storage
        self.meta: Meta = meta  # None for an OpaqueRef.

    def __del__(self) -> None:
        self.place.outbox.free(self.id)


class _Dropped:
    def __getattr__(self, name: str) -> Any:
        raise misuse("this tensor was dropped")


_make = torch_private.make_wrapper_subclass
_data = torch_private.data_descriptor


def placeholder(ref: Ref) -> Any:
    if (meta := ref.meta) is None:
        handle: Any = OpaqueRef()
    else:
        shape, stride, offset, dtype, device, _, conj, neg, _ = meta
        handle = _make(Tensor, shape, stride, offset, None, dtype, torch.strided, device)
        if conj or neg:
            meta.flag(handle)
    handle._ref = ref
    return handle


def rebind(tensor: Tensor, ref: Ref) -> None:
    """Makes a placeholder stand for another value, which may have another layout."""
    with torch_private.without_dispatch():
        _data.__set__(tensor, placeholder(ref))
    tensor._ref = ref


class Tensor(torch.Tensor):
    """Stands for one tensor on each proc of a mesh, or for one that is sharded over them."""

    _ref: Ref

    __torch_function__: Any = torch_private.disabled_torch_function

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _operations.dispatch(func, args, kwargs)

    @property
    def mesh(self) -> ProcMesh:
        """The procs that hold it."""
        return self._ref.place.mesh.procs

    @property
    def stream(self) -> Stream:
        """The stream that it belongs to."""
        return self._ref.place.outbox.stream

    @property
    def sharding(self) -> dict[str, int | str] | None:
        """By dimension of the mesh, the axis that is split or a pending reduction. None if not sharded."""
        if (placements := self._ref.meta.placements) is None:
            return None
        return {dim: how for dim, how in zip(self.mesh.extent, placements, strict=True) if how is not None}

    def drop(self) -> None:
        """Frees it now. Its memory lasts while views of it do."""
        self._ref = _Dropped()  # type: ignore[assignment]

    def reduce(
        self,
        dims: str | Sequence[str],
        reduction: str = "sum",
        scatter: bool = False,
        mesh: ProcMesh | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Combines the tensors of the procs that differ in `dims`, or with `()` of all."""
        return _operations.reduce_one(self, dims, reduction, scatter, mesh, out)

    def reduce_(
        self,
        dims: str | Sequence[str],
        reduction: str = "sum",
        scatter: bool = False,
        mesh: ProcMesh | None = None,
    ) -> Tensor:
        """As `reduce`, in place."""
        return _operations.reduce_one(self, dims, reduction, scatter, mesh, self)

    def to_mesh(self, mesh: ProcMesh, stream: Stream | None = None) -> Tensor:
        """A copy on other procs of the same spawn, outside autograd."""
        return _operations.send(self, {}, mesh, stream)

    def slice_mesh(self, **dims: Any) -> Slicing[Tensor]:
        """Picks the procs that a following `to_mesh` sends from."""
        return _operations.slice_mesh(self, **dims)

    def reshard(self, **axes: int | None) -> Tensor:
        """The same sharded tensor, split along these dimensions of the mesh and copied along the others."""
        return _operations.reshard(self, axes)

    def full_tensor(self) -> Tensor:
        """The whole of a sharded tensor, on every proc."""
        return _operations.reshard(self, None)

    @property
    def data(self) -> torch.Tensor:
        """The same values outside autograd. Assigning to it makes this tensor stand for the other's."""
        alias: torch.Tensor = _data.__get__(self)
        return alias

    @data.setter
    def data(self, other: torch.Tensor) -> None:
        if not isinstance(other, Tensor):
            raise TypeError("the data of a distributed tensor cannot be a local tensor")
        rebind(self, other._ref)

    def backward(self, *args: Any, **kwargs: Any) -> None:
        """As in torch, with this tensor's mesh active."""
        with on_mesh(self._ref.place.mesh):  # Some derivatives call factories.
            super().backward(*args, **kwargs)

    def tolist(self) -> Any:
        """Fetches the value, which must be the same on every proc."""
        return _operations.common_value(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """Fetches the value, which must be the same on every proc."""
        return _operations.common_value(self).numpy()

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        if not self.is_leaf:
            raise RuntimeError("only a leaf of the autograd graph can be deep-copied")
        copy = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update({name: value for name, value in vars(self).items() if name != "_ref"})
        copy.grad = None if self.grad is None else self.grad.clone()
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError(
            "a distributed tensor can be sent only as an argument to its own procs; fetch it first"
        )

    def __reduce_for__(self, procs: ProcMesh) -> Any:
        return _operations.send_with_call(self, procs)

    def __repr__(self) -> str:  # type: ignore[override]
        if isinstance(self._ref, _Dropped):
            return "viceroy.Tensor(dropped)"
        return f"viceroy.Tensor({self._ref.meta}, mesh={self.mesh.extent}, stream={self.stream.name!r})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec and self.dim() == 0 else repr(self)


def _naming_misuse(operator: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def apply(self: Any, other: Any) -> Any:
        result = operator(self, other)
        if result is NotImplemented and (error := scope.misuse):
            scope.misuse = None
            if isinstance(other, torch.Tensor | int | float | complex):
                raise error
        return result

    return apply


for _name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift eq ne lt le gt ge".split():  # noqa: SIM905
    for _method in (f"__{_name}__", f"__r{_name}__", f"__i{_name}__"):
        if hasattr(torch.Tensor, _method):
            setattr(Tensor, _method, _naming_misuse(getattr(torch.Tensor, _method)))

torch_private.support_foreach(Tensor)


class OpaqueRef(Opaque):
    """Wraps an object that a remote function returns. It stays on its proc, for later functions to take."""

    _ref: Ref

    def __init__(self, value: Any = None) -> None:
        self._value = value

    @property
    def value(self) -> Any:
        """The object. Only a remote function can read or replace it."""
        if hasattr(self, "_ref"):
            raise RuntimeError("the value of an OpaqueRef is on the procs; pass the ref to a remote function")
        return self._value

    @value.setter
    def value(self, value: Any) -> None:
        self.value  # noqa: B018  (it raises on the controller)
        self._value = value

    def __reduce_for__(self, procs: ProcMesh) -> Any:
        return _operations.send_with_call(self, procs) if hasattr(self, "_ref") else NotImplemented


Handle = Tensor | OpaqueRef


def is_handle(value: Any) -> bool:
    return type(value) is Tensor or (type(value) is OpaqueRef and hasattr(value, "_ref"))
