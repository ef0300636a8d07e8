"""Llama 3.2 1B through faults on one GPU, beside TorchTitan, TorchFT and a plain loop.

Run it with an interpreter that has the peers, such as that of .venv-titan. With no names, it takes every
measurement that --results lacks, so a batch that was cut short goes on where it was. It ends with the table.
"""

import argparse
import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any

sys.path.insert(1, str(Path(__file__).parents[1]))
sys.path.insert(1, str(Path(__file__).parents[1] / "train"))

import measurements
import table
from rows import print_table

# A replica's state is 23 GiB, and the rest is room for a micro-batch of 2,048 tokens.
REPLICA_BYTES = 36 << 30
# An exchange of 4.6 GiB through the host, or a heal of three times that, outlasts the peers' usual timeouts.
PEER_VARIABLES = {"OPERATION_TIMEOUT": "120", "JOIN_TIMEOUT_MS": "60000", "PEERS_PYTHON": sys.executable}
NO_TELEMETRY = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}
# Each with whether it is compiled. Those that need no peer come first.
BATCH = [
    *((name, False) for name in ("one", "kills", "tls_kills", "checkpoints", "several", "steady")),
    *((name, True) for name in ("one", "kills")),
    *((name, False) for name in ("tcp_kills", "torchft_kills", "tcp_steady", "torchft_steady")),
    *((name, False) for name in ("titan", "titan_ft")),
    *((name, True) for name in ("titan", "tcp_kills", "torchft_kills")),
]


def look_at_gpu() -> tuple[str, int]:
    """In another process, so that this one holds none of its memory."""
    code = "import torch; card = torch.cuda.get_device_properties(0); print(card.total_memory, card.name)"
    answer = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    if answer.returncode:
        sys.exit("Torch sees no GPU. --cpu tries the benchmark itself on the tiny model.")
    size, name = answer.stdout.strip().split(" ", 1)
    return name, int(size)


def cache_bytecode() -> None:
    """An image may come with none, and allow none beside its packages. Each restart would compile torch."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.setdefault("PYTHONPYCACHEPREFIX", str(Path(__file__).resolve().parents[2] / "build/bytecode"))


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    about = " ".join(f"{name}: {each.__doc__}" for name, each in measurements.ALL.items())
    parser.add_argument("names", nargs="*", metavar="MEASUREMENT", help=about)
    parser.add_argument("--compile", action="store_true", help="use torch.compile in the named measurements")
    parser.add_argument("--cpu", action="store_true", help="try the benchmark itself, on the tiny model")
    parser.add_argument("--replicas", type=int, help="over GPU IPC; default: as many as the card holds")
    parser.add_argument("--seq-len", type=int, help="the tokens of a sample; default: 2,048")
    parser.add_argument("--micro-batch", type=int, default=1, help="its samples")
    parser.add_argument("--tokens", type=int, help="of a replica's step between kills; default: 8,192")
    parser.add_argument("--step-tokens", type=int, help="the same for the fault-free steps; default: 32,768")
    parser.add_argument("--kills", type=int, default=3)
    parser.add_argument("--peer-kills", type=int, default=3)
    parser.add_argument("--kill-every", type=float, default=30, metavar="SECONDS")
    parser.add_argument("--seconds", type=float, default=150, help="how long those kills go on")
    parser.add_argument("--limit", type=int, default=7200, metavar="SECONDS", help="for the whole command")
    parser.add_argument("--show", action="store_true", help="only print the table")
    parser.add_argument("--results", type=Path, default=Path("runs/gpu-bench.jsonl"), metavar="FILE")
    flags = parser.parse_args()
    if unknown := set(flags.names) - set(measurements.ALL):
        parser.error(f"no measurement is named {min(unknown)}; choose from {', '.join(measurements.ALL)}")
    if flags.compile and not flags.names:
        parser.error("--compile needs names; the whole batch measures both ways")
    for name, usual in {"seq_len": 2048, "tokens": 8192, "step_tokens": 32768}.items():
        if getattr(flags, name) is None:
            setattr(flags, name, usual // 32 if flags.cpu else usual)
    lengths = flags.seq_len, flags.micro_batch, flags.tokens, flags.step_tokens
    if min(*lengths, flags.kills, flags.peer_kills, flags.kill_every, flags.seconds, flags.limit) <= 0:
        parser.error("lengths, counts and times must be positive")
    if any(tokens % (flags.seq_len * flags.micro_batch) for tokens in (flags.tokens, flags.step_tokens)):
        parser.error(f"a micro-batch must divide the steps' {flags.tokens} and {flags.step_tokens} tokens")
    if flags.replicas is not None and flags.replicas < 2:
        parser.error("--replicas must be at least 2, since a killed one heals from the others")
    return flags


def read(results: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, results.read_text().splitlines())) if results.exists() else []


def measure(flags: argparse.Namespace) -> bool:
    """Whether all succeeded. One that fails does not keep the next from its turn."""
    os.environ.update(PEER_VARIABLES | NO_TELEMETRY)
    cache_bytecode()
    card, size = ("CPU", 0) if flags.cpu else look_at_gpu()
    flags.results.parent.mkdir(parents=True, exist_ok=True)
    done = [] if flags.names else [(line["name"], line["setup"]) for line in read(flags.results)]
    succeeded = True
    for name, compiled in [(name, flags.compile) for name in flags.names] or BATCH:
        setup = measurements.Setup(
            *(("tiny", "cpu") if flags.cpu else ("llama3.2-1b", "gpu")),
            flags.seq_len,
            flags.micro_batch,
            flags.tokens,
            flags.step_tokens,
            flags.replicas or max(2, size // REPLICA_BYTES),
            compiled,
            flags.kills,
            flags.peer_kills,
            flags.kill_every,
            flags.seconds,
        )
        # Only results that agree in these share a table.
        compared = {"card": card} | dataclasses.asdict(setup) | {"kills": None, "peer_kills": None}
        if (name, compared) in done:
            continue
        print(f"{name}{' --compile' * compiled}: ", end="", file=sys.stderr, flush=True)
        began = time.monotonic()
        try:
            with tempfile.TemporaryDirectory(prefix="viceroy-bench-", ignore_cleanup_errors=True) as workdir:
                figures = measurements.ALL[name](setup, Path(workdir))
        except Exception as error:
            print(
                "failed:",
                error if isinstance(error, RuntimeError) else traceback.format_exc(),
                file=sys.stderr,
            )
            succeeded = False
            continue
        print(f"{figures}, in {time.monotonic() - began:.0f} s", file=sys.stderr)
        with flags.results.open("a") as results:
            print(json.dumps({"name": name, "setup": compared, "figures": figures}), file=results)
    return succeeded


def show(results: Path) -> None:
    groups: dict[str, table.Found] = {}
    for line in read(results):
        groups.setdefault(json.dumps(line["setup"]), {})[line["name"]] = line["figures"]
    for key, found in groups.items():
        setup = json.loads(key)
        about = "{card}, {model}, micro-batches of {micro_batch} x {seq_len} tokens, "
        about += "{replica_tokens} a replica and step with faults"
        print(f"\n{about.format(**setup)}{', with torch.compile' * setup['compile']}\n")
        print_table(table.rows(found, setup))


def main() -> int:
    flags = parse()
    reached = f"--limit ({flags.limit} s) was reached. What was measured is kept in {flags.results}."
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(reached))
    signal.alarm(flags.limit)
    try:
        return 0 if flags.show or measure(flags) else 1
    finally:
        signal.alarm(0)
        show(flags.results)


if __name__ == "__main__":
    sys.exit(main())
