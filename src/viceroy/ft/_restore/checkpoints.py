"""A group's checkpoints. Each rank writes its own bytes into one file, and rank 0 publishes the folder.

The file is in the safetensors format, and every entry is a row of bytes. No collective is used, since the
script may destroy its process groups while a checkpoint is still being written.
"""

from __future__ import annotations

import json
import math
import re
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import IO, Any

import torch
import torch.distributed as dist
from torch import Tensor

from viceroy.ft.group import Group
from viceroy.ft.seat import launcher
from viceroy.ft.snapshots import Held, bytes_of
from viceroy.storage import checkpoint_store
from viceroy.storage.cadence import Cadence, Interval
from viceroy.storage.locations import Location, retried

_LATER = "training-"
_STATE = ".state"
_PIECE_BYTES = 32 << 20
_LONGEST_WRITE = timedelta(hours=6)


def _file_of(rank: int) -> str:
    return f"rank-{rank}.safetensors"


def _pieces(blob: bytes, tensors: Mapping[str, Tensor]) -> Iterator[Any]:
    index, end = {}, 0
    for name, size in {_STATE: len(blob), **{name: each.nbytes for name, each in tensors.items()}}.items():
        index[name] = {"dtype": "U8", "shape": [size], "data_offsets": [end, end := end + size]}
    header = json.dumps(index).encode()
    yield len(header).to_bytes(8, "little") + header + blob
    for tensor in tensors.values():
        for piece in bytes_of(tensor).split(_PIECE_BYTES):
            yield memoryview(piece.cpu().numpy())


def _index(file: IO[bytes]) -> dict[str, tuple[int, int]]:
    """Where each entry begins and ends in the file."""
    start = 8 + int.from_bytes(file.read(8), "little")
    entries = {name: entry["data_offsets"] for name, entry in json.loads(file.read(start - 8)).items()}
    return {name: (start + first, start + end) for name, (first, end) in entries.items()}


class Checkpoints:
    """Those of one of the script's trainings. Each later training has a folder inside the first one's."""

    def __init__(self, group: Group, training: int, on_progress: Callable[[], object]) -> None:
        self._group, self._seat, self._on_progress = group, group.seat, on_progress
        self._root = folder = Location.of(group.checkpoints)
        self._training = training
        self._store = checkpoint_store.CheckpointStore(
            folder / f"{_LATER}{training + 1}" if training else folder, group.keep_checkpoints
        )
        self.interval = Interval.parse(group.checkpoint_every)
        self._cadence = Cadence(self.interval, has_checkpoint=False)
        self._thread: threading.Thread | None = None

    def newest_step(self) -> int:
        """On rank 0. Zero if there is none. It reads none of their files."""
        published = retried(lambda: checkpoint_store.published(self._store.folder))
        self._cadence = Cadence(self.interval, has_checkpoint=bool(published))
        return max(map(checkpoint_store.step_of, published), default=0)

    def has_later(self) -> bool:
        """On rank 0: whether a later training of the script has any."""

        def look() -> bool:
            names = (name for name in self._root.names() if re.fullmatch(f"{_LATER}[0-9]+", name))
            later = (name for name in names if int(name.removeprefix(_LATER)) > self._training + 1)
            return any(checkpoint_store.published(self._root / name) for name in later)

        return retried(look)

    def newest_whole(self) -> tuple[checkpoint_store.Event, str] | None:
        """On rank 0. It reads every byte."""
        return self._store.newest(launcher.on_event)

    def read(self, path: str, load: Callable[[bytes], Mapping[str, Tensor]]) -> None:
        """`load` is given this rank's plain data, and returns the tensors to fill."""
        folder, rank = Location.of(path), self._seat.rank
        with (folder / _file_of(rank)).reader() as file:
            first, end = _index(file)[_STATE]
            file.seek(first)
            lacking = dict(load(file.read(end - first)))
        # A tensor that all ranks have alike is in one rank's file only.
        for other in (rank, *range(rank), *range(rank + 1, self._seat.ranks)):
            if not lacking:
                return
            with (folder / _file_of(other)).reader() as file:
                for name, (first, _) in _index(file).items():
                    if name in lacking and lacking[name].numel():
                        file.seek(first)
                        for piece in bytes_of(lacking[name]).split(_PIECE_BYTES):
                            piece.copy_(torch.frombuffer(bytearray(file.read(len(piece))), dtype=torch.uint8))
                            self._on_progress()
                    lacking.pop(name, None)
        if lacking:
            raise ValueError(f"{path} has no {next(iter(lacking))}")

    def is_due(self) -> bool:
        """On rank 0, after a step: whether the time for one has come."""
        self._cadence.committed(now := time.monotonic())
        return not (self._thread and self._thread.is_alive()) and self._cadence.take_due(now)

    def write(
        self, step: int, blob: bytes, tensors: Mapping[str, Tensor], held: Held | None, cost: float
    ) -> None:
        """On all ranks, after `wait`. With no snapshot to write from, it returns only when it is done."""
        if held:
            copies = {name: held.copy_of(tensor) for name, tensor in tensors.items()}
            tensors = {name: copy for name, copy in copies.items() if copy is not None}
        # It is no daemon, so that a script which ends meanwhile waits for it.
        self._thread = threading.Thread(
            target=self._write, args=[step, blob, tensors, held, cost], name="checkpoint", daemon=False
        )
        self._thread.start()
        if not held:
            self.wait()

    def wait(self) -> None:
        """Returns when this rank has no more to write."""
        if self._thread:
            self._thread.join()

    def _write_file(self, draft: Location, pieces: Iterator[Any], held: Held | None) -> list[int] | str:
        """Returns its size and its CRC, or the error."""
        size = checksum = 0
        try:
            with (draft / _file_of(self._seat.rank)).writer() as file:
                for piece in pieces:
                    file.write(piece)
                    size, checksum = size + len(piece), zlib.crc32(piece, checksum)
                    self._on_progress()
            if held and not held.intact():
                return "the state has changed while it was copied, or the copy has since"
        except Exception as error:  # Each store's library has errors of its own.
            return checkpoint_store.describe(error)
        finally:
            if held:
                held.release()
        return [size, checksum]

    def _gather(self, name: str, own: list[int] | str) -> list[Any]:
        """On rank 0, what came of each rank's file."""
        if self._seat.ranks == 1:
            return [own]
        store = dist.TCPStore(*self._group.store, timeout=_LONGEST_WRITE)
        keys = [f"viceroy/{self._training}/{name}/{rank}" for rank in range(self._seat.ranks)]
        store.set(keys[self._seat.rank], json.dumps(own))
        outcomes = []
        for key in () if self._seat.rank else keys:
            outcomes.append(json.loads(store.get(key)))
            store.delete_key(key)
        return outcomes

    def _write(
        self, step: int, blob: bytes, tensors: Mapping[str, Tensor], held: Held | None, cost: float
    ) -> None:
        seat, began = self._seat, time.monotonic()
        draft = self._store.drafts / (name := f"{step}-0-{seat.incarnation}-group")
        own = self._write_file(draft, _pieces(blob, tensors), held)
        cost += 0.0 if held else time.monotonic() - began
        try:
            outcomes = self._gather(name, own)
            if seat.rank:
                return
            if not (error := next((each for each in outcomes if isinstance(each, str)), "")):
                # A group never goes back to before its newest checkpoint, so all of them are of one history.
                commit = {"step": step, "epoch": 0, "chain": "", "loss": math.nan, "ranks": seat.ranks}
                files = {_file_of(rank): outcome for rank, outcome in enumerate(outcomes)}
                checkpoint_store.finalize(draft, commit, files, str(torch.__version__))
        except Exception as failure:
            if seat.rank:
                return
            error = checkpoint_store.describe(failure)
        event = self._store.publish(step, name, error)
        if whole := event["event"] == "checkpoint":
            self._store.prune(step)
        self._cadence.ended(time.monotonic(), whole, cost)
        launcher.on_event(event | {"cost": cost})
