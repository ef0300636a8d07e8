"""Random operators follow the controller's generator, and a proc's own once the program seeds that."""

import itertools

import pytest
import torch
from torch.nn.functional import dropout, scaled_dot_product_attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from viceroy.actor import this_host
from viceroy.builtins.random import get_rng_state_remote, set_manual_seed_remote
from viceroy.tensor import RemoteException, inspect, remote, replayed, shard
from viceroy.tensor._random import KEPT

pytestmark = pytest.mark.slow

both_checkpoints = pytest.mark.parametrize("reentrant", [False, True])
pieces = remote(lambda x: tuple(x.to_local().flatten().tolist()))
values = remote(lambda x: tuple(x.flatten().tolist()))


@pytest.fixture(scope="module")
def unseeded():
    """Other tests seed the shared procs, which lasts."""
    procs = this_host().spawn_procs(
        {"a": 2, "b": 2}, preload=["viceroy.tensor", "torch._dynamo", "torch.distributed.tensor"]
    )
    yield procs
    procs.stop().get(60)


@pytest.fixture(params=["unseeded", "procs"], ids=["unseeded", "seeded"])
def mesh(request):
    procs = request.getfixturevalue(request.param)
    with procs.activate():
        if request.param == "procs":
            set_manual_seed_remote(3, procs.rank_tensor(()))
        yield procs


def everywhere(x):
    return (values if x.sharding is None else pieces).call(x).get().values()


def masked(x):
    return dropout(dropout(x, 0.5), 0.5) * x


def checkpointed(x, reentrant):
    """At ones, the gradient is twice the result if both passes have one mask."""
    x = x.detach().requires_grad_()
    y = checkpoint(masked, x, use_reentrant=reentrant)
    torch.rand(3)
    y.sum().backward()
    return y.detach(), x.grad / 2


@both_checkpoints
@pytest.mark.parametrize("place", [torch.clone, lambda x: shard(x, a=0)], ids=["plain", "sharded"])
@pytest.mark.parametrize("wrap", [lambda f: f, replayed], ids=["eager", "replayed"])
def test_checkpoint_draws_the_same_mask_again(mesh, reentrant, place, wrap):
    step, x = wrap(checkpointed), place(torch.ones(256))
    found = [list(map(everywhere, step(x, reentrant))) for _ in range(4)]
    assert all(result == gradient for result, gradient in found)
    assert len({piece for result, _ in found for piece in result}) == (16 if x.sharding is None else 8)


@both_checkpoints
def test_seeded_procs_draw_what_a_local_program_does(procs, reentrant):
    def run():
        return [checkpointed(torch.ones(64), reentrant) for _ in range(2)], torch.randn(20)

    torch.manual_seed(7)
    expected = run()
    with procs.activate():
        set_manual_seed_remote(7)
        found = run()
    assert_close(inspect(found, a=1), expected)


def test_the_controllers_generator_can_be_seeded_saved_and_forked(mesh):
    def run():
        return everywhere(torch.rand(8)) + everywhere(torch.randperm(20))

    torch.manual_seed(1)
    first, state = run(), torch.get_rng_state()
    with torch.random.fork_rng(devices=[]):
        second = run()
    assert run() == second
    torch.set_rng_state(state)
    assert run() == second
    assert len({*first, *second, *run()}) == 24
    torch.manual_seed(1)
    assert run() == first


def test_a_replay_draws_what_ordinary_code_does(unseeded):
    def run(step):
        torch.manual_seed(2)
        return [everywhere(step()) for _ in range(4)]

    def noise():
        return torch.rand(4) + torch.randn(4)

    with unseeded.activate():
        assert run(replayed(noise)) == run(noise)


def test_seeding_the_procs_anew_outranks_the_controllers_seed(active):
    def run(seed):
        torch.manual_seed(0)
        set_manual_seed_remote(seed, active.rank_tensor(()))
        return everywhere(torch.rand(8)), everywhere(torch.rand_like(shard(torch.ones(8), a=0)))

    first, second = run(1), run(2)
    assert (run(1), first[0] != second[0], first[1] != second[1]) == (first, True, True)


def test_checkpoint_survives_seeding_between_its_passes(spawn_procs):
    with spawn_procs({"n": 1}).activate():
        for between in (get_rng_state_remote, lambda: set_manual_seed_remote(1)):
            x = torch.ones(64, requires_grad=True)
            y = checkpoint(masked, x, use_reentrant=False)
            between()
            y.sum().backward()
            assert everywhere(y) == everywhere(x.grad / 2)
        y = checkpoint(masked, x, use_reentrant=False)
        for _ in range(KEPT):
            torch.rand(1)
        y.sum().backward()
        with pytest.raises(RemoteException, match="cannot draw the same numbers again"):
            inspect(x.grad)


@both_checkpoints
def test_a_function_may_not_draw_under_checkpoint(active, reentrant):
    def gradient(function):
        x, factor = torch.ones(4, requires_grad=True), remote(function, propagate=torch.clone)
        checkpoint(lambda x: x * factor(x.detach()), x, use_reentrant=reentrant).sum().backward()
        return inspect(x.grad).tolist()

    assert gradient(lambda x: x + 1) == [2] * 4
    with pytest.raises(RemoteException, match="draws random numbers"):
        gradient(lambda x: torch.rand_like(x))


@pytest.mark.parametrize("axes", [{}, {"a": 0}, {"b": 1}, {"a": 0, "b": 1}], ids=str)
def test_copies_of_a_shard_draw_alike_and_other_shards_do_not(mesh, axes):
    x = shard(torch.full((16, 16), 0.5), **axes)
    for function, _ in itertools.product(
        [dropout, torch.randn_like, torch.bernoulli, lambda x: x.clone().uniform_()], range(2)
    ):
        shards = [(a * ("a" in axes), b * ("b" in axes)) for a in (0, 1) for b in (0, 1)]
        found = everywhere(function(x))
        assert len(set(found)) == len(set(shards)) == len(set(zip(shards, found, strict=True)))


@pytest.mark.parametrize("function", [dropout, lambda x: torch.native_dropout(x, 0.5, True)[0]])
def test_dropout_of_a_pending_sum(mesh, function):
    x = shard(torch.ones(16, 2), a=1) @ shard(torch.ones(2, 16), a=0)
    assert isinstance(x.sharding["a"], str)
    for inference in (False, False, True):
        with torch.inference_mode(inference):
            (found,) = set(everywhere(function(x).full_tensor()))
        assert set(found) == {0, 4}


def test_attention_without_dropout_draws_nothing(active):
    x, state = torch.ones(1, 1, 2, 4), torch.get_rng_state()
    y = scaled_dot_product_attention(x, x, x) + shard(x, a=2)
    assert (y.sum().item(), torch.get_rng_state().equal(state)) == (16, True)
