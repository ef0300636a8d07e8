"""Passes values between the threads of one proc: from stream to stream, and to and from actors."""

from __future__ import annotations

import threading
from typing import Any

# A bound, since a call that is cancelled or whose actor has died never takes its tensors.
_UNCLAIMED = 1 << 16


class Exchange:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._values: dict[int, Any] = {}
        self._given_up = 0
        self._closed = False

    def put(self, token: int, value: Any) -> None:
        with self._changed:
            if not self._closed:
                self._values[token] = value
            if len(self._values) > _UNCLAIMED:
                self._given_up = next(iter(self._values))
                del self._values[self._given_up]
            self._changed.notify_all()

    def take(self, token: int) -> Any:
        with self._changed:
            self._changed.wait_for(lambda: token in self._values or token <= self._given_up or self._closed)
            if token in self._values:
                return self._values.pop(token)
        if self._closed:
            raise RuntimeError("the tensor engine has stopped")
        raise RuntimeError(f"more than {_UNCLAIMED} distributed tensors waited for this proc's actors")

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._values.clear()
            self._changed.notify_all()


exchanges: dict[int, Exchange] = {}  # By engine.


def exchange_of(engine: int) -> Exchange:
    if engine not in exchanges:
        raise RuntimeError("the tensor engine has stopped")
    return exchanges[engine]
