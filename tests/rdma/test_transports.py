"""One suite on every transport. It asserts which one ran."""

import shutil
import subprocess

import pytest
from suites import needs_gpu, python, suite

from viceroy import rdma

pytestmark = pytest.mark.slow

needs_card = pytest.mark.skipif(not rdma.is_ibverbs_available(), reason="see scripts/test-verbs.sh")
VERBS = [pytest.param(name, marks=needs_card) for name in ("verbs", "verbs-staged")]


@pytest.mark.parametrize("transport", ["shared", "shared-staged", "tcp", *VERBS])
def test_host_memory(transport):
    assert suite(transport, "host", "host") == ""


def test_several_plain_streams():
    assert suite("tcp", "host", "host", "--plain", VICEROY_STREAMS="3") == ""


@pytest.mark.parametrize(
    ("transport", "here", "there", "expandable"),
    [
        pytest.param(*case, marks=needs_gpu)
        for case in [
            ("shared", "torch", "torch", False),
            ("shared", "torch", "torch", True),
            ("shared", "host", "torch", True),
            ("shared", "torch", "host", False),
            ("shared-staged", "gpu", "gpu", False),
            ("tcp", "torch", "torch", False),
        ]
    ],
)
def test_gpu_memory(transport, here, there, expandable):
    warned = suite(transport, here, there, PYTORCH_CUDA_ALLOC_CONF=f"expandable_segments:{expandable}")
    assert "RDMA" not in warned


RESTRICTED = """
import ctypes, os, sys
from viceroy.actor import HostMesh
from viceroy.doctor import suite

def forbid_tracing():  # The kernel then refuses the same calls as under Yama.
    import ctypes
    assert ctypes.CDLL(None).prctl(4, 0) == 0

assert os.statvfs("/dev/shm").f_blocks == 16384
spawn = HostMesh.spawn_procs
HostMesh.spawn_procs = lambda self, **options: spawn(self, bootstrap=forbid_tracing, **options)
sys.argv[1:] = ["shared", "host", "host", "--expect", "shared-staged"]
sys.exit(suite.main())
"""


def test_an_ordinary_user_who_cannot_trace_and_has_a_small_dev_shm():
    small = 'mount -t tmpfs -o size=64m none /dev/shm && exec unshare --map-user=1000 --map-group=1000 "$@"'
    before = ["unshare", "--map-root-user", "--mount", "sh", "-c", small, "-"]
    if subprocess.run([*before, "true"], check=False).returncode:
        pytest.skip("cannot make namespaces here")
    warned = python("-c", RESTRICTED, before=before).stderr
    assert warned.count("TransferWarning: the kernel will not copy straight between processes") == 1


TWO_HOSTS = """
import subprocess, sys, warnings
from viceroy.actor import Actor, attach_to_workers, endpoint, this_host
from viceroy import configured, rdma

class Holder(Actor):
    @endpoint
    def export(self, text):
        return rdma.RDMABuffer(bytearray(text))

    @endpoint
    def fetch(self, buffer):
        transfer = buffer.read_into(data := bytearray(buffer.size()))
        transfer.get()
        return bytes(data), transfer.transport

unreachable = rdma.RDMABuffer(bytearray(b"early"))
wire = 'echo; read wired; ip link set lo up; ip addr add 10.0.0.2/24 dev far; ip link set far up; exec "$@"'
command = [sys.executable, "-m", "viceroy", "worker", "tcp://10.0.0.2:26600", "--trust-all-connections"]
command = ["unshare", "--net", "sh", "-c", wire, "-", *command]
worker = subprocess.Popen(command, stdin=-1, stdout=-1, bufsize=0)
try:
    worker.stdout.readline()
    steps = f"link set lo up\\nlink add near up type veth peer name far netns {worker.pid}\\n"
    steps += "addr add 10.0.0.1/24 dev near"
    subprocess.run(["ip", "-batch", "-"], input=steps, text=True, check=True)
    worker.stdin.write(b"\\n")
    hosts = attach_to_workers(ca="trust_all_connections", workers=["tcp://10.0.0.2:26600"])
    far, neighbour, near = (on.spawn_procs().spawn("holder", Holder) for on in (hosts, hosts, this_host()))
    theirs = far.export.call_one(b"far").get()
    assert neighbour.fetch.call_one(theirs).get() == (b"far", "shared")
    assert far.fetch.call_one(near.export.call_one(b"near").get()).get() == (b"near", "tcp")
    assert far.fetch.call_one(rdma.RDMABuffer(b"client")).get() == (b"client", "tcp")
    assert "no network address" in str(far.fetch.call_one(unreachable).exception())
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for _ in range(3):
            theirs.read_into(bytearray(3)).get()
    assert [one.category for one in warned] == [rdma.RDMATcpFallbackWarning]
    assert "no RDMA card" in str(warned[0].message)
    with configured(rdma_allow_tcp_fallback=False):
        assert "TCP is not allowed" in str(theirs.read_into(bytearray(3)).exception())
finally:
    worker.kill()
"""


@pytest.mark.skipif(rdma.is_ibverbs_available(), reason="it would not fall back")
def test_each_peer_gets_the_fastest_transport_that_reaches_it():
    before = ["unshare", "--map-root-user", "--net"]
    if (
        not shutil.which("ip")
        or subprocess.run([*before, "ip", "link", "add", "type", "veth"], check=False).returncode
    ):
        pytest.skip("cannot make a network here")
    python("-c", TWO_HOSTS, before=before)
