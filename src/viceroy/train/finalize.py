"""The end of `viceroy train`: one replica saves the model and evaluates it."""

import asyncio
import errno
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from viceroy._base.usage import UsageError
from viceroy.orchestrator.workload import FinalizeError, FinishedRun
from viceroy.runlog import events
from viceroy.runlog.folder import model_path, write_model
from viceroy.storage.checkpoint_store import describe
from viceroy.storage.locations import Location
from viceroy.train import export
from viceroy.train.config import Config

_LONGEST_PAUSE_SECONDS = 10.0

_Decode = Callable[[list[int]], str]


def _copy_model(source: Path, folder: Location) -> None:
    """A copy that has the weights is whole: they go last, and a file is seen only when all of it is there."""
    target = folder / source.name
    if os.path.realpath(target.text) == os.path.realpath(source):
        return
    draft = folder / "drafts" / source.name if folder.store.atomic else target
    for path in sorted(
        filter(Path.is_file, source.rglob("*")), key=lambda path: path.suffix == ".safetensors"
    ):
        with path.open("rb") as file, (draft / path.relative_to(source).as_posix()).writer() as copy:
            shutil.copyfileobj(file, copy, 8 << 20)
    if draft != target:
        folder.store.remove(target.text, "")
        folder.store.move(draft.text, target.text, "")


@dataclass(frozen=True)
class Finalizer:
    """It runs in the manager. `save` and `evaluate` are called with a finished trainer's workload."""

    config: Config
    export_plan: events.Json
    run: FinishedRun
    save: Callable[[Any], bytes]
    evaluate: Callable[[Any], dict[str, Any]]

    async def finalize(self) -> events.RunFinished | None:
        """None if no replica was left to save the model."""
        if not (decode := await self._save_patiently()):
            return None
        self.run.log(await self._evaluate(decode))
        path, digests = model_path(self.config.out), self.run.digests()
        if len(set(digests.values())) > 1:
            raise FinalizeError(
                f"The replicas ended with different weights; those that most have are in {path}."
            )
        return events.RunFinished(digests, str(path))

    async def _evaluate(self, decode: _Decode) -> events.Evaluated | events.EvaluationFailed:
        """Its failure does not fail the run, since the model is safe by then."""
        step = self.config.steps
        try:
            if not (result := await self.run.ask(self.evaluate, "evaluate")):
                return events.EvaluationFailed("no replica was left", step)
        except FinalizeError as error:
            return events.EvaluationFailed(str(error), step)
        return events.Evaluated(
            result["loss"], step, None, decode(result["prompt"]), decode(result["sample"])
        )

    async def _save_patiently(self) -> _Decode | None:
        """The replicas keep the weights meanwhile."""
        limit, pause, deadline = self.config.step_timeout, 0.5, None
        while True:
            try:
                return await self._save()
            except Exception as error:  # Each store's library has errors of its own.
                cause = str(error) if isinstance(error, FinalizeError | UsageError) else describe(error)
            if deadline is None:
                deadline = time.monotonic() + limit
                self.run.log(events.ModelFailed(cause, limit))
            if os.strerror(errno.ENOSPC) in cause or os.strerror(errno.EDQUOT) in cause:
                self.run.make_room()
            if not await self.run.pause(pause) or time.monotonic() > deadline:
                rest = (
                    self.run.unsaved() or "Its checkpoint is whole, and --resume writes the model from that."
                )
                raise FinalizeError(
                    f"Could not save the final model: {cause.strip().splitlines()[-1]}. {rest}"
                )
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    async def _save(self) -> _Decode | None:
        if (contents := await self.run.ask(self.save, "save")) is None:
            return None
        path = model_path(self.config.out)
        if contents:
            await asyncio.to_thread(write_model, path, lambda temporary: temporary.write_bytes(contents))
        decode = await asyncio.to_thread(export.describe, self.config, self.export_plan, path.parent)
        if self.config.checkpoint_dir:
            await asyncio.to_thread(_copy_model, path.parent, self.config.checkpoints)
        return decode
