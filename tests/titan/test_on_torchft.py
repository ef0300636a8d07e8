"""TorchTitan with the real TorchFT, supervised by Viceroy. `scripts/test-titan.sh` runs these."""

import pytest
from titan_runs import EXAMPLES, HEAVY, STEPS

pytestmark = HEAVY
EXAMPLE = EXAMPLES / "titan_on_torchft.py"
# A loaded machine can keep a healthy replica away for longer than TorchFT's ten seconds.
PATIENT = ["--fault_tolerance.process_group_timeout_ms", 30_000]


def check(run, replicas):
    """All end alike, having trained together, and Viceroy has neither summed nor healed."""
    run.equal_weights(range(replicas))
    commits = run.all("commit")
    assert (commits[-1]["step"], commits[-1]["replicas"]) == (STEPS, list(range(replicas)))
    assert [commit["round"] for commit in commits] == list(range(1, len(commits) + 1))
    assert commits[-1]["loss"] < commits[0]["loss"] - 1
    assert not run.all("healed")


def test_a_replica_that_is_killed_more_often_than_its_budget_rejoins_each_time(start):
    plan = {"kills": [[1, 0, 3], [1, 1, 8]], "gates": [[5, 1, 1], [10, 1, 2]]}
    run = start(EXAMPLE, ["--replicas", 3, "--max-restarts", 1], PATIENT, plan)
    run.finish()
    assert run.killed() == [event["replica"] for event in run.all("rejoined")] == [1, 1]
    check(run, 3)
    assert all(commit["tokens"] == 128 * len(commit["replicas"]) for commit in run.all("commit"))
    # TorchTitan's own checkpoints of the loader keep a replacement from starting its data again.
    assert run.work("1-0")[0]["data"] not in [record["data"] for record in run.work("1-2")]


def test_replicas_of_two_ranks(start):
    plan = {"kills": [[1, 0, 4]], "gates": [[7, 1, 1]]}
    run = start(EXAMPLE, ["--replicas", 2, "--procs-per-replica", 2], PATIENT, plan)
    run.finish()
    assert run.killed() == [1]
    check(run, 2)


def test_diloco(start):
    diloco = ["--fault_tolerance.semi_sync_method", "diloco", "--fault_tolerance.sync_steps", 2]
    run = start(EXAMPLE, ["--replicas", 3], [*PATIENT, *diloco], {"kills": [[1, 0, 5]], "gates": [[7, 1, 1]]})
    run.finish()
    assert run.killed() == [1]
    check(run, 3)
    assert all(commit["step"] % 2 == 0 for commit in run.all("commit"))


def late_run(start, *flags):
    run_flags = ["--replicas", 2, "--silence-timeout", 100]  # The run waits three times that for a latecomer.
    run = start(EXAMPLE, run_flags, [*PATIENT, *flags], {"kills": [[1, 0, 4]], "late": True})
    run.finish()
    assert run.killed() == [1]
    return run


def test_a_replica_that_comes_after_the_end_takes_the_last_checkpoint(start):
    run = late_run(start)
    assert not run.work("1-1")
    run.equal_weights(range(2))


def test_with_no_checkpoint_it_leaves_and_does_not_train_a_history_of_its_own(start):
    run = late_run(start, "--checkpoint.no-enable")
    assert len(run.work("1-1")) == 1
    assert [path.name for path in run.folder.glob("weights-*")] == ["weights-0.pt"]


def test_the_loss_of_every_replica_fails_the_run(start):
    run = start(EXAMPLE, ["--replicas", 1, "--max-restarts", 1], [], {"kills": [[0, 0, 4]]})
    run.finish(1)
    assert "no replica in TorchFT's quorum holds its commit 3" in run.all("failure")[-1]["cause"]
    assert len(run.all("commit")) == 3


@pytest.mark.parametrize(
    ("run_flags", "flags", "cause"),
    [
        ([], ["--fault_tolerance.no-enable"], "needs a config with fault tolerance"),
        (["--fault", "host"], [], "needs --bulk plain"),
    ],
)
def test_what_torchft_cannot_do_is_refused(start, run_flags, flags, cause):
    run = start(EXAMPLE, ["--replicas", 2, "--max-restarts", 0, *run_flags], flags)
    run.finish(1)
    assert cause in run.all("failure")[0]["cause"]
