"""What the checks against wrong arithmetic find, whom they blame, and what they cost."""

import argparse
import collections
import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import cloudpickle
import cost
import runs
import torch
from rows import Row, duration, print_table
from runs import Flip, Plan, findings

from viceroy.train.settings import make_config

cloudpickle.register_pickle_by_value(runs)

FLIP_EVERY = 3  # Steps.
BITS = [range(12), range(12, 23), *(range(bit, bit + 1) for bit in range(23, 32))]
ALARMS = ("suspended", "set_aside", "in_doubt", "wrong_sum", "parted", "unchecked")


def _draw_flips(count: int, replicas: int, draw: random.Random) -> tuple[Flip, ...]:
    flips = []
    for index in range(count):
        target = draw.choice(["weight", "moment", "gradient", "gradient"])
        place = "update" if target != "gradient" and draw.random() < 0.25 else "micro-batches"
        bit = draw.randrange(32) if target != "gradient" else draw.choice(draw.choice(BITS))
        flips.append(
            Flip(20 + FLIP_EVERY * index, draw.randrange(replicas), target, place, bit, draw.getrandbits(32))
        )
    return tuple(flips)


def _names_of(flip: Flip) -> set[tuple[int | None, int]]:
    """A flip in state is found after an update, or first by the next gradient if that is not finite."""
    after = flip.step - (flip.place != "update")
    steps = [flip.step] if flip.target == "gradient" else [after, after + 1]
    return {(replica, step) for replica in (flip.replica, None) for step in steps}


def flips(flags: argparse.Namespace) -> Iterator[Row]:
    each, seeds = flags.flips // 10, range(5)
    steps = 40 + FLIP_EVERY * each
    calm = [runs.run(1, Plan(steps, seed))[0][0]["loss"] for seed in seeds]
    outcomes: list[tuple[Flip, bool]] = []
    losses, unjust, ties = [], 0, 0
    for seed in seeds:
        for replicas in (2, 3):
            drawn = _draw_flips(each, replicas, random.Random(10 * seed + replicas))
            results, events = runs.run(replicas, Plan(steps, seed, flips=drawn))
            found, struck = findings(events), [flip for result in results for flip in result["struck"]]
            outcomes += [(each, not _names_of(each).isdisjoint(found)) for each in struck]
            guilty = set().union(*map(_names_of, struck))
            unjust += sum(blame[0] is not None and blame not in guilty for blame in found)
            ties += sum(replica is None for replica, _ in found)
            losses += [(result["loss"], calm[seed]) for result in results if result["loss"] is not None]
    yield Row(f"Healthy replicas blamed, in {len(outcomes):,} flips", str(unjust), "", "", "0", not unjust)
    state = [found for flip, found in outcomes if flip.target != "gradient"]
    shown = f"{sum(state)} of {len(state)}; for {ties} the job went back"
    yield Row("Flips in weights and moments that were found", shown, "", "", "all", all(state))
    for bits in BITS:
        some = [found for flip, found in outcomes if flip.target == "gradient" and flip.bit in bits]
        name = f"bit {bits[0]}" if len(bits) == 1 else f"bits {bits[0]} to {bits[-1]}"
        yield Row(f"Flips in a gradient that were found, {name}", f"{sum(some)} of {len(some)}")
    width, worst = max(calm) - min(calm), max(abs(own - peer) for own, peer in losses)
    shown = f"{worst:.4f}", f"Between five seeds {width:.4f}", f"{worst / width:.2f}", "below 1"
    yield Row("Largest change of a held-out loss from its fault-free run's", *shown, worst < width)


def chip(_flags: argparse.Namespace) -> Iterator[Row]:
    counts = []
    for onset in (5, 20, 35, 50):
        results, events = runs.run(3, Plan(onset + 80, bad_chip=(1, onset)))
        if [event["replica"] for event in events if event["event"] == "set_aside"] != [1]:
            raise RuntimeError(f"The bad chip was not set aside: {findings(events)}")
        counts.append(results[1]["wrong_batches"])
    shown = f"{min(counts)} to {max(counts)}", "", "", "200"
    yield Row("Micro-batches of a chip that is 1% wrong, until it is set aside", *shown, max(counts) <= 200)


def alarms(flags: argparse.Namespace) -> Iterator[Row]:
    if flags.gpu:
        what, events = (
            "1,000 bf16 steps of `small` with fused attention and `torch.compile`",
            _train_on_the_gpu(),
        )
    else:
        what, events = "10,000 steps with dropout", runs.run(2, Plan(10_000, dropout=0.1))[1]
    raised = collections.Counter(
        e["event"] for e in events if e["event"] in ALARMS and e.get("kind") not in ("silent", "stalled")
    )
    yield Row(f"False alarms in {what}", str(dict(raised) or 0), "", "", "0", not raised)


def _train_on_the_gpu() -> list[runs.Event]:
    with tempfile.TemporaryDirectory(prefix="viceroy-bench-") as folder:
        flags = (
            "--model small --device gpu --compile --replicas 2 --steps 1000 --global-batch 32 --micro-batch 4"
        )
        command = [sys.executable, "-m", "viceroy", "train", *flags.split(), "--out", f"{folder}/run"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return list(map(json.loads, Path(folder, "run/events.jsonl").read_text().splitlines()))


def checks(flags: argparse.Namespace) -> Iterator[Row]:
    if flags.gpu:
        what, target, device = "`llama3.2-1b` with 32,768 tokens", 0.025, torch.device("cuda", 0)
        config = make_config(model="llama3.2-1b", seq_len=2048, micro_batch=1, global_batch=16, replicas=1)
    else:
        what, target, device = "`small` on one core", 0.05, torch.device("cpu")
        usual = make_config(model="small")
        config = make_config(model="small", global_batch=usual.global_batch // usual.replicas, replicas=1)
        torch.set_num_threads(1)
    own, rest = cost.share_of_a_step(config, device)
    shown = duration(own), f"The rest {duration(rest)}", f"{own / rest:+.1%}", f"{target:+.1%}"
    yield Row(f"All checks in a replica's step of {what}", *shown, own <= target * rest)


def main() -> None:
    measurements = {each.__name__: each for each in (flips, chip, alarms, checks)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=measurements, default=list(measurements))
    parser.add_argument("--flips", type=int, default=1000)
    parser.add_argument("--gpu", action="store_true", help="measure alarms and checks on a GPU")
    flags = parser.parse_args()
    if flags.gpu and not torch.cuda.is_available():
        return print_table([])
    names = [name for name in flags.only if not flags.gpu or name in ("alarms", "checks")]
    print_table(row for name in names for row in measurements[name](flags))


if __name__ == "__main__":
    main()
