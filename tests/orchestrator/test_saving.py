"""With default settings, no single event loses a run's work."""

import json
import os
import resource
import signal
import textwrap

import pytest
from runs import all_end, check_against_plain_loop, kill

from viceroy.storage import checkpoint_store

heavy = pytest.mark.heavy
FOR_EVER = ["--replicas", 2, "--steps", 10**6]
LIGHT = "seq_len = 16\nmicro_batch = 1\nglobal_batch = 4\n[shape]\ndim = 32\nlayers = 1\nhidden_dim = 64\n"


def saved_step(run):
    return checkpoint_store.verify(checkpoint_store.published(run.out / "checkpoints")[-1])["step"]


def under_way(train, *flags, **options):
    run = train(*FOR_EVER, *flags, toml=LIGHT, **options)
    run.wait_for("checkpoint")
    run.wait_for("commit", lambda event: event["step"] > 20 and len(event["replicas"]) == 2)
    return run


def steps_of(run):
    return [commit["step"] for commit in run.all("commit")]


def test_a_closed_terminal_stops_the_run_with_a_checkpoint(train):
    run = under_way(train)
    with all_end(run.descendants()):
        os.killpg(run.process.pid, signal.SIGHUP)
        run.wait_for("stopping")
        os.killpg(run.process.pid, signal.SIGHUP)  # The shell passes on its own.
        run.finish(130)
    assert saved_step(run) == steps_of(run)[-1]


def test_a_killed_controllers_run_saves_and_a_resume_waits_for_that(train):
    run = under_way(train)
    with all_end(run.descendants()):
        run.process.kill()
        run.finish(-signal.SIGKILL)
        resumed = train("--resume", toml=LIGHT)
        ended = resumed.wait_for("run_interrupted")
        assert ended["cause"] == "the controller was lost"
    assert resumed.wait_for("restored")["step"] == ended["step"]
    resumed.wait_for("commit")
    resumed.process.terminate()
    resumed.finish(130)
    assert steps_of(resumed) == list(range(1, len(steps_of(resumed)) + 1))


@heavy
def test_trainers_that_lose_the_controller_and_the_lighthouse_save_by_themselves(train):
    run = under_way(train, "--procs-per-replica", 2, "--micro-batch", 2)
    with all_end(run.descendants(), 60):
        os.kill(lighthouse := run.pid("lighthouse"), signal.SIGSTOP)
        run.process.kill()
        kill(lighthouse)
        run.finish(-signal.SIGKILL)
    assert saved_step(run) >= steps_of(run)[-1]


@heavy
def test_no_step_is_lost_in_a_long_outage_of_the_controllers_link(train, cluster, tmp_path_factory):
    out = tmp_path_factory.mktemp("seen-by-all") / "run"
    run = under_way(train, *cluster.flags(2), before=cluster.inside, out=out)
    cluster.ip("addr del 10.0.0.254/24 dev switch")
    for _ in range(2):  # The runtime gives the hosts up after 30 s.
        run.wait_for("failure")
    reached = steps_of(run)[-1]
    cluster.ip("addr add 10.0.0.254/24 dev switch")
    assert run.wait_for("restored")["step"] >= reached
    run.wait_for_all_replicas()
    run.process.terminate()
    run.finish(130)


def test_checkpoints_travel_to_a_folder_that_the_hosts_do_not_see(train, cluster):
    flags = [*cluster.flags(2), "--procs-per-replica", 2, "--micro-batch", 2]
    run = under_way(train, *flags, before=cluster.inside)
    assert run.all("checkpoint")[0]["path"] == str(run.out / "checkpoints/step-000000001")
    kill(run.pid("files"))
    run.wait_for("proc_started", lambda event: event["role"] == "files")
    with all_end(run.descendants()):
        run.process.kill()
    run.finish(-signal.SIGKILL)
    last = run.all("run_interrupted")[0]["step"]
    assert saved_step(run) == last
    resumed = train("--resume", *flags, "--steps", last + 5, before=cluster.inside)
    resumed.finish()
    assert steps_of(resumed) == list(range(1, last + 6))
    assert saved_step(resumed) == last + 5


# The first replica that is asked for the last checkpoint dies, or finds that its disk fails.
WRITERS = """
import os, sys, torch
from viceroy import ft
from viceroy.storage import checkpoint_files

def write(draft, *arguments, write=checkpoint_files.write):
    if not draft.name.endswith("periodic"):
        if sys.argv[1] == "fails":
            raise OSError(5, "Input/output error")
        if not os.path.exists("died"):
            open("died", "w").close()
            os.kill(os.getpid(), 9)
    write(draft, *arguments)

checkpoint_files.write = write
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
job = ft.Job(model, optimizer, steps=int(sys.argv[2]), global_batch=2, micro_batch=1)
for step in job.steps():
    for batch in step:
        batch.backward(model(torch.ones(4)).square().sum())
    optimizer.step()
"""


def with_writers(train, tmp_path, fault, steps):
    (tmp_path / "script.py").write_text(textwrap.dedent(WRITERS))
    return train("--replicas", 2, "--min-replicas", 2, script=["script.py", fault, steps])


@pytest.mark.parametrize("ending", ["stop", pytest.param("last step", marks=heavy)])
def test_if_the_last_writer_dies_another_writes(train, tmp_path, ending):
    run = with_writers(train, tmp_path, "dies", 10**9 if ending == "stop" else 50)
    if ending == "stop":
        run.wait_for("checkpoint")
        run.process.terminate()
    run.finish(130 * (ending == "stop"))
    assert (tmp_path / "died").exists()
    assert saved_step(run) == steps_of(run)[-1]


@heavy
def test_a_stop_that_saves_nothing_says_so_and_fails(train, tmp_path):
    run = with_writers(train, tmp_path, "fails", 10**9)
    older = run.wait_for("checkpoint")["step"]
    run.process.terminate()
    run.finish(1)
    assert "stopped without saving" in run.output
    assert "Input/output error" in run.all("run_failed")[0]["cause"]
    assert saved_step(run) >= older


@heavy
def test_a_run_that_fails_for_its_lighthouse_is_saved_first(train):
    run = under_way(train, "--max-restarts", 0)
    kill(run.pid("lighthouse"))
    run.finish(1)
    assert saved_step(run) >= steps_of(run)[-1]


def test_write_errors_on_the_log_and_the_model_cost_only_time(train, tmp_path):
    run = train("--replicas", 2, "--steps", 200, toml=LIGHT)
    run.wait_for("commit")
    (blocker := run.out / "model").touch()
    # Every write that the controller makes to a file fails with EFBIG, until a checkpoint has passed.
    limits = resource.prlimit(run.process.pid, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
    run.wait_until(lambda: (run.out / "checkpoints/step-000000200").exists())
    resource.prlimit(run.process.pid, resource.RLIMIT_FSIZE, limits)
    assert "File too large" in run.wait_for("log_failed")["cause"]
    assert run.wait_for("model_failed")["seconds"] == 600
    blocker.unlink()
    run.finish()
    assert steps_of(run) == list(range(1, 201))
    check_against_plain_loop(run, 20)
    assert run.weights()


@heavy
def test_commits_that_only_a_dead_controller_had_are_logged_by_its_successor(train):
    run = train(*FOR_EVER, "--detach", "--checkpoint-every", 100, toml=LIGHT)
    run.finish()
    try:
        run.wait_until(lambda: run.all("commit"))
        resource.prlimit(pid := run.pid("controller"), resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
        run.wait_until(
            lambda: checkpoint_store.CheckpointStore(run.out / "checkpoints", 1).has(steps_of(run)[-1] + 200)
        )
        kill(pid)
        run.wait_until(lambda: run.all("manager_replaced"))
    finally:
        (run.out / "stop").touch()
    run.wait_until(lambda: run.all("run_interrupted"))
    assert steps_of(run) == list(range(1, saved_step(run) + 1))


def test_one_command_starts_goes_on_and_does_nothing_once_it_has_finished(train):
    flags = ["--resume", "--replicas", 1, "--steps", 5]
    first = train(*flags, toml=LIGHT)
    first.finish()
    assert "starts from step 0" in first.output
    log = (first.out / "events.jsonl").read_bytes()
    again = train(*flags, toml=LIGHT)
    again.finish()
    assert "has finished" in again.output
    assert (first.out / "events.jsonl").read_bytes() == log
    assert json.loads(log.splitlines()[0])["config"]["checkpoint_every"] == "auto"


@heavy
@pytest.mark.parametrize(("victim", "every"), [("controller", "off"), ("trainers", "auto")])
def test_sigterm_just_before_the_last_step_ends_the_run(train, tmp_path, victim, every):
    script = WRITERS.replace("checkpoint_files.write = write\n", "").replace(
        "    for batch in step:\n",
        "    if step.number == 20:\n        open('gate').read()\n    for batch in step:\n",
    )
    (tmp_path / "script.py").write_text(script)
    os.mkfifo(tmp_path / "gate")
    run = train("--replicas", 1, "--checkpoint-every", every, script=["script.py", "", 20])
    with (tmp_path / "gate").open("w"):
        run.wait_for("commit", lambda event: event["step"] == 19)
        if victim == "trainers":
            os.kill(run.pid("trainer"), signal.SIGTERM)
        run.process.terminate()
        run.wait_for("stopping")
    run.finish(130)
    assert saved_step(run) == 20


def test_a_stop_after_the_script_has_closed_its_job_ends_the_run(train, tmp_path):
    script = WRITERS.replace("checkpoint_files.write = write\n", "") + "job.close()\nopen('gate').read()\n"
    (tmp_path / "script.py").write_text(script)
    os.mkfifo(tmp_path / "gate")
    run = train("--replicas", 1, script=["script.py", "", 3])
    with (tmp_path / "gate").open("w"):
        run.wait_for("checkpoint", lambda event: event["step"] == 3)
        run.process.terminate()
        run.finish(130)
