"""TorchTitan's own trainer under `viceroy run --nproc-per-node`."""

import pytest
import torch
from stock_runs import TITAN, board, check_through_kills
from titan_runs import HEAVY

pytestmark = HEAVY
LLAMA = ["--module", "llama3", "--config", "llama3_debugmodel"]
DEEPSEEK = ["--module", "deepseek_v3", "--config", "deepseek_v3_debugmodel"]
ON_A_GPU = ["--debug.deterministic", "--training.mixed_precision_param", "bfloat16"]


@pytest.fixture(autouse=True)
def _cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


def check(folder, flags, kills, ranks=2, forked=False):
    kills = [f"titan {each}" for each in kills]
    forked &= not torch.cuda.is_available()  # Importing TorchTitan with torchao opens the GPU.
    return check_through_kills(folder, [*TITAN, *flags], kills, ["viceroy.titan"], ranks, forked)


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


@pytest.mark.skipif(torch.__version__ < "2.14", reason="TorchTitan's pipelines need torch 2.14")
def test_deepseek_with_pipeline_and_expert_parallelism(tmp_path):
    degrees = ["--parallelism.pipeline_parallel_degree", 2, "--parallelism.expert_parallel_degree", 2]
    flags = ["--parallelism.pipeline_parallel_schedule", "1F1B", "--training.steps", 5]
    flags += ["--parallelism.spmd_backend", "partial_dtensor"]  # The default's all-to-all is beyond Gloo.
    check(tmp_path, [*DEEPSEEK, *degrees, *flags], ["step 3"], ranks=4, forked=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="torch cannot shard its attention for a CPU")
def test_context_parallelism(tmp_path):
    flags = ["--parallelism.context_parallel_degree", 2, "--training.steps", 5]
    check(tmp_path, LLAMA + flags + ON_A_GPU, ["step 3"], forked=True)


def test_float8_and_an_asynchronous_checkpoint_that_is_cut_short(tmp_path):
    """On a CPU, torchao emulates float8. The write of step 4 lasts until the kill after step 6."""
    on_gpu = torch.cuda.is_available()
    model = ["--module", "llama3", "--config", "llama3_debugmodel_float8" + "_emulate_lora" * (not on_gpu)]
    flags = ["--checkpoint.enable", "--checkpoint.interval", 4, "--checkpoint.async_mode", "async"]
    flags += ["--training.steps", 9, *ON_A_GPU * on_gpu]
    run = check(tmp_path, model + flags, ["step 6"], ranks=1 if on_gpu else 2, forked=True)
    assert run.all("restored")[0]["step"] == 3
