"""Ordinary torch code on placeholders."""

import asyncio
import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import viceroy
from viceroy.builtins.random import get_rng_state_remote, set_manual_seed_remote, set_rng_state_remote
from viceroy.tensor import (
    Tensor,
    coalescing,
    fetch_shard,
    get_active_mesh,
    grad_function,
    grad_generator,
    inspect,
    no_mesh,
    to_mesh,
)


def test_factories_follow_the_active_mesh(procs):
    row = procs.slice(a=1)
    with procs.activate():
        x = torch.arange(6.0).view(2, 3)
        with row.activate():
            assert torch.ones(1).mesh == get_active_mesh() == row
            assert (x + 1).mesh == procs
        with no_mesh.activate():
            assert type(torch.ones(1)) is torch.Tensor
    assert isinstance(x, viceroy.Tensor)
    assert (x.shape, x.T.stride(), x.dtype) == ((2, 3), (1, 3), torch.float32)
    assert type(torch.ones(1)) is torch.Tensor
    assert inspect(x.T * 2).tolist() == [[0, 6], [2, 8], [4, 10]]
    with pytest.raises(ValueError, match="no mesh is active"):
        get_active_mesh()


def test_each_proc_has_its_own_value(active):
    ranks = active.rank_tensors()
    x = 10 * ranks["a"] + ranks["b"]
    assert [inspect(x, a=a, b=b).item() for a in (0, 1) for b in (0, 1)] == [0, 1, 10, 11]
    assert inspect(active.rank_tensor(("b", "a")), {"b": 1}).item() == 2
    assert active.to_table().split() == ["b=0", "b=1", "a=0", "0.0", "0.1", "a=1", "0.2", "0.3"]
    with pytest.raises(KeyError, match="'c'"):
        inspect(x, c=0)
    with pytest.raises(IndexError, match="a=2"):
        inspect(x, a=2)


def test_a_fetch_keeps_containers_and_modules_and_can_be_awaited(active):
    layer = nn.Linear(2, 2)
    nn.init.constant_(layer.weight, 3)
    found = inspect({"pair": (torch.ones(2), "text"), "layer": layer})
    assert type(found["pair"][0]) is torch.Tensor
    assert (found["pair"][1], found["layer"].weight.tolist()) == ("text", [[3, 3], [3, 3]])
    assert inspect([5]) == [5]

    async def wait(future):
        return await future

    assert asyncio.run(wait(fetch_shard(torch.full((), 7)))).item() == 7


def edits():
    x = torch.zeros(3, 4)
    x[1].add_(2)
    x.T[0] = torch.tensor([1.0, 2.0, 3.0])
    x[[0, 2], [1, 3]] = -1
    before = x.detach()
    x.t_().unsqueeze_(0)
    grown = torch.empty(0)
    torch.mul(x, 2, out=grown)
    with torch.inference_mode():
        flat = before.reshape(-1)
    z = torch.tensor([1 + 2j]).conj()
    return (
        x,
        before,
        grown,
        flat,
        z,
        z * z,
        z.imag,
        torch.full((), -0.0).signbit(),
        x[x > 0],
        x.max(1).indices,
    )


def test_views_in_place_updates_and_changes_of_shape(procs):
    with procs.activate():
        there = [edits() for _ in range(2)]  # The second time, from the cache.
    assert [t.shape for t in there[1]] == [t.shape for t in edits()]
    assert_close(inspect(there), [edits()] * 2)


def test_data_is_copied_when_it_is_given(procs):
    source = torch.ones(1 << 16)
    with coalescing():
        sent = to_mesh(source, procs)
        source.zero_()
    assert inspect(sent.sum()) == 1 << 16


def test_the_default_dtype_is_the_controllers(active):
    torch.set_default_dtype(torch.float64)
    try:
        third = torch.full((1,), 1 / 3)
    finally:
        torch.set_default_dtype(torch.float32)
    assert inspect(third).item() == 1 / 3


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (torch.optim.SGD, {"momentum": 0.9}),
        (torch.optim.AdamW, {}),
        (torch.optim.AdamW, {"foreach": True}),
        (torch.optim.AdamW, {"fused": True}),
    ],
)
def test_training_matches_one_process(procs, optimizer, options):
    def train(model, x):
        stepper = optimizer(model.parameters(), lr=0.1, **options)
        schedule = torch.optim.lr_scheduler.ExponentialLR(stepper, 0.5)
        with coalescing():  # It refuses any wait for a value.
            for _ in range(4):
                stepper.zero_grad()
                model(x).square().mean().backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                stepper.step()
                schedule.step()
        return model.state_dict()

    torch.manual_seed(0)
    here = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1)).double()
    x = torch.randn(5, 4).double()
    with procs.activate():
        there = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))
        there = copy.deepcopy(there.double())
        there.load_state_dict(to_mesh(here.state_dict(), procs))
        trained = train(there, to_mesh(x, procs))
    assert_close(inspect(trained), train(here, x))


def test_a_value_can_be_read_only_if_all_procs_have_it(active):
    assert (torch.ones(3).sum().item(), torch.arange(2).tolist(), f"{torch.ones(()):.1f}") == (
        3,
        [0, 1],
        "1.0",
    )
    with pytest.raises(ValueError, match="differs between procs"):
        active.rank_tensor("a").item()
    with pytest.raises(ValueError, match="same shapes"):
        (torch.arange(2) <= active.rank_tensor("a")).nonzero()
    counter = torch.tensor(1)
    counter += active.rank_tensor("a").reduce(())
    assert counter.item() == 3


def test_misuse_fails_at_its_line(procs):
    local = torch.ones(2)
    with procs.slice(a=0).activate():
        other = torch.ones(2)
    with procs.activate():
        x, gone = torch.ones(2), torch.ones(2)
        gone.drop()
        for misuse, error, text in [
            (lambda: x + local, TypeError, "with a local one"),
            (lambda: local * x, TypeError, "with a local one"),
            (lambda: local.copy_(x), TypeError, "with a local one"),
            (lambda: x - other, TypeError, "two meshes"),
            (lambda: torch.cat([x, other]), TypeError, "two meshes"),
            (lambda: gone + 1, TypeError, "dropped"),
            (lambda: inspect(gone), TypeError, "dropped"),
            (lambda: torch.rand(2, generator=torch.Generator()), TypeError, "Generator"),
            (lambda: x @ torch.ones(3), RuntimeError, "size"),
            (lambda: x.to_sparse(), NotImplementedError, "sparse"),
        ]:
            with pytest.raises(error, match=text):
                misuse()
        assert inspect(x + 1).tolist() == [2, 2]


def test_coalescing_sends_one_batch(active):
    x = torch.zeros(1)
    engine = x._ref.place.outbox.engine
    inspect(x)
    with coalescing():
        with engine._lock:  # A batch of frees may be on its way out.
            before = engine.batches
        for _ in range(2000):
            x = x + 1
        with pytest.raises(NotImplementedError, match="coalescing"):
            inspect(x)
        assert engine.batches == before
    assert inspect(x).item() == 2000


def test_remote_seeding(active):
    set_manual_seed_remote(5, active.rank_tensor("b"))
    state, first = get_rng_state_remote(), torch.rand(3)
    set_rng_state_remote(state)
    found = [inspect((first, torch.rand(3) if b == 0 else first), b=b) for b in (0, 1)]
    with no_mesh.activate():
        for b in (0, 1):
            assert_close(found[b], [torch.rand(3, generator=torch.Generator().manual_seed(5 + b))] * 2)


def test_grad_generator_goes_only_as_far_as_it_is_asked(active):
    reached = []

    @grad_function
    def noted(x):
        return x * 1, lambda grad: reached.append(True) or 10 * grad

    early, late, unused = (torch.full((2,), value, requires_grad=True) for value in (2.0, 3.0, 4.0))
    grads = grad_generator((noted(early) * late).sum(), [late, early, unused])
    assert isinstance(first := next(grads), Tensor)
    assert not reached
    second, third = grads
    assert reached
    assert (inspect(first).tolist(), inspect(second).tolist(), third) == ([2, 2], [30, 30], None)
    abandoned = grad_generator((noted(early) * late).sum(), [late, early])
    next(abandoned)
    abandoned.close()
    assert (len(reached), early.grad) == (1, None)


def test_monarchs_names_are_lazy(tmp_path):
    (tmp_path / "program.py").write_text(
        """
import sys, monarch, monarch.actor
assert "torch" not in sys.modules and "viceroy.tensor" not in sys.modules
import torch
from monarch import fetch_shard, no_mesh, remote, Stream, Tensor
from monarch.builtins.log import log_remote
procs = monarch.actor.this_proc()
with procs.activate():
    log_remote("the proc has %s", x := torch.ones(1))
    print(isinstance(x, Tensor), isinstance(fetch_shard(x), monarch.Future), monarch.inspect(x + 1))
"""
    )
    command = [sys.executable, "-m", "viceroy", "run", "--as-monarch", tmp_path / "program.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)
    assert (done.returncode, done.stdout) == (0, "True True tensor([2.])\n"), done.stderr
    assert "the proc has tensor([1.])" in done.stderr
