"""All that decides which samples a loader gives next, beside its position."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import random
import secrets
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from viceroy.ft._restore.nodes import Look
from viceroy.ft._restore.watch import LEFT, Watch, is_left
from viceroy.ft._state import generators
from viceroy.ft._state import snapshot as encoding
from viceroy.ft._state.generators import States
from viceroy.ft.packing import LEAVES, Merger, Packer

_MOST_BYTES_EACH_BATCH, _MOST_BYTES_EACH_PASS = 64 << 10, 32 << 20


class _Entropy:
    """Stands for the operating system when a loader makes a generator with no seed, as `default_rng()` does.

    Its first state is from the operating system, so the seeds are as random as before, and a restart repeats
    them.
    """

    def __init__(self) -> None:
        self._state, self._process = secrets.token_bytes(16), 0
        self.thread: int | None = None
        """The one that is inside a loader. A forked worker is inside it for good."""

    @property
    def state(self) -> bytes:
        if self._process != os.getpid():  # The ranks and their workers are forks, and must not draw alike.
            worker = get_worker_info()
            self.state = _hash(self._state + str(worker.id).encode()) if worker else secrets.token_bytes(16)
        return self._state

    @state.setter
    def state(self, state: bytes) -> None:
        self._state, self._process = state, os.getpid()

    def draw(self) -> int:
        self.state = _hash(self.state)
        return int.from_bytes(_hash(self.state + b"seed"))


def _hash(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()


entropy = _Entropy()


@functools.cache
def _intercept_seeding() -> None:
    bit_generator: Any = np.random.bit_generator
    randbits, seed = bit_generator.randbits, random.Random.seed

    def bits(count: int) -> Any:
        return entropy.draw() % 2**count if entropy.thread == threading.get_ident() else randbits(count)

    @functools.wraps(seed)
    def seed_python(self: random.Random, a: Any = None, version: int = 2) -> None:
        if a is None and entropy.thread == threading.get_ident():
            frame: Any = sys._getframe(1)
            frame = frame.f_back if frame.f_globals is vars(random) else frame
            if frame.f_globals.get("__name__") != "tempfile":  # It draws at times that no restart repeats.
                a = entropy.draw()
        seed(self, a, version)

    bit_generator.randbits, random.Random.seed = bits, seed_python  # type: ignore[method-assign]


def enter_loader() -> None:
    """From now on, this thread's generators with no seed get one from `entropy`."""
    _intercept_seeding()
    entropy.thread = threading.get_ident()


@contextlib.contextmanager
def inside_loader() -> Iterator[None]:
    """As `enter_loader`, for a while."""
    before = entropy.thread
    enter_loader()
    try:
        yield
    finally:
        entropy.thread = before


def _is_same(one: Any, other: Any) -> bool:
    """Of packed values."""
    if type(one) is not type(other):
        return False
    if type(one) is dict:
        return one.keys() == other.keys() and all(_is_same(one[key], other[key]) for key in one)
    if type(one) in (list, tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return (type(one) in LEAVES and one == other) or encoding.encode(one) == encoding.encode(other)


class Drawing:
    """The default generators, and the generators and changed attributes of those parts of a loader."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._watch = Watch(parts, data=True)
        self._left: dict[str, Any] = {}  # What a restored position lacks, and so the later ones must too.

    def capture(self, begins_pass: bool = False) -> States:
        """At a pass's beginning it may be larger, as an order that a sampler shuffles in place is."""
        most = _MOST_BYTES_EACH_PASS if begins_pass else _MOST_BYTES_EACH_BATCH
        look = Look.THOROUGH if begins_pass else Look.GLANCE
        own = self._watch.pack(Packer(paths=self._watch.paths), look, most) | self._left
        return generators.capture() | {"entropy": entropy.state, "own": encoding.encode(own)}

    def put_back(self, states: States) -> None:
        generators.put_back(states)
        entropy.state = states["entropy"]
        own = encoding.decode(states["own"])
        self._left |= {path: each for path, each in own.items() if is_left(each)}
        self._watch.load(Merger(self._watch.objects), own)

    def set_aside(self, start: States, states: States) -> Callable[[], object]:
        """Before going back to `start` and then to `states`, which would lose the parts that those lack.

        Returns what brings these parts back, whatever their size. It passes over one that has no change of
        its own since `start`, as the loader's second run is then all that can bring that up to date.
        """
        part_of = {path: part for path, (_, part) in self._watch.nodes.items()}
        lacking = {path for path, each in encoding.decode(states["own"]).items() if is_left(each)}
        if not lacking:
            return lambda: None
        then, packer = encoding.decode(start["own"]), Packer(paths=self._watch.paths)
        own = self._watch.pack(packer, Look.THOROUGH, float("inf"))
        changed = {
            part_of[path]
            for path in lacking & own.keys()
            if not is_left(own[path]) and not _is_same(own[path], then.get(path))
        }
        kept = {
            path: own.get(path) if path in lacking and part in changed else LEFT
            for path, part in part_of.items()
        }
        copy = encoding.encode(kept)
        return lambda: self._watch.load(Merger(self._watch.objects), encoding.decode(copy))
