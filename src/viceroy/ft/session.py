"""Asks the native member what to do, and does all that does not concern the training loop."""

from __future__ import annotations

from typing import Any

import torch

from viceroy import _core
from viceroy.ft.saver import PERIODIC, Saver
from viceroy.ft.seat import Seat, launcher
from viceroy.ft.state import State
from viceroy.ft.tensors import stream_of, sum_over_ranks
from viceroy.ft.work import Tally


class Missed:
    """A commit whose gradient this replica could not read. Its tensors must stay as they are."""


Action = _core.Batch | _core.Seal | _core.Discard | _core.Apply | Missed | _core.Finished

_Request = (
    _core.Batch
    | _core.Seal
    | _core.Discard
    | _core.Apply
    | _core.Load
    | _core.Restore
    | _core.Offer
    | _core.Save
    | _core.Finished
)
_SIGNAL_CHECK_SECONDS = 0.2


def _committed_samples(commit: dict[str, Any]) -> int:
    ledger = commit.get("ledger")
    return int(ledger[0][1]) if ledger and ledger[0][0] == 0 else 0


class Session:
    def __init__(
        self, seat: Seat, member: _core.Member, state: State, saver: Saver, tally: Tally, device: torch.device
    ) -> None:
        self.seat = seat
        self.member = member
        self.tally = tally
        self.device = device
        self.commit: dict[str, Any] = {}
        """The last one that was applied."""
        self._held: dict[str, Any] = {}  # The last one that it held as a member. A healer may go back to it.
        self._promised = 0
        self._state = state
        self._snapshot = state.snapshot()
        self._save_due = False
        self.saver = saver
        self._room_checked = bool(seat.replica or seat.incarnation)

    def next(self) -> Action:
        stream = stream_of(self.device)
        while True:
            match action := self._ask(stream):
                case None:
                    continue
                case _core.Load():
                    self._load(action.snapshot)
                    self.commit = self.member.applied()
                    if _committed_samples(self.commit) < self._promised:
                        raise _core.Excluded("the job has gone back to samples that this rank has let go")
                    continue
                case _core.Restore():
                    from viceroy.ft import checkpoint

                    tensors = self._state.named_tensors()
                    self._restore(checkpoint.load(action.checkpoint, tensors, self.member.report_progress))
                    continue
                case _core.Offer():
                    self._offer(stream)
                    continue
                case _core.Save():
                    self.saver.save(self._snapshot, action.serial)
                    continue
                case _core.Apply() if action.replay and not self._all_can_replay(action):
                    return Missed()
                case _core.Apply():
                    self.commit, self._save_due = self.member.applied(), action.save
                    self.tally.batches.clear()
                case _core.Discard() if self.tally.batches:
                    self.roll_back()
                case _ if not self.commit:
                    self.commit = self.member.applied()
            if not isinstance(action, _core.Discard) and not getattr(action, "replay", False):
                self._held = self.commit
            return action

    def _ask(self, stream: int) -> _Request | None:
        try:
            return self.member.next(stream, _SIGNAL_CHECK_SECONDS)
        except _core.Excluded:
            if self.saver.writes_alone():
                self.saver.wait()
            raise

    def committed_samples(self) -> int:
        self._promised = max(self._promised, _committed_samples(self._held))
        return self._promised

    def _all_can_replay(self, apply: _core.Apply) -> bool:
        """One rank's missing gradient would spoil the others' updates too, through the clipping norm."""
        partial, missed = sum_over_ranks([not apply.whole, not apply.fetched], self.seat.ranks, self.device)
        self.member.agree(whole=not partial, fetched=not missed)
        return not missed

    def _load(self, snapshot: bytes) -> None:
        self._snapshot = snapshot
        self._state.load(snapshot)

    def _restore(self, snapshot: bytes) -> None:
        for event in self._state.restore(snapshot):
            if self.seat.rank == 0:
                launcher.on_event(event | {"replica": self.seat.replica})
        self._snapshot = self._state.snapshot()  # A discarded step must not undo a changed setting.

    def _offer(self, stream: int) -> None:
        self._snapshot = self._state.snapshot()
        self.member.offer(self._snapshot, stream)
        self.member.offer_local(stream)
        if self._save_due:
            self._save_due = False
            self.saver.save(self._snapshot, PERIODIC)
        if not self._room_checked:
            self._room_checked = True
            self.saver.check_room()

    def roll_back(self) -> None:
        """Buffers, the schedule and the counters become those of the last commit."""
        self.tally.batches.clear()
        self._state.load(self._snapshot)

    def seal(self, finite: bool, weight: float = 0.0) -> None:
        self.member.seal(self.tally.loss_sum(), self.tally.tokens(), weight, finite, stream_of(self.device))

    def holds_unsaved_steps(self) -> bool:
        """From any thread."""
        return self.saver.writes_alone() or bool((commit := self.member.held()) and self.saver.lacks(commit))
