"""Shows a run as it goes: a live panel on a terminal, plain lines anywhere else.

Events only change the status. A thread of the view's own does the writing, so a stopped terminal or a
full pipe never holds up training.
"""

import contextlib
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import IO, TYPE_CHECKING, TextIO, cast

from viceroy.runlog import wording
from viceroy.runlog.events import Event
from viceroy.runlog.status import Status
from viceroy.settings.run import RunConfig
from viceroy.train.config import Config

if TYPE_CHECKING:
    from rich.console import RenderableType

REFRESH_SECONDS = 0.25
LINE_EVERY_SECONDS = 2.0
HEAL_LINE_EVERY_SECONDS = 5.0
LATEST_NEWS = 6

_COLOURS = {
    "starting": "cyan",
    "training": "green",
    "restarting": "red",
    "healing": "yellow",
    "suspended": "yellow",
    "spare": "blue",
    "left": "dim",
    "retired": "dim",
}


class _Output:
    """A stream that never raises and holds no buffer, which Python would fail to flush at exit."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream
        self.encoding = getattr(stream, "encoding", None) or "utf-8"
        try:
            self._fd = stream.fileno() if stream else None
        except (OSError, ValueError):  # Not a real file, as in a notebook.
            self._fd = None

    def isatty(self) -> bool:
        return self._fd is not None and os.isatty(self._fd)

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            if self._fd is not None:
                data = text.encode(self.encoding, "backslashreplace")
                while data:
                    data = data[os.write(self._fd, data) :]
            elif self._stream:
                self._stream.write(text)

    def flush(self) -> None:
        pass


class View:
    def __init__(self, config: Config, status: Status | None = None, news: Iterable[str] = ()) -> None:
        self._out = _Output(sys.stdout)
        self._lock = threading.Lock()  # Guards the status and the news; never held while writing.
        self._status = status or Status(config)
        self._news: deque[str] = deque(news, maxlen=1000)
        self._closing = threading.Event()
        live = self._out.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")
        self._writer = threading.Thread(target=self._live if live else self._plain, name="view", daemon=True)
        self._out.write(wording.heading(config) + "\n")
        self._writer.start()

    def on_event(self, event: Event) -> None:
        # An event of a form that the view does not know is still in the log, and must not end the run.
        with self._lock, contextlib.suppress(LookupError, TypeError, ValueError, AttributeError):
            self._status.add(event)
            if line := wording.news(event):
                self._news.append(line)

    def close(self) -> None:
        self._closing.set()
        self._writer.join(timeout=2)

    def summary(self) -> None:
        """Ends the live view and prints the outcome. The cause of a failed run goes to standard error."""
        self.close()
        with self._lock:
            lines, ending = wording.summary(self._status), self._status.ending
        self._out.write("\n".join(["", *lines, ""]))
        if ending and ending["event"] == "run_failed":
            cause = "\n".join(wording.safe_lines(ending["cause"]))
            _Output(sys.stderr).write(f"viceroy: the run failed: {cause}\n")

    def _plain(self) -> None:
        shown, due, last = (0, ""), 0.0, False
        while not last:
            last = self._closing.wait(REFRESH_SECONDS)
            with self._lock:
                status, lines = self._status, list(self._news)
                self._news.clear()
                heals = "".join(
                    f"; replica {n} {text}" for n, text in status.described().items() if "%" in text
                )
                if (status.step, heals) != shown and (last or time.monotonic() >= due):
                    shown, due = (status.step, heals), time.monotonic() + LINE_EVERY_SECONDS
                    states = list(status.states.values())
                    counts = ", ".join(
                        f"{states.count(state)} {state}" for state in _COLOURS if state in states
                    )
                    lines.append(f"{wording.progress(status)}  replicas: {counts}{heals}")
            self._out.write("".join(line + "\n" for line in lines))

    def _live(self) -> None:
        from rich.console import Console
        from rich.live import Live

        console = Console(file=cast(IO[str], self._out))
        # Other output of this process is printed above the panel, unless it is bound elsewhere.
        with Live(console=console, auto_refresh=False, redirect_stderr=_Output(sys.stderr).isatty()) as live:
            live.update(self._panel(), refresh=True)
            while not self._closing.wait(REFRESH_SECONDS):
                live.update(self._panel(), refresh=True)
            live.update(self._panel())

    def _panel(self) -> "RenderableType":
        from rich.columns import Columns
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text  # Unlike a str, a Text is never read as markup.

        with self._lock:
            status = self._status
            top = Table.grid(padding=(0, 2), expand=True)
            top.add_column(width=min(66, 56 + 2 * len(str(status.config.steps))), no_wrap=True)
            top.add_column(ratio=1)
            top.add_row(Text(wording.progress(status), "bold"), ProgressBar(status.config.steps, status.step))
            replicas = [
                Text.assemble(f"{n}: ", (f"{text:<10}", _COLOURS[status.states[n]]))
                for n, text in status.described().items()
            ]
            tally = Text(f"faults {status.faults}  steps lost {status.steps_lost}")
            news = [
                Text(f"  {line}", "dim", no_wrap=True, overflow="ellipsis")
                for line in list(self._news)[-LATEST_NEWS:]
            ]
        return Group(top, Columns([Text("replicas"), *replicas], padding=(0, 2)), tally, *news)


class PlainView:
    """For a user's script, which has the terminal to itself: only news, on standard error."""

    def __init__(self, news: Iterable[str] = ()) -> None:
        self._out = _Output(sys.stderr)
        self._lines: deque[str | None] = deque(news, maxlen=1000)
        self._waiting = threading.Semaphore(len(self._lines))
        self._heal_line_due = 0.0
        self._writer = threading.Thread(target=self._write, name="view", daemon=True)
        self._writer.start()

    def on_event(self, event: Event) -> None:
        if event["event"] == "run_failed":
            self._say("the run failed: " + "\n".join(wording.safe_lines(event["cause"])))
        elif event["event"] == "heal_progress" and time.monotonic() >= self._heal_line_due:
            self._heal_line_due = time.monotonic() + HEAL_LINE_EVERY_SECONDS
            self._say(f"replica {event['replica']} is healing: {wording.heal_progress(event)}")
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
        self._say(None)
        self._writer.join(timeout=2)

    def summary(self) -> None:
        pass


@contextlib.contextmanager
def open_view(config: RunConfig) -> Iterator[View | PlainView]:
    """`summary` may be called inside the block or after it."""
    with contextlib.closing(View(config) if isinstance(config, Config) else PlainView()) as view:
        yield view
