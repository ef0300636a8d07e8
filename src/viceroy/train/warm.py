"""Imported by the fork server of the trainers."""

import viceroy.orchestrator.preload
import viceroy.train.loop
import viceroy.train.workload  # noqa: F401
