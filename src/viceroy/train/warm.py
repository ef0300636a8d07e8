"""Imported by the trainers' fork server, so that a restarted trainer finds the slow work done."""

import torch._dynamo  # noqa: F401  The first optimizer imports it.

from viceroy.ft import checkpoint, ddp, job, local_sgd  # noqa: F401
from viceroy.train import faults, jobless, llama, loop, script  # noqa: F401
