"""Runs the benchmarks, and puts each one's table into docs/benchmarks.md. `make bench` runs it."""

import argparse
import datetime
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/benchmarks.md"
ISOLATED = ["scripts/isolated.sh", sys.executable]
TITAN_OR_OWN = str(titan) if (titan := ROOT / ".venv-titan/bin/python").exists() else sys.executable
COMMANDS = {
    "actors": [*ISOLATED, "bench/actors/main.py"],
    "memory": [*ISOLATED, "bench/rdma/main.py", "--only", "host", "tcp"],
    "memory-on-a-gpu": [*ISOLATED, "bench/rdma/main.py", "--only", "gpu"],
    "training": [
        *ISOLATED,
        "bench/train/main.py",
        "--only",
        "recovery",
        "step",
        "exact",
        "checkpoints",
        "reduce",
        "memory",
    ],
    "paced": [*ISOLATED, "bench/train/main.py", "--only", "faults", "heal"],
    "network": [sys.executable, "bench/network/main.py"],
    "network-on-a-gpu": [*ISOLATED, "bench/network/main.py", "--gpu"],
    "links": [sys.executable, "bench/links/main.py"],
    "restore": [*ISOLATED, "bench/restore/main.py"],
    "restore-on-a-gpu": [*ISOLATED, "bench/restore/main.py", "--gpu"],
    "script": [*ISOLATED, "bench/train/main.py", "--only", "script", "script_paced", "--peer-kills", "5"],
    "frameworks": ["scripts/isolated.sh", TITAN_OR_OWN, "bench/scripts/main.py"],
    "frameworks-on-a-gpu": [*ISOLATED, "bench/scripts/main.py", "--gpu"],
    "corruption": [*ISOLATED, "bench/corruption/main.py"],
    "corruption-on-a-gpu": [*ISOLATED, "bench/corruption/main.py", "--gpu"],
    "fine-tuning": [sys.executable, "bench/finetune/main.py"],  # It fetches SmolLM2 from the hub.
    "fine-tuning-on-a-gpu": [*ISOLATED, "bench/finetune/main.py", "--gpu"],
    "tensors": [*ISOLATED, "bench/tensor/main.py"],
    "dashboard": [*ISOLATED, "bench/dashboard/main.py"],
    "attach": [sys.executable, "bench/clusters/attach.py"],
    "slurm": ["scripts/test-cluster.sh", "slurm", sys.executable, "bench/clusters/kill.py"],
}


def machine(with_gpu: bool) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    parts = [f"{len(os.sched_getaffinity(0))} cores ({model[1] if model else platform.machine()})"]
    if with_gpu:
        import torch

        parts.append(torch.cuda.get_device_name())
    parts += [f"Python {platform.python_version()}", f"torch {importlib.metadata.version('torch')}"]
    return f"Measured on {datetime.date.today()}: {', '.join(parts)}."


def table_of(command: list[str]) -> list[str] | None:
    """None if it fails."""
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        rows = []
        for line in process.stdout:
            print(line, end="", flush=True)
            rows += [line] * line.startswith("|")
    return None if process.returncode else rows


def with_table(page: str, name: str, table: str) -> str:
    before, start, rest = page.partition(f"<!-- {name} -->\n")
    _, end, after = rest.partition("<!-- end -->\n")
    if not end:
        sys.exit(f"{PAGE} has no place for the table {name}")
    return f"{before}{start}\n{table}\n\n{end}{after}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    failed = []
    for name in parser.parse_args().only:
        rows = [] if name == "slurm" and os.geteuid() else table_of(COMMANDS[name])
        if rows is None:
            failed.append(name)
        elif len(rows) > 2:
            table = f"{''.join(rows)}\n{machine(name.endswith('gpu'))}"
            PAGE.write_text(with_table(PAGE.read_text(), name, table))
        else:
            print(f"Kept the table {name}, which needs {'root' if name == 'slurm' else 'a GPU'}")
    if failed:
        sys.exit(f"These failed, and their tables are the old ones: {', '.join(failed)}")


if __name__ == "__main__":
    main()
