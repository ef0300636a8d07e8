"""One-sided memory, beside Monarch, memcpy, bare sockets, NCCL and Gloo. `make bench` runs it."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from reads import LARGE, ON_GPU

from viceroy.actor import make_credentials
from viceroy.doctor import collectives

sys.path.append(str(Path(__file__).parents[1]))
from rows import Row, against, print_table, speed

HERE = Path(__file__).resolve().parent
PEERS_PYTHON = HERE.parents[1] / ".venv-peers/bin/python"


def output(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=900, check=False)
    if done.returncode != 0:
        sys.exit(f"{command} failed:\n{done.stderr[-4000:]}")
    return done.stdout


def reads(system: str, *cases: str) -> dict[str, list[float]]:
    python = sys.executable if system == "viceroy" else PEERS_PYTHON
    return json.loads(output(python, HERE / "reads.py", system, *cases).splitlines()[-1])


def host() -> Iterator[Row]:
    own = reads("viceroy", "large", "memcpy", "staged", "small")
    monarch = reads("monarch", "large", "small")
    yield against("Read of 256 MiB on a host", own["large"], "Monarch", monarch["large"], 10, speed(LARGE))
    yield against("The same", own["large"], "memcpy", own["memcpy"], 0.7, speed(LARGE))
    yield against("The same by `shared-staged`", own["staged"], "memcpy", own["memcpy"], 0, speed(LARGE))
    yield against("Read of 4 KiB", own["small"], "Monarch", monarch["small"], 20)


def tcp() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        program, key = Path(folder, "stream"), Path(folder, "key.pem")
        key.write_bytes(make_credentials()[1])
        output("c++", "-std=c++20", "-O2", HERE / "stream.cc", "-o", program, "-lssl", "-lcrypto")
        tls, raw = (list(map(float, output(program, LARGE, 10, *pem).split()[1:])) for pem in ([key], []))
    own = reads("viceroy", "tls", "plain")
    yield against("256 MiB over TCP", own["tls"], "OpenSSL", tls, 0.7, speed(LARGE))
    yield against("The same, plain", own["plain"], "A socket", raw, 0.8, speed(LARGE))


def gpu() -> Iterator[Row]:
    if not torch.cuda.is_available():
        print("There is no GPU, so its rows are left out.", file=sys.stderr)
        return
    own = reads("viceroy", "gpu", "gpu_copy")
    yield against(
        "Read of 1 GiB, GPU to GPU", own["gpu"], "A local copy", own["gpu_copy"], 0.8, speed(ON_GPU)
    )
    for ranks in (2, 4):
        ours = collectives.our_seconds(LARGE, ranks, True, 15)
        theirs = {
            name: collectives.their_seconds(LARGE, ranks, True, 5, name.lower()) for name in ("Gloo", "NCCL")
        }
        best = min(theirs, key=theirs.__getitem__)
        shared = torch.cuda.device_count() < ranks
        what = (
            f"All-reduce of 256 MiB among {ranks}{', on one card' if torch.cuda.device_count() == 1 else ''}"
        )
        for name, seconds in theirs.items():
            yield against(what, [ours], name, [seconds], 20 if shared and name == best else 0)
    print("Where ranks share a card, Gloo and NCCL both go through the host.", file=sys.stderr)


def main() -> None:
    parts = {part.__name__: part for part in (host, tcp, gpu)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    print_table(row for name in parser.parse_args().only for row in parts[name]())


if __name__ == "__main__":
    main()
