"""A run's folder and its event log: writing it, reading it, and what its events come to."""
