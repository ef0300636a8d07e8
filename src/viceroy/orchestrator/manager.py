"""The root of a run's supervision tree. It watches and logs; no step waits for it."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable, Coroutine
from typing import Any

from viceroy._base.text import printable
from viceroy.actor import (
    Actor,
    Channel,
    MeshFailure,
    PortReceiver,
    concurrent_endpoint,
    endpoint,
    this_host,
)
from viceroy.job._trait import say
from viceroy.launch.hosts import Cluster
from viceroy.orchestrator import leases, liveness, scale_socket
from viceroy.orchestrator.faults.injector import Injector
from viceroy.orchestrator.file_server import FileService
from viceroy.orchestrator.lighthouse_client import LighthouseClient, LighthouseFailed
from viceroy.orchestrator.manager_state import ManagerState
from viceroy.orchestrator.placement import Placement
from viceroy.orchestrator.reactions import Reactions
from viceroy.orchestrator.replica import backoff, cause_of
from viceroy.orchestrator.replica_table import ReplicaTable
from viceroy.orchestrator.supervisors import Supervisors
from viceroy.orchestrator.trainer import RunContext, Workload
from viceroy.runlog.events import FORMAT, Event, EventLog, proc_started
from viceroy.settings.run import Fault, RunConfig
from viceroy.storage.checkpoint_store import CheckpointStore
from viceroy.train import finalize
from viceroy.train.config import Config
from viceroy.train.finalize import RunFailed
from viceroy.train.view import open_view

_WARNING_POLL_SECONDS = 0.25
_CONFIRM_SECONDS = 0.25  # Between tries to write a log that has failed, and words on what is logged.
_LAST_FLUSH_SECONDS = 30.0
_LONGEST_STOP_SECONDS = 6 * 3600.0
_REPORT_SECONDS = 3.0  # How long a run that has failed waits for the causes.


class OrchestrationManager(Actor):
    def __init__(
        self,
        config: RunConfig,
        workload: Workload,
        cluster: Cluster,
        first_term: int,
        about: Event,
        saved_state: ManagerState | None,
        controller: Any,
    ) -> None:
        self._controller = controller
        self._files = FileService(config, controller, needed=not cluster.shared_checkpoints)
        self._config, self._workload, self._cluster = config, workload, cluster
        self._first_term, self._about = first_term, about
        self._saved_state = saved_state
        self._job, self._term = (
            (saved_state.job, saved_state.term + 1) if saved_state else (secrets.token_hex(8), 0)
        )
        self._table = (
            saved_state.table
            if saved_state
            else ReplicaTable(config, config.steps if isinstance(config, Config) else None)
        )
        self._placement = Placement(config, cluster, self._table, lambda event: self._reactions.handle(event))
        self._port, receiver = Channel[Event].open()
        self._events: PortReceiver[Event] = receiver
        self._changed = asyncio.Event()
        self._lighthouse = LighthouseClient(
            config, cluster, self._placement, self._job, self._term, controller, self._files
        )
        self._lighthouse.handle = saved_state.lighthouse if saved_state else None
        self._reactions: Reactions = Reactions(
            config,
            cluster.provider,
            self._table,
            self._placement,
            self._lighthouse,
            self._record,
            self._save_state,
        )
        self._lighthouse_is_up = False
        self._interruptions = int(bool(saved_state and saved_state.stopping))

    @property
    def _supervisors(self) -> Supervisors | None:
        return self._reactions.supervisors

    @concurrent_endpoint
    async def run(self) -> int:
        """Returns the exit status."""
        config = self._config
        with contextlib.closing(EventLog(config.out)) as self._log, open_view(config) as self._display:
            if self._saved_state:
                self._record({"event": "manager_replaced", "term": self._term, "step": self._table.step})
            else:
                about = {"launcher": config.launcher, **self._about}
                self._record({"event": "run_started", "format": FORMAT, "config": config.as_dict(), **about})
            with contextlib.suppress(OSError):
                liveness.marker(config.out).touch()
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
                await self._lighthouse.end(_REPORT_SECONDS)
                self._files.end()
                serving.cancel()
                with contextlib.suppress(OSError):
                    liveness.marker(config.out).unlink()
            self._record(last | {"step": self._table.step})
            if self._interruptions > 1 and (saved := self._table.saved_step) not in (
                None,
                self._table.step,
            ):
                say(f"stopped at once, so the steps after the checkpoint of step {saved} are not saved")
            await self._until(lambda: not self._log.error or self._interruptions > 1, _LAST_FLUSH_SECONDS)
            logging.cancel()
            if self._log.error:
                say(printable(f"the last events are not in the log: {self._log.error}"))
            if config.detach:
                ManagerState.revoke(config.out)
        self._display.summary()
        return {"run_finished": 0, "run_failed": 1, "run_interrupted": 130}[last["event"]]

    async def _let_trainers_save(self) -> None:
        """With no lighthouse they do so by themselves, unless their state is saved already."""
        if self._supervisors and self._table.commits and not self._table.stopped:
            await self._lighthouse.end(_REPORT_SECONDS)
            await self._first_of(
                self._supervisors.until_saved(), self._until(lambda: self._interruptions > 1)
            )

    def _use_new_file_server(self) -> None:
        self._lighthouse.use_new_file_server()
        if self._supervisors:
            self._supervisors.redirect(files=self._files.server)

    async def _keep_log(self) -> None:
        """Until the lighthouse hears that a commit is logged, it and the replicas keep the record."""
        confirmed, complained = None, False
        while True:
            await asyncio.sleep(_CONFIRM_SECONDS)
            if self._log.error:
                leases.exit_if_superseded(self._config.out)  # It would open its successor's log.
                if not self._log.flush():
                    if not complained:
                        self._record({"event": "log_failed", "cause": str(self._log.error)})
                    complained = True
                    continue
                complained = False
                self._changed.set()
                self._save_state()
            self._lighthouse.mark_logged()
            if (last := self._table.last) and last is not confirmed:
                self._lighthouse.tell("logged", last["round"], last["epoch"])
                confirmed = last

    @endpoint
    async def interrupt(self) -> None:
        """The first saves a checkpoint; the second does not wait for it."""
        self._interrupt()

    def _interrupt(self) -> None:
        self._interruptions += 1 if self._table.commits else 2
        self._changed.set()

    async def _heed_warning(self) -> None:
        while self._config.launcher == "slurm" and self._cluster.provider and not self._interruptions:
            if self._cluster.provider.warned():
                self._record({"event": "warned"})
                self._interrupt()
            await asyncio.sleep(_WARNING_POLL_SECONDS)
        await asyncio.Event().wait()

    def _save_state(self) -> None:
        """What a successor needs to take this manager's place."""
        if self._config.detach and self._supervisors and self._lighthouse.handle and not self._log.error:
            leases.exit_if_superseded(self._config.out)
            self._lighthouse.mark_logged()
            cluster, live = self._cluster, self._supervisors.live
            saved_state = ManagerState(
                self._term,
                self._job,
                self._lighthouse.handle,
                self._table,
                live,
                cluster.workers,
                cluster.shared_out,
                cluster.shared_checkpoints,
                cluster.network,
                self._workload,
                self._reactions.stopping,
            )
            with contextlib.suppress(OSError):  # The disk is full. Training goes on.
                saved_state.write(self._config.out)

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
            leases.exit_if_superseded(self._config.out)
        event = self._log.append(event)
        self._display.on_event(event)
        return event

    async def _conduct(self) -> Event | None:
        config, table = self._config, self._table
        self._record(proc_started("controller"))
        for pid in await this_host().agent_pids():
            self._record(proc_started("host", pid))
        if not self._saved_state:
            for replica in range(len(table.replicas)):
                self._placement.assign(replica)
            try:
                await self._lighthouse.start(self._first_term, None)
                await self._meet_lighthouse()
            except LighthouseFailed as error:
                raise RunFailed(f"The lighthouse did not start: {error}") from None
        run = RunContext(
            config,
            self._workload,
            self._lighthouse.seat(),
            self._port,
            self._term,
            self._controller,
            self._files.server,
        )
        supervisors = Supervisors(run, table, self._placement, self._reactions.handle, self._save_state)
        self._reactions.supervisors = supervisors
        for replica, state in enumerate(table.replicas):
            if not self._saved_state:
                supervisors.add(replica)
            elif not state.gone:
                supervisors.adopt(replica, self._saved_state.supervisors.get(replica), self._term)
        self._save_state()
        return await self._first_of(
            self._train(supervisors),
            self._keep_lighthouse(supervisors),
            self._heed_warning(),
            scale_socket.serve(config.out, self._reactions.scale),
            Injector(config, table, self._until, self._inject).run(),
        )

    async def _train(self, supervisors: Supervisors) -> Event | None:
        config, table = self._config, self._table

        def cut_short() -> object:
            return self._interruptions or table.advice or table.trouble or table.too_few()

        if isinstance(config, Config):
            finalizer = finalize.Finalizer(
                config, table, supervisors, self._lighthouse, self._until, cut_short, self._record
            )
            if finished := await finalizer.run():
                return finished
        else:
            while not cut_short() and not table.holders_finished():
                await self._until(lambda: cut_short() or table.holders_finished())
                # A TorchFT script that is still healing has nobody to finish with. Any other is waited for as
                # long as its supervisor waits for it.
                limit = None if table.job_has_ended else 3 * config.silence_timeout
                await self._until(lambda: cut_short() or table.all_finished(), limit)
            if not table.advice and (table.all_finished() or (table.holders_finished() and not cut_short())):
                with contextlib.suppress(LighthouseFailed):
                    while await self._lighthouse.listen(self._hear_lighthouse, wait=0):
                        pass
                return {"event": "run_finished", "digests": {}}

        # Too few is no failure if the others were told to leave.
        failure = table.trouble or (any(s.retired for s in table.replicas) and table.too_few())
        self._reactions.stopping = True
        if table.commits and not table.stopped:
            self._record({"event": "stopping"})
            self._save_state()
            self._lighthouse.tell("stop")
            # The lighthouse gives up a step or a save that makes no progress. A large save may take hours.
            await self._until(lambda: table.stopped, _LONGEST_STOP_SECONDS)
            # A TorchFT script writes its own checkpoint after that commit.
            await self._until(table.managers_have_left, config.step_timeout)
        if table.parted_at:  # One of them has saved its state before it could be compared.
            await asyncio.to_thread(CheckpointStore(config.checkpoints, 1).abandon, table.parted_at)
        if table.advice:
            raise RunFailed(table.advice)
        if not failure:
            if unsaved := table.unsaved():
                raise RunFailed(f"The run has stopped without saving. {unsaved}")
            return None
        await self._until(table.all_reported, _REPORT_SECONDS)
        raise RunFailed(f"{failure} {table.first_cause()}")

    async def _meet_lighthouse(self) -> None:
        """Tells it all that it may not know, and the trainers where it is."""
        lighthouse, table = self._lighthouse, self._table
        for replica, state in enumerate(table.replicas):
            if state.incarnation:
                lighthouse.tell("declare_dead", replica, state.incarnation - 1)
        if self._reactions.stopping:
            lighthouse.tell("stop")
        if self._supervisors:
            self._reactions.tell_wanted()
        if started := await lighthouse.meet():
            self._record(started)
        self._lighthouse_is_up = True
        if self._supervisors:
            self._supervisors.redirect(seat=lighthouse.seat())
        self._save_state()

    async def _keep_lighthouse(self, supervisors: Supervisors) -> None:
        config, lighthouse, table = self._config, self._lighthouse, self._table
        tries, commits = 0, table.commits
        while lighthouse.handle:
            try:
                if self._saved_state and lighthouse.handle is self._saved_state.lighthouse:
                    await lighthouse.inherit()
                    # A failure that nobody was told of comes before the commits that followed it.
                    await self._until(lambda: not supervisors.adopting, _REPORT_SECONDS)
                if not self._lighthouse_is_up:
                    await self._meet_lighthouse()
                while True:
                    await lighthouse.listen(self._hear_lighthouse)
            except LighthouseFailed as failure:
                cause, lost = str(failure), failure.lost_host
            self._lighthouse_is_up = False
            self._record({"event": "lighthouse_failed", "cause": cause})
            tries, commits = tries + 1 if table.commits == commits else 1, table.commits
            if tries > config.max_restarts:
                raise RunFailed(f"The lighthouse keeps failing: {cause}")
            # Two cannot listen at one address, so a successor is safe even if this wait times out.
            # One that moves gets another address, and waits out the lease of any that may still live.
            moves = self._cluster.lighthouse is None
            await lighthouse.end(config.silence_timeout if not moves else 1 if lost is None else 0)
            await lighthouse.confirm_end()
            if lost is not None:
                supervisors.fence_host(lost)
            await asyncio.sleep(backoff(tries))
            await lighthouse.start(lighthouse.handle.term + 1, table.last)
            self._save_state()

    def _inject(self, kind: Fault, replica: int) -> None:
        assert self._supervisors
        if self._reactions.stopping:  # The victim might be the one that writes the last checkpoint.
            return
        if kind != "lighthouse":
            self._supervisors.tell(replica, "inject", kind)
        elif self._lighthouse_is_up:
            self._record({"event": "fault_injected", "replica": None, "rank": None, "kind": kind})
            self._lighthouse_is_up = False
            self._lighthouse.inject()

    async def _listen(self) -> None:
        while True:
            self._reactions.handle(await self._events.recv())
            self._save_state()
            self._changed.set()

    def _hear_lighthouse(self, event: Event) -> None:
        self._changed.set()
        self._reactions.hear_lighthouse(event)

    def __supervise__(self, failure: MeshFailure) -> bool:
        self._port.send({"event": "mesh_failed", "name": failure.mesh_name, "cause": cause_of(failure)})
        return True

    def _handle_undeliverable_message(self, envelope: object) -> bool:
        return True  # Its addressee has died, which is reported as well.
