"""Loops that cannot be made to give plain PyTorch's result are stopped, with the cause."""

import copy
import math
import os
import sys
import time

import cloudpickle
import habits
import pytest
import torch
from habits import Habit, X, Y, run_on_a_job
from loops import events, lighthouse_and_seats, wait_for
from torch import nn

from viceroy import ft
from viceroy.actor import ActorError

cloudpickle.register_pickle_by_value(sys.modules[__name__])


class OwnIterator(Habit):
    def make_optimizer(self):
        self.rows = iter(torch.arange(len(X)).split(4))
        return super().make_optimizer()

    def micro_batch(self, number, batch):
        batch.backward(self.loss(number, next(self.rows)))


class AverageByHand(Habit):
    def make_optimizer(self):
        self.average = copy.deepcopy(self.model).requires_grad_(False)
        return super().make_optimizer()

    def update(self, number, loss):
        self.optimizer.step()
        for average, parameter in zip(self.average.parameters(), self.model.parameters(), strict=True):
            average.data.lerp_(parameter.data, 0.1)


class LateOptimizer(Habit):
    def update(self, number, loss):
        if number == 7:
            self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1, momentum=0.9)
        self.optimizer.step()


class LateSchedule(Habit):
    def update(self, number, loss):
        self.optimizer.step()
        if number == 1:
            self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 2)


class UntoldScaler(Habit):
    def make_optimizer(self):
        self.scaler = torch.amp.GradScaler("cpu")
        return super().make_optimizer()

    def loss(self, number, rows):
        return self.scaler.scale(super().loss(number, rows))


class SecondModel(Habit):
    def make_optimizer(self):
        self.head = nn.Linear(4, 4)
        self.its_optimizer = torch.optim.SGD(self.head.parameters(), 0.1)
        return super().make_optimizer()

    def loss(self, number, rows):
        return (self.head(self.model(X[rows])) - Y[rows]).square().mean()


class GrowingBuffer(Habit):
    def make_model(self):
        model = super().make_model()
        model.register_buffer("lowest", torch.empty(0))
        return model

    def loss(self, number, rows):
        self.model.lowest = X[rows].amin(0)
        return super().loss(number, rows)


class StepInside(Habit):
    def micro_batch(self, number, batch):
        super().micro_batch(number, batch)
        self.optimizer.step()


class ZeroedBetween(Habit):
    def micro_batch(self, number, batch):
        super().micro_batch(number, batch)
        self.model.zero_grad()
        super().micro_batch(number, batch)


class Accumulating(Habit):
    def update(self, number, loss):
        if number % 2 == 0:
            self.optimizer.step()
            self.optimizer.zero_grad()


class PassingOver(Habit):
    def update(self, number, loss):
        if number % 2 == 0:
            self.optimizer.step()
        self.optimizer.zero_grad()


@pytest.mark.parametrize(
    ("habit", "cause"),
    [
        (OwnIterator, "never reads batch.samples.*ft.Loader"),
        (AverageByHand, "A copy of the Sequential .* state="),
        (LateOptimizer, "An optimizer, SGD, .* state="),
        (LateSchedule, "StepLR of optimizer .* state="),
        (UntoldScaler, "A GradScaler .* state="),
        (SecondModel, "parameters of SGD that are not the job's model's"),
        (GrowingBuffer, "The buffer lowest has changed its shape"),
        (StepInside, "Move optimizer.step"),
        (ZeroedBetween, "zero_grad.. comes after a backward pass"),
        (Accumulating, "raise global_batch"),
    ],
)
def test_a_loop_that_a_restart_would_spoil_is_stopped(habit, cause):
    _lighthouse, (seat,) = lighthouse_and_seats(1)
    with pytest.raises(RuntimeError, match=cause):
        run_on_a_job(habit(), seat)


@pytest.mark.parametrize("habit", [AverageByHand, LateOptimizer, LateSchedule, GrowingBuffer, PassingOver])
def test_a_job_that_is_alone_may_keep_any_state(habit):
    torch.testing.assert_close(run_on_a_job(habit())[0], habits.run_plainly(habit())[0])


class Unalike(Habit):
    """Replica 1 does something of its own to one tensor, after the third update or after each."""

    def update(self, number, loss):
        self.optimizer.step()
        replica, how = self.arguments
        if replica == 1 and how == "once" and number == 3:
            self.model[2].weight.data.mul_(0.5)
        if replica == 1 and how == "in one place":
            self.model[2].weight.data[0, 0] += 1


@pytest.mark.parametrize(("how", "repairs"), [("once", 0), ("in one place", 1)])
def test_replicas_that_the_script_parts_are_stopped_with_the_tensors_name(start, how, repairs):
    lighthouse, seats = lighthouse_and_seats(3, min_replicas=3)
    for future in [start(run_on_a_job, Unalike(seat.replica, how), seat) for seat in seats]:
        with pytest.raises(ActorError, match=r"2\.weight differs between replicas \d and 1"):
            future.get(120)
    assert len(events(lighthouse, "suspended")) == repairs


def test_a_job_that_ends_by_an_exception_leaves_the_model_as_it_was():
    habit = Habit().set_up()
    model, backward = habit.model, torch.autograd.backward

    def cell(typo):
        job = ft.Job(model, habit.optimizer, steps=3, global_batch=8, micro_batch=4)
        for step in job.steps():
            for batch in step:
                if typo and step.number == 2:
                    raise NameError
                habit.micro_batch(step.number, batch)
            habit.optimizer.step()
        return job

    with pytest.raises(NameError):
        cell(typo=True)
    assert torch.autograd.backward is backward
    assert not any(parameter._post_accumulate_grad_hooks for parameter in model.parameters())
    with cell(typo=False) as job:
        assert [each for each in ft.launcher.jobs if each._model is model] == [job]
    assert habit.optimizer.state[model[0].weight]["step"] == 4


def test_a_masked_micro_batch_is_left_out_of_the_loss():
    model = nn.Linear(8, 4)
    labels = torch.tensor([-100, -100, 1, 2])
    with ft.Job(model, torch.optim.SGD(model.parameters(), 0), steps=2, global_batch=4, micro_batch=2) as job:
        for step in job.steps():
            for batch in step:
                rows = torch.tensor(batch.samples) % (4 if step.number == 1 else 2)
                nn.functional.cross_entropy(model(X[rows]), labels[rows]).backward()
            expected = nn.functional.cross_entropy(model(X[:4]), labels).item() if step.number == 1 else 0
            assert math.isclose(step.loss, expected, rel_tol=1e-6)


class _Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 22

    def __getitem__(self, index):
        return index, torch.rand(())


def seen_through_a_loader(seat, workers):
    model, seen = nn.Linear(1, 1), {}
    loader = ft.Loader(_Noisy(), shuffle=True, num_workers=workers, collate_fn=list)
    sizes = {"steps": loader.steps(8, epochs=2), "global_batch": 8, "micro_batch": 2}
    with ft.Job(model, torch.optim.SGD(model.parameters(), 0.1), seat=seat, data=loader, **sizes) as job:
        for step in job.steps():
            for batch in step:
                seen[batch.number] = [(index, noise.item()) for index, noise in batch.data]
                model(torch.ones(1)).backward()
    return seen


def test_a_loader_gives_each_sample_once_an_epoch_whoever_loads_it(start):
    _lighthouse, seats = lighthouse_and_seats(3, min_replicas=3)
    parts = [
        future.get(120) for future in [start(seen_through_a_loader, seat, seat.replica) for seat in seats]
    ]
    alone = seen_through_a_loader(None, 0)
    assert parts[0] | parts[1] | parts[2] == alone
    indices = [index for number in sorted(alone) for index, _ in alone[number]]
    assert sorted(indices[:22]) == sorted(indices[22:]) == list(range(22))
    assert indices[:22] != indices[22:]


def normalised(seat, options):
    habit = habits.Normalised(0.1)
    habit.make_optimizer = lambda: habit.options.update(options) or Habit.make_optimizer(habit)
    return run_on_a_job(habit, seat)[0]


def test_an_exact_jobs_statistics_do_not_depend_on_the_replicas(start):
    _lighthouse, seats = lighthouse_and_seats(2, min_replicas=2)
    first, *others = [
        f.get(120) for f in [start(normalised, seat, {"exact": True}) for seat in (None, *seats)]
    ]
    for other in others:
        torch.testing.assert_close(other, first, atol=0, rtol=0)
    torch.testing.assert_close(first, habits.run_plainly(habits.Normalised(0.1))[0], atol=2e-5, rtol=2e-5)


def test_diloco_ends_with_the_same_statistics_everywhere(start):
    _lighthouse, seats = lighthouse_and_seats(2, min_replicas=2)
    options = {"diloco": ft.DiLoCo(4, fragments=2)}
    first, second = [f.get(120) for f in [start(normalised, seat, options) for seat in seats]]
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert (first["1.running_var"] < 0.9).all()


def diloco_loop(seat, steps, stop=None):
    habit = habits.Normalised(0.1).set_up()
    loader = ft.Loader(torch.utils.data.TensorDataset(X[:14], Y[:14]), num_workers=seat.replica)
    sizes = {"steps": steps, "global_batch": 12, "micro_batch": 2}
    with ft.Job(habit.model, habit.optimizer, seat=seat, data=loader, diloco=ft.DiLoCo(2), **sizes) as job:
        for step in job.steps():
            for batch in step:
                batch.backward((habit.model(batch.data[0]) - batch.data[1]).square().mean())
            habit.optimizer.step()
            if step.number == stop:
                break
    return job.commit["step"], [p.detach() for p in habit.model.parameters()], torch.rand(())


@pytest.mark.parametrize("stop", [4, 5])
def test_diloco_stops_early_with_the_last_syncs_weights_and_resumes_from_them(start, tmp_path, stop):
    lighthouse, seats = lighthouse_and_seats(2, min_replicas=2, checkpoints=tmp_path, checkpoint_last=True)
    first, second = [future.get(120) for future in [start(diloco_loop, seat, 20, stop) for seat in seats]]
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert first[0] == 4
    lighthouse = ft.Lighthouse("job", 1, checkpoints=tmp_path, resume=True)
    torch.testing.assert_close(start(diloco_loop, lighthouse.seat(0), 4).get(120), first, atol=0, rtol=0)


def on_two_ranks(seat, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.FileStore(store, 2), rank=seat.rank, world_size=2
    )
    habit = Habit().set_up()
    model = nn.parallel.DistributedDataParallel(habit.model)
    with ft.Job(model, habit.optimizer, seat=seat, steps=1, global_batch=2, micro_batch=2) as job:
        for step in job.steps():
            for batch in step:
                rows, count = list(batch.samples), torch.tensor(seat.rank)
                batch.backward((model(X[rows]).sum() * count) / count, tokens=count)
            return model.module[0].weight.grad.clone()


def test_a_rank_with_no_tokens_adds_nothing(start, tmp_path):
    lighthouse = ft.Lighthouse("job", 1)
    futures = [
        start(on_two_ranks, lighthouse.seat(0, 0, rank, 2), str(tmp_path / "store")) for rank in (0, 1)
    ]
    (model := Habit().set_up().model)(X[1]).sum().backward()
    for future in futures:
        torch.testing.assert_close(future.get(120), model[0].weight.grad)


def breaks_soon_after_a_heal_begins(seat, stop, heal_rate=0):
    habit = Habit()
    habit.width = 4096
    habit.set_up()
    sizes = {"steps": 10**6, "global_batch": 4, "micro_batch": 2}
    with ft.Job(habit.model, habit.optimizer, seat=seat, heal_rate=heal_rate, **sizes) as job:
        for step in job.steps():
            for batch in step:
                time.sleep(0.05)
                batch.backward(habit.loss(step.number, [batch.number % 9]))
            habit.optimizer.step()
            if step.healing and not stop.is_symlink():
                stop.symlink_to(str(step.number + 5))
            if stop.is_symlink() and step.number >= int(os.readlink(stop)):
                break
    return step.healing, habit.end()


def test_a_replica_that_leaves_its_loop_while_it_heals_gets_the_others_result(start, tmp_path):
    lighthouse = ft.Lighthouse("job", 2, start_grace=0, checkpoints=tmp_path / "checkpoints")
    first = start(breaks_soon_after_a_heal_begins, lighthouse.seat(0), tmp_path / "stop")
    wait_for(lighthouse, "commit", [])
    healing, weights = start(breaks_soon_after_a_heal_begins, lighthouse.seat(1), tmp_path / "stop", 1e5).get(
        120
    )
    assert healing
    torch.testing.assert_close(weights, first.get(120)[1], atol=0, rtol=0)
