"""The examples' training steps, replayed, beside the same steps as SPMD programs on torch.distributed."""

import fnmatch
import importlib
import socket
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from tensor_parallel import RULES
from torch.distributed.tensor import DeviceMesh, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication
from transformer import PRELOAD, STEPS, batches, make_model, make_optimizer, next_token_loss

from viceroy.actor import Actor, endpoint, this_host
from viceroy.spmd import setup_torch_elastic_env
from viceroy.tensor import inspect, remote, to_mesh

PROCS, ROUNDS = 2, 15  # A proc for each core of the smallest machine that runs this.

Step = Callable[[torch.Tensor], torch.Tensor]


def data_parallel() -> Step:
    model = make_model()
    optimizer = make_optimizer(model.parameters())

    def step(batch: torch.Tensor) -> torch.Tensor:
        tokens = batch.chunk(PROCS)[dist.get_rank()]
        loss = next_token_loss(model(tokens[:, :-1]), tokens)
        loss.backward()
        grads = [parameter.grad for parameter in model.parameters()]
        dist.all_reduce(flat := torch.cat([grad.flatten() for grad in grads]))
        for grad, mean in zip(grads, flat.div_(PROCS).split([grad.numel() for grad in grads]), strict=True):
            grad.copy_(mean.view_as(grad))
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss := loss.detach())
        return loss / PROCS

    return step


def tensor_parallel() -> Step:
    model, mesh = make_model(), DeviceMesh("cpu", list(range(PROCS)))
    for name, whole in list(model.named_parameters()):
        rules = (Shard(axes["tp"]) for pattern, axes in RULES.items() if fnmatch.fnmatchcase(name, pattern))
        layout = [next(rules, Replicate())]
        parameter = torch.nn.Parameter(distribute_tensor(whole.detach(), mesh, layout))
        parameter.register_hook(lambda grad, layout=layout: grad.redistribute(mesh, layout))
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, parameter)
    for name, module in model.named_modules():
        if name.endswith((".out", ".down")):
            module.register_forward_hook(
                lambda module, inputs, output: output.redistribute(mesh, [Replicate()])
            )
    optimizer = make_optimizer(model.parameters())

    def step(tokens: torch.Tensor) -> torch.Tensor:
        with implicit_replication():
            loss = next_token_loss(model(tokens[:, :-1]), tokens)
            loss.backward()
            optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


class Program(Actor):
    """One rank. It has its data already, and hears from the controller only once a round."""

    def __init__(self, kind: str, threads: int) -> None:
        torch.set_num_threads(threads)
        dist.init_process_group("gloo")
        self.step, self.batches = globals()[kind](), list(batches())

    @endpoint
    def run(self) -> float:
        loss = [self.step(batch) for batch in self.batches][-1]
        return (loss.full_tensor() if hasattr(loss, "full_tensor") else loss).item()


def compare(kind: str) -> dict[str, list[float]]:
    """Seconds a step. The two take turns, so that a drift in the machine's speed reaches both."""
    dim = {"data_parallel": "dp", "tensor_parallel": "tp"}[kind]
    ours, theirs = (this_host().spawn_procs({dim: PROCS}, preload=PRELOAD) for _ in range(2))
    with ours.activate():
        threads = remote(torch.get_num_threads).call().get().get(0)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    setup_torch_elastic_env(theirs, "127.0.0.1", port)
    program = theirs.spawn("program", Program, kind, threads)
    step, data = importlib.import_module(kind).make_step(ours), list(batches())
    runs = {
        "replayed": lambda: inspect([step(to_mesh(batch, ours)) for batch in data][-1]).item(),
        "spmd": lambda: program.run.call().get().get(0),
    }
    times: dict[str, list[float]] = {name: [] for name in runs}
    for turn in range(1 + ROUNDS):
        losses = []
        for name in sorted(runs, reverse=turn % 2 == 0):
            start = time.perf_counter()
            losses.append(runs[name]())
            times[name].append((time.perf_counter() - start) / STEPS)
        assert abs(losses[0] - losses[1]) < 1e-3, f"the two steps compute different losses: {losses}"
    for procs in (ours, theirs):
        procs.kill().get(60)
    return {name: taken[1:] for name, taken in times.items()}
