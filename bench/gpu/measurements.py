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
from own_runs import over_tcp
from peer_runs import Counts, gaps

from viceroy.train.config import Config
from viceroy.train.settings import make_config

COUNTS = Counts(warm_up=3, ordinary=4, between_kills=2)
PEER_COUNTS = Counts(warm_up=1, ordinary=4, between_kills=1)  # Its steps take seconds.
SPEED_COUNTS = Counts(warm_up=4, ordinary=16)


@dataclass(frozen=True)
class Setup:
    model: str
    device: str
    seq_len: int
    micro_batch: int
    replica_tokens: int  # In a step of a run with faults.
    step_tokens: int  # The same in one with none.
    replicas: int
    compile: bool
    kills: int
    peer_kills: int
    kill_every: float
    seconds: float

    def settings(self, replicas: int, tokens: int = 0) -> dict[str, Any]:
        return {
            "model": self.model,
            "device": self.device,
            "compile": self.compile,
            "replicas": replicas,
            "seq_len": self.seq_len,
            "micro_batch": self.micro_batch,
            "global_batch": replicas * (tokens or self.replica_tokens) // self.seq_len,
        }

    def config(self, replicas: int, tokens: int = 0) -> Config:
        return make_config(**self.settings(replicas, tokens), steps=10**6)


def _own_and_plain(setup: Setup, workdir: Path, replicas: int) -> dict[str, float]:
    """Ours is a mean, since a median would leave out a cost that only some steps have."""
    with own_runs.train(setup.settings(replicas, setup.step_tokens) | {"steps": 10**6}, workdir) as run:
        own = statistics.mean(run.usual_steps(SPEED_COUNTS))
    plain = peer_runs.lone_step_seconds(setup.config(replicas, setup.step_tokens), workdir, SPEED_COUNTS)
    return {"own_s": own, "plain_s": plain}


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
        *("--training.seq_len", setup.seq_len, "--training.local_batch_size", setup.micro_batch),
        *("--training.global_batch_size", setup.step_tokens // setup.seq_len),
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


def _by_figure(kills: list[dict[str, float]]) -> dict[str, Any]:
    return {name: [kill[name] for kill in kills] for name in kills[0]}


def _kills(setup: Setup, workdir: Path, settings: dict[str, Any]) -> dict[str, Any]:
    counts = COUNTS._replace(pinning_seconds=9 if setup.device == "gpu" else 0)
    each, repeated = own_runs.kills(settings, workdir, setup.kills, random.Random(0), counts)
    return _by_figure(each) | {"repeated": repeated}


def kills(setup: Setup, workdir: Path) -> dict[str, Any]:
    """Viceroy through kills, one at a time, over GPU IPC."""
    return _kills(setup, workdir, setup.settings(setup.replicas))


def tls_kills(setup: Setup, workdir: Path) -> dict[str, Any]:
    """The same with two replicas over TLS, as between hosts."""
    with over_tcp():
        return _kills(setup, workdir, setup.settings(2))


def tcp_kills(setup: Setup, workdir: Path) -> dict[str, Any]:
    """The same over plain TCP."""
    with over_tcp():
        return _kills(setup, workdir, setup.settings(2) | {"bulk": "plain"})


def torchft_kills(setup: Setup, workdir: Path) -> dict[str, Any]:
    """The same with TorchFT."""
    each = peer_runs.torchft_kills(setup.config(2), workdir, setup.peer_kills, random.Random(0), PEER_COUNTS)
    return _by_figure(each)


def checkpoints(setup: Setup, workdir: Path) -> dict[str, Any]:
    """The training time that a checkpoint takes."""
    return own_runs.checkpoint_costs(setup.settings(1), workdir, "30s" if setup.device == "gpu" else "3s", 3)


def _steady(setup: Setup, workdir: Path, settings: dict[str, Any]) -> dict[str, float]:
    return own_runs.under_kills(settings, workdir, setup.kill_every, setup.seconds, random.Random(0), COUNTS)


def steady(setup: Setup, workdir: Path) -> dict[str, float]:
    """Viceroy's speed under kills at a fixed interval, over GPU IPC."""
    return _steady(setup, workdir, setup.settings(setup.replicas))


def tcp_steady(setup: Setup, workdir: Path) -> dict[str, float]:
    """The same with two replicas over plain TCP."""
    with over_tcp():
        return _steady(setup, workdir, setup.settings(2) | {"bulk": "plain"})


def torchft_steady(setup: Setup, workdir: Path) -> dict[str, float]:
    """The same with TorchFT."""
    return peer_runs.torchft_under_kills(
        setup.config(2), workdir, setup.kill_every, setup.seconds, random.Random(0), PEER_COUNTS
    )


_ALL = (
    *(one, titan, titan_ft, several),
    *(kills, tls_kills, tcp_kills, torchft_kills),
    *(checkpoints, steady, tcp_steady, torchft_steady),
)
ALL = {each.__name__: each for each in _ALL}
