"""Every flag, from the command line to the value that the program is given."""

import os
import shlex
import sys
import types
from pathlib import Path

import pytest

from viceroy import cli, ft
from viceroy.doctor import command as doctor
from viceroy.settings.torchrun import TorchrunConfig
from viceroy.train import settings
from viceroy.train.data import prepared

# The first flag of each line is the one that it tests, and the others are what that one needs.
SSH, SLURM = "--launcher ssh --hosts a,b", "--launcher slurm"
PODS, WORKERS = "--launcher kubernetes --image i", "--workers tcp://a:1,tcp://b:1"
LAUNCH = {
    "--launcher SLURM": "slurm",
    f"--gpus-per-node 8 {SLURM}": 8,
    f"--cpus-per-node 16 {SLURM}": 16,
    f"--gpu-type mi300x --gpus-per-node 1 {SLURM}": "mi300x",
    f"--python /bin/py {SSH}": "/bin/py",
    f"--setup 'a, b' --setup c {SSH}": ("a, b", "c"),
    f"--wrapper 'env A=1' {SSH}": "env A=1",
    f"--interface ib0 {SSH}": "ib0",
    f"--max-allocations 7 {SSH}": 7,
    f"--tunnel {SSH}": True,
    "--hosts a,b --hosts c --launcher ssh": ("a", "b", "c"),
    f"--ssh-option Ciphers=a,b --ssh-option Port=2 {SSH}": ("Ciphers=a,b", "Port=2"),
    f"--partition a,b {SLURM}": "a,b",
    f"--time-limit 30 {SLURM}": "30",
    f"--warning-seconds 9 {SLURM}": 9,
    f"--job-per-node {SLURM}": True,
    f"--slurm-option exclude=a,b --slurm-option exclusive {SLURM}": ("exclude=a,b", "exclusive"),
    "--image i --launcher kubernetes": "i",
    f"--namespace lab {PODS}": "lab",
    f"--pod-template pod.yaml {PODS}": "pod.yaml",
    f"--resource a=1 --resource b=2,3 {PODS}": ("a=1", "b=2,3"),
    "--mount /runs=gs://b --launcher skypilot": ("/runs=gs://b",),
}
RUN = LAUNCH | {
    "--dry-run": True,
    "--detach": True,
    f"--nodes 5 {SLURM}": 5,
    "--replicas 6": 6,
    "--min-replicas 2": 2,
    "--spares 1": 1,
    "--procs-per-replica 2": 2,
    f"--hosts-per-replica 2 --procs-per-replica 2 {SSH}": 2,
    f"{WORKERS} --workers tcp://c:1 --credentials job": ("tcp://a:1", "tcp://b:1", "tcp://c:1"),
    f"--credentials job {WORKERS}": "job",
    "--bulk plain": "plain",
    "--reduce gloo": "gloo",
    "--fault kill,exit --fault nan": ("kill", "exit", "nan"),
    "--fault-every 2.5": 2.5,
    "--max-restarts 0": 0,
    "--absence-timeout 2": 2.0,
    "--silence-timeout 3": 3.0,
    "--step-timeout 1e3": 1000.0,
    "--out /runs/a,b": Path("/runs/a,b"),
    "--checkpoint-dir /kept/": "/kept",
    "--checkpoint-every 500": 500,
    "--checkpoint-every 10M": "10m",
    "--snapshots off": "off",
    "--keep-checkpoints 9": 9,
    "--report-to tensorboard,none": ("tensorboard", "none"),
    "--resume --out new": True,
}
TRAIN = RUN | {
    "--data a,b c --data d": ("a,b", "c", "d"),
    "--text-field body": "body",
    "--mix 9,1 --data a b": (9.0, 1.0),
    "--mix '0.5, 2' --mix 3 --data a b c": (0.5, 2.0, 3.0),
    "--tokenizer words": "words",
    "--end-token a --tokenizer words": "a",
    "--split-special-tokens": True,
    "--model Small": "small",
    "--tensor-parallel 2 --procs-per-replica 2": 2,
    "--recompute": True,
    "--compile": True,
    "--steps 7": 7,
    "--eval-every 5": 5,
    "--sync diloco": "diloco",
    "--sync-every 4": 4,
    "--global-batch 8": 8,
    "--micro-batch 3": 3,
    "--seq-len 9": 9,
    "--seed 11": 11,
    "--exact": True,
    "--device cpu": "cpu",
    "--precision bf16": "bf16",
    "--trust-remote-code": True,
    "--reduce-dtype bf16": "bf16",
}
TORCHRUN = {
    "--nproc-per-node 3": "3",
    "--nnodes 2 --launcher slurm": 2,
    "--node-rank 1 --nnodes 2 --launcher slurm": 1,
    "--master-addr head": "head",
    "--master-port 7": 7,
    "--rdzv-backend c10d": "c10d",
    "--rdzv-endpoint head:7": "head:7",
    "--rdzv-id night": "night",
    "--rdzv-conf timeout=5": ("timeout=5",),
    "--standalone": True,
    "--local-addr here": "here",
    "--role trainer": "trainer",
    "--no-python": True,
    "--log-dir logs": "logs",
    "--redirects 2": "2",
    "--tee 0:3": "0:3",
    "--local-ranks-filter 0,2": (0, 2),
    "--signals-to-handle SIGUSR1": ("SIGUSR1",),
    "--shutdown-timeout 4": 4.0,
    "--virtual-local-rank": True,
    "--numa-binding node": "node",
    "--run-path": True,
    "--start-method fork": "fork",
    "--monitor-interval 2": 2.0,
}
SHORT = {"--nproc-per-node": "--nproc", "--nnodes": "--nnode", "--redirects": "-r", "--tee": "-t"}
UNSUPPORTED = [
    "--logs-specs",
    "--event-log-handler",
    "--duplicate-stdout-filters",
    "--duplicate-stderr-filters",
]
LIGHTHOUSE = {
    "--replicas 5": 5,
    "--min-replicas 2": 2,
    "--job night": "night",
    "--checkpoints kept": "kept",
    "--checkpoint-every 5m": "5m",
    "--keep-checkpoints 9": 9,
    "--resume": True,
    "--absence-timeout 2": 2.0,
    "--silence-timeout 3": 3.0,
    "--step-timeout 4": 4.0,
}
PREPARE = "prepare --data a b --text-field body --tokenizer words --end-token a --split-special-tokens"
PREPARE += " --out tokens --jobs 2"
# These commands read their flags straight from the parser.
PAGE = {"dashboard": True, "dashboard_at": "a:1"}
PICK, PICKED = "--replica 1 --rank 2", {"replica": 1, "rank": 2}
ON_JOB = "--as-monarch --mesh m -e A=1 -e B=2 --workdir w --kill"
JOB = {"as_monarch": True, "mesh": "m", "env": ["A=1", "B=2"], "workdir": "w", "kill": True}
PARSED = {
    "--version": {"version": True},
    "train --dashboard --dashboard-at a:1": PAGE,
    # What these come to is in test_config.py and test_lora.py.
    "train --lr 1 --warmup 2 --weight-decay 3 --set a=b --set c=d": {"lr": "1", "set": ["a=b", "c=d"]},
    "train --epochs 2 --lora 4 --merge": {"epochs": "2", "lora": "4", "merge": True},
    "run --dashboard --dashboard-at a:1 --as-monarch a.py": PAGE | {"as_monarch": True},
    "lighthouse a --replicas 1 --credentials c": {"credentials": Path("c")},
    "lighthouse a --replicas 1 --trust-all-connections": {"trust_all_connections": True},
    "worker a --credentials c": {"credentials": Path("c")},
    "worker a --trust-all-connections": {"trust_all_connections": True},
    "status --faults --json": {"faults": True, "json": True},
    f"logs {PICK} --grep g --lines 3 --json": PICKED | {"grep": "g", "lines": 3, "json": True},
    "logs -n 3 -f": {"lines": 3, "follow": True},
    "logs --follow --name n": {"follow": True, "name": "n"},
    "stack --name n": {"name": "n"},
    f"stack {PICK} --all --json": PICKED | {"all": True, "json": True},
    "trace --seconds 0.5 --out t": {"seconds": 0.5, "out": Path("t")},
    "debug --port 9": {"port": 9},
    "dashboard d --listen a:1 --tensorboard t": {"listen": "a:1", "tensorboard": Path("t")},
    "report d --out a --out b --tensorboard t": {"out": [Path("a"), Path("b")], "tensorboard": Path("t")},
    "report d --report-to wandb": {"report_to": ["wandb"]},
    "apply --as-monarch": {"as_monarch": True},
    f"exec {ON_JOB} --per-host gpus=2 --script s": JOB | {"per_host": "gpus=2", "script": "s"},
    "exec --one -m mod -x": {"one": True, "module": ["mod", "-x"]},
    "exec --all ls": {"all": True},
    "exec --point hosts=1 ls": {"point": "hosts=1"},
    f"shell {ON_JOB} --point hosts=1": JOB | {"point": "hosts=1"},
    "kill --as-monarch": {"as_monarch": True},
    "context --as-monarch ls": {"as_monarch": True},
}
SCRIPT = "run --config run.toml --preload a,b --preload c -m mod -x"
FROM_FILE = ["train --config run.toml", "doctor --self-test --config launch.toml"]


class Reached(Exception):
    """Carries what a command was about to start."""


@pytest.fixture
def given(tmp_path, monkeypatch):
    def launch(program):
        stop(*(value for name, value in vars(program).items() if name != "directory"))

    def stop(*arguments, **options):
        raise Reached(*arguments, options)

    monkeypatch.chdir(tmp_path)
    Path("words").symlink_to(Path(__file__).with_name("stored") / "run/model")
    Path("a.py").touch()
    Path("run.toml").write_text("replicas = 7")
    Path("launch.toml").write_text('launcher = "slurm"')
    monkeypatch.setitem(
        sys.modules,
        "viceroy.launch.start",
        types.SimpleNamespace(launch=launch, run_on_cluster=stop),
    )
    for module, name in [(ft, "Lighthouse"), (doctor, "run_across"), (prepared, "write_folder")]:
        monkeypatch.setattr(module, name, stop)

    def run(line):
        with pytest.raises(Reached) as reached:
            cli.main(shlex.split(line))
        return reached.value.args

    return run


def field(flags):
    return flags.split()[0][2:].replace("-", "_")


@pytest.mark.parametrize(("flags", "value"), TRAIN.items())
def test_a_flag_of_train(given, flags, value):
    assert repr(getattr(given(f"train {flags}")[0], field(flags))) == repr(value)


def test_the_flags_of_run_doctor_and_lighthouse(given):
    for flags, value in RUN.items():
        assert getattr(given(f"run --replicas 3 {flags} a.py")[0], field(flags)) == value, flags
    for flags, value in LAUNCH.items():
        assert given(f"doctor --self-test {flags}")[0][field(flags)] == value, flags
    for flags, value in LIGHTHOUSE.items():
        job, replicas, options = given(f"lighthouse ipc://@a --replicas 3 {flags}")
        assert (options | {"job": job, "replicas": replicas})[field(flags)] == value, flags


def spellings(flags):
    flag = flags.split()[0]
    return {flag, "--" + field(flag), SHORT.get(flag, flag)}


def test_the_flags_of_torchrun_in_each_spelling(given, monkeypatch, capsys):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # The command would leave it set.
    for flags, value in TORCHRUN.items():
        for flag in spellings(flags):
            program = given(" ".join(["run", flag, *flags.split()[1:], "a.py"]))
            (torchrun,) = (each for each in program if isinstance(each, TorchrunConfig))
            assert getattr(torchrun, field(flags)) == value, flag
    config, arguments, *_ = given("run --standalone --max_restarts 9 --module a -x")
    assert (config.max_restarts, arguments) == (9, ["-m", "a", "-x"])
    for flags in UNSUPPORTED:
        for flag in spellings(flags):
            assert cli.main(["run", flag, "x", "a.py"]) == 2
            assert f"{flags} is not supported" in capsys.readouterr().err


def test_files_scripts_and_prepare(given):
    config, script, preload, *_ = given(SCRIPT)
    assert (config.replicas, script, preload) == (7, ["-m", "mod", "-x"], ("a", "b", "c"))
    train, launch = (given(line)[0] for line in FROM_FILE)
    assert (train.replicas, launch) == (7, {"launcher": "slurm"})
    out, data, text_field, words, end_token, jobs, *_ = given(PREPARE)
    assert (out, data, text_field, end_token, jobs) == (Path("tokens"), ["a", "b"], "body", "a", 2)
    assert (words.end, words.splits) == (ord("a"), True)
    assert settings.make_config(data=["a", "b"], mix="9,1").mix == (9, 1)  # As a file may have it.


def test_the_flags_of_the_other_commands():
    parser = cli._parser()
    for line, values in PARSED.items():
        assert values.items() <= vars(parser.parse_args(shlex.split(line))).items(), line


def test_every_flag_has_a_case():
    tables = {"train": TRAIN, "run": RUN, "doctor": LAUNCH, "lighthouse": LIGHTHOUSE}
    tested = {(command, flags.split()[0]) for command, table in tables.items() for flags in table}
    tested |= {
        ("run", flag)
        for flags in [*TORCHRUN, *UNSUPPORTED, "--max-restarts", "--module"]
        for flag in spellings(flags)
    }
    for line in [*PARSED, *FROM_FILE, SCRIPT, PREPARE]:
        tested |= {(line.split()[0] * (line[0] != "-"), word) for word in line.split()}
    root, commands = cli._parser().parse_args(["completion", "bash"]).tree
    for command, parser in {"": root, **commands.choices}.items():
        flags = {flag for action in parser._actions for flag in action.option_strings} - {"-h", "--help"}
        assert {(command, flag) for flag in flags} - tested == set()


@pytest.mark.parametrize(
    "line", ["train --out {}", "train --checkpoint-dir {}", "run --replicas 2 --out {} a.py"]
)
def test_a_folder_whose_name_is_not_utf8_gets_one_sentence(given, capsys, line):
    assert cli.main(line.format(os.fsdecode(b"r\xfcn")).split()) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert "must be a path in UTF-8" in message
