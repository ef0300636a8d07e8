"""The workload of `viceroy run --replicas`: a user's own script."""
