"""When checkpoints are due. No I/O and no clock."""

import math
import re
from dataclasses import dataclass

LONGEST_SECONDS = 600.0
_REST_PER_WRITE = 4  # Early in a run, the storage is still idle most of the time.
_FIRST_RETRY_SECONDS = 2.0
# So many retries in a row come soon, whatever they cost. A fault may have ended the attempt before.
_PROMPT_RETRIES = 3
_AFTER_RESUMING_SECONDS = 30.0
_UNITS = {"s": 1, "m": 60, "min": 60, "h": 3600}


@dataclass(frozen=True)
class Interval:
    """How often checkpoints are written. All its fields are false if that is only at a stop."""

    steps: int = 0
    seconds: float = 0.0
    auto: bool = False

    def __bool__(self) -> bool:
        return bool(self.steps or self.seconds or self.auto)

    @staticmethod
    def parse(value: int | str) -> "Interval":
        """Reads a number of steps, a time such as `10m`, `auto` or `off`. Raises ValueError otherwise."""
        text = str(value).strip().lower()
        if text in ("auto", "off"):
            return Interval(auto=text == "auto")
        if re.fullmatch(r"[0-9]{1,10}", text):
            return Interval(steps=int(text))
        found = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?(s|m|min|h)", text)
        if not found or not float(found[1]):
            raise ValueError(
                f"must be a number of steps, a time such as 30s, 10m or 2h, auto or off, not {value!r}"
            )
        return Interval(seconds=float(found[1]) * _UNITS[found[2]])


def shortest_pause(cost: float) -> float:
    """The pause that keeps checkpoints of this cost under 1% of the training time.

    Costs vary, so it aims at half of that where ten minutes allow.
    """
    return max(100 * cost, min(200 * cost, LONGEST_SECONDS))


class Cadence:
    """Decides when checkpoints by time are due.

    With `auto`, the first is of the first commit, and the pauses then double, up to ten minutes.
    """

    def __init__(self, interval: Interval, has_checkpoint: bool) -> None:
        self._interval = interval
        self._first = _AFTER_RESUMING_SECONDS * has_checkpoint if interval.auto else interval.seconds
        self._began: float | None = None
        self._asked: float | None = None
        self._due = -math.inf if interval.auto and not has_checkpoint else math.inf
        self._failures = 0

    def committed(self, now: float) -> None:
        """Notes a commit. The first one starts the clock."""
        if self._began is None:
            self._began = now
            if self._first:
                self._due = now + self._first

    def take_due(self, now: float) -> bool:
        """Whether to ask for a checkpoint now. After a yes, the next is due only once this one has ended."""
        if now < self._due:
            return False
        # Its outcome can be lost with a link.
        self._asked, self._due = now, now + max(LONGEST_SECONDS, self._interval.seconds)
        return True

    def ended(self, now: float, whole: bool, cost: float) -> None:
        """Notes that a checkpoint has been written or has failed.

        `cost` is the time that it took from training.
        """
        if self._asked is None or self._began is None:
            return
        asked = max(self._asked, self._began)
        pause = self._interval.seconds or min(
            LONGEST_SECONDS, max(now - self._began, _REST_PER_WRITE * (now - asked), _FIRST_RETRY_SECONDS)
        )
        self._failures = 0 if whole else self._failures + 1
        self._due = asked + pause
        if self._failures:
            self._due = now + min(pause, _FIRST_RETRY_SECONDS * 2 ** min(self._failures - 1, 16))
        if self._interval.auto and not 0 < self._failures <= _PROMPT_RETRIES:
            self._due = max(self._due, asked + shortest_pause(cost))
