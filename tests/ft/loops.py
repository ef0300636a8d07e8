"""A small model and its training loop, for procs to run."""

import os
import signal
import sys
import time

import cloudpickle
import torch
from torch import nn

from viceroy import ft
from viceroy.actor import Actor, endpoint

cloudpickle.register_pickle_by_value(sys.modules[__name__])

BATCH = {"global_batch": 12, "micro_batch": 2}


class Caller(Actor):
    @endpoint
    def run(self, function, *arguments):
        return function(*arguments)


def make(seed=0, dropout=0.0):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(5, 600), nn.Dropout(dropout), nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 1)
    )
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, eps=1e-4)
    return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5], 0.5)


def rows(samples):
    """Samples have from one to three tokens."""
    return torch.cat([torch.arange(5.0).add(s).cos().repeat(1 + s % 3, 1) for s in samples])


def loss_of(model, samples):
    inputs = rows(samples)
    return (model(inputs)[:, 0] - inputs.prod(1)).square().mean()


def loop(seat, options, seed=0, dropout=0.0, die_at=None, meddle=lambda step, batch, model, loss: loss):
    model, optimizer, schedule = make(seed, dropout)
    job = ft.Job(model, optimizer, seat=seat, **BATCH, state={"schedule": schedule}, **options)
    computed = []
    for step in job.steps():
        for batch in step:
            if step.number == die_at:
                os.kill(os.getpid(), signal.SIGKILL)
            computed += [batch.number] * batch.counts
            loss = meddle(step, batch, model, loss_of(model, batch.samples))
            batch.backward(loss, None if "diloco" in options else len(rows(batch.samples)))
        optimizer.step()
        schedule.step()
    return model.state_dict(), computed, (schedule.last_epoch, int(optimizer.state[model[0].weight]["step"]))


def plain_loop(steps, skip=None):
    """The final weights, and the losses."""
    model, optimizer, schedule = make()
    losses = []
    for step in range(steps):
        optimizer.zero_grad()
        losses.append(loss_of(model, range(12 * step, 12 * step + 12)))
        if step + 1 != skip:
            losses[-1].backward()
        optimizer.step()
        schedule.step()
    return model.state_dict(), [loss.item() for loss in losses]


def lighthouse_and_seats(count, **options):
    lighthouse = ft.Lighthouse("job", count, **options)
    return lighthouse, [ft.Seat(lighthouse.address, "job", replica) for replica in range(count)]


def events(lighthouse, kind):
    return [event for event in lighthouse.take_events(0.0) if event["event"] == kind]


def wait_for(lighthouse, kind, seen):
    """The next such event. All that were taken are added to `seen`."""
    start, deadline = len(seen), time.monotonic() + 120
    while not (found := [event for event in seen[start:] if event["event"] == kind]):
        assert time.monotonic() < deadline, seen
        seen += lighthouse.take_events(1.0)
    return found[0]
