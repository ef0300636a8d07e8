"""Runs as one picture: their curves on the same axes, and below them each run's lanes."""

import math
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from viceroy._base.text import printable
from viceroy.dashboard.lanes import STATES

_RUNS = ["#3b6fe0", "#e0822b", "#1d9a8a", "#a659d6", "#c9477e", "#77861f"]
_COLOURS = {
    "training": "#4cae7b",
    "slow": "#d9b430",
    "left out": "#ee8434",
    "dead": "#dc3d43",
    "restarting": "#a872e0",
    "healing": "#3b8fe8",
}
_OTHER = "#b4bcc8"
_STYLE: Any = {
    "font.size": 9,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _OTHER,
    "legend.frameon": False,
}


def draw(runs: list[dict[str, Any]], path: Path, form: str) -> None:
    """Writes the picture to `target`, as a PNG or an SVG."""
    laned = [run for run in runs if run["stretches"]]
    counts = [1 + max(stretch[0] for stretch in run["stretches"]) for run in laned]
    heights = [2.0, 1.1, 1.1, *(min(3.0, 0.4 + 0.17 * count) for count in counts)]
    with rc_context(_STYLE):
        figure = Figure(figsize=(9, sum(heights) + 0.9), layout="constrained")
        axes = figure.subplots(len(heights), sharex=True, height_ratios=heights)
        _curves(axes[:3], runs)
        for each, run, count in zip(axes[3:], laned, counts, strict=True):
            _lanes(each, run, count, len(runs) > 1)
        seen = {stretch[3] for run in runs for stretch in run["stretches"]}
        keys = [Patch(color=_COLOURS.get(state, _OTHER), label=state) for state in STATES if state in seen]
        if keys:
            figure.legend(handles=keys, loc="outside lower center", ncols=len(keys))
        axes[-1].set(xlabel="Seconds", xlim=(0, max(1, *(run["end"] for run in runs))))
        figure.align_ylabels()
        figure.savefig(path, format=form, dpi=130)


def _curves(axes: Any, runs: list[dict[str, Any]]) -> None:
    labels = {"loss": "Loss", "throughput": "Tokens a second", "goodput": "Goodput"}
    for each, (key, label) in zip(axes, labels.items(), strict=True):
        lines = []
        for index, run in enumerate(runs):
            colour, values = _RUNS[index % len(_RUNS)], run["curves"][key]
            values = [math.nan if value is None else value for value in values]
            lines += each.plot(run["curves"]["time"], values, color=colour, linewidth=1.2)
            if times := [fault[0] for fault in run["faults"]]:
                mark = colour if len(runs) > 1 else _COLOURS["dead"]
                on_x = each.get_xaxis_transform()
                each.vlines(times, 0, 1, transform=on_x, color=mark, linewidth=0.7, alpha=0.35)
        each.set_ylabel(label)
        each.grid(axis="y", alpha=0.25)
        if key == "loss":
            names = [f"{printable(run['name'])}: {sum(run['counts'].values())} faults" for run in runs]
            each.legend(lines, names, loc="upper right", frameon=True, edgecolor="none")
    axes[1].set_ylim(bottom=0)
    axes[1].yaxis.set_major_formatter(EngFormatter(sep=""))
    axes[2].set_ylim(0, 1.05)
    axes[2].yaxis.set_major_formatter(PercentFormatter(1))


def _lanes(axes: Any, run: dict[str, Any], count: int, named: bool) -> None:
    bars: dict[tuple[int, str], list[tuple[float, float]]] = {}
    for replica, since, until, state, _ in run["stretches"]:
        bars.setdefault((replica, state), []).append((since, until - since))
    for (replica, state), spans in bars.items():
        brief = state in _COLOURS and state != "training"  # Its outline keeps it in sight, however short.
        colour = _COLOURS.get(state, _OTHER)
        axes.broken_barh(spans, (replica - 0.36, 0.72), color=colour, linewidth=0.8 * brief, zorder=1 + brief)
    axes.set(ylabel="Replica", ylim=(count - 0.5, -0.5))
    axes.yaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    if named:
        axes.set_title(printable(run["name"]), loc="left", fontsize=9)
