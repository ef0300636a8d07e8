"""Forked procs are as good as fresh ones, and no process outlives its owner."""

import asyncio
import atexit
import ctypes
import fcntl
import os
import pickle
import random
import select
import signal
import socket
import sys
from pathlib import Path

import pytest

from viceroy import configured
from viceroy._base import linux
from viceroy.actor import Actor, ActorError, SupervisionError, default_bootstrap_cmd, endpoint, this_host

pytestmark = pytest.mark.slow


class Probe(Actor):
    @endpoint
    def run(self, function):
        return function()


def ask(procs, function):
    return procs.spawn("probe", Probe).run.call(function).get(60).values()


def children(pid):
    return {
        int(child)
        for task in Path(f"/proc/{pid}/task").iterdir()
        for child in (task / "children").read_text().split()
    }


def wait_until_gone(pid):
    try:
        watched = linux.pidfd_open(pid)
    except ProcessLookupError:
        return
    assert select.select([watched], [], [], 30)[0], f"process {pid} lives on"
    os.close(watched)


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes the module `mine`, which procs can import."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    return lambda text: (tmp_path / "mine.py").write_text(f"import os\nimporter = os.getpid()\n{text}")


def imported_by():
    return sys.modules["mine"].importer, os.getpid()


def test_procs_share_one_import_and_survive_the_server_s_death(spawn_procs, module):
    module("")
    first = spawn_procs({"n": 2}, preload=["mine"])
    (server,) = {
        importer for importer, _ in ask(first, imported_by) + ask(spawn_procs(preload=["mine"]), imported_by)
    }
    assert server in children(this_host().agent_pids().get()[0])
    os.kill(server, signal.SIGKILL)
    ((importer, pid),) = ask(spawn_procs(preload=["mine"]), imported_by)
    assert importer not in (server, pid)
    assert ask(first, int) == [0, 0]


def test_a_slow_preload_holds_up_no_other_procs(spawn_procs, module):
    module("import time; time.sleep(600)")
    slow = spawn_procs(preload=["mine"])
    assert ask(spawn_procs(), int) == [0]
    slow.kill().get(30)


def test_a_module_that_changed_on_disk_is_imported_again(spawn_procs, module):
    for value in (1, 2):
        module(f"value = {value}")
        assert ask(spawn_procs(preload=["mine"]), lambda: sys.modules["mine"].value) == [value]


def test_variables_read_at_import_take_effect(spawn_procs, module, monkeypatch):
    module("value = os.environ['FLAVOUR']")
    for value in ("mint", "plum"):
        monkeypatch.setenv("FLAVOUR", value)
        assert ask(spawn_procs(preload=["mine"]), lambda: sys.modules["mine"].value) == [value]
    procs = spawn_procs(bootstrap=lambda: os.environ.update(FLAVOUR="lime"))
    assert ask(procs, lambda: __import__("mine").value) == ["lime"]


@pytest.mark.parametrize(("read", "imports"), [("RANK", 3), ("OTHER", 1)])
def test_ranks_share_an_import_only_if_it_did_not_read_their_variables(spawn_procs, module, read, imports):
    def command(point):
        return default_bootstrap_cmd().with_env({"RANK": str(point.rank)})

    module(f"value = os.environ.get({read!r})")
    procs = spawn_procs({"n": 3}, bootstrap_command=command, preload=["mine"])
    assert len({importer for importer, _ in ask(procs, imported_by)}) == imports
    assert ask(procs, lambda: sys.modules["mine"].value == os.environ.get(read)) == [True] * 3


def test_a_bootstrap_that_sets_what_a_preload_has_read_is_warned_of(run, tmp_path):
    (tmp_path / "mine.py").write_text("import os\nvalue = os.getenv('FLAVOUR'), dict(os.environ.items())")
    result = run(
        """
        import os
        from viceroy.actor import this_host
        for name in ("FLAVOUR", "HOME"):
            def bootstrap(): os.environ[name] = "lime"
            this_host().spawn_procs({"n": 2}, bootstrap, preload=["mine"]).initialized.get()
        """
    )
    assert [line.split()[1] for line in result.stderr.splitlines()] == ["FLAVOUR"]


def test_a_descriptor_that_the_client_left_inheritable_reaches_no_other_process(run):
    result = run(
        """
        import os
        from viceroy.actor import this_host
        reader, writer = os.pipe()
        os.set_inheritable(writer, True)
        this_host().spawn_procs().initialized.get()
        os.close(writer)
        os.set_blocking(reader, False)
        print(os.read(reader, 1))
        """
    )
    assert result.stdout == "b''\n"


def test_output_is_copied_to_files_before_it_is_folded(run, tmp_path):
    result = run(
        """
        import asyncio, sys
        from viceroy import configure
        from viceroy.actor import Actor, current_rank, endpoint, this_host
        class Talker(Actor):
            @endpoint
            def say(self):
                print("rank", current_rank().rank)
                print("aside", end="", file=sys.stderr, flush=True)
        configure(enable_file_capture=True)
        procs = this_host().spawn_procs({"n": 2}, name="a/b")
        asyncio.run(procs.logging_option(stream_to_client=True, aggregate_window_sec=60))
        procs.spawn("talker", Talker).say.call().get()
        """,
        env=os.environ | {"TMPDIR": str(tmp_path)},
    )
    (folder,) = tmp_path.glob("viceroy-logs-*")
    assert str(folder) in result.stderr
    assert "[2 similar log lines] rank" in result.stdout
    assert [file.read_text() for file in sorted(folder.iterdir())] == [
        "aside",
        "rank 0\n",
        "aside",
        "rank 1\n",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()",
        "import socket; kept = socket.socket()",
    ],
    ids=["thread", "socket"],
)
def test_a_preload_that_cannot_be_forked_gets_fresh_interpreters(spawn_procs, module, text):
    module(text)
    assert all(importer == pid for importer, pid in ask(spawn_procs({"n": 2}, preload=["mine"]), imported_by))


def test_a_preload_that_raises_is_named(spawn_procs, module):
    module("raise OSError('no such driver')")
    with pytest.raises(ActorError, match="no such driver"):
        spawn_procs(preload=["mine"]).initialized.get(60)


def test_a_program_that_cannot_run_is_named():
    procs = this_host().with_python_executable("/no/such/python").spawn_procs()
    with pytest.raises(SupervisionError, match="/no/such/python"):
        procs.initialized.get(60)
    procs.stop().get(60)


def test_a_proc_that_never_starts_is_given_up(tmp_path):
    (wrapper := tmp_path / "python").write_text("#!/bin/sh\nsleep 600\n")
    wrapper.chmod(0o755)
    with configured(mesh_proc_spawn_max_idle="100ms"):
        procs = this_host().with_python_executable(wrapper).spawn_procs()
    assert "did not start" in str(procs.initialized.exception(60))
    procs.stop().get(60)


def test_an_actor_that_stops_its_own_loop_has_failed(spawn_procs):
    class Vandal(Actor):
        @endpoint
        async def go(self):
            asyncio.get_running_loop().stop()
            await asyncio.Event().wait()

    with pytest.raises(SupervisionError, match="loop stopped"):
        spawn_procs().spawn("vandal", Vandal).go.call_one().get(60)


@pytest.mark.parametrize(("stage", "reported"), [("__init__", False), ("__cleanup__", True)])
def test_stop_resolves_though_the_actor_is_stuck(spawn_procs, faults, stage, reported):
    stuck = type("Stuck", (Actor,), {stage: lambda self, error=None: signal.pause()})
    with configured(stop_actor_timeout="200ms", cleanup_timeout="50ms"):
        procs = spawn_procs()
        procs.initialized.get(60)
        stopping = procs.spawn("stuck", stuck).stop()
    assert stopping.wait(60)
    assert reported or "ranks [0] of stuck are still working" in str(stopping.exception())
    assert "__cleanup__ took more" in faults.get(timeout=60).cause if reported else faults.empty()
    procs.kill().get(60)


def test_a_proc_has_its_own_seeds_directory_variables_and_descriptors(spawn_procs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RANK", "given")

    def look():
        files = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd") if int(fd) > 3]
        sockets = sum("socket" in file for file in files)
        return (
            (os.getcwd(), os.environ["RANK"], sockets),
            random.random(),
            sys.modules["numpy.random"].random(),
        )

    with open(tmp_path / "held", "w") as held:
        os.set_inheritable(held.fileno(), True)
        facts, *draws = zip(*ask(spawn_procs({"n": 3}, preload=["numpy.random"]), look), strict=True)
    assert set(facts) == {(str(tmp_path), "given", 1)}  # The one socket is its link to this process.
    assert [len(set(values)) for values in draws] == [3, 3]


def test_a_failure_is_a_plain_record(spawn_procs, faults):
    def last_words():
        print("one\ntwo\nthree")
        signal.raise_signal(signal.SIGSEGV)

    with configured(tail_log_lines=2):
        mesh = spawn_procs({"n": 2}).spawn("doomed", Probe)
    pids = mesh.run.call(os.getpid).get().values()
    error = mesh.slice(n=1).run.call_one(last_words).exception(60)
    failure = pickle.loads(pickle.dumps(faults.get(timeout=60)))
    assert failure == pickle.loads(pickle.dumps(error)).failure
    assert (failure.mesh_name, failure.ranks, failure.signal, failure.exit_code) == ("doomed", [1], 11, None)
    assert (failure.pid, failure.host, failure.log) == (pids[1], socket.gethostname(), ["two", "three"])
    mesh.slice(n=0).run.broadcast(lambda: os._exit(7))
    assert faults.get(timeout=60).exit_code == 7


def test_a_reply_is_not_lost_to_the_death_that_follows_it(spawn_procs):
    for _ in range(10):
        mesh = spawn_procs().spawn("brief", Probe)
        reply = mesh.run.call_one(lambda: "last")
        mesh.run.broadcast(lambda: os._exit(1))
        assert reply.get(60) == "last"


def test_kill_frees_stuck_procs_and_reports_nothing(spawn_procs, faults, tmp_path):
    def hold_lock():
        sys.lock = open(tmp_path / "lock", "w")  # noqa: SIM115
        fcntl.flock(sys.lock, fcntl.LOCK_SH)
        return os.getpid()

    procs = spawn_procs({"n": 2})
    mesh = procs.spawn("stuck", Probe)
    os.kill(mesh.run.call(hold_lock).get().get(0), signal.SIGSTOP)
    pending = mesh.run.call(signal.pause)
    procs.kill().get(60)
    with open(tmp_path / "lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert isinstance(pending.exception(60), SupervisionError)
    assert faults.empty()


def test_stop_kills_what_will_not_leave(spawn_procs):
    procs = spawn_procs()
    mesh = procs.spawn("stuck", Probe)
    pid = mesh.run.call_one(os.getpid).get()
    os.kill(pid, signal.SIGSTOP)
    with configured(process_exit_timeout="100ms"):
        procs.stop().get(60)
    assert not os.path.exists(f"/proc/{pid}")


def test_only_procs_that_are_killed_with_work_unfinished_are_named(run):
    result = run(
        """
        import atexit, signal
        from viceroy import configured
        from viceroy.actor import Actor, endpoint, this_host

        class Probe(Actor):
            @endpoint
            def run(self, function): function()

        def spawn(name, work, **options):
            procs = this_host().spawn_procs({"n": 2}, name=name, **options)
            mesh = procs.spawn("probe", Probe)
            mesh.run.call(int).get()
            mesh.slice(n=1).run.broadcast(work)
            return procs

        stopped, killed = spawn("stopped", signal.pause), spawn("killed", signal.pause)
        slow_to_exit = spawn("slow_to_exit", lambda: atexit.register(signal.pause))
        spawn("left", signal.pause), spawn("idle", int), spawn("leased", signal.pause, lease=5)
        spawn("not_waited_for", signal.pause).stop()
        killed.kill()
        with configured(process_exit_timeout="2s"):
            for stopping in [procs.stop() for procs in (stopped, killed, slow_to_exit)]:
                stopping.get()
        """
    )
    assert sorted(result.stderr.splitlines()) == [
        f"viceroy: ranks [1] of the proc mesh {name!r} were killed with work unfinished"
        for name in ("left", "not_waited_for", "stopped")
    ]


SAVERS = """
    import signal, sys, time
    from viceroy import actor, config
    from viceroy.actor import Actor, endpoint, this_host, this_proc

    def hurry():  # The defaults, on a faster clock.
        for key, text in [("process_exit", "2s"), ("stop_actor", "1s"), ("cleanup", "1s")]:
            config._DEFAULTS[f"{key}_timeout"] = config._Duration(text)

    class Saver(Actor):
        def __init__(self, name, work=lambda: time.sleep(5)): self.name, self.work = name, work
        @endpoint
        def run(self, function): function()
        def __cleanup__(self, error):
            self.work()
            print(self.name, flush=True)

    class Owner(Actor):
        def __init__(self, *saver): self.saver = spawn(Saver, *saver)[1]
        @endpoint
        def run(self, function): function()

    def spawn(*what):
        procs = this_host().spawn_procs(bootstrap=hurry)
        (mesh := procs.spawn("a", *what)).run.call_one(int).get()
        return procs, mesh

    hurry()
"""


# No proc has to act within less than 5 s, however loaded the machine is. So a cleanup must outlast that.
UNHURRIED_SAVERS = (
    SAVERS
    + """
    def hurry(before=hurry):
        before()
        config._DEFAULTS["process_exit_timeout"] = config._Duration("5s")
        actor._ownership._LEAST_GRACE = 5

    def slowly(): time.sleep(7)
    hurry()
"""
)


@pytest.mark.parametrize("ending", ["stop", "exit"])
def test_a_slow_cleanup_is_not_cut_short(run, ending):
    result = run(
        UNHURRIED_SAVERS
        + """
    meshes = [spawn(Saver, "direct", slowly)[0], spawn(Owner, "nested", slowly)[0]]
    if sys.argv[1] == "stop":
        for stopping in [procs.stop() for procs in meshes]:
            stopping.get()
    else:
        this_proc().spawn("a", Saver, "own", slowly).run.call_one(int).get()
    """,
        ending,
    )
    assert sorted(result.stdout.split()) == ["direct", "nested"] + ["own"] * (ending == "exit")
    assert all("waiting up to 600 s" in line for line in result.stderr.splitlines())


def test_a_cleanup_that_holds_the_gil_outlasts_the_controllers_exit(run):
    result = run(
        SAVERS
        + """
    import ctypes
    def hurry(): pass
    config._DEFAULTS["process_exit_timeout"] = config._Duration("1m")
    spawn(Saver, "saved", lambda: ctypes.PyDLL(None).sleep(3))  # As `pickle.dumps` of a large object.
    """
    )
    assert result.stdout == "saved\n"


def test_after_a_failure_a_cleanup_has_its_time_while_it_writes(run):
    result = run(
        UNHURRIED_SAVERS
        + """
    import os, queue
    actor.unhandled_fault_hook = (faults := queue.SimpleQueue()).put

    def write():
        began = time.monotonic()
        with open(os.devnull, "wb") as file:
            while time.monotonic() < began + 8:
                file.write(bytes(1 << 20))
                time.sleep(0.01)

    _, owner = spawn(Owner, "orphan", write)
    procs = this_host().spawn_procs({"ranks": 2}, bootstrap=hurry)
    (mesh := procs.spawn("a", Saver, "survivor", write)).run.call(int).get()
    assert mesh.slice(ranks=1).run.call_one(lambda: os._exit(1)).exception()
    faults.get(timeout=60)
    procs.stop()
    owner.run.broadcast(lambda: 1 / 0)
    assert "ZeroDivisionError" in faults.get(timeout=60).cause
    """
    )
    assert sorted(result.stdout.split()) == ["orphan", "survivor"]


def test_a_cleanup_that_hangs_is_ended_and_holds_back_no_failure(run):
    result = run(
        SAVERS
        + """
    import queue
    actor.unhandled_fault_hook = (faults := queue.SimpleQueue()).put
    failing = [spawn(kind, "never", signal.pause) for kind in (Saver, Owner)]
    for _, mesh in failing:
        mesh.run.broadcast(lambda: 1 / 0)
    procs, _ = spawn(Saver, "never", signal.pause)
    config._CLEANUP_SECONDS = 3
    procs.stop().get(60)
    assert all("ZeroDivisionError" in faults.get(timeout=60).cause for _ in failing)
    for procs, _ in failing:
        procs.kill().get(60)
    """
    )
    assert (result.stdout, result.stderr.count("killed with work unfinished")) == ("", 1)


@pytest.mark.parametrize("ending", ["stop", "exit", "owner"])
def test_after_a_failure_nobody_waits_for_a_cleanup_that_writes_nothing(run, ending):
    run(
        SAVERS
        + """
    import os
    actor.unhandled_fault_hook = lambda failure: None
    if sys.argv[1] == "owner":
        procs, owner = spawn(Owner, "never", signal.pause)
        owner.run.broadcast(lambda: 1 / 0)
    else:
        procs = this_host().spawn_procs({"ranks": 2}, bootstrap=hurry)
        (mesh := procs.spawn("a", Saver, "never", signal.pause)).run.call(int).get()
        assert mesh.slice(ranks=1).run.call_one(lambda: os._exit(1)).exception()
    if sys.argv[1] != "exit":
        procs.stop().get(60)
    """,
        ending,
    )


def test_a_frozen_proc_is_given_up_and_a_busy_one_is_not(spawn_procs, faults):
    with configured(get_proc_state_max_idle="100ms"):
        mesh = spawn_procs().spawn("frozen", Probe)
    assert mesh.run.call_one(lambda: ctypes.PyDLL(None).usleep(300_000)).get() == 0  # It holds the GIL.
    os.kill(mesh.run.call_one(os.getpid).get(), signal.SIGSTOP)
    assert "frozen for 100 ms" in faults.get(timeout=60).report()


def test_an_owner_s_death_ends_its_procs_and_actors_twenty_times(spawn_procs, shared_procs):
    def own():
        borrowed = shared_procs.slice(a=0, b=0).spawn("borrowed", Probe)
        return (
            os.getpid(),
            ask(this_host().spawn_procs(), os.getpid)[0],
            borrowed,
            borrowed.run.call_one(int).get(),
        )

    for _ in range(20):
        ((owner, child, borrowed, _),) = ask(spawn_procs(), own)
        os.kill(owner, signal.SIGKILL)
        wait_until_gone(child)
    with pytest.raises(SupervisionError, match="owner has gone"):
        borrowed.run.call_one(int).get(60)
    assert ask(shared_procs, int) == [0] * 4


CLIENT = """
    import os, signal, subprocess, sys
    from viceroy import config
    from viceroy.actor import Actor, endpoint, this_host
    config._DEFAULTS["process_exit_timeout"] = config._Duration("3s")  # The frozen proc takes all of it.
    class Parent(Actor):
        @endpoint
        def start(self):
            subprocess.Popen(["sleep", "600"])
            return os.getpid()
        @endpoint
        def hang(self): signal.pause()
        def __cleanup__(self, error): print("cleaned up")
    mesh = this_host().spawn_procs({"n": 2}).spawn("parent", Parent)
    frozen, _ = mesh.start.call().get().values()
    os.kill(frozen, signal.SIGSTOP)
    if os.fork() == 0:  # Keeps copies of the client's sockets open.
        os.closerange(1, 3)
        os._exit(len(sys.stdin.read()))
    pending = mesh.slice(n=0).hang.call()
    print(*this_host().agent_pids().get(), flush=True)
    pending.get()
    """


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_nothing_outlives_the_client(start, ending):
    client = start(CLIENT)
    client.stdout.readline()
    (os.killpg if ending == signal.SIGINT else os.kill)(client.pid, ending)
    # Every process that the client started holds this pipe open.
    assert client.stdout.read() == ("cleaned up\n" if ending == signal.SIGINT else "")
    assert client.wait(60) == -ending


def test_the_agent_s_death_ends_its_procs_and_every_wait(start):
    client = start(CLIENT)
    os.kill(int(client.stdout.readline()), signal.SIGKILL)
    assert "host agent was lost" in client.communicate(timeout=60)[1]
    assert client.returncode != 0


def test_a_forked_child_is_a_client_of_its_own(run):
    result = run(
        """
        import multiprocessing, os
        from viceroy.actor import Actor, endpoint, shutdown_context, this_host
        class Pid(Actor):
            @endpoint
            def get(self): return os.getpid()
        procs = this_host().spawn_procs()
        mesh = procs.spawn("pid", Pid)
        inherited = mesh.get.call_one()
        pid = mesh.get.call_one().get()
        def child():
            print(type(inherited.exception()).__name__, procs.spawn("again", Pid).get.call_one().get() == pid)
            print(mesh.get.call_one().get() == pid)
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        print(mesh.get.call_one().get() == pid)
        shutdown_context().get()
        print(os.path.exists(f"/proc/{pid}"))
        this_host()
        """,
        status=1,
    )
    assert result.stdout.split() == ["RuntimeError", "True", "True", "True", "False"]
    assert "has been shut down" in result.stderr


@pytest.mark.heavy
def test_1024_procs_start_answer_and_end_normally(spawn_procs, tmp_path):
    def sign_on():
        atexit.register(os.mkdir, f"{folder}/{os.getpid()}")
        return os.getpid()

    folder, procs = str(tmp_path), spawn_procs({"n": 1024})
    pids = ask(procs, sign_on)
    assert len(set(pids)) == 1024
    procs.stop().get(180)
    assert len(os.listdir(folder)) == 1024
    assert not any(os.path.exists(f"/proc/{pid}") for pid in pids)


@pytest.mark.heavy
def test_torch_is_preloaded_for_a_program_that_uses_it(run):
    result = run(
        """
        import sys, time, torch
        from viceroy.actor import Actor, endpoint, this_host
        class Look(Actor):
            @endpoint
            def loaded(self): return "torch._dynamo" in sys.modules
        def look():
            procs = this_host().spawn_procs()
            loaded = procs.spawn("look", Look).loaded.call_one().get()
            procs.kill().get()
            return loaded
        print(look())
        while not look():
            time.sleep(0.2)
        """
    )
    assert result.stdout == "False\n"


def test_a_client_of_plain_actors_loads_neither_asyncio_nor_torch(run):
    result = run(
        """
        import sys
        from viceroy.actor import Actor, endpoint, this_host

        class Echo(Actor):
            @endpoint
            def echo(self, value):
                return value

        procs = this_host().spawn_procs({"n": 1})
        echo = procs.spawn("echo", Echo).echo
        assert all(echo.call_one(n).get() == n for n in range(2000))
        procs.stop().get()
        print({"asyncio", "torch"} & sys.modules.keys())
        """
    )
    assert result.stdout == "set()\n", result.stderr


def test_a_client_under_nohup_that_ends_at_once_does_end(run):
    result = run(
        """
        import os, signal
        from viceroy.actor import _client, this_proc

        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        start = _client.start_agent

        def start_slowly(*arguments):
            pid, link = start(*arguments)
            os.kill(pid, signal.SIGSTOP)  # Until the client, as it ends, lets it go on.
            return pid, link

        _client.start_agent = start_slowly
        this_proc()
        """
    )
    assert (result.returncode, result.stderr) == (0, "")


def test_when_no_thread_can_start_a_spawn_fails_and_cleanup_still_runs(run):
    """As at a limit on threads, and always in the exit handlers of Python 3.12."""
    result = run(
        """
        import threading
        from viceroy import actor

        class Tidy(actor.Actor):
            @actor.endpoint
            def ping(self): pass

            def __cleanup__(self, error):
                print("cleaned")

        def refuse(thread):
            raise RuntimeError("can't start new thread")

        heard = threading.Event()
        actor.unhandled_fault_hook = lambda failure: heard.set()
        first = actor.this_proc().spawn("first", Tidy)
        first.ping.call_one().get(30)
        threading.Thread.start = refuse
        second = actor.this_proc().spawn("second", Tidy)
        print("can't start new thread" in str(second.ping.call_one().exception(30)), heard.wait(30))
        """
    )
    assert (result.stdout, result.stderr) == ("True True\ncleaned\n", "")
