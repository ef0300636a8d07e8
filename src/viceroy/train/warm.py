"""Imported by the trainers' fork server, so that a restarted trainer finds the slow work done."""

import viceroy.ft.ddp
import viceroy.ft.job
import viceroy.ft.local_sgd
import viceroy.orchestrator.faults.actor
import viceroy.script.jobless
import viceroy.script.workload
import viceroy.storage.checkpoint_files
import viceroy.train.loop
import viceroy.train.workload  # noqa: F401
from viceroy._base import torch_private

torch_private.import_dynamo()
