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


def add_private_modules(package: str) -> None:
    for path, source in _PRIVATE.items():
        if not f"viceroy.{path}".startswith(f"{package}."):
            continue
        module = sys.modules[package]
        for part in path.split(".")[1:]:
            name = f"{module.__name__}.{part}"
            child = sys.modules.setdefault(name, types.ModuleType(name))
            child.__path__ = []
            setattr(module, part, child)
            module = child
        vars(module)["__getattr__"] = lambda name, source=source: _look_up(source, name)


def _look_up(source: str, name: str) -> Any:
    if name.startswith("__") and name != "__all__":
        raise AttributeError(name)
    return getattr(importlib.import_module(f"viceroy.{source}"), name)


class MonarchFinder:
    """Makes `monarch.x` the very module `viceroy.x`, so that a hook set in one is seen in the other."""

    def find_spec(
        self, fullname: str, path: object, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        loader: Any = self  # Its base would be from importlib.abc, which is slow to import.
        return importlib.machinery.ModuleSpec(fullname, loader) if fullname.startswith("monarch.") else None

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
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
    return os.path.join(_HERE, "path") in sys.path
