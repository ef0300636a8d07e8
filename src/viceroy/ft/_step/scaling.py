"""A loop's GradScaler, for which a gradient that overflows is routine and no fault."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

if TYPE_CHECKING:
    from viceroy.ft._step.work import Batch, Step


class Scaling:
    def __init__(self, scaler: GradScaler, optimizers: Collection[Optimizer]) -> None:
        self._scaler = scaler
        self._parameters = [optimizer.param_groups[0]["params"][0] for optimizer in optimizers]
        self._one = torch.ones((), device=self._parameters[0].device)
        self.factor()  # A scaler cannot step before it has scaled something, and a healer computes no loss.

    @staticmethod
    def among(state: Iterable[object], optimizers: Collection[Optimizer]) -> Scaling | None:
        scaler = next((each for each in state if isinstance(each, GradScaler) and each.is_enabled()), None)
        return Scaling(scaler, optimizers) if scaler else None

    def factor(self) -> Tensor:
        return self._scaler.scale(self._one)

    def can_back_off(self) -> bool:
        return self._scaler.get_scale() > 1

    def guard(self, step: Step, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Gives a skipped step NaN gradients. A scaler skips those, but raises if there is no gradient."""
        yield from batches
        for parameter in self._parameters if step.skipped else ():
            parameter.grad = torch.full_like(parameter, torch.nan)
