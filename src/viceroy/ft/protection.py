"""Lets a group of fixed size go on from its last step after all of its ranks have been restarted.

`ft.Loop` and the adapters for frameworks are written on it. It works only under
`viceroy run --nproc-per-node`. All ranks call it alike, on the thread that trains.
"""

from __future__ import annotations

import contextlib
import json
import math
import signal
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from viceroy import _core
from viceroy._base import devices
from viceroy.ft._restore import watch
from viceroy.ft._restore.checkpoints import Checkpoints
from viceroy.ft._restore.commits import Commits
from viceroy.ft._restore.copying import Copier
from viceroy.ft._restore.meeting import Meeting
from viceroy.ft._restore.nodes import Lost
from viceroy.ft._restore.state import RankState
from viceroy.ft._restore.variables import Variables
from viceroy.ft._state import generators
from viceroy.ft._state import snapshot as encoding
from viceroy.ft._state.tuning import Tuning
from viceroy.ft.group import GAVE_UP, Group
from viceroy.ft.logs import Logs
from viceroy.ft.seat import Stopped, launcher, refuse
from viceroy.ft.snapshots import Snapshots

T = TypeVar("T")

_MOST_TRAININGS_AHEAD = 1024
_HAS_POINT = "viceroy/has-point/"
_REST_PER_CAPTURE = 80  # Reading the script's variables gets the snapshots' share of the time.


class Unsupported(Exception):
    """The state cannot be restored. The run has been told why, and goes on as under torchrun."""


class _LaterTraining(Exception):
    """The snapshots are of a training that the script has yet to reach."""


def unprotected(cause: str) -> None:
    """Has the run say that the script cannot be restored. `cause` says what it lacks, and how to get that."""
    if group := launcher.group:
        group.protected, group.told = False, True
        if group.seat.rank == 0:
            launcher.on_event({"event": "unprotected", "cause": cause})


def is_active() -> bool:
    """Whether a `Protection` is open in this process."""
    return bool(launcher.group and launcher.group.protection and not launcher.group.protection.closed)


def restarts() -> int:
    """Zero in a launch's first processes, and higher after each restart."""
    return launcher.group.seat.incarnation if launcher.group else 0


def remember(key: str, make: Callable[[], T]) -> T:
    """What `make` returned when this rank first asked for that key in the run. It must be JSON."""
    if not (group := launcher.group):
        return make()
    if (key := f"{group.seat.rank}/{key}") not in group.remembered:
        group.remembered[key] = value = json.loads(json.dumps(make()))
        launcher.on_event({"event": "remembered", "key": key, "value": value})
    found: T = group.remembered[key]
    return found


def will_restore() -> bool:
    """Whether the run is known to have had a point for the next `Protection`.

    After a yes, that ends the run if it finds none, since the caller has given up its own way to resume.
    """
    if not (group := launcher.group):
        return False
    keys = [f"0/{prefix}{group.trainings}" in group.earlier_keys for prefix in (_HAS_POINT, GAVE_UP)]
    group.counts_on_a_point = keys == [True, False]
    return group.counts_on_a_point


@dataclass(frozen=True)
class Resumed:
    """Where a restored group stands."""

    step: int
    position: Any
    """What was given to `snapshot`."""
    generators: generators.States

    def set_generators(self) -> None:
        """Gives the default generators of torch, NumPy and Python the states that they had in `snapshot`."""
        generators.put_back(self.generators)


def _unreadable(error: Exception) -> str:
    """A script's objects can be anything, and it would have run on under torchrun."""
    return str(error) if isinstance(error, Lost) else f"its variables cannot be read: {error!r}"


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _difference(then: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    for name in {**then, **now}:
        if name not in now or name not in then:
            return f"{name} is {'gone' if name in then else 'new'}"
        if then[name] != now[name]:
            return f"{name} was {then[name].strip()}, and is now {now[name].strip()}"
    return None


class Protection:
    """One training's snapshots and checkpoints. A script that trains several times makes one for each.

    `name` is that of the loop, for messages. `state` has further small objects: dicts, lists, generators, or
    any with a `state_dict`. `shards` take the place of the first model's parameters, if those are only
    gathered for use. `data` is any value whose `repr` identifies this rank's data.

    What training changes in the script's own variables is kept too, and so is that in its datasets and
    closures, which may be found through the `roots`. These are kept by other means, as the `known` ones are.
    The `frozen` tensors are made anew at each start, and are kept only if training changes them after all.
    """

    def __init__(
        self,
        name: str,
        models: nn.Module | Sequence[nn.Module],
        optimizers: Any,
        *,
        state: Mapping[str, Any] | None = None,
        shards: Mapping[str, Tensor] | None = None,
        data: object = None,
        roots: Mapping[str, object] | None = None,
        known: Iterable[object] = (),
        frozen: Mapping[str, Tensor] | None = None,
    ) -> None:
        if not (group := launcher.group):
            raise Unsupported("The script was not started by `viceroy run --nproc-per-node`.")
        self._name, self._group, seat = name, group, group.seat
        if earlier := group.protection:
            earlier._retire()
        self._training, self._steps_before = group.trainings, group.steps_before
        group.trainings, group.protection = group.trainings + 1, None
        if (dist.get_world_size() if dist.is_initialized() else 1) != seat.ranks:
            self._unsupported("its ranks are not in one process group. Call init_process_group before it")
        if (key := f"0/{GAVE_UP}{self._training}") in group.earlier_keys:
            self._unsupported(group.remembered[key])
        self._meeting = Meeting(seat.ranks)
        self._state, alike = self._survey(_listed(models), _listed(optimizers), state or {}, shards or {})
        known = [*known, *(roots or {}).values(), *_listed(optimizers), *(state or {}).values()]
        known += self._state.optimizers.all.values()
        self._to_watch = _listed(models), {**(roots or {}), **(frozen or {})}, known
        self._variables: Variables | None = None
        self._lost = ""  # Why this rank's variables cannot be kept.
        self._steps_apart, self._step_seconds, self._step_ended = 1, 0.0, time.monotonic()
        self._described: tuple[object, _core.SnapshotTensors] | None = None
        self._alike = alike and seat.ranks > 1 and self._state.is_plain
        self._description = self._state.description | {"the data": repr(data)}
        self._encoded_description = encoding.encode(self._description)
        self._tuning = Tuning(self._state.optimizers.all, self._state.others)
        self._checkpoints = Checkpoints(group, self._training, group.on_progress)
        self._commits = Commits(seat.incarnation, self._state.device)
        self._snapshots = self._open_snapshots(group)
        self._copier = Copier(self._snapshots, self._state, group.on_progress) if self._snapshots else None
        self._hooks = [
            optimizer.register_step_pre_hook(torch.compiler.disable(lambda *_: self.wait()))
            for optimizer in self._state.optimizers.all.values()
        ]
        self.closed = False
        """Whether `close` has been called."""
        self._step = self._kept_step = 0  # The second is that of the last snapshot or checkpoint.
        self._saved_step = 0
        self._polled = self._save = self._stop = self._announced = False
        self._passing = False  # It trains only to get the script to a later training, which has snapshots.
        self._loaded: tuple[bytes, int] | None = None  # With the state's fingerprint just afterwards.
        self._from_disk = self._handles_sigterm = False
        self._settings_events: list[dict[str, Any]] = []
        group.protection = self
        if threading.current_thread() is threading.main_thread() and (
            signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        ):
            signal.signal(signal.SIGTERM, self._on_sigterm)
            self._handles_sigterm = True
        group.watch(True)

    def _unsupported(self, why: str) -> NoReturn:
        unprotected(cause := f"{self._name} cannot be restored, since {why}.")
        raise Unsupported(cause)

    def _survey(self, *parts: Any) -> tuple[RankState, bool]:
        """Returns the state, and whether all ranks describe theirs alike."""
        error, description = "", b""
        try:
            state = RankState(*parts)
            encoding.encode(state.capture())
            description = encoding.encode(state.description)
        except (ValueError, TypeError) as failure:
            error = str(failure)
        errors, descriptions = zip(*self._meeting.gather((error, zlib.crc32(description))), strict=True)
        if any(errors):
            self._unsupported(max(errors))
        return state, len(set(descriptions)) == 1

    def _open_snapshots(self, group: Group) -> Snapshots | None:
        if group.seat.incarnation:
            devices.check(self._state.device)
        sharers = group.seat.ranks if self._alike and self._state.is_replicated else 1
        if not group.snapshots:
            return None
        return Snapshots(
            group.seat,
            group.snapshots,
            self._state.device,
            part_bytes=self._state.expected_bytes() // sharers,
            group=self._meeting.group,
            on_event=launcher.on_event,
        )

    def _on_sigterm(self, *_: object) -> None:
        self._group.stop_wanted = True

    # Restoring

    def _load(self, blob: bytes) -> dict[str, Tensor]:
        """Loads the plain data, and returns the tensors to fill."""
        saved = encoding.decode(blob)
        if saved["training"] > self._training:
            raise _LaterTraining
        if difference := _difference(encoding.decode(saved["description"]), self._description):
            refuse(
                f"The script differs from the one that has trained up to step {saved['step']}: on rank "
                f"{self._group.seat.rank}, {difference}. Undo that change, or start a new run."
            )
        self._state.load(encoding.decode(saved["state"]))
        self._settings_events = self._tuning.reconcile(saved["given"]) if self._from_disk else []
        if self._copier and not self._from_disk:
            self._copier.verdict = saved["overlaps"] or self._copier.verdict
        if [(each.shape, each.dtype) for each in self._state.loose] != saved["loose"]:
            self._state.loose = [
                torch.empty(shape, dtype=kind, device="cpu") for shape, kind in saved["loose"]
            ]
        self._loaded = blob, 0
        own, shared = self._state.tensors(self._alike)
        return own | shared

    def _from_memory(self, lowest_step: int) -> str | None:
        """Returns the tier."""
        if not self._snapshots or self._passing:
            return None
        self._from_disk = False
        try:
            restored = self._snapshots.restore(
                lambda blob: self._load(blob).values(),
                lowest_step=lowest_step,
                branches=dict.fromkeys(range(self._training, self._training + _MOST_TRAININGS_AHEAD), 2**63),
                on_progress=self._group.on_progress,
            )
        except _LaterTraining:
            self._passing = True
            return None
        except _core.SnapshotsInterrupted as error:
            raise dist.DistError(f"the group could not load a snapshot: {error}") from None
        return restored.tier if restored else None

    def _bring_back(self) -> dict[str, Any]:
        """Loads the newest point, and returns the event for that."""
        seat, began = self._group.seat, time.monotonic()
        newest = self._meeting.gather(None if seat.rank else self._checkpoints.newest_step())[0]
        self._saved_step = newest - self._steps_before
        event: dict[str, Any] = {"event": "restored", "tier": self._from_memory(newest), "replicas": [0]}
        cause = self._snapshots.trouble if self._snapshots and seat.incarnation else ""
        if not event["tier"] and newest:
            if found := self._meeting.gather(None if seat.rank else self._checkpoints.newest_whole())[0]:
                commit, path = found
                if (ranks := commit.get("ranks")) != seat.ranks:
                    how = f"{ranks} ranks, and this run has {seat.ranks}" if ranks else "another kind of run"
                    refuse(f"{path} was written by {how}. Resume it as it was started, or start a new run.")
                self._from_disk, self._saved_step = True, commit["step"] - self._steps_before
                self._checkpoints.read(path, self._load)
                event |= {"tier": "disk", "path": path, "cause": cause}
            elif (
                self._snapshots and not self._snapshots.overwritten
            ):  # An older snapshot is better than none.
                self._saved_step, event["tier"] = 0, self._from_memory(0)
        if not event["tier"]:
            if self._loaded or self._group.counts_on_a_point:
                refuse(f"There is no checkpoint, and no snapshot can be used: {cause or 'there is none'}.")
            return event | {"tier": "start", "step": self._steps_before, "cause": cause}
        assert self._loaded
        self._state.filled()
        self._loaded = self._loaded[0], self._state.fingerprint()
        self._step = self._kept_step = encoding.decode(self._loaded[0])["step"]
        return event | {"step": self._steps_before + self._step, "seconds": time.monotonic() - began}

    def restore(self, watch_later: bool = False) -> Resumed | None:
        """Before the first step: loads the newest whole snapshot or checkpoint. None if there is none.

        It ends the run if the model or the data is not that point's. By default it calls `watch`.
        """
        group, event = self._group, self._bring_back()
        group.counts_on_a_point = False
        # A later training that has no point yet goes on from the earlier one, which has logged its own.
        is_news = self._loaded or (group.seat.incarnation and not self._training)
        if group.seat.rank == 0 and is_news and not self._passing:
            launcher.on_event(event)
            for each in self._settings_events if self._loaded else ():
                launcher.on_event(each | {"replica": 0})
        if not self._loaded and (logs := self._logs_to_settle()):
            logs.drop_copies()
        if not self._loaded or self._passing:
            if any(self._meeting.gather(group.stop_wanted)) and not self._passing:
                raise Stopped(released=True)
        else:
            self._announce()
            if any(self._meeting.gather(group.stop_wanted)):
                self._state.capture()
                self._stop = True
                self._keep(self._loaded[0], self._tensors(), able=True)
        if not watch_later:
            self.watch()
        if not self._loaded:
            return None
        saved = encoding.decode(self._loaded[0])
        position = encoding.decode(saved["position"])
        return Resumed(
            saved["step"], position | saved["more"] if saved["more"] else position, saved["generators"]
        )

    def watch(self) -> None:
        """Restores the script's own variables. From now on, a change to one is training's doing."""
        if not (self._variables or self._lost or self.closed):
            try:
                self._variables = Variables(*self._to_watch, self._state.live, self._state.device)
            except Exception as error:
                if self._loaded:
                    raise
                self._lost = _unreadable(error)
            self._load_variables(is_last=False)

    def _load_variables(self, is_last: bool) -> None:
        if self._loaded and self._variables:
            self._variables.load(encoding.decode(self._loaded[0])["variables"], self._state.loose, is_last)

    def restore_again(self) -> None:
        """Where the restored point was taken: undoes all changes to the state since `restore`."""
        assert self._loaded
        blob, fingerprint = self._loaded
        if any(self._meeting.gather(self._state.fingerprint() != fingerprint)):
            self._bring_back()
        else:
            self._load(blob)
            self._state.filled()
            self._loaded = blob, fingerprint
        self._load_variables(is_last=True)
        if logs := self._logs_to_settle():
            logs.put_back(encoding.decode(blob).get("logs", {}), self._meeting.gather)

    def _logs_to_settle(self) -> Logs | None:
        """None if a later training has a point, since the earlier processes' lines then reach that far."""
        logs = self._group.logs
        if not logs or not logs.unsettled or self._passing:
            return None
        has_later = self._meeting.gather(None if self._group.seat.rank else self._checkpoints.has_later())[0]
        return None if has_later else logs

    def gather(self, own: T) -> list[T]:
        """What each rank has given. It waits for them all."""
        return self._meeting.gather(own)

    # Training

    def _announce(self) -> None:
        group, state = self._group, self._state
        self._announced = group.protected = group.told = True
        if group.seat.rank == 0:
            optimizers = [type(each).__name__ for each in state.optimizers.all.values()]
            what = ["the weights", *optimizers, *state.others, "the generators", "the script's variables"]
            what.append("the position in the data")
            in_memory = bool(self._snapshots and not self._snapshots.off)
            launcher.on_event({"event": "protected", "loop": self._name, "state": what, "memory": in_memory})

    def step_ended(self, step: int, loss: float | Tensor | None = None, tokens: int = 0) -> None:
        """After each whole optimizer step. `step` is the loop's own count of them."""
        if self.closed:
            return
        self._step, self._polled, now = step, False, time.monotonic()
        self._step_seconds, self._step_ended = now - self._step_ended, now
        self._group.on_step()
        if self._passing:
            return
        if not self._announced:
            self._announce()
        if self._group.seat.rank == 0:
            self._commits.add(self._steps_before + step, loss, tokens)

    def _wishes(self) -> list[int]:
        """A checkpoint, a stop, to give up, and how many steps apart the snapshots should be."""
        cost, free = (self._variables.cost, self._variables.free_seconds) if self._variables else (0.0, 0.0)
        step = max(self._step_seconds - cost * (self._kept_step == self._step - 1), 1e-4)
        apart = math.ceil(_REST_PER_CAPTURE * max(cost - free, 0.0) / step)
        save = self._group.seat.rank == 0 and self._checkpoints.is_due()
        return [save, self._group.stop_wanted, bool(self._lost), max(apart, 1)]

    def _give_up(self) -> None:
        why = max(self._meeting.gather(self._lost))
        if self._group.seat.rank == 0:
            remember(f"{GAVE_UP}{self._training}", lambda: why)
        unprotected(f"{self._name} cannot be restored, since {why}.")
        self.close()
        if self._stop:
            raise Stopped(released=True)

    def due(self) -> bool:
        """Whether `snapshot` would keep the state now."""
        if self.closed or self._passing or self._step == self._kept_step:
            return False
        self.wait()
        if not self._polled:
            wishes = self._meeting.poll(self._wishes) or (False, False, False, self._steps_apart)
            save, stop, lost, self._steps_apart = wishes
            every = self._checkpoints.interval.steps
            save |= bool(every) and self._step // every > max(self._saved_step, 0) // every
            self._polled, self._save, self._stop = True, self._save or bool(save), self._stop or bool(stop)
            if lost:
                self._give_up()
                return False
        in_memory = bool(self._snapshots and self._snapshots.due(self._steps_before + self._step))
        in_memory &= self._step - self._kept_step >= self._steps_apart
        if self._group.seat.rank == 0 and (
            self._saved_step > 0 or (self._snapshots and self._snapshots.last_step)
        ):
            remember(f"{_HAS_POINT}{self._training}", lambda: True)
        return in_memory or self._save or self._stop

    def snapshot(self, position: Callable[[], Any] = lambda: None, whole: bool = True) -> None:
        """At the place to which a restart comes back. `position` returns plain data for `Resumed`.

        It may write a checkpoint, and raises `ft.Stopped` if the run has been told to stop. Nothing is kept
        unless every rank's state is `whole`.
        """
        if self.due():
            self.prepare(position)(None, whole)

    def _capture_variables(self) -> bytes:
        if self._lost or not self._variables:
            return encoding.encode({})
        try:
            variables, loose = self._variables.capture()
        except Exception as error:
            self._lost, variables, loose = _unreadable(error), b"", []
        self._state.loose = loose
        return variables

    def prepare(self, position: Callable[[], Any]) -> Callable[[Any, bool], None]:
        """The first half of `snapshot`, if that is `due`, for a loop that fetches a batch in between.

        The second half is returned, and may be dropped. It takes more plain data for the position, which is
        then a dict, and whether this rank's state is whole. If one rank's is not, none is kept.
        """
        settled, states = self._state.settle_buckets(), generators.capture()
        try:
            # Encoding a tensor waits for the GPU, so all that can is done while that still has the update.
            captured, place = self._state.capture(), position()
            variables = self._capture_variables()
            logs = self._group.logs.sizes() if self._group.logs else {}
            tensors = self._tensors()
            state, where = encoding.encode(captured), encoding.encode(place)
        except TypeError as error:
            refuse(f"{self._name} cannot keep its state after step {self._step}: {error}.", TypeError)

        def finish(more: Any, able: bool) -> None:
            saved = {"training": self._training, "step": self._step, "description": self._encoded_description}
            saved |= {"position": where, "more": more, "generators": states, "logs": logs}
            saved |= {
                "variables": variables,
                "loose": [(each.shape, each.dtype) for each in self._state.loose],
            }
            saved |= {"state": state, "given": self._tuning.given}
            blob = encoding.encode(saved | {"overlaps": self._copier and self._copier.verdict})
            self._keep(blob, tensors, able and settled and not self._lost)

        return finish

    def _tensors(self) -> tuple[dict[str, Tensor], Any]:
        """By name, and as the snapshots take them. Describing hundreds anew would hold up each step."""
        own, shared = self._state.tensors(self._alike)
        places = [[(each.data_ptr(), each.nbytes) for each in part.values()] for part in (own, shared)]
        if self._snapshots and not (self._described and self._described[0] == places):
            self._described = places, self._snapshots.describe(own.values(), shared.values())
        return own | shared, self._described and self._described[1]

    def _keep(self, blob: bytes, described: tuple[dict[str, Tensor], Any], able: bool) -> None:
        step, began, snapshots = self._steps_before + self._step, time.monotonic(), self._snapshots
        named, tensors = described
        saving = (self._save or self._stop) and all(self._meeting.gather(able))
        if saving and self._saved_step != self._step:
            self._commits.flush(wait=True)
            self._checkpoints.wait()
            held = None
            if snapshots:
                held = snapshots.take_and_hold(
                    step, tensors, blob, branch=self._training, on_progress=self._group.on_progress
                )
            self._checkpoints.write(step, blob, named, held, time.monotonic() - began)
            self._saved_step = self._step
        elif snapshots and self._copier and not saving:
            self._copier.take(step, tensors, blob, branch=self._training, able=able)
        self._kept_step, self._save = self._step, self._save and not saving
        if saving and self._stop:
            self._checkpoints.wait()
            self._meeting.gather(None)  # Until rank 0 has published it.
            self.close()
            raise Stopped(released=True)

    def wait(self) -> None:
        """Returns when the weights may change. It is called before each optimizer's step."""
        if self._copier:
            self._copier.wait()

    def close(self) -> None:
        """Training is over. It meets no other rank, since this one may be on its way out with an error."""
        if self.closed:
            return
        self.closed = True
        self.wait()
        self._commits.flush(wait=True)
        for hook in self._hooks:
            hook.remove()
        if self._handles_sigterm and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._group.steps_before = self._steps_before + self._step
        self._group.watch(False)
        del self._state, self._tuning, self._to_watch  # The script may want their memory for its next model.
        self._copier = self._variables = self._described = None
        watch.forget()

    def _retire(self) -> None:
        """The next training takes over the snapshots' memory."""
        self.close()
        self._checkpoints.wait()
        if self._snapshots:
            self._snapshots.due(0)  # It returns when the ranks have agreed on the last snapshot.
            with contextlib.suppress(ValueError, RuntimeError):  # The script has destroyed its groups.
                self._meeting.gather(None)
            self._snapshots.close()
