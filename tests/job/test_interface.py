"""Kubernetes and SkyPilot name a node by its main address, and the links must use the job's interface."""

import json
import subprocess
import sys
import types

import pytest

from viceroy.job import SkyPilotJob
from viceroy.job.kubernetes import ImageSpec, KubernetesJob

pytestmark = pytest.mark.slow


def pods(port, monkeypatch):
    job = KubernetesJob("lab", interface="lo")
    job.add_mesh("w", 1, image_spec=ImageSpec("image"), port=port)
    pod = {
        "metadata": {"name": "w-0", "uid": "1"},
        "spec": {"containers": [{}], "nodeName": "node"},
        "status": {"podIP": "localhost", "conditions": [{"type": "Ready", "status": "True"}]},
    }
    monkeypatch.setattr(job, "_pods", lambda mesh: {0: pod})
    monkeypatch.setattr(job, "gateway", lambda worker: None)  # As for a client inside the cluster.
    return job


def cloud(port, monkeypatch):
    job = SkyPilotJob({"w": 1}, monarch_port=port, interface="lo")
    handle = types.SimpleNamespace(stable_internal_external_ips=[("localhost", None)])
    record = types.SimpleNamespace(status=types.SimpleNamespace(name="UP"), handle=handle)
    monkeypatch.setattr(job, "_record", lambda: record)
    monkeypatch.setattr(job, "_task_state", lambda: "RUNNING")
    return job


@pytest.mark.parametrize("make_job", [pods, cloud])
def test_a_worker_is_attached_at_its_address_on_the_interface(make_job, monkeypatch):
    (first := make_job(1, monkeypatch))._new_credentials()
    command = [sys.executable, "-m", "viceroy.job.worker"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            process.stdin.write(first._settings(port=0, bind="127.0.0.1", interface="lo"))
            process.stdin.flush()
            address = json.loads(process.stdout.readline().partition(b" ")[2])["address"]
            job = make_job(int(address.rpartition(":")[2]), monkeypatch)
            job.credentials = first.credentials
            (worker,) = job.workers()
            assert worker.address == address == f"tcp://127.0.0.1:{address.rpartition(':')[2]}"
            assert job.attach([worker]).agent_pids().get(30)
        finally:
            process.terminate()
