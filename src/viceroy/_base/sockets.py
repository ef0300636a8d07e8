"""This machine's address on the way to another, and torch's store, which cannot tell who is asking.

Run as a program, this file is a `Relay`. It then has only the standard library.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import weakref
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import ssl

    from torch.distributed import TCPStore

LOOPBACK = "127.0.0.1"


def address_toward(host: str) -> str:
    """The address of this machine from which it would send to that host."""
    family, kind, _, _, target = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # It only chooses a route.
        return str(probe.getsockname()[0])


def _listen(host: str) -> socket.socket:
    family, _, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    return socket.create_server(address, family=family, backlog=4096)


def serve_store(host: str) -> TCPStore:
    """Starts torch's store at a free port of that address. Left to itself, it listens on every interface."""
    from torch.distributed import TCPStore

    listener = _listen(host)
    host, port = listener.getsockname()[:2]
    return TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


class Relay:
    """One end of a TLS link to a store that stays on loopback. It lasts as long as this object.

    It is a process, since a thread would never run while the store's caller holds the GIL.
    """

    host: str
    port: int

    def __init__(self, host: str, to: tuple[str, int], credentials: tuple[bytes, bytes], gate: bool) -> None:
        with _listen(host) as listener:
            self.host, self.port = listener.getsockname()[:2]
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", __file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                start_new_session=True,  # After a Ctrl-C the ranks still meet, to save.
                bufsize=0,
            )
            weakref.finalize(self, _end, process)
            orders = [listener.fileno(), to, gate, *(pem.decode("latin-1") for pem in credentials)]
        assert process.stdin
        process.stdin.write(f"{json.dumps(orders)}\n".encode())

    @staticmethod
    def gate(store: TCPStore, host: str, credentials: tuple[bytes, bytes]) -> Relay:
        """Listens at `host`, and leads holders of the credentials to the store."""
        return Relay(host, (store.host, store.port), credentials, gate=True)

    @staticmethod
    def to_gate(host: str, port: int, credentials: tuple[bytes, bytes]) -> Relay:
        """Listens on loopback, where torch takes it for the store."""
        return Relay(LOOPBACK, (host, port), credentials, gate=False)


def _end(process: subprocess.Popen[bytes]) -> None:
    with process:
        process.kill()


def tls_context(gate: bool, ca: str, private_key: str) -> ssl.SSLContext:
    """For the end that listens, or the other. Its terms are those of core/net/tls.cpp."""
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if gate else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    # Python reads a key only from a file. This one has no name, and is on no disk if that can be helped.
    with tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as file:
        path = f"/proc/self/fd/{file.fileno()}"
        for pem, load in [(ca, context.load_verify_locations), (private_key, context.load_cert_chain)]:
            file.truncate(0)
            os.pwrite(file.fileno(), pem.encode("latin-1"), 0)
            load(path)
    return context


def _relay(listener: int, to: tuple[str, int], gate: bool, *credentials: str) -> None:
    import asyncio

    async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)
                await writer.drain()

    async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Python 3.11 prints a traceback for a handler that ends cancelled, as all do when the relay ends.
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
            far_reader, far_writer = await asyncio.open_connection(*to, ssl=None if gate else tls)
            await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    async def serve() -> None:
        server_socket = socket.socket(fileno=listener)
        await asyncio.start_server(carry, sock=server_socket, ssl=tls if gate else None, backlog=4096)
        await asyncio.to_thread(sys.stdin.read)  # Until its starter has gone.

    tls = tls_context(gate, *credentials)
    asyncio.run(serve())


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # SLURM warns every process of a job with it.
    if line := sys.stdin.readline():
        _relay(*json.loads(line))
