"""Gradients whose sum does not depend on who computed which micro-batch, or in what order."""

import torch
from torch import Tensor, nn

from viceroy import _core
from viceroy.ft._step.contents import Contents
from viceroy.ft._step.gradients import Gradients

# The resolution is 6e-14, far below Adam's epsilon, and a micro-batch's gradient may reach 2**18.
_ONE = 2.0**44
_LIMIT = 2.0**18


class ExactGradients(Gradients):
    """Each micro-batch's gradient is rounded to fixed point by itself. Sums of integers are exact."""

    def __init__(
        self, contents: Contents, member: _core.Member, weight: float, ddp: nn.Module | None
    ) -> None:
        super().__init__(contents, member, weight * _ONE, ddp)
        self._peaks: list[Tensor] = []

    def _working_buffers(self) -> tuple[Tensor, Tensor]:
        # It holds one micro-batch's gradient, and after the commit the step's.
        staged = self._layout.zeros(torch.float32)
        return staged, staged

    def begin_step(self) -> None:
        super().begin_step()
        self._peaks.clear()

    def begin_batch(self, last: bool) -> None:
        self._written.clear()
        super().begin_batch(last=False)

    def end_batch(self) -> bool:
        gave_any = super().end_batch()
        self._zero_unused()
        first = not self._peaks
        sizes = self._layout.bucket_sizes
        for bucket, (part, total) in enumerate(
            zip(self._total.split(sizes), self._send_buffer.split(sizes), strict=True)
        ):
            self._follow_stream(bucket)
            self._peaks += torch.aminmax(part)
            part.round_()
            total.copy_(part) if first else total.add_(part.long())
        return gave_any

    def release_rest(self) -> None:
        if not self._peaks and not self._released:
            self._send_buffer.zero_()
        super().release_rest()

    def finite(self) -> bool:
        super().finite()
        return not self._peaks or bool(torch.stack(self._peaks).abs().max() < self._weight * _LIMIT)

    def deliver(self, correction: float) -> None:
        end = self._layout.tail_start
        self._total[:end].copy_(self._reduced[:end])
        super().deliver(correction / _ONE)
