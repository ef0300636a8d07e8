"""What `breakpoint()` calls. It loads the debugger only then."""

import os
import sys
import threading
from typing import Any

from .. import runtime
from .._runner import runners


def breakpoint_hook(*arguments: Any, **options: Any) -> Any:
    """Stops an actor for `viceroy debug`. The client's own code has a terminal, and gets the usual pdb."""
    if os.environ.get("PYTHONBREAKPOINT"):  # It was set after the runtime had started.
        return sys.__breakpointhook__(*arguments, **options)
    if not runtime.started() or (runtime.is_client() and threading.get_ident() not in runners):
        import pdb

        return pdb.Pdb().set_trace(sys._getframe(1))
    from .pdb_session import stop_at

    return stop_at(sys._getframe(1), options.get("header"))
