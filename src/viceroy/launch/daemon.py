"""The processes of a run that belong to no terminal: `python -m viceroy.launch.daemon ROLE DIR`.

A detached run's *watchdog* starts its *controller*, and another whenever that one is killed. Each host that
sees the run's folder has a watchdog too, and all but the holder of the leader lease wait. A *cleanup*
process releases the machines of a run that can no longer do so itself.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from viceroy._base.text import say
from viceroy._base.usage import UsageError
from viceroy.job.worker_job import beside_worker
from viceroy.launch import background, controller, occupancy
from viceroy.launch.allocation import Allocation
from viceroy.launch.watch import Watch
from viceroy.orchestrator import leases
from viceroy.orchestrator.manager_state import ManagerState
from viceroy.orchestrator.policy import RestartBudget
from viceroy.runlog import events
from viceroy.runlog.folder import job_folder, log_path, program_path, state_path
from viceroy.runlog.summary import last_event

_RECORD_SECONDS = 120.0


def _state_to_take_over(out: Path, allocation: Allocation | None) -> ManagerState | None:
    """None if the job has been requeued since a warning. To finish that stop would end the run for good."""
    saved = ManagerState.read(out)
    if saved and saved.policy.run.warned and allocation and not allocation.warned():
        ManagerState.revoke(out)
        return None
    return saved


def _controller(out: Path) -> int:
    program, allocation = background.load_program(out), Allocation.saved(out)
    saved = _state_to_take_over(out, allocation)
    in_job, again = allocation is not None and allocation.starts_watchdog, log_path(out).exists()
    with contextlib.suppress(OSError):  # A host that does not see that directory has been sent a copy.
        os.chdir(program.directory if os.path.isdir(program.directory) else os.getenv("WORKSPACE_DIR", "."))
    try:
        with Watch(out, allocation.job if allocation and not in_job else None, program.stop_signals) as watch:
            return controller.run_with_requeue(program, allocation, watch, again, saved)
    except (RuntimeError, UsageError) as error:
        return controller.fail(out, error)
    except KeyboardInterrupt:
        return 130
    finally:
        # At once, or another watchdog might take an ended run for a lost one. A requeued job needs it again.
        if not in_job:
            leases.exit_if_superseded(out)
            program_path(out).unlink(missing_ok=True)


def _logged_status(out: Path, since: float) -> int | None:
    """The run's exit status, if a controller that was killed had ended the log before that."""
    last = last_event(out, events.Event)
    return last.status if isinstance(last, events.RunEnded) and last.time > since else None


def _keep_controller(out: Path, lease: int, held: list[int]) -> int | None:
    """Returns the run's exit status, or None if another watchdog has taken over."""
    began, step = time.time(), None
    restarts = RestartBudget(background.load_program(out).config.max_restarts)
    command = [sys.executable, *background.daemon_arguments("controller", out)]
    while True:
        with subprocess.Popen(
            command, pass_fds=held, env=os.environ | {leases.VARIABLE: str(lease)}
        ) as child:
            if signal.getsignal(signal.SIGTERM) != signal.SIG_IGN:
                signal.signal(signal.SIGTERM, lambda *_: child.terminate())
            while child.poll() is None and not leases.is_superseded(out, lease):
                leases.renew(out, lease)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(leases.RENEW_SECONDS)
            child.kill()
        if leases.is_superseded(out, lease):
            return None
        if (status := child.returncode if child.returncode >= 0 else _logged_status(out, began)) is not None:
            return status
        if (commit := last_event(out, events.Commit)) and commit.step != step:
            step = commit.step
            restarts.renew()
        if not restarts.spend():
            occupancy.let_save(out)
            return controller.fail(out, RuntimeError("its controller keeps being killed"))
        say(f"the controller was killed by signal {-child.returncode}; starting its successor")
        time.sleep(restarts.backoff)


def _fence_log(out: Path) -> None:
    """Replaces the log by a copy, so that an earlier controller that wakes up writes to an unlinked file."""
    with contextlib.suppress(OSError):
        shutil.copy(log_path(out), temporary := job_folder(out) / "events.draft")
        temporary.replace(log_path(out))


def _lead(out: Path, wanted: Callable[[], object], may_begin: bool, held: list[int]) -> int | None:
    """Returns the run's exit status, or None if it has ended under another watchdog."""
    while lease := leases.acquire(out, wanted, may_begin):
        if lease > 1:
            _fence_log(out)
        if (status := _keep_controller(out, lease, held)) is not None:
            return status
    return None


def _release(out: Path) -> None:
    occupancy.let_save(out)
    if allocation := Allocation.saved(out):
        allocation.release()


def _watchdog_in_job(out: Path) -> int:
    wanted, deadline = state_path(out).exists, time.monotonic() + _RECORD_SECONDS
    while not wanted() and time.monotonic() < deadline:
        time.sleep(0.2)  # A job can start before its submitter has recorded it.
    signal.signal(
        signal.SIGTERM, signal.SIG_IGN
    )  # It is the scheduler's warning, which the worker passes on.
    if (status := _lead(out, wanted, True, [])) is not None:
        _release(out)
    return status or 0


def _watchdog(out: Path) -> int:
    if Allocation.class_for(background.load_program(out).config.launcher).starts_watchdog:
        return _watchdog_in_job(out)
    program = program_path(out)
    submitted = program.stat().st_mtime_ns

    def wanted() -> bool:
        try:
            return program.stat().st_mtime_ns == submitted
        except OSError as error:
            return not isinstance(error, FileNotFoundError)

    if beside_worker():
        with occupancy.as_host_watchdog(out):
            if (status := _lead(out, wanted, False, [])) is not None:
                program.unlink(missing_ok=True)
                _release(out)  # That may end this process too, or be refused to it.
    else:
        with background.cleanup_process(out) as held:
            status = _lead(out, wanted, True, [held])
            program.unlink(missing_ok=True)
            _release(out)
    return status or 0


def _cleanup(out: Path) -> int:
    allocation = Allocation.saved(out)
    if occupancy.has_host_watchdogs(out):
        while occupancy.has_host_watchdogs(out):  # One of them sees the run to its end.
            time.sleep(leases.RENEW_SECONDS)
    else:
        program_path(out).unlink(missing_ok=True)
    occupancy.let_save(out)
    if allocation:
        occupancy.await_checkpoint(out, allocation)
        say(f"the controller was killed; releasing {allocation.job}")
        allocation.release()
    return 0


if __name__ == "__main__":
    roles = {"controller": _controller, "watchdog": _watchdog, "cleanup": _cleanup}
    sys.exit(roles[sys.argv[1]](Path(sys.argv[2])))
