"""Which of the two kinds of model a run has."""

from viceroy.train.config import Config
from viceroy.train.models.llama import OwnLlama
from viceroy.train.models.model import Model


def make_model(config: Config) -> Model:
    """On the meta device. `config.precision` must not be `auto`."""
    if not config.uses_transformers:
        return OwnLlama(config)
    from viceroy.train.models.causal_lm import CausalLM  # Late, since `transformers` is an extra.

    return CausalLM(config)
