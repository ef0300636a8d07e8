"""Whole runs of `viceroy train`, through faults."""

import contextlib
import os
import random
import signal
import subprocess
import time

import pytest
import torch
from runs import DEVICES, all_end, check_against_plain_loop, check_ledger, kill, needs_gpu

ENDLESS = 10**6


def kill_at_random(run, count, on_kill=lambda: None):
    """Kills trainers that train, heal or start, but leaves one replica that holds the state."""
    chance = random.Random(1)
    holders, killed, alive = set(), set(), {}
    for event in run.follow():
        if event["event"] == "proc_started" and event["role"] == "trainer":
            alive[event["replica"], event["rank"]] = event["pid"]
        elif event["event"] == "rejoined":
            # Unless it has been killed again since, in which case no new pid is known yet.
            if (event["replica"], 0) in alive:
                killed.discard(event["replica"])
        elif event["event"] == "commit":
            holders = set(event["replicas"])
        if event is not run.events[-1] or event["event"] not in ("commit", "healing", "healed"):
            continue
        targets = [seat for seat in alive if holders - killed - {seat[0]}]
        if event["event"] != "commit":
            targets = [seat for seat in targets if seat[0] == event["replica"] and chance.random() < 0.1]
        targets = [seat for seat in targets if event["event"] != "commit" or seat[0] in holders]
        if targets:
            replica, rank = chance.choice(targets)
            time.sleep(chance.uniform(0, 0.08))  # Chooses the moment within the step.
            kill(alive[replica, rank])
            killed.add(replica)
            alive = {seat: pid for seat, pid in alive.items() if seat[0] != replica}
            on_kill()
            if (count := count - 1) == 0:
                return
    pytest.fail(f"the run ended with {count} kills to go\n{run.output}")


@pytest.mark.heavy
def test_fifty_kills_from_outside_change_nothing(train):
    # The minimum keeps the run from ending before its kills, however slow the restarts.
    run = train("--steps", 200, "--min-replicas", 2, "--max-restarts", 50)
    kill_at_random(run, 50)
    run.finish()
    assert sum("SIGKILL" in failure["cause"] for failure in run.all("failure")) == 50
    assert len(run.all("failure")) == 50
    check_ledger(run)
    check_against_plain_loop(run, 100)


@pytest.mark.parametrize("device", DEVICES)
def test_each_injected_fault_is_named_and_healed(train, device):
    run = train(
        "--steps",
        ENDLESS,
        "--device",
        device,
        "--fault",
        "kill,segfault,exit,exception",
        "--fault-every",
        0.3,
    )
    causes = ["SIGKILL", "SIGSEGV", "exit code 3", "InjectedFault"]
    while causes:
        failure = run.wait_for("failure")
        causes = [cause for cause in causes if cause not in failure["cause"]]
    traceback = next(
        failure["cause"] for failure in run.all("failure") if "InjectedFault" in failure["cause"]
    )
    assert traceback.startswith("Traceback")
    assert "loop.py" in traceback
    healed = run.wait_for("healed", lambda event: len(event["donors"]) > 1)
    assert healed["replica"] not in healed["donors"]
    assert healed["bytes"] >= 3 * 4 * run.config.shape.parameters
    run.wait_for("commit", lambda event: healed["replica"] in event["replicas"])

    with all_end(run.descendants()):
        os.killpg(run.process.pid, signal.SIGINT)
        run.finish(130)
    assert "Traceback" not in run.output.replace(traceback, "")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.heavy
def test_sharded_replicas_survive_the_loss_of_any_rank(train, device):
    # Three ranks' shards are uneven.
    run = train(
        "--steps",
        16,
        "--device",
        device,
        "--replicas",
        2,
        "--min-replicas",
        2,
        "--procs-per-replica",
        3,
        "--global-batch",
        12,
        "--micro-batch",
        3,
    )
    for replica, rank in [(0, 2), (1, 0)]:
        run.wait_for("commit")
        kill(run.pid("trainer", replica=replica, rank=rank))
        failure = run.wait_for("failure")
        assert (failure["replica"], failure["rank"]) == (replica, rank)
        assert "SIGKILL" in failure["cause"]
        run.wait_for("rejoined")
    run.finish()
    check_ledger(run)
    check_against_plain_loop(run, 16)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.heavy
def test_diloco_with_shards_and_bfloat16(train, device):
    run = train("--steps", 58, "--device", device, "--sync", "diloco", "--sync-every", 4, "--replicas", 3,
                "--min-replicas", 2, "--procs-per-replica", 2, "--global-batch", 6,
                toml='precision = "bf16"\nreduce_dtype = "bf16"')  # fmt: skip
    kill_at_random(run, 3)
    run.finish()
    check_ledger(run)
    assert run.all("healed")
    assert run.all("evaluated")[0]["loss"] < run.all("commit")[0]["loss"] - 1
    for word in ["Faults", "Steps lost", "Recovery", "Held-out loss"]:
        assert word in run.output


@pytest.mark.heavy
def test_frozen_trainers_and_dead_supervisors_are_replaced(train):
    run = train("--steps", ENDLESS, "--replicas", 3, "--silence-timeout", 3)
    run.wait_for_all_replicas()
    with all_end([frozen := run.pid("trainer", replica=1)]):
        os.kill(frozen, signal.SIGSTOP)
        assert "silent" in run.wait_for("failure")["cause"]
    assert run.wait_for("rejoined")["replica"] == 1
    with all_end([run.pid("trainer", replica=2)]):
        kill(run.pid("replica", replica=2))
    assert run.wait_for("rejoined")["replica"] == 2

    shared_before = set(os.listdir("/dev/shm"))
    with all_end(run.descendants()):
        os.kill(run.pid("trainer", replica=0), signal.SIGSTOP)
        kill(run.process.pid)
    assert set(os.listdir("/dev/shm")) <= shared_before
    steps = [commit["step"] for commit in run.all("commit")]
    assert steps == list(range(1, len(steps) + 1))


@pytest.mark.heavy
def test_with_every_replica_dead_and_nothing_saved_it_fails_and_does_not_start_over(train):
    run = train("--steps", ENDLESS, "--replicas", 2, "--checkpoint-every", "off", "--snapshots", "off")
    run.wait_for("commit", lambda event: event["step"] == 3)
    for pid in [run.pid("trainer", replica=replica) for replica in range(2)]:
        kill(pid)
    run.finish(1)
    assert "SIGKILL" in run.all("run_failed")[0]["cause"]
    assert [commit["step"] for commit in run.all("commit")].count(1) == 1


@pytest.mark.heavy
def test_the_lighthouse_is_replaced_when_it_dies_or_freezes(train):
    run = train(
        "--steps", 80, "--replicas", 2, "--procs-per-replica", 2, "--global-batch", 8, "--silence-timeout", 3
    )
    for number in range(8):
        run.wait_for("commit")
        time.sleep(number / 100)  # Chooses the moment within the step.
        os.kill(run.pid("lighthouse"), signal.SIGKILL if number else signal.SIGSTOP)
        assert run.wait_for("rebuilt")["term"] == number + 1
    run.finish()
    assert not run.all("failure")
    assert run.all("commit")[-1]["epoch"] >> 32 == 8
    check_ledger(run)
    check_against_plain_loop(run, 40)


@pytest.mark.heavy
def test_a_pause_of_every_process_evicts_nobody(train):
    run = train("--steps", 40, "--replicas", 3, "--silence-timeout", 2, "--step-timeout", 3)
    run.wait_for_all_replicas()
    pids = [run.process.pid, *run.descendants()]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    time.sleep(4)  # The fault itself.
    for pid in pids:
        os.kill(pid, signal.SIGCONT)
    run.finish()
    assert not run.all("failure") + run.all("suspended") + run.all("lighthouse_failed")
    check_ledger(run)


@pytest.mark.heavy
def test_a_frozen_replica_is_left_out_and_comes_back_without_a_restart(train):
    run = train(
        "--steps",
        60,
        "--replicas",
        2,
        "--procs-per-replica",
        2,
        "--global-batch",
        8,
        "--silence-timeout",
        100,
    )
    run.wait_for_all_replicas()
    os.kill(frozen := run.pid("trainer", replica=1, rank=1), signal.SIGSTOP)
    assert run.wait_for("suspended")["kind"] == "silent"
    for _ in range(3):
        assert run.wait_for("commit")["replicas"] == [0]
    os.kill(frozen, signal.SIGCONT)
    run.wait_for_all_replicas()
    run.finish()
    assert not run.all("failure")
    check_ledger(run)
    check_against_plain_loop(run, 60)


def test_the_host_agents_death_ends_the_run_with_a_cause(train):
    run = train("--steps", ENDLESS, "--replicas", 2, "--step-timeout", 2)  # Less than importing torch takes.
    run.wait_for("commit")
    assert not run.all("failure")
    with all_end(run.descendants()):
        kill(run.pid("host"))
        run.finish(1)
    assert "host agent" in run.all("run_failed")[0]["cause"]
    assert "Traceback" not in run.output


def test_a_kill_after_the_last_step_still_ends_with_a_model(train):
    run = train("--steps", 5, "--replicas", 3, "--global-batch", 2)
    run.wait_for("commit", lambda event: event["step"] == 5)
    with contextlib.suppress(ProcessLookupError):
        kill(run.pid("trainer", replica=0))
    run.finish()
    check_ledger(run)
    check_against_plain_loop(run, 5)

    assert (run.out / "model/model.safetensors").stat().st_mode == (run.out / "events.jsonl").stat().st_mode

    log = (run.out / "events.jsonl").read_bytes()
    again = train("--steps", 5)
    again.finish(2)
    assert again.output.count("\n") == 1
    assert "already holds a run" in again.output
    assert (run.out / "events.jsonl").read_bytes() == log


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_gpu_is_a_usage_error(train):
    run = train("--device", "gpu")
    run.finish(2)
    assert "needs a GPU" in run.output
    assert not run.out.exists()


def test_a_broken_line_is_a_usage_error(train, tmp_path):
    (tmp_path / "text.jsonl").write_text('{"text": "fine"}\n{"text": broken}\n')
    run = train("--data", "text.jsonl")
    run.finish(2)
    assert "line 2" in run.output.splitlines()[-1].lower()
    assert not run.out.exists()


def gpu_mebibytes():
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query).split()))


@pytest.mark.parametrize("device", [DEVICES[1]])
def test_gpu_memory_stays_flat_over_kills(train, device):
    run = train("--steps", 400, "--device", device, "--model", "small", "--min-replicas", 3, "--seq-len", 64,
                "--micro-batch", 1)  # fmt: skip
    used = []
    for number in range(12):
        first = run.wait_for_all_replicas()["step"]
        run.wait_for("commit", lambda event, first=first: event["step"] > first + 3)
        used.append(gpu_mebibytes())
        kill(run.pid("trainer", replica=number % 4))
        run.wait_for("rejoined")
    print("GPU memory in use, in MiB, before each kill:", used)
    assert max(used[5:]) - used[4] < 4 * run.config.shape.parameters / 2**20  # One gradient.
    run.finish()
    check_ledger(run)
    check_against_plain_loop(run, 30)
    assert "through the host" not in run.output


@pytest.mark.parametrize("device", [DEVICES[1]])
@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_gpu_memory_heals_through_the_host_only_if_it_cannot_be_shared(train, device, allocator, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", allocator)
    run = train("--steps", 20, "--device", device, "--replicas", 2, "--min-replicas", 2)
    run.wait_for("commit")
    kill(run.pid("trainer", replica=0))
    run.finish()
    check_ledger(run)
    assert ("through the host" in run.output) == ("Async" in allocator)


@pytest.mark.parametrize("transport", [pytest.param(name, marks=needs_gpu) for name in ("auto", "tcp")])
def test_survivors_finish_the_step_and_serve_a_heal_with_the_rest_of_the_card_taken(
    train, monkeypatch, transport
):
    """The lost replicas are frozen, since a death would free their memory."""
    monkeypatch.setenv("VICEROY_TRANSPORT", transport)
    run = train(
        "--device", "gpu", "--model", "small", "--replicas", 3, "--steps", 10**6, "--silence-timeout", 120
    )
    run.wait_for("commit", lambda event: len(event["replicas"]) == 3 and event["step"] > 10)
    taken = []
    for size in (1 << shift for shift in range(36, 19, -1)):
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                taken.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    try:
        assert torch.cuda.mem_get_info()[0] < 8 << 20
        for members in ([0, 1], [0]):
            os.kill(run.pid("trainer", replica=len(members)), signal.SIGSTOP)
            for _ in range(3):
                run.wait_for("commit", lambda event, members=members: event["replicas"] == members)
        for replica in (1, 2):
            os.kill(run.pid("trainer", replica=replica), signal.SIGCONT)
        run.wait_for_all_replicas()
        assert not run.all("failure")
        assert [event["bytes"] > 0 for event in run.all("healed")] == [True, True]
    finally:
        taken.clear()
        torch.cuda.empty_cache()
