"""Imported by the fork server of a script's trainers."""

import viceroy.orchestrator.preload
import viceroy.script.jobless
import viceroy.script.workload  # noqa: F401
