import pickle

import pytest
from monarch.actor import Actor, endpoint
from monarch.rdma import RDMAAction, RDMABuffer, get_rdma_backend, is_ibverbs_available

pytestmark = pytest.mark.filterwarnings("ignore::monarch.rdma.RDMATcpFallbackWarning")


class Holder(Actor):
    @endpoint
    def export(self, data):
        self.memory = bytearray(data)
        return RDMABuffer(memoryview(self.memory))

    @endpoint
    def held(self):
        return bytes(self.memory)


@pytest.fixture
def holder(spawn_procs):
    return spawn_procs().spawn("holder", Holder)


def test_a_buffer_is_read_written_and_dropped(holder):
    buffer = pickle.loads(pickle.dumps(holder.export.call_one(b"abcd").get()))
    assert (buffer.size(), buffer.backend) == (4, get_rdma_backend())
    assert isinstance(buffer.owner, str)
    assert get_rdma_backend() == ("ibverbs" if is_ibverbs_available() else "tcp")
    assert buffer.write_from(memoryview(bytearray(b"XY"))).get() is None
    assert buffer.read_into(memoryview(longer := bytearray(b"......"))).get() is None
    assert (longer, holder.held.call_one().get()) == (b"XYcd..", b"XYcd")
    assert buffer.drop().get() is None
    assert buffer.read_into(memoryview(longer), timeout=5).exception() is not None


@pytest.mark.monarch_differs("it names the RDMA manager of the actor's proc")
def test_a_buffer_names_the_actor_that_made_it(holder):
    buffer = pickle.loads(pickle.dumps(holder.export.call_one(b"abcd").get()))
    assert "holder" in buffer.owner


def test_a_batch_may_be_repeated(holder):
    first, second = (holder.export.call_one(data).get() for data in (b"one", b"two"))
    source, target = bytearray(b"new"), bytearray(3)
    action = RDMAAction().read_remote(memoryview(target), first).write_remote(second, memoryview(source))
    for source[:] in (b"uno", b"dos"):
        assert action.submit().get() is None
        assert (target, holder.held.call_one().get()) == (b"one", source)
    assert RDMAAction().submit().get() is None


def test_wrong_sizes_are_refused(holder):
    buffer, short, long = (
        holder.export.call_one(b"abcd").get(),
        memoryview(bytearray(3)),
        memoryview(bytearray(5)),
    )
    for error, mistake in [
        (ValueError, lambda: buffer.read_into(short).get()),
        (ValueError, lambda: buffer.write_from(long).get()),
        (ValueError, lambda: RDMAAction().read_remote(short, buffer)),
        (ValueError, lambda: RDMAAction().write_remote(buffer, long)),
        (ValueError, lambda: RDMABuffer(short[:0])),
        (ValueError, lambda: RDMABuffer(long[::2])),
        (OverflowError, lambda: buffer.read_into(long, timeout=-1).get()),
    ]:
        with pytest.raises(error):
            mistake()
