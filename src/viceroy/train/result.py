"""A finished replica's weights: their digest, their export, and their last evaluation.

All of the replica's ranks call each function. None of them holds more than one part of the model unsharded.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from viceroy._base.tensors import is_sharded
from viceroy.train import weight_files
from viceroy.train.config import Config
from viceroy.train.data import IGNORED, Samples
from viceroy.train.models.model import Model
from viceroy.train.models.passes import generate, mean_loss
from viceroy.train.weight_files import Contents, Entry, Places

SAMPLE_BYTES = 160
PROMPT_TOKENS = 24
MOST_REQUEST_TOKENS = 96
_STORED_TYPES = {
    torch.float64: "F64", torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16",
    torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8",
    torch.bool: "BOOL",
}  # fmt: skip


def _whole(tensor: Any) -> Tensor:
    gathered: Tensor = tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()
    return gathered


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def _placeholder(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def digest(weights: Mapping[str, Tensor]) -> str:
    """A hash of the weights, whatever their sharding."""
    total = hashlib.sha256()
    for name, weight in weights.items():
        total.update(name.encode())
        total.update(_bytes(_whole(weight)))
    return total.hexdigest()


def contents(model: Model, adapter: bool) -> Contents:
    """What `export` will give."""
    parts = []
    for part in model.parts(adapter):
        stored = model.stored({name: _placeholder(each) for name, each in part.items()}, adapter, dry=True)
        parts.append(
            [Entry(n, _STORED_TYPES[t.dtype], t.itemsize, tuple(t.shape)) for n, t in stored.items()]
        )
    return Contents(parts, model.descriptions(adapter))


@torch.no_grad()
def export(
    model: Model, adapter: bool, numbers: Sequence[int], places: Places | None, rank: int
) -> dict[str, bytes]:
    """Rank 0 writes those parts to their places. With no `places` it returns their bytes."""
    parts, frozen, gathered = model.parts(adapter), set(model.frozen()), []
    for number in numbers:  # The collectives come first, so that an error on rank 0 leaves no rank waiting.
        part = {}
        for name, tensor in parts[number].items():
            is_frozen = tensor in frozen
            whole = _placeholder(tensor) if is_frozen else _whole(tensor)
            if rank == 0:
                part[name] = whole if is_frozen else whole.cpu()
        gathered.append(part)
    if rank:
        return {}
    data = {
        name: _bytes(t) for part in gathered for name, t in model.stored(part, adapter, dry=False).items()
    }
    if places is None:
        return {name: bytes(each) for name, each in data.items()}
    weight_files.put(places, data)
    return {}


def _prompt(held_out: Samples) -> list[int]:
    """The start of a text, or a conversation's first request if that is short."""
    request = int((held_out.targets[0] != IGNORED).nonzero()[0]) + 1
    return held_out.inputs[0, : request if 1 < request <= MOST_REQUEST_TOKENS else PROMPT_TOKENS].tolist()


def evaluate(model: Model, config: Config, held_out: Samples, rank: int) -> dict[str, Any]:
    """The held-out loss, and a prompt and its continuation as tokens."""
    network, prompt, ranks = model.network.eval(), _prompt(held_out), config.procs_per_replica
    # Bytes leave most of a large preset's vocabulary unused.
    of_bytes = config.tokenizer == "bytes" and held_out.inputs.max() < 256
    vocabulary, count = (256, SAMPLE_BYTES) if of_bytes else (config.vocab_size, SAMPLE_BYTES // 4)
    try:
        with torch.compiler.set_stance("force_eager"):  # Each new length would be compiled anew.
            loss = mean_loss(network, held_out, config.micro_batch // ranks, rank, ranks)
            sample = generate(network, prompt, count, config.seq_len, config.seed, vocabulary)
    finally:
        network.train()
    return {"loss": loss, "prompt": prompt, "sample": sample}
