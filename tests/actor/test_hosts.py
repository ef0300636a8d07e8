"""Workers over TCP on loopback, some behind a relay that misbehaves."""

import contextlib
import os
import random
import select
import signal
import socket
import ssl
import struct
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from viceroy import configured, get_global_config
from viceroy._base import linux
from viceroy.actor import (
    Actor,
    Channel,
    Restart,
    SupervisionError,
    attach_to_workers,
    default_bootstrap_cmd,
    endpoint,
    make_credentials,
    replace,
    supervise,
    this_host,
)

pytestmark = pytest.mark.slow

OPEN = {"ca": "trust_all_connections"}


class Probe(Actor):
    def __init__(self):
        self.seen = []

    @endpoint
    def run(self, function, *args):
        return function(*args)

    @endpoint
    def note(self, item, padding=None):
        self.seen.append(item)
        return self.seen if item is None else item


class Relay:
    """Passes bytes between its port and a worker's, and can reset, stall or throttle them."""

    def __init__(self, address):
        self.target = "127.0.0.1", int(address.rpartition(":")[2])
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self.listener.getsockname()[1]}"
        self.stalled, self.bytes_a_second, self.reset_chance = False, None, 0.0
        self.resets, self.seen, self.random = 0, bytearray(), random.Random(1)
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with contextlib.suppress(OSError):
            while near := self.listener.accept()[0]:
                ends = near, socket.create_connection(self.target)
                threading.Thread(target=self.serve, args=ends, daemon=True).start()

    def serve(self, near, far):
        with near, far, contextlib.suppress(OSError):
            while True:
                for source in select.select([near, far], [], [])[0]:
                    if not (data := source.recv(16384)):
                        return
                    sink = far if source is near else near
                    self.seen += data[: max(0, 100_000 - len(self.seen))]
                    if self.random.random() < self.reset_chance:
                        self.resets += 1
                        sink.sendall(data[: len(data) // 2])
                        return near.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    if self.bytes_a_second:
                        time.sleep(len(data) / self.bytes_a_second)
                    if not self.stalled:
                        sink.sendall(data)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job") / "credentials"
    subprocess.run([sys.executable, "-m", "viceroy", "credentials", folder], check=True)
    assert (folder / "key.pem").stat().st_mode & 0o777 == 0o600
    return {"ca": folder / "ca.pem", "private_key": folder / "key.pem"}


@pytest.fixture
def worker(job):
    """Starts `viceroy worker`, and gives its process, which has the attribute `address`."""
    started = []

    def start(address="tcp://127.0.0.1:0", secure=True, before=(), **options):
        access = ["--credentials", job["ca"].parent] if secure else ["--trust-all-connections"]
        command = [*before, sys.executable, "-m", "viceroy", "worker", address, *access]
        started.append(process := subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options))
        process.address = process.stdout.readline().split()[-1]
        return process

    yield start
    for process in started:
        process.kill()
        process.communicate(timeout=60)  # Its procs share the pipe.


@pytest.fixture
def relay():
    relays = []
    yield lambda worker: relays.append(Relay(worker.address)) or relays[-1]
    for each in relays:
        each.listener.shutdown(socket.SHUT_RDWR)
        each.listener.close()


@pytest.fixture
def attach(job, faults):
    """Attaches to workers, and leaves nothing running there whose loss a later test could hear of."""
    attached = []

    def attach(*workers, access=job):
        attached.append(attach_to_workers(workers=[worker.address for worker in workers], **access))
        return attached[-1]

    yield attach
    for hosts in attached:
        with contextlib.suppress(RuntimeError):
            hosts.stop().get(60)


@pytest.fixture
def isolated(worker):
    """Starts a worker with its own network, mounts, pids and IPC."""
    isolate = "unshare --map-root-user --net --mount --pid --ipc --kill-child --mount-proc".split()  # noqa: SIM905
    if subprocess.run([*isolate, "true"], check=False).returncode != 0:
        pytest.skip("cannot make namespaces here")
    isolate += ["sh", "-c", 'mount -t tmpfs none /dev/shm && exec "$@"', "sh"]

    def start():
        # This socket is the only way in or out of the worker's network namespace.
        with socket.create_server(("127.0.0.1", 0)) as listener:
            return worker(
                f"tcp://127.0.0.1:fd{listener.fileno()}", before=isolate, pass_fds=[listener.fileno()]
            )

    return start


def test_a_host_that_restarts_reaches_the_client_though_only_another_worker_uses_it(worker, isolated, attach):
    class Owner(Actor):
        def __init__(self, host, port):
            self.mesh = host.spawn_procs().spawn("announcer", Announcer, port)
            supervise(self.mesh, Restart())

        @endpoint
        def reboot(self):
            self.mesh.reboot.broadcast()

    class Announcer(Actor):
        def __init__(self, port):
            port.send(os.getppid())

        @endpoint
        def reboot(self):
            os.kill(os.getppid(), signal.SIGKILL)

    hosts = attach(worker(), isolated())
    port, receiver = Channel.open()
    owner = hosts.slice(hosts=0).spawn_procs().spawn("owner", Owner, hosts.slice(hosts=1), port)
    first = receiver.recv().get(60)
    owner.reboot.call_one().get(60)
    assert receiver.recv().get(60) != first


def test_hosts_that_share_no_network_files_pids_or_ipc(isolated, attach):
    workers = [isolated(), isolated()]
    hosts = attach(*workers)
    mesh = hosts.spawn_procs({"n": 2}).spawn("probe", Probe)
    spaces = mesh.run.call(
        lambda: [os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "mnt", "pid", "ipc")]
    )
    assert len({space for each in spaces.get(60).values() for space in each}) == 8
    array = np.arange(3_000_000)
    assert all(np.array_equal(back, -array) for back in mesh.run.call(np.negative, array).get(60).values())
    hosts.shutdown().get(60)
    assert [each.wait(60) for each in workers] == [0, 0]


CLUSTER = """
    import os, subprocess, sys
    from pathlib import Path
    from viceroy.actor import Actor, attach_to_workers, endpoint
    def shell(text): subprocess.run(text, shell=True, check=True)
    job = Path(sys.argv[1])
    shell("ip link add switch type bridge && ip addr add 10.0.0.9/24 dev switch && ip link set switch up")
    workers = []
    for i in (1, 2):
        script = f'''
            mount -t tmpfs none /dev/shm; echo; read wired
            ip addr add 10.0.0.{i}/24 dev wire; ip link set wire up
            exec {sys.executable} -m viceroy worker tcp://10.0.0.{i}:26600 --credentials {job} >/dev/null'''
        unshare = "unshare --net --mount --pid --ipc --kill-child --mount-proc sh -ec".split()
        workers.append(worker := subprocess.Popen([*unshare, script], stdin=-1, stdout=-1, bufsize=0))
        worker.stdout.readline()
        shell(f"ip link add port{i} type veth peer name wire netns {worker.pid}")
        shell(f"ip link set port{i} master switch up")
        worker.stdin.write(b"\\n")
    class Counter(Actor):
        seen = ()
        @endpoint
        def note(self, item, padding): self.seen += (item,); return self.seen
        @endpoint
        def feed(self, other):
            return [other.note.call_one(i, bytes(i * 5000)) for i in range(100)][-1].get()
    addresses = ["tcp://10.0.0.1:26600", "tcp://10.0.0.2:26600"]
    hosts = attach_to_workers(workers=addresses, ca=job / "ca.pem", private_key=job / "key.pem")
    mesh = hosts.spawn_procs().spawn("counter", Counter)
    mesh.initialized.get()
    shell("ip link set port2 down")
    fed = mesh.slice(hosts=0).feed.call_one(mesh.slice(hosts=1))
    print(type(fed.exception(0.3)).__name__)
    shell("ip link set port2 up")
    print(fed.get() == tuple(range(100)))
    hosts.shutdown().get()
    print([worker.wait() for worker in workers])
    """


def test_hosts_on_a_switch_reach_one_another_though_a_cable_is_pulled(run, job):
    isolate = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
    wires = "ip link add type bridge && ip link add type veth"
    if subprocess.run([*isolate, "sh", "-c", wires], check=False).returncode != 0:
        pytest.skip("cannot make a network here")
    result = run(CLUSTER, job["ca"].parent, before=[*isolate, sys.executable])
    assert result.stdout.splitlines() == ["TimeoutError", "True", "[0, 0]"]


def test_a_name_that_resolves_to_the_wrong_address_is_named_and_one_that_works_is_found(
    worker, run, tmp_path
):
    port = worker(secure=False).address.rpartition(":")[2]
    (names := tmp_path / "hosts").write_text("127.0.1.1 wrong both\n127.0.0.1 both\n")
    mount = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        f'mount --bind {names} /etc/hosts && exec "$@"',
        "sh",
    ]
    if subprocess.run([*mount, "true"], check=False).returncode != 0:
        pytest.skip("cannot make namespaces here")
    result = run(
        """
        import sys, viceroy.actor
        for name, patience in (("both", "1m"), ("wrong", "100ms")):
            viceroy.configure(mesh_attach_config_timeout=patience, message_delivery_timeout="2s")
            hosts = viceroy.actor.attach_to_workers(ca="trust_all_connections", workers=[f"tcp://{name}:{sys.argv[1]}"])
            print(hosts.initialized.exception())
        """,
        port,
        before=[*mount, sys.executable],
    )
    found, refused = result.stdout.splitlines()
    assert found == "None"
    assert f"wrong:{port}" in refused
    assert "127.0.1.1" in refused


def test_settings_in_the_environment_reach_other_hosts(worker, attach, monkeypatch):
    hosts = attach(worker(env=os.environ | {"HYPERACTOR_RDMA_HOST": "127.0.0.2"}))
    for name, text in {"RDMA_BULK": "tls", "MESH_TAIL_LOG_LINES": "7", "RDMA_HOST": "127.0.0.1"}.items():
        monkeypatch.setenv(f"HYPERACTOR_{name}", text)
    monkeypatch.setenv("HYPERACTOR_CLEANUP_TIMEOUT", "4s")
    monkeypatch.setenv("VICEROY_STREAMS", "3")
    command = default_bootstrap_cmd().with_env({"HYPERACTOR_CLEANUP_TIMEOUT": "5s"})
    probe = hosts.spawn_procs(bootstrap_command=command).spawn("probe", Probe)
    found = probe.run.call_one(get_global_config).get(60)
    expected = {"rdma_bulk": "tls", "tail_log_lines": 7, "rdma_host": "127.0.0.2", "cleanup_timeout": "5s"}
    assert {key: found[key] for key in expected} == expected
    assert probe.run.call_one(os.getenv, "VICEROY_STREAMS").get(60) == "3"


def test_actors_on_workers_call_one_another_and_spawn(worker, attach):
    hosts = attach(worker(), worker())
    mesh = hosts.spawn_procs().spawn("probe", Probe)
    agents = hosts.agent_pids().get(60)

    def look_around():
        here = this_host().spawn_procs().spawn("child", Probe).run.call_one(os.getppid)
        there = hosts.slice(hosts=1).spawn_procs().spawn("child", Probe).run.call_one(os.getppid)
        return [here.get(), there.get(), mesh.slice(hosts=1).run.call_one(os.getppid).get()]

    assert mesh.slice(hosts=0).run.call_one(look_around).get(60) == [*agents, agents[1]]


@pytest.mark.parametrize("secure", [True, False], ids=["tls", "open"])
def test_calls_run_once_and_in_order_while_the_link_is_reset(worker, relay, attach, job, faults, secure):
    path = relay(worker(secure=secure))
    mesh = attach(path, access=job if secure else OPEN).spawn_procs().spawn("probe", Probe)
    assert mesh.note.call_one("a secret").get(60) == "a secret"
    assert (b"a secret" in path.seen) != secure
    path.reset_chance = 0.03
    for batch in range(0, 1000, 20):
        calls = [mesh.note.call_one(i, bytes(200_000 * (i % 100 == 0))) for i in range(batch, batch + 20)]
        assert [call.get(60) for call in calls] == list(range(batch, batch + 20))
    assert mesh.note.call_one(None).get(60)[1:-1] == list(range(1000))
    assert path.resets >= 3
    assert faults.empty()


def test_a_silent_host_is_reported_with_no_call_in_flight_and_drops_the_orphans(
    worker, relay, attach, faults
):
    path = relay(worker())
    with configured(message_delivery_timeout="600ms"):
        mesh = attach(path).spawn_procs().spawn("probe", Probe)
    proc = linux.pidfd_open(mesh.run.call_one(os.getpid).get(60))
    path.stalled = True
    assert "fell silent" in faults.get(timeout=60).report()
    assert select.select([proc], [], [], 60)[0]
    os.close(proc)
    path.stalled = False
    assert replace(mesh).get(60) == [0]
    assert mesh.run.call_one(int).get(60) == 0


@pytest.mark.parametrize(
    ("size", "settings"),
    [
        (16_000_000, {"message_delivery_timeout": "1s"}),
        pytest.param(256_000_000, {}, marks=pytest.mark.heavy),
    ],
    ids=["short-limit", "defaults"],
)
def test_a_slow_transfer_is_not_taken_for_silence(worker, relay, attach, faults, size, settings):
    path = relay(worker())
    with configured(**settings):
        mesh = attach(path).spawn_procs({"n": 2}).spawn("probe", Probe)
    path.bytes_a_second = 8e6  # So it takes longer than the limit.
    assert mesh.run.call(len, bytes(size)).get(200).values() == [size] * 2
    assert faults.empty()


def test_a_large_message_holds_up_no_call_to_another_proc(worker, relay, attach):
    path = relay(worker())
    mesh = attach(path).spawn_procs({"n": 2}).spawn("probe", Probe)
    mesh.run.call(int).get(60)
    path.bytes_a_second = 8e6
    large, behind = (
        mesh.slice(n=0).note.call_one("large", bytes(200_000_000)),
        mesh.slice(n=0).note.call_one(None),
    )
    assert mesh.slice(n=1).run.call_one(int).get(60) == 0
    assert isinstance(large.exception(0), TimeoutError)
    path.bytes_a_second = None
    assert behind.get(60) == ["large", None]


def test_a_backlog_of_large_messages_does_not_use_up_the_agent_s_descriptors(worker, relay, attach, faults):
    path = relay(worker())
    mesh = attach(path).spawn_procs().spawn("probe", Probe)
    mesh.run.call(int).get(60)
    descriptors = f"/proc/{this_host().agent_pids().get(60)[0]}/fd"
    before, path.bytes_a_second = len(os.listdir(descriptors)), 1e5
    calls = [mesh.run.call_one(set, bytes([i % 256]) * 140_000) for i in range(400)]
    this_host().agent_pids().get(60)  # The agent has read them all.
    assert len(os.listdir(descriptors)) - before < 100
    path.bytes_a_second = None
    assert [call.get(60) for call in calls] == [{i % 256} for i in range(400)]
    assert faults.empty()


def test_each_of_three_hosts_can_be_lost_alone(worker, attach, faults):
    workers = [worker() for _ in range(3)]
    hosts = attach(*workers)
    mesh = hosts.spawn_procs({"n": 2}).spawn("probe", Probe)
    mesh.run.call(int).get(60)
    endings = [
        lambda: os.kill(agent, signal.SIGKILL),
        workers[1].kill,
        lambda: workers[2].send_signal(signal.SIGINT),
    ]
    agent = hosts.agent_pids().get()[0]
    for host, end in enumerate(endings):
        assert mesh.slice(hosts=slice(host, 3)).run.call(int).get(60).values() == [0] * 2 * (3 - host)
        pending = mesh.slice(hosts=host).run.call(signal.pause)
        end()
        assert isinstance(pending.exception(60), SupervisionError)
        lost = []
        while len(lost) < 2:
            lost += faults.get(timeout=60).ranks
        assert sorted(lost) == [2 * host, 2 * host + 1]


@pytest.mark.parametrize("address", ["tcp://127.0.0.1:0", "ipc://@viceroy-test-{}"], ids=["tcp", "ipc"])
def test_a_worker_whose_agent_is_killed_comes_back_like_a_rebooted_machine(worker, attach, faults, address):
    hosts = attach(worker(address.format(os.getpid())), worker())
    bystander = hosts.slice(hosts=1).spawn_procs().spawn("bystander", Probe)
    agents = set()

    def look_around():
        child = this_host().spawn_procs().spawn("child", Probe)
        return child.run.call_one(os.getppid).get(), subprocess.Popen(["sleep", "600"]).pid

    for _ in range(3):
        mesh = hosts.slice(hosts=0).spawn_procs().spawn("probe", Probe)
        agent, helper = mesh.run.call_one(look_around).get(60)
        assert agent == hosts.agent_pids().get(60)[0]
        # The first time, the rebooting host dials. Later the other must not answer into that dead link.
        there_and_back = [(mesh, bystander), (bystander, mesh)]
        for caller, callee in there_and_back[:: -1 if len(agents) == 2 else 1]:
            assert caller.run.call_one(lambda callee: callee.note.call_one(1).get(), callee).get(20) == 1
        agents.add(agent)
        helper = linux.pidfd_open(helper)
        os.kill(agent, signal.SIGKILL)
        assert faults.get(timeout=60).mesh_name == "probe"
        assert select.select([helper], [], [], 60)[0]
        os.close(helper)
    assert len(agents) == 3
    assert faults.empty()


def test_a_worker_whose_agents_keep_dying_gives_up(worker, attach):
    host = worker(stderr=subprocess.PIPE)
    hosts, killed = attach(host), set()
    while host.poll() is None:
        with contextlib.suppress(RuntimeError, ProcessLookupError):
            killed.add(agent := hosts.agent_pids().get(60)[0])
            os.kill(agent, signal.SIGKILL)
    assert host.returncode == 1
    assert host.stderr.read().count("starting another") == len(killed) - 1 >= 10


def test_spawning_on_a_lost_host_fails_until_a_new_worker_has_its_address(worker, attach, faults):
    first = worker()
    hosts = attach(first, worker())
    hosts.spawn_procs().initialized.get(60)
    first.kill()
    assert faults.get(timeout=60).ranks == [0]
    first.communicate(timeout=60)
    with pytest.raises(SupervisionError, match=first.address):
        hosts.slice(hosts=0).spawn_procs().initialized.get(20)
    faults.get(timeout=60)
    worker(first.address)
    assert hosts.spawn_procs().spawn("probe", Probe).run.call(int).get(60).values() == [0, 0]


def test_a_worker_that_starts_late_is_waited_for_and_one_that_never_does_is_named(worker, attach):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        place = type("Place", (), {"address": f"tcp://127.0.0.1:{listener.getsockname()[1]}"})
        with configured(mesh_attach_config_timeout="100ms", message_delivery_timeout="500ms"):
            assert place.address in str(attach(place).initialized.exception(60))
        hosts = attach(place)
        worker(f"tcp://127.0.0.1:fd{listener.fileno()}", pass_fds=[listener.fileno()])
    assert hosts.initialized.get(60)


def test_only_the_job_s_credentials_are_admitted(worker, attach, job):
    host = worker()
    other = dict(zip(("ca", "private_key"), make_credentials(), strict=True))
    assert "certificate" in str(attach(host, access=other).initialized.exception(60))
    assert "credentials" in str(attach(host, access=OPEN).initialized.exception(60))
    with pytest.raises(ValueError, match="not issued"):
        attach(host, access=other | {"ca": job["ca"]})

    # A client of ours would refuse the worker first. These trust it, so it is the worker that must refuse.
    (stranger := job["ca"].with_name("stranger.pem")).write_bytes(other["private_key"])
    for key, newest, alert in [
        (None, ssl.TLSVersion.TLSv1_3, "CERTIFICATE_REQUIRED"),
        (stranger, ssl.TLSVersion.TLSv1_3, "UNKNOWN_CA"),
        (job["private_key"], ssl.TLSVersion.TLSv1_2, "PROTOCOL_VERSION"),
    ]:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.verify_mode, tls.maximum_version = False, ssl.CERT_NONE, newest
        if key:
            tls.load_cert_chain(key)
        plain = socket.create_connection(("127.0.0.1", int(host.address.rpartition(":")[2])))
        with pytest.raises(ssl.SSLError, match=alert), tls.wrap_socket(plain) as link:
            link.recv(1)
    assert attach(host).initialized.get(60)


def test_a_malformed_frame_closes_that_link_alone(worker, attach):
    host = worker(secure=False)
    mesh = attach(host, access=OPEN).spawn_procs().spawn("probe", Probe)
    for garbage in (b"\xff\xff\xff\xff", b"\x01\0\0\0?", b"\x06\0\0\0H\x04\0\0\0x"):  # 4 is the version.
        with socket.create_connection(("127.0.0.1", int(host.address.rpartition(":")[2])), 60) as link:
            link.sendall(garbage)
            assert link.recv(1) == b""
        assert mesh.run.call_one(int).get(60) == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_a_local_socket_admits_only_its_own_user(worker, run):
    host = worker(f"ipc://@viceroy-test-{os.getpid()}", secure=False)
    knock = """
        import os, socket, sys
        os.setuid(int(sys.argv[2]))
        link = socket.socket(socket.AF_UNIX)
        link.connect("\\0" + sys.argv[1][7:])
        try:
            link.sendall(b"\\5\\0\\0\\0H\\0\\0\\0\\0")
            print(b"another version" in link.recv(1000))
        except ConnectionError:
            print(False)
        """
    assert [run(knock, host.address, uid).stdout for uid in (0, 65534)] == ["True\n", "False\n"]


def test_one_forwarded_port_carries_calls_logs_and_faults_for_two_hosts(worker, relay, run):
    workers = [worker(secure=False) for _ in range(2)]
    path = relay(workers[0])
    result = run(
        """
        import asyncio, os, queue, sys
        import viceroy.actor
        from viceroy.actor import Actor, attach, attach_to_workers, endpoint
        class Far(Actor):
            @endpoint
            def say(self, text): print(text)
        attach(sys.argv[1])
        viceroy.configure(enable_log_forwarding=True)
        viceroy.actor.unhandled_fault_hook = (faults := queue.Queue()).put
        hosts = attach_to_workers(ca="trust_all_connections", workers=sys.argv[2:])
        procs = hosts.spawn_procs()
        mesh = procs.spawn("far", Far)
        asyncio.run(procs.logging_option(stream_to_client=True))
        mesh.slice(hosts=1).say.call("from afar").get()
        os.kill(hosts.agent_pids().get()[1], 9)
        print(faults.get().ranks, mesh.slice(hosts=0).say.call_one("from near").get())
        procs.stop().get()
        """,
        path.address,
        *(each.address for each in workers),
    )
    assert sorted(result.stdout.splitlines()) == [
        "[1] None",
        "[procs] [0] from near",
        "[procs] [1] from afar",
    ]
    assert b"from afar" in path.seen


def test_a_client_s_death_frees_the_worker(worker, start):
    client = start(
        """
        import os, sys
        from viceroy.actor import Actor, attach_to_workers, endpoint
        class Pid(Actor):
            @endpoint
            def get(self): return os.getpid()
        procs = attach_to_workers(ca="trust_all_connections", workers=sys.argv[1:]).spawn_procs()
        print(procs.spawn("pid", Pid).get.call_one().get(), flush=True)
        input()
        """,
        worker(secure=False).address,
    )
    proc = linux.pidfd_open(int(client.stdout.readline()))
    client.kill()
    assert select.select([proc], [], [], 20)[0]
    os.close(proc)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["worker", "tcp://127.0.0.1:0"], "--credentials"),
        (["worker", "nowhere", "--trust-all-connections"], "not an address"),
        (["worker", "tcp://127.0.0.1:0", "--credentials", "/no/such/folder"], "/no/such/folder"),
        (["run", "absent.py"], "absent.py"),
    ],
)
def test_commands_name_what_is_wrong(arguments, words):
    result = subprocess.run(
        [sys.executable, "-m", "viceroy", *arguments], capture_output=True, text=True, check=False
    )
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
    assert words in result.stderr
