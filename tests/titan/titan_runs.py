"""Runs of `staged.py`, and what they leave."""

import json
from pathlib import Path

import pytest
import torch
from runs import Run

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples"
PATIENCE = 600
HEAVY = [pytest.mark.heavy, pytest.mark.timeout(3 * PATIENCE)]
STEPS = 12
# In 32 bits, so that runs differ only by the order of their sums.
SETTINGS = ["--training.steps", STEPS, "--training.mixed_precision_param", "float32"]


class TitanRun(Run):
    def __init__(self, folder, script, config, flags=(), plan=None, **options):
        self.folder = folder
        preload = "viceroy.titan.torchft" if "torchft" in script.name else "viceroy.titan"
        arguments = [HERE / "staged.py", folder, json.dumps(plan or {}), script, *SETTINGS, *flags]
        super().__init__(
            folder, *config, "--preload", preload, script=arguments, patience=PATIENCE, **options
        )

    def equal_weights(self, replicas):
        """Those that all the replicas ended with."""
        first, *others = (torch.load(self.folder / f"weights-{replica}.pt") for replica in replicas)
        for weights in others:
            torch.testing.assert_close(weights, first, atol=0, rtol=0)
        return first

    def work(self, who="*"):
        """A record of each forward pass, of those whose `replica-incarnation` matches."""
        logs = sorted(self.folder.glob(f"work-{who}.jsonl"))
        return [json.loads(line) for log in logs for line in log.read_text().splitlines()]

    def killed(self):
        assert all("SIGKILL" in failure["cause"] for failure in self.all("failure")), self.output
        return [failure["replica"] for failure in self.all("failure")]
