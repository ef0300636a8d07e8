"""`viceroy train --reduce`, through faults and heals."""

import os
import signal

import pytest
from runs import check_against_plain_loop, command, needs_gpu


@pytest.mark.parametrize(
    ("reduce", "device", "ranks"),
    [
        ("gloo", "cpu", 1),
        pytest.param("nccl", "gpu", 1, marks=needs_gpu),
        pytest.param("nccl", "gpu", 2, marks=needs_gpu),
    ],
)
def test_kills_and_freezes_change_nothing(train, reduce, device, ranks):
    flags = ["--reduce", reduce, "--device", device, "--replicas", 3, "--procs-per-replica", ranks]
    run = train(*flags, "--steps", 10**6)
    run.wait_for("route", lambda event: event["gradients"] == [reduce])
    for replica, number, back in [(1, signal.SIGKILL, "rejoined"), (2, signal.SIGSTOP, "suspended")]:
        os.kill(pid := run.pid("trainer", replica=replica, rank=0), number)
        run.wait_for(back)
        run.wait_for("route", lambda event: event["gradients"] == [reduce])
    os.kill(pid, signal.SIGCONT)
    healed = run.wait_for("healed")
    run.wait_for("commit", lambda event: event["step"] > healed["step"] + 3)
    run.process.send_signal(signal.SIGINT)
    run.finish(130)
    assert f"(not encrypted), and heals by {'GPU IPC' if device == 'gpu' else 'shared memory'}" in run.output
    assert all("SIGKILL" in failure["cause"] for failure in run.all("failure")), run.output
    assert not [event for event in run.all("suspended") if event["kind"] in ("corrupt", "nan")]
    check_against_plain_loop(run, 60, 1e-4 if device == "cpu" else 1e-3)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--reduce", "nccl", "--device", "cpu"], "needs a GPU"),
        (["--reduce", "gloo", "--workers", "tcp://127.0.0.1:1", "--credentials", "keys"], "--bulk plain"),
        (
            ["--bulk", "tls", "--workers", "tcp://127.0.0.1:1", "--credentials", "trust_all_connections"],
            "keys",
        ),
        (
            ["--bulk", "tls", "--launcher", "slurm", "--procs-per-replica", 2, "--hosts-per-replica", 2],
            "honoured",
        ),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, flags, cause):
    result = command("train", "--out", tmp_path / "run", *flags)
    assert result.returncode == 2
    assert cause in result.stderr
