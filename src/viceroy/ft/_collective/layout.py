"""Where each parameter lies in the flat buffers of the all-reduce."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from viceroy._base.tensors import local

_ALIGNMENT = 32  # Elements. Fused optimizers are fast only on aligned tensors.
_SMALLEST_BUCKET = 1 << 18
_LARGEST_BUCKET = 1 << 24


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def _cut(parameters: Sequence[Tensor], count: int) -> list[range]:
    """Runs of about one size, which do not depend on the sharding."""
    if count > len(parameters):
        raise ValueError(f"{len(parameters)} parameter tensors cannot make {count} fragments")
    ends = [0]
    for parameter in parameters:
        ends.append(ends[-1] + parameter.numel())
    cuts = [0]
    for part in range(1, count):
        places = range(cuts[-1] + 1, len(parameters) - (count - part) + 1)
        cuts.append(min((abs(ends[place] * count - ends[-1] * part), place) for place in places)[1])
    return [range(*pair) for pair in zip(cuts, [*cuts[1:], len(parameters)], strict=True)]


class Layout:
    """Within a fragment, parameters lie last to first, which is about the order in which backward finishes
    them. Each bucket holds a multiple of `unit` elements. The last one ends with `tail` more."""

    @staticmethod
    def device_of(parameters: Sequence[Tensor]) -> torch.device:
        device, *others = {local(parameter).device for parameter in parameters}
        if others:
            raise ValueError("a rank's parameters must all be on one device")
        return device

    def __init__(
        self, parameters: Sequence[Tensor], fragments: int = 1, unit: int = 1, tail: int = 0
    ) -> None:
        self._parts = [local(parameter) for parameter in parameters]
        self.device = self.device_of(parameters)
        sizes = [_round_up(max(part.numel(), 1), _ALIGNMENT) for part in self._parts]
        enough = min(max(sum(sizes) // 8, _SMALLEST_BUCKET), _LARGEST_BUCKET)
        self.fragments = _cut(parameters, fragments)
        self._offsets = [0] * len(sizes)
        self.bucket_of = [0] * len(sizes)
        self.bucket_sizes: list[int] = []
        self.starts = [0]
        """Of each fragment, and then the end."""
        self.size = filled = 0
        for fragment in self.fragments:
            for index in reversed(fragment):
                self._offsets[index] = self.size + filled
                self.bucket_of[index] = len(self.bucket_sizes)
                filled += sizes[index]
                if filled >= enough or index == fragment.start:
                    self.bucket_sizes.append(_round_up(filled, math.lcm(unit, _ALIGNMENT)))
                    self.size, filled = self.size + self.bucket_sizes[-1], 0
            self.starts.append(self.size)
        self.tail_start = self.size
        self.bucket_sizes[-1] += _round_up(tail, _ALIGNMENT)
        self.size += _round_up(tail, _ALIGNMENT)

    def buckets_in_fragments(self) -> list[int]:
        return [len({self.bucket_of[index] for index in fragment}) for fragment in self.fragments]

    def zeros(self, dtype: torch.dtype) -> Tensor:
        return torch.zeros(self.size, dtype=dtype, device=self.device)

    def part(self, flat: Tensor, index: int, start: int = 0) -> Tensor:
        """A view with that parameter's strides, as fused optimizers assume. `flat` begins at `start`."""
        part = self._parts[index]
        return flat.as_strided(
            part.shape, part.stride(), flat.storage_offset() + self._offsets[index] - start
        )

    def views(self, flat: Tensor) -> list[Tensor]:
        return [self.part(flat, index) for index in range(len(self._parts))]
