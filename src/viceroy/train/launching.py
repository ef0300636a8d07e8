"""A run's allocation from start to end: asked for, renewed when the scheduler takes it back, and released."""

from __future__ import annotations

import contextlib
import os
import pickle
import shlex
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from viceroy import compat
from viceroy.actor import this_host
from viceroy.job import SlurmJob
from viceroy.job._system import MARK, Process, end
from viceroy.job._trait import say, write_private
from viceroy.job._workers import WorkerJob
from viceroy.train import events, identity, presence, reign, resuming, run, summary, visits
from viceroy.train.config import Config
from viceroy.train.data import prepare
from viceroy.train.limits import UsageError
from viceroy.train.run import Program
from viceroy.train.schedulers import make_job
from viceroy.train.succession import Will
from viceroy.train.supply import Supply, job_folder
from viceroy.train.text import printable

__all__ = ["Program", "launch"]

PROGRAM_FORMAT = b"viceroy program 2\n"
_POLL_SECONDS = 0.25
_REQUEUE_SECONDS = 600.0


@contextlib.contextmanager
def as_usage_error() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, OSError) as error:
        raise UsageError(f"{error}.") from None


def launch(program: Program) -> int:
    """Returns the exit status. The input is checked before anything is allocated."""
    fleet, out = program.fleet, program.fleet.out
    with as_usage_error():
        job = make_job(fleet)
        if job and fleet.detach and fleet.launcher != "local":
            needs = None if isinstance(job, SlurmJob) else str(visits.program_path(out))
            job.companion = reign.warden(out, needs)
        if fleet.dry_run:
            print(job.dry_run() if job else "Nothing would be submitted: the run needs no new workers.")
            return 0
    # SLURM may have started the user's own batch script again.
    again = (
        fleet.launcher == "slurm" and "SLURM_RESTART_COUNT" in os.environ and events.log_path(out).exists()
    )
    if fleet.resume and presence.some_may_save(out) and not visits.is_going(out):
        presence.let_save(out)
    if fleet.resume and isinstance(fleet, Config) and resuming.has_finished(fleet):
        resuming.check_same_job(fleet, identity.of_data(fleet, prepare(fleet)))
        say(printable(f"the run in {out} has finished its {fleet.steps} steps; a higher --steps goes on"))
        return 0
    if not again:
        run.check(fleet)
    elif visits.outcome(out)[1] == 0 and not fleet.resume:
        say(printable(f"the run in {out} finished before this job was requeued"))
        return 0
    if job is None and not fleet.detach:
        with contextlib.suppress(OSError):
            events.stop_path(out).unlink()
        with Watch(out, None):
            return run.conduct(program, None)
    if isinstance(fleet, Config):
        report: list[str] = []
        data = identity.of_data(fleet, prepare(fleet, report.append))
        if fleet.resume and resuming.checkpoints(fleet):
            resuming.check_same_job(fleet, data)
        for line in report if fleet.detach else ():  # Its controller has no terminal.
            say(printable(line))
    with as_usage_error(), visits.occupy(out) as lock:
        if fleet.detach:
            return _submit(program, job, lock)
        assert job
        with undertaker(out), Watch(out, job) as watch:
            try:
                job.apply()
                return steer(program, job, watch, again)
            finally:
                release(job)


def _submit(program: Program, job: WorkerJob | None, lock: int) -> int:
    out = program.fleet.out
    write_private(visits.program_path(out), PROGRAM_FORMAT + pickle.dumps((program, compat.standing_in())))
    Will.revoke(out)
    reign.clear(out)
    try:
        if job:
            job.apply()
    except BaseException:
        visits.program_path(out).unlink()
        raise
    if not isinstance(job, SlurmJob):
        warden = reign.resident_arguments("warden", out)
        # It reads nothing from the lock, and holds it from now on.
        Process.start([sys.executable, *warden], job_folder(out) / "controller.log", lock)
    print(f"Started {job if isinstance(job, SlurmJob) else 'in the background'}. From any terminal:")
    for command in ("status", "attach", "stop"):
        print(f"  viceroy {command} {printable(shlex.quote(str(out)))}")
    if program.fleet.remote and not isinstance(job, SlurmJob):
        print("If this machine is lost, only a host that sees that folder can take over.")
    return 0


@contextlib.contextmanager
def undertaker(out: Path) -> Iterator[int]:
    """A process that releases the job once all who hold the descriptor have been killed."""
    theirs, ours = os.pipe()
    command = [
        "sh",
        "-c",
        'read -r _; exec "$@"',
        "sh",
        sys.executable,
        *reign.resident_arguments("undertaker", out),
    ]
    process = Process.start(command, job_folder(out) / "controller.log", theirs)
    os.close(theirs)
    try:
        yield ours
    finally:
        end([process])
        os.close(ours)


def release(job: WorkerJob) -> None:
    # Half a release would leave machines running.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2):
        signal.signal(number, lambda *_: say("releasing the machines"))
    try:
        job.kill()
    except RuntimeError as error:
        say(printable(f"{job} could not be released: {error}. Try `viceroy stop` on the run's folder."))


def fail(out: Path, error: Exception) -> int:
    reign.die_if_deposed(out)
    cause = str(error).rstrip(".")
    with contextlib.suppress(OSError), contextlib.closing(events.EventLog(out)) as log:
        log.append({"event": "run_failed", "cause": cause})
    say(printable(f"the run failed: {cause}"))
    return 1


def steer(
    program: Program, job: WorkerJob | None, watch: Watch, again: bool = False, will: Will | None = None
) -> int:
    """Runs it, through as many allocations as it takes. Errors before its first start are raised."""
    fleet, out = program.fleet, program.fleet.out
    supply = Supply(job, fleet, program.script) if job else None
    while True:
        try:
            status = run.conduct(program, supply, again, will)
            if status == 0 or watch.stopping or not isinstance(job, SlurmJob) or not job.warned():
                return status
            if summary.whole(out).idle_starts > fleet.max_restarts:
                raise RuntimeError("allocation after allocation has ended before a step was made")
            if job.holds_client:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The log must say why it ended.
            if not job.requeue():
                return status
            with contextlib.closing(events.EventLog(out)) as log:
                log.append({"event": "requeued"})
            say(f"{job} is queued again, and the run will go on when it starts")
            if fleet.detach:
                time.sleep(_REQUEUE_SECONDS)  # SLURM is about to end this process.
            if fleet.detach or job.holds_client:
                return status
        except (RuntimeError, UsageError) as error:
            if not events.log_path(out).exists() or (fleet.resume and not again and not fleet.detach):
                raise
            return fail(out, error)
        again, will = True, None


class Watch:
    """Takes SIGTERM, SIGHUP and `viceroy stop` for Ctrl-C, and prints what the workers write."""

    def __init__(self, out: Path, job: WorkerJob | None) -> None:
        self._out, self._job = out, job
        self._offsets: dict[Path, int] = {}
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._run, name="watch", daemon=True)
        self.stopping = False

    def __enter__(self) -> Watch:
        # A service manager sends SIGTERM to every process at once, and the checkpoint needs the runtime's.
        before = signal.signal(signal.SIGTERM, signal.SIG_IGN)
        try:
            this_host()
        finally:
            signal.signal(signal.SIGTERM, before)
        signal.signal(signal.SIGUSR2, self._interrupt)  # From the thread below.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._interrupt)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ending.set()
        self._thread.join(2)

    def _interrupt(self, number: int, _frame: object) -> None:
        if number == signal.SIGHUP and self.stopping:  # A terminal that closes sends several.
            return
        self.stopping = True
        raise KeyboardInterrupt

    def _run(self) -> None:
        last = False
        while not last:
            last = self._ending.wait(_POLL_SECONDS)
            with contextlib.suppress(OSError):
                if not last:
                    events.stop_path(self._out).unlink()
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)
            for path in list(self._job.logs()) if self._job else ():
                with contextlib.suppress(OSError, ValueError):
                    self._relay(path)

    def _relay(self, path: Path) -> None:
        with path.open("rb") as log:
            log.seek(self._offsets.get(path, 0))
            while (line := log.readline(1 << 20)).endswith(b"\n") or len(line) == 1 << 20:
                self._offsets[path] = log.tell()
                if MARK.encode() not in line:
                    print(line.decode(errors="replace"), end="", flush=True)
