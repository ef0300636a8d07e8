"""Reads the output that host agents keep (core/host/journal.h)."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ._names import has, replica_of

Line = dict[str, Any]

_OURS = "*.viceroy*.log"  # The folder may also hold the user's own.
_KEPT_BYTES = 256 << 20  # The most that is kept of earlier programs' output.
_FIRST_READ = 256 << 10


def home(folder: Path) -> Path:
    """Where a program that is inspected at `folder` keeps its procs' output."""
    return Path(os.path.realpath(folder), "logs")


def prepare(logs: Path) -> None:
    """Makes the folder, and removes the oldest output of earlier programs if that takes too much room."""
    logs.mkdir(mode=0o700, parents=True, exist_ok=True)
    total = 0
    for path in sorted(logs.glob(_OURS), key=lambda path: -path.stat().st_mtime):
        total += max(path.stat().st_size, 64 << 10)
        if total > _KEPT_BYTES:
            path.unlink()


@dataclasses.dataclass(frozen=True)
class Filter:
    """Which lines are wanted: by a part of their proc's name, by its rank, and by a part of their text."""

    name: str = ""
    rank: int | None = None
    text: str = ""

    def pick(self, rows: Iterable[bytes]) -> Iterator[Line]:
        """The wanted lines among these rows of a file, parsed."""
        name, text = (part.encode(errors="replace") for part in (self.name, self.text))
        rank = b"" if self.rank is None else b"\t%d\t" % self.rank
        for row in rows:
            if name not in row or rank not in row or text not in row:
                continue
            try:
                time, stream, host, proc, number, line = row.decode(errors="replace").split("\t", 5)
                found: Line = {"time": float(time), "name": proc.rstrip("."), "rank": int(number)}
            except ValueError:  # A full disk has cut it short.
                continue
            if has(proc, self.name) and self.rank in (None, found["rank"]) and self.text in line:
                stream = "stdout" if stream == "1" else "stderr"
                yield found | {"replica": replica_of(proc), "host": host, "stream": stream, "line": line}

    def last(self, data: bytes, limit: int) -> list[Line]:
        """The last wanted lines in this part of a file, the oldest first."""
        return list(itertools.islice(self.pick(reversed(data.split(b"\n")[:-1])), max(limit, 0)))[::-1]


def newest(lines: list[Line], limit: int) -> list[Line]:
    """The newest of these lines, the oldest first."""
    return sorted(lines, key=lambda line: line["time"])[max(len(lines) - limit, 0) :]


def _files(folder: Path) -> list[Path]:
    """The journals' files, with each host's older file before its current one."""
    return sorted(home(folder).glob(_OURS), reverse=True) if os.path.isdir(home(folder)) else []


def _last(file: int, size: int, wanted: Filter, limit: int) -> list[Line]:
    if size > _FIRST_READ:
        end = os.pread(file, _FIRST_READ, size - _FIRST_READ).partition(b"\n")[2]
        if len(lines := wanted.last(end, limit)) >= limit:
            return lines
    return wanted.last(os.pread(file, size, 0), limit)


class Follower:
    """Reads the files of all hosts as they grow."""

    def __init__(self, folder: Path, wanted: Filter) -> None:
        self._folder, self._wanted = folder, wanted
        # Keyed by a file's first line, which survives a rename and, unlike an inode, is not reused.
        self._offsets: dict[bytes, int] = {}

    def read(self, limit: int) -> list[Line]:
        """The last of the lines that have come since the call before."""
        lines: list[Line] = []
        for path in _files(self._folder):
            with contextlib.suppress(OSError), path.open("rb") as file:
                key, size = file.readline(256), os.fstat(file.fileno()).st_size
                if key in self._offsets:
                    start = file.seek(self._offsets[key])
                    data = file.read()
                    lines += self._wanted.last(data, limit)
                else:
                    lines += _last(file.fileno(), size, self._wanted, limit)
                    start = file.seek(max(size - _FIRST_READ, 0))
                    data = file.read(size - start)
                self._offsets[key] = start + data.rfind(b"\n") + 1
        return newest(lines, limit)
