"""A copy of a rank's tensors in host memory, from which a checkpoint is written while training goes on."""

import contextlib
import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from viceroy import _core
from viceroy._base import linux, torch_private
from viceroy._base.tensors import PLAIN, export, in_memory_order, is_sharded, local, memory_order, parts_of
from viceroy.ft._state.buffers import bytes_of
from viceroy.ft.snapshots import Held

_LARGE_BYTES = 1 << 20
_THREADS = 8
_BYTES_PER_REPORT = 256 << 20

_Checksums = list[tuple[int, int]]


def _empty_like(part: Tensor) -> Tensor:
    """A large one has whole pages of its own, which can be pinned. Torch's pinned memory would round its
    size up to a power of two."""
    if part.nbytes < _LARGE_BYTES:
        return torch.empty(part.shape, dtype=part.dtype, device="cpu")
    pages = mmap.mmap(-1, part.nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # The kernel may have no huge pages.
        pages.madvise(mmap.MADV_HUGEPAGE)
    pages.madvise(mmap.MADV_DONTFORK)  # A data loader's workers would keep the old contents.
    return torch.frombuffer(pages, dtype=part.dtype).view(part.shape)


def _plain(part: Tensor) -> Tensor:
    """Another kind has no bytes to compare until it is converted, which is done on its own device."""
    if type(part) in PLAIN:
        return part
    plain = torch.empty(part.shape, dtype=part.dtype, device=part.device)
    plain.copy_(part)
    return plain


def _ordered_as(part: Tensor, buffer: Tensor) -> Tensor:
    """The reverse of `in_memory_order`, for a copy of the part."""
    order = memory_order(part)
    return buffer.permute([order.index(dim) for dim in range(len(order))])


def _sharded_as(tensor: Tensor, part: Tensor) -> Tensor:
    """`DTensor.from_local` would move the part to the mesh's device."""
    whole: Any = tensor
    return (
        type(whole)(part, torch_private.spec_of(whole), requires_grad=False) if is_sharded(tensor) else part
    )


def _identity(tensor: Tensor) -> object:
    return tuple((p.data_ptr(), p.shape, p.stride(), p.dtype, p.device) for _, p in parts_of(tensor))


def copies_in(held: Held, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The snapshot's copies of the tensors that it has, without those that another rank holds for all."""
    parts = {name: held.copy_of(local(t)) for name, t in tensors.items() if held.has(local(t))}
    return {name: _sharded_as(tensors[name], part) for name, part in parts.items() if part is not None}


class Staging:
    """For the tensors of a checkpoint that cannot be written from a snapshot.

    On a GPU the memory is pinned at the first copy, and is kept unless such copies are `rare`.
    """

    def __init__(self, device: torch.device, ranks: int, rare: Callable[[], bool]) -> None:
        self._device, self._rare = device, rare
        # How many may make such a copy on this host at once.
        self._sharers = ranks if device.type == "cpu" else min(ranks, torch.cuda.device_count())
        self._buffers: dict[str, Tensor] = {}
        self._pinned: list[int] = []
        self._checksums: dict[str, _Checksums] = {}
        self._damaged = False  # One of the copies that `copy_one` has dropped.

    def copy(
        self,
        tensors: dict[str, Tensor],
        on_progress: Callable[[], None],
        checksums_of: Callable[[Any], _Checksums],
    ) -> dict[str, Tensor] | None:
        """None if the host has no ample room. Each tensor must then be written from `copy_one`.

        `checksums_of` is given each tensor's exported bytes.
        """
        first = {_identity(tensor): name for name, tensor in reversed(tensors.items())}  # Some are tied.
        # A copy has its tensor's bytes in their order, so that the state's checksums are its own too.
        parts = {name: in_memory_order(local(tensors[name]).detach()) for name in first.values()}
        has_room, checksums, unreported = self._make_buffers(parts, on_progress), {}, 0
        for name, part in parts.items():
            plain = _plain(part)
            if has_room:
                self._buffers[name].copy_(plain, non_blocking=True)
            checksums[name] = checksums_of(export(bytes_of(plain), name))
            if (unreported := unreported + part.nbytes) >= _BYTES_PER_REPORT:
                unreported = 0
                self._wait()
                on_progress()
        self._wait()  # Even with no room, since the thread that writes has another stream.
        self._checksums = {name: checksums[first[_identity(t)]] for name, t in tensors.items()}
        if not has_room:
            return None
        copies = {name: _ordered_as(local(tensors[name]), self._buffers[name]) for name in parts}
        return {name: _sharded_as(t, copies[first[_identity(t)]]) for name, t in tensors.items()}

    def copy_one(self, name: str, part: Tensor) -> Tensor:
        """For the thread that writes. The copy before it has been written by now, and is checked first."""
        if name not in self._checksums:  # It lies in a snapshot.
            return part
        self._damaged = not self.intact(lambda: None)
        source = in_memory_order(part.detach())
        self._buffers = {name: _empty_like(source)}
        self._buffers[name].copy_(source)
        return _ordered_as(part, self._buffers[name])

    def intact(self, on_progress: Callable[[], None]) -> bool:
        """Whether the copy has the checksums that the tensors had. It reads it all, from any thread."""
        for name, buffer in self._buffers.items():
            if not _core.has_checksums(export(bytes_of(buffer), name), self._checksums[name]):
                return False
            on_progress()
        return not self._damaged

    def _make_buffers(self, parts: dict[str, Tensor], on_progress: Callable[[], None]) -> bool:
        """Returns whether there is room for them."""
        if {n: (p.shape, p.dtype) for n, p in parts.items()} == {
            n: (b.shape, b.dtype) for n, b in self._buffers.items()
        }:
            return True
        self.release()
        if 2 * self._sharers * sum(part.nbytes for part in parts.values()) > linux.memory_available():
            return False
        self._buffers = {name: _empty_like(part) for name, part in parts.items()}
        large = [buffer for buffer in self._buffers.values() if buffer.nbytes >= _LARGE_BYTES]
        with ThreadPoolExecutor(min(_THREADS, len(os.sched_getaffinity(0)))) as pool:
            for _ in pool.map(self._prepare, large if self._device.type != "cpu" else ()):
                on_progress()
        return True

    def _wait(self) -> None:
        if self._device.type != "cpu":
            torch.cuda.current_stream(self._device).synchronize()

    def _prepare(self, buffer: Tensor) -> None:
        buffer.view(-1)[:: mmap.PAGESIZE // buffer.itemsize].zero_()  # Pinning would take the faults alone.
        with torch.cuda.device(self._device):
            # If the driver refuses, the copy is only slower.
            if not int(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0)):
                self._pinned.append(buffer.data_ptr())

    def rest(self) -> None:
        """After a copy has been written."""
        if self._rare() or not self._pinned:
            self.release()

    def release(self) -> None:
        for address in self._pinned:
            with torch.cuda.device(self._device):  # A new thread would make a context on the first GPU.
                torch.cuda.cudart().cudaHostUnregister(address)
        self._buffers, self._pinned, self._checksums, self._damaged = {}, [], {}, False
