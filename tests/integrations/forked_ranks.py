"""`forked_ranks.py RANKS MODULE[,MODULE...] SCRIPT [ARG...]` starts ranks as torchrun does, with no Viceroy.

It imports those modules once and forks, which saves the quick tests all but one cold start.
"""

import importlib
import os
import runpy
import socket
import sys

ranks, modules, *sys.argv = sys.argv[1:]
for module in modules.split(","):
    importlib.import_module(module)
with socket.create_server(("127.0.0.1", 0)) as probe:
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
os.environ |= {
    "WORLD_SIZE": ranks,
    "LOCAL_WORLD_SIZE": ranks,
    "GROUP_RANK": "0",
    "TORCHELASTIC_RUN_ID": "none",
}
children = set()
for rank in range(int(ranks)):
    if not (pid := os.fork()):
        os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        runpy.run_path(sys.argv[0], run_name="__main__")
        sys.exit()
    children.add(pid)
while children:
    pid, status = os.wait()
    children.discard(pid)
    if status:
        for pid in children:
            os.kill(pid, 9)
        os._exit(1)
os._exit(0)
