"""`--fault slow`, on a clock of the test's own."""

import collections
from types import SimpleNamespace

import torch
from torch.optim import optimizer as optimizers

from viceroy.orchestrator.faults import actor


def test_it_does_not_multiply_an_outage_that_one_forward_pass_waits_for(monkeypatch):
    passes, sleeps = [1, 1, 1, 50, *[1] * 16], []
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now, sleep=sleeps.append)
    monkeypatch.setattr(actor, "time", clock)
    monkeypatch.setattr(optimizers, "_global_optimizer_post_hooks", collections.OrderedDict())

    class Waits(torch.nn.Module):
        def forward(self, seconds):
            clock.now += seconds

    model, optimizer = Waits(), torch.optim.SGD([torch.zeros(1)])
    actor._slow_down()
    for seconds in passes:
        model(seconds)
        optimizer.step()
    assert sleeps == [0, *[3 * (actor.SLOWDOWN - 1)] * (actor.SLOW_STEPS - 1)]
