"""The controller's link to the workers of one proc mesh: it batches ops, and bounds how far they lag."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import itertools
import os
import queue
import secrets
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from viceroy.actor import Future, ProcMesh, SupervisionError, ValueMesh, select

from ._executor import FIRST_ID, Executor, Op
from ._failures import RemoteException, first_failure, site
from ._meta import Grid, anchor_fake_device
from ._worker import Worker

if TYPE_CHECKING:
    from ._scope import Stream

T = TypeVar("T")

BATCH = 1024  # Ops and frees in a full batch.
WINDOW = 32 * BATCH  # How many may be unfinished before the controller waits.
BYTES_PER_OP = 4096  # Data counts as one op for each this many bytes, in BATCH and WINDOW.
_LEAST_WEIGHT = 64
_LINGER = 0.005  # Seconds after which a batch goes out, full or not.
_BRISK = 32  # With this many new ops and frees in that time, a batch is left to fill.
_STREAMS = 64

new_id = itertools.count(FIRST_ID).__next__
holds: set[object] = set()  # One for each `coalescing` block in progress.


def wait(future: Future[T]) -> T:
    """The future's value.

    It blocks under an event loop too, with no warning, as operators cannot be awaited.
    """
    future.wait()
    return future.get()


class Outbox:
    """One stream's ops that are yet to be sent. Every proc gets all of them, and skips those of others."""

    def __init__(self, engine: Engine, stream: Stream, index: int) -> None:
        self.engine, self.stream, self.index = engine, stream, index
        self.ops: list[Op | int] = []
        self.room = BATCH

    def emit(self, op: Op) -> None:
        self.ops.append(op)
        if len(self.ops) >= self.room:
            self.engine.flush(unless_held=True)
        elif not self.engine.armed:
            self.engine.arm()

    def weigh(self, ops: int) -> None:
        """Counts the next op as this many."""
        self.room -= ops

    def free(self, id: int) -> None:
        """Finalizers call this, at any point on any thread, so it takes no lock."""
        self.ops.append(id)
        if not self.engine.armed:
            self.engine.arm()


class Mesh:
    """A view of an engine's procs, with their workers."""

    def __init__(self, engine: Engine, procs: ProcMesh) -> None:
        self.engine, self.procs = engine, procs
        self.grid = Grid(tuple(procs.extent), tuple(procs.extent.sizes), tuple(procs.region.ranks()))
        self.workers = select(engine.workers, procs.region)
        self._places: dict[Stream, Place] = {}

    def on(self, stream: Stream) -> Place:
        return self._places.get(stream) or self._places.setdefault(
            stream, Place(self, self.engine.outbox(stream))
        )


class Place:
    """Where a tensor lives. There is one object for each mesh and stream."""

    def __init__(self, mesh: Mesh, outbox: Outbox) -> None:
        self.mesh, self.outbox = mesh, outbox

    def prepare_question(self) -> tuple[int, int]:
        self.outbox.engine.flush()
        return self.outbox.index, site()

    def ask(self, question: Callable[[Executor], Any]) -> Future[ValueMesh[Any]]:
        """Runs a function on each proc, after all earlier ops."""
        return self.mesh.workers.ask.call(*self.prepare_question(), question).map(_unless_failed)


def _unless_failed(answers: ValueMesh[Any]) -> ValueMesh[Any]:
    if failure := first_failure(answers.values()):
        raise RemoteException(failure)
    return answers


class Engine:
    """The controller's side of the workers on one spawn's procs."""

    def __init__(self, procs: ProcMesh) -> None:
        anchor_fake_device()
        wait(procs.initialized)  # Spawning on a dead proc would report its death a second time.
        self.procs, self.id = procs, secrets.randbits(62)
        self.workers = procs.spawn("tensor_engine", Worker, self.id, len(procs.host_mesh))
        self.armed = False
        self.ended: SupervisionError | None = None
        self._outboxes: dict[Stream, Outbox] = {}
        self._meshes: dict[ProcMesh, Mesh] = {}
        self._lock = threading.RLock()
        self._wakeups: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._unfinished: collections.deque[tuple[Future[Any], int]] = collections.deque()
        self._backlog = 0
        self._connected = False
        self._pending_calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.batches = 0
        self._held = self.workers.hold.call()
        self._watcher = self._start(self._watch)
        self._start(self._send_leftovers)
        self._start(self._follow_calls)
        wait(self.workers.ready.call())

    def _start(self, function: Callable[[], None]) -> threading.Thread:
        run = contextvars.copy_context().run
        thread = threading.Thread(target=run, args=[function], name="viceroy-tensor", daemon=True)
        thread.start()
        return thread

    def mesh(self, procs: ProcMesh) -> Mesh:
        return self._meshes.get(procs) or self._meshes.setdefault(procs, Mesh(self, procs))

    def outbox(self, stream: Stream) -> Outbox:
        with self._lock:
            if stream not in self._outboxes:
                if len(self._outboxes) >= _STREAMS:
                    raise RuntimeError(
                        f"a proc mesh can have {_STREAMS} streams; make each once, and reuse it"
                    )
                self._outboxes[stream] = Outbox(
                    self, stream, 0 if stream.is_default else len(self._outboxes) + 1
                )
            return self._outboxes[stream]

    def connect(self) -> None:
        """Makes the workers' default process group, unless they have one. The first collective needs it."""
        with self._lock:
            if not self._connected:
                wait(self.workers.join.call(*wait(self.workers.slice(rank=0).open_store.call_one())))
                self._connected = True

    def arm(self) -> None:
        """Has the background thread send the waiting ops soon, if nothing else does."""
        self.armed = True
        self._wakeups.put(True)

    def flush(self, unless_held: bool = False) -> None:
        """Sends the waiting ops as one batch. With `unless_held`, not while a `coalescing` block is open."""
        with self._lock:
            outboxes = [outbox for outbox in self._outboxes.values() if outbox.ops]
            if self.ended:
                for outbox in outboxes:
                    outbox.ops.clear()
                raise SupervisionError(
                    f"the tensor engine has stopped: {self.ended}", None, self.ended.failure
                )
            if outboxes and not (unless_held and holds):
                try:
                    self._send()
                except SupervisionError:
                    raise
                except Exception as error:  # Later ops would refer to what the workers never got.
                    self.workers.stop(f"a batch of operations was lost: {error}")
                    raise

    def _send(self) -> None:
        # The newest batch is never waited for: one of its streams may wait for an op that is still here.
        while len(self._unfinished) > 1 and (self._backlog > WINDOW or self._unfinished[0][0].wait(0)):
            wait(self._unfinished[0][0])
            self._backlog -= self._unfinished.popleft()[1]
        batch, weight = [], _LEAST_WEIGHT
        for outbox in self._outboxes.values():
            if ops := outbox.ops[:]:
                del outbox.ops[: len(ops)]  # Other threads may have added more.
                batch.append((outbox.index, ops))
                weight += len(ops) + BATCH - outbox.room
                outbox.room = BATCH
        self._unfinished.append((self.workers.run.call(batch), weight))
        self._backlog += weight
        self.batches += 1

    def follow(self, wait_for_call: Callable[[], None]) -> None:
        """Runs the function in the background.

        A stream waits for each such call, so the window bounds them.
        """
        self._pending_calls.put(wait_for_call)

    def _follow_calls(self) -> None:
        while wait_for_call := self._pending_calls.get():
            with contextlib.suppress(SupervisionError):
                wait_for_call()

    def _queued(self) -> int:
        return sum(len(outbox.ops) for outbox in list(self._outboxes.values()))

    def _is_behind(self) -> bool:
        with self._lock:
            return bool(self._unfinished) and not self._unfinished[-1][0].wait(0)

    def _send_leftovers(self) -> None:
        while self._wakeups.get():
            sent, queued = self.batches, self._queued()
            time.sleep(_LINGER)
            # Do not send yet if a batch has just left, or if this one is filling and the procs are still
            # busy. Each batch costs a reply from every proc, and busy procs gain nothing from an early one.
            if self.batches != sent or (self._queued() >= queued + _BRISK and self._is_behind()):
                self.arm()
                continue
            self.armed = False
            try:
                self.flush(unless_held=True)
            except Exception:  # The workers or the runtime have ended, and the next flush will say so.
                return

    def _watch(self) -> None:
        """Stops all workers once one has gone, since the rest might wait for it for ever."""
        try:
            self._held.get()
        except SupervisionError as error:
            self.ended = error
        for outbox in list(self._outboxes.values()):
            outbox.room = 0
        self._wakeups.put(False)
        self._pending_calls.put(None)
        with contextlib.suppress(RuntimeError):
            cause = self.ended and self.ended.failure
            self.workers.stop(cause.report() if cause else "the tensor engine has stopped").wait()

    def is_alive(self) -> bool:
        """Whether all workers still run. If not, it first waits until they have given up their groups."""
        if not self._held.wait(0):
            return True
        self._watcher.join()
        return False


_engines: dict[ProcMesh, Engine] = {}
_starting = threading.Lock()
os.register_at_fork(after_in_child=_engines.clear)


def mesh_of(procs: ProcMesh) -> Mesh:
    """Starts the engine of these procs, if they have none or it has ended."""
    everyone = procs.all_procs
    with _starting:
        if everyone not in _engines or not _engines[everyone].is_alive():
            for key in [key for key, engine in _engines.items() if engine.ended and not engine.is_alive()]:
                del _engines[key]
            _engines[everyone] = Engine(everyone)
        return _engines[everyone].mesh(procs)


def flush_all() -> None:
    for engine in list(_engines.values()):
        with contextlib.suppress(SupervisionError):  # A fetch or the next op reports it.
            engine.flush(unless_held=True)
