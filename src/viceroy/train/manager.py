"""The root of a run's supervision tree. It watches and logs; no step waits for it."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable, Coroutine
from typing import Any

from viceroy.actor import (
    Actor,
    Channel,
    MeshFailure,
    PortReceiver,
    concurrent_endpoint,
    endpoint,
    this_host,
)
from viceroy.ft.shelf import Shelf
from viceroy.job._trait import say
from viceroy.train import control, ending, presence, reign
from viceroy.train.config import Config
from viceroy.train.ending import RunFailed
from viceroy.train.events import FORMAT, Event, EventLog, proc_started
from viceroy.train.file_server import FileService
from viceroy.train.fleet import Fault, Fleet
from viceroy.train.hosts import Cluster
from viceroy.train.injector import Injector
from viceroy.train.keeper import Keeper, LighthouseFailed
from viceroy.train.placement import Placement
from viceroy.train.reactions import Reactions
from viceroy.train.replica import backoff, cause_of
from viceroy.train.roster import Roster
from viceroy.train.succession import Will
from viceroy.train.supervisors import Supervisors
from viceroy.train.text import printable
from viceroy.train.trainer import Run, Workload
from viceroy.train.view import open_view

_WARNING_POLL_SECONDS = 0.25
_CONFIRM_SECONDS = 0.25  # Between tries to write a log that has failed, and words on what is logged.
_LAST_FLUSH_SECONDS = 30.0
_LONGEST_STOP_SECONDS = 6 * 3600.0
_REPORT_SECONDS = 3.0  # How long a run that has failed waits for the causes.


class OrchestrationManager(Actor):
    def __init__(
        self,
        fleet: Fleet,
        workload: Workload,
        cluster: Cluster,
        first_term: int,
        about: Event,
        will: Will | None,
        controller: Any,
    ) -> None:
        self._controller = controller
        self._files = FileService(fleet, controller, needed=not cluster.shared_checkpoints)
        self._fleet, self._workload, self._cluster = fleet, workload, cluster
        self._first_term, self._about = first_term, about
        self._will = will
        self._job, self._term = (will.job, will.term + 1) if will else (secrets.token_hex(8), 0)
        self._roster = (
            will.roster if will else Roster(fleet, fleet.steps if isinstance(fleet, Config) else None)
        )
        self._placement = Placement(fleet, cluster, self._roster, lambda event: self._reactions.handle(event))
        self._port, receiver = Channel[Event].open()
        self._events: PortReceiver[Event] = receiver
        self._changed = asyncio.Event()
        self._keeper = Keeper(fleet, cluster, self._placement, self._job, self._term, controller, self._files)
        self._keeper.tenure = will.lighthouse if will else None
        self._reactions: Reactions = Reactions(
            fleet, cluster.supply, self._roster, self._placement, self._keeper, self._record, self._write_will
        )
        self._lighthouse_is_up = False
        self._interruptions = int(bool(will and will.stopping))

    @property
    def _supervisors(self) -> Supervisors | None:
        return self._reactions.supervisors

    @concurrent_endpoint
    async def run(self) -> int:
        """Returns the exit status."""
        fleet = self._fleet
        with contextlib.closing(EventLog(fleet.out)) as self._log, open_view(fleet) as self._display:
            if self._will:
                self._record({"event": "manager_replaced", "term": self._term, "step": self._roster.step})
            else:
                about = {"launcher": fleet.launcher, **self._about}
                self._record({"event": "run_started", "format": FORMAT, "config": fleet.as_dict(), **about})
            with contextlib.suppress(OSError):
                presence.marker(fleet.out).touch()
            logging = asyncio.create_task(self._keep_log())
            serving = asyncio.create_task(self._files.keep(self._record, self._use_new_file_server))
            last: Event = {"event": "run_interrupted"}
            try:
                last = (
                    await self._first_of(
                        self._conduct(), self._listen(), self._until(lambda: self._interruptions > 1)
                    )
                    or last
                )
            except RunFailed as error:
                last = {"event": "run_failed", "cause": str(error)}
                await self._let_trainers_save()
            except Exception:
                await self._let_trainers_save()
                raise
            finally:
                if self._supervisors:
                    await self._supervisors.stop()
                await self._keeper.end(_REPORT_SECONDS)
                self._files.end()
                serving.cancel()
                with contextlib.suppress(OSError):
                    presence.marker(fleet.out).unlink()
            self._record(last | {"step": self._roster.step})
            if self._interruptions > 1 and (saved := self._roster.saved_step) not in (
                None,
                self._roster.step,
            ):
                say(f"stopped at once, so the steps after the checkpoint of step {saved} are not saved")
            await self._until(lambda: not self._log.error or self._interruptions > 1, _LAST_FLUSH_SECONDS)
            logging.cancel()
            if self._log.error:
                say(printable(f"the last events are not in the log: {self._log.error}"))
            if fleet.detach:
                Will.revoke(fleet.out)
        self._display.summary()
        return {"run_finished": 0, "run_failed": 1, "run_interrupted": 130}[last["event"]]

    async def _let_trainers_save(self) -> None:
        """With no lighthouse they do so by themselves, unless their state is saved already."""
        if self._supervisors and self._roster.commits and not self._roster.stopped:
            await self._keeper.end(_REPORT_SECONDS)
            await self._first_of(
                self._supervisors.until_saved(), self._until(lambda: self._interruptions > 1)
            )

    def _use_new_file_server(self) -> None:
        self._keeper.use_new_file_server()
        if self._supervisors:
            self._supervisors.redirect(files=self._files.server)

    async def _keep_log(self) -> None:
        """Until the lighthouse hears that a commit is logged, it and the replicas keep the record."""
        confirmed, complained = None, False
        while True:
            await asyncio.sleep(_CONFIRM_SECONDS)
            if self._log.error:
                reign.die_if_deposed(self._fleet.out)  # It would open its successor's log.
                if not self._log.flush():
                    if not complained:
                        self._record({"event": "log_failed", "cause": str(self._log.error)})
                    complained = True
                    continue
                complained = False
                self._changed.set()
                self._write_will()
            self._keeper.mark_logged()
            if (last := self._roster.last) and last is not confirmed:
                self._keeper.tell("logged", last["round"], last["epoch"])
                confirmed = last

    @endpoint
    async def interrupt(self) -> None:
        """The first saves a checkpoint; the second does not wait for it."""
        self._interrupt()

    def _interrupt(self) -> None:
        self._interruptions += 1 if self._roster.commits else 2
        self._changed.set()

    async def _heed_warning(self) -> None:
        while self._fleet.launcher == "slurm" and self._cluster.supply and not self._interruptions:
            if self._cluster.supply.warned():
                self._record({"event": "warned"})
                self._interrupt()
            await asyncio.sleep(_WARNING_POLL_SECONDS)
        await asyncio.Event().wait()

    def _write_will(self) -> None:
        """What a successor needs to take this manager's place."""
        if self._fleet.detach and self._supervisors and self._keeper.tenure and not self._log.error:
            reign.die_if_deposed(self._fleet.out)
            self._keeper.mark_logged()
            cluster, live = self._cluster, self._supervisors.live
            will = Will(
                self._term,
                self._job,
                self._keeper.tenure,
                self._roster,
                live,
                cluster.workers,
                cluster.shared_out,
                cluster.shared_checkpoints,
                cluster.network,
                self._workload,
                self._reactions.stopping,
            )
            with contextlib.suppress(OSError):  # The disk is full. Training goes on.
                will.write(self._fleet.out)

    @staticmethod
    async def _first_of(*jobs: Coroutine[Any, Any, Event | None]) -> Event | None:
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        return done.pop().result()

    async def _until(self, condition: Callable[[], object], seconds: float | None = None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    self._changed.clear()
                    await self._changed.wait()

    def _record(self, event: Event) -> Event:
        if event["event"] != "commit":
            reign.die_if_deposed(self._fleet.out)
        event = self._log.append(event)
        self._display.on_event(event)
        return event

    async def _conduct(self) -> Event | None:
        fleet, roster = self._fleet, self._roster
        self._record(proc_started("controller"))
        for pid in await this_host().agent_pids():
            self._record(proc_started("host", pid))
        if not self._will:
            for replica in range(len(roster.replicas)):
                self._placement.assign(replica)
            try:
                await self._keeper.start(self._first_term, None)
                await self._meet_lighthouse()
            except LighthouseFailed as error:
                raise RunFailed(f"The lighthouse did not start: {error}") from None
        run = Run(
            fleet,
            self._workload,
            self._keeper.seat(),
            self._port,
            self._term,
            self._controller,
            self._files.server,
        )
        supervisors = Supervisors(run, roster, self._placement, self._reactions.handle, self._write_will)
        self._reactions.supervisors = supervisors
        for replica, standing in enumerate(roster.replicas):
            if not self._will:
                supervisors.add(replica)
            elif not standing.gone:
                supervisors.adopt(replica, self._will.supervisors.get(replica), self._term)
        self._write_will()
        return await self._first_of(
            self._train(supervisors),
            self._keep_lighthouse(supervisors),
            self._heed_warning(),
            control.serve(fleet.out, self._reactions.scale),
            Injector(fleet, roster, self._until, self._strike).run(),
        )

    async def _train(self, supervisors: Supervisors) -> Event | None:
        fleet, roster = self._fleet, self._roster

        def cut_short() -> object:
            return self._interruptions or roster.advice or roster.trouble or roster.too_few()

        if isinstance(fleet, Config):
            finale = ending.Finale(
                fleet, roster, supervisors, self._keeper, self._until, cut_short, self._record
            )
            if finished := await finale.run():
                return finished
        else:
            while not cut_short() and not roster.holders_finished():
                await self._until(lambda: cut_short() or roster.holders_finished())
                # A TorchFT script that is still healing has nobody to finish with. Any other is waited for as
                # long as its supervisor waits for it.
                limit = None if roster.job_has_ended else 3 * fleet.silence_timeout
                await self._until(lambda: cut_short() or roster.all_finished(), limit)
            if not roster.advice and (
                roster.all_finished() or (roster.holders_finished() and not cut_short())
            ):
                with contextlib.suppress(LighthouseFailed):
                    while await self._keeper.listen(self._hear_lighthouse, wait=0):
                        pass
                return {"event": "run_finished", "digests": {}}

        # Too few is no failure if the others were told to leave.
        failure = roster.trouble or (any(s.retired for s in roster.replicas) and roster.too_few())
        self._reactions.stopping = True
        if roster.commits and not roster.stopped:
            self._record({"event": "stopping"})
            self._write_will()
            self._keeper.tell("stop")
            # The lighthouse gives up a step or a save that makes no progress. A large save may take hours.
            await self._until(lambda: roster.stopped, _LONGEST_STOP_SECONDS)
            # A TorchFT script writes its own checkpoint after that commit.
            await self._until(roster.managers_have_left, fleet.step_timeout)
        if roster.parted_at:  # One of them has saved its state before it could be compared.
            await asyncio.to_thread(Shelf(fleet.checkpoints, 1).abandon, roster.parted_at)
        if roster.advice:
            raise RunFailed(roster.advice)
        if not failure:
            if unsaved := roster.unsaved():
                raise RunFailed(f"The run has stopped without saving. {unsaved}")
            return None
        await self._until(roster.all_reported, _REPORT_SECONDS)
        raise RunFailed(f"{failure} {roster.first_cause()}")

    async def _meet_lighthouse(self) -> None:
        """Tells it all that it may not know, and the trainers where it is."""
        keeper, roster = self._keeper, self._roster
        for replica, standing in enumerate(roster.replicas):
            if standing.incarnation:
                keeper.tell("declare_dead", replica, standing.incarnation - 1)
        if self._reactions.stopping:
            keeper.tell("stop")
        if self._supervisors:
            self._reactions.tell_wanted()
        if started := await keeper.meet():
            self._record(started)
        self._lighthouse_is_up = True
        if self._supervisors:
            self._supervisors.redirect(seat=keeper.seat())
        self._write_will()

    async def _keep_lighthouse(self, supervisors: Supervisors) -> None:
        fleet, keeper, roster = self._fleet, self._keeper, self._roster
        tries, commits = 0, roster.commits
        while keeper.tenure:
            try:
                if self._will and keeper.tenure is self._will.lighthouse:
                    await keeper.inherit()
                    # A failure that nobody was told of comes before the commits that followed it.
                    await self._until(lambda: not supervisors.adopting, _REPORT_SECONDS)
                if not self._lighthouse_is_up:
                    await self._meet_lighthouse()
                while True:
                    await keeper.listen(self._hear_lighthouse)
            except LighthouseFailed as failure:
                cause, lost = str(failure), failure.lost_host
            self._lighthouse_is_up = False
            self._record({"event": "lighthouse_failed", "cause": cause})
            tries, commits = tries + 1 if roster.commits == commits else 1, roster.commits
            if tries > fleet.max_restarts:
                raise RunFailed(f"The lighthouse keeps failing: {cause}")
            # Two cannot listen at one address, so a successor is safe even if this wait times out.
            # One that moves gets another address, and waits out the lease of any that may still live.
            moves = self._cluster.lighthouse is None
            await keeper.end(fleet.silence_timeout if not moves else 1 if lost is None else 0)
            await keeper.confirm_end()
            if lost is not None:
                supervisors.desert(lost)
            await asyncio.sleep(backoff(tries))
            await keeper.start(keeper.tenure.term + 1, roster.last)
            self._write_will()

    def _strike(self, kind: Fault, replica: int) -> None:
        assert self._supervisors
        if self._reactions.stopping:  # The victim might be the one that writes the last checkpoint.
            return
        if kind != "lighthouse":
            self._supervisors.tell(replica, "inject", kind)
        elif self._lighthouse_is_up:
            self._record({"event": "fault_injected", "replica": None, "rank": None, "kind": kind})
            self._lighthouse_is_up = False
            self._keeper.strike()

    async def _listen(self) -> None:
        while True:
            self._reactions.handle(await self._events.recv())
            self._write_will()
            self._changed.set()

    def _hear_lighthouse(self, event: Event) -> None:
        self._changed.set()
        self._reactions.hear_lighthouse(event)

    def __supervise__(self, failure: MeshFailure) -> bool:
        self._port.send({"event": "mesh_failed", "name": failure.mesh_name, "cause": cause_of(failure)})
        return True

    def _handle_undeliverable_message(self, envelope: object) -> bool:
        return True  # Its addressee has died, which is reported as well.
