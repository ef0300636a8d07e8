"""The supervisor of one replica's trainers."""

import asyncio
import contextlib
import dataclasses
import random
import secrets
import socket
import time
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
from viceroy.orchestrator import diagnostics, liveness
from viceroy.orchestrator.faults import actor
from viceroy.orchestrator.trainer import (
    Done,
    Failed,
    Joined,
    Noted,
    RankPlacement,
    Redirector,
    Report,
    RunContext,
    Started,
    Trainer,
)
from viceroy.runlog.events import Event, proc_started
from viceroy.settings.run import Fault

_CAUSE_SECONDS = 2.0  # How long an echo waits for the failure behind it.
_MOST_REPLAYED = 256
_UNANSWERED_SECONDS = 15.0  # A trainer that cannot say whether its state is saved will not save it either.
_FIRST_BACKOFF_SECONDS = 0.05
_LONGEST_BACKOFF_SECONDS = 10.0


def cause_of(failure: MeshFailure) -> str:
    return failure.traceback or failure.cause


def backoff(tries: int) -> float:
    """Seconds to wait after that many failures in a row."""
    return (
        min(_FIRST_BACKOFF_SECONDS * 2.0 ** min(tries - 2, 16), _LONGEST_BACKOFF_SECONDS) if tries > 1 else 0
    )


class _Incarnation:
    """One incarnation of the replica: its procs, and all that is heard of them."""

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
        self.first_pid: int | None = None
        self.diagnostics = diagnostics.Diagnostics(hosts, self.name)
        self.hosts: dict[int, str] = {}  # By rank.
        self.examined: set[str] = set()  # For what, at this moment.

    async def start(self, slot: int, blank: bool) -> None:
        try:
            host = routes.own_address_toward(routes.host_of(self._others[0])) if self._others else "127.0.0.1"
            self.first_pid, port = await self.trainers.slice(ranks=0).meet.call_one(host)
            self.trainers.train.broadcast(RankPlacement(slot, port, blank, self.local_ranks, host))
        except SupervisionError:
            pass  # The owner hears of it through supervision.
        except Exception as error:
            self.inbox.send(Failed(0, str(error)))

    async def until_saved(self) -> None:
        """Returns when its state is in a checkpoint, or it holds none."""
        redirector: Any = self.ranks.slice(ranks=0).spawn(f"usher-{secrets.token_hex(4)}", Redirector)
        with contextlib.suppress(SupervisionError, TimeoutError):
            async with asyncio.timeout(_UNANSWERED_SECONDS) as deadline:
                while True:
                    with contextlib.suppress(ActorError):  # The storage has trouble.
                        if not await redirector.holds_unsaved_steps.call_one():
                            return
                        deadline.reschedule(asyncio.get_running_loop().time() + _UNANSWERED_SECONDS)
                    await asyncio.sleep(0.2)

    async def diagnose(self, failed: Failed) -> Event:
        """The evidence of a failure, which is gone once the procs are killed."""
        known: Event = {"rank": failed.rank, "host": self.hosts.get(failed.rank or 0) or socket.gethostname()}
        if failed.log is not None:
            return known | {"log": diagnostics.shortened(failed.log)}
        if failed.hung:
            return known | await self.diagnostics.of_hang(output=True)
        return known | await self.diagnostics.of_rank(failed.rank)


class ReplicaActor(Actor):
    """Replaces its procs on the same hosts when one fails, until `max_restarts` tries gain nothing."""

    def __init__(
        self, run: RunContext, replica: int, incarnation: int, slot: int, blank: bool, hosts: HostMesh
    ) -> None:
        self._run = run
        self._hosts = hosts if len(hosts) > 1 else this_host()
        self._replica = replica
        self._incarnation = incarnation
        self._slot = slot
        self._blank = blank
        self._tries = 0
        self._dismissed = False
        self._life: _Incarnation | None = None
        self._supervising: asyncio.Task[None] | None = None
        self._controller = liveness.ControllerWatch(run.config)
        # What a manager's successor may have missed, and when.
        self._replay_buffer: list[tuple[Event, float]] = []
        run.manager.send(proc_started("replica", replica=replica))

    def _fences(self, term: int) -> bool:
        """Whether an order is from a manager that has been succeeded."""
        return term < self._run.term

    def _remember(self, event: Event) -> None:
        if event["event"] == "failure":  # It undoes all that was said of that incarnation.
            self._replay_buffer = [each for each in self._replay_buffer if each[0]["event"] == "failure"]
        self._replay_buffer = [*self._replay_buffer[-_MOST_REPLAYED:], (event, time.monotonic())]

    def _tell(self, event: str, **fields: Any) -> None:
        message = {"event": event, "replica": self._replica, **fields}
        if event not in ("fault_injected", "stacks"):
            self._remember(message)
        with contextlib.suppress(SupervisionError):
            self._run.manager.send(message)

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
                if life := self._life:
                    await life.until_saved()
                    await asyncio.wait([life.procs.kill().as_asyncio()], timeout=_UNANSWERED_SECONDS)
            finally:
                liveness.end_this_proc()

    @concurrent_endpoint
    async def until_saved(self) -> None:
        """For a run that ends with no lighthouse to stop it. Its trainers then save by themselves."""
        if self._life:
            await self._life.until_saved()

    @endpoint
    async def follow(self, term: int, run: RunContext) -> list[tuple[Event, float]]:
        """A new manager, or a lighthouse at a new address. Returns its last words, with their ages."""
        if self._fences(term):
            return []
        if term > self._run.term:
            self._controller.follow(run.controller)
        self._run = run
        with contextlib.suppress(SupervisionError):
            if self._life:
                redirector: Any = self._life.procs.spawn("usher", Redirector)
                redirector.redirect.broadcast(run.seat, run.files)
                redirector.stop()
        return [(event, time.monotonic() - when) for event, when in self._replay_buffer]

    async def _supervise(self) -> None:
        workload = await asyncio.to_thread(self._run.workload.on_this_host)
        while not self._dismissed:
            run = dataclasses.replace(self._run, workload=workload)
            seat = dataclasses.replace(run.seat, replica=self._replica, incarnation=self._incarnation)
            self._life = life = _Incarnation(run, seat, self._hosts)
            starting = asyncio.create_task(life.start(self._slot, self._blank))
            failed = await self._watch(life)
            self._life = None
            starting.cancel()
            found = await life.diagnose(failed) if failed and not self._dismissed else {}
            reaped = life.procs.kill()  # The other ranks may be stuck in a collective.
            if not failed or self._dismissed:
                break
            self._tell("failure", cause=failed.cause, incarnation=self._incarnation, **found)
            if len(self._hosts) > 1:  # If one has been lost, this raises, and the manager finds another.
                async with asyncio.timeout(run.config.silence_timeout):
                    await self._hosts.agent_pids()
            if failed.fatal:
                return self._tell("fatal", cause=failed.cause, extent=failed.fatal)
            # Its memory must be free before its successor needs the same.
            if (await asyncio.wait([reaped.as_asyncio()], timeout=run.config.silence_timeout))[1]:
                self._tell("host_stuck", rank=failed.rank, cause="a trainer outlived SIGKILL")
            self._incarnation += 1
            if failed.in_preload and (lighter := workload.without_own_preloads()).preload != workload.preload:
                workload = lighter  # The script then imports them, as they were at the launch.
                continue
            self._tries += 1
            if self._tries > run.config.max_restarts:
                return self._tell("exhausted", rank=failed.rank)
            await asyncio.sleep(backoff(self._tries))
        self._tell("departed", incarnation=self._incarnation)

    async def _watch(self, life: _Incarnation) -> Failed | None:
        """None if it was released. Until it has joined, nobody else would notice that it hangs."""
        now = asyncio.get_running_loop().time
        limit = self._run.config.patience
        failed = Failed(None, f"did not start within {limit:g} s", hung=True)
        joined = done = secondaries = 0
        while True:
            try:
                async with asyncio.timeout(limit) as deadline:
                    while secondaries < life.seat.ranks:
                        match await life.reports.recv():
                            case Started(event):
                                self._remember(event)
                                life.hosts[event["rank"]] = event["host"]
                            case Noted(event):
                                with contextlib.suppress(SupervisionError):
                                    self._run.manager.send(event)
                            case Joined():
                                joined += 1
                                if joined == life.seat.ranks and not secondaries:
                                    deadline.reschedule(None)
                            case Done(digest, released):
                                done += 1
                                if done == life.seat.ranks and released:
                                    return None
                                if done == life.seat.ranks:
                                    deadline.reschedule(None)
                                    self._tell("finished", digest=digest)
                            case Failed(secondary=False) as report:
                                return report
                            case Failed() as report:
                                secondaries += 1
                                if secondaries == 1:
                                    failed = report
                                    deadline.reschedule(now() + _CAUSE_SECONDS)
            except TimeoutError:
                if not secondaries and await life.diagnostics.at_breakpoint():
                    continue
            return failed

    def __supervise__(self, failure: MeshFailure) -> bool:
        if self._life and self._life.name in failure.mesh_name:
            rank = min(failure.ranks, default=None)
            in_preload = "bootstrap raised" in failure.cause
            self._life.inbox.send(Failed(rank, cause_of(failure), log=failure.log, in_preload=in_preload))
        return True

    def _handle_undeliverable_message(self, envelope: object) -> bool:
        return True  # Its addressee has died, which is reported as well.

    @endpoint
    async def contributed(self, term: int) -> None:
        if not self._fences(term):
            self._tries = 0

    @endpoint
    async def job_advanced(self, term: int) -> None:
        """From the first commit on, a restarted trainer's initial weights would only be overwritten."""
        self._blank = True

    @endpoint
    async def evicted(self, term: int, incarnation: int, reason: str) -> None:
        if self._life and incarnation == self._incarnation and not self._fences(term):
            self._life.inbox.send(Failed(None, f"put out of the job: {reason}", hung=True))

    @concurrent_endpoint
    async def examine(self, term: int, of: str) -> None:
        """Reports its trainers' stacks, after an event of the kind `of`."""
        if not (life := self._life) or self._fences(term) or of in life.examined:
            return
        life.examined.add(of)
        found = await (life.diagnostics.of_straggler() if of == "straggler" else life.diagnostics.of_hang())
        life.examined.discard(of)
        if found["stacks"] and life is self._life:
            self._tell("stacks", of=of, **found)

    @endpoint
    async def dismiss(self, term: int) -> None:
        """It leaves at the next commit, or at once if it has not joined."""
        if self._fences(term):
            return
        self._dismissed = True
        if self._life and self._life.first_pid:
            with contextlib.suppress(SupervisionError):
                redirector: Any = self._life.ranks.slice(ranks=0).spawn(
                    f"usher-{secrets.token_hex(4)}", Redirector
                )
                redirector.leave.broadcast()
        elif self._life:
            self._life.inbox.send(Failed(None, "dismissed"))

    @concurrent_endpoint
    async def inject(self, term: int, kind: Fault) -> None:
        if (life := self._life) and not self._fences(term):
            rank = random.randrange(life.local_ranks)  # On this host.
            self._tell("fault_injected", rank=rank, kind=kind)
            with contextlib.suppress(SupervisionError):
                await actor.inject(life.ranks, rank, kind, self._run.config)

    @concurrent_endpoint
    async def ask(self, request: str) -> dict[str, Any] | None:
        """Passes the request on to rank 0's workload. None if it died first."""
        if not self._life:
            return None
        try:
            result: dict[str, Any] = await self._life.trainers.slice(ranks=0).ask.call_one(request)
        except SupervisionError:
            return None
        return result

    @endpoint
    async def kill(self, term: int) -> None:
        if (life := self._life) and not self._fences(term):
            self._life = None
            await life.procs.kill()
