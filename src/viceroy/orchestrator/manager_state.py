"""What a detached run's manager leaves for its successor."""

from __future__ import annotations

import contextlib
import json
import pickle
from dataclasses import dataclass
from pathlib import Path

from viceroy import ft
from viceroy.job._trait import write_private
from viceroy.job._workers import Worker
from viceroy.launch.provider import job_folder
from viceroy.orchestrator import leases
from viceroy.orchestrator.lighthouse_client import LighthouseHandle
from viceroy.orchestrator.replica_table import ReplicaTable
from viceroy.orchestrator.supervisors import Handle
from viceroy.orchestrator.trainer import Workload
from viceroy.runlog import events

_FORMAT = b"viceroy will 4\n"


def _path(out: Path) -> Path:
    return job_folder(out) / "will.pkl"


@dataclass
class ManagerState:
    term: int  # The manager's own. A successor claims the supervisors with a higher one.
    job: str
    lighthouse: LighthouseHandle
    table: ReplicaTable
    supervisors: dict[int, Handle]
    workers: list[Worker]
    shared_out: bool
    shared_checkpoints: bool
    network: ft.Network | None
    workload: Workload
    stopping: bool

    def write(self, out: Path) -> None:
        write_private(_path(out), _FORMAT + pickle.dumps((events.log_path(out).stat().st_size, self)))

    @staticmethod
    def read(out: Path) -> ManagerState | None:
        """With the commits that were logged after it was written."""
        try:
            data = _path(out).read_bytes()
        except FileNotFoundError:
            return None
        if not data.startswith(_FORMAT):
            raise RuntimeError(f"{_path(out)} was written by another version of Viceroy")
        saved: tuple[int, ManagerState] = pickle.loads(data[len(_FORMAT) :])
        logged, saved_state = saved
        with events.log_path(out).open("rb") as log:
            log.seek(logged)
            for line in log:
                with contextlib.suppress(ValueError):  # It was cut off.
                    if (event := json.loads(line))["event"] == "commit":
                        saved_state.table.commit(event)
        return saved_state

    @staticmethod
    def revoke(out: Path) -> None:
        """A lighthouse that has been left behind then ends, and writes no more checkpoints."""
        _path(out).unlink(missing_ok=True)
        leases.revoke_lease_files(out)
