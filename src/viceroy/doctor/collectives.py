"""Our all-reduce, and those of NCCL, RCCL and Gloo, among procs of this host or of several."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from viceroy import _core, ft, gpu
from viceroy.actor import Actor, HostMesh, current_rank, current_size, endpoint, this_host

BUCKETS = 8
WARM_UPS = 3
PATIENCE = 120.0


class _Rank(Actor):
    def __init__(self, size: int, on_gpu: bool) -> None:
        import torch

        torch.set_num_threads(1)
        self.rank, self.ranks = current_rank().rank, math.prod(current_size().values())
        if on_gpu:
            torch.cuda.set_device(gpu.my_device())
        self.tensor: Any = torch.empty(size // 4, device="cuda" if on_gpu else "cpu")
        self.input = self.tensor

    def _settle(self) -> None:
        import torch

        if self.tensor.is_cuda:
            torch.cuda.synchronize()

    def _reduce(self) -> None:
        raise NotImplementedError

    @endpoint
    def fill(self) -> None:
        self.input.fill_(self.rank + 1)
        self._settle()

    @endpoint
    def reduce(self) -> tuple[float, float]:
        start = time.monotonic()
        self._reduce()
        self._settle()
        return start, time.monotonic()

    @endpoint
    def correct(self) -> bool:
        return bool((self.tensor == self.ranks * (self.ranks + 1) // 2).all())


class _Ours(_Rank):
    """Times the checks, the vote and the commit too. With `in_place`, also the copy into the send buffer."""

    def __init__(self, size: int, on_gpu: bool, seat: ft.Seat, rounds: int, in_place: bool) -> None:
        super().__init__(size, on_gpu)
        self.member = _core.Member(
            dataclasses.replace(seat, replica=self.rank),
            start=0,
            names=[],
            steps=rounds,
            micro_batches=self.ranks,
            micro_batch=1,
            sync_every=0,
            check_every=0,
            tolerance=0,
            layout=0,
            initialised=True,
            like=self.tensor[:1].clone(),
            buckets=[size // BUCKETS] * BUCKETS,
            tail=0,
            fragments=[],
            pieces=[],
            heal_rate=0,
            stream=0,
        )
        self.tensor = self.member.result()
        self.input = self.tensor if in_place else self.member.send_buffer()
        self.parts = list(
            zip(self.member.send_buffer().chunk(BUCKETS), self.tensor.chunk(BUCKETS), strict=True)
        )

    def _reduce(self) -> None:
        while not isinstance(action := self.member.next(0, PATIENCE), _core.Apply):
            if isinstance(action, _core.Batch):
                for bucket, (total, part) in enumerate(self.parts):
                    if self.input is self.tensor:
                        total.copy_(part)
                    self.member.release(bucket, 0)
            elif isinstance(action, _core.FinishWork):
                self.member.finish_work(0, 1, 0, 0, True, [], False, 0)
            elif isinstance(action, _core.Offer):
                self.member.offer(b"", 0)
            else:
                raise TimeoutError("the all-reduce did not end")


class _Theirs(_Rank):
    def __init__(self, size: int, on_gpu: bool, backend: str, store: str) -> None:
        import torch.distributed as dist

        super().__init__(size, on_gpu)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        # Otherwise torch's watchdog takes an abort for a crash.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        if on_gpu and gpu.count() < self.ranks:  # NCCL refuses two ranks on a card of one host.
            os.environ["NCCL_HOSTID"] = f"rank-{self.rank}"
        dist.init_process_group(backend, f"file://{store}", rank=self.rank, world_size=self.ranks)

    def _reduce(self) -> None:
        import torch.distributed as dist

        dist.all_reduce(self.tensor)

    @endpoint
    def abort_alone(self) -> float:
        """Enters a collective that no other rank will, and says how long it took to get out."""
        import torch.distributed as dist

        from viceroy._base import torch_private

        work = dist.all_reduce(self.tensor, async_op=True)
        time.sleep(0.2)  # So that its kernel is running, which is the hard case.
        if work.is_completed():
            raise RuntimeError("a collective ended without its other ranks")
        start = time.monotonic()
        torch_private.abort_process_group()
        self._settle()
        self.tensor.fill_(1)
        if self.tensor[:8].sum().item() != 8:
            raise RuntimeError("the device does not work after an abort")
        return time.monotonic() - start


@contextlib.contextmanager
def _mesh(ranks: int, kind: type[_Rank], *arguments: Any, hosts: HostMesh | None = None) -> Iterator[Any]:
    hosts = hosts or this_host()
    procs = hosts.spawn_procs({"ranks": ranks // hosts.size()}, preload=["torch"])
    try:
        yield procs.spawn("ranks", kind, *arguments)
    finally:
        procs.kill().get()


def _median_seconds(mesh: Any, rounds: int) -> float:
    """The median time of an all-reduce, from the first rank's start to the last one's end."""
    seconds = []
    for _ in range(WARM_UPS + rounds):
        mesh.fill.call().get(PATIENCE)
        starts, ends = zip(*mesh.reduce.call().get(PATIENCE).values(), strict=True)
        seconds.append(max(ends) - min(starts))
        if not all(mesh.correct.call().get(PATIENCE).values()):
            raise RuntimeError("the all-reduce gave a wrong sum")
    return float(statistics.median(seconds[WARM_UPS:]))


def our_seconds(
    size: int,
    ranks: int,
    on_gpu: bool,
    rounds: int,
    network: ft.Network | None = None,
    *,
    in_place: bool = True,
    hosts: HostMesh | None = None,
    address: str = "127.0.0.1",
) -> float:
    """The median time of Viceroy's all-reduce. The `hosts` must reach this one at `address`."""
    lighthouse = ft.Lighthouse(
        "timing", ranks, address=f"tcp://{address}:0" if network else "", network=network
    )
    with _mesh(
        ranks, _Ours, size, on_gpu, lighthouse.seat(0), WARM_UPS + rounds, in_place, hosts=hosts
    ) as mesh:
        return _median_seconds(mesh, rounds)


def their_seconds(
    size: int, ranks: int, on_gpu: bool, rounds: int, backend: str, hosts: HostMesh | None = None
) -> float:
    """The same for one of torch's backends. The `hosts` must see this one's temporary folder."""
    with (
        tempfile.TemporaryDirectory() as folder,
        _mesh(ranks, _Theirs, size, on_gpu, backend, f"{folder}/s", hosts=hosts) as mesh,
    ):
        return _median_seconds(mesh, rounds)


def abort_seconds() -> float:
    """The time that NCCL or RCCL takes to abort a collective that is stuck."""
    with (
        tempfile.TemporaryDirectory() as folder,
        _mesh(2, _Theirs, 1 << 20, True, "nccl", f"{folder}/s") as mesh,
    ):
        _median_seconds(mesh, 1)
        seconds: float = mesh.slice(ranks=0).abort_alone.call_one().get(60)
        return seconds
