"""Encodes the state that has no fixed place in memory. Decoding builds only plain values."""

import enum
import io
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

_ALLOWED = {
    ("collections", "Counter"),
    ("collections", "OrderedDict"),
    ("collections", "defaultdict"),
    ("collections", "deque"),
    ("datetime", "timedelta"),
    ("torch", "Size"),
    ("torch", "device"),
    ("builtins", "complex"),
    ("builtins", "dict"),
    ("builtins", "list"),
    ("builtins", "range"),
    ("builtins", "float"),
    ("builtins", "int"),
    (__name__, "_array"),
    (__name__, "_sparse"),
    (__name__, "_tensor"),
}
# Checkpoints name this module's functions. These are its names in those of format 1 and of format 2.
_STORED_AS = ("viceroy.ft.snapshot", "viceroy.ft._state.snapshot")


def _allowed(module: str, name: str) -> bool:
    """Also what the program has declared with `torch.serialization.add_safe_globals`."""
    if (module, name) in _ALLOWED or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype)):
        return True
    declared = (
        each[0] if isinstance(each, tuple) else each for each in torch.serialization.get_safe_globals()
    )
    return any((each.__module__, each.__qualname__) == (module, name) for each in declared)


def _array(data: bytes, dtype: str, shape: tuple[int, ...]) -> Any:
    return np.frombuffer(bytearray(data), dtype).reshape(shape)


def _tensor(data: bytes, dtype: str, shape: tuple[int, ...]) -> Tensor:
    kind = getattr(torch, dtype)
    if not data:
        return torch.empty(0, dtype=kind).reshape(shape)
    return torch.frombuffer(bytearray(data), dtype=kind).reshape(shape)


def _sparse(indices: Tensor, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_sparse:
            return _sparse, (value._indices(), value._values(), tuple(value.shape))
        if isinstance(value, Tensor):
            flat = value.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
            if flat.stride() != (1,):  # Torch views it as bytes only then, even if it has one element.
                flat = flat.clone(memory_format=torch.contiguous_format)
            data = flat.view(torch.uint8).numpy().tobytes()
            return _tensor, (data, str(value.dtype).removeprefix("torch."), tuple(value.shape))
        if isinstance(value, np.floating | np.integer):
            return type(value.item()), (value.item(),)
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            return _array, (value.tobytes(), value.dtype.str, value.shape)
        if isinstance(value, torch.dtype):
            return NotImplemented
        origin = value if hasattr(value, "__qualname__") else type(value)
        if not _allowed(origin.__module__, origin.__qualname__):
            raise TypeError(
                f"state may hold only tensors, numbers, text and containers, not {origin.__qualname__}, "
                "unless it is declared with torch.serialization.add_safe_globals"
            )
        if isinstance(value, enum.Enum):  # Some Pythons would pickle it through `getattr`.
            return type(value), (value.value,)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = __name__ if module in _STORED_AS else module
        if not _allowed(module, name):
            raise pickle.UnpicklingError(f"a peer's snapshot names {module}.{name}, which is not plain data")
        return super().find_class(module, name)


def encode(value: object, refer: Callable[[object], object] | None = None) -> bytes:
    """Whatever `refer` gives a reference for is left out. Decoding passes that to `resolve`."""
    out = io.BytesIO()
    kind = type("Referring", (_Pickler,), {"persistent_id": staticmethod(refer)}) if refer else _Pickler
    kind(out, protocol=5).dump(value)
    return out.getvalue()


def decode(data: bytes, resolve: Callable[[Any], object] | None = None) -> Any:
    kind = (
        type("Resolving", (_Unpickler,), {"persistent_load": staticmethod(resolve)})
        if resolve
        else _Unpickler
    )
    return kind(io.BytesIO(data)).load()
