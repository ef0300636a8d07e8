"""Finds state that acts on the model and that the script has not named."""

from __future__ import annotations

import gc
import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import AveragedModel

from viceroy._base.tensors import local
from viceroy.ft.seat import refuse

_DEPTH = 4  # How many references deep a named object's `state_dict` is assumed to reach.

earlier_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
"""Those of the script's earlier jobs, which it may still hold without using them."""


def _is_stateful(kind: type) -> bool:
    """Whether it has a state to save and load. It avoids `hasattr`, which would run lazy classes' code."""
    return any("load_state_dict" in vars(base) for base in kind.__mro__)


def _stateful_objects() -> list[Any]:
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if _is_stateful(kind)}
    return list(itertools.compress(objects, map(kinds.__contains__, map(type, objects))))


def _parameters_of(optimizer: Any) -> list[Any]:
    return [p for group in getattr(optimizer, "param_groups", ()) for p in group["params"]]


def _covered_by(owners: Iterable[Any]) -> set[int]:
    """The ids of the objects that these owners are assumed to save, such as the schedulers in a container."""
    level = [each for each in owners if not isinstance(each, nn.Module | Optimizer)]
    found = set(map(id, level))
    for _ in range(_DEPTH):
        level = [each for each in gc.get_referents(*level) if id(each) not in found]
        level = [each for each in level if type(each) in (dict, list, tuple) or _is_stateful(type(each))]
        found.update(map(id, level))
        level = [each for each in level if not isinstance(each, nn.Module | Optimizer)]
    return found


def _shapes(module: nn.Module) -> list[torch.Size]:
    return [parameter.shape for parameter in module.parameters()]


def _fingerprint(module: nn.Module) -> list[float]:
    """A digest of the first and the last parameter, which is enough to see an average move."""
    parameters = [local(p).detach() for p in module.parameters() if not p.is_meta]
    return [p.sum(dtype=torch.float64).nan_to_num().item() for p in parameters[:1] + parameters[-1:]]


def _refuse(names: list[str], why: str = "the job was not told of it") -> NoReturn:
    refuse(
        f"{' and '.join(names)} acts on the model, and {why}, so a restarted replica would lose its state. "
        "Make it before the job, and name it there: ft.Job(..., state={'name': it})."
    )


class Discovery:
    """Searches the process for state that the job would not heal.

    `optimizers` and `others` are what the job heals. `adopt` adds to them.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: dict[str, Any],
        others: dict[str, Any],
        refuse_unnamed: Callable[..., NoReturn] = _refuse,
    ) -> None:
        self._refuse = refuse_unnamed
        self._model, self._optimizers, self._others = model, optimizers, others
        self._names = {id(parameter): name for name, parameter in model.named_parameters()}
        self._scalers: list[weakref.ref[GradScaler]] = []
        self._foreign: list[weakref.ref[Optimizer]] = []
        self._copies: list[tuple[weakref.ref[nn.Module], list[float]]] = []

    def _unnamed(self, objects: list[Any]) -> list[tuple[str, Any]]:
        """The stateful objects that the job was not given, under names that are the same in every process."""
        named = [*self._optimizers.values(), *self._others.values()]
        parts = {
            id(m) for each in (self._model, *named) if isinstance(each, nn.Module) for m in each.modules()
        }
        known = _covered_by(self._others.values()) | parts | set(map(id, named))
        objects = [each for each in objects if id(each) not in known]
        found = []
        for each in objects:
            if isinstance(each, Optimizer) and each not in earlier_optimizers:
                names = [self._names.get(id(parameter)) for parameter in _parameters_of(each)]
                if names and all(names):
                    found.append((f"{type(each).__name__} of {names[0]}", each))
        optimizers = {id(each): name for name, each in [*self._optimizers.items(), *found]}
        schedulers = [
            each
            for each in objects
            if (isinstance(each, LRScheduler) or "sched" in type(each).__name__.lower())
            and id(getattr(each, "optimizer", None)) in optimizers
        ]
        inner = {i for each in schedulers for i in _covered_by([each]) - {id(each)}}
        found += [
            (f"{type(s).__name__} of {optimizers[id(s.optimizer)]}", s)
            for s in schedulers
            if id(s) not in inner
        ]
        shapes = set(_shapes(self._model))
        for each in objects:
            # The weight averages of diffusers and torch_ema keep their tensors in `shadow_params`.
            shadows = getattr(each, "__dict__", {}).get("shadow_params")
            averaged = each.parameters() if isinstance(each, AveragedModel) else shadows
            if averaged is not None and {tensor.shape for tensor in averaged} <= shapes:
                found.append((type(each).__name__, each))
        return sorted(found, key=lambda pair: pair[0])

    def _search(self) -> tuple[list[Any], list[tuple[str, Any]]]:
        if not self._unnamed(objects := _stateful_objects()):
            return objects, []
        del objects
        gc.collect()  # Otherwise one replica could adopt garbage that another has already collected.
        return (objects := _stateful_objects()), self._unnamed(objects)

    def adopt(self, scaler: bool = False) -> None:
        """With `scaler`, an enabled GradScaler is taken to be the loop's."""
        objects, found = self._search()
        named = _covered_by(self._others.values())
        for each in objects if scaler else ():
            if isinstance(each, GradScaler) and each.is_enabled() and id(each) not in named:
                found.append(("GradScaler", each))
        for name, each in found:
            if name in self._optimizers or name in self._others:
                self._refuse([f"More than one {name}"], "the job cannot tell them apart")
            (self._optimizers if isinstance(each, Optimizer) else self._others)[name] = each
        self.note(objects)

    def note(self, objects: list[Any] | None = None) -> None:
        """Remembers the scalers, optimizers and model copies that may later turn out to act on the model."""
        named = [self._model, *self._optimizers.values(), *self._others.values()]
        known = _covered_by(named) | set(map(id, named))
        known |= {id(module) for each in named if isinstance(each, nn.Module) for module in each.modules()}
        objects = [
            each for each in (_stateful_objects() if objects is None else objects) if id(each) not in known
        ]
        scalers = [each for each in objects if isinstance(each, GradScaler) and each.is_enabled()]
        self._scalers = [weakref.ref(each) for each in scalers if each._scale is None]
        self._foreign = [
            weakref.ref(each)
            for each in objects
            if isinstance(each, Optimizer) and all(p.grad is None for p in _parameters_of(each))
        ]
        shapes = _shapes(self._model)
        copies = [each for each in objects if type(each) is type(self._model) and _shapes(each) == shapes]
        self._copies = [(weakref.ref(each), _fingerprint(each)) for each in copies]

    def check_micro_batch(self, shared: bool) -> None:
        """Call it after the first micro-batch. Without `shared`, no other process will need the state."""
        if any((scaler := each()) and scaler._scale is not None for each in self._scalers):
            self._refuse(["A GradScaler"])
        for optimizer in (each() for each in self._foreign if shared):
            if any(p.grad is not None and id(p) not in self._names for p in _parameters_of(optimizer)):
                refuse(
                    f"The loss gives gradients to parameters of {type(optimizer).__name__} that are not the "
                    "job's model's, and each replica would train its own copy of them. Put all that is "
                    "trained in one module, such as an nn.ModuleDict, and give that to the job."
                )

    def has_any(self, parameters: Iterable[Any]) -> bool:
        return not self._names.keys().isdisjoint(map(id, parameters))

    def lasts(self, optimizer: Optimizer) -> bool:
        """Whether an optimizer that is not carried acts on the model, or was there at the last search."""
        return self.has_any(_parameters_of(optimizer)) or any(each() is optimizer for each in self._foreign)

    def check_optimizer(self, optimizer: Optimizer, shared: bool) -> bool:
        """Call it before the optimizer's step. Returns whether it acts on the model."""
        if any(optimizer is each for each in self._optimizers.values()):
            return True
        if not self.has_any(_parameters_of(optimizer)):
            return False
        named = list(self._others.values())
        if shared and id(optimizer) not in _covered_by(named) | set(map(id, named)):
            self._refuse([f"An optimizer, {type(optimizer).__name__},"])
        return True

    def check_copies(self) -> None:
        """Checks, after an update, that no copy of the model which the job does not carry has changed."""
        own = _fingerprint(self._model) if self._copies else []
        for reference, before in self._copies:
            # A copy that equals the model is refreshed from it, so it has no state of its own to lose.
            if (copy := reference()) is not None and _fingerprint(copy) not in (before, own):
                self._refuse(
                    [f"A copy of the {type(copy).__name__} that the loop changes, as an average does,"]
                )

    def search_again(self) -> None:
        """Looks at every object of the process for state that the loop has made since the last search."""
        objects, found = self._search()
        # `check_optimizer` catches those.
        if found := [pair for pair in found if not isinstance(pair[1], Optimizer)]:
            self._refuse([name for name, _ in found])
        self.note(objects)


def split(model: nn.Module, state: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A job's `state` as optimizers of the model's parameters, and the rest."""
    own = set(map(id, model.parameters()))
    optimizers = {
        name: each
        for name, each in state.items()
        if isinstance(each, Optimizer) and set(map(id, _parameters_of(each))) <= own
    }
    return optimizers, {name: each for name, each in state.items() if name not in optimizers}
