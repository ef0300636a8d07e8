"""What a recording relies on in the placeholders that it uses, and that a program may change in place."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from viceroy._base import torch_private

from ._engine import new_id
from ._tensor import Ref, Tensor


class _Reading(NamedTuple):
    value: int | None  # It changes with the layout, and when `data` is assigned.
    requires_grad: bool
    grad: int | None


def _value(tensor: Any) -> int | None:
    """None for no tensor, and for one that was dropped."""
    return tensor._ref.id if type(tensor) is Tensor and type(tensor._ref) is Ref else None


def _grad(tensor: Tensor) -> int | None:
    return _value(tensor.grad) if tensor.is_leaf else None


def _read(tensor: Tensor) -> _Reading:
    return _Reading(_value(tensor), tensor.requires_grad, _grad(tensor))


class Uses:
    """The tensors from outside that one run uses.

    Those that an `earlier` run has used are read before this one starts, since it may change them itself.
    """

    def __init__(self, earlier: Uses | None = None) -> None:
        self._first_id, self._backward = new_id(), False
        known = (weak() for weak, _ in earlier._entered.values()) if earlier else ()
        # All are keyed by the tensor's id.
        self._entered: dict[int, tuple[weakref.ref[Tensor], _Reading]] = {
            id(each): (weakref.ref(each), _read(each)) for each in known if each is not None
        }
        self._used: set[int] = set()
        self._differentiated: set[int] = set()
        self._stepped: set[int] = set()
        self._expected: list[tuple[weakref.ref[Tensor], _Reading, bool]] = []
        self._flags: list[tuple[weakref.ref[Tensor], bool]] = []
        self._repeats = True

    def add(self, tensors: Iterable[Any], stepped: bool = False) -> None:
        """Notes an operator's inputs, or the parameters of an optimizer's step."""
        self._backward |= torch_private.current_autograd_node() is not None
        for tensor in tensors:
            if (value := _value(tensor)) is None:
                continue
            if (key := id(tensor)) not in self._entered or self._entered[key][0]() is not tensor:
                if value > self._first_id:
                    continue
                self._entered[key] = weakref.ref(tensor), _read(tensor)
                self._differentiated.discard(key)
                self._stepped.discard(key)
            self._used.add(key)
            if tensor.requires_grad:
                self._differentiated.add(key)
            if stepped:
                self._stepped.add(key)

    def end(self) -> None:
        """After the run. A replay leaves `grad` as it finds it, so it must find what the run has left."""
        used = [
            (t, self._entered[key][1]) for key in self._used if (t := self._entered[key][0]()) is not None
        ]
        values = {before.value for _, before in used} - {None}
        for tensor, before in used:
            key, after = id(tensor), _read(tensor)
            needs_grad = (
                key in self._stepped
                or before.grad in values
                or (self._backward and key in self._differentiated)
            )
            self._repeats &= not needs_grad or (before.grad is None) == (after.grad is None)
            self._expected.append((weakref.ref(tensor), before._replace(grad=after.grad), needs_grad))
            if after.requires_grad != before.requires_grad:
                self._flags.append((weakref.ref(tensor), after.requires_grad))

    def unchanged(self) -> bool:
        """Whether the function would issue the same operators now."""
        return self._repeats and all(
            (tensor := weak()) is not None
            and _value(tensor) == value
            and tensor.requires_grad == requires_grad
            and (not needs_grad or _grad(tensor) == grad)
            for weak, (value, requires_grad, grad), needs_grad in self._expected
        )

    def repeat(self) -> None:
        """Does to `requires_grad` what the run did."""
        for weak, flag in self._flags:
            if (tensor := weak()) is not None:
                tensor.requires_grad = flag
