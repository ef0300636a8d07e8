"""The lighthouse, with the checkpoints that its owner keeps."""

from __future__ import annotations

import os
import time
from pathlib import Path

from viceroy import _core
from viceroy.ft.seat import Network, Seat
from viceroy.ft.shelf import Event, Shelf

_TERMS_BEGAN = 1_735_689_600


def term_by_clock() -> int:
    """A term that rises with the time, so that a restart needs no stored state."""
    return max(0, int(time.time()) - _TERMS_BEGAN)


class Lighthouse:
    """Decides membership, deals the work and commits steps, on a native thread.

    To replace one that has died, give the same `address`, a higher `term`, and as `last` the newest commit
    that was logged, or `{}`. With `checkpoints`, a job that loses every replica goes on from the newest
    one there; `resume` starts from it.

    One whose successor may get another address needs a `lease`, in seconds, and calls of `renew`. Unless it
    is known to be dead, the successor is given what may be left of that as `predecessor_lease`.
    """

    def __init__(
        self,
        job: str,
        replicas: int,
        *,
        min_replicas: int = 1,
        address: str = "",
        network: Network | None = None,
        term: int = 0,
        last: Event | None = None,
        checkpoints: str | os.PathLike[str] | None = None,
        checkpoint_every: int = 0,
        keep_checkpoints: int = 3,
        resume: bool = False,
        start_grace: float = 20.0,
        absence_timeout: float = 1.0,
        silence_timeout: float = 10.0,
        step_timeout: float = 600.0,
        lease: float = 0.0,
        predecessor_lease: float = 0.0,
    ) -> None:
        if address.startswith("tcp://") and not network:
            raise ValueError("a lighthouse at a tcp:// address needs a Network")
        self._job, self._network = job, network
        self._shelf = Shelf(Path(checkpoints).absolute(), keep_checkpoints) if checkpoints else None
        self._events: list[Event] = []
        self._stopping = False
        origin = self._newest() if resume else None
        if resume and not origin:
            raise ValueError(f"there is no whole checkpoint to resume from in {checkpoints}")
        if self._shelf and not resume and last is None:
            self._shelf.start_anew()
        self._native = _core.Lighthouse(
            job=job,
            term=term,
            replicas=replicas,
            min_replicas=min_replicas,
            start_grace=start_grace,
            absence_timeout=absence_timeout,
            silence_timeout=silence_timeout,
            step_timeout=step_timeout,
            drafts=str(self._shelf.drafts) if self._shelf else "",
            checkpoint_every=checkpoint_every,
            last=None if origin else last,
            address=address,
            credentials=network.credentials if network else None,
            origin=origin,
            lease=lease,
            predecessor_lease=predecessor_lease,
        )
        self.address = self._native.address

    def seat(self, replica: int, incarnation: int = 0, rank: int = 0, ranks: int = 1) -> Seat:
        """What that rank passes to `Job` to join this lighthouse."""
        return Seat(self.address, self._job, replica, incarnation, rank, ranks, self._network)

    def take_events(self, timeout: float) -> list[Event]:
        """Waits for events and takes them all. Checkpoints are published and restored within this call."""
        for event in self._native.take_events(0.0 if self._events else timeout):
            if event["event"] == "saved":
                assert self._shelf
                event = self._shelf.publish(event["step"], event["draft"], event["error"])
            elif event["event"] == "lost" and self._stopping:
                event["event"] = "stopped"
            elif event["event"] == "lost":
                origin = self._newest()
                if self._shelf:
                    self._native.restore(origin)
                event["checkpoint"] = origin and origin[1]
            self._events.append(event)
        events, self._events = self._events, []
        return events

    def _newest(self) -> tuple[Event, str] | None:
        return self._shelf.newest(self._events.append) if self._shelf else None

    def logged(self, round: int, epoch: int = 2**64 - 1) -> None:
        """Members keep records until this is said of them. Training pauses at 65,536 unlogged ones.

        Give that commit's `epoch` if the job may have rolled back since the event was taken.
        """
        self._native.logged(round, epoch)

    def renew(self, as_of: float, heard: bool) -> None:
        """No successor had been started at that `time.monotonic()`.

        With `heard`, the word comes from whoever would start one, who has the events up to then.
        """
        self._native.renew(as_of, heard)

    def declare_dead(self, replica: int, incarnation: int) -> None:
        """That incarnation and all before it."""
        self._native.declare_dead(replica, incarnation)

    def scale(self, replicas: int) -> None:
        """How many are given work from now on. Any more stand by."""
        self._native.scale(replicas)

    def release(self, replica: int) -> None:
        """It leaves at the next commit."""
        self._native.release(replica)

    def stop(self) -> None:
        """All leave at the next commit, and one writes a checkpoint. Then comes the event `stopped`."""
        self._stopping = True
        self._native.release(None)
