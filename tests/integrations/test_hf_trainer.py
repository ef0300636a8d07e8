import importlib.util
import time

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


@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.heavy)])
def test_trainer_ends_as_under_torchrun_through_kills(tmp_path, whole):
    kills = everywhere("best") if whole else ["best step 8", "best evaluation 10"]
    run = check_through_kills(tmp_path, [SCRIPT, "best"], kills, PRELOAD, forked=not whole)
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
@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")
def test_deepspeeds_zero(tmp_path):
    kills = ["zero2 step 4", "zero2 saving 10", "zero3 step 4", "zero3 step 11"]
    check_through_kills(tmp_path, [SCRIPT, "zero2", "zero3"], kills, PRELOAD, forked=True)


@pytest.mark.heavy
def test_a_reference_model_comes_back_if_training_changes_it_after_all(tmp_path, monkeypatch):
    import torch
    import transformers
    from restarts import Fault, Launch

    from viceroy.integrations import hf_trainer

    monkeypatch.setattr(transformers.Trainer, "train", transformers.Trainer.train)
    hf_trainer.attach()

    def script(fault_at=None):
        class WithReference(transformers.Trainer):
            def compute_loss(self, model, inputs, **_):
                if self.state.global_step == fault_at:
                    raise Fault
                self.ref_model.weight.data.lerp_(model.weight.data, 0.1)
                return (model(inputs["input"]) - self.ref_model(inputs["input"]).detach()).square().mean()

        torch.manual_seed(0)
        args = transformers.TrainingArguments(tmp_path, max_steps=5, save_strategy="no", use_cpu=True)
        trainer = WithReference(torch.nn.Linear(4, 1), args, None, [{"input": x} for x in torch.randn(8, 4)])
        trainer.ref_model = torch.nn.Linear(4, 1)
        trainer.train()
        return trainer.ref_model.weight.tolist(), trainer.model.weight.tolist()

    launch = Launch(tmp_path / "checkpoints", monkeypatch)
    with pytest.raises(Fault):
        launch(script, 3)
    assert launch(script) == script()
    assert [each["step"] for each in launch.all("restored")] == [3]


@pytest.mark.heavy
def test_other_data_is_refused_and_transforms_that_go_by_the_clock_are_not(tmp_path, monkeypatch):
    import torch
    import transformers
    from restarts import Fault, Launch

    from viceroy.integrations import hf_trainer

    monkeypatch.setattr(
        transformers.Trainer, "train", transformers.Trainer.train
    )  # It is put back afterwards.
    hf_trainer.attach()

    class Net(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    def script(seed, noise, fault_at=None):
        class Strike(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                if state.global_step == fault_at:
                    raise Fault

        data = [{"x": row} for row in torch.randn(8, 4, generator=torch.Generator().manual_seed(seed))]
        args = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=2, max_steps=4, save_strategy="no", use_cpu=True
        )

        def collate(rows):
            return {"x": torch.stack([each["x"] for each in rows]) + noise()}

        return transformers.Trainer(Net(4, 1), args, collate, data, callbacks=[Strike()]).train().global_step

    launch = Launch(tmp_path / "checkpoints", monkeypatch)
    with pytest.raises(Fault):
        launch(script, 0, float, 3)
    with pytest.raises(RuntimeError, match="The data differs from that of the run up to step 2"):
        launch(script, 1, float)
    assert launch(script, 0, lambda: time.time_ns() % 10**6 / 10**6) == 4
    assert [each["step"] for each in launch.all("restored")] == [2, 2]


@pytest.mark.heavy
def test_a_feature_that_cannot_be_restored_is_named_and_runs(tmp_path):
    run = under_viceroy(tmp_path / "viceroy", [SCRIPT, "unknown"], flags=quickly(PRELOAD), ranks=1)
    assert "auto_find_batch_size" in str(run.all("unprotected"))
    assert not run.all("protected")
    assert (run.folder / "result-unknown-0.json").exists()


@pytest.mark.parametrize("name", [pytest.param(name, marks=needs_gpu) for name in ("fsdp", "fsdp1", "fp16")])
def test_on_a_gpu(tmp_path, name):
    kills = ["fp16 step 4", "fp16 step 11"] if name == "fp16" else everywhere(name)
    check_through_kills(tmp_path, [SCRIPT, name], kills, PRELOAD)
