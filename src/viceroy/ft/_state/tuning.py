"""Keeps a checkpoint from overwriting, in silence, a setting that the script has changed since."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from viceroy._base import torch_private
from viceroy.ft.seat import refuse

Settings = dict[str, Any]
_PROGRESS = torch_private.SCHEDULER_PROGRESS
_ORIGINS = ("initial_lr", "base_lrs")  # What a scheduler keeps of the rates that it was given.


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Only plain values, since other objects may not compare."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping) and not all(isinstance(key, str) for key in value):
        value = list(value.items())  # Such as the milestones of MultiStepLR.
    if isinstance(value, Mapping):
        for key in value:
            yield from _leaves(f"{name}.{key}", value[key]) if key not in _PROGRESS else ()
    elif isinstance(value, list | tuple):
        if any(isinstance(each, Mapping) for each in value):
            for index, each in enumerate(value):
                yield from _leaves(f"{name}[{index}]", each)
        else:
            yield name, [leaf for each in value for _, leaf in _leaves(name, each)]
    elif value is None or (isinstance(value, int | float | str) and value == value):  # Not NaN.
        yield name, value


class Tuning:
    """The settings of the optimizers and their schedulers, as the script gives them before its first step."""

    def __init__(self, optimizers: Mapping[str, Optimizer], others: Mapping[str, Any]) -> None:
        self._schedulers = {name: each for name, each in others.items() if isinstance(each, LRScheduler)}
        self._places = {
            f"{name}.param_groups[{index}].{key}".removeprefix("optimizer."): (
                group,
                key,
                copy.deepcopy(value),
            )
            for name, optimizer in optimizers.items()
            for index, group in enumerate(optimizer.param_groups)
            for key, value in group.items()
            if key not in ("params", "param_names")
        }
        self.given = self._now()

    def _now(self) -> Settings:
        values = [(name, group.get(key)) for name, (group, key, _) in self._places.items()]
        values += [(name, each.state_dict()) for name, each in self._schedulers.items()]
        return dict(leaf for name, value in values for leaf in _leaves(name, value))

    @torch.no_grad()
    def reconcile(self, began: Settings | None) -> list[dict[str, Any]]:
        """After a checkpoint is loaded; returns events. `began` is its writer's `given`, if it has that.

        Every rank that loads it comes to the same result, and the others heal from those.
        """
        saved, changed, kept = self._now(), {}, {}
        for name, wanted in sorted(self.given.items(), key=lambda item: not item[0].endswith("initial_lr")):
            now = saved.get(name, wanted)
            before = began.get(name, wanted) if began else now
            group, key, value = self._places.get(name, (None, "", None))
            scheduled = "initial_lr" in (group or ())
            if wanted in (before, now) or (not began and scheduled and key == "lr"):  # `initial_lr` tells.
                continue
            if not began and not name.endswith(_ORIGINS):
                if group:
                    kept[name] = [now, wanted]
            elif group is None:
                if before == now:  # Any other is the scheduler's progress.
                    _refuse(name, before, wanted)
            elif before != now or (scheduled and key.endswith(("lr", "_momentum"))):
                _refuse(name, before, wanted)
            else:
                changed[name] = [before, wanted]
                group[key] = group[key].fill_(wanted) if isinstance(group[key], Tensor) else value
        found = {"settings_changed": changed, "settings_kept": kept}
        return [{"event": kind, "settings": settings} for kind, settings in found.items() if settings]


def _refuse(name: str, before: object, wanted: object) -> NoReturn:
    cause = (
        f"The script gives {name} as {wanted}, and the checkpoint's run began with {before}. A schedule "
        f"depends on it, so it cannot be changed that way. Give {before} again, and set the new value "
        "inside the loop over job.steps(), or start a new run from the weights of `viceroy export`."
    )
    refuse(cause, ValueError)
