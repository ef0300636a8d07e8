"""Tells a file's format and compression, and hands the file to the reader for those."""

import bz2
import errno
import gzip
import io
import itertools
import lzma
import re
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from viceroy._base.text import decode
from viceroy._base.usage import UsageError
from viceroy.train.data import json_files, records, tables
from viceroy.train.data.output import Output, Row
from viceroy.train.data.sources import Source

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CHUNK_BYTES = 1 << 20
_HEAD_CHARACTERS = 1 << 22  # Enough to see a few records.

_WINDOW = zstd.DecompressionParameter.window_log_max  # By default it is too small for `zstd --long`.
# Each compression's extensions, and how to read through it.
_CODECS: dict[str, tuple[str, Callable[[IO[bytes]], Any]]] = {
    "gzip": ("gz|gzip|tgz", gzip.open),
    "zstd": ("zst|zstd", lambda raw: zstd.ZstdFile(raw, options={_WINDOW: _WINDOW.bounds()[1]})),
    "xz": ("xz|lzma", lzma.open),
    "bzip2": ("bz2|bzip2", bz2.open),
}
_COMPRESSED = re.compile(rf"\.({'|'.join(extensions for extensions, _ in _CODECS.values())})$")
_JSON = (".jsonl", ".ndjson", ".json", ".jsonlines")
_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_TABLES = {".parquet": "Parquet", ".pq": "Parquet", ".arrow": "Arrow", ".feather": "Arrow"}
_RECORDS = (*_JSON, *_SEPARATORS, *_TABLES, ".tar")
_TABLE_MAGIC = {b"PAR1\x15": "Parquet", b"ARROW1\0": "Arrow", b"\xff\xff\xff\xff": "Arrow"}
_PIECE = re.compile(r"[._-]?(part[._-]?)?(\d+|a[a-z]+)$")  # What `split` adds to a name.
_ADVICE = "give text, JSON, CSV, Parquet, Arrow or tar"
# How files that cannot be read begin, and what to tell the user.
_REFUSED = {
    b"\x1f\x8b": "compressed with gzip; end its name in .gz, or unpack it",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; end its name in .zst, or unpack it",
    b"\xfd7zXZ\0": "compressed with xz; end its name in .xz, or unpack it",
    b"BZh91AY&SY": "compressed with bzip2; end its name in .bz2, or unpack it",
    b"PK\x03\x04": f"a zip archive or an office document; {_ADVICE}",
    b"%PDF-": f"a PDF; {_ADVICE}",
    b"{\\rtf": f"a rich-text document; {_ADVICE}",
    b"version https://git-lfs": "a Git LFS pointer; fetch its content with `git lfs pull`",
}


def _suffix(path: str, by_pieces: bool = True) -> str:
    name = _COMPRESSED.sub("", re.sub(r"\.tgz$", ".tar", path.lower()))
    whole = Path(_PIECE.sub("", name)).suffix
    return whole if by_pieces and whole in (*_JSON, *_SEPARATORS) else Path(name).suffix


def holds_records(path: str) -> bool:
    """Whether the file's name says that it holds rows, and not one text."""
    return _suffix(path) in _RECORDS


def is_known(path: str) -> bool:
    """Whether the name ends as a file of data does."""
    return holds_records(path) or _suffix(path) in (".txt", ".md") or bool(_COMPRESSED.search(path.lower()))


def without_format(path: str) -> str:
    """The same for a.jsonl, a.jsonl.gz and a.parquet."""
    name = Path(_COMPRESSED.sub("", path))
    return str(name.with_suffix(".records") if name.suffix in _RECORDS else name)


class _Joined(io.RawIOBase):
    """Chunks, as a file."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._current = chunks, io.BytesIO()

    def read(self, size: int = -1) -> bytes:
        if not (data := self._current.read(size)):
            self._current = io.BytesIO(next(self._chunks, b""))
        return data or self._current.read(size)


def convert(file: Source, output: Output, progress: Callable[[int], None]) -> None:
    """Adds the file's documents to the output, telling `progress` how many of its bytes have been read."""
    name, suffix = file.name, _suffix(file.path, by_pieces=output.data_format > 1)
    kind = next((k for k, (ends, _) in _CODECS.items() if re.search(rf"\.({ends})$", file.path.lower())), "")
    with open(file.path, "rb") as raw:
        unpacked = _CODECS[kind][1](raw) if kind else raw

        def chunks() -> Iterator[bytes]:
            try:
                while chunk := unpacked.read(CHUNK_BYTES):
                    progress(raw.tell())
                    yield chunk
            except (EOFError, zlib.error, zstd.ZstdError, lzma.LZMAError, OSError) as error:
                if isinstance(error, OSError) and error.errno:  # The disk's fault, not the file's.
                    raise
                cause = "is cut short" if isinstance(error, EOFError) else f"is damaged ({error})"
                raise UsageError(f"The {kind} file {name} {cause}, within {raw.tell():,} bytes.") from None

        def table_rows(table: str, source: IO[bytes]) -> Iterator[Row]:
            for row in tables.arrow_rows(table, source, name, output.field, output.data_format):
                progress(raw.tell())
                yield row

        rest = chunks()
        head = next(rest, b"")
        whole = itertools.chain([head], rest)
        for magic, what in _REFUSED.items():
            if head.startswith(magic):
                raise UsageError(f"{name}{', once unpacked,' if kind else ''} is {what}.")
        table = next((each for magic, each in _TABLE_MAGIC.items() if head.startswith(magic)), "")
        table = table or _TABLES.get(suffix, "")
        if not head:
            return
        if table and kind:
            with tempfile.TemporaryFile(dir=output.scratch) as plain:  # Parquet is read from its end.
                plain.writelines(whole)
                output.add_rows(table_rows(table, plain), name)
        elif table:
            output.add_rows(table_rows(table, raw), name)
        elif suffix == ".tar" or (head[257:262] == b"ustar" and b"\0" in head[:265]):
            output.add_rows(tables.archive_rows(_Joined(whole), name, output.field), name)
            for _ in rest:  # A compressed file has its checksum at the end.
                pass
        elif suffix in _SEPARATORS:
            output.add_rows(
                tables.csv_rows(decode(whole, name), name, output.field, _SEPARATORS[suffix]), name
            )
        else:
            _add_text(decode(whole, name), name, suffix, output)


def _add_text(pieces: Iterator[str], name: str, suffix: str, output: Output) -> None:
    head = next(pieces)
    while (
        output.data_format > 1 and len(head) < _HEAD_CHARACTERS and (more := next(pieces, None)) is not None
    ):
        head += more
    if (
        suffix in _JSON
        or json_files.is_record(head.lstrip().partition("\n")[0], output.field or records.TEXT)
        or (output.data_format > 1 and json_files.looks_like_json(head))
    ):
        output.add_rows(json_files.rows(head, pieces, name), name)
    else:
        output.add_text(itertools.chain([head], pieces), name)


def convert_all(files: Iterable[Source], output: Output, advance: Callable[[int], None]) -> None:
    """`advance` is told how many more of their bytes have been read."""
    told = 0

    def progress(position: int) -> None:
        nonlocal told
        if position != told:
            advance(position - told)
        told = position

    for file in files:
        before, told = output.count, 0
        try:
            convert(file, output, progress)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise UsageError(f"Cannot read {file.name}: {error.strerror}.") from None
        if file.named and output.count == before:
            raise UsageError(f"{file.name} is empty: it holds no text.")
        progress(file.status.st_size)
    output.finish()
