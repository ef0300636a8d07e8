"""One rank's part in checkpoints: copies the state on the thread that trains, and writes it on another."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from viceroy import _core
from viceroy._base.tensors import local, stream_of
from viceroy.ft._state.staging import Staging, copies_in
from viceroy.ft._state.state import State
from viceroy.ft.seat import Seat, launcher
from viceroy.ft.snapshots import Held, Snapshots
from viceroy.storage import checkpoint_store
from viceroy.storage.locations import Location

PERIODIC = -1
ALONE = 0
"""In place of the serial number of a checkpoint that the lighthouse waits for."""

_IDLE_SECONDS = 120.0  # Without progress, after which a write is no longer waited for.
_MOST_QUEUED = 64
_SAVED = "another replica has saved it"
_CHANGED = "the state has changed since its update"
_BUSY = "the one before it was still being written"


@dataclass
class _Request:
    commit: dict[str, Any]
    serial: int
    snapshot: bytes
    tensors: dict[str, Tensor] | None = None  # None if this rank cannot take part.
    held: Held | None = None  # The snapshot in which the tensors lie.
    in_place: bool = False  # The host has no room for a copy, so training waits for the write.
    cost: float = 0.0
    given_up: bool = False
    changed: bool = False


def writers_group(seat: Seat) -> dist.ProcessGroup | None:
    """A rank may wait in it until the next checkpoint, however long that is."""
    return dist.new_group(backend="gloo", timeout=timedelta(days=7)) if seat.ranks > 1 else None


class Saver:
    """The ranks agree only on the writing threads, in a group of their own. So a rank that has missed a
    request costs that checkpoint, and never disturbs a collective of training."""

    def __init__(
        self,
        seat: Seat,
        member: _core.Member,
        state: State,
        device: torch.device,
        group: dist.ProcessGroup | None,
        snapshots: Snapshots | None,
    ) -> None:
        self._seat, self._member, self._state, self._device = seat, member, state, device
        self._group = group
        self._staging = Staging(device, seat.ranks, rare=lambda: bool(snapshots and not snapshots.off))
        self._requests: queue.Queue[_Request | None] = queue.Queue(_MOST_QUEUED)
        self._idle = threading.Event()  # No request holds tensors.
        self._idle.set()
        self._thread: threading.Thread | None = None
        self._advanced = time.monotonic()
        self._awaited = False  # Training waits for the write.
        self._saved_alone: int | None = None  # A round.
        self._alone = False
        self.outcome_alone: checkpoint_store.Event | None = None
        """Of the last checkpoint that it has published by itself."""

    def check_room(self) -> None:
        """In the background. Replacing a checkpoint takes room for two."""
        if not (drafts := self._member.staging_dir()) or self._seat.rank:
            return
        size = self._state.whole_bytes()

        def check() -> None:
            with contextlib.suppress(Exception):  # The first checkpoint will meet the same error.
                folder = checkpoint_store.CheckpointStore.around(drafts).folder
                needed, free = (
                    size * (2 - len(checkpoint_store.published(folder))),
                    folder.store.free(folder.text),
                )
                if free is not None and free < needed:
                    launcher.on_event(
                        {"event": "low_storage", "path": str(folder), "free": free, "needed": needed}
                    )

        threading.Thread(target=check, name="room", daemon=True).start()

    def is_idle(self) -> bool:
        return self._idle.is_set()

    def save(
        self, snapshot: bytes, serial: int, offered: bool = True, held: Held | None = None, cost: float = 0.0
    ) -> None:
        """Without `offered`, the state has changed since the member last offered it, as it should have.

        While idle, it may be given the state in a `held` snapshot, which has taken `cost` seconds.
        """
        request = _Request(self._member.applied(), serial, snapshot, held=held)
        if serial == ALONE and (self._saved_alone == request.commit["round"] or not self._idle.is_set()):
            return
        if serial > ALONE:
            self.wait()
        began = time.monotonic()
        # This makes FSDP2 shard its parameters again, so a rank that is busy must do it too.
        tensors = {name: tensor.detach() for name, tensor in self._state.stored_tensors().items()}
        if self._idle.is_set():
            self._idle.clear()
            report, stream = self._member.report_progress, stream_of(self._device)
            checksums_of = partial(self._member.checksums_of, offered=offered, stream=stream)
            rest = {name: t for name, t in tensors.items() if not (held and held.has(local(t)))}
            copies = self._staging.copy(rest, report, checksums_of)
            request.in_place = copies is None
            request.tensors = (copies_in(held, tensors) if held else {}) | (copies or rest)
            self._alone = serial == ALONE
            self._awaited, self._advanced = request.in_place or serial > ALONE, time.monotonic()
            # Training does not wait for a periodic one, and the next vote verifies the state.
            request.changed = serial != PERIODIC and offered and not self._member.intact(stream)
        request.cost = cost + time.monotonic() - began
        if not self._thread:
            self._thread = threading.Thread(target=self._serve, name="checkpoint", daemon=True)
            self._thread.start()
        with contextlib.suppress(queue.Full):  # Those before it hold no tensors either.
            self._requests.put_nowait(request)
        if request.in_place and not self.wait():
            request.given_up = True  # The tensors are about to change.

    def wait(self) -> bool:
        """Returns whether the write has ended."""
        self._awaited = True
        while not self._idle.wait(1.0):
            if time.monotonic() - self._advanced > _IDLE_SECONDS:
                return False
        return True

    def writes_alone(self) -> bool:
        """Whether it is writing one that no lighthouse knows of, and which may be the only copy."""
        return self._alone and not self._idle.is_set()

    def lacks(self, commit: dict[str, Any]) -> bool:
        """Whether that commit belongs in a checkpoint, and no whole one has it. From any thread."""
        drafts = self._member.staging_dir()
        return bool(
            drafts
            and commit["step"] > commit.get("start", 0)
            and not checkpoint_store.CheckpointStore.around(drafts).has(commit["step"])
        )

    def close(self) -> None:
        with contextlib.suppress(queue.Full):
            self._requests.put_nowait(None)

    def _serve(self) -> None:
        while request := self._requests.get():
            holds = request.tensors is not None
            self._attend(request)
            if request.held:
                request.held.release()
            del request
            if holds:
                self._staging.rest()
                self._idle.set()
        self._staging.release()

    def _attend(self, request: _Request) -> None:
        seat, commit = self._seat, request.commit
        kind = {PERIODIC: "periodic", ALONE: "alone"}.get(request.serial, request.serial)
        name = f"{commit['step']}-{seat.replica}-{seat.incarnation}-{kind}"
        began, spent = time.monotonic(), time.thread_time()
        objection = self._agree(request)
        if request.serial == ALONE:
            self._saved_alone = commit["round"] if objection == _SAVED else None
            return None if objection else self._save_alone(request, name)
        error = objection or self._write(request, name)
        if self._awaited and request.serial == PERIODIC:
            request.cost += time.monotonic() - began
        elif self._device.type == "cpu":  # There the writing takes cores from training.
            request.cost += time.thread_time() - spent
        if seat.rank == 0:
            self._member.saved(commit, name, error, request.cost)

    def _save_alone(self, request: _Request, name: str) -> None:
        """If it fails, the member asks again."""
        if self._seat.rank:
            self._write(request, name)
            return
        store = checkpoint_store.CheckpointStore.around(self._member.staging_dir())
        with store.writing_alone(name):
            self.outcome_alone = store.publish(request.commit["step"], name, self._write(request, name))

    def _on_progress(self, request: _Request) -> None:
        if request.given_up:
            raise TimeoutError(f"its writing made no progress for {_IDLE_SECONDS:g} s")
        self._advance()

    def _advance(self) -> None:
        self._advanced = time.monotonic()
        if self._awaited:
            self._member.report_progress()

    def _write(self, request: _Request, name: str) -> str:
        """Returns the error, or no text."""
        from viceroy.storage import checkpoint_files

        assert request.tensors is not None
        try:
            draft, report = (
                Location.of(self._member.staging_dir()) / name,
                partial(self._on_progress, request),
            )
            checkpoint_files.write(
                draft,
                request.tensors,
                request.snapshot,
                request.commit,
                self._group,
                report,
                lambda: (not request.held or request.held.intact()) and self._staging.intact(self._advance),
                self._staging.copy_one if request.in_place else None,
            )
        except BaseException as error:  # Torch's own is no Exception.
            return checkpoint_files.cause_of(error)
        return ""

    def _objection_to_saving_alone(self, commit: dict[str, Any]) -> str:
        try:
            if checkpoint_store.CheckpointStore.around(self._member.staging_dir()).is_written_alone(
                commit["step"]
            ):
                return "another replica is saving it"
            return "" if self.lacks(commit) else _SAVED
        except Exception as error:  # Each store's library has errors of its own.
            return checkpoint_store.describe(error)

    def _agree(self, request: _Request) -> str:
        """Returns why the ranks cannot write it, if they cannot. Those with an older request drop that."""
        objection = _BUSY if request.tensors is None else _CHANGED if request.changed else ""
        if request.serial == ALONE and self._seat.rank == 0:
            objection = objection or self._objection_to_saving_alone(request.commit)
        own = (request.commit["epoch"], request.commit["round"], request.serial), objection
        answers: list[Any] = [own] * self._seat.ranks
        while self._group:
            try:
                dist.all_gather_object(answers, own, self._group)
            except RuntimeError as error:  # Another rank has died.
                return checkpoint_store.describe(error)
            if max(key for key, _ in answers) > own[0]:
                return "another rank was not asked for it"
            if min(key for key, _ in answers) == own[0]:
                break
        return str(max(objection for _, objection in answers))
