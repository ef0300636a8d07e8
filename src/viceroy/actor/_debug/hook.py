"""The ways into the debugger, which is loaded only when one of them is taken."""

from __future__ import annotations

import os
import sys
import threading
from typing import TYPE_CHECKING, Any

from .. import _runtime
from .._controllers import get_or_spawn_controller

if TYPE_CHECKING:
    from .controller import DebugController


def debug_controller() -> DebugController:
    """The program's one debug server. The first request, or the first breakpoint, starts it."""
    from .controller import DebugController

    found = get_or_spawn_controller("debug_controller", DebugController)
    found.wait()
    return found.get()


def breakpoint_hook(*arguments: Any, **options: Any) -> Any:
    from .._runner import runners

    if os.environ.get("PYTHONBREAKPOINT"):  # It was set after the runtime had started.
        return sys.__breakpointhook__(*arguments, **options)
    if not _runtime.started() or (_runtime.is_client() and threading.get_ident() not in runners):
        import pdb  # The client's own code has a terminal.

        return pdb.Pdb().set_trace(sys._getframe(1))
    from .pdb_session import stop_at

    return stop_at(sys._getframe(1), options.get("header"))
