"""TRL's own `sft` program on a pretrained model, which scripts/test-frameworks.sh downloads."""

import json

import pytest
import torch
from huggingface_hub import hf_hub_download
from runs import Run, kill
from safetensors.torch import load_file
from stock_runs import OFFLINE, PATIENCE, under_torchrun

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(2 * PATIENCE)]


def test_trl_sft_ends_as_under_torchrun(tmp_path, monkeypatch):
    model = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json", local_files_only=True)
    for name, value in (OFFLINE | {"HF_DATASETS_CACHE": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)
    (data := tmp_path / "data").mkdir()
    sums = [{"text": f"{i} and {i % 7} make {i + i % 7}."} for i in range(12)]
    (data / "train.jsonl").write_text("\n".join(map(json.dumps, sums)))
    script = [
        *("-m", "trl.scripts.sft", "--model_name_or_path", model.removesuffix("/config.json")),
        *("--dataset_name", data, "--output_dir", "out"),
        *("--max_steps", 8, "--per_device_train_batch_size", 1),
        *("--use_peft", "--lora_r", 4, "--lora_dropout", 0.1, "--learning_rate", 1e-3, "--dtype", "float32"),
        *("--use_cpu", "--bf16", "false", "--report_to", "none", "--ddp_find_unused_parameters", "false"),
    ]
    under_torchrun(tmp_path / "torchrun", script)
    run = Run(tmp_path, "--nproc-per-node", 2, script=script, patience=PATIENCE)
    try:
        for rank, step in enumerate((2, 4)):
            run.wait_for("commit", lambda event, step=step: event["step"] >= step)
            kill(run.pid("trainer", rank=rank))
            assert run.wait_for("restored")["tier"] == "memory"
        run.finish()
    finally:
        run.close()
    ours, theirs = (
        load_file(each / "out/adapter_model.safetensors") for each in (tmp_path, tmp_path / "torchrun")
    )
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    assert all(each.any() for each in ours.values())
