"""The processes of a run that belong to no terminal: `python -m viceroy.launch.daemon ROLE DIR`.

A detached run's *watchdog* starts its *controller*, and another whenever that one is killed. Each host
that sees the run's folder has one too, and all but one stand by. A *cleanup process*
releases the job of a run that can no longer do so itself.
"""

import contextlib
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from viceroy import compat
from viceroy._base.usage import UsageError
from viceroy.job import SlurmJob
from viceroy.job._trait import say
from viceroy.job._workers import beside_worker
from viceroy.launch import allocation, commands
from viceroy.launch.controller import Program
from viceroy.launch.provider import job_folder, state_path
from viceroy.orchestrator import leases, liveness
from viceroy.orchestrator.manager_state import ManagerState
from viceroy.orchestrator.replica import backoff
from viceroy.runlog import events

_RECORD_SECONDS = 120.0


def _program(out: Path) -> Program:
    data = commands.program_path(out).read_bytes()
    if not data.startswith(allocation.PROGRAM_FORMAT):
        raise SystemExit("viceroy: this run was submitted by another version of Viceroy")
    saved: tuple[Program, bool] = pickle.loads(data[len(allocation.PROGRAM_FORMAT) :])
    program, as_monarch = saved
    if as_monarch:
        compat.stand_in_for_monarch()
    return program


def _ending(out: Path, since: float) -> int | None:
    last = events.last_event(out)
    ended = last and last["time"] > since and last["event"] in events.ENDINGS
    return commands.outcome(out)[1] if ended else None


def controller(out: Path) -> int:
    program, job, saved_state = _program(out), commands.saved_job(out), ManagerState.read(out)
    again = events.log_path(out).exists()
    with contextlib.suppress(OSError):  # A host that does not see it has been sent a copy.
        os.chdir(program.directory if os.path.isdir(program.directory) else os.getenv("WORKSPACE_DIR", "."))
    try:
        with allocation.Watch(out, None if isinstance(job, SlurmJob) else job) as watch:
            return allocation.run_with_requeue(program, job, watch, again, saved_state)
    except (RuntimeError, UsageError) as error:
        return allocation.fail(out, error)
    except KeyboardInterrupt:
        return 130
    finally:
        if not isinstance(job, SlurmJob):  # At once, or a standby might take an ended run for a lost one.
            leases.exit_if_superseded(out)
            commands.program_path(out).unlink(missing_ok=True)


def _keep_controller(out: Path, number: int, held: list[int]) -> int | None:
    """Returns the run's exit status, or None if another watchdog has taken over."""
    began, tries, step, most = time.time(), 0, None, _program(out).config.max_restarts
    command = [sys.executable, *leases.daemon_arguments("controller", out)]
    while True:
        with subprocess.Popen(
            command, pass_fds=held, env=os.environ | {leases.VARIABLE: str(number)}
        ) as child:
            if signal.getsignal(signal.SIGTERM) != signal.SIG_IGN:
                signal.signal(signal.SIGTERM, lambda *_: child.terminate())
            while child.poll() is None and not leases.is_over(out, number):
                leases.renew(out, number)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(leases.RENEW_SECONDS)
            child.kill()
        if leases.is_over(out, number):
            return None
        if (status := child.returncode if child.returncode >= 0 else _ending(out, began)) is not None:
            return status
        commit = events.last_event(out, "commit")
        tries = 1 if step != (step := commit and commit["step"]) else tries + 1
        if tries > most:
            liveness.let_save(out)
            return allocation.fail(out, RuntimeError("its controller keeps being killed"))
        say(f"the controller was killed by signal {-child.returncode}; starting its successor")
        time.sleep(backoff(tries))


def _fence_log(out: Path) -> None:
    """An earlier controller may yet wake up. What it writes then goes to a file that has no name."""
    with contextlib.suppress(OSError):
        shutil.copy(events.log_path(out), draft := job_folder(out) / "events.draft")
        draft.replace(events.log_path(out))


def _lead(out: Path, wanted: Callable[[], object], may_begin: bool, held: list[int]) -> int | None:
    """Returns the run's exit status, or None if it ended under another watchdog."""
    while number := leases.acquire(out, wanted, may_begin):
        if number > 1:
            _fence_log(out)
        if (status := _keep_controller(out, number, held)) is not None:
            return status
    return None


def _release(out: Path) -> None:
    liveness.let_save(out)
    if job := commands.saved_job(out):
        allocation.release(job)


def _slurm_watchdog(out: Path) -> int:
    wanted, deadline = state_path(out).exists, time.monotonic() + _RECORD_SECONDS
    while not wanted() and time.monotonic() < deadline:
        time.sleep(0.2)  # A job can start before its submitter has recorded it.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # It is SLURM's warning, which the worker passes on.
    if (status := _lead(out, wanted, True, [])) is not None:
        _release(out)
    return status or 0


def watchdog(out: Path) -> int:
    if _program(out).config.launcher == "slurm":
        return _slurm_watchdog(out)
    program = commands.program_path(out)
    submitted = program.stat().st_mtime_ns

    def wanted() -> bool:
        try:
            return program.stat().st_mtime_ns == submitted
        except OSError as error:
            return not isinstance(error, FileNotFoundError)

    if beside_worker():
        with commands.standing_by(out):
            if (status := _lead(out, wanted, False, [])) is not None:
                program.unlink(missing_ok=True)
                _release(out)  # It may end this process too, or lack the right.
    else:
        with allocation.cleanup_process(out) as held:
            status = _lead(out, wanted, True, [held])
            program.unlink(missing_ok=True)
            _release(out)
    return status or 0


def cleanup_process(out: Path) -> int:
    job = commands.saved_job(out)
    if commands.has_standbys(out):
        while commands.has_standbys(out):  # One of them sees the run to its end.
            time.sleep(leases.RENEW_SECONDS)
    else:
        commands.program_path(out).unlink(missing_ok=True)
    liveness.let_save(out)
    if job:
        liveness.await_checkpoint(out, job)
        say(f"the controller was killed; releasing {job}")
        allocation.release(job)
    return 0


if __name__ == "__main__":
    sys.exit(
        {role.__name__: role for role in (controller, watchdog, cleanup_process)}[sys.argv[1]](
            Path(sys.argv[2])
        )
    )
