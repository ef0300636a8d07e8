"""Tracebacks for the user."""

import traceback


def format_as_python_does(error: BaseException) -> str:
    """Without the frames that lead to the script, if the error has passed through one."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__") != "__main__":
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames or error.__traceback__))
