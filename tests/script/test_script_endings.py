"""What comes after a script's loop runs on every replica, with the job's result."""

import signal

import pytest
import torch
from runs import kill

# Replica 0 dies once at `die`, a job's number and a step, or after that loop with step 0. Its successor waits
# until replica 1 has run the whole script, if `late` is set.
SCRIPT = """
import atexit, contextlib, os, signal, threading, time
from pathlib import Path
import torch
from viceroy import ft

replica, settings = os.environ.get("VICEROY_REPLICA", "alone"), {settings}

def die_at(place):
    if replica == "0" and place == settings.get("die") and not Path("died").exists():
        Path("died").touch()
        os.kill(os.getpid(), signal.SIGKILL)

while replica == "0" and settings.get("late") and Path("died").exists() and not Path("1.pt").exists():
    time.sleep(0.02)
torch.manual_seed(0)
inputs, model, results = torch.randn(64, 4), torch.nn.Linear(4, 1), []
for number in range(settings.get("jobs", 1)):
    optimizer = torch.optim.AdamW(model.parameters(), 0.05, eps=1e-4)
    job = ft.Job(model, optimizer, steps=settings.get("steps", 12), global_batch=4 << number, micro_batch=2)
    with job if settings.get("with") else contextlib.nullcontext():
        for step in job.steps():
            for batch in step:
                die_at((number, step.number))
                batch.backward((model(inputs[torch.tensor(batch.samples) % 64]) - 1).square().mean())
            optimizer.step()
            while (number, step.number) == settings.get("hold") and Path("hold").exists():
                time.sleep(0.02)
            if step.number == settings.get("break"):
                break
    die_at((number, 0))
    results.append((job.commit["step"], model.weight.detach().clone()))
    if settings.get("changes"):
        model.weight.data.mul_(0.5)
if replica == settings.get("fails"):
    raise OSError("no such folder")
if replica == "alone":
    torch.save(results, "alone.pt")
else:
    threading.Timer(0.1, torch.save, [results, f"{{replica}}.tmp"]).start()
    atexit.register(os.rename, f"{{replica}}.tmp", f"{{replica}}.pt")
"""


def heavy(*values):
    return pytest.param(*values, marks=pytest.mark.heavy)


@pytest.fixture
def launch(train, tmp_path):
    def launch(settings, *flags, **options):
        (tmp_path / "loop.py").write_text(SCRIPT.format(settings=settings))
        return train("--replicas", 2, *flags, script=["loop.py"], **options)

    return launch


def check_results(folder, monkeypatch):
    monkeypatch.chdir(folder)
    exec((folder / "loop.py").read_text(), {})
    for replica in (0, 1):
        torch.testing.assert_close(torch.load(f"{replica}.pt"), torch.load("alone.pt"), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("settings", "flags"),
    [
        ({"die": (0, 10), "late": True, "changes": True}, ()),
        heavy({"die": (0, 10), "late": True, "with": True}, ("--checkpoint-every", "off")),
        ({"die": (0, 0), "late": True, "with": True, "changes": True}, ()),
        heavy({"die": (0, 6), "late": True, "break": 8}, ()),
        heavy(
            {"jobs": 3, "die": (2, 5), "changes": True}, ("--keep-checkpoints", 1, "--checkpoint-every", 4)
        ),
        ({"jobs": 2, "die": (1, 3), "with": True, "break": 8, "changes": True}, ()),
    ],
    ids=str,
)
def test_a_replica_that_dies_runs_the_rest_of_its_script_with_each_jobs_result(
    launch, tmp_path, monkeypatch, settings, flags
):
    run = launch(settings, *flags)
    run.finish()
    steps = settings.get("jobs", 1) * settings.get("break", 12)
    assert [commit["step"] for commit in run.all("commit")] == list(range(1, steps + 1))
    assert [event["replica"] for event in run.all("failure")] == [0]
    check_results(tmp_path, monkeypatch)


@pytest.mark.parametrize("fault", ["trainers", heavy("lighthouse"), "stop"])
def test_a_second_job_goes_on_after(launch, tmp_path, monkeypatch, fault):
    (hold := tmp_path / "hold").touch()
    settings = {"jobs": 2, "hold": (1, 3), "changes": True, "steps": 60}
    run = launch(settings)
    run.wait_for("commit", lambda event: event["step"] == 63)
    if fault == "stop":
        run.process.send_signal(signal.SIGINT)
        run.wait_for("stopping")
    else:
        roles = [{"role": "trainer", "replica": each} for each in (0, 1)]
        for role in roles if fault == "trainers" else [{"role": "lighthouse"}]:
            kill(run.pid(**role))
    hold.unlink()
    if fault == "stop":
        run.finish(130)
        run = launch(settings, "--resume", earlier=run)
    run.finish()
    assert run.all("commit")[-1]["step"] == 120
    assert [event["step"] < 60 for event in run.all("restored")] == [False] * (fault != "lighthouse")
    check_results(tmp_path, monkeypatch)


def test_a_run_whose_replica_cannot_get_its_jobs_result_fails(launch):
    run = launch({"die": (0, 0), "late": True, "with": True}, "--checkpoint-every", "off")
    run.finish(1)
    assert "Leave checkpoints on" in run.all("run_failed")[0]["cause"]


def test_replicas_that_differ_after_a_break_leave_no_checkpoint_of_that_step(train, tmp_path):
    own = "optimizer.step(); model.weight.data[0, 0] += (replica == '0' and step.number == 5)"
    script = SCRIPT.format(settings={"break": 5, "with": True}).replace("optimizer.step()", own)
    (tmp_path / "loop.py").write_text(script)
    run = train("--replicas", 2, script=["loop.py"])
    run.finish(1)
    assert "After step 5, weight differs" in run.all("run_failed")[0]["cause"]
    assert [path.name[:9] for path in run.out.glob("checkpoints/*step-000000005*")] == ["abandoned"]


@pytest.mark.parametrize("step", [heavy(3), 12])
def test_a_script_that_parts_its_replicas_fails_the_run_with_the_tensors_name(train, tmp_path, step):
    own = f"optimizer.step(); model.weight.data += (replica == '1' and step.number == {step})"
    (tmp_path / "loop.py").write_text(SCRIPT.format(settings={}).replace("optimizer.step()", own))
    run = train("--replicas", 2, script=["loop.py"])
    run.finish(1)
    assert "weight differs between replicas" in run.all("run_failed")[0]["cause"]
    assert not run.all("suspended")
