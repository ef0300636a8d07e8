"""A Manager's all-reduces. One thread passes their tensors, in order, through the native buffer."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed import ReduceOp, Work
from torch.futures import Future

from viceroy import _core
from viceroy._base.tensors import local, stream_of
from viceroy.ft._collective import block8
from viceroy.ft._collective.backend import CollectiveBackend
from viceroy.ft._collective.route import RouteReport

T = TypeVar("T")

_SLICE_SECONDS = 0.2  # Between checks for signals.
_LINGER_SECONDS = 2.0
_MOST_QUEUED = 1 << 16
_FOLDS: list[tuple[Any, Callable[[Tensor], Tensor]]] = [
    (ReduceOp.SUM, lambda rows: rows.sum(0)),
    (ReduceOp.AVG, lambda rows: rows.sum(0)),
    (ReduceOp.MAX, lambda rows: rows.amax(0)),
    (ReduceOp.MIN, lambda rows: rows.amin(0)),
    (ReduceOp.PRODUCT, lambda rows: rows.prod(0)),
]


def wait_for(ask: Callable[[float], T | _core.Pending], seconds: float, what: str) -> T:
    """Polls `ask` until it answers, or raises TimeoutError.

    It counts its polls and reads no clock, so that a pause of this process is not blamed on the others. Time
    in which a heal or a step is under way does not count, since the lighthouse ends any that makes no
    progress.
    """
    waited = 0.0
    while isinstance(answer := ask(_SLICE_SECONDS), _core.Pending):
        if answer.moved:
            waited = 0.0
        elif not answer.excused and (waited := waited + _SLICE_SECONDS) >= seconds:
            raise TimeoutError(f"waited {waited:.1f} s for {what}")
    return answer


def buffer_place() -> tuple[torch.device, int]:
    """The device and the size of the buffers through which all tensors pass."""
    if torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device()), 128 << 20
    return torch.device("cpu"), 32 << 20


@dataclass(frozen=True)
class Roles:
    members: int
    active: list[int]
    """The members whose tensors count."""
    own: int
    count: int
    """The divisor of a mean."""

    @property
    def contributes(self) -> bool:
        return self.own in self.active


class Sum(Work):
    """The handle of one all-reduce. Its future always gets the tensor, which is garbage after an error."""

    def __init__(self) -> None:
        super().__init__()
        self.future: Future[Tensor] = Future()
        self.ended = threading.Event()  # Set after the future's callbacks have run.

    def finish(self, tensor: Tensor) -> Sum:
        self.future.set_result(tensor)
        self.ended.set()
        return self

    def wait(self, timeout: timedelta | None = None) -> bool:
        return self.ended.wait(timeout.total_seconds() if timeout else None)

    def is_completed(self) -> bool:
        return self.ended.is_set()

    def get_future(self) -> Future[Tensor]:
        return self.future

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self, timeout: timedelta | None = None) -> None:
        self.wait(timeout)


class _AttemptEnded(Exception):
    pass


class Sums:
    def __init__(
        self,
        native: _core.Participant,
        backend: CollectiveBackend | None,
        route: RouteReport,
        timeout: float,
        on_error: Callable[[Exception], None],
    ) -> None:
        self._input: Tensor = native.send_buffer()
        self._result: Tensor = native.result()  # Peers read it, so it is never changed here.
        self.native, self.device = native, self._input.device
        self._backend, self._timeout, self._on_error = backend, timeout, on_error
        self._route = route
        self._stream = torch.cuda.Stream(self.device) if self._input.is_cuda else None
        self._call = ""  # The one that is being served, as all replicas must describe it.
        self._queue: queue.Queue[Callable[[], object] | None] = queue.Queue(_MOST_QUEUED)
        self._unsettled = False  # Peers may still be reading this rank's last result.
        self._thread = threading.Thread(target=self._work, name="viceroy-sums", daemon=True)
        self._thread.start()
        if backend:
            backend.use(self._input, self._result)

    def _work(self) -> None:
        while job := self._queue.get():
            job()
            del job
            self._queue.task_done()

    def drain(self) -> None:
        self._queue.join()
        self._route.update(self.native.route())
        self._unsettled = False

    def bind(self) -> _core.Quorum | None:
        try:
            quorum = wait_for(self.native.quorum, self._timeout, "a quorum")
        except TimeoutError as error:
            self._fail(error)
            return None
        if quorum:
            self.native.bind(quorum.attempt)
        return quorum

    def _fail(self, error: Exception) -> None:
        self._on_error(error)
        self.native.abort_step()

    def submit(self, tensor: Tensor, op: Any, quantise: bool, roles: Callable[[_core.Quorum], Roles]) -> Sum:
        if not any(op == known for known, _ in _FOLDS):
            raise NotImplementedError(f"Viceroy's all-reduce has no {getattr(op, 'op', op)}")
        if op == ReduceOp.AVG and not tensor.is_floating_point():
            raise ValueError("average reduce op is only supported for floating point tensors")
        if tensor.layout != torch.strided:
            raise NotImplementedError("Viceroy's all-reduce takes no sparse tensors")
        part, work = local(tensor).detach(), Sum()
        caller = torch.cuda.current_stream(part.device) if part.is_cuda else None
        written = caller.record_event() if caller else None

        def job() -> None:
            try:
                with torch.inference_mode(), torch.cuda.stream(self._stream):
                    if written:
                        (self._stream.wait_event if self._stream else torch.cuda.Event.synchronize)(written)
                    self._reduce(part, op, quantise, roles)
            except Exception as error:
                self._fail(error)
            try:
                if self._stream:
                    self._stream.synchronize()
            except Exception as error:
                self._fail(error)
            with torch.cuda.stream(caller):
                work.finish(tensor)

        self._unsettled = True
        self._queue.put(job)
        return work

    def _reduce(self, tensor: Tensor, op: Any, quantise: bool, cast: Callable[[_core.Quorum], Roles]) -> None:
        """Repeats the all-reduce in a new quorum if a peer is lost, unless the script has seen a result."""
        flat = tensor.contiguous().view(-1)
        kind, name = str(flat.dtype).removeprefix("torch."), next(k.name for k, _ in _FOLDS if op == k)
        self._call = f"allreduce({len(flat)} of {kind}, {name}{', quantised' * quantise})"
        while quorum := wait_for(self.native.quorum, self._timeout, "a quorum"):
            roles = cast(quorum)
            divisor = max(roles.count, 1) if op == ReduceOp.AVG else 1
            with contextlib.suppress(_AttemptEnded):
                if flat.dtype == torch.float64 or flat.is_complex() or op not in (ReduceOp.SUM, ReduceOp.AVG):
                    self._gather(quorum.attempt, flat, roles, op, divisor)
                elif quantise and flat.is_floating_point():
                    self._add_quantised(quorum.attempt, flat, roles.contributes, divisor)
                else:
                    self._add(quorum.attempt, flat, roles.contributes, divisor)
                if not tensor.is_contiguous():
                    tensor.copy_(flat.view_as(tensor))
                return
        cause = self.native.mismatch() or "a replica has failed, or has reported an error"
        raise RuntimeError(f"the all-reduce was given up: {cause}")

    def _exchange(self, attempt: int, dtype: _core.Dtype, size: int) -> None:
        self.native.reduce(attempt, dtype, size, self._call, stream_of(self.device))
        try:
            good = wait_for(self.native.reduced, self._timeout, "the other replicas' all-reduce")
        except TimeoutError:
            self.native.abort_step()
            self.native.reduced(0.0)
            raise
        if not good:
            raise _AttemptEnded

    def _add(self, attempt: int, flat: Tensor, contributes: bool, divisor: int) -> None:
        name = (
            "bfloat16" if flat.dtype == torch.bfloat16 else "float32" if flat.is_floating_point() else "int64"
        )
        inputs, results = self._input.view(getattr(torch, name)), self._result.view(getattr(torch, name))
        for part in flat.split(len(inputs)) if len(flat) else ():
            staged, total = inputs[: len(part)], results[: len(part)]
            staged.copy_(part) if contributes else staged.zero_()
            self._exchange(attempt, _core.Dtype[name], staged.nbytes)
            if divisor != 1 and part.device == total.device:
                torch.div(total, divisor, out=part)
            else:
                part.copy_(total if divisor == 1 else total / divisor)

    def _add_quantised(self, attempt: int, flat: Tensor, contributes: bool, divisor: int) -> None:
        for part in flat.split(len(self._input) // 1024 * block8.VALUES) if len(flat) else ():
            values = torch.zeros(len(part) + -len(part) % block8.VALUES, device=self.device)
            if contributes:
                values[: len(part)] = part
            size = block8.packed_size(len(values))
            block8.pack(values, self._input[:size])
            self._exchange(attempt, _core.Dtype.block8, size)
            part.copy_(block8.unpack(self._result[:size])[: len(part)].div_(divisor))

    def _gather(self, attempt: int, flat: Tensor, roles: Roles, op: Any, divisor: int) -> None:
        """For what the core cannot add up. Each member fills one row among zeros, so a sum gathers them."""
        fold = next(fold for known, fold in _FOLDS if op == known)
        for part in flat.split(max(1, len(self._input) // 16 // roles.members)) if len(flat) else ():
            rows = part.new_zeros(roles.members, len(part) + -len(part) % 8)
            rows[roles.own, : len(part)] = part
            self._add(attempt, rows.view(-1).view(torch.int64), True, 1)
            total = fold(rows[roles.active or [roles.own], : len(part)])
            part.copy_(total if divisor == 1 else total / divisor)

    def close(self, leave: bool, linger: bool) -> None:
        if linger and self._unsettled:
            # Peers may still be reading the last result. One more all-reduce waits for them, since a peer
            # enters it only when it has read all of the last.
            self._on_error = lambda error: None
            everyone = Roles(1, [0], 0, 1)
            self.submit(torch.zeros(1), ReduceOp.SUM, False, lambda quorum: everyone).ended.wait(
                _LINGER_SECONDS
            )
        self.native.close(leave)
        self._queue.put(None)
        self._thread.join(_LINGER_SECONDS)
        if self._backend:
            self._backend.join()
