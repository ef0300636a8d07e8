"""A model of Llama 3.2 1B's shape under Hugging Face's Trainer, as a script for torchrun would train it."""

import sys

import mishaps
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

steps, save_steps = map(int, sys.argv[1:])
on_gpu = torch.cuda.is_available()
scale = 1 if on_gpu else 32  # Without a GPU it only shows that the benchmark runs.


class Clock(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_save &= state.global_step < steps
        mishaps.did("large", state.global_step)


config = LlamaConfig(
    vocab_size=128256 // scale,
    hidden_size=2048 // scale,
    intermediate_size=8192 // scale,
    num_hidden_layers=max(16 // scale, 1),
    num_attention_heads=32 // scale,
    num_key_value_heads=max(8 // scale, 1),
    tie_word_embeddings=True,
)
torch.manual_seed(0)
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(config.vocab_size, [1024, 2048 // scale])]
with torch.device("cuda" if on_gpu else "cpu"):
    model = AutoModelForCausalLM.from_config(config)
args = TrainingArguments(
    "large",
    max_steps=steps,
    save_steps=save_steps,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=4,
    bf16=on_gpu,
    use_cpu=not on_gpu,
    report_to="none",
    disable_tqdm=True,
    ddp_find_unused_parameters=False,
)
Trainer(model, args, train_dataset=data, callbacks=[Clock()]).train(get_last_checkpoint("large"))
