import dataclasses
import json
import pickle
import subprocess
import sys
import types

import pytest

from viceroy import cli, ft
from viceroy._base.usage import UsageError
from viceroy.train.config import PRESETS, Config
from viceroy.train.settings import make_config

TOML = """
steps = 30
global-batch = 16
fault = "kill,exit"
[shape]
layers = 1
[optimizer]
lr = 1
betas = [0.8, 0.9]
[schedule]
decay = "linear"
[diloco]
nesterov = false
"""


@pytest.fixture
def trainer(monkeypatch):
    """Stands where `viceroy.launch.start` would be, and keeps the configs that reach it."""
    module = types.SimpleNamespace(configs=[])
    module.launch = lambda program: module.configs.append(program.config) or 0
    monkeypatch.setitem(sys.modules, "viceroy.launch.start", module)
    return module


@pytest.fixture
def accepted(trainer):
    def parse(*flags):
        assert cli.main(["train", *map(str, flags)]) == 0
        return trainer.configs.pop()

    return parse


@pytest.fixture
def refused(trainer, capsys):
    def parse(*flags):
        assert cli.main(["train", *map(str, flags)]) == 2
        assert not trainer.configs
        (message,) = capsys.readouterr().err.splitlines()
        return message

    return parse


def test_defaults_inject_no_faults_and_never_share_a_folder(accepted):
    config = accepted()
    assert config == Config(out=config.out)
    assert (config.fault, config.micro_batches) == ((), 12)
    assert accepted().out != config.out


@pytest.mark.parametrize("model", PRESETS)
def test_a_config_survives_pickle_and_json(model):
    config = make_config(model=model, data=["a,b.txt"], fault=["exit"], optimizer={"betas": [0.5, 0.6]})
    assert pickle.loads(pickle.dumps(config)) == config
    assert make_config(**json.loads(json.dumps(config.as_dict()))) == config


@pytest.mark.parametrize("procs", [2, 3, 4, 8])
def test_batches_adapt_to_the_procs(accepted, procs):
    config = accepted("--procs-per-replica", procs)
    assert (config.micro_batch % procs, config.micro_batches) == (0, 12)


@pytest.mark.parametrize("total", [4, 7, 10, 64])
def test_a_global_batch_alone_leaves_work_for_every_replica(accepted, total):
    config = accepted("--global-batch", total)
    assert config.micro_batch * config.micro_batches == total
    assert config.micro_batches >= config.replicas


def test_a_fault_period_alone_means_kills(accepted):
    assert accepted("--fault-every", 2).fault == ("kill",)
    assert accepted("--fault", "exit, segfault", "--fault", "kill").fault == ("exit", "segfault", "kill")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_win_over_the_file_and_the_file_over_the_preset(accepted, tmp_path, encoding):
    (tmp_path / "run.toml").write_text(TOML, encoding, newline="\r\n")
    config = accepted("--steps", 50, "--config", tmp_path / "run.toml", "--model", "small")
    assert (config.steps, config.global_batch, config.fault) == (50, 16, ("kill", "exit"))
    assert (config.shape.layers, config.shape.dim) == (1, PRESETS["small"].shape.dim)
    assert (config.optimizer.lr, config.optimizer.betas) == (1.0, (0.8, 0.9))
    assert (config.schedule.decay, config.diloco.nesterov) == ("linear", False)


def test_the_optimizers_flags_win_over_set_and_both_over_the_file(accepted, tmp_path):
    (path := tmp_path / "run.toml").write_text("weight-decay = 0.5\nwarmup = 0.5\n" + TOML)
    config = accepted("--config", path)
    assert (config.optimizer.weight_decay, config.schedule.warmup_steps) == (0.5, 15)
    assigned = [
        "optimizer.lr=0.5",
        "optimizer.eps = 1e-3",
        "schedule.warmup_steps=2",
        "model=small",
        "exact=true",
    ]
    config = accepted("--config", path, "--lr", "1e-4", *(f"--set={each}" for each in assigned))
    assert dataclasses.astuple(config.optimizer) == (1e-4, (0.8, 0.9), 1e-3, 0.5, 1.0)
    assert dataclasses.astuple(config.schedule) == (2, "linear", 0.1)
    assert (config.model, config.exact) == ("small", True)


@pytest.mark.parametrize(("warmup", "steps"), [("0", 0), ("1", 1), ("30", 30), ("0.07", 14), ("3%", 6)])
def test_a_warmup_is_steps_or_a_share_of_them(accepted, warmup, steps):
    assert accepted("--warmup", warmup).schedule.warmup_steps == steps


def test_epochs_become_steps_and_replace_those_of_the_file(accepted, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "text").write_text("a" * 809)  # 101 samples of 8 tokens, of which 2 are held out.
    (tmp_path / "run.toml").write_text("steps = 7")
    flags = [
        "--data",
        tmp_path / "text",
        "--seq-len",
        8,
        "--global-batch",
        10,
        "--config",
        tmp_path / "run.toml",
    ]
    config = accepted(*flags, "--epochs", 3, "--warmup", "50%")
    assert (config.steps, config.schedule.warmup_steps) == (30, 15)
    assert make_config(**json.loads(json.dumps(config.as_dict()))) == config
    assert accepted(*flags, "--epochs", 0.5).steps == 5
    # Each of three replicas takes two of the five micro-batches, so a step has 12 samples.
    assert accepted(*flags, "--epochs", 3, "--sync", "diloco", "--replicas", 3).steps == 25


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--replicas 0", "--replicas must be between 1 and 256, not 0"),
        ("--replicas two", "--replicas must be a whole number"),
        ("--min-replicas 5", "cannot exceed --replicas"),
        ("--procs-per-replica 0", "--procs-per-replica must be between"),
        ("--global-batch 10 --micro-batch 4", "multiple of --micro-batch"),
        ("--global-batch 10 --procs-per-replica 4", "multiple of --procs-per-replica"),
        ("--global-batch 12 --micro-batch 3 --procs-per-replica 2", "--micro-batch (3) must be a multiple"),
        ("--global-batch -1", "--global-batch must be between"),
        ("--seq-len 99999999999", "131,072"),
        ("--eval-every -1", "--eval-every must be between"),
        ("--mix 1,x", "Each of --mix must be a number, not 'x'"),
        ("--sync-every 0", "--sync-every"),
        ("--fault-every nan", "--fault-every"),
        ("--fault kill,flood", "partition or lighthouse, not 'flood'"),
        ("--fault comm-abort", "--procs-per-replica 2 or more"),
        ("--fault bad-chip --replicas 2", "for a majority"),
        ("--fault flip-gradient --replicas 2", "flip-gradient needs at least 3 replicas"),
        ("--fault kill,flip-activation --replicas 1", "flip-activation needs at least 3 replicas"),
        ("--exact --sync diloco", "--exact needs --sync step"),
        ("--workers tcp://127.0.0.1:1", "--workers needs --credentials"),
        ("--model ./folder", "a folder or a Hugging Face name"),
        ("--resume", "--resume"),
        ("--lr 0", "--lr must be above 0"),
        ("--weight-decay -1", "--weight-decay must be between"),
        ("--warmup 100%", "--warmup must be between 0 and 99"),
        ("--warmup soon", "--warmup must be a number"),
        ("--steps 5 --epochs 2", "give one of them"),
        ("--set eps", "--set takes KEY=VALUE"),
        ("--set eps=1", "--set eps=1: eps is not a setting; did you mean eps under [optimizer]?"),
        ("--set optimizer.eps=small", "optimizer.eps must be a number"),
        ("--lora 4", "--lora needs a pretrained model"),
        ("--merge", "need --lora"),
        ("--precision fp8 --device cpu", "--precision fp8 needs a GPU"),
        ("--precision fp8 --seq-len 24", "a multiple of 16"),
        ("--steps", "expected one argument"),
        ("--out=", "--out cannot be ''"),
        ("--config /nowhere/run.toml", "No such file"),
    ],
)
def test_an_impossible_flag_gets_one_sentence(refused, flags, cause):
    assert cause in refused(*flags.split())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("replica = 2", "did you mean replicas"),
        ("eps = 0.1", "eps under [optimizer]"),
        ("warmup = 1.5", "a whole number of steps, or a share"),
        ("[architecture]\npacks = true", "cannot be set"),
        ("[shape]\nsteps = 1", "steps at the top level"),
        ("steps = true", "whole number"),
        ("steps = 1.5", "whole number"),
        ("seq-len = 8\nseq_len = 9", "set twice"),
        ("shape = 3", "must be a table"),
        ("steps = 1\nseed = ", "not valid TOML"),
        ("[optimizer]\nlearning_rate = 1", "lr under [optimizer]"),
        ("[optimizer]\nbetas = [0.9, 1]", "Each of optimizer.betas must be at least 0 and below 1"),
        ("[optimizer]\nlr = true", "optimizer.lr must be a number"),
        (f"[optimizer]\nlr = {'9' * 400}", "optimizer.lr must be"),
        ("[diloco]\nsync_every = 5", "sync_every at the top level"),
        ("exact = 1", "true or false"),
        ("out = 3", "must be a path"),
        ("data_format = 99", "needs a newer Viceroy"),
        ("[optimizer]\nlr = nan", "optimizer.lr"),
        ("[optimizer]\nbetas = [0.9]", "two numbers"),
        ("[shape]\nheads = 7", "multiple of shape.heads"),
        ("[shape]\nheads = 128", "even"),
        ("[shape]\ndim = 65536\nlayers = 1000", "the limit is"),
    ],
)
def test_a_bad_file_gets_one_sentence(refused, tmp_path, text, cause):
    (tmp_path / "run.toml").write_text(text)
    assert cause in refused("--config", tmp_path / "run.toml")


@pytest.mark.parametrize(("error", "status"), [(UsageError("No."), 2), (KeyboardInterrupt(), 130)])
def test_the_exit_status_tells_why_a_run_ended(trainer, error, status):
    def run(config):
        raise error

    trainer.launch = run
    assert cli.main(["train"]) == status


@pytest.mark.parametrize(
    ("decay", "factors"),
    [("cosine", [1, 0.8, 0.4, 0.2]), ("linear", [1, 11 / 15, 7 / 15, 0.2]), ("none", [1, 1, 1, 1])],
)
def test_the_rate_warms_up_and_reaches_its_floor_at_the_last_step(decay, factors):
    config = make_config(steps=6, schedule={"warmup_steps": 2, "decay": decay, "min_lr_ratio": 0.2})
    assert [config.lr_factor(step) for step in range(6)] == pytest.approx([0.5, 1, *factors])


def test_the_diloco_table_has_every_field_of_the_loops_own():
    config = make_config(sync="diloco", sync_every=6, diloco={"fragments": 2})
    assert config.diloco.every(6) == ft.DiLoCo(6, fragments=2)
    assert {"sync_every": 6} | config.as_dict()["diloco"] == dataclasses.asdict(ft.DiLoCo(6, fragments=2))


def test_the_controllers_modules_import_nothing_heavy():
    program = "import sys, viceroy.cli, viceroy.train.data; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"torch", "pyarrow", "rich", "msgspec"} & set(loaded)


@pytest.mark.parametrize("url", ["sftp://me:hunter2@host/a", "https://host/a?sig=hunter2"])
def test_a_secret_in_the_checkpoints_url_is_refused_and_not_repeated(url):
    with pytest.raises(UsageError, match="no password or query") as refusal:
        make_config(checkpoint_dir=url)
    assert "hunter2" not in str(refusal.value)
