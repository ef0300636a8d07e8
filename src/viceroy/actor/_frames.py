"""Finds the call that a thread is handling, from its stack, so that calls need record nothing."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

from viceroy._core import Kind, Message

F = TypeVar("F", bound=Callable[..., Any])

HANDLERS: set[CodeType] = set()


def handles_message(function: F) -> F:
    """Marks a function whose parameter `message` is what its thread is handling."""
    HANDLERS.add(function.__code__)
    return function


def frames_under(frame: FrameType | None) -> list[FrameType]:
    """That frame and its callers, the outermost first."""
    return [each for each, _ in traceback.walk_stack(frame)][::-1] if frame else []


def call_in(frames: list[FrameType]) -> Message | None:
    """The call that these frames are handling, if any."""
    messages = (frame.f_locals.get("message") for frame in frames if frame.f_code in HANDLERS)
    return next((message for message in messages if message and message.kind is Kind.CALL), None)
