"""Imports modules once, and forks procs that find them already loaded."""

from __future__ import annotations

import contextlib
import gc
import importlib
import opcode
import os
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

from viceroy import _core
from viceroy._base.text import say
from viceroy._base.vendors import VENDORS

from .source import users_files

# These threads' libraries put things right after a fork. OpenBLAS needs no entry: it ends its own first.
_SAFE_THREADS = {"jemalloc_bg_thd"}
_UNSAFE_FILES = ("socket:", *(file for vendor in VENDORS.values() for file in vendor.driver_files))
_READ_NATIVELY = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")

_read_at_import: dict[str, str | None] = {}
preloaded_files: list[str] = []  # The user's own.


def _open_files() -> set[str]:
    files = set()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            files.add(os.readlink(f"/proc/self/fd/{fd}"))
    return files


def _other_threads() -> set[str]:
    names = set()
    for task in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError), open(f"/proc/self/task/{task}/comm") as file:
            if int(task) != int(os.readlink("/proc/self")):
                names.add(file.read().strip())
    return names - _SAFE_THREADS


def hazards() -> set[object]:
    """The Python threads, sockets and GPUs that this process has, none of which would survive a fork."""
    return {*threading.enumerate(), *(file for file in _open_files() if file.startswith(_UNSAFE_FILES))}


def is_kept(name: str, reader: FrameType) -> bool:
    """Whether the code that reads that variable may keep its value."""
    # A copy of the whole environment, as for a subprocess, says nothing about what was used.
    # `dict(os.environ)` reads each variable from within a call, and `{**os.environ}` from within an update.
    instruction = opcode.opname[reader.f_code.co_code[reader.f_lasti]]
    if reader.f_code.co_name in ("__iter__", "copy") or instruction.startswith(("CALL", "PRECALL", "DICT_")):
        return False
    while reader.f_back and reader.f_globals.get("__name__") in ("os", "collections.abc"):
        reader = reader.f_back
    # Torch looks at these again each time, until it opens a device.
    return not (
        name.endswith("_VISIBLE_DEVICES") and reader.f_globals.get("__name__", "").startswith("torch.")
    )


def import_all(modules: list[str]) -> None:
    """Imports, and notes which variables Python code reads meanwhile."""
    if not modules:
        return
    variables: Any = type(os.environ)
    get, names = variables.__getitem__, set()

    def noting(self: object, name: Any) -> Any:
        if isinstance(name, str) and is_kept(name, sys._getframe(1)):
            names.add(name)
        return get(self, name)

    loaded, variables.__getitem__ = set(sys.modules), noting
    try:
        for module in modules:
            importlib.import_module(module)
    finally:
        variables.__getitem__ = get
    preloaded_files.extend(users_files(set(sys.modules) - loaded))
    if "torch" in sys.modules or "numpy" in sys.modules:
        names.update(_READ_NATIVELY)
    _read_at_import.update({name: os.environ.get(name) for name in names})


def warn_of_late_variables(modules: list[str]) -> None:
    """Prints a warning if a variable has changed since a preloaded module read it."""
    if late := sorted(name for name, value in _read_at_import.items() if os.environ.get(name) != value):
        say(
            f"{', '.join(late)} changed after the preload of {', '.join(modules)} had read it; "
            "leave that module out of `preload`, or set the variable before spawning"
        )


def import_for_forks(modules: list[str]) -> str | None:
    """Says why forking afterwards would be unsafe, if it would."""
    before = _open_files()
    import_all(modules)
    if opened := sorted(file for file in _open_files() - before if file.startswith(_UNSAFE_FILES)):
        return f"opened {opened[0]}"
    if (pid := os.fork()) == 0:  # A trial, after which only the threads that no fork handler ends are left.
        os._exit(0)
    os.waitpid(pid, 0)
    for _ in range(20):  # A thread that was just joined stays in the list for a moment.
        if not (threads := _other_threads()):
            return None
        time.sleep(0.005)
    return f"started a thread ({', '.join(sorted(threads))})"


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Imports make many objects and little garbage, so the collector would only slow them down."""
    thresholds = gc.get_threshold()
    gc.set_threshold(0)  # Not `disable`, so that a module which calls that keeps its choice.
    try:
        yield
    finally:
        # A collection in a child would otherwise write to, and so copy, every page that holds an object.
        gc.freeze()
        if gc.get_threshold()[0] == 0:
            gc.set_threshold(*thresholds)


def _versions(files: list[str]) -> list[int | None]:
    return [os.stat(file).st_mtime_ns if os.path.exists(file) else None for file in files]


def serve(preload: list[str]) -> bool:
    """Imports the modules, and then forks a proc at each request.

    Returns True in each new proc, and False in the server when there is no more to do.
    """
    try:
        with _without_collecting():
            problem = import_for_forks(preload) if preload else None
    except BaseException:
        _core.decline_forks()  # Each proc meets the same error, and has an owner to tell.
        return False
    if problem:
        say(f"importing {', '.join(preload)} {problem}, so procs start unforked")
        _core.decline_forks()
        return False
    versions = _versions(preloaded_files)
    sys.stdout.flush()
    return _core.serve_forks(list(_read_at_import), lambda: _versions(preloaded_files) == versions)


def reseed() -> None:
    """Gives a new proc random numbers of its own. Python reseeds after a fork, but NumPy and torch do not."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
