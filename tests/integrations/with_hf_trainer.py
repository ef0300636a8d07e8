"""Trains with Hugging Face's Trainer, once for each name on the command line."""

import os
import random
import sys
from pathlib import Path

import mishaps
import numpy as np
import torch
from transformers import (
    AutoModelForCausalLM,
    EarlyStoppingCallback,
    LlamaConfig,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    default_data_collator,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint

TIMES = ("_runtime", "_per_second", "_time")


def example(i):
    ids = (torch.arange(16) * (i % 7 + 1) + i) % 61 + 3
    return {"input_ids": ids.tolist(), "labels": ids.tolist()}


def with_noise(examples):
    """Draws from every default generator, as a collator for masked language models does from one."""
    global collated
    collated += 1
    batch = default_data_collator(examples)
    batch["input_ids"][torch.rand(batch["input_ids"].shape) < 0.1] = random.randrange(8) + np.random.randint(
        8
    )
    batch["input_ids"][:, 0] = collated % 5 + own_generator.randrange(8)
    return batch


def llama():
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    tokens = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    config = LlamaConfig(num_hidden_layers=2, attention_dropout=0.1, **sizes, **tokens)
    return AutoModelForCausalLM.from_config(config)


class Watcher(TrainerCallback):
    """Has state that it declares nowhere."""

    def __init__(self, name):
        self.name, self.epochs, self.average, self.digests = name, 0, None, []
        self.generator = random.Random(0)

    def on_epoch_begin(self, args, state, control, model, **_):
        self.epochs += 1
        if self.name != "fsdp1" and not args.deepspeed:  # These have copies of their own, which would win.
            [p for p in model.parameters() if p.requires_grad][-1].data.mul_(0.9)

    def on_step_end(self, args, state, control, model, **_):
        self.digests.append(mishaps.digest(getattr(p, "ds_tensor", p) for p in model.parameters()))
        noise = torch.full([3], self.generator.random())
        self.average = noise if self.average is None else self.average.lerp_(noise, 0.5)
        steps_seen.append(state.global_step)
        mishaps.did(self.name, state.global_step)

    def on_prediction_step(self, args, state, control, **_):
        mishaps.reach(f"{self.name} evaluation {state.global_step}")


class Interrupted(Trainer):
    def save_model(self, *arguments, **options):
        super().save_model(*arguments, **options)
        mishaps.reach(f"{self.args.run_name} saving {self.state.global_step}")


def settings(name, **more):
    on_cpu = not torch.cuda.is_available()
    return {
        **{"output_dir": name, "run_name": name, "max_steps": 16, "learning_rate": 3e-3, "warmup_steps": 3},
        **{"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "logging_steps": 4},
        **{"save_steps": 5, "save_total_limit": 2, "report_to": "none", "disable_tqdm": True},
        **{"use_cpu": on_cpu, "bf16": False, "ddp_find_unused_parameters": False, **more},
    }


def plain(name, data=None, callbacks=(), **more):
    """An epoch on two ranks has 13 batches, so its seventh step is a short one."""
    return Interrupted(
        llama(),
        TrainingArguments(**settings(name, **more)),
        with_noise,
        data or [example(i) for i in range(52)],
        [example(i) for i in range(100, 108)],
        callbacks=list(callbacks),
    )


def best(name, **more):
    """No evaluation counts as better, so it stops at the fourth, after step 20."""
    return plain(
        name,
        callbacks=[EarlyStoppingCallback(3, early_stopping_threshold=100)],
        **{"max_steps": 40, "eval_strategy": "steps", "eval_steps": 5, "eval_on_start": True},
        **{"load_best_model_at_end": True, "greater_is_better": True, "report_to": "tensorboard", **more},
    )


def stream(name):
    from datasets import Dataset

    data = Dataset.from_list([example(i) for i in range(48)]).to_iterable_dataset(4)
    return plain(name, data.shuffle(seed=0, buffer_size=10))


def workers(name):
    return plain(name, dataloader_num_workers=1, train_sampling_strategy="group_by_length")


def continued(name):
    """Goes on from the middle of an epoch, where `begun` has left its checkpoint."""
    return plain(name, output_dir="begun")


def zero(name, stage):
    """Accelerate ignores DeepSpeed under `use_cpu`, and without it must be told to use Gloo."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled at each first use.
    sizes = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    buckets = {
        "stage": stage,
        "reduce_bucket_size": 4096,
        "allgather_bucket_size": 4096,
        "overlap_comm": False,
    }
    buckets["stage3_param_persistence_threshold"] = 100
    config = {"zero_optimization": buckets, "gradient_clipping": "auto", **sizes}
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    return plain(name, deepspeed=config, use_cpu=False, ddp_backend=backend, optim="adamw_torch")


def words():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    names = ["<pad>", "<eos>", "<unk>", *map(str, range(61))]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(names)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>")


def counting(first, count, stride=1):
    return "".join(f" {(first + stride * i) % 61}" for i in range(count))


def sft(name):
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    data = Dataset.from_list([{"text": counting(i, 4 + i % 9)} for i in range(52)])
    lora = LoraConfig(r=4, lora_dropout=0.1, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    options = {"train_dataset": data, "processing_class": words(), "peft_config": lora}
    return SFTTrainer(llama(), SFTConfig(**settings(name)), **options)


def dpo(name):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    pairs = [
        {"prompt": counting(i, 3), "chosen": counting(i + 3, 4), "rejected": counting(i, 4, 7)}
        for i in range(52)
    ]
    config = DPOConfig(**settings(name, sync_ref_model=True, ref_model_sync_steps=3, disable_dropout=False))
    return DPOTrainer(
        llama(), llama(), config, train_dataset=Dataset.from_list(pairs), processing_class=words()
    )


TRAINERS = {
    **{each.__name__: each for each in (plain, best, stream, workers, continued, sft, dpo)},
    "begun": lambda name: plain(name, max_steps=3),
    "logged": lambda name: plain(name, report_to=["wandb", "mlflow"], logging_steps=1),
    "unknown": lambda name: plain(name, auto_find_batch_size=True, max_steps=3),
    "fsdp": lambda name: best(name, fsdp=True, bf16=True, full_determinism=True),
    "fsdp1": lambda name: best(name, fsdp=True, fsdp_config={"version": 1}, bf16=True, full_determinism=True),
    "zero2": lambda name: zero(name, 2),
    "zero3": lambda name: zero(name, 3),
    "fp16": lambda name: plain(name, fp16=True, full_determinism=True),
}

for name in sys.argv[1:]:
    set_seed(0)
    collated, own_generator, steps_seen = 0, random.Random(0), []
    trainer, watcher = TRAINERS[name](name), Watcher(name)
    trainer.add_callback(watcher)
    out = trainer.args.output_dir
    resumes = name in ("best", "continued") and os.path.isdir(out)
    output = trainer.train(get_last_checkpoint(out) if resumes else None)
    trainer.accelerator.wait_for_everyone()
    state = trainer.state
    mishaps.report(
        name,
        weights=[getattr(each, "ds_tensor", each) for each in trainer.model.parameters()],
        callback=[watcher.epochs, watcher.average, watcher.digests, steps_seen],
        history=[{k: v for k, v in entry.items() if not k.endswith(TIMES)} for entry in state.log_history],
        state=[output.global_step, output.training_loss, state.best_model_checkpoint, state.best_metric],
        checkpoints=name != "begun" and sorted(map(str, Path(out).glob("checkpoint-*/*"))),
        next_random=torch.rand(1),
    )
torch.distributed.destroy_process_group()
