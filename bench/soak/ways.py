"""The three ways of training that the soak takes through its faults."""

import contextlib
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from runs import Run

from viceroy.storage.checkpoint_files import read_model

SCRIPT = Path(__file__).with_name("stock_trainer.py")
SETTINGS = """exact = true
seq_len = 16
micro_batch = 4
global_batch = 12
shape = {dim = 128, layers = 1, hidden_dim = 1024}
schedule = {decay = "none", warmup_steps = 20}
"""
OF_A_PROCESS = ("kill", "segfault", "exit", "exception", "freeze", "oom", "comm-abort", "partition", "slow")


def same_bits(ours: dict[str, torch.Tensor], theirs: dict[str, torch.Tensor]) -> bool:
    return ours.keys() == theirs.keys() and all(ours[name].equal(theirs[name]) for name in ours)


@dataclass(frozen=True)
class Way:
    """One of `viceroy train`."""

    title: str
    hosts: int  # One is a spare.
    replicas: int
    ranks: int
    megabits: int
    state_bytes: float
    kinds: tuple[str, ...]  # For `--fault`.
    last_kinds: tuple[str, ...] = ()  # These may cost a replica its host, so each comes once, at the end.

    @property
    def state_seconds(self) -> float:
        """What the state takes to cross a link that is otherwise idle."""
        return 8 * self.state_bytes / (1e6 * self.megabits)

    def options(self, folder: Path) -> tuple[list[object], dict[str, Any]]:
        """The flags, and the options of `Run`."""
        flags = ["--replicas", self.replicas, "--procs-per-replica", self.ranks, "--steps", 10**7]
        return [*flags, "--hosts-per-replica", (self.hosts - 1) // self.replicas], {"toml": SETTINGS}

    def finish(self, run: Run, folder: Path, elsewhere: Path) -> tuple[int, bool]:
        """Ends the run. Returns its last step, and whether a run with no fault has the same bits there."""
        (run.out / "stop").touch()
        run.finish(130)
        last = run.all("checkpoint")[-1]
        flags = ["--replicas", 1, "--procs-per-replica", self.ranks, "--steps", last["step"]]
        calm = Run(elsewhere, *flags, "--snapshots", "off", toml=SETTINGS, patience=3600)
        with contextlib.closing(calm):
            calm.finish()
        return last["step"], same_bits(read_model(last["path"]), calm.weights())


class StockScript(Way):
    def options(self, folder: Path) -> tuple[list[object], dict[str, Any]]:
        (folder / "last-step").write_text(f"{10**6:7}")
        return ["--nnodes", self.ranks, "--nproc-per-node", 1], {"script": [SCRIPT]}

    def finish(self, run: Run, folder: Path, elsewhere: Path) -> tuple[int, bool]:
        step = max(commit["step"] for commit in run.all("commit")) + 100
        with (folder / "last-step").open("r+") as file:  # The ranks must never find it empty.
            file.write(f"{step:7}")
        run.finish()
        (elsewhere / "last-step").write_text(str(step))
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command = [*torchrun, f"--nproc-per-node={self.ranks}", SCRIPT]
        subprocess.run(command, cwd=elsewhere, check=True, capture_output=True, timeout=3600)
        return step, same_bits(*(torch.load(each / "weights.pt") for each in (folder, elsewhere)))


WAYS = {
    "continue": Way(
        "Three replicas of two ranks",
        *(4, 3, 2, 50, 6e6),
        (*OF_A_PROCESS, "nan", "corrupt", "flip-sum"),
        # A flipped activation, and a bad chip that a kill mends, are found only by chance.
        ("hang", "flip-gradient"),
    ),
    "restore": Way("One replica on four hosts", 5, 1, 4, 200, 6e6, (*OF_A_PROCESS, "corrupt"), ("hang",)),
    "trainer": StockScript("Trainer on two hosts", 3, 1, 2, 100, 14e6, OF_A_PROCESS, ("hang",)),
}
