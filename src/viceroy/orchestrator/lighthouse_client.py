"""The manager's link to the lighthouse. It carries out the policy's effects, and decides nothing."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from viceroy import ft
from viceroy._base import routes
from viceroy.actor import ActorError, ProcMesh, SupervisionError, this_host
from viceroy.job.worker_job import tcp
from viceroy.orchestrator import file_server, leases, lighthouse_actor
from viceroy.orchestrator.cluster import Cluster
from viceroy.orchestrator.lighthouse_actor import LEASE_SECONDS, LighthouseActor, LighthouseSpec
from viceroy.orchestrator.policy import Policy, effects, inputs
from viceroy.orchestrator.replica import cause_of
from viceroy.orchestrator.supervisors import end_procs
from viceroy.orchestrator.tasks import Tasks

_LATE_SECONDS = 1.0  # An event that has waited longer is logged with its own time.


class _Down(Exception):
    def __init__(self, cause: str, host_lost: bool = False) -> None:
        self.news = inputs.LighthouseDown(cause, host_lost)


@dataclass
class LighthouseHandle:
    """One lighthouse, with all that a manager's successor needs to claim it."""

    host: int | None
    """None if it is on the manager's machine."""
    procs: ProcMesh
    actor: Any
    address: str
    """Its predecessor's, until it has been met."""
    met: bool = False
    logged: int = 0
    """The number of the last event that is on the disk, with all before it."""


@dataclass(frozen=True)
class Owner:
    """The manager, as its lighthouse knows it."""

    job: str
    term: int
    controller: Any
    """The controller's `Liveness`."""
    files: file_server.FileService
    feed: Callable[[inputs.Input], None]
    """Gives an input to the policy."""
    on_moved: Callable[[], None]
    """Called when the lighthouse has a new address."""


class LighthouseClient:
    """It does one thing at a time, so each effect but an order cancels the work of the one before."""

    def __init__(
        self, policy: Policy, cluster: Cluster, owner: Owner, tasks: Tasks, handle: LighthouseHandle | None
    ) -> None:
        self.handle = handle
        self._config, self._usable_hosts = policy.run.config, policy.run.usable_hosts
        self._cluster, self._owner, self._tasks = cluster, owner, tasks
        self._work: asyncio.Task[None] | None = None
        self._heard = handle.logged if handle else 0
        self._heard_at = 0.0  # By the lighthouse's clock.
        # Until then an earlier lighthouse may commit. The manager before this one may just have replaced one.
        self._leases_end = time.monotonic() + LEASE_SECONDS * (owner.term > 0)

    def seat(self) -> ft.Seat:
        """That of rank 0 of replica 0."""
        assert self.handle
        config, network = self._config, self._cluster.network
        return ft.Seat(
            self.handle.address, self._owner.job, 0, 0, 0, config.procs_per_replica, network, config.reduce
        )

    def _begin(self, work: Callable[[], Awaitable[None]]) -> None:
        async def reporting() -> None:
            try:
                await work()
            except _Down as down:
                self._owner.feed(down.news)

        if self._work:
            self._work.cancel()
        self._work = self._tasks.start(reporting())

    def start(self, order: effects.StartLighthouse) -> None:
        """Carries out `StartLighthouse`."""
        self._begin(lambda: self._start(order))

    async def _start(self, order: effects.StartLighthouse) -> None:
        cluster, config, owner = self._cluster, self._config, self._owner
        before = self.handle.address if self.handle else ""
        if order.host is None:
            mesh, address = this_host(), before or cluster.lighthouse or ""
        else:
            mesh = cluster.hosts[order.host]
            address = tcp(routes.host_of(cluster.workers[order.host].address), 0) if cluster.network else ""
        moves = order.host is not None and cluster.network is not None
        lease_file: Path | None = None
        if (config.detach or moves) and cluster.shared_out:
            await self._revoke_lease_files()
            lease_file = leases.issue_lease_file(config.out, f"{owner.job}-{order.term}")
        if order.predecessor_may_live:  # It could renew its lease from its file until just now.
            self._leases_end = time.monotonic() + LEASE_SECONDS
        left = max(0.0, self._leases_end - time.monotonic()) if moves else None
        spec = LighthouseSpec(config, order, owner.job, address, cluster.network, left, lease_file)
        name = f"lighthouse.{order.term}."
        procs = mesh.spawn_procs(
            name=name, preload=[lighthouse_actor.__name__], lease=config.proc_lease_seconds
        )
        actor: Any = procs.spawn(name, LighthouseActor, spec, owner.files.server)
        self.handle, self._heard, self._heard_at = LighthouseHandle(order.host, procs, actor, before), 0, 0.0
        with contextlib.suppress(SupervisionError):
            actor.serve.broadcast(owner.controller)
        owner.feed(inputs.LighthouseSpawned(order.host))

    async def _revoke_lease_files(self) -> None:
        """An earlier lighthouse that still sees its own would go on committing, so this must not fail."""
        for _ in range(math.ceil(self._config.patience)):
            with contextlib.suppress(OSError):
                return leases.revoke_lease_files(self._config.out)
            await asyncio.sleep(1)
        leases.revoke_lease_files(self._config.out)

    def claim(self) -> None:
        """Carries out `ClaimLighthouse`."""
        self._begin(self._claim)

    async def _claim(self) -> None:
        if not await self._ask(lambda handle: handle.procs.claim(self._owner.term)):
            raise _Down("it had ended")
        self._owner.feed(inputs.LighthouseClaimed())

    def meet(self) -> None:
        """Carries out `MeetLighthouse`."""
        self._begin(self._meet)

    async def _meet(self) -> None:
        handle, owner = self.handle, self._owner
        assert handle
        before = handle.address
        handle.address, started = await self._ask(
            lambda handle: handle.actor.introduce.call_one(owner.term, owner.controller, owner.files.server)
        )
        if handle.address != before:
            owner.on_moved()
        if not handle.met:
            handle.met = True
            owner.feed(started)
        owner.feed(inputs.LighthouseUp())
        await self._listen()

    def drain(self) -> None:
        """Carries out `DrainLighthouse`."""
        self._begin(self._drain)

    async def _drain(self) -> None:
        while await self._take(0.0):
            pass
        self._owner.feed(inputs.LighthouseDrained())
        await self._listen()

    async def _listen(self) -> None:
        while True:
            await self._take(lighthouse_actor.POLL_SECONDS)

    async def _take(self, wait: float) -> bool:
        """Passes on some of its events, and returns whether there were any."""
        term = self._owner.term
        self._heard_at, taken = await self._ask(
            lambda handle: handle.actor.take.call_one(term, self._heard, handle.logged, self._heard_at, wait)
        )
        for number, age, message in taken:
            if number > self._heard:
                self._heard = number
                self._owner.feed(inputs.dated(message, time.time() - age) if age > _LATE_SECONDS else message)
        # A superseded controller writes to an unlinked file, so it must exit before it acknowledges these.
        leases.exit_if_superseded(self._config.out)
        return bool(taken)

    def mark_logged(self) -> None:
        """All that has been heard is on the disk, so the lighthouse need not keep it for a successor."""
        if self.handle:
            self.handle.logged = max(self.handle.logged, self._heard)

    def end(self, seconds: float) -> None:
        """Carries out `EndLighthouse`."""
        self._begin(lambda: self._end(seconds))

    async def _end(self, seconds: float) -> None:
        dead = await self.kill(seconds)
        # The loss of its host ends that wait too, so only a host that still answers is believed.
        if dead and self.handle and self.handle.host is not None:
            dead = await self._cluster.probe(self.handle.host) is not None
        self._owner.feed(inputs.LighthouseEnded(dead))

    async def kill(self, seconds: float) -> bool:
        """Returns whether the wait for its death has ended within that time."""
        if not self.handle:
            return True
        ended, _ = await asyncio.wait([end_procs(self.handle.procs).as_asyncio()], timeout=seconds)
        return bool(ended)

    async def _ask(self, call: Callable[[LighthouseHandle], Awaitable[Any]]) -> Any:
        """Raises _Down. It counts waits of a second, so that a pause of this machine blames nobody."""
        handle = self.handle
        assert handle

        async def ask() -> Any:
            return await call(handle)

        answer, probe = asyncio.create_task(ask()), None
        limit = self._config.silence_timeout if handle.met else self._config.patience
        try:
            for _ in range(math.ceil(limit) + 2):  # One more is for the poll, and one may be lost in a pause.
                if (await asyncio.wait([answer], timeout=1))[0]:
                    return answer.result()
                if probe and probe.done() and probe.result():
                    raise _Down("its host fell silent", host_lost=True)
                if handle.host is not None and (not probe or probe.done()):
                    probe = asyncio.create_task(self._cluster.is_cut_off(handle.host, self._usable_hosts()))
            raise _Down("it stopped answering")
        except SupervisionError as error:
            raise _Down(cause_of(error.failure) if error.failure else str(error)) from None
        except ActorError as error:
            raise _Down(str(error)) from None
        finally:
            for task in filter(None, (answer, probe)):
                task.cancel()

    def tell(self, order: effects.LighthouseOrder) -> None:
        """If the lighthouse has died, the order is lost and the death is reported."""
        with contextlib.suppress(SupervisionError):
            if self.handle:
                self.handle.actor.obey.broadcast(self._owner.term, order)

    def use_new_file_server(self) -> None:
        """Tells it of the file server's successor."""
        with contextlib.suppress(SupervisionError):
            if self.handle:
                owner = self._owner
                self.handle.actor.introduce.broadcast(owner.term, owner.controller, owner.files.server)
