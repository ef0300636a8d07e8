"""How often something is tried again."""

from dataclasses import dataclass

_FIRST_BACKOFF_SECONDS = 0.05
_LONGEST_BACKOFF_SECONDS = 10.0


@dataclass
class RestartBudget:
    """Counts tries since the last progress. Each level of recovery has its own."""

    limit: int
    spent: int = 0

    @property
    def has_more(self) -> bool:
        """Whether `spend` would allow another try."""
        return self.spent < self.limit

    def spend(self) -> bool:
        """Counts a failure, and returns whether another try is allowed."""
        self.spent += 1
        return self.spent <= self.limit

    def renew(self) -> None:
        """There has been progress, so earlier failures no longer count."""
        self.spent = 0

    @property
    def backoff(self) -> float:
        """Seconds to wait before the next try. The first follows at once."""
        if self.spent <= 1:
            return 0.0
        return min(_FIRST_BACKOFF_SECONDS * 2.0 ** min(self.spent - 2, 16), _LONGEST_BACKOFF_SECONDS)
