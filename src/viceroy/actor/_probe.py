"""What a process says of itself when its agent asks. It is read from the frames, so calls pay nothing."""

from __future__ import annotations

import asyncio
import contextlib
import json
import linecache
import marshal
import sys
import threading
import time
from types import FrameType
from typing import Any

from viceroy._base import activity
from viceroy._core import Message

from . import tracing
from ._frames import call_in, frames_under
from ._runner import Runner, runners

_MOST_FRAMES = 100
_MOST_CALLS = 32  # Of one actor's suspended ones.


def _suspended(runner: Runner) -> list[tuple[Message, list[FrameType]]]:
    """An async actor's calls that wait for something, the oldest first."""
    loop, calls = getattr(runner, "_loop", None), []
    for task in asyncio.all_tasks(loop) if loop else ():
        frames = []
        coroutine: object = task.get_coro()
        while frame := getattr(coroutine, "cr_frame", None):
            frames.append(frame)
            coroutine = getattr(coroutine, "cr_await", None)
        if message := call_in(frames):
            calls.append((message, frames))
    return sorted(calls, key=lambda call: call[0].popped)[:_MOST_CALLS]


def _actor(runner: Runner, top: FrameType | None) -> dict[str, Any]:
    call = call_in(frames_under(top)) or next((message for message, _ in _suspended(runner)), None)
    state = "starting" if runner._actor is None else "busy" if call else "idle"
    now: dict[str, Any] = {
        "state": "breakpoint" if runner.paused else state,
        "queue": runner._mailbox.depth(),
    }
    if call:
        now |= {
            "call": marshal.loads(call.selector)[0],
            "call_seconds": round(time.monotonic() - call.popped, 3),
        }
    rank = runner._instance.rank.rank if runner._instance else None
    return {"id": f"{runner._mailbox.id:x}", "name": runner._name, "rank": rank, "now": now}


def _gpu() -> dict[str, Any]:
    """Of the devices on which torch holds memory. It opens none."""
    use: dict[str, Any] = {}
    with contextlib.suppress(Exception):  # Torch may be half imported, and the load needs a vendor's package.
        cuda = sys.modules["torch"].cuda
        if cuda.is_initialized():
            held = {device: cuda.memory_reserved(device) for device in range(cuda.device_count())}
            use["gpu_memory"] = sum(held.values())
            use["gpu"] = max(cuda.utilization(device) for device, size in held.items() if size) / 100
    return use


def _described(frames: list[FrameType]) -> list[tuple[str, int, str, str]]:
    places = [(f.f_code.co_filename, f.f_lineno or 0, f.f_code.co_name) for f in frames[-_MOST_FRAMES:]]
    return [(file, line, name, linecache.getline(file, line).strip()[:200]) for file, line, name in places]


def _answer(question: str) -> dict[str, Any]:
    if question.startswith("trace "):
        return {"closed": tracing.switch(json.loads(question.removeprefix("trace ")))}
    tops, actors = sys._current_frames(), dict(runners)
    del tops[threading.get_ident()]
    if question == "actors":
        return {"actors": [_actor(each, tops.get(thread)) for thread, each in actors.items()], "gpu": _gpu()}
    # Before any source is read, which lets the other threads move on.
    threads = [frames_under(top) for top in tops.values()]
    tasks = [frames for runner in actors.values() for _, frames in _suspended(runner)]
    return {
        "in_micro_batches": activity.in_micro_batches,
        "threads": list(map(_described, threads)),
        "tasks": list(map(_described, tasks)),
    }


def answer(probe: Message) -> None:
    try:
        text = json.dumps(_answer(probe.raw.decode()))
    except Exception:  # Such as MemoryError. To be looked at must never harm a process.
        text = ""
    probe.reply_to_probe(text)
