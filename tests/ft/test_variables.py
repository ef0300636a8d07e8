"""What training changes in a script's own variables comes back, or is named."""

import io
import itertools
import runpy
import sys
import weakref
from pathlib import Path

import pytest
import torch
from restarts import Fault, Launch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from viceroy import ft
from viceroy.ft import protection
from viceroy.ft._restore import variables
from viceroy.ft._state import liveness


@pytest.fixture
def launch(tmp_path, monkeypatch):
    return Launch(tmp_path, monkeypatch)


def with_variables(fault_at=None):
    def strike(step):
        if step == fault_at:
            raise Fault

    return runpy.run_path(str(Path(__file__).with_name("with_variables.py")), {"strike": strike}, "__main__")


@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_a_script_that_names_nothing_ends_as_an_undisturbed_one(launch, tmp_path, tier):
    launch.host = launch.host if tier == "memory" else None
    for step in (2, 5, 8, 13):
        with pytest.raises(Fault):
            launch(with_variables, step)
    assert launch(with_variables)["result"] == with_variables()["result"]
    assert [each["step"] for each in launch.all("restored")] == [2, 5, 8, 13]
    assert not launch.all("unprotected")
    # It has `hidden`, of 128 KiB, and not the activations, of 256 KiB.
    assert all(1 << 17 < path.stat().st_size < 1 << 18 for path in tmp_path.glob("step-*/rank-0.*"))


def test_a_second_name_for_the_script_is_not_watched(launch, tmp_path, monkeypatch, capsys):
    """`multiprocessing` gives it one at the first start, and is preloaded for the restarts."""
    monkeypatch.setitem(sys.modules, "__mp_main__", None)
    (tmp_path / "script.py").write_text(
        "import sys\n"
        "sys.modules['__mp_main__'] = sys.modules['__main__'] if fault_at else None\n"
        "count = 0\n"
        "def body():\n"
        "    global count\n"
        "    count += 1\n"
        "train(body, range(3), fault_at)\n"
    )

    def script(fault_at=None):
        return runpy.run_path(str(tmp_path / "script.py"), {"train": train, "fault_at": fault_at}, "__main__")

    with pytest.raises(Fault):
        launch(script, 2)
    assert launch(script)["count"] == 6
    assert "viceroy:" not in capsys.readouterr().err


def train(body, loader=None, fault_at=None, epochs=2):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loop, seen = ft.Loop(model, optimizer), []
    for _ in loop.epochs(epochs):
        for batch in loop.batches(range(20) if loader is None else loader):
            if loop.step == fault_at:
                raise Fault
            seen.append([torch.as_tensor(batch).tolist(), body()])
            optimizer.step()
    return seen, protection.is_active()


def endless():
    while True:
        yield from range(3)


@pytest.mark.parametrize(
    "make",
    [endless, lambda: itertools.cycle("ab"), lambda: iter(range(99)), lambda: iter(DataLoader(range(99)))],
)
def test_an_iterator_that_moves_is_named_and_the_script_runs_on(launch, make):
    def script():
        side = make()
        return train(lambda: next(side) is None)

    assert len(launch(script)[0]) == 40
    (event,) = launch.all("unprotected")
    assert "iterator test_an_iterator" in event["cause"]
    assert "script().side" in event["cause"]
    assert not launch.all("checkpoint")
    launch(script)  # A restart begins at the top, and is told why.
    assert launch.all("unprotected")[1] == event


def test_the_iterators_of_the_loop_itself_and_idle_ones_do_no_harm(launch):
    def script(fault_at=None):
        idle, stream = endless(), (each * each for each in range(9))
        return train(lambda: idle is None, stream, fault_at, 1)

    with pytest.raises(Fault):
        launch(script, 4)
    assert launch(script) == script()
    assert [each["step"] for each in launch.all("restored")] == [4]


class Shards(Dataset):
    def __init__(self):
        self.number, self.file = None, None

    def __len__(self):
        return 20

    def __getitem__(self, index):
        if index // 10 != self.number:
            self.number, self.file = index // 10, io.BytesIO(bytes(range(index // 10 * 10, 99)))
        return self.file.getvalue()[index % 10]


class Cached(Dataset):
    def __init__(self):
        self.cache, self.cached = {}, set()

    def __len__(self):
        return 20

    def __getitem__(self, index):
        if index not in self.cached:
            self.cached.add(index)
            self.cache[index] = torch.full([1 << 17], index)
        return self.cache[index][0]


@pytest.mark.parametrize("kind", [Shards, Cached])
def test_a_dataset_opens_its_files_and_fills_its_cache_again(launch, tmp_path, capsys, kind):
    def script(fault_at=None):
        return train(lambda: 0, DataLoader(kind()), fault_at)

    with pytest.raises(Fault):
        launch(script, 25)
    assert launch(script) == script()
    assert "loader.dataset is not restored" in capsys.readouterr().err
    assert all(path.stat().st_size < 1 << 18 for path in tmp_path.glob("step-*/rank-0.*"))


def test_a_change_inside_a_long_list_is_kept(launch):
    def script(fault_at=None):
        table = [{"seen": 0} for _ in range(2000)]
        train(lambda: any(each.update(seen=each["seen"] + 1) for each in table), range(4), fault_at)
        return table

    with pytest.raises(Fault):
        launch(script, 5)
    assert launch(script) == script()


def test_state_that_outgrows_a_snapshot_is_named(launch, monkeypatch):
    monkeypatch.setattr(variables, "_MOST_BYTES", 1 << 16)

    def script():
        hoard = []
        train(lambda: hoard.append(torch.zeros(2000)))

    launch(script)
    assert "script().hoard" in launch.all("unprotected")[0]["cause"]


def test_an_object_that_cannot_be_read_is_named_and_the_script_runs_on(launch):
    class Broken(nn.Identity):
        def state_dict(self):
            raise OSError("not today")

    def script():
        made = []
        return train(lambda: made.append(Broken()))

    assert len(launch(script)[0]) == 40
    assert "not today" in launch.all("unprotected")[0]["cause"]


def test_costly_variables_make_the_snapshots_rarer(launch, monkeypatch):
    captures = []
    monkeypatch.setattr(variables.Variables, "cost", property(lambda self: 3600.0 * bool(captures)))
    monkeypatch.setattr(protection.Snapshots, "due", lambda self, step: True)
    monkeypatch.setattr(variables.Variables, "capture", lambda self: captures.append(1) or (b"", []))
    launch(train, lambda: 0, every=1000)
    assert len(captures) == 1


def test_a_look_at_a_frame_keeps_no_tensor_alive(launch):
    def script():
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in ft.Loop(model, optimizer).batches(range(3)):
            output = torch.zeros(1)
            optimizer.step()
            yield weakref.ref(output)

    def drive():
        references = []
        for each in script():
            assert all(earlier() is None for earlier in references)
            references.append(each)
            del each

    launch(drive)


def test_only_what_may_be_read_again_is_live():
    def look():
        yield liveness.live_in(sys._getframe(1))

    def loop(carried, captured, in_handler, after, unused):
        def later():
            return captured

        replaced = shared = None
        for live in look():  # noqa: B007
            try:
                replaced = shared = carried
                carried = [shared for _ in (replaced,)]
            except ValueError:
                print(in_handler)
        return after and live

    assert loop(1, 2, 3, 4, 5) - {"print", "ValueError", "look"} == {
        "carried",
        "captured",
        "in_handler",
        "after",
    }
