"""A script with one replica: `lone_script.py KIND FOLDER [STEP=FAULT ...]`. Each fault strikes once, except
`always`. Its model has BatchNorm, dropout, a frozen layer, two optimizers and a schedule."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from viceroy import ft

STEPS = 14


def strike(fault, mark):
    if mark.exists() and fault != "always":
        return
    mark.touch()
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    raise ArithmeticError("the loop has a bug")


def main(kind, folder, faults):
    torch.manual_seed(0)
    layers = [
        nn.Linear(3, 200),
        nn.BatchNorm1d(200),
        nn.Linear(200, 200),
        nn.Dropout(0.1),
        nn.Linear(200, 200),
    ]
    model = inner = nn.Sequential(*layers, nn.Tanh(), nn.Linear(200, 1))
    model[2].requires_grad_(False)
    if kind == "ddp":
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    first = torch.optim.AdamW(inner[:5].parameters(), 0.01)
    second = torch.optim.SGD(inner[6].parameters(), 0.01, momentum=0.9)
    schedule = torch.optim.lr_scheduler.ExponentialLR(first, 0.9)
    diloco = ft.DiLoCo(2) if kind == "diloco" else None
    job = ft.Job(model, [first, second], steps=STEPS, global_batch=16, micro_batch=8, diloco=diloco)
    for step in job.steps():
        if kind == "touching":
            with torch.no_grad():
                inner[4].weight.mul_(0.99)
        for batch in step:
            inputs = (torch.tensor(batch.samples)[:, None] + torch.arange(3.0)).cos()
            batch.backward((model(inputs)[:, 0] - inputs.prod(1)).square().mean())
        if str(step.number) in faults and job.seat.rank == job.seat.ranks - 1:
            while step.number > 10 and not list(folder.parent.glob(f"{folder.name}-run/checkpoints/step-*6")):
                time.sleep(0.01)  # The fault must not cost the checkpoint that the test compares.
            strike(faults[str(step.number)], folder / f"struck-{job.seat.replica}-{step.number}")
        first.step()
        second.step()
        schedule.step()
    torch.save(inner.state_dict(), folder / f"{job.seat.replica}-{job.seat.rank}.pt")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), dict(each.split("=") for each in sys.argv[3:]))
