"""The two promises to users, against the real build of the release, which scripts/test-release.sh makes."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from viceroy.storage.checkpoint_files import read_model

RELEASE = Path(__file__).parents[2] / "build-release"
pytestmark = [
    pytest.mark.heavy,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not RELEASE.exists(), reason="run scripts/test-release.sh"),
]
SMALL = "seq_len = 16\nglobal_batch = 4\nmicro_batch = 2\nshape = {dim = 16, layers = 1, heads = 2}\n"
STEADY = "schedule = {decay = 'none', warmup_steps = 2}\n"
OWN_LOOP = """
import sys, torch
from viceroy import ft
class Counts(dict):
    def state_dict(self): return dict(self)
    def load_state_dict(self, state): self.update(state)
torch.manual_seed(0)
inputs, model, counts = torch.randn(64, 4), torch.nn.Linear(4, 1), Counts(steps=torch.zeros(()))
optimizer = torch.optim.AdamW(model.parameters(), 0.1)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
state = {"schedule": schedule, "counts": counts}
job = ft.Job(model, optimizer, steps=int(sys.argv[1]), global_batch=8, micro_batch=4, state=state)
for step in job.steps():
    for batch in step:
        batch.backward((model(inputs[torch.tensor(batch.samples) % 64]) - 1).square().mean())
    optimizer.step()
    schedule.step()
    counts["steps"] += 1
torch.save([model.state_dict(), dict(counts)], sys.argv[2])
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    Path("small.toml").write_text(SMALL + STEADY)


def python(*arguments, released=False):
    command = [RELEASE / ".venv/bin/python" if released else sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def viceroy(*arguments, released=False):
    return python("-m", "viceroy", *arguments, released=released)


def commits(run):
    events = map(json.loads, Path(run, "events.jsonl").read_text().splitlines())
    return {event["step"]: event for event in events if event["event"] == "commit"}


def test_the_release_is_what_runs_as_it():
    assert python("-c", "import viceroy._core as c; print(c.__file__)", released=True).startswith(
        str(RELEASE)
    )


def test_the_released_manuals_samples_run_and_its_commands_parse():
    tests = RELEASE / "tests/project/test_manual.py"
    chosen = "python_sample or commands_of_the_tutorial or every_command_parses"
    assert " passed" in python("-m", "pytest", "-q", "--rootdir", RELEASE, tests, "-k", chosen)


@pytest.mark.parametrize(
    "command",
    [
        *([name] for name in ("ping_pong", "parameter_server", "supervision_tree", "torchrun_script")),
        *([f"tensor/{name}"] for name in ("data_parallel", "tensor_parallel", "pipeline")),
        ["grpo"],
        ["-m", "viceroy", "run", "--replicas", 3, "--fault", "kill", "--fault-every", 1, "own_loop"],
        ["-m", "viceroy", "run", "--replicas", 2, "transformers_loop"],
    ],
    ids=lambda command: command[-1],
)
def test_a_released_example_runs(command):
    python(*command[:-1], RELEASE / f"examples/{command[-1]}.py")


@pytest.mark.parametrize(
    "flags", [["--procs-per-replica", 2], ["--sync", "diloco", "--sync-every", 2]], ids=["fsdp", "diloco"]
)
def test_a_released_run_on_released_tokens_goes_on_as_the_release_would_have(flags):
    words = random.Random(0)
    rows = [{"text": " ".join(words.choices(["one", "two", "drei", "四"], k=50))} for _ in range(100)]
    Path("text.jsonl").write_text("\n".join(map(json.dumps, rows)))
    viceroy("prepare", "--data", "text.jsonl", "--out", "tokens", released=True)
    flags = ["--config", "small.toml", "--data", "tokens", "--replicas", 1, "--checkpoint-every", 4, *flags]
    for out, steps in ("begun", 4), ("whole", 8):
        viceroy("train", *flags, "--device", "cpu", "--steps", steps, "--out", out, released=True)

    final = load_file("begun/model/model.safetensors")
    torch.testing.assert_close(read_model("begun/checkpoints/step-000000004"), final, rtol=0, atol=0)
    viceroy("export", "begun", "exported.safetensors")
    torch.testing.assert_close(load_file("exported.safetensors"), final, rtol=0, atol=0)
    assert "finished" in viceroy("status", "begun").lower()
    viceroy("report", "begun", "--out", "report.html")

    viceroy("train", "--out", "begun", "--resume", "--steps", 8)
    ours, theirs = commits("begun"), commits("whole")
    assert {step: ours[step]["samples"] for step in ours} == {
        step: theirs[step]["samples"] for step in theirs
    }
    weights = (load_file(f"{out}/model/model.safetensors") for out in ("begun", "whole"))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-5)


def test_a_released_checkpoint_of_a_script_resumes_with_all_its_state():
    Path("loop.py").write_text(OWN_LOOP)
    flags = ["--replicas", 1, "--checkpoint-every", 4, "--out", "run"]
    viceroy("run", *flags, "loop.py", 4, "begun.pt", released=True)
    viceroy("run", *flags, "--resume", "loop.py", 10, "resumed.pt")
    assert '"event": "restored"' in Path("run/events.jsonl").read_text()
    python("loop.py", 10, "whole.pt", released=True)
    torch.testing.assert_close(torch.load("resumed.pt"), torch.load("whole.pt"))


def test_a_released_job_file_describes_the_same_job():
    make = "job = SlurmJob({'a': 2}, 'python', gpus_per_node=3, time_limit='1:23:00'); job.dump('job.pkl')"
    python("-c", f"from viceroy.job import *; {make}", released=True)
    described = python("-c", "from viceroy.job import *; print(job_load('job.pkl').dry_run())")
    for detail in ("--nodes=2", "--gpus-per-node=3", "--time=1:23:00"):
        assert detail in described
