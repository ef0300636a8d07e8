"""The rows that a set of measurements gives. A peer stands only beside a run on the same transport."""

import statistics
from collections.abc import Iterator
from typing import Any

from own_runs import describe_checkpoints
from rows import Row, above, against, duration, spread

Found = dict[str, dict[str, Any]]
REJOIN = "From a kill until the replacement contributes"
STEP_COST = 0.03


def rows(found: Found, setup: dict[str, Any]) -> Iterator[Row]:
    yield from _speed(found, setup)
    ipc = f"{setup['replicas']} replicas over GPU IPC"
    if own := found.get("kills"):
        yield _rejoin(ipc, own, 3 if setup["compile"] else 1.2)
        lost = statistics.median(
            gap / step - 1 for gap, step in zip(own["gap_s"], own["step_s"], strict=True)
        )
        shown = f"{lost:.2f} steps; {own['repeated']} micro-batches computed again"
        met = lost <= 0.5 and not own["repeated"]
        yield Row("Survivors' longest gap around a kill, less a step", shown, "", "", "0.5 steps; none", met)
    if own := found.get("tls_kills"):
        yield _rejoin("2 replicas over TLS", own, 5)
    yield from _over_tcp(found.get("tcp_kills"), found.get("torchft_kills"))
    if own := found.get("checkpoints"):
        text, early, late = describe_checkpoints(own)
        shown = f"{late:+.2%}; at their closest {early:+.2%}"
        yield Row("Training time that a default checkpoint takes", text, "", shown, "+1%", early <= 0.01)
    what = f"Tokens a second with a kill every {setup['kill_every']:g} s"
    if own := found.get("steady"):
        yield Row(f"{what}, {ipc}", _steady(own))
    if own := found.get("tcp_steady"):
        peer = found.get("torchft_steady")
        yield Row(
            f"{what}, 2 replicas over plain TCP", _steady(own), f"TorchFT {_steady(peer)}" if peer else ""
        )


def _speed(found: Found, setup: dict[str, Any]) -> Iterator[Row]:
    def speed(seconds: float) -> str:
        return f"{setup['step_tokens'] / seconds:,.0f}"

    def cost(what: str, own: float, name: str, plain: float) -> Row:
        step = f"Fault-free step of {setup['step_tokens']:,} tokens a replica"
        return above(f"{step}, {what}", [own], name, [plain], STEP_COST)

    titan = found.get("titan")
    if one := found.get("one"):
        yield cost("one replica", one["own_s"], "A plain loop", one["plain_s"])
    if one and titan:
        yield against(
            "Tokens a second of one replica", [one["own_s"]], "TorchTitan", [titan["step_s"]], 1, speed
        )
    if titan and (ours := found.get("titan_ft")):
        yield cost("TorchTitan with `viceroy.ft`", ours["step_s"], "TorchTitan", titan["step_s"])
    if several := found.get("several"):
        yield cost(
            f"{setup['replicas']} replicas", several["own_s"], "As many plain loops", several["plain_s"]
        )


def _rejoin(how: str, own: dict[str, Any], target: float) -> Row:
    times = own["rejoin_s"]
    shown = (
        f"{spread(times)} in {len(times)} kills; the heal {spread(own['heal_s'])}; "
        f"the others wait {spread(own['waited_s'])}; a step {duration(own['step_s'][0])}"
    )
    return Row(f"{REJOIN}, {how}", shown, "", "", f"{target:g} s", statistics.median(times) <= target)


def _over_tcp(own: dict[str, Any] | None, peer: dict[str, Any] | None) -> Iterator[Row]:
    """A side that was not measured leaves its cell empty."""
    for what, figure, target in [
        (REJOIN, "rejoin_s", 10),
        ("Survivor's longest gap around a kill", "gap_s", 0),
        ("Fault-free step", "step_s", 0),
    ]:
        what += ", 2 replicas over plain TCP"
        ours, theirs = (
            each[figure][: 1 if figure == "step_s" else None] if each else [] for each in (own, peer)
        )
        if ours and theirs:
            yield against(what, ours, "TorchFT", theirs, target)
        elif ours or theirs:
            yield Row(what, spread(ours) if ours else "", f"TorchFT {spread(theirs)}" if theirs else "")


def _steady(run: dict[str, float]) -> str:
    return f"{run['faulty']:,.0f}, {run['faulty'] / run['calm']:.0%} of fault-free ({run['kills']} kills)"
