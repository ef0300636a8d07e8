"""What each replica was doing, and when."""

from collections import deque
from typing import Any

from viceroy.runlog import wording
from viceroy.runlog.events import Event

_MOST_KEPT = 200_000
MOST_SHOWN = 3000
_PIXELS = 1500
_STATE_AFTER = {
    "failure": "dead",
    "suspended": "left out",
    "healing": "healing",
    "healed": "training",
    "rejoined": "training",
    "standby": "spare",
    "retired": "gone",
    "left": "gone",
}
STATES = ("training", "slow", "left out", "dead", "restarting", "healing", "starting", "spare", "gone")

Stretch = tuple[int, float, float, str, str]  # A replica, from when until when, its state, and a note.


class Lanes:
    def __init__(self) -> None:
        self.now: dict[int, tuple[float, str, str]] = {}
        self._past: deque[Stretch] = deque(maxlen=_MOST_KEPT)
        self._epochs: deque[tuple[float, int, int, int]] = deque(maxlen=_MOST_KEPT)
        self._outside: set[int] = set()  # Those that a commit would show to be training.

    def state(self, replica: int) -> str | None:
        return self.now[replica][1] if replica in self.now else None

    def add(self, time: float, event: Event) -> None:
        kind, replica = event["event"], int(event["replica"])
        state = self.state(replica)
        if kind == "proc_started" and event["role"] in ("replica", "trainer") and state in (None, "dead"):
            self._enter(replica, time, "restarting" if state else "starting")
        elif kind == "straggler" and state in ("training", "slow"):
            slow = event["slowdown"] > 1
            note = f"{event['slowdown']:.1f} times as slow" * slow
            self._enter(replica, time, "slow" if slow else "training", note)
        elif kind == "heal_progress" and state != "dead":
            if state != "healing":
                self._enter(replica, time, "healing")
            self.now[replica] = (self.now[replica][0], "healing", wording.heal_progress(event))
        elif kind in _STATE_AFTER and (kind, state) != ("suspended", "dead"):
            if kind == "healed" and state == "healing":
                self.now[replica] = (self.now[replica][0], state, f"from {wording.donors(event)}")
            cause = str(event.get("cause", "")).strip().rpartition("\n")[2][:120]
            self._enter(replica, time, _STATE_AFTER[kind], cause)

    def commit(self, time: float, event: Event) -> None:
        if not self._epochs or self._epochs[-1][1] != event["epoch"]:
            self._epochs.append((time, int(event["epoch"]), int(event["step"]), len(event["replicas"])))
        for replica in self._outside and self._outside.intersection(event["replicas"]):
            self._enter(replica, time, "training")

    def close(self, time: float) -> None:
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
        # Not one that has failed: its last work can be logged after its death.
        (self._outside.add if state in ("starting", "spare", "left out") else self._outside.discard)(replica)

    def between(self, first: float, last: float, end: float) -> dict[str, Any]:
        """The newest that fit, and from when on that is all of them."""
        past = [each for each in self._past if each[2] >= first and each[1] <= last]
        if len(past) > MOST_SHOWN:  # The death before each of these keeps its mark.
            unseen = (min(last, end) - first) / _PIXELS
            past = [s for s in past if s[3] not in ("restarting", "healing") or s[2] - s[1] > unseen]
        epochs = [each for each in self._epochs if first <= each[0] <= last]
        return {
            "stretches": past[-MOST_SHOWN:] + [each for each in self._open(end) if each[1] <= last],
            "whole_from": past[-MOST_SHOWN][2] if len(past) > MOST_SHOWN else None,
            "epochs": [(time, epoch_name(epoch), *rest) for time, epoch, *rest in epochs[-MOST_SHOWN // 3 :]],
        }


def epoch_name(epoch: int) -> str:
    """Its upper half counts lighthouses."""
    term, number = divmod(epoch, 1 << 32)
    return f"{term}.{number}" if term else str(number)
