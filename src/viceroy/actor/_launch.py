"""How a proc is to be started."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from viceroy import __version__, _core

if TYPE_CHECKING:
    from ._controllers import Controllers
    from ._procs import ProcMesh

# The folder goes last on the path: it matters only if this Viceroy is not an installed one.
_PACKAGES = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
FIND_VICEROY = f"import sys; sys.path.append({_PACKAGES!r}); "
ARGUMENTS = ["-P", "-c", FIND_VICEROY + "from viceroy.actor._process import main; main()"]
# Code travels as bytecode, which each minor version of Python changes.
BUILD = f"Viceroy {__version__} on Python {sys.version_info.major}.{sys.version_info.minor}"


@dataclasses.dataclass
class BootstrapCommand:
    """The program that becomes a proc. One more argument is appended to `args`."""

    program: str
    arg0: str | None
    args: list[str]
    env: dict[str, str]

    def with_env(self, env: Mapping[str, str]) -> BootstrapCommand:
        """A copy that also sets these variables."""
        return dataclasses.replace(self, env={**self.env, **env})


def default_bootstrap_cmd() -> BootstrapCommand:
    """The command that starts a proc with this interpreter."""
    return BootstrapCommand(sys.executable, None, list(ARGUMENTS), {})


class Surroundings(NamedTuple):
    """What a proc inherits. By default, what its host has."""

    env: list[bytes] | None = None
    directory: bytes = b""
    path: Sequence[bytes] = ()

    @staticmethod
    def of_this_process() -> Surroundings:
        env = [name + b"=" + value for name, value in os.environb.items()]
        return Surroundings(env, os.getcwdb(), [os.fsencode(os.path.abspath(entry)) for entry in sys.path])


class Setup(NamedTuple):
    """What a new proc's Python reads before it runs anything."""

    procs: ProcMesh
    surroundings: Surroundings  # Passed on to the procs that it spawns.
    settings: dict[str, Any]
    bootstrap: bytes | None
    bind: list[dict[str, str]] | None
    controllers: Controllers | None
    as_monarch: bool
    leased: bool
    network_worker: str
    journal: bytes
    trace: Any  # The port of a trace that is being recorded.


Commands = BootstrapCommand | Callable[[Any], BootstrapCommand] | None


def launch(
    surroundings: Surroundings,
    variables: dict[str, str],
    python: str | None,
    command: BootstrapCommand | None,
    preload: Sequence[str],
    preload_if_warm: bool,
) -> _core.Launch:
    program, arguments, env = python or "", [python, *ARGUMENTS] if python else [], variables
    if command is not None:
        env = {**variables, **command.env}
        if (command.program, command.arg0, command.args) != (sys.executable, None, ARGUMENTS):
            program, arguments = command.program, [command.arg0 or command.program, *command.args]
    return _core.Launch(
        [os.fsencode(argument) for argument in arguments],
        os.fsencode(program),
        surroundings.env,
        [os.fsencode(f"{name}={value}") for name, value in env.items()],
        surroundings.directory,
        # Another interpreter has libraries of its own, and needs only the program's folder.
        surroundings.path[:1] if program else surroundings.path,
        list(preload),
        preload_if_warm,
        fresh=bool(program),
    )


def start_agent(address: str, listener: int, access: _core.Access, client: int | None) -> tuple[int, int]:
    """Starts a host agent on the listening socket. Returns the pid of its monitor, and a socket to it."""
    code = FIND_VICEROY + "from viceroy._core import run_agent_monitor; sys.exit(not run_agent_monitor())"
    agent = [os.fsencode(part) for part in (sys.executable, "-P", "-S", "-c", code)]
    proc = [os.fsencode(part) for part in (sys.executable, *ARGUMENTS)]
    return _core.start_agent(
        agent, address, listener, access, proc, Surroundings.of_this_process().path, client, BUILD
    )
