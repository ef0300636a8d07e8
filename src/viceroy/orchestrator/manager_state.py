"""What a detached run's manager saves for its successor."""

from __future__ import annotations

import pickle
from dataclasses import dataclass, field
from pathlib import Path

from viceroy import ft
from viceroy._base.files import write_private
from viceroy.job.worker_job import Worker
from viceroy.orchestrator import leases
from viceroy.orchestrator.lighthouse_client import LighthouseHandle
from viceroy.orchestrator.policy import Policy
from viceroy.orchestrator.snapshot_holders import HolderHandle
from viceroy.orchestrator.supervisors import SupervisorHandle
from viceroy.orchestrator.workload import Workload
from viceroy.runlog.events import Commit
from viceroy.runlog.folder import job_folder, log_path
from viceroy.runlog.reader import Reader

_FORMAT = b"viceroy manager 10\n"  # Raise it when a class in here, the policy's too, changes attributes.


def _path(out: Path) -> Path:
    return job_folder(out) / "will.pkl"


@dataclass
class ManagerState:
    """The policy, and the handles of the procs that outlive a manager."""

    term: int
    """The manager's own. A successor claims the procs with a higher one."""
    job: str
    policy: Policy
    lighthouse: LighthouseHandle
    supervisors: dict[int, SupervisorHandle]
    holders: dict[int, HolderHandle]
    workers: list[Worker]
    shared_out: bool
    shared_checkpoints: bool
    network: ft.Network | None
    workload: Workload
    later_commits: list[Commit] = field(default_factory=list)
    """Those that were logged after it was written. `read` fills this in."""

    def write(self, out: Path) -> None:
        """Replaces the saved state, whole or not at all."""
        write_private(_path(out), _FORMAT + pickle.dumps((log_path(out).stat().st_size, self)))

    @staticmethod
    def read(out: Path) -> ManagerState | None:
        """None if no manager has left one."""
        try:
            data = _path(out).read_bytes()
        except FileNotFoundError:
            return None
        if not data.startswith(_FORMAT):
            raise RuntimeError(f"{_path(out)} was written by another version of Viceroy")
        saved: tuple[int, ManagerState] = pickle.loads(data[len(_FORMAT) :])
        logged, state = saved
        state.later_commits = [event for event in Reader(out, logged) if isinstance(event, Commit)]
        return state

    @staticmethod
    def revoke(out: Path) -> None:
        """Removes it. A lighthouse that has been left behind then ends, and writes no more checkpoints."""
        _path(out).unlink(missing_ok=True)
        leases.revoke_lease_files(out)
