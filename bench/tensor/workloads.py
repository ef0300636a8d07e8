"""One workload of the tensor engine's benchmark. It prints its figures as JSON on the last line."""

import importlib
import json
import sys
import time
from typing import Any

import torch

OPERATIONS = 2_000


def add_ones(package: str, count: int, operations: int, rounds: int) -> dict[str, list[float]]:
    """`x = x + 1` many times and then a fetch. Monarch and Viceroy run the same lines."""
    engine: Any = importlib.import_module(package)
    warm = {"preload": ["viceroy.tensor"]} if package == "viceroy" else {}
    procs = importlib.import_module(f"{package}.actor").this_host().spawn_procs({"gpus": count}, **warm)
    wall, cpu = [], []
    with procs.activate():
        x = torch.zeros(4)
        engine.inspect(x + 1)
        for done in range(1, rounds + 1):
            start, used = time.perf_counter(), time.process_time()
            for _ in range(operations):
                x = x + 1
            found = engine.inspect(x)
            wall.append((time.perf_counter() - start) / operations)
            cpu.append((time.process_time() - used) / operations)
            with engine.no_mesh.activate():
                assert found.tolist() == [done * operations] * 4
    procs.stop().get(60)
    return {"wall": wall, "cpu": cpu}


def small_operations(package: str) -> dict[str, list[float]]:
    return add_ones(package, 4, OPERATIONS, 5)


def controller_time() -> dict[str, list[float]]:
    """CPU time of all the controller's threads, which includes sending batches and reading their replies."""
    return {str(count): add_ones("viceroy", count, 5 * OPERATIONS, 5)["cpu"] for count in (4, 64)}


def training(kind: str) -> dict[str, list[float]]:
    from training import compare

    return compare(kind)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
