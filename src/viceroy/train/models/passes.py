"""What is done with either model's network: its optimizer, its loss, and a sample of its text."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from viceroy._base.tensors import sum_over_ranks
from viceroy.train.config import Config
from viceroy.train.data import Samples
from viceroy.train.models.packing import Packing

TEMPERATURE = 0.7


def build_optimizer(model: nn.Module, config: Config) -> torch.optim.AdamW:
    """At the peak learning rate; the loop applies `config.lr_factor`."""
    values = config.optimizer
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    matrices = [(".layers." in name, p) for name, p in trained.items() if p.dim() > 1]
    groups = [  # A group's tensors must share a mesh, and under tensor parallelism the layers have their own.
        {"params": [p for inner, p in matrices if inner], "weight_decay": values.weight_decay},
        {"params": [p for inner, p in matrices if not inner], "weight_decay": values.weight_decay},
        {"params": [p for p in trained.values() if p.dim() <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=values.lr, betas=values.betas, eps=values.eps, fused=True)


def next_token_loss(model: nn.Module, samples: Samples) -> Tensor:
    """Mean cross-entropy over the trained targets, in fp32, for samples held on any device."""
    device = next(model.parameters()).device
    packing, samples = Packing.of(samples, device), samples.to(device)
    loss: Tensor = model(samples.inputs, samples.targets, packing)
    return loss


@torch.no_grad()
def mean_loss(model: nn.Module, samples: Samples, at_once: int, rank: int = 0, ranks: int = 1) -> float:
    """The mean loss over the trained tokens. All ranks call it, and each takes `at_once` rows in a pass."""
    total, first = 0.0, 0
    while first < len(samples):
        rows = max(1, min(at_once, (len(samples) - first) // ranks))
        part = samples[first + rank * rows : first + (rank + 1) * rows]
        # A rank for which no row is left still has its part in the others' collectives.
        loss = next_token_loss(model, part or samples[:1]).item()
        total += loss * part.trained if part else 0
        first += rows * ranks
    return sum_over_ranks([total], ranks, next(model.parameters()).device)[0] / samples.trained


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
