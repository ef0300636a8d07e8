"""Random numbers, which follow the controller's generator.

Each random op carries a ticket that is drawn from that generator, and on a proc one ticket gives one set of
numbers. So whatever saves and restores the controller's generator, as `checkpoint` does, reaches the procs.
"""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from viceroy._base import torch_private

KEPT = 4096  # States that a seeded proc remembers. The CPU's take 5 KB each.
FORGOTTEN = (
    "checkpoint cannot draw the same numbers again: it needs preserve_rng_state=True, and a seeded proc "
    f"remembers only its last {KEPT} random operators. Seed with torch.manual_seed instead"
)
_SEEDING = "viceroy.builtins.random"


class Forgotten(RuntimeError):
    pass


def draw(count: int) -> list[int]:
    """Draws tickets from the controller's generator. One call gives the same as several in turn."""
    with torch_private.without_dispatch():
        return torch.empty(count, dtype=torch.int64, device="cpu").random_().tolist()


def is_recomputing() -> bool:
    """Whether `torch.utils.checkpoint` is running its function again."""
    if (node := torch_private.current_autograd_node()) is None:
        return False
    hooks = torch_private.top_saved_tensors_hooks(True)
    return node.name() == "CheckpointFunctionBackward" or (
        hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"
    )


def seed_of(ticket: int, index: int) -> int:
    """A seed for each index. The CPU's generator uses only the low 32 bits, so the factor must be odd."""
    return (ticket + index * 0x9E3779B97F4A7C15) % (1 << 63)


def _generator(device: str) -> torch.Generator:
    if device != "cuda":
        return torch.default_generator
    torch.cuda.init()
    return torch.cuda.default_generators[torch.cuda.current_device()]


class Generators:
    """One proc's. Not every operator takes a generator, so the streams take turns with torch's default ones.

    A ticket and the rank make an op's seed, until the program seeds the proc itself. From then on the proc
    draws what a local program with that seed would, and remembers the state at which each ticket began.
    """

    def __init__(self, rank: int) -> None:
        self._rank, self._lock = rank, threading.RLock()
        self._seed, self._seedings = torch.initial_seed(), 0
        self._starts: collections.OrderedDict[Hashable, tuple[int, torch.Tensor]] = collections.OrderedDict()

    @contextlib.contextmanager
    def aside(self, device: str, start: int | torch.Tensor) -> Iterator[None]:
        """Draws from a seed or a state, and leaves the proc's own sequence where it was."""
        with self._lock:
            before = (generator := _generator(device)).get_state()
            try:
                generator.manual_seed(start) if isinstance(start, int) else generator.set_state(start)
                yield
            finally:
                generator.set_state(before)

    @contextlib.contextmanager
    def drawing(self, device: str, ticket: int, recomputing: bool, what: Hashable = None) -> Iterator[None]:
        """Sets the generator for one op.

        `what` names the op, so that no other op reuses its saved state. One that drew more numbers from there
        would overlap the draws that came next.
        """
        with self._lock:
            start = self._start(device, ticket, recomputing, what)
            with contextlib.nullcontext() if start is None else self.aside(device, start):
                yield

    def _start(
        self, device: str, ticket: int, recomputing: bool, what: Hashable
    ) -> int | torch.Tensor | None:
        """None means that the proc's own sequence goes on."""
        if (seed := torch.initial_seed()) != self._seed:
            self._seed, self._seedings = seed, self._seedings + 1
        seedings, state = self._starts.get(key := (device, ticket, what), (None, None))
        if state is not None and (recomputing or seedings == self._seedings):
            return state
        if recomputing and len(self._starts) >= KEPT:
            raise Forgotten(FORGOTTEN)
        if recomputing or not self._seedings:
            return seed_of(ticket, self._rank)
        self._starts[key] = self._seedings, _generator(device).get_state()
        self._starts.move_to_end(key)
        if len(self._starts) > KEPT:
            self._starts.popitem(last=False)
        return None

    def note_call(self, function: Any) -> None:
        """Counts a call of a seeding function. A restored state or a repeated seed is otherwise unseen."""
        if getattr(getattr(function, "function", function), "__module__", None) == _SEEDING:
            with self._lock:
                self._seedings += 1

    @contextlib.contextmanager
    def forbidden(self, name: str) -> Iterator[None]:
        """Raises if the block draws random numbers, which `checkpoint` could not draw again."""
        before = self._states()
        yield
        if not all(map(torch.equal, before, self._states())):
            raise RuntimeError(
                f"{name} draws random numbers, which checkpoint cannot draw again. Pass them in as a tensor"
            )

    def _states(self) -> list[torch.Tensor]:
        devices = ["cpu", "cuda"] if torch.cuda.is_initialized() else ["cpu"]
        with self._lock:
            return [_generator(device).get_state() for device in devices]
