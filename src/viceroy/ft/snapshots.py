"""One rank's snapshots: the glue between its tensors and `_core.Snapshots`."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from viceroy import _core
from viceroy._base import linux
from viceroy._base.tensors import export, parts_of, stream_of
from viceroy.ft.seat import Seat
from viceroy.ft.snapshot_files import HeldFiles, SnapshotHost

_USABLE = 0.8  # Of the memory that is available. The rest is for data loaders and the page cache.
_SPARE_BYTES = 1 << 20  # For a part's header and manifest.
_POLL_SECONDS = 0.2
_GIB = 2**30

Event = dict[str, Any]
Progress = Callable[[], object]


def bytes_of(part: Tensor) -> Tensor:
    """The tensor's memory as a flat tensor of bytes."""
    part = part.detach()
    if not part.numel():
        return torch.empty(0, dtype=torch.uint8, device=part.device)
    in_order = part.permute(sorted(range(part.dim()), key=part.stride, reverse=True))
    if not in_order.is_contiguous():
        raise ValueError("a tensor with gaps or overlaps in memory cannot be in a snapshot")
    return in_order.as_strided([part.numel()], [1]).view(torch.uint8)


def _flatten(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [bytes_of(part) for tensor in tensors for _, part in parts_of(tensor)]


def _ordinal(device: torch.device) -> int:
    if device.type == "cpu":
        return -1
    return torch.cuda.current_device() if device.index is None else device.index


@dataclass(frozen=True)
class Restored:
    """The point that all ranks have gone back to."""

    step: int
    tier: Literal["memory", "parity"]


class Held:
    """A part that stays unchanged until `release`, so that a checkpoint can be written from it."""

    def __init__(self, owner: _core.Snapshots, held: _core.HeldSnapshot, tensors: _core.SnapshotTensors):
        self._owner, self._held, self._bytes = owner, held, held.bytes()
        self._offsets = dict(zip(tensors.places(), held.offsets(), strict=True))

    def has(self, part: Tensor) -> bool:
        """Whether the tensor is in the snapshot, on this rank or another."""
        return bool(part.numel()) and (part.data_ptr(), part.nbytes) in self._offsets

    def copy_of(self, part: Tensor) -> Tensor | None:
        """The snapshot's copy of a plain tensor, on the host. None if another rank holds it for all.

        Call it before the tensor changes: one that is not in the snapshot is copied now.
        """
        if not self.has(part):
            return part.detach().to("cpu", copy=True)
        if not (offset := self._offsets[part.data_ptr(), part.nbytes]):
            return None
        flat = torch.from_numpy(self._bytes[offset : offset + part.nbytes])  # It has a storage of its own.
        return flat.view(part.dtype).as_strided(part.shape, part.stride())

    def intact(self) -> bool:
        """Whether its bytes have the checksums that the tensors had. It reads them all, from any thread."""
        return self._held.intact()

    def release(self) -> None:
        """Lets later snapshots overwrite it. Any thread may call it."""
        self._owner.release()


class Snapshots:
    """Snapshots of a group whose ranks are torch's default process group, or of one process.

    All ranks make it together, and call `restore` and `take` alike. `restore` comes first, if at all.

    `part_bytes` is the size that this rank's part is expected to reach. If the hosts lack the room for it,
    `on_event` is told and nothing is taken. A snapshot with another `layout` is never restored. `group` may
    be a Gloo group of all ranks, for the one message with which they meet.
    """

    def __init__(
        self,
        seat: Seat,
        host: SnapshotHost,
        device: torch.device,
        *,
        part_bytes: int,
        layout: int = 0,
        group: dist.ProcessGroup | None = None,
        on_event: Callable[[Event], object] = lambda event: None,
    ) -> None:
        self._seat, self._device, self._on_event = seat, device, on_event
        self._files = files = HeldFiles(host.holder, seat.replica, seat.rank)
        transport = _core.SnapshotTransport(seat if host.hosts > 1 else None) if seat.ranks > 1 else None
        room = (_USABLE * linux.memory_available() + files.bytes_on_host) / host.trainers
        if device.type == "cpu":  # The optimizer's state and the gradients have yet to take theirs.
            room -= part_bytes
        own = (
            transport.address() if transport else "",
            host.holder,
            part_bytes + _SPARE_BYTES,
            room,
            files.empty,
        )
        ranks: list[Any] = [own] * seat.ranks
        if seat.ranks > 1:
            dist.all_gather_object(ranks, own, group)
        addresses, holders, sizes, rooms, empty = zip(*ranks, strict=True)
        numbers: dict[str, int] = {}
        hosts = [numbers.setdefault(holder, len(numbers)) for holder in holders]
        copies = _core.snapshot_copies(hosts)
        no_parity = self._shortage(copies, sizes, rooms)
        self._off = self._shortage([2] * seat.ranks, sizes, rooms)
        if no_parity:
            kind = "snapshots_off" if self._off else "parity_off"
            self._report({"event": kind, "cause": self._off or no_parity})
        self._may_have_any = not all(empty)
        self._native = _core.Snapshots(
            transport,
            rank=seat.rank,
            addresses=addresses,
            hosts=hosts,
            files=files.files,
            layout=layout,
            device=_ordinal(device),
            parity=not no_parity,
            most_bytes=int(max(room, 0) / (2 if no_parity else copies[seat.rank])),
        )
        self.overwritten = False
        """`restore` has changed tensors, even if it has then found nothing whole."""

    @staticmethod
    def _shortage(copies: Sequence[float], sizes: Sequence[int], rooms: Sequence[float]) -> str:
        for rank, (count, size, room) in enumerate(zip(copies, sizes, rooms, strict=True)):
            if count * size > room:
                return (
                    f"rank {rank} needs {count * size / _GIB:,.2f} GiB of host memory for {count:.3g} copies "
                    f"of its state, and its share of what is free is {max(room, 0) / _GIB:,.2f} GiB"
                )
        return ""

    def _report(self, event: Event) -> None:
        if self._seat.rank == 0:
            self._on_event(event | {"replica": self._seat.replica})

    def describe(self, tensors: Iterable[Tensor], shared: Iterable[Tensor] = ()) -> _core.SnapshotTensors:
        """For `take`. The result can be used again for as long as the tensors stay in place.

        `shared` are those of which all ranks should have the same, as under DistributedDataParallel. Each is
        then kept by one rank only, provided that their checksums do agree.
        """
        flagged = [(each, False) for each in _flatten(tensors)] + [(each, True) for each in _flatten(shared)]
        exported = [(export(each, "a tensor"), is_shared) for each, is_shared in flagged]
        return _core.SnapshotTensors(exported, _ordinal(self._device))

    def restore(
        self,
        load: Callable[[bytes], Iterable[Tensor]],
        *,
        lowest_step: int = 0,
        branches: Mapping[int, int] | None = None,
        on_progress: Progress = lambda: None,
    ) -> Restored | None:
        """Brings all ranks to the newest point that is whole, or returns None on all of them.

        `load` is given this rank's blob, and returns the tensors to fill, in the order of `describe` with the
        shared ones last. It is called again if the point proves damaged. With `branches`, a point counts only
        if its branch is there, and its step is at most the one given for that. If the highest branch is
        given 2**64 - 1, all higher branches count too.

        Raises `_core.SnapshotsInterrupted` if another rank dies meanwhile. The snapshots are then unharmed.
        """
        began, native, stream = time.monotonic(), self._native, stream_of(self._device)

        def progress() -> None:
            on_progress()

        while self._may_have_any and (found := native.find(lowest_step, branches, progress)):
            if found.bytes_read:
                place = {"replica": self._seat.replica, "rank": self._seat.rank}
                cost = {"bytes": found.bytes_read, "seconds": time.monotonic() - began}
                self._on_event({"event": "snapshot_rebuilt", **place, **cost})
            self.overwritten = True
            flat = _flatten(load(found.blob))
            tensors = self.describe(flat)
            if not native.fill(tensors, stream, progress):
                continue
            for tensor, holder in zip(flat, found.holders, strict=True):
                if holder is not None:
                    dist.broadcast(tensor, holder)
            if native.check(tensors, stream):
                tier: Literal["memory", "parity"] = "parity" if found.rebuilt else "memory"
                return Restored(found.step, tier)
        return None

    @property
    def trouble(self) -> str:
        """Why `restore` has found nothing, or has passed over a point."""
        return self._native.cause() if self._may_have_any else self._off or "no rank has a snapshot"

    @property
    def foreign(self) -> bool:
        """Whether `restore` has met a snapshot with another layout."""
        return self._native.foreign()

    @property
    def last_step(self) -> int | None:
        """That of the newest whole point which these processes have made or restored, while they make any."""
        return None if self._off else self._native.last()

    def due(self, step: int) -> bool:
        """If this is false, which it is on all ranks alike, they may leave out `take`."""
        due = not self._off and self._native.due(step)
        if not self._off and (cause := self._native.stopped()):
            self._off = cause
            self._report({"event": "snapshots_off", "cause": cause})
        return due

    def take(
        self,
        step: int,
        tensors: _core.SnapshotTensors,
        blob: bytes,
        *,
        branch: int = 0,
        able: bool = True,
        confirmed: bool = True,
        alone: bool = True,
        hold: bool = False,
        overlapped: bool = False,
        verified: bool = False,
    ) -> None:
        """Begins a snapshot of the state that the current stream will leave. Call `wait` before that changes.

        The group takes none if it is not due, or if any rank is not `able`. One that is not `confirmed`
        counts only after `confirm`. A group that is not `alone` has others with the same state, so its
        snapshots are rare and have no parity. An `overlapped` one may meet a change before `wait`: it waits
        here for the state's checksums, and is `torn` if those differ when the copy is done. If it is
        `verified`, so must the copy's own, which the host is slow to make.
        """
        self.due(step)
        if not self._off:
            flags = able, confirmed, alone, hold, overlapped, verified
            self._native.take(step, branch, tensors, blob, *flags, stream_of(self._device))

    def take_and_hold(
        self,
        step: int,
        tensors: _core.SnapshotTensors,
        blob: bytes,
        *,
        on_progress: Progress = lambda: None,
        **options: Any,
    ) -> Held | None:
        """In place of `take`, for a checkpoint. It returns when the copy is done, with None if there was no
        room for one."""
        self.take(step, tensors, blob, hold=True, **options)
        self.wait(on_progress)
        held = self._native.held()
        return Held(self._native, held, tensors) if held else None

    @property
    def off(self) -> str:
        """Why none are taken, if none are."""
        return self._off

    def copying(self) -> bool:
        """From any thread: whether `wait` would wait."""
        return self._native.copying()

    def wait(self, on_progress: Progress = lambda: None) -> None:
        """Returns when the tensors may change again."""
        native = self._native
        if not native.copying():
            return
        if self._device.type != "cpu":  # The time for which the GPU has other work is no cost of the copy's.
            torch.cuda.current_stream(self._device).synchronize()
        progress = native.progress()
        while not native.wait(_POLL_SECONDS):
            if progress != (progress := native.progress()):
                on_progress()

    def confirm(self, good: bool) -> None:
        """Settles a snapshot that was not confirmed. The first call after its `take` counts."""
        self._native.confirm(good)

    def torn(self) -> bool:
        """Whether an overlapped copy has been dropped, because its tensors changed before it was done."""
        return self._native.torn()

    def distrust(self) -> None:
        """The tensors have changed before `wait`, so no earlier copy of one may be used again."""
        self._native.distrust()

    def close(self) -> None:
        """What has been taken stays with the holder."""
        self._native.close()
        self._files.close()
