"""Imported by the fork server of a script that has torchrun's flags."""

import os

import viceroy.ft.loop
import viceroy.script.frameworks
import viceroy.script.group
import viceroy.script.preload  # noqa: F401

PID = os.getpid()
"""It is a trainer's own if that was not forked."""
