"""What is active. Like torch's own modes, that belongs to a thread."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from viceroy._base import torch_private
from viceroy.actor import ProcMesh

from . import _operations
from ._engine import Mesh, flush_all, holds, mesh_of

if TYPE_CHECKING:
    from ._borrows import Borrow
    from ._replay import Recording
    from ._tensor import Tensor
    from ._uses import Uses


class Stream:
    """An independent queue of operations on each proc. A tensor belongs to the stream that made it."""

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def is_default(self) -> bool:
        """Whether it is the stream that is used where no other is active."""
        return self is _Scope.stream

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """This thread's operations go to this stream for the length of the block."""
        outer, scope.stream = scope.stream, self
        try:
            yield
        finally:
            scope.stream = outer

    def borrow(self, t: Tensor, mutable: bool = False) -> tuple[Tensor, Borrow]:
        """An alias of `t` for use on this stream, until the borrow is dropped."""
        return _operations.borrow(t, self, mutable)

    def __repr__(self) -> str:
        return f"Stream({self.name!r})"


class _Scope(threading.local):
    mesh: Mesh | None = None
    stream = Stream("main")
    recording: Recording | None = None
    uses: Uses | None = None  # Of a replayed function that runs as Python.
    coalescing = False
    intercepting = False
    misuse: TypeError | None = None


scope = _Scope()
# A forked child, such as a data loader's, has no link to the workers.
os.register_at_fork(after_in_child=lambda: setattr(scope, "mesh", None))


def misuse(text: str) -> TypeError:
    """The error for a wrong use, which is also kept in `scope`.

    Torch turns a TypeError in `a + b` into NotImplemented, so Tensor's operators look it up there.
    """
    scope.misuse = TypeError(text)
    return TypeError(text)


class _Mode(torch_private.UncompiledDispatchMode):
    """Catches the operators that have no distributed input, such as factories."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _operations.dispatch(func, args, kwargs)


@contextlib.contextmanager
def _intercepting() -> Iterator[None]:
    lifted = torch_private.only_lifts_cpu_tensors()
    # Otherwise `torch.tensor(..., device="cuda")` would use a GPU here, and autograd other threads.
    torch_private.set_only_lift_cpu_tensors(True)
    scope.intercepting = True
    try:
        with torch.autograd.set_multithreading_enabled(False), _Mode():
            yield
    finally:
        scope.intercepting = False
        torch_private.set_only_lift_cpu_tensors(lifted)
        flush_all()


@contextlib.contextmanager
def on_mesh(mesh: Mesh | None) -> Iterator[None]:
    with contextlib.nullcontext() if scope.intercepting or mesh is None else _intercepting():
        outer, scope.mesh = scope.mesh, mesh
        try:
            yield
        finally:
            scope.mesh = outer


def activate(procs: ProcMesh) -> contextlib.AbstractContextManager[None]:
    """This thread's torch operations run on those procs for the length of the block."""
    return on_mesh(mesh_of(procs))


class _NoMesh:
    def activate(self) -> contextlib.AbstractContextManager[None]:
        """Within this, torch makes local tensors again."""
        return on_mesh(None)


no_mesh = _NoMesh()


def active_mesh() -> Mesh:
    if scope.mesh is None:
        raise ValueError("no mesh is active; use `with procs.activate():`")
    return scope.mesh


def get_active_mesh() -> ProcMesh:
    """The procs of this thread's innermost `activate`."""
    return active_mesh().procs


def get_active_stream() -> Stream:
    """The stream that this thread's operations go to."""
    return scope.stream


@contextlib.contextmanager
def coalescing() -> Iterator[None]:
    """Sends the enclosed operations as one batch."""
    outer, scope.coalescing = scope.coalescing, True
    holds.add(hold := object())
    try:
        yield
    finally:
        scope.coalescing = outer
        holds.discard(hold)
        flush_all()
