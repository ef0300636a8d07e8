"""TCP tunnels between procs, over the runtime's own links."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import socket
import struct
from collections.abc import Callable, Coroutine
from typing import Any

from viceroy.actor import Actor, Point, ProcMesh, concurrent_endpoint, current_rank, endpoint

_CHUNK = 1 << 20


def _reset(link: socket.socket) -> None:
    with contextlib.suppress(OSError):
        link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    link.close()


async def _write(link: socket.socket, data: bytes) -> None:
    await asyncio.get_running_loop().sock_sendall(link, data) if data else link.shutdown(socket.SHUT_WR)


class _Exit(Actor):
    """One chunk is in flight each way, so a slow reader holds back only its own writer."""

    def __init__(self, ports: list[int]) -> None:
        self._port = ports[current_rank().rank]
        self._links: dict[int, tuple[socket.socket, set[asyncio.Task[Any]]]] = {}

    @concurrent_endpoint
    async def do(self, id: int, data: bytes | None, opening: bool = False) -> bytes | None:
        """Opens, writes, or with no data reads. None if the connection has failed."""
        loop = asyncio.get_running_loop()
        if opening:
            self._links[id] = socket.socket(), set()
            self._links[id][0].setblocking(False)
        if id not in self._links:
            return None
        link, tasks = self._links[id]
        work: Any = (
            loop.sock_connect(link, ("127.0.0.1", self._port))
            if opening
            else loop.sock_recv(link, _CHUNK)
            if data is None
            else _write(link, data)
        )
        tasks.add(task := asyncio.create_task(work))
        await asyncio.wait([task])
        tasks.discard(task)
        return None if task.cancelled() or task.exception() else task.result() or b""

    @endpoint
    async def close(self, id: int, cleanly: bool) -> None:
        await self._close(id, cleanly)

    async def _close(self, id: int, cleanly: bool) -> None:
        if id in self._links:
            link, tasks = self._links.pop(id)
            for task in list(tasks):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            link.close() if cleanly else _reset(link)

    async def __cleanup__(self, error: object) -> None:
        for id in list(self._links):
            await self._close(id, False)


class _Entrance(Actor):
    def __init__(self, exits: Any, addresses: list[str]) -> None:
        self._exit, self._address = exits.slice(**current_rank()), addresses[current_rank().rank]
        self._tasks: set[asyncio.Task[None]] = set()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    @endpoint
    async def listen(self) -> None:
        host, _, port = self._address.rpartition(":")
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host.strip("[]"), int(port)), family=family, reuse_port=True)
        listener.setblocking(False)
        self._start(self._accept(listener))
        await asyncio.sleep(0)

    async def _accept(self, listener: socket.socket) -> None:
        with listener:
            while True:
                self._start(self._carry((await asyncio.get_running_loop().sock_accept(listener))[0]))

    async def _carry(self, link: socket.socket) -> None:
        id, cleanly = secrets.randbits(63), False

        async def far(data: bytes | None, opening: bool = False) -> bytes:
            answer: bytes | None = await self._exit.do.call_one(id, data, opening)
            if answer is None:
                raise ConnectionResetError
            return answer

        async def outward() -> None:
            while data := await asyncio.get_running_loop().sock_recv(link, _CHUNK):
                await far(data)
            await far(b"")

        async def inward() -> None:
            while data := await far(None):
                await _write(link, data)
            await _write(link, b"")

        try:
            with contextlib.suppress(Exception):
                await far(None, opening=True)
                async with asyncio.TaskGroup() as both:
                    both.create_task(outward())
                    both.create_task(inward())
                cleanly = True
        finally:
            link.close() if cleanly else _reset(link)
            with contextlib.suppress(Exception):
                self._exit.close.call_one(id, cleanly)

    async def __cleanup__(self, error: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)


class PortForwarder(Actor):
    """Its tunnels last until it is stopped."""

    @endpoint
    async def forward(
        self,
        dst_proc_mesh: ProcMesh,
        dst_port: int | Callable[[Point], int],
        src_proc_mesh: ProcMesh,
        src_address: str | Callable[[Point], str],
    ) -> None:
        """Each source listens at "host:port", and leads to a port on the loopback of the same coordinate."""
        if dst_proc_mesh.extent != src_proc_mesh.extent:
            raise ValueError(f"the meshes differ in shape: {dst_proc_mesh.extent} and {src_proc_mesh.extent}")
        points = [Point(rank, src_proc_mesh.extent) for rank in range(len(src_proc_mesh))]
        ports = [dst_port(point) if callable(dst_port) else dst_port for point in points]
        addresses = [src_address(point) if callable(src_address) else src_address for point in points]
        for port in [*ports, *(int(address.rpartition(":")[2]) for address in addresses)]:
            if not 0 < port < 65536:
                raise ValueError(f"{port} is not a port")
        exits = dst_proc_mesh.spawn("tunnel_exit", _Exit, ports)
        entrances = src_proc_mesh.spawn("tunnel_entrance", _Entrance, exits, addresses)
        try:
            await entrances.listen.call()
        except Exception:
            for mesh in (entrances, exits):
                with contextlib.suppress(TimeoutError):
                    await mesh.stop()
            raise
