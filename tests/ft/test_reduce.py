"""A job whose all-reduce goes through Gloo or NCCL, also with a peer lost inside the library's own calls."""

import itertools
import os
import signal
import sys
import threading

import cloudpickle
import pytest
import torch
from loops import events, lighthouse_and_seats, loop, loss_of, make, plain_loop, wait_for
from runs import needs_gpu

from viceroy import ft
from viceroy._base.fabric import nccl_networks
from viceroy.actor import make_credentials

cloudpickle.register_pickle_by_value(sys.modules[__name__])
STEPS = 10
both_libraries = pytest.mark.parametrize(
    ("reduce", "device"),
    [
        ("gloo", "cpu"),
        pytest.param("nccl", "cuda", marks=needs_gpu),
        pytest.param("gloo", "cuda", marks=needs_gpu),
    ],
)


class Watcher:
    """Notes the library's calls. `fault` is a signal with its call and count, or a call that raises."""

    def __init__(self, seat, fault=None):
        from viceroy.ft._collective.communicator import Communicator

        os.environ.update(NCCL_HOSTID=f"replica-{seat.replica}", NCCL_SOCKET_IFNAME="lo")
        self.calls, self.fault = [], fault
        self.settled, self.reducing = threading.Event(), threading.Event()
        self.latest = None
        self.patch(Communicator, "__init__", before=self.begin)
        self.patch(Communicator, "_connect", before=lambda _: self.note("connect"))
        self.patch(Communicator, "_start", before=lambda _: (self.note("allreduce"), self.reducing.set()))
        for name in ("_try_out", "_fail"):
            self.patch(Communicator, name, after=lambda one: one is self.latest and self.settled.set())

    @staticmethod
    def patch(kind, name, before=lambda _: None, after=lambda _: None):
        method = getattr(kind, name)
        setattr(kind, name, lambda one, *rest: (before(one), method(one, *rest), after(one))[1])

    def begin(self, communicator):
        self.latest = communicator
        self.settled.clear()

    def note(self, call):
        self.calls.append(call)
        if self.fault and self.fault[1:] == (call, self.calls.count(call)):
            os.kill(os.getpid(), self.fault[0])
        if self.fault == call:
            raise RuntimeError("the library is broken")


def on_device(model, device):
    model.to(device).register_forward_pre_hook(lambda _, inputs: inputs[0].to(device))
    model.register_forward_hook(lambda _, inputs, output: output.cpu())


def member(seat, reduce, device, fault, patient_from=0):
    """Returns the weights, the library's calls, and whether it carried each step."""
    watcher = Watcher(seat, fault)
    model, optimizer, schedule = make()
    on_device(model, device)
    options = {"steps": STEPS, "global_batch": 12, "micro_batch": 2, "state": {"schedule": schedule}}
    carried = []
    with ft.Job(model, optimizer, seat=seat, reduce=reduce, **options) as job:
        for step in job.steps():
            if step.number > max(patient_from, 1) and not carried[-1]:
                watcher.settled.wait(30)
            for batch in step:
                batch.backward(loss_of(model, batch.samples), sum(1 + s % 3 for s in batch.samples))
            carried.append(job._member.route()[0])
            optimizer.step()
            schedule.step()
    stuck = [thread for thread in threading.enumerate() if thread.name.startswith("viceroy-collective")]
    return model.cpu().state_dict(), watcher.calls, carried, len(stuck)


def check_weights(first, second):
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    torch.testing.assert_close(first, plain_loop(STEPS)[0], atol=1e-5, rtol=0)


@both_libraries
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_our_all_reduce_finishes_the_step_and_the_library_takes_over_again(start, reduce, device, number):
    lighthouse, seats = lighthouse_and_seats(3, min_replicas=2, absence_timeout=2, start_grace=60)
    futures = [start(member, s, reduce, device, s.replica == 0 and (number, "allreduce", 4)) for s in seats]
    (first, calls, carried, stuck), (second, _, also_carried, also_stuck) = (f.get(100) for f in futures[1:])
    check_weights(first, second)
    assert carried == also_carried
    assert [each for each, _ in itertools.groupby(carried)] == [False, True, False, True]
    assert calls.count("connect") == 2
    assert stuck == also_stuck == 0
    assert wait_for(lighthouse, "left", [])


@both_libraries
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_peer_that_is_lost_while_the_library_connects_holds_up_no_step(start, reduce, device, number):
    _lighthouse, seats = lighthouse_and_seats(3, min_replicas=2, absence_timeout=2, start_grace=60)
    fault = number, "connect", 1
    futures = [start(member, s, reduce, device, s.replica == 1 and fault, STEPS // 2) for s in seats]
    (first, _, carried, _), (second, *_) = (future.get(100) for future in futures[::2])
    check_weights(first, second)
    assert carried[-1]


def test_a_library_that_cannot_connect_costs_only_speed(start):
    _lighthouse, seats = lighthouse_and_seats(2, min_replicas=2)
    futures = [start(member, seat, "gloo", "cpu", "connect") for seat in seats]
    (first, calls, carried, _), (second, *_) = (future.get(100) for future in futures)
    check_weights(first, second)
    assert not any(carried)
    assert calls.count("connect") >= 2


def stuck_in_the_library(seat):
    """As NCCL is when its fabric fails: every process lives, TCP works, and only an abort ends the wait."""
    from viceroy.ft._collective.communicator import Communicator

    start, stuck = Communicator._start, []

    def start_or_stick(communicator, *buffers):
        stuck[:] = stuck or [communicator]
        if communicator is not stuck[0]:
            return start(communicator, *buffers)
        Watcher.patch(Communicator, "_abort", after=lambda _: aborted.set())
        return aborted.wait

    aborted, Communicator._start = threading.Event(), start_or_stick
    return member(seat, "gloo", "cpu", None)


def test_a_library_that_hangs_is_given_up_and_nobody_is_evicted(start):
    lighthouse, seats = lighthouse_and_seats(2, min_replicas=2)
    futures = [start(stuck_in_the_library, seat) for seat in seats]
    (first, calls, carried, _), (second, *_) = (future.get(100) for future in futures)
    check_weights(first, second)
    assert (calls.count("connect"), carried[-1]) == (2, True)
    assert not events(lighthouse, "evicted")


def overlapping(seat, reduce, device):
    """Whether the library had a bucket when the backward pass reached the first layer, in each pass."""
    watcher, seen = Watcher(seat), []
    model, optimizer, _ = make()
    on_device(model, device)
    with ft.Job(
        model, optimizer, seat=seat, reduce=reduce, steps=STEPS, global_batch=2, micro_batch=1
    ) as job:
        model[0].weight.register_hook(
            lambda _: seen.append(job._member.route()[0] and not any(seen) and watcher.reducing.wait(5))
        )
        for step in job.steps():
            if step.number > 1:
                watcher.settled.wait(30)
            watcher.reducing.clear()
            for batch in step:
                batch.backward(loss_of(model, batch.samples))
            optimizer.step()
    return seen


@both_libraries
def test_buckets_leave_during_the_backward_pass(start, reduce, device):
    _lighthouse, seats = lighthouse_and_seats(2, min_replicas=2, absence_timeout=10)
    futures = [start(overlapping, seat, reduce, device) for seat in seats]
    assert all(any(future.get(100)) for future in futures)


def loop_through(seat, options):
    watcher = Watcher(seat)

    def meddle(step, batch, model, loss):
        assert options["reduce"] == "viceroy" or step.number < 4 or watcher.settled.wait(30)
        return loss

    return loop(seat, options, meddle=meddle)[0], "allreduce" in watcher.calls


@pytest.mark.parametrize("options", [{"exact": True}, {"diloco": ft.DiLoCo(4, fragments=2, delay=1)}])
def test_gloo_gives_two_replicas_the_same_bits_as_our_all_reduce(start, options):
    results = []
    for reduce in ("viceroy", "gloo"):
        _lighthouse, seats = lighthouse_and_seats(2, min_replicas=2, absence_timeout=10)
        futures = [start(loop_through, seat, {"steps": 12, "reduce": reduce, **options}) for seat in seats]
        assert all(future.get(100)[1] == (reduce == "gloo") for future in futures)
        results.append([future.get(100)[0] for future in futures])
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"reduce": "mpi"}, "not 'mpi'"),
        ({"reduce": "nccl"}, "needs a model on a GPU"),
        ({"reduce": "gloo", "diloco": ft.DiLoCo(2, quantise=True)}, "cannot add up quantised"),
    ],
)
def test_what_cannot_work_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        ft.Job(*make()[:2], steps=2, global_batch=2, micro_batch=1, **options)


def made_up_host(folder, **drivers):
    for card, (driver, state) in drivers.items():
        (port := folder / "cards" / card / "ports/1").mkdir(parents=True)
        (port / "state").write_text(state)
        if driver:
            (folder / driver).mkdir(exist_ok=True)
            (device := folder / "cards" / card / "device").mkdir()
            (device / "driver").symlink_to(folder / driver)
    (folder / "uverbs0").touch()
    return folder / "cards", folder


@pytest.mark.parametrize(
    ("cards", "variables", "networks"),
    [
        ({"mlx5_0": ("mlx5_core", "1: DOWN"), "ionic_0": ("ionic", "4: ACTIVE")}, {}, ("IB",)),
        ({"rdmap16s27": ("efa", "4: ACTIVE")}, {}, ("Libfabric", "AWS Libfabric")),
        ({"mlx5_0": ("mlx5_core", "1: DOWN"), "rxe0": (None, "4: ACTIVE")}, {}, ()),
        ({"mlx5_0": ("mlx5_core", "4: ACTIVE")}, {"NCCL_IB_DISABLE": "1"}, ()),
        ({"mlx5_0": ("mlx5_core", "4: ACTIVE")}, {"NCCL_NET": "Socket"}, ()),
        ({}, {"NCCL_NET": "FasTrak"}, ("FasTrak",)),
    ],
)
def test_a_fabric_is_an_active_card_or_a_network_that_nccl_was_given(
    tmp_path, monkeypatch, cards, variables, networks
):
    for name in ("NCCL_NET", "NCCL_IB_DISABLE"):
        monkeypatch.setenv(name, variables[name]) if name in variables else monkeypatch.delenv(name, False)
    assert nccl_networks(*made_up_host(tmp_path, **cards)) == networks


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [((None, "tls"), "without credentials"), (((b"", b""), "tls", "", "verbs"), "verbs")],
)
def test_tls_that_cannot_be_honoured_is_refused(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        ft.Network(*arguments)


def on_a_fabric_that_is_not_there(seat, device):
    from viceroy.ft._collective import backend

    backend.nccl_networks, backend._identities = lambda: ("IB",), lambda device: (seat.replica, seat.replica)
    return member(seat, "auto", device, None)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpu)])
def test_auto_never_lets_nccl_fall_back_to_sockets(start, device):
    lighthouse = ft.Lighthouse(
        "job", 2, min_replicas=2, address="tcp://127.0.0.1:0", network=ft.Network(make_credentials())
    )
    futures = [start(on_a_fabric_that_is_not_there, lighthouse.seat(replica), device) for replica in range(2)]
    (first, calls, carried, _), (second, *_) = (future.get(200) for future in futures)
    check_weights(first, second)
    assert "connect" in calls
    assert not any(carried)
