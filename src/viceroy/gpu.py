"""Which GPUs a process has, on either vendor. Nothing here imports torch."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping

from viceroy import _core
from viceroy._base.vendors import DEVICE_VARIABLES, VENDORS

__all__ = ["count", "my_device", "platform", "use_only_my_device"]

_place_on_host = 0  # This proc's index among those of its mesh on this host.


def platform() -> str:
    """Is "cuda", "rocm" or "none". `GPU_PLATFORM` overrides it. It opens no device."""
    return _core.gpu_platform()


def _entries(text: str) -> list[str]:
    return [entry.strip() for entry in text.split(",") if entry.strip()]


def _valid(text: str) -> list[str]:
    """A driver stops at an entry that is neither a number nor a UUID, such as -1 or SLURM's NoDevFiles."""
    entries = (entry.strip() for entry in text.split(","))
    return list(
        itertools.takewhile(lambda entry: entry[:1].isdecimal() or entry[:4] in ("GPU-", "MIG-"), entries)
    )


def grant(variables: Mapping[str, str], vendor: str) -> dict[str, str]:
    """The variables that show a process the devices which a scheduler meant by these.

    Schedulers that do not know the vendor set all three to the same physical numbers. HIP takes its own as
    positions in ROCr's list, and so would find the wrong devices or none.
    """
    given = {name: variables[name] for name in DEVICE_VARIABLES if name in variables}
    if vendor not in VENDORS:
        return given
    pickers = [name for name in VENDORS[vendor].pickers if name in given]
    if not pickers:
        return given
    inner = given[pickers[0]]
    if VENDORS[vendor].outer_filter in given:
        outer, picked = _entries(given[VENDORS[vendor].outer_filter]), _entries(inner)
        positions = all(entry.isdecimal() and int(entry) < len(outer) for entry in picked)
        if picked == outer or (not positions and set(picked) <= set(outer)):
            inner = ",".join(str(outer.index(entry)) for entry in picked)
    return given | dict.fromkeys(pickers, inner)


def enter_proc(place_on_host: int) -> None:
    """Every proc starts with this, before its first use of a GPU. It mends the variables that grant them."""
    global _place_on_host
    _place_on_host = place_on_host
    if sum(name in os.environ for name in DEVICE_VARIABLES) > 1:
        os.environ.update(grant(os.environ, platform()))


def _granted() -> list[str] | None:
    """The devices, as the innermost variable would name them. None if no variable limits them."""
    if (vendor := VENDORS.get(platform())) is None:
        return []
    variables = grant(os.environ, platform())
    for name in vendor.pickers:
        if name in variables:
            return _valid(variables[name])
    if vendor.outer_filter in variables:
        return [str(position) for position in range(len(_valid(variables[vendor.outer_filter])))]
    return None


def count() -> int:
    """How many GPUs this process may use. If no variable says, it starts the driver to ask."""
    if (granted := _granted()) is not None:
        return len(granted)
    try:
        return len(_core.describe_gpus()["devices"])
    except RuntimeError:
        return 0


def my_device() -> int:
    """This proc's own GPU, for `torch.cuda.set_device`. A mesh's procs share only if they must."""
    if (devices := count()) == 0:
        raise RuntimeError("this process has no GPU; `viceroy doctor` says why")
    return _place_on_host % devices


def use_only_my_device() -> None:
    """A `bootstrap` that hides the other GPUs, so that "cuda" means this proc's own."""
    granted = _granted()
    if granted is None:
        granted = [str(ordinal) for ordinal in range(_count_elsewhere())]
    if not granted:
        raise RuntimeError("this process has no GPU; `viceroy doctor` says why")
    mine = granted[_place_on_host % len(granted)]
    os.environ.update(dict.fromkeys(VENDORS[platform()].pickers, mine))


def _count_elsewhere() -> int:
    """A driver reads the variables once, as it starts, so it must not start here."""
    import subprocess
    import sys

    code = f"import sys; sys.path[:] = {sys.path!r}; from viceroy import gpu; print(gpu.count())"
    return int(
        subprocess.run([sys.executable, "-c", code], capture_output=True, check=True, timeout=120).stdout
    )
