"""The end of a job. The script goes on past its loop only with the job's last state, however late it came."""

from __future__ import annotations

import contextlib
import time

import torch.distributed as dist

from viceroy import _core
from viceroy.ft._step.session import Missed, Session
from viceroy.ft.seat import Stopped, launcher, refuse
from viceroy.storage import checkpoint_store
from viceroy.storage.locations import retried

_WRITER_SECONDS = 3600.0


class Result:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.step: int | None = None
        """The job's last, once this rank is known to have its state."""
        self._at_exit: list[int] | None = None  # The digests with which the script has left its loop early.
        self._may_save = False

    def take(self, ending: _core.Finished) -> None:
        """Takes the job's result as the loop ends. Raises unless this rank has it afterwards."""
        session = self._session
        session.saver.wait()
        if ending.error:
            refuse(ending.error)
        if ending.holds_state:
            return self._announce(session.member.applied()["step"], None)
        if (last_step := ending.last_step) is None:
            raise Stopped(ending.released)
        staging_dir = session.member.staging_dir()
        session.member.close(leave=True)
        self._load(staging_dir, last_step)

    def _load(self, staging_dir: str, last_step: int) -> None:
        session, path = self._session, None
        if staging_dir:
            store, deadline = (
                checkpoint_store.CheckpointStore.around(staging_dir),
                time.monotonic() + _WRITER_SECONDS,
            )
            while True:
                writing = retried(lambda: store.is_written_alone(session.start + 1))
                path = retried(lambda: store.result_of(session.start, last_step))
                if path or not writing or time.monotonic() > deadline:
                    break
        if not path:
            cause = (
                f"Replica {session.seat.replica} came back after its job had ended, and neither a replica "
                "nor a checkpoint has that job's last state, so the rest of its script cannot run. Leave "
                "checkpoints on. To stop early, leave the loop after the update, inside `with ft.Job(...)`."
            )
            if launcher.seat and launcher.runs_script:
                launcher.on_event({"event": "fatal", "cause": cause})
            raise Stopped(False, cause)
        session.commit = checkpoint_store.verify(path)
        session.state.on_change = lambda blank: None
        session.state.restore(str(path))
        if session.state.outer:
            session.state.outer.reset_inner()
        self._announce(session.commit["step"], None)

    def _announce(self, step: int, digests: list[int] | None) -> None:
        session, self.step = self._session, step
        if launcher.seat and launcher.runs_script:
            named = list(zip(session.state.names(), digests, strict=True)) if digests else []
            seat = session.seat
            launcher.on_event(
                {
                    "event": "job_ended",
                    "replica": seat.replica,
                    "rank": seat.rank,
                    "step": step,
                    "digests": named,
                }
            )

    def leave_loop(self, stepped: bool) -> None:
        """The script has left the loop by `break` or an exception. With `stepped`, it had run the update."""
        session = self._session
        session.member.set_outside(True)
        if not session.whole:
            self._wait_for_state()
        if session.whole and self.step is None:
            self._may_save = stepped or not session.updated
            session.take_snapshot()
            self._at_exit = session.digests()

    def _wait_for_state(self) -> None:
        """The script has left its loop in mid-heal. If the others have left too, this takes their result."""
        with contextlib.suppress(_core.Excluded, Stopped):
            while isinstance(action := self._session.next(), _core.Discard | Missed):
                pass
            self.take(action) if isinstance(action, _core.Finished) else self._session.put_back(action)
            self._session.whole &= not isinstance(action, _core.Apply)

    def enter_loop(self) -> None:
        self._at_exit = None
        self._session.member.set_outside(False)

    def conclude(self) -> bool:
        """Ends a job whose loop the script has left early. False if this rank had only part of the state."""
        session = self._session
        if self.step is not None:
            return True
        if self._at_exit is None:
            return False
        unchanged = self._may_save and self._at_exit == session.digests()
        if (
            unchanged
            and session.member.wants_last_save()
            and (session.seat.ranks == 1 or dist.is_initialized())
        ):
            session.save_alone()
        self._announce(session.member.applied()["step"], self._at_exit)
        return True
