"""Checkpoints in a folder that only the controller's machine sees. They travel on the actors' links."""

import asyncio
import collections
import contextlib
import io
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from viceroy.actor import Actor, ActorError, ProcMesh, SupervisionError, concurrent_endpoint, this_host
from viceroy.orchestrator import liveness
from viceroy.runlog.events import Event, Json, proc_started
from viceroy.settings.run import RunConfig
from viceroy.storage import locations

_SCHEME = "controller"
PREFIX = f"{_SCHEME}://"
_PIECE_BYTES = 8 << 20
_PIECES_IN_FLIGHT = 4
_ANSWER_SECONDS = 600.0
_UNASKED_SECONDS = 30.0


class _Pieces(locations.LocalStore):
    def create(self, path: str) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(b"")

    def write(self, path: str, offset: int, data: bytes) -> None:
        with open(path, "r+b") as file:
            file.seek(offset)
            file.write(data)

    def sync(self, path: str) -> None:
        with open(path, "rb") as file:
            os.fsync(file)

    def length(self, path: str) -> int:
        return os.path.getsize(path)

    def read(self, path: str, offset: int, size: int) -> bytes:
        with open(path, "rb") as file:
            file.seek(offset)
            return file.read(size)


class FileServer(Actor):
    """Reads and writes files on the controller's machine, in a proc that can outlive the controller."""

    def __init__(self) -> None:
        self._asked = 0.0
        self._dismissed = False

    @concurrent_endpoint
    async def introduce(self) -> Event:
        """The event of its start."""
        return proc_started("files")

    @concurrent_endpoint
    async def serve(self, config: RunConfig, controller: Any) -> None:
        """It outlives the controller until the lighthouse has saved, or is no longer heard from."""
        watch = liveness.ControllerWatch(config)
        watch.follow(controller)
        with liveness.may_have_to_save(config.out):
            await watch.abandoned()
            self._asked = time.monotonic()
            while not self._dismissed and time.monotonic() - self._asked < _UNASKED_SECONDS:
                await asyncio.sleep(0.1)
            liveness.end_this_proc()

    @concurrent_endpoint
    async def stay(self, wanted: bool) -> None:
        """A lighthouse that is stopping the job calls this every second, until it has saved."""
        self._asked, self._dismissed = time.monotonic(), not wanted

    @concurrent_endpoint
    async def do(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a method of `_Pieces`. An OSError is returned, so that the caller gets it with its type."""
        self._asked = time.monotonic()
        try:
            return await asyncio.to_thread(method, _Pieces(), *arguments)
        except OSError as error:
            return error

    def _handle_undeliverable_message(self, envelope: object) -> bool:
        return True  # The caller has ended.


class FileService:
    """The manager's side. `server` is None where the hosts see the folder."""

    def __init__(self, config: RunConfig, controller: Any, needed: bool) -> None:
        self._config, self._controller = config, controller
        self._procs: ProcMesh | None = None
        self.server: Any = self._start() if needed else None

    def _start(self) -> Any:
        # A detached run's next controller has one of its own.
        self._procs = this_host().spawn_procs(
            name="files", lease=0.0 if self._config.detach else self._config.proc_lease_seconds
        )
        return self._procs.spawn("files", FileServer)

    async def keep(self, record: Callable[[Event], object], on_replaced: Callable[[], None]) -> None:
        """Starts another server whenever one dies."""
        while self.server is not None:
            with contextlib.suppress(SupervisionError, ActorError):
                record(await self.server.introduce.call_one())
                await self.server.serve.call_one(self._config, self._controller)
            self.end()
            await asyncio.sleep(1)
            self.server = self._start()
            on_replaced()

    def end(self) -> None:
        """Kills the server."""
        if self._procs:
            self._procs.kill()


class _ServedStore:
    atomic = True

    def __init__(self, server: Any) -> None:
        self._server = server

    def send(self, method: Callable[..., Any], *arguments: object) -> Any:
        plain = [each.removeprefix(PREFIX) if isinstance(each, str) else each for each in arguments]
        with _reaching_the_controller():
            return self._server.do.call_one(method, *plain)

    @staticmethod
    def receive(answer: Any) -> Any:
        with _reaching_the_controller():
            result = answer.get(_ANSWER_SECONDS)
        if isinstance(result, OSError):
            raise result
        return result

    def ask(self, method: Callable[..., Any], *arguments: object) -> Any:
        return self.receive(self.send(method, *arguments))

    def names(self, path: str) -> list[str]:
        return list(self.ask(_Pieces.names, path))

    def reader(self, path: str) -> IO[bytes]:
        return io.BufferedReader(_Download(self, path), 1 << 20)

    @contextlib.contextmanager
    def writer(self, path: str) -> Iterator[IO[bytes]]:
        self.ask(_Pieces.create, path)
        with io.BufferedWriter(upload := _Upload(self, path), _PIECE_BYTES) as file:
            yield file
        upload.wait(0)
        self.ask(_Pieces.sync, path)

    def move(self, source: str, target: str, last: str) -> None:
        self.ask(_Pieces.move, source, target, last)

    def remove(self, path: str, first: str) -> None:
        self.ask(_Pieces.remove, path, first)

    def size(self, path: str) -> int:
        return int(self.ask(_Pieces.size, path))

    def free(self, path: str) -> int | None:
        return int(self.ask(_Pieces.free, path))


@contextlib.contextmanager
def _reaching_the_controller() -> Iterator[None]:
    try:
        yield
    except SupervisionError as error:
        raise ConnectionError(
            "the controller's machine, which keeps the checkpoints, is not there"
        ) from error


class _Upload(io.RawIOBase):
    def __init__(self, store: _ServedStore, path: str) -> None:
        self._store, self._path, self._offset = store, path, 0
        self._answers: collections.deque[Any] = collections.deque()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        piece = bytes(data[:_PIECE_BYTES])
        self.wait(_PIECES_IN_FLIGHT - 1)
        self._answers.append(self._store.send(_Pieces.write, self._path, self._offset, piece))
        self._offset += len(piece)
        return len(piece)

    def wait(self, most_in_flight: int) -> None:
        while len(self._answers) > most_in_flight:
            self._store.receive(self._answers.popleft())


class _Download(io.RawIOBase):
    def __init__(self, store: _ServedStore, path: str) -> None:
        self._store, self._path, self._offset = store, path, 0
        self._length: int = store.ask(_Pieces.length, path)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._length)[whence]
        return self._offset

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self._store.ask(_Pieces.read, self._path, self._offset, min(len(view), _PIECE_BYTES))
        view[: len(data)] = data
        self._offset += len(data)
        return len(data)


def use(server: Any) -> None:
    """From now on this process reaches the controller's folder through that server, if there is one."""
    if server is not None:
        locations.provided[_SCHEME] = _ServedStore(server)


def with_plain_path(event: Json) -> Json:
    """The event, with its `path` as that reads on the controller's machine."""
    return event | {"path": event["path"].removeprefix(PREFIX)} if "path" in event else event
