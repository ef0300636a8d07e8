"""All that surrounds the policy, on a fake clock: hosts, a scheduler, supervisors and a lighthouse.

The stand-ins answer each effect as the manager's own parts do, and assert what must hold of any effect.
A step takes one second, and every fifth has a checkpoint.
"""

import heapq
import itertools
import pickle
from dataclasses import dataclass, field

from viceroy.orchestrator.policy import Host, Policy, RestartBudget, Setup, effects, inputs
from viceroy.runlog import events
from viceroy.settings.run import RunConfig

LATENCY, START, SILENCE, QUEUE, READ_CHECKPOINT = 0.01, 0.5, 3.0, 100.0, 2.0


@dataclass(eq=False)
class Supervisor:
    replica: int
    generation: int
    incarnation: int
    hosts: list
    restarts: RestartBudget
    trainers: str = "none"  # Or starting, joined, member, finished.
    dismissed: bool = False
    blank: bool = False
    alive: bool = True
    followed: bool = True  # Whether the present manager gets its reports.
    missed: list = field(default_factory=list)


@dataclass(eq=False)
class Lighthouse:
    host: int | None
    alive: bool = True
    heard: bool = False
    busy: bool = False
    stopping: bool = False
    snapshots_due: float = 0.0  # A stop waits until then for a restarted replica, if none holds the state.
    over: bool = False


class World:
    def __init__(self, hosts=1, steps=10**6, script=False, scheduler=False, setup=(), **settings):
        workers = {"workers": tuple(map(str, range(hosts))), "credentials": "keys"} if hosts > 1 else {}
        self.config = RunConfig(**{"replicas": 3, **workers, **settings})
        setup = Setup(None if script else steps, can_allocate=scheduler, **dict(setup))
        self.policy = Policy(self.config, setup, [Host(f"node{number}") for number in range(hosts)])
        self.now, self.steps, self.up = 1000.0, steps, [True] * hosts
        self.log, self.effects, self.end = [], [], None
        self.supervisors, self.lighthouse, self.unheard = {}, None, []
        self.step, self.epoch, self.checkpoints = 0, 1, []
        self.restoring = True  # A trainer that joins now gets its state from the start or from a checkpoint.
        self.spoilt_from = None  # The first step of the present history that a bad chip has had a part in.
        self.crashing, self.bad_hosts, self.deaf = set(), set(), set()
        self.queue_seconds = QUEUE
        self.grants = self.saves = self.lighthouses_start = True
        self._queue, self._order, self._manager = [], itertools.count(), 0
        self._started, self._terms = {}, [-1]
        self.feed(inputs.Launched(0))
        self.after(1, self._train)

    # Time

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._queue, (self.now + seconds, next(self._order), action, arguments))

    def answer(self, seconds, make):
        """An input for the present manager. Its successor would not get it."""
        manager = self._manager
        self.after(seconds, lambda: manager == self._manager and (message := make()) and self.feed(message))

    def run(self, seconds, until=lambda: False):
        deadline = self.now + seconds
        while not self.end and not until():
            wake_at = self.policy.wake_at or float("inf")
            if min(wake_at, self._queue[0][0]) > deadline:
                self.now = deadline
                break
            if wake_at < self._queue[0][0]:
                self.now = wake_at
                self.feed(inputs.Tick())
            else:
                self.now, _, action, arguments = heapq.heappop(self._queue)
                action(*arguments)
        return self

    def wait_for(self, kind, seconds=10_000):
        known = len(self.all(kind))
        self.run(seconds, lambda: isinstance(self.log[-1], kind) and len(self.all(kind)) > known)
        return self.all(kind)[known]

    def finish(self, seconds=50_000):
        assert self.run(seconds).end, self.log[-10:]
        return self.end.event

    def all(self, kind):
        return [each for each in self.log + self.effects if isinstance(each, kind)]

    def members(self):
        return sorted(n for n, each in self.supervisors.items() if each.alive and each.trainers == "member")

    # The manager

    def feed(self, message):
        for effect in self.policy.step(message, self.now):
            assert not self.end, effect
            if isinstance(effect, effects.Log):
                self.log.append(effect.event)
            else:
                self.effects.append(effect)
                getattr(self, f"_{type(effect).__name__}", lambda effect: None)(effect)
        assert self.policy.wake_at is None or self.policy.wake_at > self.now

    def replace_manager(self, absent=0.0, local_hosts=()):
        """The successor has only the pickled policy. Meanwhile the others go on."""
        saved, self._manager = pickle.dumps(self.policy), self._manager + 1
        for each in self.supervisors.values():
            each.followed = False
        self.lighthouse.heard = False
        self.policy.run.wake_at = None
        self.run(absent)
        self.policy = pickle.loads(saved)
        self.feed(inputs.TookOver(self._manager, [], list(local_hosts)))

    def _EndRun(self, effect):
        self.end = effect

    def _Finalize(self, effect):
        def result():
            if self.policy.run.setup.steps is None or self.policy.run.finisher() is not None:
                return inputs.Finalized(events.RunFinished(self.policy.run.digests()))
            if self.policy.ending.given_up:
                return inputs.Finalized(None)
            self.answer(1, result)

        self.answer(1, result)

    def _AbandonCheckpoints(self, effect):
        self.checkpoints = [step for step in self.checkpoints if step < effect.first]
        self.answer(LATENCY, lambda: inputs.CheckpointsAbandoned(max(self.checkpoints, default=None)))

    # Hosts

    def _ProbeHost(self, effect):
        agent = 100 + effect.host if self.up[effect.host] else None
        self.answer(LATENCY if agent else SILENCE, lambda: inputs.HostProbed(effect.probe, agent))

    def _RequestHost(self, effect):
        def decide():
            if not self.grants:
                return inputs.HostDenied(effect.lost, "the queue is closed")
            self.up.append(True)
            return inputs.HostGranted(effect.lost, f"node{len(self.up) - 1}", False)

        self.answer(self.queue_seconds, decide)

    def lose_host(self, host):
        self.up[host] = False
        for each in list(self.supervisors.values()):
            if host in each.hosts:
                self.kill_supervisor(each.replica)
        if self.lighthouse and self.lighthouse.host == host:
            self.kill_lighthouse(host_lost=True)

    # Supervisors

    def _StartSupervisor(self, order):
        assert order.replica not in self.supervisors
        assert len(set(order.hosts)) == self.config.hosts_per_replica
        for other, state in enumerate(self.policy.run.replicas):
            if other != order.replica and not state.gone and {*state.hosts} & {*order.hosts}:
                assert state.slot != order.slot, "two replicas would share GPUs"
        budget = RestartBudget(self.config.max_restarts)
        each = Supervisor(order.replica, order.generation, order.incarnation, order.hosts, budget)
        self.supervisors[order.replica], each.blank = each, order.blank
        if all(self.up[host] for host in each.hosts):
            self._start_trainers(each)
        else:
            self.kill_supervisor(each.replica)

    def _EndSupervisor(self, order):
        each = self.supervisors.pop(order.replica)
        self._end_trainers(each)
        each.alive = False

    def _AdoptSupervisor(self, order):
        def adopt(each=self.supervisors[order.replica]):
            if not each.alive:
                return inputs.SupervisorDown(each.replica, each.generation, "it had ended")
            each.followed = True
            return inputs.SupervisorAdopted(each.replica, each.generation, list(each.missed))

        self.answer(LATENCY, adopt)

    def report(self, each, message):
        ends = events.Failure | events.Restarted
        each.missed = [old for old in each.missed if isinstance(old, ends) or not isinstance(message, ends)]
        each.missed.append(message)
        if each.followed:
            self.answer(LATENCY, lambda: message)

    def kill_supervisor(self, replica):
        each = self.supervisors[replica]
        self._end_trainers(each)
        each.alive = False
        self.report(each, inputs.SupervisorDown(replica, each.generation, "SIGKILL"))

    def _start_trainers(self, each):
        if not each.alive:
            return
        if each.dismissed:
            return self.report(each, inputs.Departed(each.replica, each.generation))
        assert each.incarnation > self._started.get(each.replica, -1), "an incarnation is used twice"
        self._started[each.replica], each.trainers = each.incarnation, "starting"
        self.report(each, events.ProcStarted("trainer", 1, "", each.replica, 0, each.incarnation))
        self.after(START, self._join, each, each.incarnation)

    def _join(self, each, incarnation):
        if each.trainers == "starting" and each.incarnation == incarnation:
            each.trainers = "joined"
            if each.replica in self.crashing or self.bad_hosts & {*each.hosts}:
                self.kill_trainer(each.replica, "it crashed")

    def _end_trainers(self, each):
        if each.trainers == "member":
            self.epoch += 1
            self.tell(inputs.Evicted(each.replica, each.incarnation, "its link closed", False))
        each.trainers = "none"

    def kill_trainer(self, replica, cause="SIGKILL", planned=False):
        each = self.supervisors[replica]
        if each.trainers == "none":
            return
        self._end_trainers(each)
        if each.dismissed:
            return self._start_trainers(each)
        failure = events.Failure(replica=replica, incarnation=each.incarnation, rank=0, cause=cause)
        self.report(each, events.Restarted(replica, each.incarnation, cause) if planned else failure)
        each.incarnation += 1
        if planned or each.restarts.spend():
            self.after(LATENCY + each.restarts.backoff * (not planned), self._start_trainers, each)
        else:
            self.report(each, inputs.Exhausted(replica, each.generation, 0))

    def sigterm(self, replica):
        each = self.supervisors[replica]
        each.dismissed = True
        self.kill_trainer(replica)

    def _RestartTrainers(self, order):
        each = self.supervisors[order.replica]
        if each.incarnation == order.incarnation and order.replica not in self.deaf:
            self.kill_trainer(order.replica, order.cause, order.planned)

    def _RenewBudget(self, order):
        self.supervisors[order.replica].restarts.renew()

    def _Dismiss(self, order):
        self.sigterm(order.replica)

    def _SkipInitialWeights(self, order):
        self.supervisors[order.replica].blank = order.skip

    def _Examine(self, order):
        assert order.replica in self.supervisors

    _InjectFault = _Examine

    # The lighthouse

    def _StartLighthouse(self, order):
        assert not self.lighthouse or not self.lighthouse.alive, "two lighthouses would commit"
        assert order.term > self._terms[-1]
        self._terms.append(order.term)
        alive = self.lighthouses_start and (order.host is None or self.up[order.host])
        self.lighthouse = Lighthouse(order.host, alive)
        if order.from_checkpoint and alive:
            assert not self.members(), "a trainer still holds a doubtful state"
            self._go_back(self.checkpoints[-1])
        elif order.is_successor and not order.last and alive and not self.policy.ending.failing:
            assert not self.checkpoints, "a loss would bring back the doubtful steps"
            assert not any(each.blank for each in self.supervisors.values())
            self.step, self.epoch, self.restoring, self.spoilt_from = 0, self.epoch + 1, True, None
            self.unheard = []
        self.answer(LATENCY, lambda: inputs.LighthouseSpawned(order.host))

    def _reach(self, message):
        self.answer(
            LATENCY, lambda: message if self.lighthouse.alive else inputs.LighthouseDown("it had ended")
        )

    def _ClaimLighthouse(self, order):
        self._reach(inputs.LighthouseClaimed())

    def _MeetLighthouse(self, order):
        def meet():
            if not self.lighthouse.alive:
                return inputs.LighthouseDown("it had ended")
            self.lighthouse.heard = True
            self.feed(inputs.LighthouseUp())
            self._pass_on()

        self.answer(LATENCY, meet)

    def _DrainLighthouse(self, order):
        self.answer(2 * LATENCY, lambda: self.lighthouse.heard and inputs.LighthouseDrained())

    def _EndLighthouse(self, order):
        self.lighthouse.alive = self.lighthouse.heard = False
        host = self.lighthouse.host
        self.answer(LATENCY, lambda: inputs.LighthouseEnded(host is None or self.up[host]))

    def _StopJob(self, order):
        self.lighthouse.stopping = True
        self.lighthouse.snapshots_due = self.now + self.config.step_timeout * order.restarts

    def _KillLighthouse(self, order):
        self.kill_lighthouse()

    def kill_lighthouse(self, host_lost=False):
        """Its successor learns the commits from the replicas, and nothing else."""
        if self.lighthouse.heard:
            self._pass_on()
            self.answer(LATENCY, lambda: inputs.LighthouseDown("SIGKILL", host_lost))
        self.lighthouse.alive = self.lighthouse.heard = False
        self.unheard = [each for each in self.unheard if isinstance(each, events.Commit | inputs.WentBack)]

    def tell(self, *messages):
        if self.lighthouse.alive:
            self.unheard += messages
            self.after(LATENCY, self._pass_on)

    def _pass_on(self):
        while self.unheard and self.lighthouse.heard and not self.end:
            self.feed(self.unheard.pop(0))

    def _commit(self):
        return events.Commit(
            step=self.step, round=self.step, epoch=self.epoch, replicas=self.members(), tokens=1
        )

    def _save(self):
        if self.saves:
            self.checkpoints = [*[step for step in self.checkpoints if step < self.step][-2:], self.step]
            self.tell(events.Checkpoint(self.step, f"step-{self.step}"))
        else:
            self.tell(events.CheckpointFailed(self.step, "No space left on device"))

    def _train(self):
        self.after(1, self._train)
        house = self.lighthouse
        if not house or not house.alive or house.busy or house.over:
            return
        present = [each for each in self.supervisors.values() if each.trainers in ("joined", "member")]
        if house.stopping:
            if not present and self.now < house.snapshots_due:
                return
            if savable := bool(self.members()):
                self._save()
            house.over = True
            return self.tell(inputs.JobStopped(savable))
        if self.step == self.steps:
            for each in present:
                each.trainers = "finished"
                self.report(each, inputs.Finished(each.replica, each.generation, each.incarnation, "digest"))
        elif not self.members() and not self.restoring:
            self._look_for_checkpoint(house, None)
        elif len(present) >= self.config.min_replicas:
            for each in present:
                each.trainers = "member"
            self.step, self.restoring = self.step + 1, False
            self.tell(self._commit())
            if self.step % 5 == 0:
                self._save()

    def bad_chip(self, replica, first):
        """That replica is found to have computed wrongly since that step."""
        self.spoilt_from = min(first, self.spoilt_from or first)
        self.tell(events.SetAside(replica, self.supervisors[replica].incarnation, 0, "its gradient differs"))
        self._look_for_checkpoint(
            self.lighthouse, events.InDoubt(first, self.step, "a chip computes wrongly")
        )

    def _look_for_checkpoint(self, house, doubt):
        def found():
            if not house.alive:
                return
            older = [step for step in self.checkpoints if not doubt or step < doubt.first]
            step = max(older, default=min(self.checkpoints, default=None))
            house.busy, house.over = False, step is None and not doubt
            self.tell(
                events.InDoubt(doubt.first, doubt.last, doubt.cause, step)
                if doubt
                else inputs.StateLost(step is not None)
            )
            if step is not None:
                for replica in self.members():
                    each = self.supervisors[replica]
                    each.trainers = "evicted"
                    self.tell(
                        inputs.Evicted(replica, each.incarnation, f"the job goes back to step {step}", True)
                    )
                    self.after(SILENCE, self._notice_eviction, each, each.incarnation)
                self._go_back(step)

        house.busy = True
        self.tell(inputs.GoingBack(doubt))
        self.after(READ_CHECKPOINT, found)

    def _notice_eviction(self, each, incarnation):
        if each.trainers == "evicted" and each.incarnation == incarnation:
            self.kill_trainer(each.replica, "Excluded")

    def _go_back(self, step):
        self.step, self.epoch, self.restoring = step, self.epoch + 1, True
        self.checkpoints = [each for each in self.checkpoints if each <= step]
        if self.spoilt_from and step < self.spoilt_from:
            self.spoilt_from = None
        self.tell(inputs.WentBack(events.Restored(step), self._commit()))
