"""TorchFT's `Manager`, on Viceroy's lighthouse, all-reduce and healing."""

from __future__ import annotations

import atexit
import enum
import os
import secrets
import sys
import threading
import traceback
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed import ReduceOp, Work
from torch.futures import Future

from viceroy import _core
from viceroy._base.tensors import stream_of
from viceroy._base.text import say
from viceroy.ft import coordination
from viceroy.ft._collective.backend import backend_for
from viceroy.ft._collective.route import RouteReport
from viceroy.ft._fast_paths import check_fast_paths
from viceroy.ft._step.work import hash_of
from viceroy.ft._torchft import state_export
from viceroy.ft._torchft.sums import Roles, Sums, buffer_place, wait_for
from viceroy.ft.checkpointing import CheckpointTransport, HTTPTransport, PGTransport
from viceroy.ft.seat import Stopped, launcher

T = TypeVar("T")
_MINUTE = timedelta(seconds=60)


class WorldSizeMode(enum.Enum):
    """Which of the replicas that are there contribute to a step."""

    DYNAMIC = 0
    """Every replica that is there takes part."""
    FIXED_WITH_SPARES = 1
    """Only `min_replica_size` do. The others send zeros, and stay up to date."""


class ExceptionWithTraceback(Exception):
    """What `Manager.errored` gives: an error, with its traceback as text."""

    def __init__(self, e: Exception) -> None:
        self.original_exception = e
        self.stack_trace = "".join(traceback.format_exception(e))
        super().__init__(f"{e}\n{self.stack_trace}")


def _seconds(variable: str, default: timedelta) -> float:
    text = os.environ.get(variable)
    if text is not None and not text.isdecimal():
        raise ValueError(f"{variable} must be a whole number of seconds, not {text!r}")
    return default.total_seconds() if text is None else int(text)


class Manager:
    """One rank's part in a job. It joins at the first `start_quorum`.

    `reduce` is Viceroy's own: "nccl" or "gloo" sends the all-reduce through PyTorch. `pg` does not decide
    that. There is no server of its own, so `port`, `hostname`, `heartbeat_interval` and `quorum_retries`
    have nothing to set.
    """

    def __init__(
        self,
        pg: object,
        load_state_dict: Callable[[Any], object] | None,
        state_dict: Callable[[], Any] | None,
        min_replica_size: int,
        use_async_quorum: bool = True,
        timeout: timedelta = _MINUTE,
        quorum_timeout: timedelta = _MINUTE,
        connect_timeout: timedelta = _MINUTE,
        rank: int | None = None,
        world_size: int | None = None,
        world_size_mode: WorldSizeMode = WorldSizeMode.DYNAMIC,
        store_addr: str | None = None,
        store_port: int | None = None,
        lighthouse_addr: str | None = None,
        replica_id: str | None = None,
        port: int | None = None,
        hostname: str = "",
        heartbeat_interval: timedelta = timedelta(milliseconds=100),
        checkpoint_transport: CheckpointTransport[Any] | None = None,
        init_sync: bool = True,
        max_retries: int | None = None,
        quorum_retries: int = 0,
        *,
        reduce: str | None = None,
    ) -> None:
        if type(checkpoint_transport) not in (type(None), HTTPTransport, PGTransport):
            name = type(checkpoint_transport).__name__
            raise NotImplementedError(f"Viceroy heals through its own transport, and cannot use a {name}")
        if not 0 <= min_replica_size < 2**32:
            raise ValueError(f"min_replica_size cannot be {min_replica_size}")
        self._targets = getattr(checkpoint_transport, "state_dict", None)
        self._min_replica_size = min_replica_size
        self._use_async_quorum = use_async_quorum
        self._timeout = _seconds("TORCHFT_TIMEOUT_SEC", timeout)
        self._quorum_timeout = _seconds("TORCHFT_QUORUM_TIMEOUT_SEC", quorum_timeout)
        self._most = min_replica_size if world_size_mode is WorldSizeMode.FIXED_WITH_SPARES else None
        self._init_sync, self._max_retries = init_sync, max_retries
        self._seat = launcher.seat or coordination.seat_for(
            lighthouse_addr,
            replica_id,
            rank,
            world_size,
            (store_addr, store_port),
            _seconds("TORCHFT_CONNECT_TIMEOUT_SEC", connect_timeout),
        )
        self._reduce = reduce or self._seat.reduce
        self._states: dict[str, tuple[Callable[[Any], object], Callable[[], Any]]] = {}
        if load_state_dict and state_dict:
            self.register_state_dict_fn("default", load_state_dict, state_dict)
        self._step = self._batches_committed = self._failures = 0
        self._sums: Sums | None = None
        self._open = self._ended = False
        self._roles = Roles(0, [], 0, 0)
        self._error: ExceptionWithTraceback | None = None
        self._said = ""  # The last mismatch that was printed.
        self._room: state_export.Room | None = None  # Where a donor's state arrives.
        self._received: dict[str, Any] | None = None  # A donor's state, which is yet to be loaded.
        launcher.managers.append(self)
        launcher.on_join()

    def register_state_dict_fn(
        self, key: str, load_state_dict: Callable[[T], object], state_dict: Callable[[], T]
    ) -> None:
        """Adds state that a heal copies."""
        if key in self._states:
            raise ValueError(f"state is registered under {key!r} already")
        self._states[key] = load_state_dict, state_dict

    def set_state_dict_fns(self, load_state_dict: Callable[[T], object], state_dict: Callable[[], T]) -> None:
        """Names the functions that load and give the state which a heal copies."""
        self.register_state_dict_fn("set_state_dict_fns", load_state_dict, state_dict)

    def allow_state_dict_read(self) -> None:
        """State is read only within this object's own calls, so this pair just shows progress."""
        if self._sums:
            self._sums.native.advance()

    disallow_state_dict_read = allow_state_dict_read

    def _join(self) -> Sums:
        if self._ended:
            raise RuntimeError("this Manager has been shut down")
        if not self._sums:
            device, size = buffer_place()
            sound = check_fast_paths(self._seat, device)
            backend = backend_for(self._reduce, self._seat, device, sound)
            native = _core.Participant(
                self._seat,
                min_replicas=self._min_replica_size,
                layout=hash_of(device.type, self._use_async_quorum, self._most, self._reduce),
                digest=secrets.randbits(64) if self._init_sync and not self._step else hash_of(self._step),
                fresh_quorums=self._seat.ranks == 1 and not self._use_async_quorum,
                like=torch.utils.dlpack.to_dlpack(torch.empty(1, dtype=torch.int8, device=device)),
                bytes=size,
                backend=backend.native if backend else None,
            )
            self._sums = Sums(
                native,
                backend,
                RouteReport(self._seat, backend),
                self._timeout + self._quorum_timeout,
                self._note,
            )
        return self._sums

    def _roles_in(self, quorum: _core.Quorum) -> Roles:
        late = [healed and self._use_async_quorum for healed in quorum.healed]
        active = [index for index in range(len(late)) if not late[index]][: self._most]
        # TorchFT counts those who take their first weights from a peer.
        count = len(active) if self._step else len(late[: self._most])
        return Roles(len(late), active, quorum.index, count)

    def _roles_for_sum(self, quorum: _core.Quorum) -> Roles:
        if not self._open:
            return self._roles
        self._roles = roles = self._roles_in(quorum)
        if roles.contributes and self._received is not None:
            raise RuntimeError("this replica was counted as a participant before it had loaded its state")
        return roles

    def _serve(self, ask: Callable[[float], object], seconds: float, what: str) -> object:
        """Exports and receives state until there is another answer."""
        assert self._sums
        native, device = self._sums.native, self._sums.device
        try:
            while True:
                match answer := wait_for(ask, seconds, what):
                    case _core.ExportState():
                        state = partial(self._state_to_export, answer.received)
                        native.export_state(*state_export.describe(state), stream_of(device))
                    case _core.Receive():
                        targets = self._targets() if self._targets else None
                        self._room = state_export.make_room(
                            answer.description, device, self._own_state, targets, self._room
                        )
                        native.receive(self._room.exported(), self._room.kind, stream_of(device))
                    case _core.JobOver():
                        if not answer.released:
                            say("the job at this lighthouse has ended")
                        self.close()
                        raise Stopped(answer.released)
                    case _:
                        return answer
        except BaseException:  # It can no longer tell what the others have decided.
            self.close(failed=True)
            raise

    def _own_state(self) -> dict[str, Any]:
        if not self._states:
            raise RuntimeError("the Manager has no state_dict function, so nobody can heal from it")
        user = {key: save() for key, (_, save) in self._states.items()}
        return {"user": user, "torchft": self.state_dict()}

    def _state_to_export(self, received: bool) -> dict[str, Any]:
        return self._room.state if received and self._room else self._own_state()

    def _load_received(self) -> None:
        received, self._received = self._received, None
        if received is None or not self._sums:
            return
        self._sums.native.loading(True)
        try:
            if received["user"].keys() != self._states.keys():
                raise ValueError(f"the donor has state for {[*received['user']]}, not {[*self._states]}")
            for key, (load, _) in self._states.items():
                load(received["user"][key])
            self._sums.native.loading(False)
        except BaseException:
            self.close(failed=True)
            raise

    def start_quorum(
        self, allow_heal: bool = True, shrink_only: bool = False, timeout: timedelta | None = None
    ) -> None:
        """Opens a step, unless one is open and has no error. It waits only for a heal or missing replicas."""
        sums = self._join()
        sums.drain()
        if self._open and not self._error:
            return
        if self._open:
            self._decide()
        self._error = None
        seconds = timeout.total_seconds() if timeout else self._quorum_timeout
        quorum = self._serve(partial(sums.native.open, shrink_only or not allow_heal), seconds, "a quorum")
        assert isinstance(quorum, _core.Quorum)
        self._open = True
        room, self._room = self._room, None
        if room and quorum.received:
            self._received = room.state
            self.load_state_dict(room.state["torchft"])
        if not self._use_async_quorum:
            self._load_received()
        self._roles = self._roles_in(quorum)

    def wait_quorum(self) -> None:
        """Does nothing after `start_quorum`, which has waited already. Before that, it raises."""
        self._started("wait_quorum")

    def _started(self, method: str) -> Sums:
        if not self._sums:
            raise RuntimeError(f"call start_quorum before {method}")
        return self._join()

    def allreduce(self, tensor: Tensor, should_quantize: bool = False, reduce_op: Any = ReduceOp.AVG) -> Work:
        """In place, and in the background. A failure is not raised: see `errored`."""
        return self._started("allreduce").submit(tensor, reduce_op, should_quantize, self._roles_for_sum)

    def should_commit(self, timeout: timedelta | None = None) -> bool:
        """Whether to apply this step. All replicas that are in the job get the same answer."""
        self._started("should_commit").drain()
        if not self._open:
            raise RuntimeError("call start_quorum before each should_commit")
        committed = self._decide(timeout)
        self._failures = 0 if committed else self._failures + 1
        if self._max_retries is not None and self._failures > self._max_retries:
            raise RuntimeError(
                f"should_commit failed {self._failures} times consecutively, "
                f"exceeding max_retries={self._max_retries}"
            )
        return committed

    def _decide(self, timeout: timedelta | None = None) -> bool:
        assert self._sums
        self._load_received()
        if self._roles.count < self._min_replica_size:
            self._sums.native.abort_step()
        seconds = timeout.total_seconds() if timeout else self._timeout + self._quorum_timeout
        decision = self._serve(self._sums.native.decide, seconds, "the step's decision")
        assert isinstance(decision, _core.Decision)
        self._open = False
        if mismatch := self._sums.native.mismatch():
            self._error = ExceptionWithTraceback(RuntimeError(f"the step was discarded: {mismatch}"))
            if mismatch != self._said and not launcher.seat:  # Few scripts look at `errored`.
                say(f"step {self._step + 1} was discarded: {mismatch}")
            self._said = mismatch
        if decision.committed:
            self._roles = self._roles_in(decision.quorum)
            self._step += 1
            self._batches_committed += self._roles.count
        return decision.committed

    def _note(self, error: Exception) -> None:
        self._error = self._error or ExceptionWithTraceback(error)

    def report_error(self, e: Exception) -> None:
        """Every replica discards this step."""
        self._note(e)
        if self._sums:
            self._sums.native.abort_step()

    def errored(self) -> ExceptionWithTraceback | None:
        """The error that was reported in this step, if any."""
        return self._error

    def wrap_future(self, fut: Future[T], default: T, timeout: timedelta | None = None) -> Future[T]:
        """If `fut` fails or takes too long, that is reported as an error and the result is `default`."""
        wrapped: Future[T] = Future()
        first = threading.Lock()

        def finish(done: Future[T] | None) -> None:
            if not first.acquire(blocking=False):
                return
            timer.cancel()
            try:
                if done is None:
                    raise TimeoutError(f"a future did not complete within {timer.interval:g} s")
                value = done.value()
            except Exception as error:
                self.report_error(error)
                value = default
            wrapped.set_result(value)

        timer = threading.Timer(timeout.total_seconds() if timeout else self._timeout, finish, [None])
        timer.daemon = True
        timer.start()
        fut.add_done_callback(finish)
        return wrapped

    def _told_roles(self) -> Roles:
        """The caller may compute with these, so the step is discarded if they change."""
        if self._open and self._sums and not self._ended and (quorum := self._sums.bind()):
            self._roles = self._roles_in(quorum)
        return self._roles

    def num_participants(self) -> int:
        """How many replicas contribute to this step."""
        return self._told_roles().count

    def participating_rank(self) -> int | None:
        """This replica's place among the contributors, or None if it is not one."""
        roles = self._told_roles()
        return roles.active.index(roles.own) if roles.contributes else None

    def is_participating(self) -> bool:
        """Whether this replica contributes to this step."""
        return self._roles.contributes

    def current_step(self) -> int:
        """How many steps have been committed."""
        return self._step

    def batches_committed(self) -> int:
        """The contributors, summed over all committed steps."""
        return self._batches_committed

    def state_dict(self) -> dict[str, int]:
        """The step and the count of batches, for a checkpoint of your own."""
        return {"step": self._step, "batches_committed": self._batches_committed}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        """Sets the step and the count of batches from what `state_dict` gave."""
        self._step, self._batches_committed = state_dict["step"], state_dict["batches_committed"]

    def shutdown(self, wait: bool = True) -> None:
        """Leaves the job, as the end of the script does too. On an error's way out, that is a failure."""
        error = None if isinstance(sys.exception(), StopIteration) else sys.exception()
        self.close(failed=bool(error.code) if isinstance(error, SystemExit) else error is not None)

    def close(self, *, failed: bool = False) -> None:
        """Leaves the job. With `failed`, the others take it as this replica's failure."""
        if self._ended:
            return
        self._ended = True
        launcher.managers.remove(self)
        if self._sums:
            self._sums.close(leave=not failed, linger=not failed and not self._open)


@atexit.register
def _close_all() -> None:
    for manager in list(launcher.managers):
        manager.close(failed=hasattr(sys, "last_value"))
