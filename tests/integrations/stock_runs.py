"""Runs a script under torchrun with no fault, and under `viceroy run` through kills."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from runs import Run, torchrun_environment

HERE = Path(__file__).parent
PATIENCE = 600
OFFLINE = {
    **{"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "MLFLOW_DISABLE_TELEMETRY": "true"},
    **{"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_TRACKING_URI": "file:mlruns"},
    **{"MLFLOW_ALLOW_FILE_STORE": "true", "OMP_NUM_THREADS": "1", "CUBLAS_WORKSPACE_CONFIG": ":16:8"},
}
TITAN = [
    *(HERE / "with_torchtitan.py", "--training.steps", 10, "--training.seq_len", 64, "--debug.seed", 0),
    *("--training.local_batch_size", 2, "--training.mixed_precision_param", "float32"),
    *("--training.disable_cuda_graphs", "--metrics.log_freq", 1),
]


def results(folder):
    """What each training has reported on each rank, without repeats."""
    lines = {path.name: sorted(set(path.read_text().splitlines())) for path in folder.glob("result-*.json")}
    return {name: [json.loads(line) for line in each] for name, each in lines.items()}


def _variables(kills):
    return OFFLINE | {"KILLS": json.dumps(kills)}


def under_torchrun(folder, script, ranks=2, kills=(), forked=()):
    """With `forked`, the ranks are forks of a process that has imported those modules."""
    folder.mkdir()
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, f"--nproc-per-node={ranks}", f"--max-restarts={len(kills)}", *map(str, script)]
    if forked:
        command = [sys.executable, HERE / "forked_ranks.py", str(ranks), ",".join(forked), *map(str, script)]
    variables = torchrun_environment() | _variables(kills)
    done = subprocess.run(
        command, cwd=folder, env=variables, capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return results(folder)


def under_viceroy(folder, script, kills=(), flags=(), ranks=2):
    folder.mkdir()
    variables = [f"{name}={value}" for name, value in _variables(kills).items()]
    before = ["env", *variables]
    run = Run(folder, "--nproc-per-node", ranks, *flags, script=script, before=before, patience=PATIENCE)
    try:
        run.finish()
    finally:
        run.close()
    run.folder = folder
    return run


def quickly(preload):
    """Preloading saves the first start's time. Snapshots of steps this short would be far apart, and a
    checkpoint at each step forces one, so that a kill's place decides what is restored."""
    return ["--checkpoint-every", 1, *(part for module in preload for part in ("--preload", module))]


def check_through_kills(folder, script, kills, preload=(), ranks=2, forked=False):
    """All that the script reports is as under torchrun, and every restart had a snapshot."""
    with ThreadPoolExecutor() as pool:
        reference = pool.submit(
            under_torchrun, folder / "torchrun", script, ranks, (), preload if forked else ()
        )
        try:
            run = under_viceroy(folder / "viceroy", script, kills, quickly(preload), ranks)
        finally:
            expected = reference.result()
    assert not run.all("unprotected"), run.output
    assert {path.name for path in run.folder.glob("killed *")} == {f"killed {place}" for place in kills}
    assert len(run.all("failure")) == len(kills), run.output
    assert [event["tier"] for event in run.all("restored")] == ["memory"] * len(kills), run.output
    assert len(expected) >= ranks
    assert results(run.folder) == expected
    return run


def board(folder, tag):
    """The steps in the only TensorBoard run under a folder."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (run,) = {path.parent for path in folder.rglob("events.out.tfevents.*")}
    return {event.step: event.value for event in EventAccumulator(str(run)).Reload().Scalars(tag)}
