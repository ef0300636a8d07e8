"""Runs the transfer suite, which ships with `viceroy doctor`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from viceroy import gpu
from viceroy.doctor.report import gpu_count
from viceroy.doctor.suite import CHECKS

BUILD = Path(__file__).parents[2] / "build"
# A GPU build of torch sets the platform once it is imported, even on a machine with no GPU.
needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not gpu_count(), reason="needs a GPU")]


def python(*arguments, before=(), status=0, timeout=200, **variables):
    command = [*before, sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def suite(*arguments, **options):
    """Returns what it warned of."""
    done = python("-m", "viceroy.doctor.suite", *arguments, **options)
    assert done.stdout.count("\nok ") >= (1 if "--only" in arguments else len(CHECKS))
    return done.stderr


def stand_in(major=7):
    """The variables under which the stand-in for the HIP runtime is the GPU."""
    if not (folder := BUILD / f"hip-{major}").exists():
        pytest.skip("needs scripts/setup.sh --tests")
    if gpu_count() or gpu.platform() == "rocm" or os.path.exists("/dev/nvidiactl"):
        pytest.skip("the real runtime would be found first")
    return {"GPU_PLATFORM": "rocm", "ROCM_PATH": str(folder), "XDG_CACHE_HOME": str(folder / "cache")}
