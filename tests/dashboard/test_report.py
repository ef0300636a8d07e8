import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from fake_logs import FakeLog
from runs import command
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from viceroy.dashboard.board import Board
from viceroy.runlog.events import from_json

pytestmark = pytest.mark.slow

AWKWARD = "_a $x$ <b>&"


def test_two_runs_as_a_page_two_figures_and_tensorboard_files(tmp_path):
    calm, stormy = FakeLog(tmp_path / AWKWARD / "run"), FakeLog(tmp_path / "stormy/run")
    calm.commits(20, loss=2.5)
    stormy.commits(5)
    stormy.crash(1, "</script><!-- {data}")
    folders = [calm.write(), stormy.write()]
    with stormy.path.open("a") as log:
        log.write('{"time": 17')
    targets = [tmp_path / "new" / f"r.{form}" for form in ("html", "png", "svg")]
    done = command(
        "report", *folders, *(f"--out={each}" for each in targets), "--tensorboard", tmp_path / "tb"
    )
    assert done.returncode == 0, done.stderr

    page = targets[0].read_text()
    runs = json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])["runs"]
    assert [(run["name"], run["step"]) for run in runs] == [(f"{AWKWARD}/run", 20), ("stormy/run", 14)]
    assert runs[1]["incidents"][0]["cause"] == "</script><!-- {data}"
    assert targets[1].read_bytes().startswith(b"\x89PNG")
    assert ElementTree.parse(targets[2]).getroot().tag.endswith("svg")
    board = EventAccumulator(str(tmp_path / "tb" / AWKWARD / "run")).Reload()
    assert [(each.step, each.value) for each in board.Scalars("loss/train")] == [
        (n, 2.5) for n in range(1, 21)
    ]
    board = EventAccumulator(str(tmp_path / "tb/stormy/run")).Reload()
    assert [each.value for each in board.Scalars("faults")] == [0] * 5 + [1] * 9


def test_tensorboard_drops_the_steps_that_the_first_restore_abandons(tmp_path):
    board = Board(tmp_path)
    commits = [{"event": "commit", "step": n, "loss": 1.0, "replicas": [0], "tokens": 1} for n in (1, 2, 3)]
    for time, event in enumerate([*commits, {"event": "restored", "step": 1}, commits[1]]):
        board.add(from_json(event | {"time": time}), 0)
    board.close()
    loaded = plugin_event_accumulator.EventAccumulator(str(tmp_path)).Reload()
    assert [each.step for each in loaded.Tensors("loss/train")] == [1, 2]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["report", "nowhere"], "no run in"),
        (["report", ".", "--out", "r.pdf"], "must end in"),
        (["report", ".", "--out", "events.jsonl/r.html"], "Cannot write"),
        (["report", ".", "--out", "r.png"], "pip install 'matplotlib>="),
        (["dashboard", ".", "--tensorboard", "tb", "--listen", "0"], "pip install 'tensorboard>="),
        (["dashboard", "nowhere"], "no folder"),
        (["dashboard", ".", "--listen", "127.0.0.1:99999"], "HOST:PORT"),
        (["train", "--dashboard", "--detach"], "viceroy dashboard"),
        (["run", "--dashboard", "events.jsonl"], "needs --replicas"),
    ],
)
def test_mistakes_are_named(tmp_path, arguments, cause):
    FakeLog(tmp_path).write()
    without_extras = (
        "import sys; sys.modules.update(matplotlib=None, tensorboard=None)\n"
        "from viceroy.cli import main; sys.exit(main())"
    )
    done = subprocess.run(
        [sys.executable, "-c", without_extras, *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    assert cause in done.stderr
