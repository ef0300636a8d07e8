"""The manager's side of the lighthouse: starts one or inherits it, hears it, and notices its end."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from viceroy import ft
from viceroy._base import routes
from viceroy.actor import ActorError, ProcMesh, SupervisionError, this_host
from viceroy.job._workers import tcp
from viceroy.launch.hosts import Cluster
from viceroy.orchestrator import file_server, leases, lighthouse_actor
from viceroy.orchestrator.placement import Placement
from viceroy.orchestrator.replica import cause_of
from viceroy.orchestrator.supervisors import end_procs
from viceroy.runlog.events import Event
from viceroy.settings.run import RunConfig

_LATE_SECONDS = 1.0  # An event that has waited longer is logged with its own time.


class LighthouseFailed(Exception):
    def __init__(self, cause: str, lost_host: int | None = None) -> None:
        super().__init__(cause)
        self.lost_host = lost_host


@dataclass
class LighthouseHandle:
    """One lighthouse, with all that a manager's successor needs to inherit it."""

    term: int
    host: int | None  # None if it is on the manager's machine.
    procs: ProcMesh
    actor: Any
    address: str  # Its forerunner's, until it has been met.
    met: bool = False
    logged: int = 0  # The number of the last event that is on the disk, with all before it.


class LighthouseClient:
    def __init__(
        self,
        config: RunConfig,
        cluster: Cluster,
        placement: Placement,
        job: str,
        term: int,
        controller: Any,
        files: file_server.FileService,
    ) -> None:
        """`term` is the manager's."""
        self.handle: LighthouseHandle | None = None
        self._config, self._cluster, self._placement, self._term = config, cluster, placement, term
        self._controller, self._files = controller, files
        self._heard = 0
        self._heard_at = 0.0  # By the lighthouse's clock.
        self._known_dead = True  # The last lighthouse, if there was one.
        # Until then an earlier one may commit. The manager before this one may just have replaced one.
        self._leases_end = time.monotonic() + lighthouse_actor.LEASE_SECONDS * (term > 0)
        self._options: dict[str, Any] = {
            "job": job,
            "network": cluster.network,
            "replicas": config.replicas,
            "min_replicas": config.min_replicas,
            "checkpoints": file_server.PREFIX * (files.server is not None) + str(config.checkpoints),
            "checkpoint_last": config.checkpoint_every != "off",
            "checkpoint_every": config.checkpoint_every,
            "keep_checkpoints": config.keep_checkpoints,
            "absence_timeout": min(config.absence_timeout, config.silence_timeout),
            "silence_timeout": config.silence_timeout,
            "step_timeout": config.step_timeout,
        }

    def seat(self) -> ft.Seat:
        assert self.handle
        options, ranks, reduce = self._options, self._config.procs_per_replica, self._config.reduce
        return ft.Seat(self.handle.address, options["job"], 0, 0, 0, ranks, options["network"], reduce)

    async def start(self, term: int, last: Event | None) -> None:
        cluster, config = self._cluster, self._config
        before = self.handle.address if self.handle else ""
        if cluster.lighthouse is None:
            host = await self._placement.any_host(avoid=self.handle.host if self.handle else None)
            mesh = cluster.hosts[host]
            address = tcp(routes.host_of(cluster.workers[host].address), 0) if cluster.network else ""
        else:
            host, mesh = None, this_host()
            address = before or cluster.lighthouse
        lease_file: Path | None = None
        moves = cluster.lighthouse is None and cluster.network is not None
        if (config.detach or moves) and cluster.shared_out:
            await self._revoke_lease_files()
            lease_file = leases.issue_lease_file(config.out, f"{self._options['job']}-{term}")
        if not self._known_dead:
            self._leases_end = time.monotonic() + lighthouse_actor.LEASE_SECONDS
        name, resume = f"lighthouse.{term}.", config.resume and not last
        options = self._options | {"address": address, "term": term, "last": last, "resume": resume}
        if moves:
            left = max(0.0, self._leases_end - time.monotonic())
            options |= {"lease": lighthouse_actor.LEASE_SECONDS, "predecessor_lease": left}
        procs = mesh.spawn_procs(name=name, preload=[lighthouse_actor.__name__], lease=config.lease)
        actor: Any = procs.spawn(
            name, lighthouse_actor.LighthouseActor, config, options, lease_file, self._files.server
        )
        self.handle, self._heard, self._heard_at = LighthouseHandle(term, host, procs, actor, before), 0, 0.0
        with contextlib.suppress(SupervisionError):
            actor.serve.broadcast(self._controller)

    async def _revoke_lease_files(self) -> None:
        """An earlier lighthouse that still sees its own would go on committing."""
        for _ in range(math.ceil(self._config.patience)):
            with contextlib.suppress(OSError):
                return leases.revoke_lease_files(self._config.out)
            await asyncio.sleep(1)
        leases.revoke_lease_files(self._config.out)

    async def inherit(self) -> None:
        assert self.handle
        if not await self._answer(self.handle.procs.claim(self._term).as_asyncio()):
            raise LighthouseFailed("it had ended")
        self._heard = self.handle.logged

    async def meet(self) -> Event | None:
        """Learns its address. The first time, it returns the event of its start."""
        assert self.handle
        started: Event
        self.handle.address, started = await self._ask(
            "introduce", self._term, self._controller, self._files.server
        )
        met, self.handle.met = self.handle.met, True
        return None if met else started

    async def end(self, seconds: float) -> None:
        if self.handle:
            ended, _ = await asyncio.wait([end_procs(self.handle.procs).as_asyncio()], timeout=seconds)
            self._known_dead = bool(ended)

    async def confirm_end(self) -> None:
        """The loss of its host ends the wait for its death too, so only a host that answers is believed."""
        if self.handle and self.handle.host is not None and self._known_dead:
            self._known_dead = bool(await self._placement.answers(self.handle.host))

    async def listen(
        self, hear: Callable[[Event], None], wait: float = lighthouse_actor.POLL_SECONDS
    ) -> bool:
        """Passes on some of its events, and returns whether there were any."""
        handle = self.handle
        assert handle
        self._heard_at, taken = await self._ask(
            "take", self._term, self._heard, handle.logged, self._heard_at, wait
        )
        for number, age, event in taken:
            if number > self._heard:
                self._heard = number
                hear({"time": time.time() - age, **event} if age > _LATE_SECONDS else event)
        leases.exit_if_superseded(
            self._config.out
        )  # Its log has no name then, and these must not count as heard.
        return bool(taken)

    def mark_logged(self) -> None:
        """All that has been heard is on the disk."""
        if self.handle:
            self.handle.logged = max(self.handle.logged, self._heard)

    async def _ask(self, endpoint: str, *arguments: object) -> Any:
        async def call() -> Any:
            assert self.handle
            return await getattr(self.handle.actor, endpoint).call_one(*arguments)

        return await self._answer(asyncio.ensure_future(call()))

    async def _answer(self, answer: asyncio.Future[Any]) -> Any:
        """Raises LighthouseFailed. Seconds are counted, so a pause of this machine is not blamed."""
        assert self.handle
        host, probe = self.handle.host, None
        limit = self._config.silence_timeout if self.handle.met else self._config.patience
        try:
            for _ in range(math.ceil(limit) + 2):  # One is for the poll, and one may go in a pause.
                if (await asyncio.wait([answer], timeout=1))[0]:
                    return answer.result()
                if probe and probe.done() and probe.result():
                    raise LighthouseFailed("its host fell silent", host)
                if host is not None and (not probe or probe.done()):
                    probe = asyncio.create_task(self._placement.is_cut_off(host))
            raise LighthouseFailed("it stopped answering")
        except SupervisionError as error:
            raise LighthouseFailed(cause_of(error.failure) if error.failure else str(error)) from None
        except ActorError as error:
            raise LighthouseFailed(str(error)) from None
        finally:
            for task in filter(None, (answer, probe)):
                task.cancel()

    def scale(self, replicas: int) -> None:
        self._options["replicas"] = max(replicas, self._config.min_replicas)
        self.tell("scale", replicas)

    def tell(self, method: str, *arguments: object) -> None:
        with contextlib.suppress(SupervisionError):  # `listen` reports it.
            if self.handle:
                self.handle.actor.do.broadcast(self._term, method, *arguments)

    def use_new_file_server(self) -> None:
        with contextlib.suppress(SupervisionError):  # `listen` reports it.
            if self.handle:
                self.handle.actor.introduce.broadcast(self._term, self._controller, self._files.server)

    def inject(self) -> None:
        with contextlib.suppress(SupervisionError):
            if self.handle:
                self.handle.actor.die.broadcast()
