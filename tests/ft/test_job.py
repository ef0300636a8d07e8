"""The public loop, in real processes, against plain PyTorch."""

import copy
import functools
import os
import pickle
import signal
import sys

import cloudpickle
import pytest
import torch
from loops import BATCH, events, lighthouse_and_seats, loop, loss_of, make, plain_loop, rows
from runs import needs_gpu
from torch import nn

from viceroy import ft
from viceroy.actor import SupervisionError
from viceroy.ft._state import snapshot

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def test_the_gradient_is_the_mean_over_unequal_tokens_through_a_death(start):
    lighthouse, seats = lighthouse_and_seats(3, min_replicas=3)
    survivors = [start(loop, seat, {"steps": 8}) for seat in seats[:2]]
    with pytest.raises(SupervisionError):
        start(loop, seats[2], {"steps": 8}, 0, 0.0, 4).get(120)
    replacement = start(
        loop, ft.Seat(lighthouse.address, "job", 2, 1), {"steps": 8, "initialised": False}, 99
    )

    expected, losses = plain_loop(8)
    results = [future.get(120) for future in [*survivors, replacement]]
    for weights, computed, counters in results:
        torch.testing.assert_close(weights, results[0][0], atol=0, rtol=0)
        torch.testing.assert_close(weights, expected, atol=1e-5, rtol=0)
        assert len(set(computed)) == len(computed)
        assert counters == (8, 8)
    assert [commit["loss"] for commit in events(lighthouse, "commit")] == pytest.approx(losses, rel=1e-3)


def graphed_loop(seat, device, die_at=None, **options):
    """A row for each sample, so that every micro-batch has one shape."""
    model = make()[0].to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, eps=1e-4)
    job = ft.Job(model, optimizer, seat=seat, steps=8, **BATCH, **options)
    inputs, graph, passes = torch.zeros(2, 5, device=device), None, 0

    def backward():
        (model(inputs)[:, 0] - inputs.sum(1)).square().mean().backward()

    if device == "cuda":
        torch.cuda.synchronize()
        torch.cuda.set_stream(stream := torch.cuda.Stream())
    for step in job.steps():
        for batch in step:
            if step.number == die_at:
                os.kill(os.getpid(), signal.SIGKILL)
            inputs.copy_(torch.arange(5.0).add(torch.tensor(batch.samples)[:, None]).cos())
            if (passes := passes + 1) == 2 and device == "cuda" and options.get("graphed"):
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    backward()
            graph.replay() if graph else backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_a_graphed_job_trains_as_any_other_through_a_death(start, device):
    lighthouse, seats = lighthouse_and_seats(2, min_replicas=2)
    graphed = functools.partial(graphed_loop, graphed=True)
    expected, survivor = start(graphed_loop, None, device), start(graphed, seats[0], device)
    with pytest.raises(SupervisionError):
        start(graphed, seats[1], device, 4).get(120)
    replacement = start(graphed, ft.Seat(lighthouse.address, "job", 1, 1), device)
    torch.testing.assert_close(replacement.get(120), survivor.get(120), atol=0, rtol=0)
    torch.testing.assert_close(survivor.get(), expected.get(120), atol=1e-5, rtol=0)


def spoil_step_two(step, batch, model, loss):
    return loss * float("nan") if step.number == 2 else loss


def test_a_solo_job_trains_as_a_plain_loop_does_through_a_bad_step(start):
    _lighthouse, (seat,) = lighthouse_and_seats(1)
    weights, *_ = start(loop, seat, {"steps": 5, "solo": True}, 0, 0.0, None, spoil_step_two).get(120)
    torch.testing.assert_close(weights, plain_loop(5, skip=2)[0], atol=1e-5, rtol=0)


@pytest.mark.parametrize(("replica", "diloco"), [(1, None), (0, ft.DiLoCo(2))])
def test_a_solo_job_is_only_for_the_first_replica_in_lockstep(replica, diloco):
    _lighthouse, seats = lighthouse_and_seats(2)
    with pytest.raises(ValueError, match="solo job"):
        ft.Job(*make()[:2], seat=seats[replica], steps=2, **BATCH, diloco=diloco, solo=True)


def test_no_replica_can_join_a_solo_one():
    lighthouse, (seat,) = lighthouse_and_seats(1)
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with ft.Job(model, optimizer, seat=seat, steps=3, **BATCH, solo=True) as job:
        next(job.steps())
        other = ft.Job(model, optimizer, seat=ft.Seat(lighthouse.address, "job", 1), steps=3, **BATCH)
        with other, pytest.raises(ft.Excluded):
            next(other.steps())


def test_dropout_does_not_depend_on_who_computes_a_micro_batch(start):
    results = []
    for count in (1, 3):
        _lighthouse, seats = lighthouse_and_seats(count)
        futures = [start(loop, seat, {"steps": 3}, 0, 0.5) for seat in seats]
        results.append([future.get(120)[0] for future in futures][0])  # noqa: RUF015
    torch.testing.assert_close(*results, atol=1e-5, rtol=0)


def test_replicas_that_start_from_other_weights_take_the_first_ones(start):
    lighthouse, seats = lighthouse_and_seats(2)
    first, second = (
        future.get(120) for future in [start(loop, seat, {"steps": 2}, seat.replica) for seat in seats]
    )
    torch.testing.assert_close(first[0], second[0], atol=0, rtol=0)
    assert [event["step"] for event in events(lighthouse, "healed")] == [0]


def sharded_gradient(seat, store, diloco):
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=seat.rank, world_size=2)
    model = fully_shard(nn.Linear(1, 2, bias=False), mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    inputs = torch.tensor([[[8.0]], [[4.0]] * 3][seat.rank])
    with ft.Job(model, optimizer, seat=seat, steps=1, global_batch=2, micro_batch=2, diloco=diloco) as job:
        for step in job.steps():
            for batch in step:
                batch.backward(model(inputs).sum(1).mean(), tokens=len(inputs))
            gradient = model.weight.grad.full_tensor().flatten().tolist()
    return gradient


@pytest.mark.parametrize("diloco", [None, ft.DiLoCo(1)])
def test_ranks_with_unequal_tokens_get_the_mean_over_all_tokens(start, tmp_path, diloco):
    lighthouse = ft.Lighthouse("job", 1)
    seats = [ft.Seat(lighthouse.address, "job", 0, 0, rank, 2) for rank in range(2)]
    for future in [start(sharded_gradient, seat, str(tmp_path / "store"), diloco) for seat in seats]:
        assert future.get(120) == pytest.approx([5.0, 5.0])


@pytest.fixture
def alone():
    """A job of one replica, in this process."""
    lighthouse, (seat,) = lighthouse_and_seats(1)
    model, optimizer, schedule = make()
    with ft.Job(model, optimizer, seat=seat, steps=3, **BATCH, state={"schedule": schedule}) as job:
        yield job, model, optimizer, lighthouse


def test_two_backward_passes_a_micro_batch_both_count(alone):
    job, model, *_ = alone
    plain = copy.deepcopy(model)
    (2 * sum(loss_of(plain, range(s, s + 2)) for s in range(0, 12, 2)) / 6).backward()
    for batch in next(job.steps()):
        loss_of(model, batch.samples).backward()
        loss_of(model, batch.samples).backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])


def test_a_parameter_that_no_micro_batch_used_gets_no_gradient(alone):
    job, model, *_ = alone
    for step in job.steps():
        for batch in step:
            (model if step.number == 1 else model[0])(rows(batch.samples)).sum().backward()
        assert model[0].weight.grad.any()
        assert (model[2].weight.grad is not None) == (step.number == 1)


def test_a_micro_batch_without_a_gradient_is_an_error(alone):
    with pytest.raises(RuntimeError, match="no gradient"):
        list(next(alone[0].steps()))


def test_leaving_a_step_early_is_an_error(alone):
    with pytest.raises(RuntimeError, match="left early"):
        list(alone[0].steps())


def test_changing_a_parameters_type_in_a_job_is_an_error(alone):
    job, model, *_ = alone
    model[0].bias.data = model[0].bias.data.double()
    with pytest.raises(RuntimeError, match=r"0\.bias .* replaced"):
        next(job.steps())


def test_a_replica_with_another_model_is_refused(alone):
    job, _, _, lighthouse = alone
    next(job.steps())
    model = nn.Linear(2, 2)
    seat = ft.Seat(lighthouse.address, "job", 1)
    other = ft.Job(model, torch.optim.SGD(model.parameters(), 0.1), seat=seat, steps=3, **BATCH)
    with other, pytest.raises(ft.Excluded, match="shapes"):
        next(other.steps())


def test_snapshots_carry_plain_data_and_nothing_else():
    value = {
        "scale": torch.tensor(2.0, dtype=torch.bfloat16),
        "none": torch.empty(0, 3),
        "views": [torch.arange(6.0)[::2], torch.ones(1).expand(3), torch.ones(1, 3)[:, 0]],
        "conjugate": torch.tensor([1j]).conj(),
        "list": [1, (2.5, None)],
    }
    decoded = snapshot.decode(snapshot.encode(value))
    assert decoded.pop("list") == value.pop("list")
    torch.testing.assert_close(decoded, value)
    with pytest.raises(TypeError, match="Linear"):
        snapshot.encode([nn.Linear(1, 1)])
    with pytest.raises(pickle.UnpicklingError, match="getpid"):
        snapshot.decode(pickle.dumps(os.getpid))
