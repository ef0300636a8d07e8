"""Learns which of a script's imports a fork server can do for it, by watching the script import them.

A module is *unsafe* if it is the user's own, starts a thread, opens a socket or a GPU, or reads a variable
that has another value than in the fork server, such as RANK. So is every module that imports an unsafe one.
"""

import builtins
import collections
import functools
import importlib
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

from viceroy.actor import forkserver
from viceroy.actor.source import is_users
from viceroy.script.import_trial import PREPARES

_WORTH_SECONDS = 0.1  # Less than this is not worth another fork server.
_LOOK_AFTER_SECONDS = 0.003  # A quicker import has opened no GPU, and looking takes time too.


class Learner:
    """`served` is the environment that a fork server has. It must be made on the script's thread."""

    def __init__(self, served: Mapping[str, str]) -> None:
        self._served, self._thread = dict(served), threading.get_ident()
        self._importers: dict[str, set[str]] = collections.defaultdict(set)
        self._seconds: dict[str, float] = {}  # Of each module's own code, in the order of their ends.
        self._unsafe: set[str] = set()
        self._running: list[str] = []  # The modules whose code is running, the outermost first.
        self._inner_seconds = 0.0
        self._made: set[object] = set()  # The threads and sockets that imports have made.
        self._hazards = self._own_hazards()
        self._first_importer: dict[str, str] = {}
        self._outside: dict[str, str] = {}  # The variables as the script had them before the present import.
        self._by_imports: dict[str, str] = {}
        self._watching = True
        variables: Any = type(os.environ)
        self._originals = builtins.__import__, importlib.import_module, variables.__getitem__
        do_import, import_module, get = self._originals

        def noting_import(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            module = do_import(name, globals, locals, fromlist, level)
            if self._running:
                name = getattr(module, "__name__", name) if fromlist else name
                self._note_import(name, *(f"{name}.{each}" for each in fromlist or ()))
            return module

        def noting_import_module(name: str, package: str | None = None) -> ModuleType:
            module = import_module(name, package)
            self._note_import(getattr(module, "__name__", name))
            return module

        def noting_get(environment: Any, name: Any) -> Any:
            if self._running and isinstance(name, str):
                self._note_variable(name, sys._getframe(1))
            return get(environment, name)

        builtins.__import__, importlib.import_module = noting_import, noting_import_module
        variables.__getitem__ = noting_get
        self._note_calls(threading.Thread, "start", lambda thread: thread)
        self._note_calls(socket.socket, "__init__", lambda own: f"socket:[{os.fstat(own.fileno()).st_ino}]")
        sys.meta_path.insert(0, self)

    def _note_calls(self, kind: type, name: str, hazard: Callable[[Any], object]) -> None:
        """The wrapper stays for good, since a library may wrap it in turn."""
        method = getattr(kind, name)

        @functools.wraps(method)
        def noting(made: Any, *arguments: Any, **options: Any) -> None:
            method(made, *arguments, **options)
            if self._running and self._is_here():
                self._made.add(hazard(made))

        setattr(kind, name, noting)

    def _own_hazards(self) -> set[object]:
        """Other threads make threads and sockets meanwhile, as the store does when another rank connects."""
        return {
            each
            for each in forkserver.hazards()
            if each in self._made or (isinstance(each, str) and not each.startswith("socket:"))
        }

    def _is_here(self) -> bool:
        return self._watching and threading.get_ident() == self._thread

    def _note_import(self, *names: str) -> None:
        for name in names if self._running and self._is_here() else ():
            self._importers[name].add(self._running[-1])

    def _value(self, name: str) -> str | None:
        try:
            value: str = self._originals[2](os.environ, name)
        except KeyError:
            return None
        return value

    def _note_variable(self, name: str, reader: FrameType) -> None:
        if not self._is_here() or self._value(name) == self._served.get(name):
            return
        # One that an installed module has set as it was imported will be set in the fork server too.
        if self._value(name) == self._outside.get(name) and forkserver.is_kept(name, reader):
            self._unsafe.add(self._running[-1])

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        """Finds what the other finders would, and times its code."""
        if not self._is_here():
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if not spec or not spec.has_location or not spec.origin:
            return spec
        if is_users(spec.origin):
            self._unsafe.add(name)
            self._note_import(name)
        elif getattr(spec.loader, "name", None) == name:  # It serves no other module.
            self._time(name, spec.loader)
        return spec

    def _time(self, name: str, loader: Any) -> None:
        run, own = loader.exec_module, vars(loader).get("exec_module")

        def run_watched(module: ModuleType) -> None:
            vars(loader).pop("exec_module")
            vars(loader).update({"exec_module": own} if own else {})
            if not self._is_here():
                run(module)
                return
            self._note_import(name)
            if self._running:
                self._first_importer[name] = self._running[-1]
            else:
                self._take_stock()
            self._importers[name.rpartition(".")[0]].add(name)
            self._running.append(name)
            began, outer, self._inner_seconds = time.monotonic(), self._inner_seconds, 0.0
            try:
                run(module)
                self._seconds[name] = time.monotonic() - began - self._inner_seconds
            finally:
                self._running.pop()
                if self._seconds.get(name, 0.0) > _LOOK_AFTER_SECONDS or not self._running:
                    self._look_for_hazards(name)
                self._inner_seconds = outer + time.monotonic() - began

        vars(loader)["exec_module"] = run_watched

    def _take_stock(self) -> None:
        """The script itself has run since the last import, and what it has done is no module's doing."""
        self._hazards = self._own_hazards()
        self._outside = {
            name: value for name, value in os.environ.items() if self._by_imports.get(name) != value
        }

    def _look_for_hazards(self, name: str) -> None:
        before, self._hazards = self._hazards, self._own_hazards()
        if self._hazards - before:
            self._unsafe.add(name)
        if not self._running:
            self._by_imports |= {k: v for k, v in os.environ.items() if self._outside.get(k) != v}

    def _tainted(self) -> Iterator[str]:
        seen, waiting = set[str](), list(self._unsafe)
        while waiting:
            if (name := waiting.pop()) not in seen:
                seen.add(name)
                yield name
                waiting += self._importers.get(name, ())
                waiting += [PREPARES[name]] if name in PREPARES else []

    def finish(self) -> list[str]:
        """Stops watching. Returns the modules to preload, without those that another of them imports."""
        if not self._watching:
            return []
        self._watching = False
        variables: Any = type(os.environ)
        builtins.__import__, importlib.import_module, variables.__getitem__ = self._originals
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        tainted = set(self._tainted())
        safe = {
            name: seconds
            for name, seconds in self._seconds.items()
            if name not in tainted and name in sys.modules
        }
        if sum(safe.values()) < _WORTH_SECONDS:
            return []
        return [name for name in safe if self._first_importer.get(name) not in safe]
