"""The root of a run's supervision tree. It feeds the policy and carries out its effects.

It decides nothing itself, and no step waits for it.
"""

import asyncio
import contextlib
import dataclasses
import secrets
import signal
import socket
import time
from typing import Any, assert_never

from viceroy._base.text import printable, say
from viceroy._base.usage import UsageError
from viceroy.actor import (
    Actor,
    ActorError,
    Channel,
    MeshFailure,
    PortReceiver,
    SupervisionError,
    concurrent_endpoint,
    endpoint,
    this_host,
)
from viceroy.orchestrator import leases, scale_socket
from viceroy.orchestrator.cluster import Cluster
from viceroy.orchestrator.faults.injector import Injector
from viceroy.orchestrator.file_server import FileService
from viceroy.orchestrator.finished_run import Finalizing
from viceroy.orchestrator.lighthouse_client import LighthouseClient, Owner
from viceroy.orchestrator.manager_state import ManagerState
from viceroy.orchestrator.policy import Policy, Setup, effects, inputs
from viceroy.orchestrator.replica import cause_of
from viceroy.orchestrator.snapshot_holders import SnapshotHolders
from viceroy.orchestrator.supervisors import Supervisors
from viceroy.orchestrator.tasks import Tasks
from viceroy.orchestrator.trainer import RunContext
from viceroy.orchestrator.workload import Workload
from viceroy.runlog import events
from viceroy.runlog.folder import running_path
from viceroy.runlog.writer import EventLog
from viceroy.settings.run import RunConfig
from viceroy.storage import checkpoint_store

_WARNING_POLL_SECONDS = 0.25
_CONFIRM_SECONDS = 0.25  # Between tries to write a log that has failed, and between words on what is logged.
_LAST_FLUSH_SECONDS = 30.0
_KILL_SECONDS = 3.0
_SAVE_EVERY = 1024  # Commits. A successor reads those since from the log.


@dataclasses.dataclass(frozen=True)
class FirstStart:
    """What the first manager of a launch starts from. A successor starts from a `ManagerState`."""

    event: events.RunStarted
    lighthouse_term: int
    set_aside: frozenset[str]


def _new_policy(config: RunConfig, workload: Workload, cluster: Cluster, start: FirstStart) -> Policy:
    group = None
    if rules := workload.group:
        group = effects.GroupState(config.resume, rules.plain_restarts, dict(rules.remembered))
    setup = Setup(
        steps=workload.steps,
        group=group,
        can_allocate=cluster.provider is not None,
        preemptible=cluster.provider is not None and cluster.provider.preemptible,
        lighthouse_on_hosts=cluster.lighthouse is None,
        logs_agents=cluster.network is not None or config.detach,
        set_aside=start.set_aside,
    )
    return Policy(config, setup, [cluster.described(host) for host in range(len(cluster.hosts))])


def _is_routine(message: inputs.Input, done: list[effects.Effect]) -> bool:
    """Whether a successor can do without the state after this step. Saving at each commit would be slow."""
    if isinstance(message, events.Commit | inputs.ForeignCommit):
        commit = message if isinstance(message, events.Commit) else message.commit
        return len(done) <= 1 and commit.round % _SAVE_EVERY > 0
    waits = isinstance(message, inputs.Tick | inputs.HostProbed)
    return waits and all(isinstance(effect, effects.ProbeHost) for effect in done)


class OrchestrationManager(Actor):
    """It lives in the controller's process, and is the only writer of the log while it does."""

    def __init__(
        self,
        config: RunConfig,
        workload: Workload,
        cluster: Cluster,
        origin: FirstStart | ManagerState,
        controller: Any,
    ) -> None:
        saved = origin if isinstance(origin, ManagerState) else None
        self._config, self._workload, self._cluster, self._origin = config, workload, cluster, origin
        self._policy = (
            origin.policy
            if isinstance(origin, ManagerState)
            else _new_policy(config, workload, cluster, origin)
        )
        self._clock_offset = time.time() - time.monotonic()
        self._port, receiver = Channel[inputs.Input].open()
        self._inbox: PortReceiver[inputs.Input] = receiver
        self._tasks = Tasks()
        files = FileService(config, controller, needed=not cluster.shared_checkpoints)
        self._supervisors = Supervisors(self._context, self._tasks, saved.supervisors if saved else {})
        job, term = (saved.job, saved.term + 1) if saved else (secrets.token_hex(8), 0)
        self._owner = Owner(job, term, controller, files, self._feed, self._supervisors.redirect)
        self._lighthouse = LighthouseClient(
            self._policy, cluster, self._owner, self._tasks, saved.lighthouse if saved else None
        )
        self._holders = SnapshotHolders(
            self._policy.run,
            cluster,
            self._owner,
            self._tasks,
            saved.holders if saved else {},
            self._save_state,
        )

    def _now(self) -> float:
        """Unix time, as it would be if nobody had set the clock since this manager started."""
        return time.monotonic() + self._clock_offset

    def _context(self) -> RunContext:
        owner, seat = self._owner, self._lighthouse.seat()
        return RunContext(
            self._config, self._workload, seat, self._port, owner.term, owner.controller, owner.files.server
        )

    @concurrent_endpoint
    async def run(self) -> int:
        """Sees the run to its end, and returns the exit status."""
        out, files, tasks = self._config.out, self._owner.files, self._tasks
        with (
            contextlib.closing(EventLog(out)) as self._log,
            contextlib.closing(self._workload.open_view()) as self._view,
        ):
            logging = asyncio.create_task(self._keep_log())
            serving = asyncio.create_task(files.keep(self._record, self._use_new_file_server))
            try:
                self._begin()
                await tasks.until(lambda: self._policy.ending.end or tasks.error)
            finally:
                tasks.cancel()
                await self._end_procs()
                files.end()
                serving.cancel()
                with contextlib.suppress(OSError):
                    running_path(out).unlink()
            if not (end := self._policy.ending.end):
                assert tasks.error
                raise tasks.error
            if end.abandon_from is not None:
                await self._abandon(end.abandon_from)
            self._record(end.event)
            if end.note:
                say(end.note)
            await tasks.until(lambda: not self._log.error or self._hurried(), _LAST_FLUSH_SECONDS)
            logging.cancel()
            if self._log.error:
                say(printable(f"the last events are not in the log: {self._log.error}"))
            if self._config.detach:
                ManagerState.revoke(out)
        self._view.summary()
        return end.event.status

    def _begin(self) -> None:
        with contextlib.suppress(OSError):
            running_path(self._config.out).touch()
        if isinstance(self._origin, ManagerState):
            local = [host for host in range(len(self._cluster.hosts)) if self._cluster.described(host).local]
            self._feed(inputs.TookOver(self._owner.term, self._origin.later_commits, local))
        else:
            self._record(self._origin.event)
            self._feed(inputs.Launched(self._origin.lighthouse_term))
        self._record(events.proc_started("controller"))
        self._holders.follow_placement()
        injector = Injector(self._policy.run, self._workload.steps_per_commit, self._tasks.until, self._feed)
        for work in (
            self._log_own_agent(),
            self._listen(),
            self._keep_time(),
            self._heed_warning(),
            scale_socket.serve(self._config.out, self._scale),
            injector.run(),
        ):
            self._tasks.start(work)

    async def _end_procs(self) -> None:
        """Trainers that have lost their lighthouse save by themselves, so it is killed first if they must."""
        end, progress = self._policy.ending.end, self._policy.run.progress
        if end.save_first if end else progress.commits and not progress.stopped:
            await self._lighthouse.kill(_KILL_SECONDS)
            saving = self._tasks.start(self._supervisors.until_saved(self._config.patience))
            await self._tasks.until(lambda: saving.done() or self._hurried())
            saving.cancel()
        await self._supervisors.stop()
        await asyncio.gather(self._lighthouse.kill(_KILL_SECONDS), self._holders.stop())

    def _hurried(self) -> bool:
        return self._policy.run.interruptions > 1

    # Effects

    def _feed(self, message: inputs.Input) -> None:
        """One step of the policy. No effect waits, and none feeds the policy before this has returned."""
        done = self._policy.step(message, self._now())
        for effect in done:
            self._perform(effect)
        if not _is_routine(message, done):
            self._save_state()
        self._tasks.notify()

    def _perform(self, effect: effects.Effect) -> None:
        lighthouse, supervisors, tasks = self._lighthouse, self._supervisors, self._tasks
        match effect:
            case effects.Log():
                self._record(effect.event)
            case effects.ProbeHost():
                tasks.start(self._probe(effect))
            case effects.RequestHost():
                tasks.start(self._request(effect))
            case effects.AbandonCheckpoints():
                tasks.start(self._abandon_and_tell(effect.first))
            case effects.Finalize():
                tasks.start(
                    Finalizing(self._policy, supervisors, lighthouse, tasks, self._feed).run(self._workload)
                )
            case effects.EndRun():
                pass  # `run` is waiting for it.
            case effects.StartSupervisor():
                self._holders.follow_placement()
                supervisors.start(
                    effect, self._cluster.mesh(effect.hosts), self._holders.places(effect.hosts)
                )
            case effects.AdoptSupervisor():
                supervisors.adopt(effect.replica)
            case effects.EndSupervisor():
                supervisors.end(effect.replica)
                self._holders.follow_placement()
            case effects.StartLighthouse():
                lighthouse.start(effect)
            case effects.ClaimLighthouse():
                lighthouse.claim()
            case effects.MeetLighthouse():
                lighthouse.meet()
            case effects.DrainLighthouse():
                lighthouse.drain()
            case effects.EndLighthouse():
                lighthouse.end(effect.seconds)
            case _:
                if isinstance(effect, effects.SupervisorOrder):
                    supervisors.tell(effect)
                elif isinstance(effect, effects.LighthouseOrder):
                    lighthouse.tell(effect)
                else:
                    assert_never(effect)

    def _record(self, event: events.Event) -> None:
        if not isinstance(event, events.Commit):  # The lighthouse's client checks after each batch of those.
            leases.exit_if_superseded(self._config.out)
        self._view.on_event(self._log.append(event))

    async def _probe(self, effect: effects.ProbeHost) -> None:
        self._feed(inputs.HostProbed(effect.probe, await self._cluster.probe(effect.host)))

    async def _request(self, effect: effects.RequestHost) -> None:
        cluster = self._cluster
        assert cluster.provider
        try:
            worker, mesh = await cluster.provider.replace(cluster.workers[effect.lost], effect.avoid)
        except (RuntimeError, OSError, ValueError, UsageError, ActorError, SupervisionError) as error:
            return self._feed(inputs.HostDenied(effect.lost, str(error)))
        cluster.workers.append(worker)
        cluster.hosts.append(mesh)
        host = cluster.described(len(cluster.hosts) - 1)
        self._feed(inputs.HostGranted(effect.lost, host.name, host.local))

    async def _abandon(self, first: int) -> inputs.CheckpointsAbandoned:
        store = checkpoint_store.CheckpointStore(self._config.checkpoints, self._config.keep_checkpoints)
        try:
            return inputs.CheckpointsAbandoned(await asyncio.to_thread(store.abandon, first))
        except Exception as error:  # Each store's library has errors of its own.
            what = "those from this step on must not be used, and could not be renamed"
            self._record(events.CheckpointFailed(first, f"{what}: {checkpoint_store.describe(error)}"))
            return inputs.CheckpointsAbandoned(None, failed=True)

    async def _abandon_and_tell(self, first: int) -> None:
        self._feed(await self._abandon(first))

    # Inputs

    async def _log_own_agent(self) -> None:
        for pid in await this_host().agent_pids():
            self._record(events.ProcStarted("host", pid, socket.gethostname()))

    async def _listen(self) -> None:
        while True:
            message = await self._inbox.recv()
            if isinstance(message, inputs.Departed):  # The signal that made it leave may have been a warning.
                self._look_for_warning()
            self._feed(message)

    async def _keep_time(self) -> None:
        while True:
            wake_at = self._policy.wake_at
            if wake_at is not None and wake_at <= self._now():
                self._feed(inputs.Tick())
                continue
            seconds = None if wake_at is None else wake_at - self._now()
            await self._tasks.until(lambda: self._policy.wake_at != wake_at, seconds)  # noqa: B023

    def _look_for_warning(self) -> None:
        if (provider := self._cluster.provider) and not self._policy.run.interruptions and provider.warned():
            self._feed(events.Warned())

    async def _heed_warning(self) -> None:
        while self._policy.run.setup.preemptible:
            self._look_for_warning()
            await asyncio.sleep(_WARNING_POLL_SECONDS)

    def _scale(self, replicas: int) -> None:
        if self._workload.group:
            raise UsageError("A run with torchrun's flags is one group, which keeps its size.")
        dataclasses.replace(
            self._config, replicas=replicas, fault=()
        )  # It raises if the number is impossible.
        self._feed(inputs.ScaleAsked(replicas))

    @endpoint
    async def interrupt(self, number: int = signal.SIGINT) -> None:
        """The first call stops the run with a checkpoint. The second does not wait for that."""
        self._feed(inputs.Interrupted(int(number)))

    def __supervise__(self, failure: MeshFailure) -> bool:
        self._supervisors.on_failure(failure.mesh_name, cause_of(failure))
        return True  # The lighthouse's and the file server's failures also fail a call that is waiting.

    def _handle_undeliverable_message(self, envelope: object) -> bool:
        return True  # Its addressee has died, which is reported as well.

    # What outlives the manager

    def _use_new_file_server(self) -> None:
        self._lighthouse.use_new_file_server()
        self._supervisors.redirect()

    async def _keep_log(self) -> None:
        """Until the lighthouse hears that a commit is logged, it and the replicas keep the record."""
        confirmed, complained = None, False
        while True:
            await asyncio.sleep(_CONFIRM_SECONDS)
            if self._log.error:
                leases.exit_if_superseded(self._config.out)  # It would open its successor's log otherwise.
                if not self._log.flush():
                    if not complained:
                        self._record(events.LogFailed(str(self._log.error)))
                    complained = True
                    continue
                complained = False
                self._tasks.notify()
                self._save_state()
            self._lighthouse.mark_logged()
            if (last := self._policy.run.progress.last) and last is not confirmed:
                self._lighthouse.tell(effects.ConfirmLogged(last.round, last.epoch))
                confirmed = last

    def _save_state(self) -> None:
        """A successor takes the log to hold all that this state has seen, so it waits for a log that lags."""
        cluster, handle = self._cluster, self._lighthouse.handle
        if not (self._config.detach and self._policy.run.under_way and handle) or self._log.error:
            return
        leases.exit_if_superseded(self._config.out)
        self._lighthouse.mark_logged()
        state = ManagerState(
            self._owner.term,
            self._owner.job,
            self._policy,
            handle,
            self._supervisors.live,
            self._holders.live,
            cluster.workers,
            cluster.shared_out,
            cluster.shared_checkpoints,
            cluster.network,
            self._workload,
        )
        with contextlib.suppress(OSError):  # The disk is full, and training goes on.
            state.write(self._config.out)
