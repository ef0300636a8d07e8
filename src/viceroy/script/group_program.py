"""`viceroy run --nproc-per-node`, in the controller."""

import contextlib
import os
import signal
from dataclasses import dataclass, field

from viceroy.ft.group import GAVE_UP
from viceroy.launch import rendezvous
from viceroy.launch.hosts import HostCheck
from viceroy.launch.program import Prepared
from viceroy.orchestrator.cluster import Cluster
from viceroy.orchestrator.workload import GroupRules
from viceroy.runlog import events
from viceroy.runlog.reader import all_of
from viceroy.script.group import PRELOAD, GroupScript
from viceroy.script.program import ScriptProgram
from viceroy.settings.torchrun import TorchrunConfig


@dataclass(frozen=True)
class GroupProgram(ScriptProgram):
    """A script with torchrun's flags. `plain_restarts` are those that it gets if it cannot be restored."""

    torchrun: TorchrunConfig
    plain_restarts: int
    arguments_of_nodes: dict[int, list[str]] = field(default_factory=dict)

    @property
    def stop_signals(self) -> list[int]:
        """Those of `--signals-to-handle`."""
        return [signal.Signals[name] for name in self.torchrun.signals_to_handle]

    def prepare(self, cluster: Cluster) -> Prepared:
        """Checks that the hosts can import the modules of `--preload`."""
        config, preload = self.config, [*PRELOAD, *self.preload]
        check = HostCheck(cluster, config, preload, "gpu-error" in config.fault, may_fail=bool(self.preload))
        with contextlib.closing(check):
            check.finish()
        cluster.provider = cluster.provider or rendezvous.Head.current
        earlier = all_of(config.out, events.Remembered) if config.resume else []
        script = GroupScript(
            self.arguments,
            preload,
            1,
            1,
            os.getcwd(),
            self.sources,
            self._imported(cluster),
            config=config,
            torchrun=self.torchrun,
            rules=GroupRules(
                self.plain_restarts,
                self.torchrun.shutdown_timeout,
                {each.key: each.value for each in earlier if GAVE_UP not in each.key},  # It may be mended.
            ),
            arguments_of_nodes=self.arguments_of_nodes,
        )
        return Prepared(script, {"script": self.arguments, "torchrun": True})
