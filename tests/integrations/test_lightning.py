import csv

import pytest
from stock_runs import HERE, PATIENCE, board, check_through_kills, quickly, under_viceroy

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2 * PATIENCE)]
SCRIPT = [HERE / "with_lightning.py", "lightning.pytorch"]
PRELOAD = ["lightning.pytorch"]


def everywhere(name):
    """An epoch has 7 steps, and step 21 is the last."""
    return [
        f"{name} {place}" for place in ("saving 7", "step 8", "step 12", "evaluation 14", "after training")
    ]


def rows(folder):
    (path,) = folder.rglob("metrics.csv")
    with path.open() as file:
        return {tuple(row.items()) for row in csv.DictReader(file)}


@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.heavy)])
def test_lightning_ends_as_under_torchrun_through_kills(tmp_path, whole):
    kills = everywhere("best") if whole else ["best saving 7", "best step 12"]
    run = check_through_kills(tmp_path, [*SCRIPT, "best"], kills, PRELOAD, forked=not whole)
    assert board(run.folder, "loss_step") == board(tmp_path / "torchrun", "loss_step")
    assert rows(run.folder) == rows(tmp_path / "torchrun")


@pytest.mark.heavy
def test_streams_workers_manual_optimization_and_a_demo_under_the_older_name(tmp_path):
    kills = [
        "stream step 4",
        "stream step 8",
        "workers step 10",
        "manual step 11",
        "manual step 15",
        "demo step 10",
    ]
    script = [SCRIPT[0], "pytorch_lightning", "stream", "workers", "manual", "demo"]
    check_through_kills(tmp_path, script, kills, ["pytorch_lightning"])


@pytest.mark.heavy
def test_both_versions_of_fsdp(tmp_path):
    kills = ["fsdp saving 7", "fsdp step 12", "fsdp evaluation 14", "sharded step 8", "sharded step 12"]
    check_through_kills(tmp_path, [*SCRIPT, "fsdp", "sharded"], kills, PRELOAD)


@pytest.mark.heavy
def test_a_feature_that_cannot_be_restored_is_named_and_runs(tmp_path):
    run = under_viceroy(tmp_path / "viceroy", [*SCRIPT, "unknown"], flags=quickly(PRELOAD), ranks=1)
    assert "reload_dataloaders_every_n_epochs" in str(run.all("unprotected"))
    assert not run.all("protected")
    assert (run.folder / "result-unknown-0.json").exists()
