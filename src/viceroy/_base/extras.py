"""The optional parts, as pyproject.toml has them, and the command that installs each."""

import shlex
import sys

EXTRAS = {
    "figures": ["matplotlib>=3.10"],
    "fp8": ["torchao>=0.18"],
    "kubernetes": ["kubernetes>=31"],
    "mlflow": ["mlflow>=3"],
    "models": ["transformers>=5.27,<6", "peft>=0.22"],
    "opentelemetry": ["opentelemetry-sdk>=1.27", "opentelemetry-exporter-otlp-proto-http>=1.27"],
    "s3": ["s3fs>=2024.6"],
    "show": ["torchshow>=0.5"],
    "skypilot": ["skypilot>=0.14"],
    "tensorboard": ["tensorboard>=2.16"],
    "titan": ["torchtitan==0.3.0"],
    "wandb": ["wandb>=0.19"],
}


def install_command(extra: str) -> str:
    """The command that installs an optional part.

    It names the packages, since no index has Viceroy, and this Python, since `pip` may be another's.
    """
    return shlex.join([sys.executable, "-m", "pip", "install", *EXTRAS[extra]])
