"""From documents to a file of tokens."""

import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from viceroy.train.data.tokenizer import Tokenizer

BLOCK_BYTES = 1 << 16  # A longer document is tokenised in blocks, which bounds memory and uses every core.
_BATCH_BYTES = 1 << 22
_CONTEXT_BYTES = 256

_BLANK = b" \t\n\f\v\x1a"  # The last is the end-of-file mark of old Windows programs.
# The best places to end a block: where no common tokenizer's tokens cross, before a word, between characters.
_CUTS = [
    re.compile(cut, re.DOTALL) for cut in (rb".*[!-~]\n(?=[!-~])", rb".*[!-~](?= \S)", rb".+(?=[^\x80-\xbf])")
]


class ByteWriter:
    """Writes documents as UTF-8, each without blank lines around it and ending in one newline."""

    def __init__(self, out: IO[bytes]) -> None:
        self.count = out.tell()
        self._out = out

    def add(self, pieces: Iterable[str]) -> None:
        """Writes one document, whose text comes in pieces."""
        # Blank space may run on for any number of pieces, so it is written and then taken back.
        start = end = position = self.count
        for piece in pieces:
            data = piece.encode()
            if end == start and (newline := data.rfind(b"\n", 0, len(data) - len(data.lstrip(_BLANK)))) >= 0:
                data, position = data[newline + 1 :], self._out.seek(start)
            if solid := len(data.rstrip(_BLANK)):
                end = position + solid
            position += self._out.write(data)
        if position != end:
            self._out.seek(end)
        if end > start:
            self.count = end + self._out.write(b"\n")

    def finish(self) -> None:
        """Cuts off the blank space that was written after the last document."""
        self._out.truncate()


class _Block(NamedTuple):
    context: str  # The text before it, without which some tokenizers would begin it as they do a document.
    text: str
    first: bool
    last: bool


class TokenWriter:
    """Writes each document's tokens, with the tokenizer's end token in place of its last newline."""

    def __init__(self, out: IO[bytes], tokenizer: Tokenizer, scratch: Path, data_format: int) -> None:
        self.count = 0
        """Bytes of text."""
        self.tokenizer, self.data_format = tokenizer, data_format
        self._out, self._scratch = out, str(scratch)
        self._blocks: list[_Block] = []
        self._flushed = 0

    def add(self, pieces: Iterable[str]) -> None:
        """Takes one document."""
        with tempfile.SpooledTemporaryFile(_BATCH_BYTES, dir=self._scratch) as spool:
            (tidy := ByteWriter(spool)).add(pieces)
            size, place, context = tidy.count - 1, 0, ""
            while place < size:
                spool.seek(place)
                data = spool.read(min(size - place, BLOCK_BYTES + _CONTEXT_BYTES))
                end, following = self._cut(context, data) if size - place > BLOCK_BYTES else (len(data), "")
                first, last = not place, place + end == size
                self._blocks.append(_Block(context, data[:end].decode(), first, last))
                place, context = place + end, following
                self.count += end
                if self.count - self._flushed > _BATCH_BYTES:
                    self.finish()

    def _cut(self, context: str, data: bytes) -> tuple[int, str]:
        """Where to end a block so that no token crosses, and the context of the next."""
        best = next(found.end() for cut in _CUTS if (found := cut.match(data, 0, BLOCK_BYTES)))
        text = context.encode() + data
        for end in range(best, max(0, best - _CONTEXT_BYTES), -1) if self.data_format > 1 else ():
            if not 0x80 <= data[end] < 0xC0:
                place = len(text) - len(data) + end
                before = text[max(0, place - _CONTEXT_BYTES) : place].decode(errors="ignore")
                after = text[place : place + _CONTEXT_BYTES].decode(errors="ignore")
                alone, joined = self.tokenizer.encode([before, before + after])
                if joined[: len(alone)] == alone:
                    return end, before
        return best, ""

    def finish(self) -> None:
        """Tokenises and writes the blocks that are waiting."""
        start, end, tokens = self.tokenizer.start, [self.tokenizer.end], []
        contexts = iter(self.tokenizer.encode([block.context for block in self._blocks if block.context]))
        encoded = self.tokenizer.encode([block.context + block.text for block in self._blocks])
        for block, ids in zip(self._blocks, encoded, strict=True):
            ids = ids[len(next(contexts)) :] if block.context else ids
            # Text that has been through a template may have either already.
            begins = block.first and (self.tokenizer.splits or ids[: len(start)] != start)
            ends = block.last and (self.tokenizer.splits or ids[-1:] != end)
            tokens += start * begins + ids + end * ends
        self._out.write(np.array(tokens, self.tokenizer.dtype).tobytes())
        self._blocks, self._flushed = [], self.count


class IdWriter:
    """Writes rows of tokens as they are, end to end."""

    def __init__(self, out: IO[bytes], dtype: str) -> None:
        self.count = 0
        """Tokens."""
        self._out, self._dtype = out, dtype

    def add(self, tokens: NDArray[np.int64]) -> None:
        """Writes one row."""
        self._out.write(tokens.astype(self._dtype).tobytes())
        self.count += len(tokens)

    def finish(self) -> None:
        """Nothing waits."""
