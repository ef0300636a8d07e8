"""Keeps the numbers of `enumerate(loop.batches(loader))` right in an epoch that begins at a restored batch.

Loops use them to step at an epoch's last batch, so numbers that began at zero again would change the result.
Python has no way to set them, so the counter is written where CPython keeps it.
"""

import ctypes
import gc
import itertools
import sys
import traceback
from types import GeneratorType
from typing import Any

from viceroy.ft.seat import refuse


def count_on(skipped: int) -> None:
    """From inside a generator's first `next`. It also finds an `enumerate` around a progress bar."""
    callers = {frame for frame, _ in traceback.walk_stack(sys._getframe())}
    for each in gc.get_objects():
        if type(each) is not enumerate:
            continue
        reduced: Any = each.__reduce__()
        inner, count = reduced[1]
        # One that starts at another number has been told where the loop stands.
        if count in (0, 1) and getattr(inner, "gi_frame", None) in callers:
            counter = ctypes.c_ssize_t.from_address(id(each) + object.__basicsize__)
            if counter.value == count:
                counter.value += skipped
            if each.__reduce__()[1][1] != count + skipped:
                refuse("This Python's enumerate cannot begin at the restored batch. Count with loop.step.")


def refuse_other_counters(earlier: list[Any]) -> list[Any]:
    """From inside the generator. A `zip` or an `islice` around it would begin again after a restart.

    It returns them, for the call after the next step. One that is made for each step does no harm.
    """
    callers = {frame for frame, _ in traceback.walk_stack(sys._getframe())}
    found = []
    for each in gc.get_objects():
        if type(each) is zip or type(each) is itertools.islice:
            held = gc.get_referents(each)
            held = next((list(part) for part in held if type(part) is tuple), held)  # A zip's iterators.
            ours = [type(inner) is GeneratorType and inner.gi_frame in callers for inner in held]
            if any(ours) and not (type(each) is zip and all(ours)):
                found.append(each)
    for name in (type(each).__name__ for each in found if any(each is other for other in earlier)):
        refuse(
            f"The {name} around loop.batches would begin again after a restart, unlike the batches. "
            f"Put it inside: loop.batches({name}(loader, ...))."
        )
    return found
