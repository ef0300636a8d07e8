"""`viceroy train` and `viceroy run --replicas`, in the controller: checks the input, then hands over."""

import contextlib
import importlib.util
import math
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

from viceroy import actor, inspection
from viceroy.actor import ActorError, SupervisionError, this_proc
from viceroy.config import configure
from viceroy.job._trait import say
from viceroy.train import events, export, hosts, identity, llama, presence, resuming, standby
from viceroy.train.config import Config
from viceroy.train.data import prepare
from viceroy.train.fleet import Fleet
from viceroy.train.limits import UsageError
from viceroy.train.manager import OrchestrationManager
from viceroy.train.peaks import peak_flops
from viceroy.train.script import Script
from viceroy.train.sources import Sources
from viceroy.train.succession import Will
from viceroy.train.supply import Supply
from viceroy.train.text import printable
from viceroy.train.trainer import Workload

_STOP_SECONDS = 10.0


@dataclass(frozen=True)
class Program:
    """What is to be run: the user's script, or else the Llama that `fleet`, a Config, describes."""

    fleet: Fleet
    script: list[str] | None = None
    preload: tuple[str, ...] = ()
    sources: Sources | None = None  # With a script.
    directory: str = field(default_factory=os.getcwd)


def check(fleet: Fleet) -> None:
    if not fleet.workers and importlib.util.find_spec("torch") is None:
        raise UsageError("Training needs PyTorch: pip install torch.")
    resuming.check_checkpoint(fleet) if fleet.resume else resuming.check_free(fleet)


def conduct(program: Program, supply: Supply | None, again: bool = False, will: Will | None = None) -> int:
    """Returns the exit status. Raises UsageError before any trainer starts or the log is written to.

    `again` adds to the log that is there, and with a `will`, takes over from the manager that left it.
    """
    fleet, again = program.fleet, again or program.fleet.resume
    if again and not will:
        fleet = resuming.going_on(fleet)
    actor.unhandled_fault_hook = lambda failure: None  # Whatever matters here also fails a call.
    # The lighthouse judges frozen trainers. This later limit is for the supervisors.
    configure(get_proc_state_max_idle=f"{max(60, round(2 * fleet.silence_timeout))}s")
    cluster = (
        hosts.allocate(fleet, supply, will.workers if will else None)
        if supply
        else hosts.connect(fleet, not will)
    )
    if will:
        cluster.shared_out, cluster.shared_checkpoints = will.shared_out, will.shared_checkpoints
        cluster.network = will.network
        return _orchestrate(fleet, will.workload, cluster, {}, True, will)
    if fleet.detach and fleet.workers:
        standby.start(cluster.hosts, fleet)
    groups = len(cluster.hosts) // fleet.hosts_per_replica
    if isinstance(fleet, Config):
        workload, inputs, report = _llama(fleet, cluster, groups)
        devices = min(cluster.gpus * len(cluster.hosts), fleet.replicas * fleet.procs_per_replica)
        about = {"gpus": cluster.gpus, "peak_flops": devices * peak_flops(cluster.gpu_name) or None}
        return _orchestrate(fleet, workload, cluster, about | inputs, again, report=report)
    assert program.script
    assert program.sources
    preload = [*llama.PRELOAD, *program.preload]
    with contextlib.closing(hosts.Survey(cluster, fleet, preload, "gpu-error" in fleet.fault)) as survey:
        survey.finish()
    script = Script(
        program.script,
        preload,
        fleet.replicas + fleet.spares,
        math.ceil(fleet.replicas / groups),
        os.getcwd(),
        program.sources,
        os.path.abspath(fleet.out / "imported" / str(program.sources.time_ns)) if cluster.shared_out else "",
    )
    return _orchestrate(fleet, script, cluster, {"script": program.script}, again)


def _llama(
    config: Config, cluster: hosts.Cluster, groups: int
) -> tuple[llama.Llama, events.Event, list[str]]:
    """And what it trains from, as fields of `run_started` and as lines to print."""
    preload = llama.PRELOAD + ["viceroy.train.warm_compiler"] * config.compile
    with contextlib.closing(hosts.Survey(cluster, config, preload, config.device != "cpu")) as survey:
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
    fleet: Fleet,
    workload: Workload,
    cluster: hosts.Cluster,
    about: events.Event,
    again: bool,
    will: Will | None = None,
    report: Sequence[str] = (),
) -> int:
    with events.claim(fleet.out, again):
        for line in report:  # Only now, so that a refusal is one sentence alone.
            say(printable(line))
        inspection.serve(fleet.out)
        if not will:
            Will.revoke(fleet.out)
            about = about | {"directory": os.getcwd()}
            if fleet.resume and isinstance(fleet, Config):
                resuming.tell_changes(fleet)
            resuming.describe_run(fleet, about)
        term = resuming.next_term(fleet.out) if again and not will else 0
        controller = this_proc().spawn("presence", presence.Presence)
        manager = this_proc().spawn(
            "manager", OrchestrationManager, fleet, workload, cluster, term, about, will, controller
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
            with contextlib.suppress(OSError), contextlib.closing(events.EventLog(fleet.out)) as log:
                log.append({"event": "run_failed", "cause": cause})
            print("viceroy: the run failed:", cause, file=sys.stderr)
            return 1
