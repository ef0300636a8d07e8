"""Serves the live page, its data and `/metrics` to whoever has the token."""

import contextlib
import hmac
import json
import math
import socket
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from viceroy.dashboard import metrics, page
from viceroy.dashboard.history import Listener
from viceroy.dashboard.watcher import Watcher
from viceroy.inspection import Unavailable

MOST_REQUESTS = 32
_JSON = "application/json"


class Server(ThreadingTCPServer):
    """A thread for each request, up to a limit."""

    daemon_threads = True

    def __init__(self, listener: socket.socket, token: str, watcher: Watcher) -> None:
        super().__init__(("", 0), _Request, bind_and_activate=False)
        self.socket.close()
        self.socket, self.token, self.watcher, self.page = listener, token, watcher, page.render()
        self._slots = threading.Semaphore(MOST_REQUESTS)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """Refuses a request while all slots are taken."""
        return self._slots.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        """Answers it, and frees its slot."""
        try:
            with contextlib.suppress(OSError):  # The browser has closed the connection.
                super().finish_request(request, client_address)
        finally:
            self._slots.release()


class _Request(BaseHTTPRequestHandler):
    server: Server
    timeout = 10

    def do_GET(self) -> None:
        try:
            url = urlsplit(self.path)
            query = dict(parse_qsl(url.query))
            token = self.headers.get("Authorization", "").removeprefix("Bearer ") or query.get("token", "")
            if not hmac.compare_digest(token.encode(), self.server.token.encode()):
                self._refuse(
                    HTTPStatus.UNAUTHORIZED, "Use the address, with its token, that Viceroy printed."
                )
            elif answer := self._answer(url.path, query):
                self._send(HTTPStatus.OK, *answer)
            else:
                self._refuse(HTTPStatus.NOT_FOUND, "There is no such page.")
        except ValueError as error:
            self._refuse(HTTPStatus.BAD_REQUEST, str(error))
        except Unavailable as error:
            self._refuse(HTTPStatus.SERVICE_UNAVAILABLE, str(error))

    def _answer(self, path: str, query: dict[str, str]) -> tuple[bytes, str] | None:
        watcher, name = self.server.watcher, query.get("name", "")
        rank = int(query["rank"]) if "rank" in query else None
        value: object
        match path:
            case "/":
                return self.server.page, "text/html; charset=utf-8"
            case "/metrics":
                return metrics.render(watcher)
            case "/api/run":
                value = watcher.view(float(query.get("from", 0)), float(query.get("to", math.inf)))
            case "/api/tree":
                value = watcher.tree()
            case "/api/logs":
                value = watcher.inspector.logs(name, rank, query.get("text", ""))
            case "/api/stacks":
                value = watcher.inspector.stacks(name, rank)
            case _:
                return None
        return json.dumps(value, separators=(",", ":")).encode(), _JSON

    def _refuse(self, status: HTTPStatus, cause: str) -> None:
        self._send(status, cause.encode(errors="replace"), "text/plain; charset=utf-8")

    def _send(self, status: HTTPStatus, body: bytes, kind: str) -> None:
        self.send_response(status)
        for name, value in {
            "Content-Type": kind,
            "Content-Length": str(len(body)),
            "Cache-Control": "no-store",
            "X-Content-Type-Options": "nosniff",
            "X-Frame-Options": "DENY",
        }.items():
            self.send_header(name, value)
        self.end_headers()
        for start in range(0, len(body), 1 << 16):  # Each piece has the whole timeout, for a slow tunnel.
            self.wfile.write(body[start : start + (1 << 16)])

    def log_message(self, format: str, *args: Any) -> None:
        pass  # The request's line holds the token, so it must not be logged.


def serve(folder: Path, listener: socket.socket, token: str, on_event: Listener | None = None) -> None:
    """Returns only by an exception, such as Ctrl-C's."""
    watcher = Watcher(folder, on_event)
    threading.Thread(target=watcher.follow, daemon=True).start()
    with Server(listener, token, watcher) as server:
        server.serve_forever(poll_interval=3600)
