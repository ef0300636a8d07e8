"""Training between hosts whose links are slow, distant or broken, with default settings."""

import collections
import json
import os
import signal
import textwrap

import pytest
from cluster import Training
from runs import check_against_plain_loop, kill

heavy = pytest.mark.heavy
FOR_EVER = ["--steps", 10**6]
# Its steps are short, and its gradient of 2 MB takes a sixth of a second at 100 Mbit/s.
WIDE = "seq_len = 16\nmicro_batch = 1\nglobal_batch = 4\n[shape]\ndim = 128\nlayers = 1\nhidden_dim = 1024\n"
LIGHT = "seq_len = 16\nmicro_batch = 1\nglobal_batch = 6\n[shape]\ndim = 64\nlayers = 1\nhidden_dim = 128\n"


def stop(run):
    run.process.send_signal(signal.SIGINT)
    run.finish(130)
    steps = [commit["step"] for commit in run.all("commit")]
    assert steps == sorted(set(steps))


def kill_replica(run, cluster, replica):
    kill(cluster.pid_outside(replica, run.pid("trainer", replica=replica)))


def test_the_others_wait_for_a_heal_that_cannot_keep_up_and_all_views_say_so(train, cluster):
    run = train(*cluster.flags(2, megabits=20), "--replicas", 2, *FOR_EVER, toml=WIDE, before=cluster.inside)
    run.wait_for_all_replicas()
    kill_replica(run, cluster, 1)
    assert run.wait_for("heal_wait")["replica"] == 1
    progress = run.wait_for("heal_progress")
    assert progress["bytes"] <= progress["total"] > 12 * run.config.shape.parameters
    healed = run.wait_for("healed")
    assert 0 < healed["waited"] <= healed["seconds"]
    assert healed["bytes"] < 1.3 * progress["total"]
    run.wait_for("rejoined")
    stop(run)
    assert "waiting for replica 1 to heal: it c" in run.output
    assert len(run.all("failure")) == 1
    check_against_plain_loop(run, 30)


@heavy
@pytest.mark.parametrize(
    ("link", "flags"),
    [
        ({"delay_ms": 50}, ["--sync", "diloco", "--sync-every", 20]),
        ({"delay_ms": 50}, []),
        ({"megabits": 100, "delay_ms": 20}, ["--procs-per-replica", 2, "--micro-batch", 2]),
        ({"megabits": 100}, ["--reduce", "gloo", "--bulk", "plain"]),
    ],
)
def test_a_killed_replica_gets_back_in(train, cluster, link, flags):
    run = train(
        *cluster.flags(2, **link), "--replicas", 2, *FOR_EVER, *flags, toml=WIDE, before=cluster.inside
    )
    for replica in (1, 0):
        run.wait_for_all_replicas()
        kill_replica(run, cluster, replica)
        assert run.wait_for("rejoined")["replica"] == replica
    stop(run)
    assert len(run.all("failure")) == 2
    assert not run.all("suspended")


@heavy
def test_a_spare_that_cannot_keep_up_rests_and_heals_when_it_is_needed(train, cluster):
    flags = [*cluster.flags(3, megabits=100), "--replicas", 2, "--spares", 1, *FOR_EVER]
    run = train(*flags, toml=WIDE.replace("1024", "8192"), before=cluster.inside)
    spare = run.wait_for("standby", lambda event: not event["current"])["replica"]
    member = run.wait_for("commit")["replicas"][0]
    os.kill(cluster.pid_outside(member, run.pid("trainer", replica=member)), signal.SIGTERM)
    run.wait_for("commit", lambda event: spare in event["replicas"])
    stop(run)
    assert not run.all("failure")


CUTS = {
    "dropped packets": "drop",
    "resets": "meta l4proto tcp reject with tcp reset",
    "large packets": "meta length gt 1000 drop",
    "one direction": "tcp flags syn / syn,ack drop",
}


@pytest.mark.parametrize(
    ("cut", "flags"),
    [
        ("dropped packets", []),
        *(pytest.param(cut, [], marks=heavy) for cut in ("resets", "large packets", "one direction")),
        pytest.param("large packets", ["--reduce", "gloo", "--bulk", "plain"], marks=heavy),
        pytest.param("dropped packets", ["--sync", "diloco", "--sync-every", 5], marks=heavy),
    ],
)
def test_one_end_of_a_broken_path_is_left_out_until_it_works_again(train, cluster, cut, flags):
    run = train(*cluster.flags(3), "--replicas", 3, *FOR_EVER, *flags, toml=LIGHT, before=cluster.inside)
    run.wait_for_all_replicas()
    cluster.filter(0, f"ip saddr 10.0.0.2 {CUTS[cut]}")
    if cut == "one direction":  # Only new connections are refused, so a new process must make one.
        kill_replica(run, cluster, 1)
    assert sorted(run.wait_for("path_broken")["replicas"]) == [0, 1]
    first = run.wait_for("commit")
    assert first["replicas"] == [0, 2]
    # Several probes fail meanwhile, and none may cost an attempt.
    last = run.wait_for("commit", lambda event: event["time"] > first["time"] + 5)
    assert (last["epoch"], last["attempt"] - first["attempt"]) == (
        first["epoch"],
        last["round"] - first["round"],
    )
    cluster.filter(0)
    assert run.wait_for("path_mended")["replicas"] == [0, 1]
    run.wait_for_all_replicas()
    stop(run)
    assert len(run.all("failure")) == (cut == "one direction")
    assert len(run.all("path_broken")) == 1
    if "diloco" not in flags:
        check_against_plain_loop(run, 30)


# Each trainer notes the commits that it applies, whichever lighthouse has made them.
NOTES_COMMITS = """
import os, sys, time, torch
from viceroy import ft

model = torch.nn.Linear(4, 1)
torch.nn.init.zeros_(model.weight), torch.nn.init.zeros_(model.bias)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
job = ft.Job(model, optimizer, steps=10**6, global_batch=6, micro_batch=1)
with open(f"{sys.argv[1]}/applied-{job.seat.replica}-{job.seat.incarnation}", "a", buffering=1) as notes:
    for step in job.steps():
        for batch in step:
            time.sleep(0.01)
            batch.backward((model(torch.ones(4)) - batch.number % 3).square().sum())
        optimizer.step()
        print(job.commit["step"], job.commit["chain"], file=notes)
"""


@heavy
@pytest.mark.parametrize(("hosts", "replicas"), [(2, 2), (2, 4), (3, 3)])
def test_a_lighthouse_that_is_cut_off_with_some_replicas_commits_no_more(
    cluster, tmp_path_factory, hosts, replicas
):
    folder = tmp_path_factory.mktemp("seen-by-all")
    (folder / "script.py").write_text(textwrap.dedent(NOTES_COMMITS))
    flags = [*cluster.flags(hosts), "--replicas", replicas, "--detach", "--checkpoint-every", 10]
    run = Training(folder, *flags, script=[folder / "script.py", folder], before=cluster.inside)
    try:
        run.wait_for("commit", lambda event: len(event["replicas"]) == replicas and event["step"] > 20)
        cluster.ip("link set port1 down")
        run.wait_for("lighthouse_failed")
        step = run.wait_for("rebuilt")["step"]
        run.wait_for("checkpoint", lambda event: event["step"] > step + 30)
        cluster.ip("link set port1 up")
        run.wait_for_replicas(replicas)
    finally:
        (run.out / "stop").touch()
        run.finish(130)
    run.check_each_step_was_made_once()
    logged = {commit["step"]: commit["chain"] for commit in run.all("commit")}
    applied = collections.defaultdict(set)
    for path in folder.glob("applied-*"):
        for line in path.read_text().splitlines():
            applied[int(line.split()[0])].add(line.split()[1])
    # The old one may have told only its own side of the commit that it made as the link failed.
    assert {each for each, chains in applied.items() if chains != {logged[each]}} <= {step + 1}
    for manifest in run.out.glob("checkpoints/step-*/manifest.json"):
        commit = json.loads(manifest.read_text())["commit"]
        assert commit["chain"] == logged[commit["step"]]
