"""Projects the goodput of the launch files that have not been run. docs/case-study.md gives the reasoning."""

import tomllib
from pathlib import Path

from viceroy.train.config import Config
from viceroy.train.peaks import peak_flops
from viceroy.train.settings import make_config

RUNS = {"mi300-slurm.toml": "MI300X", "mi355-kubernetes.toml": "MI355X"}

# Assumed.
MFU = 0.4
RESTART_SECONDS = 10.0
LINK_RATE = 100e9 / 8 * 0.95  # Of a node, less the packets' headers.

# From the network's table in docs/benchmarks.md. Each of 4 ranks reads 1.5 GiB in that all-reduce over TLS.
NODE_RATE = min(LINK_RATE, 4 * 1.5 * 2**30 / 0.434)
# What is left of a hidden sync, for each byte of a rank's shard. That model has 506 million parameters.
UNHIDDEN_SECONDS = 0.114 / (4 * 506e6)


def project(config: Config, gpu: str) -> list[str]:
    replicas, shard = config.replicas, 4 * config.shape.parameters / config.procs_per_replica
    tokens = config.global_batch * config.seq_len / (replicas * config.procs_per_replica)
    step = tokens * config.shape.flops_per_token(config.seq_len) / (MFU * peak_flops(gpu))
    rate = NODE_RATE / config.procs_per_replica
    exchange = 2 * shard * (replicas - 1) / replicas / rate
    waiting = (
        max(0, exchange - config.diloco.fragments * config.diloco.delay * step) + UNHIDDEN_SECONDS * shard
    )
    whole_round = config.sync_every * step + waiting
    # A healer reads each fragment's result, and in the remaining time the weights, their momentum and AdamW's
    # two moments. The others wait for it only if that leaves under half of its time.
    following = shard / rate / whole_round
    assert following < 0.5
    away = RESTART_SECONDS + 4 * shard / rate / (1 - following)
    # It loses the steps since its fragments last left, and those that pass while it is away.
    kept = 1 - (whole_round + away) / (replicas * config.fault_every)
    shares = [kept, 1 - waiting / whole_round, kept * (1 - waiting / whole_round)]
    times = [f"{step:.2f} s", f"{exchange:.1f} s", f"{waiting:.2f} s", f"{away:.0f} s"]
    return [*times, *(f"{share:.1%}" for share in shares)]


if __name__ == "__main__":
    print("| Run | Step | Exchange | Not hidden | Away | Left by faults | Left by syncs | Goodput |")
    print("|---" * 8 + "|")
    for name, gpu in RUNS.items():
        config = make_config(**tomllib.loads(Path(__file__).with_name(name).read_text()))
        run = f"{config.replicas * config.procs_per_replica} {gpu}"
        print(f"| {' | '.join([run, *project(config, gpu)])} |")
