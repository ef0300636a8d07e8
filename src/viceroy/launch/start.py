"""The way into a run: its input is checked, its machines are allocated, and its controller is started."""

import contextlib
import functools
import importlib.util
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from viceroy import actor
from viceroy._base.text import printable, say
from viceroy._base.usage import UsageError
from viceroy.actor import runtime
from viceroy.job import local
from viceroy.launch import background, controller, occupancy, reporting, resuming
from viceroy.launch.allocation import Allocation
from viceroy.launch.program import Program
from viceroy.launch.provider import JobHosts, copy_code
from viceroy.launch.schedulers import make_job
from viceroy.launch.watch import Watch
from viceroy.orchestrator import leases
from viceroy.orchestrator.liveness import some_may_save
from viceroy.orchestrator.manager_state import ManagerState
from viceroy.runlog.folder import log_path, program_path, stop_path
from viceroy.runlog.summary import outcome
from viceroy.settings.run import RunConfig
from viceroy.spmd import run_as_main


@contextlib.contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, OSError) as error:
        raise UsageError(f"{error}.") from None


def _plan(config: RunConfig) -> Allocation | None:
    """What is to be allocated, which `--dry-run` prints. None if the run needs no new workers."""
    with _as_usage_error():
        allocation = Allocation.of(job) if (job := make_job(config)) else None
        if allocation and config.detach and config.launcher != "local":
            needs = None if allocation.starts_watchdog else str(program_path(config.out))
            allocation.job.sidecar = background.watchdog_sidecar(config.out, needs)
        if config.dry_run:
            print(job.dry_run() if job else "Nothing would be submitted: the run needs no new workers.")
    return allocation


@contextlib.contextmanager
def _holding(out: Path, allocation: Allocation | None, signals: Iterable[int] = ()) -> Iterator[Watch]:
    """Holds the machines for the block. They are released after it, even if this process is killed."""
    with contextlib.ExitStack() as stack:
        if allocation:
            stack.enter_context(occupancy.occupy(out))
            stack.enter_context(background.cleanup_process(out))
        else:
            with contextlib.suppress(OSError):
                stop_path(out).unlink()
        watch = stack.enter_context(Watch(out, allocation.job if allocation else None, signals))
        if allocation:
            stack.callback(allocation.release)
            allocation.job.apply()
        yield watch


def launch(program: Program[Any]) -> int:
    """Runs it, or with `--detach` submits it. Returns the exit status, or raises UsageError."""
    config: RunConfig = program.config
    allocation, out = _plan(config), config.out
    if config.dry_run:
        return 0
    reporting.check_installed(config.report_to)
    again = allocation is not None and allocation.restarted_this_process and log_path(out).exists()
    if config.resume and some_may_save(out) and not occupancy.is_going(out):
        occupancy.let_save(out)
    if config.resume and (line := program.finished_already()):
        say(printable(line))
        return 0
    if not again:
        if not config.workers and importlib.util.find_spec("torch") is None:
            raise UsageError("Training needs PyTorch: pip install torch.")
        resuming.check_checkpoint(config) if config.resume else resuming.check_free(config)
    elif outcome(out)[1] == 0 and not config.resume:
        say(printable(f"the run in {out} finished before this job was requeued"))
        return 0
    # A run on this machine reads its input later, while its fork server is importing torch.
    report = program.check_input() if allocation or config.detach else []
    if config.detach:
        for line in report:  # Its controller has no terminal to print them on.
            say(printable(line))
        return _submit(program, allocation)
    with (
        _as_usage_error() if allocation else contextlib.nullcontext(),
        _holding(out, allocation, program.stop_signals) as watch,
    ):
        return controller.run_with_requeue(program, allocation, watch, again)


def _submit(program: Program[Any], allocation: Allocation | None) -> int:
    out = program.config.out
    in_job = allocation is not None and allocation.starts_watchdog
    with _as_usage_error(), occupancy.occupy(out) as lock:
        background.save_program(program)
        ManagerState.revoke(out)
        leases.clear_leaders(out)
        try:
            if allocation:
                allocation.job.apply()
        except BaseException:
            program_path(out).unlink()
            raise
        if not in_job:
            background.start_watchdog(out, lock)
    print(f"Started {allocation.job if allocation and in_job else 'in the background'}. From any terminal:")
    for command in ("status", "attach", "stop"):
        print(f"  viceroy {command} {printable(shlex.quote(str(out)))}")
    if program.config.remote and not in_job:
        print("If this machine is lost, only a host that sees that folder can take over.")
    return 0


def run_on_cluster(config: RunConfig, arguments: list[str]) -> int:
    """`viceroy run --launcher` without `--replicas`: the program's local jobs get the cluster's hosts."""
    allocation = _plan(config)
    assert allocation
    if config.dry_run:
        return 0
    with contextlib.ExitStack() as stack:
        with _as_usage_error():  # The program's own errors are not usage errors.
            stack.enter_context(_holding(config.out, allocation))
            workers = allocation.job.workers()
            JobHosts(allocation, functools.partial(copy_code, arguments)).take_up(workers)
        local.launcher_hosts, runtime.launched = (allocation.job, workers), True
        # Procs that the program leaves running end with their hosts, which is no failure.
        stack.callback(setattr, actor, "unhandled_fault_hook", lambda failure: None)
        run_as_main(arguments)
    return 0
