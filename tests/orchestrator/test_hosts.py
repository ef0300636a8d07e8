"""Replicas on hosts that share no network, files, pids or memory with each other or with the controller."""

import contextlib
import ctypes
import os
import signal

import pytest
from runs import all_end, check_against_plain_loop, check_ledger, descendants_of, kill


@contextlib.contextmanager
def outliving_sigkill(pid):
    """A traced process stops on its way out, with its memory and sockets, as one stuck in a driver does."""
    seize, on_exit, detach = 0x4206, 0x40, 17
    libc = ctypes.CDLL(None)
    if libc.ptrace(seize, pid, None, ctypes.c_void_p(on_exit)) != 0:
        pytest.skip("cannot trace a process here")
    kill(pid)
    os.waitpid(pid, 0x40000000)
    try:
        yield
    finally:
        libc.ptrace(detach, pid, None, None)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("bulk", ["tls", "plain"])
@pytest.mark.heavy
def test_a_pulled_cable_a_stuck_process_and_a_lost_host(train, cluster, bulk):
    flags = cluster.flags(4)
    run = train(*flags, "--bulk", bulk, "--replicas", 2, "--global-batch", 4, "--steps", 10**6,
                "--silence-timeout", 8, before=cluster.inside, patience=500)  # fmt: skip
    run.wait_for_all_replicas()

    cluster.ip("link set port1 down")
    assert run.wait_for("suspended")["replica"] == 0
    run.wait_for("commit", lambda event: event["replicas"] == [1])
    cluster.ip("link set port1 up")
    run.wait_for_all_replicas()

    with outliving_sigkill(cluster.pid_outside(1, run.pid("trainer", replica=1))):
        assert run.wait_for("moved")["to"] == "tcp://10.0.0.3:26600"
        assert run.wait_for("rejoined")["replica"] == 1

    with all_end(descendants_of(cluster.workers[0].pid)):
        cluster.workers[0].kill()
    assert run.wait_for("rejoined")["replica"] == 0

    run.process.send_signal(signal.SIGINT)
    run.finish(130)
    steps = [commit["step"] for commit in run.all("commit")]
    assert steps == list(range(1, len(steps) + 1))
    check_against_plain_loop(run, 30)


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_a_replica_over_two_hosts_names_the_one_that_it_has_lost(train, cluster):
    sizes = ["--replicas", 1, "--procs-per-replica", 2, "--hosts-per-replica", 2, "--global-batch", 4]
    run = train(*cluster.flags(3), *sizes, "--steps", 10**6, before=cluster.inside, patience=500)
    run.wait_for("checkpoint")
    with all_end(descendants_of(cluster.workers[1].pid)):
        cluster.workers[1].kill()
    run.wait_for("moved")
    last = run.all("failure")[-1]
    assert "10.0.0.2" in last["host"]
    assert last["cause"] == f"its host {last['host']} was lost"
    run.wait_for("restored")
    run.wait_for("commit")


def test_the_model_comes_home(train, cluster):
    flags = [*cluster.flags(1), "--bulk", "plain", "--replicas", 2, "--steps", 5]
    run = train(*flags, before=cluster.inside)
    run.finish()
    check_ledger(run)
    check_against_plain_loop(run, 5)
