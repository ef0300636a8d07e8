"""Keeps the numbers of `enumerate(loop.batches(loader))` right in an epoch that begins at a restored batch.

Loops use them to step at an epoch's last batch, so numbers that began at zero again would change the result.
Python has no way to set them, so the counter is written where CPython keeps it.
"""

import ctypes
import gc
import sys
import traceback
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
