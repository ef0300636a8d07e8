"""Blocks that are recorded once."""

import copy
import dataclasses
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from viceroy.tensor import RemoteException, Stream, inspect, replayed, shard

pytestmark = pytest.mark.slow


def test_python_runs_twice_for_each_signature_and_results_stay_apart(active):
    runs, total = [], torch.zeros(())

    @replayed
    def step(x, factor):
        runs.append(factor)
        total.add_(x.sum().reduce(()))
        return {"scaled": x * factor, "view": x[:1], "note": "text"}

    inputs = [torch.full((2,), float(value)) for value in range(6)]
    results = [step(x, factor=3) for x in inputs]
    assert [inspect(result["scaled"])[0].item() for result in results] == [0, 3, 6, 9, 12, 15]
    assert (runs, total.item(), results[5]["note"]) == ([3, 3], 120, "text")
    results[5]["view"].zero_()
    assert inspect(inputs[5]).tolist() == [0, 5]
    assert inspect(step(inputs[1], factor=4)["scaled"]).tolist() == [4, 4]
    assert runs == [3, 3, 4]


def test_a_replay_is_one_short_message(active, monkeypatch):
    @replayed
    def step(x):
        for _ in range(3000):
            x = x + 1
        return x

    x = step(step(torch.zeros(1)))
    inspect(x)
    run, sent = x._ref.place.outbox.engine.workers.run, []
    call = run.call
    monkeypatch.setattr(run, "call", lambda batch: sent.append(batch[0][1]) or call(batch))
    assert inspect(step(x)).item() == 9000
    assert sum(len(ops) for ops in sent) < 20


@pytest.mark.parametrize("clear_first", [False, True])
def test_a_training_step(active, clear_first):
    def train(wrap):
        layer, runs = nn.Linear(2, 1), []
        for parameter in layer.parameters():
            nn.init.ones_(parameter)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.01, momentum=0.9)

        @wrap
        def step(x):
            runs.append(1)
            if clear_first:
                optimizer.zero_grad()
            layer(x).square().sum().backward()
            optimizer.step()
            if not clear_first:
                optimizer.zero_grad()

        for value in range(6):
            step(torch.full((2,), float(value)))
        return inspect([layer.weight, layer.weight.grad]), len(runs)

    (found, runs), (expected, _) = train(replayed), train(lambda step: step)
    assert (str(found), runs) == (str(expected), 2)


def test_a_block_whose_tensors_are_replaced_is_still_right(active):
    state = {"x": torch.zeros(1)}

    @replayed
    def step():
        state["x"] = state["x"] + 1

    with pytest.warns(UserWarning, match="cannot be replayed"):  # noqa: PT031
        for _ in range(9):
            step()
    assert inspect(state["x"]).item() == 9


def test_a_failure_in_one_replay_spares_the_next(active):
    table = torch.arange(3)
    look_up = replayed(lambda index: table[index].reduce(()))
    results = [look_up(torch.tensor([index])) for index in (0, 0, 1, 5, 2)]
    with pytest.raises(RemoteException, match="out of bounds"):
        inspect(results[3])
    assert (results[2].item(), results[4].item()) == (4, 8)


def test_what_cannot_be_replayed_is_refused(procs):
    local = torch.zeros(1)
    with procs.activate():
        layer, x, side = nn.Linear(1, 1), torch.ones(1), Stream("recorded")
        layer(x).backward()
        for function, error, text in [
            (lambda: x.item(), NotImplementedError, "value"),
            (torch.optim.Adam(layer.parameters()).step, NotImplementedError, "fused=True"),
            (lambda: local.add_(1), RuntimeError, "local tensor"),
            (lambda: side.borrow(x)[1].drop(), NotImplementedError, "one stream"),
        ]:
            (step := replayed(function))()
            with pytest.raises(error, match=text):
                step()
        with pytest.raises(TypeError, match="requires grad"):
            replayed(torch.neg)(layer.weight)
        assert inspect(x + 1).item() == 2


def descend(optimizer, wrap, place=torch.clone, rate=None, **options):
    """Gives the weights after six steps at a falling rate, and how often Python ran."""
    weight, runs = place(torch.arange(4.0)).requires_grad_(), []
    optimizer = optimizer([weight], torch.tensor(0.1) if rate is None else rate, **options)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)

    @wrap
    def step():
        runs.append(1)
        weight.square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(6):
        step()
        schedule.step()
    return inspect(weight.detach()), len(runs)


@pytest.mark.parametrize(
    ("name", "options", "place"),
    [
        ("SGD", {}, torch.clone),
        ("SGD", {"momentum": 0.9}, torch.clone),
        ("Adam", {}, torch.clone),
        ("AdamW", {}, torch.clone),
        ("Adagrad", {}, torch.clone),
        ("AdamW", {}, lambda weight: shard(weight, a=0)),
    ],
)
def test_a_learning_rate_in_a_tensor_changes_later_replays(procs, name, options, place):
    optimizer = getattr(torch.optim, name)
    expected, _ = descend(optimizer, lambda step: step, fused=True, **options)
    with procs.activate():
        found, runs = descend(optimizer, replayed, place, fused=True, **options)
    assert_close(found, expected)
    assert runs == 2


@pytest.mark.parametrize("fused", [False, True])
def test_a_local_tensor_that_changes_is_not_frozen(procs, fused):
    expected, _ = descend(torch.optim.SGD, lambda step: step, fused=fused)
    rate = torch.tensor(0.1)
    with procs.activate():
        found, _ = descend(torch.optim.SGD, replayed, rate=rate, fused=fused)
    assert_close(found, expected)


def test_a_learning_rate_in_a_float_is_not_frozen(procs):
    expected, _ = descend(torch.optim.SGD, lambda step: step, rate=0.1)
    with procs.activate():
        found, _ = descend(torch.optim.SGD, replayed, rate=0.1)
    assert_close(found, expected)


def test_a_module_s_mode_is_not_frozen(active):
    model, runs = nn.Sequential(nn.Dropout(1.0)), []
    forward = replayed(lambda x: runs.append(1) or nn.ReLU()(model(x)))
    for training in (True, False, True):
        model.train(training)
        assert [forward(torch.ones(())).item() for _ in range(4)] == [0 if training else 1] * 4
    assert len(runs) == 6


def test_a_function_that_sets_the_mode_itself_is_replayed(active):
    model, runs = nn.Dropout(1.0), []

    @replayed
    def evaluate(x):
        runs.append(1)
        x = model.eval()(x)
        model.train()
        return x

    assert ([evaluate(torch.ones(())).item() for _ in range(4)], len(runs)) == ([1] * 4, 2)


def beside_plain_python(procs, program):
    """Checks that the program gives the same locally and replayed. Returns how often Python ran."""
    expected, runs = program(lambda step: step), []
    with procs.activate():
        found = inspect(program(lambda step: replayed(lambda *args: runs.append(1) or step(*args))))
    assert_close(found, expected)
    return len(runs)


CHANGES = {
    "frozen": lambda model, _: model["a"].requires_grad_(False),
    "thawed": lambda model, _: setattr(model["b"], "requires_grad", True),
    "transposed": lambda model, _: model["c"].t_(),
    "given other data": lambda model, _: setattr(model["a"], "data", torch.ones(2, 2)),
    "given a gradient": lambda model, _: model["a"].sum().backward(),
    "left out of the optimizer": lambda _, optimizer: optimizer.param_groups[0]["params"].pop(0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_tensor_that_is_changed_in_place_is_not_frozen(procs, change):
    def program(wrap):
        model = nn.ParameterDict({name: torch.arange(4.0).reshape(2, 2) / 4 for name in "abcd"})
        model["b"].requires_grad = model["c"].requires_grad = False
        optimizer, saved = torch.optim.SGD(model.parameters(), 0.1), model.state_dict()

        @wrap
        def step():
            (model["a"] @ model["b"] @ model["c"].detach() + model["d"]).square().sum().backward()
            optimizer.step()
            model.zero_grad()

        for number in range(8):
            if number == 4:
                CHANGES[change](model, optimizer)
            step()
        return model.state_dict(), saved  # The latter keeps the old values alive.

    assert beside_plain_python(procs, program) == 4


@pytest.mark.filterwarnings("ignore:this function cannot be replayed")
@pytest.mark.parametrize("clears", [{1}, {3}, {1, 2, 3}])
def test_gradients_add_up_until_they_are_cleared(procs, clears):
    def program(wrap):
        weight, kept = torch.ones(2, requires_grad=True), []
        step = wrap(lambda: weight.square().sum().backward())
        for number in range(6):
            if number in clears:
                kept.append(weight.grad)
                weight.grad = None
            step()
        return weight.grad, kept

    beside_plain_python(procs, program)


def test_a_function_that_freezes_a_tensor_itself_is_replayed(procs):
    def program(wrap):
        weights = [torch.ones(2, requires_grad=True) for _ in range(2)]

        @wrap
        def step(side):
            weights[side].requires_grad_(True), weights[1 - side].requires_grad_(False)
            (weights[0] * weights[1]).sum().backward()
            weights[side].detach().sub_(weights[side].grad, alpha=0.1)
            weights[side].grad = None

        for number in range(11):
            step(number % 2)
        return [weight.detach() for weight in weights], torch.tensor([w.requires_grad for w in weights])

    assert beside_plain_python(procs, program) == 4


def test_an_evaluation_is_replayed_whatever_becomes_of_the_gradients(procs):
    def program(wrap):
        weight, found = torch.ones(2, requires_grad=True), []
        evaluate = wrap(lambda: (weight * 2).detach())
        for _ in range(5):
            weight.grad = None
            weight.square().sum().backward()
            weight.detach().sub_(weight.grad, alpha=0.1)
            found.append(evaluate())
        return found

    assert beside_plain_python(procs, program) == 2


def test_the_caller_sees_an_argument_s_new_layout(procs):
    def program(wrap):
        step, inputs = wrap(lambda x: x.t_() * 2), [torch.arange(6.0).reshape(2, 3) + i for i in range(4)]
        return [step(x) for x in inputs], inputs

    assert beside_plain_python(procs, program) == 2


def test_an_unfused_optimizer_cannot_read_its_learning_rate(active):
    with pytest.raises(NotImplementedError, match="fused=True"):
        descend(torch.optim.SGD, replayed)


def test_a_method_is_recorded_for_each_instance(active):
    @dataclasses.dataclass
    class Counter:
        """All are equal, and none is hashable."""

        def __post_init__(self):
            self.total, self.runs = torch.zeros(()), 0

        @replayed
        def add(self, x):
            self.runs += 1
            return self.total.add_(x) * 1

    first, second = Counter(), Counter()
    for _ in range(4):
        first.add(torch.tensor(1.0))
        Counter.add(second, torch.tensor(10.0))
    third = copy.deepcopy(first)
    totals = [counter.add(torch.tensor(2.0)).item() for counter in (first, second, third)]
    assert (totals, first.runs, second.runs, third.runs) == ([6, 42, 6], 2, 2, 3)
    gone = weakref.ref(first), weakref.ref(first.total._ref)
    del first
    assert [weak() for weak in gone] == [None, None]
