"""What DeepSpeed's ZeRO keeps beside the model and the optimizer that it wraps."""

from typing import Any

from torch import Tensor

_OF_THE_ENGINE = ("global_steps", "global_samples", "micro_steps", "skipped_steps")


def lack(engine: Any) -> str | None:
    """The feature that keeps it from being restored, if it has one."""
    if not engine.zero_optimization_stage():
        return "DeepSpeed but no ZeRO"
    offloads = (engine.zero_offload_optimizer(), engine.zero_offload_param())
    if any(each and each.device != "none" for each in offloads):
        return "DeepSpeed's offload"
    return "DeepSpeed's experts" if engine.has_moe_layers else None


class Zero:
    """Its state is that of the engine's counters and of the loss scale."""

    def __init__(self, engine: Any) -> None:
        self._engine, zero = engine, engine.optimizer
        self.optimizer = zero.optimizer
        """It steps this rank's part of the weights, which it has in 32 bits."""
        self.shards: dict[str, Tensor] = {}
        """At stage 3 these stand for the model's parameters, which are gathered only while they are used."""
        if engine.zero_optimization_stage() == 3:
            self.shards |= {name: each.ds_tensor for name, each in engine.module.named_parameters()}
            self.shards |= {f"ZeRO's {i}": each for i, each in enumerate(zero.fp32_partitioned_groups_flat)}

    def state_dict(self) -> dict[str, Any]:
        scaler = vars(self._engine.optimizer.loss_scaler)
        return {
            "engine": {name: getattr(self._engine, name) for name in _OF_THE_ENGINE},
            "scaler": {name: each for name, each in scaler.items() if isinstance(each, int | float)},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self._engine).update(state["engine"])
        vars(self._engine.optimizer.loss_scaler).update(state["scaler"])

    def gather_again(self) -> None:
        """After a restore. Stage 3 keeps small parameters gathered from one step to the next."""
        if self.shards:
            self._engine.empty_partition_cache()
            self.gather_small()

    def gather_small(self) -> None:
        """On all ranks. A process's first pass lets go of them, and no later one does."""
        if self.shards and (kept := self._engine.optimizer.persistent_parameters):
            kept[0].all_gather(kept)
