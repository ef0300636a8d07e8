"""This process's native side of one-sided memory. It starts at first use, once for each set of settings."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from viceroy import _core, config
from viceroy._base import fast_paths
from viceroy.actor import Future, runtime

from ._local import HOST, Local

if TYPE_CHECKING:
    from viceroy.actor import Instance
    from viceroy.actor.futures import Wait

    from ._buffer import RDMABuffer

R = TypeVar("R")
Credentials = tuple[bytes, bytes] | None

_PATHS = [name for name, _ in _core.bytes_moved()]
_ACTS = {_core.READ: "read", _core.WRITE: "write to", _core.FETCH_ADD: "change", _core.COMPARE_SWAP: "change"}


class RDMAError(RuntimeError):
    """A transfer has failed: the buffer was dropped, or its owner is gone or out of reach."""


class RDMATcpFallbackWarning(Warning):
    """Memory moves between hosts over TCP, and not by RDMA."""


class RDMAReadTransferWarning(Warning):
    """A read is copied twice, because the direct way was refused."""


class RDMAWriteTransferWarning(Warning):
    """A write is copied twice, because the direct way was refused."""


class Part(NamedTuple):
    """One operation of a transfer."""

    verb: int
    buffer: RDMABuffer
    offset: int
    local: Local
    size: int
    operand: int = 0
    expected: int = 0


class Transfer(Future[R]):
    """A transfer that is under way. It goes on whether or not anyone waits for it."""

    def __init__(
        self, engine: _Engine, native: _core.Transfer, parts: Sequence[Part], finish: Callable[[], R]
    ):
        self._engine, self._native, self._parts, self._finish = engine, native, parts, finish

    @property
    def transport(self) -> str:
        """The transport that carried it, or several joined by "+"."""
        if self._outcome is None and self._advance():
            raise RuntimeError("the transfer has not ended")
        return "+".join(name for bit, name in enumerate(_PATHS) if self._native.paths >> bit & 1)

    def _advance(self) -> Wait | None:
        if self._engine.process is not _process:
            raise RuntimeError("this transfer belongs to the process from which this one was forked")
        native: Any = self._native
        if not native.wait(0, 0):
            return native, 0
        parts, failure = self._parts, native.failure()
        if self._outcome is None:
            self._outcome = (None, _error(parts, *failure)) if failure else (self._finish(), None)
            self._parts = ()
        for to_tcp, text in self._engine.settings.take_fallbacks():
            writes = any(part.verb == _core.WRITE for part in parts)
            staged = RDMAWriteTransferWarning if writes else RDMAReadTransferWarning
            warnings.warn(text, RDMATcpFallbackWarning if to_tcp else staged, stacklevel=4)
        return None


def _error(parts: Sequence[Part], index: int, stale: bool, timed_out: bool, cause: str) -> Exception:
    what = (
        f"could not {_ACTS.get(parts[index].verb, 'drop')} {parts[index].buffer!r}" if parts else "it failed"
    )
    if timed_out:
        return TimeoutError(f"{what} in time: {cause}")
    return RDMAError(f"{what}: {'it has been dropped, or its owner has ended' if stale else cause}")


class Exporter(NamedTuple):
    endpoint: _core.Endpoint
    address: str
    credentials: Credentials


class _Engine:
    def __init__(
        self, transport: str, verbs: bool, tcp: bool, bulk: str, streams: int, piece_mb: int
    ) -> None:
        if bulk not in ("auto", "tls", "plain"):
            raise ValueError(f"rdma_bulk must be auto, tls or plain, not {bulk!r}")
        if bulk == "tls" and transport.startswith("verbs"):
            raise ValueError(
                "verbs encrypts nothing, so rdma_transport cannot ask for it while rdma_bulk is tls"
            )
        verbs = verbs and bulk != "tls"
        self.process = _process
        self.transport, self._tcp = transport, tcp
        self._may_use_verbs = transport.startswith("verbs") or (transport == "auto" and verbs)
        self._has_tried_gpu = False
        fast_paths.check(None, verbs=self._may_use_verbs)
        self.settings = _core.MemorySettings(transport, verbs, tcp, bulk == "plain", streams)
        self._transfers = _immortal(_core.Transfers(self.settings, max(piece_mb, 1) << 20))
        self.exporters: dict[tuple[str, str], Exporter] = {}

    @functools.cached_property
    def backend(self) -> str:
        if self._may_use_verbs and is_ibverbs_available():
            return "ibverbs"
        return "tcp" if (self._tcp if self.transport == "auto" else not self._may_use_verbs) else "none"

    def will_use(self, device: int) -> None:
        """Runs the trials of the GPU's fast paths, before the first GPU memory is used."""
        if device != HOST and not self._has_tried_gpu:
            fast_paths.check(device, ipc=self.transport in ("auto", "shared"), verbs=self._may_use_verbs)
            self._has_tried_gpu = True

    def submit(self, parts: Sequence[Part], timeout: float, finish: Callable[[], R]) -> Transfer[R]:
        if timeout < 0:
            raise OverflowError(f"a timeout cannot be negative, but it is {timeout}")
        if math.isnan(timeout):
            raise ValueError("a timeout must be a number")
        operations, on_gpus = [], {}
        for verb, buffer, offset, local, size, operand, expected in parts:
            version = buffer._slot_version + 2 if verb == _core.AWAIT_VERSION else buffer._slot_version
            place = local.address, size, local.device
            operations.append((verb, buffer._peer, buffer._key, version, offset, place, operand, expected))
            if local.device != HOST:
                self.will_use(local.device)
                on_gpus[local.device, local.stream, local.is_tensor] = local
        streams = [
            (at.device, stream) for at in on_gpus.values() if (stream := at.current_stream()) is not None
        ]
        return Transfer(self, self._transfers.submit(operations, streams, timeout, parts), parts, finish)

    def exporter(self, agent: str) -> Exporter:
        """The endpoint for new buffers. It listens on the network only if the program has other hosts."""
        toward = agent if agent.startswith("tcp://") else runtime.network_worker
        key = config.get("rdma_host"), toward
        with self.process.lock:
            if key not in self.exporters:
                host = key[0] or (toward and _core.local_host_toward(toward))
                if not host and self.transport.startswith(("tcp", "verbs")):
                    host = "127.0.0.1"
                credentials = _new_credentials() if host else None
                endpoint = _immortal(_core.Endpoint(self.settings, host, credentials))
                self.exporters[key] = Exporter(endpoint, endpoint.address, credentials)
            return self.exporters[key]


def _new_credentials() -> Credentials:
    """Each endpoint has its own credentials, which travel in its buffers' handles."""
    try:
        return _core.make_credentials()
    except ValueError:  # Built without TLS, so the actors' own links are open too.
        return None


def _immortal(native: R) -> R:
    """Never frees it. Destroying it in a forked child would wait for threads that do not exist there."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(native))
    return native


class _Process:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.engines: dict[tuple[Any, ...], _Engine] = {}
        self.current: tuple[dict[str, Any], _Engine] | None = None
        self.exports: dict[Instance, dict[tuple[_core.Endpoint, int], int]] = {}


_process = _Process()


def engine() -> _Engine:
    if (current := _process.current) and current[0] == config._overrides:
        return current[1]
    overrides = config.get_runtime_config()
    key = (
        config.get("rdma_transport") or os.environ.get("VICEROY_TRANSPORT") or "auto",
        not config.get("rdma_disable_ibverbs"),
        config.get("rdma_allow_tcp_fallback"),
        config.get("rdma_bulk"),
        config.get("rdma_tcp_fallback_parallelism") or int(os.environ.get("VICEROY_STREAMS") or 0),
        config.get("rdma_max_chunk_size_mb"),
    )
    with _process.lock:
        if key not in _process.engines:
            _process.engines[key] = _Engine(*key)
            if len(_process.engines) == 1:
                threading.Thread(target=_clear_returns, name="viceroy-rdma", daemon=True).start()
        _process.current = overrides, _process.engines[key]
        return _process.engines[key]


def _clear_returns() -> None:
    while True:
        _core.clear_returns()


def withdraw_at_actor_end(actor: Instance, endpoint: _core.Endpoint, key: int, version: int) -> None:
    """Withdraws the export when the actor ends.

    Keys are reused, so the record grows only to the most exports that have existed at once.
    """

    def withdraw_all() -> None:
        for (owner, exported_key), exported_version in _process.exports.pop(actor, {}).items():
            owner.withdraw(exported_key, exported_version)

    with _process.lock:
        if actor not in _process.exports:
            actor._at_end.append(withdraw_all)
        _process.exports.setdefault(actor, {})[endpoint, key] = version


@functools.lru_cache(maxsize=4096)
def peer(address: str, credentials: Credentials) -> _core.MemoryOwner:
    return _core.MemoryOwner(address, credentials)


def is_ibverbs_available() -> bool:
    """Whether this machine has an RDMA card that has made a connection."""
    fast_paths.check(None)
    return bool(_core.describe_cards()["cards"])


def get_rdma_backend() -> str:
    """What this process would use between hosts: "ibverbs", "tcp" or "none"."""
    return engine().backend


def bytes_moved() -> dict[str, int]:
    """What this process has read and written by each transport, the all-reduce and healing included."""
    return {name: count for name, count in _core.bytes_moved() if count}


def registrations() -> int:
    """How many of this process's buffers still hold their memory."""
    with _process.lock:
        return sum(
            exporter.endpoint.export_count()
            for one in _process.engines.values()
            for exporter in one.exporters.values()
        )


def _forget_after_fork() -> None:
    global _process
    _process = _Process()


os.register_at_fork(after_in_child=_forget_after_fork)
