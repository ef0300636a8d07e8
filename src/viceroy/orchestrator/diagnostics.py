"""What a replica's supervisor can find out about trainers that have failed, hang or lag."""

import asyncio
import collections
import random
import statistics
from dataclasses import dataclass, field

from viceroy.actor import Future, HostMesh
from viceroy.inspection.stacks import Waiting, grouped, stack_of, waiting
from viceroy.inspection.survey import Proc, survey
from viceroy.runlog.events import StackGroup

_LINE_LENGTH = 1000
_SAMPLES, _MOST_TRIES, _TRY_SECONDS = 16, 12_000, 0.05  # A very slow rank seldom gets work, so it needs many.


@dataclass(frozen=True)
class Findings:
    """`rank` and `host` are those of the trainer that stands out, if one does."""

    rank: int | None = None
    host: str | None = None
    stacks: list[StackGroup] | None = None
    log: list[str] = field(default_factory=list)


def shortened(log: list[str]) -> list[str]:
    """The lines, each cut to a length that suits the event log."""
    return [line[:_LINE_LENGTH] for line in log]


class Diagnostics:
    """Asks about the procs of one name. An agent that does not answer within seconds is passed over."""

    def __init__(self, hosts: HostMesh, name: str) -> None:
        self._addresses, self._name = hosts._addresses(), name

    def _ask(self, question: str = "", output: bool = False) -> Future[list[Proc]]:
        hosts = survey(self._addresses, question, prefix=self._name, output=output)
        return hosts.map(lambda found: [proc for host in found for proc in host.procs])

    async def at_breakpoint(self) -> bool:
        """Whether one of them waits in the debugger."""
        answers = (proc.answer for proc in await self._ask("actors") if proc.answer)
        return any(actor["now"]["state"] == "breakpoint" for each in answers for actor in each["actors"])

    async def any_lives(self) -> bool:
        """Whether one of them has yet to end."""
        return bool(await self._ask())

    async def of_hang(self, output: bool = False) -> Findings:
        """All stacks, and with `output` the last lines of the rank that the others wait for."""
        procs = await self._ask("stacks", output)
        odd = _odd_one(procs)
        return _findings(odd, procs, (odd or procs[0]).tail if output and procs else [])

    async def of_rank(self, rank: int | None) -> Findings:
        """That rank's host and last lines."""
        proc = next((proc for proc in await self._ask(output=True) if proc.rank == (rank or 0)), None)
        return Findings(host=proc.host, log=shortened(proc.tail)) if proc else Findings()

    async def of_straggler(self) -> Findings:
        """For each rank, the stack that is seen most often while it works on a micro-batch."""
        seen: dict[int, list[Proc]] = collections.defaultdict(list)
        for _ in range(_MOST_TRIES):
            procs = await self._ask("stacks")
            for proc in procs:
                inside = not proc.answer or proc.answer["in_micro_batches"]
                if inside and waiting(proc) < Waiting.YES:
                    seen[proc.rank].append(proc)
            if not procs or any(len(samples) >= _SAMPLES for samples in seen.values()):
                break
            await asyncio.sleep(random.uniform(0, 2 * _TRY_SECONDS))  # Out of step with the micro-batches.
        most = max(map(len, seen.values()), default=0)
        usual = [_usual(samples) for samples in seen.values() if 2 * len(samples) > most]
        return _findings(_busiest(seen) or _odd_one(usual), usual, [])


def _usual(samples: list[Proc]) -> Proc:
    stacks = list(map(stack_of, samples))
    return samples[stacks.index(statistics.mode(stacks))]


def _busiest(seen: dict[int, list[Proc]]) -> Proc | None:
    """The rank that is mostly at its own work, if the others are so far less often."""
    busy = [[p for p in samples if waiting(p) == Waiting.NO] for samples in seen.values()]
    busy.sort(key=len, reverse=True)
    second = max(map(len, busy[1:]), default=0)
    return busy[0][0] if busy and len(busy[0]) > max(_SAMPLES / 2, 1.5 * second) else None


def _odd_one(procs: list[Proc]) -> Proc | None:
    """The only one that the others could be waiting for, or else the only one with a stack of its own."""
    least = min(map(waiting, procs), default=None)
    busy = [proc for proc in procs if waiting(proc) == least]
    groups = [group["procs"] for group in grouped(busy)]
    alone = [proc for proc in busy if [proc.label] in groups]
    return alone[0] if len(alone) == 1 else None


def _findings(culprit: Proc | None, procs: list[Proc], log: list[str]) -> Findings:
    stacks = [StackGroup(procs=group["procs"], stack=group["stack"]) for group in grouped(procs)]
    rank, host = (culprit.rank, culprit.host) if culprit else (None, None)
    return Findings(rank, host, stacks, shortened(log))
