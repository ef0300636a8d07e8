"""The words in which a run is shown, on a terminal or not."""

import os
import statistics

from viceroy._base.text import printable
from viceroy.runlog.events import Event, log_path
from viceroy.runlog.status import Status
from viceroy.train.config import Config


def heading(config: Config) -> str:
    procs = f" of {config.procs_per_replica} procs" if config.procs_per_replica > 1 else ""
    sync = f", DiLoCo every {_count(config.sync_every, 'step')}" if config.sync == "diloco" else ""
    return (
        f"Training {config.model} ({config.shape.parameters:,} parameters)"
        f" on {_count(config.replicas, 'replica')}{procs}{sync}, into {_path(config.out)}"
    )


def progress(status: Status) -> str:
    parts = [f"step {status.step}/{status.config.steps}"]
    if status.loss is not None:
        parts.append(f"loss {status.loss:.4f}")
    if status.waiting:
        parts.append(news(status.waiting) or "")
    elif rates := status.rates():
        parts += [f"{rates[0]:,.0f} tokens/s", f"{_duration(rates[1])} left"]
    return "  ".join(parts)


def news(event: Event) -> str | None:
    """One line about a fault, its cure, a checkpoint or an evaluation; None for any other event."""
    who = f"replica {event.get('replica')}"
    match event["event"]:
        case "fault_injected":
            return f"{'lighthouse' if event['replica'] is None else who}: injecting a fault, {event['kind']}"
        case "suspended":
            return f"{who} left out: {event['cause']}"
        case "straggler" if event["slowdown"] > 1:
            return f"{who} is {event['slowdown']:.1f} times as slow as its peers, and gets less work"
        case "straggler":
            return f"{who} keeps pace again"
        case "route":
            return _route(event)
        case "left":
            return f"{who} has left"
        case "moved":
            return f"{who} moves to {printable(str(event['to']))}: {event['cause']}"
        case "host_set_aside":
            return f"host {printable(event['host'])} is set aside, with {who}: {event['cause']}"
        case "host_requested":
            return f"asking for a host in place of {printable(event['host'])}"
        case "host_replaced":
            names = f"{printable(event['by'])} takes the place of {printable(event['host'])}"
            return f"host {names}, after {_duration(event['seconds'])}"
        case "host_refused":
            return f"no host in place of {printable(event['host'])}: {_last_line(event['cause'])}"
        case "warned":
            return "the scheduler is about to take nodes back"
        case "manager_replaced":
            return f"the manager died after step {event['step']}, and another has taken over"
        case "scaled":
            return f"scaling to {_count(event['replicas'], 'replica')}"
        case "commit" if event.get("skipped") and not event.get("tokens"):
            return f"step {event['step'] + 1} discarded by all replicas"
        case "commit" if event.get("skipped"):
            return f"step {event['step']} skipped: its samples give no finite gradient"
        case "lighthouse_failed":
            return f"the lighthouse failed: {_last_line(event['cause'])}"
        case "rebuilt":
            members = _count(len(event["replicas"]), "replica")
            return f"the lighthouse was rebuilt at step {event['step']}, from {members}"
        case "checkpoint":
            return f"checkpoint of step {event['step']} is in {_path(event['path'])}"
        case "checkpoint_failed":
            return f"no checkpoint of step {event['step']}: {_last_line(event['cause'])}"
        case "low_storage":
            room = f"{event['free'] / 1e6:,.1f} MB free, and checkpoints need {event['needed'] / 1e6:,.1f} MB"
            return f"{_path(event['path'])} has {room}; make room, or give a --checkpoint-dir"
        case "log_failed":
            return f"the events are kept until the log can be written: {_last_line(event['cause'])}"
        case "model_failed":
            cause = _last_line(event["cause"])
            return f"cannot save the final model, and will try for {_duration(event['seconds'])}: {cause}"
        case "evaluated" if "sample" not in event:  # The last one is in the summary.
            return f"held-out loss at step {event['step']}: {_loss(event['loss'])}"
        case "evaluation_failed":
            return f"no evaluation of step {event['step']}: {_last_line(event['cause'])}"
        case "restored" if event.get("tier") == "replica":
            holders = ", ".join(map(str, event["replicas"]))
            return f"going back to step {event['step']}, the newest that a replica still holds ({holders})"
        case "restored":
            return f"going on from the checkpoint of step {event['step']}"
        case "settings_changed":
            pairs = event["settings"].items()
            changes = ", ".join(f"{name} {new} (it was {old})" for name, (old, new) in pairs)
            return printable(f"{who + ' ' if 'replica' in event else 'the run '}goes on with {changes}")
        case "settings_kept":
            pairs = event["settings"].items()
            kept = ", ".join(f"{name} {old}, not the script's {new}" for name, (old, new) in pairs)
            return printable(f"{who} keeps the checkpoint's {kept}; to change that, set it inside the loop")
        case "stopping":
            return "stopping at the next commit, with a checkpoint; Ctrl-C stops at once, without it"
        case "failure":
            rank = "" if event.get("rank") is None else f" (rank {event['rank']})"
            return f"{who}{rank} failed: {_last_line(event['cause'])}"
        case "heal_wait":
            return f"waiting for {who} to heal: {event['cause']}"
        case "standby" if event.get("cause"):
            return f"{who} stands by without the state, and heals when it is needed: {event['cause']}"
        case "path_broken":
            reader, owner = event["replicas"]
            return f"replica {reader} cannot reach replica {owner}: {_last_line(event['cause'])}"
        case "fast_path_off":
            trial = f"failed its trial on {event['host']}: {event['cause']}"
            return printable(f"{who} goes without {event['path']}, which {trial}")
        case "path_mended":
            return "replicas {} and {} reach each other again".format(*event["replicas"])
        case "set_aside":
            return printable(
                f"{who} is set aside: {event.get('device')} on {event.get('host')} computes wrongly"
            )
        case "in_doubt":
            first, last, back = event["first"], event["last"], event.get("checkpoint")
            steps = f"step {first} is" if first == last else f"steps {first} to {last} are"
            stays = "checkpoint" in event and (back is None or back >= first)
            return f"{steps} in doubt{', and no checkpoint is older' * stays}: {_last_line(event['cause'])}"
        case "wrong_sum":
            return f"{_last_line(event['cause'])}, so the step is computed again"
        case "unchecked":
            return "no two computations of a micro-batch agree, so gradients are no longer checked that way"
        case "mismatch":
            return f"step {event['step']} cannot commit: {_last_line(event['cause'])}"
        case "fenced":
            return f"waiting after step {event['step']}: the lighthouse could not reach the controller"
        case "healed":
            donors = event["donors"]
            peers = _count(donors if isinstance(donors, int) else len(donors), "peer")
            took = _duration(event["seconds"])
            waited = (
                f", of which the others waited {_duration(event['waited'])}" if event.get("waited") else ""
            )
            return f"{who} healed: {event['bytes'] / 1e6:,.1f} MB from {peers} in {took}{waited}"
        case "rejoined":
            return f"{who} rejoined at step {event['step']}, {_duration(event['seconds'])} after it failed"
        case "retired":
            return f"{who} retired: {_last_line(event['cause'])}"
        case "waiting":
            have = event["replicas"]
            return (
                f"waiting for replicas: {have if isinstance(have, int) else len(have)} of {event['needed']}"
            )
    return None


_ROUTES = {
    "nccl": "NCCL or RCCL (not encrypted)",
    "gloo": "Gloo (not encrypted)",
    "tls": "TCP (encrypted with TLS)",
    "tcp": "TCP (not encrypted)",
    "verbs": "RDMA (not encrypted)",
    "verbs-staged": "RDMA by way of host memory (not encrypted)",
    "gpu-ipc": "GPU IPC (within a host)",
    "shared": "shared memory (within a host)",
    "shared-staged": "shared memory (within a host)",
}


def _route(event: Event) -> str:
    gradients, heals = (
        " and ".join(dict.fromkeys(_ROUTES.get(path, path) for path in event[kind]))
        for kind in ("gradients", "heals")
    )
    if gradients == heals:
        return f"gradients and heals travel by {heals}"
    return f"gradients travel by {gradients}, and heals by {heals}"


def heal_progress(event: Event) -> str:
    return f"{event['bytes'] / 1e6:,.1f} of {event['total'] / 1e6:,.1f} MB"


def donors(healed: Event) -> str:
    return f"replica{'s' * (len(healed['donors']) > 1)} {', '.join(map(str, healed['donors']))}"


def summary(status: Status) -> list[str]:
    ending = status.ending or {"event": None}
    verb = {"run_finished": "Finished", "run_failed": "Failed after"}.get(ending["event"], "Stopped after")
    rows = {"Faults": str(status.faults), "Steps lost": str(status.steps_lost)}
    if times := status.recoveries:
        median, worst = _duration(statistics.median(times)), _duration(max(times))
        rows["Recovery"] = f"median {median}, worst {worst}, over {_count(len(times), 'restart')}"
    if mfu := status.mfu():
        rows["MFU"] = f"{mfu:.1%}"
    if retired := [str(replica) for replica, state in status.states.items() if state == "retired"]:
        rows["Retired"] = f"replica {', '.join(retired)}"
    if status.evaluated:
        rows["Held-out loss"] = _loss(status.evaluated["loss"])
    if digests := ending.get("digests"):
        first, *others = {printable(str(digest)) for digest in digests.values()}
        replicas = _count(len(digests), "replica")
        rows["Weights"] = f"DIFFER among {replicas}" if others else f"one digest on {replicas} ({first[:16]})"
    if ending.get("model"):
        rows["Model"] = _path(ending["model"])
    elif status.checkpoint:
        rows["Checkpoint"] = f"{_path(status.checkpoint)}; go on with --resume"
    rows["Events"] = _path(log_path(status.config.out))

    lines = [f"{verb} {status.step} of {_count(status.config.steps, 'step')} in {_duration(status.seconds)}."]
    lines += [f"  {name:<15}{value}" for name, value in rows.items()]
    if status.evaluated:
        prompt, sample = status.evaluated["prompt"], status.evaluated["sample"]
        lines.append(f"Sample, continuing {prompt!r}:")
        lines += [f"  | {line}" for line in safe_lines(prompt + sample)]
    return lines


def safe_lines(text: str) -> list[str]:
    return [printable(line.expandtabs(4)) for line in text.rstrip().split("\n")]


def _last_line(cause: str) -> str:
    """Of a traceback, the exception. The whole of it is in the events."""
    return safe_lines(cause)[-1][:300]


def _loss(loss: float | None) -> str:
    return "not a number" if loss is None else f"{loss:.4f}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _duration(seconds: float) -> str:
    if 0 < seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 59.5:
        return f"{seconds:.1f} s" if seconds < 9.95 else f"{seconds:.0f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def _path(path: str | os.PathLike[str]) -> str:
    return printable(os.fspath(path).removeprefix(os.path.join(os.getcwd(), "")))
