"""Chooses whether NCCL, RCCL or Gloo may carry the all-reduce between replicas, and takes orders."""

from __future__ import annotations

import hashlib
import os
import socket
import threading
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from viceroy import _core
from viceroy._base import routes, sockets
from viceroy._base.fabric import nccl_networks
from viceroy.ft._collective.communicator import ABORT_SECONDS, CONNECT_SECONDS, Communicator, Library
from viceroy.ft.seat import Seat


def backend_for(reduce: str, seat: Seat, device: torch.device, suitable: bool) -> CollectiveBackend | None:
    """None if only Viceroy's own all-reduce may be used.

    "auto" takes NCCL only if it is `suitable`. It is not if a driver that NCCL calls has failed its trial.
    """
    if reduce not in ("auto", "viceroy", "nccl", "gloo"):
        raise ValueError(f"reduce must be auto, viceroy, nccl or gloo, not {reduce!r}")
    has_nccl = device.type != "cpu" and dist.is_nccl_available()
    if reduce == "nccl" and not has_nccl:
        raise ValueError("an all-reduce through NCCL needs a model on a GPU, and a PyTorch that has NCCL")
    if reduce in ("nccl", "gloo"):
        if seat.network and seat.network.credentials and seat.network.bulk != "plain":
            raise ValueError(f"{reduce} encrypts nothing, so it needs bulk traffic to be set to plain")
        return CollectiveBackend(reduce, seat, device, (), required=True)
    if reduce == "viceroy" or not suitable or not has_nccl or not _allows_nccl(seat):
        return None
    networks = nccl_networks() if seat.network else ()
    if not networks and torch.cuda.device_count() < 2:
        return None
    return CollectiveBackend("nccl", seat, device, networks, required=False)


def _allows_nccl(seat: Seat) -> bool:
    if not seat.network:
        return (os.environ.get("VICEROY_TRANSPORT") or "auto") == "auto"
    return seat.network.bulk != "tls" and seat.network.transport == "auto"


def _own_address(seat: Seat) -> str:
    if not seat.lighthouse.startswith("tcp://"):
        return sockets.LOOPBACK
    if seat.network and seat.network.host:
        return seat.network.host
    return routes.own_address_toward(routes.host_of(seat.lighthouse))


def _identities(device: torch.device) -> tuple[int, int]:
    """Of this host, as NCCL tells hosts apart, and of the device."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    host = os.environ.get("NCCL_HOSTID") or f"{socket.gethostname()} {boot}"
    card: Any = torch.cuda.get_device_properties(device) if device.type != "cpu" else None
    place = card and (boot, card.pci_domain_id, card.pci_bus_id, card.pci_device_id, str(card.uuid))
    of_host, of_device = (int.from_bytes(hashlib.sha256(str(x).encode()).digest()[:8]) for x in (host, place))
    return of_host, of_device


class CollectiveBackend:
    """Its own thread only passes orders on, so that no stuck call of the library can hold up an abort."""

    def __init__(
        self, name: str, seat: Seat, device: torch.device, networks: tuple[str, ...], required: bool
    ) -> None:
        self.name = name
        address = _own_address(seat)
        credentials = seat.network.credentials if seat.network else None
        self._store = sockets.serve_store(sockets.LOOPBACK if credentials else address)
        self._listener = sockets.Relay.gate(self._store, address, credentials) if credentials else self._store
        host, card = _identities(device)
        self.native = _core.CollectiveBackend(
            f"{self._listener.host}:{self._listener.port}",
            host=host,
            device=card,
            fabric=bool(networks),
            required=required,
        )
        self._library = Library(
            name,
            address,
            device,
            credentials,
            networks,
            None if device.type == "cpu" else _core.GpuStream(device.index),
        )
        self._thread = threading.Thread(target=self._dispatch, name="viceroy-backend", daemon=True)
        # A communicator cannot be aborted while it connects, and torch would let that take half an hour.
        if name == "nccl":
            os.environ.setdefault("TORCH_NCCL_NONBLOCKING_TIMEOUT", str(CONNECT_SECONDS))

    def use(self, send_buffer: Tensor, result: Tensor) -> None:
        """Sets the buffers from which and into which it adds up."""
        self._buffers = send_buffer.view(torch.int8), result.view(torch.int8)
        if self._thread.ident is None:
            self._thread.start()

    def _dispatch(self) -> None:
        current: Communicator | None = None
        while not isinstance(order := self.native.take(), _core.BackendClosed):
            if isinstance(order, _core.ConnectOrder):
                current = Communicator(self._library, self.native, order, current)
            elif current and isinstance(order, _core.AllReduceOrder):
                dtype = getattr(torch, order.dtype.name)
                current.all_reduce(
                    *(b[order.offset : order.offset + order.size].view(dtype) for b in self._buffers)
                )
            elif current:
                current.abort()
        if current:
            current.join()
        del self._buffers  # They keep the member alive, which keeps `native` alive.

    def join(self) -> None:
        """After the member has closed."""
        self._thread.join(2 * ABORT_SECONDS)
