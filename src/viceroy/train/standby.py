"""Wardens on workers that the user started. A launcher's workers start their own, as companions."""

import os
import signal
from pathlib import Path

from viceroy import _linux
from viceroy.actor import Actor, HostMesh, endpoint
from viceroy.job._workers import is_own
from viceroy.train import reign, visits
from viceroy.train.fleet import MAX_SECONDS, Fleet
from viceroy.train.hosts import TRUST_ALL


class Standby(Actor):
    @endpoint
    def keep_warden(self, out: Path, needs: list[Path]) -> None:
        """Its proc ends with the warden, which ends with the run."""
        try:
            if all(map(is_own, needs)):
                reign.warden(out).run(preexec_fn=_linux.die_with_parent)
        finally:
            os.kill(os.getpid(), signal.SIGKILL)


def start(hosts: list[HostMesh], fleet: Fleet) -> None:
    """On those that see the run's folder and the credentials, as their owner. They outlive this process."""
    needs = [visits.program_path(fleet.out)]
    if fleet.credentials != TRUST_ALL:
        needs.append(Path(fleet.credentials).absolute())
    for host in hosts:
        procs = host.spawn_procs(name="standby", lease=MAX_SECONDS)
        procs.spawn("standby", Standby).keep_warden.broadcast(fleet.out, needs)
