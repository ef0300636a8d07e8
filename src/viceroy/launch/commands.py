"""`viceroy status`, `attach` and `stop`. They go by the run's folder, so they work wherever that is seen."""

import contextlib
import fcntl
import os
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from viceroy._base.locks import is_locked
from viceroy._base.text import printable
from viceroy._base.usage import UsageError
from viceroy.job import SlurmJob, job_load
from viceroy.job._trait import say
from viceroy.job._workers import WorkerJob
from viceroy.launch.provider import job_folder, state_path
from viceroy.orchestrator import leases, liveness
from viceroy.runlog import events, summary, wording
from viceroy.runlog.events import ENDINGS, Reader, last_event, stop_path
from viceroy.runlog.status import Status
from viceroy.runlog.timeline import Timeline
from viceroy.train.config import Config
from viceroy.train.view import PlainView, View

_POLL_SECONDS = 0.2
_ASK_SECONDS = 2.0
_STOP_SECONDS = 1800.0
_RELEASE_SECONDS = 60.0
UNSAID = "Ended without a word"


def program_path(out: Path) -> Path:
    """It is there for as long as a detached run wants its watchdogs."""
    return job_folder(out) / "program.pkl"


def saved_job(out: Path) -> WorkerJob | None:
    try:
        job = job_load(state_path(out))
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise UsageError(f"{error}.") from None
    assert isinstance(job, WorkerJob)
    job._cache = str(state_path(out))
    return job


def _batch_job(out: Path) -> SlurmJob | None:
    """None where SLURM cannot be asked, and only the locks tell."""
    job = saved_job(out)
    return job if isinstance(job, SlurmJob) and job.companion and job.can_ask else None


def _is_queued(out: Path) -> bool:
    return bool((job := _batch_job(out)) and job.queued())


@contextlib.contextmanager
def standing_by(out: Path) -> Iterator[None]:
    path = job_folder(out) / f"standby-{socket.gethostname()}-{os.getpid()}"
    with path.open("ab") as lock:
        with contextlib.suppress(OSError):  # The file system has no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        path.unlink(missing_ok=True)


def has_standbys(out: Path) -> bool:
    return program_path(out).exists() and any(map(is_locked, job_folder(out).glob("standby-*")))


def is_run(out: Path) -> bool:
    return os.path.exists(events.log_path(out)) or os.path.exists(job_folder(out))


def is_going(out: Path) -> bool:
    if is_locked(job_folder(out) / "lock") or is_locked(events.log_path(out)) or has_standbys(out):
        return True
    return bool((job := _batch_job(out)) and job.states())


def _release_leftovers(out: Path) -> None:
    program_path(out).unlink(missing_ok=True)
    liveness.let_save(out)
    leases.revoke_lease_files(out)
    if job := saved_job(out):
        liveness.await_checkpoint(out, job)
        say(printable(f"releasing what is left of {job}"))
        job.kill()
    stop_path(out).unlink(missing_ok=True)


@contextlib.contextmanager
def occupy(out: Path) -> Iterator[int]:
    """Makes the job's folder, and gives a descriptor that shows the run to be going while it is open."""
    job_folder(out).mkdir(mode=0o700, parents=True, exist_ok=True)
    with (job_folder(out) / "lock").open("ab") as lock:
        try:
            if is_going(out):
                raise BlockingIOError
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"The run in {out} is still going.") from None
        except OSError:
            pass  # The file system has no locks.
        _release_leftovers(out)
        yield lock.fileno()


@contextlib.contextmanager
def _for_run(out: Path) -> Iterator[None]:
    if not is_run(out):
        raise UsageError(f"There is no run in {out}.")
    try:
        yield
    except (RuntimeError, OSError) as error:
        raise UsageError(f"{error}.") from None


def outcome(out: Path) -> tuple[str, int]:
    last = last_event(out) or {"event": None}
    word, code = ENDINGS.get(last["event"], (UNSAID if last["event"] else "Never started", 1))
    if last["event"] == "requeued":
        word, code = ENDINGS["run_interrupted"]
    return word + (f": {printable(last['cause'])}" if last["event"] == "run_failed" else ""), code


@dataclass
class Review:
    state: str
    going: bool
    step: int | None = None
    replicas: dict[int, str] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)  # What is said after the state.
    whole: bool = True  # Whether all of the log has been taken into account.


def review(out: Path, listener: Callable[[Timeline], object]) -> Review:
    """Its effort has a bound, so a long log that has no summary yet takes several calls to be read whole."""
    with _for_run(out):
        going, job, known = is_going(out), saved_job(out), summary.stored(out)
        if not known.advance(out, summary.BRIEF):
            known.leap(out, with_settings=going)
        start, standing = known.last.get("run_started", {}), known.standing
        if start.get("format", events.FORMAT) != events.FORMAT:
            raise UsageError(f"The log in {out} has a format that this release cannot read.")
        listener(known.timeline)
        last, step = known.last.get(None, {}).get("event"), known.last.get("commit", {}).get("step", 0)
        elsewhere = start and (
            start.get("launcher") not in ("local", "slurm") or start["config"].get("workers")
        )
        waiting = last in (None, "requeued", *ENDINGS) or _is_queued(out)
        state = outcome(out)[0] if not going else "Waiting for machines" if waiting else "Running"
        replicas, lines = {}, [f"step {step}"]
        if standing and going and not waiting:
            replicas = standing.states
            if isinstance(standing, Status):
                lines = [wording.progress(standing)]
            elif standing.waiting:
                lines[0] += f"  {wording.news(standing.waiting)}"
            lines.append("replicas: " + ", ".join(f"{n} {text}" for n, text in standing.described().items()))
        if job:
            lines.append(
                printable((isinstance(job, SlurmJob) and job.can_ask and job.describe()) or f"on {job}")
            )
        if elsewhere and state == "Running" and program_path(out).exists() and not has_standbys(out):
            lines.append("No host sees this folder, so the run depends on the machine that started it.")
        if job and not going:
            lines.append("`viceroy stop` releases what is left of it.")
        if known.unread:
            lines.append(
                f"{known.unread / 1e6:,.1f} MB of the log are not summed up yet, so their faults are missing."
                " Each `viceroy status` reads on, and `viceroy attach` reads all."
            )
    return Review(state, going, step, replicas, lines, not known.unread)


def attach(out: Path) -> int:
    """Returns the run's exit status."""
    asked, going = 0.0, True
    view: View | PlainView | None = None
    with _for_run(out), contextlib.ExitStack() as stack:
        known = summary.whole(out)
        reader = Reader(out, known.offset)
        if isinstance(status := known.standing, Status):
            status.config = replace(status.config, out=out.absolute())  # The folder may have moved.
            view = stack.enter_context(contextlib.closing(View(status.config, status, known.news)))
        elif status:
            view = stack.enter_context(contextlib.closing(PlainView(known.news)))
        while going:
            if time.monotonic() - asked > _ASK_SECONDS:
                asked, going = time.monotonic(), is_going(out)
            for event in reader:
                if event["event"] == "run_started":
                    stack.close()
                    view = (
                        View(Config.as_logged(event["config"])) if "model" in event["config"] else PlainView()
                    )
                    stack.callback(view.close)
                if view:
                    view.on_event(event)
            time.sleep(_POLL_SECONDS * going)
    words, code = outcome(out)
    view.summary() if isinstance(view, View) else say(words)
    return code


def stop(out: Path) -> int:
    with _for_run(out):
        deadline, asked = time.monotonic() + _STOP_SECONDS, False
        while is_going(out) and not _is_queued(out):
            if not asked:
                stop_path(out).touch()
            if time.monotonic() > deadline:
                raise RuntimeError(f"the run has not stopped within {_STOP_SECONDS:g} s")
            asked = True
            time.sleep(_ASK_SECONDS if _batch_job(out) else _POLL_SECONDS)
        deadline = time.monotonic() + _RELEASE_SECONDS * asked
        while isinstance(job := saved_job(out), SlurmJob) and not job.can_ask and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)  # Only the run itself can release its nodes.
        _release_leftovers(out)
        checkpoint = last_event(out, "checkpoint")
        words, status = outcome(out)
        print(words + (f". The newest checkpoint is of step {checkpoint['step']}" if checkpoint else ""))
    return int(asked and status == 1 and words.startswith("Failed"))
