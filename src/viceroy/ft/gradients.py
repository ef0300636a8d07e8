"""Carries gradients from autograd into the all-reduce, and its result back to `.grad`."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from viceroy import _core
from viceroy.ft.flat import Layout
from viceroy.ft.tensors import local, shaped_like, stream_of, within_range


class Gradients:
    """Hooks add each gradient to the replica's sum, which stays unreduced so that it can be reduced again.

    FSDP2 calls the same hooks on its shards, after its own reduction and division, for every module. They
    never raise, which would leave the replica's other ranks in a collective. DistributedDataParallel
    reduces after the hooks, so without `hooked` the gradients are added when the micro-batch ends.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        layout: Layout,
        member: _core.Member,
        result: Tensor,
        weight: float,
        hooked: bool,
        total: Tensor | None = None,
    ) -> None:
        self._parameters = parameters
        self._layout = layout
        self._member = member
        self._result = result
        self._weight = weight
        self._total = member.sum().zero_() if total is None else total
        self._sums = layout.views(self._total)
        self._results = [shaped_like(*pair) for pair in zip(parameters, layout.views(result), strict=True)]
        self._bucket_counts = Counter(layout.bucket_of)
        self._in_sum: set[int] = set()
        self._in_batch: set[int] = set()
        self._released: set[int] = set()
        self._missing: Counter[int] = Counter()
        self._streams: dict[int, torch.cuda.Stream] = {}
        self._active = False
        self._early = False
        # Whether backward finishes each parameter once a micro-batch. The first one tells.
        self._regular: bool | None = None
        self._error: Exception | None = None
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, index))
            for index, parameter in enumerate(parameters if hooked else ())
        ]

    def begin_step(self) -> None:
        self._in_sum.clear()
        self._released.clear()
        self.withdraw()

    def withdraw(self) -> None:
        """Healers read the result between steps, so the loop must not reach it through `.grad` then."""
        for parameter in self._parameters:
            parameter.grad = None

    def begin_batch(self, last: bool) -> None:
        self._in_batch.clear()
        self._released.clear()
        self._missing = self._bucket_counts.copy()
        self._early = last and bool(self._regular)
        self._active = True

    def end_batch(self) -> None:
        for index in () if self._hooks else reversed(range(len(self._parameters))):
            self._on_gradient(index, self._parameters[index])
        self._active = False
        if self._error:
            raise self._error
        if not self._in_batch:
            raise RuntimeError(
                "a micro-batch gave the model no gradient: call backward() for each, on the job's own model"
            )
        if self._regular is None:
            self._regular = True

    def _on_gradient(self, index: int, parameter: Tensor) -> None:
        if not self._active or parameter.grad is None:
            return
        try:
            self._add(index, local(parameter.grad))
        except Exception as error:
            self._error = self._error or error
        parameter.grad = None

    def _add(self, index: int, gradient: Tensor) -> None:
        bucket = self._layout.bucket_of[index]
        if bucket in self._released:
            raise RuntimeError("backward() ran more often in a step's last micro-batch than in any before it")
        self._follow_stream(bucket)
        if index in self._in_sum:
            self._sums[index].add_(gradient.detach(), alpha=self._weight)
        elif gradient.dtype == self._total.dtype or gradient.itemsize > 2:
            torch.mul(gradient.detach(), self._weight, out=self._sums[index])
        else:  # A product in 16 bits would be rounded, or leave their range.
            self._sums[index].copy_(gradient.detach()).mul_(self._weight)
        self._in_sum.add(index)
        if index in self._in_batch:
            self._regular = self._early = False
            return
        self._in_batch.add(index)
        self._missing[bucket] -= 1
        if self._early and not self._missing[bucket]:
            self._release(bucket)

    def _follow_stream(self, bucket: int) -> None:
        """Orders this stream's work on the bucket after another's: FSDP2 calls hooks on a side stream."""
        if self._layout.device.type == "cpu":
            return
        current = torch.cuda.current_stream(self._layout.device)
        if (previous := self._streams.get(bucket, current)) != current:
            current.wait_stream(previous)
        self._streams[bucket] = current

    def _release(self, bucket: int) -> None:
        self._released.add(bucket)
        self._member.release(bucket, stream_of(self._layout.device))

    def _zero_unused(self) -> None:
        for index, total in enumerate(self._sums):
            if index not in self._in_sum:
                total.zero_()
                self._in_sum.add(index)

    def release_rest(self) -> None:
        self._zero_unused()
        for bucket in range(len(self._layout.bucket_sizes)):
            if bucket not in self._released:
                self._follow_stream(bucket)
                self._release(bucket)

    def finite(self) -> bool:
        return within_range(self._total)

    def deliver(self, correction: float) -> None:
        if correction != 1:
            self._result.mul_(correction)
        for parameter, result in zip(self._parameters, self._results, strict=True):
            parameter.grad = result if result.dtype == parameter.dtype else result.to(parameter.dtype)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


class GraphedGradients(Gradients):
    """For a backward pass that a CUDA graph replays, which repeats the hooks' kernels but not their Python.

    So the hooks always add, to a sum that starts as zero, and no bucket leaves before the last pass ends.
    """

    def begin_batch(self, last: bool) -> None:
        super().begin_batch(last=False)
        if not self._in_sum:
            self._total.zero_()
            self._in_sum.update(range(len(self._sums)))

    def end_batch(self) -> None:
        if self._regular is not None:  # The first pass ran the hooks, or there is nothing to replay.
            self._in_batch.update(self._in_sum)
        super().end_batch()

    def _follow_stream(self, bucket: int) -> None:
        """A capture may not wait for other work, and the pass as a whole is ordered on its stream."""
