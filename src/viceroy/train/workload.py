"""The workload of `viceroy train`."""

from __future__ import annotations

import dataclasses
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from viceroy import ft
from viceroy._base.usage import UsageError
from viceroy.orchestrator.workload import Fatal, FinishedRun, RankPlacement, Workload
from viceroy.runlog.events import RunFinished
from viceroy.train.config import Config
from viceroy.train.data import Corpus, prepare
from viceroy.train.finalize import Finalizer
from viceroy.train.view import LiveView

if TYPE_CHECKING:
    from viceroy.train.loop import Training

COPIED_TOKENS = ".tokens"  # The folder in a host's workspace.


@dataclass
class TrainingWorkload(Workload):
    """Trains, and then saves and evaluates the model."""

    config: Config
    corpus: Corpus
    fingerprint: tuple[str, dict[str, str]]  # With the digests.
    gpus: int
    hosts: int
    shared_out: bool  # Whether the trainers see the controller's `--out`.
    preload: list[str]
    export_plan: dict[str, Any]
    training: Training = dataclasses.field(init=False, repr=False)
    """Only in a trainer."""

    @property
    def steps(self) -> int:
        """`--steps`."""
        return self.config.steps

    @property
    def steps_per_commit(self) -> int:
        """Those of one round."""
        return self.config.steps_in_round

    def open_view(self) -> LiveView:
        """A live panel on a terminal, and plain lines anywhere else."""
        return LiveView(self.config)

    def on_this_host(self) -> Self:
        """Finds or makes the tokens here, and checks that they are the controller's."""
        self.corpus.find_copies(os.path.join(os.environ.get("WORKSPACE_DIR", ""), COPIED_TOKENS))
        if not all(map(os.path.exists, self.corpus.paths())):
            self.corpus = prepare(self.config)
        if (self.corpus.fingerprint(), self.corpus.digests()) != self.fingerprint:
            raise RuntimeError("the data on this host differs from the controller's")
        return self

    def train(self, seat: ft.Seat, placement: RankPlacement) -> str:
        """Returns the SHA-256 of the final weights."""
        from viceroy.train import memory
        from viceroy.train.loop import Training

        training = None
        try:
            self.training = training = Training(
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
        return self.training.digest()

    async def finalize(self, run: FinishedRun) -> RunFinished | None:
        """Has one replica save the model and evaluate it."""
        return await Finalizer(self.config, self.export_plan, run, self.shared_out).finalize()
