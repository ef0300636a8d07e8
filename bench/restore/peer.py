"""The peer, under `torchrun --max-restarts`: `peer.py FOLDER SETTINGS`.

A plain loop saves with `torch.distributed.checkpoint.async_save`, through pinned memory that it keeps. Once
two checkpoints are whole it kills itself, and its successor loads the last. Both log to FOLDER/times.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from viceroy.train.data import Samples
from viceroy.train.model import build_model
from viceroy.train.models.passes import build_optimizer, next_token_loss
from viceroy.train.settings import make_config

CALM_STEPS = 5


def main() -> None:
    folder, config = Path(sys.argv[1]), make_config(**json.loads(sys.argv[2]))
    device = torch.device("cuda" if config.device == "gpu" else "cpu")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    restarted = int(os.environ["TORCHELASTIC_RESTART_COUNT"]) > 0
    model = build_model(config.shape, 0, device, initialise=not restarted)
    optimizer = build_optimizer(model, config)

    def note(what: str) -> None:
        with (folder / "times").open("a") as times:
            print(what, time.time(), file=times)

    def state() -> dict:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def step(what: str) -> None:
        for _ in range(config.global_batch // config.micro_batch):
            with torch.autocast(device.type, torch.bfloat16, config.precision == "bf16"):
                tokens = torch.randint(256, (config.micro_batch, config.seq_len + 1))
                loss = next_token_loss(model, Samples.of_tokens(tokens))
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        note(what)

    if restarted:
        dcp.load(saved := state(), checkpoint_id=folder / "1")
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
        return step("restarted")
    writer = dcp.FileSystemWriter(folder, thread_count=4, cache_staged_state_dict=device.type == "cuda")
    for save in range(2):  # The first pins the memory.
        for _ in range(CALM_STEPS if save else 1):
            step("calm" if save else "first")
        writing = dcp.async_save(state(), checkpoint_id=folder / str(save), storage_writer=writer)
        if not save:
            writing.result()
            step("first")
        while not writing.done():
            step("saving")
    note("killed")
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
