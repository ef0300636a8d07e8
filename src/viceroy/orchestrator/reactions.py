"""What the manager does about each event, and about `viceroy scale`. Nothing here waits."""

import dataclasses
from collections.abc import Callable

from viceroy.launch.provider import HostProvider
from viceroy.orchestrator.lighthouse_client import LighthouseClient
from viceroy.orchestrator.placement import Placement
from viceroy.orchestrator.replica_table import ReplicaState, ReplicaTable
from viceroy.orchestrator.supervisors import Supervisors
from viceroy.runlog.events import Event
from viceroy.settings.run import RunConfig

_SAVE_EVERY = 1024  # Commits. A successor reads those since from the log.


class Reactions:
    def __init__(
        self,
        config: RunConfig,
        provider: HostProvider | None,
        table: ReplicaTable,
        placement: Placement,
        lighthouse: LighthouseClient,
        record: Callable[[Event], Event],
        save_state: Callable[[], None],
    ) -> None:
        self._config, self._provider, self._table = config, provider, table
        self._placement, self._lighthouse = placement, lighthouse
        self._record, self._save_state = record, save_state
        self.supervisors: Supervisors | None = None
        """None until a new run's lighthouse has started."""
        self.stopping = False

    def hear_lighthouse(self, event: Event) -> None:
        if event["event"] != "commit":
            self._hear_news(event)
        elif not self._table.has(event):  # An earlier manager may have logged it.
            self._on_commit(self._record(event))
        if event["event"] != "commit" or event["round"] % _SAVE_EVERY == 0:
            self._save_state()

    def _hear_news(self, event: Event) -> None:
        table = self._table
        match event:
            case {"event": "evicted" | "left", "replica": replica}:
                table.replicas[replica].out_of_epoch()
                if event.get("alive") and self.supervisors:
                    self.supervisors.tell(replica, "evicted", event["incarnation"], event["reason"])
            case {"event": "suspended", "replica": replica}:
                table.replicas[replica].out_of_epoch()
                self._record(event)
                if event["kind"] in ("stalled", "silent") and self.supervisors:
                    self.supervisors.tell(replica, "examine", "suspended")
            case {"event": "straggler", "replica": replica}:
                table.replicas[replica].straggles = self._record(event)["slowdown"] > 1
                if table.replicas[replica].straggles and self.supervisors:
                    self.supervisors.tell(replica, "examine", "straggler")
            case {"event": "rebuilt", "replicas": members}:
                self._record(event)
                for replica, state in enumerate(table.replicas):
                    state.straggles = False
                    if replica not in members:  # No lighthouse was there to see it go.
                        state.out_of_epoch()
            case {"event": "lost", "checkpoint": checkpoint, "fallback": fallback}:
                table.lost(checkpoint is not None or fallback is not None)
            case {"event": "set_aside"}:
                self._set_aside(event)
            case {"event": "parted"}:
                table.advice = self._record(event)["cause"]
            case {"event": "mismatch"}:
                table.mismatch = self._record(event)["cause"]
            case {"event": "restored"}:
                table.last = event.pop("commit")
                table.saved_step = event["step"] if event["tier"] == "disk" else table.saved_step
                self._record(event)
            case {"event": "stopped"}:
                table.stopped, table.savable = True, event["savable"]
            case {"event": "checkpoint"}:
                table.saved_step, table.save_failure = self._record(event)["step"], None
            case {"event": "checkpoint_failed"}:
                table.save_failure = self._record(event)["cause"]
            case _:
                self._record(event)

    def handle(self, event: Event) -> None:
        """One from a supervisor, a trainer or the manager itself."""
        table, supervisors = self._table, self.supervisors
        match event:
            case {"event": "mesh_failed", "name": name, "cause": cause}:
                if supervisors:  # The keeper hears of a lighthouse's end from its own calls.
                    supervisors.failed(name, cause)
            case {"event": "failure", "replica": replica, "incarnation": incarnation}:
                self._lighthouse.tell("declare_dead", replica, incarnation)
                table.failure(self._record(event))
            case {"event": "commit", "round": number}:  # Another library's, as each of its replicas tells it.
                if number > table.last.get("round", 0):
                    self._on_commit(table.of_the_living(self._record(event | {"epoch": 0, "skipped": False})))
            case {"event": "host_stuck", "replica": replica, "cause": cause} if supervisors:
                self._record(event)
                supervisors.move(replica, event["rank"], cause)
            case {"event": "fatal", "extent": "replica", "replica": replica} if table.commits:
                self.handle({"event": "retired", "replica": replica})
            case {"event": "fatal", "cause": cause}:
                table.advice = cause
            case {"event": "exhausted", "replica": replica} if supervisors:
                if not supervisors.move(replica, event["rank"], "it keeps failing"):
                    self.handle({"event": "retired", "replica": replica})
            case {"event": "departed", "replica": replica} if supervisors and self._was_evicted(replica):
                supervisors.failed(supervisors.live[replica][0], "SLURM told it to leave")
            case {"event": "retired" | "departed" as kind, "replica": replica} if supervisors:
                state = table.replicas[replica]
                state.left = kind == "departed"
                if kind == "retired":
                    table.retire(replica)
                supervisors.remove(replica)
                self.tell_wanted()
                self._record(
                    event | {"cause": state.cause} if state.retired else {"event": "left", "replica": replica}
                )
            case {"event": "device", "replica": replica, "rank": rank}:
                table.replicas[replica].devices[rank] = event["device"]
            case {"event": "job_ended"}:
                table.job_ended(event)
            case {"event": "finished", "replica": replica, "digest": digest}:
                table.replicas[replica].finished = True
                table.replicas[replica].digest = digest
            case {"event": "proc_started", "replica": replica, "rank": rank, "incarnation": incarnation}:
                if table.replicas[replica].started.get(rank) != incarnation:  # A successor is told again.
                    table.replicas[replica].started[rank] = incarnation
                    self._record(event)
            case {"event": "adopted", "replica": replica} if supervisors:
                supervisors.adopting.discard(replica)
                self._record(event)
            case _:
                self._record(event)

    def _set_aside(self, event: Event) -> None:
        """Its replica goes on on another host, or not at all."""
        replica, rank = event["replica"], event["rank"]
        state = self._table.replicas[replica]
        host = self._placement.name(state.hosts[rank // self._config.procs_per_host])
        device = state.devices.get(rank, f"the device of rank {rank}")
        self._record(event | {"host": host, "device": device})
        if not self.supervisors or state.gone:
            return
        cause = f"{device} on {host} computes wrongly: {event['cause']}"
        failure = {"replica": replica, "rank": rank, "incarnation": state.incarnation, "host": host}
        self.handle({"event": "failure", **failure, "cause": cause, "log": []})
        state.cause = cause
        if not self.supervisors.move(replica, rank, cause, proven=True):
            self.handle({"event": "retired", "replica": replica})

    def _was_evicted(self, replica: int) -> bool:
        """SLURM sends SIGTERM when it takes a node away, and that replica is wanted back."""
        provider, leaving = self._provider, self.stopping or self._table.replicas[replica].dismissed
        supervised = self.supervisors and replica in self.supervisors.live
        return bool(
            self._config.launcher == "slurm"
            and provider
            and supervised
            and not leaving
            and not provider.warned()
        )

    def _on_commit(self, event: Event) -> None:
        assert self.supervisors
        if event["round"] == 1:
            for replica in range(len(self._table.replicas)):
                self.supervisors.tell(replica, "job_advanced")
        for replica in self._table.commit(event):
            self.supervisors.tell(replica, "contributed")
            state = self._table.replicas[replica]
            state.supervisor_tries = state.allocations = 0
            if state.failed_at is not None:
                seconds, state.failed_at = max(0.0, event["time"] - state.failed_at), None
                self._record(
                    {"event": "rejoined", "replica": replica, "step": event["step"], "seconds": seconds}
                )
            self._save_state()

    def tell_wanted(self) -> None:
        self._lighthouse.scale(min(self._table.wanted, len(self._table.staying())))

    def scale(self, replicas: int) -> None:
        table, supervisors = self._table, self.supervisors
        assert supervisors
        dataclasses.replace(self._config, replicas=replicas, fault=())  # It checks the number.
        self._record({"event": "scaled", "replicas": replicas})
        table.wanted = replicas
        while len(table.staying()) < replicas + self._config.spares:
            table.replicas.append(ReplicaState())
            self._placement.assign(len(table.replicas) - 1)
            supervisors.add(len(table.replicas) - 1)
        # Those that hold the state are the last to be sent away.
        staying = sorted(table.staying(), key=lambda replica: not table.replicas[replica].contributing)
        for replica in staying[replicas + self._config.spares :]:
            table.replicas[replica].dismissed = True
            if not supervisors.tell(replica, "dismiss"):
                self.handle(
                    {
                        "event": "departed",
                        "replica": replica,
                        "incarnation": table.replicas[replica].incarnation,
                    }
                )
        self.tell_wanted()
        self._save_state()
