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
HERE, THERE = "tcp://10.78.0.1:26600", "tcp://10.78.0.2:26600"
PRELUDE = f"""
import subprocess, warnings
from viceroy import rdma
from viceroy.actor import attach_to_workers
from viceroy.doctor.owner import Owner, pattern
hosts = attach_to_workers(ca="trust_all_connections", workers=[{THERE!r}])
buffer = hosts.spawn_procs().spawn("owner", Owner, "host").lend.call_one(5 << 20).get()
def read():
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        (transfer := buffer.read_into(data := bytearray(buffer.size()))).get()
    assert data == pattern(buffer.size())
    return transfer.transport, [f"{{one.category.__name__}}: {{one.message}}" for one in warned]
def received(card):
    return int(open(f"/sys/class/net/eth{{card}}/statistics/rx_bytes").read())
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
def test_gpu_memory_goes_direct_if_a_card_takes_it(peer_memory):
    variables = stand_in() | ({"FAKE_HIP_PEER_MEMORY": "1"} if peer_memory else {})
    expected = "verbs" if peer_memory else "verbs-staged"
    warned = suite("verbs", "gpu", "gpu", "--expect", expected, "--only", "large", timeout=1700, **variables)
    assert ("neither as a dma-buf nor as peer memory" in warned) != peer_memory


@pytest.fixture
def _second_link_restored():
    yield
    subprocess.run(["ip", "link", "set", "eth1", "up"], check=True)
    subprocess.run(["tc", "qdisc", "replace", "dev", "eth1", "root", "pfifo"], check=True)


@pytest.mark.usefixtures("_second_link_restored")
def test_both_cards_carry_one_read_though_one_answered_late():
    script = """
import socket
socket.socket().connect_ex(("10.78.1.2", 1))  # Each guest learns the other's hardware address.
subprocess.run("tc qdisc replace dev eth1 root pfifo limit 0".split(), check=True)
with subprocess.Popen("tc -batch -".split(), stdin=subprocess.PIPE) as tc:
    buffer.read_into(bytearray(8), offset=0).get()
    tc.communicate(b"qdisc del dev eth1 root\\n")
def both_carry():
    before = [received(card) for card in (0, 1)]
    assert read() == ("verbs", [])
    return all(received(card) - before[card] > 1 << 20 for card in (0, 1))
assert any(both_carry() for _ in range(20))  # The card sends its probe again when it sees fit.
"""
    python("-c", PRELUDE + script)


@pytest.mark.usefixtures("_second_link_restored")
def test_a_dead_rail_is_left_out():
    script = """
assert read() == ("verbs", [])
subprocess.run("ip link set eth1 down".split(), check=True)
assert read() == ("verbs", [])
"""
    python("-c", PRELUDE + script)


@pytest.mark.usefixtures("_second_link_restored")
def test_with_no_rail_left_it_falls_back():
    script = """
import os
procs = hosts.spawn_procs(bootstrap=lambda: os.environ.update(VICEROY_RDMA_CARDS="rxe1"))
buffer = procs.spawn("owner", Owner, "host").lend.call_one(5 << 20).get()
assert read() == ("verbs", [])
subprocess.run("ip link set eth1 down".split(), check=True)
transport, warned = read()
assert transport == "tcp" and len(warned) == 1 and "RDMATcpFallbackWarning" in warned[0], (transport, warned)
assert read() == ("tcp", [])
"""
    python("-c", PRELUDE + script, VICEROY_RDMA_CARDS="rxe1")


def test_an_unusable_card_gives_one_warning_or_if_forced_an_error():
    script = """
transport, warned = read()
assert transport == "tcp" and len(warned) == 1 and "it has no GID 77" in warned[0], warned
import viceroy
viceroy.configure(rdma_transport="verbs")
assert "it has no GID 77" in str(buffer.read_into(bytearray(buffer.size())).exception())
"""
    python("-c", PRELUDE + script, VICEROY_RDMA_GID="77")


def test_a_fork_leaves_the_cards_to_its_parent():
    script = """
import os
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
