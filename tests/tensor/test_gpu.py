"""The engine on NCCL. Two procs share one card if they must."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import dropout
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from viceroy.actor import Actor, endpoint, this_host
from viceroy.builtins.random import set_manual_seed_remote
from viceroy.tensor import RemoteException, Stream, inspect, remote, replayed, shard, shard_module, to_mesh

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.fixture(scope="module")
def gpus():
    procs = this_host().spawn_procs({"gpus": 2}, preload=["viceroy.tensor"])
    yield procs
    procs.stop().get(60)


def ranks(gpus):
    return gpus.rank_tensor("gpus").to("cuda", torch.float32)


def test_tensors_are_on_the_card_and_fetched_to_the_cpu(gpus):
    with gpus.activate():
        x = torch.tensor([1.0, 2.0], device="cuda") * torch.ones(2).cuda() + ranks(gpus)
    assert (x.is_cuda, remote(lambda x: x.is_cuda).call(x).get().values()) == (True, [True, True])
    assert_close(inspect(x, gpus=1), torch.tensor([2.0, 3.0]))


def test_collectives(gpus):
    with gpus.activate():
        x = torch.tensor([0.0, 10.0], device="cuda") + ranks(gpus)
    results = [
        x.reduce("gpus", "avg"),
        x.reduce("gpus", scatter=True),
        x.reduce("gpus", "stack"),
        x.reduce("gpus", "stack", scatter=True),
        x.slice_mesh(gpus=0).to_mesh(gpus),
    ]
    assert [t.tolist() for t in inspect(results, gpus=1)] == [
        [0.5, 10.5],
        21,
        [[0, 10], [1, 11]],
        [10, 11],
        [0, 10],
    ]


def test_a_failure_on_one_rank_does_not_hang_the_other(gpus):
    @remote(propagate=torch.clone)
    def picky(x):
        if x.item() == 1:
            raise ValueError("not this rank")
        return x.clone()

    with pytest.raises(RemoteException, match="not this rank"):
        inspect(picky(ranks(gpus)).reduce("gpus"))
    assert ranks(gpus).reduce("gpus").item() == 1


class Doubler(Actor):
    @endpoint(propagate=torch.clone)
    def double(self, x):
        return 2 * x


def test_streams_and_endpoints_wait_for_the_card(gpus):
    side, doubler = Stream("side"), gpus.spawn("doubler", Doubler)
    with gpus.activate():
        x = torch.ones(4096, 4096, device="cuda")
        for _ in range(8):
            x = x @ x / 4096
        alias, borrow = side.borrow(x, mutable=True)
        with borrow, side.activate():
            alias.copy_(doubler.double.rref(alias @ alias / 4096))
        assert x.aminmax().min.item() == x.max().item() == 2


@pytest.mark.parametrize("sharded", [False, True])
def test_a_replayed_step_matches_one_process(gpus, sharded):
    def train(model, x, wrap):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)

        @wrap
        def step(x):
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return [step(x) for _ in range(5)]

    torch.manual_seed(0)
    here, x = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2)), torch.randn(4, 8)
    there = copy.deepcopy(here)
    there.load_state_dict(to_mesh(here.state_dict(), gpus), assign=True)
    with gpus.activate():
        there, batch = there.cuda(), to_mesh(x, gpus).cuda()
        if sharded:
            there, batch = shard_module(there, {"0.*": {"gpus": 0}, "2.weight": {"gpus": 1}}), shard(batch)
        losses = train(there, batch, replayed)
    assert_close(inspect(losses), train(here, x, lambda step: step), rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module", params=["unseeded", "seeded"])
def drawing(request):
    """Procs of their own, because seeding lasts."""
    procs = this_host().spawn_procs({"gpus": 2}, preload=["viceroy.tensor"])
    if request.param == "seeded":
        with procs.activate():
            set_manual_seed_remote(3, procs.rank_tensor(()))
    yield procs
    procs.stop().get(60)


@remote
def held(x):
    return tuple((x.to_local() if hasattr(x, "to_local") else x).flatten().tolist())


def everywhere(x):
    return held.call(x).get().values()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("place", [torch.clone, lambda x: shard(x, gpus=0)], ids=["plain", "sharded"])
def test_dropout_has_the_same_gradients_under_checkpoint(drawing, place, reentrant):
    def masked(x):
        return dropout(dropout(x, 0.5), 0.5) * x

    def step(function):
        x = place(torch.ones(256, device="cuda")).detach().requires_grad_()
        y = function(x)
        torch.rand(3, device="cuda")
        y.sum().backward()
        result, gradient = everywhere(y.detach()), everywhere(x.grad / 2)
        assert result == gradient  # At ones, this holds only if both passes have one mask.
        return gradient

    with drawing.activate():
        with torch.random.fork_rng(devices=[]):
            expected = step(masked)
        first, second = (step(lambda x: checkpoint(masked, x, use_reentrant=reentrant)) for _ in range(2))
    assert first == expected
    assert (len({*first, *second}), set(first[0])) == (4, {0, 4})


@pytest.mark.parametrize(("axes", "distinct"), [({}, 1), ({"gpus": 0}, 2)], ids=["copies", "shards"])
@pytest.mark.parametrize(
    "function",
    [dropout, torch.randn_like, torch.bernoulli, lambda x: x.clone().uniform_()],
    ids=["dropout", "randn_like", "bernoulli", "uniform_"],
)
def test_copies_of_a_shard_draw_alike_and_other_shards_do_not(drawing, function, axes, distinct):
    with drawing.activate():
        x = shard(torch.full((16, 16), 0.5, device="cuda"), **axes)
        first, second = everywhere(function(x)), everywhere(function(x))
    assert (len(set(first)), len({*first, *second})) == (distinct, 2 * distinct)
