"""Each of these is a whole program, since a client chooses its transport once."""

import socket

import pytest

SERVE = """
    import sys
    from monarch.actor import run_worker_loop_until_shutdown
    run_worker_loop_until_shutdown(ca="trust_all_connections", address=sys.argv[1])
    print("returned")
    """
PRELUDE = """
    import asyncio, os, sys
    from monarch.actor import *
    OPEN = {"ca": "trust_all_connections"}
    class Pid(Actor):
        @endpoint
        def get(self): return os.getpid()
    def count(hosts):
        return len(set(hosts.spawn_procs({"n": 2}).spawn("pid", Pid).get.call().get(60).values()))
    def raised(function):
        try: function()
        except Exception as error: return type(error).__name__
    """


@pytest.fixture
def program(run):
    return lambda text, *arguments: run(
        PRELUDE + text.replace("\n        ", "\n    "), *arguments
    ).stdout.split()


def test_a_worker_adopts_a_bound_socket_and_returns_on_shutdown(start, program):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        worker = start(SERVE, f"tcp://127.0.0.1:fd{listener.fileno()}", pass_fds=[listener.fileno()])
        address = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
    text = """
        port, receiver = Channel.open()
        hosts = attach_to_workers(workers=[receiver.recv()], **OPEN)
        port.send(sys.argv[1])
        print(hosts.initialized.get(60), count(hosts), hosts.is_fake_in_process)
        print(hosts.slice(hosts=0) == hosts.slice(hosts=0), hosts == this_host())
        print(raised(lambda: hosts.slice(hosts=0).shutdown().get()))
        print(raised(lambda: hosts.spawn_procs({"hosts": 1})))
        hosts.shutdown().get(60)
        print(raised(hosts.spawn_procs), raised(lambda: hosts.shutdown().get()))
        """
    assert program(text, address) == (
        ["True", "2", "False", "True", "False", "RuntimeError", "ValueError", "RuntimeError", "RuntimeError"]
    )
    assert worker.communicate(timeout=60)[0] == "returned\n"


def test_a_worker_with_an_id_and_a_public_address(start, program):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        place = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    (name,) = program('\n        print(ProcId(Uid.instance("worker")))')
    start(SERVE, address := f"{name}@{place}@{place}")
    text = """
        print(count(attach_to_workers(workers=sys.argv[1:], **OPEN)))
        """
    assert program(text, address) == ["2"]


def test_a_worker_in_the_background_of_its_client(program, tmp_path):
    text = """
        life = start_worker_loop_forever(address=sys.argv[1], **OPEN)
        print(count(attach_to_workers(workers=sys.argv[1:], **OPEN)), raised(lambda: life.get(0.01)))
        print(raised(lambda: run_worker_loop_forever(address="tcp://*:1", **OPEN)))
        """
    assert program(text, f"ipc://{tmp_path}/w") == ["2", "TimeoutError", "NotImplementedError"]


def test_the_transport_is_chosen_once_and_early(program):
    text = """
        enable_transport("ipc"), enable_transport("ipc")
        print(raised(lambda: enable_transport("tcp")), count(this_host()))
        print(raised(lambda: attach("tcp://127.0.0.1:1")))
        shutdown_context().get(60), shutdown_context().get(60)
        """
    assert program(text) == ["RuntimeError", "2", "RuntimeError"]
