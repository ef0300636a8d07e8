"""One training loop for both launchers: `loop.py viceroy|torchrun FOLDER`.

A micro-batch also sleeps, as a GPU's host does, so that three nodes on two cores do not slow one another.
"""

import os
import signal
import sys
import time
from concurrent.futures import Future
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

NODES, MICRO_BATCHES, MICRO_BATCH, PACE = 3, 12, 8, 0.02
WINDOW, KILLS = 40, (50, 150, 250)
STEPS = KILLS[-1] + WINDOW + 1


def loss_of(model: nn.Module, samples: range) -> torch.Tensor:
    time.sleep(PACE)
    inputs = (torch.tensor(samples)[:, None] * torch.arange(64.0)).cos()
    return (model(inputs)[:, 0] - inputs.sum(1)).square().mean()


def before(step: int, node: int, folder: Path) -> None:
    if node == 1 and step in KILLS and not (mark := folder / f"killed-{step}").exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def after(step: int, node: int, folder: Path) -> None:
    if node == 0:
        with (folder / "times").open("a") as log:
            print(step, time.time(), file=log)


def with_viceroy(model: nn.Module, optimizer: torch.optim.Optimizer, folder: Path) -> None:
    from viceroy import ft

    job = ft.Job(
        model, optimizer, steps=STEPS, global_batch=MICRO_BATCHES * MICRO_BATCH, micro_batch=MICRO_BATCH
    )
    for step in job.steps():
        for batch in step:
            loss = loss_of(model, batch.samples)
            before(step.number, job.seat.replica, folder)
            batch.backward(loss)
        optimizer.step()
        after(step.number, job.seat.replica, folder)


def with_torchrun(model: nn.Module, optimizer: torch.optim.Optimizer, folder: Path) -> None:
    """The first node begins a checkpoint in the background after each step that finds the last one whole."""

    def state() -> dict:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    whole = [int(each.parent.name) for each in folder.glob("*/.metadata")]
    if done := max(whole, default=0):
        dcp.load(saved := state(), checkpoint_id=folder / str(done), no_dist=True)
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    torch.distributed.init_process_group("gloo")
    node, share = torch.distributed.get_rank(), MICRO_BATCHES // NODES
    writing: Future | None = None
    parallel = nn.parallel.DistributedDataParallel(model)
    for step in range(done + 1, STEPS + 1):
        optimizer.zero_grad()
        for index in range(share):
            first = ((step - 1) * MICRO_BATCHES + node * share + index) * MICRO_BATCH
            parallel.require_backward_grad_sync = index == share - 1
            loss = loss_of(parallel, range(first, first + MICRO_BATCH)) / share
            before(step, node, folder)
            loss.backward()
        optimizer.step()
        if node == 0 and (not writing or writing.done()):
            if writing:
                writing.result()
            writing = dcp.async_save(state(), checkpoint_id=folder / str(step), no_dist=True)
        after(step, node, folder)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 1))
    train = with_viceroy if sys.argv[1] == "viceroy" else with_torchrun
    train(model, torch.optim.AdamW(model.parameters()), Path(sys.argv[2]))
