"""Keeps what a script's callbacks, trainers and modules hold in their attributes.

A framework's checkpoint has only what these declare. A script that never resumes declares nothing, and
yet its counters and averages must be the same after a restart.
"""

import enum
import functools
import operator
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from viceroy.ft.seat import refuse

_LEAVES = frozenset({type(None), bool, int, float, complex, str, bytes})
_SEQUENCES = {"list": list, "tuple": tuple, "deque": deque, "set": set}
_OTHER = ("other",)
"""A value that the script makes anew at each start, such as a file or a tokenizer."""
_ABSENT = object()
_OF_ANY_MODULE = frozenset(vars(nn.Module()))


@functools.cache
def _is_the_scripts(kind: type) -> bool:
    if kind is SimpleNamespace or kind.__module__ == "__main__":
        return True
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or "-packages/"
    return "-packages/" not in file and not file.startswith(sysconfig.get_path("stdlib"))


def _has_bytes(tensor: Tensor) -> bool:
    """FSDP leaves views of memory that it has freed in its modules' attributes."""
    plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_meta
    return plain and (tensor.untyped_storage().nbytes() > 0 or not tensor.numel())


def _is_key(key: object) -> bool:
    return type(key) in _LEAVES or (type(key) is tuple and all(map(_is_key, key)))


def pack(value: Any, known: set[int]) -> Any:
    """Plain data for `merge`. The objects in `known` are kept by other means, or are being packed."""
    kind = type(value)
    if kind in _LEAVES:
        return value
    if id(value) in known or isinstance(value, Dataset | DataLoader):
        return _OTHER
    if isinstance(value, Tensor):
        return ("tensor", value, value.device.type) if _has_bytes(value) else _OTHER
    if isinstance(value, np.ndarray | np.generic):
        return ("array", np.asarray(value), kind is np.ndarray) if value.dtype.kind in "biufc" else _OTHER
    if isinstance(value, enum.Enum):
        return "enum", value.name
    known.add(id(value))
    try:
        return _pack_container(value, known)
    finally:
        known.discard(id(value))


def _pack_container(value: Any, known: set[int]) -> Any:
    kind: Any = type(value)
    if kind in _SEQUENCES.values():
        return kind.__name__, [pack(each, known) for each in value]
    if isinstance(value, dict) and all(map(_is_key, value)):
        return "dict", {key: pack(each, known) for key, each in value.items()}
    if kind is random.Random:
        return "random", value.getstate()
    if kind is torch.Generator:
        return "generator", value.get_state()
    if kind is np.random.Generator:
        return "numpy", value.bit_generator.state
    if kind is np.random.RandomState:
        return "legacy numpy", value.get_state(legacy=False)
    if hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict"):
        return "stateful", pack(value.state_dict(), known), kind.__name__
    if _is_the_scripts(kind) and hasattr(value, "__dict__"):
        return "object", {name: pack(each, known) for name, each in vars(value).items()}
    return _OTHER


def merge(current: Any, packed: Any) -> Any:
    """The packed value. It is `current`, changed in place, wherever another name may stand for that too."""
    match packed:
        case ("tensor", tensor, device):
            fits = type(current) is Tensor and (current.shape, current.dtype) == (tensor.shape, tensor.dtype)
            if not (fits and current.ndim and _has_bytes(current) and current.is_contiguous()):
                return tensor.to(device, copy=True)
            current.data.copy_(tensor)
        case ("array", array, whole):
            return array.copy() if whole else array[()]
        case ("enum", name) if isinstance(current, enum.Enum):
            return type(current)[name]
        case (kind, list(items)) if kind in _SEQUENCES:
            return _merge_sequence(current, _SEQUENCES[kind], items)
        case ("dict", items):
            return _merge_dict(current if isinstance(current, dict) else {}, items)
        case ("random", state) if type(current) is random.Random:
            current.setstate(state)
        case ("generator" | "legacy numpy", state) if hasattr(current, "set_state"):
            current.set_state(state)
        case ("numpy", state) if type(current) is np.random.Generator:
            current.bit_generator.state = state
        case ("stateful", state, name):
            if not hasattr(current, "load_state_dict"):
                refuse(
                    f"The script made a {name} in the middle of training, so there is none to restore its "
                    "state into. Make it before the first step."
                )
            current.load_state_dict(merge(current.state_dict(), state))
        case ("object", items) if hasattr(current, "__dict__"):
            _set(current, items)
        case tuple():
            pass
        case _:
            return packed
    return current


def _merge_sequence(current: Any, kind: Any, items: list[Any]) -> Any:
    old = list(current) if type(current) is kind and kind is not set else []
    new = [merge(old[i] if i < len(old) else _ABSENT, each) for i, each in enumerate(items)]
    if any(each is _ABSENT for each in new):
        return current
    if type(current) is not kind or kind is tuple:
        return kind(new)
    current.clear()
    (current.update if kind is set else current.extend)(new)
    return current


def _merge_dict(current: dict[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    new = {key: merge(current.get(key, _ABSENT), each) for key, each in items.items()}
    for key in list(current):
        del current[key]
    for key, each in new.items():
        if each is not _ABSENT:
            current[key] = each
    return current


def _set(owner: object, items: Mapping[str, Any]) -> None:
    attributes = vars(owner)
    for name, packed in items.items():
        if (value := merge(attributes.get(name, _ABSENT), packed)) is not _ABSENT:
            attributes[name] = value


def by_class(objects: Iterable[object]) -> dict[str, Any]:
    """Under names that are the same at each start."""
    named: dict[str, Any] = {}
    for each in objects:
        name = type(each).__name__
        while name in named:
            name += "+"
        named[name] = each
    return named


class Attributes:
    """Those of `owners` and of the model's modules, except the names in `without` and the `known` objects.

    `modules` and `optimizers` are further ones that the owners hold, such as an average of the weights. They
    are too large to pack, so the caller gives them to its `Protection`.
    """

    def __init__(
        self, model: nn.Module, owners: Mapping[str, Any], known: Iterable[object], without: Collection[str]
    ) -> None:
        self._owners = owners
        self._without = _OF_ANY_MODULE | set(without)
        self._held = [*known, *owners.values(), *model.modules()]
        self._known = set(map(id, self._held))
        self.modules: dict[str, nn.Module] = {}
        self.optimizers: list[Optimizer] = []
        for prefix, owner in owners.items():
            for name, value in vars(owner).items():
                if name not in self._without and id(value) not in self._known:
                    self._adopt(f"{prefix}.{name}", value)
        # The wrappers for DDP, FSDP and compilation note in their attributes what they have set up so far.
        wrappers = ("DistributedDataParallel", "FullyShardedDataParallel", "OptimizedModule")
        self._layers = {
            name: (module, list(vars(module).values()))
            for name, module in model.named_modules()
            if type(module).__name__ not in wrappers and id(module) not in map(id, owners.values())
        }

    def _adopt(self, name: str, value: object) -> None:
        if isinstance(value, nn.Module):
            self.modules[name] = value
        elif isinstance(value, Optimizer):
            self.optimizers.append(value)
        else:
            return
        self._known.add(id(value))

    def _of(self, owner: object) -> dict[str, Any]:
        return {
            name: pack(value, self._known)
            for name, value in vars(owner).items()
            if name not in self._without
            and not (isinstance(owner, nn.Module) and isinstance(value, Tensor) and value.requires_grad)
        }

    def state(self) -> dict[str, Any]:
        """A large model has hundreds of modules, so only those that have had an attribute set are packed."""
        layers = {}
        for name, (module, at_first) in self._layers.items():
            now = vars(module).values()
            # The first attribute is `training`, which every evaluation changes.
            if len(now) != len(at_first) or not all(islice(map(operator.is_, now, at_first), 1, None)):
                layers[name] = self._of(module)
        return {"owners": {name: self._of(owner) for name, owner in self._owners.items()}, "layers": layers}

    def load(self, state: Mapping[str, Any]) -> None:
        for name, items in state["layers"].items():
            _set(self._layers[name][0], items)
        for name, items in state["owners"].items():
            if name in self._owners:
                _set(self._owners[name], items)
