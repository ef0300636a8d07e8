"""The policy through random faults, with a seed. `world.py` asserts what must hold of each effect."""

import collections
import itertools
import random
import typing

from world import World

from viceroy.orchestrator.policy import effects, inputs
from viceroy.runlog import events

SEEDS = 300


def random_world(chance):
    hosts, replicas = chance.choice([1, 2, 3, 5]), chance.randint(1, 4)
    span = chance.choice([1, 1, 2]) if hosts > 1 else 1
    return World(
        hosts,
        steps=chance.randint(10, 80),
        script=chance.random() < 0.3,
        scheduler=chance.random() < 0.5,
        setup={"lighthouse_on_hosts": chance.random() < 0.5, "preemptible": chance.random() < 0.3},
        replicas=replicas,
        min_replicas=chance.choice([1, 1, replicas]),
        spares=chance.choice([0, 0, 1]),
        procs_per_replica=span,
        hosts_per_replica=span,
        max_restarts=chance.choice([0, 1, 3, 5]),
    )


def random_fault(world, chance):
    replica = chance.choice([*world.supervisors, None])
    host, house = chance.randrange(len(world.up)), world.lighthouse
    match chance.choices(range(14), [8, 3, 2, 2, 3, 4, 3, 2, 1, 1, 1, 1, 1, 0.5])[0]:
        case 0 if replica is not None:
            world.kill_trainer(replica)
        case 1 if replica is not None:
            world.kill_supervisor(replica)
        case 2:
            world.lose_host(host)
        case 3:
            world.up[host] = True
        case 4 if house:
            world.kill_lighthouse()
        case 5 if world.policy.run.under_way:
            world.replace_manager(chance.choice([0, 0.3, 10]))
        case 6 if replica in world.members() and house.heard and not house.busy and world.step < world.steps:
            world.bad_chip(replica, max(1, world.step - chance.randint(0, 12)))
            world.run(0.02)  # The manager hears of it. A lighthouse that dies sooner has told nobody.
        case 7:
            world.feed(inputs.ScaleAsked(chance.randint(world.config.min_replicas, 5)))
        case 8 if replica is not None:
            world.crashing ^= {replica}
        case 9:
            world.grants = not world.grants
        case 10 if replica is not None:
            world.sigterm(replica)
        case 11 if replica is not None:
            world.feed(events.Suspended(replica, "stalled", "no progress"))
        case 12 if replica is not None:
            world.feed(inputs.FaultDue(chance.choice(["kill", "lighthouse"]), replica))
        case 13:
            world.feed(chance.choice([inputs.Interrupted(), events.Warned()]))


def check(world):
    ending, end = world.finish(), world.end
    commits = [(commit.epoch, commit.round) for commit in world.all(events.Commit)]
    assert all(earlier < later for earlier, later in itertools.pairwise(commits))
    gone = [event.replica for event in world.all(events.Retired | events.Left)]
    assert len(gone) == len(set(gone))
    if world.spoilt_from:
        assert not isinstance(ending, events.RunFinished)
        if end.abandon_from is None:  # It has ended as it started over, so nothing of it may be left.
            assert effects.AbandonCheckpoints(1) in world.effects
            assert (world.checkpoints, end.save_first, world.policy.run.progress.step) == ([], False, 0)
        else:
            assert end.abandon_from <= world.spoilt_from
    if isinstance(ending, events.RunFinished):
        assert ending.step == world.step == world.steps
    elif isinstance(ending, events.RunInterrupted) and world.policy.run.interruptions < 2:
        assert ending.step in world.checkpoints or not world.members(), "a stop has lost steps in silence"
    return ending


def test_any_faults_end_in_a_true_outcome():
    outcomes, used = collections.Counter(), set()
    for seed in range(SEEDS):
        chance = random.Random(seed)
        world = random_world(chance)
        try:
            for _ in range(chance.randint(0, 25)):
                if not world.run(chance.choice([0.005, 0.1, 1, 3, 10]) * chance.random()).end:
                    random_fault(world, chance)
            outcomes[check(world).tag] += 1
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        used |= set(map(type, world.effects))
    assert min(outcomes[tag] for tag in ("run_finished", "run_failed", "run_interrupted")) >= SEEDS // 30
    by_others = {effects.Log, effects.ConfirmLogged, effects.MakeRoom, effects.StopGroup}
    assert used == set(typing.get_args(effects.Effect)) - by_others


def test_faults_that_leave_time_to_recover_never_end_a_run():
    for seed in range(SEEDS // 6):
        chance = random.Random(seed)
        on_hosts = {"lighthouse_on_hosts": seed % 2 == 0}
        world = World(3, steps=800, scheduler=True, setup=on_hosts).run(10)
        for _ in range(4):
            replica = chance.randrange(3)
            for fault in chance.sample(range(5), 2):
                match fault:
                    case 0 if replica in world.supervisors:
                        world.kill_trainer(replica)
                    case 1 if replica in world.supervisors:
                        world.kill_supervisor(replica)
                    case 2:
                        world.lose_host(world.policy.run.replicas[replica].hosts[0])
                    case 3:
                        world.kill_lighthouse()
                    case 4:
                        world.replace_manager(chance.choice([0, 5]))
                world.run(chance.choice([0, 0.015, 2]))
            assert world.run(150).members() == [0, 1, 2], seed
        assert isinstance(check(world), events.RunFinished), seed
        assert [commit.step for commit in world.all(events.Commit)] == list(range(1, 801))
