"""`proc_bind`: ties a new proc to CPUs and memory nodes, as numactl and taskset would."""

from __future__ import annotations

import os

KEYS = {"cpunodebind", "physcpubind", "membind", "cpus"}

_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237}
_MPOL_BIND = 2


def cpu_numbers(text: str) -> set[int]:
    """The numbers in a list such as `0-3,8`."""
    bounds = [part.split("-") for part in text.strip().split(",")]
    return {number for part in bounds for number in range(int(part[0]), int(part[-1]) + 1)}


def _cpus_of(node: int) -> set[int]:
    with open(f"/sys/devices/system/node/node{node}/cpulist") as file:
        return cpu_numbers(file.read())


def _bind_numa(bind: dict[str, str]) -> None:
    if "cpunodebind" in bind:
        os.sched_setaffinity(0, set().union(*map(_cpus_of, cpu_numbers(bind["cpunodebind"]))))
    if "physcpubind" in bind:
        os.sched_setaffinity(0, cpu_numbers(bind["physcpubind"]))
    if "membind" in bind:
        import ctypes

        mask = sum(1 << node for node in cpu_numbers(bind["membind"])).to_bytes(128, "little")
        libc = ctypes.CDLL(None, use_errno=True)
        if libc.syscall(_SET_MEMPOLICY.get(os.uname().machine, -1), _MPOL_BIND, mask, ctypes.c_ulong(1024)):
            raise OSError(ctypes.get_errno(), f"cannot bind memory to nodes {bind['membind']}")


def apply(bind: dict[str, str]) -> None:
    """Call it before any thread is started: each inherits these settings."""
    try:
        _bind_numa(bind)
        if bind.keys() - {"cpus"}:
            return
    except OSError:
        if "cpus" not in bind:
            raise
    if "cpus" in bind:
        os.sched_setaffinity(0, cpu_numbers(bind["cpus"]))
