"""Variables that are made lazily, are large, or mean something else in another process."""

import contextlib
import csv
import functools
import gzip
import io
import mmap
import runpy
import sys
import tempfile
import time
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from restarts import Fault, Launch
from runs import needs_gpu
from torch import nn
from torch.utils.data import DataLoader, Dataset

from viceroy import ft
from viceroy.ft import packing
from viceroy.ft._restore import audit, checksums, watch
from viceroy.ft._restore.drawing import Drawing
from viceroy.ft._state import clocks, files, generators
from viceroy.ft._state.snapshot import decode, encode
from viceroy.ft.cursor import Cursor
from viceroy.ft.packing import ABSENT, Merger, Packer
from viceroy.integrations._attributes import Attributes


@pytest.fixture
def launch(tmp_path, monkeypatch):
    return Launch(tmp_path, monkeypatch)


def steps(loader=range(4), fault_at=None, epochs=2, device="cpu"):
    model = nn.Linear(1, 1, device=device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loop = ft.Loop(model, optimizer)
    for _ in loop.epochs(epochs):
        for batch in loop.batches(loader):
            if loop.step == fault_at:
                raise Fault
            yield loop.step, batch
            optimizer.step()


def restarted(launch, script, fault_at=5):
    with pytest.raises(Fault):
        launch(script, fault_at)
    result = launch(script)
    assert [each["step"] for each in launch.all("restored")] == [fault_at]
    assert not launch.all("unprotected")
    return result


# The data


class Weighted:
    def __init__(self):
        self.weights, self.updates = np.ones(10_000), 0

    def __len__(self):
        return 4

    def __iter__(self):
        return iter(np.argsort(self.weights, kind="stable")[:4].tolist())

    def update(self, index):
        self.weights[index] += 1
        self.updates += 1


def test_a_samplers_large_table_keeps_the_updates_of_the_restored_epoch(launch):
    def script(fault_at=None):
        loader = DataLoader(range(10_000), sampler=(sampler := Weighted()))
        for _, batch in steps(loader, fault_at, 3):
            sampler.update(int(batch))
        return sampler.weights.tolist(), sampler.updates

    assert restarted(launch, script, 6) == script()


def test_a_cursor_keeps_a_table_that_was_restored_before_it_was_made():
    """Trainer restores the variables first, and not again afterwards."""

    def start():
        watch.forget()
        loader = DataLoader(range(10_000), sampler=Weighted())
        return loader, Drawing({"loader": loader})

    loader, _watching = start()
    cursor = Cursor(loader)
    loader.sampler.update(int(next(cursor)))
    position = decode(encode(cursor.position()))
    loader, _watching = start()
    loader.sampler.update(0)
    assert int(next(Cursor(loader, position))) == 1
    assert (loader.sampler.weights[0], loader.sampler.updates) == (2, 1)


class Reader:
    def __init__(self):
        self.file, self.size = io.BytesIO(bytes(range(9))), 9

    def read(self, index):
        return self.file.getvalue()[index % self.size]


class Lazy(Dataset):
    def __init__(self, make):
        self.make, self.source, self.opened = make, None, False

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if not self.opened:
            self.source, self.opened = self.make(), True
        return (self.source[0] if type(self.source) is list else self.source).read(index)


@pytest.mark.parametrize("make", [Reader, lambda: [Reader()]])
def test_a_dataset_opens_again_what_has_a_file_deep_inside(launch, capsys, make):
    def script(fault_at=None):
        seen = []
        for _, batch in steps(DataLoader(Lazy(make)), fault_at):
            seen += batch.tolist()
        return seen

    assert restarted(launch, script) == script()
    assert "dataset is not restored" in capsys.readouterr().err


class Loaded(Dataset):
    def __init__(self, load):
        self.load, self.data = load, None

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if self.data is None:
            self.data = self.load()
        return int(self.data[index])


def test_an_array_that_a_dataset_loads_lazily_is_in_no_checkpoint(launch, tmp_path, capsys):
    def script(fault_at=None):
        return [int(batch) for _, batch in steps(DataLoader(Loaded(lambda: np.arange(5 << 20))), fault_at)][
            -1
        ]

    assert restarted(launch, script) == 3
    assert "dataset is not restored" in capsys.readouterr().err
    assert max(path.stat().st_size for path in tmp_path.glob("step-*/rank-0.*")) < 1 << 18


@pytest.mark.parametrize(
    "load",
    [
        lambda: np.frombuffer(mmap.mmap(-1, 1 << 24, prot=mmap.PROT_READ)),
        lambda: np.zeros((1 << 21, 2))[:, 0],
    ],
)
def test_an_array_that_is_too_large_is_not_copied_first(load):
    drawing = Drawing({"dataset": (dataset := Loaded(load))})
    dataset[0]
    tracemalloc.start()
    try:
        assert decode(drawing.capture()["own"])["dataset"] == watch.LEFT
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_a_variable_that_adds_much_to_a_snapshot_is_named_once(launch, monkeypatch, capsys):
    monkeypatch.setattr(watch, "_NOTABLE_BYTES", 1 << 20)

    def script():
        rows = np.zeros(1 << 18)
        for _ in steps():
            rows = rows + 1

    launch(script)
    assert capsys.readouterr().err.count("script().rows adds 2 MiB to each snapshot") == 1


# What is made at its first use

LAZY = {
    "object": ("log = None", "if log is None:\n    log = Reader()", "log.read(0)"),
    "dict": ("log = None", "if log is None:\n    log = {'a': File()}", "log['a']"),
    "flag": ("started = False", "if not started:\n    log = File()\n    started = True", "log"),
    "flag set later": ("first = True", "if first:\n    log = File()\nfirst = False", "log"),
    "either": (
        "ready = False",
        "if step < 0 or not ready or step > 99:\n    log, ready = File(), True",
        "log",
    ),
    "list": ("log, full = [], False", "if not full:\n    log.append(File())\n    full = True", "log[0]"),
    "number": ("shard = -1", "if shard != step // 4:\n    shard, log = step // 4, File()", "log"),
    "in a dict": (
        "log = {'on': False}",
        "if not log['on']:\n    log.update(on=True, file=File())",
        "log['file']",
    ),
    "module": ("log = None", "if log is None:\n    log = nn.MSELoss()", "log.reduction"),
}
SCRIPT = """
{before}
count, late = 0, False
for step, _ in steps(fault_at=fault_at):
{make}
    {use}
    count += 1
    if step == 2:
        late = True
result.append((count, late))
"""


def indented(text):
    return "\n".join(f"    {line}" for line in text.splitlines())


@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize("case", LAZY)
def test_what_a_restart_lacks_is_made_again_and_named(launch, tmp_path, capsys, case, in_function):
    script = from_text(tmp_path / "script.py", *LAZY[case], in_function)
    assert restarted(launch, script) == [(8, True)]
    assert ".log is not restored" in capsys.readouterr().err


ONCE = {
    "first step": ("", "if step == 0:\n    log = File()", "log.write('')"),
    "skipped": ("log = None", "if not step:\n    log = File()", "if log is not None: log.write('')"),
    "own counter": ("log = None", "if count < 1:\n    log = {'a': File()}", "log['a']"),
    "replaced": ("log = File()", "if step in (2, 3):\n    log = File()", "log.write('')"),
    "module": ("log = nn.L1Loss()", "if step == 2:\n    log = nn.MSELoss()", "log.reduction"),
    "attribute": ("it = Callback()", "if step == 0:\n    it.log = File()", "it.log.write('')"),
}


def from_text(path, before, make, use, in_function):
    text = SCRIPT.format(before=before, make=indented(make), use=use)
    path.write_text(f"def main():\n{indented(text)}\nmain()" if in_function else text)

    def script(fault_at=None):
        given = {"steps": steps, "Reader": Reader, "File": io.StringIO, "nn": nn, "Callback": Callback}
        return runpy.run_path(str(path), given | {"fault_at": fault_at, "result": []}, "__main__")["result"]

    return script


@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize("case", ONCE)
def test_what_only_a_past_step_makes_is_refused_by_name(launch, tmp_path, capsys, case, in_function):
    script = from_text(tmp_path / "script.py", *ONCE[case], in_function)
    with pytest.raises(Fault):
        launch(script, 5)
    assert (".log is made only at" in capsys.readouterr().err) == (case not in ("own counter", "module"))
    with pytest.raises(RuntimeError, match=r"\.log is made only at certain values of (step|count),"):
        launch(script)
    assert len(launch.all("fatal")) == 1


@pytest.mark.parametrize(
    ("make", "use"),
    [
        ("if step == 1:\n    log = File()", "if step == 3: log.close()"),
        ("if step == 0:\n    log = File()\nif log is None:\n    log = File()", "log.write('')"),
        ("if step % 2 == 0:\n    log = File()", "if log: log.write('')"),
    ],
)
def test_what_is_made_again_or_is_not_needed_again_is_not_refused(launch, tmp_path, make, use):
    assert restarted(launch, from_text(tmp_path / "script.py", "log = None", make, use, False)) == [(8, True)]


def test_a_callback_that_makes_something_at_its_first_step_is_refused_by_name():
    class Late:
        def on_step(self, state):
            if state.global_step == 1:
                self.file = io.StringIO()
            self.file.write("")

    old, new = Late(), Late()
    old.on_step(SimpleNamespace(global_step=1))
    saved = decode(encode(Attributes(nn.Identity(), {"callback": old}, [], []).state()))
    Attributes(nn.Identity(), {"callback": new}, [], []).load(saved)
    with pytest.raises(RuntimeError, match=r"callback\.file is made only at certain values of global_step"):
        new.on_step(SimpleNamespace(global_step=2))


def test_a_summary_writer_that_is_made_at_the_first_step_goes_on(launch, tmp_path, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    def script(fault_at=None):
        try:
            for step, _ in steps(fault_at=fault_at):
                if step == 0:
                    writer = SummaryWriter(tmp_path / "board")
                writer.add_scalar("step", step, step)
        finally:
            writer.close()

    restarted(launch, script)
    board = EventAccumulator(str(tmp_path / "board"), purge_orphaned_data=False).Reload()
    assert sorted(each.step for each in board.Scalars("step")) == list(range(8))
    assert "viceroy:" not in capsys.readouterr().err


@pytest.mark.parametrize("mode", ["w", "xb", "a"])
def test_a_file_that_is_opened_at_the_first_step_goes_on(launch, tmp_path, capsys, mode):
    (tmp_path / "in").write_text("abcdefgh")

    def script(fault_at=None):
        for step, _ in steps():
            if step == 0:
                source, logs = (tmp_path / "in").open(), {"out": (tmp_path / "out").open(mode)}
            text = source.read(1) if step != fault_at else "---"
            logs["out"].write(text.encode() if "b" in mode else text)
            if step in (fault_at, 7):
                source.close()
                logs["out"].close()
            if step == fault_at:
                raise Fault

    for step in (2, 5):
        with pytest.raises(Fault):
            launch(script, step)
    launch(script)
    assert (tmp_path / "out").read_text() == ("ab---cde---fgh" if mode == "a" else "abcdefgh")
    assert "viceroy:" not in capsys.readouterr().err


def test_what_the_top_of_an_epoch_reads_from_a_file_again_is_undone(launch, tmp_path):
    (tmp_path / "in").write_text("abcdefghijk")

    def script(fault_at=None):
        optimizer = torch.optim.SGD((model := nn.Linear(1, 1)).parameters(), 0.1)
        loop, seen = ft.Loop(model, optimizer), ""
        for epoch in loop.epochs(2):
            if epoch == 0:
                source = (tmp_path / "in").open()
            seen += source.read(1).upper()
            for _ in loop.batches(range(4)):
                if loop.step == fault_at:
                    source.close()
                    raise Fault
                seen += source.read(1)
                optimizer.step()
        source.close()
        return seen

    assert restarted(launch, script) == "AbcdeFghij"


def test_a_file_that_each_epoch_opens_for_its_batches_is_read_from_its_start(launch, tmp_path):
    (tmp_path / "in").write_text("abcd")

    def script(fault_at=None):
        optimizer = torch.optim.SGD((model := nn.Linear(1, 1)).parameters(), 0.1)
        loop, seen = ft.Loop(model, optimizer), ""
        for _ in loop.epochs(2):
            source = (tmp_path / "in").open()
            for batch in loop.batches(iter(functools.partial(source.read, 1), "")):
                if loop.step == fault_at:
                    raise Fault
                seen += batch
                optimizer.step()
            source.close()
        return seen

    assert restarted(launch, script, 7) == "abcdabcd"


def test_a_checkpoint_of_another_run_opens_no_file(launch, tmp_path, capsys):
    def script(fault_at=None):
        log = None
        with contextlib.ExitStack() as stack:
            for step, _ in steps(range(2), fault_at):
                log = log if step else stack.enter_context((tmp_path / "out").open("w"))

    with pytest.raises(Fault):
        launch(script, 2)
    (tmp_path / "out").unlink()
    launch.events.clear()
    launch(script)
    assert not (tmp_path / "out").exists()
    assert "script().log is not restored" in capsys.readouterr().err


def test_a_file_stays_unopened_if_more_is_made_with_it(launch, tmp_path, capsys):
    def script(fault_at=None):
        file = None
        with contextlib.ExitStack() as stack:
            for step, _ in steps(fault_at=fault_at):
                if file is None:
                    file = stack.enter_context((tmp_path / "out").open("a"))
                    writer = csv.writer(file)
                writer.writerow([step])

    restarted(launch, script)
    assert (tmp_path / "out").read_text().split() == list("01234567")
    assert "script().writer is not restored" in capsys.readouterr().err


def test_only_a_plain_file_with_a_known_position_is_opened_again(tmp_path):
    (tmp_path / "in").write_text("a\nb\n")
    with gzip.open(tmp_path / "z", "wt") as packed, (tmp_path / "in").open() as lines:
        next(lines)
        with tempfile.TemporaryFile() as unnamed:
            assert [files.state_of(each) for each in (packed, lines, unnamed, sys.__stderr__)] == [None] * 4
    assert files.state_of(lines) is None


def test_a_callback_has_its_file_again_even_if_that_was_lost(tmp_path):
    old, new = Callback(), Callback()
    with (tmp_path / "log").open("w") as old.file:
        old.opened = bool(old.file.write("lost"))
        saved = decode(encode(Attributes(nn.Identity(), {"callback": old}, [], []).state()))
    (tmp_path / "log").unlink()
    Attributes(nn.Identity(), {"callback": new}, [], []).load(saved)
    with new.file:
        new.file.write("more")
    assert (new.opened, (tmp_path / "log").read_text()) == (True, "more")


def test_a_closure_opens_its_file_again(launch):
    def logger():
        started, file = False, None

        def write():
            nonlocal started, file
            if not started:
                started, file = True, io.StringIO()
            return file.write("x")

        return write

    def script(fault_at=None):
        write, count = logger(), 0
        for _ in steps(fault_at=fault_at):
            count += write()
        return count

    assert restarted(launch, script) == 8


def test_a_best_score_is_no_flag_and_a_list_that_is_dropped_is_named(launch, capsys):
    def script(fault_at=None):
        best, figure, history = 9, None, []
        for step, _ in steps(fault_at=fault_at):
            history.append((step, io.BytesIO()))
            if step < best:
                best, figure = step, io.BytesIO()
        return best, figure

    assert restarted(launch, script) == (0, None)
    said = capsys.readouterr().err
    assert "script().history is not restored" in said
    assert "script().figure is not restored" in said


class Callback:
    def __init__(self):
        self.opened, self.file, self.warm, self.saved_at = False, None, False, 0.0

    def on_step(self):
        if not self.opened:
            self.file, self.opened = io.StringIO(), True
        self.saved_at = time.monotonic()


def test_a_callback_opens_its_file_again_and_has_its_clock_moved(monkeypatch, capsys):
    old, new = Callback(), Callback()
    old.on_step()
    old.warm = True
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda now=time.time: now() - 1000)
        saved = decode(encode(Attributes(nn.Identity(), {"callback": old}, [], []).state()))
    monkeypatch.setattr(clocks, "_earliest", list(clocks._earliest))
    Attributes(nn.Identity(), {"callback": new}, [], []).load(saved)
    assert (new.opened, new.warm) == (False, True)
    assert new.saved_at == pytest.approx(old.saved_at - 1000, abs=5)
    assert "callback.opened is not restored" in capsys.readouterr().err


# Devices and clocks


def test_a_tensor_comes_back_on_the_models_device_or_else_on_its_own():
    packer = Packer(device=torch.device("cuda:1"))
    models, other = packer.place(torch.device("cuda:1")), packer.place(torch.device("cuda:0"))
    assert other == "cuda:0"
    merger = Merger(device=torch.device("meta"))
    for current in (ABSENT, torch.zeros(2)):
        assert Merger(device=torch.device("meta"))(current, ("tensor", torch.ones(2), models)).is_meta
    assert merger(ABSENT, packer(torch.ones(2))).is_cpu


def test_the_generator_of_a_gpu_that_is_not_the_current_one_is_restored(monkeypatch):
    gpus = torch.Generator(), torch.Generator()
    cuda = SimpleNamespace(is_initialized=lambda: True, current_device=lambda: 0, default_generators=gpus)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "cuda", cuda)
        states, drawn = generators.capture(), torch.rand(2, generator=gpus[1])
        generators.put_back(states)
    assert torch.equal(torch.rand(2, generator=gpus[1]), drawn)


def times_something_else():
    total = time.monotonic()
    return total


def test_readings_of_the_clock_keep_their_age_on_another_host(launch, monkeypatch):
    monkeypatch.setattr(clocks, "_earliest", list(clocks._earliest))
    alike = clocks.read()[1] + 0.5  # It is in the clock's range, as a sum of losses may be.

    def script(fault_at=None):
        saved_at = deadline = total = 0.0
        for step, _ in steps(fault_at=fault_at):
            if step == 1:
                now = time.perf_counter()
                saved_at = now
                deadline = time.monotonic() + 600
                total += alike
        return saved_at - time.monotonic(), deadline - time.monotonic(), total

    with monkeypatch.context() as patch:
        # By the time of day, that was a day ago. This host's monotonic clock has hardly moved since.
        patch.setattr(clocks, "read", lambda read=clocks.read: (*read()[:2], time.time() - 86400))
        with pytest.raises(Fault):
            launch(script, 5)
    assert launch(script) == (pytest.approx(-86400, abs=100), pytest.approx(600 - 86400, abs=100), alike)


def test_a_name_that_is_left_out_is_each_starts_own(launch):
    def script(fault_at=None):
        used_of_the_limit = count = 0
        for _ in steps(fault_at=fault_at):
            used_of_the_limit, count = used_of_the_limit + 1, count + 1
        return used_of_the_limit, count

    with pytest.raises(ValueError, match="plain names"):
        ft.leave_out("self.elapsed")
    ft.leave_out("used_of_the_limit")
    try:
        assert restarted(launch, script) == (3, 8)
    finally:
        packing.left_out.clear()


# Large objects


def chats():
    return [{"messages": [{"text": "hi"} for _ in range(10)]} for _ in range(1000)]


def test_long_lists_leave_room_for_deeper_state(launch, capsys):
    def script(fault_at=None):
        train, test, deep = chats(), chats(), [[[[[[0]]]]]]
        for step, _ in steps(fault_at=fault_at):
            deep[0][0][0][0][0][0] += 1
            if step == 3:
                test[777]["messages"][9]["text"] = "changed"
        return train, test, deep

    assert restarted(launch, script) == script()
    assert "viceroy:" not in capsys.readouterr().err


def test_a_walk_that_runs_out_of_room_says_where(launch, capsys):
    def script():
        cube = [[[[0] for _ in range(30)] for _ in range(30)] for _ in range(30)]
        return len(list(steps(range(1), epochs=1))), cube

    launch(script)
    said = capsys.readouterr().err
    assert "too many objects to watch" in said
    assert "script().cube[" in said


def test_one_entry_of_a_large_object_comes_back(launch):
    """The change comes after the first few snapshots."""

    def script(fault_at=None):
        tables = [np.zeros(3 << 20), np.zeros(10_000), [0] * 300_000, [0] * 10_000]
        tensors = [torch.zeros(5 << 20), torch.zeros(9 << 20, dtype=torch.bfloat16), torch.zeros(10_000)]
        objects = [SimpleNamespace(seen=0) for _ in range(2000)]
        for step, _ in steps(range(3), fault_at):
            if step == 4:
                objects[1234].seen = 7
                for each in (*tables, *(tensor.data for tensor in tensors)):
                    each[-3] = 7
        return [objects[1234].seen, *(each[-3] for each in (*tables, *tensors))]

    assert restarted(launch, script) == [7] * 8


ON_EACH_DEVICE = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


@ON_EACH_DEVICE
def test_a_write_that_torch_does_not_count_comes_back_whatever_the_size(launch, monkeypatch, capsys, device):
    monkeypatch.setattr(audit, "_MOST_BYTES", 8 << 20)

    def script(fault_at=None):
        zeros = functools.partial(torch.zeros, device=device)
        tensors = [zeros(7), zeros(10_000), zeros(5 << 20), zeros((9 << 20) + 1, dtype=torch.bfloat16)]
        many, array, frozen = [zeros(5) for _ in range(1100)], np.zeros(3 << 20), zeros(5 << 20)
        for step, _ in steps(range(3), fault_at, device=device):
            if step == 4:
                array[-3] = 7
                for each in (*tensors, many[1001]):
                    each.data[-3] = 7
        return [float(each.sum()) for each in (*tensors, many[1001], array, frozen)]

    assert restarted(launch, script) == [7] * 6 + [0]
    assert "not restored" not in capsys.readouterr().err


@ON_EACH_DEVICE
def test_a_checksum_shows_any_change_to_any_layout(device):
    whole = torch.arange(1.0, (5 << 20) + 1, device=device)
    tensors = [whole, whole.view(1024, -1).T, whole.view(1, 1024, -1)[..., 1:], whole[5], whole[:0]]
    tensors += [whole[:99].bfloat16()[1:], whole[:7] > 3, torch.complex(whole[:4], whole[:4]).conj()]
    first = checksums.of(tensors)
    assert [checksums.of([each])[0] for each in tensors] == first
    for each in filter(torch.numel, tensors):
        before = checksums.of([each])
        each.data[(-1,) * each.dim()] = each[(-1,) * each.dim()] == 0
        assert checksums.of([each]) != before
    table = whole[:1024]
    for changed in (-table, table.flip(0), table.roll(2), table.view(2, -1)):
        assert checksums.of([changed]) != checksums.of([table]) == checksums.of([table.clone()])


@pytest.mark.parametrize("left_out", [set(), {"rows"}, {"dataset"}])
def test_what_takes_long_to_read_is_named_unless_it_is_left_out(launch, monkeypatch, capsys, left_out):
    monkeypatch.setattr(audit, "_NOTABLE_BYTES", 1 << 16)
    packing.left_out.update(left_out)

    def script():
        rows = [[number] for number in range(2000)]
        loader = DataLoader(rows, 2000)
        rows = [] if "dataset" in left_out else rows  # Only the loader has them then.
        return [len(rows) for _ in steps(loader, epochs=1)]

    try:
        launch(script)
    finally:
        packing.left_out.clear()
    said = capsys.readouterr().err
    assert "viceroy:" not in said if left_out else "script().rows to look for changes" in said


def test_a_large_object_that_cannot_be_read_or_kept_is_named(launch, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(audit, "_MOST_BYTES", 8 << 20)
    monkeypatch.setattr(audit, "_MOST_ADOPTED_BYTES", 1 << 10)

    def script():
        numbers, rows = [0.5] * 300_000, [[0] for _ in range(2000)]
        mapped = torch.from_file(str(tmp_path / "tokens"), shared=True, size=5 << 20)
        for _ in steps(range(2)):
            rows[1234][0] += 1
        return numbers, mapped

    launch(script)
    said = capsys.readouterr().err
    assert "script().numbers, " in said
    assert "script().mapped is watched" in said
    assert "script().rows is not restored" in said
