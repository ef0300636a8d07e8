"""PyTorch's own database of operators, run through the engine and compared with local results."""

import collections
import random
import warnings

import pytest
import torch
from torch.testing import assert_close
from torch.utils import _pytree as pytree

from viceroy.actor import Actor, endpoint
from viceroy.builtins.random import set_manual_seed_remote
from viceroy.tensor import Tensor, inspect, to_mesh

pytestmark = pytest.mark.slow

SEED = 42  # The database's own, for random operators.

# The operators that do not pass, by cause.
KNOWN = {
    "sparse layouts": "sparse.sampled_addmm sparse.mm.reduce to_sparse",
    "torch reads the memory of the indices without dispatching": "tensor_split",
    "they need a GPU, in one process too": """
        jiterator_unary jiterator_binary jiterator_4inputs_with_extra_args jiterator_binary_return_by_ref
        jiterator_2inputs_2outputs
    """,
}


def distributed(tensor, procs):
    """A copy with the same strides and offset, since some operators read those."""
    if tensor.layout != torch.strided:
        return to_mesh(tensor, procs)
    flat = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
    view = to_mesh(flat, procs).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return (view.conj() if tensor.is_conj() else view).detach().requires_grad_(tensor.requires_grad)


def evaluate(op, arguments):
    """The results, the inputs afterwards, and the gradients of the results' sum."""
    first, args, kwargs = arguments
    results = op(first, *args, **kwargs)
    inputs = [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    roots = [leaf for leaf in pytree.tree_leaves(results) if getattr(leaf, "requires_grad", False)]
    wanted, grads = [tensor for tensor in inputs if tensor.requires_grad], ()
    if roots and wanted:
        grads = torch.autograd.grad(roots, wanted, list(map(torch.ones_like, roots)), allow_unused=True)
    return pytree.tree_leaves([results, inputs, grads])


def compare(op, sample, procs):
    """Returns False if the sample does not run locally either."""
    arguments = sample.input, sample.args, sample.kwargs
    # Twice: a worker checks an operation the first time, and compiles it for the next.
    copies = [
        pytree.tree_map_only(torch.Tensor, lambda t: distributed(t, procs), arguments) for _ in range(2)
    ]
    try:
        torch.manual_seed(SEED)
        expected = evaluate(op, arguments)
    except Exception:
        return False
    for copy in copies:
        with procs.activate():
            set_manual_seed_remote(SEED)
            placeholders = evaluate(op, copy)
        for placeholder, found, wanted in zip(
            placeholders, inspect(placeholders, n=1), expected, strict=True
        ):
            if not isinstance(wanted, torch.Tensor):
                assert repr(found) == repr(wanted)
                continue
            assert isinstance(placeholder, Tensor), "a result was computed by the controller"
            assert (placeholder.shape, placeholder.dtype) == (wanted.shape, wanted.dtype)
            if "empty" not in op.name:  # Uninitialized.
                assert_close(found, wanted.detach(), equal_nan=True)
    return True


class Comparer(Actor):
    """The database changes torch's global settings, so it gets a process of its own."""

    @endpoint
    def run(self, procs, operators, samples):
        from torch.testing._internal.common_methods_invocations import op_db

        warnings.simplefilter("ignore")
        on_cpu = [op for op in op_db if op.supported_dtypes("cpu")]
        chosen = random.Random(0).sample(on_cpu, operators) if operators else on_cpu
        return {op.full_name: self.check(op, procs, samples) for op in chosen}

    def check(self, op, procs, count):
        """How many samples passed, or what went wrong."""
        supported = op.supported_dtypes("cpu")
        dtype = next((d for d in (torch.float32, torch.int64) if d in supported), min(supported, key=str))
        differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        samples = list(
            op.sample_inputs("cpu", dtype, requires_grad=differentiable and dtype.is_floating_point)
        )
        try:
            picked = random.Random(0).sample(samples, min(count, len(samples)))
            return sum(compare(op, sample, procs) for sample in picked) or "no sample runs locally"
        except Exception as error:
            return repr(getattr(error, "exception", error))[:300]


def sweep(spawn_procs, operators, samples):
    comparer = spawn_procs({}).spawn("comparer", Comparer)
    outcomes = comparer.run.call_one(spawn_procs({"n": 2}), operators, samples).get(3000)
    failures = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, str)}
    causes = {name: cause for cause, names in KNOWN.items() for name in names.split()}
    passed = [outcome for outcome in outcomes.values() if isinstance(outcome, int)]
    print(f"{len(passed)} of {len(outcomes)} operators pass, on {sum(passed)} samples")
    for cause, count in collections.Counter(map(causes.get, failures)).most_common():
        print(f"{count}: {cause}")
    unexplained = "\n".join(f"{name}: {error}" for name, error in failures.items() if name not in causes)
    assert not unexplained, unexplained
    assert not (causes.keys() & outcomes.keys()) - failures.keys(), "these pass now"
    return len(passed)


def test_a_seeded_sample(spawn_procs):
    assert sweep(spawn_procs, operators=40, samples=2) >= 35


@pytest.mark.heavy
@pytest.mark.timeout(3000)
def test_every_operator(spawn_procs):
    assert sweep(spawn_procs, operators=None, samples=8) >= 600
