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

from viceroy._base.locks import lock_or_refuse
from viceroy._base.usage import UsageError
from viceroy.train.config import DATA_FORMAT
from viceroy.train.data import cache, manifests, records, selection, shards, sources
from viceroy.train.data.formats import convert_all
from viceroy.train.data.output import Output, PassedOver
from viceroy.train.data.progress import show_progress
from viceroy.train.data.sources import Source
from viceroy.train.data.tokenizer import Tokenizer

PART_BYTES = 32 << 20  # Of input. A larger file is a part by itself.


def format_of(out: Path) -> int:
    """A folder is finished in the format that it was begun in."""
    return int(manifests.read(out)["format"]) if manifests.is_in(out) else DATA_FORMAT


def _parts(files: Sequence[Source]) -> list[list[Source]]:
    parts: list[list[Source]] = []
    size = PART_BYTES
    for file in files:
        if size + file.status.st_size > PART_BYTES or not parts:
            parts.append([])
            size = 0
        parts[-1].append(file)
        size += file.status.st_size
    return parts


def _header(layout: np.dtype[Any], tokens: int) -> bytes:
    """NumPy pads it to one size, for any count and for each of our layouts."""
    out, described = io.BytesIO(), np.lib.format.dtype_to_descr(layout)
    np.lib.format.write_array_header_1_0(
        out, {"descr": described, "fortran_order": False, "shape": (tokens,)}
    )
    return out.getvalue()


def _write(
    path: Path,
    files: Sequence[Source],
    field: str,
    tokenizer: Tokenizer | None,
    data_format: int,
    advance: Callable[[int], None],
) -> PassedOver:
    temporary = path.with_name(f".{path.name}")
    try:
        with temporary.open("w+b") as out:
            start = out.write(_header(np.dtype("u1"), 0))
            convert_all(files, output := Output(out, field, tokenizer, path.parent, data_format), advance)
            layout = shards.layout_of(output.dtype, output.masked)
            tokens = (out.tell() - start) // layout.itemsize
            out.seek(0)
            out.write(_header(layout, tokens))
            out.flush()
            os.fsync(out.fileno())
            with shards.digest_path(path).open("w") as note:
                print(shards.digest_from(out, start).hex(), end="", file=note, flush=True)
                os.fsync(note)
        temporary.rename(path)
    finally:
        temporary.unlink(missing_ok=True)
    return output.passed_over


def _begin(out: Path, manifest: dict[str, Any], tokenizer: Tokenizer | None) -> None:
    temporary = out / f".{manifests.NAME}"
    if manifests.is_in(out):
        if manifests.read(out) != manifest:
            raise UsageError(f"{out} was begun with other files or settings; choose another --out.")
    elif set(out.iterdir()) - {temporary}:
        raise UsageError(f"{out} is not empty; choose another --out.")
    else:
        temporary.write_text(json.dumps(manifest))
        temporary.rename(out / manifests.NAME)
    for name, content in tokenizer.files.items() if tokenizer else ():
        if not (out / name).exists() or (out / name).read_bytes() != content:
            (out / name).parent.mkdir(exist_ok=True)
            (out / name).write_bytes(content)


def write_folder(
    out: Path,
    patterns: Sequence[str],
    field: str,
    tokenizer: Tokenizer | None,
    end_token: str,
    jobs: int,
    tell: Callable[[str], object] = lambda line: None,
) -> tuple[list[Path], int]:
    """Returns all its shards, and how many of them an earlier call had made."""
    data_format = format_of(out)
    chosen = selection.select(patterns, [out, cache.folder()], data_format)
    files, parts, held = [*chosen.train, *chosen.validation], _parts(chosen.train), _parts(chosen.validation)
    # Not by inode, which differs between the machines that share a folder.
    inputs = [(os.path.abspath(file.path), file.status.st_size, file.status.st_mtime_ns) for file in files]
    manifest: dict[str, Any] = {
        "format": data_format,
        "parts": len(parts),
        "inputs": cache.hash_of([field if data_format > 2 else field or records.TEXT, inputs]),
    }
    manifest |= {"tokenizer": tokenizer and tokenizer.digest, "end_token": end_token}
    if data_format > 1:
        manifest |= {
            "validation_parts": len(held),
            "split_special_tokens": bool(tokenizer and tokenizer.splits),
        }
        manifest["recipe"] = tokenizer and tokenizer.recipe
    if data_format > 2:
        manifest["chat_template"] = tokenizer and tokenizer.templates_digest
    stop, passed_over = threading.Event(), PassedOver()
    try:
        with contextlib.ExitStack() as stack:
            out.mkdir(parents=True, exist_ok=True)
            lock = os.open(out, os.O_RDONLY)
            stack.callback(os.close, lock)
            lock_or_refuse(lock, f"Another `viceroy prepare` is writing to {out}.")
            _begin(out, manifest, tokenizer)
            paths = manifests.shards_of(out, manifest)
            due = {path: part for path, part in zip(paths, parts + held, strict=True) if not path.exists()}
            report = stack.enter_context(show_progress(file for part in due.values() for file in part))

            def advance(more: int) -> None:
                if stop.is_set():
                    raise CancelledError
                report(more)

            pool = ThreadPoolExecutor(jobs)
            stack.callback(pool.shutdown, cancel_futures=True)
            stack.callback(stop.set)
            started = [
                pool.submit(_write, *each, field, tokenizer, data_format, advance) for each in due.items()
            ]
            for done in as_completed(started):
                done.result()
            for done in started:
                passed_over.include(done.result())
    except OSError as error:
        raise UsageError(f"Cannot write to {out}: {error.strerror}.") from None
    shards.check_alike(shards.open_all([*map(str, paths)], 0), sources.describe(patterns))
    for line in [*chosen.report(), *passed_over.report()] if patterns else ():
        tell(line)
    return paths, len(paths) - len(due)
