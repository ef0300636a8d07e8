"""Runs everything that depends on the hardware. Each trial says what it saw, or raises."""

from __future__ import annotations

import functools
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from viceroy import gpu, rdma
from viceroy._base.vendors import VENDORS
from viceroy.actor import Actor, endpoint, this_host
from viceroy.doctor import collectives, report, speeds, training

Trial = tuple[str, Callable[[], str]]


def _python(*arguments: str, **variables: str) -> str:
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=900)
    if done.returncode != 0:
        raise RuntimeError(f"`{' '.join(command)}` failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done.stdout


def _suite(transport: str, here: str, there: str, **variables: str) -> str:
    lines = _python("viceroy.doctor.suite", transport, here, there, "--probe", **variables).splitlines()
    return f"{sum(line.startswith('ok') for line in lines)} checks by {lines[0]}"


class _Forked(Actor):
    @endpoint
    def compute(self) -> bool:
        import torch

        from viceroy._base.devices import check

        check(torch.device("cuda", gpu.my_device()))
        return Path("/proc/self/cmdline").read_bytes().endswith(b"server\0")


def _fork() -> str:
    procs = this_host().spawn_procs({"gpus": gpu.count()}, preload=["torch", "torch._dynamo"])
    try:
        if not all(procs.spawn("forked", _Forked).compute.call().get(600).values()):
            raise RuntimeError("the GPUs work, but the procs could not be forked, so restarts will be slow")
    finally:
        procs.kill().get()
    return f"on {len(procs)} of {len(procs)} GPUs"


def _all_reduces(on_gpu: bool) -> str:
    size, ranks = (256 << 20, max(gpu.count(), 2)) if on_gpu else (32 << 20, 2)
    backend = "nccl" if on_gpu else "gloo"
    ours = collectives.our_seconds(size, ranks, on_gpu, 5)
    theirs = collectives.their_seconds(size, ranks, on_gpu, 5, backend)
    advice = backend if theirs < ours else "viceroy"
    times = f"viceroy {ours * 1e3:.1f} ms, {backend} {theirs * 1e3:.1f} ms"
    return f"{size >> 20} MiB among {ranks}: {times}. On this host, `--reduce {advice}` is faster"


def trials() -> Iterator[Trial]:
    """The title and the function of each trial that applies to this machine."""
    has_gpus = report.gpu_count() > 0
    on_gpu = has_gpus and report.torch_platform() == gpu.platform()
    device = "torch" if on_gpu else "gpu"
    networks = ["tcp", *(["verbs", "verbs-staged"] if rdma.is_ibverbs_available() else [])]
    cases = [(transport, "host", "host") for transport in ("shared", "shared-staged", *networks)]
    if has_gpus:
        cases += [(transport, device, device) for transport in ("shared", *networks)]
        cases += [("shared", "host", device), ("shared", device, "host")]
    for case in cases:
        yield "Transfers over {}, between {} and {} memory".format(*case), functools.partial(_suite, *case)
    if on_gpu:
        expandable = dict.fromkeys(
            (vendor.allocator_variable for vendor in VENDORS.values()), "expandable_segments:True"
        )
        yield (
            "The same with expandable segments",
            functools.partial(_suite, "shared", device, device, **expandable),
        )
        yield "A read beside long kernels", speeds.read_beside_kernels
        yield "A fork, and then GPU work", _fork
        yield (
            f"A collective of {VENDORS[gpu.platform()].collectives}, and its abort",
            lambda: f"out in {collectives.abort_seconds():.2f} s",
        )
    yield "All-reduce", functools.partial(_all_reduces, on_gpu)
    yield (
        "A kill and a heal",
        functools.partial(training.kill_and_heal, "--device", "gpu" if on_gpu else "cpu"),
    )
