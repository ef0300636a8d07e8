"""From a run's settings to its corpus."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from viceroy._base.usage import UsageError
from viceroy.train.config import Config
from viceroy.train.data import cache, manifests, selection, shards, sources, tokenizer
from viceroy.train.data.corpus import Corpus, Stream
from viceroy.train.data.shards import Shard
from viceroy.train.data.sources import Source

_PROBE_TOKENS = 4096


def prepare(config: Config, tell: Callable[[str], object] = lambda line: None) -> Corpus:
    """Reads `config.data` unless it is cached or holds tokens already. Bad data raises UsageError.

    `tell` gets lines that say which files were read and which were passed over.
    """
    groups = [[pattern] for pattern in config.data] if config.mix else [list(config.data)]
    streams = [_stream(config, group, config.seed + number, tell) for number, group in enumerate(groups)]
    if config.data_format > 1 and any(stream.of_bytes for stream in streams):
        for stream, group in zip(streams, groups, strict=True):
            if not stream.of_bytes and stream.read(0, min(_PROBE_TOKENS, stream.tokens)).max() > 255:
                raise UsageError(
                    f"{group[0]} holds a tokenizer's tokens, and the other data is read as bytes; give"
                    " that --tokenizer."
                )
    return Corpus(streams, config.mix or [1], config.seed)


def _stream(config: Config, patterns: Sequence[str], seed: int, tell: Callable[[str], object]) -> Stream:
    words = tokenizer.of(config)
    vocabulary = words.size if words and config.data_format > 1 else config.shape.vocab_size
    chosen = selection.select(patterns, [config.out, cache.folder()], config.data_format)
    manifests.check([*chosen.train, *chosen.validation], words, config.split_special_tokens)
    found = _shards(config, patterns or [chosen.train[0].path], selection.TRAIN, chosen.train, vocabulary)
    ready = shards.is_shard(chosen.train[0].path)
    if (tokens := sum(shard.tokens for shard in found)) < (needed := 2 * config.seq_len + 1):
        unit = "tokens" if ready or words else "bytes of text"
        raise UsageError(
            f"{sources.describe(patterns)} has {tokens:,} {unit}, and --seq-len {config.seq_len} needs"
            f" at least {needed:,}: one sample to train on and one to hold out."
        )
    validation = _shards(config, patterns, selection.VALIDATION, chosen.validation, vocabulary)
    if sum(shard.tokens for shard in validation) <= config.seq_len:
        chosen.passed_over["shorter than one sample"], chosen.validation = chosen.validation, []
        validation = []
    for line in chosen.report() if patterns else ():
        tell(line)
    folders = {Path(file.path).parent for file in chosen.train}
    of_bytes = not words and (not ready or all(map(manifests.is_in, folders)))
    held = Stream(validation, config.seq_len, seed, vocabulary) if validation else None
    return Stream(found, config.seq_len, seed, vocabulary, held, of_bytes)


def _shards(
    config: Config, patterns: Sequence[str], split: str, files: Sequence[Source], vocabulary: int
) -> list[Shard]:
    ready = [file.path for file in files if shards.is_shard(file.path)]
    if files and not ready:
        words = tokenizer.of(config)
        return [cache.tokens_of(patterns, split, files, config.text_field, words, config.data_format)]
    if text := [file.path for file in files if not shards.is_shard(file.path)]:
        raise UsageError(
            f"{ready[0]} holds tokens and {text[0]} text; leave one out, or part them with --mix."
        )
    found = shards.open_all(ready, vocabulary)
    if config.data_format > 1:
        named = {os.path.abspath(file.path) for file in files if file.named}
        for shard in found:
            if shard.path not in named and shard.read(0, min(_PROBE_TOKENS, shard.tokens)).max() == 1:
                raise UsageError(f"{shard.path} looks like a mask, not tokens; name the files to train on.")
    return found
