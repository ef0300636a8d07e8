import os
import sys

import pytest

pytestmark = pytest.mark.slow

PROGRAM = """
class Worker(Actor):
    @endpoint
    KIND def work(self, fail):
        value = 10 * context().actor_instance.rank.rank
        breakpoint()
        value += 1
        PAUSE
        value += 1
        if fail:
            raise KeyError(value)
        return value

def await_sessions(count):
    debug_controller().wait_pending_session.call_one().get()
    while len(found := debug_controller().list.call_one(print_output=False).get()) != count:
        threading.Event().wait(0.01)
    print(*(f"{each.actor_name} {each.rank} {each.function}" for each in found), sep=",")

import viceroy.actor
viceroy.actor.unhandled_fault_hook = lambda failure: None
hosts = attach_to_workers(ca="trust_all_connections", workers=sys.argv[1:]) if sys.argv[1:] else this_host()
mesh = hosts.spawn_procs({"gpus": 2}).spawn("worker", Worker)
"""
SYNC = PROGRAM.replace("KIND ", "").replace("PAUSE", "pass")
ASYNC = PROGRAM.replace("KIND", "async").replace("PAUSE", "await asyncio.sleep(0.001)")


def test_ranks_on_two_hosts_are_listed_stepped_changed_and_let_go(program, workers, viceroy, tmp_path):
    text = "call = mesh.work.call(False)\nawait_sessions(4)\nprint(list(call.get().values()))\ninput()"
    main = program(SYNC + text, *workers)
    assert main.stdout.readline() == ",".join(f"worker {rank} Worker.work" for rank in range(4)) + "\n"
    assert f"Run `viceroy debug {tmp_path / 'seen'}`" in main.stderr.readline()
    commands = """
        attach worker 3
        next
        p f"now {value}"
        !value = 100
        detach
        cast worker ranks(hosts=0:2, gpus=0) p value
        cast worker ranks(1:4:2) p -value
        cast worker ranks(0,1) break 12
        cast worker ranks(racks=1) p 1
        cast worker ranks(x) p 1
        attach worker 4
        jump
        continue
        list
        quit
    """
    if sys.version_info >= (3, 13):  # Pdb stops on the breakpoint's own line.
        commands = commands.replace("next", "next\nnext")
    said = viceroy("debug", "seen", input=commands)
    assert "hosts=1,gpus=1" in said
    assert "(Pdb worker[3]) 'now 31'" in said
    assert "worker[0]: 0\nworker[2]: 20\n" in said
    assert "worker[1]: -10\nworker[3]: -100\n" in said
    assert "worker[1]: Breakpoint 1" in said
    for problem in ("no dimension named racks", "'x' is neither", "no such rank", "'jump' is not a command"):
        assert problem in said
    assert "No actor is at a breakpoint" in said
    assert main.stdout.readline() == "[2, 12, 22, 101]\n"


@pytest.mark.parametrize("text", [SYNC, ASYNC], ids=["sync", "async"])
def test_a_session_ends_with_its_call_or_proc_and_an_exception_opens_a_post_mortem(program, start, text):
    text += """
one = mesh.slice(gpus=1)
for fail in (False, False, True):
    call = one.work.call_one(fail)
    await_sessions(1)
    if fail:
        input()
        await_sessions(1)
    print(repr(call.exception().exception) if fail else call.get())
call = one.work.call_one(False)
await_sessions(1)
print(type(call.exception()).__name__)
input()
"""
    main = program(text, VICEROY_INSPECT="", MONARCH_DEBUG_SERVER_PORT=str(30000 + os.getpid() % 30000))
    main.stdout.readline()
    console = start("-u", "-m", "viceroy", *main.stderr.readline().split("`")[1].split()[1:])

    def say(*commands, until):
        print(*commands, sep="\n", file=console.stdin, flush=True)
        said = ""
        while until not in said:
            line = console.stdout.readline()
            assert line, said
            said += line
        return said

    left = "worker[1] has left the debugger"
    assert "-> return value" in say("attach worker 1", "break 15", "continue", "continue", until=left)
    assert main.stdout.readline() == "12\n"
    main.stdout.readline()
    say("attach worker 1", "until 15", until="-> return value")
    while left not in say("next", "p 'sync'", until="sync"):
        pass
    assert main.stdout.readline() == "12\n"
    main.stdout.readline()
    say("attach worker 1", "continue", until=left)
    print(file=main.stdin, flush=True)
    main.stdout.readline()
    said = say("attach worker 1", "p value * 2", "continue", until=left)
    assert "Post-mortem" in said
    assert ") 24\n" in said
    assert main.stdout.readline() == "KeyError(12)\n"
    main.stdout.readline()
    assert "Its proc has ended" in say("attach worker 1", "!import os; os._exit(1)", until=left)
    assert main.stdout.readline() == "SupervisionError\n"
