"""What the fork server of the trainers and the evaluator imports."""

from viceroy.train.config import Config


def preload_for(config: Config) -> list[str]:
    """The modules that make a start slow, so that a restart finds them loaded."""
    module = config.architecture.module
    wanted = {
        "viceroy.train.warm": True,
        "viceroy.train.warm_compiler": config.compile,
        "viceroy.train.warm_transformers": config.uses_transformers,
        "viceroy.train.warm_peft": config.lora,
        "viceroy.train.warm_torchao": config.precision == "fp8",
        module: module.startswith("transformers.models."),  # A model's own code runs only in the trainers.
    }
    return [name for name, is_used in wanted.items() if is_used]
