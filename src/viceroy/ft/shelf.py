"""A folder of checkpoints. Replicas write drafts; only the lighthouse's owner publishes and prunes."""

import contextlib
import json
import math
import os
import re
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

FORMAT = 1
MANIFEST = "manifest.json"

Event = dict[str, Any]


class Damaged(ValueError):
    pass


def _fingerprint(path: Path) -> list[int]:
    size = checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            size, checksum = size + len(chunk), zlib.crc32(chunk, checksum)
    return [size, checksum]


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def seal(draft: Path, commit: Event) -> None:
    """Lists the draft's files, and puts all on the disk."""
    files = {path.name: _fingerprint(path) for path in sorted(draft.iterdir())}
    commit = commit | {"loss": commit["loss"] if math.isfinite(commit["loss"]) else None}
    content = {"format": FORMAT, "commit": commit, "files": files}
    (draft / MANIFEST).write_text(json.dumps(content | {"checksum": _checksum_of(content)}))
    for path in [*draft.iterdir(), draft]:
        _sync(path)


def _checksum_of(content: object) -> int:
    return zlib.crc32(json.dumps(content).encode())


def verify(checkpoint: Path) -> Event:
    """Reads every byte, and returns its commit. Raises Damaged, or ValueError if it is too new."""
    try:
        manifest = json.loads((checkpoint / MANIFEST).read_bytes())
        newer = manifest["format"] > FORMAT
        if not newer and manifest.pop("checksum") != _checksum_of(manifest):
            raise ValueError(f"{MANIFEST} has changed")
        for name, expected in () if newer else manifest["files"].items():
            if _fingerprint(checkpoint / name) != expected:
                raise ValueError(f"{name} has changed")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{checkpoint} is not a whole checkpoint: {error}") from None
    if newer:
        raise ValueError(f"{checkpoint} has format {manifest['format']}, which needs a newer Viceroy")
    commit: Event = manifest["commit"]
    return commit | {"loss": math.nan if commit["loss"] is None else commit["loss"]}


def published(folder: Path) -> list[Path]:
    """The oldest first."""
    names = [path.name for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return [folder / name for name in sorted(names, key=lambda name: int(name[5:]))]


def _commit_in(checkpoint: Path) -> Event | None:
    """Unchecked."""
    try:
        commit: Event = json.loads((checkpoint / MANIFEST).read_bytes())["commit"]
        return {name: commit[name] for name in ("step", "epoch", "chain")}
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _set_aside(checkpoint: Path, why: str) -> None:
    checkpoint.rename(checkpoint.with_name(f"{why}-{checkpoint.name}-{os.urandom(2).hex()}"))


class Shelf:
    def __init__(self, folder: Path, keep: int) -> None:
        if keep < 1:
            raise ValueError("at least one checkpoint must be kept")
        self._folder, self._keep = folder, keep
        self.drafts = folder / "drafts"

    def publish(self, step: int, name: str, error: str) -> Event:
        draft, path = self.drafts / Path(name).name, self._folder / f"step-{step:09d}"
        try:
            error = error or self._make_way_for(draft)
            if not error and not path.exists():  # If it does, the same commit was saved twice.
                draft.rename(path)
                _sync(self._folder)
        except OSError as failure:
            error = str(failure)
        # Drafts of earlier steps belong to writers that have died.
        stale = [d for d in self.drafts.glob("[0-9]*-*") if not error and int(d.name.split("-")[0]) < step]
        for gone in [draft, *stale]:
            shutil.rmtree(gone, ignore_errors=True)
        if error:
            return {"event": "checkpoint_failed", "step": step, "cause": error}
        abandoned = sorted(self._folder.glob("abandoned-step-*"))
        for old in published(self._folder)[: -self._keep] + abandoned[: -self._keep]:
            with contextlib.suppress(OSError):
                shutil.rmtree(old.rename(self.drafts / f"0-{old.name}"))
        return {"event": "checkpoint", "step": step, "path": str(path)}

    def _make_way_for(self, draft: Path) -> str:
        """Returns why it must not be published, if it must not.

        Within one history, steps and epochs rise together. Where they cross, the earlier epoch was abandoned.
        """
        if not (new := _commit_in(draft)):
            return "its manifest cannot be read"
        others = [(path, _commit_in(path)) for path in published(self._folder)]
        rivals = [(path, old) for path, old in others if old and old["chain"] != new["chain"]]
        for path, old in rivals:
            if old["epoch"] > new["epoch"] and old["step"] <= new["step"]:
                return f"its history was abandoned, and {path.name} is of a later one"
        for path, old in rivals:
            if old["step"] == new["step"] or (old["epoch"] < new["epoch"] and old["step"] > new["step"]):
                _set_aside(path, "abandoned")
        for path, readable in others:
            if not readable and int(path.name[5:]) == new["step"]:
                _set_aside(path, "damaged")
        return ""

    def start_anew(self) -> None:
        """Another job's checkpoints must not be taken for this one's."""
        for path in published(self._folder):
            _set_aside(path, "earlier")

    def newest(self, report: Callable[[Event], None]) -> tuple[Event, str] | None:
        """The commit and the path of the newest whole one. Damaged ones are set aside under another name."""
        for path in reversed(published(self._folder)):
            try:
                return verify(path), str(path)
            except Damaged as error:
                report({"event": "checkpoint_failed", "step": int(path.name[5:]), "cause": str(error)})
                with contextlib.suppress(OSError):
                    _set_aside(path, "damaged")
        return None
