"""The real SDK builds and validates each task. The calls that would reach a cloud run it on this machine."""

import inspect
import os
import shutil
import signal
import socket
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
from cluster import AWKWARD, SMALL, calm_digest, until

from viceroy.cli import main
from viceroy.job import SkyPilotJob, exec_command, skypilot
from viceroy.runlog.events import Checkpoint, Event, Restored
from viceroy.runlog.summary import last_event

pytestmark = pytest.mark.heavy
sky = None
INFRA = {"infra": "kubernetes"}  # With no cloud named, the SDK looks for credentials.


class Cloud:
    """Each node is a process group with a home folder and a loopback address of its own."""

    def __init__(self, folder):
        self.folder, self.clusters, self.tasks, self.serial = folder, {}, [], 1
        self.cancelled, self.autostops = [], {}
        self.task_states, self.pending_endpoints = [], 0  # What is answered first.

    def launch(self, task, cluster_name, idle_minutes_to_autostop, down):
        task.validate()
        self.tasks.append(task)
        nodes = self.clusters[cluster_name] = {}
        for _ in range(task.num_nodes):
            self.serial += 1
            home, address = self.folder / f"node{self.serial}", f"127.0.0.{self.serial}"
            for target, source in task.file_mounts.items():
                (path := home / target.removeprefix("~/")).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source, path)
                if target.endswith(".json"):  # These nodes share their ports, as real ones do not.
                    path.write_text(path.read_text().replace("{", f'{{"bind": "{address}", ', 1))
            with (home / "log").open("w") as log:
                nodes[address] = subprocess.Popen(
                    ["bash", "-c", f"{task.setup or ''}\n{task.run}"],
                    cwd=home,
                    env={**os.environ, "HOME": str(home)},
                    stdout=log,
                    start_new_session=True,
                )

        return 1, None

    def status(self, names, refresh, all_users):
        if (nodes := self.clusters.get(names[0])) is None:
            return []
        whole = all(node.poll() is None for node in nodes.values())
        handle = types.SimpleNamespace(stable_internal_external_ips=[(address, None) for address in nodes])
        status = sky.ClusterStatus.UP if whole else sky.ClusterStatus.INIT
        return [types.SimpleNamespace(status=status, handle=handle)]

    def job_status(self, cluster_name, job_ids):
        return {1: sky.JobStatus(self.task_states.pop(0) if self.task_states else "RUNNING")}

    def autostop(self, cluster_name, idle_minutes, down):
        if self.autostops is None:
            raise sky.exceptions.NotSupportedError("Autodown is not supported")
        self.autostops[cluster_name] = idle_minutes, down

    def tail_logs(self, cluster_name, job_id, follow, tail, output_stream):
        output_stream.write("no such package\n")

    def api_cancel(self, request_ids, silent):
        self.cancelled.append(request_ids)

    def endpoints(self, cluster, port):
        if self.pending_endpoints:
            self.pending_endpoints -= 1
            return {}
        return {port: f"{next(iter(self.clusters[cluster]))}:{port}"}

    def preempt(self, node):
        if node.poll() is None:
            os.killpg(node.pid, signal.SIGTERM)
            node.wait()

    def down(self, cluster_name):
        for node in self.clusters.pop(cluster_name).values():
            self.preempt(node)


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    global sky
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SKYPILOT_DISABLE_USAGE_COLLECTION", "1")
    monkeypatch.chdir(tmp_path)
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("run it under scripts/isolated.sh, so that the SDK can reach nothing")
    catalog = tmp_path / ".sky/catalogs/v8/common/accelerators.csv"
    catalog.parent.mkdir(parents=True)
    catalog.write_text("AcceleratorName,Clouds\nH100,\"['Kubernetes']\"\n")
    sky, cloud = pytest.importorskip("sky"), Cloud(tmp_path)

    def fake(name):
        signature = inspect.signature(getattr(sky, name))
        return lambda *args, **options: (
            signature.bind(*args, **options) and getattr(cloud, name)(*args, **options)
        )

    for name in (
        "launch",
        "status",
        "job_status",
        "tail_logs",
        "api_cancel",
        "endpoints",
        "autostop",
        "down",
    ):
        monkeypatch.setattr(sky, name, fake(name))
    for name in ("get", "stream_and_get"):
        monkeypatch.setattr(sky, name, lambda answer: answer)
    monkeypatch.setattr(skypilot, "_POLL_SECONDS", 0)
    yield cloud
    left = list(cloud.clusters)
    for name in left:
        cloud.down(name)
    assert not left


@pytest.mark.parametrize("outside", [False, True])
def test_launch_attach_replace_and_tear_down(cloud, capfd, outside):
    def make():
        resources = sky.Resources(infra="kubernetes", accelerators="H100:8", use_spot=True)
        options = {"wrapper": ["env", f"X={AWKWARD}"], "out_of_cluster": outside}
        return SkyPilotJob(
            {"w": 2}, resources, python_exe=sys.executable, setup_commands="touch ready", **options
        )

    cloud.task_states, cloud.pending_endpoints = ["PENDING", "SETTING_UP"], 2
    assert exec_command(make().state().w, ["sh", "-c", 'test -f ready && echo "$X"']).get() == 0
    assert capfd.readouterr().out == f"{AWKWARD}\n" * 2
    assert not cloud.task_states
    (job := make()).state()
    (task,) = cloud.tasks
    assert [(each.accelerators, each.ports) for each in task.resources] == [
        ({"H100": 8}, ["22222"] if outside else None)
    ]
    assert "PRIVATE" not in str(task.to_yaml_config()) + job.dry_run()

    before = job.workers()
    cloud.preempt(cloud.clusters[job.cluster_name][before[1].host])
    after = [job.replace(worker) for worker in before]
    assert len(cloud.tasks) == 2
    assert len({worker.address for worker in before + after}) == 4
    assert exec_command(job.attach(after), ["true"]).get() == 0
    job.kill()


def test_training_resumes_on_a_new_cluster_after_a_preemption(cloud, tmp_path):
    (tmp_path / "small.toml").write_text(SMALL)
    out = tmp_path / "run"

    def preempt():
        until(lambda: last_event(out, Checkpoint))
        (nodes,) = cloud.clusters.values()
        cloud.preempt(list(nodes.values())[1])

    flags = "train --config small.toml --launcher skypilot --resource infra=kubernetes --gpus-per-node 1"
    flags += " --gpu-type H100 --replicas 2 --min-replicas 2 --steps 600 --checkpoint-every 50 --out run"
    flags += f" --mount {tmp_path}=gs://my-bucket"  # These nodes see that folder anyway.
    with ThreadPoolExecutor() as pool:
        preempted = pool.submit(preempt)
        assert main([*flags.split(), "--python", sys.executable]) == 0
        preempted.result()
    assert len(cloud.tasks) == 2
    assert list(cloud.autostops.values()) == [(5, True)]
    for task in cloud.tasks:
        bucket = task.storage_mounts[str(tmp_path)]
        assert (bucket.source, bucket.mode) == ("gs://my-bucket", sky.StorageMode.MOUNT)
    assert last_event(out, Restored).step >= 50
    assert list(last_event(out, Event).digests.values()) == [calm_digest(tmp_path, 600)] * 2


def of_a_run(folder, **resources):
    job = SkyPilotJob({"w": 2}, resources | INFRA, python_exe=sys.executable, out_of_cluster=True)
    job.dedicate(folder / "job.json", transient=True)
    job.apply()
    return job


def test_a_runs_cluster_is_idle_and_due_for_autodown_only_once_its_controller_is_silent(
    cloud, tmp_path, monkeypatch
):
    monkeypatch.setattr(skypilot, "LEASE_SECONDS", 15)
    job = of_a_run(tmp_path)
    first = job.workers()
    job.attach(first).initialized.get()
    cloud.autostops.clear()
    cloud.preempt(cloud.clusters[job.cluster_name][first[1].host])
    job.attach([job.replace(first[0])]).initialized.get()  # The other is a spare, which nobody asks for.
    nodes = list(cloud.clusters[job.cluster_name].values())
    with pytest.raises(subprocess.TimeoutExpired):
        nodes[1].wait(20)
    assert exec_command(job.attach(job.workers()), ["true"]).get() == 0
    job._launches += 1  # It renews no more.
    assert [node.wait(40) for node in nodes] == [0, 0]  # SkyPilot calls a cluster idle when its task ends.
    assert cloud.autostops == {job.cluster_name: (5, True)}
    job.kill()


def test_a_successor_holds_the_lease_of_a_cluster_that_was_launched_again(cloud, tmp_path, monkeypatch):
    job, held = of_a_run(tmp_path), []
    monkeypatch.setattr(skypilot._lease, "hold", lambda hosts, *_: held.append([key for _, key in hosts]))
    first = job.workers()
    cloud.preempt(cloud.clusters[job.cluster_name][first[1].host])
    known = first + [job.replace(worker) for worker in first]  # As the manager keeps them.
    held.clear()
    job.attach(known)
    job.kill()
    assert held == [[(2, 0), (2, 1)]]


def test_autodown_yields_to_the_user_and_to_a_cloud_that_lacks_it(cloud, tmp_path, capsys):
    of_a_run(tmp_path, autostop=False).kill()
    (job := SkyPilotJob({"w": 1}, INFRA, python_exe=sys.executable)).apply()
    job.kill()
    assert not cloud.autostops
    cloud.autostops = None
    of_a_run(tmp_path).kill()
    assert "will stay up if this machine is lost" in capsys.readouterr().err


def test_a_failed_setup_is_quoted_and_its_cluster_is_torn_down(cloud):
    cloud.task_states = ["SETTING_UP", "FAILED_SETUP"]
    with pytest.raises(RuntimeError, match="ended as FAILED_SETUP: no such package"):
        SkyPilotJob({"w": 1}, python_exe=sys.executable).state()
    assert not cloud.clusters


def test_an_interrupted_launch_that_has_no_cluster_yet_is_cancelled(cloud, monkeypatch):
    def interrupt(request):
        raise KeyboardInterrupt

    monkeypatch.setattr(cloud, "launch", lambda *_, **__: "request-1")
    monkeypatch.setattr(sky, "stream_and_get", interrupt)
    with pytest.raises(KeyboardInterrupt):
        SkyPilotJob({"w": 1}).state()
    assert cloud.cancelled == ["request-1"]


def test_bad_resources_and_a_strangers_cluster_are_refused(cloud):
    with pytest.raises(RuntimeError, match="cpus"):
        SkyPilotJob({"w": 1}, {"cpus": "many"}).state()
    cloud.clusters["theirs"] = {}
    with pytest.raises(RuntimeError, match="is not this job's"):
        SkyPilotJob({"w": 1}, cluster_name="theirs").state()
    del cloud.clusters["theirs"]
