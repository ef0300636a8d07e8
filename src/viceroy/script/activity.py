"""Tells a hang from long work, such as an evaluation or the saving of a large model."""

import sys
import threading
import time
import traceback
from collections.abc import Callable

_LONGEST_LOOK_SECONDS = 1.0
_LOOKS_PER_TIMEOUT = 16
_REPORTS_PER_TIMEOUT = 8


class ActivityProbe:
    """Reports now and then that the script moves: it has made progress, or its stack has changed.

    The supervisor takes the group to hang when no rank has done so for `timeout` seconds.
    """

    def __init__(self, timeout: float, report: Callable[[], object]) -> None:
        self._timeout, self._report = timeout, report
        self._script = threading.get_ident()
        self._progress = 0
        self._on = threading.Event()
        threading.Thread(target=self._run, name="activity", daemon=True).start()

    def on_progress(self) -> None:
        """From any thread."""
        self._progress += 1

    def switch(self, on: bool) -> None:
        """It looks only while it is on."""
        self._on.set() if on else self._on.clear()

    def _place(self) -> object:
        frames = traceback.walk_stack(sys._current_frames()[self._script])
        return self._progress, [(frame.f_code, frame.f_lasti) for frame, _ in frames]

    def _run(self) -> None:
        before, moved, due = None, False, 0.0
        while self._on.wait():
            time.sleep(min(_LONGEST_LOOK_SECONDS, self._timeout / _LOOKS_PER_TIMEOUT))
            place = self._place()
            moved, before = moved or place != before, place
            if moved and time.monotonic() >= due:
                moved, due = False, time.monotonic() + self._timeout / _REPORTS_PER_TIMEOUT
                self._report()
