"""Shows a run as it goes. A view's own thread does the writing, so a full pipe never holds up training."""

import contextlib
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable
from typing import Protocol, TextIO

from viceroy.runlog import events, wording

_HEAL_LINE_EVERY_SECONDS = 5.0


class View(Protocol):
    """What the manager, or `viceroy attach`, shows a run's events with."""

    def on_event(self, event: events.Event) -> None:
        """Takes the next event, and never blocks."""

    def close(self) -> None:
        """Writes what is left."""

    def summary(self) -> None:
        """Prints the outcome, before `close` or after it."""


class Output:
    """A stream that never raises and holds no buffer, which Python would fail to flush at exit."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream
        self.encoding = getattr(stream, "encoding", None) or "utf-8"
        try:
            self._fd = stream.fileno() if stream else None
        except (OSError, ValueError):  # Not a real file, as in a notebook.
            self._fd = None

    def isatty(self) -> bool:
        """Whether it is a terminal."""
        return self._fd is not None and os.isatty(self._fd)

    def write(self, text: str) -> None:
        """Writes all of the text, or drops it if the stream is closed."""
        with contextlib.suppress(OSError, ValueError):
            if self._fd is not None:
                data = text.encode(self.encoding, "backslashreplace")
                while data:
                    data = data[os.write(self._fd, data) :]
            elif self._stream:
                self._stream.write(text)

    def flush(self) -> None:
        """Does nothing, since nothing is buffered."""


class PlainView:
    """For a user's script, which has the terminal to itself: only news, on standard error."""

    def __init__(self, news: Iterable[str] = ()) -> None:
        self._out = Output(sys.stderr)
        self._lines: deque[str | None] = deque(news, maxlen=1000)
        self._waiting = threading.Semaphore(len(self._lines))
        self._heal_line_due = 0.0
        self._writer = threading.Thread(target=self._write, name="view", daemon=True)
        self._writer.start()

    def on_event(self, event: events.Event) -> None:
        """Queues a line about the event, if it is news."""
        if isinstance(event, events.RunFailed):
            self._say("the run failed: " + "\n".join(wording.safe_lines(event.cause)))
        elif isinstance(event, events.HealProgress) and time.monotonic() >= self._heal_line_due:
            self._heal_line_due = time.monotonic() + _HEAL_LINE_EVERY_SECONDS
            self._say(f"replica {event.replica} is healing: {wording.heal_progress(event)}")
        elif line := wording.news(event):
            self._say(line)

    def _say(self, line: str | None) -> None:
        self._lines.append(line)
        self._waiting.release()

    def _write(self) -> None:
        while self._waiting.acquire():
            if not self._lines:  # Some were dropped while standard error was blocked.
                continue
            if (line := self._lines.popleft()) is None:
                return
            self._out.write(f"viceroy: {line}\n")

    def close(self) -> None:
        """Writes the lines that are left."""
        self._say(None)
        self._writer.join(timeout=2)

    def summary(self) -> None:
        """Prints nothing, since the script prints its own outcome."""
