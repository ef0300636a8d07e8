"""What a caller or an owner learns when something goes wrong."""

from __future__ import annotations

import dataclasses
import pickle
import traceback
from typing import Any

import cloudpickle

from viceroy._core import Cause


def printable(text: str) -> str:
    """The text with what UTF-8 cannot encode escaped, since the core takes only UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def format_error(error: BaseException) -> str:
    return printable("".join(traceback.format_exception(error)))


class ActorError(Exception):
    """An endpoint raised `exception`. The actor lives on."""

    def __init__(self, exception: BaseException, message: str = "A remote actor call has failed.") -> None:
        super().__init__(message)
        self.exception = exception
        self.message = message
        self.exception_formatted = format_error(exception)

    def __str__(self) -> str:
        return f"{self.message}\n{self.exception_formatted}"

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            original = cloudpickle.dumps(self.exception)
        except Exception:
            original = b""
        return _restore_error, (original, repr(self.exception), self.message, self.exception_formatted)


def _restore_error(original: bytes, summary: str, message: str, formatted: str) -> ActorError:
    try:
        exception = pickle.loads(original)
    except Exception:
        # Many exceptions cannot cross a process boundary. Their traceback still must.
        exception = RuntimeError(summary)
    error = ActorError(exception, message)
    error.exception_formatted = formatted
    return error


class CallCancelled(Exception):
    """The call was cancelled. If it had already started, it may have had effects."""


@dataclasses.dataclass(frozen=True)
class MeshFailure:
    """Why some ranks of a mesh have ended. `pid` and `host` are those of the first of them."""

    mesh_name: str
    ranks: list[int]
    cause: str
    signal: int | None = None
    exit_code: int | None = None
    traceback: str | None = None
    pid: int | None = None
    host: str | None = None
    log: list[str] = dataclasses.field(default_factory=list)
    path: str = ""
    mesh: None = None

    @staticmethod
    def of(mesh_name: str, path: str, ranks: list[int], cause: Cause) -> MeshFailure:
        """Describes a cause that the core has reported for these ranks."""
        log = [line.decode(errors="replace") for line in cause.log]
        details = cause.signal, cause.exit_code, cause.traceback, cause.pid or None, cause.host or None
        return MeshFailure(mesh_name, ranks, cause.text, *details, log, path)

    def report(self) -> str:
        """The cause, traceback and last output, as text."""
        lines = [f"{self.path} has ended: {self.cause}"]
        if self.traceback:
            lines.append(self.traceback.rstrip())
        if self.log:
            lines += ["Its last output:", *self.log]
        return "\n".join(lines)

    def __str__(self) -> str:
        return f"MeshFailure(mesh_name={self.mesh_name}, crashed_ranks={self.ranks}, event={self.report()})"


class SupervisionError(RuntimeError):
    """The actor that was called has failed or stopped, so whether the call ran is unknown."""

    def __init__(
        self, message: str = "", endpoint: str | None = None, failure: MeshFailure | None = None
    ) -> None:
        super().__init__(message)
        self.endpoint = endpoint
        self.failure = failure

    @staticmethod
    def of(endpoint: str, failure: MeshFailure) -> SupervisionError:
        """The error of a call to that endpoint, whose actor has ended with this failure."""
        return SupervisionError(f"Endpoint call {endpoint} failed: {failure.report()}", endpoint, failure)
