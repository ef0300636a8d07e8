"""Training loops as people write them, each of which runs both as plain PyTorch and on a job."""

import os
import random
import signal
import sys

import cloudpickle
import torch
from torch import nn, optim
from torch.nn.functional import cross_entropy, mse_loss
from torch.optim import lr_scheduler, swa_utils

from viceroy import ft

cloudpickle.register_pickle_by_value(sys.modules[__name__])

STEPS, GLOBAL_BATCH, MICRO_BATCH = 12, 24, 4
_generator = torch.Generator().manual_seed(0)
X = torch.randn(STEPS * GLOBAL_BATCH, 8, generator=_generator)
Y = X[:, :4].sin() + 0.3 * X[:, 4:]


class Habit:
    """A subclass changes what it is about. Only `optimizer` and `state` are told to the job."""

    tolerance = 2e-5
    width = 16

    def __init__(self, *arguments):
        self.arguments = arguments

    def set_up(self):
        torch.set_num_threads(1)
        torch.manual_seed(1)
        self.model, self.state, self.options = self.make_model(), {}, {}
        self.optimizer = self.make_optimizer()
        return self

    def make_model(self):
        return nn.Sequential(nn.Linear(8, self.width), nn.Tanh(), nn.Linear(self.width, 4))

    def make_optimizer(self):
        return optim.AdamW(self.model.parameters(), 1e-2, eps=1e-4, weight_decay=0.1)

    def begin(self, number):
        pass

    def loss(self, number, rows):
        return mse_loss(self.model(X[rows]), Y[rows])

    def update(self, number, loss):
        self.optimizer.step()

    def end(self):
        return dict(self.model.named_parameters()) | dict(self.model.named_buffers())

    def plain_step(self, number):
        """Returns the loss."""
        losses = []
        for first in range((number - 1) * GLOBAL_BATCH, number * GLOBAL_BATCH, MICRO_BATCH):
            losses.append(
                self.loss(number, list(range(first, first + MICRO_BATCH))) * MICRO_BATCH / GLOBAL_BATCH
            )
            losses[-1].backward()
        return sum(losses).item()

    def micro_batch(self, number, batch):
        batch.backward(self.loss(number, list(batch.samples)))


def run_plainly(habit):
    habit.set_up()
    losses = []
    for number in range(1, STEPS + 1):
        habit.model.zero_grad()
        habit.begin(number)
        losses.append(habit.plain_step(number))
        habit.update(number, losses[-1])
    return {name: tensor.detach() for name, tensor in habit.end().items()}, losses


def run_on_a_job(habit, seat=None, die_at=None):
    habit.set_up()
    sizes = {"steps": STEPS, "global_batch": GLOBAL_BATCH, "micro_batch": MICRO_BATCH}
    losses = {}
    with ft.Job(habit.model, habit.optimizer, seat=seat, state=habit.state, **sizes, **habit.options) as job:
        for step in job.steps():
            habit.begin(step.number)
            for batch in step:
                if die_at and step.number >= die_at:
                    os.kill(os.getpid(), signal.SIGKILL)
                habit.micro_batch(step.number, batch)
            habit.update(step.number, step.loss)
            if not step.healing:
                losses[step.number] = step.loss
    return {name: tensor.detach() for name, tensor in habit.end().items()}, losses


# ---- Optimizers.


class Torchs(Habit):
    def make_model(self):
        return nn.Sequential(nn.Linear(8, 16, bias=False), nn.Tanh(), nn.Linear(16, 4, bias=False))

    def make_optimizer(self):
        name, options = self.arguments
        self.tolerance = {"Muon": 2e-3, "LBFGS": 1e-4}.get(name, self.tolerance)  # Muon computes in 16 bits.
        return getattr(optim, name)(self.model.parameters(), 1e-2, **options)

    def update(self, number, loss):
        self.optimizer.step(lambda: torch.tensor(loss))


class TransformersAdafactor(Habit):
    def make_optimizer(self):
        from transformers.optimization import Adafactor

        return Adafactor(self.model.parameters(), beta1=0.9)


class Prodigy(Habit):
    def make_optimizer(self):
        from prodigyopt import Prodigy

        return Prodigy(self.model.parameters(), d0=1e-3)


class ScheduleFree(Habit):
    def make_optimizer(self):
        import schedulefree

        if self.arguments:
            optimizer = schedulefree.ScheduleFreeWrapper(optim.SGD(self.model.parameters(), 0.1))
        else:
            optimizer = schedulefree.AdamWScheduleFree(self.model.parameters(), 1e-2, eps=1e-4)
        optimizer.train()
        return optimizer

    def end(self):
        self.optimizer.eval()
        return super().end()


class TorchAo(Habit):
    """Its moments are quantised, in tensors of its own class."""

    width = 1024
    tolerance = 1e-3  # A last bit may round a moment to the next level.

    def make_optimizer(self):
        import torchao.optim

        return getattr(torchao.optim, *self.arguments)(self.model.parameters(), 1e-3, eps=1e-4)

    def update(self, number, loss):
        with torch.compiler.set_stance("force_eager"):
            self.optimizer.step()


class _OutOfPlace(optim.Optimizer):
    """Master weights, a moment that is replaced, the gradients themselves, and a count of its own."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.taken = 0

    @torch.no_grad()
    def step(self):
        self.taken += 1
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            master = state.setdefault("master", parameter.detach().double())
            change = parameter.grad + 0.5 * state.get("last", 0) + 0.25 * state.get("before", 0)
            state["before"], state["last"] = state.get("last", torch.ones_like(parameter)), parameter.grad
            if self.taken > 6:
                state["late"] = [*state.get("late", []), change.mean(0)][-3:]
                change = change + sum(state["late"]) / 10
            state["master"] = master - change * self.param_groups[0]["lr"] / self.taken
            parameter.data = state["master"].float()


class OutOfPlace(Habit):
    def make_optimizer(self):
        return _OutOfPlace(self.model.parameters())


class TwoOptimizers(Habit):
    def make_optimizer(self):
        self.both = [
            optim.SGD([p for p in self.model.parameters() if p.dim() == 2], 0.05, momentum=0.9),
            optim.AdamW([p for p in self.model.parameters() if p.dim() == 1], 1e-2, eps=1e-4),
        ]
        if self.arguments == ("in the state",):
            self.state["second"] = self.both[1]
        return self.both if self.arguments == ("in a list",) else self.both[0]

    def update(self, number, loss):
        for optimizer in self.both:
            optimizer.step()


# ---- Gradients.


class Experts(Habit):
    """Some steps use an expert in one micro-batch, and most in none."""

    def make_model(self):
        return nn.ModuleList([nn.Linear(8, 16), nn.Linear(16, 4), nn.Linear(16, 4), nn.Linear(16, 4)])

    def loss(self, number, rows):
        expert = self.model[2 if rows[0] % 92 == 0 else 1]
        return mse_loss(expert(self.model[0](X[rows]).tanh()), Y[rows])


class Unfreezing(Habit):
    """The first layer trains from one step to another. The argument says where the loop changes that."""

    def make_optimizer(self):
        self.model[0].requires_grad_(False)
        joins_later = self.arguments == ("with a new group",)
        return optim.AdamW((self.model[2] if joins_later else self.model).parameters(), 1e-2, eps=1e-4)

    def change(self, number, place):
        if self.arguments == (place,) and number in (3, 10):
            self.model[0].requires_grad_(number == 3)
            if place == "with a new group" and number == 3:
                self.optimizer.add_param_group({"params": self.model[0].parameters(), "lr": 3e-2})

    def begin(self, number):
        self.change(number, "before the micro-batches")

    def update(self, number, loss):
        self.optimizer.step()
        self.change(number, "after the update")
        self.change(number, "with a new group")


class Sparse(Habit):
    """A row whose gradient is zero still counts as touched."""

    def make_model(self):
        return nn.Embedding(64, 4, sparse=self.arguments[0] != "functional")

    def make_optimizer(self):
        if self.arguments[0] == "SGD":
            return optim.SGD(self.model.parameters(), 0.1, momentum=0.9)
        return optim.SparseAdam(self.model.parameters(), 1e-2, eps=1e-4)

    def loss(self, number, rows):
        found = nn.functional.embedding(torch.tensor(rows) * 7 % 64, self.model.weight, sparse=True)
        return ((found - Y[rows]).square() * torch.tensor([0.0, 1, 1, 1])[:, None].roll(number)).mean()


class PlainBackward(Habit):
    def micro_batch(self, number, batch):
        self.loss(number, list(batch.samples)).backward()


class Masked(Habit):
    """Some micro-batches have no label. The data ends in the last step, which is short."""

    labels = Y.argmax(1).masked_fill((torch.arange(len(Y)) // 4 % 5 == 2) | (X[:, 0] > 1), -100)[:-14]

    def plain_step(self, number):
        rows = torch.arange(len(self.labels))[(number - 1) * GLOBAL_BATCH : number * GLOBAL_BATCH]
        (loss := cross_entropy(self.model(X[rows]), self.labels[rows])).backward()
        return loss.item()

    def micro_batch(self, number, batch):
        if rows := [row for row in batch.samples if row < len(self.labels)]:
            counts = self.labels[rows] >= 0
            losses = cross_entropy(self.model(X[rows]), self.labels[rows], reduction="none")
            batch.backward((losses * counts).sum() / counts.sum(), tokens=counts.sum())


class Loaded(Habit):
    """Epochs of 58 samples, each of which ends with a short step."""

    def make_optimizer(self):
        self.dataset = torch.utils.data.TensorDataset(X[:58], Y[:58])
        self.options["data"] = ft.Loader(self.dataset, num_workers=self.arguments[0])
        return super().make_optimizer()

    def plain_step(self, number):
        inputs, targets = list(torch.utils.data.DataLoader(self.dataset, GLOBAL_BATCH))[(number - 1) % 3]
        (loss := mse_loss(self.model(inputs), targets)).backward()
        return loss.item()

    def micro_batch(self, number, batch):
        inputs, targets = batch.data
        loss = mse_loss(self.model(inputs), targets)
        torch.autograd.backward([loss]) if self.arguments[0] else loss.backward()


# ---- Buffers.


class Normalised(Habit):
    def make_model(self):
        norm = nn.BatchNorm1d(16, momentum=self.arguments[0])
        return nn.Sequential(nn.Linear(8, 16, bias=False), norm, nn.Tanh(), nn.Linear(16, 4))

    def loss(self, number, rows):
        return super().loss(number, rows) + super().loss(number, rows[::-1][:3])


class _Remembering(nn.Linear):
    def __init__(self):
        super().__init__(8, 4)
        self.register_buffer("last_mean", torch.zeros(8, dtype=torch.float64))
        self.register_buffer("strength", torch.ones(()), persistent=False)
        self.register_buffer("cache", torch.zeros(0), persistent=False)

    def forward(self, inputs):
        self.last_mean = inputs.double().mean(0)
        self.cache = torch.arange(4.0)
        return super().forward(inputs) * self.strength + self.cache


class OtherBuffers(Habit):
    """One is set by each forward pass, one outside the `state_dict` by each update, and one is a cache."""

    def make_model(self):
        return _Remembering()

    def update(self, number, loss):
        self.optimizer.step()
        self.model.strength.mul_(0.9)


# ---- State that the job is not told of.


class Untold(Habit):
    def make_optimizer(self):
        optimizer = super().make_optimizer()
        parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 9)]
        self.schedule = lr_scheduler.SequentialLR(optimizer, parts, [3])
        self.average = swa_utils.AveragedModel(self.model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
        return optimizer

    def update(self, number, loss):
        self.optimizer.step()
        self.schedule.step()
        self.average.update_parameters(self.model)

    def end(self):
        return super().end() | self.average.state_dict()


class Plateau(Habit):
    def make_optimizer(self):
        optimizer = super().make_optimizer()
        self.schedule = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.1)
        return optimizer

    def update(self, number, loss):
        self.optimizer.step()
        self.schedule.step(loss)

    def end(self):
        assert self.optimizer.param_groups[0]["lr"] < 1e-2
        return super().end()


class RateSetFirst(OtherBuffers):
    """Its first step is done twice, since the sum must grow for the buffer."""

    def begin(self, number):
        self.optimizer.param_groups[0]["lr"] = 0.05 / number


class Annealed(OtherBuffers):
    def begin(self, number):
        self.model.strength.fill_(4 / number)


class FrozenNorm(Normalised):
    def begin(self, number):
        if number == 3:
            self.model[1].eval().requires_grad_(False)


# ---- All at once, from a seed.


class Drawn(Habit):
    tolerance = 1e-4
    choices = (
        ("AdamW", {"eps": 1e-3}),
        ("NAdam", {"eps": 1e-3}),
        ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        ("Adagrad", {"initial_accumulator_value": 0.5}),
        ("ASGD", {"t0": 2}),
        ("RMSprop", {"momentum": 0.5, "eps": 1e-2}),
    )

    def draw(self, *purpose):
        return random.Random(repr((self.arguments, purpose)))

    def make_model(self):
        return nn.ModuleList([nn.Linear(8, 4) for _ in range(5)])

    def make_optimizer(self):
        self.begin(0)
        self.model[0].requires_grad_(True)
        cut, kinds = self.draw("cut").randrange(1, 5), self.draw("kinds").choices(self.choices, k=2)
        parts = self.model[:cut], self.model[cut:]
        pairs = zip(kinds, parts, strict=True)
        return [getattr(optim, name)(part.parameters(), 2e-2, **options) for (name, options), part in pairs]

    def begin(self, number):
        for index, layer in enumerate(self.model[1:]):
            layer.requires_grad_(self.draw("frozen", number // 3, index).random() < 0.6)

    def summed(self, number, rows):
        """The loss over the tokens that are not masked, and their number."""
        rows = [row for row in rows if self.draw("mask", row).random() < 0.4]
        used = [0, *(i for i in range(1, 5) if self.draw("used", rows, i).random() < 0.15)]
        return (sum(self.model[index](X[rows]) for index in used) - Y[rows]).square().sum(), len(rows)

    def plain_step(self, number):
        firsts = range((number - 1) * GLOBAL_BATCH, number * GLOBAL_BATCH, MICRO_BATCH)
        parts = [self.summed(number, range(first, first + MICRO_BATCH)) for first in firsts]
        (loss := sum(total for total, count in parts if count) / sum(count for _, count in parts)).backward()
        return loss.item()

    def micro_batch(self, number, batch):
        total, count = self.summed(number, batch.samples)
        batch.backward(total / count, tokens=count)

    def update(self, number, loss):
        for optimizer in self.optimizer:
            optimizer.step()
