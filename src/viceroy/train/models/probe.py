"""Finds out how a model of `transformers` treats packed rows and its logits, by running it on a few tokens.

The controller does this once, on the CPU, and the run's log keeps the answers. The model's own weights are
not needed: its parameters become views of a few random numbers, and of like layers only the first is run.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from viceroy.train.models import skeleton
from viceroy.train.models.network import Network
from viceroy.train.models.packing import Packing

_FIRST, _SECOND = 6, 10  # The lengths of the two conversations.
_WINDOW = 4  # Shorter than either, so that a sliding window shows.
_WINDOWS = "sliding_window", "attention_chunk_size"
_POOL = 1 << 20
_TOLERANCE = 1e-4


class Findings(NamedTuple):
    """The defaults are safe for any model. `Architecture` describes the last three."""

    causal: bool = True
    packs: bool = False
    flash: bool = False
    plain_head: bool = False


def _give_values(model: nn.Module) -> None:
    generator = torch.Generator().manual_seed(0)

    @functools.cache
    def pool(bits: int, size: int) -> Tensor:
        return torch.randn(size, generator=generator) / 2 ** (bits / 2)

    for number, parameter in enumerate(model.parameters()):
        shape, offset = parameter.shape, number * 16
        if len(shape) < 2:
            values = torch.rand(shape, generator=generator) / 2 + 0.5
        elif shape.numel() + offset <= _POOL:
            values = pool(shape[-1].bit_length(), _POOL)[offset:][: shape.numel()].view(shape)
        else:  # Each row is the one before it, shifted by one.
            numbers = pool(shape[-1].bit_length(), _POOL * (1 + (sum(shape) + offset) // _POOL))
            values = numbers.as_strided(shape, [1] * len(shape), offset)
        torch.utils.swap_tensors(parameter, nn.Parameter(values.to(parameter.dtype), requires_grad=False))


def _skip_repeats(model: Any) -> None:
    """A block that is like an earlier one passes on the output of the block before it."""
    listed = getattr(model.config.get_text_config(), "layer_types", None) or ()
    last: list[Any] = [None]
    seen, before = set(), None
    for name, block in skeleton.blocks_of(model).items():
        stack, _, index = name.rpartition(".")
        switches = [
            (
                type(module),
                [(key, v) for key, v in vars(module).items() if v is None or type(v) in (bool, str)],
            )
            for module in block.modules()
        ]
        layer_type = listed[int(index)] if int(index) < len(listed) else None
        kind = repr((stack, layer_type, switches, [parameter.shape for parameter in block.parameters()]))
        if kind in seen and type(block) is before:
            block.forward = lambda *_, **__: last[0]
        block.register_forward_hook(lambda _, __, output: last.__setitem__(0, output))
        seen.add(kind)
        before = type(block)


def _same(one: Tensor, other: Tensor) -> bool:
    return bool((one - other).norm() <= _TOLERANCE * other.norm())


class _Trial:
    def __init__(self, settings: Any, remote: bool, revision: str) -> None:
        text = settings.get_text_config()
        for name in _WINDOWS:
            if getattr(text, name, None):
                setattr(text, name, _WINDOW)
        self._model = model = skeleton.build(settings, remote, revision, experts="eager").eval()
        _give_values(model)
        _skip_repeats(model)
        self._embedded: list[Tensor] = []
        self._projected: list[Tensor] = []
        model.get_input_embeddings().register_forward_hook(self._watch_embedding)
        self._head: Any = model.get_output_embeddings()
        is_linear = type(self._head) is nn.Linear
        if is_linear:
            self._head.forward = self._project
        self._tokens = torch.arange(100, 100 + _FIRST + _SECOND)[None]
        positions = torch.cat([torch.arange(_FIRST), torch.arange(_SECOND)])[None]
        self._packing = Packing.of_positions(positions, torch.device("cpu"))
        self._alone = self._network()(self._tokens[:, _FIRST:])

    def _network(self, flash: bool = False, plain_head: bool = False) -> Network:
        return Network(self._model, packs=True, flash=flash, plain_head=plain_head)

    def _watch_embedding(self, module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        self._embedded.append(output.detach().requires_grad_())
        return self._embedded[-1].clone()

    def _project(self, hidden: Tensor) -> Tensor:
        """Stands in for the output layer. Its logits are large enough to show any capping."""
        logits = 10 * hidden[..., torch.arange(self._head.out_features) % hidden.shape[-1]]
        self._projected.append(logits.detach().clone())
        return logits

    def _influence(self, logits: Tensor) -> Tensor:
        """How much those logits of the last pass depend on each token. A masked one gets exactly zero."""
        (gradient,) = torch.autograd.grad(logits.square().sum(), self._embedded[-1])
        return gradient.abs().sum(-1).flatten()

    def sees_ahead(self) -> bool:
        other = torch.cat([self._tokens[:, :_FIRST], self._tokens[:, _FIRST:] + _SECOND], 1)
        one, changed = (self._network()(each)[:, :_FIRST] for each in (self._tokens, other))
        return bool((changed - one).norm() > 10 * _TOLERANCE * one.norm())

    def keeps_apart(self, flash: bool = False) -> bool:
        second = self._network(flash)(self._tokens, None, self._packing)[:, _FIRST:]
        return _same(second, self._alone) and not self._influence(second)[:_FIRST].any()

    def takes_flash(self) -> bool:
        usual = self._model.config._attn_implementation
        try:
            self._network(flash=True).train()(self._tokens, None, self._packing)  # It may ask for dropout.
            self._model.eval()
            return bool(self._model._supports_flash_attn) and self.keeps_apart(flash=True)
        finally:
            self._model.eval().config._attn_implementation = usual

    def has_plain_head(self) -> bool:
        self._projected.clear()
        logits = self._network()(self._tokens)
        if len(self._projected) != 1 or not torch.equal(logits, self._projected[0]):
            return False
        # The rest of the model must also put up with our stand-in for the output layer.
        self._network(plain_head=True).model(input_ids=self._tokens, use_cache=False)
        return True


def _holds(question: Callable[[], bool]) -> bool:
    try:
        return question()
    except Exception:  # A model may fail in any way on what it was not written for.
        return False


def probe(settings: Any, remote: bool, revision: str) -> Findings:
    """It changes `settings`."""
    with contextlib.suppress(Exception), torch.random.fork_rng([]):  # Some models run only on a GPU.
        trial = _Trial(settings, remote, revision)
        causal, packs = not _holds(trial.sees_ahead), _holds(trial.keeps_apart)
        return Findings(causal, packs, packs and _holds(trial.takes_flash), _holds(trial.has_plain_head))
    return Findings()
