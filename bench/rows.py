"""The table that every benchmark prints, in Markdown."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TextIO

Show = Callable[[float], str]
Trials = Sequence[float]


class Row(NamedTuple):
    what: str
    own: str
    peer: str = ""
    ratio: str = ""
    target: str = ""
    met: bool = True


def duration(seconds: float) -> str:
    for unit, scale in (("us", 1e6), ("ms", 1e3)):
        if abs(seconds) * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s"


def speed(size: int) -> Show:
    return lambda seconds: f"{size / seconds / 1e9:,.2f} GB/s"


def spread(trials: Trials, show: Show = duration) -> str:
    """The median. Behind it the extremes of a few trials, or the quartiles of many."""
    middle = show(statistics.median(trials))
    if len(trials) < 2:
        return middle
    ends = statistics.quantiles(trials)[::2] if len(trials) > 7 else (min(trials), max(trials))
    unit = middle.partition(" ")[2]
    return f"{middle} ({' to '.join(show(end).removesuffix(f' {unit}') for end in ends)})"


def against(what: str, own: Trials, name: str, peer: Trials, target: float = 0, show: Show = duration) -> Row:
    """Of costs, so the ratio is the peer's over ours."""
    ours, theirs = statistics.median(own), statistics.median(peer)
    ratio = f"{float(f'{theirs / ours:.3g}'):,g}" if ours > 0 else ""
    shown = spread(own, show), f"{name} {spread(peer, show)}", ratio, f"{target:g}" if target else ""
    return Row(what, *shown, theirs >= target * ours)


def above(what: str, own: Trials, name: str, peer: Trials, most: float) -> Row:
    """Of times, where ours may be longer by a share of the other's."""
    extra = statistics.median(own) / statistics.median(peer) - 1
    return Row(what, spread(own), f"{name} {spread(peer)}", f"{extra:+.1%}", f"{most:+.0%}", extra <= most)


def print_table(rows: Iterable[Row], file: TextIO | None = None) -> None:
    print("| Workload | Viceroy | Peer | Ratio | Target |\n|---|---|---|---|---|", file=file, flush=True)
    for *cells, met in rows:
        print(f"| {' | '.join(map(str, cells))}{'' if met else ', missed'} |", file=file, flush=True)
