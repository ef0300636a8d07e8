"""A backward pass that can be taken one gradient at a time."""

from __future__ import annotations

import functools
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ._scope import on_mesh, scope
from ._tensor import Tensor

Tensors = torch.Tensor | Sequence[torch.Tensor]


class _Abandoned(Exception):
    pass


def _listed(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def grad_generator(
    roots: Tensors = (),
    with_respect_to: Tensors = (),
    grad_roots: torch.Tensor | Sequence[torch.Tensor | None] = (),
) -> Iterator[torch.Tensor | None]:
    """Yields the gradient of each of `with_respect_to`, and runs the backward pass only as far as that needs.

    An unused tensor's is None. A root with no entry in `grad_roots` starts from ones.
    """
    outputs, inputs, given = _listed(roots), _listed(with_respect_to), _listed(grad_roots)
    given += [None] * (len(outputs) - len(given))
    seeds = [
        torch.ones_like(root) if seed is None else seed for root, seed in zip(outputs, given, strict=True)
    ]
    mesh = outputs[0]._ref.place.mesh if outputs and isinstance(outputs[0], Tensor) else None
    stream, recording, uses = scope.stream, scope.recording, scope.uses
    ready: dict[int, torch.Tensor | None] = {}
    # Autograd cannot return halfway, so it has a thread, which takes turns with the caller's.
    resumed: queue.SimpleQueue[bool] = queue.SimpleQueue()
    paused: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def pause(index: int, grad: torch.Tensor) -> None:
        if threading.current_thread() is thread:
            ready[index] = grad
            paused.put(None)
            if not resumed.get():
                raise _Abandoned

    def backward() -> None:
        hooks, outcome = [], None
        try:
            hooks += [tensor.register_hook(functools.partial(pause, i)) for i, tensor in enumerate(inputs)]
            scope.recording, scope.uses = recording, uses
            with on_mesh(mesh), stream.activate():
                if resumed.get():
                    ready.update(enumerate(torch.autograd.grad(outputs, inputs, seeds, allow_unused=True)))
        except BaseException as error:
            outcome = error
        for hook in hooks:
            hook.remove()
        paused.put(outcome)

    thread = threading.Thread(target=backward, name="viceroy-backward", daemon=True)
    thread.start()
    try:
        for index in range(len(inputs)):
            while index not in ready:
                resumed.put(True)
                if error := paused.get():
                    raise error
            yield ready[index]
    finally:
        resumed.put(False)
        thread.join()


class _Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Any], *args: Any) -> Any:
        result, ctx.derivative = function(*args)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        found = ctx.derivative(*grads)
        return None, *(found if isinstance(found, tuple | list) else [found])


def grad_function(function: Callable[..., tuple[Any, Callable[..., Any]]]) -> Callable[..., Any]:
    """For a function that returns `(result, backward)`. `backward` gives a gradient for each argument."""
    return functools.wraps(function)(functools.partial(_Custom.apply, function))
