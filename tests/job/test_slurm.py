import contextlib
import signal
import sys

import pytest
from cluster import (
    AS_USER,
    AWKWARD,
    FOR_EVER,
    NODE,
    SMALL,
    calm_digest,
    needs,
    script,
    sh,
    until,
    users_processes,
    viceroy,
)
from lost_nodes import check_one_copy, check_stock_script

from viceroy.runlog.events import Checkpoint, Commit, Requeued
from viceroy.runlog.reader import Reader
from viceroy.runlog.summary import last_event

pytestmark = needs("slurm")


@pytest.fixture(autouse=True)
def _leaves_nothing(home):
    yield
    try:
        until(lambda: not sh("squeue", "--noheader").stdout and not users_processes(), 60)
    finally:
        sh("scancel", "--user=tester")
    assert not list(home.glob("**/.viceroy-*"))


def test_jobs_share_nodes_and_are_found_again(home):
    text = f"""
        def make():
            return SlurmJob({{"a": 3, "b": 1}}, sys.executable, job_name={AWKWARD!r}, exclusive=False,
                            gpus_per_node=1, setup=["export FROM=setup"],
                            wrapper=["env", {"WRAPPED=" + AWKWARD!r}], out_of_cluster=True)
        job, other = make(), make()
        state, beside = job.state(), other.state("other.pkl")
        names = [ask(hosts, "socket.gethostname()") for hosts in (state.a, state.b)]
        assert names == [["n1", "n2", "n3"], ["n4"]]
        code = "[*map(os.getenv, ['CUDA_VISIBLE_DEVICES', 'FROM', 'WRAPPED']), os.getuid(), os.getcwd()]"
        for gpu, hosts in [("0", state.b), ("1", beside.b)]:
            assert ask(hosts, code) == [[gpu, "setup", {AWKWARD!r}, 4242, os.getcwd()]], ask(hosts, code)
        print(job, other)
    """
    first = script(home, text)
    assert sh("squeue", "--noheader", "--format=%j").stdout.splitlines() == [AWKWARD] * 2
    assert "PRIVATE" not in users_processes() + "".join(path.read_text() for path in home.glob("*.log"))
    assert script(home, text + "    job.kill(); other.kill()").stdout == first.stdout


def test_a_requeued_job_keeps_off_a_bad_node_unless_it_needs_it(home):
    text = """
        import subprocess
        for size, excluded in [(2, "n1"), (4, "(null)")]:
            job = SlurmJob({"w": size}, sys.executable)
            assert "n1" in ask(job.state(None).w, "socket.gethostname()")
            assert job.requeue(["n1"])
            shown = subprocess.check_output(["scontrol", "show", "job"], text=True).strip().split("\\n\\n")
            job.kill()
            assert f"ExcNodeList={excluded}" in shown[-1].split(), shown[-1]
    """
    script(home, text)


def test_a_low_limit_on_locked_memory_stays_in_the_submitting_shell(home):
    text = """
        import resource
        soft, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        assert soft == 64 << 10 != hard
        job = SlurmJob({"w": 1}, sys.executable, setup=["export GIVEN=$(ulimit -Sl)"])
        # This process raises its own limit with its first mesh, so the job is submitted before that.
        job.apply()
        code = "[os.environ['GIVEN'], *__import__('resource').getrlimit(%d)]" % resource.RLIMIT_MEMLOCK
        [(given, soft, hard)] = ask(job.state().w, code)
        job.kill()
        assert given == "64" and soft == hard != 64 << 10, (given, soft, hard)
    """
    script(home, text, "sh", "-c", 'ulimit -Sl 64 && exec "$@"', "-")


def test_batch_mode_and_an_enclosing_allocation(home):
    inside = """
        job = SlurmJob({"w": 2}, sys.executable)
        print(ask(job.state().w, "os.environ['SLURM_JOB_ID']") == [os.environ["SLURM_JOB_ID"]] * 2, "inside")
    """
    assert "True inside" in script(home, inside, "salloc", "--nodes=2").stdout
    (home / "inside.py").write_text((home / "script.py").read_text())
    script(home, "SlurmJob({'w': 2}, sys.executable, log_dir='batch').apply('inside.py')")
    until(lambda: not sh("squeue", "--noheader").stdout)
    assert "True inside" in next(home.glob("batch/*.log")).read_text()


def test_failed_starts_name_their_cause(home):
    assert (
        "Invalid partition" in script(home, "SlurmJob({'w': 1}, partition='none').state()", status=1).stderr
    )
    assert "No such file" in script(home, "SlurmJob({'w': 2}, '/no/python').state()", status=1).stderr
    failed = script(home, "SlurmJob({'w': 1}, sys.executable, setup=['module load x']).state()", status=1)
    assert "module: command not found" in failed.stderr
    held = "SlurmJob({'w': 1}, slurm_args=['--hold'], job_start_timeout=1).state()"
    assert "pending (JobHeldUser), after the 1 s" in script(home, held, status=1).stderr


SLURM = ["--launcher", "slurm", "--gpus-per-node", 1, "--slurm-option", "exclusive"]


def controllers_node(run):
    return [e["host"] for e in run.all("proc_started") if e["role"] == "controller"][-1].removeprefix("n")


def finish_exactly(start, home, run, *flags):
    """Stops the run, and lets it make a few more steps from its checkpoint, to an end that has digests."""
    assert "Stopped. The newest checkpoint" in viceroy(home, "stop", run.out).stdout
    run.finish(130)
    steps = run.all("checkpoint")[-1]["step"] + 3
    rest = start(*flags, "--resume", "--steps", steps, earlier=run)
    rest.finish()
    assert set(rest.all("run_finished")[0]["digests"].values()) == {calm_digest(home, steps)}


def test_a_crashed_node_is_replaced_while_the_others_train(start, home):
    run = start(*SLURM, "--replicas", 3, *FOR_EVER)
    run.wait_for_replicas(3)
    assert [run.host(replica) for replica in range(3)] == ["n1", "n2", "n3"]
    sh(NODE, "crash", 2)
    try:
        crashed = run.wait_for_replicas(2)
        assert run.wait_for("host_replaced")["by"] == "n4"
        assert run.wait_for("healed")["replica"] == 1
        assert run.wait_for_replicas(3)["step"] > crashed["step"] + 10
    finally:
        sh(NODE, "start", 2)
    finish_exactly(start, home, run, *SLURM)
    run.check_each_step_was_made_once()


@pytest.mark.parametrize("check", [check_one_copy, check_stock_script])
def test_one_copy_of_the_model_outlives_a_crashed_node(start, home, check):
    with contextlib.ExitStack() as stack:

        def crash(host):
            sh(NODE, "crash", host[1:])
            stack.callback(sh, NODE, "start", host[1:])

        check(start, home, SLURM, crash)


def test_a_preempted_run_checkpoints_requeues_and_resumes(start, home):
    run = start(*SLURM, "--replicas", 2, *FOR_EVER)
    run.wait_for_replicas(2)
    sh(
        *AS_USER,
        "sbatch",
        "--partition=urgent",
        "--nodes=4",
        "--exclusive",
        "--output=/dev/null",
        "--wrap=sleep 5",
    )
    run.wait_for("requeued")
    saved = run.all("checkpoint")[-1]["step"]
    assert "Waiting for machines" in viceroy(home, "status", run.out).stdout
    assert run.wait_for("commit")["step"] == saved + 1
    run.process.kill()  # Its job must end with it.
    run.check_each_step_was_made_once()


def test_the_users_own_batch_job_is_requeued_and_resumes(home):
    (home / "small.toml").write_text(SMALL)
    train = f"{sys.executable} -m viceroy train --launcher slurm --replicas 2 --config small.toml"
    flags = "--nodes=2", "--no-kill", "--time=2", "--signal=TERM@45", "--open-mode=append"
    sh(*AS_USER, "sbatch", *flags, f"--wrap={train} --steps 10000000 --out run; true", cwd=home)
    out = home / "run"
    until(lambda: last_event(out, Requeued), 240)
    saved = last_event(out, Checkpoint).step
    until(lambda: last_event(out, Commit).step > saved, 300)
    viceroy(home, "stop", out)
    steps = [event.step for event in Reader(out) if isinstance(event, Commit)]
    assert steps == list(range(1, len(steps) + 1))


def test_a_detached_run_outlives_its_manager_and_its_time_limit(start, home):
    run = start(*SLURM, "--replicas", 2, "--detach", "--time-limit", 2, "--warning-seconds", 45, *FOR_EVER)
    run.wait_for_replicas(2)
    sh(NODE, "run", controllers_node(run), "kill", "-KILL", run.pid("controller"))
    run.wait_for("manager_replaced")
    run.wait_for_replicas(2)
    nodes = sh("squeue", "--noheader", "--states=running", "--format=%N").stdout.strip()
    assert f"is running ({nodes})" in viceroy(home, "status", run.out).stdout
    assert not run.all("failure")
    run.wait_for("requeued")
    run.wait_for_replicas(2)
    viceroy(home, "stop", run.out)
    run.finish(130)
    run.check_each_step_was_made_once()


def test_a_detached_run_is_seen_and_stopped_from_a_machine_with_no_slurm(start):
    run = start(*SLURM, "--replicas", 1, "--detach", *FOR_EVER)
    run.wait_for("commit")
    bare = *AS_USER, "env", "PATH=/none", sys.executable, "-m", "viceroy"
    assert sh(*bare, "status", run.out).stdout.startswith("Running")
    assert sh(*bare, "stop", run.out).stdout.startswith("Stopped. The newest checkpoint")
    run.finish(130)


def test_a_replica_spans_the_nodes_of_an_enclosing_allocation(start, home):
    flags = ["--replicas", 2, "--procs-per-replica", 2, "--hosts-per-replica", 2, "--interface", "eth0"]
    run = start(
        "--launcher", "slurm", *flags, *FOR_EVER, before=[*AS_USER, "salloc", "--no-kill", "--nodes=4"]
    )
    run.wait_for_replicas(2)
    places = {(e["replica"], e["rank"]): e for e in run.all("proc_started") if e["role"] == "trainer"}
    assert [places[key]["host"] for key in sorted(places)] == ["n1", "n2", "n3", "n4"]
    worker = sh(NODE, "run", 4, "pgrep", "-f", "python -P -m viceroy.job.worker$").stdout.split()[-1]
    sh(NODE, "run", 4, "kill", "-KILL", worker)
    assert run.wait_for("host_replaced")["by"] == "n4"
    assert run.wait_for("rejoined")["replica"] == 1
    assert len(sh("squeue", "--noheader").stdout.splitlines()) == 1
    viceroy(home, "stop", run.out)
    run.finish(130)
    run.check_each_step_was_made_once()


def test_a_replacement_is_like_the_enclosing_jobs_nodes_and_shares_one_only_if_it_must(home):
    text = """
        import subprocess
        job = SlurmJob({"w": 2}, sys.executable, exclusive=False, slurm_args=["--comment=my run"])
        job.apply()
        _, second = job.workers()
        apart = job.replace(second, ["n2"])
        assert apart.host == "n3"
        code = "os.getenv('CUDA_VISIBLE_DEVICES'), os.getenv('SLURM_CPUS_ON_NODE')"
        assert ask(job.attach([apart]), code) == [("0", "2")]
        print(subprocess.getoutput(f"squeue --noheader --jobs={apart.key[0]} --format='%a %l %k'"))
        assert job.replace(second, ["n2"]).host in ("n1", "n3")  # The other is taken.
        job.kill()
    """
    sh(*AS_USER, "sbatch", "--nodelist=n4", "--exclusive", "--output=/dev/null", "--wrap=sleep 600")
    flags = "--nodelist=n1,n2", "--nodes=2", "--gpus-per-node=1", "--mincpus=2", "--time=9", "--account=lab"
    try:
        assert "lab 9:00 my run" in script(home, text, "salloc", *flags).stdout
    finally:
        sh("scancel", "--user=tester", "--name=wrap")


def test_replicas_whose_gpus_fit_on_one_node_get_two_with_cores_for_their_trainers(start, home):
    flags = "--slurm-option", "comment=my run", "--slurm-option", "nodelist=n2,n3"
    run = start("--launcher", "slurm", "--gpus-per-node", 2, "--replicas", 2, *flags, *FOR_EVER)
    run.wait_for_replicas(2)
    assert sh("squeue", "--noheader", "--format=%N %C %k").stdout.startswith("n[2-3] 4 my run ")
    sh("scontrol", "update", "nodename=n3", "state=down", "reason=test")
    try:
        assert run.wait_for("host_replaced")["by"] in ("n1", "n4")
        run.wait_for("rejoined")
    finally:
        sh("scontrol", "update", "nodename=n3", "state=resume", status=None)
    run.process.send_signal(signal.SIGINT)
    run.finish(130)


def test_a_host_that_keeps_failing_is_set_aside_and_no_node_is_special(start, home):
    (home / "loop.py").write_text(
        "import socket, time, torch\nfrom viceroy import ft\n"
        "model = torch.nn.Linear(1, 1, bias=False); torch.nn.init.ones_(model.weight)\n"
        "optimizer = torch.optim.SGD(model.parameters(), 0.01)\n"
        "for step in ft.Job(model, optimizer, steps=10**6, global_batch=2, micro_batch=1).steps():\n"
        "    assert socket.gethostname() != 'n2' or step.number < 10\n"
        "    for batch in step: batch.backward(model.weight.square().sum()); time.sleep(0.05)\n"
        "    optimizer.step()\n"
    )
    run = start(
        *SLURM,
        "--job-per-node",
        "--replicas",
        2,
        "--max-restarts",
        2,
        script=["loop.py"],
    )
    assert run.wait_for("host_set_aside")["host"] == "n2"
    assert run.wait_for("host_replaced")["by"] == "n3"
    run.wait_for("rejoined")
    sh("scontrol", "update", "nodename=n1", "state=down", "reason=test")
    assert run.wait_for("host_replaced")["host"] == "n1"
    run.wait_for("rejoined")
    run.process.send_signal(signal.SIGINT)
    run.finish(130)
    run.check_each_step_was_made_once()


@pytest.mark.parametrize("how", ["crash", "freeze"])
def test_another_node_takes_over_from_the_managers(start, home, how):
    run = start(*SLURM, "--replicas", 3, "--detach", *["--job-per-node"] * (how == "crash"), *FOR_EVER)
    run.wait_for_replicas(3)
    node = controllers_node(run)
    survivors = {
        r: run.pid("trainer", replica=r) for r in range(3) if how == "freeze" or run.host(r) != f"n{node}"
    }
    frozen = sh(NODE, "run", node, "pgrep", "-f", "viceroy.launch.daemon").stdout.split()
    sh(NODE, "crash", node) if how == "crash" else sh(NODE, "run", node, "kill", "-STOP", *frozen)
    try:
        replaced = run.wait_for("manager_replaced")
        later = run.wait_for("commit", lambda event: event["step"] > replaced["step"] + 10)
        # The crash takes a replica too, and the lighthouse cannot tell that from a partition.
        assert run.all("fenced") if how == "crash" else later["time"] < replaced["time"]
        run.wait_for("commit", lambda event: event["time"] > replaced["time"])
    finally:
        sh(NODE, "start", node) if how == "crash" else sh(NODE, "run", node, "kill", "-CONT", *frozen)
    for _ in range(50):
        run.wait_for_replicas(3)
    assert controllers_node(run) != node
    assert not run.all("lighthouse_failed")
    assert survivors == {replica: run.pid("trainer", replica=replica) for replica in survivors}, run.output
    viceroy(home, "stop", run.out)
    run.finish(130)
    run.check_each_step_was_made_once()


def test_the_doctor_crosses_two_nodes_and_scancel_ends_a_run(start, home):
    said = viceroy(home, "doctor", "--self-test", "--launcher", "slurm", "--slurm-option", "exclusive").stdout
    assert "ok, on the CPUs of n" in said
    assert not list(home.iterdir())
    run = start(*SLURM, "--replicas", 1, "--tunnel", *FOR_EVER)
    run.wait_for("commit")
    sh("scancel", "--user=tester")
    run.finish(130)
    assert not run.all("requeued")


def test_the_first_node_of_one_job_crashes(start, home):
    run = start(*SLURM, "--replicas", 2, "--checkpoint-every", 50, *FOR_EVER)
    run.wait_for("checkpoint")
    sh(NODE, "crash", run.host(0)[1:])
    crashed = run.host(0)
    try:
        run.wait_for("host_replaced")
        run.wait_for_replicas(2)
    finally:
        sh(NODE, "start", crashed[1:])
    print([event for event in run.events if event["event"] not in ("commit", "checkpoint", "straggler")])
    viceroy(home, "stop", run.out)
    run.finish(130)
