"""The records in JSON Lines and in JSON arrays, and how to tell those from other text."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator

from viceroy._base.usage import UsageError
from viceroy.train.data import records
from viceroy.train.data.writers import Writer

MAX_LINE_CHARACTERS = 1 << 26

_BLANK = " \t\n\f\v\x1a\xa0"
_BEGINNING = re.compile(r'(\[\s*)*\{\s*"(\\.|[^"\\\n])*"\s*:|(\[\s*)+("|-?\d+\s*,)')
_SPACE = re.compile(f"[{_BLANK}]*")
# Objects come as pairs, so that a repeated key is seen. Numbers are not used, so none can be too long.
_DECODER = json.JSONDecoder(object_pairs_hook=tuple, parse_int=float, strict=False)


def is_record(line: str, field: str) -> bool:
    """Whether it is an object with that field."""
    try:
        names = [key for key, _ in _pairs(line, "")]
        found = names[records.find_field(names, field, "")]
    except UsageError:
        return False
    return found.strip().casefold() == field.strip().casefold()


def looks_like_json(head: str) -> bool:
    """Whether this beginning of a file is JSON.

    It may end in the middle of a record, or after `split -b` begin there.
    """
    if _BEGINNING.match(head := head.lstrip(_BLANK)):
        try:
            rest = head[_DECODER.raw_decode(head)[1] :]
        except (ValueError, RecursionError):
            return head[0] == "{" or not re.match(r"\[[^{\n]*\]", head)  # Not a citation such as [1, 2a].
        if rest.lstrip(_BLANK)[:1] in ("", "{", "[", ","):
            return True
    lines = [line for line in head.split("\n", 20)[1:-1] if line.strip()]
    objects = [line for line in lines if _BEGINNING.match(line) and line.rstrip().endswith("}")]
    return len(objects) >= max(2, len(lines) - 3)


def add_all(head: str, rest: Iterator[str], path: str, field: str, writer: Writer) -> None:
    """Adds the document of each record to the writer. The file's text is `head` and then `rest`."""
    pieces = itertools.chain([head], rest)
    for where, record in _elements(pieces, path) if head.lstrip(_BLANK)[:1] == "[" else _lines(pieces, path):
        pairs = _pairs(record, where)
        key, text = pairs[records.find_field([key for key, _ in pairs], field, where)]
        tools = None
        if isinstance(text, list):  # A chat template may write out the objects and numbers in it.
            try:
                whole = json.loads(record, strict=False)
            except ValueError as error:
                raise UsageError(f"{where}: {error}.") from None
            text, tools = whole[key], whole.get(records.TOOLS)
        records.add(text, tools, where, writer)


def _too_long(where: str) -> UsageError:
    return UsageError(f"{where}: over the limit of {MAX_LINE_CHARACTERS:,} characters.")


def _lines(pieces: Iterable[str], path: str) -> Iterator[tuple[str, str]]:
    number, size = 1, 0
    parts: list[str] = []
    for piece in itertools.chain(pieces, ["\n"]):
        for index, part in enumerate(piece.split("\n")):  # Not splitlines: JSON strings may hold U+2028.
            if index:
                if line := "".join(parts).strip(_BLANK):
                    yield f"{path}, line {number}", line
                number, size, parts = number + 1, 0, []
            parts.append(part)
            size += len(part)
            if size > MAX_LINE_CHARACTERS:
                raise _too_long(f"{path}, line {number}")


def _elements(pieces: Iterator[str], path: str) -> Iterator[tuple[str, str]]:
    """The objects of an array that may be larger than memory."""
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
        where, place = f"{path}, record {number}", place + 1  # After the bracket or a comma.
        if peek() == "]":
            break
        if peek() != "{":
            raise UsageError(f"{where}: a JSON array must hold objects, not {text[place : place + 40]!r}.")
        while True:
            try:
                end = _DECODER.raw_decode(text, place)[1]
                break
            except json.JSONDecodeError as error:
                if len(text) - place > MAX_LINE_CHARACTERS and error.msg.startswith("Unterminated"):
                    raise _too_long(where) from None
                if len(text) - place > MAX_LINE_CHARACTERS or not read_on():
                    raise UsageError(f"{where}: broken JSON ({error.msg.removesuffix(' at')}).") from None
            except RecursionError:
                raise UsageError(f"{where}: the JSON is nested too deeply.") from None
        yield where, text[place:end]
        place = end
        if peek() == "]":
            break
        if peek() != ",":
            raise UsageError(f"{where}: broken JSON (no comma or closing bracket follows it).")
    place += 1
    if peek():
        raise UsageError(f"{path} goes on after its JSON array; give one array, or an object on each line.")


def _pairs(line: str, where: str) -> tuple[tuple[str, object], ...]:
    if not line.startswith("{") or line == "{":
        raise UsageError(f"{where}: JSON Lines needs one whole object on each line, not {line[:40]!r}.")
    try:
        pairs: tuple[tuple[str, object], ...] = _DECODER.decode(line)
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        raise UsageError(f"{where}: broken JSON ({cause} at column {error.colno}).") from None
    except RecursionError:
        raise UsageError(f"{where}: the JSON is nested too deeply.") from None
    return pairs
