"""Runs and measures the peers. Call these in a network namespace that has only loopback."""

import contextlib
import itertools
import json
import os
import pickle
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from viceroy.train.config import Config
from viceroy.train.data import prepare

ROOT = Path(__file__).resolve().parents[2]
PATIENCE_SECONDS = 300
POLL_SECONDS = 0.05  # Records carry their own times, so this does not blur a measurement.
WARM_UP_STEPS = 10

Record = dict[str, Any]


class Counts(NamedTuple):
    """Steps in each phase of a run with kills."""

    warm_up: int = WARM_UP_STEPS
    ordinary: int = 40
    between_kills: int = 5
    pinning_seconds: float = 0  # More time between kills, so that each victim holds all of its snapshots.


USUAL_COUNTS = Counts()


class _Workers:
    """Processes of `peers.py` that share a new folder, and what they have recorded there."""

    def __init__(self, workdir: Path, name: str, count: int, config: Config | None = None) -> None:
        Path(workdir).mkdir(parents=True, exist_ok=True)
        self.folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=workdir)).resolve()
        self.count = count
        self.records: list[Record] = []
        self.joined: dict[int, float] = {}  # When each of TorchFT's trainers began to make its manager.
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")])),
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "TORCHFT_USE_OTEL": "false",
            "RUST_LOG": "warn",  # By default TorchFT spends time on dozens of log lines a step.
        }
        if config:
            if config.micro_batches < config.replicas or config.procs_per_replica > 1:
                raise ValueError("The peers need one proc, and at least one micro-batch, for each replica.")
            (self.folder / "job.pickle").write_bytes(pickle.dumps((config, prepare(config))))
        (self.folder / "records.jsonl").touch()
        self._read_bytes = 0
        self._running: list[subprocess.Popen[bytes]] = []

    def start(self, worker: str, index: int) -> subprocess.Popen[bytes]:
        python = os.environ.get("PEERS_PYTHON", ROOT / ".venv-peers/bin/python")
        program = [python, Path(__file__).with_name("peers.py")]
        with open(self.folder / "output.log", "ab") as log:
            process = subprocess.Popen(
                [*program, worker, self.folder, str(index), str(self.count)],
                env=self.environment,
                stdin=subprocess.PIPE,  # The worker exits when this closes, however we die.
                stdout=log,
                stderr=log,
            )
        self._running.append(process)
        return process

    def start_torchft(self, replicas: int) -> list[subprocess.Popen[bytes]]:
        self.start("lighthouse", 0)
        self.wait_for("the lighthouse", lambda: self.records)
        self.environment["TORCHFT_LIGHTHOUSE"] = self.records.pop()["lighthouse"]
        return [self.start("torchft", replica) for replica in range(replicas)]

    def full_steps(self, count: int, replicas: int) -> list[float]:
        """Waits for the next `count` steps to which that many replicas contribute."""
        start = len(self.records)

        def times() -> list[float]:
            steps: dict[int, list[Record]] = {}
            for record in self.records[start:]:
                if record["contributed"]:
                    steps.setdefault(record["step"], []).append(record)
            return _commit_times(r for step in steps.values() if len(step) == replicas for r in step)

        self.wait_for(f"{count} steps of {replicas} replicas", lambda: len(times()) >= count)
        return times()

    def kill(self, process: subprocess.Popen[bytes]) -> None:
        self._running.remove(process)
        with process:  # Closes its pipe and reaps it.
            process.kill()

    def close(self) -> None:
        for process in list(self._running):
            self.kill(process)

    def wait_for(self, what: str, done: Callable[[], object]) -> None:
        """Reads records until `done()` is true. Fails if a worker does, or if it takes too long."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            with open(self.folder / "records.jsonl", "rb") as file:
                file.seek(self._read_bytes)
                lines = file.read().split(b"\n")[:-1]
            self._read_bytes += sum(map(len, lines)) + len(lines)
            for record in map(json.loads, lines):
                if "joined" in record:
                    self.joined[record["joined"]] = record["time"]
                else:
                    self.records.append(record)
            if done():
                return
            failed = [process.returncode for process in self._running if process.poll()]
            if failed or time.monotonic() > deadline:
                cause = f"A worker ended with status {failed[0]}" if failed else "Time ran out"
                output = (self.folder / "output.log").read_text(errors="replace")[-3000:]
                raise RuntimeError(f"{cause} while waiting for {what}. The workers' last output:\n{output}")
            time.sleep(POLL_SECONDS)


def _commit_times(records: Iterable[Record]) -> list[float]:
    """When each step was first committed by any replica."""
    first: dict[int, float] = {}
    for record in records:
        first[record["step"]] = min(record["time"], first.get(record["step"], record["time"]))
    return sorted(first.values())


def gaps(times: Iterable[float]) -> list[float]:
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def ddp_run(config: Config, workdir: Path, on_started: Callable[[list[int]], None]) -> list[float]:
    """Trains with DistributedDataParallel, on Gloo or NCCL, and returns the Unix time of each step."""
    with contextlib.closing(_Workers(workdir, "ddp", config.replicas, config)) as workers:
        on_started([workers.start("ddp", replica).pid for replica in range(config.replicas)])
        while (seen := len(workers.records)) < config.steps * config.replicas:
            workers.wait_for("a step", lambda: len(workers.records) > seen)
        return _commit_times(workers.records)


def lone_run(config: Config, workdir: Path, on_started: Callable[[list[int]], None]) -> None:
    with contextlib.closing(_Workers(workdir, "alone", 1, config)) as workers:
        on_started([workers.start("alone", 0).pid])
        workers.wait_for("the steps", lambda: len(workers.records) == config.steps)


def lone_step_seconds(config: Config, workdir: Path, counts: Counts) -> float:
    """The median step of plain loops, one for each replica, that run side by side and exchange nothing."""
    with contextlib.closing(_Workers(workdir, "alone", config.replicas, config)) as workers:
        replicas = range(config.replicas)

        def all_take(steps: int) -> list[list[float]]:
            def times() -> list[list[float]]:
                return [[r["time"] for r in workers.records[start:] if r["replica"] == n] for n in replicas]

            start = len(workers.records)
            workers.wait_for(f"{steps} steps of each loop", lambda: min(map(len, times())) >= steps)
            return times()

        for replica in replicas:
            workers.start("alone", replica)
        all_take(counts.warm_up)
        return statistics.median(gap for times in all_take(counts.ordinary) for gap in gaps(times))


def torchft_frozen_seconds(config: Config, workdir: Path, count: int) -> list[float]:
    """The survivors' longest wait between commits around each freeze, on the paced workload."""
    seconds = []
    with contextlib.closing(_Workers(workdir, "torchft", config.replicas, config)) as workers:
        workers.environment["PACED"] = "1"
        victim = workers.start_torchft(config.replicas)[-1]
        for trial in range(count):
            if trial:
                workers.kill(victim)
                victim = workers.start("torchft", config.replicas - 1)
            *_, last = workers.full_steps(5, config.replicas)
            victim.send_signal(signal.SIGSTOP)
            workers.full_steps(3, config.replicas - 1)
            seconds.append(max(gaps(t for t in _commit_times(workers.records) if t >= last)))
    return seconds


def torchft_heal_seconds(config: Config, workdir: Path, mebibytes: int, count: int) -> list[float]:
    """A fourth replica joins three on the paced workload: from its manager's start to its first work."""
    seconds = []
    with contextlib.closing(_Workers(workdir, "torchft", config.replicas, config)) as workers:
        workers.environment |= {"PACED": "1", "BALLAST_MIB": str(mebibytes), "OPERATION_TIMEOUT": "60"}
        workers.start_torchft(3)
        workers.environment["BLANK"] = "1"
        for _ in range(count):
            workers.full_steps(3, 3)
            healer = workers.start("torchft", 3)
            workers.full_steps(1, 4)
            first = next(
                record for record in workers.records if record["pid"] == healer.pid and record["contributed"]
            )
            seconds.append(first["time"] - workers.joined[healer.pid])
            workers.kill(healer)
    return seconds


def torchft_kills(
    config: Config, workdir: Path, kills: int, rng: random.Random, counts: Counts = USUAL_COUNTS
) -> list[dict[str, float]]:
    """Kills a random TorchFT replica at a random time and restarts it at once, `kills` times. For each:

    rejoin_s  from the kill until the first commit that holds the replacement's own work
    gap_s     the survivors' longest wait between commits, from the last before the kill up to that one
    step_s    the median step with every replica present, before any kill (the same in each)
    """
    with contextlib.closing(_Workers(workdir, "torchft", config.replicas, config)) as workers:
        trainers = workers.start_torchft(config.replicas)

        def kill_one() -> dict[str, float]:
            victim = rng.randrange(len(trainers))
            time.sleep(rng.uniform(0, 2 * step_s))
            killed_at = time.time()
            workers.kill(trainers[victim])
            trainers[victim] = replacement = workers.start("torchft", victim)

            def own_work() -> list[Record]:
                return [r for r in workers.records if r["pid"] == replacement.pid and r["contributed"]]

            workers.wait_for("the replacement's first commit", own_work)
            workers.full_steps(counts.between_kills, config.replicas)
            rejoined = own_work()[0]["step"]
            until = [r for r in workers.records if r["step"] <= rejoined]
            survivors = _commit_times(r for r in until if r["replica"] != victim)
            last_before = max(t for t in survivors if t <= killed_at)
            gap_s = max(gaps(t for t in survivors if t >= last_before))
            figures = {"gap_s": gap_s, "rejoin_s": _commit_times(until)[-1] - killed_at, "step_s": step_s}
            print(f"TorchFT: {figures}", file=sys.stderr)  # On a GPU, the time may run out before the last.
            return figures

        workers.full_steps(counts.warm_up, config.replicas)
        step_s = statistics.median(gaps(workers.full_steps(counts.ordinary, config.replicas)))
        workers.environment["BLANK"] = "1"
        return [kill_one() for _ in range(kills)]


def torchft_under_kills(
    config: Config, workdir: Path, every: float, seconds: float, rng: random.Random, counts: Counts
) -> dict[str, float]:
    """Tokens committed a second, with no faults and then with a kill `every` so often, and the kills made.

    As under `--fault`, a kill is put off until two replicas contribute, so that one is left to heal from.
    """
    with contextlib.closing(_Workers(workdir, "torchft", config.replicas, config)) as workers:
        trainers = workers.start_torchft(config.replicas)
        workers.full_steps(counts.warm_up, config.replicas)
        step_s = statistics.median(gaps(workers.full_steps(counts.ordinary, config.replicas)))
        workers.environment["BLANK"] = "1"

        def contributing() -> list[int]:
            pids = {record["pid"] for record in workers.records if record["contributed"]}
            return [replica for replica, trainer in enumerate(trainers) if trainer.pid in pids]

        def over() -> bool:
            return time.time() >= start + seconds

        start, kills = time.time(), 0
        due = start + every / 2
        while not over():
            workers.wait_for("a kill", lambda due=due: over() or time.time() >= due)
            workers.wait_for("a rejoin", lambda: over() or len(contributing()) > 1)
            if not over():
                workers.kill(trainers[victim := rng.choice(contributing())])
                trainers[victim] = workers.start("torchft", victim)
                due, kills = time.time() + every, kills + 1
        shares = sum(r["contributed"] and start < r["time"] <= start + seconds for r in workers.records)
    tokens = config.global_batch * config.seq_len
    return {"calm": tokens / step_s, "faulty": shares * tokens / config.replicas / seconds, "kills": kills}


def gloo_all_reduce_seconds(workdir: Path, ranks: int = 4) -> float:
    """Gloo's median time to sum 64 MiB of fp32. A round lasts as long as its slowest rank."""
    with contextlib.closing(_Workers(workdir, "gloo", ranks)) as workers:
        for rank in range(ranks):
            workers.start("gloo-allreduce", rank)
        workers.wait_for("the all-reduces", lambda: len(workers.records) == ranks)
        rounds = zip(*(record["seconds"] for record in workers.records), strict=True)
        return float(statistics.median(map(max, rounds)))
