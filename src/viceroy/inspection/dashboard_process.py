"""A dashboard in a process of its own, which ends with the one that started it."""

import os
import subprocess
import sys
from pathlib import Path

from viceroy.inspection import dashboard_address


class Dashboard:
    """A dashboard's process. `url` is where it serves."""

    def __init__(
        self, folder: Path, where: str | None = None, usual_port: int = dashboard_address.PORT
    ) -> None:
        """Raises ValueError if it cannot listen there."""
        token = dashboard_address.make_token()
        with dashboard_address.listen(where, usual_port) as listener:
            self.url = dashboard_address.url(listener, token)
            arguments = [os.path.abspath(folder), str(listener.fileno())]
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "viceroy.dashboard", *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                env=os.environ | {dashboard_address.TOKEN: token},
                process_group=0,  # Ctrl-C stops the job, and the page shows it stopping.
            )

    def close(self) -> None:
        """Ends the process."""
        self._process.kill()
        self._process.communicate()
