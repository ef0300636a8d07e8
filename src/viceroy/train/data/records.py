"""What a record holds, going by the names of its fields: text, a conversation, a completion or tokens."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from viceroy.train.data.conversations import (
    ASSISTANT,
    SYSTEM,
    USER,
    BadRecord,
    Conversation,
    Turn,
    messages_in,
    parsed,
    turns_of,
)
from viceroy.train.data.samples import IGNORED

TEXT = "text"


@dataclass(frozen=True)
class Completion:
    """A prompt and the text that is to follow it, with no chat template."""

    prompt: str
    answer: str


@dataclass(frozen=True)
class Tokenised:
    """A row of `input_ids`."""

    tokens: NDArray[np.int64]
    trained: NDArray[np.bool_] | None
    borders: Sequence[int] = ()
    """Where its second and later samples begin, if it is packed already."""


Content = str | Conversation | Completion | Tokenised
Fields = dict[str, Any]


class Form(NamedTuple):
    """One way to read a record."""

    read: Callable[[Fields], Content | None]
    columns: dict[str, str]
    """For each name that `read` knows, the name that the record has for it."""


def _string(fields: Fields, name: str) -> str:
    value = fields.get(name, "")
    value = value.decode() if isinstance(value, bytes) else value
    if not isinstance(value, str):
        kinds = {bool: "true or false", int: "a number", float: "a number", list: "a list", dict: "an object"}
        raise BadRecord(f"the {name} field is {kinds.get(type(value), 'other data')}, not a string")
    return value


def _functions(fields: Fields) -> list[Fields]:
    """The tools in OpenAI's older form. In a set of code, a field of that name may hold anything."""
    with contextlib.suppress(BadRecord):
        if isinstance(listed := parsed(fields.get("functions"), "`functions`"), list):
            found = [parsed(each, "a function") for each in listed]
            if all(isinstance(each, dict) and "name" in each for each in found):
                return [{"type": "function", "function": each} for each in found]
    return []


def _with_messages(fields: Fields) -> Fields:
    """With a list in place of a prompt or a completion that holds messages in JSON."""
    prompt, completion = (messages_in(fields.get(name), f"the {name}") for name in ("prompt", "completion"))
    if completion and not prompt and isinstance(request := fields.get("prompt"), str) and request.strip():
        turns = turns_of(completion, "the completion")
        if turns[0]["role"] in (SYSTEM, USER) and not any(request.strip() in t["content"] for t in turns):
            completion = None  # It does not repeat the prompt, so the prompt asks for a chat in JSON.
    return fields | {name: each for name, each in [("prompt", prompt), ("completion", completion)] if each}


def _conversation(fields: Fields, turns: list[Turn], first_trained: int = 0) -> Conversation | None:
    if not turns:
        return None
    if (system := _string(fields, SYSTEM)) and turns[0]["role"] != SYSTEM:
        turns, first_trained = [{"role": SYSTEM, "content": system}, *turns], first_trained + 1
    variables = parsed(fields.get("chat_template_kwargs"), "`chat_template_kwargs`") or {}
    if not isinstance(variables, dict):
        raise BadRecord("`chat_template_kwargs` is not an object")
    if tools := parsed(fields.get("tools"), "`tools`") or _functions(fields):
        tools = [parsed(each, "a tool") for each in tools] if isinstance(tools, list) else [tools]
        variables = {"tools": tools} | variables
    return Conversation(turns, first_trained, variables)


def _messages(fields: Fields) -> Content | None:
    return _conversation(fields, turns_of(fields.get("messages"), "the conversation"))


def _exchange(fields: Fields) -> Content | None:
    """A string is one turn."""
    fields = _with_messages(fields)

    def turns(name: str, role: str) -> list[Turn]:
        if isinstance(fields.get(name), list):
            return turns_of(fields[name], f"the {name}")
        return [{"role": role, "content": _string(fields, name)}]

    if not fields.keys() & {"prompt", "completion"}:
        return None
    prompt, completion = turns("prompt", USER), turns("completion", ASSISTANT)
    if completion and completion[0]["role"] in (SYSTEM, USER):  # It repeats the prompt.
        return _conversation(fields, completion)
    return _conversation(fields, prompt + completion, len(prompt))


def _completion(fields: Fields) -> Content | None:
    fields = _with_messages(fields)
    given = [fields[name] for name in ("prompt", "completion") if name in fields]
    if not given or any(isinstance(each, list) for each in given):
        return _exchange(fields)
    return Completion(_string(fields, "prompt"), _string(fields, "completion"))


def _instruction(fields: Fields) -> Content | None:
    request = "\n\n".join(
        text for name in ("instruction", "input") if (text := _string(fields, name)).strip()
    )
    history = parsed(fields.get("history"), "`history`") or []
    if not isinstance(history, list) or not all(
        isinstance(each, list) and len(each) == 2 for each in history
    ):
        raise BadRecord("`history` is not a list of pairs, each a request and its answer")
    turns = [
        {"role": role, "content": text}
        for pair in [*history, [request, _string(fields, "output")]]
        for role, text in zip((USER, ASSISTANT), pair, strict=True)
    ]
    return _conversation(fields, turns_of(turns, "`history`")) if request else None


def _numbers(fields: Fields, name: str, count: int | None = None) -> NDArray[np.int64]:
    value = parsed(fields[name], f"`{name}`")
    try:
        numbers = np.asarray([] if value is None else value)
    except ValueError:
        numbers = np.asarray(None)
    numbers = numbers[0] if numbers.ndim == 2 and len(numbers) == 1 else numbers  # A batch of one.
    if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "iub"):
        raise BadRecord(f"`{name}` is not a list of whole numbers")
    if count not in (None, len(numbers)):
        raise BadRecord(f"`{name}` has {len(numbers):,} numbers for {count:,} tokens")
    return numbers.astype(np.int64)


def _sample_numbers(fields: Fields, attention: NDArray[np.int64]) -> NDArray[np.int64]:
    """For each token that is no padding, a number that changes where a packed row's next sample begins."""
    present: NDArray[np.bool_] = attention != 0
    if "seq_lengths" in fields:
        lengths = _numbers(fields, "seq_lengths")
        if ((lengths < 0) | (lengths > len(present))).any() or lengths.sum() not in (
            len(present),
            present.sum(),
        ):
            raise BadRecord(f"`seq_lengths` does not add up to the row's {len(present):,} tokens")
        numbers: NDArray[np.int64] = np.repeat(np.arange(len(lengths)), lengths)
        return numbers[present] if len(numbers) == len(present) else numbers
    numbers = attention[present]  # Some packers number the samples in the mask: 1, 1, 2, 2, 2.
    if "position_ids" in fields:
        positions = _numbers(fields, "position_ids", len(present))[present]
        begins = (np.diff(positions, prepend=-1) <= 0) | (np.diff(numbers, prepend=0) != 0)
        return np.cumsum(begins, dtype=np.int64)
    return numbers


def _tokens(fields: Fields) -> Content | None:
    if "input_ids" not in fields or not len(tokens := _numbers(fields, "input_ids")):
        return None
    masks = [_numbers(fields, name, len(tokens)) != 0 for name in _MASKS if name in fields]
    if "labels" in fields:
        labels = _numbers(fields, "labels", len(tokens))
        masks = [labels != IGNORED]
    attention = np.ones(len(tokens), np.int64)
    if "attention_mask" in fields:
        attention = _numbers(fields, "attention_mask", len(tokens))
    present = attention != 0
    if "labels" in fields and len(wrong := np.flatnonzero(masks[0] & present & (labels != tokens))):
        raise BadRecord(
            f"label {wrong[0] + 1} is {labels[wrong[0]]} and its token {tokens[wrong[0]]}; each label must"
            f" be its own token or {IGNORED}, and not shifted"
        )
    if not masks and not fields.keys() & {*_BORDERS}:
        return Tokenised(tokens[present], None)
    borders = np.flatnonzero(np.diff(_sample_numbers(fields, attention))) + 1
    return Tokenised(tokens[present], np.logical_and.reduce([present, *masks])[present], borders.tolist())


def _text(fields: Fields) -> Content | None:
    if isinstance(value := fields.get(TEXT), list):
        if value and isinstance(value[0], int):
            return _tokens(fields | {"input_ids": value})
        if value and not isinstance(value[0], dict):
            raise BadRecord("the text field is a list, but not of messages or of tokens")
        return _messages(fields | {"messages": value})
    return _string(fields, TEXT).replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "")


_MASKS = ("completion_mask", "assistant_masks")
_BORDERS = ("seq_lengths", "position_ids")
_OF_CHAT = (SYSTEM, "tools", "functions", "chat_template_kwargs")
_OF_TOKENS = ("attention_mask", "labels", *_MASKS, *_BORDERS)
# Each form's reader, the fields that it needs, and those that it may have. A bar parts a field's names.
_ANSWERED = [
    (_messages, ["messages|conversations|conversation"], _OF_CHAT),
    (_completion, ["prompt", "completion|response"], _OF_CHAT),
    (_instruction, ["instruction", "output|response"], ("input|context", "history", *_OF_CHAT)),
]


def _column(names: Sequence[str], wanted: str) -> str | None:
    if names.count(wanted) == 1:
        return wanted
    found = [name for name in names if name.strip().casefold() == wanted.strip().casefold()]
    if len(found) > 1:
        raise BadRecord(f"the {wanted} could be {' or '.join(map(repr, found[:4]))}")
    return found[0] if found else None


@functools.lru_cache(maxsize=256)
def forms_of(names: tuple[str, ...], field: str) -> tuple[Form, ...]:
    """The forms that a record with these fields may have, the best first. `field` is `--text-field`."""

    def form(read: Any, needed: Mapping[str, Sequence[str]], optional: Sequence[str]) -> list[Form]:
        def first(choices: Sequence[str]) -> str | None:
            return next((found for each in choices if (found := _column(names, each)) is not None), None)

        columns = {key: first(choices) for key, choices in needed.items()}
        if None in columns.values():
            return []
        columns |= {key: first(choices) for key, choices in _choices(optional).items()}
        return [Form(read, {key: name for key, name in columns.items() if name is not None})]

    if field:
        prompt, comma, answer = field.partition(",")
        pair = form(_exchange, {"prompt": [prompt], "completion": [answer]}, _OF_CHAT) if comma else []
        if field == "input_ids":
            return tuple(form(_tokens, _choices([field]), _OF_TOKENS))
        return tuple(form(_text, {TEXT: [field]}, _OF_CHAT + _OF_TOKENS) or pair)
    answered = [each for read, needed, rest in _ANSWERED for each in form(read, _choices(needed), rest)]
    text, tokens = form(_text, {TEXT: [TEXT]}, _OF_CHAT), form(_tokens, _choices(["input_ids"]), _OF_TOKENS)
    # Text suits any tokenizer, and tokens only one. But text has no mask.
    masked = tokens and tokens[0].columns.keys() & {"labels", *_MASKS}
    return tuple(answered + text if answered else tokens if masked or not text else text)


def _choices(fields: Sequence[str]) -> dict[str, list[str]]:
    return {each.partition("|")[0]: each.split("|") for each in fields}


def content_of(record: Mapping[str, Any], forms: Sequence[Form], among_text: bool) -> Content | None:
    """What the first form that fits finds in the record. None if it is empty. Raises BadRecord.

    `among_text` keeps a text as text even if it lists messages, as a file in a set of code may.
    """
    is_answered = False
    for read, columns in forms:
        fields = {key: value for key, name in columns.items() if not _is_null(value := record[name])}
        if read is _messages and len(forms) > 1 and not _is_list(fields.get("messages", [])):
            continue  # Beside other content, a `conversation` may be only its number or its title.
        if read is _text and is_answered:
            break  # A row with no answer would turn into text, among rows that are not.
        if read is _text and not among_text and (messages := messages_in(fields.get(TEXT), "the text")):
            fields[TEXT] = messages
        if (content := read(fields)) is not None:
            return content
        is_answered = True
    return None


def _is_null(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # As pandas writes it.


def _is_list(value: object) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and value.lstrip()[:1] in ("[", ""))


def missing(names: Sequence[str], field: str) -> str:
    """Why a record with these fields has no form, and what to do."""
    present = ", ".join(repr(name[:40]) for name in names[:10]) or "no fields"
    return (
        f"no field {field or TEXT!r} (it has {present}); name the text with --text-field NAME, or a request"
        " and its answer with --text-field NAME,NAME"
    )
