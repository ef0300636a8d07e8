"""Procs' stacks as text, grouped."""

import enum
import itertools
import linecache
import re
import socket
from collections.abc import Iterable
from typing import Any

from .survey import Proc

Frame = tuple[str, int, str, str]  # Its file, line, function and source.

# The runtime's own frames, below an endpoint. A thread that has only these is idle.
_RUNTIME = re.compile(
    r"<(string|frozen runpy)>$|.*/viceroy/(actor|inspection)/"
    r"|.*/viceroy/(spmd|ft/_state/saver|ft/snapshot_files|orchestrator/trainer)\.py$"
    r"|.*/viceroy/script/(workload|group|activity)\.py$"
    r"|.*/python3[.\d]*/(asyncio/|concurrent/|(threading|selectors|queue|socket)\.py$)"
)
_DEBUGGER = re.compile(r"/viceroy/actor/_debug/pdb_session\.py$|/python3[.\d]*/bdb\.py$")
_WAITS_FOR_PEERS = re.compile(
    r"/viceroy/(ft/|storage/|_base/tensors)|/torch/distributed/|/torch/nn/parallel/"
)
_BACKWARD = "/torch/autograd/graph.py"  # A thread in here may be waiting for peers, or may be computing.
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


def _thread(frames: list[Frame]) -> str:
    while frames and _RUNTIME.match(frames[0][0]):
        frames = frames[1:]
    frames = list(itertools.takewhile(lambda frame: not _DEBUGGER.search(frame[0]), frames))
    return "\n".join(
        f'  File "{file}", line {line}, in {function}' + (f"\n    {source}" if source else "")
        for file, line, function, source in frames
    )


def _dumped(proc: Proc) -> list[list[Frame]]:
    def frame(file: str, line: str, function: str) -> Frame:
        # On another host, a file of that name may be another file.
        source = linecache.getline(file, int(line)) if proc.host == socket.gethostname() else ""
        return file, int(line), function, source.strip()[:200]

    threads = proc.dump.split("\n\n")
    return [[frame(*found) for found in _DUMPED_FRAME.findall(thread)[::-1]] for thread in threads]


def _threads(proc: Proc) -> list[list[Frame]]:
    return list(proc.answer["threads"]) if proc.answer else _dumped(proc)


class Waiting(enum.IntEnum):
    """Whether a proc only waits for others, and so is not the one that holds them up."""

    NO, PERHAPS, YES = range(3)


def waiting(proc: Proc) -> Waiting:
    """Whether it is idle or waits for other ranks. One that cannot answer is not waiting."""
    files = [frames[-1][0] for frames in _threads(proc) if _thread(frames)]
    files = [file for file in files if not _WAITS_FOR_PEERS.search(file)]
    if not proc.answer or any(not file.endswith(_BACKWARD) for file in files):
        return Waiting.NO
    return Waiting.PERHAPS if files else Waiting.YES


def stack_of(proc: Proc) -> str:
    """The stacks of a proc's threads and suspended calls as text, or why there are none."""
    if not proc.answer and not proc.dump:
        return {"frozen": "It is stopped by a signal.", "running": "It does not answer."}.get(
            proc.state, f"It is {proc.state}."
        )
    tasks = proc.answer["tasks"] if proc.answer else []
    parts = [
        f"{kind} (most recent call last):\n{text}"
        for kind, stacks in (("Thread", _threads(proc)), ("Suspended call", tasks))
        for text in sorted(filter(None, map(_thread, stacks)))
    ]
    note = ["Its interpreter does not respond: a thread holds the GIL, or gets no CPU."] if proc.dump else []
    return "\n".join(note + parts) or "It is idle."


def grouped(procs: Iterable[Proc]) -> list[dict[str, Any]]:
    """The procs, grouped by their stacks.

    The smallest group comes first, and of groups of one size, those that wait for the others come last.
    """
    groups: dict[str, list[str]] = {}
    for proc in sorted(procs, key=waiting):
        groups.setdefault(stack_of(proc), []).append(proc.label)
    ordered = sorted(groups.items(), key=lambda group: len(group[1]))
    return [{"procs": labels, "stack": stack} for stack, labels in ordered]
