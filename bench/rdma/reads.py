"""Times reads of another proc's tensor, with Viceroy or with Monarch, and prints the seconds as JSON."""

import importlib
import json
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch

LARGE, SMALL, ON_GPU = 256 << 20, 4 << 10, 1 << 30


def seconds_of(function: Callable[[], object], rounds: int) -> list[float]:
    seconds = []
    for _ in range(1 + rounds // 10 + rounds):
        start = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start)
    return seconds[-rounds:]


def filled(size: int, device: str) -> torch.Tensor:
    return torch.arange(size // 4, dtype=torch.int32, device=device).view(torch.uint8)


def main(system: str, *cases: str) -> None:
    actor = importlib.import_module(f"{system}.actor")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)

    def read(size: int, rounds: int, device: str = "cpu", expected: str = "") -> list[float]:
        class Holder(actor.Actor):
            @actor.endpoint
            def export(self) -> Any:
                self.tensor = filled(size, device)
                return importlib.import_module(f"{system}.rdma").RDMABuffer(self.tensor)

        # Otherwise Viceroy's fork server imports torch in the background, on a core that the read needs.
        procs = actor.this_host().spawn_procs(**({"preload": ["torch"]} if system == "viceroy" else {}))
        buffer = procs.spawn("holder", Holder).export.call_one().get()
        target = torch.zeros(size, dtype=torch.uint8, device=device)
        seconds = seconds_of(lambda: buffer.read_into(target).get(), rounds)
        if not torch.equal(target, filled(size, device)):
            raise RuntimeError("a read gave the wrong bytes")
        if (
            system == "viceroy"
            and (took := buffer.read_into(target)).get() is None
            and took.transport != expected
        ):
            raise RuntimeError(f"it took {took.transport}, not {expected}")
        procs.stop().get()
        return seconds

    def copy(size: int, device: str) -> list[float]:
        source, target = filled(size, device), torch.zeros(size, dtype=torch.uint8, device=device)
        if device == "cpu":
            into, out_of = memoryview(target.numpy()), memoryview(source.numpy())
            return seconds_of(lambda: into.__setitem__(slice(None), out_of), 25)
        return seconds_of(lambda: (target.copy_(source), torch.cuda.synchronize()), 50)

    def configured(size: int, **settings: Any) -> list[float]:
        with importlib.import_module("viceroy").configured(**settings):
            return read(size, 9, expected=settings["rdma_transport"])

    measures = {
        "large": lambda: read(LARGE, 25 if system == "viceroy" else 5, expected="shared"),
        "small": lambda: read(SMALL, 2000, expected="shared"),
        "memcpy": lambda: copy(LARGE, "cpu"),
        "staged": lambda: configured(LARGE, rdma_transport="shared-staged"),
        "tls": lambda: configured(LARGE, rdma_transport="tcp"),
        "plain": lambda: configured(LARGE, rdma_transport="tcp", rdma_bulk="plain"),
        "gpu": lambda: read(ON_GPU, 50, "cuda", "gpu-ipc"),
        "gpu_copy": lambda: copy(ON_GPU, "cuda"),
    }
    print(json.dumps({case: measures[case]() for case in cases}))


if __name__ == "__main__":
    main(*sys.argv[1:])
