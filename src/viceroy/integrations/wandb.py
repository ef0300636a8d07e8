"""Weights & Biases: after a restart, `wandb.init` goes on with the run that it began before."""

import functools
import itertools
import os
import secrets
from typing import Any

import wandb

from viceroy.ft import protection


def attach() -> None:
    """The script's first, second and later runs each keep their own id."""
    init, numbers = wandb.init, itertools.count()

    @functools.wraps(init)
    def resuming(*arguments: Any, **options: Any) -> Any:
        branches = options.get("fork_from") or options.get("resume_from")
        if not branches and "WANDB_SWEEP_ID" not in os.environ:
            chosen = options.get("id") or os.environ.get("WANDB_RUN_ID")
            fresh: list[str] = []

            def choose() -> str:
                fresh.append(chosen or secrets.token_hex(4))
                return fresh[0]

            options["id"] = protection.remember(f"W&B run {next(numbers)}", choose)
            if not fresh:
                options["resume"] = "allow"
        return init(*arguments, **options)

    wandb.init = resuming
