"""Each example trains a transformer, and compares its losses with those of one process."""

import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples" / "tensor"
NAMES = ["data_parallel", "tensor_parallel", "pipeline"]


@pytest.mark.parametrize("name", NAMES)
def test_example(name, capsys):
    """In this process, which has imported torch already and has a warm fork server."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "this function cannot be replayed")
        names = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    names["procs"].stop().get(60)
    assert capsys.readouterr().out.endswith("The losses match\n")


@pytest.mark.heavy
@pytest.mark.parametrize("name", NAMES)
def test_example_as_a_program(name):
    command = [sys.executable, EXAMPLES / f"{name}.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.endswith("The losses match\n")
