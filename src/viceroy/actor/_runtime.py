"""This process's runtime. In a client it starts at first use, together with a host agent."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from viceroy import _core

from . import _notebook
from ._errors import MeshFailure, format_error
from ._future import Future, in_background, join
from ._launch import Surroundings, start_agent
from ._shape import Point, Shape

if TYPE_CHECKING:
    from ._context import Context
    from ._controllers import Controllers
    from ._procs import ProcMesh
    from ._root import Root

STACK_SIGNAL = signal.SIGRTMIN + 11  # In a proc, its handler writes every thread's stack to stderr.

_lock = threading.RLock()
_root: Root | None = None
_inherited: Surroundings | None = None  # In a proc.
_agent = 0  # In a client.
_closing = False
controllers: Controllers | None = None
leased = False  # This proc outlives its owner, and its actors theirs.
network_worker = ""  # The last `tcp://` one that this process, or its spawner, has attached.
journal = b""  # The folder in which agents keep the output of the procs that this process spawns.


def started() -> bool:
    return _root is not None


def root_context() -> Context:
    if _root is None:
        with _lock:
            if _root is None:
                _start_client()
    assert _root is not None
    if _closing and _agent < 0:
        raise RuntimeError("the runtime has been shut down, and cannot be started again")
    return _root.context


def is_client() -> bool:
    return _inherited is None


def surroundings() -> Surroundings:
    """What procs inherit on this host: what the client has now, or what this proc was given."""
    return _inherited or Surroundings.of_this_process()


def start_root(
    procs: ProcMesh,
    rank: int,
    path: str,
    on_fault: Callable[[MeshFailure], None],
    inherited: Surroundings | None,
) -> Root:
    from ._context import Context, Creator, Instance
    from ._debug.hook import breakpoint_hook
    from ._root import Root

    global _root, _inherited
    point = Point(rank, procs.extent)
    identity = Creator(point, procs._only(rank), procs, "root", "", None, path)
    _inherited = inherited
    _root = Root(Context(Instance(identity, _core.Queue.of_actor(0)), point), on_fault)
    _prefix_log_records()
    if sys.breakpointhook is sys.__breakpointhook__ and not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = breakpoint_hook
    return _root


def _start_client() -> None:
    from ._context import new_id
    from ._controllers import Controllers
    from ._hosts import HostMesh
    from ._procs import ProcMesh

    global _agent, controllers
    address, id = _core.unique_address(), new_id()
    _agent, socket = start_agent(address, _core.listen(address), _core.Access.nobody(), id)
    _core.start_node(address, id, 0, socket, False)
    procs = ProcMesh(id, "client", HostMesh([address], Shape.unity()), 1, Shape.unity())
    root = start_root(procs, 0, "<root>", _on_client_fault, None)
    threading.Thread(target=root.serve, name="viceroy-root", daemon=True).start()
    _notebook.prepare()
    atexit.register(_shut_down, 1.0)
    controllers = procs.spawn("controllers", Controllers)
    if folder := os.environ.get("VICEROY_INSPECT"):
        from viceroy import inspection

        inspection.serve(folder)


def _shut_down(grace: float) -> None:
    global _closing, _agent
    with _lock:
        if _root is None or _agent <= 0:
            return
        _closing = True
        try:
            _root.stop_all("the client has ended", grace)
        finally:
            agent, _agent = _agent, -1
            with contextlib.suppress(ChildProcessError):
                if os.waitpid(agent, os.WNOHANG)[0] == 0:
                    os.kill(agent, signal.SIGHUP)
                    os.kill(agent, signal.SIGCONT)
                    os.waitpid(agent, 0)


def shutdown_context(host_timeout: float | None = None) -> Future[None]:
    """Stops all that the client owns, and then its runtime, for good."""
    if _root is None or _agent <= 0:
        return join()
    return in_background(lambda: _shut_down(10.0 if host_timeout is None else host_timeout))


_fault_lock = threading.Lock()
_last_interrupt = -1e9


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


def _prefix_log_records() -> None:
    from . import config
    from ._context import current

    make_record = logging.getLogRecordFactory()
    root = _root

    def make_prefixed(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if (
            config.prefix_python_logs_with_actor
            and isinstance(record.msg, str)
            and record.msg
            and root is not None
            and root is _root
        ):
            prefix = f"[actor={(current.get() or root.context).actor_instance}] "
            record.msg = (prefix.replace("%", "%%") if record.args else prefix) + record.msg
        return record

    logging.setLogRecordFactory(make_prefixed)


def _forget_after_fork() -> None:
    """The child has none of the runtime's threads. If it uses actors, it does so as a new client."""
    global _lock, _fault_lock, _root, _inherited, _agent, _closing
    if _root is not None:
        from . import _context, _future, _ownership, _runner, _trace

        _context.current.set(None)
        _future._wakers.clear()
        _ownership.by_id.clear()
        _runner.runners.clear()
        _trace.sink = None
    _lock, _fault_lock = threading.RLock(), threading.Lock()
    _root, _inherited, _agent, _closing = None, None, 0, False


os.register_at_fork(after_in_child=_forget_after_fork)
