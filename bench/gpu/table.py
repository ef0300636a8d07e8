"""The rows that a set of measurements gives. A peer that was not measured leaves its cell empty."""

from collections.abc import Iterator
from typing import Any

from own_runs import describe_checkpoints

Row = tuple[str, str, str, str, bool | None]  # What, Viceroy, the peer, the target, and whether it is met.


def rows(found: dict[str, dict[str, float]], setup: dict[str, Any]) -> Iterator[Row]:
    yield from _speed(found, setup)
    if own := found.get("kills"):
        yield from _kills(own, found.get("torchft_kills"))
    if own := found.get("tls_kills"):
        times = f"{own['rejoin_s']:.1f} s (median of {own['kills']}, worst {own['worst_s']:.1f} s)"
        shown = f"{times}; the other waits {own['waited_s']:.1f} s; a step takes {own['step_s']:.2f} s"
        what = "Kill until the replacement contributes, two replicas over TLS"
        yield what, shown, "", "10 s each, and equal digests", own["worst_s"] <= 10 and bool(own["alike"])
    if own := found.get("checkpoints"):
        text, early, late = describe_checkpoints(own)
        shown = f"{text}; {late:+.2%}, and at their closest {early:+.2%}"
        yield "Training time that a default checkpoint takes", shown, "", "+1%", early <= 0.01
    if own := found.get("steady"):
        peer = found.get("torchft_steady")
        what = f"Tokens a second with a kill every {setup['kill_every']:g} s"
        yield what, _steady(own), f"TorchFT {_steady(peer)}" if peer else "", "", None


def _speed(found: dict[str, dict[str, float]], setup: dict[str, Any]) -> Iterator[Row]:
    def speed(seconds: float) -> str:
        return f"{setup['replica_tokens'] / seconds:,.0f}"

    def cost(what: str, own: float, name: str, plain: float) -> Row:
        shown = f"{own:.3f} s a step, {own / plain - 1:+.1%}"
        return f"Fault-free cost, {what}", shown, f"{name} {plain:.3f} s", "+2%", own <= 1.02 * plain

    titan = found.get("titan")
    if one := found.get("one"):
        name, peer = ("TorchTitan", titan["step_s"]) if titan else ("A plain loop", one["plain_s"])
        shown = speed(one["own_s"]), f"{name} {speed(peer)}"
        yield "Tokens a second of one replica", *shown, "the peer's", one["own_s"] <= peer
        yield cost("one replica", one["own_s"], "A plain loop", one["plain_s"])
    if titan and (ours := found.get("titan_ft")):
        yield cost("TorchTitan with `viceroy.ft`", ours["step_s"], "TorchTitan", titan["step_s"])
    if several := found.get("several"):
        yield cost(
            f"{setup['replicas']} replicas", several["own_s"], "As many plain loops", several["plain_s"]
        )


def _kills(own: dict[str, float], peer: dict[str, float] | None) -> Iterator[Row]:
    met = None if own["rejoin_s"] < 3 else False
    if peer and met is None:
        met = peer["rejoin_s"] >= 10 * own["rejoin_s"]
    shown = [each and f"{each['rejoin_s']:.2f} s (median of {each['kills']})" for each in (own, peer)]
    target = "3 s, and a tenth of the peer's"
    yield (
        "Kill until the replacement contributes, over GPU IPC",
        shown[0],
        f"TorchFT {shown[1]}" if peer else "",
        target,
        met,
    )
    yield (
        "Survivors' longest gap around a kill, less a step",
        f"{own['lost_steps']:.2f} steps; {own['repeated']} micro-batches computed again",
        f"TorchFT {peer['lost_steps']:.2f} steps" if peer else "",
        "0.5 steps; none",
        own["lost_steps"] <= 0.5 and not own["repeated"],
    )


def _steady(run: dict[str, float]) -> str:
    return f"{run['faulty']:,.0f}, {run['faulty'] / run['calm']:.0%} of fault-free ({run['kills']} kills)"
