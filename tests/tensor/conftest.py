import cloudpickle
import pytest

from viceroy.actor import this_host

# The examples' own list, so that all share one fork server.
PRELOAD = ["viceroy.tensor", "torch._dynamo", "torch.distributed.tensor"]


@pytest.fixture(autouse=True, scope="module")
def _send_by_value(request):
    """Procs cannot import test modules."""
    cloudpickle.register_pickle_by_value(request.module)


@pytest.fixture(scope="session")
def procs():
    """Two by two procs that all tests share, and none may kill."""
    procs = this_host().spawn_procs({"a": 2, "b": 2}, preload=PRELOAD)
    yield procs
    procs.stop().get(60)


@pytest.fixture
def active(procs):
    with procs.activate():
        yield procs


@pytest.fixture
def spawn_procs(faults):
    spawned = []

    def spawn(per_host):
        spawned.append(this_host().spawn_procs(per_host, preload=PRELOAD))
        return spawned[-1]

    yield spawn
    for procs in spawned:
        procs.kill().get(60)
