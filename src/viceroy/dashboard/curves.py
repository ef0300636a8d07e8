"""Loss, throughput and goodput over time, in bounded memory."""

from array import array
from typing import Any

import numpy as np

from viceroy.runlog.timeline import (
    CLOCK,
    COMMITS,
    GOOD,
    LOSS,
    LOSSES,
    MEMBERS,
    RATE_COMMITS,
    STEP,
    TIME,
    TOKENS,
    WIDTH,
)

MOST_ROWS = 1 << 20
MOST_POINTS = 800


class Curves:
    """Rows of running totals. When there are too many, every second one is dropped."""

    def __init__(self) -> None:
        self._rows = array("d", [0.0] * WIDTH)
        self._stride = 1

    def add(self, row: list[float]) -> None:
        """The totals of `Pace` after a commit."""
        if row[COMMITS] % self._stride == 0:
            self._rows.extend(row)
        if len(self._rows) > MOST_ROWS * WIDTH:
            self._rows, self._stride = array("d", self._table()[::2].tobytes()), 2 * self._stride

    def _table(self) -> Any:
        return np.frombuffer(self._rows).reshape(-1, WIDTH)

    def points(self, first: float, last: float) -> dict[str, list[float | None]]:
        """Each point is the mean of the commits since the one before it."""
        table = self._table()
        low, high = np.searchsorted(table[:, TIME], [first, last]).tolist()
        low, high = max(low - 1, 1), min(high, len(table) - 1)
        stride = max(high - low, 0) // MOST_POINTS + 1
        ends = np.arange(high, low - 1, -stride)[::-1]
        rows = table[ends]
        near = rows - table[np.maximum(ends - stride, 0)]
        far = rows - table[np.maximum(ends - max(stride, RATE_COMMITS // self._stride), 0)]
        with np.errstate(all="ignore"):
            columns = {
                "time": rows[:, TIME],
                "step": rows[:, STEP],
                "loss": near[:, LOSS] / near[:, LOSSES],
                "replicas": near[:, MEMBERS] / near[:, COMMITS],
                "throughput": far[:, TOKENS] / far[:, CLOCK],
                "goodput": far[:, GOOD] / far[:, CLOCK],
            }
        return {
            name: np.where(np.isfinite(column), column.round(5), np.array(None)).tolist()
            for name, column in columns.items()
        }
