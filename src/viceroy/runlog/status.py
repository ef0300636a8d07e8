"""Where one launch of a run stands, worked out from its events."""

from collections import deque

from viceroy.runlog import events
from viceroy.runlog.events import Commit, Event, Json

_RATE_WINDOW_SECONDS = 10.0
_WAITS = (events.Waiting, events.HealWait, events.Fenced)  # No step is taken from then until the next commit.
_OUTSIDE = ("starting", "spare", "suspended", "unknown")
_STATE_AFTER: dict[type[Event], str] = {
    events.ProcStarted: "starting",
    events.Failure: "restarting",
    events.Restarted: "restarting",
    events.Healing: "healing",
    events.Healed: "training",
    events.Rejoined: "training",
    events.Retired: "retired",
    events.Suspended: "suspended",
    events.Standby: "spare",
    events.Left: "left",
}


class Status:
    """What each replica is doing, how far training has come, and what the faults have cost."""

    def __init__(self, config: Json) -> None:
        """`config` is that of `run_started`."""
        self.steps: int | None = config.get("steps")
        """None for a script, which does not say how many it will take."""
        self.states = dict.fromkeys(range(config.get("replicas", 0) + config.get("spares", 0)), "starting")
        self.waiting: Event | None = None
        """Why nobody trains, if nobody does."""
        self.step = self.steps_lost = self.faults = 0
        self.skipped: deque[int] = deque(maxlen=100_000)
        """The steps that made no update, without those that a rollback has undone."""
        self.loss: float | None = None
        self.recoveries: deque[float] = deque(maxlen=100_000)
        self.evaluated: events.Evaluated | None = None
        """Of the final weights."""
        self.checkpoint: str | None = None
        self.ending: events.RunEnded | None = None
        self.seconds = 0.0
        self.peak_flops: float | None = None
        self._steps_per_commit = 1
        if config.get("sync") == "diloco":
            self._steps_per_commit = config["sync_every"] // config.get("diloco", {}).get("fragments", 1)
        self._started: float | None = None
        self._in_doubt = False  # For good, so the run's checkpoints are abandoned at its end.
        self._healed: dict[int, float] = {}  # The share of its state that each healer holds.
        self._commits: deque[tuple[float, int, int]] = deque(maxlen=4096)  # Time, step and tokens.

    def add(self, event: Event) -> None:
        """Takes in the next event."""
        if isinstance(event, events.Unknown):
            return
        if self._started is None:
            self._started = event.time
        self.seconds = event.time - self._started
        match event:
            case Commit():
                self._commit(event)
            case events.RunStarted():
                self.peak_flops = event.extra.get("peak_flops")
            case events.Failure(replica=replica) if self.states.get(replica) == "suspended":
                pass  # The end of a replica that was left out is the same fault.
            case events.Failure() | events.Suspended() | events.LighthouseFailed():
                self.faults += 1
            case events.Restored():
                self.steps_lost += max(0, self.step - event.step)
                self.step, self.checkpoint = event.step, event.path or self.checkpoint
                if event.tier == "start":
                    self.checkpoint, self._in_doubt = None, False
                self._commits.clear()
                while self.skipped and self.skipped[-1] > event.step:
                    self.skipped.pop()
            case events.ManagerReplaced():
                self.step = event.step
            case events.Checkpoint():
                self.checkpoint = event.path
            case events.Rejoined():
                self.recoveries.append(event.seconds)
            case events.HealProgress():
                self.states[event.replica] = "healing"
                self._healed[event.replica] = event.bytes / max(event.total, 1)
            case events.Evaluated(sample=str()):
                self.evaluated = event
            case events.InDoubt(no_older_checkpoint=True):
                self._in_doubt = True
            case events.RunEnded():
                self.ending = self.ending or event
                self.checkpoint = None if self._in_doubt else self.checkpoint
        if isinstance(event, _WAITS):
            self.waiting = event
        elif type(event) in _STATE_AFTER and (subject := events.replica_of(event)) is not None:
            self.states[subject] = _STATE_AFTER[type(event)]
            self._healed.pop(subject, None)
            if self.waiting and events.replica_of(self.waiting) == subject:
                self.waiting = None

    def _commit(self, commit: Commit) -> None:
        self.waiting = None
        for member in commit.replicas:
            # One that is restarting stays so: its last work can be logged after its death.
            if self.states.get(member) in _OUTSIDE or member in self._healed:
                self.states[member] = "training"
                self._healed.pop(member, None)
        if self.steps:  # Above what is due, steps are missing. Below it, they are being done again.
            due = self.step + self._steps_per_commit * (commit.stands_for or 1)
            self.steps_lost += abs(commit.step - min(due, self.steps))
        if commit.skipped:
            self.skipped.append(commit.step)
        self.step, self.loss = commit.step, commit.loss
        self._commits.append((commit.time, commit.step, commit.tokens))
        while len(self._commits) > 2 and commit.time - self._commits[0][0] > _RATE_WINDOW_SECONDS:
            self._commits.popleft()

    def forget(self) -> None:
        """For a reader that skips events: drops what those may have changed."""
        self.states, self.waiting, self._healed = dict.fromkeys(self.states, "unknown"), None, {}
        self._commits.clear()

    def described(self) -> dict[int, str]:
        """Each replica's state, with a healer's progress."""
        return {
            replica: f"{state} {self._healed[replica]:.0%}" if replica in self._healed else state
            for replica, state in self.states.items()
        }

    def rates(self) -> tuple[float, float] | None:
        """Tokens a second and seconds left, at the recent pace. None until there is a pace."""
        if not self.steps or len(self._commits) < 2:
            return None
        (began, first_step, _), *later = self._commits
        if (seconds := later[-1][0] - began) <= 0:
            return None
        tokens = sum(tokens for _, _, tokens in later)
        return tokens / seconds, (self.steps - self.step) * seconds / max(1, self.step - first_step)

    def step_rate(self) -> float:
        """Steps a second, at the recent pace. Call it only when `rates` has an answer."""
        (began, first_step, _), (ended, last_step, _) = self._commits[0], self._commits[-1]
        return (last_step - first_step) / (ended - began)
