"""A user's script: `user_script.py plain|ddp|fsdp FOLDER`. Replica 1 is killed once, in its fourth step."""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

STEPS, BATCH = 12, 8


def make():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 33), nn.Tanh(), nn.Linear(33, 1))


def loss_of(model, samples):
    inputs = (torch.tensor(samples)[:, None] + torch.arange(3.0)).cos()
    return (model(inputs)[:, 0] - inputs.prod(1)).square().mean()


def optimizer_for(model):
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)


def main(kind, folder):
    from viceroy import ft

    model = inner = make()
    if kind != "plain":
        dist.init_process_group("gloo")
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif kind == "fsdp":
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = optimizer_for(model)
    job = ft.Job(model, optimizer, steps=STEPS, global_batch=BATCH, micro_batch=2)
    for step in job.steps():
        for batch in step:
            if (job.seat.replica, job.seat.rank, step.number) == (1, 0, 4) and not (folder / "died").exists():
                (folder / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            batch.backward(loss_of(model, batch.samples))
        optimizer.step()
    weights = {name: w.full_tensor() if kind == "fsdp" else w for name, w in inner.state_dict().items()}
    torch.save(weights, folder / f"{job.seat.replica}-{job.seat.rank}.pt")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
