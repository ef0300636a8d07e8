"""`viceroy run` with torchrun's flags, beside torchrun itself."""

import functools
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from runs import PATIENCE, all_end, command, kill, needs_gpu, torchrun_environment

from viceroy import cli
from viceroy.integrations import Framework
from viceroy.script import import_trial
from viceroy.script.frameworks import untested
from viceroy.script.variables import set_first

SCRIPT = Path(__file__).with_name("group_script.py")
heavy = pytest.mark.heavy


def results(folder, name="ours"):
    return [json.loads(path.read_text()) for path in sorted(folder.glob(f"{name}.[0-9]"))]


def script(**settings):
    return [SCRIPT, json.dumps({"result": "ours", **settings})]


def torchrun(folder, *arguments, ranks=2):
    line = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", str(ranks)]
    subprocess.run([*line, *arguments], cwd=folder, env=torchrun_environment(), check=True, timeout=PATIENCE)


@pytest.fixture(scope="module")
def wanted(tmp_path_factory):
    """The results of torchrun's run with no fault."""

    @functools.cache
    def run(ranks=2, **settings):
        torchrun(folder := tmp_path_factory.mktemp("torchrun"), *script(**settings), ranks=ranks)
        assert len(results(folder)) == ranks
        return results(folder)

    return run


@pytest.fixture
def group(train):
    return lambda *flags, earlier=None, **settings: train(
        "--nproc_per_node", 2, *flags, script=script(**settings), earlier=earlier
    )


@pytest.fixture
def one_thread(monkeypatch):
    """As torchrun gives two ranks on one node. More threads would sum in another order."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def tiers(run):
    return [each["tier"] for each in run.all("restored")]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param({"fsdp": True, "trainings": 2}, marks=heavy),
        pytest.param({"device": "cuda"}, marks=needs_gpu),
    ],
    ids=str,
)
def test_a_loop_comes_through_faults_with_the_bits_of_torchrun(group, wanted, tmp_path, settings):
    run = group(faults=[[1, "kill", 4], [0, "raise", 8], [0, "kill", "end"]], **settings)
    run.finish()
    assert results(tmp_path) == wanted(**settings)
    assert tiers(run) == ["memory"] * 3
    assert run.output.count("ft.Loop is protected") == 1
    assert run.all("run_finished")[0]["step"] == 15 * settings.get("trainings", 1)
    assert all(each["loss"] > 0 for each in run.all("commit"))
    assert run.all("checkpoint")
    if not settings:
        assert command("report", run.out).returncode == 0
        assert "ValueError: a passing fault" in (run.out / "report.html").read_text()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_an_average_and_a_table_that_are_written_through_data_come_back(group, tmp_path, device):
    """They are globals, and only a real rank has another `__main__` under the script's."""
    run = group("--checkpoint-every", 5, faults=[[1, "kill", 13]], average=True, device=device)
    run.finish()
    assert [each["step"] >= 10 for each in run.all("restored")] == [True]
    assert [result for result, _ in results(tmp_path)] == [[10, True]] * 2


@pytest.mark.parametrize(
    ("trainings", "flags"),
    [
        (1, []),
        pytest.param(2, [], marks=heavy),
        pytest.param(2, ["--snapshots", "off", "--checkpoint-every", 2], marks=heavy),
    ],
)
def test_logs_that_a_script_empties_at_its_top_keep_their_lines(group, tmp_path, trainings, flags):
    """The second kill comes after the restarted script has emptied them, and before its restore."""
    faults = [[1, "kill", 4], [0, "kill", "top1"], [0, "kill", 15 * trainings - 3]]
    run = group(*flags, logs=True, faults=faults, trainings=trainings)
    run.finish()
    assert len(run.all("failure")) == 3
    batches = [[str(epoch), str(index)] for epoch in range(3) for index in range(9)] * trainings
    lines = {path.name: path.read_text("utf-8-sig").splitlines() for path in tmp_path.glob("*.log")}
    assert [line.split(",")[:2] for line in lines["table.log"]] == [["epoch", "batch"], *batches]
    assert [line.split()[:2] for line in lines["appended.log"]] == [["All", "ranks"], *batches]
    for name in ("rank0.log", "rank1.log"):
        assert [line.removeprefix("WARNING:root:").split()[:2] for line in lines[name]] == batches
    assert not list(tmp_path.glob(".*viceroy*"))


@heavy
def test_a_resume_keeps_the_logs_lines_and_what_the_script_now_writes_once(group, tmp_path):
    first = group("--max-restarts", 0, logs=True, faults=[[0, "always", 7]])
    first.finish(1)
    group("--resume", earlier=first, logs=True).finish()
    assert len((tmp_path / "table.log").read_text().splitlines()) == 1 + 27
    assert "always" not in (tmp_path / "settings.txt").read_text()


@heavy
def test_more_than_two_ranks_add_their_gradients_in_the_order_of_torchrun(train, wanted, tmp_path):
    """The first kill leads back to step 1, after which DDP has yet to arrange its buckets."""
    faults = [[1, "kill", 2], [2, "kill", 7]]
    run = train("--nproc-per-node", 3, "--checkpoint-every", 1, script=script(faults=faults))
    run.finish()
    assert [each["step"] for each in run.all("restored")] == [1, 6]
    assert results(tmp_path) == wanted(ranks=3)


@heavy
def test_a_hang_and_a_freeze_are_found_and_long_work_is_not(group, wanted, tmp_path):
    faults = [[0, "work", 3], [1, "hang", 6], [0, "freeze", 10]]
    run = group("--step-timeout", 4, "--silence-timeout", 1, faults=faults, work=6)
    run.finish()
    hang, freeze = run.all("failure")
    assert (hang["cause"], hang["rank"]) == ("no rank has moved for 4 s", 1)
    assert any("strike" in each["stack"] for each in hang["stacks"])
    assert "frozen" in freeze["cause"]
    assert results(tmp_path) == wanted()


@heavy
def test_a_stop_saves_and_a_resume_goes_on(group, wanted, tmp_path):
    (tmp_path / "slow").touch()
    first = group("--checkpoint-every", "off", epochs=12)
    first.wait_for("commit", lambda event: event["step"] == 3)
    with all_end(first.descendants()):
        first.process.send_signal(signal.SIGQUIT)
        first.finish(130)
    (tmp_path / "slow").unlink()
    (saved,) = first.all("checkpoint")
    assert saved["step"] == first.all("commit")[-1]["step"]
    other = group("--resume", earlier=first, epochs=12, width=8)
    other.finish(1)
    assert "model.module.0.weight was" in other.output
    assert not other.all("commit")
    second = group("--resume", earlier=other, epochs=12)
    second.finish()
    assert (tiers(second), second.all("commit")[0]["step"]) == (["disk"], saved["step"] + 1)
    assert results(tmp_path) == wanted(epochs=12)


@heavy
def test_a_killed_controller_leaves_a_checkpoint_and_no_process(group, tmp_path):
    (tmp_path / "slow").touch()
    run = group("--checkpoint-every", "off", epochs=1000)
    run.wait_for("commit", lambda event: event["step"] == 3)
    with all_end(run.descendants(), 60):
        kill(run.process.pid)
    assert len(list(run.out.glob("checkpoints/step-*"))) == 1


@heavy
def test_a_fault_that_repeats_ends_the_run_with_its_traceback_and_a_checkpoint(group):
    run = group("--max-restarts", 2, "--checkpoint-every", "off", faults=[[1, "always", 9]])
    run.finish(1)
    assert len(run.all("failure")) == 3
    assert "this sample is always bad" in run.all("run_failed")[0]["cause"]
    assert run.all("checkpoint")[-1]["step"] == run.all("restored")[-1]["step"] > 0


@heavy
def test_injected_faults_and_lost_hosts_change_nothing(train, wanted, tmp_path, one_thread):
    (tmp_path / "slow").touch()
    flags = "--nnodes", 2, "--max-restarts", 2, "--fault", "host,exception", "--fault-every", 0.7
    run = train(*flags, script=script(epochs=12))
    for _ in range(3):  # More than --max-restarts, since a new step renews that.
        run.wait_for("caught_up")
    (tmp_path / "slow").unlink()
    run.finish()
    assert "parity" in tiers(run)
    assert results(tmp_path) == wanted(epochs=12)


# One command on each node


@pytest.fixture
def node(train, tmp_path, one_thread):
    """Starts one of two nodes on loopback, with the credentials in `keys`."""
    assert cli.main(["credentials", str(tmp_path / "keys")]) == 0
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def start(name, *flags, static=None, **settings):
        meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{port}"]
        if static is not None:
            meeting = ["--node_rank", static, "--master_addr", "127.0.0.1", "--master_port", port]
        return train(
            "--nnodes", 2, "--credentials", "keys", *meeting, *flags, script=script(**settings), out=name
        )

    return start


def test_nodes_with_a_command_each_are_one_run(node, wanted, tmp_path):
    assert cli.main(["credentials", str(tmp_path / "other")]) == 0
    head = node("head", static=0, faults=[[1, "kill", 6]])
    stranger = node("stranger", "--credentials", "other", static=1)
    stranger.finish(2)
    assert "same --credentials" in stranger.output
    second = node("second", static=1, faults=[[1, "kill", 6]])
    head.finish()
    second.finish()
    assert tiers(head) == ["memory"]
    assert results(tmp_path) == wanted()


@heavy
def test_a_late_node_takes_the_place_of_a_lost_one(node, wanted, tmp_path):
    (tmp_path / "slow").touch()
    head = node("head", "--rdzv-conf", "is_host=1", epochs=12)
    unlike = node("unlike", "--rdzv-conf", "is_host=0", "--nproc-per-node", 2)
    unlike.finish(2)
    assert "--nproc-per-node 1, and this node 2" in unlike.output
    second = node("second", "--rdzv-conf", "is_host=0", epochs=12)
    head.wait_for("commit", lambda event: event["step"] == 12)
    for pid in [second.process.pid, *second.descendants()]:
        kill(pid)
    late = node("late", epochs=12)
    head.wait_for("caught_up")
    (tmp_path / "slow").unlink()
    head.finish()
    late.finish()
    assert len(head.all("host_replaced")) == 1
    assert results(tmp_path) == wanted(epochs=12)


# Scripts that cannot be restored

PLAIN = """
import os
os.environ["OMP_NUM_THREADS"] = "2"
import json, logging, sys
import torch, torch.distributed as dist

dist.init_process_group("gloo")
optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
for _ in range(3):
    optimizer.step()
starts = ("RANK", "LOCAL_", "GROUP_", "ROLE_", "WORLD_", "TORCH_NCCL", "TORCHELASTIC_MAX", "TORCHELASTIC_RES")
seen = {name: value for name, value in os.environ.items() if name.startswith(starts)}
seen |= {"argv": sys.argv[2:], "threads": torch.get_num_threads(), "elastic": dist.is_torchelastic_launched()}
file = sys.kept = open(f"{sys.argv[1]}.{dist.get_rank()}", "w")
file.write(json.dumps(seen))
print(f"out of {dist.get_rank()}")
logging.warning("a line of %s", "its own")
dist.barrier()
if os.environ["TORCHELASTIC_RESTART_COUNT"] in os.environ.get("FAIL_IN", ""):
    sys.exit(3)
dist.destroy_process_group()
"""


def test_a_plain_script_runs_as_under_torchrun_and_is_told_what_it_lacks(train, tmp_path, monkeypatch):
    (tmp_path / "plain.py").write_text(PLAIN)
    monkeypatch.setenv("FAIL_IN", "0")
    flags = "--max_restarts", "1", "--role", "rank", "--tee", "1", "--local-ranks-filter", "0"
    run = train("--nproc-per-node=2", *flags, script=["-m", "plain", "ours", "--out", "-m"])
    run.finish()
    monkeypatch.delenv("FAIL_IN")
    torchrun(tmp_path, *flags, "-m", "plain", "theirs", "--out", "-m")
    later = {"TORCHELASTIC_RESTART_COUNT": "1"}
    ours, theirs = results(tmp_path), [each | later for each in results(tmp_path, "theirs")]
    assert ours == theirs
    assert len(ours) == 2
    assert run.output.count("is not protected") == run.output.count("Add ft.Loop") == 1
    assert "[rank0]:out of 0" in run.output
    assert "WARNING:root:a line of its own" in run.output
    assert "out of 1" not in run.output
    assert next(run.out.glob("logs/*/attempt_1/1/stdout.log")).read_text() == "out of 1\n"


@heavy
def test_a_plain_script_is_not_restarted_unless_that_is_asked_for(train, tmp_path, monkeypatch):
    (tmp_path / "plain.py").write_text(PLAIN)
    monkeypatch.setenv("PET_NPROC_PER_NODE", "2")
    monkeypatch.setenv("FAIL_IN", "0")
    run = train(script=["plain.py", "ours"])
    run.finish(1)
    assert (len(run.all("failure")), len(run.all("unprotected"))) == (1, 1)
    cause = run.all("run_failed")[0]["cause"]
    assert "exited with 3" in cause
    assert cause.count("  File ") == cause.count("in <module>") == 1  # Only the script's own frame.


HANDLER = """
import os, signal, sys, time
from pathlib import Path

def save(number, frame):
    time.sleep(0.5)
    Path("saved").write_text(str(number))
    sys.exit(0)

if os.environ["RANK"] == "0":
    signal.signal(signal.SIGUSR1, save)
Path("ready" + os.environ["RANK"]).touch()
time.sleep(1000)
"""


@heavy
def test_a_plain_script_is_passed_the_signal_and_given_time(train, tmp_path):
    (tmp_path / "waits.py").write_text(HANDLER)
    run = train("--nproc-per-node", 2, "--signals-to-handle", "SIGUSR1", script=["waits.py"])
    run.wait_until(lambda: len(list(tmp_path.glob("ready*"))) == 2)
    run.process.send_signal(signal.SIGUSR1)
    run.finish(130)
    assert (tmp_path / "saved").read_text() == str(int(signal.SIGUSR1))
    assert not run.all("failure")


@heavy
def test_monarchs_spmd_job_runs_a_command(tmp_path, monkeypatch):
    from viceroy.job.spmd import serve

    monkeypatch.chdir(tmp_path)
    line = ["torchrun", "--nproc-per-node=2", "--no-python", "sh", "-c", 'echo "$WORD" > $RANK; exit $STATUS']
    serve(line, "local_cwd", env={"WORD": "here", "STATUS": "0"}).run_spmd()
    assert [(tmp_path / rank).read_text() for rank in "01"] == ["here\n"] * 2
    with pytest.raises(RuntimeError, match="status 1"):
        serve(line, env={"STATUS": "4"}).run_spmd()


# Imports

IMPORTS = """
import os, signal, sys, time
from pathlib import Path
import torch
import slow_and_safe, reads_rank, imports_the_reader, starts_thread

optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
for _ in range(2):
    optimizer.step()
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    while not Path("go").exists():
        time.sleep(0.02)
    os.kill(os.getpid(), signal.SIGKILL)
modules = slow_and_safe, reads_rank, imports_the_reader, starts_thread
print("preloaded:", [each.__name__ for each in modules if each.PID != os.getpid()], imports_the_reader.RANK)
os._exit(0)
"""


@heavy
def test_a_restart_finds_the_safe_imports_done(train, tmp_path, monkeypatch):
    (site := tmp_path / "lib/site-packages").mkdir(parents=True)
    modules = {
        "slow_and_safe": "import time; dict(os.environ); time.sleep(0.3); open('imported', 'a').write('x')",
        "reads_rank": "RANK = os.environ.get('RANK')",
        "imports_the_reader": "from reads_rank import RANK",
        "starts_thread": "from threading import *; Thread(target=Event().wait, daemon=True).start()",
    }
    for name, code in modules.items():
        (site / f"{name}.py").write_text(f"import os\nPID = os.getpid()\n{code}\n")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])))
    (tmp_path / "imports.py").write_text(IMPORTS)
    run = train("--standalone", "--max-restarts", 1, script=["imports.py"])
    run.wait_until(lambda: (tmp_path / "imported").exists() and (tmp_path / "imported").read_text() == "xx")
    (tmp_path / "go").touch()
    run.finish()
    assert "preloaded: ['slow_and_safe'] 0" in run.output


def install(folder, monkeypatch, **modules):
    (site := folder / "lib/site-packages").mkdir(parents=True)
    for name, code in modules.items():
        (site / f"{name}.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])))


LEARNS = """
import os, socket, threading
from viceroy.script.imports import Learner

def connect():  # As the store does for another rank.
    asked.wait()
    kept.append(socket.socket())
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    done.set()

asked, done, kept = threading.Event(), threading.Event(), []
threading.Thread(target=connect).start()
learner = Learner(os.environ)
import bystander, opens_socket, starts_thread
print(learner.finish())
"""


def test_a_module_is_not_blamed_for_what_another_thread_opens(tmp_path, monkeypatch):
    install(
        tmp_path,
        monkeypatch,
        bystander="import time, __main__ as main; main.asked.set(); main.done.wait(); time.sleep(0.1)",
        opens_socket="import socket; kept = socket.socket()",
        starts_thread="from threading import *; Thread(target=Event().wait, daemon=True).start()",
    )
    assert subprocess.check_output([sys.executable, "-c", LEARNS], text=True) == "['bystander']\n"


def test_a_trial_finds_each_module_that_a_fork_server_cannot_import(tmp_path, monkeypatch):
    modules = {
        "good": "print('noise')",
        "raises": "raise SystemExit",
        "native_thread": "import _thread, time; _thread.start_new_thread(time.sleep, (60,))",
        "importer": "import native_thread",
        "crashes": "import os; os._exit(0)",
        "last": "import sys; assert 'good' in sys.modules and 'native_thread' not in sys.modules",
    }
    install(tmp_path, monkeypatch, **modules)
    monkeypatch.syspath_prepend(tmp_path / "lib/site-packages")
    assert import_trial.unusable([], list(modules)) == ["raises", "native_thread", "importer", "crashes"]


NEEDS_ITS_SCRIPT = """
import os, signal, sys, time
from pathlib import Path
import torch
sys.prepared = True
import needs_script, slow

optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
for _ in range(2):
    optimizer.step()
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    while Path("imported").read_text() != "xxx":  # By the script, the trial and the second fork server.
        time.sleep(0.02)
    os.kill(os.getpid(), signal.SIGKILL)
print("preloaded:", slow.PID != os.getpid())
"""


@heavy
def test_a_learnt_import_that_fails_costs_no_other(train, tmp_path, monkeypatch):
    slow = "import os, time; PID = os.getpid(); time.sleep(0.3); open('imported', 'a').write('x')"
    install(tmp_path, monkeypatch, needs_script="from sys import prepared", slow=slow)
    (tmp_path / "script.py").write_text(NEEDS_ITS_SCRIPT)
    run = train("--standalone", "--max-restarts", 1, script=["script.py"])
    run.finish()
    assert "preloaded: True" in run.output


KILLED_UNTIL_WARM = """
import os, signal, time
from pathlib import Path
import torch, slow

optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
for _ in range(2):
    optimizer.step()
if slow.PID == os.getpid():
    while not Path(f"go-{os.environ['TORCHELASTIC_RESTART_COUNT']}").exists():
        time.sleep(0.02)
    os.kill(os.getpid(), signal.SIGKILL)
"""
KILLS_ITS_FIRST_PROC = """
import os, signal, time
PID, forks = os.getpid(), []
time.sleep(0.3)

def in_child():
    if len(forks) == 2 and not os.path.exists("killed"):  # The first fork is the server's own trial.
        os.mkdir("killed")
        os.kill(os.getpid(), signal.SIGKILL)

os.register_at_fork(before=lambda: forks.append(1), after_in_child=in_child)
"""


@heavy
def test_a_fault_while_the_fork_server_warms_leaves_later_restarts_warm(train, tmp_path, monkeypatch):
    (site := tmp_path / "lib/site-packages").mkdir(parents=True)
    (site / "slow.py").write_text(KILLS_ITS_FIRST_PROC)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])))
    (tmp_path / "script.py").write_text(KILLED_UNTIL_WARM)
    run = train("--standalone", "--max-restarts", 3, script=["script.py"])
    run.wait_until((tmp_path / "killed").exists)
    for restart in range(3):
        (tmp_path / f"go-{restart}").touch()
    run.finish()


@pytest.mark.parametrize(
    ("version", "tested"), [("4.9.9", False), ("4.10.0", True), ("5.2.7.dev0", True), ("5.10", False)]
)
def test_an_adapter_is_only_for_its_tested_versions(monkeypatch, version, tested):
    monkeypatch.setattr("importlib.metadata.version", lambda name: version)
    cause = untested(Framework("Some", "some.trainer", "some", "4.10", "5.2", "adapter"))
    assert cause == (
        None
        if tested
        else f"Some is restored with some 4.10 to 5.2, and this is {version}. Install one of those."
    )


def test_variables_count_only_before_the_first_library(monkeypatch):
    monkeypatch.setenv("GIVEN", "1")
    source = b"""
import os
os.environ["A"] = "1"
os.environ.setdefault("GIVEN", "2")
os.environ.setdefault("B", "2")
os.environ["C"] = os.environ["RANK"]
import torch
os.environ["D"] = "4"
"""
    assert set_first(source) == {"A": "1", "B": "2"}


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--nnodes 2 --node-rank 1", "viceroy credentials DIR"),
        ("--nnodes 2 --credentials nowhere", "Cannot read nowhere"),
        ("--nnodes 1:4", "keeps its size"),
        ("--nnodes 2 --standalone", "--standalone is for one node"),
        ("--nnodes 2 --node_rank 2", "below --nnodes"),
        ("--nproc-per-node many", "positive number, auto, cpu or gpu"),
        ("--nproc 2 --replicas 2", "--replicas is for replicas"),
        ("--standalone --fault corrupt", "needs --replicas"),
        ("--rdzv_backend etcd", "static or c10d"),
        ("--tee 4", "--tee must be"),
        ("--logs-specs mine", "--logs-specs is not supported"),
        ("--signals-to-handle SIGKILL", "can be handled"),
    ],
)
def test_bad_flags_are_refused_by_name(flags, named, capsys, monkeypatch):
    monkeypatch.delenv("VICEROY_CREDENTIALS", raising=False)
    assert cli.main(["run", *flags.split(), str(SCRIPT)]) == 2
    assert named in capsys.readouterr().err


@pytest.mark.slow
def test_every_flag_of_torchrun_is_known():
    from torch.distributed.run import get_args_parser

    _, commands = cli._parser().parse_args(["completion", "bash"]).tree
    ours = {name for action in commands.choices["run"]._actions for name in action.option_strings}
    assert {name for action in get_args_parser()._actions for name in action.option_strings} <= ours


def test_a_launcher_is_asked_for_the_nodes(capsys, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    flags = "--launcher slurm --dry-run --nnodes 16 --nproc-per-node gpu --gpus-per-node 8"
    assert cli.main(["run", *flags.split(), str(SCRIPT)]) == 0
    assert "--nodes=16" in capsys.readouterr().out
