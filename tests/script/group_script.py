"""A loop for torchrun with `ft.Loop`. Its argument is JSON, with faults that each strike once.

A fault is `[rank, kind, place]`. The place is a step, during whose first batch it strikes, or "end".
With `logs` it may also be "top" and the number of a restart.
"""

import csv
import ctypes
import json
import logging
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from viceroy import ft

settings = json.loads(sys.argv[1])
rank = int(os.environ["RANK"])


def strike(place):
    for number, (victim, kind, where) in enumerate(settings.get("faults", [])):
        mark = Path(f"{settings['result']}.struck{number}")
        if victim != rank or where != place or mark.exists():
            continue
        if kind == "always":
            raise ValueError("this sample is always bad")
        mark.touch()
        if kind == "raise":
            raise ValueError("a passing fault")
        if kind == "hang":
            ctypes.PyDLL(None).pause()
        if kind == "work":  # Longer than --step-timeout, with no step.
            began = time.monotonic()
            while time.monotonic() < began + settings["work"]:
                time.sleep(0.01)
                time.sleep(0.01)
        else:
            os.kill(os.getpid(), {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}[kind])


def add_to(tensors, step):
    table, *average = tensors
    table[step, 1] += 1
    for mean, weight in zip(average, model.parameters(), strict=True):
        mean.mul_(0.9).add_(weight.data, alpha=0.1)


def write_logs(line):
    logging.warning(line)
    if rank == 0:
        table.writerow(line.split())
    else:
        with Path("appended.log").open("a") as file:
            print(line, file=file)


def train(model, first_step):
    inputs = torch.randn(
        settings.get("samples", 70), 8, generator=torch.Generator().manual_seed(settings.get("data", 0))
    )
    data = TensorDataset(inputs, inputs.sin().sum(1, keepdim=True))
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=4, sampler=sampler, drop_last=False)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    totals, batches = {"epochs": []}, 0
    loop = ft.Loop(model, optimizer, state={"totals": totals})
    for epoch in loop.epochs(settings.get("epochs", 3)):
        sampler.set_epoch(epoch)
        totals["epochs"].append(0.0)
        for index, (x, y) in enumerate(loop.batches(loader)):
            strike(first_step + loop.step + 1)
            loop.loss = loss = nn.functional.mse_loss(model(x.to(device)), y.to(device))
            (loss / (batches := batches + 1)).backward()
            totals["epochs"][-1] += loss.item()
            if settings.get("logs"):
                write_logs(f"{epoch} {index} {loss.item()}")
            if index % 2 or index + 1 == len(loader):
                optimizer.step()
                optimizer.zero_grad()
                if settings.get("average") and loop.step > 5:
                    add_to([each.data for each in through_data], loop.step)
                    add_to(counted, loop.step)
                if Path("slow").exists():
                    time.sleep(0.1)
        schedule.step()
    return loop.step, totals, loss.item()


if settings.get("logs"):
    logging.basicConfig(filename=f"rank{rank}.log", filemode="w")
    Path("settings.txt").write_text(sys.argv[1])
    Path("appended.log").write_text("All ranks empty this one.\n")
    if rank == 0:
        table = csv.writer(open("table.log", "w", newline="", encoding="utf-8-sig"))  # noqa: SIM115
        table.writerow(["epoch", "batch", "loss"])
    strike(f"top{os.environ['TORCHELASTIC_RESTART_COUNT']}")
dist.init_process_group("gloo")
device = settings.get("device", "cpu")
torch.manual_seed(0)
width = settings.get("width", 16)
model = nn.Sequential(nn.Linear(8, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, 1))
model.to(device)
if settings.get("fsdp"):
    from torch.distributed.fsdp import fully_shard

    fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
else:
    model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-4)
if settings.get("average"):  # Torch counts the changes of only one of the two.
    counted = [torch.zeros(1 << 12, 1 << 8, device=device), *map(torch.zeros_like, model.parameters())]
    through_data = [each.clone() for each in counted]
torch.manual_seed(rank)
results = []
for _ in range(settings.get("trainings", 1)):
    results.append(train(model, sum(steps for steps, _, _ in results)))
strike("end")
if settings.get("average"):
    results = [through_data[0].sum().item(), all(map(torch.equal, through_data, counted))]
weights = [getattr(each, "to_local", each.detach)().tolist() for each in model.state_dict().values()]
Path(f"{settings['result']}.{rank}").write_text(json.dumps([results, weights]))
dist.destroy_process_group()
