"""The processes of a run that belong to no terminal: `python -m viceroy.train.resident ROLE DIR`.

A detached run's *warden* starts its *controller*, and another whenever that one is killed. Each host
that sees the run's folder has one too, and all but one stand by. An *undertaker*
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
from viceroy.job import SlurmJob
from viceroy.job._trait import say
from viceroy.job._workers import beside_worker
from viceroy.train import events, launching, presence, reign, visits
from viceroy.train.limits import UsageError
from viceroy.train.replica import backoff
from viceroy.train.run import Program
from viceroy.train.succession import Will
from viceroy.train.supply import job_folder, state_path

_RECORD_SECONDS = 120.0


def _program(out: Path) -> Program:
    data = visits.program_path(out).read_bytes()
    if not data.startswith(launching.PROGRAM_FORMAT):
        raise SystemExit("viceroy: this run was submitted by another version of Viceroy")
    saved: tuple[Program, bool] = pickle.loads(data[len(launching.PROGRAM_FORMAT) :])
    program, as_monarch = saved
    if as_monarch:
        compat.stand_in_for_monarch()
    return program


def _ending(out: Path, since: float) -> int | None:
    last = events.last_event(out)
    ended = last and last["time"] > since and last["event"] in events.ENDINGS
    return visits.outcome(out)[1] if ended else None


def controller(out: Path) -> int:
    program, job, will = _program(out), visits.saved_job(out), Will.read(out)
    again = events.log_path(out).exists()
    with contextlib.suppress(OSError):  # A host that does not see it has been sent a copy.
        os.chdir(program.directory if os.path.isdir(program.directory) else os.getenv("WORKSPACE_DIR", "."))
    try:
        with launching.Watch(out, None if isinstance(job, SlurmJob) else job) as watch:
            return launching.steer(program, job, watch, again, will)
    except (RuntimeError, UsageError) as error:
        return launching.fail(out, error)
    except KeyboardInterrupt:
        return 130
    finally:
        if not isinstance(job, SlurmJob):  # At once, or a standby might take an ended run for a lost one.
            reign.die_if_deposed(out)
            visits.program_path(out).unlink(missing_ok=True)


def _keep_controller(out: Path, number: int, held: list[int]) -> int | None:
    """Returns the run's exit status, or None if another warden has taken over."""
    began, tries, step, most = time.time(), 0, None, _program(out).fleet.max_restarts
    command = [sys.executable, *reign.resident_arguments("controller", out)]
    while True:
        with subprocess.Popen(
            command, pass_fds=held, env=os.environ | {reign.VARIABLE: str(number)}
        ) as child:
            if signal.getsignal(signal.SIGTERM) != signal.SIG_IGN:
                signal.signal(signal.SIGTERM, lambda *_: child.terminate())
            while child.poll() is None and not reign.is_over(out, number):
                reign.pulse(out, number)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(reign.PULSE_SECONDS)
            child.kill()
        if reign.is_over(out, number):
            return None
        if (status := child.returncode if child.returncode >= 0 else _ending(out, began)) is not None:
            return status
        commit = events.last_event(out, "commit")
        tries = 1 if step != (step := commit and commit["step"]) else tries + 1
        if tries > most:
            presence.let_save(out)
            return launching.fail(out, RuntimeError("its controller keeps being killed"))
        say(f"the controller was killed by signal {-child.returncode}; starting its successor")
        time.sleep(backoff(tries))


def _fence_log(out: Path) -> None:
    """An earlier controller may yet wake up. What it writes then goes to a file that has no name."""
    with contextlib.suppress(OSError):
        shutil.copy(events.log_path(out), draft := job_folder(out) / "events.draft")
        draft.replace(events.log_path(out))


def _reign(out: Path, wanted: Callable[[], object], may_begin: bool, held: list[int]) -> int | None:
    """Returns the run's exit status, or None if it ended under another warden."""
    while number := reign.seize(out, wanted, may_begin):
        if number > 1:
            _fence_log(out)
        if (status := _keep_controller(out, number, held)) is not None:
            return status
    return None


def _release(out: Path) -> None:
    presence.let_save(out)
    if job := visits.saved_job(out):
        launching.release(job)


def _slurm_warden(out: Path) -> int:
    wanted, deadline = state_path(out).exists, time.monotonic() + _RECORD_SECONDS
    while not wanted() and time.monotonic() < deadline:
        time.sleep(0.2)  # A job can start before its submitter has recorded it.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # It is SLURM's warning, which the worker passes on.
    if (status := _reign(out, wanted, True, [])) is not None:
        _release(out)
    return status or 0


def warden(out: Path) -> int:
    if _program(out).fleet.launcher == "slurm":
        return _slurm_warden(out)
    program = visits.program_path(out)
    submitted = program.stat().st_mtime_ns

    def wanted() -> bool:
        try:
            return program.stat().st_mtime_ns == submitted
        except OSError as error:
            return not isinstance(error, FileNotFoundError)

    if beside_worker():
        with visits.standing_by(out):
            if (status := _reign(out, wanted, False, [])) is not None:
                program.unlink(missing_ok=True)
                _release(out)  # It may end this process too, or lack the right.
    else:
        with launching.undertaker(out) as held:
            status = _reign(out, wanted, True, [held])
            program.unlink(missing_ok=True)
            _release(out)
    return status or 0


def undertaker(out: Path) -> int:
    job = visits.saved_job(out)
    if visits.has_standbys(out):
        while visits.has_standbys(out):  # One of them sees the run to its end.
            time.sleep(reign.PULSE_SECONDS)
    else:
        visits.program_path(out).unlink(missing_ok=True)
    presence.let_save(out)
    if job:
        presence.await_checkpoint(out, job)
        say(f"the controller was killed; releasing {job}")
        launching.release(job)
    return 0


if __name__ == "__main__":
    sys.exit(
        {role.__name__: role for role in (controller, warden, undertaker)}[sys.argv[1]](Path(sys.argv[2]))
    )
