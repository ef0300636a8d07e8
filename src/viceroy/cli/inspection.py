"""`viceroy status`, `logs`, `stack` and `trace`."""

import argparse
import contextlib
import json
import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from viceroy._base.usage import UsageError, positive, within
from viceroy.cli import display
from viceroy.dashboard.history import History
from viceroy.inspection import Inspector, Unavailable, journal
from viceroy.launch import commands
from viceroy.launch.occupancy import is_going
from viceroy.runlog.folder import is_run, log_path

_BRIEF_INCIDENTS, _MOST_INCIDENTS = 5, 5000
_POLL_SECONDS, _ASK_SECONDS = 0.2, 1.0
_MOST_LINES = 1_000_000


def _print(lines: Iterable[str]) -> None:
    sys.stdout.writelines(line + "\n" for line in lines)
    sys.stdout.flush()


def _name(flags: argparse.Namespace) -> str:
    return str(flags.name) if flags.replica is None else f"replica-{flags.replica}."


def status(flags: argparse.Namespace) -> int:
    """`viceroy status`: prints where a run or program stands, and its procs."""
    folder, history = flags.folder, History(flags.folder)
    run = commands.review(folder) if is_run(folder) else commands.Review("Running", True)
    nodes: list[dict[str, Any]] = []
    notes = []
    try:
        nodes = Inspector(folder).tree() if run.going else []
    except Unavailable as error:
        if not is_run(folder):
            raise UsageError(f"There is no run in {folder}. {error}") from None
        notes = [f"No tree of procs: {error}"] if run.state == "Running" else []
    history.going, history.timeline = run.going, run.timeline
    view = history.view(most=_MOST_INCIDENTS)
    faults = [fault | {"time": view["started"] + fault["time"]} for fault in view["incidents"]]
    if flags.json:
        facts = {"state": run.state, "step": run.step, "replicas": run.replicas, "whole": run.whole}
        facts |= {key: view[key] for key in ("loss", "throughput", "goodput", "seconds_lost")}
        print(json.dumps(facts | {"faults": faults, "tree": nodes}))
        return 0
    _print([run.state, *run.lines, *display.cost(view), *notes])
    if nodes:
        _print(["", *display.tree(nodes)])
    if faults:
        shown = faults if flags.faults else faults[-_BRIEF_INCIDENTS:]
        _print(["", "Faults:" if flags.faults else "The latest faults (--faults shows all, in full):"])
        _print(line for fault in shown for line in display.fault(fault, flags.faults))
    return 0


def stack(flags: argparse.Namespace) -> int:
    """`viceroy stack`: prints the procs' Python stacks, grouped."""
    trainers = "replica-" if os.path.exists(log_path(flags.folder)) and not flags.all else ""
    try:
        groups = Inspector(flags.folder).stacks(_name(flags) or trainers, flags.rank)
    except Unavailable as error:
        kept = " `viceroy status --faults` has the stacks of past hangs." if is_run(flags.folder) else ""
        raise UsageError(f"{error}{kept}") from None
    if not groups:
        raise UsageError("No proc has that name and rank; `viceroy status` lists them.")
    _print([json.dumps(groups)] if flags.json else display.stacks(groups))
    return 0


class _Elsewhere:
    """The lines of hosts that cannot write to the folder, each given once."""

    def __init__(self, folder: Path, wanted: journal.Filter) -> None:
        self._inspector, self._wanted = Inspector(folder), wanted
        self._latest: dict[tuple[str, str, int], float] = {}

    def read(self) -> list[journal.Line]:
        wanted, latest = self._wanted, dict(self._latest)
        lines = []
        for line in self._inspector._ask("unwritten", wanted.name, wanted.rank, wanted.text, _MOST_LINES):
            if line["time"] > latest.get(key := (line["host"], line["name"], line["rank"]), 0):
                self._latest[key] = line["time"]
                lines.append(line)
        return lines


def logs(flags: argparse.Namespace) -> int:
    """`viceroy logs`: prints the procs' last lines, and with `--follow` the later ones too."""
    within("--lines", flags.lines, 0, _MOST_LINES)
    folder, wanted = flags.folder, journal.Filter(_name(flags), flags.rank, flags.grep)
    files, elsewhere = journal.Follower(folder, wanted), _Elsewhere(folder, wanted)
    limit, asked, going = flags.lines, -_ASK_SECONDS, True
    while going:
        lines = []
        if time.monotonic() - asked > _ASK_SECONDS:
            try:
                lines = elsewhere.read()
            except Unavailable as error:
                if asked < 0 and not os.path.isdir(journal.home(folder)):
                    raise UsageError(f"There are no logs in {folder}. {error}") from None
                going = not error.absent or (is_run(folder) and is_going(folder))
            asked = time.monotonic()
        lines = journal.newest(lines + files.read(limit), limit)
        _print(map(json.dumps if flags.json else display.log_line, lines))
        limit, going = _MOST_LINES, going and flags.follow
        time.sleep(_POLL_SECONDS * going)
    return 0


def trace(flags: argparse.Namespace) -> int:
    """`viceroy trace`: records a few seconds of calls in a file for Perfetto."""
    positive("--seconds", flags.seconds, 600)
    try:
        flags.out.open("a").close()
        counts = Inspector(flags.folder).trace(flags.out, flags.seconds)
    except OSError as error:
        raise UsageError(f"Cannot write {flags.out}: {error.strerror}.") from None
    except Unavailable as error:
        if flags.out.is_file() and not flags.out.stat().st_size:
            flags.out.unlink()
        raise UsageError(str(error)) from None
    dropped = f" The last {counts['dropped']:,} did not fit." if counts["dropped"] else ""
    print(f"Wrote {counts['slices']:,} slices to {flags.out}; open it in Perfetto.{dropped}")
    return 0


def run(flags: argparse.Namespace) -> int:
    """Runs the one of these commands that the flags name, and returns the exit status."""
    flags.folder = flags.folder.absolute()
    with contextlib.suppress(BrokenPipeError):  # As into `head`.
        return {"status": status, "stack": stack, "logs": logs, "trace": trace}[flags.inspection](flags)
    with contextlib.suppress(BrokenPipeError):
        sys.stdout.close()
    return 0
