"""The trials that train: a short run in which a trainer is killed, on this host or across two nodes."""

from __future__ import annotations

import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from viceroy.runlog.events import Commit, Event, Healed, ProcStarted, Rejoined, RunStarted
from viceroy.runlog.reader import Reader

_TRAIN = sys.executable, "-m", "viceroy", "train"
_PATIENCE = 600
_E = TypeVar("_E", bound=Event)


def _follow(out: Path, run: subprocess.Popen[bytes], patience: int, queued: bool) -> Iterator[Event]:
    """Yields the run's events until it ends or times out, and then raises.

    If the run is `queued`, its time counts from its first event.
    """
    reader, deadline = Reader(out), math.inf if queued else time.monotonic() + patience
    while time.monotonic() < deadline:
        ended = run.poll() is not None
        for event in reader:
            deadline = min(deadline, time.monotonic() + patience)
            yield event
        if ended:
            raise RuntimeError(f"`viceroy train` ended with {run.returncode}")
        time.sleep(0.1)
    raise RuntimeError(f"`viceroy train` did not heal in {patience} s")


def _next(events: Iterator[Event], kind: type[_E], **fields: object) -> _E:
    found = (event for event in events if isinstance(event, kind))
    return next(event for event in found if all(getattr(event, k) == v for k, v in fields.items()))


def _summary(healed: Healed) -> str:
    return f"{healed.bytes:,} bytes in {healed.seconds:.2f} s, and it trained on"


def kill_and_heal(*flags: str, patience: int = _PATIENCE) -> str:
    """Trains two replicas, of which the first must be on this host."""
    with tempfile.TemporaryDirectory() as folder:
        out, output = Path(folder, "run"), Path(folder, "output")
        command = [*_TRAIN, "--out", str(out), *flags]
        command += ["--replicas", "2", "--min-replicas", "2", "--global-batch", "4", "--steps", "100000"]
        with output.open("w") as sink, subprocess.Popen(command, stdout=sink, stderr=sink) as run:
            try:
                events = _follow(out, run, patience, queued=False)
                victim = _next(events, ProcStarted, role="trainer", replica=0)
                _next(events, Commit, replicas=[0, 1])
                os.kill(victim.pid, signal.SIGKILL)
                healed = _next(events, Healed, replica=0)
                _next(events, Commit, replicas=[0, 1])
                return _summary(healed)
            except RuntimeError as error:
                raise RuntimeError(f"{error}:\n{output.read_text()[-3000:]}") from None
            finally:
                run.kill()


def _observe(events: Iterator[Event]) -> str:
    device = "GPUs" if _next(events, RunStarted).extra["gpus"] else "CPUs"
    hosts: dict[int | None, str] = {}
    healed = None
    while not isinstance(event := next(events), Rejoined) or not healed:
        if isinstance(event, Healed):
            healed = event
        elif isinstance(event, ProcStarted) and event.role == "trainer":
            hosts[event.replica] = event.host
    return f"on the {device} of {hosts[0]} and {hosts[1]}, {_summary(healed)}"


def heal_across_nodes(launch: dict[str, Any]) -> str:
    """Trains a replica on each of two of that launcher's nodes, until one has been killed and has healed."""
    nodes = {"hosts": launch["hosts"][:2]} if launch["launcher"] == "ssh" else {"nodes": 2}
    settings = launch | nodes | {"replicas": 2, "global_batch": 4, "steps": 10**6, "fault_every": 2}
    folder = Path(tempfile.mkdtemp(prefix="viceroy-doctor-", dir="."))  # SLURM's nodes must see it.
    lines = [f"{name} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in settings.items()]
    (folder / "run.toml").write_text("".join(lines))
    command = [*_TRAIN, f"--config={folder}/run.toml", f"--out={folder}/run"]
    # Its errors, and the reason for a wait, go to the terminal.
    with (folder / "output").open("w") as sink, subprocess.Popen(command, stdout=sink) as run:
        try:
            summary = _observe(_follow(folder / "run", run, _PATIENCE, queued=True))
        except RuntimeError as error:
            raise RuntimeError(f"{error}; its files are in {folder}") from None
        finally:
            run.terminate()
    shutil.rmtree(folder)
    return summary
