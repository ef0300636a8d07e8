"""How nodes that each have a command of their own, as under torchrun, become one run.

Every node starts a worker. The *head* listens where torchrun's nodes would meet, and is the run's controller.
Each other node tells it of its worker, on a link that both ends authenticate, and waits there for the exit
status. A node that comes when the group is complete waits to take the place of one that is lost.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import json
import queue
import signal
import socket
import ssl
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from viceroy._base import routes, sockets
from viceroy._base.text import printable, say
from viceroy._base.usage import UsageError
from viceroy.actor import HostMesh, attach_to_workers
from viceroy.actor.workers import TRUST_ALL, start_worker
from viceroy.ft.seat import read_credentials
from viceroy.job.worker_job import Worker, tcp
from viceroy.launch.watch import Watch
from viceroy.settings.run import MAX_PROCS, RunConfig
from viceroy.settings.torchrun import TorchrunConfig

_HELLO_SECONDS = 10.0
_RETRY_SECONDS = 0.2
_PROBE_SECONDS = 2.0
_OWN_SIGNAL_SECONDS = 1.0  # A scheduler signals all nodes, and the head must not count that twice.
_LONGEST_LINE = 1 << 20

Credentials = tuple[bytes, bytes] | None


@dataclass(frozen=True)
class Node:
    """What a node says of itself."""

    name: str
    rank: int | None
    """None where the nodes have no `--node-rank`."""
    address: str
    arguments: list[str]


def _credentials(config: RunConfig) -> Credentials:
    try:
        return None if config.credentials == TRUST_ALL else read_credentials(Path(config.credentials))
    except OSError as error:
        raise UsageError(
            f"Cannot read {error.filename}: {error.strerror}. Make it with `viceroy credentials DIR`."
        ) from None


def _terms(flags: TorchrunConfig, config: RunConfig) -> dict[str, Any]:
    """What all nodes must have alike."""
    return {"--rdzv-id": flags.rdzv_id, "--nnodes": flags.nodes, "--nproc-per-node": config.procs_per_host}


def _start_worker(flags: TorchrunConfig, credentials: Credentials, own_address: str) -> str:
    """It ends with this process. A scheduler's SIGTERM must leave it to carry the last checkpoint."""
    ca, private_key = credentials or (TRUST_ALL, None)
    before = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        return start_worker(private_key, ca, tcp(flags.local_addr or own_address, 0))[0]
    except (OSError, ValueError, RuntimeError) as error:
        raise UsageError(f"Cannot start this node's worker: {error}.") from None
    finally:
        signal.signal(signal.SIGTERM, before)


def _listen(host: str, port: int, is_head: bool) -> socket.socket:
    """At the endpoint's address. If that is not how others reach this node, at all of its addresses."""
    family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    own_name = host != "localhost" and host.partition(".")[0] == socket.gethostname().partition(".")[0]
    if not (own_name and str(address[0]).startswith("127.")):  # Debian gives its own name such an address.
        try:
            return socket.create_server(address, family=family, backlog=MAX_PROCS)
        except OSError as error:
            if not is_head or error.errno != errno.EADDRNOTAVAIL:  # It may be behind a service's address.
                raise
    return socket.create_server(("", port), family=family, backlog=MAX_PROCS)


class _Link:
    """Lines of JSON. The kernel ends it about a minute after the other machine has fallen silent."""

    def __init__(self, link: socket.socket, credentials: Credentials, is_head: bool) -> None:
        link.settimeout(_HELLO_SECONDS)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in [(socket.TCP_KEEPIDLE, 30), (socket.TCP_KEEPINTVL, 10), (socket.TCP_KEEPCNT, 6)]:
            link.setsockopt(socket.IPPROTO_TCP, option, value)
        if credentials:
            context = sockets.tls_context(is_head, *(pem.decode("latin-1") for pem in credentials))
            link = context.wrap_socket(link, server_side=is_head)
        self.socket, self._buffer = link, b""

    def send(self, **fields: Any) -> None:
        self.socket.sendall(json.dumps(fields).encode() + b"\n")

    def receive(self, seconds: float) -> dict[str, Any] | None:
        """None if nothing has come by then. Raises OSError or ValueError."""
        self.socket.settimeout(seconds)
        while b"\n" not in self._buffer:
            try:
                data = self.socket.recv(1 << 16)
            except TimeoutError as error:
                if error.errno:  # The kernel's, for a silent machine.
                    raise
                return None
            if not data or len(self._buffer) > _LONGEST_LINE:
                raise ConnectionError("the link has ended")
            self._buffer += data
        line, self._buffer = self._buffer.split(b"\n", 1)
        return dict(json.loads(line))


class Head:
    """It is also the run's `HostProvider`."""

    current: ClassVar[Head | None] = None
    preemptible = False

    def __init__(self, flags: TorchrunConfig, config: RunConfig, listener: socket.socket) -> None:
        self._flags, self._terms, self._listener = flags, _terms(flags, config), listener
        self._credentials = _credentials(config)
        self._arrivals: queue.Queue[tuple[Node, threading.Thread]] = queue.Queue(2 * MAX_PROCS)
        self._room = threading.Semaphore(2 * MAX_PROCS)
        self._attending: list[threading.Thread] = []
        self._address = ""  # The one at which the other nodes have reached it.
        self._ended = threading.Event()
        self.status = 1
        """The other nodes end with it."""

    @staticmethod
    def open(flags: TorchrunConfig, config: RunConfig) -> Head | None:
        """None if another node is the head."""
        static, (host, port) = flags.rdzv_backend == "static", flags.endpoint
        told = flags.node_rank == 0 if static else None
        if not static and "is_host" in flags.options:
            told = flags.options["is_host"].lower() in ("1", "true", "t", "yes", "y")
        if told is False:
            return None
        try:
            listener = _listen(host, port, bool(told))
        except OSError as error:
            if told:
                raise UsageError(f"The head node cannot listen at {host}, port {port}: {error}.") from None
            return None  # The address is another machine's, or another node on this one has come first.
        with contextlib.ExitStack() as stack:
            head = Head(flags, config, stack.enter_context(listener))
            stack.pop_all()
        return head

    def __enter__(self) -> Self:
        Head.current = self
        threading.Thread(target=self._accept, name="rendezvous", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        deadline = time.monotonic() + _PROBE_SECONDS
        for thread in list(self._attending):
            thread.join(max(0.0, deadline - time.monotonic()))

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (Head, "current")  # The manager is in this process.

    def _accept(self) -> None:
        with contextlib.suppress(OSError):  # It has been closed.
            while self._room.acquire():
                link, _ = self._listener.accept()
                threading.Thread(target=self._attend, args=[link], name="rendezvous", daemon=True).start()

    def _attend(self, connection: socket.socket) -> None:
        """Whoever lacks the credentials, or says nothing, is dropped."""
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            stack.callback(self._room.release)
            link = _Link(stack.enter_context(connection), self._credentials, is_head=True)
            stack.enter_context(link.socket)
            hello = link.receive(_HELLO_SECONDS) or {}
            if name := next((name for name, own in self._terms.items() if hello["terms"][name] != own), None):
                return link.send(
                    refused=f"it has {name} {self._terms[name]}, and this node {hello['terms'][name]}"
                )
            link.send(welcome=True)
            if not self._address or self._address.startswith("127."):
                self._address = link.socket.getsockname()[0]
            self._attending.append(thread := threading.current_thread())
            stack.callback(self._attending.remove, thread)
            with contextlib.suppress(queue.Full):
                self._arrivals.put_nowait((Node(**hello["node"]), thread))
            while not self._ended.is_set():
                if message := link.receive(_RETRY_SECONDS):
                    Watch.stop_once(int(message["signal"]))
            link.send(status=self.status)

    def _next_arrival(self, seconds: float) -> Node | None:
        with contextlib.suppress(queue.Empty):
            node, attending = self._arrivals.get(timeout=seconds)
            return node if attending.is_alive() else None
        return None

    def gather(self, arguments: list[str]) -> list[Node]:
        """Waits for the other nodes, and starts this one's worker. Returns them all, by rank."""
        flags, deadline = self._flags, time.monotonic() + self._flags.join_seconds
        others: dict[int, Node] = {}
        while len(others) + 1 < flags.nodes:
            if time.monotonic() > deadline:
                lacking = ", ".join(str(rank) for rank in range(1, flags.nodes) if rank not in others)
                raise UsageError(
                    f"Only {len(others) + 1} of {flags.nodes} nodes have come within {flags.join_seconds:g} s"
                    + f"; node {lacking} has not" * (flags.rdzv_backend == "static")
                    + "."
                )
            if node := self._next_arrival(_RETRY_SECONDS):
                others[len(others) + 1 if node.rank is None else node.rank] = node
        own = Node(socket.gethostname(), 0, _start_worker(flags, self._credentials, self._address), arguments)
        order = sorted(others.values(), key=lambda node: (node.rank or 0, node.name))
        return [own, *order]

    def warned(self) -> bool:
        """No scheduler is known."""
        return False

    def _attach(self, address: str) -> HostMesh:
        ca, private_key = self._credentials or (TRUST_ALL, None)
        return attach_to_workers(workers=[address], ca=ca, private_key=private_key)

    async def replace(self, lost: Worker, avoid: list[str]) -> tuple[Worker, HostMesh]:
        """Waits for another node. Raises RuntimeError if none comes, or the lost one answers again."""
        deadline = time.monotonic() + self._flags.join_seconds
        while time.monotonic() < deadline:
            if node := await asyncio.to_thread(self._next_arrival, _RETRY_SECONDS):
                await (mesh := self._attach(node.address)).initialized
                return Worker(node.address, node.address), mesh.slice(hosts=0)
            if lost.host not in avoid and await self._answers(lost.address):
                raise RuntimeError("it answers again")
        raise RuntimeError(f"no node has come within {self._flags.join_seconds:g} s")

    async def _answers(self, address: str) -> bool:
        with contextlib.suppress(OSError, TimeoutError):
            port = int(address.rpartition(":")[2])
            opening = asyncio.open_connection(routes.host_of(address), port)
            (await asyncio.wait_for(opening, _PROBE_SECONDS))[1].close()
            return True
        return False


def _meet(flags: TorchrunConfig, config: RunConfig, arguments: list[str]) -> _Link:
    (host, port), credentials = flags.endpoint, _credentials(config)
    head, deadline = f"the head at {host}, port {port}", time.monotonic() + flags.join_seconds
    while True:
        try:
            connection = socket.create_connection((host, port), _HELLO_SECONDS)
            break
        except OSError as error:
            if time.monotonic() > deadline:
                raise UsageError(f"Cannot reach {head} within {flags.join_seconds:g} s: {error}.") from None
            time.sleep(_RETRY_SECONDS)
    rank = flags.node_rank if flags.rdzv_backend == "static" else None
    try:
        link = _Link(connection, credentials, is_head=False)
        worker = _start_worker(flags, credentials, link.socket.getsockname()[0])
        node = Node(socket.gethostname(), rank, worker, arguments)
        link.send(terms=_terms(flags, config), node=vars(node))
        answer = link.receive(_HELLO_SECONDS) or {"refused": "it has not answered"}
    except (OSError, ValueError) as error:
        why = error.reason if isinstance(error, ssl.SSLError) else error
        raise UsageError(f"Cannot join {head}: {why}. All nodes need the same --credentials.") from None
    if "refused" in answer:
        raise UsageError(f"Cannot join {head}: {answer['refused']}.")
    return link


def follow(flags: TorchrunConfig, config: RunConfig, arguments: list[str]) -> int:
    """Serves the head as one of its hosts. Returns the run's exit status."""
    link = _meet(flags, config, arguments)
    received: list[tuple[int, float]] = []
    for number in {
        signal.SIGINT,
        signal.SIGTERM,
        *(signal.Signals[name] for name in flags.signals_to_handle),
    }:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: received.append((number, time.monotonic())))
    passed_on = False
    try:
        while not (message := link.receive(_RETRY_SECONDS)):
            if len(received) > 1:
                return 130
            if received and not passed_on and time.monotonic() > received[0][1] + _OWN_SIGNAL_SECONDS:
                link.send(signal=received[0][0])
                passed_on = True
    except (OSError, ValueError) as error:
        say(printable(f"the head node is gone ({error}); start all nodes again with --resume"))
        return 1
    return int(message["status"])
