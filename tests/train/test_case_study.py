"""bench/case_study: its launch files, its verdict, and the command at a small size."""

import importlib
import json
import subprocess
import sys
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import pytest
from runs import PATIENCE, command

from viceroy.train.settings import make_config

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
STUDY = ROOT / "bench/case_study"


def dry_run(name, gpus, out):
    path = STUDY / name
    assert path.read_text().startswith("# NOT RUN")
    config = make_config(**tomllib.loads(path.read_text()))
    assert config.shape.parameters == 8_030_261_248
    assert config.replicas * config.procs_per_replica == gpus
    done = command("train", "--config", path, "--dry-run", "--out", out)
    assert done.returncode == 0, done.stderr
    assert not out.exists()
    return done.stdout


def test_the_slurm_file_asks_for_128_gpus(tmp_path):
    lines = dry_run("mi300-slurm.toml", 128, tmp_path / "run").splitlines()
    assert {"#SBATCH --nodes=16", "#SBATCH --gpus-per-node=8", "#SBATCH --exclusive"} <= set(lines)


def test_the_kubernetes_file_asks_for_256_gpus(tmp_path):
    items = json.loads(dry_run("mi355-kubernetes.toml", 256, tmp_path / "run"))["items"]
    (pods,) = (item["spec"] for item in items if item["kind"] == "StatefulSet")
    assert pods["replicas"] == 32
    assert pods["template"]["spec"]["containers"][0]["resources"]["limits"] == {"amd.com/gpu": "8"}


def test_the_page_has_the_projection_that_the_files_give():
    table = subprocess.check_output([sys.executable, STUDY / "projection.py"], text=True, timeout=PATIENCE)
    assert len(table.splitlines()) == 4
    assert table in (ROOT / "docs/case-study.md").read_text()


@pytest.fixture
def results(monkeypatch):
    monkeypatch.syspath_prepend(STUDY)
    return importlib.import_module("results")


def test_each_miss_is_named(results, tmp_path):
    def log(loss, *more, faults=2):
        events = [
            {"event": "run_started", "config": {"steps": 40}},
            *({"event": "fault_injected", "kind": kind} for kind in ["kill", "comm-abort"] * faults),
            {"event": "evaluated", "step": 20, "loss": 2.0},
            {"event": "evaluated", "step": 40, "loss": loss},
            *({"event": kind} for kind in more),
        ]
        (tmp_path / "events.jsonl").write_text("\n".join(map(json.dumps, events)))
        return results.Log(tmp_path)

    calm = log(2.0, faults=0)
    assert results.misses(calm, log(2.039, "failure")) == []
    assert "+2.05%" in results.misses(calm, log(2.041))[0]
    assert "-2.05%" in results.misses(calm, log(1.959))[0]
    assert "nan" in results.misses(calm, log(None))[0]
    assert "restarted" in results.misses(calm, log(2.0, "restored"))[0]
    assert "too few" in results.misses(calm, log(2.0, faults=1))[0]
    assert "no faults" in results.misses(log(2.0, "failure"), log(2.0))[0]


@pytest.mark.heavy
@pytest.mark.timeout(900)
def test_the_command_trains_twice_draws_and_exits_by_its_verdict(results, tmp_path):
    small = ["--procs-per-replica", "2", "--steps", "100", "--sync-every", "5"]
    done = subprocess.run(
        [sys.executable, STUDY / "main.py", "--out", tmp_path, *small],
        capture_output=True,
        text=True,
        check=False,
    )
    calm, faulty = results.Log(tmp_path / "calm"), results.Log(tmp_path / "faulty")
    assert faulty.all("rejoined")
    assert min(count for _, count in faulty.active()) < 4 == min(count for _, count in calm.active())
    assert results.table(calm, faulty) in done.stdout
    assert done.returncode == bool(results.misses(calm, faulty)), done.stderr
    for name, lines in [("loss.svg", 4), ("replicas.svg", 2)]:
        assert len(ElementTree.parse(tmp_path / name).findall("{*}polyline")) == lines
