"""Decides whether a snapshot's copy may go on beside the next forward and backward passes."""

from __future__ import annotations

import collections
import threading
import time
from collections.abc import Callable
from typing import Any

from viceroy.ft._restore import checksums
from viceroy.ft._restore.state import RankState
from viceroy.ft.snapshots import Snapshots

_TRIALS = 2
_POLL_SECONDS = 0.002


class Copier:
    """A loop that changes its weights before its optimizer's step would tear a copy that overlaps that.

    So the first copies overlap nothing, and show whether the loop does. A later one counts only if torch
    has seen no change by the time that it is done. If it has the script's own tensors, which any step may
    write to in any way, their checksums must be the same too. On a CPU an overlap would gain nothing.
    """

    def __init__(self, snapshots: Snapshots, state: RankState, on_progress: Callable[[], object]) -> None:
        self._snapshots, self._state, self._on_progress = snapshots, state, on_progress
        self.may_overlap = state.device.type != "cpu"
        self._trials = _TRIALS
        self._sums: list[int] | None = None
        self._checker: threading.Thread | None = None
        self._before: tuple[int, list[int]] | None = None  # A copy that has the script's own tensors.
        self._seconds = collections.deque([0.0], 3)

    @property
    def verdict(self) -> tuple[bool, int]:
        """What the trials have shown so far. A restart of the same script need not repeat them."""
        return self.may_overlap, self._trials

    @verdict.setter
    def verdict(self, verdict: tuple[bool, int]) -> None:
        self.may_overlap, self._trials = verdict

    @property
    def cost(self) -> float:
        """The seconds that the checksums add to a snapshot."""
        return 2 * min(self._seconds) if self.may_overlap and self._state.loose else 0.0

    def _marks(self) -> tuple[int, list[int]]:
        checksums.wait_for(self._state.loose)
        began = time.monotonic()
        marks = self._state.changes(), checksums.of(self._state.loose)
        self._seconds.append(time.monotonic() - began)
        return marks

    def take(self, *arguments: Any, **options: Any) -> None:
        """As `Snapshots.take`."""
        if self.may_overlap and not self._trials and self._state.loose:
            self._before = self._marks()
            self._snapshots.take(*arguments, **options, confirmed=False)
            return
        if self.may_overlap and not self._trials:
            changes = self._state.changes()
            self._snapshots.take(*arguments, **options, confirmed=False)
            self._checker = threading.Thread(target=self._check, args=[changes], name="snapshot", daemon=True)
            self._checker.start()
            return
        self._snapshots.take(*arguments, **options)
        self._snapshots.wait(self._on_progress)
        if self.may_overlap:
            self._sums = self._state.sums()

    def _check(self, changes: int) -> None:
        while self._snapshots.copying():  # Its `wait` would count this time as taken from training.
            time.sleep(_POLL_SECONDS)
        self._settle(self._state.changes() == changes)

    def _settle(self, unchanged: bool) -> None:
        if not unchanged:
            self.may_overlap = False
            self._snapshots.distrust()
        self._snapshots.confirm(unchanged)

    def wait(self) -> None:
        """Returns when the tensors may change."""
        if checker := self._checker:
            self._snapshots.wait(self._on_progress)
            checker.join()
            self._checker = None
        if before := self._before:
            self._before, unchanged = None, False
            try:
                self._snapshots.wait(self._on_progress)
                unchanged = self._marks() == before
            finally:  # Or else the snapshots would wait for the verdict without end.
                self._settle(unchanged)
        if self._sums is not None:
            self.may_overlap, self._sums = self._sums == self._state.sums(), None
            self._trials -= 1
