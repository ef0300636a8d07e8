import contextlib
import itertools
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from cluster import (
    AS_USER,
    AWKWARD,
    FOR_EVER,
    NODE,
    PRELUDE,
    Training,
    check_that_a_host_takes_over,
    lose_this_machine,
    needs,
    script,
    sh,
    until,
    users_processes,
    viceroy,
)
from lost_nodes import check_one_copy
from runs import check_against_plain_loop, parent_of

pytestmark = needs("ssh")


@pytest.fixture(autouse=True)
def _leaves_nothing():
    yield
    until(lambda: not users_processes(), 30)


@pytest.mark.parametrize("outside", [False, True])
def test_hosts_by_the_users_own_names(home, outside):
    text = f"""
        job = SSHJob(sys.executable, setup=["export FROM=setup"], wrapper=["env", {"WRAPPED=" + AWKWARD!r}],
                     out_of_cluster={outside})
        job.add_mesh("w", ["alpha", "beta", "gamma"])
        code = "socket.gethostname(), os.environ['FROM'], os.environ['WRAPPED'], os.getcwd()"
        assert ask(job.state().w, code) == [(f"n{{i}}", "setup", {AWKWARD!r}, os.getcwd()) for i in (1, 2, 3)]
        links = os.popen("ss -Htn state established '( dport = :22222 )'").read().splitlines()
        print(job.apply_id, len(links))
    """
    first = script(home, text).stdout
    assert first.split()[1] == ("0" if outside else "3")
    assert "PRIVATE" not in users_processes()
    assert script(home, text + "    job.kill()").stdout == first


def test_a_program_for_this_machine_moves_to_the_hosts_by_one_argument():
    (folder := Path("/run/login-only/plain")).mkdir()
    os.chown(folder, 4242, 4242)
    (folder / "mine.py").write_text("WORD = 'copied'")
    text = """
        enable_transport("tcp")
        state = ProcessJob({"one": 1, "two": 2}).state()
        print(ask(state.one, "socket.gethostname()"), ask(state.two, "socket.gethostname()"))
        print(ask(LocalJob().state().hosts, "__import__('mine').WORD"))
        state.one.shutdown().get()
        state.two.spawn_procs().spawn("left", Where).run.call("1").get()
        sys.exit(7)
    """
    (folder / "main.py").write_text(PRELUDE + textwrap.dedent(text))
    said = viceroy(folder, "run", "--launcher", "ssh", "--hosts", "alpha,beta,gamma", "main.py", status=7)
    assert said.stdout == f"['n1'] ['n2', 'n3']\n{['copied'] * 3}\n"
    assert not said.stderr
    said = viceroy(folder, "run", "--launcher", "ssh", "--hosts", "alpha", "main.py", status=1)
    assert "the job needs 3 hosts, and the launcher was asked for 1" in said.stderr


def test_a_host_that_cannot_be_reached_is_named(home):
    text = "job = SSHJob(sys.executable%s); job.add_mesh('w', ['alpha', %r]); job.state()"
    assert (
        "the worker on n3 did not start: ssh: connect to host n3 port 22"
        in script(home, text % ("", "n3"), status=1).stderr
    )
    assert "no interface 'ib0'" in script(home, text % (", interface='ib0'", "beta"), status=1).stderr


def test_training_brings_its_tokens_and_outlives_a_reboot(start):
    run = start("--launcher", "ssh", "--hosts", "alpha,beta", "--replicas", 2, *FOR_EVER)
    run.wait_for_replicas(2)
    sh(NODE, "crash", 1)
    run.wait_for_replicas(1)
    sh(NODE, "start", 1)
    assert run.wait_for("host_replaced")["by"] == "alpha"
    run.wait_for_replicas(2)
    run.process.send_signal(signal.SIGINT)
    run.finish(130)
    run.check_each_step_was_made_once()
    check_against_plain_loop(run, 10)


def test_one_copy_of_the_model_outlives_a_reboot(start, home):
    def reboot(host):
        sh(NODE, "crash", host[1:])
        sh(NODE, "start", host[1:])

    check_one_copy(start, home, ["--launcher", "ssh", "--hosts", "alpha,beta"], reboot)


@pytest.mark.parametrize("flags", [[], ["--tunnel"]])
def test_a_host_takes_over_a_detached_run_from_this_machine(start, home, flags):
    hosts = "--launcher", "ssh", "--hosts", "alpha,beta"
    run = start(*hosts, "--replicas", 2, "--detach", "--checkpoint-every", 50, *flags, *FOR_EVER)
    run.wait_for_replicas(2)
    trainers = [run.pid("trainer", replica=replica) for replica in range(2)]
    lose_this_machine(run)
    run.wait_for("manager_replaced")
    assert run.wait_for("proc_started", lambda event: event["role"] == "controller")["host"] != "login"
    assert run.wait_for("checkpoint")["time"] < run.all("manager_replaced")[0]["time"]
    run.wait_for("commit", lambda event: event["time"] > run.all("manager_replaced")[0]["time"])
    assert trainers == [run.pid("trainer", replica=replica) for replica in range(2)]
    sh(NODE, "run", 1, "kill", "-KILL", trainers[0])
    run.wait_for("rejoined")
    assert viceroy(home, "stop", run.out).stdout.startswith("Stopped. The newest checkpoint")
    run.finish(130)
    run.check_each_step_was_made_once()
    assert not run.all("lighthouse_failed")


def test_one_of_the_users_own_workers_takes_over_too(start, home):
    viceroy(home, "credentials", "keys")
    addresses = [f"tcp://10.77.0.{node}:26600" for node in (1, 2)]
    with contextlib.ExitStack() as stack:
        for node, address in enumerate(addresses, 1):
            worker = [sys.executable, "-m", "viceroy", "worker", address, "--credentials", home / "keys"]
            stack.enter_context(subprocess.Popen([NODE, "run", str(node), *AS_USER, *worker]))
            stack.callback(sh, NODE, "run", node, "pkill", "--euid", "tester", "--full", address, status=None)
        workers = "--workers", ",".join(addresses), "--credentials", "keys"
        run = start(*workers, "--replicas", 2, "--detach", *FOR_EVER)
        run.wait_for_replicas(2)
        assert "No host sees" not in viceroy(home, "status", run.out).stdout
        check_that_a_host_takes_over(run, home)
        assert not run.all("failure")
        until(lambda: "launch.daemon" not in users_processes(), 30)


def test_status_says_when_no_host_could_take_over():
    (folder := Path("/run/login-only/alone")).mkdir()
    os.chown(folder, 4242, 4242)
    run = Training(folder, "--launcher", "ssh", "--hosts", "alpha", "--replicas", 1, "--detach", *FOR_EVER)
    try:
        run.wait_for("commit")
        assert "No host sees this folder" in viceroy(folder, "status", run.out).stdout
    finally:
        viceroy(folder, "stop", run.out)
    run.finish(130)


def test_a_superseded_controller_takes_no_commit_with_it(start, home):
    run = start("--launcher", "ssh", "--hosts", "alpha,beta", "--replicas", 2, "--detach", *FOR_EVER)
    run.wait_for_replicas(2)
    os.kill(parent_of(run.pid("controller")), signal.SIGKILL)  # Its watchdog.
    replaced = run.wait_for("manager_replaced")
    run.wait_for("commit", lambda event: event["time"] > replaced["time"])
    viceroy(home, "stop", run.out)
    run.finish(130)
    run.check_each_step_was_made_once()


def test_the_lighthouse_leaves_a_host_that_has_fallen_silent(start, home):
    run = start("--launcher", "ssh", "--hosts", "alpha,beta", "--replicas", 2, "--detach", *FOR_EVER)
    run.wait_for_replicas(2)
    sh(NODE, "crash", 1)
    try:
        assert run.wait_for("lighthouse_failed")["cause"] == "its host fell silent"
        assert run.wait_for("rebuilt")["replicas"] == [1]
        run.wait_for("commit")
    finally:
        sh(NODE, "start", 1)
    run.wait_for_replicas(2)
    viceroy(home, "stop", run.out)
    run.finish(130)
    run.check_each_step_was_made_once()
    times = [commit["time"] for commit in run.all("commit")]
    print("longest pause:", max(later - earlier for earlier, later in itertools.pairwise(times)))


def test_a_script_is_copied_to_hosts_behind_a_tunnel():
    (folder := Path("/run/login-only", AWKWARD)).mkdir()
    os.chown(folder, 4242, 4242)
    example = (Path(__file__).parents[2] / "examples/own_loop.py").read_text()
    (folder / "loop.py").write_text(example.replace("steps=1000", "steps=10"))
    (folder / "main.py").write_text("import loop, socket\nprint('done on', socket.gethostname())")
    run = Training(
        folder,
        "--launcher",
        "ssh",
        "--hosts",
        "alpha,gamma",
        "--tunnel",
        "--replicas",
        2,
        "--min-replicas",
        2,
        script=["main.py"],
    )
    run.wait_for("run_finished")
    run.finish()
    assert {"done on n1", "done on n3"} <= set(run._output.read_text().splitlines())
    assert [e["host"] for e in run.all("proc_started") if e["role"] == "lighthouse"] == ["n1"]
