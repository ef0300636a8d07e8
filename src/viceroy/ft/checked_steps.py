"""How far back a bad chip could put a job's steps in doubt, worked out from its commits."""

from __future__ import annotations

CHECK_EVERY = 100
"""Of a replica's micro-batches, one is computed on another too."""


class CheckedSteps:
    """A replica that is set aside puts in doubt the steps since it last passed a check.

    Each step has at least one micro-batch. So a replica has passed a check if it took part, with another, in
    each step of a window of more than CHECK_EVERY. The lighthouse starts at `step`, with `replicas`.
    """

    def __init__(self, step: int, replicas: int) -> None:
        self._last, self._replicas = step, replicas
        self._began = self._began_before = step  # The present window, and the last whole one.
        self._stayed: set[int] = set()  # The replicas that have been in each step of the present one.
        self._passed: dict[int, int] = {}  # By replica, a step that its doubt cannot reach.

    def committed(self, step: int, replicas: list[int]) -> None:
        """Takes in each commit. One that does not rise follows a rollback."""
        if step <= self._last:
            self._began_before = min(self._began_before, step - 1)
            self._passed = {replica: min(each, step - 1) for replica, each in self._passed.items()}
        for replica in replicas:
            self._passed.setdefault(replica, self._began_before)
        # DiLoCo, whose commits are of several steps, has no such checks.
        present = set(replicas if len(replicas) > 1 and step == self._last + 1 else ())
        self._stayed &= present
        if not self._stayed:
            self._began, self._stayed = step - 1, present
        elif step > self._began + CHECK_EVERY:
            self._passed |= dict.fromkeys(self._stayed, self._began)
            self._began_before, self._began, self._stayed = self._began, step, present
        self._last = step

    def needed(self) -> set[int]:
        """At most three steps. The newest checkpoint up to each must stay.

        The first serves a doubt of any replica, even one that has long been away. The second serves those
        that have stayed, and the third takes its place when the present window ends.
        """
        if max(self._replicas, len(self._passed)) < 2:  # No other replica can prove its chip bad.
            return set()
        oldest = min(self._passed.values(), default=self._began_before)
        return {oldest, self._began_before, self._began if self._stayed else oldest}
