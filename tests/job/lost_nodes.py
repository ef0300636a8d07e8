"""Runs with one copy of the model, on two nodes of a test cluster, that lose a node."""

import shutil
import sys
from pathlib import Path

import torch
from cluster import FOR_EVER, calm_digest, sh, viceroy
from runs import torchrun_environment
from safetensors.torch import load_file

from viceroy.storage.checkpoint_files import read_model

SCRIPT = Path(__file__).with_name("stock_trainer.py")


def host_of(run, rank):
    return [e["host"] for e in run.all("proc_started") if e["role"] == "trainer" and e["rank"] == rank][-1]


def check_one_copy(start, home, flags, lose):
    """`lose` is given the name of a host."""
    sharded = ["--procs-per-replica", 2, "--global-batch", 4]
    run = start(*flags, "--replicas", 1, "--hosts-per-replica", 2, *sharded, *FOR_EVER)
    run.wait_for("commit", lambda event: event["step"] > 50)
    lose(host_of(run, 1))
    assert run.wait_for("restored")["tier"] == "parity"
    run.wait_for("caught_up")
    viceroy(home, "stop", run.out)
    run.finish(130)
    last = run.all("checkpoint")[-1]
    calm_digest(home, last["step"], *sharded)
    expected = load_file(home / "calm/model/model.safetensors")
    torch.testing.assert_close(read_model(last["path"]), expected, rtol=0, atol=0)


def check_stock_script(start, home, flags, lose):
    """All nodes must see `home`."""
    (calm := home / "calm").mkdir()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    variables = torchrun_environment() | {"OMP_NUM_THREADS": "1"}
    sh(*torchrun, "--nproc-per-node=2", SCRIPT, cwd=calm, env=variables)
    shutil.copy(SCRIPT, home)
    (home / "hold").touch()
    group = ["--nnodes", 2, "--nproc-per-node", 1, "--setup", "export OMP_NUM_THREADS=1"]
    run = start(*flags, *group, script=[SCRIPT.name])
    run.wait_until((home / "holding").exists)
    lose(host_of(run, 0))
    run.wait_for("failure")
    (home / "hold").unlink()
    assert run.wait_for("restored")["tier"] == "parity"
    run.finish()
    torch.testing.assert_close(*(torch.load(each / "weights.pt") for each in (home, calm)), rtol=0, atol=0)
