"""TorchTitan's own trainer for the real TorchFT, which decides, sums and heals. Viceroy only supervises."""

import logging
import os
import socket
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torchtitan.components.optimizer import OptimizersContainer
from torchtitan.tools import utils

from viceroy import ft
from viceroy._base import gpu_driver, routes
from viceroy._base.tensors import local, sum_over_ranks
from viceroy.actor import get_or_spawn_controller
from viceroy.orchestrator import process_groups
from viceroy.orchestrator.torchft_lighthouse import TorchFTLighthouse, quiet_torchft
from viceroy.titan.overrides import adapt, unrecorded

with quiet_torchft(), gpu_driver.left_closed():
    import torchft
    import torchtitan.experiments.torchft.llama3.config_registry  # noqa: F401  For the fork server.
    from torchft.checkpointing import HTTPTransport
    from torchtitan.experiments.torchft.manager import TorchFTManager
    from torchtitan.experiments.torchft.trainer import FaultTolerantTrainer

_ANSWER_SECONDS = 300.0  # The lighthouse's first answer waits for the controller to import torch.
_HEAL_TIMEOUT = timedelta(seconds=int(os.environ.get("TORCHFT_TIMEOUT_SEC", 60)))  # As in its Manager.
# Messages to drop. They make hundreds of lines at the start and two at every step, and one cannot be
# formatted on a healer.
_CHATTER = "Building torchft/", "Staging torchft checkpoint", "Replica %d doesn't save"


class _Transport(HTTPTransport):
    """Gives an address, where TorchFT's gives the host's name, which its peers may not know."""

    def __init__(self, host: str) -> None:
        self._host = host
        super().__init__(timeout=_HEAL_TIMEOUT, num_chunks=0)

    def address(self) -> str:
        return str(super().address().replace(socket.gethostname(), self._host, 1))


class _Manager(torchft.Manager):
    def __init__(self, vote: Callable[[Callable[[], bool]], bool], **options: Any) -> None:
        super().__init__(**options)
        self._vote = vote

    def set_state_dict_fns(self, *_: object) -> None:
        """Ignores TorchTitan's functions, since `Trainer` registers its own."""

    def should_commit(self, *arguments: Any, **options: Any) -> bool:
        return self._vote(partial(super().should_commit, *arguments, **options))


def _check(config: Any, seat: ft.Seat | None) -> ft.Seat:
    if not seat:
        raise ValueError(
            "TorchFT's replicas need a supervisor: start the script with `viceroy run --replicas N`"
        )
    if not hasattr(config, "fault_tolerance") or not config.fault_tolerance.enable:
        raise ValueError("TorchFT needs a config with fault tolerance, such as --module torchft.llama3 has")
    if seat.network and seat.network.credentials and seat.network.bulk != "plain":
        raise ValueError("TorchFT neither encrypts nor authenticates, so across hosts it needs --bulk plain")
    if config.parallelism.pipeline_parallel_degree > 1:
        raise ValueError("viceroy.titan.torchft.Trainer has no pipeline parallelism")
    return seat


class Trainer(FaultTolerantTrainer):
    """TorchTitan's trainer for TorchFT. `viceroy run` sets its replica, their count and the lighthouse."""

    train = unrecorded(FaultTolerantTrainer.train)

    def __init__(self, config: Any) -> None:
        self._seat = seat = _check(config, ft.launcher.seat)
        adapt(config)
        tolerance = config.fault_tolerance
        tolerance.replica_id, tolerance.group_size = seat.replica, int(os.environ["NUM_REPLICA_GROUPS"])
        if utils.device_type == "cpu":
            tolerance.process_group = "gloo"
        if tolerance.semi_sync_method is None:
            # A graph's replay would skip TorchFT's all-reduce hook.
            config.training.disable_cuda_graphs = True
        for name in ("torchft_quorums", "torchft_commits", "torchft_errors"):
            logging.getLogger(name).propagate = False  # Their records, for OpenTelemetry, have no text.
        logging.getLogger("torchft").setLevel(logging.WARNING)
        logging.getLogger().addFilter(lambda record: not str(record.msg).startswith(_CHATTER))
        super().__init__(config)
        self._shards = [local(parameter).detach() for parameter in self.model_parts[0].parameters()]
        # The summed loss and the tokens since the last vote.
        self._totals = torch.zeros(2, dtype=torch.float64, device=self.device)
        self.ft_manager.manager.register_state_dict_fn("viceroy", self._heal, self._export_state)
        self._known_rounds, _ = self._lighthouse.progress.call_one().get(_ANSWER_SECONDS)
        ft.launcher.on_join()

    def init_distributed(self) -> Any:
        """Has TorchTitan make its TorchFT manager with this run's lighthouse and this host's address."""
        seat, tolerance = self._seat, self.config.fault_tolerance
        self._lighthouse: Any = get_or_spawn_controller(
            "torchft-lighthouse", TorchFTLighthouse, seat.lighthouse, tolerance.min_replica_size
        ).get(_ANSWER_SECONDS)
        address = self._lighthouse.address.call_one().get(_ANSWER_SECONDS)
        host = routes.own_address_toward(routes.host_of(address))
        if seat.network:
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                if os.environ.get(name) == "lo":  # Enough within a replica, but not between them.
                    del os.environ[name]
            routes.use_interface_toward(routes.host_of(address))
        if 0 < torch.cuda.device_count() < tolerance.group_size * seat.ranks and not seat.network:
            # NCCL refuses two ranks on one card, unless they seem to be on different hosts.
            os.environ["NCCL_HOSTID"] = f"rank-{seat.replica}-{seat.rank}"
        with mock.patch.object(torchft, "Manager", partial(self._make_manager, address, host)):
            dims = super().init_distributed()
        # TorchTitan would log the sum of the replicas' losses as their mean. With no group, each logs its
        # own.
        self.ft_manager.__class__ = type("Manager", (TorchFTManager,), {"loss_sync_pg": None})
        return dims

    def _make_manager(self, lighthouse: str, host: str, **options: Any) -> _Manager:
        # Other replicas meet at this store too, and the replica's own may be on loopback.
        store: list[Any] = [host, process_groups.open_store(host) if self._seat.rank == 0 else 0]
        if self._seat.ranks > 1:
            dist.broadcast_object_list(store, 0)
        return _Manager(
            self._vote,
            lighthouse_addr=lighthouse,
            hostname=host,
            store_addr=store[0],
            store_port=store[1],
            checkpoint_transport=_Transport(host),
            **options,
        )

    def _export_state(self) -> dict[str, Any]:
        """The state for a healer. TorchFT calls this on another thread, during the forward pass.

        The model's `state_dict` would reshard it and run collectives there, so this gives the shards.
        TorchTitan's copy of the optimizer's state has old learning rates, so this takes a new one.
        """
        return {
            "shards": self._shards,
            "optimizer": OptimizersContainer.state_dict(self.optimizers),
            "schedule": self.lr_schedulers.state_dict(),
            "trainer": self.state_dict(),
        }

    def _heal(self, state: dict[str, Any]) -> None:
        for shard, received in zip(self._shards, state["shards"], strict=True):
            shard.copy_(received)
        self.optimizers.load_state_dict(state["optimizer"])
        self.lr_schedulers.load_state_dict(state["schedule"])
        self.load_state_dict(state["trainer"])

    def forward_backward_step(self, *, labels: Tensor, global_valid_tokens: Tensor, **inputs: Any) -> Tensor:
        """Also adds up the loss and the tokens, which the run's log gets at the commit."""
        loss: Tensor = super().forward_backward_step(
            labels=labels, global_valid_tokens=global_valid_tokens, **inputs
        )
        twins = self.parallel_dims.tp
        self._totals[0] += local(loss.detach()) * global_valid_tokens / twins
        self._totals[1] += global_valid_tokens / (self._seat.ranks * self.gradient_accumulation_steps)
        return loss

    def _vote(self, should_commit: Callable[[], bool]) -> bool:
        """TorchFT does not say who took part in a commit, so the replicas first all-reduce a list of them."""
        seat, manager = self._seat, self.ft_manager.manager
        manager.wait_quorum()
        if manager.current_step() < self._known_rounds and not manager.errored():
            # This replica is behind the run and has not healed, so it would train a second history.
            if self._lighthouse.progress.call_one().get(_ANSWER_SECONDS)[1]:
                raise ft.Stopped(released=False)
            raise RuntimeError(f"no replica in TorchFT's quorum holds its commit {self._known_rounds}")
        roll = [0.0] * self.config.fault_tolerance.group_size
        roll[seat.replica] = seat.incarnation + 1
        own = sum_over_ranks(self._totals.tolist(), seat.ranks, self.device)
        self._totals.zero_()
        totals = torch.tensor([*own, *roll], dtype=torch.float64, device=self.device)
        manager.allreduce(totals, reduce_op=dist.ReduceOp.SUM).wait()
        if not should_commit():
            return False
        if seat.rank == 0:
            loss, tokens, *roll = totals.tolist()
            self._lighthouse.committed.broadcast(manager.current_step())
            ft.launcher.on_commit(
                {
                    "step": self.step,
                    "round": manager.current_step(),
                    "replicas": [replica for replica, mark in enumerate(roll) if mark],
                    "incarnations": [int(mark) - 1 for mark in roll if mark],
                    "loss": loss / tokens,
                    "tokens": round(tokens),
                }
            )
        return True

    def should_continue_training(self) -> bool:
        """Also tells the lighthouse when training has finished."""
        if super().should_continue_training():
            return True
        self._lighthouse.finished.broadcast()
        return False

    def close(self) -> None:
        """Also shuts TorchFT's manager down."""
        super().close()
        # Otherwise a replica that starts late would wait for this one.
        self.ft_manager.manager.shutdown(wait=False)
