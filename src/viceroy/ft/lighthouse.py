"""The lighthouse, with the checkpoints that its owner keeps."""

from __future__ import annotations

import collections
import errno
import os
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from viceroy import _core
from viceroy.ft.checked_steps import CheckedSteps
from viceroy.ft.seat import Network, Seat
from viceroy.storage.cadence import Cadence, Interval
from viceroy.storage.checkpoint_store import CheckpointStore, Event, describe
from viceroy.storage.locations import retried

_TERMS_BEGAN = 1_735_689_600
_MOST_PUBLISHING = 64
_NO_ROOM = os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT)


def term_by_clock() -> int:
    """A term that rises with the time, so that a restart needs no stored state."""
    return max(0, int(time.time()) - _TERMS_BEGAN)


class Lighthouse:
    """Decides membership, assigns the work and commits steps, on a native thread.

    To replace one that has died, give the same `address`, a higher `term`, and as `last` the newest commit
    that was logged, or `{}`. With `checkpoints`, a folder or an fsspec URL, a job that loses every replica
    goes on from the newest one there; `resume` starts from it. `checkpoint_every` is a number of steps, a
    time such as "10m", or "auto". With `checkpoint_last` the replicas' loops end only when the last step
    has a checkpoint too.

    One whose successor may get another address needs a `lease`, in seconds, and calls of `renew`. Unless it
    is known to be dead, the successor is given what may be left of that as `predecessor_lease`.

    `snapshots` is for a launcher that restarts failed replicas and holds their snapshots. A job that loses
    every replica then waits for them to come back. A successor accepts snapshots from before the epoch of
    `last` only if it has the `history`: for each epoch, its last round that no rollback has abandoned.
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
        checkpoint_every: int | str = 0,
        keep_checkpoints: int = 3,
        checkpoint_last: bool = False,
        resume: bool = False,
        start_grace: float = 20.0,
        absence_timeout: float = 1.0,
        silence_timeout: float = 10.0,
        step_timeout: float = 600.0,
        lease: float = 0.0,
        predecessor_lease: float = 0.0,
        snapshots: bool = False,
        history: Mapping[int, int] | None = None,
    ) -> None:
        if address.startswith("tcp://") and not network:
            raise ValueError("a lighthouse at a tcp:// address needs a Network")
        self._job, self._network = job, network
        try:
            interval = Interval.parse(checkpoint_every)
        except ValueError as error:
            raise ValueError(f"checkpoint_every {error}") from None
        self._store = CheckpointStore(checkpoints, keep_checkpoints) if checkpoints else None
        self._events: list[Event] = []
        self._going_back: collections.deque[Event] = collections.deque()
        self._stopping = False
        self._step_timeout = step_timeout
        self._cadence = Cadence(interval, has_checkpoint=resume or bool(last))
        # Slow or hung storage must not hold up the events.
        self._storage = ThreadPoolExecutor(1, "checkpoints")
        self._outcomes: collections.deque[Event] = collections.deque()
        self._publishing = 0
        origin = self._storage.submit(self._newest).result() if resume else None
        if resume and not origin:
            raise ValueError(f"there is no whole checkpoint to resume from in {checkpoints}")
        if self._store and not resume and last is None:
            self._storage.submit(retried, self._store.start_anew).result()
        self._checked = CheckedSteps((origin[0] if origin else last or {}).get("step", 0), replicas)
        self._keeps_older = keep_checkpoints > 1  # Whoever asks for only one is short of room.
        self._native = _core.Lighthouse(
            job=job,
            term=term,
            replicas=replicas,
            min_replicas=min_replicas,
            start_grace=start_grace,
            absence_timeout=absence_timeout,
            silence_timeout=silence_timeout,
            step_timeout=step_timeout,
            staging_dir=str(self._store.drafts) if self._store else "",
            checkpoint_every=interval.steps,
            saves_last=checkpoint_last,
            must_save=bool(interval) and not interval.auto,
            last=None if origin else last,
            address=address,
            credentials=network.credentials if network else None,
            origin=origin,
            lease=lease,
            predecessor_lease=predecessor_lease,
            snapshots=snapshots,
            history=sorted(history.items()) if history and last and not origin else [],
        )
        self.address = self._native.address
        self._ask_if_due()

    def seat(self, replica: int, incarnation: int = 0, rank: int = 0, ranks: int = 1) -> Seat:
        """What that rank passes to `Job` to join this lighthouse."""
        return Seat(self.address, self._job, replica, incarnation, rank, ranks, self._network)

    def take_events(self, timeout: float) -> list[Event]:
        """Waits for events and takes them all. Call it often: it also tends the checkpoints.

        Finding a checkpoint to go back to can take minutes, in which this process may die. So one call
        returns `going_back` at once, and the next does the work and returns `in_doubt` or `lost`.
        """
        while self._going_back:
            self._go_back(self._going_back.popleft())
        for event in self._native.take_events(0.0 if self._events else timeout):
            match event["event"]:
                case "saved":
                    self._publishing += 1
                    if self._publishing > _MOST_PUBLISHING:  # The storage hangs.
                        self._publishing -= 1
                    else:
                        needed = self._checked.needed() if self._keeps_older else set()
                        self._storage.submit(self._publish, event, needed)
                    continue
                case "published":
                    self._publishing -= 1
                    event = self._outcomes.popleft()
                    self._cadence.ended(time.monotonic(), event["event"] == "checkpoint", event["cost"])
                case "commit":
                    self._cadence.committed(time.monotonic())
                    self._checked.committed(event["step"], event["replicas"])
                case "in_doubt" if event.pop("awaits_rollback"):
                    self._going_back.append(event)
                    event = event | {"event": "going_back"}
                case "parted":
                    self._stopping = True
                case "lost" if self._stopping and not event["in_snapshot"]:
                    event["event"] = "stopped"
                case "lost" if self._store:
                    self._going_back.append(event)
                    event = {"event": "going_back"}
                case "lost":
                    event["checkpoint"] = None
            self._events.append(event)
        self._ask_if_due()
        events, self._events = self._events, []
        return events

    def _go_back(self, event: Event) -> None:
        if event["event"] == "in_doubt":
            origin = self._storage.submit(self._go_back_before, event["first"]).result()
            self._native.roll_back(origin)
            self._events.append(event | {"checkpoint": origin and origin[0]["step"]})
        else:
            after = event["fallback"] if event["in_snapshot"] else -1
            origin = self._storage.submit(self._newest_after_loss, after).result()
            self._native.restore(origin)
            self._events.append(event | {"checkpoint": origin and origin[1]})

    def _ask_if_due(self) -> None:
        if self._cadence.take_due(time.monotonic()):
            self._native.request_checkpoint()

    def _publish(self, saved: Event, needed: set[int]) -> None:
        assert self._store
        outcome = self._store.publish(saved["step"], saved["draft"], saved["error"])
        if whole := outcome["event"] == "checkpoint":
            self._store.prune(saved["step"], needed)
        elif any(text in outcome["cause"] for text in _NO_ROOM):
            self._store.remove_unfinished(saved["step"])
            self._store.make_room()
        self._outcomes.append(outcome | {"cost": saved["cost"]})
        self._native.published(saved["round"], whole)

    def _newest(self, after: int = -1) -> tuple[Event, str] | None:
        return self._store.newest(self._events.append, after) if self._store else None

    def _newest_after_loss(self, after: int) -> tuple[Event, str] | None:
        deadline = time.monotonic() + self._step_timeout
        while True:
            try:
                # Replicas that were cut off from here may still be saving what has been lost.
                while time.monotonic() < deadline and retried(self._is_written_alone):
                    pass
                return self._newest(after)
            except Exception as error:
                if isinstance(error, ValueError) or time.monotonic() > deadline:
                    self._events.append({"event": "checkpoint_failed", "step": 0, "cause": describe(error)})
                    return None

    def _go_back_before(self, step: int) -> tuple[Event, str] | None:
        assert self._store
        try:
            return self._store.go_back_before(step, self._events.append)
        except Exception as error:  # Each store's library has errors of its own.
            self._events.append({"event": "checkpoint_failed", "step": 0, "cause": describe(error)})
            return None

    def _is_written_alone(self) -> bool:
        return bool(self._store and self._store.is_written_alone(0))

    def make_room(self) -> None:
        """Frees space on a full disk, by removing the checkpoints before the newest whole one."""
        if self._store:
            self._storage.submit(self._store.make_room)

    def logged(self, round: int, epoch: int = 2**64 - 1) -> None:
        """Says that commits up to this round are logged. Training pauses at 65,536 that are not.

        Give that commit's `epoch` if the job may have rolled back since the event was taken.
        """
        self._native.logged(round, epoch)

    def renew(self, as_of: float, heard: bool) -> None:
        """Renews the commit lease: no successor had been started at that `time.monotonic()`.

        With `heard`, the word comes from whoever would start one, who has the events up to then.
        """
        self._native.renew(as_of, heard)

    def declare_dead(self, replica: int, incarnation: int) -> None:
        """Says that this incarnation of the replica has died, and all before it."""
        self._native.declare_dead(replica, incarnation)

    def scale(self, replicas: int) -> None:
        """Sets how many replicas are given work from now on. Any more are spares."""
        self._native.scale(replicas)

    def release(self, replica: int) -> None:
        """Makes the replica leave at the next commit."""
        self._native.release(replica)

    def stop(self, restarts: bool = False) -> None:
        """Makes all leave at the next commit, and one write a checkpoint. Then comes the event `stopped`.

        With `restarts`, failed replicas still come back, so the steps in their snapshots are saved too.
        """
        self._stopping = True
        if not restarts:
            self._native.forgo_snapshots()
        self._native.release(None)
