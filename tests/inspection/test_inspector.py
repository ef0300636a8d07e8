"""A program is looked at from outside. What a loaded machine may answer late is asked for again."""

import json
import os
import signal
import time

import pytest

from viceroy.inspection import Inspector, Unavailable

pytestmark = pytest.mark.slow

STUCK = """
class Worker(Actor):
    @endpoint
    def work(self, port):
        rank = current_rank().rank
        print(f"rank {rank} says \\x1b[2Jhello")
        port.send(rank)
        if rank == 2:
            self.spin()
        threading.Event().wait()

    def spin(self):
        while not os.path.exists("hold"):
            threading.Event().wait(0.01)
        while True:
            ctypes.PyDLL(None).pause()

hosts = attach_to_workers(ca="trust_all_connections", workers=sys.argv[1:])
mesh = hosts.spawn_procs({"gpus": 2}, name="crew").spawn("worker", Worker)
port, arrivals = Channel.open()
for _ in range(3):
    mesh.work.broadcast(port)
for _ in range(4):
    arrivals.recv().get()
print("ready")
input()
"""


def until(look, seconds=120):
    deadline = time.monotonic() + seconds
    while True:
        try:
            return look()
        except (AssertionError, Unavailable):
            if time.monotonic() > deadline:
                raise


def test_the_tree_logs_and_stacks_of_two_hosts_show_the_odd_rank(program, workers, viceroy, tmp_path):
    assert program(STUCK, *workers).stdout.readline() == "ready\n"
    inspector = Inspector(tmp_path / "seen")

    def busy_workers():
        nodes = {node["id"]: node for node in inspector.tree()}
        actors = [node for node in nodes.values() if node["name"] == "worker"]
        assert [(a["rank"], a["call"], a["queue"]) for a in actors] == [(r, "work", 2) for r in range(4)]
        procs = [nodes[actor["parent"]] for actor in actors]
        assert [proc["parent"] for proc in procs] == [address for address in workers for _ in range(2)]
        assert all(proc["memory"] > 1 << 20 for proc in procs)
        return procs

    procs = until(busy_workers)

    def logged():
        assert [line["line"] for line in inspector.logs(rank=3)] == ["rank 3 says \x1b[2Jhello"]

    until(logged)
    assert viceroy("logs", "seen", "--rank", 3).endswith(" crew[3] rank 3 says \\x1b[2Jhello\n")
    (tmp_path / "hold").touch()

    def held():
        odd, *others = inspector.stacks("crew")
        assert [odd["procs"], *(len(group["procs"]) for group in others)] == [["crew[2]"], 3]
        assert "holds the GIL" in odd["stack"]
        assert odd["stack"].endswith("in spin\n    ctypes.PyDLL(None).pause()")
        assert "threading.Event().wait()" in others[0]["stack"]

    until(held)
    os.kill(procs[0]["pid"], signal.SIGSTOP)

    def in_the_terminal():
        said = viceroy("stack", "seen", "--name", "crew")
        assert "1 proc: crew[0]\n  It is stopped by a signal." in said
        assert "2 procs: crew[1,3]" in said
        rows = [line.split() for line in viceroy("status", "seen").splitlines()]
        assert [row[1] for row in rows if row and row[0].startswith("crew")] == [
            *("frozen", "running", "not", "running")
        ]

    until(in_the_terminal)
    assert len(json.loads(until(lambda: viceroy("status", "seen", "--json")))["tree"]) > 8


PRINTER = """
class Printer(Actor):
    @endpoint
    def say(self, text, count=1):
        for number in range(count):
            print(current_rank().rank, number, text)

    @endpoint
    def crash(self):
        ctypes.string_at(0)

hosts = attach_to_workers(ca="trust_all_connections", workers=sys.argv[1:]) if sys.argv[1:] else this_host()
mesh = hosts.spawn_procs({"gpus": 2}).spawn("printer", Printer)
"""


@pytest.mark.parametrize("writable", [True, False])
def test_a_rank_is_followed_until_the_program_ends(program, start, tmp_path, writable):
    if not writable:
        (tmp_path / "seen").mkdir()
        (tmp_path / "seen/logs").touch()
    main = program(PRINTER + "for line in sys.stdin:\n    mesh.say.call(line.strip()).get()")
    print("first", file=main.stdin, flush=True)
    main.stdout.readline()
    follower = start("-m", "viceroy", "logs", "seen", "--follow", "--rank", 1)
    assert follower.stdout.readline().endswith("procs[1] 1 0 first\n")
    print("second", file=main.stdin, flush=True)
    assert follower.stdout.readline().endswith("procs[1] 1 0 second\n")
    main.communicate(timeout=60)
    assert follower.communicate(timeout=60) == ("", "")
    assert follower.returncode == 0


def test_logs_keep_their_bound_and_outlive_the_program_with_the_place_of_a_crash(program, tmp_path):
    text = """
import viceroy.actor
viceroy.actor.unhandled_fault_hook = lambda failure: None
mesh.say.call("x" * 10_000, 1500).get()
print(mesh.slice(gpus=1).crash.call_one().exception(), file=sys.stderr)
"""
    out, err = program(PRINTER + text).communicate(timeout=120)
    assert out.count("x") == 2 * 1500 * 10_000
    assert "in crash" in err
    assert 0 < sum(path.stat().st_size for path in (tmp_path / "seen/logs").iterdir()) <= 16 << 20
    inspector = Inspector(tmp_path / "seen")
    assert inspector.logs(rank=1, text="xxx", limit=1)[0]["line"].startswith("1 1499 ")
    assert [line["rank"] for line in inspector.logs(text="in crash")] == [1]
    with pytest.raises(Unavailable, match="No program"):
        inspector.tree()


def test_a_folder_with_no_program_is_named(viceroy, tmp_path):
    for command in ("status", "logs", "stack"):
        for name in ("nowhere", "n" * 300):
            assert str(tmp_path / name) in viceroy(command, name, status=2)


def test_only_its_own_old_logs_are_trimmed(program, tmp_path):
    (logs := tmp_path / "seen/logs").mkdir(parents=True)
    for name in ("slurm-12.log", "node-12.viceroy.log"):
        with (logs / name).open("w") as file:
            file.truncate(300 << 20)
    assert program("this_host().spawn_procs().initialized.get()").wait(120) == 0
    assert [path.name for path in logs.glob("*-12.*")] == ["slurm-12.log"]
