"""Devices that compute or remember wrongly, under a job's own lighthouse."""

import sys

import cloudpickle
import pytest
import torch
from habits import X, Y
from loops import lighthouse_and_seats
from torch import nn

from viceroy import ft
from viceroy.actor import ActorError
from viceroy.orchestrator.faults.corruption import flip

cloudpickle.register_pickle_by_value(sys.modules[__name__])

STEPS = 40


def train(seat, fault=None, at=10, micro_batches=6, **options):
    """`fault` is called with the place in the loop, at that step."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.1), nn.Tanh(), nn.Linear(32, 4))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-4)
    injected = set()

    def inject(place, step, loss=None):
        if fault and step.number >= at and not step.healing:
            loss = fault(place, model, optimizer, loss, place not in injected and step.number == at)
            injected.add(place)
        return loss

    sizes = {"steps": STEPS, "global_batch": 2 * micro_batches, "micro_batch": 2}
    with ft.Job(model, optimizer, seat=seat, **sizes, **options) as job:
        for step in job.steps():
            inject("before the micro-batches", step)
            for batch in step:
                rows = torch.tensor(batch.samples) % len(X)
                loss = nn.functional.mse_loss(model(X[rows]), Y[rows])
                spike = 1000 if options.get("settings") == "spike" and batch.number == 61 else 1
                batch.backward(inject("in a micro-batch", step, loss * spike))
            optimizer.step()
            inject("in the update", step)
    return model.state_dict()


def once(where, change):
    def fault(place, model, optimizer, loss, first):
        changed = change(model, optimizer, loss) if first and place == where else None
        return loss if changed is None else changed

    return fault


def flip_a_weight(model, optimizer, loss):
    flip(model[0].weight.data, 7, 2)


def flip_a_moment(model, optimizer, loss):
    flip(optimizer.state[model[3].weight]["exp_avg_sq"].data, 5, 0)


def one_huge_element(model, optimizer, loss):
    return loss + 1e30 * (model[0].weight[1, 1] - model[0].weight[1, 1].detach())


def run(start, count, faults, lighthouse=None, **options):
    """Returns the futures, and a function that gives the events of a kind."""
    lighthouse, seats = lighthouse_and_seats(count, start_grace=120, **lighthouse or {})
    futures = [start(lambda seat: train(seat, faults.get(seat.replica), **options), seat) for seat in seats]
    seen = []

    def events(kind):
        seen.extend(lighthouse.take_events(0.0))
        return [event for event in seen if event["event"] == kind]

    return futures, events


def check_result(futures, **options):
    for future in futures:
        torch.testing.assert_close(future.get(120), train(None, **options), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("change", [flip_a_weight, flip_a_moment])
def test_of_two_replicas_the_one_whose_bit_has_flipped_is_blamed_before_the_commit(start, victim, change):
    futures, events = run(start, 2, {victim: once("in a micro-batch", change)})
    check_result(futures)
    ((replica, cause),) = [(e["replica"], e["cause"]) for e in events("suspended")]
    assert replica == victim
    assert "after its update of step 9" in cause
    assert events("commit")[9]["replicas"] == [1 - victim]


@pytest.mark.parametrize("at", [10, STEPS])
def test_a_majority_repairs_an_update_that_went_wrong(start, at):
    futures, events = run(start, 3, {0: once("in the update", flip_a_weight)}, at=at, exact=True)
    first, *others = [future.get(120) for future in futures]
    for other in others:
        torch.testing.assert_close(first, other, atol=0, rtol=0)
    assert [event["replica"] for event in events("suspended")] == [0]


def test_two_replicas_that_differ_after_an_update_are_not_judged_by_a_guess(start):
    futures, events = run(start, 2, {0: once("in the update", flip_a_weight)})
    for future in futures:
        with pytest.raises(
            ActorError, match=r"After step 10, 0\.weight differs .* no checkpoint to go back to"
        ):
            future.get(120)
    assert not events("suspended")


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_gradient_that_stands_out_and_is_wrong_never_commits(start, count):
    futures, events = run(start, count, {0: once("in a micro-batch", one_huge_element)})
    check_result(futures)
    blamed = [(event["replica"], event["kind"]) for event in events("suspended")]
    assert (blamed, len(events("wrong_sum"))) == (([], 1) if count == 1 else ([(0, "miscomputed")], 0))


@pytest.mark.parametrize("count", [1, 3])
def test_a_spike_that_is_in_the_data_commits_unchanged(start, count):
    futures, events = run(start, count, {}, settings="spike")
    check_result(futures, settings="spike")
    assert not events("suspended")
    spiked, before = events("commit")[10], events("commit")[9]
    assert spiked["attempt"] == before["attempt"] + 2


def slightly_wrong(place, model, optimizer, loss, first):
    return None if loss is None else loss * 1.01


@pytest.mark.parametrize("exact", [False, True])
def test_a_chip_that_is_one_percent_wrong_is_set_aside_within_200_of_its_micro_batches(start, exact):
    futures, events = run(start, 3, {1: slightly_wrong}, micro_batches=24, exact=exact)
    with pytest.raises(ActorError, match="computes wrongly"):
        futures[1].get(120)
    torch.testing.assert_close(futures[0].get(120), futures[2].get(120), atol=0, rtol=0)
    assert {event["replica"] for event in events("suspended") + events("set_aside")} == {1}
    (doubt,) = events("in_doubt")
    assert doubt["first"] <= 10 < doubt["last"] < 10 + 200 / 8


def test_a_loss_that_never_repeats_is_not_taken_for_a_bad_chip(start):
    def fault(place, model, optimizer, loss, first):
        unseeded = torch.Generator()
        unseeded.seed()
        return (
            None if loss is None else loss + (model[3].weight * torch.randn(4, 32, generator=unseeded)).sum()
        )

    futures, events = run(start, 3, dict.fromkeys(range(3), fault), at=1, micro_batches=24)
    for future in futures:
        future.get(120)
    assert not events("suspended")
    assert len(events("unchecked")) == 1


def test_a_script_may_change_its_weights_before_the_micro_batches(start):
    def shrink(place, model, optimizer, loss, first):
        if place == "before the micro-batches":
            model[0].weight.data.mul_(0.99)
            model[3].weight.detach()[0, 0] = 0
        return loss

    futures, events = run(start, 2, dict.fromkeys(range(2), shrink), at=1)
    for future in futures:
        torch.testing.assert_close(future.get(120), train(None, shrink, 1), atol=2e-5, rtol=1e-4)
    assert not events("suspended")
