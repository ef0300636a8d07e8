"""Reads the weights of examples/grpo.py while their publisher changes them, drops them and dies."""

import contextlib
import itertools
import os
import random
import signal
import threading

import torch
from grpo import Policy
from torch.nn.utils import parameters_to_vector

from viceroy import actor, rdma

DEATHS = 3
torch.set_num_threads(1)


def large_policy():
    policy = Policy("tiny")
    policy.model = torch.nn.ParameterList(torch.zeros(1 << 18) for _ in range(16))
    return policy


class Publisher(actor.Actor):
    """Every weight has the number of its version."""

    def __init__(self, first):
        torch.set_num_threads(1)
        self.policy, self.versions = large_policy(), itertools.count(first)

    @actor.endpoint
    def publish(self):
        weights = self.policy.publish(self.update())
        self.update()  # As a learner's next step would, while those are being read.
        return weights

    def update(self):
        version = next(self.versions)
        for parameter in self.policy.model.parameters():
            parameter.detach().fill_(version)
        return version

    @actor.endpoint
    def die_soon(self):
        threading.Timer(random.uniform(0, 0.05), os.kill, (os.getpid(), signal.SIGKILL)).start()


def catch_up(offers):
    reader.catch_up(offers)
    assert (parameters_to_vector(reader.model.parameters()) == reader.version).all()
    return reader.version


actor.unhandled_fault_hook = lambda failure: None
reader = large_policy()
for death in range(DEATHS):
    procs = actor.this_host().spawn_procs(preload=["grpo"])
    publisher = procs.spawn("publisher", Publisher, 1 + death * 10**6)
    dropped, older, newest = (publisher.publish.call_one().get() for _ in range(3))
    with contextlib.suppress(rdma.RDMAError):  # The publisher does not wait for the drop.
        while True:
            dropped.buffer.read_into(torch.empty(1), offset=0).get()
    before = reader.version
    assert catch_up([dropped]) == before
    assert catch_up([older, dropped]) == older.version
    assert catch_up([older, newest]) == newest.version

    publisher.die_soon.call_one().exception()
    with contextlib.suppress(actor.SupervisionError):
        while True:
            newest = publisher.publish.call_one().get()
            publisher.publish.call_one(), publisher.publish.call_one()  # These drop it, during the read.
            catch_up([newest])
print(f"whole after {DEATHS} deaths")
