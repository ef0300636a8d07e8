"""Runs the all-reduce between replicas through PyTorch's NCCL, RCCL or Gloo."""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import threading
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from viceroy import _core
from viceroy._base import sockets
from viceroy.ft.seat import Seat

_TIMEOUT = timedelta(seconds=120)  # A last resort: the lighthouse finds a lost peer long before.
_MEETING_TIMEOUT = timedelta(seconds=20)  # All are known to be there, or to have just been.
_ABORT_SECONDS = 5.0
_POLL_SECONDS = 1e-4
_log = logging.getLogger("viceroy.ft")


def courier_for(reduce: str, seat: Seat, device: torch.device) -> Courier | None:
    if reduce not in ("viceroy", "nccl", "gloo"):
        raise ValueError(f"reduce must be viceroy, nccl or gloo, not {reduce!r}")
    if reduce == "nccl" and (device.type == "cpu" or not dist.is_nccl_available()):
        raise ValueError("an all-reduce through NCCL needs a model on a GPU, and a PyTorch that has NCCL")
    if reduce != "viceroy" and seat.network and seat.network.credentials and seat.network.bulk == "tls":
        raise ValueError(f"{reduce} encrypts nothing, so it needs bulk traffic to be set to plain")
    credentials = seat.network.credentials if seat.network else None
    return None if reduce == "viceroy" else Courier(reduce, _own_host(seat), device, credentials)


def _own_host(seat: Seat) -> str:
    if not seat.lighthouse.startswith("tcp://"):
        return "127.0.0.1"
    if seat.network and seat.network.host:
        return seat.network.host
    return sockets.address_toward(seat.lighthouse.removeprefix("tcp://").rpartition(":")[0].strip("[]"))


class Courier:
    """Its own thread only passes orders on, so that no stuck call of the library can hold up the next."""

    def __init__(
        self, backend: str, host: str, device: torch.device, credentials: tuple[bytes, bytes] | None
    ) -> None:
        self.backend, self.host, self.device, self.credentials = backend, host, device, credentials
        self._store = sockets.serve_store(sockets.LOOPBACK if credentials else host)
        self._door = sockets.Relay.gate(self._store, host, credentials) if credentials else self._store
        self.native = _core.Courier(f"{self._door.host}:{self._door.port}")
        self._thread = threading.Thread(target=self._dispatch, name="viceroy-courier", daemon=True)

    def use(self, total: Tensor) -> None:
        """The sum that it is to add up from now on."""
        self.total = total.view(torch.int8)
        if self._thread.ident is None:
            self._thread.start()

    def _dispatch(self) -> None:
        group: _Group | None = None
        while not isinstance(order := self.native.take(), _core.CourierClosed):
            if group and (isinstance(order, _core.Recall) or order.group != group.name):
                group.abandon()
            if isinstance(order, _core.Errand):
                if not group or order.group != group.name:
                    group = _Group(self, order, group)
                group.run(order)
        if group:
            group.abandon()
            group.join()

    def join(self) -> None:
        self._thread.join(2 * _ABORT_SECONDS)


class _Group:
    """One communicator. After a failure it is never used again, nor are its keys and its buffer."""

    def __init__(self, courier: Courier, first: _core.Errand, earlier: _Group | None) -> None:
        self.name = first.group
        self._courier, self._first = courier, first
        self._before: threading.Thread | None = earlier._aborter if earlier else None
        self._errands: queue.SimpleQueue[_core.Errand | None] = queue.SimpleQueue()  # One at a time.
        self._backend: Any = None
        self._relay: sockets.Relay | None = None
        self._buffer = torch.empty(0, dtype=torch.int8)
        self._abandoned = False
        self._worker = threading.Thread(target=self._work, name="viceroy-collective", daemon=True)
        self._aborter: threading.Thread = threading.Thread(
            target=self._abort, name="viceroy-abort", daemon=True
        )
        self._worker.start()

    def run(self, errand: _core.Errand) -> None:
        if self._abandoned:
            self._courier.native.answer(errand.serial, 0)
        else:
            self._errands.put(errand)

    def abandon(self) -> None:
        if not self._abandoned:
            self._abandoned = True  # First, since an aborted kernel looks finished.
            self._aborter.start()
            self._errands.put(None)

    def join(self) -> None:
        for thread in (self._aborter, self._worker):
            thread.join(_ABORT_SECONDS)

    def _work(self) -> None:
        device = self._courier.device
        if device.type != "cpu":
            torch.cuda.set_device(device)
            torch.cuda.set_stream(torch.cuda.Stream(device))
        while errand := self._errands.get():
            try:
                total = self._add_up(errand).data_ptr()
            except Exception as error:
                total = 0
                if not self._abandoned:
                    _log.warning("viceroy: an all-reduce through %s failed: %s", self._courier.backend, error)
            self._courier.native.answer(errand.serial, 0 if self._abandoned else total)
        self._aborter.join()
        self._abort()  # It may have been made only since.
        self._backend = self._relay = None

    def _connect(self) -> None:
        courier, first = self._courier, self._first
        host, _, number = first.meeting_point.rpartition(":")
        port = int(number)
        if courier.credentials:
            self._relay = sockets.Relay.to_gate(host, port, courier.credentials)
            host, port = self._relay.host, self._relay.port
        store = dist.PrefixStore(self.name, dist.TCPStore(host, port, timeout=_MEETING_TIMEOUT))
        options: Any
        if courier.backend == "gloo":
            options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            options._timeout, options._threads = _TIMEOUT, 1
            options._devices = [dist.ProcessGroupGloo.create_device(hostname=courier.host)]
            self._backend = dist.ProcessGroupGloo(store, first.rank, first.ranks, options)
            return
        if self._before:
            self._before.join(_ABORT_SECONDS)
        options = dist.ProcessGroupNCCL.Options()
        options._timeout, options.config.blocking = _TIMEOUT, 0
        with _without_watchdog():
            self._backend = dist.ProcessGroupNCCL(store, first.rank, first.ranks, options)

    def _add_up(self, errand: _core.Errand) -> Tensor:
        courier = self._courier
        nccl, gpu = courier.backend == "nccl", courier.device.type != "cpu"
        if len(self._buffer) < errand.size:
            where = courier.device if nccl else "cpu"
            self._buffer = torch.empty(
                errand.size, dtype=torch.int8, device=where, pin_memory=gpu and not nccl
            )
        buffer = self._buffer[: errand.size].copy_(courier.total[errand.offset : errand.offset + errand.size])
        if self._backend is None and not self._abandoned:
            self._connect()
        if self._abandoned:
            return buffer
        work = self._backend.allreduce([buffer.view(getattr(torch, errand.dtype.name))])
        while nccl and not work.is_completed():  # Its `wait` only orders streams.
            if self._abandoned:
                return buffer
            time.sleep(_POLL_SECONDS)
        work.wait()
        return buffer

    def _abort(self) -> None:
        if (backend := self._backend) is None:
            return
        with contextlib.suppress(RuntimeError):
            if self._courier.backend == "nccl":
                backend.abort()
            else:  # Gloo has no abort, but closes all its connections when any wait times out.
                for peer in set(range(self._first.ranks)) - {self._first.rank}:
                    with contextlib.suppress(RuntimeError):
                        backend.recv([torch.empty(1)], peer, 1).wait(timedelta(milliseconds=1))


@contextlib.contextmanager
def _without_watchdog() -> Any:
    """A group reads these when it is made. By default it ends the process when a peer is lost."""
    ours = {
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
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
