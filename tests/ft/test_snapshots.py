"""The snapshot layer by itself, with no job. A new `Snapshots` on the same holder stands for a restart."""

import contextlib
import secrets

import pytest
import torch
from runs import DEVICES

from viceroy import ft
from viceroy._base import linux
from viceroy.ft.snapshot_files import HeldFiles, Holder, SnapshotHost
from viceroy.ft.snapshots import Snapshots


@pytest.fixture
def host():
    name = f"test-{secrets.token_hex(8)}"
    holder = Holder(name)
    yield SnapshotHost(name, trainers=1, hosts=1)
    holder.keep_only(set())


def opened(host, device="cpu", part_bytes=1 << 20, **options):
    seat = ft.Seat("", "job", 0)
    return contextlib.closing(Snapshots(seat, host, torch.device(device), part_bytes=part_bytes, **options))


def state(step, device="cpu"):
    """Odd sizes and types, a transposed tensor, an empty one, and one that stays on the host."""
    large = torch.arange(300_001.0, device=device) + step
    turned = (torch.arange(15, device=device).view(3, 5) * step).to(torch.bfloat16).T
    return [
        large,
        turned,
        torch.empty(0, 4, device=device),
        torch.tensor(step),
        torch.ones(7, dtype=torch.bool),
    ]


def take(snapshots, step, device="cpu", **options):
    snapshots.take(step, snapshots.describe(state(step, device)), str(step).encode(), **options)
    snapshots.wait()


def take_two(host, device="cpu", **options):
    with opened(host, device) as snapshots:
        take(snapshots, 1, device)
        take(snapshots, 2, device, **options)
        snapshots.due(3)


def restored_step(host, device="cpu", layout=0, **options):
    tensors = state(0, device)
    with opened(host, device, layout=layout) as snapshots:
        if not (restored := snapshots.restore(lambda blob: tensors, **options)):
            return snapshots.trouble
    torch.testing.assert_close(tensors, state(restored.step, device), rtol=0, atol=0)
    return restored.step


@pytest.mark.parametrize("device", DEVICES)
def test_the_newest_comes_back_from_two_copies(host, device):
    device = "cuda" if device == "gpu" else device
    take_two(host, device)
    assert restored_step(host, device) == 2
    with contextlib.closing(HeldFiles(host.holder, 0, 0)) as files:
        assert 2 < files.bytes_on_host / sum(tensor.nbytes for tensor in state(0)) < 2.3


def test_one_that_was_never_confirmed_does_not_count(host):
    take_two(host, confirmed=False)
    assert restored_step(host) == 1


@pytest.mark.parametrize("device", DEVICES)
def test_an_overlapped_one_has_the_state_from_before_a_write_or_is_dropped(host, device):
    device = "cuda" if device == "gpu" else device
    tensor = torch.zeros(1 << 24, device=device)
    with opened(host, device, part_bytes=tensor.nbytes) as snapshots:
        for step in (1, 2):
            tensor.fill_(step)
            snapshots.take(step, snapshots.describe([tensor]), b"", overlapped=True)
            tensor[-1] += step - 1
            snapshots.wait()
        snapshots.due(3)
        whole = 1 if snapshots.torn() else 2
        assert snapshots.last_step == whole
    with opened(host, device, part_bytes=tensor.nbytes) as snapshots:
        assert snapshots.restore(lambda blob: [tensor]).step == whole
    assert tensor.unique().tolist() == [whole]


def test_a_verified_one_is_not_sealed_with_a_write_that_was_undone(host):
    """The write lasts until the copy has passed its first block."""
    tensor = torch.zeros(1 << 26)
    with opened(host, part_bytes=tensor.nbytes) as snapshots:
        snapshots.take(1, snapshots.describe([tensor]), b"", overlapped=True, verified=True)
        tensor[0] = 1
        while not snapshots._native.progress() and snapshots.copying():
            pass
        tensor[0] = 0
        snapshots.wait()
        snapshots.due(2)
        whole = None if snapshots.torn() else 1
        assert snapshots.last_step == whole
    with opened(host, part_bytes=tensor.nbytes) as snapshots:
        assert getattr(snapshots.restore(lambda blob: [tensor]), "step", None) == whole


def test_one_of_an_abandoned_branch_does_not_count(host):
    take_two(host, branch=7)
    assert restored_step(host, branches={0: 5, 7: 1}) == 1
    assert restored_step(host) == 1


@pytest.mark.parametrize(
    "offset", [9, 4096 + 70_000, 4096 + 1_200_300]
)  # The header, a tensor, the manifest.
def test_a_damaged_one_gives_way_to_the_one_before(host, offset):
    take_two(host)
    with (
        contextlib.closing(HeldFiles(host.holder, 0, 0)) as files,
        open(files.files[1], "r+b", closefd=False) as file,
    ):
        file.seek(offset)
        file.write(b"damage")
    assert restored_step(host) == 1


def test_another_layout_is_not_restored(host):
    take_two(host)
    with opened(host, layout=1) as snapshots:
        assert not snapshots.restore(lambda blob: state(0))
        assert snapshots.foreign
        assert not snapshots.overwritten


def test_a_held_one_stays_while_others_are_taken(host):
    with opened(host) as snapshots:
        tensors = state(1)
        held = snapshots.take_and_hold(1, snapshots.describe(tensors), b"")
        copies = [held.copy_of(tensor) for tensor in tensors]
        for step in (2, 3):
            take(snapshots, step)
        snapshots.due(4)
        assert held.intact()
        torch.testing.assert_close(copies, state(1), rtol=0, atol=0)
    assert restored_step(host) == 3


def test_without_room_it_says_so_at_the_start(host):
    events = []
    with opened(host, part_bytes=linux.memory_available() // 2, on_event=events.append) as snapshots:
        assert [event["event"] for event in events] == ["snapshots_off"]
        assert "GiB" in events[0]["cause"]
        assert not snapshots.due(1)
        take(snapshots, 1)
    assert restored_step(host) == "no rank has a snapshot"


def test_a_state_that_outgrows_its_room_ends_the_snapshots_and_keeps_the_last(host, monkeypatch):
    monkeypatch.setattr(linux, "memory_available", lambda: 10 << 20)
    events = []
    with opened(host, on_event=events.append) as snapshots:
        take(snapshots, 1)
        snapshots.take(2, snapshots.describe([torch.zeros(4 << 20)]), b"")
        assert not snapshots.due(3)
        assert "has grown to 16 MiB" in events[0]["cause"]
    assert restored_step(host) == 1
