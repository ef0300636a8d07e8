"""TorchTitan's own `train`, with the command line's flags. `viceroy.titan` only makes it fit for a CPU."""

# isort: off
from viceroy import titan
from viceroy.titan import overrides

import sys
import threading
from pathlib import Path

import mishaps
import torchtitan.train
from torch.distributed.checkpoint import FileSystemWriter
from torchtitan.components.validate import Validator
from torchtitan.config import ConfigManager
from torchtitan.models.common.attention import ScaledDotProductAttention
from torchtitan.trainer import Trainer

parse, step, validate, close = ConfigManager.parse_args, Trainer.train_step, Validator.validate, Trainer.close
finish = FileSystemWriter.finish


def parse_and_adapt(self):
    config = parse(self, [*sys.argv[1:], *titan.sample_data()])
    for layer in config.model_spec.model.layers:  # As on a CPU. FlexAttention would first be compiled.
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
    overrides.adapt(config)
    return config


def watched_step(self, batches):
    step(self, batches)
    mishaps.did("titan", self.step)


def watched_validate(self, parts, step):
    mishaps.reach(f"titan evaluation {step}")
    validate(self, parts, step)


def slow_finish(self, *arguments, **options):
    """An asynchronous checkpoint is still being written at the first kill."""
    is_apart = threading.current_thread() is not threading.main_thread()
    if is_apart and mishaps.KILLS and not any(Path().glob("killed *")):
        threading.Event().wait()
    finish(self, *arguments, **options)


def report_and_close(self):
    if not sys.exception():
        mishaps.report(
            "titan",
            weights=[each for part in self.model_parts for each in part.state_dict().values()],
            state=self.state_dict(),
            checkpoints=sorted(map(str, Path("outputs").rglob(".metadata"))),
        )
    close(self)


ConfigManager.parse_args, Validator.validate = parse_and_adapt, watched_validate
Trainer.train_step, Trainer.close = watched_step, report_and_close
FileSystemWriter.finish = slow_finish
torchtitan.train.main()
