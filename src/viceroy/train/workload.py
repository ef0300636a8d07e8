"""The workload of `viceroy train`."""

from __future__ import annotations

import dataclasses
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from viceroy import ft
from viceroy._base.usage import UsageError
from viceroy.orchestrator.trainer import Fatal, RankPlacement
from viceroy.train.config import Config
from viceroy.train.data import Corpus, prepare

if TYPE_CHECKING:
    from viceroy.train.loop import Training

PRELOAD = ["viceroy.train.warm"]


@dataclass
class Llama:
    config: Config
    corpus: Corpus
    fingerprint: tuple[str, dict[str, str]]  # With the digests.
    gpus: int
    hosts: int
    shared_out: bool  # Whether the trainers see the controller's `--out`.
    preload: list[str]
    export_plan: dict[str, Any]
    _training: Training = dataclasses.field(init=False, repr=False)

    def on_this_host(self) -> Self:
        self.corpus.find_copies(os.path.join(os.environ.get("WORKSPACE_DIR", ""), ".tokens"))
        if not all(map(os.path.exists, self.corpus.paths())):
            self.corpus = prepare(self.config)
        if (self.corpus.fingerprint(), self.corpus.digests()) != self.fingerprint:
            raise RuntimeError("the data on this host differs from the controller's")
        return self

    def without_own_preloads(self) -> Self:
        return self

    def train(self, seat: ft.Seat, placement: RankPlacement) -> str:
        from viceroy.train import memory
        from viceroy.train.loop import Training

        training = None
        try:
            self._training = training = Training(
                self.config, self.corpus, seat, placement, self.gpus, self.hosts
            )
            training.train()
        except UsageError as error:
            raise Fatal(str(error), for_all=True) from error
        except Exception as error:
            # Later on, a lack of memory may be a leak or a neighbour's doing, which a restart cures.
            first_try = seat.incarnation == 0 and not (training and training.under_way)
            if first_try and (advice := memory.explain(error, self.config)):
                raise Fatal(advice, for_all=False) from error
            raise
        return self._training.digest()

    def save(self) -> dict[str, Any]:
        """On rank 0 alone, like `evaluate`. Where it cannot write the file, it sends the contents."""
        if not self.shared_out:
            return {"contents": self._training.weights_file(), "plan": self.export_plan}
        self._training.save()
        return {"contents": None, "plan": self.export_plan}

    def evaluate(self) -> dict[str, Any]:
        return self._training.evaluate()
