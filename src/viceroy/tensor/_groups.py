"""A worker's process groups. Each is made at first use, by its members alone."""

from __future__ import annotations

import contextlib
import datetime
import hashlib
import os
import socket
import threading
from typing import Any
from urllib.parse import urlsplit

import torch
import torch.distributed as dist

from viceroy import gpu
from viceroy._base import sockets, torch_private
from viceroy.actor import context, make_credentials

_JOIN_TIMEOUT = datetime.timedelta(minutes=2)
_TIMEOUT = datetime.timedelta(minutes=30)  # For a rank that is alive to reach a collective.


class Groups:
    """The process groups of one worker."""

    def __init__(self, name: str, rank: int, size: int, hosts: int) -> None:
        self.name, self._rank, self._size, self._hosts = name, rank, size, hosts
        self._server: dist.TCPStore | None = None
        self._store: dist.TCPStore | None = None
        self._groups: dict[tuple[str, tuple[int, ...]], dist.ProcessGroup] = {}
        self._closed = threading.Event()
        self._relay: sockets.Relay | None = None

    def open_store(self) -> tuple[str, int, tuple[bytes, bytes] | None]:
        """On rank 0, starts the store.

        Returns its address, and new credentials if it serves several hosts.
        """
        host, credentials = "127.0.0.1", None
        if self._hosts > 1:
            address = context().actor_instance.actor_id.addr.split("@")[0]
            dialled = urlsplit(address).hostname if address.startswith("tcp://") else None
            host = os.environ.get("VICEROY_HOST") or dialled or socket.gethostname()
            with contextlib.suppress(ValueError):  # Built without TLS, the hosts admit anyone anyway.
                credentials = make_credentials()
        self._server = sockets.serve_store(sockets.LOOPBACK if credentials else host)
        if not credentials:
            return self._server.host, self._server.port, None
        self._relay = sockets.Relay.gate(self._server, host, credentials)
        return self._relay.host, self._relay.port, credentials

    def join(self, host: str, port: int, credentials: tuple[bytes, bytes] | None) -> None:
        """Makes the default group, without which DTensor and much of torch.distributed do not work."""
        if dist.is_initialized():
            raise RuntimeError("the tensor engine needs torch's default process group, and this proc has one")
        if host == "127.0.0.1":
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        self._backend = "gloo"
        if torch.cuda.is_available() and dist.is_nccl_available():
            self._backend = "cpu:gloo,cuda:nccl"
        if self._server:
            host, port = self._server.host, self._server.port
        elif credentials:
            self._relay = sockets.Relay.to_gate(host, port, credentials)
            host, port = self._relay.host, self._relay.port
        store = dist.TCPStore(host, port, timeout=_JOIN_TIMEOUT)
        if self._backend != "gloo":
            self._prepare_nccl(store)
        dist.init_process_group(
            self._backend, store=store, rank=self._rank, world_size=self._size, timeout=_JOIN_TIMEOUT
        )
        store.set_timeout(_TIMEOUT)
        self._store = store

    def _prepare_nccl(self, store: dist.Store) -> None:
        """From torch 2.15 a group connects as it is made, so these variables must be set before the first."""
        device = gpu.my_device()
        os.environ["LOCAL_RANK"] = str(device)  # A group binds to this GPU, and ignores `set_device`.
        store.add(card := f"card/{torch.cuda.get_device_properties(device).uuid}", 1)
        if store.add("cards/counted", 1) == self._size:
            store.set("cards/complete", "")
        store.wait(["cards/complete"])
        if store.add(card, 0) > 1:  # NCCL refuses two ranks on one card, unless they seem to be on two hosts.
            os.environ["NCCL_HOSTID"] = f"rank-{self._rank}"

    def get(self, purpose: str, ranks: tuple[int, ...]) -> dist.ProcessGroup:
        """The group of these ranks.

        Only they make it, where `new_group` would need every proc, in one order.
        """
        if (group := self._groups.get((purpose, ranks))) is None:
            if self._store is None or self._closed.is_set():
                raise RuntimeError("the tensor engine has stopped")
            name: Any = f"{self.name}/{purpose}/{hashlib.sha1(repr(ranks).encode()).hexdigest()}"
            # A store's connection serves one wait at a time, and another stream may be using this one.
            store = self._store.clone()  # type: ignore[attr-defined]
            group = torch_private.new_group(ranks, self._rank, self._backend, store, name, _TIMEOUT)
            self._groups[purpose, ranks] = group
        return group

    def discard(self, purpose: str) -> None:
        """Ends the groups of that purpose. Closing their connections releases the peers that wait on them."""
        for key in [key for key in list(self._groups) if key[0] == purpose]:
            self._end(self._groups.pop(key))

    def _end(self, group: dist.ProcessGroup | None) -> None:
        if self._backend == "gloo":
            dist.destroy_process_group(group)
        else:
            # An orderly end would wait for peers that may be dead.
            torch_private.abort_process_group(group)

    def close(self) -> None:
        self._closed.set()
        if self._store is not None:
            self._end(None)
        self._groups.clear()
        self._store = self._server = self._relay = None
