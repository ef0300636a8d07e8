"""TorchFT's `Optimizer`."""

from typing import Any

from torch.optim import Optimizer

from viceroy.ft.manager import Manager


class OptimizerWrapper(Optimizer):
    """`zero_grad` opens a step, and `step` applies it if it is committed."""

    def __init__(self, manager: Manager, optim: Optimizer) -> None:
        self.manager, self.optim = manager, optim

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Opens a step, and clears the gradients."""
        self.manager.start_quorum()
        self.optim.zero_grad(set_to_none)

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """Updates the parameters, if the replicas commit the step."""
        if closure is not None:
            raise NotImplementedError("an optimizer's closure cannot be used with a Manager")
        if self.manager.should_commit():
            self.optim.step()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds the group to the wrapped optimizer."""
        self.optim.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """That of the wrapped optimizer."""
        return self.optim.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads it into the wrapped optimizer."""
        self.optim.load_state_dict(state_dict)

    def __getattr__(self, name: str) -> Any:
        if name not in ("param_groups", "state", "defaults"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.optim, name)
