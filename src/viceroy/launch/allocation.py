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
from viceroy._base.text import printable
from viceroy._base.usage import UsageError
from viceroy.actor import this_host
from viceroy.job import SlurmJob
from viceroy.job._system import MARK, Process, end
from viceroy.job._trait import say, write_private
from viceroy.job._workers import WorkerJob
from viceroy.launch import commands, controller
from viceroy.launch.controller import Program
from viceroy.launch.provider import HostProvider, job_folder
from viceroy.launch.schedulers import make_job
from viceroy.orchestrator import leases, liveness
from viceroy.orchestrator.manager_state import ManagerState
from viceroy.runlog import events, summary
from viceroy.train import identity, resuming
from viceroy.train.config import Config
from viceroy.train.data import prepare

__all__ = ["Program", "launch"]

PROGRAM_FORMAT = b"viceroy program 3\n"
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
    config, out = program.config, program.config.out
    with as_usage_error():
        job = make_job(config)
        if job and config.detach and config.launcher != "local":
            needs = None if isinstance(job, SlurmJob) else str(commands.program_path(out))
            job.companion = leases.watchdog(out, needs)
        if config.dry_run:
            print(job.dry_run() if job else "Nothing would be submitted: the run needs no new workers.")
            return 0
    # SLURM may have started the user's own batch script again.
    again = (
        config.launcher == "slurm" and "SLURM_RESTART_COUNT" in os.environ and events.log_path(out).exists()
    )
    if config.resume and liveness.some_may_save(out) and not commands.is_going(out):
        liveness.let_save(out)
    if config.resume and isinstance(config, Config) and resuming.has_finished(config):
        resuming.check_same_job(config, identity.of_data(config, prepare(config)))
        say(printable(f"the run in {out} has finished its {config.steps} steps; a higher --steps goes on"))
        return 0
    if not again:
        controller.check(config)
    elif commands.outcome(out)[1] == 0 and not config.resume:
        say(printable(f"the run in {out} finished before this job was requeued"))
        return 0
    if job is None and not config.detach:
        with contextlib.suppress(OSError):
            events.stop_path(out).unlink()
        with Watch(out, None):
            return controller.run_once(program, None)
    if isinstance(config, Config):
        report: list[str] = []
        data = identity.of_data(config, prepare(config, report.append))
        if config.resume and resuming.checkpoints(config):
            resuming.check_same_job(config, data)
        for line in report if config.detach else ():  # Its controller has no terminal.
            say(printable(line))
    with as_usage_error(), commands.occupy(out) as lock:
        if config.detach:
            return _submit(program, job, lock)
        assert job
        with cleanup_process(out), Watch(out, job) as watch:
            try:
                job.apply()
                return run_with_requeue(program, job, watch, again)
            finally:
                release(job)


def _submit(program: Program, job: WorkerJob | None, lock: int) -> int:
    out = program.config.out
    write_private(commands.program_path(out), PROGRAM_FORMAT + pickle.dumps((program, compat.standing_in())))
    ManagerState.revoke(out)
    leases.clear(out)
    try:
        if job:
            job.apply()
    except BaseException:
        commands.program_path(out).unlink()
        raise
    if not isinstance(job, SlurmJob):
        watchdog = leases.daemon_arguments("watchdog", out)
        # It reads nothing from the lock, and holds it from now on.
        Process.start([sys.executable, *watchdog], job_folder(out) / "controller.log", lock)
    print(f"Started {job if isinstance(job, SlurmJob) else 'in the background'}. From any terminal:")
    for command in ("status", "attach", "stop"):
        print(f"  viceroy {command} {printable(shlex.quote(str(out)))}")
    if program.config.remote and not isinstance(job, SlurmJob):
        print("If this machine is lost, only a host that sees that folder can take over.")
    return 0


@contextlib.contextmanager
def cleanup_process(out: Path) -> Iterator[int]:
    """A process that releases the job once all who hold the descriptor have been killed."""
    theirs, ours = os.pipe()
    command = [
        "sh",
        "-c",
        'read -r _; exec "$@"',
        "sh",
        sys.executable,
        *leases.daemon_arguments("cleanup_process", out),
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
    leases.exit_if_superseded(out)
    cause = str(error).rstrip(".")
    with contextlib.suppress(OSError), contextlib.closing(events.EventLog(out)) as log:
        log.append({"event": "run_failed", "cause": cause})
    say(printable(f"the run failed: {cause}"))
    return 1


def run_with_requeue(
    program: Program,
    job: WorkerJob | None,
    watch: Watch,
    again: bool = False,
    saved_state: ManagerState | None = None,
) -> int:
    """Runs it, through as many allocations as it takes. Errors before its first start are raised."""
    config, out = program.config, program.config.out
    provider = HostProvider(job, config, program.script) if job else None
    while True:
        try:
            status = controller.run_once(program, provider, again, saved_state)
            if status == 0 or watch.stopping or not isinstance(job, SlurmJob) or not job.warned():
                return status
            if summary.whole(out).idle_starts > config.max_restarts:
                raise RuntimeError("allocation after allocation has ended before a step was made")
            if job.holds_client:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The log must say why it ended.
            if not job.requeue():
                return status
            with contextlib.closing(events.EventLog(out)) as log:
                log.append({"event": "requeued"})
            say(f"{job} is queued again, and the run will go on when it starts")
            if config.detach:
                time.sleep(_REQUEUE_SECONDS)  # SLURM is about to end this process.
            if config.detach or job.holds_client:
                return status
        except (RuntimeError, UsageError) as error:
            if not events.log_path(out).exists() or (config.resume and not again and not config.detach):
                raise
            return fail(out, error)
        again, saved_state = True, None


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
