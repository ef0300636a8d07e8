"""What a worker has set up by the time that it makes its first process group."""

import threading
import types
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

from viceroy import gpu
from viceroy.tensor import _groups


class Proc(threading.local):
    """Each thread stands for a proc, with variables and a GPU of its own."""

    def __init__(self):
        self.environ, self.device = {}, None


def test_nccl_finds_its_variables_when_the_group_is_made(monkeypatch):
    proc, seen, devices = Proc(), {}, [5, 2, 5]
    first_has_a_card = threading.Event()

    def properties(device):
        first_has_a_card.set()
        return types.SimpleNamespace(uuid=f"GPU-{device}")

    monkeypatch.setattr(_groups, "os", proc)
    monkeypatch.setattr(gpu, "my_device", lambda: proc.device)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    monkeypatch.setattr(
        dist, "init_process_group", lambda *_, rank, **__: seen.update({rank: {**proc.environ}})
    )
    workers = [_groups.Groups("engine", rank, len(devices), hosts=1) for rank in range(len(devices))]
    store = workers[0].open_store()

    def join(rank):
        if rank:  # So rank 0 has to wait before it can know that its card is shared.
            assert first_has_a_card.wait(60)
        proc.environ, proc.device = {}, devices[rank]
        workers[rank].join(*store)

    with ThreadPoolExecutor(len(devices)) as threads:
        list(threads.map(join, range(len(devices))))
    found = [(seen[rank]["LOCAL_RANK"], seen[rank].get("NCCL_HOSTID")) for rank in range(len(devices))]
    assert found == [("5", "rank-0"), ("2", None), ("5", "rank-2")]
