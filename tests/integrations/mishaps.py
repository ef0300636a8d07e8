"""For the scripts here, which know nothing of Viceroy: kills at chosen places, and a record of the result."""

import hashlib
import json
import os
import signal
import time
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
KILLS = json.loads(os.environ.get("KILLS", "[]"))

if torch.cuda.is_available() and torch.cuda.device_count() < RANKS:
    # NCCL takes several ranks on one card only if they seem to be on different hosts.
    os.environ |= {"NCCL_HOSTID": str(RANK), "NCCL_SOCKET_IFNAME": "lo", "LOCAL_RANK": "0"}


def reach(place):
    """Kills one rank, the first time that it gets to a place in KILLS. The ranks take turns."""
    if place in KILLS and KILLS.index(place) % RANKS == RANK and not Path(f"killed {place}").exists():
        Path(f"killed {place}").touch()
        os.kill(os.getpid(), signal.SIGKILL)


def did(name, step):
    """Notes the end of a step."""
    if RANK == 0:
        with open("steps.txt", "a") as steps:
            print(name, step, time.time(), os.getpid(), file=steps)
    reach(f"{name} step {step}")


def _local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def digest(tensors):
    """Of this rank's shards."""
    result = hashlib.sha256()
    for tensor in tensors:
        result.update(
            _local(tensor).detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
        )
    return result.hexdigest()


def report(name, weights, **result):
    """A script that trains several times goes through the earlier ones again, and reports each once more."""
    reach(f"{name} after training")
    weights = [_local(each).detach().cpu() for each in weights]
    torch.save(weights, f"weights-{name}-{RANK}.pt")
    with open(f"result-{name}-{RANK}.json", "a") as file:
        print(
            json.dumps({"weights": digest(weights), **result}, default=lambda each: each.tolist()), file=file
        )
