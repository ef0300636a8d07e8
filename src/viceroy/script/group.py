"""The workload of `viceroy run --nproc-per-node`: a script, in the surroundings that torchrun gives."""

import contextlib
import gc
import io
import os
import signal
import string
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NoReturn, Self

from viceroy import ft, gpu
from viceroy._base.tracebacks import format_as_python_does
from viceroy.actor import config as actor_config
from viceroy.actor.main_thread import on_main_thread
from viceroy.ft.group import Group
from viceroy.ft.logs import Logs
from viceroy.integrations import FRAMEWORKS
from viceroy.orchestrator.policy import inputs
from viceroy.orchestrator.workload import Active, Done, GroupRules, Joined, RankPlacement
from viceroy.script import import_trial, streams
from viceroy.script.activity import ActivityProbe
from viceroy.script.imports import Learner
from viceroy.script.workload import Script, exit_as_python_does, flush_output
from viceroy.settings.run import RunConfig
from viceroy.settings.torchrun import TorchrunConfig, streams_of
from viceroy.spmd import run_as_main, set_torchrun_variables

PRELOAD = ["viceroy.script.group_preload"]


def _flush_open_files() -> None:
    """Python would close them as it exits, and this process is killed instead."""
    for each in gc.get_objects():
        if issubclass(type(each), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                each.flush()


def _run_program(arguments: list[str]) -> None:
    """Signals go to this process's whole group, so the program gets its own."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
    status = subprocess.run(arguments, check=False).returncode
    sys.exit(f"signal {-status}" if status < 0 else status)


@dataclass(frozen=True, kw_only=True)
class GroupScript(Script):
    """One group of ranks that restarts as a whole."""

    config: RunConfig
    torchrun: TorchrunConfig
    rules: GroupRules
    arguments_of_nodes: dict[int, list[str]] = field(default_factory=dict)
    """Where each node has had a command of its own."""
    learnt: tuple[str, ...] = ()

    @property
    def group(self) -> GroupRules:
        """See `Workload`."""
        return self.rules

    def with_imports(self, modules: list[str]) -> Self:
        """See `Workload`."""
        given = self.preload[: len(self.preload) - len(self.learnt)]
        return replace(self, preload=[*given, *modules], learnt=tuple(modules))

    def unusable_imports(self) -> list[str]:
        """See `Workload`."""
        return import_trial.unusable(self.with_imports([]).preload, self.learnt)

    def without_own_preloads(self) -> Self:
        """The learnt ones go first."""
        return self.with_imports([]) if self.learnt else super().without_own_preloads()

    def was_forked(self) -> bool:
        """See `Workload`."""
        return bool(os.getpid() != sys.modules[PRELOAD[0]].PID)

    def _base_preload(self) -> list[str]:
        return PRELOAD

    def _set_variables(self, seat: ft.Seat, placement: RankPlacement) -> tuple[str, int]:
        """Returns the address of the store."""
        import torch

        from viceroy.orchestrator import process_groups

        flags, local_rank = self.torchrun, seat.rank % placement.local_ranks
        if placement.local_ranks > 1 and "OMP_NUM_THREADS" not in os.environ:  # This host is another's.
            os.environ["OMP_NUM_THREADS"] = "1"
            torch.set_num_threads(1)
        if seat.ranks == placement.local_ranks:
            process_groups.stay_on_loopback()
            process_groups.prepare_nccl(seat, placement, 1)
        port = placement.store or process_groups.open_store()
        set_torchrun_variables(placement.store_host, port, seat.rank, seat.ranks, placement.local_ranks)
        variables = {
            "ROLE_NAME": flags.role,
            "TORCHELASTIC_RESTART_COUNT": seat.incarnation,
            "TORCHELASTIC_MAX_RESTARTS": self.rules.plain_restarts,
            "TORCHELASTIC_RUN_ID": flags.rdzv_id,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
        }
        if flags.virtual_local_rank:
            gpu.use_only_my_device()
            variables["LOCAL_RANK"] = local_rank = 0
        os.environ.update({name: str(value) for name, value in variables.items()})
        if flags.numa_binding and (gpus := torch.cuda.device_count()):
            process_groups.stay_near(local_rank % gpus)
        return placement.store_host, port

    def _streams(self, seat: ft.Seat, placement: RankPlacement) -> contextlib.AbstractContextManager[None]:
        flags, (node, local_rank) = self.torchrun, divmod(seat.rank, placement.local_ranks)
        folder = Path(flags.log_dir or self.config.out / "logs", f"{flags.rdzv_id}_{node}")
        template = os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE") or "[${role_name}${local_rank}]:"
        return streams.directed(
            folder / f"attempt_{seat.incarnation}" / str(local_rank),
            streams_of(flags.redirects, local_rank),
            streams_of(flags.tee, local_rank),
            not flags.local_ranks_filter or local_rank in flags.local_ranks_filter,
            string.Template(template).safe_substitute(
                role_name=flags.role, rank=seat.rank, local_rank=local_rank
            ),
        )

    def _join(self, seat: ft.Seat, placement: RankPlacement, store: tuple[str, int]) -> Group:
        """The group has no part in the lighthouse, and an `ft.Job` finds what it would under torchrun."""
        state, config, launcher = placement.group, self.config, ft.launcher
        assert state
        probe = ActivityProbe(config.step_timeout, lambda: placement.report(Active()))
        group = Group(
            seat,
            launcher.snapshots,
            store,
            placement.checkpoints,
            config.checkpoint_every,
            config.keep_checkpoints,
            dict(state.remembered),
            frozenset(state.remembered),
            state.protected,
            on_progress=probe.on_progress,
        )

        def watch(on: bool) -> None:
            probe.switch(on)
            placement.report(Active(seat.rank, on))

        group.watch = watch
        launcher.seat, launcher.snapshots, launcher.group = None, None, group
        group.stop_wanted |= launcher.stop_signal > 0
        return group

    def _learn(self, seat: ft.Seat, placement: RankPlacement, group: Group, served: dict[str, str]) -> None:
        """Attaches the adapters. The first start also shows what the script imports up to its first step."""
        from viceroy.script import frameworks

        assert placement.group
        learner = Learner(served) if seat.rank == 0 and placement.group.imports is None else None

        def on_step() -> None:
            nonlocal learner
            group.on_progress()
            if learner:
                modules, learner = learner.finish(), None
                placement.tell(inputs.ImportsLearnt(modules))

        group.on_step, group.logs = on_step, Logs(group)
        frameworks.attach(FRAMEWORKS, group, on_step)

    @contextlib.contextmanager
    def _ending(self, placement: RankPlacement) -> Iterator[None]:
        """Turns the ways in which a script can end well into a return."""
        pid, end_process = os.getpid(), os._exit

        def exit_at_once(status: int) -> NoReturn:
            if status == 0 and os.getpid() == pid:  # The supervisor would take that for a death.
                flush_output()
                placement.report(Done(None))
                threading.Event().wait()
            end_process(status)

        os._exit = exit_at_once
        try:
            yield
        except ft.Stopped:
            raise
        except SystemExit as exit:
            if exit.code not in (None, 0):
                failure = RuntimeError(f"the script exited with {exit.code!r}")
                raise failure.with_traceback(exit.__traceback__) from None
        except KeyboardInterrupt:
            raise RuntimeError("the script was interrupted") from None
        except Exception as error:
            from viceroy.orchestrator.process_groups import is_collective_error

            if not is_collective_error(error):  # It is only the effect of another rank's end.
                sys.stderr.write(format_as_python_does(error))
            raise
        finally:
            os._exit = end_process
            flush_output()

    @on_main_thread
    def train(self, seat: ft.Seat, placement: RankPlacement) -> None:
        """Runs the script to its end."""
        if signal.getsignal(signal.SIGTERM) == signal.SIG_IGN:  # Python has not seen the trainer reset it.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        actor_config.prefix_python_logs_with_actor = False
        # A scheduler may have set some of torchrun's variables, to rank 0's values.
        served = {name: value for name, value in os.environ.items() if not name.endswith(("RANK", "_PORT"))}
        store = self._set_variables(seat, placement)
        arguments = self._enter(
            seat, placement, self.arguments_of_nodes.get(seat.rank // placement.local_ranks)
        )
        group = self._join(seat, placement, store)
        placement.report(Joined())  # A script may take any time before it trains, or never train.
        try:
            with self._streams(seat, placement):
                self._run(arguments, lambda: self._learn(seat, placement, group, served), placement)
        finally:
            if ft.launcher.signalled:  # Its supervisor waits for each rank's end, whatever the status.
                flush_output()
                os._exit(1)

    def _run(self, arguments: list[str], prepare: Callable[[], None], placement: RankPlacement) -> None:
        threads = set(threading.enumerate())
        try:
            with self._ending(placement):
                if self.torchrun.no_python:
                    _run_program(arguments)
                prepare()
                run_as_main(arguments)
        except ft.Stopped:
            exit_as_python_does(threads)
            raise
        if (group := ft.launcher.group) and group.protection:
            group.protection.close()
        if group and group.logs:
            group.logs.drop_copies()
        exit_as_python_does(threads)
        _flush_open_files()
