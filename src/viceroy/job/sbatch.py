"""The options of a batch script: the user's own, and those of a job that SLURM describes."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ._file_format import stored

_QUOTED = r""""(?:\\.|[^"\\])*"|'[^']*'"""
_OPTION = re.compile(rf"(--[\w-]+|-\w)(=|\s+(?![\s-])|)((?:{_QUOTED})(?!\S)|(?:(?!\s+-).)*)\s*")
_SHORT = {"-c": "cpus-per-task", "-F": "nodefile", "-G": "gpus", "-N": "nodes", "-n": "ntasks"}
_SHORT |= {"-w": "nodelist", "-x": "exclude", "-A": "account", "-C": "constraint", "-J": "job-name"}
_SHORT |= {"-M": "clusters", "-p": "partition", "-q": "qos", "-t": "time"}
_VARIABLES = {"TIMELIMIT": "time", "MEM_PER_NODE": "mem", "NO_REQUEUE": "requeue"}  # The rest are as named.
_INHERITED = {
    "Partition": "partition", "Account": "account", "QOS": "qos", "TimeLimit": "time",
    "Reservation": "reservation", "Features": "constraint", "ExcNodeList": "exclude",
    "MinMemoryNode": "mem", "MinMemoryCPU": "mem-per-cpu",
}  # fmt: skip


def _quote(text: str) -> str:
    return text if re.fullmatch(r"[\w@%+=:,./-]*", text) else '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'


def one_word(text: str) -> str:
    """The text in quotes, unless it has them already or needs none."""
    return text if re.fullmatch(_QUOTED, text) else _quote(text)


@stored("Option")
class Option(NamedTuple):
    """One `#SBATCH` directive."""

    name: str
    value: str
    text: str  # What follows #SBATCH.


def option(name: str, value: object) -> Option:
    """The directive `--name=value`, quoted as sbatch needs."""
    if not str(value).isprintable():
        raise ValueError(f"sbatch cannot take {str(value)!r} for --{name}")
    return Option(name, str(value), f"--{name}={_quote(str(value))}")


def parse(arguments: Sequence[str]) -> list[Option]:
    """The directives in the user's arguments.

    An entry may hold several options, and a value may follow its option as an entry of its own.
    """
    entries: list[str] = []
    for each in arguments:
        if not each.isprintable():
            raise ValueError(f"sbatch cannot take {each!r}")
        entries += [each] if each.startswith("-") or not entries else [f"{entries.pop()} {one_word(each)}"]
    options = []
    for entry in entries:
        rest = entry.strip()
        while rest:
            if not (found := _OPTION.match(rest)):
                raise ValueError(f"sbatch cannot take {entry!r}")
            (flag, joint, value), rest = found.groups(), rest[found.end() :]
            bare = value[1:-1] if re.fullmatch(_QUOTED, value) else value
            options.append(Option(_SHORT.get(flag, flag.lstrip("-")), bare, flag + joint + one_word(value)))
    return options


def for_one_node(options: Sequence[Option], nodes: int) -> list[Option]:
    """One node's share of what these ask for that many."""
    kept = []
    for each in options:
        if each.name in ("gpus", "ntasks") and (found := re.fullmatch(r"(.*:)?(\d+)", each.value)):
            kept.append(option(each.name, f"{found[1] or ''}{math.ceil(int(found[2]) / nodes)}"))
        elif each.name not in ("nodes", "nodelist", "nodefile"):
            kept.append(each)
    return kept


def _family(name: str) -> str:
    """Options of one family ask for the same thing, and sbatch refuses most pairs of them."""
    if name == "gres" or name.startswith("gpus"):
        return "gpus"
    if name.startswith("cpus-per-"):
        return "mincpus"
    return {"mem-per-cpu": "mem", "mem-per-gpu": "mem", "oversubscribe": "exclusive"}.get(name, name)


def filled(given: Sequence[Option], defaults: Sequence[Option]) -> list[Option]:
    """The given options, with the defaults for what they leave unset.

    Of two floors on cores, the higher stays.
    """
    floor = max((int(each.value) for each in defaults if each.name == "mincpus"), default=0)
    kept = [o for o in given if not (o.name == "mincpus" and o.value.isdecimal() and int(o.value) < floor)]
    taken = {_family(each.name) for each in kept}
    options = [each for each in defaults if _family(each.name) not in taken] + kept
    names = {each.name for each in options}
    if "mincpus" in names and "gpus-per-task" not in names:
        # With GPUs, a count of tasks caps the cores below that floor. One task is the default anyway.
        return [each for each in options if each.text != "--ntasks-per-node=1"]
    return options


def excluding(options: Sequence[Option], nodes: Collection[str]) -> list[Option]:
    """The options, with these nodes added to the last `--exclude`, which is the one that counts."""
    names = [each.value for each in options if each.name == "exclude"][-1:] + sorted(nodes)
    others = [each for each in options if each.name != "exclude"]
    return others + ([option("exclude", ",".join(names))] if names else [])


def excluded(options: Sequence[Option]) -> str:
    """The list of nodes that the result of `excluding` keeps off."""
    return "".join(each.value for each in options if each.name == "exclude")


def overrides(variable: str, options: Sequence[Option]) -> bool:
    """Whether an `SBATCH_` variable would win over these directives, or keep the job from being followed."""
    if (key := variable.removeprefix("SBATCH_")) == variable:
        return False
    name = _VARIABLES.get(key, key.lower().replace("_", "-"))
    taken = {_family(each.name) for each in options if each.name != "mincpus"}  # A floor contradicts nothing.
    return name in ("array-inx", "error", "wait") or _family(name) in taken


def _whole_amount(value: str) -> str:
    """scontrol shows 1536M as 1.50G, which sbatch refuses."""
    if found := re.fullmatch(r"(\d+\.\d+)([GTP])", value):
        return f"{round(float(found[1]) * 1024 ** 'MGTP'.index(found[2]))}M"
    return value


def like_a_node_of(description: str) -> list[Option]:
    """What asks for one more node of the job that `scontrol show job` describes so."""
    description = description.partition("\nJobId=")[0]  # A heterogeneous job's other parts follow its first.
    free_text = r"(?m)^\s*(JobId|Command|WorkDir|\w*Comment|Std\w+|Extra|SubmitLine)=.*"
    fields = {
        name: _whole_amount(value) if name.startswith("MinMemory") else value
        for name, value in re.findall(r"(\S+?)=(\S*)", re.sub(free_text, "", description))
        if value not in ("", "0", "(null)", "N/A", "Partition_Limit")
    }
    options = [option(name, fields[field]) for field, name in _INHERITED.items() if field in fields]
    nodes, cores, tasks = (
        int(text) if (text := fields.get(name, "")).isdecimal() else 1
        for name in ("NumNodes", "NumCPUs", "NumTasks")
    )
    if "Exclusive" in fields:  # Since 26.05.
        whole = fields["Exclusive"] in ("NODE", "TOPO")
    else:
        whole = fields.get("OverSubscribe") == "NO"
    options.append(
        Option("exclusive", "", "--exclusive") if whole else option("mincpus", cores // nodes or 1)
    )
    # Versions differ: gpu:2, gres:gpu:2, gres/gpu:2, gres/gpu=2.
    per_node = re.sub(r"\bgres[:/]", "", fields.get("TresPerNode", "")).replace("=", ":")
    gres = [per_node] if per_node else []
    totals = [("TresPerJob", 1), ("TresPerTask", tasks), ("AllocTRES", 1), ("TRES", 1)]
    for field, times in [] if re.search(r"\bgpu\b", per_node) else totals:
        if found := re.search(r"\b(gpu(?::[^:=,]+)?)[:=](\d+)(,|$)", fields.get(field, "")):
            gres.append(f"{found[1]}:{math.ceil(int(found[2]) * times / nodes)}")
            break
    if found := re.search(r"gpu[:=](\d+)", fields.get("MemPerTres", "")):
        options = filled(options, [option("mem-per-gpu", found[1])])
    return options + ([option("gres", ",".join(gres))] if gres else [])
