"""A script for torchrun that knows nothing of Viceroy. Step 30 lasts while the file `hold` exists."""

import time
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed


class Hold(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        time.sleep(0.05)
        while state.global_step == 30 and Path("hold").exists():
            Path("holding").touch()
            time.sleep(0.05)


set_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=16, n_embd=16, n_layer=1, n_head=2))
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (100, 16))]
quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}
arguments = TrainingArguments("out", max_steps=40, per_device_train_batch_size=2, **quiet)
Trainer(model, arguments, train_dataset=rows, callbacks=[Hold()]).train()
if arguments.process_index == 0:
    torch.save(model.state_dict(), "weights.pt")
torch.distributed.destroy_process_group()
