import pytest
from runs import needs_gpu
from stock_runs import HERE, PATIENCE, board, check_through_kills, quickly, under_viceroy

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2 * PATIENCE)]
SCRIPT = HERE / "with_hf_trainer.py"
PRELOAD = ["transformers.trainer", "transformers.models.llama.modeling_llama"]


def everywhere(name):
    """Step 8 is the second epoch's first, and step 20 is the last."""
    return [
        f"{name} {place}" for place in ("saving 5", "step 8", "evaluation 10", "step 18", "after training")
    ]


def test_trainer_ends_as_under_torchrun_through_five_kills(tmp_path):
    run = check_through_kills(tmp_path, [SCRIPT, "best"], everywhere("best"), PRELOAD)
    assert board(run.folder, "train/loss") == board(tmp_path / "torchrun", "train/loss")


@pytest.mark.heavy
def test_streams_workers_and_the_scripts_own_resuming(tmp_path):
    kills = ["stream step 4", "stream step 7", "stream step 10", "workers step 10", "continued step 6"]
    script = [SCRIPT, "stream", "workers", "begun", "continued"]
    check_through_kills(tmp_path, script, kills, [*PRELOAD, "datasets"])


@pytest.mark.heavy
def test_trl_with_lora_and_with_a_moving_reference(tmp_path):
    kills = ["sft step 3", "sft step 10", "dpo step 6", "dpo step 11", "dpo after training"]
    preload = [*PRELOAD, "trl.trainer.sft_trainer", "trl.trainer.dpo_trainer"]
    check_through_kills(tmp_path, [SCRIPT, "sft", "dpo"], kills, preload)


@pytest.mark.heavy
def test_a_feature_that_cannot_be_restored_is_named_and_runs(tmp_path):
    run = under_viceroy(tmp_path / "viceroy", [SCRIPT, "unknown"], flags=quickly(PRELOAD), ranks=1)
    assert "auto_find_batch_size" in str(run.all("unprotected"))
    assert not run.all("protected")
    assert (run.folder / "result-unknown-0.json").exists()


@pytest.mark.parametrize("name", [pytest.param(name, marks=needs_gpu) for name in ("fsdp", "fp16")])
def test_on_a_gpu(tmp_path, name):
    kills = everywhere(name) if name == "fsdp" else ["fp16 step 4", "fp16 step 11"]
    check_through_kills(tmp_path, [SCRIPT, name], kills, PRELOAD)
