"""A run on Weights & Biases or MLflow stays one run. scripts/test-frameworks.sh installs them."""

import pytest
from stock_runs import HERE, PATIENCE, quickly, under_viceroy

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(2 * PATIENCE)]


@pytest.mark.parametrize(
    ("script", "preload", "metric", "steps"),
    [
        (["with_hf_trainer.py"], "transformers.trainer", "loss", range(1, 17)),
        (["with_lightning.py", "lightning.pytorch"], "lightning.pytorch", "loss_step", range(39)),
    ],
    ids=["trainer", "lightning"],
)
def test_one_run_through_kills(tmp_path, script, preload, metric, steps):
    kills = ["logged step 5", "logged step 11"]
    run = under_viceroy(
        tmp_path / "viceroy", [HERE / script[0], *script[1:], "logged"], kills, quickly([preload]), ranks=1
    )
    assert len(run.all("restored")) == 2
    # Offline, each start writes a file of its own, and `wandb sync` joins those that have the same id.
    files = list(run.folder.glob("wandb/offline-run-*/run-*.wandb"))
    assert len(files) == 3
    assert len({path.name for path in files}) == 1
    (logged,) = run.folder.glob(f"mlruns/*/*/metrics/{metric}")
    assert {int(line.split()[2]) for line in logged.read_text().splitlines()} == set(steps)
    assert "status: 3" in (logged.parents[1] / "meta.yaml").read_text()  # Finished.
