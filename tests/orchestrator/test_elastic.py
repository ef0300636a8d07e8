"""Replicas that come and go on purpose."""

import os
import signal

import pytest
from runs import check_against_plain_loop, check_ledger, command, kill


def test_scaling_spares_and_sigterm_lose_no_work(train):
    run = train("--steps", 10**6, "--replicas", 2, "--spares", 1, "--min-replicas", 2, "--global-batch", 8)

    def members(count):
        return run.wait_for("commit", lambda event: len(event["replicas"]) == count)["replicas"]

    spare = run.wait_for("standby")["replica"]
    victim = members(2)[0]
    kill(run.pid("trainer", replica=victim))
    run.wait_for("commit", lambda event: spare in event["replicas"])
    assert run.wait_for("standby")["replica"] == victim

    assert command("scale", run.out, 4).returncode == 0
    members(4)
    assert "cannot exceed" in command("scale", run.out, 1).stderr
    assert command("scale", run.out, 3).returncode == 0
    run.wait_for("left")
    leaver = members(3)[0]
    os.kill(run.pid("trainer", replica=leaver), signal.SIGTERM)
    assert run.wait_for("left")["replica"] == leaver
    rest = members(3)
    assert leaver not in rest

    for replica in rest:
        os.kill(run.pid("trainer", replica=replica), signal.SIGTERM)
    run.finish(130)
    assert len(run.all("failure")) == 1
    steps = [commit["step"] for commit in run.all("commit")]
    assert steps == list(range(1, run.all("checkpoint")[-1]["step"] + 1))
    check_against_plain_loop(run, 30)
    assert "No run" in command("scale", run.out, 2).stderr


@pytest.mark.heavy
def test_streaming_diloco_in_eight_bits_survives_faults(train):
    toml = "[diloco]\nfragments = 3\ndelay = 1\nblend = 0.5\nquantise = true"
    run = train("--steps", 100, "--sync", "diloco", "--sync-every", 6, "--replicas", 3, "--global-batch", 6,
                "--min-replicas", 2, toml=toml)  # fmt: skip
    for offset in range(3):  # A replica joins at each place in the fragments' cycle.
        run.wait_for(
            "commit", lambda event, at=offset: len(event["replicas"]) == 3 and event["round"] % 3 == at
        )
        kill(run.pid("trainer", replica=offset))
        run.wait_for("rejoined")
    run.finish()
    check_ledger(run)
    assert len(run.all("healed")) == 3
    assert run.all("evaluated")[0]["loss"] < run.all("commit")[0]["loss"] - 1
