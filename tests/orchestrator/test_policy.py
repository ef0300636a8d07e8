"""What the manager decides, as scenarios on a fake clock. Whole runs test its effects."""

import pytest
from world import QUEUE, World

from viceroy.orchestrator.faults.injector import targets
from viceroy.orchestrator.manager import _is_routine
from viceroy.orchestrator.policy import RestartBudget, effects, inputs
from viceroy.orchestrator.policy.progress import MOST_SKIPS, Progress
from viceroy.orchestrator.policy.rollback import MOST_STEPS_TO_START_OVER
from viceroy.runlog import events


def training(*arguments, seconds=12.5, **options):
    """At step 12, with checkpoints of steps 5 and 10."""
    return World(*arguments, **options).run(seconds)


def failure_of(world):
    ending = world.finish()
    assert isinstance(ending, events.RunFailed), ending
    return ending.cause


def test_a_budget_backs_off_from_its_second_try_up_to_a_bound():
    budget = RestartBudget(2)
    assert [(budget.spend(), budget.backoff) for _ in range(3)] == [(True, 0), (True, 0.05), (False, 0.1)]
    assert RestartBudget(10**6, 10**6).backoff == 10
    budget.renew()
    assert budget.has_more


# Replicas


def test_a_killed_trainer_is_declared_dead_and_rejoins():
    world = training()
    world.kill_trainer(1)
    assert world.wait_for(events.Rejoined) == events.Rejoined(1, 14, pytest.approx(1.5, abs=0.1))
    assert world.all(effects.DeclareDead) == [effects.DeclareDead(1, 0)]


@pytest.mark.parametrize(
    "kill", [World.kill_trainer, World.kill_supervisor, lambda w, _: w.kill_lighthouse()]
)
def test_a_commit_renews_each_budget(kill):
    world = training(max_restarts=1)
    for _ in range(5):
        kill(world, 1)
        assert world.run(5).members() == [0, 1, 2]
    assert not world.end


def test_a_replica_that_keeps_failing_is_retired_and_the_others_finish():
    world = training(steps=40, max_restarts=2)
    world.crashing = {1}
    world.kill_trainer(1, "SIGUSR1")
    assert world.finish() == events.RunFinished({"0": "digest", "2": "digest"}, step=40)
    assert (len(world.all(events.Failure)), world.all(events.Retired)) == (3, [events.Retired(1, "SIGUSR1")])
    assert world.all(effects.ScaleJob) == [effects.ScaleJob(2)]


def test_with_too_few_left_the_run_saves_and_fails_with_the_first_cause():
    world = training(replicas=2, min_replicas=2, max_restarts=2)
    world.crashing = {1}
    world.kill_trainer(1, "SIGUSR1")
    assert failure_of(world) == (
        "Only 1 of 2 replicas can remain, and the run needs 2. First cause, on replica 1: SIGUSR1"
    )
    assert world.checkpoints[-1] == world.step


def test_a_supervisor_that_keeps_dying_has_a_budget_of_its_own():
    world = training(max_restarts=2)
    for _ in range(3):
        world.kill_supervisor(0)
        world.run(0.12)
    assert [order.incarnation for order in world.all(effects.StartSupervisor)[3:]] == [2, 4]
    assert world.all(events.Retired) == [events.Retired(0, "its supervisor failed: SIGKILL")]


def test_a_late_report_of_a_replaced_supervisor_changes_nothing():
    world = training()
    world.kill_supervisor(0)
    world.run(3)
    for report in (inputs.Exhausted(0, 1, 0), inputs.Departed(0, 1), inputs.SupervisorDown(0, 1, "again")):
        assert world.policy.step(report, world.now) == []


@pytest.mark.parametrize(("seconds", "fails"), [(0.3, True), (12.5, False)])
def test_a_replica_that_cannot_fit_fails_the_run_unless_others_have_trained(seconds, fails):
    world = training(steps=20, seconds=seconds)
    world.feed(inputs.Unfit(0, 1, "Use a smaller model."))
    assert (world.finish() == events.RunFailed("Use a smaller model.", 0)) == fails
    assert bool(world.all(events.Retired)) != fails


@pytest.mark.parametrize(("restarts", "moves"), [(1, False), (2, True)])
def test_the_only_replica_leaves_its_snapshot_for_a_spare_host_only_once_that_is_saved(restarts, moves):
    world = training(hosts=2, replicas=1, max_restarts=restarts)
    world.feed(inputs.Exhausted(0, 1, 0))
    assert bool(world.all(events.HostSetAside)) == moves


def test_scaling_adds_replicas_and_sends_away_first_those_that_hold_no_state():
    world = training(replicas=2)
    world.feed(inputs.ScaleAsked(4))
    assert world.run(3).members() == [0, 1, 2, 3]
    world.kill_trainer(0)
    world.run(0.1).feed(inputs.ScaleAsked(2))
    assert world.run(3).members() == [1, 2]
    assert sorted(event.replica for event in world.all(events.Left)) == [0, 3]
    assert world.all(effects.ScaleJob)[-1] == effects.ScaleJob(2)


def test_replicas_that_are_all_told_to_leave_are_no_failure():
    world = training(min_replicas=2)
    world.sigterm(0)
    world.sigterm(1)
    assert world.finish() == events.RunInterrupted(world.checkpoints[-1])


def test_a_scheduler_that_takes_one_host_gets_the_replica_back_and_one_that_warns_stops_the_run():
    world = training(3, setup={"preemptible": True})
    world.sigterm(0)
    assert "the scheduler told it to leave" in world.wait_for(events.Failure).cause
    assert world.run(3).members() == [0, 1, 2]
    world.feed(events.Warned())
    world.feed(events.Warned())  # It is no second interrupt.
    world.sigterm(0)
    assert world.finish() == events.RunInterrupted(world.checkpoints[-1])
    assert [len(world.all(kind)) for kind in (events.Warned, events.Failure, events.Left)] == [1, 1, 1]


# Hosts


def test_replicas_are_spread_and_those_that_share_a_host_get_other_slots():
    starts = sorted(training(2).all(effects.StartSupervisor), key=lambda order: order.replica)
    assert [(order.hosts, order.slot) for order in starts] == [([0], 0), ([1], 0), ([0], 1)]


def test_a_lost_host_is_replaced_by_a_spare_before_the_scheduler_is_asked():
    world = training(4, scheduler=True)
    world.lose_host(1)
    assert world.wait_for(events.Moved) == events.Moved(1, "node3", "its host was lost")
    assert not world.all(effects.RequestHost)


def test_two_replicas_never_take_the_same_spare():
    world = training(4)
    world.lose_host(0)
    world.lose_host(1)
    assert "there is no host to take the place of" in world.wait_for(events.Retired).cause
    assert (len(world.all(events.Moved)), len(world.members())) == (1, 2)


def test_replicas_that_shared_a_lost_host_share_one_request_and_its_answer():
    world = training(2, scheduler=True)
    world.lose_host(0)
    assert world.wait_for(events.HostReplaced) == events.HostReplaced("node0", "node2", pytest.approx(QUEUE))
    assert world.run(5).members() == [0, 1, 2]
    assert (len(world.all(effects.RequestHost)), len(world.all(events.Moved))) == (1, 2)


def test_a_host_that_was_only_cut_off_is_kept():
    world = training(3)
    world.lose_host(2)
    world.run(300).up[2] = True
    assert world.run(10).members() == [0, 1, 2]
    assert not world.all(events.Moved)


def test_requests_for_a_host_have_a_budget():
    world = training(3, scheduler=True)
    world.grants = False
    world.lose_host(2)
    assert world.wait_for(events.Retired).replica == 2
    assert len(world.all(events.HostRefused)) == world.config.max_allocations


def test_a_replica_over_many_hosts_outlives_the_loss_of_them_all():
    world = training(10, scheduler=True, replicas=2, procs_per_replica=5, hosts_per_replica=5)
    for host in world.supervisors[1].hosts:
        world.lose_host(host)
    assert world.run(6 * QUEUE).members() == [0, 1]


@pytest.mark.parametrize(
    ("places", "cause"), [([1], "its host node4 was lost"), ([1, 2], "its hosts node4, node5 were lost")]
)
def test_a_replica_over_several_hosts_names_those_that_it_has_lost(places, cause):
    world = training(8, replicas=2, procs_per_replica=3, hosts_per_replica=3)
    for place in places:
        world.up[world.supervisors[1].hosts[place]] = False
    world.feed(inputs.HostsLost(1, 1, places))
    assert [(each.replica, each.host, each.cause) for each in world.all(events.Failure)] == [
        (1, "node4", cause)
    ]
    assert world.run(6 * QUEUE).members() == [0, 1]


def test_a_host_on_which_a_replica_keeps_failing_is_set_aside_and_avoided():
    world = training(3, scheduler=True)
    world.bad_hosts = {1}
    world.kill_trainer(1)
    assert world.wait_for(events.Moved) == events.Moved(1, "node3", "its host was set aside")
    assert world.all(effects.RequestHost) == [effects.RequestHost(1, ["node1"])]
    assert world.run(5).members() == [0, 1, 2]


def test_no_host_is_asked_for_a_program_that_fails_everywhere():
    world = World(3, scheduler=True)
    world.crashing = {0, 1, 2}
    assert "it crashed" in failure_of(world)
    assert not world.all(effects.RequestHost)


def test_a_replica_over_two_hosts_replaces_only_the_one_whose_trainer_is_stuck():
    world = training(5, replicas=2, procs_per_replica=4, hosts_per_replica=2)
    world.feed(inputs.Stuck(0, 1, rank=3))
    assert world.run(1).all(effects.StartSupervisor)[-1].hosts == [0, 4]
    assert world.all(events.HostSetAside) == [events.HostSetAside("node1", 0, "a trainer outlived SIGKILL")]


@pytest.mark.parametrize(("hosts", "replicas", "asks"), [(1, 1, True), (3, 3, True), (4, 3, False)])
def test_a_requeued_run_does_not_train_on_a_host_that_it_had_set_aside(hosts, replicas, asks):
    setup = {"set_aside": frozenset({"node0", "elsewhere"}), "lighthouse_on_hosts": True}
    world = training(hosts, replicas=replicas, scheduler=True, setup=setup, seconds=QUEUE + 20)
    assert world.members() == list(range(replicas))
    assert sorted(order.hosts for order in world.all(effects.StartSupervisor)) == [[1], [2], [3]][:replicas]
    assert world.all(effects.RequestHost) == [effects.RequestHost(0, ["elsewhere", "node0"])] * asks


# The lighthouse and the manager


def test_a_new_lighthouse_is_told_all_that_it_may_have_missed():
    world = training()
    world.kill_trainer(2)
    world.run(0.1).kill_lighthouse()
    world.feed(inputs.Interrupted())
    world.effects.clear()
    assert world.finish() == events.RunInterrupted(12)
    (start,) = world.all(effects.StartLighthouse)
    assert (start.term, start.last.step, start.from_checkpoint, start.predecessor_may_live) == (
        1,
        12,
        False,
        False,
    )
    assert world.effects[2:5] == [effects.DeclareDead(2, 0), effects.StopJob(True), effects.ScaleJob(3)]


def test_a_new_lighthouse_is_told_the_history_without_the_steps_that_were_in_doubt():
    world = training()
    world.bad_chip(1, first=8)
    world.wait_for(events.Restored)
    world.run(100, lambda: world.step == 9)
    world.run(0.1).replace_manager()
    world.run(0.1).kill_lighthouse()
    first, second = world.run(0.5).all(effects.StartLighthouse)
    assert (first.history, second.history, second.from_checkpoint) == ({}, {1: 5, world.epoch: 9}, False)


def test_the_history_is_bounded_and_is_of_the_present_job():
    progress = Progress(0)

    def add(round, epoch, **more):
        fields = {"event": "commit", "step": round, "round": round, "epoch": epoch, "replicas": [0]}
        progress.add(events.from_json(fields | more), 0.0)

    for number in range(1, 301):
        add(number, number)
    assert progress.history == {number: number for number in range(45, 301)}
    add(299, 301)  # A commit takes the place of any earlier one of its round.
    assert [progress.history[epoch] for epoch in range(298, 302)] == [298, 298, 298, 299]
    add(300, 302, start=299)
    assert progress.history == {302: 300}


def test_a_lighthouse_that_keeps_failing_fails_the_run_once_the_trainers_have_saved():
    world = training(max_restarts=2)
    world.lighthouses_start = False
    world.kill_lighthouse()
    assert "The lighthouse keeps failing" in failure_of(world)
    assert (len(world.all(events.LighthouseFailed)), world.end.save_first) == (3, True)


def test_a_first_lighthouse_that_fails_starts_no_replica():
    world = World()
    world.kill_lighthouse()
    assert "The lighthouse did not start" in failure_of(world)
    assert not world.all(effects.StartSupervisor)


def test_the_lighthouse_takes_an_idle_host_and_its_successor_waits_out_its_lease():
    world = training(4, setup={"lighthouse_on_hosts": True})
    world.lose_host(3)
    first, second = world.run(10).all(effects.StartLighthouse)
    assert (first.host, second.host, second.predecessor_may_live) == (3, 0, True)


@pytest.mark.parametrize(("replicas", "fenced"), [(2, [0]), (3, [])])
def test_members_cut_off_with_the_lighthouse_are_declared_dead_only_for_a_majority(replicas, fenced):
    world = training(replicas, replicas=replicas, setup={"lighthouse_on_hosts": True})
    world.up[0] = False  # Its supervisor is not known to be dead.
    world.kill_lighthouse(host_lost=True)
    assert [event.replica for event in world.run(1).all(events.Failure)] == fenced


def test_a_run_whose_hosts_are_all_lost_ends():
    world = training(3, setup={"lighthouse_on_hosts": True})
    for host in range(3):
        world.lose_host(host)
    assert "no host answers" in failure_of(world)
    assert world.now < 1000 + 3 * world.config.patience


def test_a_successor_logs_once_what_happened_while_there_was_no_manager():
    world = training()
    world.kill_trainer(0, "heard")
    world.run(3).after(1, world.kill_trainer, 0, "missed")
    world.replace_manager(absent=10)
    world.run(3)
    assert [event.cause for event in world.all(events.Failure)] == ["heard", "missed"]
    assert [commit.step for commit in world.all(events.Commit)] == list(range(1, world.step + 1))
    assert (len(world.all(events.Adopted)), len(world.all(effects.StartSupervisor))) == (3, 3)


def test_a_new_lighthouse_keeps_off_the_host_of_the_present_manager():
    world = training(3, setup={"lighthouse_on_hosts": True})
    world.replace_manager(local_hosts=[2])
    world.run(1).replace_manager(local_hosts=[1])
    world.run(1).kill_lighthouse()
    assert [order.host for order in world.run(1).all(effects.StartLighthouse)] == [0, 2]


@pytest.mark.parametrize("group", [None, effects.GroupState(True, 0)])
def test_the_manager_saves_its_state_only_now_and_then_for_another_librarys_commits(group):
    world, saved = training(seconds=0.2, replicas=1, script=True, setup={"group": group}), []
    for step in range(1, 1100):
        fields = {"event": "commit", "step": step, "round": step, "replicas": [0], "incarnations": [0]}
        message = inputs.from_trainer(fields)
        saved += [step] * (not _is_routine(message, world.policy.step(message, world.now)))
    assert saved == [1, 1024]


@pytest.mark.parametrize(("steps", "starts"), [([1, 2, 3, 4], 5), ([1, 1, 1, 1], 3)])
def test_only_a_new_step_of_a_group_renews_the_lighthouses_budget(steps, starts):
    group = effects.GroupState(True, 0)
    world = training(seconds=0.2, replicas=1, script=True, max_restarts=2, setup={"group": group})
    for step in steps:
        fields = {"event": "commit", "step": step, "round": step, "replicas": [0], "incarnations": [0]}
        if not world.end:
            world.feed(inputs.from_trainer(fields))
            world.kill_lighthouse()
            world.run(0.3)
    assert len(world.all(effects.StartLighthouse)) == starts


def test_a_bit_is_flipped_only_while_three_replicas_can_vote_if_the_run_has_three():
    assert targets(training(replicas=2).policy.run, "corrupt", 1) == [0, 1]
    world = training()
    world.kill_trainer(2)
    run = world.run(0.1).policy.run
    assert (targets(run, "kill", 1), targets(run, "corrupt", 1)) == ([0, 1], [])
    assert targets(world.run(5).policy.run, "corrupt", 1) == [0, 1, 2]


def test_a_successor_goes_on_with_a_stop():
    world = training()
    world.feed(inputs.Interrupted())
    world.replace_manager()
    assert world.finish() == events.RunInterrupted(12)


# Going back


def test_the_loss_of_every_replica_goes_back_to_a_checkpoint_or_fails():
    for seconds, restored in [(12.5, [10]), (3.5, [])]:
        world = training(steps=20, seconds=seconds)
        for replica in range(3):
            world.kill_trainer(replica)
        ending = world.finish()
        assert [event.step for event in world.all(events.Restored)] == restored
        assert restored or ("there is no checkpoint" in ending.cause and "SIGKILL" in ending.cause)


def test_a_run_that_never_gets_past_the_same_step_ends():
    world = training(max_restarts=1)
    while not world.run(100, lambda: world.step == 12 and world.members()).end:
        world.run(0.1)
        for replica in world.members():
            world.kill_trainer(replica)
    assert "Every replica was lost 3 times without passing step 12." in failure_of(world)


def test_restarts_for_a_rollback_are_no_failures_and_cost_no_budget():
    world = training(steps=30, max_restarts=0)
    world.bad_chip(1, first=8)
    assert isinstance(world.finish(), events.RunFinished)
    assert [event.replica for event in world.all(events.Failure | events.Retired)] == [1, 1]
    assert world.all(events.Restarted) == [
        events.Restarted(n, 0, "the job goes back to step 5") for n in (0, 2)
    ]
    assert world.all(events.SetAside)[0].host == "node0"


def test_an_eviction_is_a_failure_outside_a_rollback_or_for_a_replica_that_hangs():
    world = training()
    world.feed(inputs.Evicted(0, 0, "it was silent", alive=True))
    world.feed(events.Suspended(1, "stalled", "no progress"))
    world.feed(inputs.GoingBack())
    world.feed(inputs.Evicted(1, 0, "it did not answer", alive=True))
    assert [order.planned for order in world.all(effects.RestartTrainers)] == [False, False]
    assert world.all(effects.Examine) == [effects.Examine(1, "suspended")]


@pytest.mark.parametrize("script", [False, True])
@pytest.mark.parametrize(("seconds", "first"), [(12.5, 5), (3.5, 2)], ids=["all are later", "there is none"])
def test_a_short_run_with_no_checkpoint_from_before_a_bad_chip_starts_over(seconds, first, script):
    world = training(steps=30, script=script, seconds=seconds, max_restarts=0)
    world.bad_chip(1, first)
    assert world.finish() == events.RunFinished({"0": "digest", "2": "digest"}, step=30)
    assert not world.spoilt_from
    assert [(each.step, each.tier, each.repeated) for each in world.all(events.Restored)] == [
        (0, "start", int(seconds))
    ]
    assert [event.checkpoint for event in world.all(events.InDoubt)] == [None]
    assert [event.replica for event in world.all(events.Failure)] == [1]
    assert (len(world.all(events.CaughtUp)), world.all(events.LighthouseFailed)) == (1, [])


@pytest.mark.parametrize("fault", [World.kill_lighthouse, World.replace_manager])
@pytest.mark.parametrize("seconds", [1, *(2.005 + step / 100 for step in range(8))])
def test_starting_over_outlives_the_lighthouse_and_the_manager(seconds, fault):
    world = training(steps=30)
    world.bad_chip(1, first=3)
    fault(world.run(seconds))
    assert isinstance(world.finish(), events.RunFinished)
    assert not world.spoilt_from
    assert [event.tier for event in world.all(events.Restored)] == ["start"]


@pytest.mark.parametrize("seconds", [2.005 + step / 100 for step in range(1, 8)])
def test_an_interrupt_while_the_run_starts_over_leaves_no_doubtful_checkpoint(seconds):
    world = training()
    world.bad_chip(1, first=3)
    world.run(seconds).feed(inputs.Interrupted())
    assert world.finish(seconds=1) == events.RunInterrupted(0)
    assert not world.checkpoints or world.end.abandon_from == 3


def test_a_run_does_not_start_over_beside_doubtful_checkpoints():
    world = training(steps=30)
    world._AbandonCheckpoints = lambda _: world.answer(1, lambda: inputs.CheckpointsAbandoned(None, True))
    world.bad_chip(1, first=3)
    assert "could not go back" in failure_of(world)
    assert world.end.abandon_from == 3


@pytest.mark.parametrize("script", [False, True])
def test_a_bad_chip_with_no_older_checkpoint_fails_a_long_run(script):
    world = training(script=script, seconds=MOST_STEPS_TO_START_OVER + 2.5)
    world.bad_chip(1, 900)
    assert "The steps from 900 on may be wrong" in failure_of(world)
    assert world.end.abandon_from == 900


@pytest.mark.parametrize("manager_too", [False, True])
def test_a_rollback_outlives_the_lighthouse(manager_too):
    world = training(steps=30)
    world.bad_chip(1, first=8)
    world.run(1).kill_lighthouse()
    if manager_too:
        world.run(0.015).replace_manager(absent=1)
    assert isinstance(world.finish(), events.RunFinished)
    assert not world.spoilt_from
    assert [event.checkpoint for event in world.all(events.InDoubt)] == [5]
    assert [event.step for event in world.all(events.Restored)] == [5]
    assert [event.replica for event in world.all(events.Failure)] == [1]


def test_no_lighthouse_starts_while_a_supervisor_keeps_a_doubtful_state():
    world = training(steps=30)
    world.deaf = {0}
    world.bad_chip(1, first=8)
    world.run(1).kill_lighthouse()
    assert isinstance(world.finish(), events.RunFinished)
    assert "it did not restart its trainers" in world.all(events.Failure)[-1].cause


def test_a_lighthouse_that_dies_before_it_finds_no_older_checkpoint_hides_nothing():
    world = training(seconds=MOST_STEPS_TO_START_OVER + 2.5)
    world.bad_chip(1, first=3)
    world.run(1).kill_lighthouse()
    assert "no checkpoint is older" in failure_of(world)


def test_a_lighthouse_that_goes_on_without_going_back_fails_the_run():
    world = training()
    world.feed(inputs.GoingBack(events.InDoubt(8, 12, "a chip computes wrongly")))
    assert "could not go back" in failure_of(world)
    assert world.end.abandon_from == 8


def test_a_stop_waits_for_a_rollback_so_that_it_saves_nothing_doubtful():
    world = training()
    world.bad_chip(1, first=8)
    world.run(0.1).feed(inputs.Interrupted())
    assert not world.all(effects.StopJob)
    assert (world.finish(), world.checkpoints) == (events.RunInterrupted(5), [5])


# Endings


def test_a_second_interrupt_does_not_wait_and_says_what_is_lost():
    world = training()
    world.feed(inputs.Interrupted())
    world.feed(inputs.Interrupted())
    assert world.end.event == events.RunInterrupted(12)
    assert "after the checkpoint of step 10" in world.end.note


def test_an_interrupt_before_the_first_commit_ends_the_run_at_once():
    world = training(seconds=0.5)
    world.feed(inputs.Interrupted())
    assert world.end == effects.EndRun(events.RunInterrupted(0))


def test_a_stop_that_cannot_save_fails_and_names_the_newest_checkpoint():
    world = training()
    world.saves = False
    world.feed(inputs.Interrupted())
    assert failure_of(world).endswith("No space left on device. The newest is of step 10.")


@pytest.mark.parametrize("span", [1, 3])
@pytest.mark.parametrize("setup", [{}, {"lighthouse_on_hosts": True}, {"group": effects.GroupState(True, 0)}])
def test_a_warned_run_that_loses_its_hosts_in_mid_save_ends_soon_and_asks_for_no_others(setup, span):
    sizes = {"replicas": 1, "procs_per_replica": span, "hosts_per_replica": span}
    world = training(3, scheduler=True, setup={"preemptible": True, **setup}, **sizes)
    world.feed(events.Warned())
    for host in range(3):
        world.lose_host(host)
    world.finish(seconds=30)
    assert not world.all(effects.RequestHost)


def test_a_warned_run_still_waits_for_a_replica_whose_host_answers():
    world = training(3, replicas=1, scheduler=True, setup={"preemptible": True})
    world.feed(events.Warned())
    world.kill_supervisor(0)
    world.finish()
    assert world.all(effects.StopJob) == [effects.StopJob(restarts=True)]
    assert len(world.all(effects.StartSupervisor)) == 2


@pytest.mark.parametrize("group", [None, effects.GroupState(True, 0)])
@pytest.mark.parametrize(("span", "seconds"), [(1, 0), (2, 50)])
def test_a_stop_waits_for_a_queued_replica_only_if_parity_may_hold_its_snapshot(span, seconds, group):
    sizes = {"replicas": 1, "procs_per_replica": span, "hosts_per_replica": span}
    world = training(span, scheduler=True, setup={"group": group}, step_timeout=50.0, **sizes)
    world.lighthouse.busy = True  # It is waiting for a snapshot, and so does not go back to a checkpoint.
    world.lose_host(0)
    world.wait_for(events.HostRequested)
    world.lighthouse.busy, began = False, world.now
    world.feed(inputs.Interrupted())
    world.finish()
    assert world.now - began == pytest.approx(seconds, abs=2)


def test_an_interrupt_after_the_last_step_lets_the_model_be_saved():
    world = training(steps=12)
    world.feed(inputs.Interrupted())
    assert isinstance(world.finish(), events.RunFinished)


@pytest.mark.parametrize(
    ("script", "job_ended", "seconds"), [(False, False, 30), (True, False, 30), (True, True, 300)]
)
def test_a_replica_that_lags_at_the_end_is_waited_for_only_if_it_will_get_the_result(
    script, job_ended, seconds
):
    world = training(3, steps=13, script=script)
    world.lose_host(2)
    world.after(300, world.up.__setitem__, 2, True)
    if job_ended:
        world.feed(inputs.JobEnded(0, 0, 13, []))
    assert isinstance(world.finish(), events.RunFinished)
    assert world.now - 1012.5 == pytest.approx(seconds, abs=7)


@pytest.mark.parametrize(("ended_by", "ending"), [(0, events.RunFinished), (2, events.RunFailed)])
def test_a_finished_script_does_not_wait_out_the_queue_for_a_laggards_host(ended_by, ending):
    """One that was past its loop may have had the model to save, so the run fails without it."""
    world = training(3, steps=12, script=True, scheduler=True)
    world.queue_seconds = 10**6
    world.feed(inputs.JobEnded(ended_by, 0, 12, []))
    world.lose_host(2)
    assert isinstance(world.finish(), ending)
    assert world.now - 1012.5 == pytest.approx(world.config.patience, abs=7)
    assert "it still had no host" in world.all(events.Retired)[0].cause


def test_a_last_event_of_the_lighthouse_can_still_fail_a_run_that_has_finished():
    world = World(steps=5, script=True)
    world.run(100, lambda: world.all(effects.DrainLighthouse)).feed(events.Parted(5, "They differ."))
    assert failure_of(world) == "They differ."


def test_replicas_that_differ_after_a_break_fail_the_run_and_its_checkpoint():
    world = training(script=True)
    for replica, bias in [(0, 1), (2, 2)]:
        world.feed(inputs.JobEnded(replica, 0, 12, [("weight", 7), ("bias", bias)]))
    assert failure_of(world).startswith("After step 12, bias differs between replicas 0 and 2.")
    assert world.end.abandon_from == 12


def test_a_replica_that_keeps_failing_after_its_loop_fails_the_run():
    world = training(steps=12, script=True, max_restarts=1)
    world.feed(inputs.JobEnded(0, 0, 12, []))
    world.crashing = {0}
    world.kill_trainer(0, "no such folder")
    assert failure_of(world) == "Replica 0 keeps failing after its loop: no such folder"


@pytest.mark.parametrize(
    ("tokens", "mismatch", "cause"),
    [(1, "", "The gradient was not finite"), (0, "", "The script reported an error"), (0, "sizes", "sizes")],
)
def test_steps_that_are_all_skipped_end_the_run(tokens, mismatch, cause):
    world = training(script=True)
    world.feed(events.Mismatch(13, mismatch))
    for number in range(13, 13 + MOST_SKIPS):
        assert not world.all(effects.StopJob)
        world.feed(events.Commit(step=12, round=number, epoch=1, replicas=[0], tokens=tokens, skipped=True))
    assert cause in failure_of(world)


def test_commits_of_another_library_are_logged_once_and_renew_only_the_livings_budgets():
    world = training(seconds=0.2, script=True)
    world.kill_trainer(1)
    world.run(0.1).effects.clear()
    fields = {"event": "commit", "step": 1, "round": 1, "replicas": [0, 1], "incarnations": [0, 0]}
    for _ in range(2):
        world.feed(inputs.from_trainer(fields))
    assert [commit.replicas for commit in world.all(events.Commit)] == [[0, 1]]
    assert world.all(effects.RenewBudget) == [effects.RenewBudget(0)]


def test_injected_faults_always_spare_a_replica_and_end_with_a_stop():
    world = training(2)
    run = world.policy.run
    assert targets(run, "kill", 1) == [0, 1, 2]
    world.feed(inputs.FaultDue("host", 0))  # Replica 2 shares that host.
    assert targets(run, "kill", 1) == targets(run, "host", 1) == []
    world.feed(inputs.Interrupted())
    world.feed(inputs.FaultDue("kill", 1))
    assert world.all(effects.InjectFault) == [effects.InjectFault(0, "host")]
