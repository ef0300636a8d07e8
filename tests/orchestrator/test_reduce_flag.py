"""`viceroy train --reduce`, through faults and heals."""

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
    run = train(*flags, "--steps", 10**6, "--fault", "kill,freeze", "--fault-every", 1)
    run.wait_for("suspended", lambda event: event["kind"] == "silent")
    for _ in range(2):
        run.wait_for("rejoined")
    healed = run.all("healed")[-1]
    run.wait_for("commit", lambda event: event["step"] > healed["step"] + 3)
    run.process.send_signal(signal.SIGINT)
    run.finish(130)
    assert all("SIGKILL" in failure["cause"] for failure in run.all("failure")), run.output
    assert not [event for event in run.all("suspended") if event["kind"] in ("corrupt", "nan")]
    check_against_plain_loop(run, 60, 1e-4 if device == "cpu" else 1e-3)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--reduce", "nccl", "--device", "cpu"], "needs a GPU"),
        (["--reduce", "gloo", "--workers", "tcp://127.0.0.1:1", "--credentials", "keys"], "--bulk plain"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, flags, cause):
    result = command("train", "--out", tmp_path / "run", *flags)
    assert result.returncode == 2
    assert cause in result.stderr
