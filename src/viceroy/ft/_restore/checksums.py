"""Tells whether tensors have changed, from all of their bits and on the devices that they are on.

Torch's count of changes misses a write through `.data`, through an array or by a kernel of the script's own.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from viceroy._base.tensors import in_memory_order
from viceroy.ft._state.buffers import bytes_of

# A piece needs four times its size in spare memory. On a CPU that fits the cache.
_CPU_PIECE_BYTES, _GPU_PIECE_BYTES = 512 << 10, 16 << 20
_WORD = 4
_MIXERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x369DEA0F31A53F85)
_STACKED = 1024  # A large tensor has so many pieces that their sums are not all kept as tensors of their own.


def _pieces(tensor: Tensor, most: int) -> Iterator[Tensor]:
    """Views of at most that many bytes."""
    if tensor.nbytes <= most:
        yield tensor
    elif tensor.is_contiguous():
        flat, count = tensor.view(-1), most // tensor.itemsize
        yield from (flat[first : first + count] for first in range(0, len(flat), count))
    else:
        for part in tensor.chunk(2) if len(tensor) > 1 else [tensor[0]]:
            yield from _pieces(part, most)


def _words(piece: Tensor) -> Tensor:
    flat = bytes_of(piece.resolve_conj().resolve_neg())
    if len(flat) % _WORD or flat.storage_offset() % _WORD or flat.data_ptr() % _WORD:
        flat = torch.cat([flat, flat.new_zeros(-len(flat) % _WORD)])
    return flat.view(torch.int32)


def _factors(count: int, device: torch.device) -> Tensor:
    """They look random, are odd, and depend only on their positions."""
    factors = torch.arange(1, count + 1, dtype=torch.int64, device=device)
    for mixer in _MIXERS:
        factors *= mixer
        factors ^= factors >> 31
    return factors.bitwise_or_(1)


def _on_one_device(tensors: Sequence[Tensor], device: torch.device) -> list[int]:
    """Each word has a factor of its own, modulo 2**64, so changes do not cancel and a swap shows too."""
    most = _CPU_PIECE_BYTES if device.type == "cpu" else _GPU_PIECE_BYTES
    factors = _factors(min(max(each.nbytes for each in tensors), most) // _WORD + 1, device)
    stacked, sums, counts = list[Tensor](), list[Tensor](), [0] * len(tensors)
    for index, tensor in enumerate(tensors):
        for words in map(_words, _pieces(in_memory_order(tensor.detach()), most)):
            if len(sums) == _STACKED:
                stacked, sums = [*stacked, torch.stack(sums)], []
            sums.append((words * factors[: len(words)]).sum())
            counts[index] += 1
    found = iter(torch.cat([*stacked, torch.stack(sums)]).tolist())
    return [hash((*each.shape, *itertools.islice(found, n))) for each, n in zip(tensors, counts, strict=True)]


def of(tensors: Sequence[Tensor]) -> list[int]:
    """One for each of those plain tensors. It waits once for each GPU."""
    found = [0] * len(tensors)
    for device in {each.device for each in tensors if each.numel()}:
        indices = [index for index, each in enumerate(tensors) if each.device == device and each.numel()]
        for index, each in zip(indices, _on_one_device([tensors[i] for i in indices], device), strict=True):
            found[index] = each
    return found


def wait_for(tensors: Iterable[Tensor]) -> bool:
    """Waits for their GPUs' earlier work, which is no cost of `of`. Returns whether they have any GPU."""
    gpus = {each.device for each in tensors if each.is_cuda}
    for gpu in gpus:
        torch.cuda.current_stream(gpu).synchronize()
    return bool(gpus)
