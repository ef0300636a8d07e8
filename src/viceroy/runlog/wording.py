"""The words in which a run is shown, on a terminal or not."""

import os

from viceroy._base.text import printable
from viceroy.runlog import events
from viceroy.runlog.status import Status


def progress(status: Status) -> str:
    """One line on how far a run has come, and at what pace."""
    parts = [f"step {status.step}/{status.steps}" if status.steps else f"step {status.step}"]
    if status.steps and status.loss is not None:
        parts.append(f"loss {status.loss:.4f}")
    if status.waiting:
        parts.append(news(status.waiting) or "")
    elif rates := status.rates():
        parts += [f"{rates[0]:,.0f} tokens/s", f"{duration(rates[1])} left"]
    return "  ".join(parts)


def news(event: events.Event) -> str | None:
    """One line about a fault, its cure, a checkpoint or an evaluation. None for any other event."""
    who = f"replica {events.replica_of(event)}"
    match event:
        case events.Commit(skipped=False):
            return None
        case events.Commit(tokens=0):
            return f"step {event.step + 1} discarded by all replicas"
        case events.Commit():
            return f"step {event.step} skipped: its samples give no finite gradient"
        case events.FaultInjected():
            return f"{'lighthouse' if event.replica is None else who}: injecting a fault, {event.kind}"
        case events.Failure():
            rank = "" if event.rank is None else f" (rank {event.rank})"
            return f"{who}{rank} failed: {_last_line(event.cause)}"
        case events.Restarted():
            return f"{who} restarts: {_last_line(event.cause)}"
        case events.Suspended():
            return f"{who} left out: {event.cause}"
        case events.Straggler() if event.slowdown > 1:
            return f"{who} is {event.slowdown:.1f} times as slow as its peers, and gets less work"
        case events.Straggler():
            return f"{who} keeps pace again"
        case events.HealWait():
            return f"waiting for {who} to heal: {event.cause}"
        case events.Healed():
            waited = f", of which the others waited {duration(event.waited)}" if event.waited else ""
            source = f"{event.bytes / 1e6:,.1f} MB from {count(len(event.donors), 'peer')}"
            return f"{who} healed: {source} in {duration(event.seconds)}{waited}"
        case events.Rejoined():
            return f"{who} rejoined at step {event.step}, {duration(event.seconds)} after it failed"
        case events.Standby() if event.cause:
            return f"{who} stands by without the state, and heals when it is needed: {event.cause}"
        case events.Route():
            return _route(event)
        case events.Left():
            return f"{who} has left"
        case events.Retired():
            return f"{who} retired: {_last_line(event.cause or 'no cause is known')}"
        case events.PathBroken(replicas=(reader, owner)):
            return f"replica {reader} cannot reach replica {owner}: {_last_line(event.cause)}"
        case events.PathMended(replicas=(one, other)):
            return f"replicas {one} and {other} reach each other again"
        case events.FastPathOff():
            trial = f"failed its trial on {event.host}: {event.cause}"
            return printable(f"{who} goes without {event.path}, which {trial}")
        case events.SetAside():
            return printable(f"{who} is set aside: {event.device} on {event.host} computes wrongly")
        case events.InDoubt(first=first, last=last):
            steps = f"step {first} is" if first == last else f"steps {first} to {last} are"
            dead_end = ", and no checkpoint is older" * event.no_older_checkpoint
            return f"{steps} in doubt{dead_end}: {_last_line(event.cause)}"
        case events.WrongSum():
            return f"{_last_line(event.cause)}, so the step is computed again"
        case events.Unchecked():
            return "no two computations of a micro-batch agree, so gradients are no longer checked that way"
        case events.Mismatch():
            return f"step {event.step} cannot commit: {_last_line(event.cause)}"
        case events.Moved():
            return f"{who} moves to {printable(event.to)}: {event.cause}"
        case events.HostSetAside():
            return f"host {printable(event.host)} is set aside, with {who}: {event.cause}"
        case events.HostRequested():
            return f"asking for a host in place of {printable(event.host)}"
        case events.HostReplaced():
            names = f"{printable(event.by)} takes the place of {printable(event.host)}"
            return f"host {names}, after {duration(event.seconds)}"
        case events.HostRefused():
            return f"no host in place of {printable(event.host)}: {_last_line(event.cause)}"
        case events.Warned():
            return "the scheduler is about to take nodes back"
        case events.Scaled():
            return f"scaling to {count(event.replicas, 'replica')}"
        case events.Waiting():
            return f"waiting for replicas: {event.replicas} of {event.needed}"
        case events.Stopping():
            return "stopping at the next commit, with a checkpoint; Ctrl-C stops at once, without it"
        case events.ManagerReplaced():
            return f"the manager died after step {event.step}, and another has taken over"
        case events.LighthouseFailed():
            return f"the lighthouse failed: {_last_line(event.cause)}"
        case events.Rebuilt():
            members = count(len(event.replicas), "replica")
            return f"the lighthouse was rebuilt at step {event.step}, from {members}"
        case events.Fenced():
            return f"waiting after step {event.step}: the lighthouse could not reach the controller"
        case events.Restored(tier="replica"):
            holders = ", ".join(map(str, event.replicas))
            return f"going back to step {event.step}, the newest that a replica still holds ({holders})"
        case events.Restored():
            cause = f" ({_last_line(event.cause)})" if event.cause else ""
            return f"going on from {restore_point(event)}{cause}"
        case events.CaughtUp():
            return f"caught up at step {event.step}, after {duration(event.seconds)} with no new step"
        case events.SnapshotRebuilt():
            cost = f"{event.bytes / 1e6:,.1f} MB read in {duration(event.seconds)}"
            return f"{who} (rank {event.rank}) rebuilt its snapshot from parity: {cost}"
        case events.Protected():
            source = "memory" if event.memory else "the last checkpoint"
            state = " and ".join(filter(None, [", ".join(event.state[:-1]), *event.state[-1:]]))
            return printable(f"{event.loop} is protected: after a fault, {state} come back from {source}")
        case events.Unprotected():
            return printable(
                f"the script is not protected, and restarts only under --max-restarts. {event.cause}"
            )
        case events.SnapshotsOff():
            return f"{who} takes no snapshots, and depends on checkpoints: {_last_line(event.cause)}"
        case events.ParityOff():
            return (
                f"{who} keeps no parity, so a lost host sends it to a checkpoint: {_last_line(event.cause)}"
            )
        case events.Checkpoint():
            return f"checkpoint of step {event.step} is in {short_path(event.path)}"
        case events.CheckpointFailed():
            return f"no checkpoint of step {event.step}: {_last_line(event.cause)}"
        case events.LowStorage():
            room = f"{event.free / 1e6:,.1f} MB free, and checkpoints need {event.needed / 1e6:,.1f} MB"
            return f"{short_path(event.path)} has {room}; make room, or give a --checkpoint-dir"
        case events.LogFailed():
            return f"the events are kept until the log can be written: {_last_line(event.cause)}"
        case events.ModelFailed():
            cause = _last_line(event.cause)
            return f"cannot save the final model, and will try for {duration(event.seconds)}: {cause}"
        case events.Evaluated(sample=None):  # That of the final weights is shown with the outcome.
            return f"held-out loss at step {event.step}: {loss(event.loss)}"
        case events.EvaluationFailed():
            return f"no evaluation of step {event.step}: {_last_line(event.cause)}"
        case events.SettingsChanged():
            changes = ", ".join(f"{name} {new} (it was {old})" for name, (old, new) in event.settings.items())
            return printable(f"{'the run' if event.replica is None else who} goes on with {changes}")
        case events.SettingsKept():
            pairs = event.settings.items()
            kept = ", ".join(f"{name} {old}, not the script's {new}" for name, (old, new) in pairs)
            return printable(f"{who} keeps the checkpoint's {kept}; to change that, set it inside the loop")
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


def _route(event: events.Route) -> str:
    gradients, heals = (
        " and ".join(dict.fromkeys(_ROUTES.get(path, path) for path in paths))
        for paths in (event.gradients, event.heals)
    )
    if gradients == heals:
        return f"gradients and heals travel by {heals}"
    return f"gradients travel by {gradients}, and heals by {heals}"


def restore_point(event: events.Restored) -> str:
    """Such as "the snapshot of step 41 in memory, with 1 step to repeat"."""
    sources = {
        "replica": "a replica's state of step {}",
        "start": "the start of its training",
        "memory": "the snapshot of step {} in memory",
        "parity": "the snapshot of step {}, rebuilt from parity",
    }
    source = sources.get(event.tier, "the checkpoint of step {}").format(event.step)
    return f"{source}, with {count(event.repeated, 'step')} to repeat" if event.repeated else source


def heal_progress(event: events.HealProgress) -> str:
    """Such as "1.0 of 4.0 MB"."""
    return f"{event.bytes / 1e6:,.1f} of {event.total / 1e6:,.1f} MB"


def donors(healed: events.Healed) -> str:
    """Such as "replicas 0, 1"."""
    return f"replica{'s' * (len(healed.donors) > 1)} {', '.join(map(str, healed.donors))}"


def safe_lines(text: str) -> list[str]:
    """The text's lines, with nothing in them that could steer a terminal."""
    return [printable(line.expandtabs(4)) for line in text.rstrip().split("\n")]


def _last_line(cause: str) -> str:
    """Of a traceback, the exception. The whole of it is in the log."""
    return safe_lines(cause)[-1][:300]


def loss(value: float | None) -> str:
    """A loss from the log, where None stands for one that is not finite."""
    return "not a number" if value is None else f"{value:.4f}"


def count(number: int, noun: str) -> str:
    """Such as "1 step" or "2 steps"."""
    return f"{number} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    """Such as "250 ms" or "2 h 5 min"."""
    if 0 < seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 59.5:
        return f"{seconds:.1f} s" if seconds < 9.95 else f"{seconds:.0f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def short_path(path: str | os.PathLike[str]) -> str:
    """Relative to the working directory, if it lies in that."""
    return printable(os.fspath(path).removeprefix(os.path.join(os.getcwd(), "")))
