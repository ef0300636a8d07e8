"""The samples of a run, from all its sources."""

import bisect
import hashlib
import itertools
from collections.abc import Sequence

import numpy as np

from viceroy.train.data.samples import IGNORED, Samples
from viceroy.train.data.shards import digest_of
from viceroy.train.data.shuffle import shuffled
from viceroy.train.data.streams import PackedStream, Row, Stream, Tokens

MIX_PERIOD = 10_000  # Every run of this many samples has each source's exact share.
MOST_READ = 32 << 20  # Tokens. A source with no more is read whole for its digest.


class Corpus:
    """An endless shuffled stream of samples, from sources in proportion to their weights."""

    def __init__(self, streams: Sequence[Stream], weights: Sequence[float], seed: int) -> None:
        self.streams, self._seed = streams, seed
        self._shares = [max(1, round(MIX_PERIOD * weight / sum(weights))) for weight in weights]
        self._bounds = list(itertools.accumulate(self._shares, initial=0))

    def _place(self, position: int) -> tuple[Stream, int]:
        """The source that has this position, and the position within that."""
        if len(self.streams) == 1:
            return self.streams[0], position
        period = self._bounds[-1]
        slot = shuffled(position, period, self._seed)
        source = bisect.bisect(self._bounds, slot) - 1
        return self.streams[source], position // period * self._shares[source] + slot - self._bounds[source]

    def _stacked(self, rows: Sequence[Row]) -> Samples:
        import torch  # Late, since the controller reads data and never loads torch.

        inputs, targets = np.stack([row.inputs for row in rows]), np.stack([row.targets for row in rows])
        positions = None
        if self.is_packed:  # For every batch alike, so that a compiled model sees one kind.
            whole = np.arange(inputs.shape[1])
            positions = torch.from_numpy(
                np.stack([whole if r.positions is None else r.positions for r in rows])
            )
        trained = tuple((targets != IGNORED).sum(1).tolist())
        return Samples(torch.from_numpy(inputs), torch.from_numpy(targets), positions, trained)

    def _rows(self, first: int, end: int) -> list[Row]:
        return [stream.sample(at) for stream, at in map(self._place, range(first, end))]

    def batch(self, first: int, end: int) -> Samples:
        """The rows at positions [first, end), as a model takes them."""
        return self._stacked(self._rows(first, end))

    def samples(self, first: int, end: int) -> Tokens:
        """The tokens of those rows, as [end - first, seq_len + 1]: the inputs, and then the last target."""
        return np.stack([np.append(row.inputs, row.targets[-1]) for row in self._rows(first, end)])

    def trained_tokens(self, first: int, end: int) -> int:
        """How many targets of those rows are trained. No token is read."""
        if not self.is_packed:
            return (end - first) * self.streams[0].trained_tokens(first)
        return sum(stream.trained_tokens(at) for stream, at in map(self._place, range(first, end)))

    @property
    def is_packed(self) -> bool:
        """Whether its samples have `positions`, and targets that are not trained."""
        return any(isinstance(stream, PackedStream) for stream in self.streams)

    @property
    def has_conversations(self) -> bool:
        """Whether a chat template wrote any of its samples."""
        return any(isinstance(each, PackedStream) and each.packing.has_conversations for each in self.streams)

    @property
    def samples_per_epoch(self) -> int:
        """The number of training rows in all sources together."""
        return sum(stream.train_samples for stream in self.streams)

    def held_out(self, limit: int) -> Samples:
        """Up to about `limit` samples that are never trained on, from all over each source."""
        counts = [max(1, limit * share // self._bounds[-1]) for share in self._shares]
        rows = [row for each, n in zip(self.streams, counts, strict=True) for row in each.held_out(n)]
        return self._stacked(rows)

    def _with_validation(self) -> list[Stream]:
        return [*self.streams, *(stream.validation for stream in self.streams if stream.validation)]

    def paths(self) -> list[str]:
        """Every file that it reads."""
        return [shard.path for stream in self._with_validation() for shard in stream.files()]

    def find_copies(self, folder: str) -> None:
        """Looks in that place for the files that are no longer where they were."""
        for stream in self._with_validation():
            stream.find_copies(folder)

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
