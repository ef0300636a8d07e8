"""Shows a run as it goes: a live panel on a terminal, plain lines anywhere else.

Events only change the status. A thread of the view's own does the writing, so a stopped terminal or a
full pipe never holds up training.
"""

import contextlib
import os
import statistics
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable
from typing import IO, TYPE_CHECKING, cast

from viceroy._base.text import printable
from viceroy.runlog import wording
from viceroy.runlog.events import Event, RunFailed, RunFinished
from viceroy.runlog.folder import log_path
from viceroy.runlog.reader import MALFORMED
from viceroy.runlog.status import Status
from viceroy.runlog.view import Output
from viceroy.runlog.wording import count, duration, short_path
from viceroy.train.config import Config

if TYPE_CHECKING:
    from rich.console import RenderableType

REFRESH_SECONDS = 0.25
LINE_EVERY_SECONDS = 2.0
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


class LiveView:
    """The `View` of `viceroy train`. `viceroy attach` gives it the status and the news so far."""

    def __init__(self, config: Config, status: Status | None = None, news: Iterable[str] = ()) -> None:
        self._out = Output(sys.stdout)
        self._lock = threading.Lock()  # Guards the status and the news; never held while writing.
        self._config, self._status = config, status or Status(config.as_dict())
        self._news: deque[str] = deque(news, maxlen=1000)
        self._closing = threading.Event()
        live = self._out.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")
        self._writer = threading.Thread(target=self._live if live else self._plain, name="view", daemon=True)
        self._out.write(_heading(config) + "\n")
        self._writer.start()

    def on_event(self, event: Event) -> None:
        """Takes the next event. One that it cannot show is still in the log, and must not end the run."""
        with self._lock, contextlib.suppress(*MALFORMED):
            self._status.add(event)
            if line := wording.news(event):
                self._news.append(line)

    def close(self) -> None:
        """Writes what is left."""
        self._closing.set()
        self._writer.join(timeout=2)

    def summary(self) -> None:
        """Ends the live view and prints the outcome. The cause of a failed run goes to standard error."""
        self.close()
        with self._lock:
            lines, ending = outcome(self._config, self._status), self._status.ending
        self._out.write("\n".join(["", *lines, ""]))
        if isinstance(ending, RunFailed):
            cause = "\n".join(wording.safe_lines(ending.cause))
            Output(sys.stderr).write(f"viceroy: the run failed: {cause}\n")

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
        with Live(console=console, auto_refresh=False, redirect_stderr=Output(sys.stderr).isatty()) as live:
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
            top.add_column(width=min(66, 56 + 2 * len(str(self._config.steps))), no_wrap=True)
            top.add_column(ratio=1)
            top.add_row(Text(wording.progress(status), "bold"), ProgressBar(self._config.steps, status.step))
            replicas = [
                Text.assemble(f"{n}: ", (f"{text:<10}", _COLOURS[status.states[n]]))
                for n, text in status.described().items()
            ]
            totals = Text(f"faults {status.faults}  steps lost {status.steps_lost}")
            news = [
                Text(f"  {line}", "dim", no_wrap=True, overflow="ellipsis")
                for line in list(self._news)[-LATEST_NEWS:]
            ]
        return Group(top, Columns([Text("replicas"), *replicas], padding=(0, 2)), totals, *news)


def _heading(config: Config) -> str:
    procs = f" of {config.procs_per_replica} procs" if config.procs_per_replica > 1 else ""
    sync = f", DiLoCo every {count(config.sync_every, 'step')}" if config.sync == "diloco" else ""
    adapter = f"an adapter of {config.architecture.trained:,} parameters for " if config.lora else ""
    return (
        f"Training {adapter}{config.model} ({config.sizes.parameters:,} parameters)"
        f" on {count(config.replicas, 'replica')}{procs}{sync}, into {short_path(config.out)}"
    )


def outcome(config: Config, status: Status) -> list[str]:
    """The lines that end a run's output."""
    ending = status.ending
    rows = {"Faults": str(status.faults), "Steps lost": str(status.steps_lost)}
    if skipped := status.skipped:
        rows["Steps skipped"] = f"{len(skipped)}, with no finite gradient; the last was step {skipped[-1]}"
    if times := status.recoveries:
        median, worst = duration(statistics.median(times)), duration(max(times))
        rows["Recovery"] = f"median {median}, worst {worst}, over {count(len(times), 'restart')}"
    if status.peak_flops and (rates := status.rates()):
        # The model also computes the tokens that are not trained, which the rate of tokens leaves out.
        computed = (
            status.step_rate() * config.global_batch * config.seq_len if config.sync == "step" else rates[0]
        )
        rows["MFU"] = f"{computed * config.sizes.flops_per_token(config.seq_len) / status.peak_flops:.1%}"
    if retired := [str(replica) for replica, state in status.states.items() if state == "retired"]:
        rows["Retired"] = f"replica {', '.join(retired)}"
    if status.evaluated:
        rows["Held-out loss"] = wording.loss(status.evaluated.loss)
    if isinstance(ending, RunFinished) and ending.digests:
        first, *others = {printable(digest) for digest in ending.digests.values()}
        replicas = count(len(ending.digests), "replica")
        rows["Weights"] = f"DIFFER among {replicas}" if others else f"one digest on {replicas} ({first[:16]})"
    if isinstance(ending, RunFinished) and ending.model:
        rows["Model"] = short_path(ending.model)
    elif status.checkpoint:
        rows["Checkpoint"] = f"{short_path(status.checkpoint)}; go on with --resume"
    rows["Events"] = short_path(log_path(config.out))

    verb = "Finished" if isinstance(ending, RunFinished) else f"{ending.word if ending else 'Stopped'} after"
    lines = [f"{verb} {status.step} of {count(config.steps, 'step')} in {duration(status.seconds)}."]
    lines += [f"  {name:<15}{value}" for name, value in rows.items()]
    if status.evaluated:
        prompt, sample = status.evaluated.prompt or "", status.evaluated.sample or ""
        lines.append(f"Sample, continuing {prompt!r}:")
        lines += [f"  | {line}" for line in wording.safe_lines(prompt + sample)]
    return lines
