"""With credentials, the stores at which ranks and replicas meet answer no other machine's plain client."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist
import user_script
from runs import kill

from viceroy._base import sockets
from viceroy.actor import make_credentials

pytestmark = pytest.mark.slow

LIGHT = "seq_len = 16\nmicro_batch = 2\nglobal_batch = 4\n[shape]\ndim = 64\nlayers = 1\nhidden_dim = 128\n"
SPREAD = ["--replicas", 2, "--procs-per-replica", 2, "--hosts-per-replica", 2]
# What torch's client says first: its magic number, and a ping that a store echoes.
ASK = """
import contextlib, socket, struct, sys
for port in sys.argv[2:]:
    with contextlib.suppress(OSError), socket.create_connection((sys.argv[1], port), 2) as link:
        link.sendall(struct.pack("<BIB4s", 0, 0x3C85F7CE, 13, b"ping"))
        if link.recv(4) == b"ping":
            print(port)
"""


def answering(before, host, ports):
    return subprocess.check_output([*before, sys.executable, "-c", ASK, host, *map(str, ports)]).split()


def listening_ports(pid):
    rows = [line.split() for line in Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:]]
    return [int(row[1].partition(":")[2], 16) for row in rows if row[3] == "0A"]


def test_a_gate_admits_only_its_own_job():
    credentials, store = make_credentials(), sockets.serve_store(sockets.LOOPBACK)
    gate = sockets.Relay.gate(store, sockets.LOOPBACK, credentials)
    ours = sockets.Relay.to_gate(gate.host, gate.port, credentials)
    theirs = sockets.Relay.to_gate(gate.host, gate.port, (credentials[0], make_credentials()[1]))
    ports = [store.port, gate.port, ours.port, theirs.port]
    assert [*map(int, answering([], gate.host, ports))] == [store.port, ours.port]
    client = dist.TCPStore(ours.host, ours.port)
    client.set("key", value := os.urandom(4 << 20))
    assert client.get("key") == store.get("key") == value
    del gate
    with pytest.raises(dist.DistError):
        client.get("key")


@pytest.mark.parametrize(
    "flags", [SPREAD, ["--replicas", 2, "--reduce", "gloo", "--bulk", "plain"]], ids=["ranks", "replicas"]
)
def test_training_goes_on_through_a_kill_and_no_store_answers_a_stranger(train, cluster, flags):
    run = train(*cluster.flags(2), *flags, "--steps", 10**6, toml=LIGHT, before=cluster.inside)
    run.wait_for_all_replicas()
    kill(cluster.pid_outside(1, run.pid("trainer", replica=1, rank=1 if flags is SPREAD else 0)))
    run.wait_for("rejoined")
    run.wait_for_all_replicas()
    ports = listening_ports(cluster.workers[0].pid)
    assert answering(cluster._entering(cluster.workers[0]), sockets.LOOPBACK, ports)
    assert not answering(cluster.inside, "10.0.0.1", ports)


def test_a_script_finds_the_store_by_torchruns_variables(train, cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("seen")
    script = [user_script.__file__, "ddp", folder]
    run = train(*cluster.flags(2), *SPREAD, "--min-replicas", 2, script=script, before=cluster.inside)
    run.finish()
    assert [failure["replica"] for failure in run.all("failure")] == [1]
    assert len(list(folder.glob("*.pt"))) == 4
