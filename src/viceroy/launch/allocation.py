"""The machines that a launcher holds for one run, and how a batch scheduler differs from the others."""

from __future__ import annotations

import os
import signal
from collections.abc import Collection
from pathlib import Path

from viceroy._base.text import printable, say
from viceroy._base.usage import UsageError
from viceroy.job import SlurmJob, job_load
from viceroy.job.worker_job import WorkerJob
from viceroy.runlog.folder import state_path


class Allocation:
    """A run's job. Machines that it has are kept until it releases them, or they fail."""

    preemptible = False
    """Whether the scheduler may take the machines back, after a SIGTERM."""
    starts_watchdog = False
    """Whether a detached run's first watchdog starts inside the job, and not on the submitter's machine."""

    def __init__(self, job: WorkerJob) -> None:
        self.job = job

    @staticmethod
    def of(job: WorkerJob) -> Allocation:
        """Of the class that suits the job's scheduler."""
        return next((own for kind, own in _OWN_CLASSES.values() if isinstance(job, kind)), Allocation)(job)

    @staticmethod
    def class_for(launcher: str) -> type[Allocation]:
        """That of this `--launcher`, for a process that may have no job to look at."""
        return _OWN_CLASSES[launcher][1] if launcher in _OWN_CLASSES else Allocation

    @staticmethod
    def saved(out: Path) -> Allocation | None:
        """That of the run in that folder, unless it has been released."""
        try:
            job = job_load(state_path(out))
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise UsageError(f"{error}.") from None
        assert isinstance(job, WorkerJob)
        job._cache = str(state_path(out))
        return Allocation.of(job)

    def warned(self) -> bool:
        """Whether the scheduler has said that it is about to take most of the machines back."""
        return False

    def requeue(self, avoid: Collection[str]) -> bool:
        """After a warning: gives the machines back and queues again, if it can. `avoid` names bad ones."""
        return False

    @property
    def holds_this_process(self) -> bool:
        """Whether this process is inside the job, and so ends when that is requeued."""
        return False

    @property
    def restarted_this_process(self) -> bool:
        """Whether the scheduler has started the user's own batch script again, after a requeue."""
        return False

    @property
    def tracks_run(self) -> bool:
        """Whether the scheduler can be asked if a detached run is going. Otherwise only its locks tell."""
        return False

    def is_going(self) -> bool:
        """Whether the scheduler says that the run is queued or running."""
        return False

    def is_queued(self) -> bool:
        """Whether the scheduler says that the run has yet to start."""
        return False

    @property
    def can_release(self) -> bool:
        """Whether that is possible from this machine."""
        return True

    def describe(self) -> str:
        """Where it stands, for `viceroy status`."""
        return f"on {self.job}"

    def release(self) -> None:
        """Gives the machines back. Signals are ignored, since half a release would leave some running."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2):
            signal.signal(number, lambda *_: say("releasing the machines"))
        try:
            self.job.kill()
        except RuntimeError as error:
            say(
                printable(
                    f"{self.job} could not be released: {error}. Try `viceroy stop` on the run's folder."
                )
            )


class _SlurmAllocation(Allocation):
    preemptible = starts_watchdog = True
    job: SlurmJob

    def warned(self) -> bool:
        return self.job.warned()

    def requeue(self, avoid: Collection[str]) -> bool:
        return self.job.requeue(avoid)

    @property
    def holds_this_process(self) -> bool:
        return self.job.holds_client

    @property
    def restarted_this_process(self) -> bool:
        return "SLURM_RESTART_COUNT" in os.environ

    @property
    def tracks_run(self) -> bool:
        return bool(self.job.sidecar) and self.job.can_ask

    def is_going(self) -> bool:
        return self.tracks_run and bool(self.job.states())

    def is_queued(self) -> bool:
        return self.tracks_run and self.job.queued()

    @property
    def can_release(self) -> bool:
        return self.job.can_ask

    def describe(self) -> str:
        return (self.job.can_ask and self.job.describe()) or super().describe()


# The launchers whose scheduler needs more than `Allocation`, each with the class of its jobs.
_OWN_CLASSES: dict[str, tuple[type[WorkerJob], type[Allocation]]] = {"slurm": (SlurmJob, _SlurmAllocation)}
