"""Imported by the trainers' fork server for a model of `transformers`, beside `warm`."""

import sys

from viceroy._base import gpu_driver

# `transformers` and PEFT would import it for quantised models, and that opens the GPU's driver.
sys.modules.setdefault("torchao", None)  # type: ignore[arg-type]

with gpu_driver.left_closed():
    from transformers import AutoConfig, AutoModelForCausalLM, GenerationMixin, PreTrainedModel  # noqa: F401

    import viceroy.train.models.causal_lm  # noqa: F401
