"""Writes slices in the Trace Event Format, which Perfetto opens."""

import collections
import json
from collections.abc import Iterator
from typing import Any, TextIO

from viceroy.actor.tracing import Slice

Event = dict[str, Any]


def _row(rows: list[list[Slice]], new: Slice) -> int:
    """A track's slices must nest, so the tasks of one thread that overlap get a row each."""
    for row in rows:
        while row and row[-1].end <= new.start:
            row.pop()
    own = (i for i, row in enumerate(rows) if row and row[-1].task == new.task and row[-1].end >= new.end)
    index = next(own, None)
    if index is None:
        index = next((i for i, row in enumerate(rows) if not row), len(rows))
    if index == len(rows):
        rows.append([])
    rows[index].append(new)
    return index


def _events(slices: list[Slice]) -> Iterator[Event]:
    origin = min((each.start for each in slices), default=0)
    names = {each.proc: f"{each.proc_name.rstrip('.')}[{each.proc[1]}]" for each in slices}
    pids = {proc: pid for pid, proc in enumerate(sorted(names), 1)}
    for proc, pid in pids.items():
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": names[proc]}}
    rows: dict[object, list[list[Slice]]] = collections.defaultdict(list)
    tids: dict[object, int] = {}
    sends: dict[tuple[int, ...], Event] = {}
    calls: list[tuple[tuple[int, ...], Event]] = []
    for each in sorted(slices, key=lambda each: (each.start, -each.end)):
        track = each.proc, each.thread, _row(rows[each.proc, each.thread], each)
        place = {"pid": pids[each.proc], "tid": tids.get(track, len(pids) + len(tids) + 1)}
        if track not in tids:
            tids[track] = place["tid"]
            yield {"ph": "M", "name": "thread_name", **place, "args": {"name": each.thread[1]}}
        start = place | {"ts": (each.start - origin) / 1000}
        details = dict(each.details)
        if port := details.pop("port", None):
            sends[*each.proc, port] = start
        if call := details.pop("call", None):
            calls.append((call, start))
            details["caller"] = names.get(call[:2], "unknown")
        length = (each.end - each.start) / 1000
        yield {"ph": "X", "cat": each.kind, "name": each.name, **start, "dur": length, "args": details}
    for number, (call, start) in enumerate(calls):
        if call in sends:
            arrow = {"cat": "call", "name": "call", "id": number}
            yield arrow | {"ph": "s"} | sends[call]
            yield arrow | {"ph": "f", "bp": "e"} | start


def write(slices: list[Slice], dropped: int, file: TextIO) -> None:
    file.write(f'{{"otherData": {{"dropped": {dropped}}}, "traceEvents": [')
    file.writelines(("," if index else "") + "\n" + json.dumps(e) for index, e in enumerate(_events(slices)))
    file.write("\n]}\n")
