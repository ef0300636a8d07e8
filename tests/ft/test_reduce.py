"""A job whose all-reduce goes through Gloo or NCCL, with a peer lost inside the library's own calls."""

import os
import signal
import sys
import threading

import cloudpickle
import pytest
import torch
from loops import lighthouse_and_seats, loop, loss_of, make, plain_loop, wait_for
from runs import needs_gpu

from viceroy import ft

cloudpickle.register_pickle_by_value(sys.modules[__name__])
STEPS = 6


def member(seat, reduce, device, sabotage, folder):
    """`sabotage` is a signal, and the call of the library before which this process gets it."""
    from viceroy.ft._collective import backend as courier

    os.environ.update(NCCL_HOSTID=f"replica-{seat.replica}", NCCL_SOCKET_IFNAME="lo")
    calls, connect = [], courier._Group._connect

    def note(call):
        calls.append(call)
        if sabotage and sabotage[1:] == (call, calls.count(call)):
            (folder / "pid").write_text(str(os.getpid()))
            os.kill(os.getpid(), sabotage[0])

    class Watched:
        def __init__(self, backend):
            self.backend = backend

        def __getattr__(self, name):
            note(name)
            return getattr(self.backend, name)

    def watched_connect(group):
        note("connect")
        connect(group)
        group._backend = Watched(group._backend)

    courier._Group._connect = watched_connect
    model, optimizer, schedule = make()
    model.to(device).register_forward_pre_hook(lambda _, inputs: inputs[0].to(device))
    model.register_forward_hook(lambda _, inputs, output: output.cpu())
    options = {"steps": STEPS, "global_batch": 12, "micro_batch": 2, "state": {"schedule": schedule}}
    with ft.Job(model, optimizer, seat=seat, reduce=reduce, **options) as job:
        for step in job.steps():
            for batch in step:
                batch.backward(loss_of(model, batch.samples), sum(1 + s % 3 for s in batch.samples))
            optimizer.step()
            schedule.step()
    stuck = [thread for thread in threading.enumerate() if thread.name.startswith("viceroy-collective")]
    return model.cpu().state_dict(), calls, len(stuck)


@pytest.mark.parametrize(
    ("reduce", "device"),
    [
        ("gloo", "cpu"),
        pytest.param("nccl", "cuda", marks=needs_gpu),
        pytest.param("gloo", "cuda", marks=needs_gpu),
    ],
)
@pytest.mark.parametrize(
    "sabotage",
    [(signal.SIGKILL, "allreduce", 3), (signal.SIGSTOP, "allreduce", 3), (signal.SIGKILL, "connect", 1)],
    ids=["killed", "frozen", "killed-while-meeting"],
)
def test_survivors_abort_and_rebuild(start, tmp_path, reduce, device, sabotage):
    lighthouse, seats = lighthouse_and_seats(3, absence_timeout=2, start_grace=60)
    futures = [start(member, s, reduce, device, s.replica == 0 and sabotage, tmp_path) for s in seats]
    (first, calls, stuck), (second, _, also_stuck) = (future.get(100) for future in futures[1:])
    assert (tmp_path / "pid").exists()
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    torch.testing.assert_close(first, plain_loop(STEPS)[0], atol=1e-5, rtol=0)
    assert calls.count("allreduce") >= STEPS
    assert calls.count("connect") < STEPS
    # A survivor may hear of a death before it goes to the first meeting, or be left there until a timeout.
    if sabotage[1] == "allreduce":
        assert calls.count("connect") >= 2
        assert stuck == also_stuck == 0
    assert wait_for(lighthouse, "left", [])


@pytest.mark.parametrize("options", [{"exact": True}, {"diloco": ft.DiLoCo(4, fragments=2, delay=1)}])
def test_gloo_gives_two_replicas_the_same_bits_as_our_all_reduce(start, options):
    results = []
    for reduce in ("viceroy", "gloo"):
        _lighthouse, seats = lighthouse_and_seats(2, min_replicas=2, absence_timeout=10)
        futures = [start(loop, seat, {"steps": 8, "reduce": reduce, **options}) for seat in seats]
        results.append([future.get(100)[0] for future in futures])
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"reduce": "mpi"}, "not 'mpi'"),
        ({"reduce": "nccl"}, "needs a model on a GPU"),
        ({"reduce": "gloo", "diloco": ft.DiLoCo(2, quantise=True)}, "cannot add up quantised"),
    ],
)
def test_what_cannot_work_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        ft.Job(*make()[:2], steps=2, global_batch=2, micro_batch=1, **options)
