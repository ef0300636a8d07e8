"""The Python values that a recording has built into its operators, and that programs change between steps."""

from __future__ import annotations

import contextlib
import numbers
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from torch.nn import Module
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from ._scope import scope
from ._uses import Uses

_PLAIN = (float, int, str, numbers.Number)  # The last is for NumPy's, and the slowest to test.


def _comparable(value: Any) -> Any:
    """A tensor counts by its identity, since a replay reads its value anew."""
    if value is None or isinstance(value, _PLAIN):
        return value
    return [_comparable(each) for each in value] if isinstance(value, tuple | list) else id(value)


def _read(user: Module | Optimizer) -> Any:
    if isinstance(user, Module):
        return user.training
    return [
        {key: _comparable(value) for key, value in group.items() if key not in ("params", "param_names")}
        | {"params": list(map(id, group["params"]))}
        for group in user.param_groups
    ]


class Settings:
    """The `training` flags of the modules that one run calls, the options of its optimizers, and its `uses`.

    Those that an `earlier` run has used are read before this one starts. A function may set them itself, and
    what decides its operators is the values with which it is entered.
    """

    def __init__(self, earlier: Settings | None = None) -> None:
        self._noted: dict[int, tuple[weakref.ref[Module | Optimizer], Any]] = {}
        self.uses: Uses = Uses(earlier.uses if earlier else None)
        for weak, _ in earlier._noted.values() if earlier else ():
            if (user := weak()) is not None:
                self._note(user)

    def _note(self, user: Module | Optimizer) -> None:
        if id(user) not in self._noted or self._noted[id(user)][0]() is not user:
            self._noted[id(user)] = weakref.ref(user), _read(user)

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Notes what this thread uses in the block, apart from what does not outlive it."""
        thread = threading.get_ident()

        def hook(user: Module | Optimizer, *_: object) -> None:
            if threading.get_ident() == thread:
                self._note(user)
                for group in user.param_groups if isinstance(user, Optimizer) else ():
                    self.uses.add(group["params"], stepped=True)

        outer, scope.uses = scope.uses, self.uses
        try:
            with register_module_forward_pre_hook(hook), register_optimizer_step_pre_hook(hook):
                yield
        finally:
            scope.uses = outer
        self.uses.end()
        self._noted = {key: entry for key, entry in self._noted.items() if entry[0]() is not None}

    def unchanged(self) -> bool:
        """Whether all are still there, with the same values."""
        return self.uses.unchanged() and all(
            (user := weak()) is not None and _read(user) == was for weak, was in self._noted.values()
        )
