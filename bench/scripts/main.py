"""Unchanged scripts of each framework under `viceroy run`, with default settings, beside torchrun."""

import argparse
import importlib.util
import itertools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
sys.path[1:1] = [str(ROOT / folder) for folder in ("bench", "tests/integrations", "tests/support")]

from rows import Row, above, against, print_table  # noqa: E402
from stock_runs import HERE, TITAN, under_torchrun, under_viceroy  # noqa: E402

# The name in the table, the name under which the script reports, and the script.
FRAMEWORKS = {
    "transformers": ("Trainer", "plain", [HERE / "with_hf_trainer.py", "plain"]),
    "lightning": ("Lightning", "best", [HERE / "with_lightning.py", "lightning.pytorch", "best"]),
    "torchtitan": ("TorchTitan", "titan", [*TITAN, "--module", "llama3", "--config", "llama3_debugmodel"]),
}
KILLED_AT = (3, 5, 7, 8, 9)
LARGE = Path(__file__).with_name("large.py")
DEFAULT_SAVE_STEPS = 500
TIMED_STEPS = 36


def notes(folder: Path) -> list[list[str]]:
    """For each step that ended on rank 0: the script's name, the step, the time and the process."""
    return [line.split() for line in (folder / "steps.txt").read_text().splitlines()]


def ends(folder: Path) -> list[tuple[int, float]]:
    return [(int(step), float(when)) for _, step, when, _ in notes(folder)]


def until_next_step(folder: Path) -> list[float]:
    """From each kill until a restarted group has ended a step."""
    restarts = [float(note[2]) for before, note in itertools.pairwise(notes(folder)) if note[3] != before[3]]
    kills = [path.stat().st_mtime for path in folder.glob("killed *")]
    return [min(when for when in restarts if when > kill) - kill for kill in kills]


def small(folder: Path, framework: str, ranks: int) -> Iterator[Row]:
    title, name, script = FRAMEWORKS[framework]
    theirs, ours = folder / "torchrun", folder / "viceroy"
    began = time.time()
    under_torchrun(theirs, script, ranks)
    run = under_viceroy(ours, script, [f"{name} step {step}" for step in KILLED_AT], ranks=ranks)
    if len(run.all("restored")) != len(KILLED_AT):
        sys.exit(f"{title} was not restored after each kill:\n{run.output}")
    pairs = [
        pair
        for rank in range(ranks)
        for pair in zip(
            *(torch.load(each / f"weights-{name}-{rank}.pt") for each in (theirs, ours)), strict=True
        )
    ]
    apart = max((a - b).abs().max().item() for a, b in pairs if a.numel())
    found = f"Within {apart:.1g}" if apart else "The same bits"
    target = "The same bits", not apart
    yield Row(
        f"{title}, {ranks} ranks: weights after five kills", found, "torchrun with no fault", "", *target
    )
    if ranks == 2:
        what, cold = f"{title}: from a kill to the next step's end", [ends(theirs)[0][1] - began]
        yield against(what, until_next_step(ours), "torchrun's cold start", cold, 5)


def step_times(folder: Path, first: int, last: int) -> list[float]:
    times = dict(reversed(ends(folder)))
    return [times[step] - times[step - 1] for step in range(first, last + 1)]


def lost(folder: Path, step: int, usual: float) -> float:
    """The time from a kill after that step until the next one's end, less a usual step."""
    return dict(ends(folder))[step + 1] - (folder / f"killed large step {step}").stat().st_mtime - usual


def large(folder: Path) -> Iterator[Row]:
    """torchrun is killed one step after its checkpoint, which is its best case."""
    theirs, ours = folder / "torchrun", folder / "viceroy"
    os.environ["PYTHONPATH"] = os.pathsep.join([str(HERE), os.environ.get("PYTHONPATH", "")])
    last, saved = 30 + TIMED_STEPS, 4 + TIMED_STEPS  # Viceroy's first checkpoint is written by step 30.
    run = under_viceroy(ours, [LARGE, last + 4, DEFAULT_SAVE_STEPS], [f"large step {last + 1}"], ranks=1)
    if [event["tier"] for event in run.all("restored")] != ["memory"]:
        sys.exit(f"It was not restored from memory:\n{run.output}")
    under_torchrun(theirs, [LARGE, saved + 2, saved], 1, [f"large step {saved + 1}"])
    own, peer = (
        [statistics.mean(each)] for each in (step_times(ours, 31, last), step_times(theirs, 5, saved))
    )
    yield above(
        f"1B under Trainer: a fault-free step, the mean of {TIMED_STEPS}", own, "torchrun", peer, 0.01
    )
    own_lost, best = [lost(ours, last + 1, peer[0])], lost(theirs, saved + 1, peer[0])
    yield against(
        "Time lost to a kill, one step after torchrun's checkpoint", own_lost, "torchrun", [best], 10
    )
    usual = [best + (DEFAULT_SAVE_STEPS / 2 - 1) * peer[0]]
    yield against(
        "The same, halfway to Trainer's next checkpoint (computed)", own_lost, "torchrun", usual, 10
    )


def measure(options: argparse.Namespace) -> Iterator[Row]:
    if options.gpu:
        if torch.cuda.is_available() or options.anyway:
            with tempfile.TemporaryDirectory() as folder:
                yield from large(Path(folder))
        return
    for framework, ranks in itertools.product(options.only, options.ranks):
        if importlib.util.find_spec(framework):
            with tempfile.TemporaryDirectory() as folder:
                yield from small(Path(folder), framework, ranks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=FRAMEWORKS, default=list(FRAMEWORKS))
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4])
    parser.add_argument("--gpu", action="store_true", help="measure the 1B model under Trainer instead")
    parser.add_argument("--anyway", action="store_true", help="with --gpu: a toy model if there is no GPU")
    print_table(measure(parser.parse_args()))


if __name__ == "__main__":
    main()
