"""Tells whether a loop stands after a whole optimizer step, with no gradient gathered for the next."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from viceroy._base import torch_private
from viceroy._base.tensors import local


def _gradients(optimizer: Any) -> list[Tensor]:
    return [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]


def _marks(gradients: list[Tensor]) -> list[tuple[int, int]]:
    return [(id(each), torch_private.version_of(each)) for each in gradients]


class Boundaries:
    """A snapshot has no gradients. Those that a step has used do no harm, since the loop will clear them."""

    def __init__(self, optimizers: Sequence[Any]) -> None:
        self._optimizers = optimizers
        self._used: dict[int, list[tuple[int, int]]] = {}  # By optimizer.
        self.stepped: list[Any] = []
        """The optimizers that have stepped since the last batch was handed out, in that order."""

    def on_step(self, optimizer: Any) -> None:
        self.stepped.append(optimizer)
        self._used[id(optimizer)] = _marks(_gradients(optimizer))

    def _has_gathered(self, optimizer: Any) -> bool:
        gradients = _gradients(optimizer)
        if not gradients or _marks(gradients) == self._used.get(id(optimizer)):
            return False
        parts = [each.coalesce().values() if each.is_sparse else local(each) for each in gradients]
        return bool(sum(norm.cpu() for norm in torch_private.foreach_norm(parts)))  # They may be cleared.

    def is_whole(self) -> bool:
        """A later optimizer's backward pass may leave gradients with an earlier one, as in a GAN."""
        earlier = {id(each) for each in self.stepped} - {id(each) for each in self.stepped[-1:]}
        return not any(self._has_gathered(each) for each in self._optimizers if id(each) not in earlier)
