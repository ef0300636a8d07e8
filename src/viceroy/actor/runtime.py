"""The state of this process's runtime, which every other module here may read.

A proc's runtime is started by `_process.py`, and a client's by `_client.py`, at its first use.
"""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from ._launch import Surroundings

if TYPE_CHECKING:
    from ._context import Context
    from ._controllers import Controllers
    from ._root import Root

STACK_SIGNAL = signal.SIGRTMIN + 11  # In a proc, its handler writes every thread's stack to stderr.

lock = threading.RLock()  # Held while a client's runtime starts or shuts down.
start_client: Callable[[], None] | None = None  # Set by `_client.py`, which imports this module.
root: Root | None = None
inherited: Surroundings | None = None  # In a proc, what its spawner gave it.
shut_down = False
launched = False  # By `viceroy run --launcher`, which starts the runtime before the program.
controllers: Controllers | None = None
leased = False  # This proc outlives its owner, and its actors outlive theirs.
network_worker = ""  # The last `tcp://` worker that this process, or its spawner, has attached.
journal = b""  # The folder in which agents keep the output of the procs that this process spawns.


def started() -> bool:
    """Whether this process has a runtime. Asking does not start one."""
    return root is not None


def root_context() -> Context:
    """The context of code that is in no actor. In a client, the first call starts the runtime."""
    if root is None:
        with lock:
            if root is None and start_client:
                start_client()
    assert root is not None
    if shut_down:
        raise RuntimeError("the runtime has been shut down, and cannot be started again")
    return root.context


def is_client() -> bool:
    """Whether this process is a program of its own, and not a proc."""
    return inherited is None


def surroundings() -> Surroundings:
    """What procs inherit on this host: what the client has now, or what this proc was given."""
    return inherited or Surroundings.of_this_process()


def _forget_after_fork() -> None:
    """The child has none of the runtime's threads. If it uses actors, it does so as a new client."""
    global lock, root, inherited, shut_down
    lock, root, inherited, shut_down = threading.RLock(), None, None, False


os.register_at_fork(after_in_child=_forget_after_fork)
