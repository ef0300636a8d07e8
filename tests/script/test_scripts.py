"""Users' own scripts, under `viceroy run --replicas` and under torchrun."""

import contextlib
import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import user_script
from runs import PATIENCE, command

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples/own_loop.py"


def check_weights(folder, count):
    model = user_script.make()
    optimizer = user_script.optimizer_for(model)
    for first in range(0, user_script.STEPS * user_script.BATCH, user_script.BATCH):
        optimizer.zero_grad()
        user_script.loss_of(model, range(first, first + user_script.BATCH)).backward()
        optimizer.step()
    results = [torch.load(path) for path in folder.glob("*.pt")]
    assert len(results) == count
    for weights in results:
        torch.testing.assert_close(weights, results[0], atol=0, rtol=0)
    torch.testing.assert_close(results[0], model.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_replica_of_two_ranks_is_restarted(train, tmp_path, kind):
    flags = ["--replicas", 2, "--min-replicas", 2, "--procs-per-replica", 2]
    run = train(*flags, script=[user_script.__file__, kind, tmp_path])
    run.finish()
    assert [(failure["replica"], failure["rank"]) for failure in run.all("failure")] == [(1, 0)]
    assert "replica 1 (rank 0) failed" in run.output
    check_weights(tmp_path, 4)


def final_loss_alone(script, capsys):
    """On busy cores OpenMP's threads spin for each other at every small operation, which takes minutes."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        runpy.run_path(str(script))
    finally:
        torch.set_num_threads(threads)
    return float(capsys.readouterr().out.split()[-1])


@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.heavy)])
def test_the_example_ends_alike_alone_and_through_faults(train, tmp_path, capsys, whole):
    """In short, one replica dies and then a second, so that the third must wait for one of them."""
    die = "    if job.seat.replica and not job.seat.incarnation and step.number >= 20 * job.seat.replica:\n"
    short = EXAMPLE.read_text().replace("steps=1000", "steps=80")
    (tmp_path / "short.py").write_text(short.replace("print(", f"{die}        raise KeyError\nprint("))
    script, faults = (EXAMPLE, ["--fault-every", 0.3]) if whole else (tmp_path / "short.py", [])
    run = train("--replicas", 3, "--min-replicas", 2, *faults, script=[script])
    alone = final_loss_alone(script, capsys)
    run.finish()
    assert run.all("rejoined")
    (loss,) = set(re.findall(r"Final loss: (\S+)", run.output))
    assert float(loss) == pytest.approx(alone, rel=0.02)


def test_a_script_that_always_fails_ends_the_run_with_its_traceback(train, tmp_path):
    (tmp_path / "broken.py").write_text("raise KeyError('no such setting')")
    run = train("--replicas", 2, "--max-restarts", 1, script=["broken.py"])
    run.finish(1)
    assert len(run.all("failure")) == 4
    assert 'broken.py", line 1' in run.output


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="they are not forked, so `python` needs it too")
def test_a_script_with_no_main_guard_can_have_data_loader_workers(train, tmp_path):
    loading = "print('Loaded', *torch.utils.data.DataLoader([7], None, num_workers=1, timeout=60))"
    (tmp_path / "loading.py").write_text(EXAMPLE.read_text().replace("steps=1000", "steps=2") + loading)
    run = train("--replicas", 1, "--max-restarts", 0, script=["loading.py"])
    run.finish()
    assert run.output.count("Loaded 7") == 1


def test_workers_from_a_fork_server_find_the_scripts_own_classes(train, tmp_path):
    """From Python 3.14, that is how a data loader starts them."""
    (tmp_path / "loading.py").write_text(
        """
import concurrent.futures, multiprocessing

class Seven:
    def __call__(self):
        return 7

if __name__ == "__main__":
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        print("Loaded", pool.submit(Seven()).result(60))
"""
    )
    run = train("--replicas", 1, "--max-restarts", 0, script=["loading.py"])
    run.finish()
    assert run.output.count("Loaded 7") == 1


def test_an_early_stop_ends_the_run_though_a_replica_is_restarting(train, tmp_path):
    ending = "    if (job.seat.replica, step.number) == (1, 5):\n        raise KeyError\n"
    ending += "    if step.number == 5:\n        break\nprint("
    (tmp_path / "early.py").write_text(EXAMPLE.read_text().replace("print(", ending))
    run = train("--replicas", 2, "--silence-timeout", 2, script=["early.py"])
    run.finish()
    assert [commit["step"] for commit in run.all("commit")] == [1, 2, 3, 4, 5]


def test_a_module_that_cannot_be_preloaded_is_a_usage_error(train):
    run = train("--replicas", 2, "--preload", "no_such_module", script=[EXAMPLE])
    run.finish(2)
    assert "no_such_module" in run.output


@pytest.mark.heavy
def test_torchrun_with_a_separate_lighthouse_that_is_restarted(tmp_path):
    assert command("credentials", tmp_path / "keys").returncode == 0
    with contextlib.ExitStack() as stack:

        def start(*arguments, **options):
            process = subprocess.Popen([sys.executable, "-m", *arguments], text=True, **options)
            stack.enter_context(process)
            stack.callback(process.terminate)
            return process

        def lighthouse(address):
            flags = ["--replicas", "2", "--min-replicas", "2", "--credentials", tmp_path / "keys"]
            process = start("viceroy", "lighthouse", address, *flags, stdout=-1, stderr=-1)
            return process, process.stderr.readline().split()[-1]

        first, address = lighthouse("tcp://127.0.0.1:0")
        variables = {"VICEROY_LIGHTHOUSE": address, "VICEROY_CREDENTIALS": str(tmp_path / "keys")}
        torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--max-restarts=1"]
        replicas = [
            start(*torchrun, user_script.__file__, "plain", tmp_path,
                  env=os.environ | variables | {"VICEROY_REPLICA": replica})
            for replica in "01"
        ]  # fmt: skip
        next(line for line in first.stdout if json.loads(line)["event"] == "evicted")
        first.kill()
        first.wait()
        second, _ = lighthouse(address)
        assert [replica.wait(PATIENCE) for replica in replicas] == [0, 0]
        second.terminate()
        events = [json.loads(line) for line in second.stdout]
    assert [event["step"] for event in events if event["event"] == "rebuilt"] == [3]
    assert [event["step"] for event in events if event["event"] == "commit"][-9:] == list(range(4, 13))
    check_weights(tmp_path, 2)


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_a_line_is_printed_whole_even_by_an_unbuffered_python(train, tmp_path, monkeypatch, stream):
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    (tmp_path / "talk.py").write_text(
        f"import os\nfrom sys import {stream} as out\n"
        "print('one', end=' ', file=out)\nos.write(out.fileno(), b'other\\n')\nprint('line', file=out)"
    )
    run = train("--replicas", 1, script=["talk.py"])
    run.finish()
    lines = run.output.splitlines()  # Notices and torch's warnings may come between.
    assert [line for line in lines if line in ("other", "one line")] == ["other", "one line"]


def test_commits_that_another_library_decides_are_logged_once_and_renew_the_budget(train, tmp_path):
    (tmp_path / "foreign.py").write_text("""
import pathlib, time
from viceroy import ft
life = ft.launcher.seat.incarnation
ft.launcher.on_join()
for number in (life, life + 1, life + 1):
    ft.launcher.on_commit({"step": number, "round": number, "replicas": [0], "incarnations": [life]})
log = pathlib.Path("run/events.jsonl")
# The budget has been renewed by the time that `rejoined` is logged.
while f'"round": {life + 1}' not in log.read_text() or log.read_text().count('"rejoined"') < life:
    time.sleep(0.01)
assert life == 3
""")
    run = train("--replicas", 1, "--max-restarts", 1, script=["foreign.py"])
    run.finish()
    assert [commit["step"] for commit in run.all("commit")] == [1, 2, 3, 4]
    assert [event["step"] for event in run.all("rejoined")] == [2, 3, 4]
