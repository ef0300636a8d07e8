"""Runs workloads on one system, and writes each one's costs as a line of JSON. Lower is always better."""

import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import systems

SIZE = 64 << 20
Costs = dict[str, list[float]]


def seconds_of(function: Callable[[], Any], repeats: int, warm_up: int = 3) -> list[float]:
    times = []
    for _ in range(warm_up + repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return times[warm_up:]


@contextlib.contextmanager
def started(system: Any, count: int, **options: Any) -> Iterator[Any]:
    group = system.start(count, **options)
    assert system.call_all(group, "echo", 1) == [1] * count
    yield group
    system.stop(group)


def round_trip(system: Any) -> Costs:
    with started(system, 1) as group:
        send = system.sender(group, "echo")
        return {"round_trip": seconds_of(lambda: system.wait(send(1)), 2000, warm_up=200)}


def in_flight(system: Any) -> Costs:
    with started(system, 1) as group:
        send = system.sender(group, "echo")
        bursts = seconds_of(lambda: system.wait_all([send(1) for _ in range(1000)]), 7)
        return {"in_flight": [seconds / 1000 for seconds in bursts]}


def cast(system: Any) -> Costs:
    with started(system, 64) as group:
        return {"cast": seconds_of(lambda: system.call_all(group, "echo", 1), 40)}


def bulk(system: Any) -> Costs:
    import numpy
    import torch

    costs = {}
    with started(system, 1, torch=True) as group:
        send = system.sender(group, "do")
        for name, value in (
            ("array", numpy.ones(SIZE, numpy.uint8)),
            ("tensor", torch.ones(SIZE, dtype=torch.uint8)),
        ):
            assert system.wait(send("touch", value)) == SIZE // 4096
            costs[name] = seconds_of(lambda value=value: system.wait(send("touch", value)), 9, warm_up=6)
    return costs


def copy(system: Any) -> Costs:
    source, target = memoryview(bytearray(b"x") * SIZE), memoryview(bytearray(SIZE))
    return dict.fromkeys(("array", "tensor"), seconds_of(lambda: target.__setitem__(slice(None), source), 9))


def time_to_reply(system: Any, count: int, job: str, repeats: int, **options: Any) -> list[float]:
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        group = system.start(count, **options)
        system.call_all(group, "do", job)
        times.append(time.perf_counter() - start)
        system.stop(group)
    return times[1:]


def start(system: Any) -> Costs:
    return {"start": time_to_reply(system, 16, "pid", 3)}


def first_step(system: Any) -> Costs:
    return {"first_step": time_to_reply(system, 1, "step", 3, torch=True)}


def death(system: Any) -> Costs:
    times = []
    while len(times) < 7 and sum(times) < 5:
        with started(system, 1) as group:
            send = system.sender(group, "do")
            pid, pending = system.wait(send("pid")), send("sleep")
            time.sleep(0.1)
            start = time.perf_counter()
            os.kill(pid, signal.SIGKILL)
            with contextlib.suppress(Exception):
                system.wait(pending)
            times.append(time.perf_counter() - start)
    return {"death": times}


def idle(system: Any) -> Costs:
    def cpu_seconds(pid: int) -> float:
        return (
            sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat"))
            / 1e9
        )

    def pss(pid: int) -> int:
        return 1024 * int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0])

    with started(system, 16) as group:
        pids = system.call_all(group, "do", "pid")
        time.sleep(1)
        before = [cpu_seconds(pid) for pid in pids]
        time.sleep(3)
        # Threads that end take their counts with them, so only the median is sound.
        cpu = statistics.median(cpu_seconds(pid) - was for pid, was in zip(pids, before, strict=True)) / 3
        return {"memory": list(map(pss, pids)), "cpu": [cpu]}


def scale(system: Any) -> Costs:
    def life(count: int) -> None:
        with started(system, count):
            pass

    return {
        f"life_{n}": [seconds / n for seconds in seconds_of(lambda n=n: life(n), repeats, 1)]
        for n, repeats in ((100, 5), (1024, 1))
    }


def imports(system: Any) -> Costs:
    timed = (
        f"import time; t = time.perf_counter(); import {system.package}.actor; print(time.perf_counter() - t)"
    )
    with tempfile.TemporaryDirectory() as cache:  # So both have bytecode, however they were installed.
        env = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        times = [
            subprocess.check_output([sys.executable, "-c", timed], env=env, timeout=120) for _ in range(10)
        ]
    return {"imports": list(map(float, times[1:]))}


# Those that import torch come last, so that no system's light procs are made heavier by it.
ACTORS = [round_trip, in_flight, cast, start, idle, death, first_step, bulk]
PLANS = {
    "viceroy": [imports, *ACTORS[:-2], scale, *ACTORS[-2:]],
    "monarch": [imports, *ACTORS],
    "ray": ACTORS,
    "floor": [round_trip, cast, copy],
}

if __name__ == "__main__":
    name, out, *chosen = sys.argv[1:]
    loaded = systems.load(name)
    with open(out, "a") as file:
        for workload in PLANS[name]:
            if not chosen or workload.__name__ in chosen:
                print(json.dumps({name: workload(loaded)}), file=file, flush=True)
