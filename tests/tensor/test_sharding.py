"""Tensors in their global shape."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from viceroy.tensor import inspect, remote, shard, shard_module

pytestmark = pytest.mark.slow

pieces = remote(lambda x: x.to_local().tolist())


def test_shard_compute_reshard_and_gather(procs):
    whole = torch.arange(15.0).view(5, 3)
    with procs.activate():
        x = shard(whole, a=0, b=-1)
        product, plain = x @ x.T + torch.ones(5), shard(torch.arange(4) + procs.rank_tensor(()), b=0)
    assert (x.shape, x.sharding, whole.shape) == ((5, 3), {"a": 0, "b": 1}, (5, 3))
    assert pieces.call(x).get().item(a=1, b=1) == [[11], [14]]
    assert pieces.call(x.reshard(b=0)).get().item(a=0, b=1) == whole[3:].tolist()
    assert_close(inspect(product), whole @ whole.T + 1)
    assert inspect(plain).tolist() == [0, 1, 2, 3]
    gathered = x.full_tensor()
    x.mul_(2)
    assert (gathered.sharding, x.sum().item()) == (None, 210)
    assert_close(inspect(gathered, a=1, b=1), whole)


def test_a_module_trains_with_data_and_tensor_parallelism(procs):
    def train(model, x):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        return model.state_dict()

    torch.manual_seed(0)
    here, x = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).double(), torch.randn(6, 4).double()
    with procs.activate():
        there = copy.deepcopy(here)
        shard_module(there, {"0.*": {"b": 0}, "2.weight": {"b": 1}})
        trained = train(there, shard(x, a=0))
    assert [p.grad.sharding for p in there.parameters()] == [{"b": 0}, {"b": 0}, {"b": 1}, {}]
    assert_close(inspect(trained), train(here, x))


def test_gradients_pass_through_a_gather(active):
    x = shard(torch.arange(4.0), a=0).requires_grad_()
    x.full_tensor().square().sum().backward()
    assert (x.grad.sharding, inspect(x.grad).tolist()) == ({"a": 0}, [0, 2, 4, 6])


def test_misuse(active):
    x = shard(torch.ones(4), a=0)
    for misuse, error, text in [
        (lambda: shard(x, c=0), KeyError, "'c'"),
        (lambda: shard(x, a=1), IndexError, "no axis"),
        (lambda: x + torch.rand(4), TypeError, "may differ between procs"),
        (lambda: x + active.rank_tensor("a"), TypeError, "may differ between procs"),
        (lambda: torch.ones(4).add_(x), TypeError, "not sharded"),
        (lambda: x.reduce("a"), TypeError, "sharded"),
        (lambda: torch.ones(4).reshard(a=0), TypeError, "not sharded"),
        (lambda: x + torch.ones(3), RuntimeError, "size|shape"),
        (lambda: shard_module(nn.Linear(1, 1), {"wieght": {"a": 0}}), ValueError, "wieght"),
    ]:
        with pytest.raises(error, match=text):
            misuse()
