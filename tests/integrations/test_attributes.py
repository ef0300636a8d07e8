import enum
import random
from collections import defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from viceroy.ft._state.snapshot import decode, encode
from viceroy.integrations._attributes import Attributes


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


def start():
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.1))
    owner = SimpleNamespace(count=0, best=None, phase=Phase.EARLY, window=deque(maxlen=2), file=object())
    owner.sums, owner.meter, owner.shadow = defaultdict(list), SimpleNamespace(total=0), torch.zeros(4)
    owner.generators = [random.Random(0), np.random.default_rng(0), torch.Generator().manual_seed(0)]
    owner.parameters, owner.setting, owner.me = list(model.parameters()), 1, owner
    return model, owner, Attributes(model, {"owner": owner}, [], ["setting"])


def draws(owner):
    python, numpy, own = owner.generators
    return python.random(), numpy.random(), torch.rand(1, generator=own).item()


def test_another_start_gets_what_was_changed_and_keeps_what_is_its_own():
    _, old, attributes = start()
    old.count, old.best, old.phase, old.meter.total, old.setting = 3, torch.tensor(0.5), Phase.LATE, 7, 2
    old.window.extend([1, 2, 3])
    old.sums["loss"].append(np.float32(1.5))
    old.shadow += 1
    draws(old)
    saved = decode(encode(attributes.state()))

    model, new, attributes = start()
    file, view = new.file, new.shadow[:2]
    attributes.load(saved)
    assert (new.count, new.best, new.phase, new.meter.total) == (3, 0.5, Phase.LATE, 7)
    assert (list(new.window), new.window.maxlen) == ([2, 3], 2)
    assert (new.sums["loss"], new.sums["other"]) == ([1.5], [])
    assert view.tolist() == [1, 1]
    assert draws(new) == draws(old)
    assert (new.file, new.setting, new.me is new) == (file, 1, True)
    assert new.parameters[0] is model[0].weight


def test_a_module_that_a_new_start_lacks_is_refused():
    _, old, attributes = start()
    old.average = nn.Linear(2, 2)
    with pytest.raises(Exception, match="made a Linear in the middle of training"):
        start()[2].load(attributes.state())
