"""TorchFT's `LighthouseServer`, and how a Manager finds its seat at one."""

from __future__ import annotations

import logging
import os
import re
import secrets
import socket
import threading
import time
import weakref
from dataclasses import replace
from datetime import timedelta
from typing import NoReturn

from viceroy.ft.lighthouse import Lighthouse, term_by_clock
from viceroy.ft.seat import Network, Seat, from_environment, network_from_environment

_ANY_NUMBER = 2**32 - 1
_RANDOM_BITS = 20
_log = logging.getLogger("viceroy.ft")


def _network(address: str) -> Network | None:
    """TorchFT's http:// admits anyone, unless there are credentials."""
    if address.startswith("ipc://"):
        return None
    return network_from_environment(None if address.startswith("tcp://") else "trust_all_connections")


def _native(address: str) -> str:
    return (
        address
        if address.startswith(("ipc://", "tcp://"))
        else "tcp://" + address.removeprefix("http://").rstrip("/")
    )


def _keep(lighthouse: Lighthouse, stopped: threading.Event) -> None:
    while not stopped.is_set():
        for event in lighthouse.take_events(0.05):
            _log.log(logging.DEBUG if event["event"] == "commit" else logging.INFO, "%s", event)
            if event["event"] == "commit":
                lighthouse.logged(event["round"])


def _stop(thread: threading.Thread, stopped: threading.Event) -> None:
    stopped.set()
    if thread is not threading.current_thread():
        thread.join()


class LighthouseServer:
    """Serves one job. It waits `join_timeout_ms` for more replicas before the first step, and leaves out one
    that is silent for `heartbeat_timeout_ms`. It acts on events, so `quorum_tick_ms` has nothing to set."""

    def __init__(
        self,
        bind: str,
        min_replicas: int,
        join_timeout_ms: int | None = None,
        quorum_tick_ms: int | None = None,
        heartbeat_timeout_ms: int | None = None,
    ) -> None:
        absence = max(0.5, (heartbeat_timeout_ms or 1000) / 1000)
        lighthouse = Lighthouse(
            os.environ.get("VICEROY_JOB", "job"),
            _ANY_NUMBER,
            min_replicas=min_replicas,
            address=_native(bind),
            network=_network(bind),
            term=term_by_clock(),
            last={},
            start_grace=(100 if join_timeout_ms is None else join_timeout_ms) / 1000,
            absence_timeout=absence,
            silence_timeout=max(60.0, 2 * absence),  # Nobody is there to restart what it evicts.
        )
        self._address = lighthouse.address
        stopped = threading.Event()
        thread = threading.Thread(target=_keep, args=(lighthouse, stopped), daemon=True)
        thread.start()
        self._stop = weakref.finalize(self, _stop, thread, stopped)

    def address(self) -> str:
        """What replicas give as `lighthouse_addr`."""
        named = re.sub(r"^tcp://(\[::\]|0\.0\.0\.0):", f"tcp://{socket.gethostname()}:", self._address)
        return named.replace("tcp://", "http://")

    def shutdown(self) -> None:
        """Stops serving."""
        self._stop()


def _variable(name: str, argument: str) -> str:
    if name not in os.environ:
        raise ValueError(f"a Manager needs {argument} or {name}, unless `viceroy run --replicas` starts it")
    return os.environ[name]


def seat_for(
    lighthouse: str | None,
    replica_id: str | None,
    rank: int | None,
    ranks: int | None,
    store: tuple[str | None, int | None],
    timeout: float,
) -> Seat:
    """The seat of a Manager that `viceroy run` did not start, from its arguments and the environment."""
    lighthouse = (
        lighthouse
        or os.environ.get("VICEROY_LIGHTHOUSE")
        or _variable("TORCHFT_LIGHTHOUSE", "lighthouse_addr")
    )
    # Ids need not be unique, but their numbers give the replicas their order.
    number = re.search(r"\d*$", replica_id or "")
    order = int(number[0] or 0) % (_ANY_NUMBER >> _RANDOM_BITS) if number else 0
    replica = str(order << _RANDOM_BITS | secrets.randbits(_RANDOM_BITS))
    seat = from_environment(_native(lighthouse), _network(lighthouse), replica, rank, ranks)
    return seat if seat.ranks == 1 else _as_first_rank_has_it(seat, *store, timeout)


def _as_first_rank_has_it(seat: Seat, host: str | None, port: int | None, timeout: float) -> Seat:
    """The seat with rank 0's replica and incarnation.

    The store of torchrun outlives a restart, so each rank asks under a new random name, and cannot be given
    an earlier answer.
    """
    from torch.distributed import PrefixStore, TCPStore

    host = host or _variable("MASTER_ADDR", "store_addr")
    port = port or int(_variable("MASTER_PORT", "store_port"))
    store = PrefixStore("viceroy", TCPStore(host, port, timeout=timedelta(seconds=timeout)))
    if seat.rank:
        name = secrets.token_hex(8)
        store.set(f"asks/{seat.rank}", name)
        replica, incarnation = map(int, store.get(name).split())
        store.set(f"heard/{incarnation}/{seat.rank}", "")
        return replace(seat, replica=replica, incarnation=incarnation)
    deadline = time.monotonic() + timeout
    for rank in range(1, seat.ranks):
        while not store.check([f"heard/{seat.incarnation}/{rank}"]):
            if time.monotonic() > deadline:
                raise TimeoutError(f"rank {rank} made no Manager within {timeout:g} s")
            store.set(store.get(f"asks/{rank}").decode(), f"{seat.replica} {seat.incarnation}")
            time.sleep(0.005)
    return seat


def __getattr__(name: str) -> NoReturn:
    if name in ("LighthouseClient", "ManagerServer", "ManagerClient", "Quorum", "QuorumMember"):
        raise NotImplementedError(
            f"Viceroy does not have TorchFT's {name}: its lighthouse has another protocol"
        )
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
