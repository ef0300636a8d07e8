"""Two replicas of Llama 3.2 1B on one GPU, over TLS, through faults that overlap. See docs/benchmarks.md.

A short run with no fault comes first. The first run with faults has as many steps, and the next takes the
time that is left, as does the successor of one that fails. The status is 1 if anything fails or is missed.
"""

import argparse
import collections
import contextlib
import ctypes
import itertools
import json
import os
import random
import shutil
import signal
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
sys.path[1:1] = [str(ROOT / folder) for folder in ("bench", "tests/support", "tests/network", "tests/job")]

from cluster import Training  # noqa: E402
from faults import Faults  # noqa: E402
from pairs import Soak, growth_row, recovery_row  # noqa: E402
from rows import Row, duration, print_table  # noqa: E402
from runs import descendants_of, kill  # noqa: E402
from vitals import card_mib  # noqa: E402

from viceroy.train.memory import state_bytes  # noqa: E402
from viceroy.train.settings import make_config  # noqa: E402

# The other kinds need a third replica, a second rank or a second host, or last for --step-timeout. Those that
# could change the bits come first, since the run whose digests are compared may be too short for all.
OF_NUMBERS = ("corrupt", "nan", "flip-sum")
OF_A_PROCESS = ("oom", "freeze", "exception", "segfault", "exit", "kill", "slow")
OF_LONG_LIVED = ("lighthouse", "supervisor", "holder")
OF_TRAINERS = ("trainer", "trainer", "freeze")
# Beside a trainer's state, for a micro-batch of 2,048 tokens, its gradient in fixed point and the context.
ROOM_BYTES = 14 << 30
PATIENCE = 180  # For a start, a recovery, or the last checkpoint and the export.
PR_SET_CHILD_SUBREAPER = 36
MOST_RUNS = 5
NOTABLE = ("checkpoint", "checkpoint_failed", "low_storage", "snapshots_off", "in_doubt", "wrong_sum")


def settings_for(cpu: bool) -> dict[str, Any]:
    """On a card that cannot hold two exact replicas, the model has as many layers as fit."""
    model = {"model": "tiny", "seq_len": 16} if cpu else {"model": "llama3.2-1b", "seq_len": 2048}
    # The rate must not depend on --steps, and three checkpoints with a draft would take 60 GB.
    settings = model | {"exact": True, "micro_batch": 1, "global_batch": 4, "keep_checkpoints": 1}
    settings["schedule"] = {"decay": "none", "warmup_steps": 20}
    most = make_config(**settings).shape.layers
    room = float("inf") if cpu else (card_mib("total") << 20) / 2 - ROOM_BYTES
    for layers in range(most, 0, -1):
        if state_bytes(make_config(**settings, shape={"layers": layers}), solo=False) <= room:
            return settings | {"shape": {"layers": layers}}
    sys.exit("The card is too small for two replicas.")


def as_toml(settings: dict[str, Any], table: str = "") -> str:
    return "".join(
        as_toml(value, f"{key}.") if isinstance(value, dict) else f"{table}{key} = {json.dumps(value)}\n"
        for key, value in settings.items()
    )


def end_descendants() -> None:
    """A detached run's processes are among them, since this one adopts orphans."""
    deadline = time.monotonic() + PATIENCE
    while (pids := descendants_of(os.getpid())) and time.monotonic() < deadline:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                kill(pid)
                os.waitpid(pid, os.WNOHANG)
        time.sleep(0.1)


def losses(run: Training) -> set[tuple[int, float]]:
    """Each is an exact sum over the step's micro-batches, whichever replica had them."""
    return {(commit["step"], commit["loss"]) for commit in run.all("commit")}


def seconds_of_a_step(run: Training, replicas: int) -> float:
    return statistics.median(
        after["time"] - before["time"]
        for before, after in itertools.pairwise(run.all("commit"))
        if len(after["replicas"]) == replicas
    )


class Runs:
    def __init__(self, flags: argparse.Namespace) -> None:
        self._flags, self._rng, self._settings = flags, random.Random(flags.seed), settings_for(flags.cpu)
        self.calm_losses: dict[int, float] = {}
        self._calm_digest = ""
        shown = f"{self._settings['model']} with {self._settings['shape']['layers']} layers"
        self._tables = {"": [Row("Model", shown)]}

    @property
    def rows(self) -> list[Row]:
        return list(itertools.chain.from_iterable(self._tables.values()))

    def _report(self, name: str, rows: Iterable[Row]) -> None:
        """They replace the earlier ones of that name. The file is whole if the machine is lost afterwards."""
        self._tables[name] = list(rows)
        with (self._flags.out / "table.md").open("w") as file:
            print_table(self.rows, file)

    @contextlib.contextmanager
    def _reporting_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            (self._flags.out / f"{name}-error.txt").write_text(traceback.format_exc())
            print(f"{name} failed: {str(error)[-3000:]}", file=sys.stderr)
            failed = Row(name, f"See {name}-error.txt", target="No failure", met=False)
            self._report(f"{name} failed", [failed])

    @contextlib.contextmanager
    def _train(self, name: str, *flags: object) -> Iterator[Training]:
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
            stack.callback(end_descendants)
            flags = (*flags, "--device", "cpu" if self._flags.cpu else "gpu")
            before = ["env", f"TMPDIR={folder}"]  # A run that is killed leaves its temporary files.
            run = Training(folder, *flags, before=before, toml=as_toml(self._settings), patience=PATIENCE)
            stack.callback(self._keep_logs, name, run)
            stack.callback(run.close)
            yield run

    def _keep_logs(self, name: str, run: Training) -> None:
        (self._flags.out / f"{name}-output.txt").write_text(run.output)
        with contextlib.suppress(FileNotFoundError):
            shutil.copy(run.out / "events.jsonl", self._flags.out / f"{name}-events.jsonl")

    @staticmethod
    def _digests(run: Training) -> list[str]:
        """Follows the run to its end."""
        for event in run.follow():
            if event["event"] == "commit":
                run.extend_patience()
        run.finish()
        return list(run.all("run_finished")[0]["digests"].values())

    def calm(self) -> None:
        flags = (
            "--replicas",
            1,
            "--steps",
            self._flags.steps,
            "--snapshots",
            "off",
            "--checkpoint-every",
            "off",
        )
        with self._reporting_failure("calm"), self._train("calm", *flags) as run:
            try:
                (self._calm_digest,) = self._digests(run)
            finally:
                self.calm_losses = dict(losses(run))
            shown = f"{self._flags.steps:,} steps of {duration(seconds_of_a_step(run, 1))}"
            self._report("calm", [Row("One replica with no fault", shown)])

    def faulty(self, name: str, finishes: bool, halfway: float, end: float) -> None:
        """After `halfway` the long-lived processes are spared, so that a leak in them would show."""
        steps = self._flags.steps if finishes else 10**7
        kinds = [*OF_NUMBERS, *([] if self._flags.cpu else ["gpu-error"]), *OF_A_PROCESS]
        flags = ["--replicas", 2, "--steps", steps, "--detach", "--fault-every", self._flags.fault_every]
        flags += ["--fault", ",".join(kinds)]
        # Each new controller begins that list again, so the short run loses its controller only at the start.
        victims = OF_LONG_LIVED + OF_TRAINERS + (() if finishes else ("controller",))
        began = time.time()
        with self._reporting_failure(name), self._train(name, *flags) as run:
            run.wait_for("checkpoint")
            (soak := Soak(2, run, faults := Faults(run, None, run.out, self._rng), self._rng)).recover()

            def done(deadline: float) -> bool:
                """The last steps are left for a pair's recovery."""
                self._report(name, self._rows(name, run, soak, began))
                self._keep_logs(name, run)
                return time.time() >= deadline or run.all("commit")[-1]["step"] >= 0.85 * steps

            try:
                soak.pair(["controller", "trainer"])
                soak.pair(["lighthouse", "controller"])
                for _ in soak.until(lambda: done(end if finishes else halfway), victims):
                    pass
                for _ in soak.until(lambda: done(end), OF_TRAINERS):
                    soak.vitals.sample(faults.long_lived())
                    soak.vitals.sample_machine(gpu=not self._flags.cpu)
            except RuntimeError:
                if run.process.poll() != 0:  # Otherwise the last steps came before the recovery did.
                    raise
            if not finishes:
                self._report(f"{name} growth", [growth_row(soak.vitals)])
            else:
                digests = self._digests(run)
                self._report(name, self._rows(name, run, soak, began))
                self._report(f"{name} digests", [self._digest_row(digests)])

    def _digest_row(self, digests: list[str]) -> Row:
        shown = " and ".join(digest[:12] for digest in digests), f"With no fault {self._calm_digest[:12]}"
        return Row("Digests of the last weights", *shown, "", "The same", digests == 2 * [self._calm_digest])

    def _rows(self, name: str, run: Training, soak: Soak, began: float) -> Iterator[Row]:
        commits, counts, step = run.all("commit"), soak.counts, seconds_of_a_step(run, 2)
        length = f"{(commits[-1]['time'] - began) / 60:.1f} minutes and {commits[-1]['step']:,} steps"
        yield Row(f"{name}: {counts.total()} faults of {len(counts)} kinds in {length}", listed(counts))
        routes = {way for event in run.all("route") for way in event["gradients"] + event["heals"]}
        yield Row(
            "A step of both replicas", duration(step), "", " and ".join(routes), "tls", routes == {"tls"}
        )
        notable = [event["event"] for event in run.events if event["event"] in NOTABLE]
        notable += [f"restored from {event['tier']}" for event in run.all("restored")]
        yield Row("Other events", listed(collections.Counter(notable)))
        common = {(step, loss) for step, loss in losses(run) if step in self.calm_losses}
        wrong = [step for step, loss in common if loss != self.calm_losses[step]]
        shown = f"Other bits from step {min(wrong)}" if wrong else "The same bits"
        what = f"Losses of the first {len(dict(common)):,} steps"
        yield Row(what, shown, "With no fault", "", "The same", bool(common) and not wrong)
        if soak.recoveries:  # A step sends 8 bytes for each parameter, and the state has 12.
            yield recovery_row(soak.recoveries, commits[0]["time"] - began, 1.5 * step, step)


def listed(counts: collections.Counter[str]) -> str:
    return ", ".join(f"{count} {kind}" for kind, count in counts.most_common())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="for all the runs with faults")
    parser.add_argument("--steps", type=int, default=200, help="of the run with no fault")
    parser.add_argument("--fault-every", type=float, default=24, metavar="SECONDS", help="for `--fault`")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cpu", action="store_true", help="try the soak itself, on the tiny model")
    parser.add_argument(
        "--out", type=Path, default=ROOT / "runs/soak-on-gpu", help="for the table and the logs"
    )
    flags = parser.parse_args()
    if min(flags.minutes, flags.fault_every) <= 0 or flags.steps < 100:
        parser.error("times must be positive, and --steps at least 100")
    if not flags.cpu and not shutil.which("nvidia-smi"):
        parser.error("there is no nvidia-smi; --cpu tries the soak itself on the tiny model")
    flags.out.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("The soak was ended early."))
    os.environ |= {"VICEROY_TRANSPORT": "tcp", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    runs = Runs(flags)
    try:
        runs.calm()
        halfway, end = (time.time() + share * 60 * flags.minutes for share in (0.5, 1))
        for number in range(1, MOST_RUNS + 1):
            if runs.calm_losses and time.time() < end:  # With no loss, nothing can train here.
                runs.faulty(f"run{number}", number == 1, halfway, end)
    finally:
        print_table(runs.rows)
    return not all(row.met for row in runs.rows)


if __name__ == "__main__":
    sys.exit(int(main()))
