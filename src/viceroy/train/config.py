"""What a training run is: its settings, the presets behind them, and which values are possible."""

import math
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

from viceroy import ft
from viceroy._base import urls
from viceroy._base.usage import UsageError, fraction, multiple, positive, within
from viceroy.settings.run import RunConfig
from viceroy.settings.schema import Settings, between, positive_up_to, setting

MICRO_BATCHES = 12  # In a step by default: they divide evenly among 4 replicas and among any survivors.
MAX_MICRO_BATCHES = 65_536
MAX_PARAMETERS = 10**11
# Raise it when the same paths would give other tokens. Runs and prepared folders keep their own.
# Format 1 reads every file of a folder, splits special tokens, and takes less for JSON.
# Format 3 adds samples whose tokens have masks.
DATA_FORMAT = 3


@dataclass(frozen=True)
class Shape(Settings):
    """The `[shape]` table: the architecture of a Llama."""

    TABLE = "shape"

    dim: int = setting(range=between(2, 65_536))
    layers: int = setting(range=between(1, 1024))
    heads: int = setting(range=between(1, 1024))
    kv_heads: int = setting(range=between(1, 1024))
    hidden_dim: int = setting(range=between(1, 262_144))
    vocab_size: int = setting(256, range=between(256, 1_048_576))
    rope_theta: float = setting(500_000.0, range=between(1, 10**12))
    norm_eps: float = setting(1e-5, range=positive_up_to(1))
    head_size: int = setting(0, range=between(0, 4096))  # Zero stands for dim / heads.
    tied: bool = False  # The output layer is the embedding.
    attention_bias: bool = False
    mlp_bias: bool = False
    # The length that it was made for. It is only passed on to `config.json`.
    context: int = setting(0, range=between(0, 10**9))
    # Rotations are slowed by `rope_factor`. With a `rope_context`, as in Llama 3, only those that turn fewer
    # than `rope_low` times in it are slowed in full, and those that turn over `rope_high` times not at all.
    rope_factor: float = setting(1.0, range=between(1, 10**6))
    rope_context: int = setting(0, range=between(0, 10**9))
    rope_low: float = 1.0
    rope_high: float = 4.0

    def __post_init__(self) -> None:
        super().__post_init__()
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
        """The width of one attention head."""
        return self.head_size or self.dim // self.heads

    @property
    def parameters(self) -> int:
        """How many numbers the model has."""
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
class Architecture(Settings):
    """What the controller has found out about a model of `transformers`. It is empty for our own Llama.

    The run's log keeps it, so every trainer of every launch builds and runs the model in the same way.
    """

    TABLE = "architecture"

    config: str = setting("", parse=lambda name, value: str(value))
    """The text of its `config.json`."""
    module: str = setting("", parse=lambda name, value: str(value))
    remote: bool = False
    """Whether its code comes with it, and not with `transformers`."""
    revision: str = setting("", parse=lambda name, value: str(value))
    """Its commit on the hub."""
    files: tuple[str, ...] = ()
    """Those that hold its weights. With none, it starts from random ones."""
    wide: tuple[str, ...] = ()
    """The tensors that those have in fp32 among narrower ones, as `hub.in_any_layer` names them."""
    unused: int = 0
    """How many stored tensors the model has no place for."""
    parameters: int = 0
    trained: int = 0
    """How many parameters are trained. With LoRA they are the adapter's."""
    multiplied: int = 0
    """How many of them each token is multiplied with."""
    attention_width: int = 0
    layers: int = 0
    vocab_size: int = 0
    context: int = 0
    extends: bool = False
    """Whether it also takes more tokens than `context`."""
    packs: bool = False
    """Whether it keeps the conversations of a packed row apart."""
    flash: bool = False
    """Whether `packing.attend` gives the same results as its own attention."""
    plain_head: bool = False
    """Whether its logits are a linear layer's output, with no scaling or capping."""

    def flops_per_token(self, seq_len: int) -> int:
        """As in `Shape`. A frozen weight needs no gradient, which saves a third."""
        weights = (
            6 * self.multiplied if self.trained == self.parameters else 4 * self.multiplied + 6 * self.trained
        )
        return weights + 12 * self.attention_width * seq_len


@dataclass(frozen=True)
class Export(Settings):
    """The `[export]` table: how the final model is stored."""

    TABLE = "export"

    dtype: Literal["fp32", "bf16", "fp16"] = "fp32"
    shard_gb: float = setting(0.0, range=between(0, 10**6))  # Zero stands for one file of any size.


@dataclass(frozen=True)
class Optimizer(Settings):
    """The `[optimizer]` table: AdamW, and the clipping of gradients."""

    TABLE = "optimizer"

    lr: float = setting(range=positive_up_to(10), synonym="learning_rate")
    betas: tuple[float, float] = setting((0.9, 0.95), range=fraction)
    eps: float = setting(1e-8, range=positive_up_to(1))
    weight_decay: float = setting(0.1, range=between(0, 10))
    clip_norm: float = setting(1.0, range=positive_up_to(10**9))


@dataclass(frozen=True)
class Schedule(Settings):
    """The `[schedule]` table: how the learning rate changes over the run."""

    TABLE = "schedule"

    warmup_steps: int = setting(20, range=between(0, 10**9))
    decay: Literal["cosine", "linear", "none"] = "cosine"
    min_lr_ratio: float = setting(0.1, range=between(0, 1))


@dataclass(frozen=True)
class DiLoCo(ft.DiLoCo):
    """The `[diloco]` table: every field of `ft.DiLoCo` but `sync_every`, which is a flag."""

    sync_every: ClassVar[int]  # type: ignore[misc]  # A class variable is not a field.

    def __post_init__(self) -> None:
        positive("diloco.outer_lr", self.outer_lr, 10)
        fraction("diloco.outer_momentum", self.outer_momentum)
        within("diloco.blend", self.blend, 0, 1)

    def every(self, sync_every: int) -> ft.DiLoCo:
        """What `ft.Job` takes, for a sync after that many steps."""
        try:
            return ft.DiLoCo(sync_every, **asdict(self))
        except ValueError as error:
            raise UsageError(f"In [diloco], {error}.") from None


@dataclass(frozen=True)
class Preset:
    """A model that `--model` can name, with the settings that suit it."""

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
# For models from a folder or the hub, which bring their own shapes.
PRETRAINED = Preset(TINY.shape, Optimizer(lr=2e-5), 1, 1024, "auto")
ADAPTED = replace(PRETRAINED, optimizer=Optimizer(lr=2e-4, weight_decay=0.0))
UNTRAINED = replace(PRETRAINED, optimizer=Optimizer(lr=3e-4))


def _check_data_format(name: str, value: int) -> None:
    if value > DATA_FORMAT:
        raise UsageError(f"{name} {value} needs a newer Viceroy.")
    within(name, value, 1, DATA_FORMAT)


_MODELS = "the model's"


def pin_of(pins: Iterable[str], key: str) -> str:
    """What a run's `pins` have for that key, or no text."""
    return next((pin.rpartition("=")[2] for pin in pins if pin.rpartition("=")[0] == key), "")


@dataclass(frozen=True)
class Config(RunConfig):
    """Every setting of a run. `settings.make_config` builds one whose defaults suit the values given."""

    data: tuple[str, ...] = setting(
        (),
        "text, chats or tokens: files, folders, globs, URLs or a dataset's name on the hub",
        metavar="PATH",
        default_text="Python's source",
        spaces=True,
    )
    text_field: str = setting(
        "",
        "the key or column to train on, or those of a request and its answer",
        metavar="NAME[,NAME]",
        default_text="messages, text or another usual name",
    )
    mix: tuple[float, ...] = setting(
        (),
        "each --data path's share of the samples",
        metavar="WEIGHT[,WEIGHT...]",
        default_text="by size",
        range=positive_up_to(10**15),
        commas=True,
    )
    tokenizer: str = setting(
        "bytes",
        "a Hugging Face tokenizer, or bytes",
        metavar="NAME|PATH",
        default_text="the model's, or else bytes",
    )
    end_token: str = setting("", "it ends each document", metavar="TOKEN", default_text="the tokenizer's own")
    split_special_tokens: bool = setting(False, "a special token's name in a document is only text")
    pack: bool = True  # Whether a row may hold several conversations.
    data_format: int = setting(DATA_FORMAT, range=_check_data_format)
    # Each is KEY=VALUE, and keeps remote data, a tokenizer or a Llama as it was when the run began.
    pins: tuple[str, ...] = setting((), internal=True)
    model: str = setting(
        "tiny", f"{', '.join(PRESETS)}, or any causal language model of Hugging Face's", metavar="NAME|DIR"
    )
    trust_remote_code: bool = setting(False, "run the Python code that comes with the model")
    lora: int = setting(
        0,
        "freeze the model, and train a LoRA adapter of this rank",
        metavar="RANK",
        default_text="train all weights",
        range=between(0, 4096),
    )
    lora_alpha: float = setting(0.0, range=between(0, 10**6))
    lora_dropout: float = setting(0.0, range=fraction)
    lora_targets: tuple[str, ...] = setting((), commas=True)
    merge: bool = setting(False, "with --lora, also save the model with the adapter added in")
    router_loss: float = setting(1.0, range=between(0, 10**6))  # Times the weight that the model gives it.
    tensor_parallel: int = setting(
        1, "split attention and the MLP over this many of a replica's ranks", range=between(1, 64)
    )
    recompute: bool = setting(
        False, "keep only each layer's input, and compute the rest again in the backward pass"
    )
    compile: bool = setting(False, "run the layers and the loss through torch.compile")
    steps: int = setting(200, "optimizer steps", range=between(1, 10**9))
    epochs: float = setting(
        0.0,
        "passes over the data, in place of --steps",
        default_text="1 for chats on a pretrained model",
        range=between(0, 10**6),
    )
    eval_every: int = setting(
        0,
        "steps between evaluations on held-out data",
        metavar="STEPS",
        default_text="only at the end",
        range=between(0, 10**9),
    )
    sync: Literal["step", "diloco"] = setting(
        "step", "average gradients at every step, or weights every few steps"
    )
    sync_every: int = setting(20, "steps between DiLoCo's syncs", range=between(1, 10**6))
    micro_batch: int = setting(
        TINY.micro_batch,
        "samples in one forward pass of a replica",
        default_text=_MODELS,
        range=between(1, 65_536),
    )
    global_batch: int = setting(
        MICRO_BATCHES * TINY.micro_batch,
        "samples in a step",
        default_text=f"{MICRO_BATCHES} micro-batches",
        range=between(1, 1_048_576),
    )
    seq_len: int = setting(
        TINY.seq_len, "tokens in a sample", default_text=_MODELS, range=between(1, 131_072)
    )
    seed: int = setting(0, "decides the first weights and the order of samples", range=between(0, 2**63 - 1))
    exact: bool = setting(False, "end with the same bits, whatever the faults and the number of replicas")
    device: Literal["auto", "cpu", "gpu"] = setting("auto", "auto takes a GPU if there is one")
    precision: Literal["auto", "fp32", "bf16", "fp8"] = setting(
        "fp32", "of the forward and backward passes; auto is bf16 on a GPU that has it", default_text=_MODELS
    )
    fp8_recipe: Literal["tensorwise", "rowwise", "rowwise_with_gw_hp"] = "tensorwise"
    reduce_dtype: Literal["fp32", "bf16"] = setting("fp32", "of the gradients that replicas exchange")
    shape: Shape = TINY.shape
    architecture: Architecture = setting(Architecture(), internal=True)
    export: Export = Export()
    optimizer: Optimizer = TINY.optimizer
    schedule: Schedule = Schedule()
    diloco: DiLoCo = DiLoCo()  # type: ignore[call-arg]  # Mypy still counts `sync_every` as a field.

    def __post_init__(self) -> None:
        super().__post_init__()
        multiple("--global-batch", self.global_batch, "--procs-per-replica", self.procs_per_replica)
        multiple("--micro-batch", self.micro_batch, "--procs-per-replica", self.procs_per_replica)
        multiple("--global-batch", self.global_batch, "--micro-batch", self.micro_batch)
        within("--global-batch divided by --micro-batch", self.micro_batches, 1, MAX_MICRO_BATCHES)
        if self.mix and len(self.mix) != len(self.data):
            raise UsageError(
                f"--mix has {len(self.mix)} weights for {len(self.data)} --data paths; quote any glob."
            )
        self._check_model()
        if self.exact and (self.sync != "step" or self.reduce_dtype != "fp32"):
            raise UsageError("--exact needs --sync step, and has no use for --reduce-dtype.")
        if self.sync == "diloco" and self.diloco.quantise and self.reduce in ("nccl", "gloo"):
            raise UsageError(f"--reduce {self.reduce} cannot add up the 8-bit numbers of diloco.quantise.")
        if self.sync == "diloco":
            within("diloco.fragments", self.diloco.fragments, 1, self.sizes.layers + 2)
            multiple("--sync-every", self.sync_every, "diloco.fragments", self.diloco.fragments)
            within("diloco.delay", self.diloco.delay, 0, self.steps_in_round - 1)
            self.diloco.every(self.sync_every)  # `ft.DiLoCo` checks whatever else it requires.

    def _check_model(self) -> None:
        multiple("--procs-per-replica", self.procs_per_replica, "--tensor-parallel", self.tensor_parallel)
        if self.tensor_parallel > 1 and (self.uses_transformers or self.precision == "fp8"):
            raise UsageError(
                "--tensor-parallel needs a Llama, with no --lora and no fp8;"
                " --procs-per-replica shards any model."
            )
        multiple("shape.kv_heads", self.shape.kv_heads, "--tensor-parallel", self.tensor_parallel)
        multiple("shape.hidden_dim", self.shape.hidden_dim, "--tensor-parallel", self.tensor_parallel)
        if self.tensor_parallel > 1 and (self.shape.attention_bias or self.shape.mlp_bias):
            raise UsageError("--tensor-parallel needs a model with no biases.")
        if self.lora and not self.architecture.files:
            raise UsageError(f"--lora needs a pretrained model, and {self.model} starts from random weights.")
        if not self.lora and (self.merge or self.lora_alpha or self.lora_dropout or self.lora_targets):
            raise UsageError("--merge, lora_alpha, lora_dropout and lora_targets need --lora.")
        if self.lora:
            positive("lora_alpha", self.lora_alpha, 10**6)
        if self.pack and self.uses_transformers and not self.architecture.packs:
            raise UsageError(f"pack cannot be true, since {self.model} lets packed samples see each other.")
        if self.precision == "fp8" and self.device == "cpu":
            raise UsageError("--precision fp8 needs a GPU.")
        if self.precision == "fp8" and self.seq_len % 16:
            raise UsageError(
                f"--precision fp8 needs a --seq-len that is a multiple of 16, not {self.seq_len}."
            )

    def as_dict(self) -> dict[str, Any]:
        """It has either a `shape` or an `architecture`, and the URLs of its data have no secrets."""
        values = super().as_dict() | {"data": tuple(map(urls.for_log, self.data))}
        del values["shape" if self.uses_transformers else "architecture"]
        return values

    @staticmethod
    def as_logged(settings: dict[str, Any]) -> "Config":
        """Enough of a logged run's settings to show it. Its files and hosts need not be at hand."""
        names = (
            "model replicas spares procs_per_replica steps sync sync_every global_batch micro_batch seq_len"
            " epochs lora lora_alpha pack"
        )
        tables = {"shape": Shape, "architecture": Architecture, "diloco": DiLoCo}
        return Config(
            out=Path(settings.get("out", "")),
            **{name: settings[name] for name in names.split() if name in settings},
            **{name: kind(**settings[name]) for name, kind in tables.items() if name in settings},
        )

    @property
    def pretrained(self) -> bool:
        """Whether the model comes from a folder or the hub. That may hold no weights."""
        return self.model not in PRESETS

    @property
    def is_fine_tuning(self) -> bool:
        """Whether the run starts from weights that have been trained."""
        return bool(self.architecture.files) if self.uses_transformers else self.pretrained

    @property
    def revision(self) -> str:
        """The commit that the model had on the hub when the run began, or no text."""
        return self.architecture.revision or pin_of(self.pins, f"model {self.model}")

    @property
    def uses_transformers(self) -> bool:
        """Whether `transformers` builds the model. Otherwise it is our own Llama."""
        return bool(self.architecture.config)

    @property
    def sizes(self) -> Shape | Architecture:
        """Either has the model's `parameters`, `layers`, `vocab_size` and `flops_per_token`."""
        return self.architecture if self.uses_transformers else self.shape

    @property
    def vocab_size(self) -> int:
        """How many tokens the model knows."""
        return self.sizes.vocab_size

    @property
    def model_from_anywhere(self) -> str:
        """The model's name on the hub, or its folder's absolute path."""
        path = os.path.expanduser(self.model)
        return os.path.abspath(path) if os.path.isdir(path) else self.model

    @property
    def step_samples(self) -> int:
        """The samples in a step. In DiLoCo every replica takes the same number of micro-batches."""
        share = self.replicas if self.sync == "diloco" else 1
        return -(-self.micro_batches // share) * share * self.micro_batch

    @property
    def steps_in_round(self) -> int:
        """The steps from one commit to the next."""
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
