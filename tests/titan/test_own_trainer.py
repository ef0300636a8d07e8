"""TorchTitan's own trainer under `viceroy run --nproc-per-node`."""

import pytest
from stock_runs import TITAN, board, check_through_kills
from titan_runs import HEAVY

pytestmark = HEAVY
LLAMA = ["--module", "llama3", "--config", "llama3_debugmodel"]
DEEPSEEK = ["--module", "deepseek_v3", "--config", "deepseek_v3_debugmodel"]


@pytest.fixture(autouse=True)
def _cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


def check(folder, flags, kills):
    script = [*TITAN, *flags]
    return check_through_kills(folder, script, [f"titan {each}" for each in kills], ["viceroy.titan"])


def test_fsdp_with_checkpoints_validation_and_a_log(tmp_path):
    flags = [
        *("--checkpoint.enable", "--checkpoint.interval", 4, "--metrics.enable_tensorboard"),
        *("--validator.enable", "--validator.freq", 4, "--validator.steps", 1),
    ]
    run = check(tmp_path, LLAMA + flags, ["step 3", "evaluation 4", "step 6", "step 9", "after training"])
    tag = "loss_metrics/global_avg_loss"
    assert board(run.folder, tag) == board(tmp_path / "torchrun", tag)


def test_deepseek_with_expert_and_tensor_parallelism(tmp_path):
    degrees = ["--parallelism.expert_parallel_degree", 2, "--parallelism.tensor_parallel_degree", 2]
    check(tmp_path, [*DEEPSEEK, *degrees, "--training.steps", 5], ["step 3"])
