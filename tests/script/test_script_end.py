"""A script ends even if it frees its DDP model while Gloo is still at work."""

import pytest
from runs import PATIENCE

from viceroy.actor import this_host
from viceroy.spmd import SPMDActor

pytestmark = pytest.mark.slow

# Rank 1 completes the last operation only once rank 0 lets another thread have the GIL, which the
# operation's callback needs too. A real script gets there by chance, when a Gloo worker is slow.
BUSY = """
import sys, threading, time
from pathlib import Path
import torch, torch.distributed as dist
import torch.distributed.nn  # After `init_process_group`, this import would keep the group for ever.

def main():
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    model(torch.ones(2)).backward()
    if dist.get_rank() == 0:
        dist.all_reduce(torch.ones(1), async_op=True).get_future().then(lambda _: (folder / "summed").touch())
        threading.Timer(0.5, (folder / "go").touch).start()
    else:
        while not (folder / "go").exists():
            time.sleep(0.01)
        dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()

folder = Path(sys.argv[1])
main()
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "busy.py").write_text(BUSY)
    return [str(tmp_path / "busy.py"), str(tmp_path)]


@pytest.mark.parametrize(
    "flags", [("--nproc-per-node", 2), ("--replicas", 1, "--procs-per-replica", 2)], ids=["group", "replicas"]
)
def test_under_viceroy_run(train, script, tmp_path, flags):
    run = train(*flags, script=script)
    run.finish()
    assert not run.all("failure")
    assert (tmp_path / "summed").exists()


def test_in_an_spmd_actor_that_has_not_imported_torch(script, tmp_path):
    procs = this_host().spawn_procs({"gpus": 2})
    try:
        ranks = procs.spawn("spmd", SPMDActor)
        _, port = ranks.slice(gpus=0).get_host_port.call_one(None).get()
        ranks.main.call("127.0.0.1", port, script).get(timeout=PATIENCE)
    finally:
        procs.stop().get()
    assert (tmp_path / "summed").exists()
