"""From a run's settings to its corpus."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from viceroy._base import urls
from viceroy._base.usage import UsageError
from viceroy.storage.locations import is_url
from viceroy.train.config import Config
from viceroy.train.data import cache, formats, manifests, packing, selection, shards, sources, tokenizer
from viceroy.train.data.corpus import Corpus
from viceroy.train.data.layouts import TRAIN, VALIDATION
from viceroy.train.data.output import Output, PassedOver
from viceroy.train.data.progress import show_progress
from viceroy.train.data.shards import Shard
from viceroy.train.data.sources import Source
from viceroy.train.data.streams import PackedStream, Stream

_PROBE_TOKENS = 4096


def prepare(config: Config, tell: Callable[[str], object] = lambda line: None) -> Corpus:
    """Reads `config.data` unless it is cached or holds tokens already. Bad data raises UsageError.

    `tell` gets lines that say which files and rows were read, passed over or cut.
    """
    groups = [[pattern] for pattern in config.data] if config.mix else [list(config.data)]
    streams = [_Loader(config, group, config.seed + number).load(tell) for number, group in enumerate(groups)]
    if config.data_format > 1 and any(stream.of_bytes for stream in streams):
        for stream, group in zip(streams, groups, strict=True):
            if not stream.of_bytes and stream.read(0, min(_PROBE_TOKENS, stream.tokens)).max() > 255:
                raise UsageError(
                    f"{urls.public(group[0])} holds a tokenizer's tokens, and the other data is read as"
                    " bytes; give that --tokenizer."
                )
    return Corpus(streams, config.mix or [1], config.seed)


@dataclass
class _Loader:
    """Makes the stream of one source."""

    config: Config
    patterns: Sequence[str]
    seed: int
    passed_over: PassedOver = field(default_factory=PassedOver)

    def __post_init__(self) -> None:
        config = self.config
        self._words = words = tokenizer.of(config)
        self._vocabulary = words.size if words and config.data_format > 1 else config.vocab_size
        self._name = sources.describe(self.patterns)

    def load(self, tell: Callable[[str], object]) -> Stream:
        config, words = self.config, self._words
        chosen = selection.select(
            self.patterns, [config.out, cache.folder()], config.data_format, config.pins
        )
        manifests.check([*chosen.train, *chosen.validation], words, config.split_special_tokens)
        found, validation = self._shards(TRAIN, chosen.train), self._shards(VALIDATION, chosen.validation)
        shards.check_alike([*found, *validation], self._name)
        held = self._stream(VALIDATION, validation, None, False) if validation else None
        if chosen.validation and not (held and held.rows):
            reason = (
                "no answer within --seq-len" if isinstance(held, PackedStream) else "shorter than one sample"
            )
            chosen.passed_over[reason], chosen.validation, held = chosen.validation, [], None

        ready = shards.is_shard(chosen.train[0].path)
        is_ours = not ready or all(map(manifests.is_in, {Path(file.path).parent for file in chosen.train}))
        of_bytes = not words and is_ours and all(shard.dtype.endswith("u1") for shard in found)
        stream = self._stream(TRAIN, found, held, of_bytes)
        self._check_size(stream, "bytes of text" if of_bytes and not ready else "tokens")
        lines = [*chosen.report(), *self.passed_over.report()] if self.patterns else []
        for each, what in [(stream, "training data"), (held, "validation data")]:
            if isinstance(each, PackedStream):
                lines += each.packing.report(
                    self._name if config.mix and each is stream else what, config.seq_len
                )
        if isinstance(stream, PackedStream) and stream.packing.has_conversations:
            manifests.check_template(chosen.train, words)
            if not (words and words.templates):
                lines.append("the tokenizer has no chat template, so a plain one is used")
        for line in lines:
            tell(line)
        return stream

    def _check_size(self, stream: Stream, unit: str) -> None:
        seq_len, needs = self.config.seq_len, "one sample to train on and one to hold out"
        if not isinstance(stream, PackedStream):
            if stream.tokens < (needed := 2 * seq_len + 1):
                raise UsageError(
                    f"{self._name} has {stream.tokens:,} {unit}, and --seq-len {seq_len} needs at least"
                    f" {needed:,}: {needs}."
                )
        elif not stream.train_samples and (counts := stream.packing).dropped:
            raise UsageError(
                f"{self._name} has {counts.dropped:,} samples with no answer in their first {seq_len:,}"
                f" tokens, and too few others; raise --seq-len. The longest has {counts.longest:,} tokens."
            )
        elif not stream.train_samples:
            raise UsageError(f"{self._name} has only one record, and a run needs {needs}.")

    def _key(self, split: str) -> list[object]:
        """What the cache files this source under. Newer contents replace older ones with the same key."""
        config, words = self.config, self._words
        places = [urls.key_of(each) if is_url(each) else os.path.abspath(each) for each in self.patterns]
        return [
            config.data_format,
            split,
            config.text_field,
            places,
            words and [words.recipe, words.added_digest],
        ]

    def _stream(self, split: str, found: list[Shard], held: Stream | None, of_bytes: bool) -> Stream:
        config, seq_len = self.config, self.config.seq_len
        if not found or not found[0].masked:
            return Stream(found, seq_len, self.seed, self._vocabulary, held, of_bytes)
        how = seq_len, split == TRAIN and not held, config.pack

        def make(out: IO[bytes]) -> dict[str, Any]:
            return {"dtype": "<i8", "packing": packing.write_index(out, found, *how, cache.folder())}

        version = [each.digest or Source(each.path, os.stat(each.path), False).fingerprint for each in found]
        index, notes = cache.kept(["index", *self._key(split), *how], version, make)
        counts, padding = packing.Packing(**notes["packing"]), self._words.end if self._words else 0
        return PackedStream(
            found, seq_len, self.seed, self._vocabulary, held, of_bytes, index, counts, padding
        )

    def _shards(self, split: str, files: Sequence[Source]) -> list[Shard]:
        ready = [file.path for file in files if shards.is_shard(file.path)]
        if files and not ready:
            return [self._tokenised(split, files)]
        if text := [file.name for file in files if not shards.is_shard(file.path)]:
            raise UsageError(
                f"{ready[0]} holds tokens and {text[0]} text; leave one out, or part them with --mix."
            )
        found = shards.open_all(ready, self._vocabulary)
        if self.config.data_format > 1:
            named = {os.path.abspath(file.path) for file in files if file.named}
            for shard in found:
                if shard.path not in named and shard.read(0, min(_PROBE_TOKENS, shard.tokens)).max() == 1:
                    raise UsageError(
                        f"{shard.path} looks like a mask, not tokens; name the files to train on."
                    )
        return found

    def _tokenised(self, split: str, files: Sequence[Source]) -> Shard:
        config = self.config

        def make(out: IO[bytes]) -> dict[str, Any]:
            output = Output(out, config.text_field, self._words, cache.folder(), config.data_format)
            with show_progress(files) as advance:
                formats.convert_all(files, output, advance)
            if not output.count:
                raise UsageError(f"{self._name} is empty: its {split} data holds no text.")
            return {"dtype": output.dtype, "masked": output.masked, "passed_over": output.passed_over.reasons}

        shard, notes = cache.kept(self._key(split), [file.fingerprint for file in files], make)
        self.passed_over.include(PassedOver(notes["passed_over"]))
        return shard
