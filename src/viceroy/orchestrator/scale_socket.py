"""`viceroy scale`: a socket in the run's folder, for its own user alone."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable, Iterator
from pathlib import Path

from viceroy._base.usage import UsageError

_NAME = "control"
_SECONDS = 10.0


@contextlib.contextmanager
def _short_path(out: Path) -> Iterator[str]:
    """A socket's path may have only 107 bytes."""
    folder = os.open(out, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{_NAME}"
    finally:
        os.close(folder)


async def serve(out: Path, scale: Callable[[int], None]) -> None:
    """Calls `scale` with each number that is sent, until it is cancelled."""

    async def attend(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            try:
                async with asyncio.timeout(_SECONDS):
                    scale(int(await reader.readline()))
                writer.write(b"\n")
            except (UsageError, ValueError) as error:
                writer.write(f"{error}\n".encode())

    listener = socket.socket(socket.AF_UNIX)
    try:
        # Some network file systems have no sockets. The run goes on, and cannot be scaled.
        with contextlib.suppress(OSError), _short_path(out) as path:
            (out / _NAME).unlink(missing_ok=True)
            os.fchmod(listener.fileno(), 0o600)
            listener.bind(path)
            await asyncio.start_unix_server(attend, sock=listener)
        await asyncio.Event().wait()
    finally:
        with contextlib.suppress(OSError):
            (out / _NAME).unlink()


def scale(out: Path, replicas: int) -> None:
    """Sends that number to the run in `out`. Raises UsageError if it is refused."""
    try:
        with _short_path(out) as path, socket.socket(socket.AF_UNIX) as link:
            link.settimeout(_SECONDS)
            link.connect(path)
            link.sendall(b"%d\n" % replicas)
            answer = link.makefile().readline()
    except OSError as error:
        raise UsageError(f"No run on this machine is writing to {out}: {error.strerror or error}.") from None
    if answer != "\n":
        raise UsageError(answer.strip() or "The run has ended.")
