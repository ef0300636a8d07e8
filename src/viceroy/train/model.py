"""Where the first release had `build_model`, and where its example of GRPO imports it from."""

from viceroy.train.models.llama import build_model

__all__ = ["build_model"]
