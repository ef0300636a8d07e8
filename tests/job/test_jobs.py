"""Jobs on this machine, driven as a user does: by scripts and commands in a folder of their own."""

import contextlib
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import textwrap

import pytest
from cluster import AWKWARD, PRELUDE, until
from runs import all_end, descendants_of

from viceroy import _core, job
from viceroy.job.kubernetes import ImageSpec, KubernetesJob

pytestmark = pytest.mark.slow


@pytest.fixture
def viceroy(tmp_path):
    def run(*arguments, status=0, **options):
        command = [sys.executable, "-m", "viceroy", *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120, **options)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    yield run
    for path in (tmp_path / ".monarch").glob("**/*state.pkl"):
        if path.exists():
            job.job_load(path).kill()


@pytest.fixture
def script(tmp_path, viceroy):
    def run(text, *flags, **options):
        (tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(text))
        return viceroy("run", *flags, "script.py", **options)

    return run


def test_a_job_outlives_its_client_and_is_never_replaced_without_a_word(script, tmp_path):
    text = """
        from monarch.job import ProcessJob
        from monarch._src.job.job import SSHJob
        job = ProcessJob({"a": %d, "b": 1}, env={"COLOUR": "red"})
        state = job.state()
        assert ask(state.b, "os.environ['COLOUR']") == ["red"]
        print(job.apply_id, *state.a.agent_pids().get(), *state.b.agent_pids().get())
    """
    first, again = script(text % 2, "--as-monarch"), script(text % 2, "--as-monarch")
    assert (first.stdout, first.stderr) == (again.stdout, "")
    saved = tmp_path / ".monarch/job_state.pkl"
    assert saved.stat().st_mode & 0o777 == 0o600
    assert json.loads(saved.read_bytes())["job"]["fields"]["_apply_id"] == first.stdout.split()[0]
    with all_end(map(int, first.stdout.split()[1:])):
        other = script(text % 1, "--as-monarch")
    assert "releasing the job" in other.stderr
    assert "a_0, a_1, b_0" in other.stderr
    agents = [int(pid) for pid in other.stdout.split()[1:]]
    with all_end(agents):
        job.job_load(saved).kill()
    assert not saved.exists()


def test_saved_state_is_refused_if_foreign_newer_or_open_to_others(tmp_path):
    path = tmp_path / "deep/job.pkl"
    job.ProcessJob({"a": 1}).dump(path)
    good = path.read_bytes()
    for contents, cause in [
        (pickle.dumps(1), "not a job"),
        (good.replace(b'"format": 2', b'"format": 3'), "format 3"),
        (good[:-9], "cannot be read"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(ValueError, match=cause):
            job.ProcessJob({"a": 1}).state(path)
        assert path.read_bytes() == contents
    path.write_bytes(good)
    path.chmod(0o666)
    with pytest.raises(PermissionError, match="another user"):
        job.job_load(path)


def test_a_scheduler_of_ones_own_and_local_batch_mode(script, tmp_path):
    (tmp_path / "batch.py").write_text("import os; print(os.environ['MONARCH_BATCH_JOB'])")
    text = """
        class Mine(JobTrait):
            def _create(self, client_script): print("created")
            def _state(self): return JobState({"only": this_host()})
            def can_run(self, spec): return isinstance(spec, Mine)
            def _kill(self): print("killed")
        job = Mine()
        state = job.state("mine.pkl")
        assert state.only == LocalJob(["x"]).state().x and job.active
        try:
            state.other
        except AttributeError as error:
            print(error)
    """
    assert script(text).stdout == "created\nthe job has no mesh named 'other'; it has only\n"
    batch = "job.kill(); job = LocalJob(); job.apply('batch.py'); job.process.wait()"
    assert script(text + "    " + batch).stdout.splitlines()[1:] == ["killed"]
    assert [path.read_text() for path in tmp_path.glob(".monarch/logs/*/stdout.log")] == ["1\n"]


def test_the_commands(viceroy, tmp_path):
    (tmp_path / "mine.py").write_text("from viceroy.job import *\njob = ProcessJob({'w': 2})")
    assert "no job is current" in viceroy("exec", "true", status=2).stderr
    assert viceroy("apply", "mine.job").stdout == "w: 2 hosts ready\n"
    said = viceroy(
        "exec",
        "--point",
        "hosts=1",
        "-e",
        f"X={AWKWARD}",
        "sh",
        "-c",
        'echo "$X$MONARCH_RANK_hosts" >&2; exit 3',
        status=3,
    )
    assert said.stderr == AWKWARD + "1\n"
    viceroy(
        "exec",
        "--all",
        "--per-host",
        "g=2",
        "--script",
        "-",
        input="echo $MONARCH_SIZE_g; exit $MONARCH_RANK_g",
        status=1,
    )
    assert [path.read_text() for path in tmp_path.glob(".monarch/logs/exec-*/w/hosts_?_g_?/stdout.txt")] == [
        "2\n"
    ] * 4
    assert "No such file" in viceroy("exec", "no-such-program", status=127).stderr
    typed = viceroy("shell", "-e", "SHELL=/bin/sh", input="tty; exit $((2 + 3))\n", status=5)
    assert "/dev/pts/" in typed.stdout
    viceroy("shell", "-e", "SHELL=/bin/sh", input="sleep 1000\n", status=129)

    workers = [
        process.pid for process, _ in job.job_load(tmp_path / ".monarch/job_state.pkl")._started.values()
    ]
    viceroy("context", "create", "second")
    viceroy("context", "use", "second")
    assert viceroy("context", "ls").stdout == "  default\n* second\n"
    assert "has no job" in viceroy("kill").stdout
    with all_end([each for pid in workers for each in [pid, *descendants_of(pid)]]):
        viceroy("context", "rm", "default")


def test_code_goes_out_and_results_come_back(script, tmp_path):
    (tmp_path / "code/pkg").mkdir(parents=True)
    (tmp_path / "code/pkg/thing.py").write_text("VALUE = 1")
    (tmp_path / "code" / AWKWARD).write_bytes(big := os.urandom(9 << 20))
    (tmp_path / "code/link").symlink_to("pkg/thing.py")
    (tmp_path / "theirs/pkg").mkdir(parents=True)
    (tmp_path / "theirs/pkg/thing.py").write_text("precious")
    script("""
        import asyncio, pathlib, shutil
        job = ProcessJob({"w": 2}).remote_mount("code", "mounted", python_exe=None)
        job.gather_mount("out/$SUBDIR", "back")
        hosts = job.state().w
        sync = lambda: asyncio.run(hosts.sync_workspace(Workspace({"code/pkg": "lib"})))
        sync()
        assert ask(hosts, "__import__('lib.thing').thing.VALUE") == [1, 1]
        inode = "os.stat(os.environ['WORKSPACE_DIR'] + '/lib/thing.py').st_ino"
        before = ask(hosts, inode)
        pathlib.Path("code/pkg/new.py").touch()
        sync()
        assert ask(hosts, inode) == before and len(set(before)) == 2
        os.unlink("code/pkg/thing.py")
        sync()
        listing = "__import__('glob').glob('*.py', root_dir=os.environ['WORKSPACE_DIR'] + '/lib')"
        assert ask(hosts, listing) == [["new.py"]] * 2
        work = "r=$MONARCH_RANK_hosts; mkdir -p out/hosts_$r; echo $r >out/hosts_$r/r"
        exec_command(hosts, ["sh", "-c", work]).get()
    """)
    assert (tmp_path / "mounted" / AWKWARD).read_bytes() == big
    assert (tmp_path / "mounted/link").readlink().as_posix() == "pkg/thing.py"
    assert [path.read_text() for path in sorted(tmp_path.glob("back/*/r"))] == ["0\n", "1\n"]
    refused = script(
        "ProcessJob({'w': 2}).remote_mount('mounted', 'theirs', python_exe=None).state()", status=1
    )
    assert "not a copy that Viceroy made" in refused.stderr
    assert (tmp_path / "theirs/pkg/thing.py").read_text() == "precious"


def test_ports_are_forwarded_with_half_closes(script):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        entrance = probe.getsockname()[1]
    script(f"""
        import socket, threading, pytest
        server, data = socket.create_server(("127.0.0.1", 0)), os.urandom(3 << 20)
        def reverse():
            with server.accept()[0] as link:
                link.sendall(link.makefile("rb").read()[::-1])
        threading.Thread(target=reverse, daemon=True).start()
        near, far = this_host().spawn_procs(), this_host().spawn_procs()
        forwarder, port = this_proc().spawn("forwarder", PortForwarder), server.getsockname()[1]
        with pytest.raises(ActorError, match="in use"):
            forwarder.forward.call_one(far, port, near, f"127.0.0.1:{{port}}").get()
        forwarder.forward.call_one(far, port, near, lambda point: "127.0.0.1:{entrance}").get()
        with socket.create_connection(("127.0.0.1", {entrance})) as link:
            link.sendall(data)
            link.shutdown(socket.SHUT_WR)
            assert link.makefile("rb").read() == data[::-1]
        idle = socket.create_connection(("127.0.0.1", {entrance}))
        kept = server.accept()
        forwarder.stop().get()
        with pytest.raises(ConnectionResetError):
            idle.recv(1)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", {entrance}))
    """)


def test_a_host_with_another_python_is_named_at_attach(script, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(
        "import viceroy.actor._launch as l; l.BUILD = 'Viceroy 0.0.9 on Python 3.99'"
    )
    refused = script("ProcessJob({'w': 1}, env={'PYTHONPATH': 'site'}).state()", status=1)
    assert "host ipc://@viceroy-" in refused.stderr
    assert "runs Viceroy 0.0.9 on Python 3.99, and this process runs Viceroy" in refused.stderr


def test_leased_procs_wait_for_a_higher_term_and_no_longer(script):
    hosts = "hosts = ProcessJob({'w': 1}).state().w; import pickle; "
    pids = script(
        hosts
        + textwrap.dedent("""
        meshes = [hosts.spawn_procs(lease=seconds) for seconds in (600, 0.5)]
        actors = [procs.spawn("where", Where) for procs in meshes]
        print(*(actor.run.call_one("os.getpid()").get() for actor in actors), flush=True)
        with open("handles", "wb") as file:
            __import__("cloudpickle").dump((meshes, actors[0]), file)
        os._exit(0)
    """)
    ).stdout.split()
    with all_end([int(pids[0])]):
        script(
            hosts
            + textwrap.dedent(f"""
            import select
            (long, short), actor = pickle.load(open("handles", "rb"))
            if os.path.exists("/proc/{pids[1]}"):
                from viceroy._base.linux import pidfd_open
                assert select.select([pidfd_open({pids[1]})], [], [], 30)[0]
            assert not short.claim(1).get()
            assert [long.claim(term).get() for term in (2, 2, 1, 3)] == [True, False, False, True]
            assert actor.run.call_one("os.getpid()").get() == {pids[0]}
            long.kill().get()
        """)
        )


def test_slurm_waits_through_the_queue_and_a_failed_query(script, tmp_path, monkeypatch):
    tools = {
        "sbatch": "cat >>submitted; echo 'banner'; echo '7;cluster'",
        "squeue": """echo >>queries; case $(wc -l <queries) in
            1) echo 'PENDING|0||Priority|';;
            2) echo 'Socket timed out' >&2; exit 1;;
            3) bash submitted >slurm-7.log 2>&1 & echo $! >pid; echo 'RUNNING|0|n1|None|';;
            *) echo 'RUNNING|0|n1|None|';; esac""",
        "srun": 'while [ "${1#--}" != "$1" ]; do shift; done; exec "$@"',
        "scancel": "kill $(cat pid)",
    }
    for name, text in tools.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    said = script("""
        job = SlurmJob({"w": 1}, sys.executable, monarch_port=0, bind_to="127.0.0.1", interface="lo",
                       setup=["export A='a b'"])
        assert ask(job.state().w, "os.environ['A'], os.environ['GLOO_SOCKET_IFNAME']") == [("a b", "lo")]
        job.kill()
    """).stderr
    assert "SLURM job 7 is pending (Priority)" in said
    assert "Socket timed out; asking again" in said
    assert (tmp_path / "submitted").read_text().count("#!/bin/bash") == 1
    assert "PRIVATE KEY" not in (tmp_path / "submitted").read_text() + (tmp_path / "slurm-7.log").read_text()
    assert not list(tmp_path.glob(".viceroy-*"))


def test_impossible_descriptions_are_refused():
    with pytest.raises(ValueError, match="sbatch cannot take"):
        job.SlurmJob({"w": 1}, job_name="a\nrm -rf x").dry_run()
    with pytest.raises(ValueError, match="positive number"):
        job.ProcessJob({"w": 0})
    with pytest.raises(RuntimeError, match="no batch mode"):
        job.ProcessJob({"w": 1}).apply("script.py")
    image = ImageSpec("image")
    for name, options in [
        ("Upper", {}),
        ("w", {"labels": {"a": "b"}}),
        ("w", {"image_spec": image, "label_selector": "a=b"}),
        ("w", {"image_spec": image, "pod_template": {"spec": {}}}),
    ]:
        with pytest.raises(ValueError, match=r"name is|need image_spec|only for pods|not both"):
            KubernetesJob("lab").add_mesh(name, 1, **options)


def test_a_lease_is_renewed_while_its_controller_is_stopped_and_another_host_is_lost(tmp_path):
    address = _core.unique_address()
    settings = {"format": 1, "credentials": None, "address": address, "lease": 600}
    worker = """
        import os, signal
        from viceroy.job import worker
        signal.setitimer = lambda *_: os.write(2, b"renewed\\n")
        worker.main([])
    """
    controller = f"""
        import signal
        from viceroy.actor import attach_to_workers
        from viceroy.job import _lease
        hosts = attach_to_workers(workers=["{address}-lost", "{address}"], ca="trust_all_connections")
        _lease.hold({{i: hosts.slice(hosts=i) for i in range(2)}}, 0.5, lambda: True)
        signal.pause()
    """
    with contextlib.ExitStack() as stack:

        def start(text, **options):
            command = [sys.executable, "-c", textwrap.dedent(text)]
            process = stack.enter_context(subprocess.Popen(command, **options))
            stack.callback(process.kill)
            return process

        def await_renewals(count):
            before = log.read_text().count("renewed")
            until(lambda: log.read_text().count("renewed") >= before + count)

        (path := tmp_path / "settings").write_text(json.dumps(settings))
        with path.open() as given, (log := tmp_path / "log").open("w") as errors:
            start(worker, stdin=given, stderr=errors, env=os.environ | {"TMPDIR": str(tmp_path)})
        holder = start(controller)
        await_renewals(3)
        holder.send_signal(signal.SIGSTOP)
        await_renewals(10)


def test_a_worker_whose_lease_has_run_out_waits_for_leased_procs_and_then_ends_well(script):
    script("""
        import json, signal, subprocess
        from viceroy import _core
        address = _core.unique_address()
        settings = {"format": 1, "credentials": None, "address": address, "lease": 600}
        worker = subprocess.Popen([sys.executable, "-m", "viceroy.job.worker"], stdin=subprocess.PIPE)
        try:
            worker.stdin.write(json.dumps(settings).encode())
            worker.stdin.close()
            hosts = attach_to_workers(workers=[address], ca="trust_all_connections")
            procs = hosts.spawn_procs(lease=600)
            saver = procs.spawn("saver", Where)
            saver.run.call_one("1").get(60)
            worker.send_signal(signal.SIGALRM)  # As its timer does.
            assert ask(hosts, "1") == [saver.run.call_one("1").get(60)]
            procs.kill()
            assert worker.wait(60) == 0
        finally:
            worker.kill()
    """)
