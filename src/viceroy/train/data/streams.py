"""The rows of one source. These are small handles, and each process maps the files on first use."""

import bisect
import dataclasses
import hashlib
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from viceroy._base.usage import UsageError
from viceroy.train.data.packing import Packing, held_out_of
from viceroy.train.data.samples import IGNORED
from viceroy.train.data.shards import Flag, Shard
from viceroy.train.data.shuffle import shuffled

Tokens = NDArray[np.int64]


class Row(NamedTuple):
    """One row of `Samples`."""

    inputs: Tokens
    targets: Tokens
    positions: Tokens | None


class Stream:
    """Text: the shards end to end, cut into rows of `seq_len` inputs and one more token.

    No token is the target of two rows. Without a `validation` stream, a few are held out, evenly
    spaced and the same for every seed.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        seq_len: int,
        seed: int,
        vocabulary: int,
        validation: "Stream | None" = None,
        of_bytes: bool = False,
    ) -> None:
        self.shards, self.validation, self.of_bytes = list(shards), validation, of_bytes
        self._seq_len, self._seed, self._vocabulary = seq_len, seed, vocabulary
        self._starts = list(itertools.accumulate((shard.tokens for shard in shards), initial=0))
        self.tokens = self._starts[-1]

    @property
    def rows(self) -> int:
        """All of them, with those that are held out."""
        return (self.tokens - 1) // self._seq_len

    @property
    def train_samples(self) -> int:
        """The length of one pass."""
        return self.rows if self.validation else self.rows - held_out_of(self.rows)[0]

    def _parts(self, first: int, count: int) -> Iterator[tuple[Shard, int, int]]:
        while count:
            index = bisect.bisect(self._starts, first) - 1
            here = min(count, self._starts[index + 1] - first)
            yield self.shards[index], first - self._starts[index], here
            first, count = first + here, count - here

    def read(self, first: int, count: int) -> Tokens:
        """That many tokens from position `first`, across shards."""
        parts = []
        for shard, start, here in self._parts(first, count):
            parts.append(part := shard.read(start, here))
            if (largest := part.view(np.uint64).max()) >= self._vocabulary:
                raise UsageError(
                    f"{shard.path} holds the token {largest.view(np.int64)}, and the vocabulary has"
                    f" {self._vocabulary:,}; give its --tokenizer, or set shape.vocab_size."
                )
        return np.concatenate(parts)

    def row(self, number: int) -> Row:
        """The row with that number, in the order of the files."""
        tokens = self.read(number * self._seq_len, self._seq_len + 1)
        return Row(tokens[:-1], tokens[1:], None)

    def sample(self, position: int) -> Row:
        """The training row at this position of the shuffled stream."""
        index = shuffled(position, self.train_samples, self._seed)
        if self.validation:
            return self.row(index)
        held, stride = held_out_of(self.rows)
        return self.row(index + min(index // (stride - 1), held))

    def trained_tokens(self, position: int) -> int:
        """How many targets of that row are trained."""
        return self._seq_len

    def _held_rows(self) -> range:
        held, stride = held_out_of(self.rows)
        return range(stride - 1, held * stride, stride)

    def held_out(self, limit: int) -> list[Row]:
        """Up to `limit` rows that are never trained on, spread over the source or its validation split."""
        source, rows = (other, range(other.rows)) if (other := self.validation) else (self, self._held_rows())
        count = min(limit, len(rows))
        return [source.row(rows[i * len(rows) // count]) for i in range(count)]

    def files(self) -> list[Shard]:
        """All that it reads, apart from its validation split."""
        return self.shards

    def find_copies(self, folder: str) -> None:
        """Looks in that place for the files that are no longer where they were."""
        self.shards = [_found(shard, folder) for shard in self.shards]

    def _probe(self, first: int, count: int) -> bytes:
        tokens = self.read(first, count)
        return tokens.astype("u1" if tokens.max() < 256 else "<u4").tobytes()

    def fingerprint(self) -> str:
        """A digest of its size and of tokens from all over it."""
        digest = hashlib.sha256()
        for place in range(0, self.tokens, max(1, self.tokens // 256)):
            digest.update(self._probe(place, min(4096, self.tokens - place)))
        own = f"{self.tokens}-{digest.hexdigest()[:16]}"
        return f"{own}+{self.validation.fingerprint()}" if self.validation else own


class PackedStream(Stream):
    """Conversations and their like: rows of whole samples, as an index from `packing` lists them."""

    def __init__(
        self,
        shards: Sequence[Shard],
        seq_len: int,
        seed: int,
        vocabulary: int,
        validation: Stream | None,
        of_bytes: bool,
        index: Shard,
        packing: Packing,
        padding: int,
    ) -> None:
        super().__init__(shards, seq_len, seed, vocabulary, validation, of_bytes)
        self.packing, self._index, self._padding = packing, index, padding

    @property
    def rows(self) -> int:
        """All of them, with those that are held out."""
        return self.packing.rows + self.packing.held_rows

    @property
    def train_samples(self) -> int:
        """The length of one pass."""
        return self.packing.rows

    def flags(self, first: int, count: int) -> NDArray[np.uint8]:
        """The flags of that many tokens from position `first`."""
        return np.concatenate([shard.flags(start, here) for shard, start, here in self._parts(first, count)])

    def _entry(self, number: int) -> Tokens:
        return self._index.read(2 * self.packing.samples + 3 * number, 3)

    def row(self, number: int) -> Row:
        """The row with that number, in the order of the index."""
        first, count, _ = self._entry(number).tolist()
        inputs, targets, positions = (
            np.full(self._seq_len, n, np.int64) for n in (self._padding, IGNORED, 0)
        )
        place = 0
        for start, length in self._index.read(2 * first, 2 * count).reshape(-1, 2).tolist():
            tokens, trained = self.read(start, length), self.flags(start, length) & Flag.TRAINED
            inputs[place : place + length] = tokens
            targets[place : place + length - 1] = np.where(trained, tokens, IGNORED)[1:]
            positions[place : place + length] = np.arange(length)
            place += length
        positions[place:] = np.arange(self._seq_len - place)
        return Row(inputs, targets, positions)

    def sample(self, position: int) -> Row:
        """The training row at this position of the shuffled stream."""
        return self.row(shuffled(position, self.train_samples, self._seed))

    def trained_tokens(self, position: int) -> int:
        """How many targets of that row are trained."""
        return int(self._entry(shuffled(position, self.train_samples, self._seed))[2])

    def _held_rows(self) -> range:
        return range(self.packing.rows, self.rows)

    def files(self) -> list[Shard]:
        """All that it reads, apart from its validation split."""
        return [*self.shards, self._index]

    def find_copies(self, folder: str) -> None:
        """Looks in that place for the files that are no longer where they were."""
        super().find_copies(folder)
        self._index = _found(self._index, folder)

    def _probe(self, first: int, count: int) -> bytes:
        # The index's digest makes a run refuse to resume if its rows would be packed in another way.
        return super()._probe(first, count) + self.flags(first, count).tobytes() + self._index.digest.encode()


def _found(shard: Shard, folder: str) -> Shard:
    copy = os.path.join(folder, os.path.basename(shard.path))
    is_moved = not os.path.exists(shard.path) and os.path.exists(copy)
    return dataclasses.replace(shard, path=copy) if is_moved else shard
