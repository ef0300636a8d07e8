"""Making machines into hosts, and reaching them."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn

from viceroy import _core, config
from viceroy._core import Access, HostCommand
from viceroy.compat.settings import ChannelTransport

from . import runtime
from ._context import context
from ._hosts import HostMesh
from ._launch import start_agent
from ._procs import milliseconds
from ._shape import Extent, Shape
from .futures import Future, in_background

if TYPE_CHECKING:
    from pathlib import Path

    Pem = bytes | Path

TRUST_ALL = "trust_all_connections"

_transport: ChannelTransport | str | None = None
_gateway: str | None = None


def make_credentials() -> tuple[bytes, bytes]:
    """A new job's `ca` and `private_key`. Whoever holds them can run code on its workers."""
    return _core.make_credentials()


def _access(ca: Pem | str, private_key: Pem | None) -> Access:
    if ca == TRUST_ALL:
        if private_key is not None:
            raise ValueError(f"private_key has no use with ca={TRUST_ALL!r}")
        return Access.anyone()
    if isinstance(ca, str) or isinstance(private_key, str):
        raise ValueError(f"ca and private_key must be PEM bytes or a Path, or else ca must be {TRUST_ALL!r}")
    if private_key is None:
        raise ValueError("a `ca` needs the `private_key` that was made with it")
    return Access.holders_of(
        *(pem if isinstance(pem, bytes) else pem.read_bytes() for pem in (ca, private_key))
    )


def _parse(address: str) -> tuple[str, str]:
    """The address to dial and the one to bind, from `[proc-id@]public[@bound]`."""
    urls = re.split(r"@(?=[a-z]+://)", address)
    urls = [
        re.sub("^inproc://", f"ipc://@viceroy-inproc-{os.getpid()}-", url) for url in urls if "://" in url
    ]
    if any(url.startswith("tcp://*") for url in urls):
        raise NotImplementedError(f"{address!r} names no machine; write tcp://NAME:PORT@tcp://0.0.0.0:PORT")
    if len(urls) not in (1, 2) or not all(re.fullmatch(r"ipc://.+|tcp://.+:(fd)?\d+", url) for url in urls):
        raise ValueError(f"{address!r} is not an address of the form tcp://host:port or ipc://path")
    return urls[0], urls[-1]


def _listen(public: str, bound: str) -> tuple[str, int]:
    import socket

    if inherited := re.fullmatch(r"tcp://.+:fd(\d+)", bound):
        adopted = socket.socket(fileno=int(inherited[1]))
        adopted.listen(socket.SOMAXCONN)
        adopted.setblocking(False)
        adopted.set_inheritable(False)
        public, listener = re.sub(r":fd\d+$", ":0", public), adopted.detach()
    else:
        if (path := _socket_file(bound)) and path.is_socket():
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(str(path)) != 0:
                    path.unlink()  # Left by a worker that was killed.
        listener = _core.listen(bound)
    return _core.with_bound_port(public, listener), listener


def _socket_file(address: str) -> Path | None:
    from pathlib import Path

    return Path(address[6:]) if re.match("ipc://[^@]", address) else None


_monitors: list[int] = []


def drain_workers() -> None:
    """Makes the workers that this process has started end once they have no proc with a lease."""
    for monitor in _monitors:
        os.kill(monitor, signal.SIGUSR1)


def start_worker(private_key: Pem | None, ca: Pem | str, address: str) -> tuple[str, Callable[[], None]]:
    """Starts a worker. Returns the address to attach to, and a function that waits for its end.

    An agent that is killed is followed by another at the same address, unless that keeps happening.
    """
    public, bound = _parse(address)
    access = _access(ca, private_key)
    public, listener = _listen(public, bound)
    agent, link = start_agent(public, listener, access, None)
    os.close(link)
    _monitors.append(agent)

    def wait() -> None:
        try:
            status = os.waitstatus_to_exitcode(os.waitpid(agent, 0)[1])
        except KeyboardInterrupt:
            os.kill(agent, signal.SIGHUP)
            os.waitpid(agent, 0)
            raise
        finally:
            _monitors.remove(agent)
            if path := _socket_file(bound):
                with contextlib.suppress(OSError):
                    path.unlink()
        if status != 0:
            raise RuntimeError(f"the host at {public} ended with status {status}, and was not shut down")

    return public, wait


def run_worker_loop_until_shutdown(*, private_key: Pem | None = None, ca: Pem | str, address: str) -> None:
    """Makes this machine a host, for one client after another, until one of them shuts it down."""
    start_worker(private_key, ca, address)[1]()


def run_worker_loop_forever(*, private_key: Pem | None = None, ca: Pem | str, address: str) -> NoReturn:
    """Like `run_worker_loop_until_shutdown`, and then ends the process."""
    run_worker_loop_until_shutdown(private_key=private_key, ca=ca, address=address)
    if threading.current_thread() is threading.main_thread():
        sys.exit(0)
    sys.stdout.flush()
    os._exit(0)


def start_worker_loop_forever(*, private_key: Pem | None = None, ca: Pem | str, address: str) -> Future[None]:
    """Starts the worker, and returns a future for its lifetime."""
    return in_background(start_worker(private_key, ca, address)[1])


def _expect(addresses: list[str], access: Access, agent: str, gateway: bool = False, via: str = "") -> None:
    limits = [
        milliseconds(config.seconds(key))
        for key in ("mesh_attach_config_timeout", "message_delivery_timeout")
    ]
    if remote := [address for address in addresses if address.startswith("tcp://")]:
        runtime.network_worker = remote[0]
    commands = [
        HostCommand.attach(address, access, gateway, limits[0], limits[1], via) for address in addresses
    ]
    _core.command_hosts([agent] * len(commands), commands, True, None)


class _Attached(HostMesh):
    _whole = True

    def __init__(self, workers: list[str | Future[str]], access: Access, via: list[str]) -> None:
        super().__init__([], Shape.of(Extent(["hosts"], [len(workers)])))
        self._workers, self._access, self._via = workers, access, via
        del self._all_addresses

    @functools.cached_property
    def _all_addresses(self) -> list[str]:  # type: ignore[override]
        """Waits for the addresses that are futures, when the mesh is first used."""
        addresses = [_parse(w if isinstance(w, str) else w.get())[0] for w in self._workers]
        here = context().actor_instance.actor_id.addr
        for via in dict.fromkeys(self._via):
            behind = [a for a, way in zip(addresses, self._via, strict=True) if way == via and a != via]
            _expect([via], self._access, here)
            if behind:
                _expect(behind, self._access, here, via=via)
                _expect(behind, self._access, via)
        if not self._via:
            _expect(addresses, self._access, _gateway or here)
        self._greeting = HostMesh(addresses, self._shape).initialized
        return addresses

    @property
    def initialized(self) -> Future[bool]:
        self._addresses()
        return self._greeting


def attach_to_workers(
    *,
    private_key: Pem | None = None,
    ca: Pem | str,
    workers: Sequence[str | Future[str]],
    name: str | None = None,
    via: str | Sequence[str] | None = None,
) -> HostMesh:
    """Returns at once a mesh with the dimension `hosts`. Errors in reaching them show in `initialized`.

    With `via`, the address at which this process can reach one worker, all are reached through that one.
    It may also be a list, with an address for each worker.
    """
    if isinstance(workers, str) or not workers:
        raise ValueError("workers must be a list of at least one address")
    ways = [via] * len(workers) if isinstance(via, str) else via or []
    if ways and len(ways) != len(workers):
        raise ValueError("via must be one address, or one for each worker")
    hosts = _Attached(list(workers), _access(ca, private_key), [_parse(way)[0] for way in ways])
    if all(isinstance(worker, str) for worker in workers):
        hosts._addresses()
    return hosts


def attach(addr: str, *, private_key: Pem | None = None, ca: Pem | str = TRUST_ALL) -> None:
    """Reaches every other host through this one worker. It must come before any other use of the runtime."""
    global _gateway
    if runtime.started():
        raise RuntimeError("attach() must be called before the runtime has started")
    access, _gateway = _access(ca, private_key), _parse(addr)[0]
    _expect([_gateway], access, context().actor_instance.actor_id.addr, gateway=True)


def enable_transport(transport: ChannelTransport | str) -> None:
    """Checks the choice as Monarch does. A client here only dials, so it needs no transport to listen on."""
    global _transport
    if isinstance(transport, str) and "://" not in transport:
        transport = ChannelTransport(transport)
    if isinstance(transport, ChannelTransport) and transport.name.startswith(("Quic", "Meta")):
        raise NotImplementedError(f"Viceroy does not have the transport {transport.name}")
    if transport != _transport and (_transport is not None or (runtime.started() and not runtime.launched)):
        raise RuntimeError(
            "enable_transport() must be called with one transport, before the runtime has started"
        )
    _transport = transport
    config.configure(default_transport=transport)


def hosts_from_config(name: str) -> HostMesh:
    """Two workers on this machine, which end with this process. For trying things out."""
    workers = [start_worker(None, TRUST_ALL, _core.unique_address())[0] for _ in range(2)]
    return attach_to_workers(ca=TRUST_ALL, workers=workers, name=name)
