"""DiLoCo against its formulas, written out in plain PyTorch."""

import sys

import cloudpickle
import pytest
import torch
from loops import events, lighthouse_and_seats, loop, loss_of, make
from torch import nn

from viceroy import ft
from viceroy.actor import SupervisionError

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def test_diloco_is_nesterov_sgd_on_the_mean_change(start):
    _lighthouse, seats = lighthouse_and_seats(2)
    futures = [start(loop, seat, {"steps": 7, "diloco": ft.DiLoCo(3)}) for seat in seats]
    results = [future.get(120) for future in futures]

    shared = make()[0]
    outer = torch.optim.SGD(shared.parameters(), 0.7, momentum=0.9, nesterov=True)
    replicas = [(*make(), iter(computed)) for _, computed, _ in results]
    for steps in (3, 3, 1):
        for model, optimizer, schedule, numbers in replicas:
            model.load_state_dict(shared.state_dict())
            for _ in range(steps):
                optimizer.zero_grad()
                for number in [next(numbers) for _ in range(3)]:
                    (loss_of(model, range(2 * number, 2 * number + 2)) / 3).backward()
                optimizer.step()
                schedule.step()
        for weights, *inner in zip(shared.parameters(), *(r[0].parameters() for r in replicas), strict=True):
            weights.grad = (weights - torch.stack(inner).mean(0)).detach()
        outer.step()
    for weights, _, _ in results:
        torch.testing.assert_close(weights, shared.state_dict(), atol=1e-5, rtol=0)


def test_a_diloco_healer_gets_the_outer_state_and_the_counters(start):
    options = {"steps": 12, "diloco": ft.DiLoCo(3)}
    lighthouse, seats = lighthouse_and_seats(2, min_replicas=2)
    survivor = start(loop, seats[0], options)
    with pytest.raises(SupervisionError):
        start(loop, seats[1], options, 0, 0.0, 8).get(120)
    weights, computed, counters = start(loop, ft.Seat(lighthouse.address, "job", 1, 1), options, 99).get(120)
    torch.testing.assert_close(weights, survivor.get(120)[0], atol=0, rtol=0)
    assert counters == (12, 12)
    assert len(computed) == 6 * 3
    used = [s for commit in events(lighthouse, "commit") for pair in commit["samples"] for s in range(*pair)]
    assert sorted(used) == list(range(12 * 12))


def layers():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = nn.Sequential(*[m for _ in range(2) for m in (nn.Linear(24, 24, bias=False), nn.Tanh())])
    return model, torch.optim.SGD(model.parameters(), 0.5)


def error_of(model, number):
    inputs = torch.arange(24.0).mul(1 + number % 5).add(number).cos()
    return (model(inputs) - inputs.roll(1) / 2).square().mean()


def two_layers(seat, diloco, steps):
    """Replica 1's micro-batches have three times the tokens."""
    model, optimizer = layers()
    computed = []
    job = ft.Job(model, optimizer, seat=seat, steps=steps, global_batch=2, micro_batch=1, diloco=diloco)
    for step in job.steps():
        for batch in step:
            computed.append(batch.number)
            batch.backward(error_of(model, batch.number), 1 + 2 * seat.replica)
        optimizer.step()
    return [weights.detach() for weights in model.parameters()], computed


def run_two(start, diloco, steps):
    _lighthouse, seats = lighthouse_and_seats(2)
    first, second = (future.get(120) for future in [start(two_layers, seat, diloco, steps) for seat in seats])
    torch.testing.assert_close(first[0], second[0], atol=0, rtol=0)
    return first[0], [first[1], second[1]]


def test_one_plain_step_between_averages_is_data_parallel_sgd_over_all_tokens(start):
    weights, computed = run_two(start, ft.LocalSGD(1), 6)
    model, optimizer = layers()
    for light, heavy in zip(*computed, strict=True):
        optimizer.zero_grad()
        (error_of(model, light) / 4 + error_of(model, heavy) * 3 / 4).backward()
        optimizer.step()
    torch.testing.assert_close(weights, list(model.parameters()))


def streaming(options, computed, shares):
    """Each layer is a fragment. The last step syncs both."""
    replicas = [layers() for _ in computed]
    shared = list(layers()[0].parameters())
    outer = torch.optim.SGD(
        shared, options.outer_lr, options.outer_momentum, nesterov=options.outer_momentum > 0
    )
    steps, period = len(computed[0]), options.sync_every // 2
    sent = {}
    for step, numbers in enumerate(zip(*computed, strict=True), 1):
        for (model, optimizer), number in zip(replicas, numbers, strict=True):
            optimizer.zero_grad()
            error_of(model, number).backward()
            optimizer.step()
        due = [0, 1] if step > steps - period else [(step - 1) // period % 2]
        leaves = step == steps if len(due) == 2 else (step + options.delay) % period == 0
        with torch.no_grad():
            for index in due if leaves else ():
                own = [model[2 * index].weight for model, _ in replicas]
                sent[index] = [weight.clone() for weight in own]
                shared[index].grad = sum(s * (shared[index] - w) for s, w in zip(shares, own, strict=True))
            if step % period == 0:
                outer.step()
                outer.zero_grad()
                for number, (model, _) in enumerate(replicas):
                    for index in due:
                        weight = model[2 * index].weight
                        learned = weight - sent[index][number] if options.carry else 0
                        weight.lerp_(shared[index] + learned, 1 - options.blend)
    return shared


@pytest.mark.parametrize(
    "options",
    [
        ft.DiLoCo(6, fragments=2, delay=1, blend=0.5),
        ft.DiLoCo(6, fragments=2, delay=2, carry=True),
        ft.DiLoCo(4, outer_lr=1.0, outer_momentum=0.0, fragments=2, weighted=False),
    ],
)
def test_fragments_sync_in_turn_while_training_goes_on(start, options):
    weights, computed = run_two(start, options, 12)
    shares = (0.25, 0.75) if options.weighted else (0.5, 0.5)
    torch.testing.assert_close(weights, streaming(options, computed, shares))


def drifting(seat, steps):
    """Every step moves one weight by 1, and the others by far less than 8 bits can tell from nothing."""
    model = nn.Linear(200, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    pull = torch.cat([torch.ones(1), torch.full((199,), 1e-3)])
    diloco = ft.DiLoCo(1, outer_lr=1.0, outer_momentum=0.0, quantise=True)
    for step in ft.Job(
        model, optimizer, seat=seat, steps=steps, global_batch=2, micro_batch=1, diloco=diloco
    ).steps():
        for batch in step:
            batch.backward(-model(pull).sum())
        optimizer.step()
    return model.weight.detach()[0], steps * pull


def test_what_eight_bits_round_away_is_sent_later(start):
    _lighthouse, seats = lighthouse_and_seats(2)
    for future in [start(drifting, seat, 60) for seat in seats]:
        torch.testing.assert_close(*future.get(120), atol=1 / 127, rtol=0)
