"""Tells the run's log of a group's steps."""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch import Tensor

from viceroy._base.tensors import local
from viceroy.ft.seat import launcher


class Commits:
    """On rank 0. A step on a GPU is logged once the GPU has done it, and the script never waits for that."""

    def __init__(self, epoch: int, device: torch.device) -> None:
        self._epoch, self._device = epoch, device
        self._pending: collections.deque[tuple[int, Any, int, Any]] = collections.deque()

    def add(self, step: int, loss: float | Tensor | None, tokens: int) -> None:
        if isinstance(loss, Tensor):
            loss = local(loss.detach()).float().mean().to("cpu", non_blocking=True)
        done = None if self._device.type == "cpu" else torch.cuda.current_stream(self._device).record_event()
        self._pending.append((step, loss, tokens, done))
        self.flush(wait=False)

    def flush(self, wait: bool) -> None:
        while self._pending:
            step, loss, tokens, done = self._pending[0]
            if done and wait:
                done.synchronize()
            elif done and not done.query():
                return
            self._pending.popleft()
            commit = {
                "step": step,
                "round": step,
                "epoch": self._epoch,
                "replicas": [0],
                "tokens": int(tokens),
            }
            launcher.on_commit(commit | {"loss": None if loss is None else float(loss)})
