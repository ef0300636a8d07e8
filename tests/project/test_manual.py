"""The manual's samples run, its commands parse, and its links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from viceroy import cli
from viceroy.train import settings

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PAGES = {page.stem: page for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
MESH = """
from viceroy.actor import *
class Worker(Actor):
    @endpoint
    def step(self, x=None): pass
    put = work = step
mesh = workers = this_host().spawn_procs({"gpus": 2}).spawn("workers", Worker)
batch = x = 1
future = mesh.step.call()
"""
LOOP = """
import torch
from viceroy import ft
model, STEPS = torch.nn.Linear(1, 1), 3
dataset, collate = torch.utils.data.TensorDataset(torch.ones(50, 1), torch.ones(50, 1)), None
optimizer = torch.optim.SGD(model.parameters(), 0.1)
schedule = torch.optim.lr_scheduler.ConstantLR(optimizer)
loss_of = lambda *_: model(torch.ones(1)).square().sum()
"""
EPOCHS = f"""{LOOP}
sampler = torch.utils.data.DistributedSampler(dataset, 1, 0)
loader = torch.utils.data.DataLoader(dataset, 10, sampler=sampler)
SAMPLE
assert loop.step == 15
"""
# The workers are on loopback, so the sample's two addresses stand for theirs.
HOSTS = """
import atexit, subprocess
from pathlib import Path
from viceroy import actor
class Trainer(actor.Actor): pass
subprocess.run("viceroy credentials job/".split(), check=True)
def start():
    command = "viceroy worker tcp://127.0.0.1:0 --credentials job/".split()
    worker = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    atexit.register(worker.kill)
    return worker.stdout.readline().split()[-1]
def attach_to_workers(workers, **options):
    return actor.attach_to_workers(workers=[start() for _ in workers], **options)
SAMPLE
assert mesh.sizes == {"hosts": 2, "gpus": 8}
"""
# The variables grant devices, and no driver is asked.
GPUS = """
import os, unittest.mock
from viceroy.actor import this_host
os.environ.update(GPU_PLATFORM="cuda", CUDA_VISIBLE_DEVICES="0,1")
torch, hosts = unittest.mock.Mock(), this_host()
SAMPLE
procs.initialized.get()
torch.cuda.set_device.assert_called_once_with(0)
"""
# It goes as far as what would be submitted. The suite of each scheduler does the rest.
SCHEDULER = """
import sys, types
from viceroy.job import *
from viceroy.job.kubernetes import *
sky = types.SimpleNamespace(Resources=dict)
JobTrait.state = lambda job: types.SimpleNamespace(trainers=job.dry_run())
"""
REPLAY = """
import torch
from viceroy.actor import this_host
from viceroy.tensor import replayed
loss_of = lambda model, tokens: model(tokens).square().sum()
SAMPLE
with this_host().spawn_procs({"gpus": 1}).activate():
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    losses = [step(torch.ones(1)).item() for _ in range(4)]
assert losses[3] < losses[2]
"""
# What a page's samples take for granted, by their place on it; the last serves for any more. A sample goes
# at SAMPLE, or else at the end.
GIVEN = {
    "actors": ["", MESH],
    "debugging": [MESH],
    "gpus": [GPUS],
    "jobs": ["", HOSTS],
    "own-loop": [LOOP],
    "tensors": ["", REPLAY],
    "torchrun": [EPOCHS, LOOP],
    **{name: [SCHEDULER] for name in ("kubernetes", "skypilot", "slurm", "ssh")},
}
ONLY_COMPILED = {"torchtitan"}  # It needs .venv-titan, whose suite runs an example with the same calls.


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def flags_in(text):
    return set(re.findall(r"--[a-z][a-z-]*", text))


def run(command, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        command, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("name", "index"), [(name, i) for name, page in PAGES.items() for i in range(len(blocks(page, "python")))]
)
def test_python_sample(name, index, tmp_path):
    sample, given = blocks(PAGES[name], "python")[index], GIVEN.get(name, [""])[: index + 1][-1]
    compile(sample, name, "exec")
    if name not in ONLY_COMPILED:
        before, _, after = given.partition("SAMPLE")
        (tmp_path / "sample.py").write_text(before + sample + after)
        run([sys.executable, "sample.py"], tmp_path)


def test_the_commands_of_the_tutorial_run(tmp_path):
    (tmp_path / "loop.py").write_text(blocks(PAGES["tutorial"], "python")[0])
    run(["bash", "-ec", "".join(blocks(PAGES["tutorial"], "sh"))], tmp_path)
    assert (tmp_path / "runs/tour/report.html").exists()


def test_every_command_parses():
    count = 0
    for page in PAGES.values():
        for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
            if found := re.match(r"(?:\.venv/bin/|\S*python -m )?viceroy ([^>]*)", line):
                count += bool(cli._parser().parse_args(shlex.split(found[1], comments=True)).run)
    assert count > 30


def test_every_command_in_the_text_has_the_flags_that_it_is_given():
    _, commands = cli._parser().parse_args(["completion", "bash"]).tree
    for page in PAGES.values():
        for command, rest in re.findall(r"`viceroy\s([a-z]+)([^`]*)`", page.read_text()):
            known = commands.choices[command].format_help()
            assert flags_in(rest) <= flags_in(known), f"{page.name}: {command}{rest}"


def test_every_flag_of_train_is_on_a_page():
    manual = "".join(page.read_text() for page in PAGES.values())
    flags = re.findall(r"^viceroy train (--\S+)", (ROOT / "tests/project/api.txt").read_text(), re.MULTILINE)
    assert not set(flags) - flags_in(manual)


def test_the_settings_file_is_accepted(tmp_path):
    (path := tmp_path / "run.toml").write_text(blocks(PAGES["training"], "toml")[0])
    assert settings.from_flags(cli._parser().parse_args(["train", "--config", str(path)])).shape.layers == 8


def test_every_path_that_a_page_names_exists():
    for page in PAGES.values():
        text = page.read_text()
        for path in re.findall(
            r"[` ]((?:bench|core|deploy|examples|scripts|src|tests)/[\w./-]*)(?=[` \n])", text
        ):
            assert (ROOT / path).exists(), f"{page.name}: {path}"


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES.values():
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
                assert anchor in anchors, f"{page.name}: {path}#{anchor}"
