"""A client's runtime: its start, with a host agent, its end, and the faults that reach it."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
import threading
import time

from viceroy import _core, config
from viceroy._base import extensions

from . import _notebook, runtime
from ._context import new_id
from ._controllers import Controllers
from ._errors import MeshFailure, format_error
from ._hosts import HostMesh
from ._launch import start_agent
from ._procs import ProcMesh
from ._shape import Shape
from .futures import Future, in_background, join

_agent = 0  # The pid of the agent's monitor, for as long as this client's runtime is up.
_closing = False
_fault_lock = threading.Lock()
_last_interrupt = -1e9


def _start() -> None:
    from ._root import start_root  # Late, so that a program which only defines actors does not load it.

    global _agent
    address, id = _core.unique_address(), new_id()
    _agent, socket = start_agent(address, _core.listen(address), _core.Access.nobody(), id)
    _core.start_node(address, id, 0, socket, False)
    procs = ProcMesh(id, "client", HostMesh([address], Shape.unity()), 1, Shape.unity())
    root = start_root(procs, 0, "<root>", _on_client_fault, None)
    threading.Thread(target=root.serve, name="viceroy-root", daemon=True).start()
    _notebook.prepare()
    atexit.register(_shut_down, 1.0)
    runtime.controllers = procs.spawn("controllers", Controllers)
    if folder := os.environ.get("VICEROY_INSPECT"):
        extensions.load("serve_inspection")(folder)


runtime.start_client = _start


def _shut_down(grace: float, longest: float | None = None) -> None:
    global _closing, _agent
    with runtime.lock:
        if runtime.root is None or not _agent:
            return
        _closing = True
        try:
            longest = config.cleanup_seconds("process_exit_timeout") if longest is None else longest
            runtime.root.stop_all("the client has ended", grace, longest)
        finally:
            agent, _agent, runtime.shut_down = _agent, 0, True
            with contextlib.suppress(ChildProcessError):
                if os.waitpid(agent, os.WNOHANG)[0] == 0:
                    os.kill(agent, signal.SIGHUP)
                    os.kill(agent, signal.SIGCONT)
                    os.waitpid(agent, 0)


def shutdown_context(host_timeout: float | None = None) -> Future[None]:
    """Stops all that the client owns, and then its runtime, for good."""
    if runtime.root is None or not _agent:
        return join()
    return in_background(lambda: _shut_down(10.0 if host_timeout is None else host_timeout, host_timeout))


def _on_client_fault(failure: MeshFailure) -> None:
    # On a thread of its own, because the hook may spawn actors here, and the root starts those.
    if _closing:
        return
    try:
        threading.Thread(target=_call_fault_hook, args=[failure], name="viceroy-fault", daemon=True).start()
    except RuntimeError as error:
        if "interpreter shutdown" not in str(error):
            _call_fault_hook(failure)


def _call_fault_hook(failure: MeshFailure) -> None:
    global _last_interrupt
    with _fault_lock:
        try:
            sys.modules["viceroy.actor"].unhandled_fault_hook(failure)
            return
        except BaseException as error:
            detail = (
                ""
                if isinstance(error, SystemExit)
                else f"unhandled_fault_hook raised:\n{format_error(error)}"
            )
            print(f"Unhandled failure: {failure.report()}\n{detail}", end="", file=sys.stderr, flush=True)
        if _notebook.is_kernel():
            return _notebook.interrupt_cell()
        # Ranks tend to fail together, and a second interrupt would cut `finally` blocks short.
        if _closing or time.monotonic() - _last_interrupt < 2:
            return
        _last_interrupt = time.monotonic()
        if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # As in a shell's background job.
            _shut_down(1.0)
            os._exit(1)
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


def _forget_after_fork() -> None:
    """The agent is the parent's, so the child must not end it."""
    global _fault_lock, _agent, _closing
    _fault_lock, _agent, _closing = threading.Lock(), 0, False


os.register_at_fork(after_in_child=_forget_after_fork)
