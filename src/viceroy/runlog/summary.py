"""What a run's log comes to up to some byte. It is kept beside the log, so that nobody reads all of that.

The file is only a cache. Whoever reads far beyond it writes a newer one, and one that is torn, of another
log or of another release is passed over.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import math
import os
import pickle
import re
import secrets
from collections import Counter, deque
from pathlib import Path, PosixPath
from typing import IO, Any

from viceroy import __version__
from viceroy._base.usage import UsageError
from viceroy.runlog import events, wording
from viceroy.runlog.events import MALFORMED, Event
from viceroy.runlog.incidents import Incident, Incidents
from viceroy.runlog.status import Replicas, Status
from viceroy.runlog.timeline import Pace, Timeline
from viceroy.train.config import Config, DiLoCo, Optimizer, Schedule, Shape

_FORMAT = 1  # Raise it when any class in _CLASSES changes its attributes.
_BLOCK_BYTES = 1 << 18
_TAIL_BYTES = 1 << 16
_EVENT_COST = 1 << 15  # Taking in one event lasts about as long as skimming this many bytes.
BRIEF = 160 << 20
"""The effort, in bytes skimmed, that takes about a quarter of a second."""
_NOT_A_COMMIT = re.compile(rb'\n(?!\{"time": [\d.]+, "event": "commit")')


def path(out: Path) -> Path:
    return out / "events.summary"


class Summary:
    def __init__(self) -> None:
        self.offset = 0
        self.unread = 0  # Bytes before `offset` that were left out. Such a summary is never saved.
        self.timeline = Timeline()
        self.last: dict[str | None, Event] = {}  # Of each kind, and under None of any.
        self.standing: Replicas | None = None  # Since the last start, as is the news.
        self.news: deque[str] = deque(maxlen=100)
        self.idle_starts = 0  # Since the last commit.
        self._effort = 0.0

    def _add(self, event: Event) -> None:
        kind = event["event"]
        self._effort -= _EVENT_COST
        self.last[kind] = self.last[None] = event
        if kind == "run_started":
            self.idle_starts += 1
            self._begin(event)
        elif kind == "commit":
            self.idle_starts = 0
        with contextlib.suppress(*MALFORMED):
            self.timeline.add(event)
        with contextlib.suppress(*MALFORMED):
            if self.standing:
                self.standing.add(event)
            if line := wording.news(event):
                self.news.append(line)

    def _begin(self, start: Event) -> None:
        self.standing = None
        self.news.clear()
        with contextlib.suppress(UsageError, *MALFORMED):
            config = start["config"]
            count = config.get("replicas", 0) + config.get("spares", 0)
            self.standing = Status(Config.as_logged(config)) if "model" in config else Replicas(count)

    def _add_line(self, line: bytes) -> None:
        self._effort -= _EVENT_COST // 8
        if event := events.parse(line):
            self._add(event)

    def _skim(self, lines: bytes) -> None:
        """They are all commits. Within an epoch those are consecutive, so the last stands for the others."""
        second, final = lines.find(b"\n") + 1, lines.rfind(b"\n", 0, -1) + 1
        if second >= final:
            for line in lines.splitlines():
                self._add_line(line)
            return
        first, last = events.parse(lines[:second]), events.parse(lines[final:])
        with contextlib.suppress(*MALFORMED):
            if first and last and first["epoch"] == last["epoch"] and first["round"] < last["round"]:
                count = last["round"] - first["round"]
                rest = last | {"stands_for": count, "tokens": count * last["tokens"]}
                self._add(first)
                self._add(rest)
                return
        middle = min(final, lines.index(b"\n", len(lines) // 2) + 1)
        self._skim(lines[:middle])
        self._skim(lines[middle:])

    def _read(self, log: IO[bytes], size: int) -> bool:
        """Returns whether it got to the end with the effort that it may spend."""
        while self.offset < size:
            log.seek(self.offset)
            skims = size - self.offset > 2 * _BLOCK_BYTES  # The newest commits give the pace.
            block = log.read(_BLOCK_BYTES) + log.readline()
            if not (whole := block.rfind(b"\n") + 1):
                break
            at = 0
            while at < whole:
                if self._effort <= 0:
                    return False
                end = block.index(b"\n", at) + 1
                self._add_line(block[at:end])
                if skims and (other := _NOT_A_COMMIT.search(block, end - 1, whole)) and other.end() > end:
                    self._skim(block[end : other.end()])
                    end = other.end()
                self.offset, self._effort, at = self.offset + end - at, self._effort - (end - at), end
        return True

    def advance(self, out: Path, effort: float = math.inf) -> bool:
        """Takes in what is new, and returns whether that effort was enough."""
        began, self._effort = self.offset, effort
        with contextlib.suppress(FileNotFoundError), events.log_path(out).open("rb") as log:
            done = self._read(log, os.fstat(log.fileno()).st_size)
            if self.offset - began >= events.SUMMARY_EVERY or not done:
                self._save(out, log)
            return done
        return True

    def leap(self, out: Path, with_settings: bool) -> None:
        """Goes on at the log's last lines. What happened to the replicas in between is not known."""
        with events.log_path(out).open("rb") as log:
            size = os.fstat(log.fileno()).st_size
            log.seek(max(self.offset, size - _TAIL_BYTES) - 1)
            log.readline()
            if unread := log.tell() - self.offset:
                end = log.tell()
                start = events.search(log, "run_started", self.offset, end) if with_settings else None
                commit = events.search(log, "commit", max(self.offset, end - 16 * _BLOCK_BYTES), end)
                with contextlib.suppress(*MALFORMED):
                    for event in sorted(filter(None, (start, commit)), key=lambda event: event["time"]):
                        self.timeline.pace.pause()
                        self._add(event)
                self.unread, self.offset = unread, self.offset + unread
                if self.standing:
                    self.standing.forget()
            self._effort = math.inf
            self._read(log, size)

    def _seal(self, log: IO[bytes], body: bytes) -> bytes:
        """It ties the file to this release and this log, whose lines begin with their times."""
        ends = [os.pread(log.fileno(), min(self.offset, 4096), at) for at in (0, max(0, self.offset - 4096))]
        return hashlib.sha256(b"".join([*ends, body])).digest()

    def _save(self, out: Path, log: IO[bytes]) -> None:
        body, draft = pickle.dumps(self, 5), out / f".{path(out).name}-{secrets.token_hex(4)}"
        with contextlib.suppress(OSError):
            try:
                draft.write_bytes(_HEADING + self._seal(log, body) + body)
                draft.replace(path(out))
            finally:
                draft.unlink(missing_ok=True)


_HEADING = f"viceroy summary {_FORMAT} {__version__}\n".encode()
_CLASSES = {
    (each.__module__, each.__name__): each
    for each in (
        Summary, Timeline, Pace, Incidents, Incident, Replicas, Status, Config, Shape, Optimizer, Schedule,
        DiLoCo, Counter, deque, PosixPath,
    )
}  # fmt: skip


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _CLASSES[module, name]  # Looking at somebody's run must run no code of theirs.


def stored(out: Path) -> Summary:
    """An empty one if none fits the log."""
    with contextlib.suppress(Exception), events.log_path(out).open("rb") as log:  # Damage can raise anything.
        if (data := path(out).read_bytes()).startswith(_HEADING):
            seal, body = data[len(_HEADING) :][:32], data[len(_HEADING) + 32 :]
            summary = _Unpickler(io.BytesIO(body)).load()
            if isinstance(summary, Summary) and summary._seal(log, body) == seal:
                return summary
    return Summary()


def whole(out: Path) -> Summary:
    (summary := stored(out)).advance(out)
    return summary
