"""What a run's log comes to up to some byte. It is kept beside the log, so that nobody reads all of that.

The file is only a cache. Whoever reads far beyond it writes a newer one, and one that is torn, of another
log or of another release is passed over.
"""

import contextlib
import hashlib
import io
import math
import pickle
import secrets
from collections import Counter, deque
from pathlib import Path
from typing import Any, TypeVar

from viceroy import __version__
from viceroy._base.text import printable
from viceroy.runlog import events, wording
from viceroy.runlog.events import Commit, Event, Requeued, RunEnded, RunFailed, RunInterrupted, RunStarted
from viceroy.runlog.folder import summary_path
from viceroy.runlog.incidents import Incident, Incidents
from viceroy.runlog.reader import BLOCK_BYTES, MALFORMED, Reader
from viceroy.runlog.status import Status
from viceroy.runlog.timeline import Pace, Timeline

E = TypeVar("E", bound=Event)

EVERY_BYTES = 1 << 17
"""How much the log grows before its summary is written again."""
BRIEF = 160 << 20
"""The effort, in bytes skimmed, that takes about a quarter of a second."""
NO_ENDING = "Ended without a word"
"""The outcome of a run that is gone, and whose log does not say how it ended."""

_FORMAT = 4  # Raise it when any class in _ALLOWED changes its attributes.
_HEADING = f"viceroy summary {_FORMAT} {__version__}\n".encode()
_TAIL_BYTES = 1 << 16
_EVENT_COST = 1 << 15  # Taking in one event lasts about as long as skimming this many bytes.


class Summary:
    """The events before `offset`, in bounded memory."""

    def __init__(self) -> None:
        self.offset = 0
        self.unread = 0
        """Bytes before `offset` that were left out. Such a summary is never saved."""
        self.timeline = Timeline()
        self.status: Status | None = None
        """Of the last launch, as `news` is."""
        self.news: deque[str] = deque(maxlen=100)
        self.idle_starts = 0
        """The launches since the last commit."""
        self.set_aside: set[str] = set()
        """The hosts that the last launch has set aside, and those before it that the scheduler ended."""
        self._last: dict[str, Event] = {}  # By tag, with the newest at the end.

    def last(self, kind: type[E]) -> E | None:
        """The newest event of that class."""
        return next((event for event in reversed(self._last.values()) if isinstance(event, kind)), None)

    @property
    def warned(self) -> bool:
        """Whether the scheduler has warned the last launch that it would take the machines back."""
        marks = [event for event in self._last.values() if isinstance(event, RunStarted | events.Warned)]
        return bool(marks) and isinstance(marks[-1], events.Warned)

    @property
    def still_set_aside(self) -> set[str]:
        """For the next launch. After a run's own end, the user may have had the hosts repaired."""
        marks = [
            event for event in self._last.values() if isinstance(event, RunStarted | Requeued | RunEnded)
        ]
        return set() if marks and isinstance(marks[-1], RunEnded) and not self.warned else self.set_aside

    def _add(self, event: Event) -> None:
        if isinstance(event, RunStarted):
            self.set_aside = self.still_set_aside
        elif isinstance(event, events.HostSetAside | events.SetAside) and event.host:
            self.set_aside.add(event.host)  # A bad chip's host counts even if no other could be had.
        tag = str(event.__struct_config__.tag)  # All unknown events share one.
        self._last.pop(tag, None)
        self._last[tag] = event
        if isinstance(event, RunStarted):
            self.idle_starts, self.status = self.idle_starts + 1, None
            self.news.clear()
            with contextlib.suppress(*MALFORMED):
                self.status = Status(event.config)
        elif isinstance(event, Commit):
            self.idle_starts = 0
        with contextlib.suppress(*MALFORMED):
            self.timeline.add(event)
            if self.status:
                self.status.add(event)
            if line := wording.news(event):
                self.news.append(line)

    def _read(self, out: Path, effort: float) -> bool:
        reader = Reader(out, self.offset)
        for found in reader.skim():
            for event in found:
                self._add(event)
            effort -= reader.offset - self.offset + max(1, len(found)) * _EVENT_COST
            self.offset = reader.offset
            if effort <= 0:
                return False
        return True

    def advance(self, out: Path, effort: float = math.inf) -> bool:
        """Takes in what is new, and returns whether that effort was enough."""
        began = self.offset
        done = self._read(out, effort)
        if self.offset - began >= EVERY_BYTES or not done:
            self._save(out)
        return done

    def leap(self, out: Path, with_settings: bool) -> None:
        """Goes on at the log's last lines. What happened to the replicas in between is not known."""
        (tail := Reader(out, self.offset)).skip_to_tail(_TAIL_BYTES)
        if (end := tail.offset) > self.offset:
            start = Reader(out, self.offset).last(RunStarted, end) if with_settings else None
            commit = Reader(out, max(self.offset, end - 16 * BLOCK_BYTES)).last(Commit, end)
            found: list[Event] = [event for event in (start, commit) if event]
            for event in sorted(found, key=lambda event: event.time):
                self.timeline.pace.pause()
                self._add(event)
            self.unread, self.offset = end - self.offset, end
            if self.status:
                self.status.forget()
        self._read(out, math.inf)

    def _checksum(self, out: Path, body: bytes) -> bytes:
        """It covers both ends of what was read, so that the summary of another log does not match."""
        ends = [Reader(out).raw(at, min(self.offset, 4096)) for at in (0, max(0, self.offset - 4096))]
        return hashlib.sha256(b"".join([*ends, body])).digest()

    def _save(self, out: Path) -> None:
        path = summary_path(out)
        temporary = path.with_name(f".{path.name}-{secrets.token_hex(4)}")
        _Pickler(buffer := io.BytesIO(), 5).dump(self)
        with contextlib.suppress(OSError):
            try:
                temporary.write_bytes(_HEADING + self._checksum(out, body := buffer.getvalue()) + body)
                temporary.replace(path)
            finally:
                temporary.unlink(missing_ok=True)


_ALLOWED: list[Any] = [
    Summary,
    Timeline,
    Pace,
    Incidents,
    Incident,
    Status,
    Counter,
    deque,
    events.from_any_json,
]


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return (
            (events.from_any_json, (events.to_json(value),)) if isinstance(value, Event) else NotImplemented
        )


class _Unpickler(pickle.Unpickler):
    """Looking at somebody's run must run no code of theirs."""

    def find_class(self, module: str, name: str) -> Any:
        return {(each.__module__, each.__name__): each for each in _ALLOWED}[module, name]


def stored(out: Path) -> Summary:
    """The summary beside the log, or an empty one if none fits the log."""
    with contextlib.suppress(Exception):  # Damage can raise anything.
        if (data := summary_path(out).read_bytes()).startswith(_HEADING):
            checksum, body = data[len(_HEADING) :][:32], data[len(_HEADING) + 32 :]
            summary = _Unpickler(io.BytesIO(body)).load()
            if isinstance(summary, Summary) and summary._checksum(out, body) == checksum:
                return summary
    return Summary()


def whole(out: Path) -> Summary:
    """The summary of all that the log holds now."""
    (summary := stored(out)).advance(out)
    return summary


def last_event(out: Path, kind: type[E]) -> E | None:
    """The log's newest event of that class. It reads only what is newer than the stored summary."""
    known = stored(out)
    return Reader(out, known.offset).last(kind) or known.last(kind)


def outcome(out: Path) -> tuple[str, int]:
    """How a run that is no longer going has ended: in words, and as an exit status."""
    match last_event(out, Event):
        case RunFailed(cause=cause):
            return f"{RunFailed.word}: {printable(cause)}", RunFailed.status
        case RunEnded() as ending:
            return ending.word, ending.status
        case Requeued():
            return RunInterrupted.word, RunInterrupted.status
        case None:
            return "Never started", 1
    return NO_ENDING, 1
