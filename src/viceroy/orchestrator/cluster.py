"""A run's machines, as the manager sees them."""

import asyncio
from dataclasses import dataclass
from typing import Protocol

from viceroy import ft
from viceroy._base import routes
from viceroy.actor import Extent, HostMesh, Shape
from viceroy.job.worker_job import Worker
from viceroy.orchestrator.policy import Host

_ANSWER_SECONDS = 3.0
_MOST_COMPARED = 4


class HostProvider(Protocol):
    """The scheduler that the hosts come from."""

    @property
    def preemptible(self) -> bool:
        """Whether it may take hosts back, after a SIGTERM."""

    def warned(self) -> bool:
        """Whether it has said that it is about to take most of them back."""

    async def replace(self, lost: Worker, avoid: list[str]) -> tuple[Worker, HostMesh]:
        """Waits for a host in place of that one, and prepares it for the workload."""


@dataclass
class Cluster:
    """A host's number is its place in both lists, as it is in the policy."""

    hosts: list[HostMesh]
    workers: list[Worker]
    lighthouse: str | None
    """Where it listens on this machine. With None it runs on a host, since those cannot dial this machine or
    may outlive it."""
    network: ft.Network | None
    provider: HostProvider | None = None
    gpus: int = 0
    """On each host."""
    gpu_name: str = ""
    """If all are alike."""
    shared_out: bool = True
    """Whether all hosts see the controller's `--out`."""
    shared_checkpoints: bool = True

    def described(self, host: int) -> Host:
        """As the policy first knows it."""
        worker = self.workers[host]
        return Host(worker.host, routes.is_here(worker.host, worker.address))

    def mesh(self, hosts: list[int]) -> HostMesh:
        """Those hosts, in that order."""
        addresses = [self.hosts[host]._addresses()[0] for host in hosts]
        return HostMesh(addresses, Shape.of(Extent(["hosts"], [len(addresses)])))

    async def probe(self, host: int) -> int | None:
        """The pid of the host's agent, or None if that does not answer soon."""
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                return int((await self.hosts[host].agent_pids())[0])
        except (RuntimeError, TimeoutError):
            return None

    async def is_cut_off(self, host: int, others: list[int]) -> bool:
        """Whether it is silent while one of the others answers, so that the fault is not this machine's."""
        compared = [other for other in others if other != host][:_MOST_COMPARED]
        own, *theirs = await asyncio.gather(*map(self.probe, [host, *compared]))
        return not own and any(theirs)
