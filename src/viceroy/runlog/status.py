"""Where a run stands, worked out from its events."""

from collections import deque

from viceroy.runlog.events import Event
from viceroy.train.config import Config

RATE_WINDOW_SECONDS = 10.0
WAITS = ("waiting", "heal_wait", "fenced")  # No step is taken from one of these until the next commit.

_OUTSIDE = ("starting", "spare", "suspended", "unknown")
_STATE_AFTER = {
    "proc_started": "starting",
    "failure": "restarting",
    "healing": "healing",
    "healed": "training",
    "rejoined": "training",
    "retired": "retired",
    "suspended": "suspended",
    "standby": "spare",
    "left": "left",
}


class Replicas:
    """What each is doing, and why nobody trains, if nobody does."""

    def __init__(self, count: int) -> None:
        self.states = dict.fromkeys(range(count), "starting")
        self.waiting: Event | None = None
        self._healed: dict[int, float] = {}  # The share of its state that each healer holds.

    def add(self, event: Event) -> None:
        kind, replica = event["event"], event.get("replica")
        if kind in _STATE_AFTER and replica is not None:
            self.states[replica] = _STATE_AFTER[kind]
            self._healed.pop(replica, None)
            if self.waiting and self.waiting.get("replica") == replica:
                self.waiting = None
        if kind == "heal_progress":
            self.states[event["replica"]] = "healing"
            self._healed[event["replica"]] = event["bytes"] / max(event["total"], 1)
        elif kind in WAITS:
            self.waiting = event
        elif kind == "commit":
            self.waiting = None
            for member in event["replicas"]:
                # Not one that is restarting: its last work can be logged after its death.
                if self.states.get(member) in _OUTSIDE or member in self._healed:
                    self.states[member] = "training"
                    self._healed.pop(member, None)

    def forget(self) -> None:
        """Some events will not be added."""
        self.states, self.waiting, self._healed = dict.fromkeys(self.states, "unknown"), None, {}

    def described(self) -> dict[int, str]:
        return {
            replica: f"{state} {self._healed[replica]:.0%}" if replica in self._healed else state
            for replica, state in self.states.items()
        }


class Status(Replicas):
    def __init__(self, config: Config) -> None:
        super().__init__(config.replicas + config.spares)
        self.config = config
        self.step = 0
        self.loss: float | None = None
        self.steps_lost = 0
        self.faults = 0
        self.recoveries: deque[float] = deque(maxlen=100_000)
        self.evaluated: Event | None = None
        self.checkpoint: str | None = None
        self.ending: Event | None = None
        self.seconds = 0.0
        self._peak_flops: float | None = None
        self._started: float | None = None
        self._commits: deque[Event] = deque(maxlen=4096)

    def add(self, event: Event) -> None:
        kind = event["event"]
        if self._started is None:
            self._started = event["time"]
        self.seconds = event["time"] - self._started
        # The end of one that was left out is the same fault.
        known = kind == "failure" and self.states.get(event["replica"]) == "suspended"
        super().add(event)
        match kind:
            case "run_started":
                self._peak_flops = event.get("peak_flops")
            case "commit":
                self._commit(event)
            case "failure" | "suspended" | "lighthouse_failed" if not known:
                self.faults += 1
            case "restored":
                self.steps_lost += max(0, self.step - event["step"])
                self.step, self.checkpoint = event["step"], event.get("path") or self.checkpoint
                self._commits.clear()
            case "manager_replaced":
                self.step = event["step"]
            case "checkpoint":
                self.checkpoint = event["path"]
            case "rejoined":
                self.recoveries.append(event["seconds"])
            case "evaluated" if "sample" in event:  # The final weights'.
                self.evaluated = event
            case "run_finished" | "run_failed":
                self.ending = self.ending or event

    def forget(self) -> None:
        super().forget()
        self._commits.clear()

    def rates(self) -> tuple[float, float] | None:
        """Tokens a second and seconds left, at the recent pace; None until there is a pace."""
        if len(self._commits) < 2 or (seconds := self._commits[-1]["time"] - self._commits[0]["time"]) <= 0:
            return None
        first, *later = self._commits
        steps = max(1, self.step - first["step"])
        tokens = sum(commit["tokens"] for commit in later)
        return tokens / seconds, (self.config.steps - self.step) * seconds / steps

    def mfu(self) -> float | None:
        """At the recent pace."""
        if not self._peak_flops or not (rates := self.rates()):
            return None
        return rates[0] * self.config.shape.flops_per_token(self.config.seq_len) / self._peak_flops

    def _commit(self, event: Event) -> None:
        # Too high, and steps were skipped; too low, and they are being done again.
        due = self.step + self.config.steps_in_round * event.get("stands_for", 1)
        self.steps_lost += abs(event["step"] - min(due, self.config.steps))
        self.step, self.loss = event["step"], event["loss"]
        self._commits.append({key: event[key] for key in ("time", "step", "tokens")})
        while len(self._commits) > 2 and event["time"] - self._commits[0]["time"] > RATE_WINDOW_SECONDS:
            self._commits.popleft()
