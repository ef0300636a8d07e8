"""Tokens a second on one GPU, for one replica with all of Viceroy's defaults on."""

import functools
import itertools
import json
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import own_runs
import peers_of_tuning
from make_chats import chats
from rows import Row, against

WARM_UP, TIMED, CURVE = 4, 10, 50  # Steps.
QWEN = {
    "hidden_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 16, "num_key_value_heads": 8,
    "head_dim": 128, "intermediate_size": 6144, "vocab_size": 151_936, "tie_word_embeddings": True,
}  # fmt: skip
TINY_QWEN = QWEN | {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "head_dim": 8,
    "intermediate_size": 32,
    "vocab_size": 320,
}
LLAMA = {"layers": 4, "vocab_size": 256}


def is_there() -> bool:
    code = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return not subprocess.run([sys.executable, "-c", code], timeout=120, check=False).returncode


def _settings(trial: bool) -> dict[str, Any]:
    device, seq_len = ("cpu", 128) if trial else ("gpu", 4096)
    return {
        "device": device,
        "replicas": 1,
        "precision": "bf16",
        "seq_len": seq_len,
        "micro_batch": 2,
        "global_batch": 8,
    }


def _own(settings: dict[str, Any], workdir: Path, steps: int) -> dict[str, list[float]]:
    """The run is ended before it saves and evaluates."""
    with own_runs.train(settings | {"steps": 10**6}, workdir) as run:
        run.reach(steps)
        commits = run.commits()[:steps]
    return {key: [commit[key] for commit in commits] for key in ("time", "tokens", "loss")}


def _costs(steps: dict[str, list[float]]) -> list[float]:
    """Seconds for a trained token, in each step after the warm-up."""
    gaps = (later - earlier for earlier, later in itertools.pairwise(steps["time"][WARM_UP - 1 :]))
    return [gap / tokens for gap, tokens in zip(gaps, steps["tokens"][WARM_UP:], strict=True)]


def _rate(cost: float) -> str:
    return f"{1 / cost:,.0f} tokens/s"


@functools.cache
def _qwen(workdir: Path, trial: bool) -> dict[str, Any]:
    (data := workdir / "long.jsonl").write_text("\n".join(map(json.dumps, chats(2500, brief=False))))
    settings = _settings(trial) | {
        "model": str(workdir / "qwen"),
        "data": [str(data)],
        "optimizer": {"lr": 1e-4},
    }
    peers_of_tuning.call("save_qwen", workdir, settings=settings, sizes=TINY_QWEN if trial else QWEN)
    return settings


def _against_trl(
    what: str, settings: dict[str, Any], workdir: Path, attentions: dict[str, str]
) -> Iterator[Row]:
    own = _costs(_own(settings, workdir, WARM_UP + TIMED))
    for attention, label in attentions.items():
        peer = peers_of_tuning.call(
            "trl_speed", workdir, settings=settings, attention=attention, steps=WARM_UP + TIMED
        )
        yield against(what + label, own, "TRL", _costs(peer), 1.1 if attention == "same" else 0, _rate)


def speed(workdir: Path, trial: bool) -> Iterator[Row]:
    attentions = {"same": "", "sdpa": ", against TRL's default attention"}
    return _against_trl("Qwen3-shaped 1.1B on packed chats", _qwen(workdir, trial), workdir, attentions)


def compiled_speed(workdir: Path, trial: bool) -> Iterator[Row]:
    settings = _qwen(workdir, trial) | {"compile": True}
    return _against_trl("The same, with the layers of both compiled", settings, workdir, {"same": ""})


def fp8(workdir: Path, trial: bool) -> Iterator[Row]:
    model = {"model": "tiny"} if trial else {"model": "llama3-8b", "shape": LLAMA}
    settings = _settings(trial) | model | {"compile": not trial, "optimizer": {"lr": 1e-4}}
    settings["schedule"] = {"warmup_steps": 20, "decay": "none"}
    own, plain = [], []
    for precision in ("bf16", "bf16" if trial else "fp8"):
        own.append(_own(settings | {"precision": precision}, workdir, CURVE))
        arguments = {"settings": settings, "fp8": precision == "fp8", "steps": WARM_UP + TIMED}
        plain.append(peers_of_tuning.call("plain_loop", workdir, **arguments))
    (own_wide, own_narrow), (wide, narrow) = (
        [statistics.median(_costs(each)) for each in side] for side in (own, plain)
    )
    gain, their_gain = own_wide / own_narrow, wide / narrow
    yield Row(
        "fp8's gain over bf16, compiled, with four layers of Llama 3 8B",
        f"{gain:.2f} ({_rate(own_wide).split()[0]} to {_rate(own_narrow)})",
        f"torchao in a plain loop {their_gain:.2f} ({_rate(wide).split()[0]} to {_rate(narrow)})",
        f"{gain / their_gain:.2f}",
        "1",
        round(gain / their_gain, 2) >= 1,
    )
    for first in range(0, CURVE, 10):
        in_bf16, in_fp8 = (statistics.mean(each["loss"][first : first + 10]) for each in own)
        what = f"Its mean loss in steps {first + 1} to {first + 10}"
        yield Row(what, f"fp8 {in_fp8:.3f}", f"bf16 {in_bf16:.3f}", f"{in_fp8 / in_bf16 - 1:+.1%}")
