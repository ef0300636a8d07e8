"""The main program of a proc, and of a fork server."""

from __future__ import annotations

import asyncio
import faulthandler
import importlib
import inspect
import multiprocessing
import os
import pickle
import sys
import time
from typing import Any

from viceroy import _core, compat, config, gpu
from viceroy._base import affinity

# Those that are unused here are loaded before the fork, not after it in each proc.
from . import (  # noqa: F401
    _async_runner,
    _probe,
    _root,
    _saving,
    children,
    forkserver,
    main_thread,
    runtime,
    tracing,
)
from ._errors import MeshFailure
from ._launch import Setup


def _variables(launch: _core.Launch) -> dict[bytes, bytes]:
    return {name: value for name, _, value in (entry.partition(b"=") for entry in launch.env)}


def _enter(launch: _core.Launch, server: _core.Launch | None) -> None:
    """Takes on the launch's surroundings. Variables that preloaded modules have set are kept."""
    if server is not None:
        old, new = _variables(server), _variables(launch)
        for name in old.keys() - new.keys():
            os.environb.pop(name, None)
        os.environb.update({name: value for name, value in new.items() if old.get(name) != value})
        time.tzset()
        forkserver.reseed()
    if launch.directory:
        os.chdir(launch.directory)
    wanted = [os.fsdecode(entry) for entry in launch.path] or [os.getcwd()]
    stale = [os.fsdecode(entry) for entry in server.path] if server and server.preload else []
    sys.path[:] = wanted + [entry for entry in sys.path if entry not in wanted and entry not in stale]
    importlib.invalidate_caches()


def _die(failure: MeshFailure) -> None:
    print(f"Unhandled failure: {failure.report()}", file=sys.stderr, flush=True)
    os._exit(1)


def _run_proc(assignment: _core.Assignment, server: _core.Launch | None) -> None:
    setup: Setup = pickle.loads(assignment.setup)
    config.configure(**setup.settings)
    runtime.controllers, runtime.leased = setup.controllers, setup.leased
    runtime.network_worker, runtime.journal = setup.network_worker, setup.journal
    faulthandler.register(runtime.STACK_SIGNAL, 2)
    if assignment.crash_fd >= 0 and not faulthandler.is_enabled():
        faulthandler.enable(assignment.crash_fd, all_threads=False)
    problem: Exception | None = None
    try:
        _enter(assignment.launch, server)
        gpu.enter_proc(assignment.rank % setup.procs._per_host)
        if setup.as_monarch:
            compat.stand_in_for_monarch()
        if setup.bind:
            affinity.apply(setup.bind[assignment.rank % len(setup.bind)])
    except Exception as error:
        problem = error
    _core.start_node(assignment.host, assignment.mesh, assignment.rank, 3, True)
    path = f"<proc {setup.procs._name}[{assignment.rank}]>"
    root = _root.start_root(setup.procs, assignment.rank, path, _die, setup.surroundings)
    tracing.sink = setup.trace
    imports = [] if server else assignment.launch.preload

    def prepare() -> None:
        if problem is not None:
            raise problem
        forkserver.import_all(imports)
        if setup.bootstrap:
            if inspect.iscoroutine(result := pickle.loads(setup.bootstrap)()):
                asyncio.run(result)
            if assignment.rank == 0:
                forkserver.warn_of_late_variables(assignment.launch.preload)

    def serve() -> None:
        request = root.serve()
        first, usual, longest, hurried = request.load()
        _saving.watch = _saving.Saving() if hurried else None
        with root.putting_off_kill(first, usual, longest):
            root.stop_all(request.selector.decode(), config.seconds("process_exit_timeout"), longest, request)

    if problem or imports or setup.bootstrap:
        root.bootstrap(prepare)
    main_thread.serve(serve)


def main() -> None:
    role = sys.argv.pop()
    # A proc has threads, so its own children should not be plain forks of it.
    multiprocessing.set_start_method("forkserver", force=True)
    children.send_code_by_value()
    stream: Any
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.reconfigure(line_buffering=True, write_through=False)  # Whole lines, even under `-u`.
    assignment, server = _core.await_assignment(), None
    if assignment is not None and role == "server":
        server = assignment.launch
        if server.preload:
            _enter(server, None)
        assignment = _core.await_assignment() if forkserver.serve(server.preload) else None
    if assignment is None:
        os._exit(0)
    _run_proc(assignment, server)
