"""Fine-tuning beside TRL, a LoRA replica's heal, and fp8 beside torchao in a plain loop."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
sys.path[1:1] = [str(ROOT / folder) for folder in ("bench", "bench/train", "examples")]
os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}

import on_gpu  # noqa: E402
import smollm  # noqa: E402
from rows import print_table  # noqa: E402

ON_CPU = {"loss": smollm.held_out_loss, "heal": smollm.heal}
ON_GPU = {"speed": on_gpu.speed, "compiled": on_gpu.compiled_speed, "fp8": on_gpu.fp8}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help=f"measure {', '.join(ON_GPU)}")
    parser.add_argument("--only", nargs="+", choices=[*ON_CPU, *ON_GPU])
    parser.add_argument("--trial", action="store_true", help="try the benchmark itself, on a tiny model")
    flags = parser.parse_args()
    names = flags.only or list(ON_GPU if flags.gpu else ON_CPU)
    if not flags.trial and not on_gpu.is_there():
        names = [name for name in names if name in ON_CPU]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"], os.environ["HF_HOME"] = folder, smollm.hub_cache()
        print_table(
            row
            for name in names
            for row in (
                ON_CPU[name](Path(folder)) if name in ON_CPU else ON_GPU[name](Path(folder), flags.trial)
            )
        )


if __name__ == "__main__":
    main()
