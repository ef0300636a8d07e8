"""What `main.py` measures. Each takes the settings of one replica, and returns plain numbers."""

import contextlib
import importlib.util
import random
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import own_runs
import peer_runs
from peer_runs import Counts, gaps

from viceroy.train.config import Config
from viceroy.train.settings import make_config

COUNTS = Counts(warm_up=3, ordinary=8, between_kills=2)
PEER_COUNTS = Counts(warm_up=2, ordinary=4, between_kills=1)  # Its steps take seconds.
SPEED_COUNTS = Counts(warm_up=4, ordinary=10)


@dataclass(frozen=True)
class Setup:
    model: str
    device: str
    seq_len: int
    replica_tokens: int  # In a step.
    replicas: int
    compile: bool
    kills: int
    peer_kills: int
    kill_every: float
    seconds: float

    def settings(self, replicas: int) -> dict[str, Any]:
        return {
            "model": self.model,
            "device": self.device,
            "compile": self.compile,
            "replicas": replicas,
            "seq_len": self.seq_len,
            "micro_batch": 1,
            "global_batch": replicas * self.replica_tokens // self.seq_len,
        }

    def config(self, replicas: int) -> Config:
        return make_config(**self.settings(replicas), steps=10**6)


def _own_and_plain(setup: Setup, workdir: Path, replicas: int) -> dict[str, float]:
    steps = SPEED_COUNTS.warm_up + SPEED_COUNTS.ordinary
    times = own_runs.plain_run(setup.settings(replicas) | {"steps": steps}, workdir, len)
    plain = peer_runs.lone_step_seconds(setup.config(replicas), workdir, SPEED_COUNTS)
    return {"own_s": statistics.median(gaps(times[SPEED_COUNTS.warm_up :])), "plain_s": plain}


def one(setup: Setup, workdir: Path) -> dict[str, float]:
    """A step of one replica, and of a plain loop."""
    return _own_and_plain(setup, workdir, 1)


def several(setup: Setup, workdir: Path) -> dict[str, float]:
    """A step of all the replicas, and of as many plain loops side by side."""
    return _own_and_plain(setup, workdir, setup.replicas)


def _titan(setup: Setup, workdir: Path, engine: str) -> dict[str, float]:
    if not importlib.util.find_spec("torchtitan"):
        raise RuntimeError("TorchTitan is not installed")
    flags = [
        *("--training.steps", SPEED_COUNTS.warm_up + SPEED_COUNTS.ordinary),
        *("--training.seq_len", setup.seq_len, "--training.local_batch_size", 1),
        *("--training.global_batch_size", setup.replica_tokens // setup.seq_len),
        *("--metrics.log_freq", 1000, "--dump_folder", workdir / "titan"),
        *(["--compile.enable"] if setup.compile else []),
    ]
    command = ["run", "--replicas", 1, "--max-restarts", 0, "--preload", "viceroy.titan"]
    path, flavor = workdir / "times", "1B" if setup.device == "gpu" else "debugmodel"
    script = [Path(__file__).with_name("titan_steps.py"), path, engine, flavor, *flags]
    with contextlib.closing(own_runs.Run(workdir, command, list(map(str, script)), {})) as run:
        run.wait_for("run_finished", 0)
    return {"step_s": statistics.median(gaps(map(float, path.read_text().split()[SPEED_COUNTS.warm_up :])))}


def titan(setup: Setup, workdir: Path) -> dict[str, float]:
    """A step of TorchTitan."""
    return _titan(setup, workdir, "plain")


def titan_ft(setup: Setup, workdir: Path) -> dict[str, float]:
    """The same with viceroy.ft."""
    return _titan(setup, workdir, "ft")


def _medians(kills: list[dict[str, float]]) -> dict[str, float]:
    return {
        "kills": len(kills),
        "rejoin_s": statistics.median(kill["rejoin_s"] for kill in kills),
        "lost_steps": statistics.median(kill["gap_s"] / kill["step_s"] - 1 for kill in kills),
    }


def kills(setup: Setup, workdir: Path) -> dict[str, float]:
    """Viceroy through kills, one at a time."""
    each, repeated = own_runs.kills(
        setup.settings(setup.replicas), workdir, setup.kills, random.Random(0), COUNTS
    )
    return _medians(each) | {"repeated": repeated}


def tls_kills(setup: Setup, workdir: Path) -> dict[str, float]:
    """Two replicas through kills, over TCP with TLS as between hosts."""
    settings = setup.settings(2) | {"steps": 12 + 9 * setup.kills}
    return own_runs.kills_over_tls(settings, workdir, setup.kills, random.Random(0), COUNTS)


def checkpoints(setup: Setup, workdir: Path) -> dict[str, Any]:
    """The training time that a checkpoint takes."""
    return own_runs.checkpoint_costs(setup.settings(1), workdir, "30s" if setup.device == "gpu" else "3s", 3)


def torchft_kills(setup: Setup, workdir: Path) -> dict[str, float]:
    """TorchFT through the same."""
    config = setup.config(setup.replicas)
    return _medians(peer_runs.torchft_kills(config, workdir, setup.peer_kills, random.Random(0), PEER_COUNTS))


def steady(setup: Setup, workdir: Path) -> dict[str, float]:
    """Viceroy's speed under kills at a fixed interval."""
    settings = setup.settings(setup.replicas)
    return own_runs.under_kills(settings, workdir, setup.kill_every, setup.seconds, random.Random(0), COUNTS)


def torchft_steady(setup: Setup, workdir: Path) -> dict[str, float]:
    """TorchFT's under the same."""
    config = setup.config(setup.replicas)
    return peer_runs.torchft_under_kills(
        config, workdir, setup.kill_every, setup.seconds, random.Random(0), PEER_COUNTS
    )


_ALL = one, titan, titan_ft, several, kills, tls_kills, checkpoints, torchft_kills, steady, torchft_steady
ALL = {each.__name__: each for each in _ALL}
