"""Writes a conversation out with a tokenizer's chat template."""

import json
import re
from collections.abc import Callable
from typing import Any, NoReturn


def is_conversation(value: object) -> bool:
    """Whether it is a list of messages with roles."""
    return isinstance(value, list) and all(isinstance(turn, dict) and "role" in turn for turn in value)


def compile_template(source: str, tokens: dict[str, str]) -> Callable[[list[dict[str, Any]], object], str]:
    """Templates get no clock, so that a conversation has the same tokens on any day."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # Jinja's own sorts the keys and escapes HTML.
    environment.filters["tojson"] = lambda value, **how: json.dumps(value, **{"ensure_ascii": False} | how)
    # These tags only mark the assistant's turns for a loss mask.
    source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", source)
    template = environment.from_string(source, {"raise_exception": refuse, **tokens})

    def render(turns: list[dict[str, Any]], tools: object) -> str:
        # In Parquet and Arrow, every turn has all the keys that any has.
        messages = [{key: value for key, value in turn.items() if value is not None} for turn in turns]
        tools = json.loads(tools) if tools and isinstance(tools, str) else tools
        return template.render(messages=messages, tools=tools or None, add_generation_prompt=False)

    return render
