"""What the launchers ask of their schedulers, seen by stub commands and by API servers on loopback."""

import asyncio
import base64
import contextlib
import errno
import http.server
import json
import os
import re
import shlex
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from cluster import AWKWARD, until

from viceroy.actor import this_host
from viceroy.cli import main
from viceroy.job import SlurmJob, _slurm, job_load, job_loads, kube_api, kubernetes, slurm, sync
from viceroy.job._mounts import GatherMount
from viceroy.job.kubernetes import ImageSpec, KubeConfig, KubernetesJob
from viceroy.job.worker_job import Worker
from viceroy.launch.schedulers import make_job
from viceroy.settings.run import RunConfig


@pytest.fixture(autouse=True)
def _alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_", "KUBERNETES_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    kube_api._configuration.cache_clear()


@pytest.fixture
def dry_run(capsys):
    def run(flags, *more):
        assert main(["train", "--dry-run", *shlex.split(flags), *more]) == 0
        return capsys.readouterr()

    return run


def directives(script):
    """As sbatch reads them."""
    lines = [line for line in script.splitlines() if line.startswith("#SBATCH ")]
    words = [word for line in lines for word in shlex.split(line.removeprefix("#SBATCH "))]
    return dict(word.lstrip("-").partition("=")[::2] for word in words)


def test_gathering_keeps_an_earlier_allocations_results(tmp_path):
    remote = tmp_path / "remote"
    for name in ("first", "second"):
        remote.mkdir()
        (remote / name).touch()
        (remote / "latest").write_text(name)
        mount = GatherMount(remote, "results", None)
        mount.attach({"w": this_host()})
        mount.detach()
        remote.rename(name)
    assert sorted(path.name for path in tmp_path.glob("results/**/[a-z]*") if path.is_file()) == [
        "first",
        "latest",
        "second",
    ]
    assert next(tmp_path.glob("results/**/latest")).read_text() == "second"


def test_gathering_removes_what_it_has_seen_go(tmp_path, monkeypatch):
    monkeypatch.setattr("viceroy.job._mounts._GATHER_SECONDS", 0.1)
    (remote := tmp_path / "remote").mkdir()
    (remote / "old").touch()
    (mount := GatherMount(remote, "results", None)).attach({"w": this_host()})
    until(Path("results/old").exists)
    (remote / "old").rename(remote / "new")
    mount.detach()
    assert list(sync.list_files(tmp_path / "results")) == ["new"]


GATHER_BETWEEN = """
import asyncio, subprocess, sys
from viceroy.job import sync
source, target = sync.here("remote", True), sync.here("results", True)
for command in [*sys.argv[1:], "touch remote/later", "true", "true"]:
    subprocess.run(command, shell=True, check=True)
    asyncio.run(sync.copy(source, target))
"""
FILL = "mkdir -p remote/inner && touch remote/a remote/inner/b"


@pytest.mark.slow
@pytest.mark.parametrize(
    "commands",
    [
        [FILL, "rm -r remote/*"],
        [FILL, "rm remote/a", "rm -r remote", "mkdir remote"],  # A slow removal.
        [FILL, "mv remote moved && mkdir remote && touch remote/other"],
        [f"mkdir remote && mount -t tmpfs none remote && {FILL}", "umount remote"],
        [f"mkdir -p remote/inner && mount -t tmpfs none remote/inner && {FILL}", "umount remote/inner"],
    ],
    ids=["emptied", "removed", "replaced", "unmounted", "partly-unmounted"],
)
def test_gathered_files_outlive_their_folder(commands):
    apart = ["unshare", "--map-root-user", "--mount"] * ("mount" in commands[0])
    if apart and subprocess.run([*apart, "mount", "-t", "tmpfs", "none", "."], check=False).returncode:
        pytest.skip("this user cannot mount in a namespace")
    subprocess.run([*apart, sys.executable, "-c", GATHER_BETWEEN, *commands], check=True, timeout=60)
    assert sync.list_files(Path("results")).keys() >= {"a", "inner/b", "later"}


@pytest.mark.parametrize("gathering", [False, True])
@pytest.mark.parametrize("mishap", ["missing", "unreadable"])
def test_a_folder_that_cannot_be_listed_keeps_its_copies(tmp_path, monkeypatch, gathering, mishap):
    (remote := tmp_path / "remote").joinpath("inner").mkdir(parents=True)
    (remote / "inner/result").touch()
    source, target = sync.here(remote, gathering), sync.here("results", gathering)
    asyncio.run(sync.copy(source, target))

    def scandir(path, real=os.scandir):  # No mode keeps root out.
        if path == str(remote / "inner"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return real(path)

    remote.rename("moved") if mishap == "missing" else monkeypatch.setattr(os, "scandir", scandir)
    with contextlib.nullcontext() if gathering else pytest.raises(OSError, match="remote"):
        asyncio.run(sync.copy(source, target))
    assert Path("results/inner/result").exists()
    assert ("remote/inner" in str(asyncio.run(source("skipped")))) == (gathering and mishap == "unreadable")


def test_gathering_skips_only_the_files_that_clash(tmp_path, capsys):
    for name in ("remote/a", "remote/b", "remote/c/d", "remote/z", "results/a", "results/b/x", "results/c"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    mount = GatherMount(tmp_path / "remote", "results", None)
    mount.attach({"w": this_host()})
    mount.detach()
    found = [Path("results", name).read_text() for name in ("a", "b/x", "c", "z")]
    assert found == ["results/a", "results/b/x", "results/c", "remote/z"]
    assert re.findall(r"skipped (\S+):", capsys.readouterr().err) == ["a", "b", "c/d"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "folder"), [(["main.py"], "code"), (["-m", "main"], "code"), (["theirs.py"], "elsewhere")]
)
@pytest.mark.slow
def test_a_script_starts_in_the_controllers_directory(tmp_path, arguments, folder):
    for path in (tmp_path / "code/main.py", tmp_path / "elsewhere/theirs.py"):
        path.parent.mkdir()
        path.write_text("open('ran', 'w').close()")
    driver = f"""
from viceroy.orchestrator import process_groups
from viceroy.script import workload as script
process_groups.stand_in_for_torchrun = script.Script._pin_code = lambda *_: None
script.Script({arguments}, [], 1, 1, {str(tmp_path / "code")!r}, None, "").train(None, None)
"""
    subprocess.run([sys.executable, "-c", driver], cwd=tmp_path / "elsewhere", check=True, timeout=60)
    assert (tmp_path / folder / "ran").exists()


@pytest.mark.parametrize(
    ("flags", "nodes", "gpus", "cores"),
    [
        ("--replicas 4 --gpus-per-node 8", "2", "2", "4"),
        ("--replicas 2 --spares 1 --gpus-per-node 8", "2", "2", "4"),
        ("--replicas 2 --procs-per-replica 4 --hosts-per-replica 2 --gpus-per-node 8", "4", "2", "4"),
        ("--replicas 4 --procs-per-replica 4 --gpus-per-node 8", "2", "8", "16"),
        ("--replicas 4 --gpus-per-node 8 --nodes 1", "1", "8", "16"),
        ("--replicas 1 --gpus-per-node 8 --cpus-per-node 6", "1", "8", None),
        ("--replicas 2 --procs-per-replica 4", "2", None, "4"),
    ],
)
def test_replicas_get_two_nodes_and_cores(dry_run, flags, nodes, gpus, cores):
    said = dry_run(f"--launcher slurm {flags}")
    assert [directives(said.out).get(name) for name in ("nodes", "gpus-per-node", "mincpus")] == [
        nodes,
        gpus,
        cores,
    ]
    assert ("keeps the replicas together" in said.err) == (gpus == "2")


def test_pods_are_parted_and_a_clouds_nodes_are_not(dry_run, monkeypatch):
    flags = "--replicas 4 --gpus-per-node 8 --image i --gpu-type"
    spec = json.loads(dry_run(f"--launcher kubernetes {flags} amd").out)["items"][1]["spec"]
    assert spec["replicas"] == 2
    assert spec["template"]["spec"]["containers"][0]["resources"]["limits"] == {"amd.com/gpu": "2"}
    task = json.loads(dry_run(f"--launcher skypilot {flags} H100").out)
    assert (task["num_nodes"], task["resources"]["accelerators"]) == (1, "H100:8")
    monkeypatch.setenv("SLURM_JOB_ID", "5")
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "1")
    assert "--nodes 2 or more" in dry_run("--launcher slurm").err


@pytest.mark.parametrize("resource", ["rdma/hca", "amd.com/vnic", "nvidia.com/hostdev"])
def test_a_pod_with_an_rdma_card_may_lock_memory(dry_run, resource):
    spec = json.loads(dry_run(f"--launcher kubernetes --image i --resource {resource}=8").out)["items"][1][
        "spec"
    ]
    assert spec["template"]["spec"]["containers"][0]["securityContext"]["capabilities"]["add"] == ["IPC_LOCK"]


@pytest.mark.slow
def test_a_proc_may_lock_as_much_memory_as_the_hard_limit_allows():
    program = """
import resource
from viceroy.actor import Actor, endpoint, this_host

class Limited(Actor):
    @endpoint
    def locked(self):
        return resource.getrlimit(resource.RLIMIT_MEMLOCK)

assert this_host().spawn_procs().spawn("a", Limited).locked.call_one().get() == (1 << 16, 1 << 16)
"""
    subprocess.run(["prlimit", "--memlock=4096:65536", sys.executable, "-c", program], check=True, timeout=60)


def test_a_bucket_is_mounted(dry_run, capsys):
    task = json.loads(dry_run("--launcher skypilot --mount /runs=gs://my-bucket").out)
    assert task["file_mounts"]["/runs"] == {"source": "gs://my-bucket", "mode": "MOUNT"}
    assert main(["train", "--dry-run", "--launcher", "skypilot", "--mount", "/runs=folder"]) == 2
    assert "--mount takes" in capsys.readouterr().err


def test_the_values_of_sbatch_options_stay_text(dry_run):
    for value in ("my run", "a -b", AWKWARD):
        assert (
            directives(dry_run("--launcher slurm --slurm-option", f"comment={value}").out)["comment"] == value
        )
    for arguments in (["--comment=a b"], ["--comment", "a b"], ["--hold --comment='a b' --nice=-1"]):
        assert "a b" in shlex.split(
            next(
                line.replace("=", " ")[1:]
                for line in SlurmJob({"w": 1}, slurm_args=arguments).dry_run().splitlines()
                if "--comment" in line
            )
        )


def test_a_job_for_each_node_gets_its_share():
    job = SlurmJob({"w": 3}, slurm_args=["-w", "a,b", "--gpus=x:6"], job_per_node=True)
    scripts = list(map(directives, job.dry_run().split("#!/bin/bash")[1:]))
    assert [(each.get("nodelist"), each["gpus"], "w" in each) for each in scripts] == [
        (name, "x:2", False) for name in ("a", "b", None)
    ]


@pytest.fixture
def stubs(tmp_path, monkeypatch):
    """The only commands there are."""

    def write(**tools):
        for name, text in tools.items():
            (tmp_path / name).write_text(f"#!/bin/sh\nPATH=/usr/bin:/bin\n{text}\n")
            (tmp_path / name).chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    write(sbatch="cat >submitted; echo 7", scancel="echo $* >>cancelled")
    return write


@pytest.mark.timeout(60)
def test_a_missing_command_is_named_at_once(stubs, tmp_path):
    with pytest.raises(RuntimeError, match=r"cannot run squeue: .* PATH"):
        SlurmJob({"w": 1}).state(None)
    assert (tmp_path / "cancelled").read_text() == "7\n"


def test_the_users_variables_neither_hide_a_job_nor_beat_its_directives(stubs, tmp_path, monkeypatch):
    names = "SQUEUE_PARTITION SCANCEL_STATE SBATCH_OUTPUT SBATCH_TIMELIMIT SBATCH_GRES SBATCH_WAIT SBATCH_QOS"
    for name in names.split():
        monkeypatch.setenv(name, "theirs")
    note = "env | grep =theirs | sed s/^/${0##*/}:/ >>seen"
    stubs(sbatch=f"{note}; echo 7", squeue=f"{note}; echo 'RUNNING|0|n1|None|'", scancel=note)
    (job := SlurmJob({"w": 1}, gpus_per_node=1, slurm_args=["-t", "5"])).apply()
    assert job.alive()
    job.kill()
    seen = (tmp_path / "seen").read_text().split()
    assert [each for each in seen if each.startswith("sbatch") or "SBATCH" not in each] == [
        "sbatch:SBATCH_QOS=theirs"
    ]


def test_a_job_is_followed_to_the_cluster_that_took_it(stubs, tmp_path):
    squeue = """[ "$SLURM_CLUSTERS" != far ] || echo 'PENDING|0||Priority|'"""
    stubs(sbatch="echo '7;far'", squeue=squeue, scancel="echo $SLURM_CLUSTERS $* >cancelled")
    (job := SlurmJob({"w": 1}, slurm_args=["--clusters=near,far"])).apply()
    job = job_loads(job.dumps())
    assert job.alive()
    job.kill()
    assert (tmp_path / "cancelled").read_text() == "far 7\n"


@pytest.mark.parametrize(
    ("shown", "states", "queued"),
    [
        ("CONFIGURING", {"CONFIGURING"}, True),
        ("EXPEDITING", {"EXPEDITING"}, True),
        ("REQUEUE_HOLD", {"REQUEUE_HOLD"}, True),
        ("SIGNALING", {"RUNNING"}, False),
        ("STAGE_OUT", set(), False),
    ],
)
def test_a_flag_that_hides_a_jobs_state(stubs, monkeypatch, shown, states, queued):
    monkeypatch.setattr(slurm, "QUERY_SECONDS", 0)
    then = "CANCELLED" if shown == "STAGE_OUT" else shown
    stubs(squeue=f"if mkdir asked; then echo '{shown}|0|n1|None|'; else echo '{then}|0|n1|None|'; fi")
    (job := SlurmJob({"w": 1})).apply()
    assert (job.states(), job.queued()) == (states, queued)


def test_a_command_that_the_controller_missed_is_repeated_if_that_is_safe(stubs, tmp_path, monkeypatch):
    def failing_once(words, then):
        return f'if mkdir "$0.tried"; then echo "{words}" >&2; exit 1; fi; {then}'

    monkeypatch.setattr(_slurm, "QUERY_SECONDS", 0)
    timeout = "Socket timed out on send/recv operation"
    stubs(
        sbatch=failing_once("Unable to contact slurm controller (connect failure)", "echo 7"),
        scancel=failing_once(timeout, "echo $* >>cancelled"),
    )
    (job := SlurmJob({"w": 1})).apply()
    job.kill()
    assert (tmp_path / "cancelled").read_text() == "7\n"
    (tmp_path / "sbatch.tried").rmdir()
    stubs(sbatch=failing_once(timeout, "echo 8"))
    with pytest.raises(RuntimeError, match=timeout):
        job.apply()


def test_only_its_own_task_of_an_array_is_requeued(stubs, tmp_path, monkeypatch):
    for name, value in {"JOB_ID": 5, "JOB_NUM_NODES": 1, "ARRAY_JOB_ID": 5, "ARRAY_TASK_ID": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    squeue = "case $* in *=5_0*) ;; *) echo 'FAILED|0|n2|None|1|1|';; esac; echo 'RUNNING|0|n1|None|1|1|'"
    stubs(srun="", squeue=squeue, scontrol="echo $* >>controlled")
    (job := SlurmJob({"w": 1})).apply()
    assert job.requeue()
    job.kill()
    assert (tmp_path / "controlled").read_text() == "show job 5_0\nrequeue 5_0\n"


@pytest.mark.parametrize("has_others", [True, False])
@pytest.mark.parametrize("state", ["RUNNING", "TIMEOUT"])
def test_a_requeued_job_avoids_bad_nodes_if_it_can_start_without_them(stubs, tmp_path, state, has_others):
    sbatch = (
        f"[ $1 = --test-only ] && exec grep -q {'n9,n1' if has_others else 'never'}; cat >submitted; echo 7"
    )
    stubs(sbatch=sbatch, squeue=f"echo '{state}|0|n1|None|1|1|'", scontrol="echo $* >>controlled")
    (job := SlurmJob({"w": 1}, slurm_args=["--exclude=n9"])).apply()
    assert job.requeue({"n1"})
    job.kill()
    if state == "RUNNING":
        update = "update JobId=7 ExcNodeList=n9,n1\n"
        assert (tmp_path / "controlled").read_text() == "requeue 7\n" + update * has_others
    else:
        assert directives((tmp_path / "submitted").read_text())["exclude"] == "n9" + ",n1" * has_others


ENCLOSING = """JobId=5 JobName=a Partition=no
   Priority=1 Nice=0 Account=lab QOS=(null)
   JobState=RUNNING Reason=None
   RunTime=00:00:00 TimeLimit=1-00:00:00 TimeMin=N/A
   Partition=gpu AllocNode:Sid=login:0
   ReqNodeList=n1 ExcNodeList=n9
   NumNodes=2 NumCPUs=32 NumTasks=4 CPUs/Task=8
   MinCPUsNode=2 MinMemoryNode=64G MinTmpDiskNode=0
   OverSubscribe=OK Contiguous=0
   Command=/home/run Account=no
"""


@pytest.fixture
def replace_a_node(stubs, tmp_path, monkeypatch):
    """Sets n2 aside in an enclosing job, and gives the directives of the job that takes its place."""
    monkeypatch.setenv("SLURM_JOB_ID", "5")
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "2")
    monkeypatch.setattr(SlurmJob, "_await", lambda *_: [None])
    stubs(srun="", squeue="echo 'RUNNING|0|n[1-2]|None|'", scontrol="echo $* >>controlled; cat described")

    def replace(gpus="", **options):
        (tmp_path / "described").write_text(ENCLOSING + gpus)
        (job := SlurmJob({"w": 2}, exclusive=False, **options)).apply()
        job.replace(Worker("", "n2", ("5", 0, 1)), ["n2"])
        job.kill()
        return directives((tmp_path / "submitted").read_text())

    return replace


@pytest.mark.parametrize(
    ("gpus", "gres"),
    [
        ("TresPerNode=gres:gpu:4", "gpu:4"),
        ("TresPerNode=gres/gpu:mi300x=4,gres/nic:1", "gpu:mi300x:4,nic:1"),
        ("TresPerJob=gres:gpu:7", "gpu:4"),
        ("TresPerTask=cpu=8,gres/gpu=2", "gpu:4"),
        ("AllocTRES=cpu=32,node=2,gres/gpu=8", "gpu:4"),
        ("", None),
    ],
)
def test_a_replacement_is_like_the_enclosing_jobs_nodes(replace_a_node, gpus, gres):
    asked = replace_a_node(gpus, slurm_args=["--mincpus=2"])
    expected = {"nodes": "1", "partition": "gpu", "account": "lab", "time": "1-00:00:00", "mem": "64G"}
    expected |= {
        "gres": gres,
        "mincpus": "16",
        "qos": None,
        "ntasks-per-node": None,
        "exclude": "n9,n2,n[1-2]",
    }
    assert {name: asked.get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("described", "exclusive"),
    [
        ("OverSubscribe=NO", True),
        ("OverSubscribe=NO Exclusive=NO", False),
        ("OverSubscribe=NO Exclusive=NODE", True),
    ],
)
def test_a_replacement_gets_a_whole_node_and_memory_as_sbatch_takes_them(
    replace_a_node, described, exclusive
):
    asked = replace_a_node(f"{described} MinMemoryNode=62.50G")
    assert ("exclusive" in asked, asked["mem"]) == (exclusive, "64000M")


def test_the_users_options_win_but_for_their_list_of_nodes(replace_a_node):
    arguments = ["--mem-per-cpu=1G", "--nodelist=n1,n2"]
    asked = replace_a_node("TresPerNode=gres:gpu:4", gpus_per_node=1, partition="mine", slurm_args=arguments)
    assert (asked["partition"], asked["gpus-per-node"]) == ("mine", "1")
    assert not {"gres", "mem", "nodelist"} & asked.keys()


def test_a_replacement_shares_a_node_if_it_must(replace_a_node, stubs, tmp_path, monkeypatch):
    monkeypatch.setattr(slurm, "_APART_SECONDS", 0)
    stubs(squeue="case $* in *=7*) echo 'PENDING|0||Resources|';; *) echo 'RUNNING|0|n[1-2]|None|';; esac")
    replace_a_node()
    assert "update JobId=7 ExcNodeList=n9,n2\n" in (tmp_path / "controlled").read_text()
    stubs(sbatch="cat >submitted; ! grep -qF 'n[1-2]' submitted && echo 7")
    assert replace_a_node()["exclude"] == "n9,n2"


class ApiServer(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self):
        objects, name = self.server.objects, self.path.partition("?")[0].rpartition("/")[2]
        objects = self.server.jobs if self.path.startswith("/apis/batch/") else objects
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        fault = self.server.faults.pop(0) if self.server.faults else None
        if self.server.authorization not in (None, self.headers.get("Authorization")):
            fault = 401
        if self.command == "POST" and fault in (None, 504):  # It is made though the answer is late.
            fault = 409 if body["metadata"]["name"] in objects else fault
            objects[name := body["metadata"]["name"]] = body
        if self.command == "PATCH" and objects is self.server.jobs and name in objects and not fault:
            for change in body:
                objects[name]["spec"][change["path"].removeprefix("/spec/")] = change["value"]
        self.send_response(fault or (200 if name in objects or name == "pods" else 404))
        self.send_header("Retry-After", "0")
        if self.command == "DELETE" and not fault:
            objects.pop(name, None)
        items = self.server.listings.pop(0) if name == "pods" and self.server.listings else []
        data = json.dumps({"items": items, "metadata": {"uid": f"uid-{name}"}}).encode()
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_DELETE = do_PATCH = answer


@pytest.fixture
def clusters(monkeypatch):
    pytest.importorskip("kubernetes")
    monkeypatch.setattr(KubernetesJob, "_state", lambda _: None)
    monkeypatch.setattr("viceroy.inspection.serve", lambda _: None)
    servers = [http.server.HTTPServer(("127.0.0.1", 0), ApiServer) for _ in range(2)]
    for each in servers:
        each.objects, each.url = {}, f"http://127.0.0.1:{each.server_port}"
        each.jobs, each.faults, each.listings, each.authorization = {}, [], [], None
        threading.Thread(target=each.serve_forever, args=[0.01], daemon=True).start()
    yield servers
    for each in servers:
        each.shutdown()
        each.server_close()


def use_context(current, path="kubeconfig", **servers):
    config = {
        "current-context": current,
        "clusters": [{"name": name, "cluster": {"server": each.url}} for name, each in servers.items()],
        "contexts": [{"name": name, "context": {"cluster": name}} for name in servers],
    }
    Path(path).write_text(json.dumps(config))
    kube_api._configuration.cache_clear()  # As in the next process.


def pods(namespace="lab", **options):
    job = KubernetesJob(namespace, **options)
    job.add_mesh("w", 1, image_spec=ImageSpec("image"))
    return job


def test_pods_are_removed_from_the_cluster_that_has_them(clusters, monkeypatch):
    a, b = clusters
    use_context("a", a=a, b=b)
    pods().state("job.pkl")
    use_context("a", a=b)
    with pytest.raises(RuntimeError, match=f"was made on {a.url}"):
        job_load("job.pkl").kill()
    use_context("b", a=a, b=b)
    use_context("b", "other", b=b)
    monkeypatch.setenv("KUBECONFIG", "other")
    assert len(a.objects) == 2
    job_load("job.pkl").kill()
    assert not a.objects


def test_a_saved_job_is_adopted_only_in_its_cluster_and_takes_the_new_options(clusters, capsys):
    a, b = clusters
    use_context("a", a=a, b=b)
    (first := pods(attach_to="tcp://127.0.0.1:1")).state("job.pkl")
    use_context("renamed", renamed=a, b=b)
    (second := pods(attach_to="tcp://127.0.0.1:2", timeout=5)).state("job.pkl")
    assert (second.apply_id, second.gateway(None), second._timeout) == (
        first.apply_id,
        "tcp://127.0.0.1:2",
        5,
    )
    use_context("b", a=a, b=b)
    pods().state("job.pkl")
    assert "releasing the job" in capsys.readouterr().err
    assert (len(a.objects), len(b.objects)) == (0, 2)


def test_a_stored_job_that_names_no_cluster_says_when_its_pods_are_not_found(clusters, capsys):
    use_context("a", a=clusters[0])
    job = job_loads((Path(__file__).parent / "stored/kubernetes.job").read_bytes())
    assert job._kubeconfig == KubeConfig()
    job._kill()
    assert "are not in this cluster" in capsys.readouterr().err


def test_a_busy_api_server_is_asked_again(clusters):
    use_context("a", a=(server := clusters[0]))
    server.faults = [429, 503, 504]
    (job := pods()).apply()
    assert len(server.objects) == 2
    server.faults = [429, 500]
    job.kill()
    assert not server.objects
    server.faults = [403]
    with pytest.raises(RuntimeError, match="would not create secrets"):
        job.apply()


def test_a_token_file_is_read_again_when_its_token_has_expired(clusters):
    use_context("a", a=(server := clusters[0]))
    config = json.loads(Path("kubeconfig").read_text())
    config["users"] = [{"name": "me", "user": {"tokenFile": "token"}}]
    config["contexts"][0]["context"]["user"] = "me"
    Path("kubeconfig").write_text(json.dumps(config))
    job = pods()
    for token, act in [("first", job.apply), ("second", job.kill)]:
        Path("token").write_text(token)
        server.authorization = f"Bearer {token}"
        act()
    assert not server.objects


def pod(uid, waiting=None, **metadata):
    """A listing of one pod."""
    status = {"podIP": "127.0.0.1", "conditions": [{"type": "Ready", "status": str(not waiting)}]}
    status["startTime"] = "2026-01-01T00:00:00Z"
    status["containerStatuses"] = [{"state": {"waiting": {"reason": waiting}} if waiting else {}}]
    metadata |= {"name": "p", "uid": uid, "labels": {"apps.kubernetes.io/pod-index": "0"}}
    return [{"metadata": metadata, "spec": {"containers": [{}], "nodeName": uid}, "status": status}]


def test_a_pull_may_fail_for_a_while_and_a_pod_that_is_leaving_may_crash(clusters, monkeypatch):
    monkeypatch.setattr(kubernetes, "_POLL_SECONDS", 0)
    use_context("a", a=(server := clusters[0]))
    (job := pods()).apply()
    server.listings = [pod("old", "ImagePullBackOff"), pod("old")]
    (lost,) = job.workers()
    leaving = pod("old", "CrashLoopBackOff", deletionTimestamp="2999-01-01T00:00:00Z")
    server.listings = [leaving, leaving, pod("new")]
    assert job.replace(lost).host == "new"
    monkeypatch.setitem(kubernetes._PATIENCE, "ImagePullBackOff", 0)
    server.listings = [pod("new", "ImagePullBackOff")]
    with pytest.raises(RuntimeError, match="ImagePullBackOff"):
        job.workers()
    assert not server.objects


def test_a_new_pod_on_a_dead_node_is_deleted_and_one_that_is_starting_is_not(clusters, monkeypatch):
    monkeypatch.setattr(kubernetes, "_POLL_SECONDS", 0)
    monkeypatch.setattr(kubernetes, "_UNSEEN_SECONDS", 0)
    use_context("a", a=(server := clusters[0]))
    (job := pods()).apply()
    placed = {"phase": "Pending", "conditions": [{"type": "PodScheduled", "status": "True"}]}
    unseen = [pod("dead")[0] | {"status": placed}]
    starting = [pod("new")[0] | {"status": placed | {"startTime": "2026-01-01T00:00:00Z"}}]
    server.listings, deleted = [unseen, starting, pod("new")], []
    monkeypatch.setattr(job, "_delete", lambda kind, name, uid, **options: deleted.append((uid, options)))
    assert [worker.host for worker in job.workers()] == ["new"]
    assert deleted == [("dead", {"gracePeriodSeconds": 0})]


def test_a_clients_certificates_outlive_its_process():
    pytest.importorskip("kubernetes")
    cluster = {
        "server": "https://127.0.0.1:1",
        "certificate-authority-data": base64.b64encode(b"ca").decode(),
    }
    config = {"current-context": "a", "clusters": [{"name": "a", "cluster": cluster}]}
    config["contexts"] = [{"name": "a", "context": {"cluster": "a"}}]
    code = f"""if True:
        import kubernetes
        from viceroy.job.kubernetes import *
        kubernetes.config.load_kube_config_from_dict({config}, None, c := kubernetes.client.Configuration())
        KubernetesJob("lab", kubeconfig=KubeConfig.from_config(c)).dump("job.pkl")
    """
    subprocess.run([sys.executable, "-c", code], check=True)
    assert Path(job_load("job.pkl")._api.client().configuration.ssl_ca_cert).read_bytes() == b"ca"


ME = [{"apiVersion": "v1", "kind": "Pod", "name": "me", "uid": "1"}]


@pytest.fixture
def in_a_pod(clusters, monkeypatch):
    """Gives the cluster's API server."""
    claims = {"kubernetes.io": {"namespace": "lab", "pod": {"name": "me", "uid": "1"}}}
    token = base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip("=")

    def load(configuration):
        configuration.host, configuration.api_key = clusters[0].url, {"BearerToken": f"bearer a.{token}.c"}

    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setattr("kubernetes.config.load_incluster_config", load)
    monkeypatch.setattr(os, "ctermid", lambda: "no terminal")
    return clusters[0]


def launched(**options):
    (job := make_job(RunConfig(launcher="kubernetes", image="i", namespace="lab", **options))).apply()
    return job


def owners_of(objects):
    return [each["metadata"].get("ownerReferences") for each in objects.values()]


def test_a_controllers_pod_owns_what_is_not_to_outlive_it(in_a_pod, capsys):
    def owners(_):
        made, in_a_pod.objects = in_a_pod.objects, {}
        return owners_of(made)

    assert owners(pods().state(None)) == [ME, ME]
    assert owners(launched(detach=True)) == owners(pods().state("job.pkl")) == [None, None]
    assert owners(pods().apply()) == owners(pods("another").state(None)) == [None, None]
    assert not in_a_pod.jobs
    for faults in ([403], [None, 403]):  # A Role that cannot make a lease, or cannot renew one.
        in_a_pod.faults = faults
        assert owners(launched()) == [ME, ME]
        assert "the workers stay until" in capsys.readouterr().err


def test_a_controller_that_ctrl_z_can_stop_takes_no_lease(in_a_pod, monkeypatch):
    master, slave = os.openpty()
    with open(master), open(slave):
        monkeypatch.setattr(os, "ctermid", lambda: os.ttyname(slave))
        launched()
    assert (owners_of(in_a_pod.objects), in_a_pod.jobs) == ([ME, ME], {})


def test_a_renewal_that_fails_is_repeated_at_once(in_a_pod, monkeypatch):
    monkeypatch.setattr(kubernetes, "_RENEW_AGAIN_SECONDS", 0)
    monkeypatch.setattr(kubernetes.KubernetesJob, "_manifests", lambda _: [])  # Only the lease asks.
    in_a_pod.faults = [None, None, 403, 403, None]
    job = launched()
    until(lambda: not in_a_pod.faults)
    job.kill()


def test_a_controller_in_a_pod_renews_a_lease_that_owns_its_workers(in_a_pod, monkeypatch):
    monkeypatch.setattr(kubernetes, "LEASE_SECONDS", 1)
    job = launched()
    ((name, lease),) = in_a_pod.jobs.items()
    reference = [{"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": f"uid-{name}"}]
    assert (owners_of(in_a_pod.jobs), owners_of(in_a_pod.objects)) == ([ME], [reference, reference])
    assert (lease["spec"]["parallelism"], lease["spec"]["ttlSecondsAfterFinished"]) == (0, 0)
    first = lease["spec"]["activeDeadlineSeconds"]
    until(lambda: lease["spec"]["activeDeadlineSeconds"] > first)
    job.kill()
    assert not in_a_pod.jobs | in_a_pod.objects


def test_a_templates_empty_fields_are_absent_and_wrong_ones_are_named(dry_run, tmp_path, capsys):
    pytest.importorskip("yaml")
    flags, template = "--launcher kubernetes --pod-template pod.yaml", tmp_path / "pod.yaml"
    spec = "spec:\n  volumes:\n  affinity:\n  containers:\n  - image: x\n    resources:\n"
    for metadata in ("metadata:\n", "metadata:\n  labels:\n"):
        template.write_text(metadata + spec)
        secret, _ = json.loads(dry_run(flags).out)["items"]
        assert json.loads(secret["stringData"]["hosts.json"])["directory"] == str(tmp_path)
    template.write_text("metadata: text\n" + spec)
    assert main(["train", "--dry-run", *flags.split()]) == 2
    assert "of the wrong kind" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["cuda", "rocm"])
def test_an_image_has_the_kubernetes_client_and_the_models(kind):
    recipe = Path(__file__).parents[2] / f"deploy/Containerfile.{kind}"
    assert "viceroy[kubernetes,models]" in recipe.read_text()
