"""The documents in a file of plain text, JSON, Parquet or Arrow, compressed or not."""

import errno
import gzip
import io
import itertools
import re
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from viceroy._base.text import decode
from viceroy._base.usage import UsageError
from viceroy.train.data import json_files, records
from viceroy.train.data.sources import Source
from viceroy.train.data.writers import Writer

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CHUNK_BYTES = 1 << 20
_HEAD_CHARACTERS = 1 << 22  # Enough to see a few records.

_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd)$")
_WINDOW = zstd.DecompressionParameter.window_log_max  # By default it is too small for `zstd --long`.
_JSON = (".jsonl", ".ndjson", ".json", ".jsonlines")
_TABLES = {".parquet": "Parquet", ".pq": "Parquet", ".arrow": "Arrow", ".feather": "Arrow"}
_TABLE_MAGIC = {b"PAR1\x15": "Parquet", b"ARROW1\0": "Arrow", b"\xff\xff\xff\xff": "Arrow"}
_PIECE = re.compile(r"[._-]?(part[._-]?)?(\d+|a[a-z]+)$")  # What `split` adds to a name.
_ADVICE = "give text, JSON Lines or Parquet, plain, gzip or zstd"
# How files that cannot be read begin, and what to tell the user.
_REFUSED = {
    b"\x1f\x8b": "compressed with gzip; end its name in .gz, or unpack it",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; end its name in .zst, or unpack it",
    b"\xfd7zXZ\0": f"compressed with xz; {_ADVICE}",
    b"BZh91AY&SY": f"compressed with bzip2; {_ADVICE}",
    b"PK\x03\x04": f"a zip archive or an office document; {_ADVICE}",
    b"%PDF-": f"a PDF; {_ADVICE}",
    b"{\\rtf": f"a rich-text document; {_ADVICE}",
    b"version https://git-lfs": "a Git LFS pointer; fetch its content with `git lfs pull`",
}


def _suffix(path: str, data_format: int) -> str:
    name = _COMPRESSED.sub("", path.lower())
    whole = Path(_PIECE.sub("", name)).suffix
    return whole if data_format > 1 and whole in (*_JSON, ".csv", ".tsv") else Path(name).suffix


def holds_records(path: str) -> bool:
    """Whether the file's name says that it is JSON, Parquet or Arrow."""
    return _suffix(path, 2) in (*_JSON, *_TABLES)


def without_format(path: str) -> str:
    """The same for a.jsonl, a.jsonl.gz and a.parquet."""
    name = Path(_COMPRESSED.sub("", path))
    return str(name.with_suffix(".records") if name.suffix in (*_JSON, *_TABLES) else name)


def convert(path: str, field: str, writer: Writer, scratch: Path, progress: Callable[[int], None]) -> None:
    """Adds the file's documents to the writer, telling `progress` how many of its bytes have been read."""
    suffix = _suffix(path, writer.data_format)
    if suffix in (".csv", ".tsv"):
        raise UsageError(f"{path} is a table; convert it to JSON Lines or Parquet, or rename it to .txt.")
    with open(path, "rb") as raw:
        kind, read = _unpacked(path, raw)

        def chunks() -> Iterator[bytes]:
            try:
                while chunk := read(CHUNK_BYTES):
                    progress(raw.tell())
                    yield chunk
            except (EOFError, zlib.error, zstd.ZstdError, OSError) as error:
                if isinstance(error, OSError) and error.errno:  # The disk's fault, not the file's.
                    raise
                cause = "is cut short" if isinstance(error, EOFError) else f"is damaged ({error})"
                raise UsageError(f"The {kind} file {path} {cause}.") from None

        rest = chunks()
        head = next(rest, b"")
        whole = itertools.chain([head], rest)
        for magic, what in _REFUSED.items():
            if head.startswith(magic):
                raise UsageError(f"{path}{', once unpacked,' if kind else ''} is {what}.")
        table = next((name for magic, name in _TABLE_MAGIC.items() if head.startswith(magic)), "")
        if not head or not (table := table or _TABLES.get(suffix, "")):
            _add_text(decode(whole, path), path, suffix, field, writer)
        elif kind:
            with tempfile.TemporaryFile(dir=scratch) as plain:  # Parquet is read from its end.
                plain.writelines(whole)
                _add_table(table, plain, path, field, writer, lambda: progress(raw.tell()))
        else:
            _add_table(table, raw, path, field, writer, lambda: progress(raw.tell()))


def _unpacked(path: str, raw: io.BufferedReader) -> tuple[str, Callable[[int], bytes]]:
    """The kind of compression that the file's name says, if any, and a function that reads through it."""
    if path.lower().endswith((".gz", ".gzip")):
        return "gzip", gzip.GzipFile(fileobj=raw).read
    if path.lower().endswith((".zst", ".zstd")):
        return "zstd", zstd.ZstdFile(raw, options={_WINDOW: _WINDOW.bounds()[1]}).read
    return "", raw.read


def _add_text(pieces: Iterator[str], path: str, suffix: str, field: str, writer: Writer) -> None:
    head = next(pieces)
    while (
        writer.data_format > 1 and len(head) < _HEAD_CHARACTERS and (more := next(pieces, None)) is not None
    ):
        head += more
    if (
        suffix in _JSON
        or json_files.is_record(head.lstrip().partition("\n")[0], field)
        or (writer.data_format > 1 and json_files.looks_like_json(head))
    ):
        json_files.add_all(head, pieces, path, field, writer)
    else:
        writer.add(itertools.chain([head], pieces))


def _batches(table: str, file: IO[bytes], verify: bool) -> tuple[list[str], Callable[[list[str]], Any]]:
    """The names of the columns, and a function that gives batches which have at least those asked for."""
    import pyarrow
    import pyarrow.parquet

    if table == "Parquet":
        # With a buffer and no prefetch, memory does not grow with the size of a row group.
        rows = pyarrow.parquet.ParquetFile(
            file, buffer_size=CHUNK_BYTES, pre_buffer=False, page_checksum_verification=verify
        )
        return rows.schema_arrow.names, lambda names: rows.iter_batches(256, columns=names, use_threads=False)
    file.seek(0)
    if file.read(6) == b"ARROW1":
        reader = pyarrow.ipc.open_file(file)
        return reader.schema.names, lambda _: map(reader.get_batch, range(reader.num_record_batches))
    file.seek(0)
    stream = pyarrow.ipc.open_stream(file)
    return stream.schema.names, lambda _: stream


def _add_table(
    table: str, file: IO[bytes], path: str, field: str, writer: Writer, tick: Callable[[], None]
) -> None:
    import pyarrow

    row = 0
    try:
        names, batches = _batches(table, file, verify=writer.data_format > 1)
        column = names[records.find_field(names, field, path)]
        wanted = list(dict.fromkeys([column, *[records.TOOLS] * (records.TOOLS in names)]))
        for batch in batches(wanted):
            (batch := batch.select(wanted)).validate(full=True)
            for record in batch.to_pylist():
                row += 1
                records.add(record[column], record.get(records.TOOLS), f"{path}, row {row}", writer)
            tick()
    except (pyarrow.ArrowException, UnicodeError, OSError) as error:
        if isinstance(error, OSError) and error.errno:  # The disk's fault, not the file's.
            raise
        cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        raise UsageError(f"{path} is not readable as {table} ({cause}).") from None


def convert_all(
    files: Iterable[Source], field: str, writer: Writer, scratch: Path, advance: Callable[[int], None]
) -> None:
    """`advance` is told how many more of their bytes have been read."""
    told = 0

    def progress(position: int) -> None:
        nonlocal told
        advance(position - told)
        told = position

    for file in files:
        before, told = writer.count, 0
        try:
            convert(file.path, field, writer, scratch, progress)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise UsageError(f"Cannot read {file.path}: {error.strerror}.") from None
        if file.named and writer.count == before:
            raise UsageError(f"{file.path} is empty: it holds no text.")
        progress(file.status.st_size)
    writer.finish()
