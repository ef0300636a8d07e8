"""Where a dashboard listens, and the token that opens it."""

import errno
import os
import secrets
import socket
from urllib.parse import quote

PORT = 8265
TOKEN = "VICEROY_DASHBOARD_TOKEN"
_LEAST_TOKEN = 16


def make_token() -> str:
    """The token from the environment, or else a new random one."""
    token = os.environ.get(TOKEN) or secrets.token_urlsafe(24)
    if len(token) < _LEAST_TOKEN or not all("!" <= character <= "~" for character in token):
        raise ValueError(f"{TOKEN} must have at least {_LEAST_TOKEN} ASCII characters, and no spaces")
    return token


def listen(address: str | None, usual_port: int = PORT) -> socket.socket:
    """Listens at HOST:PORT, PORT or HOST. With no port named, any free one stands in for the usual one."""
    host, colon, port = (address or "").rpartition(":")
    if port.endswith("]") or not (colon or port.isdecimal()):
        host, port = address or "", ""
    if port and not (port.isdecimal() and int(port) < 65536):
        raise ValueError(f"the dashboard's address must be HOST:PORT, PORT or HOST, not {address!r}")
    host = host.strip("[]") or "127.0.0.1"
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, int(port or usual_port)), family=family)
    except (OSError, TypeError) as error:
        if not port and isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            return socket.create_server((host, 0), family=family)
        raise ValueError(f"the dashboard cannot listen at {address!r}: {error}") from None


def url(listener: socket.socket, token: str) -> str:
    """The address for a browser, with the token."""
    host, port = listener.getsockname()[:2]
    host = socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    return f"http://{host}:{port}/?token={quote(token, safe='')}"
