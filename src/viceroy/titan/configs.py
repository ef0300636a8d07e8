"""TorchTitan's settings, from its own command line."""

import contextlib
import json
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torchtitan.config import ConfigManager
from torchtitan.tools.logging import init_logger

from viceroy import ft
from viceroy.actor import config as actor_config
from viceroy.titan.overrides import adapt
from viceroy.train.data import cache, sources, tokenizer

_SAMPLE_FILES = 64


def parse(arguments: Sequence[str]) -> Any:
    """The config that TorchTitan's flags describe, fit for this machine. It also starts TorchTitan's log.

    Of a flag that is given twice, the last counts. Each run has a `--dump_folder` of its own by default,
    since TorchTitan goes on from whatever checkpoint it finds there.
    """
    init_logger()
    if seat := ft.launcher.seat:
        _name_in_log(seat)
    folder = ["--dump_folder", f"runs/titan-{seat.job}"] if seat else []
    config = ConfigManager().parse_args([*folder, *arguments])
    adapt(config)
    return config


def _name_in_log(seat: ft.Seat) -> None:
    actor_config.prefix_python_logs_with_actor = False  # A trainer's full name is two lines long.
    log = logging.getLogger()
    log.setLevel(logging.WARNING if seat.rank else logging.INFO)
    for handler in log.handlers:
        handler.setFormatter(logging.Formatter(f"[titan, replica {seat.replica}] %(levelname)s %(message)s"))


def sample_data() -> list[str]:
    """Flags for a tokenizer of bytes and a megabyte or two of Python's own source, which need no network.

    They stand in for the test assets that TorchTitan's debug configs name and its wheel leaves out.
    """
    folder = cache.folder() / "titan-sample"
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            _write_sample(temporary := Path(scratch, "draft"))
            with contextlib.suppress(OSError):  # Another rank was quicker.
                temporary.rename(folder)
    flags = ["--hf_assets_path", str(folder / "tokenizer")]
    for loader in ("dataloader", "validator.dataloader"):
        flags += [f"--{loader}.dataset", "c4_test", f"--{loader}.dataset_path", str(folder / "text")]
    return flags


def _write_sample(folder: Path) -> None:
    for part in ("tokenizer", "text"):
        (folder / part).mkdir(parents=True)
    for name, content in tokenizer.files_for_bytes().items():
        (folder / "tokenizer" / name).write_bytes(content)
    with (folder / "text/data.json").open("w") as lines:
        for source in sources.standard_library()[:_SAMPLE_FILES]:
            for passage in Path(source.path).read_text("utf-8", "replace").split("\n\n\n"):
                print(json.dumps({"text": passage}), file=lines)
