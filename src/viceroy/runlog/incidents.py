"""Each fault, from its first sign to its cure."""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

from viceroy.runlog import wording
from viceroy.runlog.events import Event

_MOST_KEPT = 5000
MOST_SHOWN = 200
_MOST_TEXT = 16_000
_UNCURED = "the run ended"
# The stage of recovery that each event begins, in their order.
_STAGES = {
    "fault_injected": "detection",
    "straggler": "slow",
    "suspended": "left out",
    "failure": "restart",
    "lighthouse_failed": "rebuild",
    "proc_started": "set-up",
    "healing": "heal",
    "healed": "first step",
}
_KINDS = {
    "silent": "silence",
    "stalled": "hang",
    "nan": "bad numbers",
    "corrupt": "corruption",
    "unreachable": "broken path",
    "miscomputed": "wrong gradient",
}
_OF_THE_RUN = {
    "lighthouse_failed": "lighthouse",
    "manager_replaced": "manager",
    "checkpoint_failed": "checkpoint",
    "host_set_aside": "host",
    "mismatch": "mismatch",
    "wrong_sum": "wrong sum",
    "in_doubt": "steps in doubt",
    "run_failed": "run",
}


@dataclass
class Incident:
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
    stacks: list[dict[str, Any]] = field(default_factory=list)
    healed: str = ""
    awaited: str = ""  # Why the others waited for its heal, if they did.
    outcome: str | None = None
    ended: float | None = None
    marks: dict[str, float] = field(default_factory=dict)

    def shown(self, now: float, over: bool) -> dict[str, Any]:
        names = [name for name in _STAGES if name in self.marks]
        end = now if self.ended is None else self.ended
        times = [min(self.marks[name], end) for name in names] + [end]
        for index in range(1, len(times)):  # Events from different procs can be logged out of order.
            times[index] = max(times[index - 1 : index + 1])
        stages = [(_STAGES[name], times[i + 1] - times[i]) for i, name in enumerate(names)]
        facts = {name: value for name, value in vars(self).items() if name not in ("marks", "ended")}
        outcome = _UNCURED if over and self.outcome is None else self.outcome
        return facts | {"outcome": outcome, "stages": stages, "seconds": end - times[0]}


class Incidents:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.recoveries: deque[float] = deque(maxlen=_MOST_KEPT)
        self.open: dict[int | None, Incident] = {}
        self._all: deque[Incident] = deque(maxlen=_MOST_KEPT)
        self._hosts: dict[int, dict[int, str]] = {}
        self._injected: dict[int | None, tuple[float, Event]] = {}

    def add(self, time: float, step: int, event: Event) -> None:
        kind, replica = event["event"], event.get("replica")
        if kind == "proc_started":
            if event["role"] != "trainer":
                return
            self._hosts.setdefault(event["replica"], {})[event["rank"]] = str(event["host"])
        incident = self.open.get(replica)
        marks = incident.marks if incident else {}
        if kind == "fault_injected":
            self._injected[replica] = time, event
        elif kind in _OF_THE_RUN:
            self._of_the_run(time, step, event)
        elif kind == "straggler" and event["slowdown"] <= 1:
            if "straggler" in marks:
                self.close(replica, time, "keeps pace again")
        elif kind == "straggler" and not incident:
            cause = f"It takes {event['slowdown']:.1f} times as long as its peers, and gets less work."
            incident = self._begin(time, step, "straggler", replica, cause)
        elif kind == "suspended" and ("failure" not in marks or "healing" in marks):
            what = _KINDS.get(event["kind"], str(event["kind"]))
            what = "breakpoint" if event["cause"].endswith("at a breakpoint") else what
            incident = self._begin(time, step, what, replica, event["cause"])
        elif kind == "failure" and incident and "suspended" in marks and not {kind, "healing"} & set(marks):
            incident.cause += "\n\nThen: " + str(event["cause"])[-_MOST_TEXT:]
        elif kind == "failure":
            incident = self._begin(time, step, "crash", replica, event["cause"])
        elif kind in ("rejoined", "rebuilt"):
            self.close(replica, time, "recovered")
        elif kind in ("retired", "left", "standby"):
            self.close(replica, time, "became a spare" if kind == "standby" else kind)
        if incident and kind != "fault_injected" and kind not in _OF_THE_RUN:
            self._learn(incident, time, event)

    def _of_the_run(self, time: float, step: int, event: Event) -> None:
        cause = event.get("cause", "The manager died, and another took over.")
        if event["event"] == "lighthouse_failed":
            self._begin(time, step, "lighthouse", None, cause).marks["lighthouse_failed"] = time
        else:
            incident = self._note(time, step, _OF_THE_RUN[event["event"]], event.get("replica"), cause)
            incident.host, incident.outcome, incident.ended = event.get("host"), "", time

    def _note(self, time: float, step: int, kind: str, replica: int | None, cause: str) -> Incident:
        self.counts[kind] += 1
        self._all.append(Incident(self.counts.total(), time, step, kind, replica, str(cause)[-_MOST_TEXT:]))
        return self._all[-1]

    def _begin(self, time: float, step: int, kind: str, replica: int | None, cause: str) -> Incident:
        self.close(replica, time, "failed again")
        incident = self.open[replica] = self._note(time, step, kind, replica, cause)
        if replica in self._injected:
            incident.marks["fault_injected"], fault = self._injected.pop(replica)
            incident.injected = str(fault["kind"])
        return incident

    def _learn(self, incident: Incident, time: float, event: Event) -> None:
        kind = event["event"]
        if kind in _STAGES and (kind != "proc_started" or "failure" in incident.marks):
            incident.marks.setdefault(kind, time)
        if kind == "heal_progress":
            incident.healed = f"{wording.heal_progress(event)} so far"
        if kind == "heal_wait":
            incident.awaited = str(event["cause"])
        if kind == "healed":
            incident.healed = f"{event['bytes'] / 1e6:,.1f} MB from {wording.donors(event)}"
        if kind != "proc_started" and event.get("rank") is not None and incident.rank is None:
            incident.rank = int(event["rank"])
        if kind in ("failure", "suspended", "straggler") or "stacks" in event:
            hosts = self._hosts.get(event["replica"], {})
            if incident.rank is None and len(hosts) == 1:
                (incident.rank,) = hosts
            places = [host for rank, host in hosts.items() if incident.rank in (None, rank)]
            incident.host = ", ".join(dict.fromkeys(places)) or event.get("host")
        incident.log = [str(line)[:1000] for line in event.get("log") or incident.log][-40:]
        stacks = incident.stacks or event.get("stacks") or []
        incident.stacks = [
            {"procs": list(map(str, each["procs"])), "stack": str(each["stack"])[-_MOST_TEXT:]}
            for each in stacks[:8]
        ]

    def commit(self, time: float, members: list[int]) -> None:
        """One that was only left out comes back with no event of its own."""
        for replica, incident in list(self.open.items()):
            if replica in members and "suspended" in incident.marks and "failure" not in incident.marks:
                self.close(replica, time, "recovered")

    def close(self, replica: int | None, time: float, outcome: str) -> None:
        if incident := self.open.pop(replica, None):
            incident.ended, incident.outcome = time, outcome
            if outcome == "recovered":
                self.recoveries.append(time - min(incident.marks.values(), default=time))

    def close_all(self, time: float) -> None:
        self._injected.clear()
        for replica in list(self.open):
            self.close(replica, time, _UNCURED)

    def between(self, first: float, last: float, now: float, most: int, over: bool) -> dict[str, Any]:
        inside = [each for each in self._all if each.time <= last and (each.ended or now) >= first]
        return {
            "incidents": [each.shown(now, over) for each in inside[-most:]],
            "faults": [(each.time, each.step, each.kind, each.replica) for each in inside],
        }
