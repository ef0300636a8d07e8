"""Samples from files of tokens. These are small handles, and each process maps the files on first use."""

import bisect
import dataclasses
import hashlib
import itertools
import os
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from viceroy._base.usage import UsageError
from viceroy.train.data.shards import Shard, digest_of
from viceroy.train.data.shuffle import shuffled

HELD_OUT_ONE_IN = 50
MAX_HELD_OUT = 4096
MIX_PERIOD = 10_000  # Every run of this many samples has each source's exact share.
MOST_READ = 32 << 20  # Tokens. A source with no more is read whole for its digest.

Tokens = NDArray[np.int64]


class Stream:
    """One source: its shards end to end, cut into samples of `seq_len` inputs and one more token.

    No token is the target of two samples. Without a `validation` stream, a few are held out, evenly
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
        self._samples = samples = (self.tokens - 1) // seq_len
        self._held = min(max(1, samples // HELD_OUT_ONE_IN), MAX_HELD_OUT)
        self._stride = samples // self._held
        self.train_samples = samples if validation else samples - self._held
        """The length of one pass."""

    def read(self, first: int, count: int) -> Tokens:
        """That many tokens from position `first`, across shards."""
        parts = []
        while count:
            index = bisect.bisect(self._starts, first) - 1
            shard, here = self.shards[index], min(count, self._starts[index + 1] - first)
            parts.append(part := shard.read(first - self._starts[index], here))
            if (largest := part.view(np.uint64).max()) >= self._vocabulary:
                raise UsageError(
                    f"{shard.path} holds the token {largest.view(np.int64)}, and the vocabulary has"
                    f" {self._vocabulary:,}; give its --tokenizer, or set shape.vocab_size."
                )
            first, count = first + here, count - here
        return np.concatenate(parts)

    def _sample(self, index: int) -> Tokens:
        return self.read(index * self._seq_len, self._seq_len + 1)

    def sample(self, position: int) -> Tokens:
        """The training sample at this position of the shuffled stream."""
        index = shuffled(position, self.train_samples, self._seed)
        if self.validation:
            return self._sample(index)
        return self._sample(index + min(index // (self._stride - 1), self._held))

    def held_out(self, limit: int) -> list[Tokens]:
        """Up to `limit` samples that are never trained on, spread over the source or its validation split."""
        if other := self.validation:
            count = min(limit, other._samples)
            return [other._sample(i * other._samples // count) for i in range(count)]
        count = min(limit, self._held)
        return [self._sample((i * self._held // count + 1) * self._stride - 1) for i in range(count)]

    def fingerprint(self) -> str:
        """A digest of its size and of tokens from all over it."""
        digest = hashlib.sha256()
        for place in range(0, self.tokens, max(1, self.tokens // 256)):
            probe = self.read(place, min(4096, self.tokens - place))
            digest.update(probe.astype("u1" if probe.max() < 256 else "<u4").tobytes())
        own = f"{self.tokens}-{digest.hexdigest()[:16]}"
        return f"{own}+{self.validation.fingerprint()}" if self.validation else own


class Corpus:
    """An endless shuffled stream of samples, from sources in proportion to their weights."""

    def __init__(self, streams: Sequence[Stream], weights: Sequence[float], seed: int) -> None:
        self.streams, self._seed = streams, seed
        self._shares = [max(1, round(MIX_PERIOD * weight / sum(weights))) for weight in weights]
        self._bounds = list(itertools.accumulate(self._shares, initial=0))

    def _sample(self, position: int) -> Tokens:
        if len(self.streams) == 1:
            return self.streams[0].sample(position)
        period = self._bounds[-1]
        slot = shuffled(position, period, self._seed)
        source = bisect.bisect(self._bounds, slot) - 1
        return self.streams[source].sample(
            position // period * self._shares[source] + slot - self._bounds[source]
        )

    def samples(self, first: int, end: int) -> Tokens:
        """Positions [first, end), as [end - first, seq_len + 1]."""
        return np.stack([self._sample(position) for position in range(first, end)])

    def held_out(self, limit: int) -> Tokens:
        """Up to about `limit` samples that are never trained on, from all over each source."""
        counts = [max(1, limit * share // self._bounds[-1]) for share in self._shares]
        return np.stack(
            [row for each, n in zip(self.streams, counts, strict=True) for row in each.held_out(n)]
        )

    def _with_validation(self) -> list[Stream]:
        return [*self.streams, *(stream.validation for stream in self.streams if stream.validation)]

    def paths(self) -> list[str]:
        """The file of every shard."""
        return [shard.path for stream in self._with_validation() for shard in stream.shards]

    def find_copies(self, folder: str) -> None:
        """Looks in that place for the shards that are no longer where they were."""
        for stream in self._with_validation():
            for index, shard in enumerate(stream.shards):
                copy = os.path.join(folder, os.path.basename(shard.path))
                if not os.path.exists(shard.path) and os.path.exists(copy):
                    stream.shards[index] = dataclasses.replace(shard, path=copy)

    def fingerprint(self) -> str:
        """A digest of its size and of a few tokens, which tells two corpora apart without reading either."""
        if len(self.streams) == 1:
            return self.streams[0].fingerprint()
        return " ".join(
            f"{n}:{each.fingerprint()}" for each, n in zip(self.streams, self._shares, strict=True)
        )

    def digests(self) -> dict[str, str]:
        """Of every token, for each source where that is known or cheap.

        The key says how the source is stored, since the same tokens in other shards have another digest.
        """
        found = {}
        for number, stream in enumerate(self._with_validation()):
            parts = [digest_of(shard, stream.tokens <= MOST_READ) for shard in stream.shards]
            layout = [f"{shard.tokens} {np.dtype(shard.dtype).str}" for shard in stream.shards]
            if all(parts):
                found[f"{number}-{_hash(layout)}"] = _hash(parts)
        return found


def _hash(parts: list[str]) -> str:
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:20]
