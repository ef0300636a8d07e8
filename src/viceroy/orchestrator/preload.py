"""Imported by every workload's fork server, so that a restarted trainer finds the slow imports done."""

import torch.distributed.fsdp
import torch.distributed.tensor.parallel  # noqa: F401

import viceroy.ft.ddp
import viceroy.ft.job
import viceroy.ft.local_sgd
import viceroy.orchestrator.faults.actor
import viceroy.orchestrator.process_groups
import viceroy.orchestrator.trainer
import viceroy.storage.checkpoint_files  # noqa: F401
from viceroy._base import torch_private

torch_private.import_dynamo()
