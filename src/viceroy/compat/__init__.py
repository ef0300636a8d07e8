"""Monarch's module paths, as other names for Viceroy's modules."""

from __future__ import annotations

import importlib
import importlib.machinery
import os
import sys
import types
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))

# The private modules that Monarch's programs import. Each shows all the names of one of ours.
_PRIVATE = {
    **dict.fromkeys(
        (
            f"_rust_bindings.monarch_hyperactor.{name}"
            for name in ("supervision", "channel", "shape", "host_mesh")
        ),
        "actor",
    ),
    **dict.fromkeys(
        (
            f"_src.actor.{name}"
            for name in ("actor_mesh", "host_mesh", "proc_mesh", "endpoint", "future", "bootstrap")
        ),
        "actor",
    ),
    "_src.actor.telemetry": "actor._telemetry",
    "_src.job.job": "job",
    "_src.job.process": "job",
    "_src.job.kubernetes": "job.kubernetes",
    "tools.config.workspace": "job",
    "tools.network": "spmd",
}


class _PrivateLoader:
    """Makes one of those modules, or an empty package above it."""

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        if source := _PRIVATE.get(module.__name__.removeprefix("viceroy.")):
            vars(module)["__getattr__"] = lambda name: _look_up(source, name)


def find_private_module(fullname: str) -> importlib.machinery.ModuleSpec | None:
    """The spec of `viceroy._src.actor.future` or the like. None if Monarch's programs have no such path."""
    if not any(f"viceroy.{path}.".startswith(f"{fullname}.") for path in _PRIVATE):
        return None
    loader: Any = _PrivateLoader()
    return importlib.machinery.ModuleSpec(fullname, loader, is_package=True)


def _look_up(source: str, name: str) -> Any:
    if name.startswith("__") and name != "__all__":
        raise AttributeError(name)
    return getattr(importlib.import_module(f"viceroy.{source}"), name)


class MonarchFinder:
    """Makes `monarch.x` the very module `viceroy.x`, so that a hook set in one is seen in the other."""

    def find_spec(
        self, fullname: str, path: object, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        """Claims every module under `monarch`."""
        loader: Any = self  # Its base would be from importlib.abc, which is slow to import.
        return importlib.machinery.ModuleSpec(fullname, loader) if fullname.startswith("monarch.") else None

    def create_module(self, spec: object) -> None:
        """Leaves it to Python to make a blank module."""
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        """Puts Viceroy's module of the same path in the blank one's place."""
        ours = "viceroy" + module.__name__.removeprefix("monarch")
        try:
            sys.modules[module.__name__] = importlib.import_module(ours)
        except ModuleNotFoundError as error:
            if error.name != ours:
                raise
            raise ModuleNotFoundError(
                f"Viceroy does not have {module.__name__}", name=module.__name__
            ) from None


def stand_in_for_monarch() -> None:
    """From now on `monarch` is Viceroy, here and in any Python that this process starts."""
    folder = os.path.join(_HERE, "path")
    sys.path.insert(0, folder)
    others = [
        entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry not in ("", folder)
    ]
    os.environ["PYTHONPATH"] = os.pathsep.join([folder, *others])


def standing_in() -> bool:
    """Whether `import monarch` gives Viceroy in this process."""
    return os.path.join(_HERE, "path") in sys.path
