"""Watchdogs on workers that the user started. A launcher's workers start their own, as sidecars."""

import os
import signal
from pathlib import Path

from viceroy._base import linux
from viceroy.actor import Actor, HostMesh, endpoint
from viceroy.actor.workers import TRUST_ALL
from viceroy.job.worker_job import is_own
from viceroy.launch.background import watchdog_sidecar
from viceroy.runlog.folder import program_path
from viceroy.settings.run import MAX_SECONDS, RunConfig


class _WatchdogHost(Actor):
    @endpoint
    def keep_watchdog(self, out: Path, needs: list[Path]) -> None:
        """Its proc ends with the watchdog, which ends with the run."""
        try:
            if all(map(is_own, needs)):
                watchdog_sidecar(out).run(preexec_fn=linux.die_with_parent)
        finally:
            os.kill(os.getpid(), signal.SIGKILL)


def start(hosts: list[HostMesh], config: RunConfig) -> None:
    """Starts one on each host that owns the run's folder and credentials. They outlive this process."""
    needs = [program_path(config.out)]
    if config.credentials != TRUST_ALL:
        needs.append(Path(config.credentials).absolute())
    for host in hosts:
        procs = host.spawn_procs(name="watchdog", lease=MAX_SECONDS)
        procs.spawn("watchdog", _WatchdogHost).keep_watchdog.broadcast(config.out, needs)
