"""Rows that hold several conversations, and attention that keeps those apart."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from viceroy._base import torch_private
from viceroy.train.data import IGNORED, Samples

_ROUND = 64  # Matrix products are fastest on such multiples, and fp8 needs those of 16.


@dataclass(frozen=True)
class Packing:
    """Where the conversations and the trained targets lie in a micro-batch."""

    positions: Tensor
    """Each token's place in its own conversation, [rows, length]."""
    starts: Tensor | None
    """Where each conversation begins in the rows laid end to end, and then the end. None on a device that
    has no FlashAttention."""
    trained: Tensor | None = None
    """The places of the trained targets in those rows, and then some -1 to round their number up."""
    width: int = 0
    """No row has a trained target from this column on."""

    @staticmethod
    def of(samples: Samples, device: torch.device) -> Packing | None:
        """None for plain text. Give it samples on the host, and it waits for no GPU."""
        if samples.positions is None:
            return None
        counted = samples.targets != IGNORED
        trained = counted.flatten().nonzero()[:, 0]
        trained = F.pad(trained, (0, -len(trained) % _ROUND), value=-1)
        last = int(counted.any(0).nonzero().max())
        width = min(counted.shape[1], (last // _ROUND + 1) * _ROUND)
        bare = Packing.of_positions(samples.positions, device)
        return Packing(bare.positions, bare.starts, _move(trained, device), width)

    @staticmethod
    def of_positions(positions: Tensor, device: torch.device) -> Packing:
        """Enough for attention."""
        starts = None
        if device.type != "cpu" and torch.cuda.get_device_capability(device) >= (8, 0):
            found = (positions.flatten() == 0).nonzero()[:, 0]
            starts = _move(F.pad(found, (0, 1), value=positions.numel()).int(), device)
            torch_private.may_vary(starts, 0)
        return Packing(_move(positions, device), starts)


def _move(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.is_cpu and device.type != "cpu":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def attend(
    q: Tensor, k: Tensor, v: Tensor, packing: Packing, scale: float | None = None, window: int | None = None
) -> Tensor:
    """Causal attention within each conversation. All four tensors are [rows, length, heads, head size].

    With a `window`, a token sees that many tokens at most, itself included.
    """
    rows, length, heads, size = q.shape
    if torch.is_autocast_enabled(kind := q.device.type):
        q, k, v = (each.to(torch.get_autocast_dtype(kind)) for each in (q, k, v))
    if k.shape[2] != heads:
        k, v = (
            each[:, :, :, None].expand(-1, -1, -1, heads // k.shape[2], -1).flatten(2, 3) for each in (k, v)
        )
    if packing.starts is not None and q.itemsize == 2 and size == v.shape[3] <= 256 and size % 8 == 0:
        q, k, v = (each.flatten(0, 1).contiguous() for each in (q, k, v))
        reach = (window - 1 if window and window < length else -1, 0)
        starts = packing.starts
        mixed = varlen_attn(q, k, v, starts, starts, length, length, scale=scale, window_size=reach)
        assert isinstance(mixed, Tensor)
        return mixed.view(rows, length, heads, size)
    column = torch.arange(length, device=q.device)
    earliest = column - packing.positions.clamp(max=(window or length) - 1)
    seen = (column >= earliest[:, None, :, None]) & (column <= column[:, None])
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, seen, scale=scale).transpose(1, 2)
