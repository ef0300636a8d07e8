"""A proc on each host keeps the trainers' snapshots open while they restart. The manager keeps one there."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from viceroy.actor import ActorError, ProcMesh, SupervisionError
from viceroy.ft.snapshot_files import SnapshotHost
from viceroy.orchestrator.cluster import Cluster
from viceroy.orchestrator.lighthouse_client import Owner
from viceroy.orchestrator.policy.state import RunState
from viceroy.orchestrator.snapshot_holder import HolderActor
from viceroy.orchestrator.supervisors import end_procs
from viceroy.orchestrator.tasks import Tasks

_RETRY_SECONDS = 0.2
_STOP_SECONDS = 3.0


@dataclass(frozen=True)
class HolderHandle:
    """One holder, with all that a manager's successor needs to claim it."""

    procs: ProcMesh
    actor: Any


class SnapshotHolders:
    """A holder that dies is replaced for as long as its host has a replica. Its trainers do not notice."""

    def __init__(
        self,
        run: RunState,
        cluster: Cluster,
        owner: Owner,
        tasks: Tasks,
        live: dict[int, HolderHandle],
        on_spawn: Callable[[], None],
    ) -> None:
        self.live = live
        """By host."""
        self._run, self._cluster, self._owner, self._tasks = run, cluster, owner, tasks
        self._on_spawn = on_spawn
        self._keepers: dict[int, asyncio.Task[None]] = {}

    def _name(self, host: int) -> str:
        return f"snapshots-{self._owner.job}-{host}"

    def _ranks_on(self, host: int) -> set[tuple[int, int]]:
        """Each with its replica."""
        run = self._run
        return {
            (replica, rank)
            for replica in run.replicas_on(host)
            for rank in range(run.config.procs_per_replica)
            if run.replicas[replica].hosts[rank // run.config.procs_per_host] == host
        }

    def places(self, hosts: list[int]) -> list[SnapshotHost]:
        """What a replica on those hosts is told of each. Empty if the run takes no snapshots."""
        if self._run.config.snapshots == "off":
            return []
        return [SnapshotHost(self._name(host), len(self._ranks_on(host)), len(hosts)) for host in hosts]

    def follow_placement(self) -> None:
        """Gives a holder to each host that has a replica, and frees the memory of ranks that have gone."""
        if self._run.config.snapshots == "off":
            return
        for host in range(len(self._cluster.hosts)):
            if not (ranks := self._ranks_on(host)):
                if keeper := self._keepers.pop(host, None):
                    keeper.cancel()
                if handle := self.live.pop(host, None):
                    end_procs(handle.procs)
            elif host not in self._keepers:
                self._keepers[host] = self._tasks.start(self._keep(host))
            elif host in self.live:
                with contextlib.suppress(SupervisionError):
                    self.live[host].actor.keep_only.broadcast(ranks)

    async def _keep(self, host: int) -> None:
        owner = self._owner
        claims = host in self.live
        while True:
            with contextlib.suppress(ActorError, SupervisionError, RuntimeError):
                if not claims:
                    self._spawn(host)
                handle = self.live[host]
                if not claims or await handle.procs.claim(owner.term):
                    started = await handle.actor.introduce.call_one(owner.controller)
                    if not claims:
                        owner.feed(started)
                    await handle.actor.hold.call_one()
            claims = False
            if dead := self.live.pop(host, None):
                end_procs(dead.procs)
            await asyncio.sleep(_RETRY_SECONDS)
            while await self._cluster.probe(host) is None:
                await asyncio.sleep(_RETRY_SECONDS)

    def _spawn(self, host: int) -> None:
        config = self._run.config
        procs = self._cluster.hosts[host].spawn_procs(name="snapshots", lease=config.proc_lease_seconds)
        self.live[host] = HolderHandle(procs, procs.spawn("snapshots", HolderActor, config, self._name(host)))
        self._on_spawn()

    async def stop(self) -> None:
        """At the end of the run, which is the end of its snapshots."""
        ends = [end_procs(handle.procs) for handle in self.live.values()]
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*ends, return_exceptions=True), _STOP_SECONDS)
