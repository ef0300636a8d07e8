"""Makes a trainer, and its workers, import the launch's code, whatever has become of the files since."""

import contextlib
import hashlib
import io
import linecache
import multiprocessing.forkserver
import os
import sys
from collections.abc import Callable
from importlib import machinery, util
from pathlib import Path
from types import CodeType, ModuleType
from typing import IO, Any

from viceroy._base.text import say
from viceroy.actor.children import repeat_in_children
from viceroy.actor.forkserver import preloaded_files
from viceroy.actor.source import is_users
from viceroy.script.sources import Sources

_LOADERS = [
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
]


def _on_disk(path: str) -> bytes | None:
    try:
        return Path(path).read_bytes()
    except OSError:
        return None


class Pins:
    """`home` stands for the launch's directory on this host.

    Modules that `sources` lacks, as from a folder that the script puts on `sys.path`, are kept in the
    folder `imported` by the first trainer that imports them. It is empty if the hosts share no folder.
    """

    def __init__(self, sources: Sources, home: str, imported: str) -> None:
        self.sources, self._home, self._imported = sources, home.rstrip(os.sep), imported
        self.on_refusal: Callable[[str], object] = lambda cause: None

    def __reduce__(self) -> tuple[Any, ...]:
        return Pins, (self.sources, self._home, self._imported)

    def _at_launch(self, path: str) -> str:
        path = os.path.abspath(path)
        if (path + os.sep).startswith(self._home + os.sep):
            return os.path.normpath(self.sources.directory + path.removeprefix(self._home))
        return path

    def has_file(self, path: str) -> bool:
        """Whether the launch has kept the text of that module."""
        return self._at_launch(path) in self.sources.texts

    def has_folder(self, path: str) -> bool:
        """Whether the launch has kept a module from somewhere in that folder."""
        return self._at_launch(path) in self.sources.folders

    def check_unchanged(self, path: str) -> None:
        """Of a module whose contents were not kept."""
        then = self.sources.times.get(self._at_launch(path))
        # A host's own copy has a time of its own, but not a later one than the launch.
        if then is not None and then != os.stat(path).st_mtime_ns > self.sources.time_ns:
            cause = (
                f"{path} has changed since the run was launched, and the run has no copy of it, so this "
                "replica would run other code than its peers. Start the run again with --resume."
            )
            self.on_refusal(cause)
            raise ImportError(cause, path=path)

    def text(self, path: str) -> bytes | None:
        """None for an installed module, and for one that has been made since the launch."""
        if (text := self.sources.text(key := self._at_launch(path))) is not None or not is_users(key):
            return text
        copy = os.path.join(self._imported, hashlib.sha256(os.fsencode(key)).hexdigest())
        if self._imported and (text := _on_disk(copy)) is not None:
            return text
        with contextlib.suppress(OSError):
            text = Path(path).read_bytes()
            self.check_unchanged(path)
            if self._imported and os.stat(path).st_mtime_ns <= self.sources.time_ns:
                os.makedirs(self._imported, 0o700, exist_ok=True)
                Path(temporary := f"{copy}.{os.urandom(8).hex()}").write_bytes(text)
                os.replace(temporary, copy)
                return text
        return None

    def first_outdated(self) -> str | None:
        """Among the preloaded modules, which were read from the disk."""
        for path in preloaded_files:
            if not path.endswith(".py"):
                self.check_unchanged(path)
            elif (text := self.text(path)) is not None:
                if text != _on_disk(path):
                    return path
                _show(path, text)
        return None


def _show(path: str, text: bytes) -> None:
    """For tracebacks, and for compilers such as Triton, which read a function's source."""
    with contextlib.suppress(SyntaxError, UnicodeError):  # Python's compiler is about to say so.
        lines = io.StringIO(util.decode_source(text)).readlines()
        # With no modification time, linecache never checks the entry against the disk.
        linecache.cache[path] = len(text), None, lines, path


def _say_kept(path: str) -> None:
    if os.environ.get("RANK") == "0" and multiprocessing.current_process().name == "MainProcess":
        say(f"{path} has changed since the launch, so its earlier code is run")


class _Finder(machinery.FileFinder):
    """Also finds modules that have been removed or renamed, as by a checkout of another branch."""

    def __init__(self, path: str, pins: Pins) -> None:
        super().__init__(path, *_LOADERS)
        self._pins = pins

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> machinery.ModuleSpec | None:
        found = super().find_spec(fullname, target)
        if found and isinstance(found.loader, machinery.ExtensionFileLoader):
            self._pins.check_unchanged(found.loader.path)
            return found
        stem = os.path.join(self.path, fullname.rpartition(".")[2])
        for path in (os.path.join(stem, "__init__.py"), stem + ".py"):
            if self._pins.has_file(path):
                return util.spec_from_file_location(fullname, path)
        if not found and self._pins.has_folder(stem):
            found = machinery.ModuleSpec(fullname, None)
            found.submodule_search_locations = [stem]
        return found


def install(pins: Pins) -> None:
    """Modules keep their own paths and loaders, so nothing else about them changes."""
    loader: Any = machinery.SourceFileLoader
    get_code, open_code = machinery.SourceFileLoader.get_code, io.open_code

    def get_pinned_code(self: machinery.SourceFileLoader, name: str) -> CodeType | None:
        if (text := pins.text(path := os.fspath(self.path))) is None:
            return get_code(self, name)
        _show(path, text)
        if _on_disk(path) == text:  # Python's cache of bytecode is quicker than its compiler.
            code = get_code(self, name)
            if _on_disk(path) == text:
                return code
        _say_kept(path)
        return self.source_to_code(text, path)

    def open_pinned_code(path: str) -> IO[bytes]:
        """Scripts are read through this."""
        if (text := pins.text(path)) is None:
            return open_code(path)
        _show(path, text)
        if _on_disk(path) != text:
            _say_kept(path)
        return io.BytesIO(text)

    def finder(path: str) -> _Finder:
        if not pins.has_folder(path):
            raise ImportError("the launch had no code there", path=path)
        return _Finder(path, pins)

    loader.get_code, io.open_code = get_pinned_code, open_pinned_code
    sys.path_hooks.insert(0, finder)
    for path in list(filter(is_users, sys.path_importer_cache)):
        del sys.path_importer_cache[path]
    repeat_in_children(install, pins)
    # By default that server may import the script, before anything can tell it which version to read.
    multiprocessing.forkserver.set_forkserver_preload(["torch"])
