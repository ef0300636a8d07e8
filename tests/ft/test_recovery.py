"""Bad numbers, slowness, and faults in the middle of a recovery."""

import os
import signal
import sys
import time

import cloudpickle
import pytest
import torch
from loops import events, lighthouse_and_seats, loop, plain_loop, wait_for

from viceroy import ft
from viceroy.actor import SupervisionError

cloudpickle.register_pickle_by_value(sys.modules[__name__])

STATE_BYTES = 3 * 4 * 600 * 600
FROZEN_BYTES = 16 << 20


def check_ends_as(futures, expected):
    results = [future.get(120)[0] for future in futures]
    for weights in results:
        torch.testing.assert_close(weights, results[0], atol=0, rtol=0)
    if expected:
        torch.testing.assert_close(results[0], expected, atol=1e-4, rtol=0)


def once_at(number, fault):
    injected = []

    def meddle(step, batch, model, loss):
        if step.number != number or injected:
            return loss
        injected.append(True)
        return fault(model, loss)

    return meddle


def run_three(start, options, fault_of_the_last, **timeouts):
    lighthouse, seats = lighthouse_and_seats(3, min_replicas=timeouts.pop("needed", 3), **timeouts)
    futures = [start(loop, seat, options) for seat in seats[:2]]
    return lighthouse, [*futures, start(loop, seats[2], options, 0, 0.0, None, fault_of_the_last)]


def test_a_flipped_bit_is_found_by_digest_and_only_that_tensor_is_copied(start):
    def flip(model, loss):
        model[0].bias.data.view(torch.int32)[7] ^= 1 << 20
        return loss

    lighthouse, futures = run_three(start, {"steps": 66}, once_at(60, flip))
    check_ends_as(futures, None)
    seen = lighthouse.take_events(0.0)
    assert [(e["replica"], e["kind"]) for e in seen if e["event"] == "suspended"] == [(2, "corrupt")]
    (healed,) = [event for event in seen if event["event"] == "healed"]
    assert 0 < healed["bytes"] < STATE_BYTES / 100


@pytest.mark.parametrize(("steps", "diloco"), [(6, None), (6, ft.DiLoCo(2)), (36, ft.DiLoCo(33))])
def test_a_bit_that_flips_near_the_end_is_repaired(start, steps, diloco):
    def flip(model, loss):
        ft.launcher.jobs[0].shards()[1].view(torch.int32)[7] ^= 1 << 20
        return loss

    options = {"steps": steps} | ({"diloco": diloco} if diloco else {})
    lighthouse, futures = run_three(start, options, once_at(3, flip), needed=1, start_grace=120)
    check_ends_as(futures, None)
    assert [e["replica"] for e in events(lighthouse, "suspended") if e["kind"] == "corrupt"] == [2]


def test_a_replica_that_makes_a_nan_is_left_out_and_its_work_is_redone(start):
    lighthouse, futures = run_three(start, {"steps": 6}, once_at(3, lambda model, loss: loss * torch.nan))
    check_ends_as(futures, plain_loop(6)[0])
    assert [event["replica"] for event in events(lighthouse, "suspended")] == [2]


def test_samples_that_give_everyone_a_nan_are_skipped(start):
    def meddle(step, batch, model, loss):
        return loss * torch.nan if batch.number == 13 else loss

    lighthouse, seats = lighthouse_and_seats(3, min_replicas=3)
    futures = [start(loop, seat, {"steps": 6}, 0, 0.0, None, meddle) for seat in seats]
    check_ends_as(futures, plain_loop(6, skip=3)[0])
    seen = lighthouse.take_events(0.0)
    assert [event["step"] for event in seen if event.get("skipped")] == [3]
    assert "evicted" not in [event["event"] for event in seen]


def test_a_replica_that_compiles_for_long_is_left_out_and_not_evicted(start, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    compiling = once_at(2, lambda model, loss: gate.read_text() or loss)
    lighthouse, futures = run_three(start, {"steps": 6}, compiling, needed=2, silence_timeout=2)
    seen = []
    assert wait_for(lighthouse, "suspended", seen)["kind"] == "stalled"
    check_ends_as(futures[:2], plain_loop(6)[0])
    time.sleep(2)  # The fault itself: it outlasts the silence timeout.
    gate.write_text("")
    check_ends_as(futures, None)
    assert "evicted" not in [event["event"] for event in seen + lighthouse.take_events(0.0)]


def announced(path, function, *arguments):
    path.write_text(str(os.getpid()))
    return function(*arguments)


def test_a_long_heal_outlasts_a_donor_and_a_healer_that_dies_harms_nobody(start, tmp_path):
    """The heal takes longer than the silence timeout. Training waits for it, so it cannot end first."""
    lighthouse, seats = lighthouse_and_seats(3, min_replicas=3, silence_timeout=2)
    options, seen = {"steps": 6}, []
    healing = options | {"heal_rate": STATE_BYTES / 3, "initialised": False}
    survivor = start(loop, seats[0], options)
    victims = [
        start(announced, tmp_path / "donor", loop, seats[1], options),
        start(loop, seats[2], options, 0, 0.0, 3),
    ]
    wait_for(lighthouse, "evicted", seen)

    victims.append(start(announced, tmp_path / "healer", loop, lighthouse.seat(2, 1), healing, 98))
    wait_for(lighthouse, "healing", seen)
    os.kill(int((tmp_path / "healer").read_text()), signal.SIGKILL)
    healer = start(loop, lighthouse.seat(2, 2), healing, 99)
    wait_for(lighthouse, "healing", seen)
    time.sleep(1)  # Chooses the moment: a third of the way.
    os.kill(int((tmp_path / "donor").read_text()), signal.SIGKILL)
    healed = wait_for(lighthouse, "healed", seen)
    assert (healed["replica"], healed["donors"]) == (2, [0, 1])
    assert healed["seconds"] > 2

    last = start(loop, lighthouse.seat(1, 1), options | {"initialised": False}, 97)
    check_ends_as([survivor, healer, last], plain_loop(6)[0])
    for future in victims:
        with pytest.raises(SupervisionError):
            future.get(120)
    assert [event["replica"] for event in seen if event["event"] == "evicted"] == [2, 2, 1]


def test_all_but_one_replica_die_in_the_same_step(start):
    _lighthouse, seats = lighthouse_and_seats(4)
    futures = [start(loop, seat, {"steps": 6}, 0, 0.0, 3 if seat.replica else None) for seat in seats]
    check_ends_as(futures[:1], plain_loop(6)[0])
    for future in futures[1:]:
        with pytest.raises(SupervisionError):
            future.get(120)


def large_and_frozen(seat, folder, options):
    """Goes on until three steps after the healer's first."""
    torch.set_num_threads(1)
    model = torch.nn.ParameterDict({"large": torch.zeros(1 << 17), "frozen": torch.arange(FROZEN_BYTES / 4)})
    model["frozen"].requires_grad = False
    optimizer = torch.optim.Adam([model["large"]], 0.01)
    job = ft.Job(model, optimizer, seat=seat, steps=10**6, global_batch=2, micro_batch=1, **options)
    replays = 0
    for step in job.steps():
        for batch in step:
            time.sleep(0.03)  # As on a GPU, the work leaves the cores to the heal.
            batch.backward(
                (model["large"] - model["frozen"][-(1 << 17) :].add(batch.number).sin()).square().sum()
            )
        optimizer.step()
        replays += step.healing
        if seat.replica and not step.healing and not list(folder.iterdir()):
            (folder / str(step.number + 3)).touch()
        if (folder / str(step.number)).exists():
            return model["large"].detach(), replays


@pytest.mark.parametrize(("initialised", "rate"), [(True, 1e6), (False, 8e6)])
def test_a_parameter_that_takes_many_steps_heals_and_frozen_weights_are_copied_once_at_most(
    start, tmp_path, initialised, rate
):
    lighthouse, seats = lighthouse_and_seats(2, start_grace=0)
    donor, seen = start(large_and_frozen, seats[0], tmp_path, {}), []
    wait_for(lighthouse, "commit", seen)
    healer = start(large_and_frozen, seats[1], tmp_path, {"heal_rate": rate, "initialised": initialised})
    healed = wait_for(lighthouse, "healed", seen)
    weights, replays = healer.get(120)
    assert torch.equal(weights, donor.get(120)[0])
    assert replays > 0
    assert "heal_progress" in [event["event"] for event in seen]
    # A busy machine may make it miss a gradient and copy the trained part again, which is small.
    assert healed["bytes"] // FROZEN_BYTES == (not initialised)


def paused_and_slow(seat, folder, options):
    def meddle(step, batch, model, loss):
        assert ft.launcher.jobs[0].committed_samples() <= batch.samples.start
        if step.number == 3 and not seat.incarnation and not (folder / f"pid-{seat.replica}").exists():
            (folder / f"pid-{seat.replica}").write_text(str(os.getpid()))
            if seat.replica == 0:
                os.kill(os.getpid(), signal.SIGSTOP)
        if step.number == 7 and seat.replica == 1 and not seat.incarnation:
            time.sleep(600)
        return loss

    return loop(seat, options, 0, 0.0, None, meddle)


@pytest.mark.parametrize("diloco", [None, ft.DiLoCo(2)])
@pytest.mark.parametrize("in_mid_heal", [False, True])
def test_the_job_goes_back_to_a_replica_that_is_behind_when_the_newer_one_dies(
    start, tmp_path, in_mid_heal, diloco
):
    lighthouse, seats = lighthouse_and_seats(2, silence_timeout=60)
    options, seen = {"steps": 8} | ({"diloco": diloco} if diloco else {}), []
    behind = start(paused_and_slow, seats[0], tmp_path, options | {"heal_rate": STATE_BYTES / 60})
    start(paused_and_slow, seats[1], tmp_path, options)
    while not any(event["event"] == "commit" and event["step"] == 6 for event in seen):
        wait_for(lighthouse, "commit", seen)
    paused, newer = (int((tmp_path / f"pid-{replica}").read_text()) for replica in range(2))
    if in_mid_heal:
        os.kill(paused, signal.SIGCONT)
        while not any(event["event"] == "heal_progress" and event["bytes"] for event in seen):
            wait_for(lighthouse, "heal_progress", seen)
    os.kill(newer, signal.SIGKILL)
    os.kill(paused, signal.SIGCONT)
    restored = wait_for(lighthouse, "restored", seen)
    assert (restored["step"], restored["tier"], restored["replicas"]) == (2, "replica", [0])
    assert behind.get(120)[2] == (8, 8)  # The schedule's steps, and the optimizer's.
    check_ends_as([behind], None if diloco else plain_loop(8)[0])


def beside_a_spare(seat, ending, folder):
    """Its loop zeroes the gradients in place before each step."""
    model = torch.nn.ParameterDict({"w": torch.zeros(1 << 16)})
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    with ft.Job(model, optimizer, seat=seat, steps=10**6, global_batch=2, micro_batch=1) as job:
        try:
            for step in job.steps():
                optimizer.zero_grad(set_to_none=False)
                for batch in step:
                    time.sleep(0.02)
                    batch.backward(model["w"].sum())
                optimizer.step()
                if step.healing and not list(folder.iterdir()):
                    (folder / str(step.number + 10)).touch()
                if (folder / str(step.number)).exists() and not step.healing:
                    if ending == "death" and not seat.replica:
                        os.kill(os.getpid(), signal.SIGKILL)
                    break
                if seat.replica and not step.healing:
                    break
        except ft.Stopped:
            return None
    return (model["w"] + step.number).unique().tolist()


@pytest.mark.parametrize(("ending", "errors"), [("death", [0]), ("break", None)])
def test_a_spare_neither_sees_the_loops_zeroing_nor_undoes_an_early_stop(start, tmp_path, ending, errors):
    lighthouse, seen = ft.Lighthouse("job", 1), []
    member = start(beside_a_spare, lighthouse.seat(0), ending, tmp_path)
    wait_for(lighthouse, "commit", seen)
    assert start(beside_a_spare, lighthouse.seat(1), ending, tmp_path).get(120) == errors
    if ending == "break":
        assert member.get(120) == [0]
        assert not {"lost", "restored"} & {event["event"] for event in seen + lighthouse.take_events(0.0)}
