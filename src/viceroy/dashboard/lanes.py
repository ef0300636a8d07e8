"""What each replica was doing, and when."""

from collections import deque
from typing import Any

from viceroy.runlog import events, wording

_MOST_KEPT = 200_000
MOST_SHOWN = 3000
_PIXELS = 1500
_STATE_AFTER: dict[type[events.Event], str] = {
    events.Failure: "dead",
    events.Restarted: "starting",
    events.Suspended: "left out",
    events.Healing: "healing",
    events.Healed: "training",
    events.Rejoined: "training",
    events.Standby: "spare",
    events.Retired: "gone",
    events.Left: "gone",
}
STATES = ("training", "slow", "left out", "dead", "restarting", "healing", "starting", "spare", "gone")

Stretch = tuple[int, float, float, str, str]  # A replica, from when until when, its state, and a note.


class Lanes:
    """The rows of the dashboard's chart of replicas."""

    def __init__(self) -> None:
        self.now: dict[int, tuple[float, str, str]] = {}
        self._past: deque[Stretch] = deque(maxlen=_MOST_KEPT)
        self._epochs: deque[tuple[float, int, int, int]] = deque(maxlen=_MOST_KEPT)
        self._outside: set[int] = set()  # Those that a commit would show to be training.

    def _state(self, replica: int) -> str | None:
        return self.now[replica][1] if replica in self.now else None

    def add(self, time: float, replica: int, event: events.Event) -> None:
        """Takes in an event about that replica."""
        state = self._state(replica)
        match event:
            case events.ProcStarted(role="replica" | "trainer") if state in (None, "dead"):
                self._enter(replica, time, "restarting" if state else "starting")
            case events.Straggler() if state in ("training", "slow"):
                slow = event.slowdown > 1
                note = f"{event.slowdown:.1f} times as slow" * slow
                self._enter(replica, time, "slow" if slow else "training", note)
            case events.HealProgress() if state != "dead":
                if state != "healing":
                    self._enter(replica, time, "healing")
                self.now[replica] = (self.now[replica][0], "healing", wording.heal_progress(event))
            case events.Suspended() if state == "dead":
                pass
            case _ if type(event) in _STATE_AFTER:
                if isinstance(event, events.Healed) and state == "healing":
                    self.now[replica] = (self.now[replica][0], state, f"from {wording.donors(event)}")
                cause = (getattr(event, "cause", None) or "").strip().rpartition("\n")[2][:120]
                self._enter(replica, time, _STATE_AFTER[type(event)], cause)

    def commit(self, time: float, event: events.Commit) -> None:
        """Takes in a commit."""
        if not self._epochs or self._epochs[-1][1] != event.epoch:
            self._epochs.append((time, event.epoch, event.step, len(event.replicas)))
        for replica in self._outside and self._outside.intersection(event.replicas):
            self._enter(replica, time, "training")

    def close(self, time: float) -> None:
        """Ends every row, at the end of a launch."""
        self._past.extend(self._open(time))
        self.now.clear()
        self._outside.clear()

    def _open(self, until: float) -> list[Stretch]:
        return [(replica, since, until, state, note) for replica, (since, state, note) in self.now.items()]

    def _enter(self, replica: int, time: float, state: str, note: str = "") -> None:
        if replica in self.now:
            since, before, said = self.now[replica]
            if (before, said) == (state, note):
                return
            self._past.append((replica, since, time, before, said))
        self.now[replica] = (time, state, note)
        # A commit does not revive one that has failed: its last work can be logged after its death.
        (self._outside.add if state in ("starting", "spare", "left out") else self._outside.discard)(replica)

    def between(self, first: float, last: float, end: float) -> dict[str, Any]:
        """The newest stretches that fit in a view. From the time `whole_from` on, none is missing."""
        past = [each for each in self._past if each[2] >= first and each[1] <= last]
        if len(past) > MOST_SHOWN:  # Recoveries too short to see are dropped, and the deaths stay.
            unseen = (min(last, end) - first) / _PIXELS
            past = [s for s in past if s[3] not in ("restarting", "healing") or s[2] - s[1] > unseen]
        epochs = [each for each in self._epochs if first <= each[0] <= last]
        return {
            "stretches": past[-MOST_SHOWN:] + [each for each in self._open(end) if each[1] <= last],
            "whole_from": past[-MOST_SHOWN][2] if len(past) > MOST_SHOWN else None,
            "epochs": [(time, epoch_name(epoch), *rest) for time, epoch, *rest in epochs[-MOST_SHOWN // 3 :]],
        }


def epoch_name(epoch: int) -> str:
    """Such as "2.5". The upper half of an epoch's number is the lighthouse's term."""
    term, number = divmod(epoch, 1 << 32)
    return f"{term}.{number}" if term else str(number)
