"""Imported by the fork server of the Llama's trainers."""

import viceroy.orchestrator.preload
import viceroy.train.loop
import viceroy.train.workload  # noqa: F401
