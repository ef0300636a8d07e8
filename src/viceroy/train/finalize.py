"""The end of `viceroy train`: one replica saves the model and evaluates it."""

import asyncio
import errno
import functools
import os
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from viceroy._base.usage import UsageError
from viceroy.orchestrator.workload import FinalizeError, FinishedRun
from viceroy.runlog import events
from viceroy.runlog.folder import merged_folder, model_folder
from viceroy.storage.checkpoint_store import describe
from viceroy.storage.locations import Location
from viceroy.train import export, weight_files
from viceroy.train.config import Config

_LONGEST_PAUSE_SECONDS = 10.0
_BYTES_AT_ONCE = 64 << 20  # Unless one part of the model is larger.

_Decode = Callable[[list[int]], str]


def _copy_model(source: Path, folder: Location) -> None:
    """A copy that has the weights is whole: they go last, and a file is seen only when all of it is there."""
    target = folder / source.name
    if os.path.realpath(target.text) == os.path.realpath(source):
        return
    draft = folder / "drafts" / source.name if folder.store.atomic else target
    files = filter(Path.is_file, source.rglob("*"))
    for path in sorted(files, key=lambda path: (".safetensors" in path.name, path.suffix == ".json")):
        with path.open("rb") as file, (draft / path.relative_to(source).as_posix()).writer() as copy:
            shutil.copyfileobj(file, copy, 8 << 20)
    if draft != target:
        folder.store.remove(target.text, "")
        folder.store.move(draft.text, target.text, "")


def _call(method: str, arguments: tuple[Any, ...], workload: Any) -> Any:
    return getattr(workload.training, method)(*arguments)


def _in_batches(parts: list[list[weight_files.Entry]]) -> Iterator[list[int]]:
    batch, size = list[int](), 0
    for number, part in enumerate(parts):
        batch.append(number)
        size += sum(entry.size for entry in part)
        if size >= _BYTES_AT_ONCE or number == len(parts) - 1:
            yield batch
            batch, size = [], 0


@dataclass(frozen=True)
class Finalizer:
    """It runs in the manager. Each request stands alone, so if a replica dies, another takes the next one."""

    config: Config
    export_plan: events.Json
    run: FinishedRun
    shared_out: bool
    """Whether the trainers can write the files themselves."""

    async def _ask(self, verb: str, method: str, *arguments: Any) -> Any:
        """Calls that method of `Training` on a finished replica."""
        return await self.run.ask(functools.partial(_call, method, arguments), verb)

    async def finalize(self) -> events.RunFinished | None:
        """None if no replica was left to save the model."""
        if not (saved := await self._save_patiently()):
            return None
        path, decode = saved
        self.run.log(await self._evaluate(decode))
        digests = self.run.digests()
        if len(set(digests.values())) > 1:
            raise FinalizeError(
                f"The replicas ended with different weights; those that most have are in {path}."
            )
        return events.RunFinished(digests, str(path))

    async def _evaluate(self, decode: _Decode) -> events.Evaluated | events.EvaluationFailed:
        """Its failure does not fail the run, since the model is safe by then."""
        step = self.config.steps
        try:
            if not (result := await self._ask("evaluate", "evaluate")):
                return events.EvaluationFailed("no replica was left", step)
        except FinalizeError as error:
            return events.EvaluationFailed(str(error), step)
        return events.Evaluated(
            result["loss"], step, None, decode(result["prompt"]), decode(result["sample"])
        )

    async def _save_patiently(self) -> tuple[Path, _Decode] | None:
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

    async def _save(self) -> tuple[Path, _Decode] | None:
        config = self.config
        if config.merge and not await self._export(merged_folder(config.out), adapter=False):
            return None
        return await self._export(model_folder(config.out), adapter=bool(config.lora))

    async def _export(self, folder: Path, adapter: bool) -> tuple[Path, _Decode] | None:
        config = self.config
        if not (contents := await self._ask("save", "contents", adapter)):
            return None
        entries = [entry for part in contents.parts for entry in part]
        draft = weight_files.Draft(folder, entries, adapter, config.export.shard_gb * 1e9)
        try:
            await asyncio.to_thread(draft.begin)
            for numbers in _in_batches(contents.parts):
                places = {
                    entry.name: draft.places[entry.name] for n in numbers for entry in contents.parts[n]
                }
                data = await self._ask(
                    "save", "export", adapter, numbers, places if self.shared_out else None
                )
                if data is None:
                    return None
                await asyncio.to_thread(weight_files.put, places, data)
            path = await asyncio.to_thread(draft.publish)
        finally:
            draft.discard()
        decode = await asyncio.to_thread(
            export.describe, config, self.export_plan, folder, contents.descriptions
        )
        if config.checkpoint_dir:
            await asyncio.to_thread(_copy_model, folder, config.checkpoints)
        return path, decode
