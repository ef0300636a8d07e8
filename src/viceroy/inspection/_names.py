"""What a proc's name says."""

import re


def replica_of(name: str) -> int | None:
    found = re.match(r"(?:replica|supervisor)-(\d+)\.", name)
    return int(found[1]) if found else None


def has(name: str, part: str) -> bool:
    """Whether the name has that part.

    A number is taken whole, so that replica-1 is not part of replica-12.
    """
    return part in name and (not part[-1:].isdigit() or bool(re.search(re.escape(part) + r"(?!\d)", name)))
