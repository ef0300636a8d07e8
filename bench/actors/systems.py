"""One small interface over Viceroy, Monarch, Ray and bare sockets, so that all run the same workloads."""

import importlib
import os
import pickle
import socket
import time
from collections.abc import Callable
from typing import Any


def perform(job: str, argument: Any = None) -> Any:
    """What every system's actor does, apart from echo."""
    if job == "pid":
        return os.getpid()
    if job == "touch":  # A byte from every page, so that mapping lazily earns nothing.
        return int(argument[::4096].sum())
    if job == "sleep":
        return time.sleep(600)
    import torch

    model = torch.nn.Linear(64, 64)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(8, 64)).sum().backward()
    return optimizer.step()


class Meshes:
    """Viceroy or Monarch: only the import differs."""

    def __init__(self, package: str) -> None:
        self.package = package
        self.api: Any = importlib.import_module(f"{package}.actor")
        self.api.unhandled_fault_hook = lambda failure: None
        self.warm = {"preload": ["torch", "torch._dynamo"]} if package == "viceroy" else {}
        self.light = {"preload": []} if package == "viceroy" else {}

        class Worker(self.api.Actor):
            @self.api.endpoint
            def echo(self, value: Any) -> Any:
                return value

            @self.api.endpoint
            def do(self, job: str, argument: Any = None) -> Any:
                return perform(job, argument)

        self.worker = Worker

    def start(self, count: int, torch: bool = False) -> Any:
        procs = self.api.this_host().spawn_procs({"n": count}, **(self.warm if torch else self.light))
        return procs, procs.spawn("worker", self.worker)

    def stop(self, group: Any) -> None:
        group[0].stop().get()

    def sender(self, group: Any, method: str) -> Callable[..., Any]:
        return getattr(group[1].slice(n=0), method).call_one

    def wait(self, pending: Any) -> Any:
        return pending.get()

    def wait_all(self, pending: list[Any]) -> list[Any]:
        return [each.get() for each in pending]

    def call_all(self, group: Any, method: str, argument: Any) -> list[Any]:
        return list(getattr(group[1], method).call(argument).get().values())


class Ray:
    def __init__(self) -> None:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        import ray

        ray.init(
            _node_ip_address="127.0.0.1", include_dashboard=False, log_to_driver=False, logging_level="ERROR"
        )

        @ray.remote(num_cpus=0)
        class Worker:
            def echo(self, value: Any) -> Any:
                return value

            def do(self, job: str, argument: Any = None) -> Any:
                return perform(job, argument)

        self.ray, self.worker = ray, Worker
        self.wait = self.wait_all = ray.get

    def start(self, count: int, torch: bool = False) -> Any:
        return [self.worker.remote() for _ in range(count)]

    def stop(self, group: Any) -> None:
        for actor in group:
            self.ray.kill(actor)

    def sender(self, group: Any, method: str) -> Callable[..., Any]:
        return getattr(group[0], method).remote

    def call_all(self, group: Any, method: str, argument: Any) -> list[Any]:
        return self.ray.get([getattr(actor, method).remote(argument) for actor in group])


class Floor:
    """Forked processes that echo pickles over blocking Unix sockets."""

    def start(self, count: int) -> Any:
        group = []
        for _ in range(count):
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            if (pid := os.fork()) == 0:
                ours.close()
                while request := theirs.recv(4096):
                    theirs.send(pickle.dumps(pickle.loads(request)))
                os._exit(0)
            theirs.close()
            group.append((pid, ours))
        return group

    def stop(self, group: Any) -> None:
        for pid, link in group:
            link.shutdown(socket.SHUT_RDWR)
            os.waitpid(pid, 0)

    def sender(self, group: Any, method: str) -> Callable[..., Any]:
        link = group[0][1]
        return lambda value: link.send(pickle.dumps(value)) and link

    def wait(self, link: socket.socket) -> Any:
        return pickle.loads(link.recv(4096))

    def call_all(self, group: Any, method: str, argument: Any) -> list[Any]:
        for _, link in group:
            link.send(pickle.dumps(argument))
        return [self.wait(link) for _, link in group]


def load(name: str) -> Any:
    return {"ray": Ray, "floor": Floor}.get(name, lambda: Meshes(name))()
