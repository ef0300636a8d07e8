"""Helpers that every other folder may use. They know nothing of actors or of training."""
