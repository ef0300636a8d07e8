"""Times the reads whose speed depends on how a machine is put together."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections.abc import Iterator
from typing import Any

from viceroy import rdma
from viceroy.actor import this_host
from viceroy.config import configured
from viceroy.doctor.owner import Owner, make

_HARDWARE_QUEUES = 4  # HIP's default.


@contextlib.contextmanager
def _gpu_buffer(size: int, transport: str) -> Iterator[rdma.RDMABuffer]:
    """A buffer of another process, on the first GPU."""
    with configured(rdma_transport=transport), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        procs = this_host().spawn_procs()
        try:
            yield procs.spawn("owner", Owner, "gpu", 0).export.call_one(size).get(120)
        finally:
            procs.kill().get()


def _seconds(buffer: rdma.RDMABuffer, local: Any) -> float:
    start = time.monotonic()
    buffer.read_into(local).get()
    return time.monotonic() - start


def rate(transport: str, size: int = 64 << 20) -> float:
    """Bytes a second between two processes' memory on the first GPU, in the best of three reads."""
    with _gpu_buffer(size, transport) as buffer:
        local = make("gpu", bytes(size))
        registered = rdma.RDMABuffer(local)  # Otherwise each read would register it with the card anew.
        seconds = min(_seconds(buffer, local) for _ in range(3))
        registered.drop().get()
    return size / seconds


def read_beside_kernels() -> str:
    """Says whether a read gets past long kernels on other streams, as it must past a stuck collective."""
    import torch

    from viceroy._base import torch_private

    with _gpu_buffer(1 << 20, "shared") as buffer:
        local = make("gpu", bytes(buffer.size()))
        alone = min(_seconds(buffer, local) for _ in range(3))
        streams = [torch.cuda.Stream(0) for _ in range(_HARDWARE_QUEUES)]
        for stream in streams:
            with torch.cuda.stream(stream):
                torch_private.spin_on_gpu(1_000_000_000)
        beside = _seconds(buffer, local)
        waited = any(stream.query() for stream in streams)
        torch.cuda.synchronize(0)
    times = f"{beside * 1e3:.2f} ms, and {alone * 1e3:.2f} ms alone"
    return f"{times}. It waited for a kernel, so heals and the all-reduce will too" if waited else times
