"""A cursor that starts from another's position gives what that one would have, with the same generators."""

import importlib.util
import random
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from viceroy.ft._state import snapshot
from viceroy.ft.cursor import Cursor, digest

SAMPLES, BATCH, EPOCHS = 10, 2, 3
SHARED = random.Random()


class Noisy(Dataset):
    def __init__(self):
        self.loaded = torch.zeros(SAMPLES).share_memory_()
        self.own = np.random.default_rng(5)

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        self.loaded[index] += 1
        return torch.tensor([index, torch.rand(()), random.random(), np.random.rand(), self.own.random()])


class Stream(IterableDataset):
    def __iter__(self):
        return (torch.tensor([index, torch.rand(())]) for index in torch.randperm(SAMPLES).tolist())


class Counting:
    """A collator with a count, a generator in a transform, and a global one."""

    def __init__(self):
        self.calls, self.transforms = 0, [SimpleNamespace(own=random.Random(0))]

    def __call__(self, samples):
        self.calls += 1
        return torch.stack(samples) + self.calls + self.transforms[0].own.random() + SHARED.random()


class InPlace:
    """A sampler whose order depends on all that it had before."""

    def __init__(self):
        self.order = np.arange(20_000)

    def __iter__(self):
        np.random.shuffle(self.order)
        return iter((self.order[:SAMPLES] % SAMPLES).tolist())


def counting(**options):
    SHARED.seed(7)
    return shuffled(collate_fn=Counting(), **options)


def shuffled(**options):
    return DataLoader(Noisy(), BATCH, shuffle=True, **options)


def accelerated(loader, **options):
    from accelerate import PartialState
    from accelerate.data_loader import prepare_data_loader

    PartialState(cpu=True)
    return prepare_data_loader(loader, **options)


def stateful():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(Noisy(), BATCH, shuffle=True)


def needs(module):
    return [
        pytest.mark.heavy,
        pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}"),
    ]


LOADERS = [
    pytest.param(shuffled, id="shuffled"),
    pytest.param(lambda: shuffled(generator=torch.Generator().manual_seed(3)), id="own generator"),
    pytest.param(counting, id="collator"),
    pytest.param(lambda: DataLoader(Noisy(), BATCH, sampler=InPlace()), id="in place"),
    pytest.param(lambda: DataLoader(Noisy(), None, shuffle=True), id="no batches"),
    pytest.param(lambda: DataLoader(Stream(), BATCH), id="stream"),
    pytest.param(lambda: list(torch.arange(5.0)), id="list"),
    pytest.param(lambda: counting(num_workers=2), id="workers", marks=pytest.mark.heavy),
    pytest.param(
        lambda: counting(num_workers=2, persistent_workers=True), id="persistent", marks=pytest.mark.slow
    ),
    pytest.param(stateful, id="stateful", marks=needs("torchdata")),
    pytest.param(lambda: accelerated(counting()), id="accelerate", marks=needs("accelerate")),
    pytest.param(
        lambda: accelerated(shuffled(num_workers=2, persistent_workers=True), use_seedable_sampler=True),
        id="accelerate with workers",
        marks=needs("accelerate"),
    ),
    pytest.param(
        lambda: accelerated(DataLoader(Stream(), BATCH), dispatch_batches=True, put_on_device=True),
        id="dispatcher",
        marks=needs("accelerate"),
    ),
]


def seed(number):
    torch.manual_seed(number)
    random.seed(number)
    np.random.seed(number)


def draws(batches):
    """A loop draws between its batches, as dropout does."""
    for batch in batches:
        yield batch.tolist(), torch.rand(()).item(), random.random()


@pytest.mark.parametrize("make", LOADERS)
def test_it_goes_on_from_any_position_as_the_loader_would(make):
    seed(0)
    loader = make()
    wanted = [each for _ in range(EPOCHS) for each in draws(loader)]
    seed(0)
    loader, seen, positions = make(), [], []
    for epoch in range(EPOCHS):
        cursor = Cursor(loader)
        positions.append((epoch, len(seen), snapshot.encode(cursor.position())))
        for each in draws(cursor):
            seen.append(each)
            positions.append((epoch, len(seen), snapshot.encode(cursor.position())))
    assert seen == wanted
    slow = getattr(loader, "num_workers", 0)
    for epoch, done, position in [positions[i] for i in (1, 3, 6, 9, 11)] if slow else positions:
        seed(0)
        loader = make()
        seed(1)
        position = (
            Cursor(loader, snapshot.decode(position)).position()
            if not slow and done % 2
            else snapshot.decode(position)
        )
        rest = [*draws(Cursor(loader, position))]
        rest += [each for _ in range(epoch + 1, EPOCHS) for each in draws(Cursor(loader))]
        assert rest == wanted[done:], (epoch, done)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_it_loads_no_sample_that_it_skips(workers):
    cursor = Cursor(shuffled(num_workers=workers))
    skipped = [int(row[0]) for _ in range(3) for row in next(cursor)]
    again = shuffled(num_workers=workers)
    sampler, collate = again.batch_sampler, again.collate_fn
    assert len(list(Cursor(again, cursor.position()))) == 2
    assert again.dataset.loaded.tolist() == [index not in skipped for index in range(SAMPLES)]
    assert (again.batch_sampler, again.collate_fn) == (sampler, collate)


class Unseeded(Dataset):
    def __init__(self):
        self.own = np.random.default_rng()

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return torch.tensor(
            [index, self.own.random(), np.random.default_rng().random(), random.Random().random()]
        )

    def __iter__(self):
        return iter(np.random.default_rng().permutation(SAMPLES).tolist())


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_generators_with_no_seed_go_on_as_they_would_have(workers):
    def loader():
        return DataLoader(Unseeded(), BATCH, sampler=Unseeded(), num_workers=workers)

    cursor = Cursor(loader())
    seen = [next(cursor) for _ in range(2)]
    position = snapshot.encode(cursor.position())
    rest = list(cursor)
    assert torch.equal(torch.cat(list(Cursor(loader(), snapshot.decode(position)))), torch.cat(rest))
    fresh = torch.cat([*seen, *rest, *Cursor(loader())])[:, 2:]
    assert len(fresh.unique()) == fresh.numel()


def test_a_sampler_that_goes_by_the_clock_is_refused():
    class ByTheClock:
        def __iter__(self):
            return iter(random.Random(time.time_ns()).sample(range(10**6), SAMPLES))

    def loader():
        return DataLoader(range(10**6), BATCH, sampler=ByTheClock())

    next(cursor := Cursor(loader()))
    with pytest.raises(RuntimeError, match="in another order than before"):
        next(Cursor(loader(), cursor.position()))


def test_a_digest_goes_by_values():
    def batch(last=1.0):
        return {"x": torch.tensor([[0.0, last]], dtype=torch.bfloat16), "rest": ["a", np.arange(3), object()]}

    assert digest(batch()) == digest(dict(reversed(batch().items()))) != digest(batch(2.0))
