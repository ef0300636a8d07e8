"""Packs whole samples into rows. The result is an index, which says where each row's samples lie."""

import bisect
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from viceroy._base.usage import UsageError
from viceroy.train.data.shards import Flag, Shard

HELD_OUT_ONE_IN = 50
MAX_HELD_OUT = 4096
WINDOW = 16_384  # Samples that are packed together. It bounds memory, and a change would change the rows.
_SCAN_TOKENS = 1 << 20


@dataclass
class Packing:
    """The counts of an index. That holds two numbers for each sample, and then three for each row.

    A sample's are its first token and its length. A row's are its first sample, how many it has, and how
    many of its tokens are trained. The rows that are held out come last.
    """

    samples: int = 0
    rows: int = 0
    held_rows: int = 0
    records: int = 0
    held_records: int = 0
    tokens: int = 0
    trained: int = 0
    cut: int = 0
    dropped: int = 0
    """Of those that were cut, the ones with no trained token left."""
    lost: int = 0
    """Trained tokens that were cut off."""
    longest: int = 0
    has_conversations: bool = False

    def report(self, what: str, seq_len: int) -> Iterator[str]:
        """Lines for the user, about the data that `what` names."""
        rows, total = self.rows + self.held_rows, self.samples + self.dropped
        held = f", with {self.held_records:,} of {self.records:,} records held out" * bool(self.held_records)
        yield (
            f"{what}: {self.samples:,} samples fill {self.tokens / (rows * seq_len):.0%} of {rows:,} rows"
            f"{held}; {self.trained / self.tokens:.0%} of their tokens are answers"
        )
        cut = f"{what}: {self.cut:,} of {total:,} samples were cut to --seq-len {seq_len}"
        if self.cut:
            cut += f", which loses {self.lost / (self.lost + self.trained):.1%} of the answers' tokens"
            cut += f" and leaves {self.dropped:,} with nothing to train on" * bool(self.dropped)
        yield f"{cut}; the longest has {self.longest:,} tokens"


class _Sample(NamedTuple):
    start: int
    length: int  # After any cut.
    trained: int
    record: int  # Counted from 0, among those that have a token to train on.


def held_out_of(count: int) -> tuple[int, int]:
    """How many of that many are held out, and the distance between them."""
    held = min(max(1, count // HELD_OUT_ONE_IN), MAX_HELD_OUT)
    return held, count // held


def _scan(shard: Shard, seq_len: int) -> Iterator[tuple[int, int, int, int, int]]:
    """Each sample's start, length and flags, and its trained tokens before and after a cut."""
    place, size = 0, _SCAN_TOKENS
    while place < shard.tokens:
        count, offset = min(size, shard.tokens - place), shard.offset + place * shard.layout.itemsize
        flags = np.fromfile(shard.path, shard.layout, count, offset=offset)["flags"]
        borders = np.flatnonzero(flags & Flag.FIRST)
        if not len(borders) or borders[0]:
            raise UsageError(f"{shard.path} is damaged: it does not begin with a sample's first token.")
        if place + count == shard.tokens:
            borders = np.append(borders, count)
        starts, ends = borders[:-1], borders[1:]
        sums = np.cumsum(flags & Flag.TRAINED)
        whole, kept = (sums[last - 1] - sums[starts] for last in (ends, np.minimum(ends, starts + seq_len)))
        columns = place + starts, ends - starts, flags[starts], whole, kept
        yield from zip(*(column.tolist() for column in columns), strict=True)
        place, size = place + int(borders[-1]), _SCAN_TOKENS if len(starts) else 2 * size


def _samples(shards: Sequence[Shard], seq_len: int, counts: Packing) -> Iterator[_Sample]:
    base, is_new = 0, True
    for shard in shards:
        for start, length, flags, whole, kept in _scan(shard, seq_len):
            is_new = is_new or not flags & Flag.SAME_RECORD
            counts.has_conversations |= bool(flags & Flag.CHAT)
            counts.longest = max(counts.longest, length)
            counts.cut += length > seq_len
            counts.lost += whole - kept
            counts.dropped += length > seq_len and not kept
            if kept:
                counts.records, is_new = counts.records + is_new, False
                counts.tokens, counts.trained = counts.tokens + min(length, seq_len), counts.trained + kept
                yield _Sample(base + start, min(length, seq_len), kept, counts.records - 1)
        base += shard.tokens


def _packed(samples: list[_Sample], seq_len: int) -> list[list[_Sample]]:
    """From the longest down, each sample goes into the fullest row that has room for it."""
    rows: list[list[_Sample]] = []
    rooms: list[tuple[int, int]] = []  # Each row's free positions and its number, in order.
    for sample in sorted(samples, key=lambda each: -each.length):
        if (best := bisect.bisect_left(rooms, (sample.length, 0))) < len(rooms):
            room, number = rooms.pop(best)
        else:
            room, number = seq_len, len(rows)
            rows.append([])
        rows[number].append(sample)
        bisect.insort(rooms, (room - sample.length, number))
    return rows


def write_index(
    out: IO[bytes], shards: Sequence[Shard], seq_len: int, holds_out: bool, packs: bool, scratch: Path
) -> dict[str, Any]:
    """Writes the index, and returns the fields of its `Packing`.

    A record is held out with all its samples. Unless it `packs`, each row has one sample.
    """
    counts = Packing()
    for _ in _samples(shards, seq_len, counts):
        pass
    counts.held_records, stride = held_out_of(counts.records) if holds_out and counts.records else (0, 1)
    with tempfile.TemporaryFile(dir=scratch) as table:

        def write(samples: list[_Sample]) -> int:
            rows = _packed(samples, seq_len) if packs else [[sample] for sample in samples]
            for row in rows:
                out.write(np.array([sample[:2] for sample in row], "<i8").tobytes())
                trained = sum(sample.trained for sample in row)
                table.write(np.array([counts.samples, len(row), trained], "<i8").tobytes())
                counts.samples += len(row)
            samples.clear()
            return len(rows)

        window, held = list[_Sample](), list[_Sample]()
        for sample in _samples(shards, seq_len, Packing()):
            is_held = sample.record % stride == stride - 1 and sample.record // stride < counts.held_records
            (held if is_held else window).append(sample)
            if len(window) == WINDOW:
                counts.rows += write(window)
        counts.rows += write(window)
        counts.held_rows = write(held)
        table.seek(0)
        shutil.copyfileobj(table, out)
    return asdict(counts)
