"""Copies what has changed in a folder, between the client and hosts."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import stat
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from viceroy.actor import Actor, ActorError, HostMesh, endpoint

Listing = dict[str, tuple[int, int, int]]  # A relative path's mode, size and time of change.
Piece = tuple[str, int, bytes]  # A path, an offset, and the bytes from there; of a link, its target.
Call = Callable[..., Awaitable[list[Any]]]  # Runs a method of `Folder` at each end, and gives the answers.

_RECORD = ".viceroy-copy.json"
_FORMAT = 1
_NEVER = {".git", ".monarch", "__pycache__", _RECORD}
_TEMPORARY = ".viceroy-draft-"
_BATCH_BYTES = 8 << 20


class Workspace:
    """Folders, each copied to `$WORKSPACE_DIR/` and its own name, or the name that a mapping gives it."""

    def __init__(
        self, dirs: Sequence[str | Path] | Mapping[str | Path, str] | None = None, env: None = None
    ) -> None:
        if env is not None:
            raise NotImplementedError("Viceroy does not copy conda environments")
        named = (
            dirs if isinstance(dirs, Mapping) else {each: Path(each).resolve().name for each in dirs or ()}
        )
        self.dirs = {Path(source).absolute(): name for source, name in named.items()}


def _raise(error: Exception) -> None:
    raise error


def list_files(
    root: Path, skip: Callable[[Path], bool] = lambda _: False, on_error: Callable[[OSError], None] = _raise
) -> Listing:
    """The files and links below `root`, apart from those in folders for which `skip` is true."""

    def failed(error: OSError) -> None:
        # What is removed during the walk is simply not listed, unless it is the root itself.
        if not (isinstance(error, FileNotFoundError) and os.path.isdir(root)):
            on_error(error)

    listing = {}
    for folder, folders, files in os.walk(root, onerror=failed):
        folders[:] = [name for name in folders if name not in _NEVER and not skip(Path(folder, name))]
        for name in folders + files:
            if name not in _NEVER and not name.startswith(_TEMPORARY):
                try:
                    status = os.lstat(path := os.path.join(folder, name))
                except OSError as error:
                    failed(error)
                    continue
                if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
                    listing[os.path.relpath(path, root)] = status.st_mode, status.st_size, status.st_mtime_ns
    return listing


class Folder:
    """One end of a copy.

    One that is `gathering` keeps the copies that it finds from earlier sources. It also skips a file that it
    cannot copy and goes on, since the other results would otherwise be lost with their host.
    """

    def __init__(self, path: str | os.PathLike[str], gathering: bool = False) -> None:
        text = os.fspath(path)
        self._root = Path(
            os.path.expandvars(text[:14]) + text[14:] if text.startswith("$WORKSPACE_DIR") else text
        )
        if str(self._root).startswith("$WORKSPACE_DIR"):
            raise ValueError("this host's worker has no WORKSPACE_DIR")
        self._temporary = _TEMPORARY + secrets.token_hex(8)  # Hosts may share the folder.
        self._wanted: Listing = {}
        self._gathering = gathering
        self._seen: set[str] = set()  # At the source, last time.
        self._missing: set[str] = set()  # Gone from the source, with their copies not yet removed.
        self._footing: set[object] = set()  # What the files were on, last time.
        self._skipped: list[str] = []

    @contextlib.contextmanager
    def _skipping(self, name: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            if not self._gathering:
                raise
            self._wanted.pop(name, None)
            self._skipped.append(f"skipped {name}: {error}")

    def skipped(self) -> list[str]:
        """What it has skipped since it was last asked, and why."""
        skipped, self._skipped = self._skipped, []
        return skipped

    def files(self) -> tuple[Listing, bool]:
        """Lists the files at this end, and says whether those are surely all."""
        errors: list[OSError] = []
        listing = list_files(self._root, on_error=errors.append if self._gathering else _raise)
        # A folder for results is missing until the job makes it, which is not worth a message.
        self._skipped += [f"cannot list files: {e}" for e in errors if not isinstance(e, FileNotFoundError)]
        if not self._gathering:
            return listing, True
        # Files that went with the folder, with a file system, or all at once, were not removed as unwanted.
        before, self._footing = self._footing, set()
        with contextlib.suppress(OSError):
            self._footing.add(((root := self._root.stat()).st_dev, root.st_ino))
        for folder in {os.path.dirname(name) for name in listing}:
            with contextlib.suppress(OSError):
                self._footing.add((self._root / folder).stat().st_dev)
        return listing, not errors and before <= self._footing

    def read(self, spans: list[tuple[str, int, int]]) -> list[Piece]:
        """Reads these spans. A file that has gone or shrunk meanwhile is left for the next copy."""
        pieces = []
        for name, offset, size in spans:
            with self._skipping(name), contextlib.suppress(FileNotFoundError):
                if (path := self._root / name).is_symlink():
                    pieces.append((name, 0, os.fsencode(path.readlink())))
                    continue
                with path.open("rb") as file:
                    pieces.append((name, offset, os.pread(file.fileno(), size, offset)))
        return pieces

    def _inside(self, name: str) -> Path:
        path = self._root / name
        if ".." in Path(name).parts or not path.parent.resolve().is_relative_to(self._root.resolve()):
            raise ValueError(f"{name} leads out of {self._root}")
        return path

    def plan(self, source: Listing, whole: bool) -> list[str]:
        """Says which files it needs. If the listing is `whole`, it removes the copies of all others."""
        here, record = list_files(self._root, on_error=lambda _: None), self._root / _RECORD
        # Some file systems keep times more coarsely than others.
        needed = [
            n
            for n, (*rest, time) in source.items()
            if n not in here or here[n][:2] != tuple(rest) or here[n][2] not in (time, time - time % 10**9)
        ]
        copied = set(json.loads(record.read_text())["files"]) if record.exists() else set()
        theirs = {name for name in needed if name in here and name not in copied}
        for name in sorted(theirs):
            with self._skipping(name):
                raise FileExistsError(f"{self._root / name} differs, and is not a copy that Viceroy made")
        needed = [name for name in needed if name not in theirs]
        gone = copied - source.keys() if whole else set()
        if self._gathering:
            # A folder that is being removed shrinks first. So the next listing must show that it has
            # stopped shrinking, or that the host still writes there.
            just_now, earlier = gone & self._seen, gone & self._missing
            gone = earlier if needed or not just_now else set()
            self._missing = (just_now | earlier) - gone
        for name in gone:
            with self._skipping(name):
                path = self._inside(name)
                path.unlink(missing_ok=True)
                with contextlib.suppress(OSError):
                    for parent in path.relative_to(self._root).parents[:-1]:
                        (self._root / parent).rmdir()
        if (now := (copied - gone) | set(needed)) != copied:
            self._root.mkdir(parents=True, exist_ok=True)
            (self._root / self._temporary).write_text(json.dumps({"format": _FORMAT, "files": sorted(now)}))
            (self._root / self._temporary).replace(record)
        self._wanted, self._seen = {name: source[name] for name in needed}, set(source)
        return needed

    def unsettled(self) -> bool:
        """Whether the next copy may remove files that the last one has missed at the source."""
        return bool(self._missing)

    def write(self, pieces: list[Piece]) -> None:
        """Stores pieces of the files that `plan` asked for. Each file appears only once it is whole."""
        for name, offset, data in pieces:
            if name in self._wanted:
                with self._skipping(name):
                    self._write(name, offset, data)

    def _write(self, name: str, offset: int, data: bytes) -> None:
        (mode, size, time), path = self._wanted[name], self._inside(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = self._root / self._temporary
        if offset == 0:
            temporary.unlink(missing_ok=True)
        if stat.S_ISLNK(mode):
            temporary.symlink_to(os.fsdecode(data))
        else:
            with temporary.open("ab") as file:
                file.write(data)
                if file.tell() != size:
                    return
            temporary.chmod(mode & 0o777)
        os.utime(temporary, ns=(time, time), follow_symlinks=False)
        temporary.replace(path)


class Folders(Actor):
    """A host's end of copies."""

    def __init__(self, gathering: bool) -> None:
        self._gathering = gathering
        self._open: dict[str, Folder] = {}

    @endpoint
    def do(self, path: str, method: str, *arguments: object) -> Any:
        """Calls a method of the `Folder` at that path."""
        return getattr(self._open.setdefault(path, Folder(path, self._gathering)), method)(*arguments)


def here(path: str | os.PathLike[str], gathering: bool = False) -> Call:
    """The end of a copy that is a folder of this process."""
    folder = Folder(path, gathering)

    async def call(method: str, *arguments: object) -> list[Any]:
        return [getattr(folder, method)(*arguments)]  # No thread can be started for the copy at exit.

    return call


def there(folders: Any, path: str) -> Call:
    """The end of a copy that is a folder on each host of a mesh of `Folders`."""

    async def call(method: str, *arguments: object) -> list[Any]:
        try:
            return list((await folders.do.call(path, method, *arguments)).values())
        except ActorError as error:
            raise RuntimeError(f"cannot copy files: {error.exception}") from None

    return call


def _batches(listing: Listing, names: list[str]) -> Iterator[list[tuple[str, int, int]]]:
    batch, total = [], 0
    for name in names:
        size = listing[name][1]
        for offset in range(0, max(size, 1), _BATCH_BYTES):
            batch.append((name, offset, min(_BATCH_BYTES, size - offset)))
            total += batch[-1][2] + 512
            if total >= _BATCH_BYTES:
                yield batch
                batch, total = [], 0
    if batch:
        yield batch


async def copy(source: Call, targets: Call, listing: Listing | None = None) -> None:
    """Brings the targets up to date with the source, or with the part of it that is in `listing`."""
    files, whole = (await source("files"))[0] if listing is None else (listing, True)
    needed = sorted({name for names in await targets("plan", files, whole) for name in names})
    for batch in _batches(files, needed):
        await targets("write", *await source("read", batch))


@contextlib.asynccontextmanager
async def folders_on(hosts: HostMesh, gathering: bool = False) -> AsyncIterator[Any]:
    """Spawns `Folders` on the hosts, for the length of the block."""
    procs = hosts.spawn_procs(name="copy", preload=[])
    try:
        yield procs.spawn("folders", Folders, gathering)
    finally:
        await procs.kill()


async def send(hosts: HostMesh, source: Path, target: str, listing: Listing | None = None) -> None:
    """Copies what has changed in a folder of this machine to `target` on every host."""
    if not source.is_dir():
        raise FileNotFoundError(f"{source} is not a folder")
    async with folders_on(hosts) as folders:
        await copy(here(source), there(folders, target), listing)


async def sync_workspace(hosts: HostMesh, workspace: Workspace) -> None:
    """Sends each of the workspace's folders. It is behind `HostMesh.sync_workspace`."""
    for source, name in workspace.dirs.items():
        await send(hosts, source, os.path.join("$WORKSPACE_DIR", name))
