"""Named sockets between one user's processes on one machine. Each end checks who the other is."""

import contextlib
import hashlib
import os
import socket
import struct

DEBUG_PORT = 27000


def name_for(service: str, folder: str | os.PathLike[str]) -> str:
    """The name of the socket at which the program in that folder offers the service."""
    return f"{service}-{hashlib.sha256(os.fsencode(os.path.realpath(folder))).hexdigest()[:32]}"


def debug_port() -> int:
    """The number in the name of the debugger's first socket."""
    text = os.environ.get("MONARCH_DEBUG_SERVER_PORT") or str(DEBUG_PORT)
    if not text.isdecimal() or int(text) > 65535:
        raise ValueError(f"MONARCH_DEBUG_SERVER_PORT must be a number up to 65535, not {text!r}")
    return int(text)


def _address(name: str) -> str:
    return f"\0viceroy-{os.geteuid()}-{name}"


def is_own(link: socket.socket) -> bool:
    """Whether the process at the other end is this user's."""
    _, user, _ = struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())


def listen(name: str) -> socket.socket:
    """Listens under that name, or raises OSError if it is taken.

    Pass each link that it accepts to `is_own`.
    """
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(_address(name))
        listener.listen()
        stack.pop_all()
    os.register_at_fork(after_in_child=listener.close)  # A child would keep the name, and never answer.
    return listener


def connect(name: str, timeout: float) -> socket.socket:
    """Connects to this user's process that listens under that name."""
    with contextlib.ExitStack() as stack:
        link = stack.enter_context(socket.socket(socket.AF_UNIX))
        link.settimeout(timeout)
        link.connect(_address(name))
        if not is_own(link):
            raise PermissionError("another user's process listens there")
        stack.pop_all()
    return link
