"""Plain settings of a job."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DiLoCo:
    """Replicas train alone for `sync_every` steps, then take one SGD step along their mean change."""

    sync_every: int
    outer_lr: float = 0.7
    outer_momentum: float = 0.9
    nesterov: bool = True
    fragments: int = 1
    """The parameters are cut, in order, into this many parts of about one size, which sync in turn."""
    delay: int = 0
    """A fragment's change leaves this many steps before its sync, while training goes on."""
    blend: float = 0.0
    """How much of a replica's own weights it keeps at a sync."""
    weighted: bool = True
    """Whether a replica's change counts by the tokens that it has processed."""
    quantise: bool = False
    """Changes travel as 8-bit numbers. What rounding leaves out is added to the next."""
    carry: bool = False
    """What a fragment learns during the `delay` is added to its new global weights, and so is part of its
    next change. Otherwise the sync overwrites it, as in TorchFT."""

    def __post_init__(self) -> None:
        if min(self.sync_every, self.fragments) < 1 or self.sync_every % self.fragments:
            raise ValueError("sync_every must be a positive multiple of fragments")
        if not 0 <= self.delay < self.period:
            raise ValueError("delay must be at least 0 and below sync_every / fragments")
        if not 0 <= self.blend <= 1:
            raise ValueError("blend must be from 0 to 1")

    @property
    def period(self) -> int:
        """Steps from one fragment's sync to the next one's."""
        return self.sync_every // self.fragments


def LocalSGD(sync_every: int) -> DiLoCo:
    """Replicas train alone for `sync_every` steps, then average their weights."""
    return DiLoCo(sync_every, outer_lr=1.0, outer_momentum=0.0)
