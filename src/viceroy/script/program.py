"""`viceroy run --replicas`, in the controller."""

import contextlib
import math
import os
from dataclasses import dataclass

from viceroy.actor import HostMesh
from viceroy.launch.hosts import HostCheck
from viceroy.launch.program import Prepared, Program, Seen
from viceroy.launch.provider import copy_code
from viceroy.orchestrator.cluster import Cluster
from viceroy.script.sources import Sources
from viceroy.script.workload import PRELOAD, Script
from viceroy.settings.run import RunConfig


@dataclass(frozen=True)
class ScriptProgram(Program[RunConfig]):
    """A user's script with its arguments, or `-m` and a module, and the modules of `--preload`."""

    arguments: list[str]
    preload: tuple[str, ...]
    sources: Sources

    async def provision(self, hosts: HostMesh, seen: Seen) -> None:
        """Copies the working directory, unless the hosts see it."""
        await copy_code(self.arguments, hosts, seen)

    def _imported(self, cluster: Cluster) -> str:
        folder = self.config.out / "imported" / str(self.sources.time_ns)
        return os.path.abspath(folder) if cluster.shared_out else ""

    def prepare(self, cluster: Cluster) -> Prepared:
        """Checks that the hosts can import the modules of `--preload`."""
        config, preload = self.config, [*PRELOAD, *self.preload]
        check = HostCheck(cluster, config, preload, "gpu-error" in config.fault, may_fail=bool(self.preload))
        with contextlib.closing(check):
            check.finish()
        script = Script(
            self.arguments,
            preload,
            config.replicas + config.spares,
            math.ceil(config.replicas / (len(cluster.hosts) // config.hosts_per_replica)),
            os.getcwd(),
            self.sources,
            self._imported(cluster),
        )
        return Prepared(script, {"script": self.arguments})
