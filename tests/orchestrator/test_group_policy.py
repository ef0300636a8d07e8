"""What the policy decides for a run that is one group, as under torchrun."""

from viceroy.orchestrator.policy import Host, Policy, Setup, effects, inputs
from viceroy.runlog import events
from viceroy.settings.run import RunConfig


class Manager:
    """It answers for the lighthouse and the host. The test speaks for the supervisor."""

    def __init__(self, plain_restarts=0):
        setup = Setup(group=effects.GroupState(False, plain_restarts))
        self.policy, self.done, self.now = Policy(RunConfig(replicas=1), setup, [Host("here")]), [], 100.0
        self.replica = self.policy.run.replicas[0]
        self.feed(inputs.Launched(0))

    def feed(self, *messages):
        for message in messages:
            self.now += 1
            for effect in self.policy.step(message, self.now):
                self.done.append(effect.event if isinstance(effect, effects.Log | effects.EndRun) else effect)
                self._answer(effect)

    def _answer(self, effect):
        match effect:
            case effects.StartLighthouse():
                self.feed(inputs.LighthouseSpawned(None), inputs.LighthouseUp())
            case effects.ProbeHost():
                self.feed(inputs.HostProbed(effect.probe, 1))
            case effects.StartSupervisor():
                self.feed(events.ProcStarted("trainer", 1, "here", 0, 0, effect.incarnation))
            case effects.DrainLighthouse():
                self.feed(inputs.LighthouseDrained())
            case effects.Finalize():
                self.feed(inputs.Finalized(events.RunFinished()))

    def report(self, kind, *fields):
        self.feed(kind(0, self.replica.generation, *fields), inputs.Tick())

    def train(self, *steps):
        self.feed(events.Protected("ft.Loop", []))
        self.feed(*(inputs.ForeignCommit(events.Commit(step=n, round=n, replicas=[0])) for n in steps))

    def fail(self):
        self.feed(events.Failure(replica=0, incarnation=self.replica.incarnation, cause="a bad sample"))

    def all(self, kind):
        return [each for each in self.done if isinstance(each, kind)]


def test_only_a_new_step_renews_the_budget():
    manager = Manager()
    manager.train(1, 2, 3)
    manager.fail()
    manager.feed(events.Restored(1, "memory"))
    manager.train(2, 3)
    assert (len(manager.all(effects.RenewBudget)), manager.all(events.Restored)[0].repeated) == (1, 2)
    manager.train(4)
    assert (len(manager.all(effects.RenewBudget)), manager.all(events.CaughtUp)[0].step) == (2, 4)
    assert len(manager.all(events.Protected)) == 1


def test_a_lost_supervisor_counts_against_the_restarts_of_an_unprotected_script():
    manager = Manager(plain_restarts=1)
    manager.report(inputs.SupervisorDown, "its host was lost")
    assert len(manager.all(effects.StartSupervisor)) == 2
    manager.report(inputs.SupervisorDown, "its host was lost")
    assert len(manager.all(effects.StartSupervisor)) == 2
    assert "its host was lost" in manager.all(events.RunFailed)[0].cause


def test_a_new_supervisor_is_told_what_the_last_one_knew():
    manager = Manager()
    manager.feed(events.Remembered("0/run", "abc"), inputs.ImportsLearnt(["transformers"]))
    manager.train(1)
    manager.report(inputs.SupervisorDown, "its host was lost")
    told = manager.all(effects.StartSupervisor)[1].group
    assert (told.protected, told.remembered, told.imports) == (True, {"0/run": "abc"}, ["transformers"])


def test_a_stop_outlasts_its_supervisor_and_needs_a_checkpoint():
    for saves, ending in [(True, events.RunInterrupted), (False, events.RunFailed)]:
        manager = Manager()
        manager.train(1, 2)
        manager.feed(inputs.Interrupted(3))
        manager.report(inputs.SupervisorDown, "its host was lost")
        assert manager.all(effects.StopGroup) == [effects.StopGroup(0, 3)] * 2
        manager.feed(*[events.Checkpoint(2, "step-2")] * saves)
        manager.report(inputs.Departed)
        assert manager.all(ending)


def test_a_script_that_ends_during_a_stop_has_finished():
    manager = Manager()
    manager.train(1, 2)
    manager.feed(inputs.Interrupted())
    manager.report(inputs.Finished, 0, None)
    assert manager.all(events.RunFinished)[0].step == 2
