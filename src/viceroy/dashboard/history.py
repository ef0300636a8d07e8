"""All that the views show of one run, worked out from its event log."""

import contextlib
import itertools
import math
import statistics
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from viceroy.dashboard import incidents
from viceroy.dashboard.curves import Curves
from viceroy.dashboard.lanes import Lanes
from viceroy.train import events, wording
from viceroy.train.events import ENDINGS, Event, Reader
from viceroy.train.limits import UsageError
from viceroy.train.visits import MALFORMED, UNSAID, is_going

_QUIET_SECONDS = 10.0  # Or five usual steps, if that is longer, with no commit is a stall.

Listener = Callable[[Event, int], None]  # Takes each event, and the number of faults so far.


class History:
    """Times are in seconds from the first event."""

    def __init__(self, folder: Path, listener: Listener | None = None) -> None:
        self.folder, self._listener = folder, listener
        self._reader = Reader(folder)
        self.curves, self.lanes, self.incidents = Curves(), Lanes(), incidents.Incidents()
        self._news: deque[tuple[float, str]] = deque(maxlen=20_000)
        self._held_out: deque[tuple[float, int, float]] = deque(maxlen=2000)
        self._start: float | None = None
        self._config: dict[str, Any] = {}
        self._wanted = self._step = self._redone = 0
        self._loss: float | None = None
        self._latest = 0.0
        self._committed: float | None = None
        self._phase = "Starting"
        self.going = True  # False once the run is known to have gone, whatever its log says.

    def read(self, most: int | None = None) -> int:
        """Takes in what is new, and returns how many events that was."""
        count = 0
        try:
            for event in itertools.islice(self._reader, most):
                count += 1
                self.add(event)
        except OSError as error:
            raise UsageError(f"Cannot read {events.log_path(self.folder)}: {error.strerror}.") from None
        return count

    @property
    def _ended(self) -> bool:
        return self._phase in [word for word, _ in ENDINGS.values()]

    @property
    def _cut_off(self) -> bool:
        """It is no ending, which would close the lanes: a run whose locks are not seen here may write on."""
        return not self.going and not self._ended and self._start is not None

    def look_for_the_run(self) -> None:
        """To be called before `read`, since a run may end between the two."""
        with contextlib.suppress(UsageError, RuntimeError, OSError):  # Its scheduler cannot be asked.
            self.going = self._ended or is_going(self.folder)

    def add(self, event: Event) -> None:
        """One of no known form is passed over."""
        if event["event"] == "run_started" and event.get("format") != events.FORMAT:
            raise UsageError(f"The log in {self.folder} has a format that this release cannot read.")
        with contextlib.suppress(*MALFORMED):
            self._add(event)
            if self._listener:
                self._listener(event, self.incidents.counts.total())

    def _add(self, event: Event) -> None:
        numbers = [event["time"], event.get("step", 0), event.get("tokens", 0)]
        numbers += [event[name] for name in ("loss", "replica") if event.get(name) is not None]
        if not math.isfinite(sum(numbers)):
            return
        if self._start is None:
            self._start = event["time"]
        before, kind = self._latest, event["event"]
        now = self._latest = max(before, round(event["time"] - self._start, 4))
        if kind == "commit":
            self.curves.add(now, event, self._wanted)
            self._step, self._loss, self._committed = event["step"], event["loss"], now
            self._phase = "Training"
            self.lanes.commit(now, event)
            if self.incidents.open:
                self.incidents.commit(now, event["replicas"])
            if not event.get("skipped"):
                return
        elif kind == "run_started":
            self._end("Starting", before)
            self._config, self._wanted = event["config"], int(event["config"]["replicas"])
        elif kind == "scaled":
            self._wanted = int(event["replicas"])
        elif kind == "restored":
            self._redone += max(0, self._step - event["step"])
            self._step = event["step"]
        elif kind == "evaluated" and event["loss"] is not None:
            self._held_out.append((now, event.get("step", self._step), float(event["loss"])))
        elif kind in ("waiting", "requeued"):
            self._phase = "Waiting for replicas" if kind == "waiting" else "Waiting for machines"
        elif kind == "heal_wait":
            self._phase = f"Waiting for replica {int(event['replica'])} to heal"
        elif kind == "fenced":
            self._phase = "Waiting for the controller"
        self.incidents.add(now, self._step, event)
        if kind in ENDINGS:
            self._end(ENDINGS[kind][0], now)
        elif event.get("replica") is not None:
            self.lanes.add(now, event)
        if line := wording.news(event):
            self._news.append((now, line))

    def _end(self, phase: str, now: float) -> None:
        self._phase = phase
        self.curves.pause()
        self.lanes.close(now)
        self.incidents.close_all(now)

    def standing(self) -> dict[str, Any]:
        """Where the run is now. `end` is where the time axis ends."""
        now = self._latest
        if self.going and not self._ended and self._start is not None:
            now = max(now, time.time() - self._start)
        quiet = None if self._committed is None else now - self._committed
        patience = max(_QUIET_SECONDS, 5 * self.curves.usual_seconds)
        stalled = self._phase == "Training" and (quiet or 0) > patience
        states = [] if self._cut_off else [state for _, state, _ in self.lanes.now.values()]
        recoveries = self.incidents.recoveries
        return self.curves.totals() | {
            "name": self.folder.name,
            "model": self._config.get("model"),
            "started": self._start,
            "end": min(now, self._latest + 6 * patience),
            "phase": UNSAID if self._cut_off else "Stalled" if stalled else self._phase,
            "quiet": quiet,
            "step": self._step,
            "steps": self._config.get("steps"),
            "loss": self._loss,
            "wanted": self._wanted,
            "states": {state: states.count(state) for state in set(states)},
            "counts": dict(self.incidents.counts),
            "recovery": statistics.median(recoveries) if recoveries else None,
            "worst_recovery": max(recoveries, default=None),
            "steps_redone": self._redone,
        }

    def view(
        self, first: float = 0.0, last: float = math.inf, most: int = incidents.MOST_SHOWN
    ) -> dict[str, Any]:
        """Its size does not grow with the run's length."""
        standing = self.standing()
        return {
            **standing,
            **self.lanes.between(first, last, standing["end"]),
            **self.incidents.between(first, last, standing["end"], most, self._cut_off),
            "curves": self.curves.points(first, last),
            "held_out": list(self._held_out),
            "news": [each for each in self._news if first <= each[0] <= last][-500:],
        }
