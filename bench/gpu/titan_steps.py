"""TorchTitan's step times, under `viceroy run --replicas 1`: titan_steps.py FILE plain|ft FLAVOR [FLAG...]"""

import sys
import time

import torch

from viceroy import titan

path, engine, flavor, *flags = sys.argv[1:]


def main() -> None:
    from torchtitan.models.common.attention import ScaledDotProductAttention
    from torchtitan.models.llama3 import model_registry

    config = titan.parse(
        ["--module", "llama3", "--config", "llama3_debugmodel", *titan.sample_data(), *flags]
    )
    if flavor != config.model_spec.flavor:
        config.model_spec = model_registry(flavor)
        getattr(config.loss, "loss_fn", config.loss).global_vocab_size = config.model_spec.model.vocab_size
    # As in the other loops: nothing is recomputed, and attention is causal over the whole sample.
    config.activation_checkpoint = None
    for layer in config.model_spec.model.layers:
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
    trainer = titan.Trainer(config) if engine == "ft" else config.build()

    def note_time(*_: object) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        with open(path, "a") as times:
            print(time.time(), file=times)

    trainer.optimizers.register_step_post_hook(note_time)
    trainer.train()


main()
