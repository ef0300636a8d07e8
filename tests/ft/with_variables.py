"""A script for `ft.Loop` that names none of its state. The tests give it the function `strike`."""

import collections
import copy
import dataclasses
import enum
import io
import itertools
import os
import random
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from viceroy import ft

strike = globals()["strike"]
Score = collections.namedtuple("Score", "step loss")


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


@dataclasses.dataclass(slots=True)
class Meter:
    total: float = 0.0


class Data(Dataset):
    served = 0

    def __init__(self):
        self.rows, self.noise = torch.randn(20, 4), 0.0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        Data.served += 1
        return self.rows[index] + self.noise * shared.random() + Data.served / 100


class Collator:
    def __init__(self):
        self.calls = 0

    def __call__(self, rows):
        self.calls += 1
        return torch.stack(rows) * (1 + self.calls / 100)


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 1))
        self.register_buffer("table", torch.zeros(1), persistent=False)
        self.longest, self.means = 1, []

    def forward(self, x, length):
        if length > self.longest:
            self.longest, self.table = length, torch.arange(float(length))
        self.means.append(x.mean().detach())
        return super().forward(x) + self.table[length - 1] / 100 + self.means[0]


def decay():
    factor = 1.0

    def next_factor():
        nonlocal factor
        factor *= 0.99
        return factor

    return next_factor


class Log:
    def __init__(self):
        self.is_open, self.file, self.lines = False, None, 0

    def write(self, text):
        if not self.is_open:
            self.is_open, self.file = True, io.StringIO()
        self.lines += bool(self.file.write(text))


def train_one_epoch(hidden):
    global steps, phase
    running, meter = 0.0, Meter()
    for x in loop.batches(loader):
        strike(steps)
        began = time.time()
        activations = torch.ones(1 << 16)
        loss = (model(x, steps // 4 + 1) + hidden.mean() + activations[0]).square().mean() * factor()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        hidden = hidden * 0.5 + loss.detach().cos()
        steps, running, meter.total = steps + 1, running + loss.item(), meter.total + next(numbers)
        scores.append(Score(steps, loss.item()))
        by_parity[steps % 2].append(np.float32(loss.item()))
        counts[steps % 3] += 1
        average.data.lerp_(model[0].weight.data, 0.1)
        settings["scale"] *= 1.01
        log.write(f"{time.time() - began}")
        if steps == 7:
            phase, data.noise, model[1].p = Phase.LATE, 0.1, 0.3
    return hidden, running + meter.total


torch.manual_seed(0)
model, data, shared, factor, log = Net(), Data(), random.Random(0), decay(), Log()
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
loader = DataLoader(data, 4, shuffle=True, collate_fn=Collator())
steps, phase, scores, numbers = 0, Phase.EARLY, [], itertools.count(1)
by_parity, counts, average = collections.defaultdict(list), np.zeros(3), torch.zeros(8, 4)
own = os.urandom(8).hex()
settings = {"scale": 1.0, "folder": own}
best, best_state, best_model, best_path, view, hidden = 1e9, None, None, None, None, torch.zeros(1 << 15)
loop = ft.Loop(model, optimizer)
later = own
for epoch in loop.epochs(3):
    hidden, total = train_one_epoch(hidden)
    if not epoch:
        best, best_state, best_path = total, copy.deepcopy(model.state_dict()), Path(f"epoch-{epoch}")
        best_model, view = copy.deepcopy(model[2]), model.state_dict()
assert settings.pop("folder") == later == own
tensors = [*model.parameters(), *best_state.values(), *best_model.parameters(), *view.values(), average]
result = [[each.tolist() for each in (*tensors, hidden[:2], counts)], [each.loss for each in scores]]
result += [steps, phase.name, best, best_path, total, dict(by_parity), settings, log.lines, Data.served]
