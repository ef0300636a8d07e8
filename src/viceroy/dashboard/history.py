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
from viceroy.launch.occupancy import is_going
from viceroy.runlog import events, incidents, wording
from viceroy.runlog.events import Event
from viceroy.runlog.folder import log_path
from viceroy.runlog.reader import MALFORMED, Reader
from viceroy.runlog.summary import NO_ENDING
from viceroy.runlog.timeline import Timeline

_QUIET_SECONDS = 10.0  # Or five usual steps, if that is longer, with no commit is a stall.

Listener = Callable[[Event, int], None]  # Takes each event, and the number of faults so far.


class History:
    """A run's curves, lanes and faults. Times are in seconds from the first event."""

    def __init__(self, folder: Path, listener: Listener | None = None) -> None:
        self.folder, self._listener = folder, listener
        self._reader = Reader(folder)
        self.curves, self.lanes, self.timeline = Curves(), Lanes(), Timeline()
        self._news: deque[tuple[float, str]] = deque(maxlen=20_000)
        self._held_out: deque[tuple[float, int, float]] = deque(maxlen=2000)
        self._config: dict[str, Any] = {}
        self._committed: float | None = None
        self._phase, self._ended = "Starting", False
        self.going = True  # False once the run is known to have gone, whatever its log says.

    def read(self, most: int | None = None) -> int:
        """Takes in what is new, and returns how many events that was."""
        count = 0
        try:
            for event in itertools.islice(self._reader, most):
                count += 1
                self.add(event)
        except OSError as error:
            raise UsageError(f"Cannot read {log_path(self.folder)}: {error.strerror}.") from None
        return count

    @property
    def _cut_off(self) -> bool:
        """Whether the run seems gone. Its lanes stay open, as one whose locks are not seen may write on."""
        return not self.going and not self._ended and self.timeline.start is not None

    def look_for_the_run(self) -> None:
        """Finds out whether it is going. Call it before `read`, since a run may end between the two."""
        with contextlib.suppress(UsageError, RuntimeError, OSError):  # Its scheduler cannot be asked.
            self.going = self._ended or is_going(self.folder)

    def add(self, event: Event) -> None:
        """Takes in the next event. A damaged one is passed over."""
        if isinstance(event, events.RunStarted) and event.format != events.FORMAT:
            raise UsageError(f"The log in {self.folder} has a format that this release cannot read.")
        with contextlib.suppress(*MALFORMED):
            self._add(event)
            if self._listener:
                self._listener(event, self.timeline.incidents.counts.total())

    def _add(self, event: Event) -> None:
        before = self.timeline.latest
        if not self.timeline.add(event):
            return
        now = self.timeline.latest
        match event:
            case events.Commit():
                self.curves.add(self.timeline.pace.recent[-1])
                self._committed, self._phase, self._ended = now, "Training", False
                self.lanes.commit(now, event)
            case events.RunStarted():
                self._end("Starting", before)
                self._config, self._ended = event.config, False
            case events.RunEnded():
                self._end(event.word, now)
                self._ended = True
            case events.Evaluated(loss=float(loss)):
                self._held_out.append((now, event.step or self.timeline.step, loss))
            case events.Waiting():
                self._phase = "Waiting for replicas"
            case events.Requeued():
                self._phase, self._ended = "Waiting for machines", False
            case events.HealWait():
                self._phase = f"Waiting for replica {event.replica} to heal"
            case events.Fenced():
                self._phase = "Waiting for the controller"
        if (replica := events.replica_of(event)) is not None:
            self.lanes.add(now, replica, event)
        if line := wording.news(event):
            self._news.append((now, line))

    def _end(self, phase: str, now: float) -> None:
        self._phase = phase
        self.lanes.close(now)

    def overview(self) -> dict[str, Any]:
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
            "phase": NO_ENDING if self._cut_off else "Stalled" if stalled else self._phase,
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
        """All that the page shows between two times. Its size does not grow with the run's length."""
        overview = self.overview()
        return {
            **overview,
            **self.lanes.between(first, last, overview["end"]),
            **self.timeline.incidents.between(first, last, overview["end"], most, self._cut_off),
            "curves": self.curves.points(first, last),
            "held_out": list(self._held_out),
            "news": [each for each in self._news if first <= each[0] <= last][-500:],
        }
