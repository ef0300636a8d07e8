"""What TorchFT's Manager promises, with each replica in a process of its own."""

import collections
import os
import signal
import sys
import time
from datetime import timedelta

import cloudpickle
import numpy as np
import pytest
import torch
from loops import events, wait_for
from torch.distributed import ReduceOp

from viceroy import ft
from viceroy.actor import ActorError, Channel, SupervisionError
from viceroy.ft.manager import WorldSizeMode

cloudpickle.register_pickle_by_value(sys.modules[__name__])
both_ways = pytest.mark.parametrize("reduce", ["viceroy", "gloo"])


def lighthouse_for(count, **options):
    return ft.Lighthouse("job", count, **{"absence_timeout": 20, "silence_timeout": 60} | options)


def manager_for(seat, state=None, fewest=1, **options):
    torch.set_num_threads(1)
    ft.launcher.seat = seat
    state = {} if state is None else state
    options.setdefault("init_sync", False)
    return ft.Manager(ft.ProcessGroupGloo(), state.update, lambda: state, fewest, **options)


def on_all(start, lighthouse, count, function, *arguments):
    return [start(function, lighthouse.seat(replica), *arguments) for replica in range(count)]


def inputs(replica):
    ramp = torch.arange(12.0).view(3, 4) * (replica - 1.5)
    return [
        (ramp, ReduceOp.AVG),
        (ramp.clone().t(), ReduceOp.SUM),
        (ramp.bfloat16(), ReduceOp.SUM),
        (ramp.half(), ReduceOp.AVG),
        (ramp.double() + 1e-12, ReduceOp.AVG),
        (ramp.int(), ReduceOp.SUM),
        (torch.tensor(2.0 + replica), ReduceOp.PRODUCT),
        (ramp.clone(), ReduceOp.MAX),
        (ramp.long(), ReduceOp.MIN),
        (torch.zeros(0), ReduceOp.SUM),
        (torch.arange(9e6) % 1000 * replica, ReduceOp.SUM),  # Larger than the buffer.
    ]


def reach_library(manager, reduce):
    """Viceroy's own all-reduce carries the sums until the library has connected, on all replicas alike."""
    manager.allreduce(torch.ones(3)).wait()
    while reduce != "viceroy" and not manager._sums.native.route()[0] and not manager.errored():
        manager.allreduce(torch.ones(3)).wait()


def reduce_all(seat, reduce):
    manager = manager_for(seat, reduce=reduce)
    manager.start_quorum()
    reach_library(manager, reduce)
    works = [manager.allreduce(tensor, reduce_op=op) for tensor, op in inputs(seat.replica)]
    doubled = works[0].get_future().then(lambda future: 2 * future.value())
    assert manager.should_commit(), manager.errored()
    afterwards = torch.tensor([float(seat.replica)])
    manager.allreduce(afterwards).wait()
    assert not manager.errored()
    place = manager.participating_rank(), manager.num_participants(), manager.batches_committed()
    manager.shutdown()
    return [work.get_future().value() for work in works], doubled.value(), afterwards, place


@both_ways
def test_allreduce_takes_any_type_layout_size_and_operation(start, reduce):
    lighthouse = lighthouse_for(3)
    folds = {"AVG": torch.mean, "SUM": torch.sum, "PRODUCT": torch.prod, "MAX": torch.amax, "MIN": torch.amin}
    expected = [
        folds[op.name](torch.stack([first, second, third]), 0).to(first.dtype)
        for (first, op), (second, _), (third, _) in zip(*map(inputs, range(3)), strict=True)
    ]
    for replica, future in enumerate(on_all(start, lighthouse, 3, reduce_all, reduce)):
        totals, doubled, afterwards, place = future.get(120)
        torch.testing.assert_close(totals, expected)
        torch.testing.assert_close(totals[4], expected[4], atol=1e-14, rtol=0)
        assert torch.equal(doubled, 2 * totals[0])
        assert (afterwards.item(), place) == (1, (replica, 3, 3))


def quantised(seat):
    manager = manager_for(seat)
    manager.start_quorum()
    tensor = torch.arange(1000.0).add(seat.replica).sin()
    manager.allreduce(tensor, should_quantize=True)
    assert manager.should_commit()
    return tensor


def test_a_quantised_mean_is_close_and_the_same_everywhere(start):
    lighthouse = lighthouse_for(2)
    first, second = (future.get(120) for future in on_all(start, lighthouse, 2, quantised))
    assert torch.equal(first, second)
    error = (first - (torch.arange(1000.0).sin() + torch.arange(1.0, 1001).sin()) / 2).abs().max()
    assert 1e-4 < error < 1 / 127


def counting(seat, steps, options, fault=None):
    """A step has two sums. `fault` is a replica, its try, how many sums come first, and what it does."""
    state = {"total": torch.zeros(5000)}
    manager = manager_for(seat, state, **options)
    tries = []
    while manager.current_step() < steps:
        manager.start_quorum()
        parts = [torch.full((5000,), 10.0**seat.replica) for _ in range(2)]
        for done in range(3):
            if fault and fault[:3] == (seat.replica, len(tries), done):
                fault[3](manager)
            if done < 2:
                manager.allreduce(parts[done], reduce_op=ReduceOp.SUM).wait()
        if committed := manager.should_commit():
            assert torch.equal(*parts)
            state["total"] += parts[0]
        tries.append(int(parts[0][0]) if committed else None)
    manager.shutdown()
    return tries, state["total"][-1].item()


def die(manager):
    os.kill(os.getpid(), signal.SIGKILL)


@both_ways
@pytest.mark.parametrize(
    ("sums_done", "tries"), [(0, [111, 11, 11]), (1, [111, None, 11, 11]), (2, [111, None, 11, 11])]
)
def test_a_death_costs_the_step_only_once_results_were_handed_back(start, reduce, sums_done, tries):
    lighthouse = lighthouse_for(3)
    *survivors, dead = on_all(start, lighthouse, 3, counting, 3, {"reduce": reduce}, (2, 1, sums_done, die))
    first, second = (future.get(120) for future in survivors)
    assert first == second
    assert first[1] == 133
    # Neither may have read its last sum before it died.
    assert first[0] in ([tries, [111, 11, 11]] if sums_done == 1 else [tries])
    with pytest.raises(SupervisionError):
        dead.get(120)


@both_ways
@pytest.mark.parametrize("sums_done", [0, 2])
def test_an_error_on_one_replica_discards_the_step_on_all(start, reduce, sums_done):
    lighthouse = lighthouse_for(2)
    fault = 1, 1, sums_done, lambda manager: manager.report_error(KeyError("bad batch"))
    for future in on_all(start, lighthouse, 2, counting, 3, {"reduce": reduce}, fault):
        assert future.get(120) == ([11, None, 11, 11], 33)
    commits = [(commit["step"], commit["skipped"]) for commit in events(lighthouse, "commit")]
    assert commits == [(1, False), (1, True), (2, False), (3, False)]


def until_rejoined(seat, options, fault, folder):
    """Goes on until three steps with all three replicas have followed one without replica 2."""
    state = {"total": torch.zeros(5000), "history": []}
    manager = manager_for(seat, state, **options)
    while 11 not in state["history"] or state["history"][-3:] != [111] * 3:
        manager.start_quorum()
        if seat.replica == 2 and state["history"][-1:] == [111] and not (folder / "pid").exists():
            (folder / "pid").write_text(str(os.getpid()))
            fault(folder)
        part = torch.full((5000,), 10.0**seat.replica)
        manager.allreduce(part, reduce_op=ReduceOp.SUM)
        if manager.should_commit():
            state["total"] += part
            state["history"].append(int(part[0]))
        time.sleep(0.01)
    manager.shutdown()
    return state, manager.state_dict()


def freeze(folder):
    os.kill(os.getpid(), signal.SIGSTOP)


def hang(folder):
    while not (folder / "wake").exists():
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("fault", "options"), [(freeze, {"reduce": "gloo"}), (hang, {"use_async_quorum": False})]
)
def test_the_others_go_on_without_a_stuck_replica_which_heals_when_it_wakes(start, tmp_path, fault, options):
    lighthouse, seen = lighthouse_for(3, absence_timeout=1), []
    futures = on_all(start, lighthouse, 3, until_rejoined, options, fault, tmp_path)
    while not (tmp_path / "pid").exists():
        wait_for(lighthouse, "commit", seen)
    while sum(e["event"] == "commit" and e["replicas"] == [0, 1] and not e["skipped"] for e in seen) < 10:
        wait_for(lighthouse, "commit", seen)
    (tmp_path / "wake").touch()
    os.kill(int((tmp_path / "pid").read_text()), signal.SIGCONT)
    results = [future.get(120) for future in futures]
    for state, counters in results:
        assert (state["history"], counters) == (results[0][0]["history"], results[0][1])
        assert state["total"].unique().tolist() == [sum(state["history"])]


class Cursor:
    def __init__(self, place):
        self.place = place


def odd_state():
    tied = torch.randn(3000)
    return {
        "tied": [tied, tied],
        "strided": torch.randn(70, 90).t().bfloat16(),
        "flags": torch.rand(5000) > 0.5,
        "small": (torch.tensor(3), torch.zeros(0, 2)),
        "plain": [collections.defaultdict(list, a=[1]), torch.Size([2]), torch.float16, timedelta(1), b"x"],
        "array": np.arange(4, dtype=np.uint32),
    }


def first_step(seat, state, options):
    manager = manager_for(seat, state, fewest=2, init_sync=True, **options)
    manager.start_quorum()
    early, tensor = sorted(state), torch.ones(1)
    took_part = manager.is_participating()
    manager.allreduce(tensor)
    assert manager.should_commit()
    manager.shutdown()
    return state, early, took_part, tensor.item()


@pytest.mark.parametrize("overlapped", [True, False])
def test_a_healer_gets_any_plain_state_before_or_after_its_forward_pass(start, overlapped):
    lighthouse, original = lighthouse_for(2, start_grace=0), odd_state()
    donor = start(first_step, lighthouse.seat(1), original, {"use_async_quorum": overlapped})
    wait_for(lighthouse, "waiting", [])
    healer = start(first_step, lighthouse.seat(0), {}, {"use_async_quorum": overlapped})
    state, early, took_part, mean = healer.get(120)
    assert (early, took_part, mean) == (([], False, 0.5) if overlapped else (sorted(original), True, 1.0))
    assert donor.get(120)[2:] == (True, mean)
    assert state["strided"].stride() == (1, 90)
    assert repr(state.pop("plain")) == repr(original.pop("plain"))
    torch.testing.assert_close(state, original, atol=0, rtol=0)


def test_a_pg_transport_receives_in_place_what_fits(start):
    def healer(seat):
        own = {"fits": torch.zeros(70, 90).t(), "short": torch.zeros(5)}
        transport = ft.checkpointing.PGTransport(
            None, timedelta(1), "cpu", lambda: {"user": {"default": own}}
        )
        state = first_step(seat, {}, {"checkpoint_transport": transport})[0]
        return state, [state[name].data_ptr() == own[name].data_ptr() for name in own]

    lighthouse = lighthouse_for(2, start_grace=0)
    original = {"short": torch.randn(5000), "fits": torch.randn(70, 90).t(), "more": torch.randn(5000)}
    start(first_step, lighthouse.seat(0), original, {})
    wait_for(lighthouse, "waiting", [])
    state, in_place = start(healer, lighthouse.seat(1)).get(120)
    assert in_place == [True, False]
    torch.testing.assert_close(state, original, atol=0, rtol=0)


def test_state_that_cannot_travel_ends_the_healer_and_not_the_donor(start):
    def with_cursor(seat):
        return first_step(seat, {"cursor": Cursor(3)}, {})[0]["cursor"].place

    lighthouse = lighthouse_for(2, start_grace=0)
    start(with_cursor, lighthouse.seat(0))
    wait_for(lighthouse, "waiting", [])
    with pytest.raises(ActorError, match="not Cursor, unless it is declared"):
        start(first_step, lighthouse.seat(1), {}, {}).get(120)
    assert wait_for(lighthouse, "evicted", [])["replica"] == 1


def donating(seat, folder):
    """Replica 0 dies while its tensors are being read, and replica 1 offers nothing until then."""
    from viceroy.ft._torchft import state_export

    def save():
        while seat.replica == 1 and not (folder / "killed").exists():
            time.sleep(0.01)
        return state

    def make_room(*arguments, original=state_export.make_room):
        room = original(*arguments)
        if not (folder / "killed").exists():
            os.kill(room.state["user"]["default"]["pid"], signal.SIGKILL)
            (folder / "killed").touch()
        return room

    state_export.make_room = make_room
    state = {"pid": os.getpid(), "weights": torch.full((1 << 24,), float(seat.replica))}
    ft.launcher.seat = seat
    manager = ft.Manager(None, state.update, save, 1, use_async_quorum=False, init_sync=False)
    # The healer names the last step, since a donor that left at the kill would end the job before the heal.
    while not (folder / f"last {manager.current_step()}").exists():
        manager.start_quorum()
        if seat.replica == 2:
            (folder / f"last {manager.current_step() + 1}").touch()
        assert manager.should_commit()
        time.sleep(0.01)
    manager.shutdown()
    return state["weights"].unique().tolist(), manager.current_step()


def test_a_heal_starts_again_from_another_donor(start, tmp_path):
    lighthouse = lighthouse_for(2)
    _dying, donor = on_all(start, lighthouse, 2, donating, tmp_path)
    wait_for(lighthouse, "commit", [])
    lighthouse.scale(3)
    healed = start(donating, lighthouse.seat(2), tmp_path).get(120)
    assert healed == donor.get(120)
    assert healed[0] == [1.0]
    assert (tmp_path / "killed").exists()


def test_spares_send_zeros_and_keep_up(start):
    lighthouse = lighthouse_for(3)
    options = {"fewest": 2, "world_size_mode": WorldSizeMode.FIXED_WITH_SPARES}
    for future in on_all(start, lighthouse, 3, counting, 2, options):
        assert future.get(120) == ([11, 11], 22)


def shrinking(seat, folder):
    manager = manager_for(seat, use_async_quorum=False)
    sizes = []
    while 2 not in sizes:
        shrink = not (folder / "open").exists()
        manager.start_quorum(shrink_only=shrink)
        sizes.append(manager.num_participants())
        assert not shrink or sizes[-1] == 1
        assert manager.should_commit()
        time.sleep(0.01)
    manager.shutdown()
    return manager.current_step()


def test_shrink_only_keeps_a_newcomer_waiting(start, tmp_path):
    def newcomer(seat):
        manager = manager_for(seat, use_async_quorum=False)
        manager.start_quorum()
        assert (tmp_path / "open").exists()
        assert manager.should_commit()
        return manager.current_step()

    lighthouse, seen = lighthouse_for(2, start_grace=0), []
    first = start(shrinking, lighthouse.seat(0), tmp_path)
    wait_for(lighthouse, "commit", seen)
    second = start(newcomer, lighthouse.seat(1))
    wait_for(lighthouse, "healing", seen)
    for _ in range(20):
        wait_for(lighthouse, "commit", seen)
    (tmp_path / "open").touch()
    assert first.get(120) == second.get(120)


@pytest.fixture
def alone(monkeypatch):
    lighthouse = lighthouse_for(1)
    monkeypatch.setattr(ft.launcher, "seat", None)
    yield lighthouse
    for manager in list(ft.launcher.managers):
        manager.shutdown()


def test_failures_in_a_row_are_counted_and_futures_are_guarded(alone):
    manager = manager_for(alone.seat(0), max_retries=1)
    manager.load_state_dict({"step": 7, "batches_committed": 20})
    manager.start_quorum()
    never = torch.futures.Future()
    assert manager.wrap_future(never, "default", timedelta(milliseconds=1)).wait() == "default"
    assert isinstance(manager.errored().original_exception, TimeoutError)
    assert not manager.should_commit()
    manager.start_quorum()
    manager.start_quorum()
    assert manager.errored() is None
    assert manager.should_commit()
    assert manager.state_dict() == {"step": 8, "batches_committed": 21}
    manager.start_quorum()
    manager.report_error(KeyError())
    assert not manager.should_commit()
    manager.start_quorum()
    manager.report_error(KeyError())
    with pytest.raises(RuntimeError, match="failed 2 times consecutively"):
        manager.should_commit()


def test_a_late_replica_never_starts_an_ended_job_again(alone):
    manager = manager_for(alone.seat(0))
    manager.start_quorum()
    assert manager.should_commit()
    manager.shutdown()
    seen = []
    wait_for(alone, "left", seen)
    with pytest.raises(ft.Stopped):
        manager_for(alone.seat(1)).start_quorum()
    assert "lost" not in [event["event"] for event in seen + alone.take_events(0.0)]


def test_a_shutdown_on_an_errors_way_out_is_no_end_of_the_job(alone):
    manager = manager_for(alone.seat(0))
    manager.start_quorum()
    assert manager.should_commit()
    try:
        raise KeyError
    except KeyError:
        manager.shutdown()
    wait_for(alone, "lost", [])
    with pytest.raises(ft.Excluded, match="no replica holds step 1"):
        manager_for(alone.seat(0, 1)).start_quorum()


def test_the_wait_for_a_quorum_ends(alone, monkeypatch):
    monkeypatch.setenv("TORCHFT_QUORUM_TIMEOUT_SEC", "1")
    with pytest.raises(TimeoutError, match="for a quorum"):
        manager_for(alone.seat(0), fewest=2).start_quorum()


@pytest.mark.filterwarnings("ignore:.*is deprecated:FutureWarning")
def test_torchs_collectives_are_refused_by_name_whatever_this_torch_calls_them():
    group, x, dist = ft.ProcessGroupGloo(), torch.ones(1), torch.distributed
    for attempt in (
        lambda: dist.all_gather_into_tensor(x, x, group),
        lambda: dist.reduce_scatter_tensor(x, x, group=group),
        lambda: dist.all_to_all_single(x, x, group=group),
        lambda: dist.all_to_all([x], [x], group),
        lambda: dist.reduce(x, group=group, group_dst=0),
    ):
        with pytest.raises(NotImplementedError, match="Viceroy's ProcessGroupGloo has no"):
            attempt()


def test_what_is_left_out_is_named(alone):
    class Mine(ft.checkpointing.CheckpointTransport):
        pass

    manager = manager_for(alone.seat(0))
    manager.start_quorum()
    for name, attempt in {
        "ProcessGroupXCCL": lambda: ft.ProcessGroupXCCL,
        "LighthouseClient": lambda: ft.coordination.LighthouseClient,
        "configure": lambda: ft.ProcessGroupNCCL().configure("host:1", "0", 0, 1),
        "broadcast": lambda: ft.ManagedProcessGroup(manager).broadcast([torch.ones(1)]),
        "send_checkpoint": lambda: Mine().send_checkpoint([1], 0, {}, timedelta(1)),
        "Mine": lambda: manager_for(alone.seat(1), checkpoint_transport=Mine()),
        "BXOR": lambda: manager.allreduce(torch.ones(1), reduce_op=ReduceOp.BXOR),
    }.items():
        with pytest.raises(NotImplementedError, match=name):
            attempt()


def loading_slowly(seat, options):
    state, loads, tries = {"total": torch.zeros(5000)}, [], []

    def load(received):
        loads.append(time.sleep(4))  # Twice as long as the others wait for a replica that has hung.
        state.update(received)

    ft.launcher.seat = seat
    manager = ft.Manager(None, load, lambda: state, 1, init_sync=False, **options)
    while state["total"][1] < 3:  # It counts the steps that both took.
        manager.start_quorum()
        part = torch.zeros(5000).index_fill_(0, torch.tensor(seat.replica), 1)
        manager.allreduce(part, reduce_op=ReduceOp.SUM)
        tries.append(manager.should_commit())
        state["total"] = state["total"] + part * tries[-1]
        time.sleep(0.01)
    manager.shutdown()
    return len(loads), all(tries), state["total"][:2].tolist()


@pytest.mark.parametrize("overlapped", [True, False])
def test_a_slow_load_happens_once_and_costs_nobody_a_step(start, overlapped):
    lighthouse, seen = ft.Lighthouse("job", 2, start_grace=0), []
    options = {"use_async_quorum": overlapped, "timeout": timedelta(seconds=1)}
    donor = start(loading_slowly, lighthouse.seat(0), options)
    wait_for(lighthouse, "commit", seen)
    loads, all_committed, total = start(loading_slowly, lighthouse.seat(1), options).get(120)
    assert (loads, all_committed) == (1, True)
    assert donor.get(120) == (0, True, total)


def test_the_job_goes_back_to_a_script_that_is_behind_when_the_newer_one_dies(start):
    def run(seat):
        def stop_or_die(manager):
            (freeze if seat.replica == 0 else die)(manager)

        return counting(seat, 6, {}, (seat.replica, 2 if seat.replica == 0 else 5, 0, stop_or_die))

    def announced(seat, path):
        path.send(os.getpid())
        return run(seat)

    lighthouse, seen = ft.Lighthouse("job", 2, silence_timeout=60), []
    port, pids = Channel.open()
    behind = start(announced, lighthouse.seat(0), port)
    start(run, lighthouse.seat(1))
    wait_for(lighthouse, "evicted", seen)
    os.kill(pids.recv().get(120), signal.SIGCONT)
    assert wait_for(lighthouse, "restored", seen)["step"] == 2
    assert behind.get(120) == ([11, 11, None, 1, 1, 1, 1], 26)


UNLIKE = {
    "allreduce(16 of float32, AVG)": lambda manager: manager.allreduce(torch.ones(16)),
    "allreduce(9000000 of float32, AVG)": lambda manager: manager.allreduce(torch.ones(9_000_000)),
    "allreduce(8 of float16, AVG)": lambda manager: manager.allreduce(torch.ones(8).half()),
    "allreduce(8 of float32, SUM)": lambda manager: manager.allreduce(torch.ones(8), reduce_op=ReduceOp.SUM),
    "allreduce(8 of float32, MAX)": lambda manager: manager.allreduce(torch.ones(8), reduce_op=ReduceOp.MAX),
    "should_commit": lambda manager: None,
}


def disagreeing(seat, reduce):
    manager, outcomes = manager_for(seat, reduce=reduce), []
    for odd_call in [*UNLIKE.values(), None]:
        manager.start_quorum()
        reach_library(manager, reduce)
        odd_call(manager) if odd_call and seat.replica == 2 else manager.allreduce(torch.ones(8))
        outcomes.append((manager.should_commit(), str(manager.errored())))
    afterwards = torch.ones(4 + seat.replica // 2)
    manager.allreduce(afterwards).wait()
    failed = manager.errored() is not None
    manager.shutdown()
    return outcomes, failed


@both_ways
def test_unlike_calls_discard_the_step_everywhere_and_name_both_sides(start, reduce):
    lighthouse = lighthouse_for(3)
    for future in on_all(start, lighthouse, 3, disagreeing, reduce):
        (*discarded, last), failed_between_steps = future.get(120)
        for call, (committed, error) in zip(UNLIKE, discarded, strict=True):
            assert not committed
            assert f"replica 2 called {call}" in error
            assert "called allreduce(8 of float32, AVG)" in error
        assert (last, failed_between_steps) == ((True, "None"), True)
    assert len(events(lighthouse, "mismatch")) == len(UNLIKE)


def left_alone_in_a_step(seat):
    second = timedelta(seconds=1)
    manager = manager_for(seat, fewest=2, timeout=second, quorum_timeout=second)
    manager.start_quorum(timeout=60 * second)
    manager.wait_quorum()
    manager.allreduce(torch.ones(4)).wait()
    assert manager.should_commit()
    manager.start_quorum(timeout=second)
    manager.wait_quorum()
    if seat.replica:
        os.kill(os.getpid(), signal.SIGKILL)
    manager.allreduce(torch.ones(4)).wait()
    return str(manager.errored())


def test_an_all_reduce_ends_when_too_few_replicas_remain(start):
    lighthouse = lighthouse_for(2)
    assert "waited" in on_all(start, lighthouse, 2, left_alone_in_a_step)[0].get(120)
