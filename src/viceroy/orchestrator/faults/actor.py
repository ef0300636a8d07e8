"""The faults of `--fault`. They are real: nothing that recovers from them is told that they were staged."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import datetime
import itertools
import os
import random
import resource
import signal
import socket
import struct
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from viceroy._base import linux
from viceroy.actor import Actor, ProcMesh, endpoint
from viceroy.orchestrator.faults import corruption
from viceroy.settings.run import Fault, RunConfig

if TYPE_CHECKING:
    from torch import Tensor

EXIT_CODE = 3
SLOWDOWN = 4
SLOW_STEPS = 16
_SO_ATTACH_FILTER, _SO_DETACH_FILTER = 26, 27


class InjectedFault(RuntimeError):
    """What `--fault exception` raises."""


def outage_seconds(config: RunConfig) -> float:
    """The length of a freeze or partition: enough to be left out, and by default too short to be killed."""
    return 2 * config.absence_timeout


async def inject(procs: ProcMesh, rank: int, kind: Fault, config: RunConfig) -> None:
    """Causes the fault in that rank. For a freeze, the caller must be on the same host."""
    fault_actor = (procs if kind == "partition" else procs.slice(ranks=rank)).spawn("fault", FaultActor)
    if kind == "freeze":
        victim = linux.pidfd_open(await fault_actor.pid.call_one())
        with contextlib.suppress(ProcessLookupError), contextlib.closing(open(victim, "rb", 0)):
            linux.pidfd_send_signal(victim, signal.SIGSTOP)
            await asyncio.sleep(outage_seconds(config))
            linux.pidfd_send_signal(victim, signal.SIGCONT)
    elif kind == "corrupt" and config.replicas == 1:
        await fault_actor.corrupt_between_updates.call()
    else:
        await fault_actor.inject.call(kind, outage_seconds(config))
    fault_actor.stop()


class FaultActor(Actor):
    """Shares a trainer's proc but not its thread, so a fault can come at any point of a step."""

    @endpoint
    def pid(self) -> int:
        """That of the trainer's process."""
        return os.getpid()

    @endpoint
    def corrupt_between_updates(self) -> None:
        """Only another replica could show a flip that strikes during an update."""
        _in_next_forward(lambda output: corruption.flip_a_weight())

    @endpoint
    def inject(self, kind: Fault, outage: float) -> None:
        """Causes the fault in this process. A partition lasts `outage` seconds."""
        match kind:
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "segfault":
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                ctypes.string_at(0)
            case "exit":
                os._exit(EXIT_CODE)
            case "host":
                os.kill(os.getppid(), signal.SIGKILL)  # Every proc is a child of its host's agent.
            case "partition":
                _drop_packets(outage)
            case "corrupt":
                corruption.flip_a_weight()
            case "flip-sum":
                corruption.flip_the_next_sum()
            case "bad-chip":
                corruption.err_from_now_on()
            case "slow":
                _slow_down()
            case _:
                _in_next_forward(_IN_FORWARD[kind])


def _drop_packets(seconds: float) -> None:
    """The kernel drops all that arrives on this process's TCP sockets, and keeps them open."""
    drop_all = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))
    with contextlib.ExitStack() as stack:
        for link in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if not os.readlink(link).startswith("socket:"):
                    continue
                each = stack.enter_context(socket.socket(fileno=os.dup(int(link.name))))
                if each.family != socket.AF_UNIX:
                    program = struct.pack("HP", 1, ctypes.addressof(drop_all))
                    each.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)
                    stack.callback(each.setsockopt, socket.SOL_SOCKET, _SO_DETACH_FILTER, 0)
        time.sleep(seconds)


def _slow_down() -> None:
    """Sleeps after each forward pass, which is about a third of the work.

    The shorter of a module's last two passes counts, or a wait for another rank's fault would be multiplied.
    """
    import torch
    from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
    from torch.optim.optimizer import register_optimizer_step_post_hook

    entered: list[float] = []
    last: dict[int, float] = {}
    updates = itertools.count(1)

    def on_exit(module: object, *_: object) -> None:
        if len(entered) == 1:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            before, last[id(module)] = last.get(id(module), 0.0), time.monotonic() - entered[0]
            time.sleep(3 * (SLOWDOWN - 1) * min(before, last[id(module)]))
        del entered[-1:]

    def on_update(*_: object) -> None:
        update = next(updates)
        if update == 1:  # Here no forward pass is under way.
            hooks.enter_context(register_module_forward_pre_hook(lambda *_: entered.append(time.monotonic())))
            hooks.enter_context(register_module_forward_hook(on_exit))
        elif update > SLOW_STEPS:
            hooks.close()

    hooks = contextlib.ExitStack()
    register_optimizer_step_post_hook(on_update)  # Torch would not survive its removal from within.


def _in_next_forward(fault: Callable[[Tensor], Tensor | None]) -> None:
    """On the thread that trains, which is where the real thing would come from."""
    import torch
    from torch.nn.modules.module import register_module_forward_hook

    armed = threading.Event()

    def hook(module: object, inputs: object, output: Any) -> Any:
        if not armed.is_set() or not isinstance(output, torch.Tensor) or not output.requires_grad:
            return None
        handle.remove()
        return fault(output)

    handle = register_module_forward_hook(hook)
    armed.set()


def _raise(output: Tensor) -> None:
    raise InjectedFault("raised on purpose, by --fault exception")


def _hang(output: Tensor) -> None:
    library = random.choice([ctypes.CDLL, ctypes.PyDLL])(None)  # The second keeps the GIL.
    while True:
        library.pause()


def _exhaust_memory(output: Tensor) -> None:
    """Under a limit, so that only this process runs out."""
    import torch

    if output.is_cuda:
        total = torch.cuda.get_device_properties(output.device).total_memory
        torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / total, output.device)
    else:
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(
            resource.RLIMIT_AS, (mapped + (64 << 20), resource.getrlimit(resource.RLIMIT_AS)[1])
        )
    hoard = []
    while True:
        hoard.append(output.new_empty(1 << 26))


def _abort_collectives(output: Tensor) -> None:
    import torch.distributed as dist

    from viceroy._base import torch_private

    if output.is_cuda:
        torch_private.abort_process_group()
        return
    with contextlib.suppress(RuntimeError):  # Gloo closes all its connections when a wait times out.
        work = dist.irecv(output.new_empty(1), (dist.get_rank() + 1) % dist.get_world_size(), tag=1)
        assert work
        work.wait(datetime.timedelta(milliseconds=1))


def _assert_on_device(output: Tensor) -> None:
    import torch

    output.detach().flatten()[torch.tensor([output.numel()], device=output.device)]


_IN_FORWARD: dict[str, Callable[[Tensor], Tensor | None]] = {
    "exception": _raise,
    "hang": _hang,
    "nan": lambda output: output * float("nan"),
    "oom": _exhaust_memory,
    "comm-abort": _abort_collectives,
    "flip-gradient": corruption.with_a_flipped_gradient,
    "flip-activation": corruption.with_a_flipped_value,
    "gpu-error": _assert_on_device,
}
