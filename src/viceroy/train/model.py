"""The Llama 3 architecture, with the parameter names and rotary convention of Hugging Face's Llama."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from viceroy.train.config import Config, Shape
from viceroy.train.weights import fill, random_rows

TEMPERATURE = 0.7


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

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Attends over `x` [batch, length, dim], with these rotary tables."""
        heads = (*x.shape[:2], -1, self.head_dim)
        q = _rotate(self.q_proj(x).view(heads), cos, sin).transpose(1, 2)
        k = _rotate(self.k_proj(x).view(heads), cos, sin).transpose(1, 2)
        v = self.v_proj(x).view(heads).transpose(1, 2)
        if q.is_cuda and q.dtype == torch.float32:
            # The fused fp32 kernel takes no grouped queries, and the fallback's memory is quadratic.
            k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.shape[1] != k.shape[1])
        out: Tensor = self.o_proj(mixed.transpose(1, 2).flatten(2))
        return out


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

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """The residual stream after this layer."""
        x = x + self.self_attn(_narrow(self.input_layernorm(x)), cos, sin)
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

    def forward(self, tokens: Tensor) -> Tensor:
        """The hidden states [batch, length, dim] for tokens [batch, length]."""
        cos, sin = _rotary_tables(tokens.shape[1], self.shape, tokens.device)
        x = self.embed_tokens(tokens)
        for layer in self.layers:
            x = checkpoint(layer, x, cos, sin, use_reentrant=False) if self.recompute else layer(x, cos, sin)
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

    def compile_parts(self) -> None:
        """The layers share one graph, so this takes no longer for a deep model."""
        for part in (*self.model.layers, self.loss):
            part.compile()

    def forward(self, tokens: Tensor, targets: Tensor | None = None) -> Tensor:
        """Logits [batch, length, vocabulary] for tokens [batch, length], or with targets their mean loss."""
        x = self.model(tokens)
        logits = self.lm_head(x) if self.lm_head else F.linear(x, self.model.embed_tokens.weight)
        out: Tensor = logits if targets is None else self.loss(logits, targets)
        return out


def build_model(shape: Shape, seed: int, device: torch.device | str, initialise: bool = True) -> Llama:
    """Unsharded. The same weights for a seed on any device or, for a replica that will heal, zeros."""
    model = Llama(shape)
    fill(model, torch.device(device), random_rows(shape, seed) if initialise else None)
    return model


def build_optimizer(model: nn.Module, config: Config) -> torch.optim.AdamW:
    """At the peak learning rate; the loop applies `config.lr_factor`."""
    values = config.optimizer
    matrices = [(".layers." in name, p) for name, p in model.named_parameters() if p.dim() > 1]
    groups = [  # A group's tensors must share a mesh, and under tensor parallelism the layers have their own.
        {"params": [p for inner, p in matrices if inner], "weight_decay": values.weight_decay},
        {"params": [p for inner, p in matrices if not inner], "weight_decay": values.weight_decay},
        {"params": [p for p in model.parameters() if p.dim() <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=values.lr, betas=values.betas, eps=values.eps, fused=True)


def next_token_loss(model: nn.Module, samples: Tensor | NDArray[np.int64]) -> Tensor:
    """Mean cross-entropy, in fp32, over samples [batch, seq_len + 1] held on any device."""
    tokens, device = torch.as_tensor(samples), next(model.parameters()).device
    if tokens.is_cpu and device.type != "cpu":  # A copy from ordinary memory would wait for the GPU.
        tokens = tokens.pin_memory().to(device, non_blocking=True)
    tokens = tokens.to(device)
    loss: Tensor = model(tokens[:, :-1], tokens[:, 1:])
    return loss


@torch.no_grad()
def mean_loss(model: nn.Module, samples: Tensor, at_once: int) -> float:
    """The mean loss over the samples, of which `at_once` go into each forward pass."""
    parts = samples.split(at_once)
    return sum(next_token_loss(model, part).item() * len(part) for part in parts) / len(samples)


@torch.no_grad()
def generate(
    model: nn.Module, prompt: Sequence[int], count: int, seq_len: int, seed: int, vocabulary: int = 256
) -> list[int]:
    """The `count` tokens that follow the prompt, without it. Each is drawn given the last `seq_len`."""
    device = next(model.parameters()).device
    generator = torch.Generator().manual_seed(seed)
    tokens = list(prompt or b"\n")
    start = len(tokens)
    for _ in range(count):
        logits = model(torch.tensor([tokens[-seq_len:]], device=device))[0, -1, :vocabulary].float().cpu()
        # A model that has diverged should show nonsense, not fail the run at its very end.
        odds = (logits / TEMPERATURE).nan_to_num().softmax(-1)
        tokens.append(int(torch.multinomial(odds, 1, generator=generator)))
    return tokens[start:]
