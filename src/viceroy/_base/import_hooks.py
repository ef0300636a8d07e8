"""Acts on a module once the user's code has imported it."""

import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _AfterImport:
    """A finder that finds nothing of its own. It calls a function when one of some modules has been run."""

    def __init__(self, callbacks: dict[str, list[Callable[[], None]]]) -> None:
        self._callbacks = callbacks

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._callbacks:
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and (loader := spec.loader):
            run = loader.exec_module

            def run_and_call(module: ModuleType) -> None:
                run(module)
                for callback in self._callbacks.pop(module.__name__, ()):
                    callback()

            vars(loader)["exec_module"] = run_and_call
        return spec


def after_import(callbacks: Mapping[str, list[Callable[[], None]]]) -> None:
    """Calls each module's functions after its import, or now if it is loaded. Name a module only once."""
    loaded = [name for name in callbacks if name in sys.modules]
    if awaited := {name: each for name, each in callbacks.items() if name not in loaded}:
        sys.meta_path.insert(0, _AfterImport(awaited))
    for name in loaded:
        for callback in callbacks[name]:
            callback()
