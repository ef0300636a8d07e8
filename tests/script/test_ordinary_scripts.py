"""Under `viceroy run --replicas` a script has its signals, and does not train unrelated copies."""

import os
import pickle
import signal
import subprocess
import sys

import pytest
import torch
from runs import PATIENCE, command

pytestmark = pytest.mark.slow

HANDLING = """
import os, signal, time, torch
from viceroy import ft

replica = int(os.environ["VICEROY_REPLICA"])
assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
for number in [signal.SIGUSR1, signal.SIGTERM][: 1 if replica == 1 else 2]:
    signal.signal(number, lambda number, _: os.write(1, f"{replica} got {number}\\n".encode()))
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.NAdam(model.parameters())
model(torch.ones(1)).backward()
optimizer.step()
job = ft.Job(model, optimizer, steps=10**6, global_batch=3, micro_batch=1)
for step in job.steps():
    for batch in step:
        time.sleep(0.01)
        batch.backward(model(torch.ones(1)).square().mean())
    optimizer.step()
"""
STOCK = """
import torch  # There is no viceroy.ft.Job here.
optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 0.1)
while True:
    try:
        optimizer.step()
        print("stepped")
    except Exception:
        __import__("time").sleep(600)
"""


def test_handlers_run_and_replicas_still_leave_at_a_commit(train, tmp_path):
    (tmp_path / "handling.py").write_text(HANDLING)
    run = train("--replicas", 3, "--min-replicas", 1, script=["handling.py"])
    run.wait_for("commit", lambda event: len(event["replicas"]) == 3)
    for number in (signal.SIGUSR1, signal.SIGTERM):
        os.kill(run.pid("trainer", replica=0), number)
        run.wait_until(lambda number=number: f"0 got {number}\n" in run.output)
    os.kill(run.pid("trainer", replica=1), signal.SIGTERM)
    assert run.wait_for("left")["replica"] == 1
    assert command("scale", run.out, 1).returncode == 0
    assert run.wait_for("left")["replica"] == 2
    run.wait_for("commit", lambda event: event["replicas"] == [0])
    assert not run.all("failure")
    assert "2 got" not in run.output


def test_a_script_with_no_job_is_stopped_at_once(train, tmp_path):
    (tmp_path / "stock.py").write_text(STOCK)
    run = train("--replicas", 2, script=["stock.py"])
    run.finish(1)
    assert "Put the loop in an ft.Job" in run.all("run_failed")[0]["cause"]
    assert 1 <= run.output.count("stepped\n") <= 2
    assert {failure["incarnation"] for failure in run.all("failure")} == {0}


def test_which_steps_count_as_training_with_no_job(tmp_path):
    makes_job = "def join():\n    from viceroy import ft\n    ft.launcher.on_join()\n    return ft.Job\n"
    cases = {
        "stock": ("step(500)", "2"),
        "only_imports": ("from viceroy import ft\nstep(500)", "2"),
        "no_steps": ("", "-"),
        "one_step": ("step(1)", "1"),
        "warm_up_and_steps_after_the_job": (makes_job + "step(500); join(); step(500)", "-"),
        "job_never_made": (makes_job + "step(500); raise SystemExit", "500"),
        "job_had_ended": (makes_job + "import viceroy.ft\nstep(1); raise viceroy.ft.Stopped(False)", "-"),
        "late_job": ("step(100); import other; other.join(); step(500)", "-"),
        "late_job_never_made": ("step(500)", "128"),
        "real_torchft": (
            "from torchft.manager import Manager\nkept = Manager(); step(2); del kept; step(9)",
            "-",
        ),
        "real_torchft_unused": ("import torchft.manager\nstep(500)", "2"),
    }
    for name, (text, _) in cases.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "main.py").write_text(text)
        if name.startswith("late"):
            (tmp_path / name / "other.py").write_text(makes_job)
        if name.startswith("real"):
            (tmp_path / name / "torchft").mkdir()
            (tmp_path / name / "torchft/manager.py").write_text("class Manager: pass")
    driver = """
import builtins, contextlib, os, sys, torch
from viceroy.spmd import run_as_main
from viceroy.script import jobless, sources

optimizer, steps = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 0.1), 0

def step(count):
    global steps
    for _ in range(count):
        steps += 1
        optimizer.step()

def end(verdict):
    print(verdict, flush=True)
    os._exit(0)

builtins.step = step
sys.path[:] = [entry for entry in sys.path if entry]
for name in sys.argv[1:]:
    if os.fork() == 0:
        os.chdir(name)
        launched = sources.Sources.read(["main.py"])
        with contextlib.suppress(SystemExit), jobless.watching(launched, lambda: end(steps)):
            run_as_main(["main.py"])
        end("-")
    os.wait()
"""
    output = subprocess.check_output(
        [sys.executable, "-c", driver, *cases], cwd=tmp_path, text=True, timeout=PATIENCE
    )
    assert dict(zip(cases, output.split(), strict=True)) == {name: at for name, (_, at) in cases.items()}


def test_torchs_constants_that_a_script_pickles_load_elsewhere(tmp_path):
    (tmp_path / "main.py").write_text("import pickle, torch; print(pickle.dumps(torch.channels_last).hex())")
    driver = "from viceroy.spmd import run_as_main; run_as_main(['main.py'])"
    output = subprocess.check_output(
        [sys.executable, "-c", driver], cwd=tmp_path, text=True, timeout=PATIENCE
    )
    assert pickle.loads(bytes.fromhex(output)) is torch.channels_last
