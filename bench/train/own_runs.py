"""Runs and measures `viceroy train`, from outside."""

import collections
import contextlib
import itertools
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from peer_runs import PATIENCE_SECONDS, POLL_SECONDS, USUAL_COUNTS, Counts, gaps

from viceroy.storage.cadence import LONGEST_SECONDS, shortest_pause

Event = dict[str, Any]
_AFTERMATH_SECONDS = 1.0


class Run:
    def __init__(
        self,
        workdir: Path,
        command: list[Any],
        script: list[Any],
        variables: dict[str, Any],
        traced: str = "",
        before: Sequence[str] = (),
    ) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="viceroy-", dir=workdir))
        self.events: list[Event] = []
        self._read_bytes = 0
        program = ["-c", f"import {traced}; {traced}.main()"] if traced else ["-m", "viceroy"]
        path = os.pathsep.join(
            filter(None, [str(Path(__file__).parent), (os.environ | variables).get("PYTHONPATH")])
        )
        variables = variables | {"PYTHONPATH": path, "TRACE": self.folder / "trace"}
        # In a shell's background job, the run would inherit that `close`'s interrupts are ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with open(self.folder / "output.log", "wb") as log:
            self.process = subprocess.Popen(
                [
                    *before,
                    sys.executable,
                    *program,
                    *map(str, command),
                    "--out",
                    self.folder / "run",
                    *script,
                ],
                env=os.environ | {name: str(value) for name, value in variables.items()},
                stdout=log,
                stderr=log,
            )

    def refresh(self) -> None:
        with contextlib.suppress(FileNotFoundError), open(self.folder / "run/events.jsonl", "rb") as file:
            file.seek(self._read_bytes)
            lines = file.read().split(b"\n")[:-1]
            self._read_bytes += sum(map(len, lines)) + len(lines)
            self.events += map(json.loads, lines)

    def wait_for(self, kind: str, start: int, wanted: Callable[[Event], object] = bool) -> Event:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline and not self.process.poll():
            self.refresh()
            for event in self.events[start:]:
                if event["event"] == kind and wanted(event):
                    return event
            start = len(self.events)
            time.sleep(POLL_SECONDS)
        output = (self.folder / "output.log").read_text(errors="replace")[-3000:]
        raise RuntimeError(f"The run gave no {kind} event. Its last output:\n{output}")

    def commits(self) -> list[Event]:
        return [event for event in self.events if event["event"] == "commit"]

    def reach(self, step: int) -> None:
        self.wait_for("commit", 0, lambda event: event["step"] >= step)

    def usual_steps(self, counts: Counts) -> list[float]:
        """Their seconds, after the warm-up and the first checkpoint, which pins memory on a GPU."""
        self.reach(counts.warm_up)
        self.wait_for("commit", 0, lambda _: any(e["event"].startswith("checkpoint") for e in self.events))
        first = len(self.commits())
        self.reach(first + counts.ordinary + 1)
        return gaps(commit["time"] for commit in self.commits()[first:])

    def trainers(self) -> dict[int, int]:
        return {event["replica"]: event["pid"] for event in self.events if event.get("role") == "trainer"}

    def close(self) -> None:
        """With two interrupts, since the trainers of a killed controller would stay to save."""
        for seconds in (0.1, 30):
            self.process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(seconds)
        self.process.kill()
        self.process.wait(PATIENCE_SECONDS)


def train(
    settings: dict[str, Any], workdir: Path, traced: str = "", **variables: str
) -> contextlib.closing[Run]:
    lines = []
    for key, value in settings.items():
        pairs = [(f"{key}.{k}", v) for k, v in value.items()] if isinstance(value, dict) else [(key, value)]
        lines += [f"{name} = {json.dumps(each)}\n" for name, each in pairs]
    (workdir / "config.toml").write_text("".join(lines))
    return contextlib.closing(
        Run(workdir, ["train", "--config", workdir / "config.toml"], [], variables, traced)
    )


def over_tcp() -> contextlib.AbstractContextManager[object]:
    """Viceroy's runs that start within this talk as between hosts, and not through shared memory."""
    return mock.patch.dict(os.environ, VICEROY_TRANSPORT="tcp")


def healing_run(settings: dict[str, Any], workdir: Path, on_started: Callable[[list[int]], None]) -> None:
    """One replica is killed and heals. `on_started` gets the others, which are its donors."""
    with train(settings | {"steps": 10**6}, workdir) as run:
        run.wait_for("proc_started", 0, lambda _: len(run.trainers()) == settings["replicas"])
        victim, *donors = run.trainers().values()
        on_started(donors)
        run.reach(2)
        os.kill(victim, signal.SIGKILL)
        run.reach(run.wait_for("rejoined", 0)["step"] + 1)


def plain_run(
    settings: dict[str, Any], workdir: Path, on_started: Callable[[list[int]], None]
) -> list[float]:
    """The Unix time of each of the first `steps` commits. The run is ended before it saves and evaluates."""
    with train(settings | {"steps": 2 * settings["steps"]}, workdir) as run:
        run.wait_for("proc_started", 0, lambda _: len(run.trainers()) == settings["replicas"])
        on_started(list(run.trainers().values()))
        run.reach(settings["steps"])
        return [commit["time"] for commit in run.commits()[: settings["steps"]]]


def checkpoint_costs(settings: dict[str, Any], workdir: Path, every: str, count: int) -> dict[str, Any]:
    """How much longer the steps took from each checkpoint's commit until a second after it was whole."""
    with train(settings | {"steps": 10**6, "checkpoint_every": every, "keep_checkpoints": 1}, workdir) as run:
        run.wait_for("checkpoint", 0, lambda _: sum(e["event"] == "checkpoint" for e in run.events) >= count)
        saves = [event for event in run.events if event["event"] == "checkpoint"]
        run.wait_for("commit", 0, lambda commit: commit["time"] > saves[-1]["time"] + _AFTERMATH_SECONDS)
    times = {commit["step"]: commit["time"] for commit in run.commits()}
    spans = [
        [
            step
            for step in times
            if step > save["step"] and times[step - 1] < save["time"] + _AFTERMATH_SECONDS
        ]
        for save in saves
    ]
    quiet = times.keys() - {step for span in spans for step in span} - set(range(5))
    step_s = statistics.mean(times[step] - times[step - 1] for step in quiet)
    return {
        "step_s": step_s,
        "costs_s": [times[span[-1]] - times[span[0] - 1] - len(span) * step_s for span in spans],
        "writes_s": [save["time"] - times[save["step"]] for save in saves],
        "shortest_pauses_s": [shortest_pause(save["cost"]) for save in saves],
    }


def describe_checkpoints(found: dict[str, Any]) -> tuple[str, float, float]:
    """Also their share of the training time by default: in a run's first minutes, and after those."""
    first, *later = found["costs_s"]
    cost, shortest = statistics.median(later), statistics.median(found["shortest_pauses_s"][1:])
    text = f"{cost:.2f} s; the first {first:.2f} s; whole in {statistics.median(found['writes_s']):.1f} s"
    return text, cost / shortest, cost / max(shortest, LONGEST_SECONDS)


def kills(
    settings: dict[str, Any], workdir: Path, count: int, rng: random.Random, counts: Counts = USUAL_COUNTS
) -> tuple[list[dict[str, float]], int]:
    """The same kills and figures as `torchft_kills`, and how many micro-batches survivors computed again."""
    with train(settings | {"steps": 10**6}, workdir, traced="traced") as run:
        step_s = statistics.median(run.usual_steps(counts))
        results, last_step_of = [], {}
        for _ in range(count):
            victim, pid = rng.choice(list(run.trainers().items()))
            time.sleep(rng.uniform(0, 2 * step_s) + counts.pinning_seconds * bool(results))
            run.refresh()
            killed_at, start = time.time(), len(run.events)
            os.kill(pid, signal.SIGKILL)
            healed = run.wait_for("healed", start)
            rejoined = run.wait_for(
                "commit", run.events.index(healed, start), lambda e, v=victim: v in e["replicas"]
            )
            run.reach(rejoined["step"] + counts.between_kills)
            until = run.commits()[: rejoined["step"]]
            last_step_of[pid] = max(c["step"] for c in until[: healed["step"]] if victim in c["replicas"])
            last_before = max(c["time"] for c in until if c["time"] <= killed_at)
            gap_s = max(gaps(c["time"] for c in until if c["time"] >= last_before))
            results.append({"gap_s": gap_s, "rejoin_s": rejoined["time"] - killed_at, "step_s": step_s})
            results[-1] |= {"heal_s": healed["seconds"], "waited_s": healed["waited"]}

    global_batch = run.events[0]["config"]["global_batch"]
    by_survivors: collections.Counter[int] = collections.Counter()
    for pid, first in (map(int, line.split()) for line in (run.folder / "trace").read_text().splitlines()):
        by_survivors[first] += first // global_batch < last_step_of.get(pid, 10**6)
    micro_batch = run.events[0]["config"]["micro_batch"]
    committed = itertools.islice(
        itertools.count(0, micro_batch), len(run.commits()) * global_batch // micro_batch
    )
    computed = [by_survivors[first] for first in committed]
    if min(computed) < 1:
        raise RuntimeError("a committed micro-batch was computed by no survivor")
    return results, sum(computed) - len(computed)


def under_kills(
    settings: dict[str, Any], workdir: Path, every: float, seconds: float, rng: random.Random, counts: Counts
) -> dict[str, float]:
    """The same kills and figures as `torchft_under_kills`."""
    with train(settings | {"steps": 10**6}, workdir) as run:
        step_s = statistics.median(run.usual_steps(counts))

        def contributing() -> list[int]:
            kinds = [event["event"] for event in run.events]
            if kinds.count("failure") < made:
                return []
            standing = {e["replica"]: e["event"] for e in run.events if e["event"] in ("failure", "rejoined")}
            return [pid for replica, pid in run.trainers().items() if standing.get(replica) != "failure"]

        start, made = time.time(), 0
        due = start + every / 2
        while time.time() < start + seconds and run.process.poll() is None:
            time.sleep(POLL_SECONDS)
            run.refresh()
            if time.time() >= due and len(pids := contributing()) > 1:
                os.kill(rng.choice(pids), signal.SIGKILL)
                due, made = time.time() + every, made + 1
        run.wait_for("commit", 0, lambda commit: commit["time"] > start + seconds)
        tokens = sum(
            commit["tokens"] for commit in run.commits() if start < commit["time"] <= start + seconds
        )
        return {"calm": run.commits()[0]["tokens"] / step_s, "faulty": tokens / seconds, "kills": made}
