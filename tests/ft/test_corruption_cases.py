"""Wrong gradients beside a loss scale, noise or a real spike, and loops that only look wrong."""

import random
import sys

import cloudpickle
import numpy as np
import pytest
import torch
from habits import X, Y
from loops import lighthouse_and_seats
from torch import nn

from viceroy import ft
from viceroy.actor import ActorError
from viceroy.orchestrator.faults.corruption import flip

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def train(seat, case):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4))
    optimizer = torch.optim.SGD(model.parameters(), 1e-2)
    scaler = torch.amp.GradScaler("cpu", enabled=case == "scaled")
    noise, injected, checked = random.Random(seat.replica), False, False
    micro_batches = 24 if case in ("passes over checks", "augments") else 6
    sizes = {"steps": 60 if case == "augments" else 20, "global_batch": 2 * micro_batches, "micro_batch": 2}
    with ft.Job(model, optimizer, seat=seat, state={"scaler": scaler}, **sizes) as job:
        for step in job.steps():
            for batch in step:
                if case == "passes over checks" and not batch.counts:
                    continue
                rows = torch.tensor(batch.samples) % len(X)
                flipped = case == "augments" and (random.random() < 0.2) != (np.random.rand() < 0.2)
                loss = nn.functional.mse_loss(model(X[rows].flip(1) if flipped else X[rows]), Y[rows])
                injects = case in ("scaled", "noisy") and seat.replica == 0 and step.number == 10
                if case == "noisy":
                    loss = loss * (1 + 0.2 * noise.random())
                if case == "spike":  # The fault is in the work that is done again after checking the spike.
                    loss = loss * (1000 if batch.number == 55 else 1)
                    checked |= step.number == 10 and not batch.counts
                    injects = checked and batch.counts and step.number == 10
                loss = scaler.scale(loss)
                if injects and not injected:
                    element, injected = model[0].weight[1, 1], True
                    loss = loss + (1e36 if case == "scaled" else 1e30) * (element - element.detach())
                batch.backward(loss)
            if case.startswith("clips"):
                if seat.replica == 0 and not step.healing and (step.number == 10 or case == "clips unalike"):
                    flip(model[0].weight.grad, 7, 30)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
    return max(parameter.abs().max().item() for parameter in model.parameters())


def run(start, case, **options):
    lighthouse, seats = lighthouse_and_seats(3, start_grace=120, **options)
    return lighthouse, [start(train, seat, case) for seat in seats]


def blamed(lighthouse):
    return [e["replica"] for e in lighthouse.take_events(0.0) if e["event"] in ("suspended", "set_aside")]


@pytest.mark.parametrize("case", ["scaled", "noisy", "spike", "clips"])
def test_the_fault_is_found_and_leaves_no_trace(start, case):
    lighthouse, futures = run(start, case, min_replicas=3 if case == "clips" else 1)
    (largest,) = {future.get(120) for future in futures}
    assert largest < 100
    replicas = blamed(lighthouse)
    assert replicas if case == "spike" else replicas == [0]


def test_a_replica_whose_every_tensor_differs_twice_stops_the_job(start):
    lighthouse, futures = run(start, "clips unalike", min_replicas=3)
    for future in futures:
        with pytest.raises(ActorError, match="has not updated them alike"):
            future.get(120)
    assert blamed(lighthouse) == [0]


def test_pythons_and_numpys_random_numbers_raise_no_alarm(start):
    lighthouse, futures = run(start, "augments")
    assert len({future.get(120) for future in futures}) == 1
    assert not {"suspended", "set_aside", "unchecked"} & {e["event"] for e in lighthouse.take_events(0.0)}


def test_a_loop_that_passes_over_checks_is_told_so(start):
    lighthouse, futures = run(start, "passes over checks")
    for future in futures:
        with pytest.raises(ActorError, match=r"also where batch\.counts is false"):
            future.get(120)
    assert not blamed(lighthouse)
