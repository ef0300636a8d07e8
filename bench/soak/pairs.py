"""Takes a run through pairs of faults, and judges its recoveries and its growth."""

import collections
import contextlib
import itertools
import random
import sys
import time
from collections.abc import Callable, Iterator

from faults import OUTAGE_SECONDS, Faults
from rows import Row, duration, spread
from runs import Run
from vitals import SLACK, Vitals


class Soak:
    """Pairs of faults from outside, while `--fault` causes others inside the trainers."""

    def __init__(self, replicas: int, run: Run, faults: Faults, rng: random.Random) -> None:
        self._replicas, self._run, self._faults, self._rng = replicas, run, faults, rng
        self._caused: collections.Counter[str] = collections.Counter()
        self._read, self._furthest, self._injected_at = 0, 0, 0.0
        self.vitals = Vitals()
        self.recoveries: list[tuple[float, list[str]]] = []

    @property
    def counts(self) -> collections.Counter[str]:
        return self._caused + collections.Counter(
            f"--fault {e['kind']}" for e in self._run.all("fault_injected")
        )

    def recover(self) -> float:
        """Waits until all replicas have taken part in three steps that the run never had.

        Returns how long the first of them came after this call, or after the last `--fault` before it.
        """
        began, waits = time.time(), []
        self._run.extend_patience()

        def whole() -> bool:
            if self._run.process.poll() is not None:
                raise RuntimeError(f"the run has ended\n{self._run.output[-3000:]}")
            staying = self._replicas - len(self._run.all("retired"))
            for event in self._run.events[self._read :]:
                if event["event"] == "fault_injected":
                    self._injected_at = event["time"]
                if event["event"] == "commit" and event["step"] > self._furthest:
                    self._furthest = event["step"]
                    if event["time"] > began and len(event["replicas"]) == staying:
                        waits.append(event["time"] - max(began, self._injected_at))
            self._read = len(self._run.events)
            return len(waits) >= 3

        self._run.wait_until(whole)
        return waits[0]

    def pair(self, kinds: list[str]) -> None:
        with contextlib.ExitStack() as stack:
            for kind in kinds:
                with contextlib.suppress(LookupError, ProcessLookupError, FileNotFoundError):
                    stack.enter_context(self._faults.cause(kind))
                    self._caused[kind] += 1
                    time.sleep(self._rng.uniform(0, 0.6) * (kind is kinds[0]))
            self._faults.outage(kinds)
        self.recoveries.append((self.recover(), kinds))
        print(self.counts.total(), *kinds, duration(self.recoveries[-1][0]), file=sys.stderr)

    def until(self, done: Callable[[], bool], kinds: tuple[str, ...]) -> Iterator[None]:
        """Yields after each pair."""
        pairs = list(itertools.permutations(kinds, 2))
        for pair in itertools.cycle(self._rng.sample(pairs, len(pairs))):
            if done():
                return
            yield self.pair(list(pair))


def recovery_row(
    recoveries: list[tuple[float, list[str]]], cold_start: float, state: float, step: float
) -> Row:
    """`state` is the state's time on a link.

    After an outage, TCP may wait as long again before it retransmits.
    """
    seconds = [each for each, _ in recoveries]
    worst, kinds = max(recoveries)
    bound = cold_start + 2 * state + 3 * step + OUTAGE_SECONDS[1]
    shown = f"{spread(seconds)}; worst {duration(worst)}, after {' and '.join(kinds)}"
    return Row(
        "From a pair's end until a new step with all replicas",
        shown,
        "",
        "",
        duration(bound),
        worst <= bound,
    )


def growth_row(vitals: Vitals) -> Row:
    growth = vitals.growth()
    shown = ", ".join(f"{rise:g} {what}" for what, (rise, _) in growth.items())
    if grown := {what: each for what, each in growth.items() if each[0] > SLACK[what]}:
        raise RuntimeError(f"processes have grown: {grown}")
    return Row("The most that a long-lived process grew", shown or "Too few faults to tell")
