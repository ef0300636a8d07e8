"""Names that a scheduler can give its workers, as in `<proc-id>@tcp://host:port`."""

from __future__ import annotations

import dataclasses
import os
import re


def _random_value() -> int:
    return int.from_bytes(os.urandom(8)) >> 1 or 1


@dataclasses.dataclass(frozen=True, eq=False)
class Uid:
    """An instance, which is a number and perhaps a label, or a singleton, which is only a label."""

    instance_value: int | None
    label: str | None

    @staticmethod
    def anonymous() -> Uid:
        """A new random instance with no label."""
        return Uid(_random_value(), None)

    @staticmethod
    def instance(label: str | None = None) -> Uid:
        """A new random instance."""
        return Uid(_random_value(), label)

    @staticmethod
    def instance_from_value(value: int, label: str | None) -> Uid:
        """The instance with this number."""
        return Uid(value, label)

    @staticmethod
    def from_string(text: str) -> Uid:
        """The reverse of `str`, for `label`, `label<hex>` or `<hex>`."""
        parts = re.fullmatch(r"([\w-]+)?(?:<([0-9a-f]+)>)?", text)
        if not text or parts is None:
            raise ValueError(f"{text!r} is not an id of the form label, label<hex> or <hex>")
        return Uid(int(parts[2], 16) if parts[2] else None, parts[1])

    @property
    def is_instance(self) -> bool:
        """Whether it has a number."""
        return self.instance_value is not None

    @property
    def is_singleton(self) -> bool:
        """Whether it is only a label."""
        return self.instance_value is None

    def _key(self) -> object:
        return self.instance_value if self.is_instance else self.label

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Uid) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __str__(self) -> str:
        return (self.label or "") + ("" if self.instance_value is None else f"<{self.instance_value:x}>")


@dataclasses.dataclass(frozen=True)
class ProcId:
    """The name that a scheduler gives a worker."""

    uid: Uid

    @staticmethod
    def from_string(text: str) -> ProcId:
        """The reverse of `str`."""
        return ProcId(Uid.from_string(text))

    @property
    def label(self) -> str | None:
        """The label of its `uid`."""
        return self.uid.label

    def __str__(self) -> str:
        return str(self.uid)
