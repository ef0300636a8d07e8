"""A run in Prometheus's text format."""

import contextlib
from collections.abc import Iterator
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from viceroy.dashboard.lanes import STATES
from viceroy.dashboard.watcher import Watcher
from viceroy.inspection import Unavailable

_OF_THE_RUN = [
    (GaugeMetricFamily, "step", "step", "The last step committed."),
    (GaugeMetricFamily, "loss", "loss", "The training loss of that step."),
    (GaugeMetricFamily, "last_commit_age_seconds", "quiet", "The time since that commit."),
    (GaugeMetricFamily, "goodput_ratio", "goodput", "The share of the replicas' time that advanced the run."),
    (GaugeMetricFamily, "median_recovery_seconds", "recovery", "From a fault to the end of its recovery."),
    (GaugeMetricFamily, "wanted_replicas", "wanted", "The replicas that the run should have."),
    (CounterMetricFamily, "tokens", "tokens", "Tokens trained on."),
    (CounterMetricFamily, "lost_seconds", "seconds_lost", "The time that faults have cost."),
    (
        CounterMetricFamily,
        "redone_steps",
        "steps_redone",
        "Steps given up in going back to a snapshot or a checkpoint.",
    ),
]
_OF_THE_TREE = [
    ("proc", "proc_cpu_ratio", "cpu", "The cores that a proc uses."),
    ("proc", "proc_memory_bytes", "memory", "Its resident memory."),
    ("proc", "proc_gpu_memory_bytes", "gpu_memory", "The GPU memory that torch holds in it."),
    ("actor", "actor_queued_messages", "queue", "Messages that wait for an actor."),
]


def _of_the_run(overview: dict[str, Any]) -> Iterator[Metric]:
    for family, name, key, meaning in _OF_THE_RUN:
        if overview[key] is not None:
            yield family(f"viceroy_{name}", meaning, value=overview[key])
    replicas = GaugeMetricFamily("viceroy_replicas", "Replicas in each state.", labels=["state"])
    for state in STATES:
        replicas.add_metric([state], overview["states"].get(state, 0))
    faults = CounterMetricFamily("viceroy_faults", "Faults of each kind.", labels=["kind"])
    for kind, count in overview["counts"].items():
        faults.add_metric([kind], count)
    yield from (replicas, faults)


def _of_the_tree(nodes: list[dict[str, Any]]) -> Iterator[Metric]:
    for kind, name, key, meaning in _OF_THE_TREE:
        family = GaugeMetricFamily(f"viceroy_{name}", meaning, labels=["host", "name", "rank", "id"])
        for node in nodes:
            if node["kind"] == kind and node[key] is not None:
                family.add_metric([str(node[label]) for label in ("host", "name", "rank", "id")], node[key])
        yield family


class _Snapshot:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def collect(self) -> Iterator[Metric]:
        if (overview := self._watcher.overview())["started"] is not None:
            yield from _of_the_run(overview)
        with contextlib.suppress(Unavailable):
            yield from _of_the_tree(self._watcher.tree())


def render(watcher: Watcher) -> tuple[bytes, str]:
    """The text and its media type."""
    return generate_latest(_Snapshot(watcher)), CONTENT_TYPE_PLAIN_0_0_4
