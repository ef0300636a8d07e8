"""A copy of a rank's tensors in host memory, from which a checkpoint is written while training goes on."""

import contextlib
import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from viceroy._base import linux, torch_private
from viceroy._base.tensors import is_sharded, local
from viceroy.ft._state.buffers import bytes_of
from viceroy.ft.snapshots import Held

_LARGE_BYTES = 1 << 20
_THREADS = 8
_BYTES_PER_REPORT = 256 << 20
_PIECE_BYTES = 32 << 20
_SUMMED_BYTES = 4096
_WORD = 8


def _empty_like(part: Tensor) -> Tensor:
    """A large one has whole pages of its own, which can be pinned. Torch's pinned memory would round its
    size up to a power of two."""
    if part.nbytes < _LARGE_BYTES:
        return torch.empty(part.shape, dtype=part.dtype)
    pages = mmap.mmap(-1, part.nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # The kernel may have no huge pages.
        pages.madvise(mmap.MADV_HUGEPAGE)
    pages.madvise(mmap.MADV_DONTFORK)  # A data loader's workers would keep the old contents.
    return torch.frombuffer(pages, dtype=part.dtype).view(part.shape)


def _sharded_as(tensor: Tensor, part: Tensor) -> Tensor:
    """`DTensor.from_local` would move the part to the mesh's device."""
    whole: Any = tensor
    return (
        type(whole)(part, torch_private.spec_of(whole), requires_grad=False) if is_sharded(tensor) else part
    )


def _identity(tensor: Tensor) -> object:
    part = local(tensor)
    return part.data_ptr(), part.shape, part.stride(), part.dtype, part.device


def copies_in(held: Held, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The snapshot's copies of the tensors, without those that another rank holds for all."""
    parts = {name: held.copy_of(local(tensor)) for name, tensor in tensors.items()}
    return {name: _sharded_as(tensors[name], part) for name, part in parts.items() if part is not None}


def sums_of(tensors: dict[str, Tensor], device: torch.device, on_progress: Callable[[], None]) -> Tensor:
    """The sum of the words in each 4 KiB of this rank's parts. `device` is where most of them are."""
    sums = [torch.empty(0, dtype=torch.int64, device=device)]
    for data in (bytes_of(local(tensor)) for tensor in tensors.values()):
        whole = len(data) - len(data) % _SUMMED_BYTES
        for piece in filter(len, (*data[:whole].split(_PIECE_BYTES), data[whole:])):
            misaligned = piece.data_ptr() % _WORD or piece.storage_offset() % _WORD
            if (lacking := -len(piece) % _SUMMED_BYTES) or misaligned:
                piece = torch.cat([piece, piece.new_zeros(lacking)])
            words = piece.view(-1, _SUMMED_BYTES).view(torch.int64)
            # NumPy keeps to one core, where torch would take all those of training.
            sums.append((torch.from_numpy(words.numpy().sum(1)) if words.is_cpu else words.sum(1)).to(device))
            on_progress()
    return torch.cat(sums).cpu()


class Staging:
    """For a checkpoint that cannot be written from a snapshot.

    On a GPU the memory is pinned at the first copy, and is kept unless such copies are `rare`.
    """

    def __init__(self, device: torch.device, ranks: int, rare: Callable[[], bool]) -> None:
        self._device, self._rare = device, rare
        # How many may make such a copy on this host at once.
        self._sharers = ranks if device.type == "cpu" else min(ranks, torch.cuda.device_count())
        self._buffers: dict[str, Tensor] = {}
        self._pinned: list[int] = []
        self._stream: torch.cuda.Stream | None = None

    def copy(
        self, tensors: dict[str, Tensor], on_progress: Callable[[], None], meanwhile: Callable[[], None]
    ) -> dict[str, Tensor] | None:
        """None if the host has no ample room. Otherwise this thread runs `meanwhile` as another copies."""
        first = {_identity(tensor): name for name, tensor in reversed(tensors.items())}  # Some are tied.
        parts = {name: local(tensors[name]).detach() for name in first.values()}
        if {n: (p.shape, p.dtype) for n, p in parts.items()} != {
            n: (b.shape, b.dtype) for n, b in self._buffers.items()
        }:
            self.release()
            if 2 * self._sharers * sum(part.nbytes for part in parts.values()) > linux.memory_available():
                return None
            self._buffers = {name: _empty_like(part) for name, part in parts.items()}
            large = [buffer for buffer in self._buffers.values() if buffer.nbytes >= _LARGE_BYTES]
            with ThreadPoolExecutor(min(_THREADS, len(os.sched_getaffinity(0)))) as pool:
                for _ in pool.map(self._prepare, large if self._device.type != "cpu" else ()):
                    on_progress()
        if self._device.type != "cpu":
            self._stream = self._stream or torch.cuda.Stream(self._device)
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with ThreadPoolExecutor(1, "staging") as pool:
            filling = pool.submit(self._fill, parts, on_progress)
            meanwhile()
            filling.result()
        return {name: _sharded_as(t, self._buffers[first[_identity(t)]]) for name, t in tensors.items()}

    def _fill(self, parts: dict[str, Tensor], on_progress: Callable[[], None]) -> None:
        if self._stream:  # Both settings are this thread's own.
            torch.cuda.set_device(self._stream.device)
            torch.cuda.set_stream(self._stream)
        unreported = 0
        for name, part in parts.items():
            self._buffers[name].copy_(part, non_blocking=True)
            if (unreported := unreported + part.nbytes) >= _BYTES_PER_REPORT:
                unreported = 0
                self._wait()
                on_progress()
        self._wait()

    def _wait(self) -> None:
        if self._stream:
            self._stream.synchronize()

    def _prepare(self, buffer: Tensor) -> None:
        buffer.view(-1)[:: mmap.PAGESIZE // buffer.itemsize].zero_()  # Pinning would take the faults alone.
        with torch.cuda.device(self._device):
            # If the driver refuses, the copy is only slower.
            if not int(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0)):
                self._pinned.append(buffer.data_ptr())

    def rest(self) -> None:
        """After a copy has been written."""
        if self._rare() or self._device.type == "cpu":
            self.release()

    def release(self) -> None:
        for address in self._pinned:
            torch.cuda.cudart().cudaHostUnregister(address)
        self._buffers, self._pinned = {}, []
