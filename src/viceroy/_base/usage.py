"""Checks of the values that a user gives."""


class UsageError(Exception):
    """A mistake in the command or its input, told in one sentence. The exit status is 2."""


def within(name: str, value: float, low: float, high: float) -> None:
    """Raises UsageError unless `low <= value <= high`."""
    if not low <= value <= high:  # Written so that NaN fails.
        raise UsageError(f"{name} must be between {low:,} and {high:,}, not {value}.")


def positive(name: str, value: float, high: float) -> None:
    """Raises UsageError unless `0 < value <= high`."""
    if not 0 < value <= high:
        raise UsageError(f"{name} must be above 0 and at most {high:,}, not {value}.")


def fraction(name: str, value: float) -> None:
    """Raises UsageError unless `0 <= value < 1`."""
    if not 0 <= value < 1:
        raise UsageError(f"{name} must be at least 0 and below 1, not {value}.")


def multiple(name: str, value: int, of_name: str, of: int) -> None:
    """Raises UsageError unless `value` is a multiple of `of`."""
    if value % of:
        raise UsageError(f"{name} ({value}) must be a multiple of {of_name} ({of}).")
