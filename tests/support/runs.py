"""Drives `viceroy train` from outside, as a user would, and checks its log against plain PyTorch."""

import contextlib
import itertools
import json
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from viceroy._base import linux
from viceroy.train.data import Samples, prepare
from viceroy.train.model import build_model
from viceroy.train.models.passes import build_optimizer, next_token_loss
from viceroy.train.settings import make_config

PATIENCE = 180
needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
DEVICES = ["cpu", pytest.param("gpu", marks=needs_gpu)]


def command(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "viceroy", *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        check=False,
    )


def torchrun_environment():
    """This environment, for ranks that Viceroy does not start. `gloo_exit` says what they need."""
    path = [str(Path(__file__).with_name("gloo_exit")), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path))}


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def descendants_of(root):
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            parents[int(stat.parent.name)] = parent_of(stat.parent.name)
    found = [root]
    for pid in found:
        found += [child for child, parent in parents.items() if parent == pid]
    return found[1:]


class Run:
    def __init__(
        self, folder, *flags, toml=None, out="run", before=(), earlier=None, script=None, patience=PATIENCE
    ):
        """With `earlier`, only the events after that run's are read."""
        self.out = folder / out
        self.events = []
        self._patience = patience
        self._deadline = time.monotonic() + patience
        self._seen = 0
        self._read = (self.out / "events.jsonl").stat().st_size if earlier else 0
        self._output = folder / f"{self.out.name}.txt"
        command = [
            *before,
            sys.executable,
            "-m",
            "viceroy",
            "run" if script else "train",
            "--out",
            self.out,
            *map(str, flags),
        ]
        if script:
            command += map(str, script)
        elif "--device" not in flags:
            command += ["--device", "cpu"]
        if toml:
            (folder / f"{self.out.name}.toml").write_text(toml)
            command += ["--config", folder / f"{self.out.name}.toml"]
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                command, stdout=output, stderr=output, cwd=folder, start_new_session=True
            )

    @property
    def output(self):
        return self._output.read_text()

    def extend_patience(self):
        self._deadline = time.monotonic() + self._patience

    def _refresh(self):
        with contextlib.suppress(FileNotFoundError), (self.out / "events.jsonl").open("rb") as log:
            log.seek(self._read)
            lines = log.read().split(b"\n")[:-1]
            self._read += sum(map(len, lines)) + len(lines)
            self.events += [json.loads(line) for line in lines if line.endswith(b"}")]

    def follow(self):
        """Yields each event that has not been yielded yet, until the run ends."""
        while True:
            ended = self.process.poll() is not None
            self._refresh()
            while self._seen < len(self.events):
                self._seen += 1
                yield self.events[self._seen - 1]
            if ended:
                return
            assert time.monotonic() < self._deadline, self.output
            time.sleep(0.005)

    def wait_for(self, kind, condition=lambda event: True):
        found = next((e for e in self.follow() if e["event"] == kind and condition(e)), None)
        assert found, f"no such {kind} event\n{self.output}"
        return found

    def wait_until(self, condition):
        """For what no event shows, or a run that has outlived its command."""
        while self._refresh() or not condition():
            assert time.monotonic() < self._deadline, self.output
            time.sleep(0.02)

    def wait_for_all_replicas(self):
        return self.wait_for("commit", lambda event: len(event["replicas"]) == self.config.replicas)

    def finish(self, status=0):
        assert self.process.wait(self._patience) == status, self.output
        self._refresh()

    def all(self, kind):
        return [event for event in self.events if event["event"] == kind]

    def pid(self, role, **fields):
        """That of the newest such process."""
        wanted = {"role": role, **fields}.items()
        return [event["pid"] for event in self.all("proc_started") if wanted <= event.items()][-1]

    @property
    def config(self):
        return make_config(**self.all("run_started")[0]["config"])

    def descendants(self):
        return descendants_of(self.process.pid)

    def weights(self):
        return load_file(self.out / "model/model.safetensors")

    def close(self):
        """With two interrupts, since the trainers of a killed controller would stay to save."""
        for seconds in (0.1, 2):
            self.process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(seconds)
        self.process.kill()
        self.process.wait()


@contextlib.contextmanager
def all_end(pids, seconds=20):
    handles = {pid: linux.pidfd_open(pid) for pid in pids}
    yield
    left = [pid for pid, handle in handles.items() if not select.select([handle], [], [], seconds)[0]]
    for handle in handles.values():
        os.close(handle)
    assert not left


def kill(pid):
    os.kill(pid, signal.SIGKILL)


def check_ledger(run, corpus=None):
    """Every step is committed once and every sample used once, and all replicas end alike.

    Give the `corpus` if not all of its tokens are trained.
    """
    config, commits = run.config, run.all("commit")
    every = config.steps_in_round
    assert [commit["step"] for commit in commits] == [*range(every, config.steps, every), config.steps]
    assert sorted(commit["epoch"] for commit in commits) == [commit["epoch"] for commit in commits]
    ranges = sorted(tuple(pair) for commit in commits for pair in commit["samples"])
    assert all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(ranges))
    for commit in commits:
        counts = [
            corpus.trained_tokens(a, b) if corpus else config.seq_len * (b - a) for a, b in commit["samples"]
        ]
        assert commit["tokens"] == sum(counts)
        if config.sync == "step":
            end = commit["step"] * config.global_batch
            assert commit["samples"] == [[end - config.global_batch, end]]
    (finished,) = run.all("run_finished")
    assert finished["step"] == config.steps
    assert len(finished["digests"]) == len(
        {e["replica"] for e in run.all("proc_started") if e["role"] == "replica"}
    ) - len(run.all("retired") + run.all("left"))
    assert len(set(finished["digests"].values())) == 1


def rows_of(samples):
    """Samples of plain text, as [rows, seq_len + 1]."""
    assert samples.positions is None
    assert torch.equal(samples.inputs[:, 1:], samples.targets[:, :-1])
    return torch.cat([samples.inputs, samples.targets[:, -1:]], 1)


def check_against_plain_loop(run, steps, tolerance=1e-4):
    """One process, whole batches, and none of Viceroy's machinery."""
    config = run.config
    corpus = prepare(config)
    model = build_model(config.shape, config.seed, "cpu")
    optimizer = build_optimizer(model, config)
    for commit in run.all("commit")[:steps]:
        samples = Samples.of_tokens(
            torch.cat([torch.as_tensor(corpus.samples(*pair)) for pair in commit["samples"]])
        )
        optimizer.zero_grad()
        loss = next_token_loss(model, samples)
        assert abs(loss.item() - commit["loss"]) < tolerance, f"step {commit['step']}"
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.optimizer.clip_norm)
        for group in optimizer.param_groups:
            group["lr"] = config.optimizer.lr * config.lr_factor(commit["step"] - 1)
        optimizer.step()
    if steps >= config.steps:
        torch.testing.assert_close(run.weights(), model.state_dict(), atol=30 * tolerance, rtol=0)
