"""The workloads of `viceroy run`: a user's own script, in replicas or as one group."""
