"""What a run's data, tokenizer and model are, and where they lie when it is resumed from elsewhere."""

import glob
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from viceroy._base.usage import UsageError
from viceroy.runlog.events import Json
from viceroy.runlog.folder import model_folder
from viceroy.train import hub
from viceroy.train.config import PRESETS, Config

if TYPE_CHECKING:
    from viceroy.train.data import Corpus

_PROBES, _PROBE_BYTES = 256, 4096


def of_data(config: Config, corpus: "Corpus") -> Json:
    """Fields for `run_started`."""
    from viceroy.train.data import tokenizer  # Late, since NumPy would slow down --help.

    words = tokenizer.of(config)
    digest = words.digest if words else "bytes"
    return {"data": corpus.fingerprint(), "data_digests": corpus.digests(), "tokenizer_digest": digest}


def difference(start: Json, now: Json) -> str:
    """What is not as it was at that start, if anything. An older log has only the fingerprint."""
    if start.get("tokenizer_digest", now["tokenizer_digest"]) != now["tokenizer_digest"]:
        return "tokenizer"
    digests = start.get("data_digests", {})
    edited = any(digests.get(layout, digest) != digest for layout, digest in now["data_digests"].items())
    return "data" if edited or start.get("data") != now["data"] else ""


def of_model(name: str, config: Config) -> str:
    """From probes, since training changes weights everywhere."""
    digest = hashlib.sha256()
    if config.uses_transformers:
        revision = config.architecture.revision if name == config.model else hub.revision_of(name)
        digest.update(
            json.dumps(hub.read_json(hub.file(name, "config.json", revision)), sort_keys=True).encode()
        )
        paths = [hub.file(name, each, revision) for each in config.architecture.files]
    else:
        revision = config.revision if name == config.model else ""
        paths = sorted({path for path, _ in hub.weight_files(name, config.shape, revision).values()})
    for path in paths:
        try:
            with path.open("rb") as file:
                for place in range(0, size := path.stat().st_size, max(1, size // _PROBES)):
                    digest.update(os.pread(file.fileno(), _PROBE_BYTES, place))
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    return digest.hexdigest()[:20]


def exists(name: str) -> bool:
    """As `--data` would find it."""
    name = os.path.expanduser(name)
    return os.path.exists(name) or os.path.exists(f"{name}.idx") or any(glob.iglob(name, recursive=True))


def places(name: str, start: Json, out: Path) -> list[str]:
    """Where that start's path may be now, the likeliest first: in place, or moved with the run's folder."""
    path, before = Path(os.path.expanduser(name)), Path(start["config"]["out"])
    pattern = glob.escape(name) != name and not path.exists()
    if directory := start.get("directory"):
        bases = [Path(directory)]
    else:  # An older log. Most runs lie a folder or two below where they were started.
        named = path.parts and glob.escape(path.parts[0]) == path.parts[0] != ".."
        bases = list(before.parents[:2]) if named else []
    found = []
    for base in bases:
        for root, rest in [(base, str(path)), (out, os.path.relpath(base / path, before))]:
            plain = os.path.normpath(os.path.join(root, rest))
            escaped = os.path.normpath(os.path.join(glob.escape(str(root)), rest))
            found.append(escaped if pattern and not os.path.exists(plain) else plain)
    found = [name if each == os.path.abspath(path) else each for each in found if exists(each)]
    if name in found or ((not found or not directory) and exists(name)):
        found.insert(0, name)
    return list(dict.fromkeys(found))


def whereabouts(start: Json, given: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Settings that may find the files of that start again, for those that are not `given` anew."""
    from viceroy.train.data import manifests, remote

    earlier, out = start["config"], given["out"]
    found: dict[str, list[str]] = {}

    def is_inherited(key: str) -> bool:  # The same relative path means nothing in another directory.
        names, before = (
            [each] if isinstance(each, str) else list(each) for each in (given.get(key, ()), earlier[key])
        )
        return key not in given or (names == before and not all(map(exists, names)))

    model, words = earlier["model"], earlier["tokenizer"]
    if model not in PRESETS and is_inherited("model"):  # A checkpoint needs no model beside it.
        found["model"] = places(model, start, out) or [model]
    if words != "bytes" and is_inherited("tokenizer"):
        brought = [given["model"]] if words == model and not is_inherited("model") else []
        if os.path.normpath(words) in map(os.path.normpath, earlier["data"]):
            brought += list(manifests.tokenizer_of(given.get("data", ())).values())[:1]
        saved = [str(folder)] if ((folder := model_folder(out)) / "tokenizer.json").exists() else []
        on_hub = [words] if hub.could_be(words) else []
        found["tokenizer"] = brought or places(words, start, out) or saved or on_hub
        if not found["tokenizer"]:
            raise UsageError(f"The run's tokenizer, {words}, is not where it was; give it with --tokenizer.")
    names = earlier["data"] if is_inherited("data") else []
    data = [places(name, start, out) or [name] * remote.is_remote(name) for name in names]
    if [] in data:
        raise UsageError(
            f"The run's data, {earlier['data'][data.index([])]}, is not where it was; give it with --data."
        )
    for choice in range(max(map(len, [*found.values(), *data]), default=1)):
        chosen: dict[str, Any] = {key: each[: choice + 1][-1] for key, each in found.items()}
        yield chosen | ({"data": [each[: choice + 1][-1] for each in data]} if data else {})
