"""How well the all-reduce fills a link, what TLS costs it, and how it does through NCCL."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path[1:1] = [str(ROOT / folder) for folder in ("bench", "bench/train", "tests/network")]

import exchanges  # noqa: E402
import steps  # noqa: E402
from rows import print_table  # noqa: E402

ON_CPUS = [exchanges.link, exchanges.cores]
ON_A_GPU = [exchanges.from_gpu, exchanges.many_cores, steps.tls, steps.nccl, steps.kills, steps.diloco]


def main() -> None:
    parts = {part.__name__: part for part in ON_CPUS + ON_A_GPU}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="take the parts for a machine with a GPU")
    parser.add_argument("--only", nargs="+", choices=parts)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="try the GPU's parts on a CPU, with Gloo")
    flags = parser.parse_args()
    chosen = [parts[name] for name in flags.only] if flags.only else ON_A_GPU if flags.gpu else ON_CPUS
    if flags.gpu and not flags.tiny:
        import torch

        chosen = chosen if torch.cuda.device_count() else []
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", PEERS_PYTHON=sys.executable)
    with tempfile.TemporaryDirectory(prefix="viceroy-bench-", ignore_cleanup_errors=True) as workdir:
        print_table(row for part in chosen for row in part(Path(workdir), flags))


if __name__ == "__main__":
    main()
