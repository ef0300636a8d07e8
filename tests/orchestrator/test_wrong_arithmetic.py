"""Whole runs through wrong arithmetic, with default settings."""

import os
import shutil
import signal

import pytest
import torch
from runs import DEVICES, check_against_plain_loop, kill

from viceroy.storage.checkpoint_files import read_model

# Replica 0 changes a weight once: in a micro-batch, or in the update, where its own digest takes it in.
SCRIPT = """
import os, sys, time, torch
from pathlib import Path
from viceroy import ft
from viceroy.orchestrator.faults.corruption import flip
torch.manual_seed(0)
inputs, model = torch.randn(64, 8), torch.nn.Linear(8, 8)
optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4)

def inject(place, step):
    replica = os.environ.get("VICEROY_REPLICA")
    if (place, replica) == (sys.argv[1], "0") and step.number >= 6 and not Path("injected").exists():
        while not list(Path("run/checkpoints").glob("step-*")):
            time.sleep(0.02)
        Path("injected").touch()
        flip(model.weight.data, 3, 22)

for step in ft.Job(model, optimizer, steps=12, global_batch=4, micro_batch=2).steps():
    for batch in step:
        inject("batch", step)
        batch.backward((model(inputs[list(batch.samples)]) - 1).square().mean())
    optimizer.step()
    inject("update", step)
    time.sleep(0.3 * (step.number == 2))
torch.save(model.state_dict(), f"{os.environ.get('VICEROY_REPLICA', 'alone')}.pt")
"""


@pytest.mark.parametrize(("replicas", "place"), [(1, "batch"), (2, "update")])
def test_a_flip_that_no_peer_can_repair_goes_back_to_a_verified_state(
    train, tmp_path, monkeypatch, replicas, place
):
    (tmp_path / "loop.py").write_text(SCRIPT)
    run = train("--replicas", replicas, script=["loop.py", place])
    run.finish()
    # A checkpoint may be newer than the last snapshot. The flip is in the state after step 5 or after step 6.
    assert [event["step"] <= 5 for event in run.all("restored")] == [True]
    assert len(run.all("suspended")) + len(run.all("in_doubt")) == len(run.all("restored"))
    assert bool(run.all("in_doubt")) == (replicas == 2)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["loop.py", ""])
    exec(SCRIPT, {})
    for replica in range(replicas):
        torch.testing.assert_close(torch.load(f"{replica}.pt"), torch.load("alone.pt"), atol=1e-5, rtol=0)


OFTEN_CHECKED = ["--exact", "--global-batch", 24, "--micro-batch", 1, "--seq-len", 32]


@pytest.mark.heavy
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("lighthouse_dies", [False, True])
def test_a_bad_chip_is_named_and_set_aside_and_its_steps_are_done_again(train, device, lighthouse_dies):
    flags = [*OFTEN_CHECKED, "--device", device]
    steady = "[schedule]\ndecay = 'none'\nwarmup_steps = 20"
    # The next fault comes 16 steps after `slow`. By then a check has passed, so some checkpoint is trusted.
    faults = [
        "--fault",
        "slow,bad-chip",
        "--fault-every",
        0.1,
        "--keep-checkpoints",
        100,
        "--checkpoint-every",
        4,
    ]
    run = train(*flags, "--replicas", 3, "--steps", 10**6, *faults, toml=steady)
    victim = run.wait_for("fault_injected", lambda event: event["kind"] == "bad-chip")["replica"]
    if lighthouse_dies:  # Its next look at the checkpoints hangs, so it dies before it has gone back.
        (trap := run.out / "checkpoints/step-000000000").mkdir()
        os.mkfifo(trap / "manifest.json")
    aside = run.wait_for("set_aside")
    if lighthouse_dies:
        run.wait_for("retired")
        shutil.rmtree(trap)
        kill(run.pid("lighthouse"))
    assert (aside["replica"], aside["device"][:3]) == (victim, "the" if device == "cpu" else "GPU")
    assert aside["host"]
    doubt, restored = run.wait_for("in_doubt"), run.wait_for("restored")
    assert restored["step"] == doubt["checkpoint"]
    run.wait_for("commit", lambda event: event["step"] > doubt["last"])
    run.process.send_signal(signal.SIGINT)
    run.finish(130)
    assert [event["replica"] for event in run.all("failure") + run.all("retired")] == [victim, victim]
    assert {event["replica"] for event in run.all("restarted")} == {0, 1, 2} - {victim}
    assert len(run.all("restored")) == 1
    assert not lighthouse_dies or doubt["time"] > run.all("lighthouse_failed")[0]["time"]
    assert f"on {aside['host']} computes wrongly" in run.output

    last = run.all("checkpoint")[-1]
    calm = train(*flags, "--replicas", 1, "--steps", last["step"], out="calm", toml=steady)
    calm.finish()
    torch.testing.assert_close(read_model(run.out / last["path"]), calm.weights(), atol=0, rtol=0)


BAD_FROM_THE_START = """
import os, torch
from viceroy import ft
from viceroy.orchestrator.faults.corruption import CHIP_ERROR
replica = os.environ.get("VICEROY_REPLICA", "alone")
torch.manual_seed(0)
inputs, model = torch.randn(64, 8), torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
with ft.Job(model, optimizer, steps=30, global_batch=60, micro_batch=1, exact=True) as job:
    for step in job.steps():
        for batch in step:
            loss = (model(inputs[batch.samples[0] % 64]) - 1).square().mean()
            batch.backward(loss * (CHIP_ERROR if replica == "1" else 1))
        optimizer.step()
torch.save(model.state_dict(), f"{replica}.pt")
"""


@pytest.mark.heavy
def test_a_chip_that_is_bad_from_the_start_is_set_aside_and_the_run_starts_over(train, tmp_path, monkeypatch):
    (tmp_path / "loop.py").write_text(BAD_FROM_THE_START)
    run = train("--replicas", 3, script=["loop.py"])
    run.finish()
    assert [event["replica"] for event in run.all("failure") + run.all("retired")] == [1, 1]
    assert [(event["step"], event["tier"]) for event in run.all("restored")] == [(0, "start")]
    monkeypatch.chdir(tmp_path)
    exec(BAD_FROM_THE_START, {})
    for replica in (0, 2):
        torch.testing.assert_close(torch.load(f"{replica}.pt"), torch.load("alone.pt"), atol=0, rtol=0)


@pytest.mark.heavy
def test_trainers_make_their_initial_weights_again_when_the_run_starts_over(train):
    steady = "[schedule]\ndecay = 'none'\nwarmup_steps = 20"
    faults = ["--fault", "bad-chip", "--fault-every", 1, "--checkpoint-every", "off"]
    run = train(*OFTEN_CHECKED, "--replicas", 3, "--steps", 10**6, *faults, toml=steady)
    assert run.wait_for("restored")["tier"] == "start"
    run.wait_for("caught_up")
    run.process.send_signal(signal.SIGINT)
    run.finish(130)
    assert [event["replica"] for event in run.all("failure")] == [run.all("set_aside")[0]["replica"]]

    last = run.all("checkpoint")[-1]
    calm = train(*OFTEN_CHECKED, "--replicas", 1, "--steps", last["step"], out="calm", toml=steady)
    calm.finish()
    torch.testing.assert_close(read_model(run.out / last["path"]), calm.weights(), atol=0, rtol=0)


@pytest.mark.heavy
def test_a_bad_chip_with_no_older_checkpoint_fails_a_resumed_run_and_leaves_none_to_resume_from(train):
    flags = [*OFTEN_CHECKED, "--replicas", 3, "--steps", 10**6, "--checkpoint-every", "off"]
    (run := train(*flags)).wait_for("commit")
    run.process.send_signal(signal.SIGINT)
    run.finish(130)
    (origin,) = run.out.glob("checkpoints/step-*")
    run = train(*flags, "--resume", "--fault", "bad-chip", "--fault-every", 1)
    run.wait_for("fault_injected")
    shutil.rmtree(origin)
    run.finish(1)
    assert f"The steps from {run.all('in_doubt')[0]['first']} on may be wrong" in run.output
    assert [path.name[:9] for path in run.out.glob("checkpoints/*step-*")] == ["abandoned"]


@pytest.mark.parametrize("device", DEVICES)
def test_flipped_bits_in_a_gradient_a_sum_and_a_weight_never_commit(train, device):
    faults = ["--fault", "flip-sum,corrupt,flip-gradient", "--fault-every", 1]
    run = train("--replicas", 3, "--steps", 10**6, "--device", device, "--global-batch", 6, *faults)
    run.wait_for("wrong_sum")
    run.wait_for("suspended", lambda event: event["kind"] == "corrupt")
    run.wait_for("suspended", lambda event: event["kind"] in ("miscomputed", "nan"))
    run.wait_for("commit")
    run.process.send_signal(signal.SIGINT)
    run.finish(130)
    victims = [event["replica"] for event in run.all("fault_injected")]
    assert [event["replica"] for event in run.all("suspended")][:2] == victims[1:3]
    if device == "cpu":
        check_against_plain_loop(run, len(run.all("commit")), 1e-3)
