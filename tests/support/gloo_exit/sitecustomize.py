"""Keeps a rank under plain torchrun from aborting as it exits.

A Gloo worker takes the GIL to free its last operation. If Python is finalizing by then, the process
aborts. `destroy_process_group` is no help, since torch still holds the group and so its threads.
"""

import atexit
import contextlib
import time
from pathlib import Path


def _a_worker_runs():
    for stat in Path("/proc/self/task").glob("*/stat"):
        with contextlib.suppress(OSError):  # The thread has ended.
            text = stat.read_text()
            if "(pt_gloo_runloop) " in text and "(pt_gloo_runloop) S" not in text:
                return True
    return False


@atexit.register
def _wait_for_workers():
    deadline = time.monotonic() + 10
    while _a_worker_runs() and time.monotonic() < deadline:
        time.sleep(0.001)
