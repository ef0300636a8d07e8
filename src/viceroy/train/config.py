"""What a training run is: its settings, the presets behind them, and which values are possible."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from viceroy import ft
from viceroy._base.usage import UsageError, fraction, multiple, positive, within
from viceroy.settings.run import RunConfig

MICRO_BATCHES = 12  # In a step by default: they divide evenly among 4 replicas and among any survivors.
MAX_MICRO_BATCHES = 65_536
MAX_PARAMETERS = 10**11
# Raise it when the same paths would give other tokens. Runs and prepared folders keep their own.
# Format 1 reads every file of a folder, splits special tokens, and takes less for JSON.
DATA_FORMAT = 2


@dataclass(frozen=True)
class Shape:
    dim: int
    layers: int
    heads: int
    kv_heads: int
    hidden_dim: int
    vocab_size: int = 256
    rope_theta: float = 500_000.0
    norm_eps: float = 1e-5
    head_size: int = 0  # Zero stands for dim / heads.
    tied: bool = False  # The output layer is the embedding.
    attention_bias: bool = False
    mlp_bias: bool = False
    context: int = 0  # The length that it was made for. It is only passed on to `config.json`.
    # Rotations are slowed by `rope_factor`. With a `rope_context`, as in Llama 3, only those that turn fewer
    # than `rope_low` times in it are slowed in full, and those that turn over `rope_high` times not at all.
    rope_factor: float = 1.0
    rope_context: int = 0
    rope_low: float = 1.0
    rope_high: float = 4.0

    def __post_init__(self) -> None:
        within("shape.dim", self.dim, 2, 65_536)
        within("shape.layers", self.layers, 1, 1024)
        within("shape.heads", self.heads, 1, 1024)
        within("shape.kv_heads", self.kv_heads, 1, 1024)
        within("shape.hidden_dim", self.hidden_dim, 1, 262_144)
        within("shape.vocab_size", self.vocab_size, 256, 1_048_576)
        within("shape.rope_theta", self.rope_theta, 1, 10**12)
        positive("shape.norm_eps", self.norm_eps, 1)
        within("shape.head_size", self.head_size, 0, 4096)
        within("shape.context", self.context, 0, 10**9)
        within("shape.rope_factor", self.rope_factor, 1, 10**6)
        within("shape.rope_context", self.rope_context, 0, 10**9)
        positive("shape.rope_high less shape.rope_low", self.rope_high - self.rope_low, 10**6)
        if not self.head_size:
            multiple("shape.dim", self.dim, "shape.heads", self.heads)
        multiple("shape.heads", self.heads, "shape.kv_heads", self.kv_heads)
        if self.head_dim % 2:
            raise UsageError(
                f"shape.dim / shape.heads must be even for rotary embeddings, not {self.head_dim}."
            )
        if self.parameters > MAX_PARAMETERS:
            raise UsageError(
                f"This shape has {self.parameters:,} parameters; the limit is {MAX_PARAMETERS:,}."
            )

    @property
    def head_dim(self) -> int:
        return self.head_size or self.dim // self.heads

    @property
    def parameters(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        layer = self.dim * (attention + 3 * self.hidden_dim + 2)
        layer += self.attention_bias * ((self.heads + 2 * self.kv_heads) * self.head_dim + self.dim)
        layer += self.mlp_bias * (2 * self.hidden_dim + self.dim)
        return self.layers * layer + self.dim * ((2 - self.tied) * self.vocab_size + 1)

    def flops_per_token(self, seq_len: int) -> int:
        """Forward and backward, as in PaLM's definition of MFU: no recomputation, and unmasked attention."""
        multiplied = self.parameters - (0 if self.tied else self.dim * self.vocab_size)
        return 6 * multiplied + 12 * self.layers * self.heads * self.head_dim * seq_len


@dataclass(frozen=True)
class Optimizer:
    lr: float
    betas: tuple[float, float] = (0.9, 0.95)
    eps: float = 1e-8
    weight_decay: float = 0.1
    clip_norm: float = 1.0

    def __post_init__(self) -> None:
        positive("optimizer.lr", self.lr, 10)
        for beta in self.betas:
            fraction("Each of optimizer.betas", beta)
        positive("optimizer.eps", self.eps, 1)
        within("optimizer.weight_decay", self.weight_decay, 0, 10)
        positive("optimizer.clip_norm", self.clip_norm, 10**9)


@dataclass(frozen=True)
class Schedule:
    warmup_steps: int = 20
    decay: Literal["cosine", "linear", "none"] = "cosine"
    min_lr_ratio: float = 0.1

    def __post_init__(self) -> None:
        within("schedule.warmup_steps", self.warmup_steps, 0, 10**9)
        within("schedule.min_lr_ratio", self.min_lr_ratio, 0, 1)


@dataclass(frozen=True)
class DiLoCo:
    """The `[diloco]` table. `ft.DiLoCo` has the meanings and the defaults."""

    outer_lr: float = ft.DiLoCo.outer_lr
    outer_momentum: float = ft.DiLoCo.outer_momentum
    nesterov: bool = ft.DiLoCo.nesterov
    fragments: int = ft.DiLoCo.fragments
    delay: int = ft.DiLoCo.delay
    blend: float = ft.DiLoCo.blend
    weighted: bool = ft.DiLoCo.weighted
    quantise: bool = ft.DiLoCo.quantise

    def __post_init__(self) -> None:
        positive("diloco.outer_lr", self.outer_lr, 10)
        fraction("diloco.outer_momentum", self.outer_momentum)
        within("diloco.blend", self.blend, 0, 1)


@dataclass(frozen=True)
class Preset:
    shape: Shape
    optimizer: Optimizer
    micro_batch: int
    seq_len: int
    precision: str = "fp32"


# At twice this rate it learns no better, and blows rounding errors up to 1e-2 of the loss in 100 steps.
TINY = Preset(Shape(dim=128, layers=2, heads=4, kv_heads=2, hidden_dim=256), Optimizer(lr=1e-3), 2, 64)
SMALL = Preset(Shape(dim=256, layers=6, heads=8, kv_heads=2, hidden_dim=704), Optimizer(lr=1e-3), 4, 256)
_1B = Shape(2048, 16, 32, 8, 8192, 128_256, tied=True, context=131_072, rope_factor=32.0, rope_context=8192)
_8B = Shape(4096, 32, 32, 8, 14_336, 128_256, context=8192)
_LONG_8B = replace(_8B, context=131_072, rope_factor=8.0, rope_context=8192)
PRESETS = {
    "tiny": TINY,
    "small": SMALL,
    "llama3.2-1b": Preset(_1B, Optimizer(lr=3e-4), 1, 8192, "bf16"),
    "llama3-8b": Preset(_8B, Optimizer(lr=3e-4), 1, 8192, "bf16"),
    "llama3.1-8b": Preset(_LONG_8B, Optimizer(lr=3e-4), 1, 8192, "bf16"),
}
# For a model that has been trained already. It brings its own shape.
PRETRAINED = Preset(TINY.shape, Optimizer(lr=2e-5), 1, 1024)


@dataclass(frozen=True)
class Config(RunConfig):
    """Every setting of a run. `settings.make_config` builds one whose defaults suit the values given."""

    data: tuple[str, ...] = ()
    text_field: str = "text"
    mix: tuple[float, ...] = ()
    tokenizer: str = "bytes"
    end_token: str = ""
    split_special_tokens: bool = False
    data_format: int = DATA_FORMAT
    model: str = "tiny"
    tensor_parallel: int = 1
    recompute: bool = False
    compile: bool = False
    steps: int = 200
    eval_every: int = 0
    sync: Literal["step", "diloco"] = "step"
    sync_every: int = 20
    global_batch: int = MICRO_BATCHES * TINY.micro_batch
    micro_batch: int = TINY.micro_batch
    seq_len: int = TINY.seq_len
    seed: int = 0
    exact: bool = False
    device: Literal["auto", "cpu", "gpu"] = "auto"
    precision: Literal["fp32", "bf16"] = "fp32"
    reduce_dtype: Literal["fp32", "bf16"] = "fp32"
    shape: Shape = TINY.shape
    optimizer: Optimizer = TINY.optimizer
    schedule: Schedule = Schedule()
    diloco: DiLoCo = DiLoCo()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.data_format > DATA_FORMAT:
            raise UsageError(f"data_format {self.data_format} needs a newer Viceroy.")
        within("data_format", self.data_format, 1, DATA_FORMAT)
        within("--steps", self.steps, 1, 10**9)
        within("--eval-every", self.eval_every, 0, 10**9)
        within("--sync-every", self.sync_every, 1, 10**6)
        within("--micro-batch", self.micro_batch, 1, 65_536)
        within("--global-batch", self.global_batch, 1, 1_048_576)
        within("--seq-len", self.seq_len, 1, 131_072)
        within("--seed", self.seed, 0, 2**63 - 1)
        multiple("--global-batch", self.global_batch, "--procs-per-replica", self.procs_per_replica)
        multiple("--micro-batch", self.micro_batch, "--procs-per-replica", self.procs_per_replica)
        multiple("--global-batch", self.global_batch, "--micro-batch", self.micro_batch)
        within("--global-batch divided by --micro-batch", self.micro_batches, 1, MAX_MICRO_BATCHES)
        if self.mix and len(self.mix) != len(self.data):
            raise UsageError(
                f"--mix has {len(self.mix)} weights for {len(self.data)} --data paths; quote any glob."
            )
        for weight in self.mix:
            positive("Each weight of --mix", weight, 10**15)
        within("--tensor-parallel", self.tensor_parallel, 1, 64)
        multiple("--procs-per-replica", self.procs_per_replica, "--tensor-parallel", self.tensor_parallel)
        multiple("shape.kv_heads", self.shape.kv_heads, "--tensor-parallel", self.tensor_parallel)
        multiple("shape.hidden_dim", self.shape.hidden_dim, "--tensor-parallel", self.tensor_parallel)
        if self.tensor_parallel > 1 and (self.shape.attention_bias or self.shape.mlp_bias):
            raise UsageError("--tensor-parallel needs a model with no biases.")
        if self.exact and (self.sync != "step" or self.reduce_dtype != "fp32"):
            raise UsageError("--exact needs --sync step, and has no use for --reduce-dtype.")
        if self.sync == "diloco" and self.diloco.quantise and self.reduce != "viceroy":
            raise UsageError(f"--reduce {self.reduce} cannot add up the 8-bit numbers of diloco.quantise.")
        if self.sync == "diloco":
            within("diloco.fragments", self.diloco.fragments, 1, self.shape.layers + 2)
            multiple("--sync-every", self.sync_every, "diloco.fragments", self.diloco.fragments)
            within("diloco.delay", self.diloco.delay, 0, self.steps_in_round - 1)

    @staticmethod
    def as_logged(settings: dict[str, Any]) -> "Config":
        """Enough of a logged run's settings to show it. Its files and hosts need not be at hand."""
        names = (
            "model replicas spares procs_per_replica steps sync sync_every global_batch micro_batch seq_len"
        )
        tables = {"shape": Shape, "diloco": DiLoCo}
        return Config(
            out=Path(settings.get("out", "")),
            **{name: settings[name] for name in names.split() if name in settings},
            **{name: kind(**settings[name]) for name, kind in tables.items() if name in settings},
        )

    @property
    def pretrained(self) -> bool:
        return self.model not in PRESETS

    @property
    def steps_in_round(self) -> int:
        """From one commit to the next."""
        return self.sync_every // self.diloco.fragments if self.sync == "diloco" else 1

    @property
    def micro_batches(self) -> int:
        """How many micro-batches make a step."""
        return self.global_batch // self.micro_batch

    def lr_factor(self, step: int) -> float:
        """What the learning rate is multiplied by in update number `step`, counted from 0."""
        warmup, floor = self.schedule.warmup_steps, self.schedule.min_lr_ratio
        if step < warmup:
            return (step + 1) / warmup
        if self.schedule.decay == "none":
            return 1.0
        done = min(1.0, (step - warmup) / max(1, self.steps - 1 - warmup))
        left = 1 - done if self.schedule.decay == "linear" else (1 + math.cos(math.pi * done)) / 2
        return floor + (1 - floor) * left
