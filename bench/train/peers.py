"""One process of a peer's run. `peer_runs.py` starts these with the Python of `.venv-peers`.

The trainers use Viceroy's own model, samples, optimizer and schedule, so only the machinery differs.
"""

import argparse
import contextlib
import importlib
import json
import os
import pickle
import socket
import threading
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import paced
import torch
import torch.distributed as dist

from viceroy.train.config import Config
from viceroy.train.data import Corpus
from viceroy.train.model import build_model
from viceroy.train.models.passes import build_optimizer, next_token_loss

# TorchFT's timeouts for operations are those of its published run; the others are cut to suit one machine.
OPERATION_TIMEOUT = timedelta(seconds=int(os.environ.get("OPERATION_TIMEOUT", 5)))
# The join timeout must outlast a step. At its default of 100 ms, each replica that rejoins can push out the
# slowest one, which then heals and does the same, for hundreds of steps.
JOIN_TIMEOUT_MS = int(os.environ.get("JOIN_TIMEOUT_MS", 500))
LIGHTHOUSE_TIMES = {"join_timeout_ms": JOIN_TIMEOUT_MS, "quorum_tick_ms": 10, "heartbeat_timeout_ms": 1000}

ALL_REDUCE_BYTES = 64 << 20
ALL_REDUCE_WARM_UPS = 3
ALL_REDUCE_ROUNDS = 21


def record(folder: Path, **fields: Any) -> None:
    # One appending write, so that processes share the file and a kill tears no line.
    with open(folder / "records.jsonl", "ab", buffering=0) as file:
        file.write(json.dumps(fields).encode() + b"\n")


def load_job(folder: Path) -> tuple[Config, Corpus]:
    config, corpus = pickle.loads((folder / "job.pickle").read_bytes())
    return config, corpus


class Trainer:
    """What the two peers have in common. A replica always takes the same share of a step."""

    def __init__(self, folder: Path, replica: int) -> None:
        self.folder, self.replica = folder, replica
        self.config, self.corpus = load_job(folder)
        self.share = range(replica, self.config.micro_batches, self.config.replicas)
        self.device = "cuda" if self.config.device == "gpu" else "cpu"
        self.model = build_model(self.config.shape, self.config.seed, self.device, "BLANK" not in os.environ)
        if self.config.compile:
            self.model.compile_parts()
        self.optimizer = build_optimizer(self.model, self.config)
        self.loss = torch.zeros(())
        self.pace = paced.micro_batch if "PACED" in os.environ else contextlib.nullcontext

    def backward(self, model: torch.nn.Module, step: int, micro_batch: int) -> None:
        config = self.config
        first = step * config.global_batch + micro_batch * config.micro_batch
        with torch.autocast(self.device, torch.bfloat16, enabled=config.precision == "bf16"):
            loss = next_token_loss(model, self.corpus.batch(first, first + config.micro_batch))
        (loss * (config.replicas / config.micro_batches)).backward()  # Both peers average over replicas.
        self.loss = loss.detach()

    def update(self, step: int, contributed: bool) -> None:
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.config.optimizer.clip_norm)
        for group in self.optimizer.param_groups:
            group["lr"] = self.config.optimizer.lr * self.config.lr_factor(step)
        self.optimizer.step()
        who = {"replica": self.replica, "pid": os.getpid(), "contributed": contributed}
        loss = self.loss.item()  # On a GPU this waits for the update.
        record(self.folder, time=time.time(), step=step + 1, loss=loss, **who)


def join(folder: Path, rank: int, size: int, backend: str = "gloo") -> None:
    # NCCL takes ranks on one card only if they seem to be on different hosts.
    os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", LOCAL_RANK="0")
    store = dist.FileStore(str(folder / "store"), size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=120))


def ddp(folder: Path, replica: int, replicas: int) -> None:
    trainer = Trainer(folder, replica)
    join(folder, replica, replicas, "nccl" if trainer.device == "cuda" else "gloo")
    model = torch.nn.parallel.DistributedDataParallel(
        trainer.model, gradient_as_bucket_view=trainer.device == "cuda"
    )
    for step in range(trainer.config.steps):
        trainer.optimizer.zero_grad()
        for micro_batch in trainer.share:
            with contextlib.nullcontext() if micro_batch == trainer.share[-1] else model.no_sync():
                trainer.backward(model, step, micro_batch)
        trainer.update(step, contributed=True)
    dist.barrier()
    dist.destroy_process_group()


def alone(folder: Path, replica: int, _replicas: int) -> None:
    """One replica's share of the work, with no peers and no machinery."""
    trainer = Trainer(folder, replica)
    for step in range(trainer.config.steps):
        trainer.optimizer.zero_grad()
        for micro_batch in trainer.share:
            trainer.backward(trainer.model, step, micro_batch)
        trainer.update(step, contributed=True)


def import_torchft() -> Any:
    # It advertises the host's name, which need not resolve in a namespace that has only loopback.
    socket.gethostname = lambda: "localhost"
    name = os.environ.get("LIBRARY", "torchft")  # Or viceroy.ft, for the same script with its import changed.
    importlib.import_module(f"{name}.coordination")
    importlib.import_module(f"{name}.checkpointing.pg_transport")
    return importlib.import_module(name)


def lighthouse(folder: Path, _replica: int, _replicas: int) -> None:
    config, _ = load_job(folder)
    server = import_torchft().coordination.LighthouseServer(
        bind="127.0.0.1:0", min_replicas=config.min_replicas, **LIGHTHOUSE_TIMES
    )
    record(folder, lighthouse=f"http://127.0.0.1:{server.address().rpartition(':')[2]}")
    threading.Event().wait()


def torchft(folder: Path, replica: int, _replicas: int) -> None:
    """Trains until it is killed."""
    library = import_torchft()
    trainer = Trainer(folder, replica)
    model, optimizer = trainer.model, trainer.optimizer

    # One flat gradient: TorchFT's wrapper of DistributedDataParallel does not survive a timed-out all-reduce.
    sizes = [weight.numel() for weight in model.parameters()]
    gradient = torch.zeros(sum(sizes), device=trainer.device)
    for weight, part in zip(model.parameters(), gradient.split(sizes), strict=True):
        weight.grad = part.view_as(weight)
    paced.add_ballast(model, fill="BLANK" not in os.environ)

    def load(state: dict[str, Any]) -> None:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    def state() -> dict[str, Any]:
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    group = library.ProcessGroupGloo(timeout=OPERATION_TIMEOUT)
    # TorchFT's docs name this as the fast way to heal. Gloo cannot send from a GPU.
    in_place = library.checkpointing.pg_transport.PGTransport(
        group, OPERATION_TIMEOUT, torch.device("cpu"), lambda: {"user": {"default": state()}}
    )
    record(folder, time=time.time(), joined=os.getpid())
    manager = library.Manager(
        pg=group,
        checkpoint_transport=in_place,
        load_state_dict=load,
        state_dict=state,
        min_replica_size=trainer.config.min_replicas,
        timeout=OPERATION_TIMEOUT,
        connect_timeout=OPERATION_TIMEOUT,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        replica_id=f"replica{replica}",
        hostname="127.0.0.1",
        init_sync=False,  # The seed already gives every replica the same weights.
    )
    while True:
        manager.start_quorum()
        gradient.zero_()
        for micro_batch in trainer.share:
            with trainer.pace():
                trainer.backward(model, manager.current_step(), micro_batch)
        manager.allreduce(gradient).wait()
        contributed = manager.is_participating()
        if manager.should_commit():
            trainer.update(manager.current_step() - 1, contributed)


def gloo_all_reduce(folder: Path, rank: int, size: int) -> None:
    join(folder, rank, size)
    tensor = torch.empty(ALL_REDUCE_BYTES // 4)
    seconds = []
    for _ in range(ALL_REDUCE_WARM_UPS + ALL_REDUCE_ROUNDS):
        tensor.fill_(rank + 1)
        dist.barrier()
        start = time.perf_counter()
        dist.all_reduce(tensor)
        seconds.append(time.perf_counter() - start)
        dist.barrier()  # Or an early rank's next fill would take a core from a late one.
    assert bool((tensor == size * (size + 1) // 2).all())
    record(folder, rank=rank, seconds=seconds[ALL_REDUCE_WARM_UPS:])
    dist.destroy_process_group()


def end_with_owner() -> None:
    os.read(0, 1)  # The owner never writes, so this returns when its end of the pipe is closed.
    os._exit(1)


def main() -> None:
    workers = {
        "ddp": ddp,
        "alone": alone,
        "torchft": torchft,
        "lighthouse": lighthouse,
        "gloo-allreduce": gloo_all_reduce,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("worker", choices=workers)
    parser.add_argument("folder", type=Path)
    parser.add_argument("index", type=int)
    parser.add_argument("count", type=int)
    flags = parser.parse_args()
    threading.Thread(target=end_with_owner, daemon=True).start()
    torch.set_num_threads(1)
    workers[flags.worker](flags.folder, flags.index, flags.count)


if __name__ == "__main__":
    main()
