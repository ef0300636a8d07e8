"""The all-reduce alone. Run as a program in a cluster's namespace, it times one among those hosts."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from namespaces import Cluster
from rows import Row, against, spread

from viceroy import ft
from viceroy.actor import attach_to_workers, make_credentials
from viceroy.doctor.collectives import our_seconds, their_seconds
from viceroy.ft.seat import read_credentials

LINK_BYTES = 64 << 20
WIRE_BYTES_PER_BYTE = 1514 / 1448  # An Ethernet frame, and the payload that TCP puts in it.


def _tcp(bulk: str) -> ft.Network:
    return ft.Network(make_credentials(), bulk, transport="tcp")


def _among_hosts(workers: str, folder: str) -> None:
    ca, key = read_credentials(Path(folder))
    hosts = attach_to_workers(ca=ca, private_key=key, workers=workers.split(","))
    own = our_seconds(LINK_BYTES, 4, False, 5, ft.Network((ca, key)), hosts=hosts, address="10.0.0.254")
    print(json.dumps([own, their_seconds(LINK_BYTES, 4, False, 3, "gloo", hosts)]))


def link(workdir: Path, flags: argparse.Namespace) -> Iterator[Row]:
    """Only the bytes that must be sent count as use: no acknowledgement, and no packet that is sent again."""
    least = 1.5 * LINK_BYTES * WIRE_BYTES_PER_BYTE * 8 / 1e9
    for delay_ms in (0, 20):
        with contextlib.ExitStack() as stack:
            scratch, hidden = (Path(tempfile.mkdtemp(dir=workdir)) for _ in range(2))
            cluster = Cluster(stack, hidden, scratch)
            os.environ["GLOO_SOCKET_IFNAME"] = "wire"
            _, workers, _, credentials = cluster.flags(4, 1000, delay_ms)
            del os.environ["GLOO_SOCKET_IFNAME"]
            command = [*cluster.inside, sys.executable, __file__, workers, credentials]
            variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            own, gloo = (least / each for each in json.loads(subprocess.check_output(command, env=variables)))
        what = f"Share of a 1 Gbit/s link in use, 64 MiB among 4 over TLS, {delay_ms} ms each way"
        yield Row(
            what, f"{own:.1%}", f"Gloo, unencrypted, {gloo:.1%}", f"{own / gloo:.2f}", "93%", own >= 0.93
        )


def cores(workdir: Path, flags: argparse.Namespace) -> Iterator[Row]:
    size = 64 << 20
    turns = [
        (
            our_seconds(size, 4, False, 11, _tcp("plain"), in_place=False),
            our_seconds(size, 4, False, 11, _tcp("plain")),
            their_seconds(size, 4, False, 11, "gloo"),
        )
        for _ in range(flags.repeats)
    ]
    apart, whole, gloo = zip(*turns, strict=True)
    yield against("64 MiB among 4 over plain TCP on loopback, from the send buffer", apart, "Gloo", gloo, 1.1)
    copy = [statistics.median(whole) - statistics.median(apart)]
    yield Row(
        "What the copy into the send buffer adds, which in training the gradient hooks do", spread(copy)
    )


def from_gpu(workdir: Path, flags: argparse.Namespace) -> Iterator[Row]:
    size = 1 << (20 if flags.tiny else 30)
    for ranks in (2, 4):
        tls, plain = ([our_seconds(size, ranks, not flags.tiny, 7, _tcp(bulk))] for bulk in ("tls", "plain"))
        yield against(f"1 GiB among {ranks} from the GPU, over TLS", tls, "Plain TCP", plain, 0.85)


def many_cores(workdir: Path, flags: argparse.Namespace) -> Iterator[Row]:
    size = 1 << (20 if flags.tiny else 28)
    tls, gloo = [our_seconds(size, 4, False, 11, _tcp("tls"))], [their_seconds(size, 4, False, 11, "gloo")]
    yield against("256 MiB among 4 on the CPUs, over TLS", tls, "Gloo, unencrypted,", gloo, 1.2)


if __name__ == "__main__":
    _among_hosts(*sys.argv[1:])
