"""The manager's links to its `ReplicaActor`s. It carries out the policy's effects, and decides nothing."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from viceroy.actor import ActorError, Future, HostMesh, ProcMesh, SupervisionError
from viceroy.actor.futures import join
from viceroy.ft.snapshot_files import SnapshotHost
from viceroy.orchestrator.group import GroupActor
from viceroy.orchestrator.policy import effects, inputs
from viceroy.orchestrator.replica import ReplicaActor
from viceroy.orchestrator.tasks import Tasks
from viceroy.orchestrator.trainer import RunContext

T = TypeVar("T")

_STOP_SECONDS = 3.0


@dataclass(frozen=True)
class SupervisorHandle:
    """One supervisor, with all that a manager's successor needs to adopt it."""

    name: str
    generation: int
    procs: ProcMesh
    actor: Any


def end_procs(procs: ProcMesh) -> Future[None]:
    """Kills them, unless they were an earlier manager's and have ended before they could be claimed."""
    try:
        return procs.kill()
    except ValueError:
        return join()


class Supervisors:
    """Their reports go to the manager's port, and so do those about them, which keeps both in order."""

    def __init__(
        self, context: Callable[[], RunContext], tasks: Tasks, live: dict[int, SupervisorHandle]
    ) -> None:
        self.live = live
        """By replica."""
        self._context, self._tasks = context, tasks
        self._calls: dict[int, asyncio.Task[None]] = {}

    def start(self, order: effects.StartSupervisor, hosts: HostMesh, snapshots: list[SnapshotHost]) -> None:
        """Starts one on the first of its hosts."""
        run, name = self._context(), f"supervisor-{order.replica}.{secrets.token_hex(4)}."
        # Otherwise each supervisor on a host would import these by itself.
        preload = [ReplicaActor.__module__, type(run.workload).__module__]
        procs = hosts.slice(hosts=0).spawn_procs(
            name=name, preload=preload, lease=run.config.proc_lease_seconds
        )
        actor = procs.spawn(name, GroupActor if order.group else ReplicaActor, run, order, hosts, snapshots)
        self.live[order.replica] = handle = SupervisorHandle(name, order.generation, procs, actor)
        self._calls[order.replica] = self._tasks.start(self._supervise(handle))

    def adopt(self, replica: int) -> None:
        """Claims one from the manager before this one."""
        self._calls[replica] = self._tasks.start(self._adopt(replica, self.live[replica]))

    async def _adopt(self, replica: int, handle: SupervisorHandle) -> None:
        if not await handle.procs.claim(self._context().term):
            return self.on_failure(handle.name, "it had ended")
        with self._reporting(handle):
            replayed = await handle.actor.follow.call_one(self._context())
            missed = [inputs.dated(message, time.time() - age) for message, age in replayed]
            self._context().manager.send(inputs.SupervisorAdopted(replica, handle.generation, missed))
            await handle.actor.supervise.call_one()

    async def _supervise(self, handle: SupervisorHandle) -> None:
        with self._reporting(handle):
            await handle.actor.supervise.call_one()

    @contextlib.contextmanager
    def _reporting(self, handle: SupervisorHandle) -> Iterator[None]:
        try:
            yield
        except (ActorError, SupervisionError) as error:
            self.on_failure(handle.name, str(error))

    def on_failure(self, mesh_name: str, cause: str) -> None:
        """Tells the policy, if that mesh is a supervisor."""
        for replica, handle in list(self.live.items()):
            if handle.name in mesh_name:
                self._context().manager.send(inputs.SupervisorDown(replica, handle.generation, cause))

    def end(self, replica: int) -> None:
        """Kills one, and does not wait for that."""
        self._calls.pop(replica).cancel()
        end_procs(self.live.pop(replica).procs)

    def tell(self, order: effects.SupervisorOrder) -> None:
        """If the supervisor has died, the order is lost and the death is reported."""
        with contextlib.suppress(SupervisionError):
            self.live[order.replica].actor.obey.broadcast(self._context().term, order)

    def redirect(self) -> None:
        """Tells all of them of the lighthouse's new address, or of a new file server."""
        for handle in self.live.values():
            with contextlib.suppress(SupervisionError):
                handle.actor.follow.broadcast(self._context())

    async def ask(self, replica: int, call: Callable[[Any], T]) -> T | None:
        """Calls it on the replica's ranks, and returns rank 0's answer. None if the replica died first."""
        with contextlib.suppress(SupervisionError):
            if replica in self.live:
                answer: T | None = await self.live[replica].actor.ask.call_one(call)
                return answer
        return None

    async def _call_all(self, call: Callable[[SupervisorHandle], Any], seconds: float) -> None:
        answers = []
        for handle in self.live.values():
            with contextlib.suppress(SupervisionError):
                answers.append(call(handle))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*answers, return_exceptions=True), seconds)

    async def until_saved(self, seconds: float) -> None:
        """Waits, at most that long, until the state of all trainers is in a checkpoint."""
        await self._call_all(lambda handle: handle.actor.until_saved.call_one(), seconds)

    async def stop(self) -> None:
        """Kills the trainers first, since they would take the end of another replica for a fault."""
        await self._call_all(lambda handle: handle.actor.kill.call_one(self._context().term), _STOP_SECONDS)
        await self._call_all(lambda handle: end_procs(handle.procs), _STOP_SECONDS)
