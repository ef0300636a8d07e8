"""Hosts from SLURM."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import secrets
import shlex
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from viceroy._base.files import write_private
from viceroy._base.text import say

from . import _slurm, sbatch
from ._file_format import stored
from ._slurm import FINAL, QUERY_SECONDS, Entry, Status
from ._trait import BATCH, BATCH_STATE
from .processes import MARK, Log, Process, end
from .worker_job import START_SECONDS, Start, Worker, WorkerJob, beside_worker, changing

_STEP_SECONDS = 30.0  # For another worker on a node that is still the job's.
_APART_SECONDS = 20.0  # For a replacement on a node that the job does not have yet.


@stored("Allocation")
@dataclass
class _Allocation(Entry):
    """Workers in one of SLURM's jobs."""

    size: int
    log: Log
    submitted: bool = True  # If not, they are a step in a job that was there already.
    step: Process | None = None
    released: bool = False

    @staticmethod
    def within(job: Entry, size: int, log: Log, step: Process | None = None) -> _Allocation:
        return _Allocation(job.id, size, log, step is None, step, cluster=job.cluster, task=job.task)

    def began(self) -> int | None:
        """Which of the job's starts the log is about."""
        return next((int(item["began"]) for item in self.log.news("began")), None)


def _ours_last(allocations: Sequence[_Allocation]) -> list[_Allocation]:
    """The allocations, with the one that holds this process last, since releasing that ends it."""
    return sorted(allocations, key=lambda each: each.holds_this_process)


@stored("SlurmJob")
class SlurmJob(WorkerJob):
    """SLURM's nodes as hosts, with a worker on each. Inside an allocation that has enough, it uses those.

    With `warning_seconds`, workers outlive the SIGTERM that SLURM then sends that long before the time limit,
    and at the start of a pre-emption's grace time. `warned` tells of it, and `requeue` gets new time.
    """

    _clients_own = (*WorkerJob._clients_own, "_timeout", "_outside", "_attach_to")
    _inherited: Sequence[sbatch.Option] = ()  # From the enclosing job, for the replacements of its nodes.

    def __init__(
        self,
        meshes: Mapping[str, int],
        python_exe: str = "python",
        slurm_args: Sequence[str] = (),
        monarch_port: int = 22222,
        job_name: str = "monarch_job",
        ntasks_per_node: int = 1,
        time_limit: str | None = None,
        partition: str | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        exclusive: bool = True,
        gpus_per_node: int | str | None = None,
        cpus_per_task: int | None = None,
        mem: str | None = None,
        job_start_timeout: float | None = None,
        account: str | None = None,
        qos: str | None = None,
        out_of_cluster: bool = False,
        attach_to: str | None = None,
        bind_to: str | None = None,
        *,
        setup: Sequence[str] = (),
        wrapper: Sequence[str] = (),
        interface: str | None = None,
        job_per_node: bool = False,
        warning_seconds: int | None = None,
    ) -> None:
        super().__init__(meshes)
        self._how = Start(python_exe, setup, wrapper, interface)
        self._options: dict[str, object] = {
            "job-name": job_name,
            "ntasks-per-node": ntasks_per_node,
            "cpus-per-task": cpus_per_task,
            "gpus-per-node": gpus_per_node,
            "mem": mem,
            "time": time_limit,
            "partition": partition,
            "account": account,
            "qos": qos,
            "signal": warning_seconds and f"TERM@{warning_seconds}",
        }
        self._arguments, self._exclusive, self._job_per_node = list(slurm_args), exclusive, job_per_node
        self._worker: dict[str, object] = {"port": monarch_port, "bind": bind_to, "interface": interface}
        self._worker["warned"] = warning_seconds is not None
        self._timeout, self._outside, self._attach_to = job_start_timeout, out_of_cluster, attach_to
        self.folder = Path(log_dir or ".").absolute()
        self._allocations: list[_Allocation] = []
        self._replacements: list[_Allocation] = []
        self._directory = os.getcwd()
        self._batch = False

    def add_mesh(self, name: str, num_nodes: int) -> None:
        """Adds a mesh of that many nodes."""
        self._add(name, num_nodes)

    def share_node(self, tasks_per_node: int, gpus_per_task: int, partition: str) -> None:
        """Asks for a part of each node in that partition, and not for whole nodes."""
        self._exclusive = False
        gpus = tasks_per_node * gpus_per_task
        self._options |= {"ntasks-per-node": tasks_per_node, "gpus-per-node": gpus, "partition": partition}

    def _requirements(self) -> object:
        return self._how, self._options, self._arguments, self._exclusive, self._job_per_node, self._worker

    def _path(self, name: str) -> Path:
        assert self.folder
        return self.folder / name

    def _private(self, suffix: str) -> Path:
        return self._path(f".viceroy-{(self.apply_id or 'NEW')[:8]}.{suffix}")

    def _worker_settings(self) -> bytes:
        return self._settings(**self._worker, logs=str(self.folder))

    def _srun(self, nodes: int) -> list[str]:
        cpus = int(str(self._options["cpus-per-task"] or 0)) * int(str(self._options["ntasks-per-node"]))
        return [
            *("srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"),
            *("--overlap", "--mpi=none", "--cpu-bind=none", "--export=ALL"),
            # The loss of one node or worker must not end the others.
            *("--no-kill", "--kill-on-bad-exit=0", "--wait=0"),
            *([f"--cpus-per-task={cpus}"] if cpus else []),
        ]

    def _directives(
        self, nodes: int, alone: bool = False, avoid: Collection[str] = ()
    ) -> list[sbatch.Option]:
        """`alone` is for one of the nodes, in a job of its own. Of two with one name, the last counts."""
        if "\\" in str(self.folder):
            raise ValueError("sbatch cannot take a backslash in the log folder")
        output = os.path.join(str(self.folder).replace("%", "%%"), "slurm-%j.log")
        values = {
            "nodes": nodes,
            **self._options,
            "chdir": self._directory,
            "output": output,
            "open-mode": "append",
        }
        options = [sbatch.option(name, value) for name, value in values.items() if value]
        options += sbatch.parse(["--no-kill", "--requeue", *["--exclusive"] * self._exclusive])
        theirs = sbatch.parse(self._arguments)
        options += sbatch.for_one_node(theirs, self.size) if alone else theirs
        return sbatch.excluding(sbatch.filled(options, self._inherited), avoid)

    def _first_jobs(self) -> list[list[sbatch.Option]]:
        """With a job for each node, the user's list of nodes is shared out among them."""
        if not self._job_per_node:
            return [self._directives(self.size)]
        given = [
            each.value for each in sbatch.parse(self._arguments) if each.name in ("nodelist", "nodefile")
        ]
        names = given[-1].split(",") if given else []
        if given and re.search(r"[\[/]", given[-1]):
            names = _slurm.host_names(given[-1])
        return [
            self._directives(1, True) + [sbatch.option("nodelist", name) for name in names[rank : rank + 1]]
            for rank in range(self.size)
        ]

    def _script(self, nodes: int, options: Sequence[sbatch.Option], client: Sequence[str] = ()) -> str:
        lines = ["#!/bin/bash -l" if self._how.setup else "#!/bin/bash"]
        lines += [f"#SBATCH {each.text}" for each in options]
        lines.append(f"""echo '{MARK}{{"began": '"${{SLURM_RESTART_COUNT:-0}}"'}}'""")
        lines += ["unset SLURM_JWT", *self._how.setup_lines()]  # srun does not work with a token.
        settings = shlex.quote(str(self._private("json")))
        workers = f"{shlex.join([*self._srun(nodes), *self._how.command()])} <{settings}"
        if not client:
            return "\n".join([*lines, f"exec {workers}", ""])
        state = shlex.quote(str(self._private("pkl")))
        lines += [
            f"{workers} &",
            f"{BATCH}=1 {BATCH_STATE}={state} {shlex.join(self._how.python_command(*client))}",
        ]
        # One that was killed may have been requeued, and then needs its files again.
        lines += ["status=$?", f"[ $status -gt 128 ] || rm -f {settings} {state}", "exit $status"]
        return "\n".join([*lines, ""])

    def _submit(
        self, nodes: int, options: Sequence[sbatch.Option], client: Sequence[str] = ()
    ) -> _Allocation:
        script = self._script(nodes, options, client)
        write_private(self._private("json"), self._worker_settings())
        return self._batch_allocation(Entry.submit(script, options), nodes)

    def _batch_allocation(self, job: Entry, nodes: int) -> _Allocation:
        return _Allocation.within(job, nodes, Log(self._path(f"slurm-{job.id}.log")))

    def _step(self, job: Entry, nodes: int, *where: str) -> list[str]:
        return [*self._srun(nodes), f"--jobid={job.id}", *where, *self._how.with_setup()]

    def _start_step(self, job: Entry, nodes: int, *where: str) -> _Allocation:
        log = Log(self._path(f"slurm-{job.id}.{secrets.token_hex(3)}.log"))
        settings = self._worker_settings()
        log.path.parent.mkdir(parents=True, exist_ok=True)
        step = Process.start(self._step(job, nodes, *where), log.path, settings, job.step_environment())
        return _Allocation.within(job, nodes, log, step)

    @property
    def can_ask(self) -> bool:
        """Whether this machine has SLURM's commands, and they are set up."""
        return _slurm.is_set_up()

    @property
    def holds_client(self) -> bool:
        """Whether this process is in one of its allocations, and so ends when that is requeued."""
        return any(each.holds_this_process for each in self._own_allocations())

    def _enclosing(self) -> Entry | None:
        enough = int(os.environ.get("SLURM_JOB_NUM_NODES", 0)) >= self.size
        return Entry.enclosing() if enough and os.environ.get("SLURM_JOB_ID") and not self.sidecar else None

    @property
    def _nodes_per_job(self) -> int:
        return 1 if self._job_per_node else self.size

    def dry_run(self) -> str:
        """The batch scripts, or inside an allocation the `srun` command."""
        if job := self._enclosing():
            return shlex.join(self._step(job, self.size))
        return "\n".join(self._script(self._nodes_per_job, each) for each in self._first_jobs()).rstrip()

    def _create(self, client_script: str | None) -> None:
        client = [client_script] if client_script else []
        if client and self._job_per_node:
            raise ValueError("batch mode needs one SLURM job, and job_per_node asks for several")
        self._new_credentials()
        self._batch = bool(client)
        self._allocations, self._replacements, self._directory = [], [], os.getcwd()
        self._inherited = ()
        try:
            if client:
                self.dump(self._private("pkl"))
            if not client and (job := self._enclosing()):
                self._inherited = sbatch.like_a_node_of(job.description())
                self._allocations.append(self._start_step(job, self.size))
                return
            for options in self._first_jobs():
                self._allocations.append(self._submit(self._nodes_per_job, options, client))
        except BaseException:
            self._kill()
            raise

    def _own_allocations(self) -> list[_Allocation]:
        if not self._allocations and self._batch and os.environ.get(BATCH) == "1":
            # It was saved before it had an id.
            self._allocations = [self._batch_allocation(Entry.enclosing(), self.size)]
        return self._allocations

    def _all_allocations(self) -> list[_Allocation]:
        return self._own_allocations() + self._replacements

    def _await(self, allocation: _Allocation, queue_limit: float | None, start_limit: float) -> list[Worker]:
        name, log = f"SLURM job {allocation.id}", allocation.log
        submitted = running_since = time.monotonic()
        told, checked = "", None
        while True:
            status = allocation.status()
            if status.state in FINAL:
                shared = "" if log.path.exists() else f"; do the nodes see {self.folder}?"
                raise RuntimeError(
                    f"{name} ended as {status.state} before its workers started: {log.tail()}{shared}"
                )
            if status.state != "RUNNING":
                running_since = time.monotonic()
                if (
                    told != (told := f"{name} is {status.state.lower()} ({status.reason})")
                    and status.reason != "None"
                ):
                    say(told)
                if queue_limit is not None and running_since - submitted > queue_limit:
                    raise RuntimeError(f"{told}, after the {queue_limit:g} s that it was given to start")
            elif not allocation.submitted or allocation.began() == status.restarts:
                ended = allocation.step and not allocation.step.alive()
                if len(said := log.news("address")) >= allocation.size:
                    return [
                        Worker(item["address"], item["host"], (allocation.id, status.restarts, item["rank"]))
                        for item in sorted(said, key=lambda item: item["rank"])
                    ]
                if ended or log.news("failed"):
                    raise RuntimeError(f"a worker of {name} did not start: {log.tail()}")
            if time.monotonic() - running_since > start_limit:
                raise RuntimeError(
                    f"the workers of {name} did not start within {start_limit:g} s: {log.tail()}"
                )
            # The log is cheap to read, and the controller is asked again only when it has news or is due.
            due = time.monotonic() + QUERY_SECONDS
            while time.monotonic() < due:
                self._pause()
                if len(said := log.news("address")) >= allocation.size and checked != (checked := said):
                    break

    def workers(self) -> list[Worker]:
        """Waits through the queue for all the workers. If one cannot start, it kills the job and raises."""
        try:
            return [
                w for each in self._own_allocations() for w in self._await(each, self._timeout, START_SECONDS)
            ]
        except RuntimeError:
            try:
                self.kill()
            except RuntimeError as error:
                say(f"{self} could not be released: {error}")
            raise

    def gateway(self, worker: Worker) -> str | None:
        """`attach_to` if that was given, or with `out_of_cluster` the first node's worker."""
        if self._attach_to or not self._outside or beside_worker():
            return self._attach_to
        return str(
            min(self._own_allocations()[0].log.news("address"), key=lambda item: item["rank"])["address"]
        )

    def _settled(self, allocation: _Allocation) -> Status:
        """Waits until a job that is ending says why."""
        deadline = time.monotonic() + START_SECONDS
        while (status := allocation.status()).state in _slurm.ENDING and time.monotonic() < deadline:
            self._pause(QUERY_SECONDS)
        return status

    def _add_replacement(self, allocation: _Allocation) -> _Allocation:
        self._replacements.append(allocation)
        self._save()
        return allocation

    def replace(self, lost: Worker, avoid: Collection[str] = ()) -> Worker:
        """Waits for a worker in place of a lost one.

        It comes from the job's next start if SLURM has requeued it, or else from the same node, or else from
        a new job.
        """
        id, restarts, rank = lost.key
        allocation = next(each for each in self._all_allocations() if each.id == id)
        for may_stay in (lost.host not in avoid, False):
            status = self._settled(allocation)
            if status.state == "CANCELLED" and not allocation.released:
                raise RuntimeError(f"SLURM job {id} was cancelled")
            if allocation.submitted and status.state not in FINAL and status.restarts != restarts:
                return self._await(allocation, None, START_SECONDS)[int(rank)]
            if not may_stay or status.state != "RUNNING":
                break
            if lost.host not in _slurm.host_names(status.nodes):
                break
            with changing:
                self._check_active()
                step = self._add_replacement(self._start_step(allocation, 1, f"--nodelist={lost.host}"))
            with contextlib.suppress(RuntimeError):
                return dataclasses.replace(self._await(step, 0, _STEP_SECONDS)[0], key=lost.key)
            self._release([step])
        if allocation.submitted and allocation.size == 1:
            with changing:
                self._check_active()
                self._release([allocation])
        fresh = self._submit_apart(avoid) or self._submit_one(avoid)
        try:
            return self._await(fresh, None, START_SECONDS)[0]
        except RuntimeError:
            self._release([fresh])
            raise

    def _submit_one(self, avoid: Collection[str]) -> _Allocation:
        with changing:
            self._check_active()
            return self._add_replacement(self._submit(1, self._directives(1, True, avoid)))

    def _submit_apart(self, avoid: Collection[str]) -> _Allocation | None:
        """A job that keeps off this one's nodes, unless that makes it wait. None if there can be no such."""
        options = self._directives(1, True, avoid)
        if any(each.text == "--exclusive" for each in options):
            return None
        held = {each.id: each for each in self._all_allocations() if not each.released}
        taken = {status.nodes for each in held.values() if (status := each.status()).state == "RUNNING"}
        if not taken:
            return None
        try:
            fresh = self._submit_one({*avoid, *taken})
        except RuntimeError:  # No other node would ever do.
            return None
        deadline = time.monotonic() + _APART_SECONDS
        while fresh.status().state == "PENDING":
            if time.monotonic() >= deadline:
                try:
                    fresh.exclude(sbatch.excluded(options))
                except RuntimeError:
                    self._release([fresh])
                    return None
                break
            self._pause(QUERY_SECONDS / 2)
        return fresh

    def warned(self) -> bool:
        """Whether SLURM has said that it is about to take back most of the nodes."""
        running = [each for each in self._all_allocations() if not each.released and each.log.news("address")]
        warned = sum(each.size for each in running if each.log.news("warned"))
        return 2 * warned > sum(each.size for each in running)

    def requeue(self, avoid: Collection[str] = ()) -> bool:
        """Gives the nodes back and queues again. False if the job was cancelled, or cannot be requeued.

        An enclosing batch job's script starts again from its first line. The job keeps off the nodes in
        `avoid`, unless it could never start without them.
        """
        allocations = self._own_allocations()
        if not all(each.submitted or each.status().requeueable for each in allocations):
            return False
        states = [self._settled(each).state for each in allocations]
        if any(
            state == "CANCELLED" and not each.released
            for each, state in zip(allocations, states, strict=True)
        ):
            return False
        options = self._directives(self.size, avoid=avoid) if avoid else []
        if avoid and not _slurm.could_start(self._script(self.size, options), options):
            avoid = ()
        with changing:
            self._check_active()
            replacements, self._replacements = self._replacements, []
            for index, state in enumerate(states):
                if state in FINAL:
                    size = allocations[index].size
                    allocations[index] = self._submit(size, self._directives(size, self._job_per_node, avoid))
            self._save()
            running = [each for each, state in zip(allocations, states, strict=True) if state == "RUNNING"]
            for each in _ours_last(running + replacements):
                if each in replacements:
                    self._release([each])
                    continue
                each.requeue()
                if avoid:  # Only now, since SLURM changes this only for a job that waits.
                    with contextlib.suppress(RuntimeError):  # It is queued all the same.
                        each.exclude(sbatch.excluded(options))
        return True

    def alive(self) -> bool:
        """Whether none of the first allocations has ended."""
        return all(
            self._settled(each).state not in FINAL and (not each.step or each.step.alive())
            for each in self._own_allocations()
        )

    def describe(self) -> str:
        """Where each allocation stands, in the scheduler's words."""
        try:
            found = [(each.id, each.query()) for each in self._all_allocations() if each.submitted]
        except RuntimeError as error:
            return f"on {self}, but {error}"
        return "; ".join(f"SLURM job {id} is {s.state.lower()} ({s.nodes or s.reason})" for id, s in found)

    def logs(self) -> list[Path]:
        """The output file of each allocation."""
        return [each.log.path for each in self._all_allocations()]

    def _release(self, allocations: Sequence[_Allocation]) -> None:
        # On SIGTERM, srun kills its tasks. One on another machine ends with its job.
        end(each.step for each in allocations if each.step and each.step.is_here)
        for each in _ours_last(allocations):
            each.released = True
            if not each.submitted:
                continue
            # Such workers would sit out scancel's SIGTERM. One that has a sidecar leaves with that.
            with contextlib.suppress(RuntimeError):
                if self._worker["warned"] and not each.holds_this_process and each.query().state == "RUNNING":
                    each.cancel("--signal=HUP")
            each.cancel()

    def states(self) -> set[str]:
        """SLURM's states of those of its jobs that have not ended."""
        return {self._settled(each).state for each in self._all_allocations()} - FINAL

    def queued(self) -> bool:
        """Whether it has jobs left, and all of them are waiting to start."""
        return bool(states := self.states()) and states <= _slurm.QUEUED

    def _kill(self) -> None:
        for suffix in ("json", "pkl"):  # First, since a batch client is about to end itself.
            self._private(suffix).unlink(missing_ok=True)
        self._release(self._replacements + self._own_allocations())

    def __str__(self) -> str:
        ids = ", ".join(dict.fromkeys(each.id for each in self._allocations))
        return f"SLURM job {ids}" if ids else "a SLURM job"
