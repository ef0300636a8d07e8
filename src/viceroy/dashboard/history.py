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

from viceroy._base.usage import UsageError
from viceroy.dashboard.curves import Curves
from viceroy.dashboard.lanes import Lanes
from viceroy.launch.commands import UNSAID, is_going
from viceroy.runlog import events, incidents, wording
from viceroy.runlog.events import ENDINGS, MALFORMED, Event, Reader
from viceroy.runlog.timeline import Timeline

_QUIET_SECONDS = 10.0  # Or five usual steps, if that is longer, with no commit is a stall.

Listener = Callable[[Event, int], None]  # Takes each event, and the number of faults so far.


class History:
    """Times are in seconds from the first event."""

    def __init__(self, folder: Path, listener: Listener | None = None) -> None:
        self.folder, self._listener = folder, listener
        self._reader = Reader(folder)
        self.curves, self.lanes, self.timeline = Curves(), Lanes(), Timeline()
        self._news: deque[tuple[float, str]] = deque(maxlen=20_000)
        self._held_out: deque[tuple[float, int, float]] = deque(maxlen=2000)
        self._config: dict[str, Any] = {}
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
        return not self.going and not self._ended and self.timeline.start is not None

    def look_for_the_run(self) -> None:
        """To be called before `read`, since a run may end between the two."""
        with contextlib.suppress(UsageError, RuntimeError, OSError):  # Its scheduler cannot be asked.
            self.going = self._ended or is_going(self.folder)

    def add(self, event: Event | Timeline) -> None:
        """One of no known form is passed over. A story stands for all events, without curves or lanes."""
        if isinstance(event, Timeline):
            self.timeline = event
            return
        if event["event"] == "run_started" and event.get("format") != events.FORMAT:
            raise UsageError(f"The log in {self.folder} has a format that this release cannot read.")
        with contextlib.suppress(*MALFORMED):
            self._add(event)
            if self._listener:
                self._listener(event, self.timeline.incidents.counts.total())

    def _add(self, event: Event) -> None:
        before, kind = self.timeline.latest, event["event"]
        if not self.timeline.add(event):
            return
        now = self.timeline.latest
        if kind == "commit":
            self.curves.add(self.timeline.pace.recent[-1])
            self._committed, self._phase = now, "Training"
            self.lanes.commit(now, event)
            if not event.get("skipped"):
                return
        elif kind == "run_started":
            self._end("Starting", before)
            self._config = event["config"]
        elif kind == "evaluated" and event["loss"] is not None:
            self._held_out.append((now, event.get("step", self.timeline.step), float(event["loss"])))
        elif kind in ("waiting", "requeued"):
            self._phase = "Waiting for replicas" if kind == "waiting" else "Waiting for machines"
        elif kind == "heal_wait":
            self._phase = f"Waiting for replica {int(event['replica'])} to heal"
        elif kind == "fenced":
            self._phase = "Waiting for the controller"
        if kind in ENDINGS:
            self._end(ENDINGS[kind][0], now)
        elif event.get("replica") is not None:
            self.lanes.add(now, event)
        if line := wording.news(event):
            self._news.append((now, line))

    def _end(self, phase: str, now: float) -> None:
        self._phase = phase
        self.lanes.close(now)

    def standing(self) -> dict[str, Any]:
        """Where the run is now. `end` is where the time axis ends."""
        now = self.timeline.latest
        if self.going and not self._ended and self.timeline.start is not None:
            now = max(now, time.time() - self.timeline.start)
        quiet = None if self._committed is None else now - self._committed
        patience = max(_QUIET_SECONDS, 5 * self.timeline.pace.usual_seconds)
        stalled = self._phase == "Training" and (quiet or 0) > patience
        states = [] if self._cut_off else [state for _, state, _ in self.lanes.now.values()]
        recoveries = self.timeline.incidents.recoveries
        return self.timeline.pace.totals() | {
            "name": self.folder.name,
            "model": self._config.get("model"),
            "started": self.timeline.start,
            "end": min(now, self.timeline.latest + 6 * patience),
            "phase": UNSAID if self._cut_off else "Stalled" if stalled else self._phase,
            "quiet": quiet,
            "step": self.timeline.step,
            "steps": self._config.get("steps"),
            "loss": self.timeline.loss,
            "wanted": self.timeline.wanted,
            "states": {state: states.count(state) for state in set(states)},
            "counts": dict(self.timeline.incidents.counts),
            "recovery": statistics.median(recoveries) if recoveries else None,
            "worst_recovery": max(recoveries, default=None),
            "steps_redone": self.timeline.redone,
        }

    def view(
        self, first: float = 0.0, last: float = math.inf, most: int = incidents.MOST_SHOWN
    ) -> dict[str, Any]:
        """Its size does not grow with the run's length."""
        standing = self.standing()
        return {
            **standing,
            **self.lanes.between(first, last, standing["end"]),
            **self.timeline.incidents.between(first, last, standing["end"], most, self._cut_off),
            "curves": self.curves.points(first, last),
            "held_out": list(self._held_out),
            "news": [each for each in self._news if first <= each[0] <= last][-500:],
        }
