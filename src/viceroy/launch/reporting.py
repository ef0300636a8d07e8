"""`--report-to`: the controller keeps one *reporter* process for each tracker.

A reporter only follows the event log, so neither it nor its tracker can hold up training.
"""

import contextlib
import hashlib
import importlib.util
import os
import secrets
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from viceroy._base.extras import install_command
from viceroy._base.text import printable, say
from viceroy._base.usage import UsageError
from viceroy.runlog.events import Json
from viceroy.runlog.folder import trackers_folder
from viceroy.runlog.reader import Reader

LAST_SECONDS = 30.0
"""How long a tracker has for the last steps, once the run has ended."""

TRACKER_ID = "tracker_id"
"""The field of `run_started` that names the run in its trackers."""

_FIRST_PAUSE, _LONGEST_PAUSE = 5.0, 300.0


def trackers(report_to: Iterable[str]) -> list[str]:
    """Those that the setting asks for."""
    return [name for name in dict.fromkeys(report_to) if name != "none"]


def check_installed(report_to: Iterable[str]) -> None:
    """Raises UsageError if a tracker's client is missing."""
    for name in trackers(report_to):
        if importlib.util.find_spec(name) is None:
            raise UsageError(f"--report-to {name} needs that package: {install_command(name)}")


def tracker_id(out: Path, start: Json | None) -> str:
    """The same for every launch of a run. `start` is its last `run_started`, if it has one."""
    if start and isinstance(known := start.get(TRACKER_ID), str):
        return known
    return hashlib.sha256(Reader(out).raw(0, 64) or secrets.token_bytes()).hexdigest()[:16]


class Reporter:
    """Starts a tracker's reporter, and starts it again whenever it fails."""

    def __init__(self, out: Path, name: str, last_seconds: float = LAST_SECONDS) -> None:
        self._out, self._name, self._last_seconds = out.absolute(), name, last_seconds
        self._process: subprocess.Popen[str] | None = None
        self._lock, self._ending = threading.Lock(), threading.Event()
        self._said: set[str] = set()
        self._succeeded = self._abandoned = False
        self._thread = threading.Thread(target=self._keep, name=f"reporter-{name}", daemon=True)
        self._thread.start()

    def _say(self, line: str) -> None:
        if line not in self._said and len(self._said) < 20:
            self._said.add(line)
            say(printable(f"{self._name}: {line}"))

    def _keep(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            is_last = self._ending.is_set()
            try:
                self._succeeded = self._run()
            except OSError as error:
                self._say(f"its reporter cannot start: {error.strerror}")
            if self._succeeded or is_last or self._abandoned:
                return
            self._ending.wait(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _run(self) -> bool:
        arguments = [str(self._out), self._name, str(self._last_seconds)]
        trackers_folder(self._out).mkdir(exist_ok=True)
        with self._lock, (trackers_folder(self._out) / f"{self._name}.log").open("ab") as log:
            if self._abandoned:
                return False
            self._process = process = subprocess.Popen(
                [sys.executable, "-P", "-m", "viceroy.dashboard.reporter", *arguments],
                stdin=subprocess.DEVNULL if self._ending.is_set() else subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                errors="replace",
                process_group=0,  # Ctrl-C stops the run, and the tracker is to learn of that.
            )
        with process:
            for line in process.stdout or ():
                self._say(line.strip())
            return process.wait() == 0

    def end(self) -> None:
        """Tells the reporter that the log is complete."""
        with self._lock:
            self._ending.set()
            if self._process and self._process.stdin:
                self._process.stdin.close()

    def wait(self, deadline: float) -> bool:
        """Whether the tracker has the whole run by that time of `time.monotonic`."""
        self._thread.join(max(0.0, deadline - time.monotonic()))
        return self._succeeded

    def abandon(self) -> None:
        """Ends the reporter, if it still runs."""
        with self._lock:
            self._abandoned = True
            if self._process:
                self._process.kill()


@contextlib.contextmanager
def reporting(out: Path, report_to: Iterable[str], last_seconds: float = LAST_SECONDS) -> Iterator[list[str]]:
    """Reports the run during the block and briefly after it. The list then has those that are behind."""
    reporters, behind = {name: Reporter(out, name, last_seconds) for name in trackers(report_to)}, list[str]()
    try:
        yield behind
    finally:
        deadline = time.monotonic() + last_seconds
        behind += reporters
        with contextlib.suppress(
            KeyboardInterrupt
        ):  # The user has no more patience, and the run has its status.
            for reporter in reporters.values():
                reporter.end()
            for name, reporter in reporters.items():
                if reporter.wait(deadline):
                    behind.remove(name)
        for name in behind:
            reporters[name].abandon()
            command = f"viceroy report {shlex.quote(os.fspath(out))} --report-to {name}"
            say(printable(f"{name} does not have the whole run; `{command}` sends the rest"))
