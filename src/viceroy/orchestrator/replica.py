"""The supervisor of one replica's trainers."""

import asyncio
import contextlib
import dataclasses
import random
import secrets
import socket
import time
from collections.abc import Callable
from typing import Any

from viceroy import ft
from viceroy._base import routes
from viceroy.actor import (
    Actor,
    ActorError,
    Channel,
    HostMesh,
    MeshFailure,
    PortReceiver,
    SupervisionError,
    concurrent_endpoint,
    endpoint,
    this_host,
)
from viceroy.ft.snapshot_files import SnapshotHost
from viceroy.orchestrator import liveness
from viceroy.orchestrator.diagnostics import Diagnostics, Findings, shortened
from viceroy.orchestrator.faults.actor import inject
from viceroy.orchestrator.policy import RestartBudget, effects, inputs
from viceroy.orchestrator.trainer import Redirector, RunContext, Trainer
from viceroy.orchestrator.workload import (
    Done,
    Failed,
    Joined,
    Noted,
    RankPlacement,
    Report,
    Started,
    Workload,
)
from viceroy.runlog import events

_CAUSE_SECONDS = 2.0  # How long a secondary failure waits for the report of what caused it.
_MOST_REPLAYED = 256
_UNANSWERED_SECONDS = 15.0  # A trainer that cannot say whether its state is saved will not save it either.


def cause_of(failure: MeshFailure) -> str:
    """Its traceback, if it has one."""
    return failure.traceback or failure.cause


class Incarnation:
    """One set of the replica's procs, and all that is heard of them."""

    def __init__(self, run: RunContext, seat: ft.Seat, hosts: HostMesh) -> None:
        self.seat = seat
        self.name = f"replica-{seat.replica}.{seat.incarnation}."
        self.local_ranks = run.config.procs_per_host
        self.procs = hosts.spawn_procs(
            {"ranks": self.local_ranks}, name=self.name, preload=run.workload.preload
        )
        self.ranks = self.procs.flatten("ranks")
        self._others = hosts._addresses()[1:]
        self.inbox, receiver = Channel[Report].open()
        self.reports: PortReceiver[Report] = receiver
        self.trainers = self.ranks.spawn(self.name, Trainer, run, seat, self.inbox)
        self.has_started = False
        self.diagnostics = Diagnostics(hosts, self.name)
        self.hosts: dict[int | None, str] = {}  # By rank.
        self.examining: set[str] = set()  # The kinds of event for which stacks are being taken.

    async def start(
        self, slot: int, blank: bool, snapshots: list[SnapshotHost], group: effects.GroupState | None
    ) -> None:
        """Has the trainers run the workload."""
        try:
            host = routes.own_address_toward(routes.host_of(self._others[0])) if self._others else "127.0.0.1"
            port = await self.trainers.slice(ranks=0).open_store.call_one(host)
            self.has_started = True
            self.trainers.train.broadcast(
                RankPlacement(slot, port, blank, self.local_ranks, host, group=group), snapshots
            )
        except SupervisionError:
            pass  # `__supervise__` hears of it too.
        except Exception as error:
            self.inbox.send(Failed(0, str(error)))

    def first_redirector(self) -> Any:
        """A new one, beside rank 0."""
        return self.ranks.slice(ranks=0).spawn(f"redirector-{secrets.token_hex(4)}", Redirector)

    async def until_saved(self) -> None:
        """Returns when its state is in a checkpoint, or it holds none."""
        redirector = self.first_redirector()
        with contextlib.suppress(SupervisionError, TimeoutError):
            async with asyncio.timeout(_UNANSWERED_SECONDS) as deadline:
                while True:
                    with contextlib.suppress(ActorError):  # The storage has trouble.
                        if not await redirector.holds_unsaved_steps.call_one():
                            return
                        deadline.reschedule(asyncio.get_running_loop().time() + _UNANSWERED_SECONDS)
                    await asyncio.sleep(0.2)

    async def last_event(self, failed: Failed) -> events.Failure | events.Restarted:
        """For a failure it collects the output and the stacks, which are gone once the procs are killed."""
        if failed.planned:
            return events.Restarted(self.seat.replica, self.seat.incarnation, failed.cause)
        if failed.log is not None:
            found = Findings(log=shortened(failed.log))
        elif failed.hung:
            found = await self.diagnostics.of_hang(output=True)
        else:
            found = await self.diagnostics.of_rank(failed.rank)
        return events.Failure(
            replica=self.seat.replica,
            cause=failed.cause,
            incarnation=self.seat.incarnation,
            rank=failed.rank if found.rank is None else found.rank,
            host=found.host or self.hosts.get(failed.rank or 0) or socket.gethostname(),
            log=found.log,
            stacks=found.stacks,
        )


class ReplicaActor(Actor):
    """Replaces its trainers on the same hosts when one fails, until its budget is spent.

    It needs no manager for that, so a detached run recovers even while it has none.
    """

    def __init__(
        self, run: RunContext, start: effects.StartSupervisor, hosts: HostMesh, snapshots: list[SnapshotHost]
    ) -> None:
        self._run, self._snapshots = run, snapshots
        self._hosts = hosts if len(hosts) > 1 else this_host()
        self._replica, self._slot, self._blank = start.replica, start.slot, start.blank
        self._identity = start.replica, start.generation
        self._incarnation = start.incarnation
        self._restarts = RestartBudget(run.config.max_restarts)
        self._dismissed = False
        self._current: Incarnation | None = None
        self._supervising: asyncio.Task[None] | None = None
        self._controller = liveness.ControllerWatch(run.config)
        # The reports that a manager's successor may have missed, and when each was made.
        self._replay_buffer: list[tuple[inputs.Input, float]] = []
        run.manager.send(events.proc_started("replica", start.replica))

    def _is_stale(self, term: int) -> bool:
        """Whether an order is from a manager that has been succeeded."""
        return term < self._run.term

    def _send(self, message: inputs.Input) -> None:
        with contextlib.suppress(SupervisionError):
            self._run.manager.send(message)

    def _remember(self, message: inputs.Input) -> None:
        ends = events.Failure | events.Restarted
        if isinstance(message, ends):  # Nothing else that was said of that incarnation holds any more.
            self._replay_buffer = [each for each in self._replay_buffer if isinstance(each[0], ends)]
        self._replay_buffer = [*self._replay_buffer[-_MOST_REPLAYED:], (message, time.monotonic())]

    def _report(self, message: inputs.Input) -> None:
        """Sends what the policy must not miss, even if the manager is being replaced."""
        self._remember(message)
        self._send(message)

    @concurrent_endpoint
    async def supervise(self) -> None:
        """Returns when it has given up or been dismissed. A manager's successor calls it too."""
        if not self._supervising:
            self._controller.follow(self._run.controller)
            self._supervising = asyncio.create_task(self._supervise())
            self._outliving = asyncio.create_task(self._outlive_controller())
        await asyncio.shield(self._supervising)

    async def _outlive_controller(self) -> None:
        with liveness.may_have_to_save(self._run.config.out):
            await self._controller.abandoned()
            self._dismissed = True
            try:
                if current := self._current:
                    await current.until_saved()
                    await asyncio.wait([current.procs.kill().as_asyncio()], timeout=_UNANSWERED_SECONDS)
            finally:
                liveness.end_this_proc()

    @concurrent_endpoint
    async def until_saved(self) -> None:
        """For a run that ends with no lighthouse to stop it. Its trainers then save by themselves."""
        if self._current:
            await self._current.until_saved()

    @endpoint
    async def follow(self, run: RunContext) -> list[tuple[inputs.Input, float]]:
        """Takes a new manager, lighthouse or file server. Returns its replay buffer, with ages."""
        if self._is_stale(run.term):
            return []
        if run.term > self._run.term:
            self._controller.follow(run.controller)
        self._run = run
        with contextlib.suppress(SupervisionError):
            if self._current:
                redirector: Any = self._current.procs.spawn("redirector", Redirector)
                redirector.redirect.broadcast(run.seat, run.files)
                redirector.stop()
        return [(message, time.monotonic() - when) for message, when in self._replay_buffer]

    # A group's supervisor overrides these.

    async def _first_workload(self) -> Workload:
        return await asyncio.to_thread(self._run.workload.on_this_host)

    def _group_state(self) -> effects.GroupState | None:
        return None

    def _hear(self, report: Report) -> None:
        """Is shown each report first."""

    def _objection(self, failed: Failed) -> str | None:
        """Why the run must end with that failure, if it must."""
        return None

    def _may_restart(self) -> bool:
        return self._restarts.spend()

    def _stop(self, signal: int) -> None:
        self._dismiss()

    async def _supervise(self) -> None:
        self._workload = await self._first_workload()
        while not self._dismissed:
            run = dataclasses.replace(self._run, workload=self._workload)
            seat = dataclasses.replace(run.seat, replica=self._replica, incarnation=self._incarnation)
            self._current = current = Incarnation(run, seat, self._hosts)
            starting = asyncio.create_task(
                current.start(self._slot, self._blank, self._snapshots, self._group_state())
            )
            failed = await self._watch(current)
            self._current = None
            starting.cancel()
            event = await current.last_event(failed) if failed and not self._dismissed else None
            reaped = current.procs.kill()  # The other ranks may be stuck in a collective.
            if not failed or not event or self._dismissed:
                break
            self._report(event)
            if lost := await self._lost_hosts():  # The manager finds others.
                return self._report(inputs.HostsLost(*self._identity, lost))
            if objection := self._objection(failed):
                return self._report(inputs.Refused(objection))
            if failed.fatal == "job":
                return self._report(inputs.Refused(failed.cause))
            if failed.fatal:
                return self._report(inputs.Unfit(*self._identity, failed.cause))
            # Its memory must be free before its successor needs the same.
            if (await asyncio.wait([reaped.as_asyncio()], timeout=run.config.silence_timeout))[1]:
                self._report(inputs.Stuck(*self._identity, failed.rank))
            self._incarnation += 1
            if (
                failed.in_preload
                and (lighter := run.workload.without_own_preloads()).preload != run.workload.preload
            ):
                self._workload = lighter  # The script then imports them, as they were at the launch.
            elif not failed.planned:
                if not self._may_restart():
                    return self._report(inputs.Exhausted(*self._identity, failed.rank))
                await asyncio.sleep(self._restarts.backoff)
        self._report(inputs.Departed(*self._identity))

    async def _lost_hosts(self) -> list[int]:
        """The places of those that do not answer. A lone host would have taken this supervisor with it."""

        async def answers(place: int) -> bool:
            with contextlib.suppress(RuntimeError, TimeoutError):
                async with asyncio.timeout(self._run.config.silence_timeout):
                    return bool(await self._hosts._only(place).agent_pids())
            return False

        places = range(len(self._hosts) if len(self._hosts) > 1 else 0)
        return [place for place, ok in enumerate(await asyncio.gather(*map(answers, places))) if not ok]

    async def _watch(self, current: Incarnation) -> Failed | None:
        """Returns why the incarnation must end, or None if it has been released from the job.

        Its start has a deadline, since nobody else would notice a hang before it has joined.
        """
        now, ranks = asyncio.get_running_loop().time, current.seat.ranks
        limit = self._run.config.patience
        failed = Failed(None, f"did not start within {limit:g} s", hung=True)
        joined = done = secondaries = 0
        while True:
            try:
                async with asyncio.timeout(limit) as deadline:
                    # Only the manager knows whether an exclusion was planned, so its order is waited for.
                    while secondaries < ranks or failed.excluded:
                        self._hear(heard := await current.reports.recv())
                        match heard:
                            case Started(event):
                                self._remember(event)
                                current.hosts[event.rank] = event.host
                            case Noted(message):
                                self._send(message)
                            case Joined():
                                joined += 1
                                if joined == ranks and not secondaries:
                                    deadline.reschedule(None)
                            case Done(digest, released):
                                done += 1
                                if done == ranks and released:
                                    return None
                                if done == ranks:
                                    deadline.reschedule(None)
                                    self._report(inputs.Finished(*self._identity, self._incarnation, digest))
                            case Failed(secondary=False) as report:
                                return failed if secondaries >= ranks and not report.planned else report
                            case Failed() as report:
                                secondaries += 1
                                if secondaries == 1:
                                    failed = report
                                    deadline.reschedule(now() + _CAUSE_SECONDS)
            except TimeoutError:
                if not secondaries and await current.diagnostics.at_breakpoint():
                    continue
            return failed

    def __supervise__(self, failure: MeshFailure) -> bool:
        if self._current and self._current.name in failure.mesh_name:
            rank = min(failure.ranks, default=None)
            in_preload = "bootstrap raised" in failure.cause
            self._current.inbox.send(Failed(rank, cause_of(failure), log=failure.log, in_preload=in_preload))
        return True

    def _handle_undeliverable_message(self, envelope: object) -> bool:
        return True  # Its addressee has died, which is reported as well.

    @concurrent_endpoint
    async def obey(self, term: int, order: effects.SupervisorOrder) -> None:
        """Carries out an order of the manager with that term, unless that has been succeeded."""
        if self._is_stale(term):
            return
        current = self._current
        match order:
            case effects.RenewBudget():
                self._restarts.renew()
            case effects.SkipInitialWeights():
                self._blank = order.skip
            case effects.Dismiss():
                self._dismiss()
            case effects.StopGroup():
                self._stop(order.signal)
            case effects.RestartTrainers() if current and order.incarnation == self._incarnation:
                current.inbox.send(Failed(None, order.cause, hung=True, planned=order.planned))
            case effects.Examine() if current and order.of not in current.examining:
                await self._examine(current, order.of)
            case effects.InjectFault() if current:
                # Only a process on this host can be sent a signal from here.
                rank = random.randrange(current.local_ranks if order.kind == "freeze" else current.seat.ranks)
                self._send(events.FaultInjected(order.kind, self._replica, rank))
                with contextlib.suppress(SupervisionError):
                    await inject(current.ranks, rank, order.kind, self._run.config)

    def _dismiss(self) -> None:
        self._dismissed = True
        if self._current and self._current.has_started:
            with contextlib.suppress(SupervisionError):
                self._current.first_redirector().leave.broadcast()
        elif self._current:
            self._current.inbox.send(Failed(None, "dismissed"))

    async def _examine(self, current: Incarnation, of: str) -> None:
        current.examining.add(of)
        found = await (
            current.diagnostics.of_straggler() if of == "straggler" else current.diagnostics.of_hang()
        )
        current.examining.discard(of)
        if found.stacks and current is self._current:
            self._send(events.Stacks(self._replica, of, found.stacks, found.rank, found.host))

    @concurrent_endpoint
    async def ask(self, call: Callable[[Any], object]) -> object:
        """Calls it with each rank's workload, and returns rank 0's answer. None if a rank died first."""
        with contextlib.suppress(SupervisionError):
            if self._current:
                return (await self._current.trainers.ask.call(call)).item(ranks=0)
        return None

    @endpoint
    async def kill(self, term: int) -> None:
        """Kills the trainers at the end of the run, and starts no others."""
        if (current := self._current) and not self._is_stale(term):
            self._current = None
            await current.procs.kill()
