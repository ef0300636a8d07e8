"""The controller: it connects to the hosts, prepares the program, and hands over to a manager."""

import dataclasses
import os
import signal
import time
from pathlib import Path
from typing import Any

from viceroy import actor, inspection
from viceroy._base.text import printable, say
from viceroy._base.usage import UsageError
from viceroy.actor import ActorError, SupervisionError, this_proc
from viceroy.config import configure
from viceroy.launch import hosts, reporting, resuming, watchdogs
from viceroy.launch.allocation import Allocation
from viceroy.launch.program import Program
from viceroy.launch.provider import JobHosts
from viceroy.launch.watch import Watch
from viceroy.orchestrator import leases
from viceroy.orchestrator.cluster import Cluster
from viceroy.orchestrator.liveness import Liveness
from viceroy.orchestrator.manager import FirstStart, OrchestrationManager
from viceroy.orchestrator.manager_state import ManagerState
from viceroy.orchestrator.policy import RestartBudget
from viceroy.orchestrator.workload import Workload
from viceroy.runlog import events, summary, wording, writer
from viceroy.runlog.folder import log_path
from viceroy.settings.run import RunConfig

_STOP_SECONDS = 10.0
_REQUEUE_SECONDS = 600.0


def fail(out: Path, error: Exception) -> int:
    """Logs and prints an error that no manager has seen, and returns the exit status."""
    leases.exit_if_superseded(out)
    cause = str(error).rstrip(".")
    writer.append(out, events.RunFailed(cause))
    say(printable(f"the run failed: {cause}"))
    return 1


def run_with_requeue(
    program: Program[Any],
    allocation: Allocation | None,
    watch: Watch,
    again: bool = False,
    saved: ManagerState | None = None,
) -> int:
    """Runs it, through as many turns in the scheduler's queue as that takes, and returns the exit status.

    `again` adds to the log that is there. With `saved`, it takes over from the manager that left that state.
    An error before the run's first start is raised, and a later one is logged.
    """
    config: RunConfig = program.config
    provider = JobHosts(allocation, program.provision) if allocation else None
    while True:
        try:
            status = _take_over(config, provider, saved) if saved else _run_once(program, provider, again)
            if status == 0 or watch.stopping or not (allocation and allocation.preemptible):
                return status
            # The allocation forgets its warning once it has other machines, and the log does not.
            warned = summary.whole(config.out).warned or allocation.warned()
            if not warned or not _requeue(config, allocation):
                return status
        except (RuntimeError, UsageError) as error:
            is_ours = (
                again or config.detach or (allocation and not config.resume)
            )  # The log, if there is one.
            if not is_ours or not log_path(config.out).exists():
                raise
            return fail(config.out, error)
        again, saved = True, None


def _requeue(config: RunConfig, allocation: Allocation) -> bool:
    """Returns whether this process is to run the program again when the machines are back."""
    logged = summary.whole(config.out)
    if not RestartBudget(config.max_restarts + 1, logged.idle_starts).has_more:
        raise RuntimeError("allocation after allocation has ended before a step was made")
    if allocation.holds_this_process:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The log must say why this process ended.
    if not allocation.requeue(logged.set_aside):
        return False
    writer.append(config.out, events.Requeued())
    say(f"{allocation.job} is queued again, and the run will go on when it starts")
    if config.detach:
        time.sleep(_REQUEUE_SECONDS)  # The scheduler is about to end this process.
    return not config.detach and not allocation.holds_this_process


def _connect(config: RunConfig, provider: JobHosts | None, saved: ManagerState | None) -> Cluster:
    actor.unhandled_fault_hook = lambda failure: None  # Whatever matters here also fails a call.
    # The lighthouse judges frozen trainers. This later limit is for the supervisors.
    configure(get_proc_state_max_idle=f"{max(60, round(2 * config.silence_timeout))}s")
    if provider:
        return hosts.allocate(config, provider, saved.workers if saved else None)
    return hosts.connect(config, check=not saved)


def _run_once(program: Program[Any], provider: JobHosts | None, again: bool) -> int:
    """Raises UsageError before any trainer starts or the log is written to."""
    if again := again or program.config.resume:
        program = dataclasses.replace(program, config=resuming.going_on(program.config))
    config: RunConfig = program.config
    cluster = _connect(config, provider, None)
    if config.detach and config.workers:
        watchdogs.start(cluster.hosts, config)
    prepared = program.prepare(cluster)
    about = prepared.about | {"directory": os.getcwd()}
    earlier = resuming.last_start(config.out, config.checkpoint_dir) if again else None
    if config.report_to or reporting.TRACKER_ID in (earlier or {}):
        about[reporting.TRACKER_ID] = reporting.tracker_id(config.out, earlier)
    start = events.RunStarted(config=config.as_dict(), launcher=config.launcher, extra=about)
    with writer.claim(config.out, again):
        for line in prepared.report:
            say(printable(line))
        ManagerState.revoke(config.out)
        for event in prepared.events:
            writer.append(config.out, event)
            say(wording.news(event) or event.tag)
        resuming.describe_run(config, start)
        may_be_requeued = again and provider and provider.preemptible
        set_aside = summary.whole(config.out).still_set_aside if may_be_requeued else ()
        origin = FirstStart(start, resuming.next_term(config.out) if again else 0, frozenset(set_aside))
        with reporting.reporting(config.out, config.report_to):
            return _manage(config, prepared.workload, cluster, origin)


def _take_over(config: RunConfig, provider: JobHosts | None, saved: ManagerState) -> int:
    cluster = _connect(config, provider, saved)
    cluster.shared_out, cluster.shared_checkpoints = saved.shared_out, saved.shared_checkpoints
    cluster.network = saved.network
    with writer.claim(config.out, resume=True), reporting.reporting(config.out, config.report_to):
        return _manage(config, saved.workload, cluster, saved)


def _manage(
    config: RunConfig, workload: Workload, cluster: Cluster, origin: FirstStart | ManagerState
) -> int:
    inspection.serve(config.out)
    liveness = this_proc().spawn("liveness", Liveness)
    manager = this_proc().spawn("manager", OrchestrationManager, config, workload, cluster, origin, liveness)
    ending = manager.run.call_one()
    try:
        for _ in range(2):
            try:
                return int(ending.get())
            except KeyboardInterrupt as interrupt:
                manager.interrupt.broadcast(*interrupt.args)
        ending.exception(_STOP_SECONDS)
        return 130
    except (SupervisionError, ActorError) as error:  # The manager has raised, or has lost its host's agent.
        cause = str(error.failure.cause if isinstance(error, SupervisionError) and error.failure else error)
        writer.append(config.out, events.RunFailed(cause))
        say(f"the run failed: {cause}")
        return 1
