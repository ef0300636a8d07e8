"""TorchTitan with `viceroy.ft`, against TorchTitan alone. `scripts/test-titan.sh` runs these."""

import itertools
import re

import pytest
import torch
from titan_runs import EXAMPLES, HEAVY, HERE, STEPS

pytestmark = HEAVY
EXAMPLE = EXAMPLES / "titan_on_viceroy.py"
MODEL = ["--module", "llama3", "--config", "llama3_debugmodel", "--debug.seed", 0, "--training.seq_len", 64]
BATCH = ["--training.global_batch_size", 6]


@pytest.fixture(scope="module")
def plain(start):
    flags = [*MODEL, *BATCH, "--training.local_batch_size", 2, "--dump_folder", "dump"]
    saving = ["--checkpoint.enable", "--checkpoint.enable_first_step_checkpoint"]
    run = start(HERE / "plain.py", ["--replicas", 1, "--max-restarts", 0], [*flags, *saving])
    run.finish()
    return run


def check_against(plain, run, weights):
    losses = [float(loss) for loss in re.findall(r"loss: +([\d.]+)", plain.output)]
    assert [commit["loss"] for commit in run.all("commit")] == pytest.approx(
        losses[-len(run.all("commit")) :], abs=1e-3
    )
    torch.testing.assert_close(weights, plain.equal_weights([0]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("heal_rate", [0, 30e6], ids=["quick heal", "heal across steps"])
def test_through_a_kill_the_replicas_end_with_the_weights_of_plain_torchtitan(
    start, plain, tmp_path, heal_rate
):
    script = tmp_path / "throttled.py"
    script.write_text(EXAMPLE.read_text().replace("Trainer(config,", f"Trainer(config, {heal_rate=},"))
    run = start(script, ["--replicas", 3], BATCH, {"kills": [[1, 0, 4]], "gates": [[7, 1, 1]]})
    run.finish()
    assert run.killed() == [1]
    assert [commit["step"] for commit in run.all("commit")] == list(range(1, STEPS + 1))
    assert [0, 2] in [commit["replicas"] for commit in run.all("commit")]
    check_against(plain, run, run.equal_weights(range(3)))
    assert len(set(re.findall(r"Final weights: (\w+)", run.output))) == 1


@pytest.mark.parametrize(
    "layout",
    [["--training.local_batch_size", 1], ["--parallelism.tensor_parallel_degree", 2]],
    ids=["fsdp", "tensor-parallel"],
)
def test_replicas_of_two_ranks_go_on_from_loaded_weights_as_one_rank_does(start, plain, layout):
    first = ["--checkpoint.enable", "--checkpoint.load_only", "--checkpoint.initial_load_path"]
    flags = [*BATCH, *first, plain.folder / "dump/checkpoint/step-1"]
    alone = start(HERE / "plain.py", ["--replicas", 1], [*MODEL, *flags, "--training.local_batch_size", 2])
    alone.finish()
    config = ["--replicas", 2, "--min-replicas", 2, "--procs-per-replica", 2]
    run = start(EXAMPLE, config, [*flags, *layout], {"kills": [[1, 0, 4]]})
    run.finish()
    assert run.killed() == [1]
    assert run.work("1-1")
    assert run.all("commit")[0]["loss"] < float(re.findall(r"loss: +([\d.]+)", plain.output)[0]) - 0.05
    check_against(alone, run, run.equal_weights(range(2)))


def test_in_diloco_the_schedule_and_the_data_follow_the_commits(start, plain):
    config = ["--replicas", 3, "--min-replicas", 3]
    run = start(EXAMPLE, config, [*BATCH, "--sync-every", 3], {"kills": [[1, 0, 8]]})
    run.finish()
    assert run.killed() == [1]
    run.equal_weights(range(3))
    commits = run.all("commit")
    assert [commit["step"] for commit in commits] == [3, 6, 9, 12]
    assert commits[-1]["loss"] < commits[0]["loss"] - 1

    rates = {record["step"]: record["rate"] for record in plain.work()}
    assert {record["step"] for record in run.work("1-1")} >= {10, 11, 12}
    assert all(record["rate"] == rates[record["step"]] for record in run.work())
    ranges = sorted(pair for commit in commits for pair in commit["samples"])
    assert all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(ranges))
    # Each committed micro-batch was computed, and had the data that plain TorchTitan has at that place.
    stream = [record["data"] for record in plain.work()]
    committed = {stream[number] for first, end in ranges for number in range(first // 2, end // 2)}
    assert committed <= {record["data"] for record in run.work()} <= set(stream)
    assert not {record["data"] for record in run.work("1-1")} & set(stream[: 3 * 6])


def test_a_replica_that_leaves_does_not_go_on_as_if_it_had_finished(start):
    run = start(EXAMPLE, ["--replicas", 2], BATCH, {"leaves": [1, 3]})
    run.finish()
    assert [event["replica"] for event in run.all("left")] == [1]
    assert [path.name for path in run.folder.glob("weights-*")] == ["weights-0.pt"]


def test_a_run_resumes_from_a_checkpoint_at_its_place_in_the_data(start, plain):
    config = ["--replicas", 1, "--checkpoint-every", 4, "--max-restarts", 0]
    flags = [*BATCH, "--validator.enable", "--validator.freq", 4, "--validator.steps", 1]
    first = start(EXAMPLE, config, flags, {"kills": [[0, 0, 11]], "saved": "run/checkpoints/step-*"})
    first.finish(1)
    saved = first.all("checkpoint")[-1]["step"]  # A run that fails saves its newest snapshot.
    assert saved >= 4
    run = start(EXAMPLE, [*config, "--resume"], flags, folder=first.folder, earlier=first)
    run.finish()
    assert run.all("commit")[0]["step"] == saved + 1
    assert "validate step: 12" in run.output
    check_against(plain, run, run.equal_weights([0]))


def test_samples_can_come_from_a_function_of_position(start, tmp_path):
    counting = "lambda first, end: [[(row + n) % 7 for n in range(65)] for row in range(first, end)]"
    script = tmp_path / "counting.py"
    script.write_text(EXAMPLE.read_text().replace("Trainer(config,", f"Trainer(config, {counting},"))
    run = start(script, ["--replicas", 2, "--min-replicas", 2], BATCH, {"kills": [[1, 0, 4]]})
    run.finish()
    assert run.killed() == [1]
    run.equal_weights(range(2))
    assert run.all("commit")[-1]["loss"] < 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--checkpoint.enable"], "--checkpoint-every"),
        (["--parallelism.context_parallel_degree", 2], "no context parallelism"),
        (["--module", "torchft.llama3", "--config", "llama3_torchft_debugmodel"], "is for TorchFT"),
    ],
)
def test_what_cannot_follow_the_commits_is_refused(start, flags, cause):
    run = start(EXAMPLE, ["--replicas", 1, "--max-restarts", 0], flags)
    run.finish(1)
    assert cause in run.all("run_failed")[0]["cause"]
