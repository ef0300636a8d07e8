"""Writes a conversation out with a chat template, and finds the answers in the result."""

import contextlib
import datetime
import functools
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from viceroy.train.data.conversations import (
    ASSISTANT,
    REASONING_KEYS,
    ROLES,
    SYSTEM,
    USER,
    BadRecord,
    Conversation,
    Turn,
    function_of,
)

# Valid text has no lone surrogates, so no message can hold these marks.
_OPEN, _CLOSE, _STAND_IN = "\ud800", "\ud801", "\ud802"
_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")
# Templates get one fixed date, so that a conversation has the same tokens on any day. It is Llama 3's own.
_TODAY = datetime.datetime(2024, 7, 26)
_HEADER_CHARACTERS = 8
_PROBE = [{"role": USER, "content": "a"}, {"role": ASSISTANT, "content": "b"}]
_END_OF_REASONING = "</think>"
_SHAPES = 4096  # For so many shapes of conversation, it is remembered what the template does with them.

_REASONING, _TEXT, _SYSTEM_TURN, _TOOLS = PARTS = (
    "reasoning",
    "the text of an answer",
    "a system turn",
    "the list of tools",
)
"""What a template may leave out of a conversation that is still trained on."""

Render = Callable[[Sequence[Turn], bool], str]
"""Takes the turns, and whether to end with the header of an answer."""


class Rendered(NamedTuple):
    """The text of one sample."""

    text: str
    spans: list[tuple[int, int]]
    """The first character of each answer and the one after it, in order."""


class _Kept(NamedTuple):
    """What a template does with conversations of one shape."""

    answers: list[int]  # Those of which it writes anything.
    left_out: list[str]  # Of PARTS.


def plain_template(start: str, end: str) -> str:
    """For a tokenizer that has no template. `start` begins the conversation, and `end` ends each answer."""
    start, end = (json.dumps(each, ensure_ascii=False) for each in (start, end))
    return (
        "{{- " + start + " }}\n"
        "{%- if tools %}{{ 'Tools: ' + tools | tojson + '\\n' }}{% endif %}\n"
        "{%- for message in messages %}\n"
        "    {{- message.role | capitalize + ': ' + (message.content or '') }}\n"
        "    {%- if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}\n"
        "    {%- if message.role == 'assistant' %}{{ " + end + " }}{% endif %}\n"
        "    {{- '\\n' }}\n"
        "{%- endfor %}\n"
        "{%- if add_generation_prompt %}Assistant:{% endif %}"
    )


def _compile(source: str, tokens: Mapping[str, str]) -> Any:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # Jinja's own sorts the keys and escapes HTML.
    environment.filters["tojson"] = lambda value, **how: json.dumps(value, **{"ensure_ascii": False} | how)
    environment.filters["answer"] = lambda text: _OPEN + text + _CLOSE
    source = _GENERATION.sub(lambda tag: tag[1] + ("endfilter" if tag[2] else "filter answer"), source)
    functions = {"raise_exception": refuse, "strftime_now": _TODAY.strftime}
    return environment.from_string(source, {**functions, **tokens})


class ChatTemplate:
    """A tokenizer's templates, by name. `tokens` are its named tokens, and `special` all special ones."""

    def __init__(
        self, sources: Mapping[str, str], tokens: Mapping[str, str], special: Sequence[str], end: str
    ) -> None:
        self._sources, self._tokens, self._end = sources, tokens, end
        self._special = tuple(sorted({*special, end} - {""}, key=len, reverse=True))
        self._compiled: dict[str, Any] = {}
        self._trailers: dict[str, str] = {}
        self._kept: dict[object, _Kept] = {}

    def write_out(self, conversation: Conversation) -> tuple[list[Rendered], list[str]]:
        """Samples in which each answer stands as the model would write it, after the prompt it would get.

        That takes several samples if the template changes an answer once more turns follow it, as Qwen3's
        does. It takes none if there is no answer. The second result is the PARTS that the samples lack.
        """
        for role in sorted({turn["role"] for turn in conversation.turns}.difference(ROLES)):
            # Many templates would drop such a turn without a word.
            if not any(f"{q}{role}{q}" in source for q in "'\"" for source in self._sources.values()):
                raise BadRecord(
                    f"the role {role[:40]!r} is not {', '.join(ROLES)} or one of the chat template's"
                )
        if not (answers := conversation.answers()):
            return [], []
        turns, variables = conversation.turns[: answers[-1] + 1], conversation.variables
        answers, left_out = self._what_is_kept(turns, answers, variables)
        return self._written(turns, answers, variables) if answers else [], left_out

    def _what_is_kept(self, turns: list[Turn], answers: list[int], variables: dict[str, Any]) -> _Kept:
        """Templates trim and escape text, so it writes out a copy with labels for texts and seeks them."""
        labelled = [_labelled(turn, number) for number, turn in enumerate(turns)]
        others = {key: value for key, value in variables.items() if key != "tools"}
        outline = [(turn["role"], *labels, len(turn.get("tool_calls", ()))) for turn, labels in labelled]
        shape = (*outline,), (*answers,), repr(others), bool(variables.get("tools"))
        if known := self._kept.get(shape):
            return known
        copy = [turn for turn, _ in labelled]
        try:
            samples = self._written(copy, answers, variables)
        except BadRecord:
            return _Kept(answers, [])  # The conversation itself will show the cause.
        whole = "".join(sample.text for sample in samples)
        trained = "".join(text[first:end] for text, spans in samples for first, end in spans)
        kept, lost = [], set()
        for number, (turn, labels) in enumerate(labelled):
            if number in answers:
                missing = [label for label in labels if label not in trained]
                lost |= {_TEXT if label == _label(number, 0) else _REASONING for label in missing}
                if len(missing) < len(labels) or "tool_calls" in turn:  # Or it would teach an empty answer.
                    kept.append(number)
            elif turn["role"] != ASSISTANT and any(label not in whole for label in labels):
                if turn["role"] != SYSTEM:
                    raise BadRecord(
                        f"the chat template leaves out a turn with the role {turn['role'][:40]!r}, which an"
                        " answer follows; give a tokenizer whose template has such turns"
                    )
                lost.add(_SYSTEM_TURN)
        with contextlib.suppress(BadRecord):  # A template that fails without the tools does read them.
            if variables.get("tools") and self._written(copy, answers, others) == samples:
                lost.add(_TOOLS)
        if len(self._kept) >= _SHAPES:
            self._kept.clear()
        self._kept[shape] = _Kept(kept, [part for part in PARTS if part in lost])
        return self._kept[shape]

    def _written(self, turns: list[Turn], answers: list[int], variables: dict[str, Any]) -> list[Rendered]:
        failures = []
        for spelt in _spellings(turns[: answers[-1] + 1]):
            try:
                return self._samples(spelt, answers, variables)
            except Exception as error:  # A template can raise anything.
                failures.append(error)
        raise BadRecord(f"the chat template failed on it: {str(failures[0]).rstrip('.')}")

    def end_of_turn(self) -> str:
        """The special token with which the model learns to end an answer. Empty if there is none."""
        with contextlib.suppress(BadRecord):
            text, spans = self._written(_PROBE, [1], {})[0]
            answer = text[slice(*spans[0])].rstrip()
            return next((token for token in self._special if answer.endswith(token)), "")
        return ""

    def _samples(self, turns: list[Turn], answers: list[int], variables: dict[str, Any]) -> list[Rendered]:
        name = "tool_use" if variables.get("tools") and "tool_use" in self._sources else "default"
        if name not in self._compiled:
            self._compiled[name] = _compile(self._sources[name], self._tokens)

        def marked(some: Sequence[Turn], prompting: bool) -> str:
            given = {"tools": None, "documents": None} | variables
            text: str = self._compiled[name].render(given, messages=some, add_generation_prompt=prompting)
            return text if prompting else text.removesuffix(self._trailers.get(name, ""))

        def render(some: Sequence[Turn], prompting: bool) -> str:
            return marked(some, prompting).replace(_OPEN, "").replace(_CLOSE, "")

        if name not in self._trailers:
            self._trailers[name] = self._trailer(render)

        samples = []
        # A template marks every turn of the assistant's, so its marks serve only if all are to be trained.
        everything = len(answers) == sum(turn["role"] == ASSISTANT for turn in turns)
        if everything and _GENERATION.search(self._sources[name]):
            samples = [each for each in [_by_marks(marked(turns, False))] if each.spans]
        samples = [self._with_stops(each) for each in samples or self._by_prompts(render, turns, answers)]
        trained = "".join(text[first:end] for text, spans in samples for first, end in spans)
        for call in (call for number in answers for call in turns[number].get("tool_calls", ())):
            if function_of(call)["name"] not in trained:
                raise ValueError("it leaves out tool calls; give a tokenizer whose template has them")
        return samples

    def _trailer(self, render: Render) -> str:
        """The header of one more answer, if the template ends every conversation with it unasked."""
        with contextlib.suppress(Exception):  # The template may refuse so short a conversation.
            tail = render([_PROBE[0], {"role": ASSISTANT, "content": _STAND_IN}], False).partition(_STAND_IN)[
                2
            ]
            stop = next((token for token in self._special if tail.lstrip().startswith(token)), "")
            rest = tail.lstrip().removeprefix(stop).lstrip()
            if ASSISTANT in rest.lower() and render(_PROBE[:1], True).endswith(rest):
                return rest
        return ""

    def _by_prompts(self, render: Render, turns: list[Turn], answers: list[int]) -> list[Rendered]:
        samples: list[Rendered] = []
        for number in answers:
            try:
                text, start = self._last_answer(render, turns[: number + 1])
            except Exception:
                if number == answers[-1] or any(turn["role"] == USER for turn in turns[:number]):
                    raise
                continue  # A greeting, and the template takes no conversation that lacks the user.
            spans = []
            if samples and 0 < (shared := self._shared(samples[-1].text, text)) <= start:
                spans = [(first, min(end, shared)) for first, end in samples.pop().spans]
            samples.append(Rendered(text, [*spans, (start, len(text))]))
        return samples

    def _last_answer(self, render: Render, turns: list[Turn]) -> tuple[str, int]:
        """The text up to the end of the last turn, and where the model's own part of it begins."""
        prompt, text = render(turns[:-1], True), render(turns, False)
        if text.startswith(prompt) and self._has_header:
            return text, len(prompt)
        stand_in = render([*turns[:-1], {"role": ASSISTANT, "content": _STAND_IN}], False)
        latest = _common(stand_in, text)  # Whatever comes before this does not depend on the answer.
        if text.startswith(prompt):
            return text, max(len(prompt), len(text[:latest].rstrip(" ")))
        literal = stand_in.replace(_STAND_IN, turns[-1]["content"] or "")
        if literal.startswith(prompt) and not turns[-1].get("tool_calls"):
            return literal, len(prompt)  # The template asks for reasoning, and drops it from every answer.
        if (agreed := _common(prompt, text)) >= _common(
            prompt, render(turns[:-1], False)
        ) and self._has_header:
            start = min(agreed, latest)  # Only the header differs, perhaps in the middle of a token's name.
            begun = (
                text.find(token, max(0, start - len(token) + 1), start + len(token) - 1)
                for token in self._special
            )
            return text, min((place for place in begun if place >= 0), default=start)
        # The template writes earlier turns in another way while it waits for an answer.
        header = prompt[-_HEADER_CHARACTERS:]
        if (place := text.rfind(header, 0, latest)) < 0:
            return text, latest
        return prompt + text[place + len(header) :], len(prompt)

    @functools.cached_property
    def _has_header(self) -> bool:
        """Whether the prompt ends where the answer begins. If not, it may lack words such as `assistant:`."""
        return any("add_generation_prompt" in source for source in self._sources.values())

    def _shared(self, earlier: str, later: str) -> int:
        """How much of the earlier text the later one begins with. Zero unless that is all of its answer."""
        bare = earlier.rstrip()
        forms = [earlier, bare]
        # Some templates end the whole conversation with one more token, after the one that ends the turn.
        if (inner := bare.removesuffix(self._end)).rstrip().endswith(self._special):
            forms.append(inner)
        return next((len(form) for form in forms if later.startswith(form)), 0)

    def _with_stops(self, sample: Rendered) -> Rendered:
        """Makes each answer end in a special token, without which the model would never learn to stop."""
        text, spans = sample.text, []
        limits = [first for first, _ in sample.spans[1:]] + [len(text)]
        for (first, end), limit in zip(sample.spans, limits, strict=True):
            if not text[first:end].rstrip().endswith(self._special):
                rest = text[end:limit].lstrip()
                if stop := next((token for token in self._special if rest.startswith(token)), ""):
                    end = limit - len(rest) + len(stop)
                elif not rest and limit == len(text):
                    text += self._end
                    end = len(text)
            spans.append((first, end))
        return Rendered(text, spans)


def _label(turn: int, part: int) -> str:
    return f"909{turn:07}{part}909"


def _labelled(turn: Turn, number: int) -> tuple[Turn, list[str]]:
    """The turn with a label in place of its text and of its reasoning, and those labels."""
    text, inline, apart = (_label(number, part) for part in range(3))
    thought, _, said = turn["content"].rpartition(
        _END_OF_REASONING if turn["role"] == ASSISTANT else _STAND_IN
    )
    copy, labels = turn | {"content": text if said.strip() else ""}, [text] if said.strip() else []
    if thought.replace("<think>", "").strip():
        copy["content"] = f"<think>\n{inline}\n{_END_OF_REASONING}\n\n{copy['content']}"
        labels.append(inline)
    if str(turn.get(REASONING_KEYS[0], "")).strip():
        copy |= {key: apart for key in REASONING_KEYS if key in turn}
        labels.append(apart)
    return copy, labels


def _common(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071, since these are not paths.


def _by_marks(marked: str) -> Rendered:
    parts, spans, place = re.split(f"[{_OPEN}{_CLOSE}]", marked), list[tuple[int, int]](), 0
    for number, part in enumerate(parts):
        if number % 2 and part:
            first = spans.pop()[0] if spans and spans[-1][1] == place else place
            spans.append((first, place + len(part)))
        place += len(part)
    return Rendered("".join(parts), spans)


def _spellings(turns: list[Turn]) -> Iterator[list[Turn]]:
    """Most templates want a call's arguments as an object. Some want JSON, and some also no content."""

    def spelt(arguments: Callable[[Any], Any], empty: str | None) -> list[Turn]:
        def call(given: dict[str, Any]) -> dict[str, Any]:
            function = function_of(given) | {"arguments": arguments(function_of(given).get("arguments", {}))}
            return {"type": "function"} | (given if "function" in given else {}) | {"function": function}

        return [
            turn | {"tool_calls": [*map(call, turn["tool_calls"])], "content": turn["content"] or empty}
            if "tool_calls" in turn
            else turn
            for turn in turns
        ]

    def as_object(value: Any) -> Any:
        with contextlib.suppress(TypeError, ValueError):
            return json.loads(value)
        return value

    def as_json(value: Any) -> Any:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)

    yield spelt(as_object, "")
    if any("tool_calls" in turn for turn in turns):
        yield spelt(as_json, "")
        yield spelt(as_json, None)
