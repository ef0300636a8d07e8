"""The turns of a conversation, from the ways in which data sets write them."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

Turn = dict[str, Any]

ASSISTANT, USER, SYSTEM, TOOL = ROLES = "assistant", "user", "system", "tool"
# In ShareGPT, the role of a turn whose text is a tool call in JSON. In OpenAI's older form, a call's key.
_CALL = "function_call"
_ROLES = {
    **dict.fromkeys([USER, "human", "prompter"], USER),
    **dict.fromkeys([ASSISTANT, "gpt", "chatgpt", "bard", "bing", "bot", "ai", "model", _CALL], ASSISTANT),
    **dict.fromkeys(["tool", "observation", "function", "function_response", "ipython"], TOOL),
    **dict.fromkeys([SYSTEM, "developer"], SYSTEM),
}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # Templates differ in which they read.
_SAID = {"content", "value", "tool_calls", _CALL}
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_SPEAKER_IN_PYTHON = re.compile(rf"'(role|from)': '({'|'.join(_ROLES)})'")


class BadRecord(Exception):
    """Says what is wrong with a record. Whoever catches it adds the file and the place."""


@dataclass(frozen=True)
class Conversation:
    """Turns with a `role` and a `content`, as chat templates take them."""

    turns: list[Turn]
    first_trained: int = 0
    """The turns before this one are the prompt, whoever speaks in them."""
    variables: dict[str, Any] = field(default_factory=dict)
    """What else the template gets, such as `tools`."""

    def answers(self) -> list[int]:
        """The numbers of the turns to train on."""
        return [
            number
            for number, turn in enumerate(self.turns)
            if number >= max(1, self.first_trained)
            and turn["role"] == ASSISTANT
            and turn.get("weight", 1) != 0
            and (turn["content"].strip() or turn.get("tool_calls") or turn.get(REASONING_KEYS[0]))
        ]


def parsed(value: object, what: str) -> Any:
    """The value itself, or what it holds if it is JSON in a string, as a table's cell has it."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, strict=False) if value.strip() else None
    except (ValueError, RecursionError) as error:
        raise BadRecord(f"{what} is a string, and not valid JSON ({error})") from None


def messages_in(value: object, what: str) -> list[Turn] | None:
    """The messages, if it is a string that holds a list of them. Other JSON is text like any other."""
    if not (isinstance(value, str) and _LIST_OF_OBJECTS.match(value) and value.rstrip().endswith("]")):
        return None
    try:
        listed: list[Any] = parsed(value, what)
    except BadRecord:
        if _SPEAKER_IN_PYTHON.search(value) and re.search("'(content|value)': ", value):
            raise BadRecord(f"{what} has messages as Python prints them; write them as JSON") from None
        return None
    if not all(isinstance(each, dict) for each in listed):
        return None
    speakers = (str(each.get("role", each.get("from"))) for each in listed if each.keys() & _SAID)
    return listed if any(speaker.strip().casefold() in _ROLES for speaker in speakers) else None


def turns_of(value: object, what: str) -> list[Turn]:
    """From a list of messages with `role` and `content`, or ShareGPT's with `from` and `value`."""
    if not isinstance(listed := parsed(value, what) or [], list):
        raise BadRecord(f"{what} is not a list of messages")
    return [_turn(each, f"message {number} of {what}") for number, each in enumerate(listed, 1)]


def _turn(value: object, what: str) -> Turn:
    given = parsed(value, what)
    turn = {key: each for key, each in given.items() if each is not None} if isinstance(given, dict) else {}
    speaker = turn.get("role", turn.get("from"))
    if not isinstance(speaker, str):
        raise BadRecord(f"{what} is not an object with a `role` or a `from`")
    role = speaker.strip().casefold().replace("-", "_")
    if "role" not in turn and role not in _ROLES:
        raise BadRecord(f"{what} is from {speaker[:40]!r}, which is not human, gpt, system or tool")
    if not given.keys() & _SAID:
        raise BadRecord(f"{what} has no `content` or `value`")
    turn["role"] = _ROLES.get(role, speaker)
    turn["content"] = _text(turn.get("content", turn.get("value", "")), what)
    if role == _CALL:
        calls = parsed(turn["content"], what)
        calls = calls if isinstance(calls, list) else [calls]
        turn |= {"content": "", "tool_calls": [{"type": "function", "function": each} for each in calls]}
    listed = parsed(turn.pop("tool_calls", None), f"`tool_calls` in {what}")
    if older := parsed(turn.pop(_CALL, None), f"`{_CALL}` in {what}"):
        listed = listed or [{"type": "function", "function": older}]
    if listed:
        turn["tool_calls"] = [parsed(each, what) for each in listed] if isinstance(listed, list) else [None]
        if not all(isinstance(function_of(each).get("name"), str) for each in turn["tool_calls"]):
            raise BadRecord(f"`tool_calls` in {what} is not a list of calls that each have a `name`")
    if reasoning := next((turn[key] for key in REASONING_KEYS if key in turn), None):
        turn = {"thinking": reasoning} | turn | {"reasoning_content": reasoning}
    return turn


def _text(content: object, what: str) -> str:
    if isinstance(content, str):
        return content
    parts: list[Any] = content if isinstance(content, list) else [None]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise BadRecord(f"the content of {what} is not text")
    return "".join(part["text"] for part in parts)


def function_of(call: object) -> dict[str, Any]:
    """The part of a tool call that has its `name` and `arguments`."""
    function = call.get("function", call) if isinstance(call, dict) else None
    return function if isinstance(function, dict) else {}
