"""`viceroy report`."""

import contextlib
import os
from pathlib import Path
from typing import Any

from viceroy._base.usage import UsageError
from viceroy.dashboard import page
from viceroy.dashboard.history import History
from viceroy.inspection import Inspector, Unavailable
from viceroy.runlog.folder import log_path

MOST_RUNS = 32
_MOST_INCIDENTS = 2000
_MOST_LINES = 5000


def _names(folders: list[Path]) -> list[str]:
    """The shortest that tell them apart."""
    if len({folder.name for folder in folders}) == len(folders):
        return [folder.name for folder in folders]
    common = os.path.commonpath(folders)
    return [os.path.relpath(folder, common) for folder in folders]


def _read(folder: Path, name: str, tensorboard: Path | None) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        listener = None
        if tensorboard:
            from viceroy.dashboard.board import Board

            listener = stack.enter_context(contextlib.closing(Board(tensorboard / name))).add
        history = History(folder, listener)
        history.look_for_the_run()
        history.read()
    return history.view(most=_MOST_INCIDENTS) | {"name": name}


def _procs(folder: Path) -> dict[str, Any]:
    found: dict[str, Any] = {"logs": [], "tree": []}
    with contextlib.suppress(Unavailable):
        found["logs"] = Inspector(folder).logs(limit=_MOST_LINES)
        found["tree"] = Inspector(folder).tree()
    return found


def write(folders: list[Path], targets: list[Path], tensorboard: Path | None = None) -> None:
    """Writes the runs in those folders to each target, as a page or a picture by its suffix."""
    folders = list(dict.fromkeys(Path(os.path.abspath(folder)) for folder in folders))
    if len(folders) > MOST_RUNS:
        raise UsageError(f"A report holds at most {MOST_RUNS} runs.")
    for folder in folders:
        if not os.path.exists(log_path(folder)):
            raise UsageError(f"There is no run in {folder}.")
    for target in targets:
        if target.suffix.lower() not in (".html", ".png", ".svg"):
            raise UsageError(f"{target} must end in .html, .png or .svg.")
        if target.suffix.lower() != ".html":
            from viceroy.dashboard import figure
    try:
        runs = [_read(*named, tensorboard) for named in zip(folders, _names(folders), strict=True)]
        for target in targets:
            target.parent.mkdir(parents=True, exist_ok=True)
            if (form := target.suffix.lower()[1:]) == "html":
                whole = [run | _procs(folder) for run, folder in zip(runs, folders, strict=True)]
                target.write_bytes(page.render({"runs": whole}))
            else:
                figure.draw(runs, target, form)
    except OSError as error:
        raise UsageError(f"Cannot write {error.filename or 'the report'}: {error.strerror}.") from None
