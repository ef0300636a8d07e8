"""`viceroy prepare`: a folder of token shards, made side by side, each of which is kept once it is whole."""

import contextlib
import io
import json
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import numpy as np

from viceroy.train import hub
from viceroy.train.data import cache, shards, sources
from viceroy.train.data.formats import convert_all
from viceroy.train.data.progress import show_progress
from viceroy.train.data.sources import Source
from viceroy.train.data.tokenizer import Tokenizer
from viceroy.train.data.writers import open_writer
from viceroy.train.limits import UsageError
from viceroy.train.locks import lock_or_refuse

FORMAT = 1
MANIFEST = "viceroy-tokens.json"
PART_BYTES = 32 << 20  # Of input. A larger file is a part by itself.


def _part(folder: Path, number: int) -> Path:
    return folder / f"part-{number:06}.npy"


def _manifest(folder: Path) -> dict[str, Any]:
    manifest = hub.read_json(folder / MANIFEST)
    if not isinstance(manifest.get("parts"), int) or not isinstance(manifest.get("format"), int):
        raise UsageError(f"{folder / MANIFEST} is damaged.")
    if manifest["format"] > FORMAT:
        raise UsageError(f"The tokens in {folder} need a newer Viceroy.")
    return manifest


def tokenizer_of(patterns: Sequence[str]) -> dict[str, str]:
    """The settings with which the first such folder was made, unless its tokens are bytes."""
    for folder in (Path(os.path.expanduser(pattern)) for pattern in patterns):
        if os.path.isfile(folder / MANIFEST) and (manifest := _manifest(folder)).get("tokenizer"):
            given = {"end_token": manifest["end_token"]} if manifest.get("end_token") else {}
            return {"tokenizer": str(folder), **given}
    return {}


def without_companions(files: Sequence[Source], tokenizer: Tokenizer | None) -> list[Source]:
    """Of a prepared folder, only the shards. It must be complete, and made with this tokenizer."""
    folders = {
        folder for folder in {Path(file.path).parent for file in files} if (folder / MANIFEST).exists()
    }
    for folder in folders:
        manifest = _manifest(folder)
        if not all(_part(folder, number).exists() for number in range(manifest["parts"])):
            raise UsageError(f"{folder} is not complete; run the same `viceroy prepare` again.")
        if manifest.get("tokenizer") != (tokenizer and tokenizer.digest):
            raise UsageError(f"{folder} was prepared with another tokenizer than this run's.")
    return [file for file in files if Path(file.path).parent not in folders or file.path.endswith(".npy")]


def _header(dtype: str, tokens: int) -> bytes:
    """NumPy pads it to one size, whatever the count."""
    out = io.BytesIO()
    np.lib.format.write_array_header_1_0(out, {"descr": dtype, "fortran_order": False, "shape": (tokens,)})
    return out.getvalue()


def _write(
    path: Path,
    files: Sequence[Source],
    field: str,
    tokenizer: Tokenizer | None,
    advance: Callable[[int], None],
) -> None:
    dtype, draft = np.dtype(tokenizer.dtype if tokenizer else "u1"), path.with_name(f".{path.name}")
    try:
        with draft.open("w+b") as out:
            start = out.write(_header(dtype.str, 0))
            convert_all(files, field, open_writer(out, tokenizer, path.parent), path.parent, advance)
            tokens = (out.tell() - start) // dtype.itemsize
            out.seek(0)
            out.write(_header(dtype.str, tokens))
            out.flush()
            os.fsync(out.fileno())
            with shards.digest_path(path).open("w") as note:
                print(shards.digest_from(out, start).hex(), end="", file=note, flush=True)
                os.fsync(note)
        draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)


def _begin(out: Path, manifest: dict[str, Any], tokenizer: Tokenizer | None) -> None:
    draft = out / f".{MANIFEST}"
    if (out / MANIFEST).exists():
        if _manifest(out) != manifest:
            raise UsageError(f"{out} was begun with other files or settings; choose another --out.")
    elif set(out.iterdir()) - {draft}:
        raise UsageError(f"{out} is not empty; choose another --out.")
    else:
        draft.write_text(json.dumps(manifest))
        draft.rename(out / MANIFEST)
    for name, content in tokenizer.files.items() if tokenizer else ():
        if not (out / name).exists() or (out / name).read_bytes() != content:
            (out / name).write_bytes(content)


def write_folder(
    out: Path, patterns: Sequence[str], field: str, tokenizer: Tokenizer | None, end_token: str, jobs: int
) -> tuple[list[Path], int]:
    """Returns all its shards, and how many of them an earlier call had made."""
    files = sources.find(patterns, [out, cache.folder()]) if patterns else sources.standard_library()
    parts: list[list[Source]] = []
    size = PART_BYTES
    for file in files:
        if size + file.status.st_size > PART_BYTES or not parts:
            parts.append([])
            size = 0
        parts[-1].append(file)
        size += file.status.st_size
    # Not by inode, which differs between the machines that share a folder.
    inputs = [(os.path.abspath(file.path), file.status.st_size, file.status.st_mtime_ns) for file in files]
    manifest = {"format": FORMAT, "parts": len(parts), "inputs": cache.hash_of([field, inputs])}
    stop = threading.Event()
    try:
        with contextlib.ExitStack() as stack:
            out.mkdir(parents=True, exist_ok=True)
            lock = os.open(out, os.O_RDONLY)
            stack.callback(os.close, lock)
            lock_or_refuse(lock, f"Another `viceroy prepare` is writing to {out}.")
            _begin(
                out,
                manifest | {"tokenizer": tokenizer and tokenizer.digest, "end_token": end_token},
                tokenizer,
            )
            paths = [_part(out, number) for number in range(len(parts))]
            due = {path: part for path, part in zip(paths, parts, strict=True) if not path.exists()}
            report = stack.enter_context(show_progress(file for part in due.values() for file in part))

            def advance(more: int) -> None:
                if stop.is_set():
                    raise CancelledError
                report(more)

            pool = ThreadPoolExecutor(jobs)
            stack.callback(pool.shutdown, cancel_futures=True)
            stack.callback(stop.set)
            for done in as_completed(
                pool.submit(_write, *each, field, tokenizer, advance) for each in due.items()
            ):
                done.result()
    except OSError as error:
        raise UsageError(f"Cannot write to {out}: {error.strerror}.") from None
    return paths, len(paths) - len(due)
