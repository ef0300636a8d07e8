"""A stock `transformers` model under `viceroy run --replicas`."""

from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples/transformers_loop.py"
KILL = """\
        if (job.seat.replica, job.seat.incarnation) == (1, 0) and step.number >= 5:
            __import__("signal").raise_signal(9)
"""


def test_a_killed_replica_ends_with_the_weights_of_the_other(train, tmp_path):
    source = EXAMPLE.read_text().replace("= 300,", "= 20,").replace("# 4\n", f"\n{KILL}")
    (tmp_path / "loop.py").write_text(source + "torch.save(model.state_dict(), f'{job.seat.replica}.pt')")
    preload = "transformers.models.gpt2.modeling_gpt2"
    run = train("--replicas", 2, "--min-replicas", 2, "--preload", preload, script=["loop.py"])
    run.finish()

    assert [(failure["replica"], "SIGKILL" in failure["cause"]) for failure in run.all("failure")] == [
        (1, True)
    ]
    commits = run.all("commit")
    assert [commit["samples"] for commit in commits] == [[[first, first + 12]] for first in range(0, 240, 12)]
    assert commits[-1]["loss"] < commits[0]["loss"] - 1
    torch.testing.assert_close(torch.load(tmp_path / "0.pt"), torch.load(tmp_path / "1.pt"), atol=0, rtol=0)
