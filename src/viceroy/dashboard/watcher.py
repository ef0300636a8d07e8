"""Follows a run for any number of browsers, who together cost the job no more than one."""

import contextlib
import threading
import time
from pathlib import Path
from typing import Any

from viceroy._base.usage import UsageError
from viceroy.dashboard.history import History, Listener
from viceroy.inspection import Inspector, Unavailable
from viceroy.runlog.reader import Reader

_POLL_SECONDS = 0.5
_LOOK_SECONDS = 3.0  # It may cost a query of the scheduler.
_BATCH = 5000  # Events, after which the lock is released for a request.
_TREE_SECONDS = 1.5
_SECONDS_A_NODE = 0.002  # A large tree is looked at less often.


class Watcher:
    """Keeps one History and one tree of procs, which all requests share."""

    def __init__(self, folder: Path, listener: Listener | None = None) -> None:
        self.inspector = Inspector(folder)
        self._folder, self._listener = folder, listener
        self._history, self._identity = History(folder, listener), b""
        self._lock, self._tree_lock = threading.Lock(), threading.Lock()
        self._trouble: str | None = None
        self._behind = True
        self._tree: list[dict[str, Any]] | Unavailable = []
        self._tree_due = 0.0

    def follow(self) -> None:
        """Never returns."""
        asked = -_LOOK_SECONDS
        while True:
            if not self._behind and time.monotonic() - asked > _LOOK_SECONDS:
                self._history.look_for_the_run()
                asked = time.monotonic()
            with self._lock:
                self._read()
            time.sleep(0.001 if self._behind else _POLL_SECONDS)

    def _read(self) -> None:
        # The first bytes hold the time of the start, so they change if the folder is used for a new run.
        with contextlib.suppress(OSError):
            if identity := Reader(self._folder).raw(0, 64):
                if not identity.startswith(self._identity):
                    self._history, self._trouble = History(self._folder, self._listener), None
                self._identity = identity
        try:
            self._behind = self._history.read(_BATCH) == _BATCH
        except UsageError as error:
            self._trouble, self._behind = str(error), False

    def view(self, first: float, last: float) -> dict[str, Any]:
        """What the page shows between two times."""
        with self._lock:
            return self._history.view(first, last) | {"reading": self._behind, "trouble": self._trouble}

    def overview(self) -> dict[str, Any]:
        """Where the run is now."""
        with self._lock:
            return self._history.overview()

    def tree(self) -> list[dict[str, Any]]:
        """The run's procs and actors. Raises Unavailable if its controller cannot be asked."""
        with self._tree_lock:
            if time.monotonic() >= self._tree_due:
                try:
                    self._tree = self.inspector.tree()
                except Unavailable as error:
                    self._tree = error
                nodes = 0 if isinstance(self._tree, Unavailable) else len(self._tree)
                self._tree_due = time.monotonic() + max(_TREE_SECONDS, nodes * _SECONDS_A_NODE)
            if isinstance(self._tree, Unavailable):
                raise Unavailable(str(self._tree))
            return self._tree
