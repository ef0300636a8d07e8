"""The files in a run's folder, `--out`."""

import os
from collections.abc import Callable
from pathlib import Path

from viceroy._base.usage import UsageError


def log_path(out: Path) -> Path:
    """The event log."""
    return out / "events.jsonl"


def summary_path(out: Path) -> Path:
    """The cache of what the log comes to."""
    return out / "events.summary"


def model_folder(out: Path) -> Path:
    """The final model, or its LoRA adapter."""
    return out / "model"


def merged_folder(out: Path) -> Path:
    """The final model with its LoRA adapter added in."""
    return out / "merged"


def has_weights(folder: Path) -> bool:
    """Whether a whole export is in one of those two folders."""
    names = "model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"
    return any((folder / name).exists() for name in names)


def tensorboard_folder(out: Path) -> Path:
    """The event files of `--report-to tensorboard`."""
    return out / "tensorboard"


def trackers_folder(out: Path) -> Path:
    """For each tracker of `--report-to`: how much it has been sent, and what its client has printed."""
    return out / "trackers"


def stop_path(out: Path) -> Path:
    """Whoever makes this file asks the run to stop."""
    return out / "stop"


def running_path(out: Path) -> Path:
    """It is there until the run has ended. Procs that may yet have to save hold a shared lock on it."""
    return out / ".running"


def job_folder(out: Path) -> Path:
    """What a launcher or a detached run keeps: the workers' logs, locks and saved state."""
    return out / "job"


def state_path(out: Path) -> Path:
    """The saved job, from which any terminal can release the run's machines.

    It holds JSON. Release 0.1 wrote a pickle, and the name stays so that its folders still open.
    """
    return job_folder(out) / "state.pkl"


def program_path(out: Path) -> Path:
    """What a detached run is to run. Its watchdogs end once this file is gone."""
    return job_folder(out) / "program.pkl"


def is_run(out: Path) -> bool:
    """Whether a run has been started or submitted there."""
    return os.path.exists(log_path(out)) or os.path.exists(job_folder(out))


def check_free(out: Path) -> None:
    """Raises UsageError unless a new run may use the folder."""
    try:
        if log_path(out).exists() or model_folder(out).exists() or (out / "checkpoints").exists():
            raise UsageError(f"{out} already holds a run; choose another --out, or --resume it.")
        if out.exists() and not out.is_dir():
            raise UsageError(f"--out must be a folder, and {out} is not one.")
    except OSError as error:
        raise UsageError(f"Cannot use {out} as --out: {error.strerror}.") from None


def write_model(path: Path, write: Callable[[Path], object]) -> None:
    """Has `write` fill a file beside `path`, which gets that name only when all of it is on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_suffix(".partial")
    try:
        write(temporary)
        # safetensors makes it private, whatever the umask.
        temporary.chmod(path.parent.stat().st_mode & 0o666)
        with temporary.open("rb") as file:
            os.fsync(file)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
