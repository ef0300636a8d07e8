"""Keeps a run's processes going through faults. It knows a run's work only as a `Workload`."""
