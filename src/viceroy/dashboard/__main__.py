"""The process that a `Dashboard` starts. Its standard input closes when its owner ends."""

import os
import socket
import sys
import threading
from pathlib import Path

os.nice(10)

from viceroy.dashboard.server import serve  # noqa: E402
from viceroy.inspection import dashboard_address  # noqa: E402

listener = socket.socket(fileno=int(sys.argv[2]))
threading.Thread(
    target=serve, args=[Path(sys.argv[1]), listener, dashboard_address.make_token()], daemon=True
).start()
sys.stdin.read()
os._exit(0)
