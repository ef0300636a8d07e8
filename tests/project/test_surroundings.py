"""The main job and the examples, with no privileges, few descriptors, and spaces and accents in paths."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from runs import Run, check_ledger, kill

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def cramped(tmp_path):
    """A folder, and what goes before a command."""
    (folder := tmp_path / "données d'été").mkdir()
    user = ["unshare", "--map-user=1000", "--map-group=1000"] if os.geteuid() == 0 else []
    if subprocess.run([*user, "true"], check=False).returncode:
        pytest.skip("cannot give up root here")
    places = [f"{name}={folder}" for name in ("HOME", "TMPDIR", "XDG_CACHE_HOME")]
    return folder, [*user, "prlimit", "--nofile=128:128", "env", "LC_ALL=C", *places]


def test_the_main_job(cramped):
    folder, before = cramped
    flags = "--replicas 4 --min-replicas 4 --steps 80 --seq-len 16 --checkpoint-every 40"
    run = Run(folder, *flags.split(), out="résultat 1", before=before)
    try:
        run.wait_for("commit")
        kill(run.pid("trainer", replica=1))
        run.finish()
    finally:
        run.close()
    assert run.all("healed")
    assert run.all("checkpoint")
    check_ledger(run)


@pytest.mark.parametrize("name", ["ping_pong", "parameter_server", "supervision_tree"])
def test_an_actor_example_says_the_same(cramped, name):
    folder, before = cramped
    script = shutil.copy(EXAMPLES / f"{name}.py", folder / "café crème.py")
    said = [
        subprocess.run([*prefix, sys.executable, script], cwd=folder, capture_output=True, timeout=120)
        for prefix in ([], before)
    ]
    assert said[1].returncode == 0, said[1].stderr
    assert said[1].stdout.splitlines()[-1] == said[0].stdout.splitlines()[-1]
