"""Whole runs that go on from their hosts' memory, and from parity. The simulation has the rare orders."""

import os
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch
from restores import FOUR_HOSTS, history, snapshot_files, through_mixed_faults, tiers
from runs import DEVICES, all_end, check_against_plain_loop, command, kill, needs_gpu, parent_of

from viceroy.storage.checkpoint_files import read_model
from viceroy.storage.checkpoint_store import published

SCRIPT = Path(__file__).with_name("lone_script.py")
ALONE = ["--replicas", 1, "--global-batch", 4, "--micro-batch", 4, "--steps", 10**6]


def after_more_steps(run, steps=3):
    for _ in range(steps):
        commit = run.wait_for("commit")
    return commit


def stop_and_check(run):
    """The last commit of each step must have the loss that a plain loop has there."""
    run.process.send_signal(signal.SIGINT)
    run.finish(130)
    assert history(run) == list(range(1, run.all("checkpoint")[-1]["step"] + 1))
    commits = {commit["step"]: commit for commit in run.all("commit")}
    run.events = [*run.all("run_started"), *(commits[step] for step in history(run))]
    check_against_plain_loop(run, 60, tolerance=2e-3 if run.config.device == "gpu" else 1e-4)


def run_script(train, folder, kind, *faults, flags=(), status=0):
    folder.mkdir()
    ranks = 2 if kind == "ddp" else 1
    flags = ["--replicas", 1, "--procs-per-replica", ranks, *flags]
    run = train(*flags, script=[SCRIPT, kind, folder, *faults], out=f"{folder.name}-run")
    run.finish(status)
    return run


@pytest.mark.parametrize("device", DEVICES)
def test_one_replica_goes_on_from_memory(train, device):
    run = train(*ALONE, "--procs-per-replica", 2, "--device", device, "--checkpoint-every", "off")
    run.wait_for("commit")
    kill(run.pid("trainer", rank=1))
    assert run.wait_for("restored")["tier"] == "memory"
    run.wait_for("caught_up")

    # The trainers give their files to the holder's successor.
    kill(run.pid("snapshots"))
    holder = run.wait_for("proc_started", lambda event: event["role"] == "snapshots")["pid"]
    run.wait_until(lambda: len(snapshot_files(holder)) == 4)
    after_more_steps(run)
    kill(run.pid("trainer", rank=0))
    assert run.wait_for("restored")["tier"] == "memory"
    run.wait_for("caught_up")

    # A stop while nobody holds the state still saves it.
    kill(run.pid("trainer", rank=0))
    run.wait_for("failure")
    with all_end([holder]):
        stop_and_check(run)
    assert "going on from the snapshot of step" in run.output


@pytest.mark.parametrize("device", [pytest.param("gpu", marks=needs_gpu)])
def test_a_device_error_and_a_full_card_are_restored_from_memory(train, device):
    faults = ["--fault", "gpu-error,oom", "--fault-every", 1]
    run = train(*ALONE, "--device", device, "--checkpoint-every", "off", *faults)
    for symptom in (
        "device-side assert|CUBLAS_STATUS",
        "out of memory",
    ):  # cuBLAS may be the first to notice.
        assert re.search(symptom, run.wait_for("failure")["cause"])
        assert run.wait_for("restored")["tier"] == "memory"
    stop_and_check(run)


def test_a_fault_that_repeats_ends_the_run_with_its_traceback_and_a_checkpoint(train, tmp_path):
    flags = ["--max-restarts", 1, "--checkpoint-every", "off"]
    run = run_script(train, tmp_path / "bug", "ddp", "9=always", flags=flags, status=1)
    cause = run.all("run_failed")[0]["cause"]
    assert "ArithmeticError: the loop has a bug" in cause
    assert "lone_script.py" in cause
    saved = run.all("checkpoint")[-1]
    assert saved["step"] == 8
    assert read_model(saved["path"])


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["plain", "ddp", "touching", "diloco"])
def test_a_script_ends_with_the_bits_of_a_run_with_no_fault(train, tmp_path, kind):
    flags = ["--checkpoint-every", 6]
    run = run_script(train, tmp_path / "faults", kind, "1=kill", "4=raise", "11=kill", flags=flags)
    calm = run_script(train, tmp_path / "calm", kind, flags=[*flags, "--snapshots", "off"])
    assert set(tiers(run)) == {"memory"}
    torch.testing.assert_close(
        *(torch.load(tmp_path / name / "0-0.pt") for name in ("faults", "calm")), rtol=0, atol=0
    )
    # The one was written from a snapshot, whose shared tensors lie on different ranks.
    paths = [next(e["path"] for e in each.all("checkpoint") if e["step"] == 6) for each in (run, calm)]
    torch.testing.assert_close(*map(read_model, paths), rtol=0, atol=0)


@pytest.mark.heavy
def test_all_replicas_at_once_with_tensor_parallelism(train):
    run = train("--replicas", 2, "--procs-per-replica", 2, "--tensor-parallel", 2, "--global-batch", 8,
                "--micro-batch", 4, "--steps", 10**6, "--checkpoint-every", "off")  # fmt: skip
    run.wait_for("commit", lambda event: event["step"] > 5 and len(event["replicas"]) == 2)
    for replica in (0, 1):
        kill(run.pid("trainer", replica=replica))
    assert run.wait_for("restored")["tier"] == "memory"
    run.wait_for_all_replicas()
    stop_and_check(run)


@pytest.mark.heavy
def test_a_freeze_a_hang_and_damage(train):
    run = train(*ALONE, "--silence-timeout", 3, "--checkpoint-every", 5)
    run.wait_for("checkpoint")
    os.kill(run.pid("trainer"), signal.SIGSTOP)
    assert run.wait_for("restored")["tier"] in ("memory", "disk")
    run.wait_for("caught_up")
    run.wait_for("checkpoint")

    os.kill(run.pid("trainer"), signal.SIGSTOP)
    for file in snapshot_files(run.pid("snapshots")):
        with file.open("r+b") as memory:
            memory.seek(5000)
            memory.write(b"damage")
    kill(run.pid("trainer"))
    restored = run.wait_for("restored")
    assert restored["tier"] == "disk"
    assert "checksums" in restored["cause"]
    after_more_steps(run)
    stop_and_check(run)

    hung = train(*ALONE, "--silence-timeout", 3, "--fault", "hang", "--fault-every", 1, out="hung")
    assert "held up a step" in hung.wait_for("failure")["cause"]
    assert hung.wait_for("restored")["tier"] == "memory"


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_a_lost_host_is_rebuilt_and_two_go_to_the_disk(train, monkeypatch):
    monkeypatch.setenv("VICEROY_TRANSPORT", "tcp")
    run = train(*ALONE, *FOUR_HOSTS, "--fault", "host", "--fault-every", 10**6, patience=500)
    run.wait_for("checkpoint")
    after_more_steps(run, 10)
    kill(parent_of(run.pid("trainer", rank=0)))
    assert run.wait_for("restored")["tier"] == "parity"
    assert [event["rank"] for event in run.all("snapshot_rebuilt")] == [0]
    after_more_steps(run, 10)
    for agent in [parent_of(run.pid("trainer", rank=rank)) for rank in (1, 3)]:
        kill(agent)
    restored = run.wait_for("restored")
    assert restored["tier"] == "disk"
    assert "ranks 1, 3" in restored["cause"]
    after_more_steps(run)
    stop_and_check(run)


@pytest.mark.heavy
def test_snapshots_outlive_the_lighthouse_while_the_log_lags(train):
    run = train(*ALONE, "--checkpoint-every", 20)
    after_more_steps(run)

    def saved():
        return max((int(path.name[5:]) for path in published(run.out / "checkpoints")), default=0)

    controller, victims = run.pid("controller"), [run.pid("lighthouse"), run.pid("trainer")]
    os.kill(controller, signal.SIGSTOP)
    try:
        unlogged = saved() + 40
        run.wait_until(lambda: saved() >= unlogged)
        for pid in victims:
            os.kill(pid, signal.SIGKILL)
    finally:
        os.kill(controller, signal.SIGCONT)
    restored = run.wait_for("restored")
    assert restored["tier"] == "memory"
    assert [commit["step"] for commit in run.all("commit")][: restored["step"]] == list(
        range(1, restored["step"] + 1)
    )
    assert restored["step"] >= unlogged
    run.wait_for("caught_up")
    stop_and_check(run)


@pytest.mark.heavy
def test_snapshots_outlive_a_detached_runs_manager(train):
    run = train(*ALONE, "--detach", "--checkpoint-every", "off")
    try:
        run.wait_until(lambda: len(run.all("commit")) > 3)
        kill(run.pid("controller"))
        run.wait_until(lambda: run.all("adopted"))
        kill(run.pid("trainer"))
        run.wait_until(lambda: run.all("caught_up"))
        assert tiers(run) == {"memory": 1}
        assert [event["role"] for event in run.all("proc_started")].count("snapshots") == 1
    finally:
        with all_end([run.pid("snapshots")]):
            command("stop", run.out)


@pytest.mark.heavy
@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("unshare"), reason="needs root, to mount")
def test_a_small_dev_shm_is_enough(train):
    mount = 'mount -t tmpfs -o size=1m none /dev/shm && exec "$@"'
    run = train(
        *ALONE, "--fault", "kill", "--fault-every", 1, before=["unshare", "-m", "sh", "-c", mount, "-"]
    )
    assert run.wait_for("restored")["tier"] == "memory"


@pytest.mark.heavy
@pytest.mark.timeout(3000)
def test_a_hundred_faults_change_no_bit(train):
    same, run = through_mixed_faults(train, 100, patience=1400)
    assert same
    assert tiers(run)["memory"] > 50
    assert tiers(run)["parity"] > 5
