"""The backstop: checkpoints, rollbacks and `--resume`."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from runs import DEVICES, all_end, command, kill
from safetensors.torch import load_file

from viceroy import ft
from viceroy.storage import checkpoint_store
from viceroy.storage.checkpoint_files import read_model

SMALL = ["--exact", "--global-batch", 8, "--steps", 60]


def names(run):
    return sorted(path.name for path in (run.out / "checkpoints").glob("step-*"))


@pytest.mark.parametrize("device", DEVICES)
def test_losing_every_replica_a_torn_file_and_a_stop_cost_only_time(train, device):
    flags = [*SMALL, "--device", device]
    calm = train(*flags, "--replicas", 1, out="calm")
    calm.finish()

    run = train(
        *flags, "--replicas", 2, "--checkpoint-every", 5, "--keep-checkpoints", 2, "--snapshots", "off"
    )
    run.wait_for("checkpoint")
    run.wait_for("checkpoint")
    pids = [run.pid("trainer", replica=replica) for replica in range(2)]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    os.kill(lighthouse := run.pid("lighthouse"), signal.SIGSTOP)  # It must not publish meanwhile.
    *_, whole, torn = names(run)
    os.truncate(max((run.out / "checkpoints" / torn).glob("*.distcp")), 100)
    for pid in [lighthouse, *pids]:
        kill(pid)
    assert (
        "has changed" in run.wait_for("checkpoint_failed", lambda event: "whole" in event["cause"])["cause"]
    )
    restored = run.wait_for("restored")
    assert restored["path"].endswith(whole)
    assert run.wait_for("commit")["step"] == restored["step"] + 1

    run.wait_for("commit", lambda event: event["step"] > 20)
    with all_end(run.descendants()):
        run.process.send_signal(signal.SIGTERM)
        run.finish(130)
    assert "going on from the checkpoint" in run.output
    stopped = run.all("run_interrupted")[0]["step"]
    assert names(run)[-1] == f"step-{stopped:09d}"
    assert whole in names(run)  # No check has passed since, so a bad chip's doubt would reach back to it.
    assert len(names(run)) <= 4

    with (run.out / "events.jsonl").open("a") as log:
        log.write('{"time": 1, "event": "commit", "st')  # As after a power cut.
    for change, cause in [(["--seed", 1], "cannot change seed"), (["--steps", 3], "higher --steps")]:
        refused = train("--resume", *change)
        refused.finish(2)
        assert cause in refused.output
    resumed = train("--resume", "--replicas", 3, "--device", device, earlier=run)
    resumed.finish()
    assert resumed.all("commit")[0]["step"] == stopped + 1
    assert resumed.all("commit")[0]["epoch"] > run.all("commit")[-1]["epoch"]
    torch.testing.assert_close(resumed.weights(), calm.weights(), atol=0, rtol=0)

    assert command("export", run.out, run.out / "last.safetensors").returncode == 0
    torch.testing.assert_close(load_file(run.out / "last.safetensors"), calm.weights(), atol=0, rtol=0)
    assert "exists already" in command("export", run.out, run.out / "last.safetensors").stderr


@pytest.mark.heavy
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sync", ["step", "diloco"])
def test_resuming_with_other_ranks_keeps_the_whole_state(train, sync, device):
    flags = ["--sync", sync, "--sync-every", 2, "--global-batch", 6, "--micro-batch", 6, "--replicas", 1]
    flags += ["--checkpoint-every", 4, "--device", device]
    toml = "[schedule]\ndecay = 'none'\nwarmup_steps = 10"
    calm = train(*flags, "--steps", 12, out="calm", toml=toml)
    run = train(*flags, "--steps", 4, "--procs-per-replica", 2, toml=toml)
    run.finish()
    for steps, ranks in [(8, 3), (12, 1)]:
        run = train(
            "--resume", "--steps", steps, "--procs-per-replica", ranks, "--device", device, earlier=run
        )
        run.finish()
    calm.finish()
    assert run.all("commit")[-1]["ledger"] == [[0, 72]]
    torch.testing.assert_close(run.weights(), calm.weights(), atol=1e-4, rtol=0)


FULL_DISK = """
mount -t tmpfs -o size=7m none "$1/disk" && shift && "$@"
status=$?; cp -r disk kept; exit $status
"""


def test_a_full_disk_costs_only_that_checkpoint(train, tmp_path):
    unshare = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"], check=False).returncode != 0:
        pytest.skip("cannot make a mount namespace here")
    (tmp_path / "disk").mkdir()  # It has room for one checkpoint and the model.
    flags = ["--replicas", 2, "--steps", 40, "--global-batch", 4, "--checkpoint-every", 10]
    run = train(*flags, out="disk/run", before=[*unshare, "sh", "-c", FULL_DISK, "sh", tmp_path])
    assert run.process.wait(180) == 0, run.output
    run.out = tmp_path / "kept/run"
    run.finish()
    assert len(run.all("commit")) == 40
    assert "No space left" in run.all("checkpoint_failed")[0]["cause"]
    (low,) = run.all("low_storage")
    assert low["free"] < 7 << 20 < low["needed"]
    assert names(run) == ["step-000000010"]
    assert read_model(run.out / "checkpoints/step-000000010")


def test_a_run_that_was_stored_in_the_first_formats_resumes(train, tmp_path):
    stored = Path(__file__).parents[1] / "train/stored"
    shutil.copytree(stored / "run", tmp_path / "run")
    shutil.copy(stored / "text.txt", tmp_path)
    run = train("--resume", "--steps", 4, "--data", "text.txt")
    run.finish()
    expected = json.loads((stored / "losses.json").read_text())
    assert [commit["loss"] for commit in run.all("commit")[2:]] == pytest.approx(expected, abs=1e-4)


def test_an_abandoned_historys_checkpoint_never_takes_the_place_of_the_live_ones(tmp_path):
    store = checkpoint_store.CheckpointStore(tmp_path, keep=2)

    def publish(step, epoch):
        draft = store.drafts / f"{step}-{epoch}"
        checkpoint_store.finalize(
            draft, {"step": step, "epoch": epoch, "chain": f"{step}.{epoch}", "loss": 1.0}, {}
        )
        if (outcome := store.publish(step, draft.name, "")["event"]) == "checkpoint":
            store.prune(step)
        return outcome

    def kept():
        return [checkpoint_store.verify(path)["chain"] for path in checkpoint_store.published(tmp_path)]

    assert [publish(20, 1), publish(30, 1), publish(20, 7)] == ["checkpoint"] * 3
    assert kept() == ["20.7"]
    assert [publish(20, 2), publish(40, 2), publish(10, 1)] == ["checkpoint_failed"] * 2 + ["checkpoint"]
    assert kept() == ["10.1", "20.7"]
    assert len(list(tmp_path.glob("abandoned-*"))) == 2
    assert [publish(31, 7), publish(30, 7)] == ["checkpoint"] * 2  # The earlier one took longer to write.
    assert kept() == ["30.7", "31.7"]

    ft.Lighthouse("another", 1, checkpoints=tmp_path)
    assert (publish(40, 1), kept()) == ("checkpoint", ["40.1"])
    assert len(list(tmp_path.glob("earlier-*"))) == 2
