"""Makes a job's commits into snapshots, and loads one when the lighthouse asks."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from viceroy import _core
from viceroy.ft._state import snapshot
from viceroy.ft._state.state import State
from viceroy.ft.seat import Seat, launcher
from viceroy.ft.snapshots import Held, Snapshots


class RestorePoints:
    """A point's step is the commit's round, and its branch is the commit's epoch.

    Its checksums are those that the member took right after its update. If other replicas had a part in the
    commit, the point counts only once the next commit has shown that their states agree. Its blob has the
    records that the log may lack, since the lighthouse and all ranks may die before it has them.

    With `replicated`, all ranks have the same state.
    """

    def __init__(
        self, snapshots: Snapshots, member: _core.Member, state: State, seat: Seat, replicated: bool
    ) -> None:
        self._snapshots, self._member, self._state = snapshots, member, state
        self._seat, self._replicated = seat, replicated
        self._offered: dict[str, Any] | None = None  # A commit that no micro-batch has followed yet.
        self._taken: tuple[int, int] | None = None
        self._restorable = False
        self._in_background = True

    def restore(self, query: _core.SnapshotQuery) -> None:
        commit: dict[str, Any] = {}
        backlog = b""

        def load(blob: bytes) -> list[Tensor]:
            nonlocal commit, backlog
            commit, backlog, rest = snapshot.decode(blob)
            self._state.load(rest)
            return self._state.tensors()

        try:
            restored = self._snapshots.restore(
                load, branches=query.history, on_progress=self._member.report_progress
            )
        except _core.SnapshotsInterrupted as error:
            raise _core.Excluded(f"its replica could not load a snapshot: {error}") from None
        if restored:
            self._state.buffers.restore()
        rebuilt = bool(restored and restored.tier == "parity")
        self._member.answer_snapshot_query(
            commit if restored else {}, rebuilt, self._snapshots.trouble, backlog
        )

    def offered(self) -> None:
        """The state is that of the applied commit. Between two offers it may have been healed."""
        self._snapshots.confirm(False)
        self._offered = self._member.applied()

    def begin_batch(self, rest: bytes, unchanged: bool, hold: bool) -> Held | None:
        """Takes a snapshot at a round's first micro-batch, which is a moment that all ranks share.

        `unchanged` says that the loop has not run since the offer. With `hold`, a checkpoint is due.
        """
        commit, self._offered = self._offered, None
        if not commit or self._taken == (taken := (commit["epoch"], commit["round"])):
            return None
        self._taken, snapshots = taken, self._snapshots
        due = snapshots.due(commit["round"])
        if self._restorable != (restorable := snapshots.last_step is not None):
            self._member.set_restorable(restorable)
            self._restorable = restorable
        # A rank may have missed the request for a checkpoint, so several ranks must meet in every round.
        if not due and not hold and self._seat.ranks == 1:
            return None
        arguments = (
            commit["round"],
            self._member.offered_tensors(self._replicated),
            snapshot.encode((commit, self._member.backlog(), rest)),
        )
        options: dict[str, Any] = {
            "branch": commit["epoch"],
            "able": unchanged,
            "confirmed": len(commit["replicas"]) <= 1,
            "alone": set(commit["replicas"]) <= {self._seat.replica},
        }
        if hold:
            return snapshots.take_and_hold(*arguments, **options, on_progress=self._member.report_progress)
        snapshots.take(*arguments, **options)
        if not self._in_background:
            self.wait()
        return None

    def voted(self) -> None:
        """A script that changes its state before the micro-batches would tear every copy that it overlaps."""
        if self._in_background and self._member.changed_in_step():
            self._snapshots.confirm(False)
            self._snapshots.distrust()
            self._in_background = not launcher.runs_script

    def applied(self, replay: bool) -> None:
        self._snapshots.confirm(not replay)

    def wait(self) -> None:
        """Before the state changes."""
        self._snapshots.wait(self._member.report_progress)

    def close(self) -> None:
        self._snapshots.close()
