"""Answers `Inspector`s, in the controller. Its thread sleeps in `accept` while nobody asks."""

import contextlib
import json
import os
import select
import socket
import threading
from pathlib import Path
from typing import Any

from viceroy._base import local_sockets
from viceroy.actor import runtime

from . import journal, stacks
from ._names import has
from ._recorder import recording
from ._tree import Tree
from .survey import all_addresses, survey

_SECONDS = 5.0
_connections = threading.Semaphore(16)
_tree = Tree()


def start(name: str, logs: Path) -> None:
    if runtime.journal != os.fsencode(logs):
        with contextlib.suppress(OSError):  # The agents then keep the last lines in memory.
            journal.prepare(logs)
        runtime.journal = os.fsencode(logs)
    # The name may be taken already, by this program or by an earlier one that still runs.
    with contextlib.suppress(OSError):
        listener = local_sockets.listen(name)
        threading.Thread(target=_accept, args=[listener], name="viceroy-inspection", daemon=True).start()


def _accept(listener: socket.socket) -> None:
    with listener, contextlib.suppress(OSError):
        while True:
            link = listener.accept()[0]
            if local_sockets.is_own(link) and _connections.acquire(blocking=False):
                threading.Thread(target=_attend, args=[link], name="viceroy-inspection", daemon=True).start()
            else:
                link.close()


def _attend(link: socket.socket) -> None:
    link.settimeout(_SECONDS)
    with contextlib.suppress(OSError), link, link.makefile("rb") as requests:
        try:
            answer: object = _answer(link, *json.loads(requests.readline(1 << 20)))
        except Exception as error:
            answer = str(error)
        finally:
            _connections.release()
        link.sendall(json.dumps(answer).encode() + b"\n")


def _answer(link: socket.socket, request: str, *arguments: Any) -> list[dict[str, Any]]:
    if request == "trace":
        path, seconds = arguments
        with recording(Path(path)) as counts:
            departure = select.poll()
            departure.register(link, select.POLLIN)
            departure.poll(seconds * 1000)
        return [counts]
    if not runtime.started():
        return []
    addresses = all_addresses()
    match request, arguments:
        case "tree", ():
            return _tree.look(addresses)
        case "stacks", (name, rank):
            procs = [proc for host in survey(addresses, "stacks").get() for proc in host.procs]
            return stacks.grouped(p for p in procs if has(p.name, name) and rank in (None, p.rank))
        case "unwritten", (name, rank, text, limit):
            hosts = survey(addresses, prefix="\0", output=True).get()
            wanted = journal.Filter(name, rank, text)
            return journal.newest(
                [line for host in hosts for line in wanted.last(host.unwritten, limit)], limit
            )
    raise ValueError(f"it does not know the request {request!r}")
