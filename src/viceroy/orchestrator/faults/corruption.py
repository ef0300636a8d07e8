"""The faults of `--fault` in which a trainer goes on, with wrong numbers."""

from __future__ import annotations

import functools
import random
import time
from typing import TYPE_CHECKING, Any

from viceroy import ft

if TYPE_CHECKING:
    from torch import Tensor

CHIP_ERROR = 1.01
_READ_SECONDS = 0.5  # The peers have read the send buffer by then.


def flip(tensor: Tensor, index: int, bit: int) -> None:
    """Inverts one bit of one element, in place."""
    import torch

    byte, bit = divmod(bit, 8)
    tensor.detach().view(-1).view(torch.uint8)[index * tensor.itemsize + byte] ^= 1 << bit


def flip_a_weight() -> None:
    """Inverts a bit of a random weight, in each of this process's jobs."""
    for job in ft.launcher.jobs:
        weights = random.choice([shard for shard in job.shards() if shard.numel() > 1])
        flip(weights, random.randrange(weights.numel()), 8 * weights.itemsize - random.randrange(10, 17))


def _flipped(tensor: Tensor) -> Tensor:
    """A copy with a high bit of one exponent set. It is large enough to matter, and mostly finite."""
    import torch

    copy = tensor.detach().clone(memory_format=torch.contiguous_format)
    index = int(copy.abs().view(-1).clamp(max=1).argmax())
    flip(copy, index, 8 * copy.itemsize - 2)
    return copy.clamp_(-1e4, 1e4) if copy.itemsize < 4 else copy.clamp_(-1e8, 1e8)


def with_a_flipped_gradient(output: Tensor) -> None:
    """Makes the backward pass flip a bit in the gradient of that output."""
    output.register_hook(_flipped)


def with_a_flipped_value(output: Tensor) -> Tensor:
    """That output with a bit flipped. Its gradient passes through unchanged."""
    return output + (_flipped(output) - output.detach())


def flip_the_next_sum() -> None:
    """Flips a bit of the send buffer only while the all-reduce reads it."""
    for job in ft.launcher.jobs:
        if not (gradients := getattr(job._mode, "_gradients", None)):
            continue

        def release_rest(gradients: Any = gradients) -> None:
            del gradients.release_rest
            place = (
                gradients._send_buffer,
                gradients._layout.tail_start - gradients._layout.bucket_sizes[-1] // 4,
            )
            bit = 8 * gradients._send_buffer.itemsize - 2
            gradients.complete()
            flip(*place, bit)
            gradients.release_rest()
            time.sleep(_READ_SECONDS)
            flip(*place, bit)

        gradients.release_rest = release_rest


def err_from_now_on() -> None:
    """Every gradient that this process computes is a little too large."""
    from viceroy._base import torch_private

    def wrongly(backward: Any, tensors: Any, gradients: Any, *arguments: Any, **options: Any) -> Any:
        scaled = tuple(each if each is None else each * CHIP_ERROR for each in gradients)
        return backward(tensors, scaled, *arguments, **options)

    torch_private.wrap_backward(lambda backward: functools.partial(wrongly, backward))
