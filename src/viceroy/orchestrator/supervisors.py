"""The manager's `ReplicaActor`s: where each is started, and what is tried when one is not enough."""

import asyncio
import contextlib
import dataclasses
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Any

from viceroy.actor import ActorError, Future, ProcMesh, SupervisionError
from viceroy.actor._future import join
from viceroy.orchestrator.placement import NoHost, Placement
from viceroy.orchestrator.replica import ReplicaActor, backoff
from viceroy.orchestrator.replica_table import ReplicaTable
from viceroy.orchestrator.trainer import RunContext
from viceroy.runlog.events import Event

_STOP_SECONDS = 3.0


Handle = tuple[str, ProcMesh, Any]  # A supervisor's name, its proc and itself.


def end_procs(procs: ProcMesh) -> Future[None]:
    try:
        return procs.kill()
    except ValueError:  # It was an earlier manager's, and had ended before it could be claimed.
        return join()


class Supervisors:
    def __init__(
        self,
        run: RunContext,
        table: ReplicaTable,
        placement: Placement,
        handle: Callable[[Event], None],
        on_spawn: Callable[[], None],
    ) -> None:
        self._run, self._table, self._placement = run, table, placement
        self._handle, self._on_spawn = handle, on_spawn
        self.live: dict[int, Handle] = {}
        self.adopting: set[int] = set()
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._agents: dict[int, int] = {}

    def add(self, replica: int) -> None:
        self._tasks[replica] = asyncio.create_task(self._supervise(replica))

    def adopt(self, replica: int, handle: Handle | None, term: int) -> None:
        """From the manager before this one, which may have been between two supervisors."""
        self._tasks[replica] = asyncio.create_task(
            self._adopt(replica, handle, term) if handle else self._supervise(replica)
        )
        if handle:
            self.live[replica] = handle
            self.adopting.add(replica)

    async def _adopt(self, replica: int, handle: Handle, term: int) -> None:
        name, procs, actor = handle
        if not await procs.claim(term):
            return self._run.manager.send({"event": "mesh_failed", "name": name, "cause": "it had ended"})
        with self._reporting(name):
            missed = await actor.follow.call_one(term, self._run)
            for event, age in missed:
                if (
                    event["event"] == "failure"
                    and event["incarnation"] < self._table.replicas[replica].incarnation
                ):
                    continue
                self._run.manager.send({"time": time.time() - age, **event})
            self._run.manager.send({"event": "adopted", "replica": replica})
            await actor.supervise.call_one()

    @contextlib.contextmanager
    def _reporting(self, name: str) -> Iterator[None]:
        try:
            yield
        except (ActorError, SupervisionError) as error:
            self._run.manager.send({"event": "mesh_failed", "name": name, "cause": str(error)})

    def redirect(self, **changes: Any) -> None:
        """The lighthouse may have a new address, or the file server a successor."""
        if "seat" in changes and changes["seat"].lighthouse == self._run.seat.lighthouse:
            return
        self._run = dataclasses.replace(self._run, **changes)
        for replica in self.live:
            self.tell(replica, "follow", self._run)

    async def _supervise(self, replica: int) -> None:
        state, placement = self._table.replicas[replica], self._placement
        await asyncio.sleep(backoff(state.supervisor_tries))
        try:
            agents = await placement.find(replica)
        except NoHost as error:
            state.cause = f"{state.cause}; {error}" if state.cause else str(error)
            return self._run.manager.send({"event": "retired", "replica": replica})
        run, hosts = self._run, placement.mesh(replica)
        for host, agent in zip(state.hosts, agents, strict=True):
            if self._agents.get(host) != agent and (run.seat.network or run.config.detach):
                run.manager.send(
                    {"event": "proc_started", "role": "host", "pid": agent, "host": placement.name(host)}
                )
            self._agents[host] = agent
        name = f"supervisor-{replica}.{secrets.token_hex(4)}."
        procs = hosts.slice(hosts=0).spawn_procs(name=name, lease=run.config.lease)
        blank = self._table.step > 0 or run.config.resume
        actor = procs.spawn(name, ReplicaActor, run, replica, state.incarnation, state.slot, blank, hosts)
        self.live[replica] = name, procs, actor
        self._on_spawn()
        with self._reporting(name):
            await actor.supervise.call_one()

    def failed(self, mesh_name: str, cause: str) -> None:
        """Its trainers end with it. This level of escalation has a budget of its own."""
        for replica in [index for index, (name, _, _) in self.live.items() if name in mesh_name]:
            state = self._table.replicas[replica]
            self.remove(replica)
            # It may have started one more incarnation than it had time to report.
            failure = {"replica": replica, "rank": None, "incarnation": state.incarnation + 1}
            found = {"host": self._placement.name(state.hosts[0]), "log": []}
            self._handle({"event": "failure", **failure, "cause": f"its supervisor failed: {cause}", **found})
            state.supervisor_tries += 1
            if state.dismissed:
                self._handle({"event": "departed", **failure})
            elif state.supervisor_tries <= self._run.config.max_restarts:
                self._tasks[replica] = asyncio.create_task(self._supervise(replica))
            elif not self.move(replica, None, "its supervisor keeps failing"):
                self._handle({"event": "retired", "replica": replica})

    def fence_host(self, host: int) -> None:
        """A lighthouse's successor needs a majority, of those that have not been declared dead.

        They may only be cut off. Their lighthouse then commits nothing, since it has lost the manager too.
        """
        members = [replica for replica in self.live if self._table.replicas[replica].contributing]
        there = [replica for replica in members if host in self._table.replicas[replica].hosts]
        if len(there) < len(members) <= 2 * len(there):
            for replica in there:
                self.failed(self.live[replica][0], "its host fell silent, with the lighthouse")

    def move(self, replica: int, rank: int | None, cause: str, proven: bool = False) -> bool:
        """Off that rank's host, if there is a spare one or the scheduler may give one."""
        state = self._table.replicas[replica]
        if not self._placement.set_aside(replica, rank, cause, proven):
            return False
        self.remove(replica)
        state.supervisor_tries = 0
        state.incarnation += 1
        self._tasks[replica] = asyncio.create_task(self._supervise(replica))
        return True

    def remove(self, replica: int) -> None:
        self._tasks[replica].cancel()
        self.adopting.discard(replica)
        if replica in self.live:
            end_procs(self.live.pop(replica)[1])

    def tell(self, replica: int, endpoint: str, *arguments: object) -> bool:
        with contextlib.suppress(SupervisionError):  # Reported to `__supervise__`.
            if replica in self.live:
                getattr(self.live[replica][2], endpoint).broadcast(self._run.term, *arguments)
                return True
        return False

    async def ask(self, replica: int, request: str) -> Event | None:
        """None if the replica died first."""
        with contextlib.suppress(SupervisionError):
            if replica in self.live:
                answer: Event | None = await self.live[replica][2].ask.call_one(request)
                return answer
        return None

    async def until_saved(self) -> None:
        answers = []
        for _, _, actor in self.live.values():
            with contextlib.suppress(SupervisionError):
                answers.append(actor.until_saved.call_one())
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(
                asyncio.gather(*answers, return_exceptions=True), self._run.config.patience
            )

    async def stop(self) -> None:
        """Trainers first, as they would take the end of the others for a fault."""
        for task in self._tasks.values():
            task.cancel()
        kills = []
        for _, _, actor in self.live.values():
            with contextlib.suppress(SupervisionError):
                kills.append(actor.kill.call_one(self._run.term))
        for stage in (lambda: kills, lambda: [end_procs(procs) for _, procs, _ in self.live.values()]):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(asyncio.gather(*stage(), return_exceptions=True), _STOP_SECONDS)
