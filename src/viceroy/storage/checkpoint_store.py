"""A folder of checkpoints. Replicas write drafts, and the lighthouse's owner publishes and prunes them."""

import contextlib
import json
import math
import os
import re
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from viceroy.storage.locations import Location, UrlStore, retried

FORMAT = 2
MANIFEST = "manifest.json"
_DRAFTS = "drafts"
_WRITING = "-writing"
_HEARTBEAT_SECONDS = 1.0

Event = dict[str, Any]
Place = Location | str | os.PathLike[str]


class Damaged(ValueError):
    """A checkpoint lacks a file, or one has changed."""


def describe(error: BaseException) -> str:
    """An error's type and text."""
    return f"{type(error).__name__}: {error}"


def _fingerprint(path: Location) -> list[int]:
    size = checksum = 0
    with path.reader() as file:
        while chunk := file.read(32 << 20):
            size, checksum = size + len(chunk), zlib.crc32(chunk, checksum)
    return [size, checksum]


def finalize(draft: Location, commit: Event, files: dict[str, list[int]], torch: str = "") -> None:
    """Writes the manifest: each file's size and CRC-32, and the version of torch that wrote the files."""
    commit = commit | {"loss": commit["loss"] if math.isfinite(commit["loss"]) else None}
    content = {"format": FORMAT, "torch": torch, "commit": commit, "files": dict(sorted(files.items()))}
    (draft / MANIFEST).write_bytes(json.dumps(content | {"checksum": _checksum_of(content)}).encode())


def torch_version(checkpoint: Location) -> str:
    """The version of torch that wrote a checkpoint. Empty if its manifest does not say or cannot be read."""
    try:
        version = json.loads((checkpoint / MANIFEST).read_bytes())["torch"]
        return version if re.fullmatch(r"\d+\.\d+(\.[\w.+-]+)?", version) else ""
    except (OSError, ValueError, KeyError, TypeError):
        return ""


def _checksum_of(content: object) -> int:
    return zlib.crc32(json.dumps(content).encode())


def verify(checkpoint: Place) -> Event:
    """Reads every byte, and returns its commit.

    Raises Damaged, ValueError if it is too new, or the store's own error if it cannot be read.
    """
    checkpoint = Location.of(checkpoint)
    try:
        manifest = json.loads(retried((checkpoint / MANIFEST).read_bytes))
        newer = manifest["format"] > FORMAT
        if not newer and manifest.pop("checksum") != _checksum_of(manifest):
            raise ValueError(f"{MANIFEST} has changed")
        for name, expected in () if newer else manifest["files"].items():
            if retried(lambda: _fingerprint(checkpoint / name)) != expected:  # noqa: B023
                raise ValueError(f"{name} has changed")
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{checkpoint} is not a whole checkpoint: {error}") from None
    if newer:
        raise ValueError(f"{checkpoint} has format {manifest['format']}, which needs a newer Viceroy")
    commit: Event = manifest["commit"]
    return commit | {"loss": math.nan if commit["loss"] is None else commit["loss"]}


def step_of(checkpoint: Location) -> int:
    """The step of a published checkpoint, from its name."""
    return int(checkpoint.name.removeprefix("step-"))


def samples_in(checkpoint: Location) -> int:
    """How many samples its run had trained on, with no check of the files. Raises Damaged."""
    try:
        ledger = json.loads(retried((checkpoint / MANIFEST).read_bytes))["commit"]["ledger"]
        return int(sum(end - first for first, end in ledger))
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{checkpoint} is not a whole checkpoint: {error}") from None


def _numbered(folder: Location) -> list[Location]:
    names = [name for name in folder.names() if re.fullmatch(r"step-\d+", name)]
    return sorted((folder / name for name in names), key=step_of)


def published(folder: Place) -> list[Location]:
    """The checkpoints in the folder, the oldest first."""
    folder = Location.of(folder)
    return [path for path in _numbered(folder) if folder.store.atomic or MANIFEST in path.names()]


def _commit_in(checkpoint: Location) -> Event | None:
    """The commit that a manifest names, with no check of the files. None if it cannot be read."""
    try:
        commit: Event = json.loads((checkpoint / MANIFEST).read_bytes())["commit"]
        return {name: commit[name] for name in ("step", "epoch", "chain")} | {"start": commit.get("start", 0)}
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def _step_of_draft(name: str) -> int | None:
    return int(found[1]) if (found := re.match(r"(\d+)-", name)) else None


class CheckpointStore:
    """One job's folder of checkpoints, of which it keeps the newest `keep`."""

    def __init__(self, folder: Place, keep: int) -> None:
        if keep < 1:
            raise ValueError("at least one checkpoint must be kept")
        self.folder, self._keep = Location.of(folder), keep
        self.drafts = self.folder / _DRAFTS

    @staticmethod
    def around(drafts: str) -> "CheckpointStore":
        """The store that has this folder of drafts, for a replica, which may publish but never prunes."""
        return CheckpointStore(drafts.removesuffix(f"/{_DRAFTS}"), 1)

    def has(self, step: int) -> bool:
        """Whether there is one of that step or a later one."""
        return any(step_of(path) >= step for path in published(self.folder))

    def result_of(self, start: int, last_step: int) -> Location | None:
        """The last checkpoint of the script's job that began after `start`, if it has one.

        `last_step` is where that job or a later one has ended.
        """
        commits = {path: commit for path in published(self.folder) if (commit := _commit_in(path))}
        ends = {last_step, *(commit["start"] for commit in commits.values())}
        found = [
            path for path, commit in commits.items() if commit["start"] == start and commit["step"] in ends
        ]
        return found[-1] if found else None

    def _move(self, source: Location, target: Location) -> None:
        source.store.move(source.text, target.text, MANIFEST)

    def _set_aside(self, checkpoint: Location, why: str) -> None:
        self._move(checkpoint, self.folder / f"{why}-{checkpoint.name}-{os.urandom(2).hex()}")

    def _remove(self, path: Location) -> None:
        with contextlib.suppress(Exception):  # It is met again after the next checkpoint.
            if path.store.atomic and path.name.startswith("step-"):  # Half of one would look damaged.
                self._move(path, path := self.drafts / f"0-{path.name}")
            path.store.remove(path.text, MANIFEST)

    def publish(self, step: int, name: str, error: str) -> Event:
        """Gives the draft of that name its place, or removes it if it has an `error`."""
        draft, path = self.drafts / name.rpartition("/")[2], self.folder / f"step-{step:09d}"
        try:
            error = error or retried(lambda: self._place(draft, path))
        except Exception as failure:
            error = describe(failure)
        if name:
            self._remove(draft)
        if error:
            return {"event": "checkpoint_failed", "step": step, "cause": error}
        return {"event": "checkpoint", "step": step, "path": str(path)}

    def _place(self, draft: Location, path: Location) -> str:
        """Returns why it must not be published, if it must not.

        Within one history, steps and epochs rise together. Where they cross, the earlier epoch was abandoned.
        """
        others = {other: _commit_in(other) for other in published(self.folder)}
        if not (new := _commit_in(draft)):  # An earlier try may have failed only after the move.
            return "" if others.get(path) else "its manifest cannot be read"
        if lacking := json.loads((draft / MANIFEST).read_bytes())["files"].keys() - draft.names():
            return f"its file {min(lacking)} was removed while it was written"
        rivals = [(other, old) for other, old in others.items() if old and old["chain"] != new["chain"]]
        for other, old in rivals:
            if old["epoch"] > new["epoch"] and old["step"] <= new["step"]:
                return f"its history was abandoned, and {other.name} is of a later one"
        for other, old in rivals:
            if other == path or (old["epoch"] < new["epoch"] and old["step"] > new["step"]):
                self._set_aside(other, "abandoned")
                del others[other]
        if path in others and not others[path]:
            self._set_aside(path, "damaged")
        if not others.get(path):  # Otherwise the same commit was saved twice.
            self._move(draft, path)
        return ""

    def prune(self, step: int, needed: Iterable[int] = ()) -> None:
        """After a checkpoint of that step was published. Removes only what is older than that.

        The last one of each of a script's earlier jobs stays, since a restart passes through them all. So
        does the newest one up to each of the `needed` steps.
        """
        with contextlib.suppress(Exception):
            whole = published(self.folder)
            unfinished = [path for path in _numbered(self.folder) if path not in whole]
            abandoned = sorted(name for name in self.folder.names() if name.startswith("abandoned-step-"))
            ends = {commit["start"] for path in whole if (commit := _commit_in(path))}
            steps = [step_of(path) for path in whole]
            stay = ends | {max((each for each in steps if each <= most), default=0) for most in needed}
            for path in whole[: -self._keep] + unfinished:
                if step_of(path) < step and (step_of(path) not in stay or path in unfinished):
                    self._remove(path)
            for name in abandoned[: -self._keep]:
                self._remove(self.folder / name)
            self._remove_drafts(lambda of, draft: of < step)

    def _remove_drafts(self, writer_has_died: Callable[[int, Location], bool]) -> None:
        def is_left(name: str) -> bool:
            return (of := _step_of_draft(name)) is not None and writer_has_died(of, self.drafts / name)

        for name in filter(is_left, self.drafts.names()):
            self._remove(self.drafts / name)
        if isinstance(store := self.drafts.store, UrlStore):
            store.abort_uploads(self.drafts.text, is_left)

    def remove_unfinished(self, step: int) -> None:
        """After that step's checkpoint found no room. Killed writers' drafts may be filling the disk."""
        with contextlib.suppress(Exception):
            self._remove_drafts(lambda of, draft: of <= step and MANIFEST not in draft.names())

    def make_room(self) -> None:
        """For a full disk. Removes all that are older than the newest whole one."""
        with contextlib.suppress(Exception):
            if len(published(self.folder)) > 1 and (newest := self.newest(lambda event: None)):
                CheckpointStore(self.folder, 1).prune(newest[0]["step"])

    def go_back_before(self, step: int, report: Callable[[Event], None]) -> tuple[Event, str] | None:
        """As `newest`, of those before that step, or else the oldest. All later ones are set aside."""
        paths = retried(lambda: published(self.folder))
        earlier = [path for path in paths if step_of(path) < step]
        for path in [*reversed(earlier), *paths[len(earlier) :]]:
            try:
                commit = verify(path)
            except Damaged as error:
                report({"event": "checkpoint_failed", "step": step_of(path), "cause": str(error)})
                continue
            for later in paths[paths.index(path) + 1 :]:
                self._set_aside(later, "abandoned")
            return commit, str(path)
        return None

    def abandon(self, first: int) -> int | None:
        """Sets aside the checkpoints from that step on. Returns the step of the newest that is left."""
        paths = retried(lambda: published(self.folder))
        for path in reversed(paths):
            if step_of(path) < first:
                return step_of(path)
            self._set_aside(path, "abandoned")
        return None

    def start_anew(self) -> None:
        """Another job's checkpoints must not be taken for this one's."""
        for path in published(self.folder):
            self._set_aside(path, "earlier")

    @contextlib.contextmanager
    def writing_alone(self, name: str) -> Iterator[None]:
        """Shows others that this draft's writer lives. Its files do not: an open upload is unseen."""
        heartbeat, ended = self.drafts / f"{name}{_WRITING}", threading.Event()

        def beat() -> None:
            while True:
                with contextlib.suppress(Exception):  # The draft will meet the same error.
                    (heartbeat / "pulse").write_bytes(os.urandom(8))
                if ended.wait(_HEARTBEAT_SECONDS):
                    return self._remove(heartbeat)

        (thread := threading.Thread(target=beat, name="pulse", daemon=True)).start()
        try:
            yield
        finally:
            ended.set()
            thread.join(10 * _HEARTBEAT_SECONDS)

    def is_written_alone(self, step: int) -> bool:
        """Whether a replica with no lighthouse is writing that step or a later one. It may take seconds."""

        def heartbeats() -> dict[str, bytes]:
            found = {}
            for name in self.drafts.names():
                if name.endswith(_WRITING) and (_step_of_draft(name) or 0) >= step:
                    with contextlib.suppress(FileNotFoundError):
                        found[name] = (self.drafts / name / "pulse").read_bytes()
            return found

        before = now = heartbeats()
        deadline = time.monotonic() + 4 * _HEARTBEAT_SECONDS
        while now and now.items() <= before.items() and time.monotonic() < deadline:
            time.sleep(_HEARTBEAT_SECONDS / 10)
            now = heartbeats()
        return not now.items() <= before.items()

    def newest(self, report: Callable[[Event], object], after: int = -1) -> tuple[Event, str] | None:
        """The commit and the path of the newest whole one. Damaged ones are set aside under another name.

        It reads only those of later steps than `after`. If none is whole and some could not be read, it
        raises the store's error.
        """
        trouble: Exception | None = None
        for path in reversed(retried(lambda: published(self.folder))):
            if step_of(path) <= after:
                break
            try:
                return verify(path), str(path)
            except Damaged as error:
                report({"event": "checkpoint_failed", "step": step_of(path), "cause": str(error)})
                with contextlib.suppress(Exception):
                    self._set_aside(path, "damaged")
            except ValueError:
                raise
            except Exception as error:
                report({"event": "checkpoint_failed", "step": step_of(path), "cause": describe(error)})
                trouble = error
        if trouble:
            raise trouble
        return None
