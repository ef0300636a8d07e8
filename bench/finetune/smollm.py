"""SmolLM2-135M-Instruct on conversations about Python's standard library, on the CPU."""

import json
import os
import signal
from collections.abc import Iterator
from pathlib import Path

import own_runs
import peers_of_tuning
from make_chats import chats
from rows import Row

from viceroy.train.data import prepare
from viceroy.train.settings import make_config

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINED, HELD_OUT = 120, 40  # Conversations.
RUN = {"model": MODEL, "device": "cpu", "seq_len": 256, "micro_batch": 1, "global_batch": 2}
# TRL's defaults, but for the rate and the warm-up.
OPTIMIZER = {"lr": 1e-4, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.0}
SCHEDULE = {"warmup_steps": 0, "decay": "linear", "min_lr_ratio": 0.0}


def hub_cache() -> str:
    from huggingface_hub.constants import HF_HOME

    return HF_HOME


def _data(workdir: Path) -> Path:
    (folder := workdir / "about-python").mkdir(exist_ok=True)
    lines = list(map(json.dumps, chats(TRAINED + HELD_OUT)))
    (folder / "train.jsonl").write_text("\n".join(lines[:TRAINED]))
    (folder / "validation.jsonl").write_text("\n".join(lines[TRAINED:]))
    return folder


def _conversations(samples) -> list[list[list[int]]]:
    """Each one's tokens and labels, as TRL has them."""
    found = []
    for inputs, targets, positions in zip(samples.inputs, samples.targets, samples.positions, strict=True):
        starts = (positions == 0).nonzero()[1:, 0]
        for tokens, wanted in zip(inputs.tensor_split(starts), targets.tensor_split(starts), strict=True):
            if wanted.max() >= 0:
                found.append([tokens.tolist(), [-100, *wanted[:-1].tolist()]])
    return found


def held_out_loss(workdir: Path) -> Iterator[Row]:
    data = _data(workdir)
    settings = RUN | {
        "data": [str(data)],
        "replicas": 2,
        "epochs": 1,
        "optimizer": OPTIMIZER,
        "schedule": SCHEDULE,
    }
    settings |= {"export": {"dtype": "fp32"}, "snapshots": "off", "checkpoint_every": "off"}
    with own_runs.train(settings, workdir) as run:
        run.process.wait(1800)
        ours = Path(run.wait_for("run_finished", 0)["model"]).parent
    theirs = peers_of_tuning.call("trl_loss", workdir, settings=settings, ours=str(ours))
    corpus = prepare(make_config(**settings))
    own = _conversations(corpus.batch(0, corpus.samples_per_epoch)) + _conversations(
        corpus.held_out(HELD_OUT)
    )
    same, count = sum(each in theirs["samples"] for each in own), len(theirs["samples"])
    yield Row(
        "Conversations with TRL's tokens and masks", str(same), f"TRL {count}", "", "all", same == count
    )
    before, own_loss, their_loss = (theirs[name] for name in ("before", "ours", "theirs"))
    extra = own_loss / their_loss - 1
    what = f"Held-out loss after one epoch, from {before:.3f}"
    yield Row(
        what, f"{own_loss:.3f}", f"TRL {their_loss:.3f}", f"{extra:+.1%}", "within 1%", abs(extra) <= 0.01
    )


def heal(workdir: Path) -> Iterator[Row]:
    settings = RUN | {
        "data": [str(_data(workdir))],
        "seq_len": 64,
        "replicas": 2,
        "min_replicas": 2,
        "lora": 16,
    }
    with own_runs.train(settings | {"steps": 10**6}, workdir) as run:
        run.reach(2)
        os.kill(run.trainers()[1], signal.SIGKILL)
        moved = run.wait_for("healed", 0)["bytes"]
        known = run.wait_for("run_started", 0)["config"]["architecture"]
    adapter, frozen = 12 * known["trained"], 4 * known["parameters"]
    # The smallest frozen matrix has 192 rows of 576 weights.
    has_no_frozen = moved - adapter < 4 * 192 * 576
    yield Row(
        f"Bytes that a heal moves under `--lora 16`, beside {frozen / 1e6:.0f} MB of frozen weights",
        f"{moved / 1e6:.2f} MB",
        f"The adapter and its moments {adapter / 1e6:.2f} MB",
        "",
        "no frozen weight",
        has_no_frozen,
    )
