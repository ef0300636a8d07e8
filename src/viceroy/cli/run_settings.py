"""From the flags and the TOML file of `viceroy run` and `viceroy doctor` to their settings."""

import argparse
from collections.abc import Mapping
from typing import Any

from viceroy._base.usage import UsageError
from viceroy.settings import launch
from viceroy.settings.flags import flags_given
from viceroy.settings.parsing import checked, read_toml
from viceroy.settings.run import RunConfig
from viceroy.train.resuming import resumed_start, with_earlier_settings
from viceroy.train.shorthands import Given


def run_config_from_flags(
    flags: argparse.Namespace, group: Mapping[str, Any] | None = None
) -> tuple[RunConfig, bool]:
    """And whether it is for replicas of the script, not just for hosts.

    `group` has the settings that follow from torchrun's flags, if there are such.
    """
    settings = read_toml(flags.config, RunConfig)
    settings |= flags_given(flags, RunConfig) | dict(group or {})
    if (start := resumed_start(settings)) and "script" in start and bool(group) != ("torchrun" in start):
        how = "without" if group else "with"
        raise UsageError(f"The run in {settings['out']} was started {how} torchrun's flags. Resume it so.")
    settings = checked(with_earlier_settings(start, settings, RunConfig), RunConfig)
    if "replicas" not in settings:
        plain = (launch.NAMES | {"out"}) - {"detach", "max_allocations", "warning_seconds"}
        if settings.get("launcher", "local") == "local" or settings.keys() - plain or flags.preload:
            raise UsageError("those options need --replicas or --nproc-per-node.")
        return RunConfig(replicas=1, **settings), False
    if "fault_every" in settings:
        settings.setdefault("fault", ("kill",))
    return RunConfig(**settings), True


def launch_from_flags(flags: argparse.Namespace) -> dict[str, Any]:
    """Only a launcher's settings, checked. The file may be one of `viceroy train`."""
    settings = read_toml(flags.config, Given)
    chosen = {
        name: value
        for name, value in (settings | flags_given(flags, RunConfig)).items()
        if name in launch.NAMES
    }
    launch.LaunchConfig(**chosen)
    return chosen
