"""For runs that go back to snapshots. The benchmark uses these too."""

import collections
import os
import signal
from pathlib import Path

from viceroy.storage.checkpoint_files import read_model

STEADY_RATE = "[schedule]\ndecay = 'none'\nwarmup_steps = 20"  # So that --steps changes nothing else.
FOUR_HOSTS = ["--replicas", 1, "--procs-per-replica", 4, "--hosts-per-replica", 4]
MIXED = "kill,exception,segfault,host,oom,exit,corrupt,kill,comm-abort,freeze"


def snapshot_files(holder):
    """The memory files that a holder's process has open, and that are not empty."""
    files = [link for link in Path(f"/proc/{holder}/fd").iterdir() if "viceroy-snapshot" in os.readlink(link)]
    return [file for file in files if file.stat().st_size]


def history(run):
    """The steps that the run has committed and not gone back from."""
    steps = []
    for event in run.events:
        if event["event"] == "restored":
            del steps[event["step"] :]
        elif event["event"] == "commit":
            steps.append(event["step"])
    return steps


def through_mixed_faults(train, count, patience):
    """One replica of four ranks on four hosts, and then the same steps with no fault.

    Returns whether the weights have the same bits, and the run with the faults.
    """
    sizes = ["--exact", "--global-batch", 4, "--micro-batch", 4, "--seq-len", 32]
    faults = ["--fault", MIXED, "--fault-every", 0.3]
    run = train(*FOUR_HOSTS, *sizes, *faults, "--steps", 10**6, toml=STEADY_RATE, patience=patience)
    for _ in range(count + 1):
        run.wait_for("fault_injected")
    run.process.send_signal(signal.SIGINT)
    run.finish(130)
    last = run.all("checkpoint")[-1]
    assert history(run) == list(range(1, last["step"] + 1))
    one_host = ["--replicas", 1, "--procs-per-replica", 4, "--snapshots", "off"]
    calm = train(*one_host, *sizes, "--steps", last["step"], toml=STEADY_RATE, out="calm", patience=patience)
    calm.finish()
    weights, expected = read_model(last["path"]), calm.weights()
    return all(weights[name].equal(tensor) for name, tensor in expected.items()), run


def tiers(run):
    return collections.Counter(event["tier"] for event in run.all("restored"))
