"""Hosts pass a large message on to each other, over paths that fail."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import zlib

import pytest

from viceroy.actor import Actor, SupervisionError, attach_to_workers, endpoint, make_credentials, this_host

pytestmark = pytest.mark.slow

HOSTS, SIZE = 4, 8 << 20
LARGE = os.urandom(SIZE)
SUM = zlib.crc32(LARGE)


class Notes(Actor):
    def __init__(self):
        self.seen = []

    @endpoint
    def note(self, item):
        self.seen.append(zlib.crc32(item) if isinstance(item, bytes) else item)

    @endpoint
    def take(self):
        seen, self.seen = self.seen, []
        return seen


class Door:
    """Stands before a worker. Its first connection is the controller's, and later ones are other hosts'."""

    def __init__(self, port):
        self.port, self.listener = port, socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self.listener.getsockname()[1]}"
        self.from_controller = self.to_hosts = 0
        self.pause = 0  # Seconds after each read from the controller.
        self.on_bytes = lambda count: None  # It is told `to_hosts`, and may raise EOFError to cut that link.
        self.controller_may_send, self.hosts_may_fetch = threading.Event(), threading.Event()
        self.controller_may_send.set()
        self.hosts_may_fetch.set()
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        counters = self.count_controller, lambda count: None
        with contextlib.suppress(OSError):
            while near := self.listener.accept()[0]:
                far = socket.create_connection(("127.0.0.1", self.port))
                threading.Thread(target=self.serve, args=(near, far, *counters), daemon=True).start()
                counters = lambda count: None, self.count_hosts

    def count_controller(self, count):
        self.from_controller += count
        self.controller_may_send.wait()
        time.sleep(self.pause)

    def count_hosts(self, count):
        self.to_hosts += count
        self.on_bytes(self.to_hosts)
        self.hosts_may_fetch.wait()

    def serve(self, near, far, inward, outward):
        def copy(source, sink, count):
            with contextlib.suppress(OSError):
                try:
                    while data := source.recv(1 << 18):
                        count(len(data))
                        sink.sendall(data)
                except EOFError:
                    # A reset would also take what waits in the sockets' buffers, and that amount varies.
                    return sink.shutdown(socket.SHUT_WR)
            for end in (near, far):
                with contextlib.suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)

        with near, far:
            (back := threading.Thread(target=copy, args=(far, near, outward), daemon=True)).start()
            copy(near, far, inward)
            back.join()

    def close(self):
        self.controller_may_send.set()
        self.hosts_may_fetch.set()
        with contextlib.suppress(OSError):
            self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()


class Cluster:
    def __init__(self, ports, access, via=False):
        self.doors = [Door(port) for port in ports]
        addresses = [door.address for door in self.doors]
        self.hosts = attach_to_workers(workers=addresses, via=addresses[0] if via else None, **access)
        self.mesh = self.hosts.spawn_procs({"n": 2}, preload=[]).spawn("notes", Notes)
        self.mesh.take.call().get(60)
        self.agents = self.hosts.agent_pids().get(60)

    def copies(self):
        return sum(door.from_controller for door in self.doors) / SIZE

    def send(self):
        """A large message between small ones, of which one goes to a slice."""
        self.mesh.note.broadcast("before")
        self.mesh.note.broadcast(LARGE)
        for host in range(HOSTS):
            self.mesh.slice(hosts=host).note.broadcast(host)

    def check(self, hosts=range(HOSTS), times=1):
        # Less than the 30 s after which a silent host is given up, which would end any wait for it too.
        for host in hosts:
            assert (
                self.mesh.slice(hosts=host).take.call().get(20).values()
                == [["before", SUM, host] * times] * 2
            )

    def halfway(self, host, act):
        """Acts once, when that host has forwarded half of a message."""

        def on_bytes(count):
            if count > SIZE / 2:
                self.doors[host].on_bytes = lambda count: None
                act()

        self.doors[host].on_bytes = on_bytes


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("credentials")
    access = {"ca": folder / "ca.pem", "private_key": folder / "key.pem"}
    for path, pem in zip(access.values(), make_credentials(), strict=True):
        path.write_bytes(pem)
    command = [sys.executable, "-m", "viceroy", "worker", "tcp://127.0.0.1:0", "--credentials", folder]
    started = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(HOSTS)]
    ports = [int(process.stdout.readline().rpartition(":")[2]) for process in started]
    doors = []  # They stay open, since a host that is lost under one address is lost under all.
    yield ports, access, doors
    for door in doors:
        door.close()
    for process in started:
        process.kill()
        process.communicate(timeout=60)


@pytest.fixture
def cluster(workers, faults, request):
    ports, access, doors = workers
    made = Cluster(ports, access, via=getattr(request, "param", False))
    doors += made.doors
    yield made
    for door in made.doors:
        door.controller_may_send.set()
    made.hosts.stop().get(60)


def segments_of(pid):
    count = 0
    for entry in os.scandir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            count += "viceroy-message" in os.readlink(entry)
    return count


@pytest.mark.parametrize("cluster", [False, True], ids=["direct", "through-one-worker"], indirect=True)
def test_each_of_several_large_messages_leaves_the_controller_once_and_none_is_kept(cluster, faults):
    for _ in range(3):
        cluster.send()
    cluster.check(times=3)
    # With `via`, the later doors are first opened by that worker, and not by the controller.
    assert 3 < cluster.doors[0].from_controller / SIZE < 3.1
    assert cluster.doors[2].to_hosts > 3 * SIZE > 100 * cluster.doors[3].from_controller
    deadline = time.monotonic() + 8  # A message that no child fetches would be kept for 10 s.
    while any(map(segments_of, [*cluster.agents, *this_host().agent_pids().get(60)])):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert faults.empty()


def test_hosts_that_refuse_or_never_answer_each_other_get_their_copies_from_the_controller(cluster, faults):
    cluster.doors[0].listener.shutdown(socket.SHUT_RDWR)
    for door in cluster.doors[1:]:
        door.hosts_may_fetch.clear()
    cluster.send()
    cluster.check()
    tried = [door.to_hosts for door in cluster.doors]
    cluster.send()
    cluster.check()
    assert [door.to_hosts for door in cluster.doors] == tried  # So the second did not wait again.
    assert round(cluster.copies()) == 2 * HOSTS
    assert faults.empty()


def test_a_link_that_is_cut_halfway_costs_the_controller_only_the_rest(cluster, faults):
    def cut():
        raise EOFError

    cluster.halfway(1, cut)
    cluster.send()
    cluster.check()
    assert 1.45 < cluster.copies() < 1.6
    assert faults.empty()


def test_a_frozen_host_holds_up_the_others_briefly_and_misses_nothing(cluster, faults):
    os.kill(cluster.agents[1], signal.SIGSTOP)
    try:
        cluster.send()
        cluster.check([0, 2, 3])
        assert cluster.doors[3].from_controller < SIZE / 100  # The frozen host's grandchild kept its parent.
    finally:
        os.kill(cluster.agents[1], signal.SIGCONT)
    cluster.check([1])
    assert faults.empty()


def test_a_first_host_that_the_controller_cannot_reach_holds_up_the_others_briefly(cluster, faults):
    cluster.halfway(0, cluster.doors[0].controller_may_send.clear)
    cluster.send()
    cluster.check([1, 2, 3])
    cluster.doors[0].controller_may_send.set()
    cluster.check([0])
    assert faults.empty()


def test_a_slow_host_holds_up_commands_to_the_others_briefly(cluster, faults):
    # It is never silent for long enough to be given up as a parent, but needs over 15 s for the message.
    cluster.doors[0].pause = 0.5
    try:
        cluster.send()
        assert cluster.hosts.slice(hosts=slice(1, HOSTS)).agent_pids().get(20) == cluster.agents[1:]
        assert cluster.doors[0].from_controller < SIZE
    finally:
        cluster.doors[0].pause = 0
    cluster.check()
    assert faults.empty()


def test_two_hosts_that_die_while_they_forward_take_nothing_from_the_others(cluster, faults):
    def kill():
        for host in (0, 2):
            os.kill(cluster.agents[host], signal.SIGKILL)
        cluster.doors[2].hosts_may_fetch.set()  # The controller dials again, to learn of the death.

    cluster.doors[2].hosts_may_fetch.clear()  # So the last host still needs its parent.
    cluster.halfway(0, kill)
    outcomes = cluster.mesh.note.call_settled(LARGE)
    for host in (1, 3):
        assert cluster.mesh.slice(hosts=host).take.call().get(20).values() == [[SUM]] * 2
    assert outcomes.get(60).slice(hosts=3).values() == [None] * 2
    assert isinstance(outcomes.get().item(hosts=2, n=0), SupervisionError)
    lost = []
    while len(lost) < 4:
        lost += faults.get(timeout=60).ranks
    assert sorted(lost) == [0, 1, 4, 5]
