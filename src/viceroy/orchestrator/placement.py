"""Which hosts each replica has, and how it gets others: a spare one, or a new one from the scheduler."""

import asyncio
import itertools
import time
from collections.abc import Callable

from viceroy._base import routes
from viceroy._base.usage import UsageError
from viceroy.actor import ActorError, HostMesh, Shape, SupervisionError
from viceroy.actor._shape import Extent
from viceroy.launch.hosts import Cluster
from viceroy.orchestrator.replica_table import ReplicaTable
from viceroy.runlog.events import Event
from viceroy.settings.run import RunConfig

_ANSWER_SECONDS = 3.0
_RETRY_SECONDS = 0.2
_WITNESSES = 4
_LOST_SECONDS = 1.0  # A worker whose agent was killed has another within this.


class NoHost(Exception):
    pass


class Placement:
    """A replica keeps a host while that answers. Hosts are numbered, and a successor gets a new number."""

    def __init__(
        self, config: RunConfig, cluster: Cluster, table: ReplicaTable, record: Callable[[Event], None]
    ) -> None:
        self._config, self._cluster, self._table, self._record = config, cluster, table, record
        self._requests: dict[int, asyncio.Task[int | None]] = {}

    def name(self, host: int) -> str:
        return self._cluster.workers[host].host

    def mesh(self, replica: int) -> HostMesh:
        addresses = [
            self._cluster.hosts[host]._addresses()[0] for host in self._table.replicas[replica].hosts
        ]
        return HostMesh(addresses, Shape.of(Extent(["hosts"], [len(addresses)])))

    def _load(self, host: int) -> list[int]:
        return [i for i, s in enumerate(self._table.replicas) if host in s.hosts and not s.gone]

    def _usable(self) -> list[int]:
        return [host for host in range(len(self._cluster.hosts)) if host not in self._table.given_up]

    def _spares(self) -> list[int]:
        wanted = {task.result() for lost, task in self._requests.items() if task.done() and self._load(lost)}
        return [host for host in self._usable() if not self._load(host) and host not in wanted]

    def _seat(self, replica: int, hosts: list[int]) -> None:
        """Its slot decides its GPUs, so it is one that is free on all of these."""
        state = self._table.replicas[replica]
        state.hosts = []
        taken = {self._table.replicas[other].slot for host in hosts for other in self._load(host)}
        state.hosts, state.slot = hosts, next(slot for slot in itertools.count() if slot not in taken)

    def assign(self, replica: int) -> None:
        order = sorted(
            range(len(self._cluster.hosts)), key=lambda h: (h in self._table.given_up, len(self._load(h)))
        )
        self._seat(replica, order[: self._config.hosts_per_replica])

    def _may_allocate(self, replica: int) -> bool:
        return (
            bool(self._cluster.provider)
            and self._table.replicas[replica].allocations < self._config.max_allocations
        )

    def set_aside(self, replica: int, rank: int | None, cause: str, proven: bool) -> bool:
        """Gives up that rank's host for good, if another can be had. With `proven` it is known to be bad."""
        table = self._table
        state = table.replicas[replica]
        host = state.hosts[(rank or 0) // self._config.procs_per_host]
        # Unless the others have gone on meanwhile, the fault is the program's and would follow it anywhere.
        others_train = proven or table.last.get("time", 0) > (state.failed_at or 0) + _RETRY_SECONDS
        if not self._spares() and not (
            self._may_allocate(replica) and others_train and self._load(host) == [replica]
        ):
            return False
        if host not in table.given_up:
            table.given_up[host] = True
            self._record(
                {"event": "host_set_aside", "host": self.name(host), "replica": replica, "cause": cause}
            )
        return True

    async def answers(self, host: int) -> int | None:
        """The pid of its agent."""
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                return int((await self._cluster.hosts[host].agent_pids())[0])
        except (RuntimeError, TimeoutError):
            return None

    async def is_cut_off(self, host: int) -> bool:
        """Whether it is silent while another answers, so that the fault is not this machine's."""
        others = [other for other in self._usable() if other != host][:_WITNESSES]
        own, *theirs = await asyncio.gather(*map(self.answers, [host, *others]))
        return not own and any(theirs)

    async def any_host(self, avoid: int | None) -> int:
        """One that answers. Best is one whose loss would take neither the manager nor a replica."""

        def risk(host: int) -> tuple[bool, bool, int]:
            worker = self._cluster.workers[host]
            return host == avoid, routes.is_here(worker.host, worker.address), len(self._load(host))

        while True:
            for host in sorted(self._usable(), key=risk):
                if await self.answers(host):
                    return host
            await asyncio.sleep(_RETRY_SECONDS)

    async def find(self, replica: int) -> list[int]:
        """Waits until it has hosts that answer, and returns the pids of their agents. Raises NoHost."""
        return [await self._find(replica, index) for index in range(self._config.hosts_per_replica)]

    async def _find(self, replica: int, index: int) -> int:
        table, state = self._table, self._table.replicas[replica]
        own, since = state.hosts[index], time.monotonic()
        while True:
            request = self._requests.get(own)
            successor = request.result() if request and request.done() else None
            # A host that was only cut off may come back, unless the scheduler is taking it away.
            kept = (
                []
                if table.given_up.get(own) or (request and (not request.done() or successor is not None))
                else [own]
            )
            for host in [*kept, *([] if successor is None else [successor]), *self._spares()]:
                if (pid := await self.answers(host)) and (host in (own, successor) or host in self._spares()):
                    if host != own:
                        self._seat(replica, [host if each == own else each for each in state.hosts])
                        cause = "its host was set aside" if table.given_up.get(own) else "its host was lost"
                        self._record(
                            {"event": "moved", "replica": replica, "to": self.name(host), "cause": cause}
                        )
                    return pid
            if successor is not None:  # It was lost in its turn.
                self._seat(replica, [successor if each == own else each for each in state.hosts])
                own, since = successor, time.monotonic()
            elif request and not request.done():
                since = time.monotonic()  # A queue takes as long as it takes.
                await asyncio.wait([request], timeout=_ANSWER_SECONDS)
            elif self._may_allocate(replica) and (not kept or time.monotonic() - since > _LOST_SECONDS):
                state.allocations += 1
                self._requests[own] = asyncio.create_task(self._replace(own))
            elif not kept or time.monotonic() - since > self._config.patience:
                raise NoHost(f"there is no host to take the place of {self.name(own)}")
            else:
                await asyncio.sleep(_RETRY_SECONDS)

    async def _replace(self, host: int) -> int | None:
        cluster, table, began = self._cluster, self._table, time.monotonic()
        assert cluster.provider
        table.given_up.setdefault(host, False)
        self._record({"event": "host_requested", "host": self.name(host)})
        try:
            avoid = [self.name(each) for each, bad in table.given_up.items() if bad]
            worker, mesh = await cluster.provider.replace(cluster.workers[host], avoid)
        except (RuntimeError, OSError, ValueError, UsageError, ActorError, SupervisionError) as error:
            self._record({"event": "host_refused", "host": self.name(host), "cause": str(error)})
            return None
        cluster.workers.append(worker)
        cluster.hosts.append(mesh)
        seconds = time.monotonic() - began
        self._record(
            {"event": "host_replaced", "host": self.name(host), "by": worker.host, "seconds": seconds}
        )
        return len(cluster.hosts) - 1
