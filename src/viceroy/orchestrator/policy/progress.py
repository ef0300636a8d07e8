"""How far the job has come, what of that is saved, and what keeps it from coming further."""

from viceroy.orchestrator.policy.budget import RestartBudget
from viceroy.orchestrator.policy.inputs import JobEnded
from viceroy.runlog.events import Commit

MOST_SKIPS = 50
"""So many skipped steps in a row end the run."""
_MOST_EPOCHS = 256  # A lighthouse keeps as many.


class Progress:
    """It follows the commits and checkpoints of one launch."""

    def __init__(self, max_restarts: int) -> None:
        self.last: Commit | None = None
        """The newest commit, or the one that the job has gone back to."""
        self.history: dict[int, int] = {}
        """For each recent epoch of the present job, its last round that no rollback has abandoned."""
        self.committed_at = 0.0
        self.commits = 0
        self.setback: tuple[int, float] | None = None
        """The step that the job has gone back from and not passed since, and when that was committed."""
        self.saved_step: int | None = None
        self.save_failure: str | None = None
        """Why a checkpoint after that one has failed."""
        self.stopped = False
        """The lighthouse has no replica left, and will take no more."""
        self.savable = False
        """When it stopped, it had steps that belong in a checkpoint."""
        self.dead_end: str | None = None
        """Why training cannot go on. The replicas' first failure is reported with it."""
        self.error: str | None = None
        """Why the run must fail even if training ends. It says all that the user needs to know."""
        self.untrusted_from: int | None = None
        """The first step whose checkpoint must not be used."""
        self.mismatch = ""
        """How the replicas' calls have differed since the last step that counted."""
        self.job_has_ended = False
        """A script has ended a job, so a replica that is still restarting will get its result too."""
        self._first_results: dict[int, JobEnded] = {}  # By rank, of the latest job.
        self._highest_step = self._skips = 0
        self._losses = RestartBudget(max_restarts + 1)

    @property
    def step(self) -> int:
        """That of the newest commit."""
        return self.last.step if self.last else 0

    def has(self, commit: Commit) -> bool:
        """Whether it has taken in that commit. Epochs rise even when the job goes back."""
        return self.last is not None and (commit.epoch, commit.round) <= (self.last.epoch, self.last.round)

    def add(self, commit: Commit, now: float) -> None:
        """Takes in the next commit."""
        self._move_to(commit, kept=commit.round - 1)
        self.committed_at = commit.time or now
        self.commits += 1
        if commit.step > self._highest_step:
            self._highest_step = commit.step
            self._losses.renew()
        if not commit.skipped:
            self._skips, self.mismatch = 0, ""
            return
        self._skips += 1
        if self._skips >= MOST_SKIPS and self.mismatch:
            self.dead_end = f"{MOST_SKIPS} steps in a row were discarded: {self.mismatch}."
        elif self._skips >= MOST_SKIPS:
            what = "The gradient was not finite" if commit.tokens else "The script reported an error"
            self.dead_end = f"{what} in {MOST_SKIPS} steps in a row."

    def go_back(self, commit: Commit) -> None:
        """The job goes on from that commit."""
        if self.commits and not self.setback:
            self.setback = self.step, self.committed_at
        self._move_to(commit, kept=commit.round)

    def start_over(self) -> None:
        """The job begins again, as if it had never made a commit."""
        self.setback = self.setback or (self.step, self.committed_at)
        self.last, self.history, self._first_results = None, {}, {}
        self.saved_step = self.save_failure = None
        self.commits = self._skips = 0
        self.job_has_ended = False

    def _move_to(self, commit: Commit, kept: int) -> None:
        """The commits of earlier epochs stay in the history up to round `kept`."""
        if self.last and self.last.extra.get("start") != commit.extra.get("start"):
            self.history = {}  # The script has begun another job.
        if commit.epoch not in self.history:
            recent = list(self.history.items())[1 - _MOST_EPOCHS :]
            self.history = {epoch: min(last, kept) for epoch, last in recent}
        self.history[commit.epoch] = commit.round
        self.last = commit

    def lose(self, can_go_back: bool, cause: str) -> None:
        """No replica holds the last commit any more."""
        self.stopped, may_try = not can_go_back, self._losses.spend()
        if not can_go_back:
            self.dead_end = f"Every replica that held step {self.step} is gone, and there is no checkpoint."
            self.dead_end += f" No snapshot can be used, since {cause}." * bool(cause)
        elif not may_try:
            times = self._losses.spent
            self.dead_end = f"Every replica was lost {times} times without passing step {self._highest_step}."

    def end_job(self, result: JobEnded) -> None:
        """No audit follows a script's `break`, so the replicas' states after it are compared here."""
        self.job_has_ended = True
        if 1 < self._skips == self.commits:
            self.error = (
                f"The gradient was not finite in any of the {self.commits} steps, so nothing was trained."
            )
        if not result.digests:
            return
        first = self._first_results.get(result.rank)
        if not first or result.step > first.step:
            self._first_results[result.rank] = result
        elif result.step == first.step and result.digests != first.digests:
            pairs = zip(result.digests, first.digests, strict=False)
            name = next((own[0] for own, other in pairs if own != other), "the list of tensors")
            self.distrust(
                result.step,  # One of them may have saved its state before it could be compared.
                f"After step {result.step}, {name} differs between replicas {first.replica} and "
                f"{result.replica}. The script has not updated them alike, or a device has computed wrongly.",
            )

    def distrust(self, first: int, error: str) -> None:
        """Fails the run, whose states from that step on may be wrong."""
        self.error = error
        self.untrusted_from = first if self.untrusted_from is None else min(first, self.untrusted_from)

    def unsaved(self) -> str | None:
        """What a stop has lost and why, if it has lost anything."""
        if (self.stopped and not self.savable) or not self.commits or self.saved_step == self.step:
            return None
        why = self.save_failure or (
            "no replica held it any more" if self.stopped else "the wait for it ended"
        )
        older = "There is none" if self.saved_step is None else f"The newest is of step {self.saved_step}"
        return f"Step {self.step} has no checkpoint: {why}. {older}."
