"""The one reader of a run's log. It passes over damaged lines, and leaves an unfinished one for later."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TypeVar

from msgspec.structs import replace

from viceroy.runlog.events import Commit, Event, from_any_json
from viceroy.runlog.folder import log_path

E = TypeVar("E", bound=Event)

MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)
"""What a damaged event can still raise once it is parsed, through its `config` or an absurd number."""

BLOCK_BYTES = 1 << 18
"""How much is read at a time."""

_NOT_A_COMMIT = re.compile(rb'\n(?!\{"time": [\d.]+, "event": "commit")')
_decode = json.JSONDecoder(parse_constant=lambda _: None).decode  # The writer has null for NaN too.


def parse(line: bytes) -> Event | None:
    """None if the line is not an event, as when a crash has cut it off."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(fields := _decode(line.decode()), dict) and isinstance(fields.get("event"), str):
            return from_any_json(fields)
    return None


def _merged(lines: bytes) -> list[Event]:
    """The lines are all commits. Within an epoch those are consecutive, so the last stands for the others.

    A skipped one is never left out.
    """
    second, final = lines.find(b"\n") + 1, lines.rfind(b"\n", 0, -1) + 1
    if second >= final:
        return list(filter(None, map(parse, lines.splitlines())))
    match parse(lines[:second]), parse(lines[final:]):
        case Commit() as first, Commit() as last if first.epoch == last.epoch and first.round < last.round:
            if b'"skipped": true' not in lines:
                count = last.round - first.round
                return [first, replace(last, stands_for=count, tokens=count * last.tokens)]
    middle = min(final, lines.index(b"\n", len(lines) // 2) + 1)
    return _merged(lines[:middle]) + _merged(lines[middle:])


def all_of(out: Path, kind: type[E]) -> list[E]:
    """The log's events of one rare kind. It parses no other line."""
    tag = f'"{kind.__struct_config__.tag}"'.encode()
    with contextlib.suppress(FileNotFoundError), log_path(out).open("rb") as log:
        return [event for line in log if tag in line and isinstance(event := parse(line), kind)]
    return []


class Reader:
    """Reads on from `offset`, the start of a line. A log that does not exist is empty."""

    def __init__(self, out: Path, offset: int = 0) -> None:
        self._path = log_path(out)
        self.offset = offset

    @contextlib.contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with contextlib.ExitStack() as stack:
            try:
                log = stack.enter_context(self._path.open("rb"))
            except (FileNotFoundError, NotADirectoryError):
                log = stack.enter_context(open(os.devnull, "rb"))
            yield log

    def __iter__(self) -> Iterator[Event]:
        """The events that it has not given before."""
        with self._open() as log:
            log.seek(self.offset)
            while (line := log.readline()).endswith(b"\n"):
                self.offset += len(line)
                if event := parse(line):
                    yield event

    def skim(self) -> Iterator[list[Event]]:
        """As iterating, but a stretch of commits far from the end is given as its first and its last.

        `offset` is past each list when that is given.
        """
        with self._open() as log:
            size = os.fstat(log.fileno()).st_size
            while self.offset < size:
                log.seek(self.offset)
                merges = size - self.offset > 2 * BLOCK_BYTES  # The newest commits give the pace.
                block = log.read(BLOCK_BYTES) + log.readline()
                if not (whole := block.rfind(b"\n") + 1):
                    return
                at = 0
                while at < whole:
                    end = block.index(b"\n", at) + 1
                    found = [event] if (event := parse(block[at:end])) else []
                    other = _NOT_A_COMMIT.search(block, end - 1, whole) if merges else None
                    if other and other.end() > end:
                        found += _merged(block[end : other.end()])
                        end = other.end()
                    self.offset, at = self.offset + end - at, end
                    yield found

    def skip_to_tail(self, size: int) -> None:
        """Moves on to the first line that starts within the log's last `size` bytes."""
        with self._open() as log:
            if (start := os.fstat(log.fileno()).st_size - size) > self.offset:
                log.seek(start - 1)
                self.offset = start - 1 + len(log.readline())

    def last(self, kind: type[E], end: int | None = None) -> E | None:
        """The last event of that class between `offset` and `end`. It searches from the back."""
        is_base = bool(kind.__subclasses__())
        word, size = json.dumps("event" if is_base else kind.__struct_config__.tag).encode(), BLOCK_BYTES // 2
        with self._open() as log:
            end = os.fstat(log.fileno()).st_size if end is None else end
            while end > self.offset:
                start = max(self.offset, end - size)
                block = os.pread(log.fileno(), end - start, start)
                low, high = block.find(b"\n") + 1 if start > self.offset else 0, block.rfind(b"\n") + 1
                if low >= high and start > self.offset:  # The block holds no whole line.
                    size *= 2
                    continue
                while (found := block.rfind(word, low, high)) >= 0:
                    high = block.rfind(b"\n", 0, found) + 1
                    if isinstance(event := parse(block[high : block.index(b"\n", found)]), kind):
                        return event
                end = start + low
        return None

    def raw(self, offset: int, size: int) -> bytes:
        """Some of the log's bytes. Its lines begin with their times, so these tell it from another log."""
        with self._open() as log:
            return os.pread(log.fileno(), size, offset)
