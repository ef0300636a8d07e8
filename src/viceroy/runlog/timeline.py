"""A run's faults and what they cost, worked out from its events in bounded memory."""

import math
import statistics
from collections import deque

from viceroy.runlog import events
from viceroy.runlog.incidents import Incidents

# The columns of a row of `Pace`. All but the first two are running totals, so any stretch
# is the difference of two rows.
TIME, STEP, COMMITS, LOSS, LOSSES, TOKENS, MEMBERS, CLOCK, GOOD = range(9)
WIDTH = 9
RATE_COMMITS = 8  # The fewest over which a rate is taken.
_STALL = 2.0  # Usual steps. The rest of a longer gap is lost time.


class Pace:
    """Running totals of the commits, from which throughput and goodput follow."""

    def __init__(self) -> None:
        self.recent = deque([[0.0] * WIDTH], maxlen=4 * RATE_COMMITS)
        self._gaps: deque[float] = deque(maxlen=31)
        self._running = False
        self._highest = 0.0
        self.usual_seconds = 0.0
        """The median gap between recent commits."""

    def pause(self) -> None:
        """The time until the next commit does not count."""
        self._running = False

    def add(self, time: float, commit: events.Commit, wanted: int) -> None:
        """Takes in a commit, made when the run should have had `wanted` replicas."""
        step, members, loss = float(commit.step), len(commit.replicas), commit.loss
        last, count = self.recent[-1], commit.stands_for or 1
        gap = max(0.0, time - last[TIME]) if self._running else 0.0
        if self._running:
            self._gaps.append(gap / count)
            if len(self._gaps) < 31 or last[COMMITS] % 16 == 0 or count > 1:
                self.usual_seconds = statistics.median(self._gaps)
        advanced = step > self._highest and not commit.skipped
        if count == 1:
            good = min(gap, _STALL * self.usual_seconds)
        else:  # Some of those steps may have been done before.
            good = gap * min(1, (step - self._highest) / max(1, step - last[STEP]))
        self.recent.append(
            [
                max(time, last[TIME]),
                step,
                last[COMMITS] + count,
                last[LOSS] + (loss or 0.0),
                last[LOSSES] + (loss is not None),
                last[TOKENS] + commit.tokens * self._running,
                last[MEMBERS] + members * count,
                last[CLOCK] + gap,
                last[GOOD] + advanced * good * min(1, members / max(1, wanted)),
            ]
        )
        self._running, self._highest = True, max(self._highest, step)

    def totals(self) -> dict[str, float | None]:
        """The tokens so far, the recent throughput, the goodput and the seconds lost."""
        last, recent = self.recent[-1], self.recent[0]
        lately = last[CLOCK] - recent[CLOCK]
        return {
            "tokens": last[TOKENS],
            "throughput": (last[TOKENS] - recent[TOKENS]) / lately if lately else None,
            "goodput": last[GOOD] / last[CLOCK] if last[CLOCK] else None,
            "seconds_lost": last[CLOCK] - last[GOOD],
        }


class Timeline:
    """Over all of the run's launches. Times are in seconds from the first event."""

    def __init__(self) -> None:
        self.pace, self.incidents = Pace(), Incidents()
        self.start: float | None = None
        self.latest = 0.0
        self.wanted = self.step = self.redone = 0
        self.loss: float | None = None

    def add(self, event: events.Event) -> bool:
        """Takes in the next event, and returns whether it could be used."""
        loss = getattr(event, "loss", None)
        if isinstance(event, events.Unknown) or not math.isfinite(event.time + (loss or 0)):
            return False
        if self.start is None:
            self.start = event.time
        before = self.latest
        now = self.latest = max(before, round(event.time - self.start, 4))
        match event:
            case events.Commit():
                self.pace.add(now, event, self.wanted)
                self.step, self.loss = event.step, event.loss
                if self.incidents.open:
                    self.incidents.commit(now, event.replicas)
                return True
            case events.RunStarted():
                self._pause(before)
                self.wanted = int(event.config["replicas"])
            case events.Scaled():
                self.wanted = event.replicas
            case events.Restored():
                self.redone += max(0, self.step - event.step)
                self.step = event.step
        self.incidents.add(now, self.step, event)
        if isinstance(event, events.RunEnded):
            self._pause(now)
        return True

    def _pause(self, now: float) -> None:
        self.pace.pause()
        self.incidents.close_all(now)
