"""The records in JSON Lines and in JSON arrays, and how to tell those from other text."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from viceroy._base.usage import UsageError
from viceroy.train.data.output import Row

MAX_LINE_CHARACTERS = 1 << 26

_BLANK = " \t\n\f\v\x1a\xa0"
_BEGINNING = re.compile(r'(\[\s*)*\{\s*"(\\.|[^"\\\n])*"\s*:|(\[\s*)+("|-?\d+\s*,)')
_SPACE = re.compile(f"[{_BLANK}]*")


class _Repeating(dict[str, Any]):
    """An object that has some key twice."""

    names: tuple[str, ...]


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        found = _Repeating(pairs)
        found.names = tuple(key for key, _ in pairs)
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_object, strict=False)
_OF_ANY_NUMBER = json.JSONDecoder(object_pairs_hook=_object, strict=False, parse_int=float)


def _decode(text: str, place: int = 0) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, place)
    except json.JSONDecodeError:
        raise
    except ValueError:  # Python refuses whole numbers of thousands of digits.
        return _OF_ANY_NUMBER.raw_decode(text, place)


def _row(where: str, record: dict[str, Any]) -> Row:
    return where, record, record.names if isinstance(record, _Repeating) else tuple(record)


def is_record(line: str, field: str) -> bool:
    """Whether it is an object with that field."""
    try:
        names = _row("", _whole_line(line, ""))[2]
    except UsageError:
        return False
    return 1 in (
        names.count(field),
        [name.strip().casefold() for name in names].count(field.strip().casefold()),
    )


def looks_like_json(head: str) -> bool:
    """Whether this beginning of a file is JSON.

    It may end in the middle of a record, or after `split -b` begin there.
    """
    if _BEGINNING.match(head := head.lstrip(_BLANK)):
        try:
            rest = head[_decode(head)[1] :]
        except (ValueError, RecursionError):
            return head[0] == "{" or not re.match(r"\[[^{\n]*\]", head)  # Not a citation such as [1, 2a].
        if rest.lstrip(_BLANK)[:1] in ("", "{", "[", ","):
            return True
    lines = [line for line in head.split("\n", 20)[1:-1] if line.strip()]
    objects = [line for line in lines if _BEGINNING.match(line) and line.rstrip().endswith("}")]
    return len(objects) >= max(2, len(lines) - 3)


def rows(head: str, rest: Iterator[str], name: str) -> Iterator[Row]:
    """The records of a file whose text is `head` and then `rest`."""
    pieces = itertools.chain([head], rest)
    if head.lstrip(_BLANK)[:1] == "[":
        yield from _elements(pieces, name)
        return
    for number, line in enumerate(lines_of(pieces, name), 1):
        if line := line.strip(_BLANK):
            yield _row(where := f"{name}, line {number}", _whole_line(line, where))


def _too_long(where: str) -> UsageError:
    return UsageError(f"{where}: over the limit of {MAX_LINE_CHARACTERS:,} characters.")


def lines_of(pieces: Iterable[str], name: str) -> Iterator[str]:
    """Each line without its end. One that is too long raises UsageError before all of it is in memory."""
    number, size = 1, 0
    parts: list[str] = []
    for piece in pieces:
        for index, part in enumerate(piece.split("\n")):  # Not splitlines: JSON strings may hold U+2028.
            if index:
                yield "".join(parts)
                number, size, parts = number + 1, 0, []
            parts.append(part)
            size += len(part)
            if size > MAX_LINE_CHARACTERS:
                raise _too_long(f"{name}, line {number}")
    if size:
        yield "".join(parts)


def _elements(pieces: Iterator[str], name: str) -> Iterator[Row]:
    """The objects of an array that may be larger than memory, which pyarrow and `datasets` cannot read."""
    text, place = "", 0

    def read_on() -> bool:
        nonlocal text, place
        more = next(filter(None, pieces), "")
        text, place = text[place:] + more, 0
        return bool(more)

    def peek() -> str:
        nonlocal place
        while (space := _SPACE.match(text, place)) and (place := space.end()) == len(text) and read_on():
            pass
        return text[place : place + 1]

    peek()
    for number in itertools.count(1):
        where, place = f"{name}, record {number}", place + 1  # After the bracket or a comma.
        if peek() == "]":
            break
        if peek() != "{":
            raise UsageError(f"{where}: a JSON array must hold objects, not {text[place : place + 40]!r}.")
        while True:
            try:
                record, place = _decode(text, place)
                break
            except json.JSONDecodeError as error:
                if len(text) - place > MAX_LINE_CHARACTERS and error.msg.startswith("Unterminated"):
                    raise _too_long(where) from None
                if len(text) - place > MAX_LINE_CHARACTERS or not read_on():
                    raise UsageError(f"{where}: broken JSON ({error.msg.removesuffix(' at')}).") from None
            except RecursionError:
                raise UsageError(f"{where}: the JSON is nested too deeply.") from None
        yield _row(where, record)
        if peek() == "]":
            break
        if peek() != ",":
            raise UsageError(f"{where}: broken JSON (no comma or closing bracket follows it).")
    place += 1
    if peek():
        raise UsageError(f"{name} goes on after its JSON array; give one array, or an object on each line.")


def _whole_line(line: str, where: str) -> dict[str, Any]:
    if not line.startswith("{") or line == "{":
        raise UsageError(f"{where}: JSON Lines needs one whole object on each line, not {line[:40]!r}.")
    try:
        record, end = _decode(line)
        if line[end:].strip(" \t"):
            raise json.JSONDecodeError("Extra data", line, end)
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        raise UsageError(f"{where}: broken JSON ({cause} at column {error.colno}).") from None
    except RecursionError:
        raise UsageError(f"{where}: the JSON is nested too deeply.") from None
    return record if isinstance(record, dict) else {}
