"""Asks the native member what to do, and does all that does not concern the training loop."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from viceroy import _core
from viceroy._base.tensors import stream_of, sum_over_ranks
from viceroy.ft._state.saver import ALONE, PERIODIC, Saver
from viceroy.ft._state.state import State
from viceroy.ft._step.restore_points import RestorePoints
from viceroy.ft._step.work import StepStats
from viceroy.ft.seat import Seat, launcher, refuse


class Missed:
    """A commit whose gradient this replica could not read, or a peer's snapshot that has come in mid-step.
    Either way its tensors must stay as they are."""


_Work = _core.Batch | _core.TakeFingerprint | _core.FinishWork | _core.Discard | _core.Apply | _core.Resize
Action = _Work | Missed | _core.Finished
_Loading = _core.Load | _core.Restore | _core.SnapshotQuery
_Request = _Work | _Loading | _core.Offer | _core.Audit | _core.Save | _core.Finished
_SIGNAL_CHECK_SECONDS = 0.2


def _committed_samples(commit: dict[str, Any]) -> int:
    ledger = commit.get("ledger")
    return int(ledger[0][1]) if ledger and ledger[0][0] == 0 else 0


class Session:
    """The job's steps are those after `start`, up to `end`. With `shares_buffers` none may change shape."""

    def __init__(
        self,
        seat: Seat,
        member: _core.Member,
        state: State,
        saver: Saver,
        points: RestorePoints | None,
        stats: StepStats,
        device: torch.device,
        start: int,
        end: int,
        shares_buffers: bool,
    ) -> None:
        self.seat, self.member, self.state, self.saver = seat, member, state, saver
        self.points, self.stats, self.device = points, stats, device
        self.start, self.end, self._shares_buffers = start, end, shares_buffers
        self.commit: dict[str, Any] = {}
        """The last one that was applied."""
        self.on_commit: Callable[[], object] = lambda: None
        self.whole = False
        """Whether all the state is that of the commit, once the loop has run its update."""
        self.updated = True
        """The loop may have changed the state since the last snapshot."""
        self._held: dict[str, Any] = {}  # The last one that it held as a member. A healer may go back to it.
        self._promised = self._version = 0
        self._snapshot = b""
        self._mark: bytes | None = None  # From before the micro-batches, until they end.
        self._before_cut: list[int] | None = None
        self._returned: Action | None = None
        self._save_due = False
        self._save_offered = (
            False  # It waits for the next action, which may bring a snapshot to write it from.
        )
        self._room_checked = bool(seat.replica or seat.incarnation)
        state.on_change = lambda blank: member.replace(state.pieces(), blank)

    def put_back(self, action: Action) -> None:
        self._returned = action

    def next(self) -> Action:
        if self._returned:
            returned, self._returned = self._returned, None
            return returned
        stream = stream_of(self.device)
        while True:
            action = self._ask(stream)
            if self.points:
                self._tend_snapshots(self.points, action)
            match action:
                case None:
                    continue
                case _core.Load():
                    self._load(action.snapshot)
                    if self._mark is not None:  # It has undone what the loop did before the micro-batches.
                        return Missed()
                    continue
                case _core.Restore():
                    self.restore(action.checkpoint)
                    continue
                case _core.SnapshotQuery():
                    self._answer(action)
                    continue
                case _core.Offer():
                    self._offer(stream)
                    continue
                case _core.Audit():
                    self.member.answer(action, self._touched(), stream)
                    continue
                case _core.Save():
                    self.saver.save(self._snapshot, action.serial)
                    continue
                case _core.Apply() if action.replay and not self._all_can_replay(action):
                    return Missed()
                case _core.Apply():
                    if action.replay:
                        self.state.buffers.restore()
                    self.commit, self._save_due = self.member.applied(), action.save
                    self.updated, self._mark = True, None
                    self.on_commit()
                    self.stats.batches.clear()
                case _core.Discard() if self.stats.batches:
                    self.stats.batches.clear()
                    self.roll_back() if self._mark is None else self.state.return_to(self._mark)
                case _ if not self.commit:
                    self.commit = self.member.applied()
            if isinstance(action, _core.Batch | _core.FinishWork | _core.Apply) and not getattr(
                action, "replay", False
            ):
                self._held = self.commit
            return action

    def _tend_snapshots(self, points: RestorePoints, action: _Request | None) -> None:
        """A copy overlaps the micro-batches, and must end before anything changes the state."""
        began, held = time.monotonic(), None
        save, self._save_offered = self._save_offered, False
        if isinstance(action, _core.Batch):
            held = points.begin_batch(self._snapshot, self._mark is None, hold=save and self.saver.is_idle())
        elif isinstance(action, _core.Apply | _Loading | _core.Finished):
            points.wait()
        if isinstance(action, _core.Apply):
            points.applied(action.replay)
        elif save:
            self.saver.save(self._snapshot, PERIODIC, held=held, cost=time.monotonic() - began)

    def before_change(self) -> None:
        """Before the script may change the state at another time than after a commit."""
        if self.points:
            self.points.wait()

    def _answer(self, query: _core.SnapshotQuery) -> None:
        if self.points:
            self.points.restore(query)
        else:
            self.member.answer_snapshot_query({}, False, "it takes no snapshots", b"")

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

    def digests(self) -> list[int]:
        return self.member.digests(stream_of(self.device))

    def _all_can_replay(self, apply: _core.Apply) -> bool:
        """Whether every rank has the gradient.

        One that lacked it would make the others' updates wrong too, through the clipping norm.
        """
        partial, missed = sum_over_ranks([not apply.whole, not apply.fetched], self.seat.ranks, self.device)
        self.member.agree(whole=not partial, fetched=not missed)
        self.whole = not partial and not missed
        return not missed

    def _load(self, snapshot: bytes) -> None:
        self.whole &= self.updated  # Otherwise its state is in doubt.
        if self.updated:
            self.state.settle()
        self._snapshot, self.updated = snapshot, False
        self.state.load(snapshot)
        self.commit = self.member.applied()
        if _committed_samples(self.commit) < self._promised:
            raise _core.Excluded("the job has gone back to samples that this rank has let go")

    def restore(self, checkpoint: str) -> None:
        for event in self.state.restore(checkpoint, self.member.report_progress):
            if self.seat.rank == 0:
                launcher.on_event(event | {"replica": self.seat.replica})
        self.updated = True

    def take_snapshot(self) -> None:
        """Takes a snapshot, unless the last still holds. The loop may have begun the next step since."""
        if not self.updated:
            return
        if self.state.outer:
            self.member.withdraw_local()
        self._snapshot, self.updated = self.state.snapshot(), False

    def _touched(self) -> bool:
        """Whether the script has changed the state in place since the last look."""
        before, self._version = self._version, self.state.version() if launcher.runs_script else 0
        return before != self._version

    def _offer(self, stream: int) -> None:
        if not self.updated:
            self.state.buffers.restore()  # A heal fills only the committed copies.
        self.take_snapshot()
        self.whole = True
        self._touched()
        self.member.offer(self._snapshot, stream)
        self.member.offer_local(stream)
        save, self._save_due = self._save_due, False
        if self.points:
            self.points.offered()
            self._save_offered = save
        elif save:
            self.saver.save(self._snapshot, PERIODIC)
        if not self._room_checked and self.commit.get("step", 0) > self.start:  # The optimizer has its state.
            self._room_checked = True
            self.saver.check_room()

    def save_alone(self) -> None:
        """Writes a checkpoint that no lighthouse has asked for, and returns when it is written."""
        self.saver.wait()
        self.saver.save(self._snapshot, ALONE, offered=False)
        self.saver.wait()
        if launcher.seat and self.saver.outcome_alone:
            launcher.on_event(self.saver.outcome_alone)

    def begin_micro_batches(self, replay: bool) -> None:
        """A discard goes back to here, since the loop will not repeat what it has done in the step so far."""
        mark = self.state.mark()
        self._mark = None if replay else mark

    def cut_short(self) -> None:
        """The loop is about to run an update that must leave no trace."""
        self._mark, self._before_cut = None, self.digests()

    def end_step(self) -> None:
        self._mark = None
        if (before := self._before_cut) is None:
            return
        self._before_cut = None
        self.stats.batches.clear()
        self.roll_back()
        if self.digests() != before:  # As an average of the weights would.
            self.whole = False
            self.member.invalidate_state()

    def roll_back(self) -> None:
        """All but the tensors that are read in place become those of the last commit."""
        self.state.load(self._snapshot)
        self.state.buffers.restore()

    def finish_work(self, finite: bool, weight: float = 0.0, wanted: Sequence[int] = ()) -> None:
        if self._shares_buffers and (name := self.state.buffers.reshaped()):
            refuse(
                f"The buffer {name} has changed its shape or its type, so replicas cannot share it. Run one "
                "forward pass before the job is made, or register it with persistent=False if it is a cache."
            )
        stats = self.stats
        loss_sum, unscored = stats.score(finite)
        finite = finite or (not self.state.outer and stats.may_overflow())
        self.member.finish_work(
            loss_sum,
            stats.tokens(),
            unscored,
            weight,
            finite,
            wanted,
            self._touched(),
            stream_of(self.device),
        )
        if self.points:
            self.points.voted()

    def holds_unsaved_steps(self) -> bool:
        """Whether this rank has committed steps that no checkpoint has. Any thread may ask."""
        return self.saver.writes_alone() or bool((commit := self.member.held()) and self.saver.lacks(commit))
