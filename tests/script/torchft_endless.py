"""A TorchFT script that never ends, and logs a digest of its weights after each commit.

Its schedule advances after discarded steps too, so replicas stay alike only if all discard or none does.
"""

import hashlib
import os
import sys
import time
from pathlib import Path

import torch
import torchft_script as script

from viceroy import ft
from viceroy._base.tensors import local

folder, ranks = Path(sys.argv[1]), int(os.environ["WORLD_SIZE"])
replica, rank = int(os.environ["REPLICA_GROUP_ID"]), os.environ["RANK"]
model = script.make(replica)
manager = ft.Manager(ft.ProcessGroupGloo(), None, None, 1, use_async_quorum=sys.argv[2] == "async")
if ranks > 1:
    script.shard(model, manager, "cpu")
wrapped = model if ranks > 1 else ft.DistributedDataParallel(manager, model, bucket_cap_mb=0.005)
inner = script.optimizer_for(model)
schedule = torch.optim.lr_scheduler.LambdaLR(inner, lambda tries: 1 / (1 + tries % 7))
for name, part in {"model": model, "optimizer": inner, "schedule": schedule}.items():
    manager.register_state_dict_fn(name, part.load_state_dict, part.state_dict)
optimizer = ft.Optimizer(manager, inner)

with (folder / f"{os.getpid()}.log").open("w", buffering=1) as log:
    while True:
        optimizer.zero_grad()
        script.loss_of(wrapped, 100 * manager.current_step() + replica).backward()
        time.sleep(0.01)  # Faults are to strike after results were handed back, too.
        step = manager.current_step()
        optimizer.step()
        schedule.step()
        if manager.current_step() > step:
            weights = b"".join(local(p).detach().numpy().tobytes() for p in model.parameters())
            print(rank, step, schedule.last_epoch, hashlib.sha256(weights).hexdigest(), file=log)
