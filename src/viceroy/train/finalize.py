"""The end of `viceroy train`: one replica saves the model and evaluates it."""

import asyncio
import errno
import os
import shutil
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from viceroy._base.usage import UsageError
from viceroy.actor import ActorError
from viceroy.orchestrator.lighthouse_client import LighthouseClient
from viceroy.orchestrator.replica_table import ReplicaTable
from viceroy.orchestrator.supervisors import Supervisors
from viceroy.runlog import events
from viceroy.runlog.events import Event
from viceroy.storage.checkpoint_store import describe
from viceroy.storage.locations import Location
from viceroy.train import export
from viceroy.train.config import Config

_LONGEST_PAUSE_SECONDS = 10.0


class RunFailed(Exception):
    pass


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


class Finalizer:
    def __init__(
        self,
        config: Config,
        table: ReplicaTable,
        supervisors: Supervisors,
        lighthouse: LighthouseClient,
        until: Callable[..., Awaitable[None]],
        cut_short: Callable[[], object],
        record: Callable[[Event], Event],
    ) -> None:
        self._config, self._table, self._supervisors = config, table, supervisors
        self._lighthouse = lighthouse
        self._until, self._cut_short, self._record = until, cut_short, record

    async def run(self) -> Event | None:
        """None if training did not get to its end."""
        if not (decode := await self._save_patiently()):
            return None
        path = events.model_path(self._config.out)
        try:
            evaluated = await self._ask("evaluate")
            if evaluated:
                evaluated |= {key: decode(evaluated[key]) for key in ("prompt", "sample")}
                outcome = {"event": "evaluated", **evaluated}
            else:
                outcome = {"event": "evaluation_failed", "cause": "no replica was left"}
        except RunFailed as error:  # The model is safe, and that is what the run was for.
            outcome = {"event": "evaluation_failed", "cause": str(error)}
        self._record(outcome | {"step": self._config.steps})
        digests = self._table.digests()
        if len(set(digests.values())) > 1:
            raise RunFailed(f"The replicas ended with different weights; those that most have are in {path}.")
        return {"event": "run_finished", "digests": digests, "model": str(path)}

    async def _save_patiently(self) -> Callable[[list[int]], str] | None:
        """The replicas keep the weights meanwhile."""
        limit, pause, deadline = self._config.step_timeout, 0.5, None
        while True:
            try:
                return await self._save()
            except Exception as error:  # Each store's library has errors of its own.
                cause = str(error) if isinstance(error, RunFailed | UsageError) else describe(error)
            if deadline is None:
                deadline = time.monotonic() + limit
                self._record({"event": "model_failed", "cause": cause, "seconds": limit})
            if os.strerror(errno.ENOSPC) in cause or os.strerror(errno.EDQUOT) in cause:
                self._lighthouse.tell("make_room")
            await self._until(self._cut_short, pause)
            if self._cut_short() or time.monotonic() > deadline:
                rest = (
                    self._table.unsaved()
                    or "Its checkpoint is whole, and --resume writes the model from that."
                )
                raise RunFailed(f"Could not save the final model: {cause.strip().splitlines()[-1]}. {rest}")
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    async def _save(self) -> Callable[[list[int]], str] | None:
        if (saved := await self._ask("save")) is None:
            return None
        path = events.model_path(self._config.out)
        if contents := saved["contents"]:
            await asyncio.to_thread(events.write_model, path, lambda draft: draft.write_bytes(contents))
        decode = await asyncio.to_thread(export.describe, self._config, saved["plan"], path.parent)
        if self._config.checkpoint_dir:
            await asyncio.to_thread(_copy_model, path.parent, self._config.checkpoints)
        return decode

    async def _ask(self, request: str) -> Event | None:
        """Waits for the end of training. If the replica that is asked dies, another is asked."""
        table = self._table
        while True:
            await self._until(
                lambda: self._cut_short() or (table.step == table.steps and table.finisher() is not None)
            )
            if table.step == table.steps:  # A stop that comes this late lets the model be saved.
                await self._until(
                    lambda: table.finisher() is not None or table.trouble or table.advice or table.too_few(),
                    self._config.patience,
                )
            if request == "save":  # One that hangs or has lost its host is not waited for long.
                await self._until(
                    lambda: self._cut_short() or table.all_finished(), 3 * self._config.silence_timeout
                )
            if (replica := table.finisher()) is None:
                if self._cut_short():
                    return None
                continue
            state = table.replicas[replica]
            try:
                async with asyncio.timeout(self._config.patience):
                    answer = await self._supervisors.ask(replica, request)
            except (ActorError, TimeoutError) as error:
                raise RunFailed(
                    f"Could not {request} the final weights: {str(error) or 'timed out'}"
                ) from None
            if answer is not None:
                return answer
            state.finished = False
