"""DiLoCo's outer optimizer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from viceroy import _core
from viceroy._base import torch_private
from viceroy._base.tensors import local, stream_of, within_range
from viceroy.ft._collective import block8
from viceroy.ft._collective.layout import Layout
from viceroy.ft._state.buffers import Buffer
from viceroy.ft.options import DiLoCo


class Outer:
    """The global weights and their momentum. Both change only at a commit, and alike on every replica.

    Running statistics follow the parameters, and become the replicas' mean.
    """

    def __init__(
        self, options: DiLoCo, parameters: Sequence[Tensor], statistics: Sequence[Buffer], dtype: torch.dtype
    ) -> None:
        self.options = options
        self.tensors: list[Any] = [*parameters, *(each.module._buffers[each.key] for each in statistics)]
        self.statistics = dict(enumerate(statistics, len(parameters)))
        unit = block8.VALUES if options.quantise else 1
        self.layout = layout = Layout(self.tensors, options.fragments, unit)
        self._inner = [local(tensor).detach() for tensor in self.tensors]
        self._weights = layout.zeros(torch.float32)
        self._momentum = layout.zeros(torch.float32)
        self.weights = layout.views(self._weights)
        self.momentum = layout.views(self._momentum)
        torch_private.foreach_copy_(self.weights, self._inner)
        self.dtype = dtype
        """Of the all-reduce's buffers."""
        self.bucket_bytes = [size * dtype.itemsize for size in layout.bucket_sizes]
        self.tail_bytes = 0
        self._change = layout.zeros(torch.float32)
        self._released: dict[
            int, Tensor
        ] = {}  # With `carry`, its own weights as they were when the change left.
        if options.quantise:
            self._residual = layout.zeros(torch.float32)
            self.bucket_bytes = [block8.packed_size(size) for size in layout.bucket_sizes]
            self.dtype = torch.int8

    def _spans(self, fragments: range) -> tuple[slice, slice]:
        """Where they lie in the flat buffers, and in those of the all-reduce."""
        start, end = self.layout.starts[fragments.start], self.layout.starts[fragments.stop]
        packed = map(block8.packed_size, (start, end)) if self.options.quantise else (start, end)
        return slice(start, end), slice(*packed)

    def _members(self, fragments: range) -> list[int]:
        return [index for fragment in fragments for index in self.layout.fragments[fragment]]

    def release_change(self, member: _core.Member, fragments: range, weight: float) -> bool:
        """Returns whether it is finite."""
        flat, wire = self._spans(fragments)
        change, views = self._change[flat].zero_(), self.layout.views(self._change)
        for index in self._members(fragments):
            torch.sub(self.weights[index], self._inner[index], out=views[index])
        if self.options.carry:
            self._released = {index: self._inner[index].clone() for index in self._members(fragments)}
        finite = within_range(change.mul_(weight))
        if not finite:
            change.zero_()
        if self.options.quantise:
            block8.pack(change.add_(self._residual[flat]), member.send_buffer()[wire])
            change.sub_(block8.unpack(member.send_buffer()[wire]))  # The next residual, if this is committed.
        else:
            member.send_buffer()[wire].copy_(change)
        for bucket in range(len(self.bucket_bytes)):
            member.release(bucket, stream_of(self.layout.device))
        return finite

    def step(self, result: Tensor, fragments: range, total_weight: float, contributed: bool) -> None:
        options = self.options
        flat, wire = self._spans(fragments)
        if options.quantise and contributed:
            self._residual[flat] = self._change[flat]
        total = block8.unpack(result[wire]) if options.quantise else result[wire].float()
        change = total.div_(total_weight or 1)
        means = {}
        for index in self.statistics.keys() & self._members(fragments):
            means[index] = self.weights[index] - self.layout.part(change, index, flat.start)
            if self.statistics[index].key == "running_var":
                means[index].clamp_(min=0)  # A quantised change may overshoot.
        direction = self._momentum[flat].mul_(options.outer_momentum).add_(change)
        if options.nesterov:
            direction = change.add_(direction, alpha=options.outer_momentum)
        self._weights[flat].sub_(direction, alpha=options.outer_lr)
        for index, mean in means.items():
            self.weights[index].copy_(mean)
        for index in self._members(fragments) if contributed else ():
            inner, weights = self._inner[index], self.weights[index]
            if index in self._released and index not in self.statistics:
                weights = weights + (inner.float() - self._released[index])
            inner.copy_(weights.lerp(inner.float(), options.blend) if options.blend else weights)
        self._released = {}

    def reset_inner(self) -> None:
        self.set_inner(self.weights)

    def set_inner(self, weights: list[Tensor]) -> None:
        torch_private.foreach_copy_(self._inner, weights)

    def copy_inner(self) -> list[Tensor]:
        """On the host."""
        return [tensor.to("cpu", copy=True) for tensor in self._inner]
