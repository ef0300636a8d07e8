"""What the manager does about each event, and about `viceroy scale`. Nothing here waits."""

import dataclasses
from collections.abc import Callable

from viceroy.train.events import Event
from viceroy.train.fleet import Fleet
from viceroy.train.keeper import Keeper
from viceroy.train.placement import Placement
from viceroy.train.roster import Roster, Standing
from viceroy.train.supervisors import Supervisors
from viceroy.train.supply import Supply

_WILL_EVERY = 1024  # Commits. A successor reads those since from the log.


class Reactions:
    def __init__(
        self,
        fleet: Fleet,
        supply: Supply | None,
        roster: Roster,
        placement: Placement,
        keeper: Keeper,
        record: Callable[[Event], Event],
        write_will: Callable[[], None],
    ) -> None:
        self._fleet, self._supply, self._roster = fleet, supply, roster
        self._placement, self._keeper = placement, keeper
        self._record, self._write_will = record, write_will
        self.supervisors: Supervisors | None = None
        """None until a new run's lighthouse has started."""
        self.stopping = False

    def hear_lighthouse(self, event: Event) -> None:
        if event["event"] != "commit":
            self._hear_news(event)
        elif not self._roster.has(event):  # An earlier manager may have logged it.
            self._on_commit(self._record(event))
        if event["event"] != "commit" or event["round"] % _WILL_EVERY == 0:
            self._write_will()

    def _hear_news(self, event: Event) -> None:
        roster = self._roster
        match event:
            case {"event": "evicted" | "left", "replica": replica}:
                roster.replicas[replica].out_of_epoch()
                if event.get("alive") and self.supervisors:
                    self.supervisors.tell(replica, "evicted", event["incarnation"], event["reason"])
            case {"event": "suspended", "replica": replica}:
                roster.replicas[replica].out_of_epoch()
                self._record(event)
                if event["kind"] in ("stalled", "silent") and self.supervisors:
                    self.supervisors.tell(replica, "examine", "suspended")
            case {"event": "straggler", "replica": replica}:
                roster.replicas[replica].straggles = self._record(event)["slowdown"] > 1
                if roster.replicas[replica].straggles and self.supervisors:
                    self.supervisors.tell(replica, "examine", "straggler")
            case {"event": "rebuilt", "replicas": members}:
                self._record(event)
                for replica, standing in enumerate(roster.replicas):
                    standing.straggles = False
                    if replica not in members:  # No lighthouse was there to see it go.
                        standing.out_of_epoch()
            case {"event": "lost", "checkpoint": checkpoint, "fallback": fallback}:
                roster.lost(checkpoint is not None or fallback is not None)
            case {"event": "set_aside"}:
                self._set_aside(event)
            case {"event": "parted"}:
                roster.advice = self._record(event)["cause"]
            case {"event": "mismatch"}:
                roster.mismatch = self._record(event)["cause"]
            case {"event": "restored"}:
                roster.last = event.pop("commit")
                roster.saved_step = event["step"] if event["tier"] == "disk" else roster.saved_step
                self._record(event)
            case {"event": "stopped"}:
                roster.stopped, roster.savable = True, event["savable"]
            case {"event": "checkpoint"}:
                roster.saved_step, roster.save_failure = self._record(event)["step"], None
            case {"event": "checkpoint_failed"}:
                roster.save_failure = self._record(event)["cause"]
            case _:
                self._record(event)

    def handle(self, event: Event) -> None:
        """One from a supervisor, a trainer or the manager itself."""
        roster, supervisors = self._roster, self.supervisors
        match event:
            case {"event": "mesh_failed", "name": name, "cause": cause}:
                if supervisors:  # The keeper hears of a lighthouse's end from its own calls.
                    supervisors.failed(name, cause)
            case {"event": "failure", "replica": replica, "incarnation": incarnation}:
                self._keeper.tell("declare_dead", replica, incarnation)
                roster.failure(self._record(event))
            case {"event": "commit", "round": number}:  # Another library's, as each of its replicas tells it.
                if number > roster.last.get("round", 0):
                    self._on_commit(
                        roster.of_the_living(self._record(event | {"epoch": 0, "skipped": False}))
                    )
            case {"event": "host_stuck", "replica": replica, "cause": cause} if supervisors:
                self._record(event)
                supervisors.move(replica, event["rank"], cause)
            case {"event": "hopeless", "extent": "replica", "replica": replica} if roster.commits:
                self.handle({"event": "retired", "replica": replica})
            case {"event": "hopeless", "cause": cause}:
                roster.advice = cause
            case {"event": "exhausted", "replica": replica} if supervisors:
                if not supervisors.move(replica, event["rank"], "it keeps failing"):
                    self.handle({"event": "retired", "replica": replica})
            case {"event": "departed", "replica": replica} if supervisors and self._was_evicted(replica):
                supervisors.failed(supervisors.live[replica][0], "SLURM told it to leave")
            case {"event": "retired" | "departed" as kind, "replica": replica} if supervisors:
                standing = roster.replicas[replica]
                standing.left = kind == "departed"
                if kind == "retired":
                    roster.retire(replica)
                supervisors.remove(replica)
                self.tell_wanted()
                self._record(
                    event | {"cause": standing.cause}
                    if standing.retired
                    else {"event": "left", "replica": replica}
                )
            case {"event": "device", "replica": replica, "rank": rank}:
                roster.replicas[replica].devices[rank] = event["device"]
            case {"event": "job_ended"}:
                roster.job_ended(event)
            case {"event": "finished", "replica": replica, "digest": digest}:
                roster.replicas[replica].finished = True
                roster.replicas[replica].digest = digest
            case {"event": "proc_started", "replica": replica, "rank": rank, "incarnation": incarnation}:
                if roster.replicas[replica].started.get(rank) != incarnation:  # A successor is told again.
                    roster.replicas[replica].started[rank] = incarnation
                    self._record(event)
            case {"event": "adopted", "replica": replica} if supervisors:
                supervisors.adopting.discard(replica)
                self._record(event)
            case _:
                self._record(event)

    def _set_aside(self, event: Event) -> None:
        """Its replica goes on on another host, or not at all."""
        replica, rank = event["replica"], event["rank"]
        standing = self._roster.replicas[replica]
        host = self._placement.name(standing.hosts[rank // self._fleet.procs_per_host])
        device = standing.devices.get(rank, f"the device of rank {rank}")
        self._record(event | {"host": host, "device": device})
        if not self.supervisors or standing.gone:
            return
        cause = f"{device} on {host} computes wrongly: {event['cause']}"
        failure = {"replica": replica, "rank": rank, "incarnation": standing.incarnation, "host": host}
        self.handle({"event": "failure", **failure, "cause": cause, "log": []})
        standing.cause = cause
        if not self.supervisors.move(replica, rank, cause, proven=True):
            self.handle({"event": "retired", "replica": replica})

    def _was_evicted(self, replica: int) -> bool:
        """SLURM sends SIGTERM when it takes a node away, and that replica is wanted back."""
        supply, leaving = self._supply, self.stopping or self._roster.replicas[replica].dismissed
        supervised = self.supervisors and replica in self.supervisors.live
        return bool(
            self._fleet.launcher == "slurm" and supply and supervised and not leaving and not supply.warned()
        )

    def _on_commit(self, event: Event) -> None:
        assert self.supervisors
        if event["round"] == 1:
            for replica in range(len(self._roster.replicas)):
                self.supervisors.tell(replica, "job_advanced")
        for replica in self._roster.commit(event):
            self.supervisors.tell(replica, "contributed")
            standing = self._roster.replicas[replica]
            standing.supervisor_tries = standing.allocations = 0
            if standing.failed_at is not None:
                seconds, standing.failed_at = max(0.0, event["time"] - standing.failed_at), None
                self._record(
                    {"event": "rejoined", "replica": replica, "step": event["step"], "seconds": seconds}
                )
            self._write_will()

    def tell_wanted(self) -> None:
        self._keeper.scale(min(self._roster.wanted, len(self._roster.staying())))

    def scale(self, replicas: int) -> None:
        roster, supervisors = self._roster, self.supervisors
        assert supervisors
        dataclasses.replace(self._fleet, replicas=replicas, fault=())  # It checks the number.
        self._record({"event": "scaled", "replicas": replicas})
        roster.wanted = replicas
        while len(roster.staying()) < replicas + self._fleet.spares:
            roster.replicas.append(Standing())
            self._placement.assign(len(roster.replicas) - 1)
            supervisors.add(len(roster.replicas) - 1)
        # Those that hold the state are the last to be sent away.
        staying = sorted(roster.staying(), key=lambda replica: not roster.replicas[replica].contributing)
        for replica in staying[replicas + self._fleet.spares :]:
            roster.replicas[replica].dismissed = True
            if not supervisors.tell(replica, "dismiss"):
                self.handle(
                    {
                        "event": "departed",
                        "replica": replica,
                        "incarnation": roster.replicas[replica].incarnation,
                    }
                )
        self.tell_wanted()
        self._write_will()
