"""`--eval-every`: held-out losses during a run, from a process that nobody waits for."""

import contextlib
import os
import signal
from pathlib import Path

import pytest
import torch
from runs import all_end, check_ledger, kill

from viceroy.storage.checkpoint_files import read_model
from viceroy.train.data import prepare
from viceroy.train.evaluator import held_out_samples
from viceroy.train.model import build_model
from viceroy.train.models.passes import next_token_loss

ENDLESS = ["--steps", 10**6, "--keep-checkpoints", 10**6]
# The sizes do not divide evenly among ranks, and the rate does not depend on --steps.
LIGHT = """
shape = { dim = 32, layers = 1, hidden_dim = 50, vocab_size = 257 }
schedule = { decay = "none", warmup_steps = 0 }
"""
OUTCOMES = ("evaluated", "evaluation_skipped", "evaluation_failed")


def stop(run):
    run.process.send_signal(signal.SIGINT)
    run.finish(130)


def check_against_checkpoints(run, count):
    """Each loss must be that of exactly that step's weights, whole, in a plain model."""
    config, saved, losses = run.config, {}, {}
    for event in run.follow():
        if event["event"] in ("checkpoint", "evaluated"):
            (saved if event["event"] == "checkpoint" else losses)[event["step"]] = event
        if len(saved.keys() & losses.keys()) >= count:
            break
    stop(run)
    assert len(saved.keys() & losses.keys()) >= count, run.output
    samples = held_out_samples(config, prepare(config))
    for step in saved.keys() & losses.keys():
        model = build_model(config.shape, 0, "cpu", initialise=False)
        model.load_state_dict(read_model(Path(saved[step]["path"])))
        with torch.no_grad():
            assert losses[step]["loss"] == pytest.approx(next_token_loss(model, samples).item(), abs=2e-5)


@pytest.mark.parametrize(
    "flags",
    [
        "--procs-per-replica 2 --sync diloco --sync-every 2",
        pytest.param("--procs-per-replica 1", marks=pytest.mark.heavy),
        pytest.param("--procs-per-replica 3", marks=pytest.mark.heavy),
        pytest.param("--procs-per-replica 4 --tensor-parallel 2", marks=pytest.mark.heavy),
    ],
)
def test_a_loss_is_that_of_its_steps_weights_and_goes_on_after_a_kill(train, flags):
    every = ["--eval-every", 4, "--checkpoint-every", 4, "--micro-batch", 12, "--global-batch", 24]
    run = train(*ENDLESS, *every, "--replicas", 2, *flags.split(), toml=LIGHT)
    run.wait_for("run_started")
    run.wait_for_all_replicas()
    run.wait_for("evaluated", lambda event: event["replica"] == 0)
    kill(run.pid("trainer", replica=0, rank=0))
    run.wait_for("rejoined")
    check_against_checkpoints(run, 2)
    assert not run.all("evaluation_failed")
    assert f"held-out loss at step {run.all('evaluated')[0]['step']}: " in run.output


def stall_an_evaluator(run):
    """Returns its pid, once ten steps have been passed over for it. One may finish before it is stopped."""
    while True:
        pid = run.wait_for("proc_started", lambda event: event["role"] == "evaluator")["pid"]
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGSTOP)
            outcomes = (event["event"] for event in run.follow() if event["event"] in OUTCOMES)
            if all(next(outcomes) == "evaluation_skipped" for _ in range(10)):
                return pid


@pytest.mark.heavy
def test_an_evaluator_that_stalls_or_dies_holds_up_nothing_and_changes_no_bit(train):
    flags = ["--exact", "--replicas", 1, "--global-batch", 4]
    run = train(*flags, *ENDLESS, "--eval-every", 1, toml=LIGHT)
    outcome = {"event": None}
    while outcome["event"] != "evaluation_failed":
        with contextlib.suppress(ProcessLookupError):
            kill(stall_an_evaluator(run))
        outcome = next(e for e in run.follow() if e["event"] in ("evaluated", "evaluation_failed"))
    assert "SIGKILL" in outcome["cause"]
    run.wait_for("evaluated")
    left_behind = stall_an_evaluator(run)
    stop(run)
    with contextlib.suppress(ProcessLookupError), all_end([left_behind]):
        pass
    assert not run.all("failure")

    # Each step has one outcome, so none that was passed over was queued.
    last = run.all("evaluated")[-1]["step"]
    steps = sorted(event["step"] for kind in OUTCOMES for event in run.all(kind) if event["step"] <= last)
    assert steps == list(range(1, last + 1))

    checkpoint = run.all("checkpoint")[-1]
    calm = train(*flags, "--steps", checkpoint["step"], out="calm", toml=LIGHT)
    calm.finish()
    torch.testing.assert_close(calm.weights(), read_model(Path(checkpoint["path"])), atol=0, rtol=0)
    assert [event["step"] for event in calm.all("evaluated")] == [checkpoint["step"]]


@pytest.mark.heavy
def test_diloco_is_evaluated_at_the_first_sync_from_each_multiple(train):
    run = train("--sync", "diloco", "--sync-every", 4, "--eval-every", 10, "--steps", 50, "--replicas", 2)
    run.finish()
    check_ledger(run)
    assert sorted(event["step"] for kind in OUTCOMES for event in run.all(kind)) == [12, 20, 32, 40, 50]
    assert run.all("evaluated")[-1]["sample"]
