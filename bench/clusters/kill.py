"""The training time that a killed trainer costs on SLURM, beside torchrun.

`make bench` runs it, as `scripts/test-cluster.sh slurm .venv/bin/python bench/clusters/kill.py`.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from loop import KILLS, NODES, WINDOW

sys.path.append(str(Path(__file__).parents[1]))
from rows import against, print_table

LOOP, TARGET = Path(__file__).resolve().with_name("loop.py"), 20
COMMANDS = {
    "viceroy": f"-m viceroy run --launcher slurm --replicas {NODES} --out run",
    "torchrun": f"-m torch.distributed.run --nnodes {NODES} --max-restarts 9 "
    "--rdzv-backend c10d --rdzv-endpoint n1:29400",
}
VARIABLES = {
    "VICEROY_TRANSPORT": "tcp",  # The nodes share a kernel, which real ones do not.
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # Or a restarted Gloo reads its forerunner's addresses.
}


def losses(system: str) -> list[float]:
    """For each kill, how much longer the steps after it took than as many before it."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *COMMANDS[system].split(), LOOP, system, folder]
        if system == "torchrun":
            command = ["srun", f"--nodes={NODES}", *command]
        done = subprocess.run(
            command, cwd=folder, env=os.environ | VARIABLES, capture_output=True, text=True, timeout=900
        )
        if done.returncode or len(list(Path(folder).glob("killed-*"))) != len(KILLS):
            sys.exit(f"{system} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
        reached: dict[int, float] = {}
        for line in Path(folder, "times").read_text().splitlines():
            reached.setdefault(int(line.split()[0]), float(line.split()[1]))
    calm = [reached[kill - 1] - reached[kill - 1 - WINDOW] for kill in KILLS]
    lost = [
        reached[kill - 1 + WINDOW] - reached[kill - 1] - usual
        for kill, usual in zip(KILLS, calm, strict=True)
    ]
    each = ", ".join(f"{seconds:.3f}" for seconds in lost)
    print(
        f"{system}: a step takes {statistics.mean(calm) / WINDOW * 1e3:.0f} ms; the kills cost {each} s",
        flush=True,
    )
    return lost


if __name__ == "__main__":
    ours, theirs = map(losses, COMMANDS)
    print_table([against("Training time lost to a killed trainer", ours, "torchrun", theirs, TARGET)])
