"""What a launch runs, as far as getting it started is concerned."""

import os
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from viceroy.actor import HostMesh
from viceroy.orchestrator.cluster import Cluster
from viceroy.orchestrator.workload import Workload
from viceroy.runlog.events import Event, Json
from viceroy.settings.run import RunConfig

C = TypeVar("C", bound=RunConfig)

Seen = Callable[[list[str]], Awaitable[bool]]
"""Says whether all of some hosts see all of those paths or globs."""


@dataclass(frozen=True)
class Prepared:
    """A program that is ready for its hosts."""

    workload: Workload
    about: Json
    """More fields for `run_started`."""
    report: list[str] = field(default_factory=list)
    """Lines for the terminal. They are printed once the run has its folder, so a refusal stands alone."""
    events: list[Event] = field(default_factory=list)
    """Logged and printed before `run_started`."""


@dataclass(frozen=True)
class Program(ABC, Generic[C]):
    """The built-in trainer, or a user's script. A detached run pickles it for its controllers."""

    config: C
    directory: str = field(default_factory=os.getcwd, kw_only=True)
    """Where the command was given."""

    @property
    def stop_signals(self) -> list[int]:
        """Those that stop the run, besides SIGINT, SIGTERM and SIGHUP."""
        return []

    def finished_already(self) -> str | None:
        """For `--resume`: a line for the user, if the run has nothing left to do."""
        return None

    def check_input(self) -> list[str]:
        """Raises UsageError before any machine is allocated. Returns lines about the input."""
        return []

    @abstractmethod
    async def provision(self, hosts: HostMesh, seen: Seen) -> None:
        """Copies to new hosts what the workload needs and they do not see."""

    @abstractmethod
    def prepare(self, cluster: Cluster) -> Prepared:
        """Checks the hosts, and makes the workload for them. Raises UsageError."""
