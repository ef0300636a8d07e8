"""What the manager knows of the replicas, and when that ends the run. No I/O."""

from dataclasses import dataclass, field

from viceroy.runlog.events import Event
from viceroy.settings.run import RunConfig

MOST_SKIPS = 50


@dataclass
class ReplicaState:
    hosts: list[int] = field(default_factory=list)
    slot: int = 0  # Its number among the replicas on those hosts.
    started: dict[int, int] = field(default_factory=dict)  # By rank, the last incarnation in the log.
    incarnation: int = 0  # The lowest that has not been reported dead.
    contributing: bool = False  # It has had a part in a commit, and is still a member.
    faulted_until: float = 0.0  # It has been given a fault that has yet to show.
    straggles: bool = False
    failed_at: float | None = None  # Its first failure since its last commit.
    cause: str | None = None
    supervisor_tries: int = 0
    allocations: int = 0
    dismissed: bool = False
    left: bool = False
    retired: bool = False
    finished: bool = False
    past_loop: bool = False  # Its script has been through a job since its last commit.
    digest: str | None = None
    devices: dict[int, str] = field(default_factory=dict)  # By rank.

    @property
    def gone(self) -> bool:
        return self.left or self.retired

    def out_of_epoch(self) -> None:
        self.contributing, self.faulted_until = False, 0.0


class ReplicaTable:
    def __init__(self, config: RunConfig, steps: int | None) -> None:
        self.replicas = [ReplicaState() for _ in range(config.replicas + config.spares)]
        self.wanted = config.replicas
        self.steps = steps
        self.given_up: dict[int, bool] = {}
        """Hosts that get no more replicas, and whether for being faulty, not just lost."""
        self.last: Event = {}
        """The newest commit."""
        self.commits = 0
        self.stopped = False
        """The lighthouse has no replica left, and will take no more."""
        self.savable = False
        """It had steps that belong in a checkpoint when it stopped."""
        self.saved_step: int | None = None
        self.save_failure: str | None = None
        """Of a checkpoint after that one."""
        self.trouble: str | None = None
        """Why the run cannot go on, if the number of replicas is not the reason."""
        self.advice: str | None = None
        self.parted_at: int | None = None  # The step after which replicas have left their loops unalike.
        """The same, where the user must change something and the failures tell no more."""
        self.mismatch = ""
        """How the replicas' calls have differed since the last step that counted."""
        self.job_has_ended = False
        """A replica that is still restarting will then get its result too."""
        self._results: dict[
            int, tuple[int, int, list[tuple[str, int]]]
        ] = {}  # By rank: step, replica, digests.
        self._config = config
        self._highest_step = self._rollbacks = self._skips = 0

    @property
    def step(self) -> int:
        return int(self.last.get("step", 0))

    def has(self, commit: Event) -> bool:
        """Epochs rise even when the job goes back to a checkpoint."""
        last = self.last
        return bool(last) and (commit["epoch"], commit["round"]) <= (last["epoch"], last["round"])

    def commit(self, event: Event) -> list[int]:
        """Returns the replicas whose first commit it is, since they last joined."""
        self.last = event
        self.commits += 1
        if self.step > self._highest_step:
            self._highest_step, self._rollbacks = self.step, 0
        self._skips = self._skips + 1 if event["skipped"] else 0
        if self._skips >= MOST_SKIPS:
            what = (
                "The script reported an error" if event.get("tokens") == 0 else "The gradient was not finite"
            )
            self.trouble = f"{what} in {MOST_SKIPS} steps in a row."
            if self.mismatch:
                self.trouble = f"{MOST_SKIPS} steps in a row were discarded: {self.mismatch}."
        self.mismatch = self.mismatch if event["skipped"] else ""
        newcomers = [replica for replica in event["replicas"] if not self.replicas[replica].contributing]
        for replica in newcomers:
            self.replicas[replica].contributing = True
        for replica in event["replicas"] if self.job_has_ended else ():
            self.replicas[replica].past_loop = False
        return newcomers

    def job_ended(self, event: Event) -> None:
        """No audit follows a `break`, so the states after it are compared here."""
        self.job_has_ended = self.replicas[event["replica"]].past_loop = True
        if 1 < self._skips == self.commits:
            self.advice = (
                f"The gradient was not finite in any of the {self.commits} steps, so nothing was trained."
            )
        if not (digests := event["digests"]):
            return
        step, first, others = self._results.get(event["rank"], (-1, 0, []))
        if event["step"] > step:
            self._results[event["rank"]] = event["step"], event["replica"], digests
        elif event["step"] == step and digests != others:
            name = next(own[0] for own, other in zip(digests, others, strict=True) if own != other)
            self.parted_at = step
            self.advice = (
                f"After step {step}, {name} differs between replicas {first} and {event['replica']}. "
                "The script has not updated them alike, or a device has computed wrongly."
            )

    def retire(self, replica: int) -> None:
        """What its script does after the loop, such as saving the model, no other replica may do."""
        state = self.replicas[replica]
        state.retired = True
        if state.past_loop:
            self.advice = f"Replica {replica} keeps failing after its loop: {state.cause}"

    def of_the_living(self, commit: Event) -> Event:
        """For a commit that no lighthouse of ours has seen, nor who left before it. Leaves out the dead."""
        marks = zip(commit["replicas"], commit["incarnations"], strict=True)
        living = [replica for replica, life in marks if life >= self.replicas[replica].incarnation]
        for replica, state in enumerate(self.replicas):
            if replica not in living or state.failed_at is not None:
                state.out_of_epoch()
        return commit | {"replicas": living}

    def lost(self, can_go_back: bool) -> None:
        self._rollbacks += 1
        self.stopped = not can_go_back
        if self.stopped:
            self.trouble = f"Every replica that held step {self.step} is gone, and there is no checkpoint."
        elif self._rollbacks > self._config.max_restarts + 1:
            self.trouble = (
                f"Every replica was lost {self._rollbacks} times without passing step {self._highest_step}."
            )

    def failure(self, event: Event) -> None:
        state = self.replicas[event["replica"]]
        state.incarnation = max(state.incarnation, event["incarnation"] + 1)
        state.finished = state.straggles = False
        if state.failed_at is None:
            state.failed_at, state.cause = event["time"], event["cause"]

    def first_cause(self) -> str:
        """The earliest failure from which no replica has come back."""
        failed = [
            (s.failed_at, index, s.cause) for index, s in enumerate(self.replicas) if s.failed_at is not None
        ]
        if not failed:
            return "No failure was reported."
        _, index, cause = min(failed)
        return f"First cause, on replica {index}: {cause}"

    def unsaved(self) -> str | None:
        """What a stop has lost, and why."""
        if (self.stopped and not self.savable) or not self.commits or self.saved_step == self.step:
            return None
        why = self.save_failure or (
            "no replica held it any more" if self.stopped else "the wait for it ended"
        )
        older = "There is none" if self.saved_step is None else f"The newest is of step {self.saved_step}"
        return f"Step {self.step} has no checkpoint: {why}. {older}."

    def managers_have_left(self) -> bool:
        """Those of a TorchFT script, whose commits have no tokens. Another library's have no epoch."""
        ours = self.last["epoch"] and not self.last["tokens"]
        members = [self.replicas[replica] for replica in self.last["replicas"] if ours]
        return all(s.gone or s.finished or not s.contributing for s in members)

    def all_reported(self) -> bool:
        return all(state.failed_at is not None or state.gone for state in self.replicas)

    def staying(self) -> list[int]:
        return [index for index, s in enumerate(self.replicas) if not s.gone and not s.dismissed]

    def too_few(self) -> str | None:
        remaining = sum(not state.gone for state in self.replicas)
        over = self.step == self.steps or any(state.finished for state in self.replicas)
        needed = 1 if over else self._config.min_replicas
        if remaining >= needed:
            return None
        return f"Only {remaining} of {len(self.replicas)} replicas can remain, and the run needs {needed}."

    def all_finished(self) -> bool:
        return all(s.finished or s.gone for s in self.replicas) and any(s.finished for s in self.replicas)

    def holders_finished(self) -> bool:
        holders = [s for s in self.replicas if s.contributing and not s.gone]
        return self.all_finished() or (bool(holders) and all(s.finished for s in holders))

    def digests(self) -> dict[str, str]:
        return {str(index): s.digest for index, s in enumerate(self.replicas) if s.digest}

    def finisher(self) -> int | None:
        """A replica that holds the final weights that most have."""
        digests = list(self.digests().values())
        holders = [index for index, s in enumerate(self.replicas) if s.finished and s.digest]
        return max(holders, key=lambda index: digests.count(self.replicas[index].digest or ""), default=None)
