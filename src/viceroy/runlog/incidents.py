"""Each fault, from its first sign to its cure."""

import itertools
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

from viceroy.runlog import events, wording
from viceroy.runlog.events import Event

MOST_SHOWN = 200
"""How many incidents a view shows in full."""

_MOST_KEPT = 5000
_MOST_TEXT = 16_000
_UNCURED = "the run ended"
# The stage of recovery that each event begins, in their order.
_STAGES: dict[type[Event], str] = {
    events.FaultInjected: "detection",
    events.Straggler: "slow",
    events.Suspended: "left out",
    events.Failure: "restart",
    events.LighthouseFailed: "rebuild",
    events.ProcStarted: "set-up",
    events.Healing: "heal",
    events.Healed: "first step",
}
# What each kind of `suspended` is called.
_SUSPENSIONS = {
    "silent": "silence",
    "stalled": "hang",
    "nan": "bad numbers",
    "corrupt": "corruption",
    "unreachable": "broken path",
    "miscomputed": "wrong gradient",
}
# Faults that have no stages of recovery.
_MOMENTARY: dict[type[Event], str] = {
    events.ManagerReplaced: "manager",
    events.CheckpointFailed: "checkpoint",
    events.HostSetAside: "host",
    events.Mismatch: "mismatch",
    events.WrongSum: "wrong sum",
    events.InDoubt: "steps in doubt",
    events.RunFailed: "run",
}


@dataclass
class Incident:
    """One fault. Its times are in seconds from the log's first event."""

    number: int
    time: float
    step: int
    kind: str
    replica: int | None
    cause: str
    rank: int | None = None
    host: str | None = None
    injected: str | None = None
    log: list[str] = field(default_factory=list)
    stacks: list[events.StackGroup] = field(default_factory=list)
    healed: str = ""
    awaited: str = ""  # Why the others waited for its heal, if they did.
    restored: str = ""  # What the run went back to, if it did.
    lost: float = 0.0  # The seconds without a new step that this has cost.
    outcome: str | None = None
    ended: float | None = None
    stages: dict[str, float] = field(default_factory=dict)  # When each began.

    def shown(self, now: float, over: bool) -> dict[str, Any]:
        """As JSON for a view, with the length of each stage. `over` says that the run is gone."""
        names = [name for name in _STAGES.values() if name in self.stages]
        end = now if self.ended is None else self.ended
        times = [min(self.stages[name], end) for name in names] + [end]
        for index in range(1, len(times)):  # Events from different procs can be logged out of order.
            times[index] = max(times[index - 1 : index + 1])
        lengths = [(name, times[i + 1] - times[i]) for i, name in enumerate(names)]
        facts = {name: value for name, value in vars(self).items() if name != "ended"}
        outcome = _UNCURED if over and self.outcome is None else self.outcome
        return facts | {"outcome": outcome, "stages": lengths, "seconds": end - times[0]}


class Incidents:
    """A run's newest faults, and counts of them all."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.recoveries: deque[float] = deque(maxlen=_MOST_KEPT)
        self.open: dict[int | None, Incident] = {}
        """Those that are not cured yet, by replica. The lighthouse's is under None."""
        self._all: deque[Incident] = deque(maxlen=_MOST_KEPT)
        self._hosts: dict[int | None, dict[int, str]] = {}  # By replica and rank.
        self._injected: dict[int | None, tuple[float, str]] = {}

    def add(self, time: float, step: int, event: Event) -> None:
        """Takes in any event but a commit."""
        replica = events.replica_of(event)
        incident = self.open.get(replica)
        stages = incident.stages if incident else {}
        if kind := _MOMENTARY.get(type(event)):
            cause = getattr(event, "cause", "The manager died, and another took over.")
            incident = self._note(time, step, kind, replica, cause)
            incident.host, incident.outcome, incident.ended = getattr(event, "host", None), "", time
            return
        match event:
            case events.FaultInjected():
                self._injected[replica] = time, event.kind
                return
            case events.ProcStarted(role="trainer", rank=int(rank)):
                self._hosts.setdefault(replica, {})[rank] = event.host
            case events.ProcStarted():
                return
            case events.LighthouseFailed():
                incident = self._begin(time, step, "lighthouse", None, event.cause)
            case events.Straggler() if event.slowdown <= 1:
                if "slow" in stages:
                    self._close(replica, time, "keeps pace again")
            case events.Straggler() if not incident:
                cause = f"It takes {event.slowdown:.1f} times as long as its peers, and gets less work."
                incident = self._begin(time, step, "straggler", replica, cause)
            case events.Suspended() if "restart" not in stages or "heal" in stages:
                kind = _SUSPENSIONS.get(event.kind, event.kind)
                kind = "breakpoint" if event.cause.endswith("at a breakpoint") else kind
                incident = self._begin(time, step, kind, replica, event.cause)
            case events.Failure() if (
                incident and "left out" in stages and not {"restart", "heal"} & {*stages}
            ):
                incident.cause += "\n\nThen: " + event.cause[-_MOST_TEXT:]
            case events.Failure():
                incident = self._begin(time, step, "crash", replica, event.cause)
            case events.Rejoined() | events.Rebuilt():
                self._close(replica, time, "recovered")
            case events.Restored():  # A lighthouse that starts from a checkpoint rebuilds nothing.
                self._close(None, time, "recovered")
                for each in self.open.values():
                    each.restored = wording.restore_point(event)
                    each.stages.setdefault("first step", time)
            case events.CaughtUp():
                for each in itertools.takewhile(lambda each: not each.lost, reversed(self._all)):
                    each.lost = event.seconds if each.restored else 0.0
            case events.Retired() | events.Left():
                self._close(replica, time, event.tag)
            case events.Standby():
                self._close(replica, time, "became a spare")
        if incident:
            self._learn(incident, time, event)

    def _note(self, time: float, step: int, kind: str, replica: int | None, cause: str) -> Incident:
        self.counts[kind] += 1
        self._all.append(Incident(self.counts.total(), time, step, kind, replica, cause[-_MOST_TEXT:]))
        return self._all[-1]

    def _begin(self, time: float, step: int, kind: str, replica: int | None, cause: str) -> Incident:
        self._close(replica, time, "failed again")
        incident = self.open[replica] = self._note(time, step, kind, replica, cause)
        if replica in self._injected:
            incident.stages["detection"], incident.injected = self._injected.pop(replica)
        return incident

    def _learn(self, incident: Incident, time: float, event: Event) -> None:
        stage = _STAGES.get(type(event))
        if stage and (stage != "set-up" or "restart" in incident.stages):
            incident.stages.setdefault(stage, time)
        match event:
            case events.HealProgress():
                incident.healed = f"{wording.heal_progress(event)} so far"
            case events.HealWait():
                incident.awaited = event.cause
            case events.Healed():
                incident.healed = f"{event.bytes / 1e6:,.1f} MB from {wording.donors(event)}"
            case events.Failure() | events.Stacks() | events.SetAside() | events.HostStuck():
                incident.rank = event.rank if incident.rank is None else incident.rank
        if isinstance(event, events.Failure | events.Stacks | events.Suspended | events.Straggler):
            hosts = self._hosts.get(event.replica, {})
            if incident.rank is None and len(hosts) == 1:
                (incident.rank,) = hosts
            places = [host for rank, host in hosts.items() if incident.rank in (None, rank)]
            incident.host = ", ".join(dict.fromkeys(places)) or getattr(event, "host", None) or None
        if isinstance(event, events.Failure) and event.log:
            incident.log = [line[:1000] for line in event.log[-40:]]
        if isinstance(event, events.Failure | events.Stacks) and event.stacks and not incident.stacks:
            incident.stacks = [
                {"procs": each["procs"], "stack": each["stack"][-_MOST_TEXT:]} for each in event.stacks[:8]
            ]

    def commit(self, time: float, members: list[int]) -> None:
        """Takes in a commit. A replica that was only left out comes back with no event of its own."""
        for replica, incident in list(self.open.items()):
            if replica in members and "left out" in incident.stages and "restart" not in incident.stages:
                self._close(replica, time, "recovered")

    def _close(self, replica: int | None, time: float, outcome: str) -> None:
        if incident := self.open.pop(replica, None):
            incident.ended, incident.outcome = time, outcome
            if outcome == "recovered":
                self.recoveries.append(time - min(incident.stages.values(), default=time))

    def close_all(self, time: float) -> None:
        """At the end of a launch."""
        self._injected.clear()
        for replica in list(self.open):
            self._close(replica, time, _UNCURED)

    def between(self, first: float, last: float, now: float, most: int, over: bool) -> dict[str, Any]:
        """As JSON for a view: a mark for each fault in that time, and the newest `most` in full."""
        inside = [each for each in self._all if each.time <= last and (each.ended or now) >= first]
        return {
            "incidents": [each.shown(now, over) for each in inside[-most:]],
            "faults": [(each.time, each.step, each.kind, each.replica) for each in inside],
        }
