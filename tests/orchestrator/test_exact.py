"""`--exact`: the same bits, whatever happens."""

import collections
import re
import signal

import pytest
import torch
from runs import DEVICES, check_against_plain_loop, check_ledger

from viceroy.storage.checkpoint_files import read_model

KINDS = (
    "kill,segfault,exit,exception,freeze,hang,slow,comm-abort,nan,oom,corrupt,flip-sum,partition,lighthouse"
)
# What each fault must be found as.
SYMPTOMS = {
    "kill": "SIGKILL",
    "segfault": "SIGSEGV",
    "exit": "exit code 3",
    "exception": "InjectedFault",
    "freeze": "it was silent",
    "hang": "held up a step|it was silent",
    "comm-abort": "gloo|pair closure|NCCL|process group",
    "nan": "is not finite",
    "oom": "allocate|out of memory",
    "gpu-error": "device-side assert|CUBLAS_STATUS",
    "corrupt": "its state",
    "flip-sum": "gave a wrong sum",
    "flip-gradient": "differs from two other|not finite",
    "bad-chip": "its second such fault",
    "host": "its supervisor failed",
    "partition": "it was silent",
    "lighthouse": "SIGKILL",
}
STEADY_RATE = "[schedule]\ndecay = 'none'\nwarmup_steps = 20"  # So that --steps changes nothing else.


# The second of these costs a replica, and takes the run back to a checkpoint.
WRONG_ARITHMETIC = ["flip-gradient", "bad-chip"]


def check_faults_change_no_bit(train, kinds, count, every, *flags, patience):
    """The run goes on until it has had its faults. One replica alone must then reach the same weights."""
    flags = ["--exact", "--procs-per-replica", 2, *flags]
    run = train(*flags, "--steps", 10**6, "--fault", kinds, "--fault-every", every, "--step-timeout", 10,
                toml=STEADY_RATE, patience=patience)  # fmt: skip
    for _ in range(count + 1):
        run.wait_for("fault_injected")
    if "bad-chip" in kinds and not run.all("restored"):
        run.wait_for("restored")
    run.wait_for("commit")
    run.process.send_signal(signal.SIGINT)
    run.finish(130)

    causes = [
        e["cause"]
        for kind in ("failure", "suspended", "lighthouse_failed", "wrong_sum", "set_aside")
        for e in run.all(kind)
    ]
    injected = collections.Counter(event["kind"] for event in run.all("fault_injected"))
    for kind in injected.keys() - {"slow"}:
        assert any(re.search(SYMPTOMS[kind], cause) for cause in causes), (kind, causes)
    assert any(event["slowdown"] > 1 for event in run.all("straggler"))
    checkpoint = run.all("checkpoint")[-1]
    assert len(run.all("restored")) == injected["bad-chip"]
    if not injected["bad-chip"]:
        assert [commit["step"] for commit in run.all("commit")] == list(range(1, checkpoint["step"] + 1))

    calm = train(
        *flags,
        "--steps",
        checkpoint["step"],
        "--replicas",
        1,
        out="calm",
        toml=STEADY_RATE,
        patience=patience,
    )
    calm.finish()
    torch.testing.assert_close(read_model(run.out / checkpoint["path"]), calm.weights(), atol=0, rtol=0)
    minutes = (checkpoint["time"] - run.all("commit")[0]["time"]) / 60
    print(f"{injected.total()} faults in {minutes:.0f} minutes")
    print(f"Through {dict(injected)} to step {checkpoint['step']}:", calm.all("run_finished")[0]["digests"])


@pytest.mark.timeout(900)
@pytest.mark.parametrize("device", DEVICES)
def test_one_fault_of_each_kind_changes_no_bit(train, device):
    kinds = KINDS if device == "cpu" else KINDS + ",gpu-error"
    flags = ["--device", device, "--replicas", 3, "--global-batch", 8, "--seq-len", 32]
    check_faults_change_no_bit(train, kinds, kinds.count(",") + 1, 1, *flags, patience=600)


@pytest.mark.heavy
@pytest.mark.timeout(7200)
def test_three_hundred_faults_on_four_hosts_change_no_bit(train, monkeypatch):
    monkeypatch.setenv("VICEROY_TRANSPORT", "tcp")
    check_faults_change_no_bit(train, KINDS + ",host", 22 * 14, 1, "--global-batch", 8, patience=3600)


@pytest.mark.heavy
@pytest.mark.timeout(900)
def test_wrong_arithmetic_between_kills_changes_no_bit(train, monkeypatch):
    monkeypatch.setenv("VICEROY_TRANSPORT", "tcp")
    kinds = ["slow", "flip-sum", "kill", "corrupt", "kill", *WRONG_ARITHMETIC]
    flags = ["--global-batch", 8, "--keep-checkpoints", 100]
    check_faults_change_no_bit(train, ",".join(kinds), len(kinds), 1, *flags, patience=600)


@pytest.mark.heavy
def test_replicas_and_transport_change_no_bit_and_the_losses_are_the_usual_ones(train, monkeypatch):
    runs = [train("--exact", "--steps", 12, "--replicas", count, out=str(count)) for count in (1, 5)]
    monkeypatch.setenv("VICEROY_TRANSPORT", "tcp")
    runs.append(train("--exact", "--steps", 12, "--replicas", 2, out="tcp"))
    for run in runs:
        run.finish()
        check_ledger(run)
    assert len({digest for run in runs for digest in run.all("run_finished")[0]["digests"].values()}) == 1
    check_against_plain_loop(runs[1], 12)
