"""The subcommands that concern a training job from outside: `prepare`, `lighthouse`, `scale`, `export`."""

from __future__ import annotations

import argparse
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

from viceroy._base.text import check_utf8, printable
from viceroy._base.usage import UsageError, within
from viceroy.settings.flags import add_flags, flags_or_defaults
from viceroy.settings.run import RunConfig
from viceroy.storage.locations import Location, is_url
from viceroy.train.config import Config

# The settings of `viceroy train` that these commands have too.
_OF_LIGHTHOUSE = ("min_replicas", "keep_checkpoints", "absence_timeout", "silence_timeout", "step_timeout")
_OF_PREPARE = ("data", "text_field", "tokenizer", "end_token", "split_special_tokens")


def _local_path(text: str) -> Path:
    if is_url(text):
        raise argparse.ArgumentTypeError(f"it must be on this machine, and {text} is a URL")
    return Path(text)


def _lighthouse(flags: argparse.Namespace) -> int:
    from viceroy import ft
    from viceroy.ft.lighthouse import term_by_clock
    from viceroy.ft.seat import read_credentials

    if flags.address.startswith("tcp://") and not flags.credentials and not flags.trust_all_connections:
        raise UsageError("a tcp:// address needs --credentials DIR or --trust-all-connections.")
    every = flags.checkpoint_every or ("auto" if flags.checkpoints else "off")
    try:
        lighthouse = ft.Lighthouse(
            flags.job,
            flags.replicas,
            address=flags.address,
            network=ft.Network(flags.credentials and read_credentials(flags.credentials)),
            term=term_by_clock(),
            last={},
            checkpoints=flags.checkpoints,
            checkpoint_every=every,
            checkpoint_last=every not in ("off", "0"),
            resume=flags.resume,
            **flags_or_defaults(flags, RunConfig, _OF_LIGHTHOUSE),
        )
    except TypeError:
        raise UsageError("counts of replicas and steps cannot be negative or that large.") from None
    except (OSError, ValueError, RuntimeError) as error:
        raise UsageError(f"{error}.") from None
    print(f"Listening at {lighthouse.address}", file=sys.stderr, flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    from viceroy.runlog.events import as_line

    while True:
        for event in lighthouse.take_events(0.2):
            print(as_line({"time": time.time(), **event}), flush=True)
            if event["event"] == "commit":
                lighthouse.logged(event["round"])


def _scale(flags: argparse.Namespace) -> int:
    from viceroy.orchestrator import scale_socket

    scale_socket.scale(flags.out, flags.replicas)
    return 0


def _export(flags: argparse.Namespace) -> int:
    from viceroy.launch.resuming import last_start
    from viceroy.storage import checkpoint_store
    from viceroy.train import hub, resuming

    source, target = Location.of(flags.checkpoint), flags.file
    if os.path.lexists(target):
        raise UsageError(f"{target} exists already.")
    check_utf8("The file", target)
    if not is_url(source.text) and (start := last_start(out := Path(source.text), "")):
        # What the run's own folder holds may be from before its checkpoints went elsewhere.
        source = Location.of(resuming.earlier_settings(start, out).get("checkpoint_dir") or source)
    from safetensors.torch import save_file

    from viceroy.runlog.folder import write_model
    from viceroy.storage.checkpoint_files import read_model

    try:
        source = (
            checkpoint_store.published(source / "checkpoints")
            or checkpoint_store.published(source)
            or [source]
        )[-1]
        weights = read_model(source)
        if adapter := {hub.adapter_name(name): each for name, each in weights.items() if ".lora_" in name}:
            # The checkpoint of a script that uses PEFT has the frozen weights too, and stays as it is.
            weights = adapter if not any(".base_layer." in name for name in weights) else weights
        write_model(target, lambda temporary: save_file(weights, temporary, {"format": "pt"}))
    except Exception as error:  # Each store's library has errors of its own.
        raise UsageError(f"{error}.") from None
    print(printable(f"Wrote {len(weights)} tensors from {source} to {target}."))
    return 0


def _prepare(flags: argparse.Namespace) -> int:
    from viceroy._base.text import say
    from viceroy.train.data import prepared, tokenizer

    within("--jobs", flags.jobs, 1, 1024)
    given = argparse.Namespace(**flags_or_defaults(flags, Config, _OF_PREPARE))
    words = tokenizer.load(
        given.tokenizer, given.end_token, given.split_special_tokens, prepared.format_of(flags.out)
    )
    paths, kept = prepared.write_folder(
        flags.out,
        list(given.data),
        given.text_field,
        words,
        given.end_token,
        flags.jobs,
        lambda line: say(printable(line)),
    )
    earlier = f", {kept} of them from before" if kept else ""
    holds = f"holds {len(paths)} shard{'s' * (len(paths) != 1)}{earlier}"
    print(printable(f"{flags.out} {holds}. Give it as --data."))
    return 0


def add_training_commands(add: Callable[[str, str, object], argparse.ArgumentParser]) -> None:
    """Adds `lighthouse`, `scale`, `export` and `prepare`."""
    parser = add(
        "lighthouse",
        "Serve replicas that torchrun or another launcher starts, and print the events.",
        _lighthouse,
    )
    parser.add_argument("address", help="tcp://HOST:PORT, or ipc://@NAME for replicas on this machine")
    parser.add_argument("--replicas", type=int, required=True, metavar="N", help="how many are given work")
    parser.add_argument(
        "--job", default="job", metavar="NAME", help="the replicas' VICEROY_JOB (default: job)"
    )
    access = parser.add_mutually_exclusive_group()
    access.add_argument("--credentials", type=Path, metavar="DIR", help="admit only holders of these")
    access.add_argument("--trust-all-connections", action="store_true", help="admit anyone, unencrypted")
    parser.add_argument("--checkpoints", metavar="DIR|URL", help="one that the replicas see too")
    parser.add_argument("--checkpoint-every", metavar="STEPS|TIME", help="as in `viceroy train`")
    parser.add_argument("--resume", action="store_true", help="start from the newest checkpoint")
    add_flags(parser, RunConfig, _OF_LIGHTHOUSE)

    parser = add("scale", "Change the number of replicas of a run that is going.", _scale)
    parser.add_argument("out", type=Path, metavar="DIR", help="the run's --out")
    parser.add_argument("replicas", type=int, metavar="N")

    parser = add("export", "Write a checkpoint's weights as safetensors.", _export)
    parser.add_argument(
        "checkpoint", metavar="PATH", help="a checkpoint, or a run's folder or URL for its newest"
    )
    parser.add_argument("file", type=_local_path, metavar="FILE")

    parser = add(
        "prepare", "Tokenise text into shards. Run it again to go on after an interruption.", _prepare
    )
    add_flags(parser, Config, _OF_PREPARE)
    parser.add_argument("--out", type=_local_path, required=True, metavar="DIR")
    parser.add_argument(
        "--jobs", type=int, default=4, metavar="N", help="shards to make at once (default: 4)"
    )
