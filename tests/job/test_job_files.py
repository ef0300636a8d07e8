"""What a job's file holds, and that the files of every release still open."""

import collections
import json
import pickle
from pathlib import Path

import pytest

from viceroy.job import LocalJob, LoginJob, ProcessJob, SSHJob, job_loads
from viceroy.job.kubernetes import KubernetesJob

STORED = Path(__file__).parent / "stored"
SCHEDULERS = ["slurm", "ssh", "kubernetes", "skypilot"]


def contents(value):
    """All that an object holds, in a form that can be compared. It shares no code with the file format."""
    if isinstance(value, dict):
        return type(value), [(key, contents(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), list(map(contents, value))
    if type(value).__module__.startswith("viceroy"):
        return type(value), {name: contents(item) for name, item in vars(value).items() if name != "_lock"}
    return type(value), value


@pytest.mark.parametrize(
    ("name", "detail"), [("slurm", "--partition=batch"), ("ssh", "-- beta"), ("kubernetes", "my/image")]
)
def test_a_description_of_format_1_opens(name, detail):
    assert detail in job_loads((STORED / f"{name}.job").read_bytes()).dry_run()


@pytest.mark.parametrize("name", SCHEDULERS)
def test_an_allocation_of_format_1_becomes_plain_data_and_loses_nothing(name):
    job = job_loads((STORED / f"{name}-applied.job").read_bytes())
    assert (job.apply_id, job.credentials, job.sidecar.needs) == ("0123abcd", (b"ca", b"key"), "/runs/a")
    assert (
        str(job)
        == {
            "slurm": "SLURM job 7",
            "ssh": "the workers on alpha",
            "kubernetes": "the pods of viceroy-0123abcd in lab",
            "skypilot": "the SkyPilot cluster mine",
        }[name]
    )
    saved = job.dumps()
    assert json.loads(saved)["format"] == 2
    assert b"pickle" not in saved
    assert b"viceroy.job" not in saved
    assert contents(job_loads(saved)) == contents(job)
    assert contents(job_loads((STORED / f"{name}-applied.json").read_bytes())) == contents(job)


@pytest.mark.parametrize("job", [ProcessJob({"a": 1}, {"A": "\udcff"}), LocalJob(["x"])], ids=str)
def test_a_local_job_is_plain_data(job):
    assert b"pickle" not in job.dumps()
    assert contents(job_loads(job.dumps())) == contents(job)


def test_a_users_values_are_not_taken_for_the_formats_own():
    job, odd = KubernetesJob("lab"), {"$": "pickle", "data": "text"}
    template = {"metadata": {"annotations": odd}, "spec": {"containers": [{"image": "i"}]}}
    job.add_mesh("w", 1, pod_template=template, labels=collections.OrderedDict(a="b"))
    job.notes = {1: (2, b"\xff"), "set": {3}}
    assert contents(job_loads(job.dumps())) == contents(job)


def test_a_class_of_the_users_own_comes_back_with_its_code():
    class Mine(LoginJob):
        def _start_host(self, host):
            return SSHJob

    (job := Mine()).add_mesh("w", ["alpha"])
    job.itself = job
    loaded = job_loads(job.dumps())
    assert (loaded.dry_run(), loaded._start_host("alpha"), loaded.itself) == ("alpha", SSHJob, loaded)


def test_what_is_not_a_whole_job_is_refused_with_the_cause():
    good = ProcessJob({"a": 1}).dumps()
    for data, cause in [
        (b"", "not a job"),
        (pickle.dumps(1), "not a job"),
        (b'{"format": 2, "job": 5}', "not a job"),
        (good.replace(b'"format": 2', b'"format": 3'), "format 3"),
        (good.replace(b"ProcessJob", b"OtherJob"), "does not know the kind 'OtherJob'"),
        (good[:-9], "cannot be read"),
        ((STORED / "ssh.job").read_bytes()[:-9], "cannot be read"),
    ]:
        with pytest.raises(ValueError, match=cause):
            job_loads(data)
