"""The all-reduce's 8-bit form: each block is 252 signed bytes and their fp32 scale."""

import torch
from torch import Tensor

VALUES = 252
_BYTES = 256


def packed_size(values: int) -> int:
    return values // VALUES * _BYTES


def pack(values: Tensor, out: Tensor) -> None:
    values, out = values.view(-1, VALUES), out.view(-1, _BYTES)
    scales = values.abs().amax(1, keepdim=True) / 127
    out[:, :VALUES] = (values / scales.clamp_min(torch.finfo().tiny)).round_().clamp_(-127, 127)
    out[:, VALUES:] = scales.view(torch.int8)


def unpack(packed: Tensor) -> Tensor:
    blocks = packed.view(-1, _BYTES)
    return (blocks[:, :VALUES] * blocks[:, VALUES:].contiguous().view(torch.float32)).view(-1)
