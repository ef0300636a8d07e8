"""`viceroy debug`: a terminal for the program's debug controller (actor/_debug/console.py)."""

import contextlib
import json
import sys
from pathlib import Path

from viceroy._base import local_sockets
from viceroy._base.text import printable
from viceroy._base.usage import UsageError

_CONNECT_SECONDS = 30.0


def _converse(name: str) -> None:
    with local_sockets.connect(name, _CONNECT_SECONDS) as link, link.makefile("rb") as replies:
        link.settimeout(None)  # A step of the program takes as long as it takes, and Ctrl-C ends the wait.
        with contextlib.suppress(ConnectionError):
            while (reply := replies.readline()).endswith(b"\n"):
                text, prompt = json.loads(reply)
                sys.stdout.writelines(printable(line.expandtabs()) + "\n" for line in text.splitlines())
                if prompt is None:
                    return
                link.sendall(input(printable(prompt)).encode(errors="replace") + b"\n")
        print("The program has ended.")


def run(folder: Path | None, port: int | None) -> int:
    """Connects the terminal to a program's debugger, found by its folder or port. Returns the exit status."""
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (it gives `input` a history)
    try:
        port = local_sockets.debug_port() if port is None else port
    except ValueError as error:
        raise UsageError(f"{error}.") from None
    while True:
        try:
            _converse(local_sockets.name_for("debug", folder) if folder else f"debug-{port}")
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            print("\nDetached. `quit` leaves.")
            continue
        except EOFError:
            print()
        except ConnectionRefusedError:
            where = f"in {folder}" if folder else f"with the debugger's port {port}"
            raise UsageError(f"No program on this machine, {where}, has met a breakpoint.") from None
        except OSError as error:
            raise UsageError(f"The debugger does not answer: {error}.") from None
        return 0
