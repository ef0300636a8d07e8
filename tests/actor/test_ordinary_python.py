"""Signals, `multiprocessing` and notebooks work with procs as they do without."""

import importlib.util
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_a_data_loader_in_an_actor_has_workers_and_classes_from_the_main_script(run):
    result = run(
        """
        import collections, dataclasses, enum, multiprocessing
        from viceroy.actor import Actor, endpoint, this_host

        Batch = collections.namedtuple("Batch", "total kind")
        OFFSET = 0

        class Kind(enum.Enum):
            SQUARES = 1

        def start_worker(_):
            global OFFSET
            OFFSET = 100

        @dataclasses.dataclass
        class Squares:
            count: int
            def __len__(self): return self.count
            def __getitem__(self, index): return index * index + OFFSET

        class Reader(Actor):
            @endpoint
            def read(self, method):
                import torch

                multiprocessing.set_forkserver_preload(["torch"])
                batches = list(torch.utils.data.DataLoader(
                    Squares(4), 2, num_workers=1, multiprocessing_context=method, timeout=60,
                    worker_init_fn=start_worker,
                    collate_fn=lambda rows: Batch(torch.tensor(rows).sum(), Kind.SQUARES),
                ))
                assert all(type(batch) is Batch and batch.kind is Kind.SQUARES for batch in batches)
                return [int(batch.total) for batch in batches]

        reader = this_host().spawn_procs().spawn("reader", Reader)
        for method in (None, "fork", "spawn", "forkserver"):
            print(reader.read.call_one(method).get(80))
        """
    )
    assert result.stdout == "[201, 213]\n" * 4


def test_each_spmd_script_is_on_the_main_thread_and_the_proc_still_serves(run, tmp_path):
    (tmp_path / "job.py").write_text("""
import concurrent.futures, multiprocessing, os, signal, sys, time

class Seven:
    def __call__(self):
        return self

if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0))
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert type(pool.submit(Seven()).result(60)) is Seven
    assert __file__ == os.path.abspath("job.py")
    print(os.path.relpath(sys.argv[0]), sys.argv[0] == "job.py")
    try:
        open(sys.argv[1], "w").close()
        time.sleep(600)
    finally:
        print("handled")
""")
    result = run(
        """
        import os, signal
        from viceroy.actor import Actor, endpoint, this_host
        from viceroy.spmd import SPMDActor

        class Signaller(Actor):
            @endpoint
            def send(self): os.kill(os.getpid(), signal.SIGUSR1)

        procs = this_host().spawn_procs()
        for name, target in {"script": ["job.py"], "module": ["-m", "job"]}.items():
            running = procs.spawn(name, SPMDActor).main.call_one("localhost", 1, [*target, name])
            while not os.path.exists(name) and not running.wait(0.01):
                pass
            procs.spawn("signaller", Signaller).send.call_one().get(60)
            assert running.get(60)
        procs.stop().get(60)
        """
    )
    assert result.stdout == "job.py True\nhandled\njob.py False\nhandled\n"


@pytest.mark.skipif(not importlib.util.find_spec("ipykernel"), reason="needs ipykernel")
def test_the_death_of_a_proc_ends_the_cell_that_runs_and_never_the_kernel(tmp_path, monkeypatch):
    from jupyter_client.manager import run_kernel

    def error_of(cell):
        reply = kernel.execute_interactive(cell, timeout=30, output_hook=lambda _: None, stop_on_error=False)
        return reply["content"].get("ename")

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    with run_kernel() as kernel:
        setup = """
import asyncio, os, sys, threading, time
from viceroy import actor

class Frail(actor.Actor):
    @actor.endpoint
    def die(self, after=0):
        time.sleep(after)
        os._exit(1)

def frail():
    return actor.this_host().spawn_procs().spawn("frail", Frail)

def hook(failure):
    open("reported", "w").close()
    sys.exit(1)

def settle():
    while any(thread.name == "viceroy-fault" for thread in threading.enumerate()):
        time.sleep(0.01)

actor.unhandled_fault_hook = hook
"""
        assert error_of(setup) is None

        def settle():
            """Waits between cells, where a late interrupt must do no harm."""
            while not (reported := Path("reported")).exists():
                assert kernel.is_alive()
                time.sleep(0.01)
            reported.unlink()
            assert error_of("settle()") in (None, "KeyboardInterrupt")

        for cell, errors in [
            ("frail().die.broadcast(0.2)", {None, "KeyboardInterrupt"}),
            ("frail().die.broadcast(); actor.Channel.open()[1].recv().get()", {"KeyboardInterrupt"}),
            ("frail().die.broadcast(0.1); await actor.Channel.open()[1].recv()", {"CancelledError"}),
            *[("frail().die.call_one().get()", {"SupervisionError", "KeyboardInterrupt"})] * 4,
            *[("await frail().die.call_one()", {"SupervisionError", "CancelledError"})] * 4,
        ]:
            assert error_of(cell) in errors, cell
            settle()
        assert error_of("await frail().initialized") is None
