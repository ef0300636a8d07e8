"""Data that is not on this machine: a dataset on Hugging Face's hub, or files at a URL."""

import contextlib
import filecmp
import functools
import json
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath, PurePosixPath
from typing import Any
from urllib.parse import unquote

from viceroy._base import urls
from viceroy._base.extras import install_command
from viceroy._base.usage import UsageError
from viceroy.storage.locations import is_url
from viceroy.train.config import pin_of
from viceroy.train.data import cache, formats, layouts, shards
from viceroy.train.data.sources import Match, Source, is_clutter

_ON_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([^:]+))?(?::([^:]*))?(?::([\w.-]+))?")
_CONNECT_SECONDS, _SILENCE_SECONDS = 30, 120
_VERSIONS = ("ETag", "Last-Modified", "LastModified", "last_modified", "etag", "mtime", "updated", "blob_id")
_LISTING, _SCRATCH = ".listing.json", ".scratch-"
_MOST_RUNS = 1000  # That a download remembers.


def is_remote(pattern: str) -> bool:
    """Whether it is a URL or a name on the hub. What is more like a mistyped path is not sent to the hub."""
    if os.path.lexists(pattern):
        return False
    if not (found := _ON_HUB.fullmatch(pattern)):
        return is_url(pattern)
    name = found[1]
    is_file = formats.is_known(name) or shards.is_shard(name)
    return not is_file and not os.path.lexists(name.partition("/")[0])


def _key_of(pattern: str) -> str:
    return f"data {pattern if _ON_HUB.fullmatch(pattern) else urls.key_of(pattern)}"


def new_pins(patterns: Iterable[str]) -> Iterator[str]:
    """For a new run: each dataset's commit on the hub, and for each URL a mark to leave on its download."""
    for pattern in filter(is_remote, (each.removeprefix("file://") for each in patterns)):
        if not (found := _ON_HUB.fullmatch(pattern)):
            yield f"{_key_of(pattern)}={secrets.token_hex(8)}"
            continue
        import huggingface_hub

        try:
            info = huggingface_hub.dataset_info(found[1], revision=found[2], timeout=_CONNECT_SECONDS)
        except Exception:  # `fetch` says why, unless an earlier download will do.
            continue
        yield f"{_key_of(pattern)}={info.sha}"


def fetch(pattern: str, pins: Iterable[str] = ()) -> Match:
    """The files, which are downloaded unless they are here already. A process asks the server only once."""
    return _fetch(pattern, pin_of(pins, _key_of(pattern)), cache.folder())


@functools.lru_cache(maxsize=64)
def _fetch(pattern: str, pin: str, place: Path) -> Match:
    if found := _ON_HUB.fullmatch(pattern):
        name, revision, config, split = found.groups()
        return _from_hub(pattern, name, pin or revision, config, split)
    newest = place / "downloads" / urls.key_of(pattern)
    for folder in sorted(newest.parent.glob(f"{newest.name}*"), reverse=True):  # Those that were kept first.
        if pin in (listing := _listing(folder)).get("runs", ()) and _is_whole(folder, listing):
            return _match(pattern, folder, listing, [])
    return _from_url(pattern, newest, pin)


def _cause(error: BaseException, url: str = "") -> str:
    if isinstance(error, FileNotFoundError) and not error.__cause__ and " " not in str(error):
        return "there is no such file"
    if error.__cause__ and " " not in str(error):  # Its own text is only the address.
        return _cause(error.__cause__, url)
    text = urls.scrubbed(str(error), url)
    words = " ".join(text.partition(" (Request ID")[0].partition("Example of usage")[0].split())
    return words[:400].rstrip(".") or type(error).__name__


def _from_hub(pattern: str, name: str, revision: str | None, config: str | None, split: str | None) -> Match:
    import datasets

    try:
        loaded = datasets.load_dataset(name, config or None, revision=revision)
    except Exception as error:  # They come from several libraries.
        cause = _cause(error) + (f" ({_cause(error.__cause__)})" if error.__cause__ else "")
        cure = f" Choose one with {name}:NAME." if "onfig" in cause and isinstance(error, ValueError) else ""
        raise UsageError(
            f"{pattern} does not exist here, and the hub did not give it: {cause}.{cure}"
        ) from None
    names = [str(each) for each in loaded]
    train = [split] if split else layouts.training_splits(names)
    if len(train) != 1 or train[0] not in names:
        raise UsageError(
            f"{name} has the splits {', '.join(names)}; choose one to train on, as in"
            f" {name}:{config or 'default'}:{names[0]}."
        )
    files, roles = [], {}
    for each, role in layouts.roles_of_splits(names, train[0], evaluates=not split).items():
        for number, entry in enumerate(entries := loaded[each].cache_files, 1):
            path, part = entry["filename"], f", part {number}" * (len(entries) > 1)
            files.append(Source(path, os.stat(path), named=False, shown=f"{name} ({each}{part})"))
            roles[PurePath(path).relative_to("/")] = role
    return Match(pattern, Path("/"), False, files, roles)


def _from_url(url: str, folder: Path, pin: str) -> Match:
    notes, shown = [], urls.public(url)
    try:
        if urls.lacks_secrets(url):  # Asked without them, a server might send a page to log in on.
            raise PermissionError("a run's log keeps no password or query; give the whole URL with --data")
        listing = _download(url, folder, pin)
    except ImportError as error:
        cure = f": {install_command('s3')}" if url.startswith("s3") else ""
        raise UsageError(f"Cannot read {shown}: {_cause(error, url)}{cure}.") from None
    except Exception as error:  # Each store's library has errors of its own.
        # A controller that starts again must not end the run because a server is down.
        listing = _listing(folder)
        if not _is_whole(folder, listing):
            raise UsageError(f"Cannot read {shown}: {_cause(error, url)}.") from None
        notes.append(
            f"using the earlier download of {shown}, since it cannot be read now: {_cause(error, url)}"
        )
    return _match(url, folder, listing, notes)


def _is_whole(folder: Path, listing: dict[str, Any]) -> bool:
    return bool(listing.get("whole")) and all((folder / name).exists() for name in listing["files"])


def _match(url: str, folder: Path, listing: dict[str, Any], notes: list[str]) -> Match:
    named, shown = listing["kind"] == "file", urls.public(url)
    files = [
        Source(str(folder / name), (folder / name).stat(), named, shown if named else f"{name} of {shown}")
        for name in sorted(listing["files"], key=Path)
    ]
    return Match(shown, folder, listing["kind"] == "glob", files, notes=notes)


def _listing(folder: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError):
        return dict(json.loads((folder / _LISTING).read_text()))
    return {"files": {}}


def _list(url: str) -> tuple[Any, str, dict[str, tuple[str, dict[str, Any]]]]:
    """The file system, the kind of the URL, and for each local name its path and what is known of it."""
    from fsspec.core import url_to_fs

    options, is_web = {}, url.startswith(("http://", "https://"))
    if is_web:
        import aiohttp

        # By default any download would end after five minutes, and no proxy would be used.
        limits = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=_SILENCE_SECONDS)
        options = {"client_kwargs": {"timeout": limits, "trust_env": True}}
    files, path = url_to_fs(url, **options)
    files.invalidate_cache()
    is_web = path.startswith(("http://", "https://"))  # Also behind a prefix such as simplecache::.
    bare = path.partition("?")[0] if is_web else path
    typed = re.split(r"\*" if is_web else r"[*?\[]", bare)[0]
    if typed != bare and ("*" in bare or not files.exists(path)):  # A file's own name may have brackets.
        kind, root, found = "glob", typed.rpartition("/")[0], files.glob(path, detail=True)
        found = {name: files.info(name) for name in found} if is_web else found  # A page gives only names.
    elif (info := files.info(path))["type"] == "directory":
        kind, root, found = "folder", path.rstrip("/"), files.find(path, detail=True)
    else:
        kind, root, found = "file", bare.rpartition("/")[0], {path: info}
    entries = {}
    for name, info in found.items():
        inner = name.removeprefix(root)
        parts = PurePosixPath((unquote(inner.partition("?")[0]) if is_web else inner).lstrip("/")).parts
        # A server's names must not lead out of the folder. `..` counts as clutter.
        if info["type"] == "file" and parts and not any(map(is_clutter, parts)):
            entries["/".join(parts)] = name, info
    if not entries:
        raise FileNotFoundError
    return files, kind, entries


def _download(url: str, folder: Path, pin: str) -> dict[str, Any]:
    files, kind, entries = _list(url)
    folder.mkdir(parents=True, exist_ok=True)
    listing: dict[str, Any] = _listing(folder) | {"kind": kind}

    def save(whole: bool) -> None:
        with tempfile.NamedTemporaryFile("w", dir=folder, prefix=".", delete=False) as draft:
            json.dump(listing | {"whole": whole}, draft)
        os.replace(draft.name, folder / _LISTING)

    def before_change() -> None:
        """The runs that began with the files as they are keep them, in a folder beside this one."""
        if listing.get("runs"):
            kept = folder.with_name(f"{folder.name}-{secrets.token_hex(4)}")
            shutil.copytree(
                folder, kept, copy_function=os.link, ignore=shutil.ignore_patterns(_SCRATCH + "*")
            )
        listing.update(whole=False, runs=[])

    try:
        for name, (path, info) in entries.items():
            stamps, target = [str(info[key]) for key in _VERSIONS if info.get(key)], folder / name
            version = [info.get("size"), *stamps]
            if stamps and listing["files"].get(name) == version and target.exists():
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder, prefix=_SCRATCH) as scratch:
                files.get_file(path, draft := os.path.join(scratch, "draft"))
                # A file that is left alone keeps its tokens in the cache.
                if not (target.exists() and filecmp.cmp(draft, target, shallow=False)):
                    before_change()
                    os.replace(draft, target)
            listing["files"][name] = version
        for name in listing["files"].keys() - entries.keys():
            before_change()
            (folder / name).unlink(missing_ok=True)
            del listing["files"][name]
        listing["whole"] = True
        if pin:
            listing["runs"] = [*listing.get("runs", ()), pin][-_MOST_RUNS:]
    finally:
        save(listing.get("whole", False))
    return listing
