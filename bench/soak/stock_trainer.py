"""A script for torchrun that knows nothing of Viceroy. It ends at the step in the file `last-step`."""

from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed


class EndOnRequest(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step >= int(Path("last-step").read_text())


set_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=256, n_positions=16, n_embd=128, n_layer=2, n_head=2))
model.frozen = torch.nn.Parameter(torch.randn(2 << 20), requires_grad=False)  # As under LoRA.
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(256, (500, 16))]
quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}
arguments = TrainingArguments("out", max_steps=10**6, per_device_train_batch_size=2, **quiet)
trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[EndOnRequest()])
trainer.train()
if arguments.process_index == 0:
    torch.save(model.state_dict(), "weights.pt")
torch.distributed.destroy_process_group()
