"""`viceroy train` and `viceroy run --replicas`, in the controller: checks the input, then hands over."""

import contextlib
import importlib.util
import math
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

from viceroy import actor, inspection
from viceroy._base.text import printable
from viceroy._base.usage import UsageError
from viceroy.actor import ActorError, SupervisionError, this_proc
from viceroy.config import configure
from viceroy.job._trait import say
from viceroy.launch import hosts, standby
from viceroy.launch.provider import HostProvider
from viceroy.orchestrator import liveness
from viceroy.orchestrator.manager import OrchestrationManager
from viceroy.orchestrator.manager_state import ManagerState
from viceroy.orchestrator.trainer import Workload
from viceroy.runlog import events
from viceroy.script.sources import Sources
from viceroy.script.workload import Script
from viceroy.settings.run import RunConfig
from viceroy.train import export, identity, resuming
from viceroy.train import workload as llama
from viceroy.train.config import Config
from viceroy.train.data import prepare
from viceroy.train.peaks import peak_flops

_STOP_SECONDS = 10.0


@dataclass(frozen=True)
class Program:
    """What is to be run: the user's script, or else the Llama that `config`, a Config, describes."""

    config: RunConfig
    script: list[str] | None = None
    preload: tuple[str, ...] = ()
    sources: Sources | None = None  # With a script.
    directory: str = field(default_factory=os.getcwd)


def check(config: RunConfig) -> None:
    if not config.workers and importlib.util.find_spec("torch") is None:
        raise UsageError("Training needs PyTorch: pip install torch.")
    resuming.check_checkpoint(config) if config.resume else resuming.check_free(config)


def run_once(
    program: Program,
    provider: HostProvider | None,
    again: bool = False,
    saved_state: ManagerState | None = None,
) -> int:
    """Returns the exit status. Raises UsageError before any trainer starts or the log is written to.

    `again` adds to the log that is there, and with a `will`, takes over from the manager that left it.
    """
    config, again = program.config, again or program.config.resume
    if again and not saved_state:
        config = resuming.going_on(config)
    actor.unhandled_fault_hook = lambda failure: None  # Whatever matters here also fails a call.
    # The lighthouse judges frozen trainers. This later limit is for the supervisors.
    configure(get_proc_state_max_idle=f"{max(60, round(2 * config.silence_timeout))}s")
    cluster = (
        hosts.allocate(config, provider, saved_state.workers if saved_state else None)
        if provider
        else hosts.connect(config, not saved_state)
    )
    if saved_state:
        cluster.shared_out, cluster.shared_checkpoints = (
            saved_state.shared_out,
            saved_state.shared_checkpoints,
        )
        cluster.network = saved_state.network
        return _orchestrate(config, saved_state.workload, cluster, {}, True, saved_state)
    if config.detach and config.workers:
        standby.start(cluster.hosts, config)
    groups = len(cluster.hosts) // config.hosts_per_replica
    if isinstance(config, Config):
        workload, inputs, report = _llama(config, cluster, groups)
        devices = min(cluster.gpus * len(cluster.hosts), config.replicas * config.procs_per_replica)
        about = {"gpus": cluster.gpus, "peak_flops": devices * peak_flops(cluster.gpu_name) or None}
        return _orchestrate(config, workload, cluster, about | inputs, again, report=report)
    assert program.script
    assert program.sources
    preload = [*llama.PRELOAD, *program.preload]
    with contextlib.closing(hosts.HostCheck(cluster, config, preload, "gpu-error" in config.fault)) as survey:
        survey.finish()
    script = Script(
        program.script,
        preload,
        config.replicas + config.spares,
        math.ceil(config.replicas / groups),
        os.getcwd(),
        program.sources,
        os.path.abspath(config.out / "imported" / str(program.sources.time_ns)) if cluster.shared_out else "",
    )
    return _orchestrate(config, script, cluster, {"script": program.script}, again)


def _llama(
    config: Config, cluster: hosts.Cluster, groups: int
) -> tuple[llama.Llama, events.Event, list[str]]:
    """And what it trains from, as fields of `run_started` and as lines to print."""
    preload = llama.PRELOAD + ["viceroy.train.warm_compiler"] * config.compile
    with contextlib.closing(hosts.HostCheck(cluster, config, preload, config.device != "cpu")) as survey:
        report: list[str] = []
        corpus = prepare(config, report.append)
        inputs = identity.of_data(config, corpus)
        if config.pretrained and not config.resume:
            inputs["model_digest"] = identity.of_model(config.model, config)
        survey.finish()
    if config.device == "gpu" and not cluster.gpus:
        raise UsageError("--device gpu needs a GPU, and this build of PyTorch sees none.")
    if config.reduce == "nccl" and not cluster.gpus:
        raise UsageError("--reduce nccl needs a GPU.")
    start = resuming.check_same_job(config, inputs) if config.resume else {}
    if "model_digest" in start:
        inputs["model_digest"] = start["model_digest"]
    plan = export.plan(config, corpus, start)
    if config.pretrained and "model_settings" not in plan:
        report.append(f"{config.model} is not at hand, so its generation settings are lost; give --model")
    data = inputs["data"], inputs["data_digests"]
    workload = llama.Llama(config, corpus, data, cluster.gpus, groups, cluster.shared_out, preload, plan)
    return workload, inputs | plan, report


def _orchestrate(
    config: RunConfig,
    workload: Workload,
    cluster: hosts.Cluster,
    about: events.Event,
    again: bool,
    saved_state: ManagerState | None = None,
    report: Sequence[str] = (),
) -> int:
    with events.claim(config.out, again):
        for line in report:  # Only now, so that a refusal is one sentence alone.
            say(printable(line))
        inspection.serve(config.out)
        if not saved_state:
            ManagerState.revoke(config.out)
            about = about | {"directory": os.getcwd()}
            if config.resume and isinstance(config, Config):
                resuming.tell_changes(config)
            resuming.describe_run(config, about)
        term = resuming.next_term(config.out) if again and not saved_state else 0
        controller = this_proc().spawn("presence", liveness.Liveness)
        manager = this_proc().spawn(
            "manager", OrchestrationManager, config, workload, cluster, term, about, saved_state, controller
        )
        ending = manager.run.call_one()
        try:
            for _ in range(2):
                with contextlib.suppress(KeyboardInterrupt):
                    return int(ending.get())
                manager.interrupt.broadcast()
            ending.exception(_STOP_SECONDS)
            return 130
        except (SupervisionError, ActorError) as error:  # It has lost its host.
            cause = str(
                error.failure.cause if isinstance(error, SupervisionError) and error.failure else error
            )
            with contextlib.suppress(OSError), contextlib.closing(events.EventLog(config.out)) as log:
                log.append({"event": "run_failed", "cause": cause})
            print("viceroy: the run failed:", cause, file=sys.stderr)
            return 1
