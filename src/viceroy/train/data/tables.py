"""The rows of Parquet, Arrow, CSV and TSV files, and the samples of WebDataset's archives."""

import contextlib
import csv
import io
import itertools
import json
import re
import tarfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePosixPath
from typing import IO, Any, Self

import numpy as np

from viceroy._base.text import decode
from viceroy._base.usage import UsageError
from viceroy.train.data import json_files, records
from viceroy.train.data.conversations import BadRecord
from viceroy.train.data.output import Row

_BUFFER_BYTES = 1 << 20
_BATCH_ROWS = 256
_TITLE_LINES = 20  # A spreadsheet may have this many lines above its header.


def _columns(names: tuple[str, ...], field: str, where: str) -> list[str]:
    """Those that are read."""
    try:
        forms = records.forms_of(names, field)
    except BadRecord as error:
        raise UsageError(f"{where}: {error}.") from None
    return list(dict.fromkeys(name for form in forms for name in form.columns.values()))


def _batches(table: str, file: IO[bytes], verify: bool) -> tuple[list[str], Callable[[list[str]], Any]]:
    """The names of the columns, and a function that gives batches which have at least those asked for."""
    import pyarrow
    import pyarrow.parquet

    if table == "Parquet":
        # With a buffer and no prefetch, memory does not grow with the size of a row group.
        rows = pyarrow.parquet.ParquetFile(
            file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=verify
        )
        return rows.schema_arrow.names, lambda names: rows.iter_batches(
            _BATCH_ROWS, columns=names, use_threads=False
        )
    file.seek(0)
    if file.read(6) == b"ARROW1":
        reader = pyarrow.ipc.open_file(file)
        return reader.schema.names, lambda _: map(reader.get_batch, range(reader.num_record_batches))
    file.seek(0)
    stream = pyarrow.ipc.open_stream(file)
    return stream.schema.names, lambda _: stream


def _without_nulls(value: Any) -> Any:
    """In a table, each object has every key that any object of its column has."""
    if isinstance(value, dict):
        return {k: _without_nulls(v) for k, v in value.items() if v is not None or k in ("content", "value")}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [*map(_without_nulls, value)]
    return value


def _has_json(kind: Any) -> bool:
    """Whether that Arrow type is JSON, or has it somewhere inside."""
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return getattr(kind, "extension_name", "") == "arrow.json" or any(map(_has_json, inner))


def _decoded(value: Any, kind: Any, is_text: bool) -> Any:
    """The value of that Arrow type with its JSON read. `datasets` stores whatever has mixed types as JSON.

    It stores the string "42" as it does the number, so where text is expected, only a string or a list of
    parts is decoded. The readers of records take any other JSON in a string as they do in a cell of CSV.
    """
    if value is None or not _has_json(kind):
        return value
    if isinstance(value, dict):
        texts = ("content", "value") if value.keys() & {"role", "from"} else ()
        return {key: _decoded(each, kind.field(key).type, key in texts) for key, each in value.items()}
    if isinstance(value, list):
        return [_decoded(each, kind.field(0).type, False) for each in value]
    with contextlib.suppress(TypeError, ValueError, RecursionError):  # It leaves a string such as 007 bare.
        found = json.loads(value, strict=False)
        parts = found if isinstance(found, list) else []
        has_parts = any(isinstance(part, dict) and part.keys() & {"type", "text"} for part in parts)
        if not is_text or has_parts or isinstance(found, str | None):
            return found
    return value


def arrow_rows(table: str, file: IO[bytes], name: str, field: str, data_format: int) -> Iterator[Row]:
    """`table` is Parquet or Arrow."""
    import pyarrow

    row = 0
    try:
        names, batches = _batches(table, file, verify=data_format > 1)
        if not (wanted := _columns(tuple(names), field, name)):
            raise UsageError(f"{name}: {records.missing(names, field)}.")
        for batch in batches(wanted):
            (batch := batch.select(wanted)).validate(full=True)
            encoded = [each for each in batch.schema if data_format > 2 and _has_json(each.type)]
            for first in range(0, len(batch), _BATCH_ROWS):
                for record in batch.slice(first, _BATCH_ROWS).to_pylist():
                    row += 1
                    fields = {key: _without_nulls(value) for key, value in record.items()}
                    fields |= {each.name: _decoded(fields[each.name], each.type, True) for each in encoded}
                    yield f"{name}, row {row}", fields, (*wanted,)
    except (pyarrow.ArrowException, UnicodeError, OSError) as error:
        if isinstance(error, OSError) and error.errno:  # The disk's fault, not the file's.
            raise
        cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        place = f" after row {row:,}" if row else ""
        raise UsageError(f"{name} is not readable as {table}{place} ({cause}).") from None


def _width(cells: tuple[str, ...]) -> int:
    """How many cells there are up to the last that is filled."""
    return max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)


def csv_rows(pieces: Iterable[str], name: str, field: str, separator: str) -> Iterator[Row]:
    """The header is the first line that names the fields to read, and it shows what parts the cells."""
    csv.field_size_limit(json_files.MAX_LINE_CHARACTERS)
    lines = (line + "\n" for line in json_files.lines_of(pieces, name))
    head = list(itertools.islice(lines, _TITLE_LINES + 1))
    headers = [
        (skipped, each, tuple(next(csv.reader([line], delimiter=each, skipinitialspace=True), ())))
        for skipped, line in enumerate(head)
        for each in dict.fromkeys(separator + ",;\t|")
        if line.strip()
    ]
    if not headers:
        return
    # Titles are narrower than the header. Otherwise a row with the cell `text` would pass for one.
    fitting = (
        (skipped, each, names)
        for skipped, each, names in headers
        if all(_width(cells) < _width(names) for above, _, cells in headers if above < skipped)
        and _columns(names, field, f"{name}, line {skipped + 1}")
    )
    if not (found := next(fitting, None)):
        skipped, _, names = max(
            (each for each in headers if each[0] == headers[0][0]), key=lambda each: _width(each[2])
        )
        wanted = field or records.TEXT
        later = [
            f" If line {n + 1} is the header, remove those above it."
            for n, _, row in headers
            if wanted in row
        ]
        raise UsageError(f"{name}, line {skipped + 1}: {records.missing(names, field)}.{''.join(later[:1])}")
    skipped, separator, names = found
    width = _width(names)
    # Elsewhere a space at the start of a cell is part of its text.
    is_spaced = len(names) > 1 and head[skipped].count(f"{separator} ") == len(names) - 1
    rest = itertools.chain(head[skipped + 1 :], lines)
    reader = csv.reader(rest, delimiter=separator, skipinitialspace=is_spaced, strict=True)
    where = f"{name}, line {skipped + 2}"
    try:
        for cells in reader:
            # Files joined with `cat` repeat the header.
            if "".join(cells).strip("\x1a \t") or len(cells) >= width:
                if len(cells) < width or any(cell.strip() for cell in cells[len(names) :]):
                    raise UsageError(
                        f"{where}: {len(cells)} cell{'s' * (len(cells) > 1)}, and the header has {width};"
                        f" a cell with {separator!r} or a line break in it needs double quotes around it."
                    )
                if tuple(cells) != names:
                    yield where, dict(zip(names, cells, strict=False)), names
            where = f"{name}, line {skipped + reader.line_num + 2}"
    except csv.Error as error:
        raise UsageError(
            f"{where}: broken CSV ({error}); a cell that begins with a double quote must end with one, and"
            " double those inside it."
        ) from None


class _CheckedHeader(tarfile.TarInfo):
    """`tarfile` takes a damaged or missing header for the archive's end, and would drop the rest."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from None


def archive_rows(file: Any, name: str, field: str) -> Iterator[Row]:
    """Neighbours whose names agree up to the first dot are one record, such as 7.txt and 7.json."""
    key, record, where = "", dict[str, Any](), name
    try:
        with tarfile.open(fileobj=file, mode="r|", tarinfo=_CheckedHeader) as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
                path = PurePosixPath(member.name)
                if not member.isfile() or path.name.startswith(".") or re.match(r"__.*__", path.parts[0]):
                    continue
                stem, _, extension = path.name.partition(".")
                fields_key, where = str(path.with_name(stem)), f"{name}, member {member.name}"
                fields = _member(archive, member, extension.lower(), where, field)
                # A second text is another document, as in an archive of v1.1.txt and v1.2.txt.
                if key and (fields_key != key or ("txt" in fields and "txt" in record)):
                    yield f"{name}, sample {key}", record, tuple(record)
                    record = {}
                key, record = fields_key, fields | record if "txt" in record else record | fields
    except tarfile.TarError as error:
        raise UsageError(f"{where}: the tar archive is cut short or damaged here ({error}).") from None
    if key:
        yield f"{name}, sample {key}", record, tuple(record)


def _member(
    archive: tarfile.TarFile, member: tarfile.TarInfo, extension: str, where: str, field: str
) -> dict[str, Any]:
    """The fields that one file gives its record. Pictures and the like give only their extension."""
    label, _, kind = extension.rpartition(".")
    if kind not in ("txt", "text", "json", "npy") and extension not in field.lower().split(","):
        return {extension: None}
    if member.size > json_files.MAX_LINE_CHARACTERS:
        raise UsageError(f"{where}: over the limit of {json_files.MAX_LINE_CHARACTERS:,} bytes.")
    file = archive.extractfile(member)
    data = file.read() if file else b""
    try:
        if kind == "npy":
            return {label or "input_ids": np.load(io.BytesIO(data), allow_pickle=False).tolist()}
        text = "".join(decode([data] * bool(data), where))
        if kind == "json":
            value = json.loads(text, strict=False)
            return value if isinstance(value, dict) and not label else {label or "messages": value}
    except (ValueError, EOFError, RecursionError) as error:
        raise UsageError(f"{where}: broken {kind.upper()} ({error}).") from None
    if kind not in ("txt", "text"):
        return {extension: text}
    return {label: text, extension: text} if label and field else {records.TEXT: text, "txt": text}
