"""The numbers that a run's events give a tracker."""

from typing import NamedTuple

from viceroy.runlog import events

TRAIN_LOSS, HELD_OUT_LOSS = "loss/train", "loss/held_out"


class Point(NamedTuple):
    """The values of one step, by name."""

    step: int
    time: float
    values: dict[str, float]


class Scalars:
    """Follows a log from its beginning."""

    def __init__(self) -> None:
        self._step = 0
        self._committed: float | None = None

    def of(self, event: events.Event, faults: int) -> Point | None:
        """Takes in the next event, and the number of faults so far."""
        time, step = event.time, self._step
        values: dict[str, float | None] = {}
        match event:
            case events.RunStarted():
                self._committed = None
            case events.Evaluated():
                values, step = {HELD_OUT_LOSS: event.loss}, event.step or step
            case events.Commit():
                values = {TRAIN_LOSS: event.loss, "replicas": len(event.replicas), "faults": faults}
                if self._committed is not None and time > self._committed:
                    values["tokens_per_second"] = event.tokens / (time - self._committed)
                self._step = step = event.step
                self._committed = time
        known = {name: value for name, value in values.items() if value is not None}
        return Point(step, time, known) if known else None
