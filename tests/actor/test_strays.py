"""All that an actor starts ends with its proc, and no sooner."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time

import pytest

from viceroy._base import linux
from viceroy.actor import Actor, attach_to_workers, endpoint
from viceroy.job import ProcessJob, job_loads

pytestmark = pytest.mark.slow

# An orphan, and the child of a child. Each has a session of its own and no environment.
TREE = "(setsid env -i sleep 600 & echo $!); setsid sh -c 'setsid env -i sleep 600 & echo $!; wait'"


class Parent(Actor):
    @endpoint
    def start(self):
        self.child = subprocess.Popen(["sh", "-c", TREE], stdout=subprocess.PIPE, start_new_session=True)
        return os.getpid(), self.child.pid, *(int(self.child.stdout.readline()) for _ in range(2))

    @endpoint
    def run(self, function):
        return function()


@pytest.fixture
def watch():
    """Gives a function that says how many of the processes are left after that many seconds."""
    held = []

    def watch(pids):
        held.extend(handles := [linux.pidfd_open(int(pid)) for pid in pids])
        return lambda seconds: sum(not select.select([each], [], [], seconds)[0] for each in handles)

    yield watch
    for handle in held:
        if not select.select([handle], [], [], 0)[0]:
            signal.pidfd_send_signal(handle, signal.SIGKILL)
        os.close(handle)


@pytest.fixture
def worker():
    command = [sys.executable, "-m", "viceroy", "worker", "tcp://127.0.0.1:0", "--trust-all-connections"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        address = process.stdout.readline().split()[-1]
        hosts = attach_to_workers(workers=[address], ca="trust_all_connections")
        yield hosts
        with contextlib.suppress(RuntimeError):
            hosts.shutdown().get(30)
        process.kill()


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_a_tree_ends_with_its_own_proc_only(worker, watch, ending):
    meshes = [worker.spawn_procs() for _ in range(2)]
    first, second = (procs.spawn("parent", Parent).start.call_one().get(60) for procs in meshes)
    ended, kept = watch(first), watch(second)
    meshes[0].stop().get(60) if ending == "stop" else os.kill(first[0], signal.SIGKILL)
    assert ended(10) == 0
    deadline = time.monotonic() + 10  # A pidfd tells of an exit, but not of the reaping that follows.
    while set(first) & set(children_of(worker)):
        assert time.monotonic() < deadline
    assert kept(0) == 4


def children_of(host):
    """Zombies too."""
    (agent,) = host.agent_pids().get(60)
    with open(f"/proc/{agent}/task/{agent}/children") as children:
        return [*map(int, children.read().split())]


def test_a_tree_ends_when_a_worker_gets_a_new_agent(worker, watch, faults):
    left = watch(worker.spawn_procs().spawn("parent", Parent).start.call_one().get(60))
    os.kill(worker.agent_pids().get(60)[0], signal.SIGKILL)
    assert left(10) == 0
    faults.get(timeout=60)


CLIENT = f"""
    import os, subprocess, sys
    from viceroy.actor import Actor, endpoint, this_host
    class Parent(Actor):
        @endpoint
        def start(self):
            self.child = subprocess.Popen({TREE!r}, shell=True, stdout=-1, start_new_session=True)
            return os.getpid(), self.child.pid, *(int(self.child.stdout.readline()) for _ in range(2))
    print(*this_host().agent_pids().get(), flush=True)
    for lease in sys.argv[1:]:
        procs = this_host().spawn_procs(lease=float(lease))
        print(*procs.spawn("parent", Parent).start.call_one().get(), flush=True)
    sys.stdin.read()
    """


@pytest.mark.parametrize("ending", ["exit", "ctrl-c", "client", "monitor", "agent"])
def test_a_tree_ends_with_the_program(start, watch, ending):
    client = start(CLIENT, 0)
    agent, left = int(client.stdout.readline()), watch(client.stdout.readline().split())
    with open(f"/proc/{agent}/stat") as stat:
        victims = {"client": client.pid, "agent": agent, "monitor": int(stat.read().split()[3])}
    if ending in victims:
        os.kill(victims[ending], signal.SIGKILL)
    else:
        client.stdin.close() if ending == "exit" else os.killpg(client.pid, signal.SIGINT)
    assert left(10) == 0


@pytest.mark.parametrize("lease", [600, 0.2])
def test_a_killed_client_s_agent_stays_for_as_long_as_procs_with_a_lease(start, watch, lease):
    client = start(CLIENT, 0, lease)
    lines = [client.stdout.readline().split() for _ in range(3)]
    agent, plain, leased = map(watch, lines)
    client.kill()
    assert plain(10) == 0
    if lease == 600:
        assert (agent(0), leased(0)) == (1, 4)
        os.kill(int(lines[2][0]), signal.SIGKILL)
    assert (leased(10), agent(10)) == (0, 0)


def test_a_job_outlives_the_actor_that_made_it_and_that_actor_s_host(worker, tmp_path):
    def make():
        os.chdir(tmp_path)
        (job := ProcessJob({"hosts": 1})).state(None)
        return job.dumps()

    job = job_loads(worker.spawn_procs().spawn("parent", Parent).run.call_one(make).get(60))
    try:
        worker.shutdown().get(60)
        assert job.alive()
        assert job.state(None).hosts.spawn_procs().spawn("parent", Parent).run.call_one(int).get(60) == 0
        job.state(None).hosts.stop().get(60)
    finally:
        job.kill()
