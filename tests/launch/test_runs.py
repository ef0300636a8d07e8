"""Training runs that belong to no terminal, and what a launcher would submit."""

import contextlib
import json
import os
import shlex
import signal
import types

import pytest
from cluster import AWKWARD, FOR_EVER, calm_digest, until
from runs import all_end, command, kill, parent_of

from viceroy.cli import main
from viceroy.job import job_load
from viceroy.orchestrator import process_groups
from viceroy.orchestrator.manager_state import ManagerState
from viceroy.runlog.events import Commit
from viceroy.runlog.summary import last_event
from viceroy.storage.checkpoint_store import published

pytestmark = pytest.mark.slow


def test_a_successor_adopts_the_trainers_of_a_killed_manager(start, tmp_path):
    run = start("--detach", "--replicas", 2, "--steps", 20_000)  # It would outlive a test run that is killed.
    try:
        run.wait_for_replicas(2)
        trainers = [run.pid("trainer", replica=replica) for replica in range(2)]
        kill(run.pid("controller"))
        assert run.wait_for("manager_replaced")["term"] == 1
        run.wait_for("adopted")
        run.wait_for_replicas(2)
        assert trainers == [run.pid("trainer", replica=replica) for replica in range(2)]
        assert not run.all("failure")

        kill(run.pid("controller"))
        kill(trainers[0])  # While nobody is there to be told.
        assert run.wait_for("manager_replaced")["term"] == 2
        assert run.wait_for("rejoined")["replica"] == 0
        kill(run.pid("replica", replica=1))  # One that was adopted.
        assert run.wait_for("rejoined")["replica"] == 1
        assert command("status", run.out).stdout.startswith("Running\nstep ")

        ((worker, _),) = job_load(run.out / "job/state.pkl")._started.values()
        with all_end([worker.pid, run.pid("controller"), run.pid("trainer", replica=0)]):
            assert command("stop", run.out).stdout.startswith("Stopped. The newest checkpoint")
    finally:
        command("stop", run.out)
    run.finish(130)
    run.check_each_step_was_made_once()
    steps = run.all("checkpoint")[-1]["step"] + 2
    rest = start("--detach", "--resume", "--steps", steps, earlier=run)
    rest.finish()
    assert set(rest.all("run_finished")[0]["digests"].values()) == {calm_digest(tmp_path, steps)}
    assert command("status", run.out).stdout.startswith(f"Finished\nstep {steps}\ngoodput ")


@contextlib.contextmanager
def no_manager(run):
    """Kills the controller, and holds back its successor."""
    controller = run.pid("controller")
    watchdog = parent_of(controller)
    os.kill(watchdog, signal.SIGSTOP)
    try:
        with all_end([controller]):
            kill(controller)
        yield
    finally:
        os.kill(watchdog, signal.SIGCONT)


def wait_for_checkpoints(run):
    """Two more, with no help from the log."""
    for _ in range(2):
        before = published(run.out / "checkpoints")[-1:]
        until(lambda before=before: published(run.out / "checkpoints")[-1:] != before)
    return int(published(run.out / "checkpoints")[-1].name[5:])


@pytest.mark.heavy
def test_training_goes_on_with_no_manager_and_the_log_misses_nothing(start):
    run = start("--detach", "--replicas", 2, "--steps", 20_000, "--checkpoint-every", 20)
    try:
        run.wait_for_replicas(2)
        victim, lighthouse = run.pid("trainer", replica=0), run.pid("lighthouse")
        with no_manager(run):
            logged = last_event(run.out, Commit).step
            wait_for_checkpoints(run)
            kill(victim)
            saved = wait_for_checkpoints(run)
            assert saved > last_event(run.out, Commit).step == logged
        replaced = run.wait_for("manager_replaced")
        assert run.wait_for("failure")["time"] < replaced["time"]
        assert run.wait_for("rejoined")["replica"] == 0
        assert run.pid("lighthouse") == lighthouse
        assert not run.all("lighthouse_failed")
        if saved not in [event["step"] for event in run.all("checkpoint")]:  # The log may still be behind.
            run.wait_for("checkpoint", lambda event: event["step"] == saved)

        with no_manager(run), all_end([lighthouse]):  # Now the members know what the log does not.
            wait_for_checkpoints(run)
            kill(lighthouse)
        assert run.wait_for("rebuilt")["replicas"]
        run.wait_for_replicas(2)
    finally:
        command("stop", run.out)
    run.finish(130)
    assert saved in [event["step"] for event in run.all("checkpoint")]
    assert len(run.all("failure")) == 1
    run.check_each_step_was_made_once()


def test_a_lighthouse_that_is_left_behind_ends_when_its_run_is_given_up(start):
    run = start("--detach", "--replicas", 1, "--steps", 20_000)
    try:
        run.wait_for("commit")
        with no_manager(run), all_end([run.pid("lighthouse")]):
            ManagerState.revoke(run.out)
    finally:
        command("stop", run.out)


def test_sigterm_to_every_process_still_leaves_a_checkpoint(start):
    run = start("--replicas", 2, *FOR_EVER)
    run.wait_for_replicas(2)
    for pid in [*run.descendants(), run.process.pid]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    run.finish(130)
    assert run.all("checkpoint")[-1]["step"] == run.all("commit")[-1]["step"]


def test_a_script_that_joins_no_job_is_told_so(start, tmp_path):
    (tmp_path / "idle.py").touch()
    run = start("--replicas", 2, script=["idle.py"])
    run.finish()
    assert run.output.count("made no ft.Job") == 1


def test_dry_runs_keep_text_as_text_and_start_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "where.toml").write_text(
        f"launcher = 'slurm'\nreplicas = 6\ngpus-per-node = 4\n"
        f"procs-per-replica = 2\npython = {json.dumps(AWKWARD)}"
    )
    (tmp_path / "script.py").touch()
    for arguments in (["train"], ["run", "script.py"]):
        assert (
            main(
                [
                    arguments[0],
                    "--config",
                    "where.toml",
                    "--dry-run",
                    "--slurm-option",
                    "qos=low",
                    *arguments[1:],
                ]
            )
            == 0
        )
        lines = capsys.readouterr().out.splitlines()
        assert {"#SBATCH --nodes=3", "#SBATCH --gpus-per-node=4", "#SBATCH --qos=low"} <= set(lines)
        assert AWKWARD in shlex.split(lines[-1])
    assert main(["train", "--launcher", "ssh", "--hosts", "a,b", "--python", AWKWARD, "--dry-run"]) == 0
    assert [shlex.split(shlex.split(line)[-1])[1] for line in capsys.readouterr().out.splitlines()] == [
        AWKWARD
    ] * 2
    assert (
        main(
            [
                "train",
                "--launcher",
                "kubernetes",
                "--image",
                "i",
                "--gpus-per-node",
                "8",
                "--gpu-type",
                "amd",
                "--dry-run",
            ]
        )
        == 0
    )
    (pod,) = json.loads(capsys.readouterr().out)["items"][1]["spec"]["template"]["spec"]["containers"]
    assert (pod["image"], pod["resources"]) == ("i", {"limits": {"amd.com/gpu": "2"}})
    assert sorted(os.listdir()) == ["script.py", "where.toml"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--partition p", "--partition is for --launcher slurm"),
        ("--launcher ssh", "needs --hosts"),
        ("--launcher kubernetes", "needs --image or --pod-template"),
        ("--launcher kubernetes --pod-template none.yaml", "none.yaml"),
        ("--launcher skypilot --gpus-per-node 8", "needs --gpu-type"),
        ("--launcher slurm --wrapper '", "not a command"),
        ("--launcher slurm --procs-per-replica 2 --hosts-per-replica 2 --nodes 1", "needs that many hosts"),
        ("--launcher slurm --data missing.txt", "missing.txt"),
    ],
)
def test_mistakes_are_found_before_anything_is_allocated(tmp_path, monkeypatch, capsys, flags, cause):
    monkeypatch.chdir(tmp_path)
    assert main(["train", *flags.split()]) == 2
    assert cause in capsys.readouterr().err
    assert not os.listdir()


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_a_rank_stays_on_the_cores_near_its_gpu(tmp_path, monkeypatch):
    before = os.sched_getaffinity(0)
    card = types.SimpleNamespace(pci_domain_id=0, pci_bus_id=0xC1, pci_device_id=0)
    monkeypatch.setattr(process_groups.torch.cuda, "get_device_properties", lambda gpu: card)
    monkeypatch.setattr(process_groups, "_PCI", tmp_path)
    (tmp_path / "0000:c1:00.0").mkdir()
    try:
        for near, expected in [("90000-90007", before), (f"{max(before)},90000\n", {max(before)})]:
            (tmp_path / "0000:c1:00.0/local_cpulist").write_text(near)
            process_groups.stay_near(0)
            assert os.sched_getaffinity(0) == expected
    finally:
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), before)
