"""What `viceroy run --nproc-per-node` tells the script's `Protection`. It imports no torch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from viceroy.ft.logs import Logs
    from viceroy.ft.seat import Seat
    from viceroy.ft.snapshot_files import SnapshotHost

GAVE_UP = "viceroy/gave-up/"
"""Begins the remembered key of a training whose state has turned out not to be restorable."""


@dataclass
class Group:
    """One rank of a group that is restarted as a whole. Its events go to `launcher.on_event`."""

    seat: Seat
    snapshots: SnapshotHost | None
    store: tuple[str, int]
    """The address of torch's store."""
    checkpoints: str
    checkpoint_every: int | str
    keep_checkpoints: int
    remembered: dict[str, Any]
    """What has been given to `remember` in this run. Each key begins with its rank."""
    earlier_keys: frozenset[str]
    """Those that were there when this process began, which all ranks see alike."""
    protected: bool
    """Whether a stop should wait for a checkpoint. It is true from the start if the last process was."""
    stop_wanted: bool = False
    counts_on_a_point: bool = False
    on_step: Callable[[], object] = lambda: None
    on_progress: Callable[[], object] = lambda: None
    """For long work that a look at the stack would take for a hang."""
    watch: Callable[[bool], object] = lambda on: None
    """Begins or ends the search for hangs."""
    trainings: int = 0
    """How many the script has begun in this process."""
    steps_before: int = 0
    """Those of the trainings that have ended. The log's steps count on from there."""
    protection: Any = None
    """That of the newest training."""
    logs: Logs | None = None
    """The script's own, once it has begun."""
    told: bool = False
    """Whether the run has said that the script is protected, or that it is not."""
