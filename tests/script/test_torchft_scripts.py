"""A TorchFT script whose imports were changed, through a kill, under `viceroy run` and under torchrun."""

import signal
import sys
from pathlib import Path

import pytest
import torch
import torchft_script as script
from launches import results_in, under_torchrun
from runs import needs_gpu


def check_alike(results, count):
    assert len(results) == count
    for result in results:
        assert result["counters"] == results[0]["counters"]
        assert result["counters"]["step"] == script.SYNCS
        torch.testing.assert_close(result["weights"], results[0]["weights"], atol=0, rtol=0)


def data_parallel(shards):
    model = script.make()
    optimizer = script.optimizer_for(model)
    numbers = torch.randperm(1000, generator=torch.Generator().manual_seed(3)).tolist()
    for step in range(script.SYNCS):
        optimizer.zero_grad()
        for number in numbers[step * shards : (step + 1) * shards]:
            (script.loss_of(model, number) / shards).backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize(
    ("kind", "ranks", "reduce", "options"),
    [
        ("ddp", 1, "viceroy", []),
        ("fsdp", 2, "gloo", []),
        pytest.param("fsdp", 2, "viceroy", ["sync", "init_sync"], marks=pytest.mark.heavy),
        pytest.param("ddp", 1, "viceroy", ["gpu"], marks=needs_gpu),
        pytest.param("ddp", 1, "nccl", ["gpu"], marks=needs_gpu),
        pytest.param("fsdp", 2, "viceroy", ["gpu"], marks=needs_gpu),
    ],
)
def test_a_killed_replica_is_restarted_and_no_step_is_lost(train, tmp_path, kind, ranks, reduce, options):
    flags = ["--replicas", 2, "--procs-per-replica", ranks, "--reduce", reduce]
    run = train(*flags, script=[script.__file__, kind, tmp_path, "die", *options])
    run.finish()
    assert [failure["replica"] for failure in run.all("failure")] == [1]
    assert run.all("rejoined")
    results = results_in(tmp_path)
    check_alike(results, 2 * ranks)
    torch.testing.assert_close(results[0]["weights"], data_parallel(2 * ranks), atol=1e-4, rtol=0)
    for first, second in zip(results[:ranks], results[ranks:], strict=True):
        assert first["losses"][-3:] == second["losses"][-3:]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        pytest.param("local_sgd", [], marks=pytest.mark.heavy),
        ("diloco", []),
        pytest.param("diloco", ["gpu"], marks=needs_gpu),
    ],
)
def test_a_replica_that_syncs_now_and_then_heals_too(train, tmp_path, kind, options):
    run = train("--replicas", 2, script=[script.__file__, kind, tmp_path, "die", *options])
    run.finish()
    assert len(run.all("failure")) == 1
    check_alike(results_in(tmp_path), 2)


@pytest.mark.heavy
def test_torchrun_restarts_a_replica_of_two_ranks_at_a_lighthouse_server(tmp_path):
    results = under_torchrun(sys.executable, script.__file__, "ddp", tmp_path, "die", ranks=2)
    assert (tmp_path / "died").exists()
    for rank in range(2):  # As in TorchFT, its DistributedDataParallel joins only ranks of one number.
        check_alike(results[rank::2], 2)


@pytest.mark.heavy
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("quorum", "ranks", "reduce"),
    [("async", 1, "viceroy"), ("sync", 1, "gloo"), ("async", 2, "gloo"), ("sync", 2, "viceroy")],
)
def test_faults_at_random_times_leave_one_history(train, tmp_path, monkeypatch, quorum, ranks, reduce):
    monkeypatch.setenv("PYTHONPATH", str(Path(script.__file__).parent), prepend=":")
    flags = ["--replicas", 3, "--procs-per-replica", ranks, "--reduce", reduce, "--max-restarts", 50]
    flags += ["--fault", "kill,exception,kill,freeze,kill,lighthouse,hang", "--fault-every", 0.5]
    endless = Path(__file__).with_name("torchft_endless.py")
    run = train(*flags, "--step-timeout", 15, script=[endless, tmp_path, quorum], patience=800)
    for _ in range(30):
        run.wait_for("fault_injected")
    run.wait_for("rejoined")
    run.process.send_signal(signal.SIGINT)
    run.finish(130)
    causes = "SIGKILL", "InjectedFault", "put out of the job", "is out of the job"
    assert [f for f in run.all("failure") if not any(cause in f["cause"] for cause in causes)] == []
    states = {}
    for log in tmp_path.glob("*.log"):
        for rank, step, *state in map(str.split, log.read_text().splitlines()):
            assert states.setdefault((rank, int(step)), state) == state
    discarded = sum(commit["skipped"] for commit in run.all("commit"))
    assert discarded
    assert max(step for _, step in states) + 1 == run.all("commit")[-1]["step"] > 30
    print(len(run.all("commit")), "tries,", discarded, "discarded,", len(run.all("healed")), "heals")
