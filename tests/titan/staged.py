"""Runs a TorchTitan script unchanged, kills trainers at set steps, and leaves what each replica did in files.

staged.py FOLDER PLAN SCRIPT [FLAG...], where PLAN is JSON with any of these:
kills   [replica, incarnation, step]: its last rank dies in that step's backward pass, or else the next one's
gates   [step, replica, incarnation]: nobody takes that step until that one has joined
leaves  [replica, step]: it resigns in that step
saved   a kill waits for a file that matches this pattern
late    the replacements start only when a replica has finished
"""

import json
import os
import runpy
import signal
import sys
import time
import zlib
from pathlib import Path

import torch

from viceroy import ft, titan  # noqa: F401

folder, plan = Path(sys.argv[1]), json.loads(sys.argv[2])
seat = ft.launcher.seat
base = sys.modules["torchtitan.trainer"].Trainer
forward_backward, on_join = base.forward_backward_step, ft.launcher.on_join


def wait_for(pattern):
    deadline = time.monotonic() + 300
    while not any(folder.glob(pattern)):
        assert time.monotonic() < deadline, pattern
        time.sleep(0.02)


def join():
    on_join()
    (folder / f"joined-{seat.replica}-{seat.incarnation}").touch()


def die(*_):
    wait_for(plan.get("saved", "*"))
    os.kill(os.getpid(), signal.SIGKILL)


def watched(trainer, *, labels, **inputs):
    doomed = False
    for step, replica, incarnation in plan.get("gates", ()):
        if trainer.step == step and seat.replica != replica:
            wait_for(f"joined-{replica}-{incarnation}")
    for *victim, step in plan.get("kills", ()):
        if (
            victim == [seat.replica, seat.incarnation]
            and trainer.step >= step
            and seat.rank == seat.ranks - 1
        ):
            weight = trainer.model_parts[0].layers["2"].feed_forward.w1
            doomed = weight.register_full_backward_hook(die)
    if plan.get("leaves") == [seat.replica, trainer.step]:
        trainer.job.resign()
    if seat.rank == 0:
        rate = trainer.optimizers.optimizers[0].param_groups[0]["lr"]
        line = {"step": trainer.step, "rate": rate, "data": zlib.crc32(labels.cpu().numpy().tobytes())}
        with (folder / f"work-{seat.replica}-{seat.incarnation}.jsonl").open("a") as log:
            print(json.dumps(line), file=log)
    loss = forward_backward(trainer, labels=labels, **inputs)
    return die() if doomed else loss  # A CUDA graph's replay runs no hook.


base.forward_backward_step, ft.launcher.on_join = watched, join
if plan.get("late") and seat.incarnation:
    wait_for("weights-*.pt")
sys.argv = sys.argv[3:]
model = runpy.run_path(sys.argv[0], run_name="__main__")["trainer"].model_parts[0]
weights = [parameter.full_tensor().detach() for parameter in model.parameters()]
if seat.rank == 0:
    torch.save(weights, folder / f"weights-{seat.replica}.pt")
