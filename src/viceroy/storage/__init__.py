"""Checkpoints: where they lie, their files, when they are due, and how they are published and pruned."""
