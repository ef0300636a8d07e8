"""Verbs between two machines. scripts/test-verbs.sh runs this in the first of its two guests."""

import os
import subprocess
from pathlib import Path

import pytest
from suites import BUILD, python, stand_in, suite

from viceroy.doctor.training import kill_and_heal

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.timeout(1800),
    pytest.mark.skipif("VERBS_GUESTS" not in os.environ, reason="see scripts/test-verbs.sh"),
]
HERE, THERE = "tcp://10.78.2.1:26600", "tcp://10.78.2.2:26600"
PRELUDE = f"""
import os, subprocess, time, warnings
from viceroy import rdma
from viceroy.actor import attach_to_workers
from viceroy.doctor.owner import Owner, pattern
hosts = attach_to_workers(ca="trust_all_connections", workers=[{THERE!r}])
ours = {{name: value for name, value in os.environ.items() if name.startswith(("VICEROY_RDMA_M", "NCCL_"))}}
owner = hosts.spawn_procs(bootstrap=lambda: os.environ.update(ours)).spawn("owner", Owner, "host")
buffer = owner.export.call_one(5 << 20).get()
def read():
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        (transfer := buffer.read_into(data := bytearray(buffer.size()))).get()
    assert data == pattern(buffer.size())
    return transfer.transport, [f"{{one.category.__name__}}: {{one.message}}" for one in warned]
def received(card):
    return int(open(f"/sys/class/net/eth{{card}}/statistics/rx_bytes").read())
def run(command):
    subprocess.run(command.split(), check=True)
def until_both_carry():
    deadline = time.monotonic() + 200
    while time.monotonic() < deadline:
        before = [received(card) for card in (0, 1)]
        transport, _ = read()
        if transport == "verbs" and all(received(card) - before[card] > 1 << 20 for card in (0, 1)):
            return
    raise AssertionError(f"still {{transport}}")
"""


def test_the_cards_are_found_with_the_right_gid():
    report = python("-m", "viceroy", "doctor", timeout=1700).stdout
    for card in (0, 1):
        assert f"rxe{card} port 1: RoCE, GID 1 (::ffff:10.78.{card}.1), MTU 4096" in report
    assert "Between hosts: verbs\n" in report


@pytest.mark.parametrize("transport", ["auto", "verbs-staged"])
def test_the_transfer_suite(transport):
    expected = transport.replace("auto", "verbs")
    assert suite(transport, "host", "host", "--expect", expected, "--worker", THERE, timeout=1700) == ""


def test_the_core():
    done = subprocess.run(
        [BUILD / "core_tests", "--gtest_filter=*Verbs*"],
        env=os.environ | stand_in(),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    assert "SKIPPED" not in done.stdout


@pytest.mark.parametrize("peer_memory", [False, True])
def test_gpu_memory_goes_direct_if_a_card_takes_it(peer_memory, tmp_path):
    variables = stand_in() | ({"FAKE_HIP_PEER_MEMORY": "1"} if peer_memory else {})
    variables |= {"NCCL_NET_GDR_LEVEL": "SYS", "RCCL_FORCE_ENABLE_DMABUF": "1", "TMPDIR": str(tmp_path)}
    expected = "verbs" if peer_memory else "verbs-staged"
    warned = suite("verbs", "gpu", "gpu", "--expect", expected, "--only", "large", timeout=1700, **variables)
    assert ("neither as a dma-buf nor as peer memory" in warned) != peer_memory


GPU_READ = """
import warnings
from viceroy import _core, configure, rdma
from viceroy.doctor.owner import pattern
configure(rdma_transport="verbs")
buffer = rdma.RDMABuffer(_core.DeviceBytes(pattern(1 << 20), 0))
registered = rdma.RDMABuffer(local := _core.DeviceBytes(bytes(1 << 20), 0))
with warnings.catch_warnings(record=True) as warned:
    warnings.simplefilter("always")
    (transfer := buffer.read_into(local)).get()
assert bytes(local) == pattern(1 << 20)
print(transfer.transport, *(one.message for one in warned))
"""
CRASHING_DMABUF = {
    "NCCL_NET_GDR_LEVEL": "SYS",
    "RCCL_FORCE_ENABLE_DMABUF": "1",
    "FAKE_HIP_CRASH": "hipMemGetHandleForAddressRange",
}


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({}, "than NCCL_NET_GDR_LEVEL allows"),
        (CRASHING_DMABUF, "GPU-direct failed its trial on this host: it crashed"),
    ],
    ids=["far", "crash"],
)
def test_gpu_memory_is_staged(variables, cause, tmp_path):
    said = python(
        "-c", GPU_READ, **stand_in(), **variables, FAKE_HIP_PEER_MEMORY="1", TMPDIR=str(tmp_path)
    ).stdout
    assert said.startswith("verbs-staged")
    assert cause in said


def test_the_doctor_times_a_direct_read_against_a_staged_one():
    script = (
        "from viceroy.doctor import report; print(report.direct_against_staged(1 << 20), rdma.bytes_moved())"
    )
    variables = stand_in() | {"FAKE_HIP_PEER_MEMORY": "1", "NCCL_NET_GDR_LEVEL": "SYS"}
    said = python("-c", f"from viceroy import rdma; {script}", timeout=900, **variables).stdout
    assert "GB/s direct" in said
    assert f"'verbs': {3 << 20}, 'verbs-staged': {3 << 20}" in said


def test_a_library_that_crashes_costs_only_speed(tmp_path):
    (tmp_path / "libibverbs.so.1").symlink_to(BUILD / "verbs/crashing.so")
    script = """
transport, warned = read()
assert transport == "tcp" and len(warned) == 1 and "verbs failed its trial" in warned[0], (transport, warned)
"""
    python("-c", PRELUDE + script, LD_LIBRARY_PATH=str(tmp_path), TMPDIR=str(tmp_path))


@pytest.fixture
def _links_restored():
    yield
    for link in "eth0", "eth1":
        subprocess.run(["ip", "link", "set", link, "up"], check=True)
        subprocess.run(["tc", "qdisc", "replace", "dev", link, "root", "pfifo"], check=True)


@pytest.mark.usefixtures("_links_restored")
def test_a_rail_whose_neighbour_does_not_answer_holds_up_no_other_and_joins_later():
    script = """
run("tc qdisc replace dev eth1 root pfifo limit 0")
run("ip neighbour flush dev eth1")
assert read() == ("verbs", [])
run("tc qdisc del dev eth1 root")
until_both_carry()
"""
    python("-c", PRELUDE + script, timeout=400)


@pytest.mark.usefixtures("_links_restored")
def test_a_port_that_is_dead_at_the_start_keeps_its_position_and_joins_later():
    subprocess.run(["ip", "link", "set", "eth0", "down"], check=True)
    script = """
assert read() == ("verbs", [])
run("ip link set eth0 up")
until_both_carry()
"""
    python("-c", PRELUDE + script, timeout=400)


@pytest.mark.usefixtures("_links_restored")
def test_a_dead_rail_is_left_out_and_after_an_outage_of_all_verbs_returns():
    script = """
assert read() == ("verbs", [])
run("ip link set eth1 down")
assert read() == ("verbs", [])
run("ip link set eth0 down")
end = time.monotonic() + 10
transport, warned = read()
assert transport == "tcp" and len(warned) == 1 and "RDMATcpFallbackWarning" in warned[0], (transport, warned)
while time.monotonic() < end:
    assert read() == ("tcp", [])
run("ip link set eth0 up")
run("ip link set eth1 up")
until_both_carry()
"""
    python("-c", PRELUDE + script, timeout=400)


def test_packets_carry_the_traffic_class_and_regions_heed_the_limit():
    script = """
import json, socket
with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(3)) as tap:
    tap.bind(("eth0", 3))
    until_both_carry()
    tap.settimeout(60)
    classes = {}
    while len(classes) < 2:
        packet, (_, protocol, *_) = tap.recvfrom(28)
        if protocol == 0x800 and packet[9] == socket.IPPROTO_UDP and int.from_bytes(packet[22:24]) == 4791:
            classes[socket.inet_ntoa(packet[12:16])] = packet[1] >> 2
assert classes == {"10.78.0.1": 26, "10.78.0.2": 26}, classes

registered = rdma.RDMABuffer(local := bytearray(buffer.size() - 13))
(transfer := buffer.read_into(local, offset=13)).get()
assert transfer.transport == "verbs" and local == pattern(buffer.size())[13:]
buffer.write_from(local).get()
assert owner.contents.call_one().get().startswith(local)
regions = json.loads(subprocess.check_output("rdma --json resource show mr".split()))
assert max(region["mrlen"] for region in regions) == 3 << 20, regions
"""
    python("-c", PRELUDE + script, timeout=400, NCCL_IB_TC="104", VICEROY_RDMA_MAX_REGION_MB="4")


def test_an_unusable_card_gives_one_warning_or_if_forced_an_error():
    script = """
transport, warned = read()
assert transport == "tcp" and len(warned) == 1 and "it has no GID 77" in warned[0], warned
import viceroy
viceroy.configure(rdma_transport="verbs")
assert "it has no GID 77" in str(buffer.read_into(bytearray(buffer.size())).exception())
"""
    python("-c", PRELUDE + script, VICEROY_RDMA_GID="77")


def test_an_explicit_wish_for_encryption_keeps_bytes_off_the_cards():
    script = """
import viceroy
viceroy.configure(rdma_bulk="tls")
before = received(0) + received(1)
assert read() == ("tcp", [])
assert received(0) + received(1) - before < 1 << 16
"""
    python("-c", PRELUDE + script)


def test_a_fork_leaves_the_cards_to_its_parent():
    script = """
assert read() == ("verbs", [])
if (child := os.fork()) == 0:
    os._exit(rdma.is_ibverbs_available())
assert os.waitpid(child, 0)[1] == 0
assert read() == ("verbs", [])
"""
    python("-c", PRELUDE + script)


def test_memory_beyond_the_limit_on_locking_is_staged():
    script = """
transport, warned = read()
assert transport == "verbs-staged" and len(warned) == 1 and "ulimit -l" in warned[0], (transport, warned)
"""
    limited = ["prlimit", "--memlock=5000000", "setpriv", "--bounding-set=-ipc_lock"]
    python("-c", PRELUDE + script, before=limited)


def test_training_reduces_and_heals_over_verbs(monkeypatch):
    def received():
        return int(Path("/sys/class/net/eth1/statistics/rx_bytes").read_text())  # TCP never takes this one.

    monkeypatch.setenv("VICEROY_TRANSPORT", "verbs")
    text = subprocess.__file__  # Any text that both guests see.
    flags = f"--workers {HERE},{THERE} --credentials trust_all_connections --data {text} --device cpu"
    flags += " --micro-batch 2 --seq-len 16 --absence-timeout 60 --silence-timeout 120"
    before = received()
    assert "and it trained on" in kill_and_heal(*flags.split(), patience=1700)
    assert received() - before > 1 << 20
