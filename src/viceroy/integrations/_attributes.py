"""Keeps what a script's callbacks and trainers hold in their attributes.

A framework's checkpoint has only what these declare. A script that never resumes declares nothing, and
yet its counters and averages must be the same after a restart.
"""

import functools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from viceroy.ft import packing
from viceroy.ft.packing import Merger, Packer

_OF_ANY_MODULE = frozenset(vars(nn.Module()))
_CLOCK = "<clock>"  # In a state, beside the owners' names.


def pack(value: Any) -> Any:
    """Plain data for `merge`."""
    return Packer()(value)


def merge(current: Any, packed: Any) -> Any:
    """The packed value. It is `current`, changed in place, wherever another name may stand for that too."""
    return Merger(strict=True)(current, packed)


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
    """Those of `owners`, except the names in `without` and the `known` objects.

    `modules` and `optimizers` are further ones that the owners hold, such as an average of the weights. They
    are too large to pack, so the caller gives them to its `Protection`.
    """

    def __init__(
        self, model: nn.Module, owners: Mapping[str, Any], known: Iterable[object], without: Collection[str]
    ) -> None:
        self._model, self._owners, self._said = model, owners, set[str]()
        self._without = _OF_ANY_MODULE | set(without)
        self._held = [*known, *owners.values(), *model.modules(), *model.parameters()]
        self._known = set(map(id, self._held))
        self.modules: dict[str, nn.Module] = {}
        self.optimizers: list[Optimizer] = []
        for prefix, owner in owners.items():
            for name, value in vars(owner).items():
                if name not in self._without and id(value) not in self._known:
                    self._adopt(f"{prefix}.{name}", value)

    def _adopt(self, name: str, value: object) -> None:
        if isinstance(value, nn.Module):
            self.modules[name] = value
        elif isinstance(value, Optimizer):
            self.optimizers.append(value)
        else:
            return
        self._known.add(id(value))

    def _device(self) -> torch.device | None:
        return next((each.device for each in self._model.parameters()), None)

    def state(self) -> dict[str, Any]:
        packer = Packer(self._known, device=self._device())
        return {_CLOCK: packer.clock} | {
            prefix: {
                name: packer(value)
                for name, value in vars(owner).items()
                if name not in self._without
                and name not in packing.left_out
                and not (isinstance(owner, nn.Module) and isinstance(value, Tensor) and value.requires_grad)
            }
            for prefix, owner in self._owners.items()
        }

    def load(self, state: Mapping[str, Any]) -> None:
        merger = Merger(strict=True, device=self._device(), clock=state.get(_CLOCK))
        for prefix, items in state.items():
            if prefix in self._owners:
                load = functools.partial(merger.set_attributes, self._owners[prefix], items)
                for name in (lacking := merger.with_files(load)):
                    self._say(prefix, name, items[name])
                packing.mark_missing(prefix, self._owners[prefix], lacking, items)

    def _say(self, prefix: str, name: str, packed: Any) -> None:
        """A framework makes its own attributes again, and a hook may yet make one that is wholly opaque."""
        is_used = any(name in code.co_names for code in packing.codes_in([type(self._owners[prefix])]))
        if is_used and packed != packing.OPAQUE and (path := f"{prefix}.{name}") not in self._said:
            self._said.add(path)
            is_flag = type(packed) is not tuple
            packing.say_not_restored(
                path, "it may say that something has been made" if is_flag else packing.CANNOT_BE_MADE
            )
