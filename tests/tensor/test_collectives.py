"""Reductions, and sends between meshes."""

import functools

import pytest
import torch

from viceroy.tensor import Stream, inspect, reduce, reduce_, slice_mesh, to_mesh

pytestmark = pytest.mark.slow


def everywhere(tensor):
    """Each proc's value, in order of rank."""
    points = [{}]
    for dim, size in tensor.mesh.sizes.items():
        points = [{**point, dim: index} for point in points for index in range(size)]
    return [inspect(tensor, point).tolist() for point in points]


@pytest.mark.parametrize(
    ("reduction", "combine"),
    [
        ("sum", int.__add__),
        ("product", int.__mul__),
        ("min", min),
        ("max", max),
        ("band", int.__and__),
        ("bor", int.__or__),
        ("bxor", int.__xor__),
    ],
)
def test_reductions(active, reduction, combine):
    x = active.rank_tensor(()) * 3 + 5
    assert everywhere(x.reduce("b", reduction)) == [combine(5, 8)] * 2 + [combine(11, 14)] * 2
    assert everywhere(x.reduce((), reduction)) == [functools.reduce(combine, [5, 8, 11, 14])] * 4
    assert everywhere(x) == [5, 8, 11, 14]


def test_scatter_stack_and_both(active):
    x = torch.tensor([0.0, 10.0]) + active.rank_tensor(())
    assert everywhere(x.reduce("a", "avg")) == [[1, 11], [2, 12]] * 2
    assert everywhere(x.reduce("b", scatter=True)) == [1, 21, 5, 25]
    assert everywhere(x.reduce("a", "avg", scatter=True)) == [1, 2, 11, 12]
    assert everywhere(x.reduce("a", "stack")) == [[[0, 10], [2, 12]], [[1, 11], [3, 13]]] * 2
    assert everywhere(x.reduce("b", "stack", scatter=True)) == [[0, 1], [10, 11], [2, 3], [12, 13]]


def test_in_place_out_and_trees(active):
    table = torch.zeros(2, 2) + active.rank_tensor("b")
    column = table[:, 0]
    assert column.reduce_("b") is column
    assert everywhere(table)[:2] == [[[1, 0], [1, 0]], [[1, 1], [1, 1]]]
    assert column.reduce("a", out=table[:, 1]).shape == (2,)
    assert everywhere(table) == [[[1, 2], [1, 2]]] * 4
    tree = {"x": torch.ones(1), "rest": [torch.ones(1), 3]}
    summed = reduce(tree, ("a", "b"))
    reduce_(tree, "a")
    assert (inspect(summed)["x"].item(), summed["rest"][1], inspect(tree)["rest"][0].item()) == (4, 3, 2)


def test_on_a_view_of_the_procs(procs):
    with procs.flatten("all").split(all=("x", "y"), y=2).slice(y=1).activate():
        assert everywhere(torch.ones(()).reduce("x")) == [2, 2]


def test_bad_reductions(active):
    x = torch.ones(3)
    for misuse, error, text in [
        (lambda: x.reduce("c"), KeyError, "'c'"),
        (lambda: x.reduce("a", "mean"), ValueError, "'mean'"),
        (lambda: x.reduce((), "stack"), ValueError, "one dimension"),
        (lambda: x.reduce(("a", "b"), scatter=True), ValueError, "one dimension"),
        (lambda: x.reduce("a", scatter=True), TypeError, "first axis"),
        (lambda: x.reduce("a", mesh=active), NotImplementedError, "mesh="),
        (lambda: x.reduce("a", "bor"), TypeError, "float32"),
        (lambda: x.reduce("a", out=torch.ones(2)), TypeError, "out is"),
        (lambda: x[:2].reduce_("a", scatter=True), ValueError, "scatter"),
        (lambda: torch.ones(1, requires_grad=True).reduce("a"), TypeError, "requires grad"),
    ]:
        with pytest.raises(error, match=text):
            misuse()


def test_to_mesh(procs):
    top, bottom, x = procs.slice(a=0), procs.slice(a=1), procs.rank_tensor(()) + 10
    lower = x.slice_mesh(a=0).to_mesh(bottom)
    x += 100  # A send has taken its value by now.
    assert (lower.mesh, everywhere(lower)) == (bottom, [10, 11])
    assert everywhere(lower.to_mesh(procs)) == [10, 11, 10, 11]
    assert everywhere(slice_mesh([x], a=1, b=0).to_mesh(procs)[0]) == [112] * 4
    assert everywhere(to_mesh({"x": lower > 10}, top)["x"]) == [False, True]
    swapped = procs.rename(a="b", b="a")
    assert everywhere(x.to_mesh(swapped)) == [110, 112, 111, 113]
    moved = lower.to_mesh(top, stream := Stream("receiver"))
    assert (moved.stream, everywhere(moved)) == (stream, [10, 11])
    with pytest.raises(ValueError, match="each dimension"):
        x.to_mesh(top)


def test_to_mesh_keeps_to_one_spawn(procs, spawn_procs):
    with pytest.raises(ValueError, match="one spawn_procs"):
        procs.rank_tensor("a").to_mesh(spawn_procs({"a": 1}))
