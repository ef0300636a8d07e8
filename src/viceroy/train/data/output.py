"""The file of tokens that some files' documents and records become."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from viceroy._base.usage import UsageError
from viceroy.train.data import chat, records
from viceroy.train.data.conversations import BadRecord
from viceroy.train.data.masks import SampleWriter
from viceroy.train.data.records import Content, Tokenised
from viceroy.train.data.tokenizer import Tokenizer
from viceroy.train.data.writers import ByteWriter, IdWriter, TokenWriter

_ENOUGH_ROWS = 1000  # If this many lack the field and none has it, the rest of the file is not read.
_TEXT, _IDS, _ANSWERS, _LABELS = "text", "input_ids with no labels", "answers", "input_ids with labels"
NO_TEXT, NO_ANSWER = "no text", "no answer to train on"

Row = tuple[str, Mapping[str, Any], tuple[str, ...]]
"""A record's place, its fields, and their names, of which a name may come twice."""


@dataclass
class PassedOver:
    """For each reason, how many rows gave no tokens or lost a part, and the place of the first."""

    reasons: dict[str, tuple[int, str]] = dataclasses.field(default_factory=dict)

    def add(self, reason: str, where: str, count: int = 1) -> None:
        """Counts more rows."""
        before, first = self.reasons.get(reason, (0, where))
        self.reasons[reason] = before + count, first

    def include(self, other: "PassedOver") -> None:
        """Counts the other's rows too."""
        for reason, (count, where) in other.reasons.items():
            self.add(reason, where, count)

    def report(self) -> list[str]:
        """Lines for the user."""
        lines = []
        for reason, (count, where) in self.reasons.items():
            rows = f"{count:,} row{'s' * (count != 1)}"
            if reason in chat.PARTS:
                lines.append(f"the chat template leaves out {reason} in {rows}, the first at {where}")
            else:
                lines.append(f"passed over {rows} with {reason}, the first at {where}")
        return lines


class Output:
    """Its first content decides how the tokens are stored, and all the rest must be of the same kind."""

    def __init__(
        self, out: IO[bytes], field: str, words: Tokenizer | None, scratch: Path, data_format: int
    ) -> None:
        self.field = field or (records.TEXT if data_format < 3 else "")
        self.scratch, self.data_format = scratch, data_format
        self.count = 0
        """The documents and records that gave tokens."""
        self.passed_over = PassedOver()
        self._out, self._words = out, words
        self._kind, self._first = "", ""
        self._writer: Any = None

    @property
    def masked(self) -> bool:
        """Whether it holds whole samples with flags, and not one sequence."""
        return self._kind in (_ANSWERS, _LABELS)

    @property
    def dtype(self) -> str:
        """The type of a token."""
        return self._words.dtype if self._words else "<u4" if self._kind in (_IDS, _LABELS) else "u1"

    def _begin(self, kind: str, where: str) -> None:
        if kind == self._kind:
            return
        if self._first:
            raise UsageError(
                f"{self._first} has {self._kind}, and {where} has {kind}; leave one out, or give them as"
                " separate files with --mix."
            )
        self.finish()
        self._kind, words = kind, self._words
        if self.masked:
            self._writer = SampleWriter(self._out, words, self.dtype)
        elif kind == _IDS:
            self._writer = IdWriter(self._out, self.dtype)
        elif words:
            self._writer = TokenWriter(self._out, words, self.scratch, self.data_format)
        else:
            self._writer = ByteWriter(self._out)

    def _write(self, kind: str, value: object, where: str) -> bool:
        self._begin(kind, where)
        before = self._writer.count
        self._writer.add(value)
        if gave_tokens := bool(self._writer.count != before):
            self._first, self.count = self._first or where, self.count + 1
        return gave_tokens

    def add_text(self, pieces: Iterable[str], where: str) -> None:
        """Adds one document."""
        self._write(_TEXT, pieces, where)

    def _add(self, content: Content | None, where: str) -> str:
        """Returns why the content gave no tokens, if it gave none."""
        if content is None or content == "":
            return NO_TEXT
        if isinstance(content, str):
            return "" if self._write(_TEXT, [content], where) else NO_TEXT
        if not isinstance(content, Tokenised):
            gave_tokens = self._write(_ANSWERS, content, where)
            for part in self._writer.left_out:
                self.passed_over.add(part, where)
            return "" if gave_tokens else NO_ANSWER
        size = self._words.size if self._words else 1 << 32
        if len(outside := content.tokens[(content.tokens < 0) | (content.tokens >= size)]):
            cure = f", whose tokenizer has {size:,}; give the --tokenizer that made it" if self._words else ""
            raise BadRecord(f"{outside[0]} is not a token of this run{cure}")
        if content.trained is None:
            return "" if self._write(_IDS, content.tokens, where) else NO_TEXT
        return "" if self._write(_ANSWERS if self._words else _LABELS, content, where) else NO_ANSWER

    def add_rows(self, rows: Iterable[Row], name: str) -> None:
        """Adds the records of one file. It is refused if most of them give no tokens."""
        passed, total, formless, lack = PassedOver(), 0, 0, ""
        for where, record, names in rows:
            total += 1
            try:
                forms = records.forms_of(names, self.field)
                among_text = self.data_format < 3 or (self._kind == _TEXT and self.count > 0)
                reason = self._add(records.content_of(record, forms, among_text), where)
            except BadRecord as error:
                raise UsageError(f"{where}: {error}.") from None
            except UnicodeError as error:
                raise UsageError(f"{where}: the text is not valid Unicode ({error}).") from None
            except RecursionError:
                raise UsageError(f"{where}: the record is nested too deeply.") from None
            if reason:
                passed.add(reason, where)
            if not forms:
                formless, lack = formless + 1, lack or f"{where}: {records.missing(names, self.field)}."
                if formless == total == _ENOUGH_ROWS:
                    break
        if 2 * formless > total:
            raise UsageError(lack)
        # Format 1 took any number of empty rows, and its runs must still resume.
        if 2 * (empty := sum(count for count, _ in passed.reasons.values())) > total and self.data_format > 1:
            reason, (_, where) = max(passed.reasons.items(), key=lambda each: each[1][0])
            raise UsageError(
                f"{name} is mostly empty: {empty:,} of its {total:,} rows have {reason}, the first at"
                f" {where}. Remove those rows, or name another field with --text-field."
            )
        self.passed_over.include(passed)

    def finish(self) -> None:
        """Writes what is waiting."""
        if self._writer:
            self._writer.finish()
