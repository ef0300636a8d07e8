"""What `viceroy.rdma` does whatever the transport."""

import array
import asyncio
import gc
import pickle
import sys
import threading
import weakref

import cloudpickle
import numpy
import pytest
import torch
from suites import python

from viceroy import configured, rdma
from viceroy.actor import Actor, endpoint, this_host
from viceroy.rdma import RDMAAction, RDMABuffer, RDMAError, RDMAStateDict

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def trained(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.BatchNorm1d(5)).bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01 * seed)
    model(torch.randn(4, 3).bfloat16()).square().sum().backward()
    optimizer.step()
    return {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "more": (torch.empty(0, 2), "x"),
    }


class Trainer(Actor):
    @endpoint
    async def export(self):
        self.state = trained(1)
        return RDMAStateDict(self.state)

    @endpoint
    async def weight(self):
        return self.state["model"]["0.weight"]


def test_a_state_dict_is_one_handle():
    procs = this_host().spawn_procs(preload=["torch"])
    trainer = procs.spawn("trainer", Trainer)
    handle, expected, other = trainer.export.call_one().get(), trained(1), trained(2)
    fresh = handle.read().get()
    assert fresh["more"][1] == "x"
    assert fresh["optimizer"]["param_groups"] == expected["optimizer"]["param_groups"]
    assert fresh["model"]._metadata == expected["model"]._metadata
    handle.read_into(other).get()
    for state in (fresh, other):
        torch.testing.assert_close(state["model"], expected["model"], rtol=0, atol=0)
        torch.testing.assert_close(
            state["optimizer"]["state"], expected["optimizer"]["state"], rtol=0, atol=0
        )
    handle.write_from(trained(3)).get()
    assert torch.equal(trainer.weight.call_one().get(), trained(3)["model"]["0.weight"])
    assert handle.buffers()["model.0.weight"].size() == 30
    assert "trainer" in handle.buffers()["model.0.weight"].owner

    other["model"]["0.weight"] = other["model"]["0.weight"].half()
    with pytest.raises(ValueError, match=r"model.0.weight: it is float16\[5, 3\] here, but bfloat16"):
        handle.read_into(other)
    del other["model"]["0.bias"]
    with pytest.raises(ValueError, match=r"only one side has tensors at model.0.bias"):
        handle.write_from(other)
    trainer.stop().get()
    with pytest.raises(RDMAError, match="owner has ended"):
        handle.read().get()
    handle.drop().get()
    procs.stop().get()


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.arange(24.0).view(2, 3, 4)[1],
        lambda: torch.tensor(7, dtype=torch.bfloat16),
        lambda: torch.nn.Parameter(torch.ones(2, 2)),
        lambda: numpy.arange(6).reshape(2, 3),
        lambda: memoryview(array.array("i", range(5)))[1:],
    ],
)
def test_any_contiguous_memory_will_do(make):
    data, target = make(), make()
    buffer = pickle.loads(pickle.dumps(RDMABuffer(data)))
    assert buffer.size() == data.nbytes
    RDMABuffer(target).write_from(bytes(data.nbytes)).get()
    assert target.tolist() != data.tolist()
    assert buffer.read_into(target).get() is None
    assert target.tolist() == data.tolist()
    buffer.drop().get()


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: torch.ones(2, 3).T, "contiguous"),
        (lambda: memoryview(bytes(8))[::2], "contiguous"),
        (lambda: torch.ones(2).to_sparse(), "contiguous"),
        (lambda: torch.ones(0), "size zero"),
        (lambda: torch.ones(2, device="meta"), "not on meta"),
        (lambda: torch.ones(2, dtype=torch.cfloat).conj(), "conjugate"),
        (lambda: numpy.array([None]), "Python objects"),
        (freed, "freed"),
        (lambda: [1], "not list"),
    ],
)
def test_other_memory_is_refused(make, words):
    with pytest.raises((ValueError, TypeError), match=words):
        RDMABuffer(make())


def test_mistakes_are_reported_at_once():
    buffer, constant, action = RDMABuffer(bytearray(16)), RDMABuffer(b"12345678"), RDMAAction()
    for error, words, mistake in [
        (ValueError, "destination has 15", lambda: buffer.read_into(bytearray(15))),
        (ValueError, "do not fit", lambda: buffer.write_from(bytes(17))),
        (ValueError, "do not fit", lambda: action.write_remote(buffer, bytes(1), offset=-1)),
        (ValueError, "read-only", lambda: action.read_remote(bytes(16), buffer)),
        (ValueError, "read-only", lambda: constant.write_from(b"1")),
        (ValueError, "multiple of 8", lambda: buffer.fetch_add(1, offset=4)),
        (ValueError, "takes 8 bytes", lambda: action.fetch_add(buffer, bytearray(4), 1)),
        (OverflowError, "64 bits", lambda: buffer.compare_and_swap(0, 1 << 64)),
        (OverflowError, "negative", lambda: buffer.read_into(bytearray(16), timeout=-1)),
        (TypeError, "remote side", lambda: action.read_remote(buffer, bytearray(16))),
    ]:
        with pytest.raises(error, match=words):
            mistake()
    assert action.submit().get() is None
    for setting in ({"rdma_transport": "carrier pigeon"}, {"rdma_bulk": "rot13"}):
        with configured(**setting), pytest.raises(ValueError, match="must be"):
            RDMABuffer(bytearray(1))


def test_an_owner_refuses_to_have_read_only_memory_written():
    data = bytes(8)
    buffer = RDMABuffer(data)
    buffer._writable = True  # As a damaged handle might say.
    for transfer in (buffer.write_from(b"1"), buffer.fetch_add(1)):
        assert "does not allow" in str(transfer.exception())
    assert not any(data)


def test_without_a_backend_there_are_no_buffers():
    assert RDMABuffer(bytearray(1)).backend == rdma.get_rdma_backend() != "none"
    with configured(rdma_allow_tcp_fallback=False, rdma_disable_ibverbs=True):
        assert rdma.get_rdma_backend() == "none"
        with pytest.raises(RuntimeError, match="no RDMA backend"):
            RDMABuffer(bytearray(1))


def test_transfers_can_be_awaited_and_run_from_many_threads():
    counter, large = RDMABuffer(bytearray(8)), RDMABuffer(bytes(20 << 20))

    async def add():
        await large.read_into(bytearray(large.size()))
        seen.extend(await asyncio.gather(*(counter.fetch_add(1) for _ in range(200))))

    seen, threads = [], [threading.Thread(target=asyncio.run, args=[add()]) for _ in range(4)]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, threads))
    assert sorted(seen) == list(range(800))


def released(memory):
    event = threading.Event()
    weakref.finalize(memory, event.set)
    return event


def test_memory_is_kept_as_long_as_it_is_needed_and_no_longer():
    source, target = numpy.ones(30 << 20, "u1"), numpy.empty(30 << 20, "u1")
    events = released(source), released(target)
    handle = pickle.dumps(RDMABuffer(source))
    pickle.loads(handle).read_into(target)
    del source, target
    gc.collect()
    assert events[1].wait(20)
    assert not events[0].is_set()
    pickle.loads(handle).drop().get()
    assert events[0].wait(20)


def test_forgotten_buffers_leave_nothing_behind():
    events, target, before = [], bytearray(1 << 20), rdma.registrations()
    for _ in range(2000):
        events.append(released(data := numpy.zeros(1 << 20, "u1")))
        RDMABuffer(data).read_into(target).get()
    del data
    assert all(event.wait(20) for event in events)
    RDMABuffer(b"last").drop().get()
    assert rdma.registrations() <= before


def test_it_needs_no_torch_works_as_monarch_and_starts_afresh_in_a_fork(tmp_path):
    (script := tmp_path / "script.py").write_text("""
import os, pickle, sys
from monarch.rdma import RDMABuffer, get_rdma_backend, is_ibverbs_available
data = bytearray(b"parent")
handle = pickle.dumps(RDMABuffer(memoryview(data)))
pickle.loads(handle).read_into(bytearray(6)).get()
if os.fork() == 0:
    pickle.loads(handle).write_from(b"child!").get()
    sys.exit(0)
assert os.wait()[1] == 0 and data == b"child!" and "torch" not in sys.modules
assert get_rdma_backend() == ("ibverbs" if is_ibverbs_available() else "tcp")
""")
    python("-m", "viceroy", "run", "--as-monarch", script)
