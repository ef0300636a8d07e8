"""Decides whether a snapshot's copy may go on beside the next forward and backward passes."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any

from viceroy.ft._restore.state import RankState
from viceroy.ft.snapshots import Snapshots

_PLAIN_TRIALS = _VERIFIED_TRIALS = 2
_POLL_SECONDS = 0.002


class Copier:
    """A loop that changes its weights before its optimizer's step would tear a copy that overlaps that.

    So the first copies overlap nothing, and show whether the loop does. A later one counts only if torch
    has seen no change by the time that it is done, and the checksums are the same too: torch does not see a
    write through `.data`. Neither shows such a write that is undone during the copy, so the first overlapped
    copies are read again on the host. On a CPU an overlap would gain nothing.
    """

    def __init__(self, snapshots: Snapshots, state: RankState, on_progress: Callable[[], object]) -> None:
        self._snapshots, self._state, self._on_progress = snapshots, state, on_progress
        self.may_overlap = state.device.type != "cpu"
        self._trials = _PLAIN_TRIALS + _VERIFIED_TRIALS
        self._verified_step: int | None = None
        self._sums: list[int] | None = None
        self._checker: threading.Thread | None = None

    @property
    def verdict(self) -> tuple[bool, int]:
        """What the trials have shown so far. A restart of the same script need not repeat them."""
        return self.may_overlap, self._trials

    @verdict.setter
    def verdict(self, verdict: tuple[bool, int]) -> None:
        self.may_overlap, self._trials = verdict

    def take(self, step: int, *arguments: Any, **options: Any) -> None:
        """As `Snapshots.take`."""
        if self._verified_step is not None and self._verified_step == self._snapshots.last_step:
            self._trials -= 1
        self._verified_step = None
        if self.may_overlap and self._trials <= _VERIFIED_TRIALS:
            changes, verified = self._state.changes(), self._trials > 0
            self._verified_step = step if verified else None
            self._snapshots.take(
                step, *arguments, **options, confirmed=False, overlapped=True, verified=verified
            )
            self._checker = threading.Thread(target=self._check, args=[changes], name="snapshot", daemon=True)
            self._checker.start()
            return
        self._snapshots.take(step, *arguments, **options)
        self._snapshots.wait(self._on_progress)
        if self.may_overlap:
            self._sums = self._state.sums()

    def _check(self, changes: int) -> None:
        while self._snapshots.copying():  # Its `wait` would count this time as taken from training.
            time.sleep(_POLL_SECONDS)
        unchanged = self._state.changes() == changes and not self._snapshots.torn()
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
        if self._sums is not None:
            self.may_overlap, self._sums = self._sums == self._state.sums(), None
            self._trials -= 1
