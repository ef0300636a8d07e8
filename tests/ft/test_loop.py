"""`ft.Loop` in one process."""

import copy
from itertools import islice

import pytest
import torch
from restarts import Fault, Launch
from runs import needs_gpu
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from viceroy import ft
from viceroy.ft import protection


@pytest.fixture
def launch(tmp_path, monkeypatch):
    return Launch(tmp_path, monkeypatch)


def parts(width=8, data=0, samples=20):
    inputs = torch.randn(samples, 4, generator=torch.Generator().manual_seed(data))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, 1))
    return (
        model,
        torch.optim.AdamW(model.parameters(), 0.01),
        DataLoader(TensorDataset(inputs), 4, shuffle=True),
    )


def busy_script(fault_at=None, **options):
    """It has much that it does not name, accumulates by `enumerate`, and changes things atop each epoch."""
    model, optimizer, loader = parts(**options)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    average, scaler = (
        torch.optim.swa_utils.AveragedModel(model),
        torch.amp.GradScaler("cpu", growth_interval=2),
    )
    losses, noise = [], torch.Generator().manual_seed(1)
    loop = ft.Loop(model, optimizer, state={"losses": losses, "noise": noise})
    for epoch in loop.epochs(3):
        if epoch:
            schedule.step()
            with torch.no_grad():
                model[0].weight.mul_(0.9)
        for index, (x,) in enumerate(each for each in loop.batches(loader)):
            if fault_at == (epoch, index):
                raise Fault
            loss = model(x + torch.rand(4, generator=noise)).square().mean()
            scaler.scale(loss).backward()
            losses.append(loss.item())
            if index % 2 or index + 1 == len(loader):
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad(set_to_none=False)
                average.update_parameters(model)
    tensors = [each.tolist() for module in (model, average) for each in module.state_dict().values()]
    return loop.step, losses, tensors, scaler.get_scale(), torch.rand(()).item()


@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_a_restored_loop_ends_as_an_undisturbed_one(launch, tier):
    launch.host = launch.host if tier == "memory" else None
    for place in [(0, 3), (1, 0), (1, 4), (2, 1)]:
        with pytest.raises(Fault):
            launch(busy_script, place)
    assert launch(busy_script) == busy_script()
    assert [(each["step"], each["tier"]) for each in launch.all("restored")] == [
        (n, tier) for n in (1, 3, 5, 6)
    ]
    assert {"StepLR of optimizer", "GradScaler", "losses"} <= set(launch.all("protected")[0]["state"])


def test_a_damaged_checkpoint_gives_way_to_the_one_before(launch, tmp_path):
    launch.host = None
    with pytest.raises(Fault):
        launch(busy_script, (1, 4))
    (tmp_path / "step-000000005/rank-0.safetensors").write_bytes(b"nothing")
    assert launch(busy_script) == busy_script()
    assert launch.all("restored")[0]["step"] == 4


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"width": 6}, r"model\.0\.weight was .*\[8, 4\].*now .*\[6, 4\]"),
        ({"samples": 24}, r"had \[5, 20\] batches and samples, and now has \[6, 24\]"),
        ({"data": 1}, "batch 2 of epoch 0 is another"),
    ],
)
def test_another_model_or_other_data_is_refused(launch, change, named):
    with pytest.raises(Fault):
        launch(busy_script, (0, 3))
    with pytest.raises(RuntimeError, match=named):
        launch(busy_script, **change)
    assert launch.all("fatal")
    assert launch(busy_script) == busy_script()


def test_a_restart_passes_through_an_earlier_training(launch):
    def twice(fault_at=None):
        return busy_script(), busy_script(fault_at, width=6)

    with pytest.raises(Fault):
        launch(twice, (1, 3))
    assert launch(twice) == twice()
    assert [(each["step"], each["tier"]) for each in launch.all("restored")] == [(9 + 4, "memory")]


def simple_script(after_step=lambda model, optimizer: None, before_backward=False, read_twice=False):
    model, optimizer, loader = parts()
    twin = copy.deepcopy(model)
    loop = ft.Loop(model, optimizer)
    for _ in loop.epochs(9):
        for (x,) in loop.batches(loader):
            if before_backward:
                optimizer.step()
            optimizer.zero_grad()
            model(x).sum().backward()
            if not before_backward:
                optimizer.step()
            after_step(twin, optimizer)
        if read_twice:
            list(loop.batches(loader))


@pytest.mark.parametrize(
    "around", [lambda each: zip(each, range(3), strict=False), lambda each: islice(each, 3)]
)
def test_a_count_around_the_batches_is_named(launch, around):
    def script():
        model, optimizer, loader = parts()
        for _ in around(ft.Loop(model, optimizer).batches(loader)):
            optimizer.step()

    with pytest.raises(RuntimeError, match=r"around loop\.batches"):
        launch(script)


def test_a_slice_for_each_step_is_restored(launch):
    def script(fault_at=None):
        model, optimizer, loader = parts()
        loop = ft.Loop(model, optimizer)
        batches = iter(loop.batches(loader))
        while pair := list(islice(batches, 2)):
            if loop.step == fault_at:
                raise Fault
            optimizer.zero_grad()
            sum(model(x).square().mean() for (x,) in pair).backward()
            optimizer.step()
        return [each.tolist() for each in model.parameters()]

    with pytest.raises(Fault):
        launch(script, 1)
    assert launch(script) == script()
    assert launch.all("restored")[0]["step"] == 1


def make_a_scheduler(twin, optimizer):
    twin.schedule = getattr(twin, "schedule", None) or torch.optim.lr_scheduler.StepLR(optimizer, 2)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"after_step": make_a_scheduler}, "StepLR.*ft.Loop was not told"),
        ({"after_step": lambda twin, _: twin[0].weight.data.add_(1)}, "A copy of the Sequential"),
        (
            {"after_step": lambda _, own: torch.optim.SGD(own.param_groups[0]["params"]).step()},
            "optimizer, SGD",
        ),
        ({"before_backward": True}, "gradients that no step has used"),
        ({"read_twice": True}, "twice in one epoch"),
    ],
)
def test_what_a_restart_would_lose_is_named(launch, options, named):
    simple_script(**options)  # With no launcher, nothing restarts.
    with pytest.raises(RuntimeError, match=named):
        launch(simple_script, **options)


def test_state_that_cannot_be_kept_leaves_the_loop_running_and_says_so(launch):
    def script():
        model, optimizer, loader = parts()
        loop = ft.Loop(model, optimizer, state={"odd": {"file": object()}})
        return len(list(loop.batches(loader))), protection.is_active()

    assert launch(script) == (5, False)
    assert "ft.Loop cannot be restored, since state may hold only" in launch.all("unprotected")[0]["cause"]


@pytest.mark.parametrize("changes", [None, "data", "in place"])
def test_a_copy_overlaps_the_next_step_only_if_that_leaves_the_weights_alone(launch, changes):
    """As on a GPU."""

    def script():
        model, optimizer, loader = parts()
        guard = protection.Protection("a loop", model, optimizer)
        guard.restore()
        guard._copier.may_overlap, overlapped = True, []
        for step, (x,) in enumerate(loader, 1):
            if changes:
                (model[0].weight.data if changes == "data" else model[0].weight.detach()).add_(1)
            model(x).sum().backward()
            optimizer.step()
            guard.step_ended(step)
            guard.due()
            guard.prepare(lambda: None)(None, True)
            overlapped.append(guard._copier._checker is not None)
        return overlapped, guard._copier.verdict

    overlapped, verdict = launch(script, every=100)
    assert overlapped == [False, False, *[not changes] * 3]
    assert changes or verdict == (True, 0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("written", ["weight", "variable"])
def test_a_rare_write_through_data_beside_a_copy_happens_once(launch, device, written):
    """The write is too small for a sum of floats to show, and the first steps have none."""

    def script(fails):
        model, table = nn.Embedding(1 << 23, 1, device=device), torch.ones(1 << 23, 1, device=device)
        nn.init.ones_(model.weight)
        optimizer, target = (
            torch.optim.SGD(model.parameters(), 0.1),
            [model.weight, table][written != "weight"],
        )
        guard = protection.Protection("a loop", model, optimizer)
        resumed = guard.restore()
        guard._copier.may_overlap, guard._wishes = True, lambda: [False, False, False, 1]
        for step in range(resumed.step + 1 if resumed else 1, 8):
            if step == 6:
                target.data[-1] += 2**-20
            optimizer.step()
            if step == 6 and fails:
                raise Fault
            table.data[step] = 2
            guard.step_ended(step)
            guard.due()
            guard.prepare(lambda: None)(None, True)
        return target[-1].item()

    with pytest.raises(Fault):
        launch(script, True, every=100)
    assert launch(script, False, every=100) == 1 + 2**-20
    assert [each["tier"] for each in launch.all("restored")] == ["memory"]


@pytest.mark.heavy
def test_a_loop_on_accelerate_is_restored(launch):
    accelerate = pytest.importorskip("accelerate")

    def script(fault_at=None):
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        model, optimizer, loader = parts()
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
        loop = ft.Loop(model, optimizer)
        for epoch in loop.epochs(3):
            for index, (x,) in enumerate(loop.batches(loader)):
                if fault_at == (epoch, index):
                    raise Fault
                with accelerator.accumulate(model):
                    accelerator.backward(model(x).square().mean())
                    optimizer.step()
                    schedule.step()
                    optimizer.zero_grad()
        return loop.step, [each.tolist() for each in model.state_dict().values()]

    for place in [(0, 3), (1, 0), (1, 4)]:
        with pytest.raises(Fault):
            launch(script, place)
    assert launch(script) == script()
    assert [each["step"] for each in launch.all("restored")] == [1, 3, 5]


def test_a_loop_may_be_collected_while_its_optimizer_runs_its_hooks():
    optimizer = torch.optim.SGD((model := nn.Linear(1, 1)).parameters(), 0.1)
    earlier = []
    optimizer.register_step_post_hook(lambda *_: earlier.clear())
    earlier.append(ft.Loop(model, optimizer))
    loop = ft.Loop(model, optimizer)
    optimizer.step()
    assert loop.step == 1
