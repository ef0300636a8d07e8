"""The debugger. Only this module and `hook` are loaded before a program uses it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._controllers import get_or_spawn_controller

if TYPE_CHECKING:
    from .controller import DebugController


def debug_controller() -> DebugController:
    """The program's one debug server. The first request, or the first breakpoint, starts it."""
    from .controller import DebugController

    found = get_or_spawn_controller("debug_controller", DebugController)
    found.wait()
    return found.get()
