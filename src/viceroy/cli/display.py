"""Trees, faults, stacks and log lines as text that cannot steer a terminal."""

import itertools
import re
import time
from typing import Any

from viceroy._base.text import printable
from viceroy.runlog.wording import safe_lines

Row = dict[str, Any]

_DEPTH = {"host": 0, "proc": 1, "actor": 2}
_BRIEF_FRAMES, _BRIEF_LINES = 3, 3
_CRASH = "Fatal Python error"


def _size(count: int | None) -> str:
    return "" if count is None else f"{count / 2**30:.1f} GiB" if count >> 30 else f"{count >> 20} MiB"


def _share(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def _cells(node: Row) -> dict[str, str]:
    rank = "" if node["rank"] is None else f"[{node['rank']}]"
    return {
        "NAME": "  " * _DEPTH[node["kind"]] + printable(node["name"]) + rank,
        "STATE": node["state"],
        "PID": str(node["pid"]) if node["pid"] and node["kind"] != "actor" else "",
        "CPU": _share(node["cpu"]),
        "MEMORY": _size(node["memory"]),
        "GPU": f"{_share(node['gpu'])} {_size(node['gpu_memory'])}".strip(),
        "QUEUE": "" if node["queue"] is None else str(node["queue"]),
        "CALL": f"{printable(node['call'])}() for {node['call_seconds']:.1f} s" if node["call"] else "",
    }


def tree(nodes: list[Row]) -> list[str]:
    """The lines of the table of hosts, procs and actors."""
    rows = [_cells(node) for node in nodes]
    titles = [title for title in (rows[0] if rows else ()) if any(row[title] for row in rows)]
    rows.insert(0, {title: title for title in titles})
    widths = {title: max(len(row[title]) for row in rows) for title in titles}
    return ["  ".join(row[title].ljust(widths[title]) for title in titles).rstrip() for row in rows]


def _ranges(numbers: list[int]) -> str:
    runs = itertools.groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)


def stacks(groups: list[Row]) -> list[str]:
    """The lines that show each group of procs with its stack."""
    lines = []
    for group in groups:
        ranks: dict[str, list[int]] = {}
        for name, _, rank in (label.rpartition("[") for label in group["procs"]):
            ranks.setdefault(name, []).append(int(rank[:-1]))
        count = len(group["procs"])
        names = ", ".join(f"{name}[{_ranges(numbers)}]" for name, numbers in ranks.items())
        lines += ["", f"{count} proc{'s' * (count != 1)}: {names}"]
        lines += [f"  {line}" for line in group["stack"].split("\n")]
    return [printable(line) for line in lines[1:]]


def cost(run: Row) -> list[str]:
    """The line with a run's goodput and faults, once it has a goodput."""
    if run["goodput"] is None:
        return []
    faults = ", ".join(f"{kind} {count}" for kind, count in run["counts"].items()) or "none"
    return [printable(f"goodput {run['goodput']:.1%}, {run['seconds_lost']:.1f} s lost; faults: {faults}")]


def _clock(unix_seconds: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(unix_seconds))


def _innermost(stack: str) -> list[str]:
    """Each thread's heading and last frames."""
    lines = []
    for part in re.split(r"\n(?=\S)", stack):
        heading, *frames = re.split(r"\n(?=  File )", part)
        lines += [heading, *frames[-_BRIEF_FRAMES:]]
    return lines


def _replay_buffer(log: list[str]) -> list[str]:
    crash = next((index for index, line in enumerate(log) if line.startswith(_CRASH)), len(log))
    return log[max(crash - _BRIEF_LINES, 0) : crash + 2 + _BRIEF_FRAMES]


def fault(incident: Row, whole: bool) -> list[str]:
    """The lines that describe one fault. With `whole`, its cause is not cut short."""
    who = ", ".join(f"{key} {incident[key]}" for key in ("replica", "rank") if incident[key] is not None)
    who = (who or "the run") + (f" on {incident['host']}" if incident["host"] else "")
    title = f"{_clock(incident['time'])} {incident['kind']} at step {incident['step']}: {who}"
    cause = incident["cause"].strip()
    details = [cause] if whole else _innermost(cause[max(cause.rfind("Traceback (most"), 0) :])
    if incident["kind"] == "straggler" and not incident["stacks"] and incident["outcome"] is None:
        details.append("Its stacks are being sampled as it works.")
    for group in incident["stacks"]:
        details.append(", ".join(group["procs"]) + ":")
        details += [group["stack"]] if whole else _innermost(group["stack"])
    if log := incident["log"]:
        details += ["Its last output:", *(f"  {line}" for line in (log if whole else _replay_buffer(log)))]
    if stages := ", ".join(f"{name} {seconds:.2f} s" for name, seconds in incident["stages"]):
        details.append(f"{(incident['outcome'] or 'going on').capitalize()}: {stages}")
    return [printable(title), *(f"    {line}" for detail in details for line in safe_lines(detail))]


def log_line(line: Row) -> str:
    """One line of a proc's output, with its time and origin."""
    text = line["line"].rstrip("\r").rpartition("\r")[2]  # Of a progress bar, what a terminal would keep.
    return printable(
        f"{_clock(line['time'])} {line['host']} {line['name']}[{line['rank']}] {text.expandtabs()}"
    )
