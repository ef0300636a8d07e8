"""When checkpoints are due, which are kept, and what opening one may do."""

import contextlib
import enum
import errno
import importlib.util
import itertools
import json
import os
import pickle
import secrets
import threading
import zlib

import pytest
import torch
from torch.distributed.checkpoint import BytesStorageMetadata
from torch.distributed.checkpoint.metadata import TensorProperties

from viceroy import ft
from viceroy._base import linux
from viceroy._base.tensors import parts_of
from viceroy.ft._state.staging import Staging
from viceroy.ft.checked_steps import CHECK_EVERY, CheckedSteps
from viceroy.ft.seat import launcher
from viceroy.ft.snapshot_files import Holder, SnapshotHost
from viceroy.storage import checkpoint_files, checkpoint_store
from viceroy.storage.cadence import Cadence, Interval
from viceroy.storage.locations import Location

COMMIT = {"step": 1, "epoch": 1, "chain": "1", "loss": 1.0}
NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_GPU)]


def times_of(interval, cost, writing, hours=5, fails=()):
    cadence, asked, done = Cadence(Interval.parse(interval), has_checkpoint=False), [], None
    for now in range(hours * 3600):
        if cadence.take_due(now):
            asked.append(now)
            done = now + writing
        cadence.committed(now)
        if now == done:
            cadence.ended(now, len(asked) not in fails, cost)
    return asked


@pytest.mark.parametrize(("cost", "writing"), [(0.01, 1), (0.4, 15), (4, 200), (30, 30)])
def test_by_default_they_are_at_most_ten_minutes_apart_unless_that_costs_over_one_percent(cost, writing):
    asked = times_of("auto", cost, writing)
    pauses = [later - earlier for earlier, later in itertools.pairwise(asked)]
    assert asked[0] == 0
    assert min(pauses) >= max(100 * cost, writing)
    assert pauses[-1] == max(pauses) == max(600, 100 * cost)


def test_a_costly_one_that_fails_is_soon_tried_again_but_not_without_end():
    """The first on a GPU pins memory, and a fault can end it while the run has no other."""
    assert times_of("auto", 2.5, 40, fails=[1])[:3] == [0, 42, 542]
    assert times_of("auto", 2.5, 40, fails=range(100))[:6] == [0, 42, 86, 134, 634, 1134]


def test_a_time_is_kept_to_and_a_failure_is_soon_tried_again():
    assert times_of("1.5h", 1, 10) == [5400, 10800, 16200]
    assert times_of("2h", 1, 10, fails=[1]) == [7200, 7212, 14412]
    assert times_of("off", 1, 10) == times_of(7, 1, 10) == []


def publish(store, step):
    draft = store.drafts / f"{step}-0"
    checkpoint_files.write(
        draft, {"model/w": torch.ones(3)}, b"", COMMIT | {"step": step}, None, lambda: None
    )
    path = store.publish(step, draft.name, "")["path"]
    store.prune(step)
    return path


def test_retention_never_removes_the_last_whole_one(tmp_path):
    store = checkpoint_store.CheckpointStore(tmp_path, keep=1)
    os.truncate(f"{publish(store, 30)}/__0_0.distcp", 9)
    publish(store, 20)  # The run has gone back.
    assert store.newest(lambda event: None)[0]["step"] == 20

    store = checkpoint_store.CheckpointStore(tmp_path, keep=3)
    publish(store, 21)
    os.truncate(f"{publish(store, 22)}/__0_0.distcp", 9)
    store.make_room()
    assert [checkpoint_store.step_of(path) for path in checkpoint_store.published(tmp_path)] == [21]


@pytest.mark.parametrize("away", [range(0), range(450, 860)])
def test_a_checkpoint_stays_that_is_older_than_any_doubt_of_a_bad_chip(tmp_path, away):
    store, checked = checkpoint_store.CheckpointStore(tmp_path, keep=1), CheckedSteps(0, 3)
    passed = dict.fromkeys(range(3), 0)  # As the lighthouse has it, if a step has one micro-batch for each.
    for step in range(1, 1201):
        checked.committed(step, replicas := [0, 1, 2][: 3 - (step in away)])
        if step % CHECK_EVERY == 1:
            passed |= dict.fromkeys(replicas, step - 1)
        if step % 20 == 0:
            (tmp_path / f"step-{step:09d}").mkdir()
            store.prune(step, checked.needed())
            kept = [checkpoint_store.step_of(path) for path in checkpoint_store.published(tmp_path)]
            assert len(kept) <= 4
            for trusted in passed.values():  # Step 0 needs no checkpoint.
                assert any(trusted - 3 * CHECK_EVERY < each <= trusted for each in [0, *kept]), step
    assert kept[0] >= 1200 - 3 * CHECK_EVERY


def test_the_steps_that_are_needed_go_back_with_the_job():
    checked = CheckedSteps(0, 2)
    for step in [*range(1, 400), 51]:
        checked.committed(step, [0, 1])
    assert checked.needed() == {50}


def train_and_save(folder, steps, replicas=1, before=lambda weight: None, frozen=(), device="cpu", **options):
    """Each weight is the number of its step. Returns the lighthouse's events."""
    lighthouse = ft.Lighthouse("job", replicas, checkpoints=folder, checkpoint_last=True, **options)
    seen, ended = [], threading.Event()

    def tend():
        while not ended.is_set():
            seen.extend(lighthouse.take_events(0.05))

    (thread := threading.Thread(target=tend)).start()
    model = torch.nn.ParameterDict({"w": torch.zeros(3, 2).t(), "empty": torch.zeros(0)}).to(device)
    optimizer, sizes = torch.optim.SGD(model.parameters(), 1.0), {"global_batch": 1, "micro_batch": 1}
    model.update({name: torch.nn.Parameter(frozen[name], requires_grad=False) for name in frozen})
    try:
        with ft.Job(model, optimizer, seat=lighthouse.seat(0), steps=steps, **sizes) as job:
            for step in job.steps():
                before(model["w"])
                for batch in step:
                    batch.backward(-model["w"].sum())
                optimizer.step()
    finally:
        ended.set()
        thread.join()
    return seen + lighthouse.take_events(0.0)


@pytest.mark.parametrize(("replicas", "keep", "kept"), [(2, 2, [2, 4, 6]), (2, 1, [6]), (1, 2, [4, 6])])
def test_the_checkpoint_that_a_job_resumes_from_stays_if_a_doubt_may_need_it(tmp_path, replicas, keep, kept):
    train_and_save(tmp_path, 2)
    train_and_save(
        tmp_path, 6, replicas, resume=True, checkpoint_every=2, keep_checkpoints=keep, start_grace=0
    )
    assert [checkpoint_store.step_of(path) for path in checkpoint_store.published(tmp_path)] == kept


def test_the_last_checkpoint_is_written_again_if_a_bit_flips_in_its_copy(tmp_path, monkeypatch):
    def copy_wrongly(*arguments, copy=Staging.copy):
        monkeypatch.undo()
        (copies := copy(*arguments))["model/w"].view(torch.int32)[1, 2] ^= 1
        return copies

    monkeypatch.setattr(Staging, "copy", copy_wrongly)
    failed, saved = (
        event for event in train_and_save(tmp_path, 2) if event["event"].startswith("checkpoint")
    )
    assert "the copy of it" in failed["cause"]
    assert checkpoint_files.read_model(saved["path"])["w"].unique().tolist() == [2]


def test_a_draft_that_lost_its_files_while_it_was_written_is_not_published(tmp_path):
    store = checkpoint_store.CheckpointStore(tmp_path, keep=1)

    def clear():
        store.remove_unfinished(20)
        return True

    tensors, commit = {"model/w": torch.ones(3)}, COMMIT | {"step": 20}
    checkpoint_files.write(store.drafts / "20-0", tensors, b"", commit, None, lambda: None, clear)
    assert "was removed" in store.publish(20, "20-0", "")["cause"]
    assert not checkpoint_store.published(tmp_path)


@pytest.mark.parametrize("room", [1 << 40, 0])
def test_weights_that_wrap_other_tensors_come_back_with_their_bits(tmp_path, monkeypatch, room):
    from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor as Wrapper
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    def make():
        layers = torch.nn.ModuleDict({name: torch.nn.Linear(32, 32) for name in "ab"})
        quantize_(layers, Int8WeightOnlyConfig())
        wrapped = {name: Wrapper(torch.randn(4, 4), None, torch.float8_e4m3fn) for name in "cd"}
        return {name: layer.weight for name, layer in layers.items()} | wrapped

    def bits(weights):
        return [part.tolist() for weight in weights.values() for _, part in parts_of(weight)]

    monkeypatch.setattr(linux, "memory_available", lambda: room)
    saved, resumed = make(), make()
    train_and_save(tmp_path, 1, frozen=saved)
    assert bits(resumed) != bits(saved)
    train_and_save(tmp_path, 2, frozen=resumed, resume=True)
    assert bits(resumed) == bits(saved)


def test_killed_writers_drafts_do_not_keep_a_disk_full(tmp_path, monkeypatch):
    dead, write = [tmp_path / "drafts" / f"{step}-1-0-periodic" for step in (1, 2)], checkpoint_files.write

    def leave_drafts(weight):
        for draft in dead:
            draft.mkdir(parents=True, exist_ok=True)
            (draft / "__0_0.distcp").write_bytes(b"half")

    def write_if_there_is_room(*arguments):
        if any(draft.exists() for draft in dead):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(*arguments)

    monkeypatch.setattr(checkpoint_files, "write", write_if_there_is_room)
    events = train_and_save(tmp_path, 2, before=leave_drafts)
    outcomes = [each["event"] for each in events if each["event"].startswith("checkpoint")]
    assert outcomes == ["checkpoint_failed", "checkpoint"]


def only_the_second_is_published(folder, **options):
    # The loop wipes out a flip in the state, so that no vote can find it.
    events = train_and_save(
        folder, 2, checkpoint_every=1, before=lambda weight: weight.detach().round_(), **options
    )
    outcomes = [each for each in events if each["event"].startswith("checkpoint")]
    assert [(each["event"], each["step"]) for each in outcomes] == [
        ("checkpoint_failed", 1),
        ("checkpoint", 2),
    ]
    assert "a bit has flipped" in outcomes[0]["cause"]
    (path,) = checkpoint_store.published(folder)
    assert checkpoint_files.read_model(path)["w"].unique().tolist() == [2]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("moment", ["before the copy", "in the copy", "as it is written"])
def test_a_periodic_checkpoint_is_not_published_if_a_bit_flips(tmp_path, monkeypatch, moment, device):
    copy, write = Staging.copy, checkpoint_files.write

    def flip(tensors, now):
        if now == moment:
            monkeypatch.undo()
            tensors["model/w"].data.view(torch.int32)[1, 2] ^= 1  # Torch does not see it.
        return tensors

    monkeypatch.setattr(
        Staging,
        "copy",
        lambda self, state, *rest: flip(copy(self, flip(state, "before the copy"), *rest), "in the copy"),
    )
    monkeypatch.setattr(
        checkpoint_files, "write", lambda draft, t, *rest: write(draft, flip(t, "as it is written"), *rest)
    )
    only_the_second_is_published(tmp_path, device=device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("place", ["the state", "the first copy", "the last copy"])
def test_a_bit_that_flips_is_found_with_no_room_for_a_whole_copy(tmp_path, monkeypatch, place, device):
    write = checkpoint_files.write

    def write_wrongly(draft, tensors, *rest):
        monkeypatch.setattr(checkpoint_files, "write", write)
        if place == "the state":
            tensors["model/w"].data.view(torch.int32)[1, 2] ^= 1
            return write(draft, tensors, *rest)

        def copy_wrongly(name, part):
            copy = rest[-1](name, part)
            if name == "model/w":
                copy.view(torch.int32)[1, 2] ^= 1
            return copy

        names = sorted(tensors, reverse=place == "the first copy")
        return write(draft, {name: tensors[name] for name in names}, *rest[:-1], copy_wrongly)

    monkeypatch.setattr(linux, "memory_available", lambda: 0)
    monkeypatch.setattr(checkpoint_files, "write", write_wrongly)
    only_the_second_is_published(tmp_path, device=device)


def wrapping(tensor):
    """A weight as FSDP has it under fp8."""
    from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor

    return WeightWithDynamicFloat8CastTensor(tensor, None, torch.float8_e4m3fn)


@pytest.fixture(params=["staged", "snapshots"])
def snapshots(request, monkeypatch):
    if request.param == "staged":
        yield False
        return
    holder = Holder(name := f"test-{secrets.token_hex(8)}")
    monkeypatch.setattr(launcher, "snapshots", SnapshotHost(name, trainers=1, hosts=1))
    yield True
    holder.keep_only(set())


def test_the_copy_of_a_weight_that_wraps_another_is_compared_with_it(tmp_path, monkeypatch, snapshots):
    def copy_wrongly(staging, tensors, on_progress, checksums_of, copy=Staging.copy):
        def after_each_copy(exported):
            staging._buffers["model/wraps"][0] = 7
            return checksums_of(exported)

        monkeypatch.setattr(Staging, "copy", copy)
        assert ("model/w" in tensors) != snapshots  # A snapshot has only the plain ones.
        return copy(staging, tensors, on_progress, after_each_copy)

    monkeypatch.setattr(Staging, "copy", copy_wrongly)
    only_the_second_is_published(tmp_path, frozen={"wraps": wrapping(torch.ones(4))})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("room", [1 << 40, 0])
def test_tensors_of_every_layout_pass_the_check(tmp_path, monkeypatch, snapshots, room, device):
    def copy_under_another_default(*arguments, copy=Staging.copy):
        monkeypatch.setattr(linux, "memory_available", lambda: room)  # Snapshots have found their room.
        with torch.device("meta"):  # As after a script's `torch.set_default_device`.
            return copy(*arguments)

    def numbers(*shape):
        return 100 * torch.rand(shape, device=device)

    frozen = {
        "large": numbers(1031, 513).t(),
        "odd_bytes": numbers((1 << 20) + 3).to(torch.uint8),
        "unaligned": numbers(100).bfloat16()[3:10],
        "channels_last": numbers(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        "flags": numbers(5) > 50,
        "scalar": numbers(),
        "no_rows": numbers(0, 3),
    }
    if importlib.util.find_spec("torchao"):  # A GPU's node may have only torch.
        frozen["wraps"] = wrapping(numbers(600, 500))
    values = {name: part.cpu() for name in frozen for _, part in parts_of(frozen[name])}
    monkeypatch.setattr(Staging, "copy", copy_under_another_default)
    with contextlib.ExitStack() as stack:
        if device == "cuda":  # The thread that writes has the default stream.
            torch.cuda.synchronize()
            stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))
        events = train_and_save(tmp_path, 2, frozen=frozen, device=device, checkpoint_every=1)
    outcomes = [each for each in events if each["event"].startswith("checkpoint")]
    assert [each.get("cause", each["step"]) for each in outcomes] == [1, 2]
    for each in outcomes:
        saved = checkpoint_files.read_model(each["path"])
        assert saved["w"].unique().tolist() == [each["step"]]
        assert [name for name in frozen if not torch.equal(saved[name], values[name])] == []


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


class AnAttribute:
    def __reduce__(self):
        return getattr, (torch.float32, "itemsize")


def test_one_opens_that_debian_12s_python_wrote(tmp_path, monkeypatch):
    monkeypatch.setattr(enum.Enum, "__reduce_ex__", lambda self, _: (getattr, (type(self), self.name)))
    path = Location(publish(checkpoint_store.CheckpointStore(tmp_path, 1), 1))
    assert b"getattr" in (path / ".metadata").read_bytes()
    assert list(checkpoint_files.read_model(path)) == ["w"]


@pytest.mark.parametrize("place", ["the metadata", "an attribute", "an entry of bytes"])
def test_opening_one_runs_no_code_from_it(tmp_path, place):
    path = Location(publish(checkpoint_store.CheckpointStore(tmp_path, 1), 1))
    metadata = pickle.loads((path / ".metadata").read_bytes())
    if place == "the metadata":
        metadata.planner_data = MakesAFolder(tmp_path / "ran")
    elif place == "an attribute":
        metadata.planner_data = AnAttribute()
    else:
        metadata.state_dict_metadata["model/w"] = BytesStorageMetadata()
    (path / ".metadata").write_bytes(data := pickle.dumps(metadata))
    files = json.loads((path / checkpoint_store.MANIFEST).read_bytes())["files"]
    checkpoint_store.finalize(path, COMMIT, files | {".metadata": [len(data), zlib.crc32(data)]})
    for opening in (
        checkpoint_files.read_model,
        lambda path: checkpoint_files.load(path, {"model/w": torch.ones(3)}),
    ):
        with pytest.raises(ValueError, match="not among torch's metadata classes"):
            opening(path)
    assert not (tmp_path / "ran").exists()


class PropertiesOfALaterTorch:
    """As torch 2.15 did, it has added to the state that a tensor's properties are pickled with."""

    def __reduce__(self):
        return TensorProperties, (), (*TensorProperties().__getstate__(), "more", "and more")


@pytest.mark.parametrize(("writer", "advice"), [("99.1.0+cu200", True), (None, False), ("", False)])
def test_an_error_names_the_newer_torch_that_wrote_it(tmp_path, writer, advice):
    path = Location(publish(checkpoint_store.CheckpointStore(tmp_path, 1), 1))
    manifest = json.loads((path / checkpoint_store.MANIFEST).read_bytes())
    assert manifest["torch"] == str(torch.__version__)
    metadata = pickle.loads((path / ".metadata").read_bytes())
    metadata.state_dict_metadata["model/w"].properties = PropertiesOfALaterTorch()
    (path / ".metadata").write_bytes(data := pickle.dumps(metadata))
    files = manifest["files"] | {".metadata": [len(data), zlib.crc32(data)]}
    checkpoint_store.finalize(path, COMMIT, files, manifest["torch"] if writer is None else writer)
    with pytest.raises(ValueError, match="too many values to unpack") as raised:
        checkpoint_files.read_model(path)
    assert ("wrote it" in str(raised.value)) == advice
    assert ("Torch 99.1.0+cu200 wrote it" in str(raised.value)) == advice
    assert str(raised.value).endswith("use torch 99.1 or newer") == advice


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("room", [1 << 40, 0])
def test_a_checkpoint_has_its_own_steps_state_with_or_without_room_for_a_copy(
    tmp_path, monkeypatch, room, device
):
    monkeypatch.setattr(linux, "memory_available", lambda: room)
    lighthouse = ft.Lighthouse("job", 1, checkpoints=tmp_path, checkpoint_every=2, keep_checkpoints=9)
    model = torch.nn.ParameterDict({"w": torch.zeros(1 << 20, device=device)})
    model["tied"] = model["w"]
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    saved = []
    with ft.Job(model, optimizer, seat=lighthouse.seat(0), steps=10**6, global_batch=1, micro_batch=1) as job:
        for step in job.steps():
            for batch in step:
                batch.backward(-model["w"].sum())
            optimizer.step()
            saved += [event for event in lighthouse.take_events(0.0) if event["event"] == "checkpoint"]
            if len(saved) >= 3:
                break
    for event in saved:
        weights = checkpoint_files.read_model(event["path"])
        assert weights["w"].unique().tolist() == weights["tied"].unique().tolist() == [event["step"]]


def test_a_writer_with_no_lighthouse_is_seen_only_while_it_lives(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_store, "_HEARTBEAT_SECONDS", 0.2)
    store = checkpoint_store.CheckpointStore(tmp_path, 1)
    (store.drafts / "9-0-0-alone-writing" / "pulse").write_bytes(b"its writer has died")
    assert not store.is_written_alone(0)
    with store.writing_alone("7-1-0-alone"):
        assert store.is_written_alone(7)
        assert not store.is_written_alone(8)
    assert not store.is_written_alone(0)
