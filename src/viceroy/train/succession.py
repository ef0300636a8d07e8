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
from viceroy.train import events, reign
from viceroy.train.keeper import Tenure
from viceroy.train.roster import Roster
from viceroy.train.supervisors import Handle
from viceroy.train.supply import job_folder
from viceroy.train.trainer import Workload

_FORMAT = b"viceroy will 3\n"


def _path(out: Path) -> Path:
    return job_folder(out) / "will.pkl"


@dataclass
class Will:
    term: int  # The manager's own. A successor claims the supervisors with a higher one.
    job: str
    lighthouse: Tenure
    roster: Roster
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
    def read(out: Path) -> Will | None:
        """With the commits that were logged after it was written."""
        try:
            data = _path(out).read_bytes()
        except FileNotFoundError:
            return None
        if not data.startswith(_FORMAT):
            raise RuntimeError(f"{_path(out)} was written by another version of Viceroy")
        saved: tuple[int, Will] = pickle.loads(data[len(_FORMAT) :])
        logged, will = saved
        with events.log_path(out).open("rb") as log:
            log.seek(logged)
            for line in log:
                with contextlib.suppress(ValueError):  # It was cut off.
                    if (event := json.loads(line))["event"] == "commit":
                        will.roster.commit(event)
        return will

    @staticmethod
    def revoke(out: Path) -> None:
        """A lighthouse that has been left behind then ends, and writes no more checkpoints."""
        _path(out).unlink(missing_ok=True)
        reign.revoke_warrants(out)
