"""Makes the buffers that forward passes change the same on all replicas, through the step's all-reduce.

Running statistics end as if one process had computed the micro-batches in order. Each micro-batch starts from
the same values, and its change counts as much as would be left of it after the later ones. Any other
buffer takes the value that it had after the step's last micro-batch, on the replica that computed that.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from viceroy._base import torch_private
from viceroy.ft._state.buffers import Buffer, Buffers, bytes_of

STATISTICS = ("running_mean", "running_var")
_COUNTER = "num_batches_tracked"
_FIXED_ONE = 2.0**28  # What stands for 1.0 in an exact job, whose send buffer holds integers.


def is_statistic(buffer: Buffer) -> bool:
    module = buffer.module
    tracked = isinstance(module, torch_private.NormBase) and all(
        module._buffers.get(key) is not None for key in STATISTICS
    )
    return tracked and buffer.key in (*STATISTICS, _COUNTER)


def _flat(tensors: Sequence[Any], device: torch.device) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors]).to(device, torch.float64)


class BufferSync:
    """Packs the chosen buffers' changes into the send buffer, where they take `size` elements."""

    def __init__(
        self, all: Buffers, chosen: Sequence[Buffer], dtype: torch.dtype, device: torch.device
    ) -> None:
        self._all, self._chosen, self._device = all, list(chosen), device
        self._exact = dtype == torch.int64
        self._statistics = [each for each in chosen if is_statistic(each) and each.key != _COUNTER]
        self._counters = [each for each in chosen if is_statistic(each) and each.key == _COUNTER]
        self._others = [each for each in chosen if not is_statistic(each)]
        self._tracked = self._statistics + self._counters
        self._sizes = [each.committed.numel() for each in self._tracked]
        self._layers: list[Any] = [each.module for each in self._counters]
        places = {id(module): index for index, module in enumerate(self._layers)}
        owners = torch.tensor([places[id(each.module)] for each in self._statistics], dtype=torch.int64)
        widths = torch.tensor(self._sizes[: len(self._statistics)], dtype=torch.int64)
        self._layer_of = owners.repeat_interleave(widths).to(device)
        self._momenta: list[float | None] = []
        self._changes = torch.zeros(sum(self._sizes), dtype=torch.float64, device=device)
        self._last: Tensor | None = None
        # One element for each byte of the other buffers, since every dtype of the send buffer holds a byte
        # exactly.
        self.size = len(self._changes) + sum(each.committed.nbytes for each in self._others)

    def begin_step(self) -> None:
        self._changes.zero_()
        self._last = None

    def end_batch(self, position: int, count: int) -> None:
        """Adds the buffers' changes from the micro-batch at `position` among the step's `count`."""
        if self._tracked:
            self._add_change(count - 1 - position, count)
        if self._others and position == count - 1:
            values = [each.marked if (live := each.live()) is None else live for each in self._others]
            self._last = torch.cat([bytes_of(value).to(self._device) for value in values])
        # In an exact job each micro-batch starts from the same buffers, or the result would depend on which
        # replica computed which.
        self._all.return_to_mark(self._chosen if self._exact else self._tracked)

    def _add_change(self, later: int, count: int) -> None:
        before = _flat([each.marked for each in self._tracked], self._device)
        change = _flat([each.live() for each in self._tracked], self._device) - before
        if (momenta := [layer.momentum for layer in self._layers]) != self._momenta:
            self._momenta = momenta
            self._left = torch.tensor(
                [1 - (each or 0) for each in momenta], dtype=torch.float64, device=self._device
            )
            self._cumulative = torch.tensor([each is None for each in momenta], device=self._device)
        counters = slice(len(self._layer_of), None)
        # InstanceNorm does not count its passes.
        passes, earlier = change[counters].clamp(min=1), before[counters]
        weights = torch.where(
            self._cumulative, (earlier + passes) / (earlier + count * passes), self._left ** (later * passes)
        )
        change[: len(self._layer_of)] *= weights[self._layer_of]
        self._changes += change.mul_(_FIXED_ONE).round_() if self._exact else change

    def write(self, room: Tensor) -> None:
        changes, last = room.split([len(self._changes), self.size - len(self._changes)])
        changes.copy_(self._changes)
        last.zero_() if self._last is None else last.copy_(self._last)

    @torch.no_grad()
    def deliver(self, result: Tensor) -> None:
        changes, last = result.split([len(self._changes), self.size - len(self._changes)])
        if self._tracked:
            values = _flat([each.marked for each in self._tracked], self._device)
            values += changes.double() / (_FIXED_ONE if self._exact else 1)
            values[len(self._layer_of) :].round_()
            lives: list[Any] = [each.live() for each in self._tracked]
            parts = values.split(self._sizes)
            torch_private.foreach_copy_(
                lives, [part.view_as(live) for part, live in zip(parts, lives, strict=True)]
            )
        sizes = [each.committed.nbytes for each in self._others]
        for buffer, data in zip(self._others, last.split(sizes) if sizes else (), strict=True):
            if (live := buffer.live()) is not None and live.numel():
                live.copy_(data.to(torch.uint8).view(live.dtype).view(live.shape))
