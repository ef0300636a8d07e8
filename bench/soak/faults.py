"""Faults that come from outside a run: to its processes, its links and its disk."""

import contextlib
import os
import random
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from namespaces import Cluster
from runs import Run, kill, parent_of

OUTAGE_SECONDS = (0.5, 7.0)  # Both sides of the timeouts for a replica and for a path.
# After these, no process of that role lives long enough to show a leak.
OF_LONG_LIVED = ("controller", "lighthouse", "supervisor", "holder", "agent")
OTHERS = ("trainer", "trainer", "freeze", "cut", "unplug", "full_disk")


class Faults:
    """Each method is a context that the fault lasts for. It raises LookupError if it finds no victim.

    With no `cluster`, the run is on this machine, and only its processes can be the victims.
    """

    def __init__(self, run: Run, cluster: Cluster | None, disk: Path, rng: random.Random) -> None:
        self._run, self._cluster, self._disk, self._rng = run, cluster, disk, rng

    def _newest(self, role: str) -> list[dict[str, Any]]:
        started = [event for event in self._run.all("proc_started") if event["role"] == role]
        key = ("host",) if role == "snapshots" else ("replica", "rank")
        return list({tuple(map(event.get, key)): event for event in started}.values())

    def _pid(self, event: dict[str, Any]) -> int:
        host = self._cluster.number_of(event["host"]) if self._cluster else None
        return event["pid"] if host is None else self._cluster.pid_outside(host, event["pid"])

    def _victim(self, role: str) -> int:
        pid = self._pid(self._rng.choice(self._newest(role)))
        if not Path(f"/proc/{pid}").exists():
            raise LookupError(pid)
        return pid

    def _busy_hosts(self) -> list[int]:
        return sorted({self._cluster.number_of(event["host"]) for event in self._newest("trainer")})

    def long_lived(self) -> Iterator[tuple[str, int]]:
        """Their roles and pids."""
        for role in ("controller", "lighthouse", "replica", "snapshots"):
            for event in self._newest(role):
                with contextlib.suppress(LookupError, OSError):
                    yield role, (pid := self._pid(event))
                    if role == "snapshots":
                        yield "agent", parent_of(pid)

    @contextlib.contextmanager
    def cause(self, kind: str) -> Iterator[None]:
        roles = {"supervisor": "replica", "holder": "snapshots"}
        if hasattr(self, f"_{kind}"):
            yield from getattr(self, f"_{kind}")()
            return
        kill(parent_of(self._victim("trainer")) if kind == "agent" else self._victim(roles.get(kind, kind)))
        yield

    def outage(self, kinds: list[str]) -> None:
        """Waits while those of the faults last that have a length."""
        if any(hasattr(self, f"_{kind}") for kind in kinds):
            time.sleep(self._rng.uniform(*OUTAGE_SECONDS))

    def _freeze(self) -> Iterator[None]:
        os.kill(pid := self._victim("trainer"), signal.SIGSTOP)
        yield
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)

    def _cut(self) -> Iterator[None]:
        """Two hosts lose each other, and both still reach all others."""
        if len(hosts := self._busy_hosts()) < 2:
            raise LookupError("one host")
        near, far = self._rng.sample(hosts, 2)
        self._cluster.filter(near, f"ip saddr 10.0.0.{far + 1} drop")
        yield
        self._cluster.filter(near)

    def _unplug(self) -> Iterator[None]:
        port = f"port{self._rng.choice(self._busy_hosts()) + 1}"
        self._cluster.ip(f"link set {port} down")
        yield
        self._cluster.ip(f"link set {port} up")

    def _full_disk(self) -> Iterator[None]:
        with (self._disk / "filling").open("wb", 0) as filling, contextlib.suppress(OSError):
            while filling.write(bytes(1 << 20)):
                pass
        yield
        (self._disk / "filling").unlink(missing_ok=True)
