"""How a group's ranks agree on the step at which they write a checkpoint or stop."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_APART_SECONDS = 0.1
_MOST_STEPS_APART = 16


class Meeting:
    """It has a Gloo group of its own, so it never waits for the GPU or joins a queue of the script's."""

    def __init__(self, ranks: int) -> None:
        # A rank may wait in it for as long as another evaluates.
        self.group = dist.new_group(backend="gloo", timeout=timedelta(days=7)) if ranks > 1 else None
        self._ranks = ranks
        self._pending: tuple[Any, torch.Tensor] | None = None
        self._steps_left, self._last_step = 0, time.monotonic()

    def gather(self, own: Any) -> list[Any]:
        """What each rank has given. It waits for them all."""
        values = [own] * self._ranks
        if self.group:
            dist.all_gather_object(values, own, self.group)
        return values

    def poll(self, wishes: Callable[[], Sequence[int]]) -> Sequence[int] | None:
        """Once a step. Returns the highest that any rank has had of each wish, if there is news.

        Wishes are sent at one step and read at the next, so that no rank waits. Short steps send fewer.
        """
        if not self.group:
            return wishes()
        now = time.monotonic()
        seconds, self._last_step = now - self._last_step, now
        highest = None
        if self._pending:
            (work, values), self._pending = self._pending, None
            work.wait()
            *highest, self._steps_left = values.tolist()
        self._steps_left -= 1
        if self._steps_left < 0:
            apart = min(int(_APART_SECONDS / max(seconds, 1e-6)), _MOST_STEPS_APART)
            values = torch.tensor([*wishes(), apart], dtype=torch.int64, device="cpu")
            self._pending = dist.all_reduce(values, dist.ReduceOp.MAX, self.group, async_op=True), values
        return highest
