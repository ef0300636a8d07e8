"""The actors that own the memory in the transfer suite, and that signal those owners."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import random
import signal
import time
from pathlib import Path
from typing import Any

from viceroy import _core, gpu, rdma
from viceroy.actor import Actor, endpoint

KINDS = ("host", "gpu", "torch")
"""GPU memory comes straight from the driver, or from torch's allocator."""

_HOLDING = "holds the GIL"


@functools.lru_cache(maxsize=4)
def pattern(size: int) -> bytes:
    """Random bytes that are the same in every process."""
    return random.Random(size).randbytes(size)


def make(kind: str, data: bytes, device: int = 0) -> Any:
    """New memory of one of the `KINDS`, filled with `data`."""
    if kind == "host":
        return bytearray(data)
    if kind == "gpu":
        return _core.DeviceBytes(data, device)
    import torch

    # A view, so that it starts inside an allocation.
    return torch.frombuffer(bytearray(24) + data, dtype=torch.uint8).to(f"cuda:{device}")[24:]


def contents(memory: Any) -> bytes:
    """The bytes in memory that `make` has returned."""
    return bytes(memory.cpu().numpy().tobytes() if hasattr(memory, "cpu") else memory)


class Owner(Actor):
    """Holds memory of one of the `KINDS`, for another process to read and write."""

    def __init__(self, kind: str, device: int | None = None) -> None:
        if device is None:  # If there are several GPUs, one that the reader does not use.
            device = 0 if kind == "host" else gpu.count() - 1
        self._kind, self._device = kind, device

    @endpoint
    def export(self, size: int) -> rdma.RDMABuffer:
        """Replaces its memory with a new `pattern`, and registers that."""
        self._memory = make(self._kind, pattern(size), self._device)
        return rdma.RDMABuffer(self._memory)

    @endpoint
    def contents(self) -> bytes:
        """Its memory as it is now."""
        return contents(self._memory)

    @endpoint
    def holds_reversed_pattern(self) -> bool:
        """Checks a large write here, so that the bytes need not be sent back."""
        data = contents(self._memory)
        return data[::-1] == pattern(len(data))

    @endpoint
    def overwrite(self, data: bytes) -> None:
        """Changes its memory in place."""
        rdma.RDMABuffer(self._memory).write_from(data).get()

    @endpoint
    def count(self, buffer: rdma.RDMABuffer, offset: int, times: int) -> list[int]:
        """Adds 1 to the int64 at `offset` that many times, and returns the old values."""
        return [buffer.fetch_add(1, offset=offset).get() for _ in range(times)]

    @endpoint
    def drop(self, buffer: rdma.RDMABuffer) -> None:
        """Drops the buffer from the owner's side."""
        buffer.drop().get()

    @endpoint
    def drop_and_digest(self, buffer: rdma.RDMABuffer) -> bytes:
        """Drops the buffer, and hashes its memory as soon as the drop is done."""
        buffer.drop().get()
        return hashlib.sha1(contents(self._memory)).digest()

    @endpoint
    def digest(self) -> bytes:
        """A hash of its memory."""
        return hashlib.sha1(contents(self._memory)).digest()

    @endpoint
    def registrations(self) -> int:
        """How many of its process's buffers still hold their memory."""
        return rdma.registrations()

    @endpoint
    def pid(self) -> int:
        """The id of its process, for a `Neighbour` to signal."""
        return os.getpid()

    @endpoint
    def hold_the_interpreter(self) -> None:
        """Sleeps while it holds the GIL, so that its process can run no Python."""
        keeping_the_gil = ctypes.PyDLL(None)
        keeping_the_gil.prctl(15, _HOLDING.encode())  # PR_SET_NAME
        keeping_the_gil.sleep(120)


def _await_threads(pid: int, condition: Any) -> None:
    """Waits until `condition` holds for the threads' states. It polls, since only a parent can `waitpid`."""
    for _ in range(20_000):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # A thread has ended meanwhile.
            if condition([path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/stat")]):
                return
        time.sleep(0.001)
    raise TimeoutError(f"process {pid} did not get there")


class Neighbour(Actor):
    """Signals the suite's owners, on their host."""

    @endpoint
    def await_pause(self, pid: int) -> None:
        """Waits until that owner is asleep in `hold_the_interpreter`."""
        _await_threads(pid, lambda threads: any(f"({_HOLDING}) S" in thread for thread in threads))

    @endpoint
    def freeze(self, pid: int) -> None:
        """Stops the process, and waits until all its threads have stopped."""
        os.kill(pid, signal.SIGSTOP)
        _await_threads(pid, lambda threads: all(") T " in thread for thread in threads))

    @endpoint
    def thaw(self, pid: int) -> None:
        """Lets a frozen process go on."""
        os.kill(pid, signal.SIGCONT)

    @endpoint
    def kill(self, pid: int) -> None:
        """Kills the process, and waits until it has gone."""
        os.kill(pid, signal.SIGKILL)
        _await_threads(pid, lambda threads: not threads)
