"""A job gives plain PyTorch's result: alone, on three replicas with a kill, and through a checkpoint."""

import habits
import pytest
import torch
from habits import STEPS, run_on_a_job, run_plainly
from loops import lighthouse_and_seats, wait_for

from viceroy import ft
from viceroy.actor import SupervisionError

TORCHS = sorted(
    {name for name, kind in vars(torch.optim).items() if isinstance(kind, type)} - {"Optimizer", "SparseAdam"}
)
SETTINGS = {
    "Adagrad": {"initial_accumulator_value": 1.0},
    "Adam": {"amsgrad": True, "weight_decay": 0.1, "fused": True},
    "LBFGS": {"max_iter": 1, "history_size": 3},
    "RMSprop": {"momentum": 0.9, "centered": True, "eps": 1e-2},
    "SGD": {"momentum": 0.9, "dampening": 0.5},
}
TABLE = {
    **{name: habits.Torchs(name, SETTINGS.get(name, {})) for name in TORCHS},
    "transformers' Adafactor": habits.TransformersAdafactor(),
    "Prodigy": habits.Prodigy(),
    "schedule-free": habits.ScheduleFree(),
    "schedule-free wrapper": habits.ScheduleFree("wrapper"),
    "torchao 8 bits": habits.TorchAo("AdamW8bit"),
    "torchao 4 bits": habits.TorchAo("AdamW4bit"),
    "out of place": habits.OutOfPlace(),
    **{f"two optimizers {how}": habits.TwoOptimizers(how) for how in ("in a list", "in the state", "untold")},
    "unused experts": habits.Experts(),
    **{
        f"unfreezing {where}": habits.Unfreezing(where)
        for where in ("before the micro-batches", "after the update", "with a new group")
    },
    **{f"sparse {how}": habits.Sparse(how) for how in ("SparseAdam", "SGD", "functional")},
    "plain backward": habits.PlainBackward(),
    "masks and a short step": habits.Masked(),
    "loader": habits.Loaded(0),
    "loader with workers": habits.Loaded(2),
    "BatchNorm": habits.Normalised(0.1),
    "cumulative BatchNorm": habits.Normalised(None),
    "other buffers": habits.OtherBuffers(),
    "a buffer set first": habits.Annealed(),
    "BatchNorm that is frozen": habits.FrozenNorm(0.1),
    "untold schedule and average": habits.Untold(),
    "plateau": habits.Plateau(),
    "rate set first": habits.RateSetFirst(),
    **{f"seed {seed}": habits.Drawn(seed) for seed in range(4)},
}


def fresh(name):
    return type(TABLE[name])(*TABLE[name].arguments)


def check(habit, result, expected):
    (tensors, losses), (plain, plain_losses) = result, expected
    torch.testing.assert_close(tensors, plain, atol=habit.tolerance, rtol=habit.tolerance)
    for number, loss in losses.items():
        assert loss == pytest.approx(plain_losses[number - 1], rel=50 * habit.tolerance)


@pytest.mark.parametrize("name", TABLE)
def test_alone(name):
    result = run_on_a_job(fresh(name))
    check(plain := fresh(name), result, run_plainly(plain))
    assert len(result[1]) == STEPS


@pytest.mark.parametrize("seed", range(4, 40))
def test_alone_with_any_optimizers_masks_and_freezing(seed):
    check(habits.Drawn, run_on_a_job(habits.Drawn(seed)), run_plainly(habits.Drawn(seed)))


@pytest.mark.parametrize("name", TABLE)
def test_on_three_replicas_with_a_kill(start, name):
    lighthouse, seats = lighthouse_and_seats(3, min_replicas=3, absence_timeout=10)
    futures = [start(run_on_a_job, fresh(name), seat) for seat in seats[:2]]
    with pytest.raises(SupervisionError):
        start(run_on_a_job, fresh(name), seats[2], 8).get(120)
    futures.append(start(run_on_a_job, fresh(name), lighthouse.seat(2, 1)))
    results = [future.get(120) for future in futures]
    expected = run_plainly(plain := fresh(name))
    for result in results:
        torch.testing.assert_close(result[0], results[0][0], atol=0, rtol=0)
        check(plain, result, expected)
    assert not [event for event in lighthouse.take_events(0.0) if event["event"] == "suspended"]


@pytest.mark.parametrize(
    "name",
    [
        "LBFGS", "Prodigy", "torchao 4 bits", "out of place", "two optimizers untold",
        "unfreezing with a new group", "sparse SGD", "BatchNorm", "other buffers",
        "untold schedule and average", "loader",
    ],
)  # fmt: skip
def test_through_a_checkpoint(start, tmp_path, name):
    lighthouse = ft.Lighthouse("job", 1, checkpoints=tmp_path, checkpoint_every=8)
    first = start(run_on_a_job, fresh(name), lighthouse.seat(0))
    assert wait_for(lighthouse, "checkpoint", [])["step"] == 8
    first.get(120)
    resumed = ft.Lighthouse("job", 1, checkpoints=tmp_path, resume=True)
    result = start(run_on_a_job, fresh(name), resumed.seat(0)).get(120)
    assert list(result[1]) == [9, 10, 11, 12]
    check(plain := fresh(name), result, run_plainly(plain))
