"""Errors on workers, dead procs, and the bounds on memory and on running ahead."""

import gc
import os
import signal
import threading

import pytest
import torch

from viceroy.actor import Actor, Channel, SupervisionError, endpoint, replace
from viceroy.tensor import RemoteException, fetch_shard, inspect, remote, replayed, shard
from viceroy.tensor._engine import BATCH, WINDOW

pytestmark = pytest.mark.slow


def fails_on_last_rank(procs):
    return torch.ones(3, 2).index_select(0, procs.rank_tensor(())[None])  # The line of the error.


def test_an_error_taints_only_what_depends_on_it(active):
    bad, good, base = fails_on_last_rank(active), torch.ones(2), torch.zeros(2, 2)
    earlier, other_row = base + 1, base[1]
    base[:1].add_(bad)
    for tainted in (bad, (bad * 2).sum(), base, other_row, remote(lambda x: x + 1, propagate=torch.neg)(bad)):
        with pytest.raises(RemoteException) as caught:
            inspect(tainted)
        assert (type(caught.value.exception), caught.value.rank) == (IndexError, 3)
    assert "# The line of the error." in caught.value.controller_traceback
    assert "IndexError" in caught.value.worker_traceback
    assert caught.value.controller_traceback in str(caught.value)
    assert caught.value.worker_traceback in str(caught.value)
    assert (inspect(good + 1).tolist(), inspect(earlier).sum().item()) == ([2, 2], 4)


def test_a_remote_function_shows_its_own_frames(active):
    @remote(propagate=lambda: torch.ones(1))
    def broken():
        raise SystemExit("on purpose")

    with pytest.raises(RemoteException, match=r"(?s)inspect\(broken\(\)\).*in broken.*on purpose"):
        inspect(broken())


def test_nobody_hangs_in_a_collective_or_acts_on_its_result(active, tmp_path):
    bad = fails_on_last_rank(active)[0]
    summed = bad.reduce(())
    remote(lambda x: (tmp_path / "saved").touch(), propagate="inspect")(summed)
    for tainted in (
        summed,
        bad.reduce("a", "stack"),
        bad.reduce("b", scatter=True),
        bad.slice_mesh(a=1).to_mesh(active.slice(a=0)),
        summed.slice_mesh(a=0, b=0).to_mesh(active.slice(a=0, b=1)),
    ):
        with pytest.raises(RemoteException, match="index out of range"):
            inspect(tainted)
    assert inspect(torch.ones(1).reduce(())).item() == 4
    assert not (tmp_path / "saved").exists()


def test_nobody_hangs_in_a_sharded_operator(active):
    table = shard(torch.ones(3, 4))

    def total(indices):
        rows = torch.nn.functional.embedding(shard(torch.tensor(indices), a=0), table)
        return rows.softmax(0).sum()  # The softmax gathers the rows.

    assert inspect(total([0, 1, 2, 0])).item() == 4
    with pytest.raises(RemoteException, match="index out of range"):
        inspect(total([0, 1, 2, 7]))
    assert inspect(total([0, 0, 0, 0])).item() == 4


class Bystander(Actor):
    @endpoint
    def pid(self):
        return os.getpid()


@remote(propagate=lambda x, port: x.clone())
def last_rank_stalls(x, port):
    if int(x) == 2:
        port.send(os.getpid())
        threading.Event().wait(200)
    return x.clone()


def test_a_killed_proc_fails_fetches_and_can_be_replaced(spawn_procs, faults):
    procs = spawn_procs({"n": 3})
    port, receiver = Channel.open()
    for _ in range(2):
        with procs.activate():
            rank = procs.rank_tensor("n")
            assert inspect(rank.reduce("n")).item() == 3
            assert inspect(shard(torch.ones(6), n=0).sum()).item() == 6
            stuck = last_rank_stalls(rank, port).reduce("n")
            pending = fetch_shard(stuck)
            os.kill(receiver.recv().get(120), signal.SIGKILL)
            with pytest.raises(SupervisionError, match=r"signal 9|SIGKILL"):
                pending.get(60)
        failure = faults.get(timeout=60)
        assert (failure.ranks, failure.signal) == ([2], signal.SIGKILL)
        with pytest.raises(SupervisionError):
            procs.activate()
        assert replace(procs).get(120) == [2]
        with pytest.raises(SupervisionError, match="has stopped"):
            rank + 1
    assert inspect(procs.rank_tensor("n").reduce("n")).item() == 3
    assert faults.empty()


def test_replacing_an_actors_rank_is_enough(spawn_procs, faults):
    procs = spawn_procs({"n": 2})
    actors, rank = procs.spawn("bystander", Bystander), procs.rank_tensor("n")
    assert inspect(rank.reduce("n")).item() == 1
    os.kill(actors.pid.call().get().item(n=0), signal.SIGKILL)
    assert {faults.get(timeout=60).mesh_name for _ in range(2)} == {"bystander", "tensor_engine"}
    assert replace(actors).get(120) == [0]
    assert inspect(procs.rank_tensor("n").reduce("n")).item() == 1


def census(tensor):
    """How many values and failures each worker holds."""
    gc.collect()
    question = lambda executor: len(executor.values) + len(executor.failures)  # noqa: E731
    return tensor._ref.place.ask(question).get(120).values()


@remote
def resident_bytes():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize("wrap", [lambda step: step, replayed], ids=["ordinary", "replayed"])
def test_memory_is_flat_over_ten_thousand_steps(spawn_procs, wrap):
    step = wrap(lambda x: x.flip(0) + 1)
    with spawn_procs({"n": 1}).activate():
        x = torch.zeros(1 << 13)
        for _ in range(100):
            x = step(x)
        values, memory = census(x), resident_bytes.call_one().get()
        for _ in range(10_000):
            x = step(x)
        assert (census(x), x[0].item()) == (values, 10_100)
        assert resident_bytes.call_one().get() - memory < 32 << 20  # One tensor from each step is 312 MiB.


def test_the_controller_runs_ahead_by_a_bounded_amount(spawn_procs):
    @remote(propagate="inspect")
    def wait_to_be_told(port):
        mine, receiver = Channel.open()
        port.send(mine)
        receiver.recv().get(200)

    port, receiver = Channel.open()
    with spawn_procs({"n": 1}).activate():
        x = torch.zeros(1)
        wait_to_be_told(port)
    release, engine = receiver.recv().get(120), x._ref.place.outbox.engine
    issued, blocked = [0], threading.Event()
    oldest = engine._unfinished[-1][0]
    wait = oldest.wait
    oldest.wait = lambda timeout=None: (timeout is None and blocked.set(), wait(timeout))[1]

    def run_ahead():
        for issued[0] in range(1, 2 * WINDOW + 1):
            x.add_(1)

    (thread := threading.Thread(target=run_ahead, daemon=True)).start()
    assert blocked.wait(120)
    assert BATCH < issued[0] <= WINDOW + 2 * BATCH
    release.send(None)
    thread.join(120)
    assert x.item() == 2 * WINDOW
