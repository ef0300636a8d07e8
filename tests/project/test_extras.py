"""Every optional part is an extra, and a missing one names a command that installs it."""

import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from fake_logs import FakeLog

from viceroy._base.extras import EXTRAS

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
WITHOUT = """
import importlib.metadata as metadata, sys
names = "kubernetes matplotlib mlflow opentelemetry s3fs sky tensorboard torchao torchshow transformers wandb"
for name in [*names.split(), "yaml"]:
    sys.modules[name] = None
version = metadata.version
metadata.version = lambda name: version("absent" if name == "torchtitan" else name)
from viceroy.cli import main
"""
USES = [
    ("figures", "main('report . --out r.png'.split())"),
    ("fp8", "main('train --precision fp8'.split())"),
    ("models", "open('config.json', 'w').write('{}'); main('train --model .'.split())"),
    ("kubernetes", "main('train --launcher kubernetes --image i'.split())"),
    ("mlflow", "main('train --report-to mlflow'.split())"),
    ("opentelemetry", "from viceroy.actor import get_meter; get_meter()"),
    ("s3", "main('train --checkpoint-dir s3://bucket/run'.split())"),
    ("show", "from viceroy.tensor import show; show(1)"),
    ("skypilot", "main('train --launcher skypilot --resource a=b --dry-run'.split())"),
    ("skypilot", "from viceroy.job import SkyPilotJob; SkyPilotJob({'hosts': 1}).apply()"),
    ("tensorboard", "main('report . --tensorboard tb'.split())"),
    ("titan", "import viceroy.titan"),
    ("wandb", "main('report . --report-to wandb'.split())"),
]


def test_the_package_and_the_manual_have_the_same_extras():
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"] == EXTRAS
    assert {extra for extra, _ in USES} == set(EXTRAS)
    for extra in EXTRAS:
        assert f"| `{extra}` |" in (ROOT / "docs/install.md").read_text()


@pytest.mark.parametrize(("extra", "use"), USES)
def test_a_missing_one_names_its_packages_and_this_python(extra, use, tmp_path):
    FakeLog(tmp_path).write()
    done = subprocess.run([sys.executable, "-c", WITHOUT + use], cwd=tmp_path, capture_output=True, text=True)
    assert shlex.join([sys.executable, "-m", "pip", "install", *EXTRAS[extra]]) in done.stderr
