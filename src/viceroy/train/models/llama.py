"""The Llama 3 architecture, with the parameter names and rotary convention of Hugging Face's Llama."""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from viceroy.train import hub
from viceroy.train.config import Config, Shape
from viceroy.train.models import fp8, parallel
from viceroy.train.models.loss import HeadLoss
from viceroy.train.models.model import DTYPES, Model
from viceroy.train.models.packing import Packing, attend
from viceroy.train.models.weights import fill, random_rows, stored_rows


class Linear(nn.Linear):
    """A linear layer that starts on the meta device, and is not initialised."""

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias, "meta")

    def reset_parameters(self) -> None:
        """Does nothing. Even on the meta device, initialising would slow a restart."""


class Embedding(nn.Embedding):
    """An embedding that is not initialised."""

    def reset_parameters(self) -> None:
        """Does nothing, since `weights.fill` sets the values."""


def _norm(shape: Shape) -> nn.RMSNorm:
    return nn.RMSNorm(shape.dim, shape.norm_eps, device="meta")


@functools.lru_cache(maxsize=4)
def _rotary_tables(length: int, shape: Shape, device: torch.device) -> tuple[Tensor, Tensor]:
    """Cosines and signed sines, [length, 1, head_dim]. They are not buffers, so there is nothing to heal."""
    with torch.inference_mode(False):  # A table first made for evaluation must serve training too.
        speeds = shape.rope_theta ** (
            -torch.arange(0, shape.head_dim, 2, dtype=torch.float64) / shape.head_dim
        )
        turns = speeds * shape.rope_context / (2 * math.pi)
        kept = ((turns - shape.rope_low) / (shape.rope_high - shape.rope_low)).clamp(0, 1)
        speeds = torch.lerp(speeds / shape.rope_factor, speeds, kept)
        angles = torch.arange(length, dtype=torch.float64)[:, None, None] * speeds
        cos, sin = angles.cos().float(), angles.sin().float()
        return torch.cat([cos, cos], -1).to(device), torch.cat([-sin, sin], -1).to(device)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin).to(x.dtype)


def _narrow(x: Tensor) -> Tensor:
    """Autocast would make, and keep for the backward pass, a copy for each projection."""
    kind = x.device.type
    return x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x


class Attention(nn.Module):
    """Causal self-attention with grouped queries and rotary embeddings."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_dim = shape.head_dim
        self.q_proj = Linear(shape.dim, shape.heads * shape.head_dim, shape.attention_bias)
        self.k_proj = Linear(shape.dim, shape.kv_heads * shape.head_dim, shape.attention_bias)
        self.v_proj = Linear(shape.dim, shape.kv_heads * shape.head_dim, shape.attention_bias)
        self.o_proj = Linear(shape.heads * shape.head_dim, shape.dim, shape.attention_bias)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, packing: Packing | None) -> Tensor:
        """Attends over `x` [batch, length, dim], with these rotary tables."""
        heads = (*x.shape[:2], -1, self.head_dim)
        q = _rotate(self.q_proj(x).view(heads), cos, sin)
        k = _rotate(self.k_proj(x).view(heads), cos, sin)
        v = self.v_proj(x).view(heads)
        # Rotations tell only distances, so they need not start again with each conversation.
        mixed = attend(q, k, v, packing) if packing else self._attend_in_rows(q, k, v)
        out: Tensor = self.o_proj(mixed.flatten(2))
        return out

    @staticmethod
    def _attend_in_rows(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        if q.is_cuda and q.dtype == torch.float32:
            # The fused fp32 kernel takes no grouped queries, and the fallback's memory is quadratic.
            k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.shape[1] != k.shape[1])
        return mixed.transpose(1, 2)


class SwiGLU(nn.Module):
    """The gated feed-forward block."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = Linear(shape.dim, shape.hidden_dim, shape.mlp_bias)
        self.up_proj = Linear(shape.dim, shape.hidden_dim, shape.mlp_bias)
        self.down_proj = Linear(shape.hidden_dim, shape.dim, shape.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        """Applies the block at each position."""
        out: Tensor = self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
        return out


class Layer(nn.Module):
    """Attention and the feed-forward block, each with its norm and residual connection."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        # In order of use, so that gradients become ready in the reverse order of `parameters()`.
        self.input_layernorm = _norm(shape)
        self.self_attn = Attention(shape)
        self.post_attention_layernorm = _norm(shape)
        self.mlp = SwiGLU(shape)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, packing: Packing | None) -> Tensor:
        """The residual stream after this layer."""
        x = x + self.self_attn(_narrow(self.input_layernorm(x)), cos, sin, packing)
        out: Tensor = x + self.mlp(_narrow(self.post_attention_layernorm(x)))
        return out


class Decoder(nn.Module):
    """The embedding, the layers and the final norm."""

    def __init__(self, shape: Shape, recompute: bool) -> None:
        super().__init__()
        self.shape, self.recompute = shape, recompute
        self.embed_tokens = Embedding(shape.vocab_size, shape.dim, device="meta")
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.layers))
        self.norm = _norm(shape)
        self.for_attention: Callable[[Packing], Packing] = lambda packing: packing
        """Under tensor parallelism, attention sees the rows of its whole group."""

    def forward(self, tokens: Tensor, packing: Packing | None) -> Tensor:
        """The hidden states [batch, length, dim] for tokens [batch, length]."""
        cos, sin = _rotary_tables(tokens.shape[1], self.shape, tokens.device)
        x = self.embed_tokens(tokens)
        rest = cos, sin, packing and self.for_attention(packing)
        for layer in self.layers:
            x = checkpoint(layer, x, *rest, use_reentrant=False) if self.recompute else layer(x, *rest)
        out: Tensor = self.norm(x)
        return out


class CrossEntropy(nn.Module):
    """The loss as a module, so that it can be compiled by itself."""

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The mean loss, in fp32."""
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


class Llama(nn.Module):
    """The model. It is made on the meta device: shard it if you wish, and then call `weights.fill`."""

    def __init__(self, shape: Shape, recompute: bool = False) -> None:
        super().__init__()
        self.model = Decoder(shape, recompute)
        self.lm_head = None if shape.tied else Linear(shape.dim, shape.vocab_size)
        self.loss = CrossEntropy()
        self._masked_loss = HeadLoss()

    def compile_parts(self) -> None:
        """The layers share one graph, so this takes no longer for a deep model."""
        for part in (*self.model.layers, self.loss):
            part.compile()
        self._masked_loss = HeadLoss(compiled=True)

    def forward(
        self, tokens: Tensor, targets: Tensor | None = None, packing: Packing | None = None
    ) -> Tensor:
        """Logits [batch, length, vocabulary] for tokens [batch, length], or with targets their mean loss."""
        x = self.model(tokens, packing)
        if packing and targets is not None:
            return self._masked_loss(
                x, (self.lm_head or self.model.embed_tokens).weight, None, targets, packing
            )
        logits = self.lm_head(x) if self.lm_head else F.linear(x, self.model.embed_tokens.weight)
        out: Tensor = logits if targets is None else self.loss(logits, targets)
        return out


class OwnLlama(Model):
    """A preset, or a pretrained Llama that has nothing which `Llama` lacks."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.network = self.module = self._llama = Llama(config.shape, config.recompute)
        if config.precision == "fp8":
            fp8.convert(self._llama.model.layers, config.fp8_recipe)
        if config.compile:
            self._llama.compile_parts()

    def shard(self, device: torch.device) -> None:
        """With FSDP2 and, if asked, tensor parallelism."""
        if self.config.tensor_parallel > 1:
            parallel.split_llama(self._llama, device, self.config.tensor_parallel)
        else:
            parallel.shard_blocks(self._llama, self._llama.model.layers, device)

    def load(self, device: torch.device, blank: bool) -> None:
        """Each rank reads or draws only its own rows."""
        config = self.config
        if blank:
            fill(self._llama, device, None)
        elif config.pretrained:
            fill(
                self._llama,
                device,
                stored_rows(hub.weight_files(config.model, config.shape, config.revision)),
            )
        else:
            fill(self._llama, device, random_rows(config.shape, config.seed))

    def parts(self, adapter: bool) -> list[dict[str, Tensor]]:
        """Each tensor is a part."""
        return [{name: weight} for name, weight in self._llama.state_dict(keep_vars=True).items()]

    def stored(self, part: dict[str, Tensor], adapter: bool, dry: bool) -> dict[str, Tensor]:
        """The names are those of `transformers` already."""
        return {name: weight.to(DTYPES[self.config.export.dtype]) for name, weight in part.items()}
