"""From conversations, completions and labelled rows to a file of tokens that each have their flags."""

import bisect
import itertools
import json
import re
from collections.abc import Sequence
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from viceroy.train.data.chat import Rendered
from viceroy.train.data.conversations import Conversation
from viceroy.train.data.records import Completion, Tokenised
from viceroy.train.data.shards import Flag, layout_of
from viceroy.train.data.tokenizer import Tokenizer, chat_template_of

_BATCH_CHARACTERS = 1 << 19
_ESCAPE = "\ud803"  # Within a special token's name, it keeps the name from being taken for the token.


class _Waiting(NamedTuple):
    sample: Rendered
    flags: int
    prompt: str | None = None  # Of a completion.


class _Markers:
    """For `--split-special-tokens`: the template's special tokens stay tokens, and those in messages do not.

    The tokenizer splits all of them, so each of the template's gets an alias that it does not split.
    """

    def __init__(self, words: Tokenizer) -> None:
        import tokenizers

        native: Any = tokenizers.Tokenizer.from_str(words.native.to_str())
        self.native = native
        native.encode_special_tokens = True
        self._aliases: dict[str, str] = {}
        self.numbers: dict[int, int] = {}
        """Each alias's token, and the real one."""
        for number, token in words.special.items():
            alias = self._aliases[token.content] = f"\ufdd0{words.digest}{number}\ufdd0"
            options = {"lstrip": token.lstrip, "rstrip": token.rstrip, "normalized": False}
            native.add_tokens([tokenizers.AddedToken(alias, **options)])
            self.numbers[native.token_to_id(alias)] = number
        names = sorted(self._aliases, key=len, reverse=True)
        self._names = re.compile("|".join(map(re.escape, names)) or "(?!)")

    def escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._names.sub(lambda name: _ESCAPE.join(name[0]), value)
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(each) for key, each in value.items()}
        return [*map(self.escaped, value)] if isinstance(value, list) else value

    def aliased(self, sample: Rendered) -> Rendered:
        borders = [0, *itertools.chain(*sample.spans), len(sample.text)]
        parts = [
            self._names.sub(lambda name: self._aliases[name[0]], sample.text[first:end]).replace(_ESCAPE, "")
            for first, end in itertools.pairwise(borders)
        ]
        ends = list(itertools.accumulate(map(len, parts)))
        return Rendered("".join(parts), list(zip(ends[:-1:2], ends[1::2], strict=True)))


class SampleWriter:
    """Writes samples whole, with flags that say where each begins and which of its tokens are trained."""

    def __init__(self, out: IO[bytes], words: Tokenizer | None, dtype: str) -> None:
        self.count = 0
        """Samples taken so far."""
        self.left_out: Sequence[str] = ()
        """The parts of the last record that the chat template does not write."""
        self._out, self._words, self._layout = out, words, layout_of(dtype, masked=True)
        self._template = chat_template_of(words)
        self._markers = _Markers(words) if words and words.splits else None
        self._waiting: list[_Waiting] = []
        self._characters = 0

    def add(self, content: Conversation | Completion | Tokenised) -> None:
        """Takes the record's samples. One with nothing to train on has none."""
        self.left_out = ()
        if isinstance(content, Tokenised):
            for first, end in itertools.pairwise([0, *content.borders, len(content.tokens)]):
                if content.trained is not None and content.trained[first + 1 : end].any():
                    self.finish()
                    self._write(content.tokens[first:end], content.trained[first:end], 0)
                    self.count += 1
        elif isinstance(content, Completion):
            if content.answer.strip():
                text = content.prompt + content.answer
                self._wait(_Waiting(Rendered(text, [(len(content.prompt), len(text))]), 0, content.prompt))
        else:
            turns, variables = content.turns, content.variables
            # A lone surrogate raises here, before the template's code could take it for a mark.
            json.dumps([turns, variables], ensure_ascii=False, default=str).encode()
            if markers := self._markers:
                content = Conversation(
                    markers.escaped(turns), content.first_trained, markers.escaped(variables)
                )
            samples, self.left_out = self._template.write_out(content)
            for number, sample in enumerate(samples):
                flags = Flag.CHAT | (Flag.SAME_RECORD if number else 0)
                self._wait(_Waiting(markers.aliased(sample) if markers else sample, flags))

    def _wait(self, waiting: _Waiting) -> None:
        waiting.sample.text.encode()  # Later, an error could not name the record.
        self._waiting.append(waiting)
        self.count += 1
        self._characters += len(waiting.sample.text)
        if self._characters > _BATCH_CHARACTERS:
            self.finish()

    def finish(self) -> None:
        """Tokenises and writes the samples that are waiting."""
        waiting, self._waiting, self._characters = self._waiting, [], 0
        if not waiting:
            return
        if not (words := self._words):
            for each in waiting:
                self._write_bytes(each)
            return
        native = self._markers.native if self._markers else words.native
        encodings = native.encode_batch([each.sample.text for each in waiting], add_special_tokens=False)
        prompts = iter(words.encode([each.prompt for each in waiting if each.prompt is not None]))
        for each, encoding in zip(waiting, encodings, strict=True):
            tokens = encoding.ids
            if each.prompt is not None:
                self._write_completion(words, next(prompts), tokens)
                continue
            offsets, trained = encoding.offsets, np.zeros(len(tokens), bool)
            for first, end in each.sample.spans:  # A token that lies partly in an answer is trained.
                low = bisect.bisect_right(offsets, first, key=lambda offset: offset[1])
                trained[low : bisect.bisect_left(offsets, end, key=lambda offset: offset[0])] = True
            if self._markers:
                tokens = [self._markers.numbers.get(token, token) for token in tokens]
            self._write(tokens, trained, each.flags)

    def _write_completion(self, words: Tokenizer, prompt: list[int], tokens: list[int]) -> None:
        # A token may span the end of the prompt, so the answer begins where the two part.
        shared = len(
            [*itertools.takewhile(lambda pair: pair[0] == pair[1], zip(prompt, tokens, strict=False))]
        )
        start = [] if tokens[: len(words.start)] == words.start else words.start
        tokens = start + tokens + [words.end] * (tokens[-1:] != [words.end])
        self._write(tokens, np.arange(len(tokens)) >= len(start) + shared, 0)

    def _write_bytes(self, waiting: _Waiting) -> None:
        text, spans = waiting.sample
        if waiting.prompt is not None and not text.endswith("\n"):
            text, spans = text + "\n", [(len(waiting.prompt), len(text) + 1)]
        tokens = np.frombuffer(text.encode(), "u1")
        trained = np.zeros(len(tokens), bool)
        for first, end in spans:
            trained[len(text[:first].encode()) : len(text[:end].encode())] = True
        self._write(tokens, trained, waiting.flags)

    def _write(self, tokens: Sequence[int] | NDArray[Any], trained: NDArray[np.bool_], flags: int) -> None:
        sample = np.empty(len(tokens), self._layout)
        sample["token"], sample["flags"] = tokens, trained
        sample["flags"][:1] = Flag.FIRST | flags  # Nothing comes before it, so it is no target.
        self._out.write(sample.tobytes())
