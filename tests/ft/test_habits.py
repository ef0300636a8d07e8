"""What training scripts commonly do besides the bare loop."""

import copy
import multiprocessing
import os
import signal
import sys

import cloudpickle
import pytest
import torch
import torch.distributed as dist
from loops import BATCH, lighthouse_and_seats, loss_of, make
from torch import nn

from viceroy import ft
from viceroy.actor import SupervisionError

cloudpickle.register_pickle_by_value(sys.modules[__name__])

OVERFLOWING = range(24, 26)  # In the third step.


def scaled_loss(model, scaler, samples):
    loss = scaler.scale(loss_of(model, samples))
    if samples == OVERFLOWING:
        loss.register_hook(lambda gradient: gradient * torch.inf)
    return loss


def scaled_loop(seat, diloco=None, die_at=None, bad_sample=None):
    model, optimizer, _ = make()
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    job = ft.Job(model, optimizer, seat=seat, steps=6, **BATCH, state={"scaler": scaler}, diloco=diloco)
    for step in job.steps():
        for batch in step:
            if step.number == die_at:
                os.kill(os.getpid(), signal.SIGKILL)
            loss = scaled_loss(model, scaler, batch.samples)
            batch.backward(loss * torch.nan if bad_sample in batch.samples else loss)
        scaler.step(optimizer)
        scaler.update()
    return model.state_dict(), scaler.get_scale()


def plain_scaled_loop():
    model, optimizer, _ = make()
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for first in range(0, 72, 12):
        optimizer.zero_grad()
        for sample in range(first, first + 12, 2):
            (scaled_loss(model, scaler, range(sample, sample + 2)) / 6).backward()
        scaler.step(optimizer)
        scaler.update()
    return model.state_dict()


def test_an_overflow_lowers_the_loss_scale_and_is_nobodys_fault(start):
    lighthouse, seats = lighthouse_and_seats(3, start_grace=120)
    futures = [start(scaled_loop, seat) for seat in seats[:2]]
    with pytest.raises(SupervisionError):
        start(scaled_loop, seats[2], None, 4).get(120)
    futures.append(start(scaled_loop, lighthouse.seat(2, 1)))
    expected = plain_scaled_loop()
    for weights, scale in [future.get(120) for future in futures]:
        torch.testing.assert_close(weights, expected, atol=1e-5, rtol=0)
        assert scale == 512
    seen = lighthouse.take_events(0.0)
    assert not [event for event in seen if event.get("kind") == "nan"]
    losses = [loss_of(make()[0], range(sample, sample + 2)).item() for sample in range(0, 12, 2)]
    assert next(e["loss"] for e in seen if e["event"] == "commit") == pytest.approx(sum(losses) / 6, rel=1e-4)


@pytest.mark.parametrize(("diloco", "bad_sample", "scale"), [(None, 50, 256), (ft.LocalSGD(1), None, 512)])
def test_a_scaler_passes_over_a_skipped_step(diloco, bad_sample, scale):
    _lighthouse, (seat,) = lighthouse_and_seats(1)
    weights, final = scaled_loop(seat, diloco, None, bad_sample)
    ft.launcher.jobs[-1].close()
    assert final == scale
    assert all(weight.isfinite().all() for weight in weights.values())


def exact_gradient_in_sixteen_bits():
    model = nn.Linear(1, 1, bias=False).half()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with ft.Job(model, optimizer, steps=1, **BATCH, exact=True) as job:
        for batch in next(job.steps()):
            batch.backward(3 * model.weight.sum())
        return model.weight.grad


def test_a_gradient_in_sixteen_bits_is_weighed_in_thirty_two(start):
    assert start(exact_gradient_in_sixteen_bits).get(120) == 3


def compiled_ddp(seat, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=seat.rank, world_size=2)
    inner = make()[0]
    plain = copy.deepcopy(inner)
    model = torch.compile(nn.parallel.DistributedDataParallel(inner), backend="eager")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with ft.Job(model, optimizer, seat=seat, steps=1, global_batch=2, micro_batch=2) as job:
        for step in job.steps():
            for batch in step:
                with torch.compiler.set_stance("force_eager"):
                    batch.backward(loss_of(model, batch.samples))
            ((loss_of(plain, [0]) + loss_of(plain, [1])) / 2).backward()
            torch.testing.assert_close(inner[0].weight.grad, plain[0].weight.grad)
        return list(job.weights())


def test_a_compiled_model_is_known_by_what_it_wraps(start, tmp_path):
    lighthouse = ft.Lighthouse("job", 1)
    seats = [lighthouse.seat(0, 0, rank, 2) for rank in range(2)]
    for future in [start(compiled_ddp, seat, str(tmp_path / "store")) for seat in seats]:
        assert future.get(120) == list(make()[0].state_dict())


def terminate_a_child():
    model = nn.Linear(1, 1)
    with ft.Job(model, torch.optim.SGD(model.parameters(), 0.1), steps=1, **BATCH):
        child = multiprocessing.get_context("fork").Process(target=signal.sigwait, args=[[signal.SIGUSR1]])
        child.start()
        child.terminate()
        child.join(30)
        status = child.exitcode
        child.kill()
    return status


def test_sigterm_ends_a_forked_worker(start):
    assert start(terminate_a_child).get(120) == -signal.SIGTERM
