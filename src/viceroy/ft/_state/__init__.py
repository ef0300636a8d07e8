"""A rank's state: what it consists of, and how heals and checkpoints copy it."""
