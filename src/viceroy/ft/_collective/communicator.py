"""One communicator of PyTorch's NCCL, RCCL or Gloo, from its rendezvous to its abort."""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from viceroy import _core
from viceroy._base import sockets, torch_private

ABORT_SECONDS = 5.0
CONNECT_SECONDS = 60
_TIMEOUT = timedelta(seconds=3600)  # The core gives up on an all-reduce long before.
_RENDEZVOUS_TIMEOUT = timedelta(seconds=20)  # All members were there a moment ago.
# NCCL connects the channels for each size of message at its first use, and cannot be aborted meanwhile.
_TRIAL_ELEMENTS = 1, 1 << 16, 1 << 22
_changing_variables = threading.Lock()
_log = logging.getLogger("viceroy.ft")


@dataclass(frozen=True)
class Library:
    """What all of a rank's communicators share."""

    name: str
    address: str
    device: torch.device
    credentials: tuple[bytes, bytes] | None
    networks: tuple[str, ...]
    """If there are any, NCCL may use only one of these between hosts."""
    stream: _core.GpuStream | None
    """Torch hands out its streams in turn. On one that FSDP also had, ranks could queue the two kinds of
    collective in different orders, and wait for each other for ever."""


class Communicator:
    """After a failure it is never used again, nor are its keys in the store.

    One thread connects and then starts the all-reduces, a second waits for them in order, and a third aborts.
    """

    def __init__(
        self,
        library: Library,
        native: _core.CollectiveBackend,
        order: _core.ConnectOrder,
        earlier: Communicator | None,
    ) -> None:
        self._library, self._native, self._order = library, native, order
        self._earlier_abort: threading.Thread | None = earlier._aborter if earlier else None
        # The core orders at most one all-reduce for each bucket before it waits.
        self._ordered: queue.SimpleQueue[tuple[Tensor, Tensor] | None] = queue.SimpleQueue()
        self._started: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._group: Any = None
        self._relay: sockets.Relay | None = None
        self._aborted = False
        self._calling = threading.Lock()  # From torch 2.15, an abort frees what a running call still uses.
        self._deadline = threading.Timer(CONNECT_SECONDS, self._fail, ["it took too long to connect"])
        self._deadline.daemon = True
        self._starter, self._waiter = (
            threading.Thread(target=target, name="viceroy-collective", daemon=True)
            for target in (self._start_all, self._wait_for_all)
        )
        self._aborter: threading.Thread = threading.Thread(
            target=self._abort, name="viceroy-abort", daemon=True
        )
        for thread in (self._deadline, self._starter, self._waiter):
            thread.start()

    def all_reduce(self, source: Tensor, result: Tensor) -> None:
        self._ordered.put((source, result))

    def abort(self) -> None:
        if not self._aborted:
            self._aborted = True
            self._aborter.start()
            self._ordered.put(None)

    def join(self) -> None:
        for thread in (self._starter, self._waiter):
            thread.join(ABORT_SECONDS)

    def _fail(self, cause: object) -> None:
        # The first failure is usually a peer's death, which the run reports by itself.
        if not self._aborted and self._order.failures == max(len(self._library.networks), 1):
            text = (
                "viceroy: %s has failed again, so Viceroy's own all-reduce is used between further tries: %s"
            )
            _log.warning(text, self._library.name, cause)
        self._native.failed(self._order.communicator)

    def _use_own_stream(self) -> None:
        if stream := self._library.stream:
            torch.cuda.set_device(self._library.device)
            torch.cuda.set_stream(torch.cuda.ExternalStream(stream.pointer))

    def _start_all(self) -> None:
        try:
            self._use_own_stream()
            self._connect()
            self._try_out()
            self._native.connected(self._order.communicator)
        except Exception as error:
            self._fail(error)
        self._deadline.cancel()
        while buffers := self._ordered.get():
            self._started.put(self._start(*buffers))
        self._started.put(None)
        self._aborter.join()
        self._abort()  # The group may have been made only since.
        self._waiter.join()
        self._group = self._relay = None

    def _start(self, source: Tensor, result: Tensor) -> Callable[[], object]:
        """Returns a function that waits until nothing writes to `result` any longer."""
        if self._aborted:
            return lambda: None
        try:
            return self._call(result.copy_(source))
        except Exception as error:
            self._fail(error)
            return self._wait_for_stream

    def _call(self, tensor: Tensor) -> Callable[[], object]:
        """Starts to add up `tensor` in place, and returns a function that waits for that."""
        options, nccl = dist.AllreduceOptions(), self._library.name == "nccl"
        options.timeout, options.asyncOp = _TIMEOUT, not nccl  # NCCL then runs on this thread's stream.
        with self._calling:
            if self._aborted:
                raise RuntimeError("it was aborted")
            work = self._group.allreduce([tensor], options)
        if nccl:
            ended: torch.cuda.Event = torch.cuda.current_stream().record_event(
                torch.cuda.Event(blocking=True)
            )
            return ended.synchronize

        def wait() -> None:
            try:
                work.wait()  # On a GPU this only orders the stream after it.
            finally:
                self._wait_for_stream()

        return wait

    def _wait_for_stream(self) -> None:
        """Asleep, where the stream's own `synchronize` would take a core from the training loop."""
        if self._library.stream:
            torch.cuda.current_stream().record_event(torch.cuda.Event(blocking=True)).synchronize()

    def _wait_for_all(self) -> None:
        with contextlib.suppress(RuntimeError):  # The other thread meets the same error, and reports it.
            self._use_own_stream()
        while wait := self._started.get():
            try:
                wait()
            except Exception as error:
                self._fail(error)
            self._native.finished()

    def _connect(self) -> None:
        library, order = self._library, self._order
        host, _, number = order.rendezvous.rpartition(":")
        port = int(number)
        if library.credentials:
            self._relay = sockets.Relay.to_gate(host, port, library.credentials)
            host, port = self._relay.host, self._relay.port
        store = dist.PrefixStore(
            str(order.communicator), dist.TCPStore(host, port, timeout=_RENDEZVOUS_TIMEOUT)
        )
        if library.name == "gloo":
            options = torch_private.gloo_options(library.address, _TIMEOUT)
            self._group = dist.ProcessGroupGloo(store, order.rank, order.ranks, options)
            return
        if self._earlier_abort:  # It frees the memory that this one needs.
            self._earlier_abort.join(ABORT_SECONDS)
        options = torch_private.nccl_options(timedelta(seconds=CONNECT_SECONDS))
        options.config.blocking = 0
        if library.networks and not order.one_host:
            options.config.net_name = library.networks[order.failures % len(library.networks)]
        with _changing_variables, _without_watchdog():
            self._group = dist.ProcessGroupNCCL(store, order.rank, order.ranks, options)
        self._group.eager_connect_single_device(library.device)

    def _try_out(self) -> None:
        rank, ranks = self._order.rank, self._order.ranks
        for size in _TRIAL_ELEMENTS if self._library.name == "nccl" else (1,):
            numbers = torch.full((size,), rank + 1.0, dtype=torch.float32, device=self._library.device)
            self._call(numbers)()
            if not (numbers[:: max(1, size // 64)].cpu() == ranks * (ranks + 1) // 2).all():
                raise RuntimeError("a trial gave a wrong sum")

    def _abort(self) -> None:
        if (group := self._group) is None:
            return
        if self._library.name == "nccl":
            # A call may itself be waiting for room behind a stuck kernel, which only the abort can end.
            locked = self._calling.acquire(timeout=ABORT_SECONDS)
            with contextlib.suppress(RuntimeError):
                group.abort()
            if locked:
                self._calling.release()
            return
        # Gloo has no abort, but closes all its connections when any wait times out.
        for peer in set(range(self._order.ranks)) - {self._order.rank}:
            with contextlib.suppress(RuntimeError):
                group.recv([torch.empty(1)], peer, 1).wait(timedelta(milliseconds=1))


@contextlib.contextmanager
def _without_watchdog() -> Iterator[None]:
    """A group reads these when it is made. By default it ends the process when a peer is lost."""
    ours = {
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
        "TORCH_NCCL_BLOCKING_WAIT": "0",
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
        "TORCH_NCCL_ENABLE_MONITORING": "0",
        "TORCH_NCCL_PROPAGATE_ERROR": "0",
    }
    theirs = {name: os.environ.get(name) for name in ours}
    os.environ.update(ours)
    try:
        yield
    finally:
        for name, value in theirs.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})
