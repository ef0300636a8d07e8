"""Runs a TorchFT script as its users do: a lighthouse, and torchrun for each replica."""

import contextlib
import subprocess

import torch
from runs import PATIENCE, torchrun_environment


def results_in(folder):
    return [torch.load(path) for path in sorted(folder.glob("*.pt"))]


def under_torchrun(python, script, kind, folder, *options, replicas=2, ranks=1):
    folder.mkdir(exist_ok=True)
    with contextlib.ExitStack() as stack:

        def start(*arguments, **options):
            process = stack.enter_context(
                subprocess.Popen([python, *map(str, arguments)], text=True, **options)
            )
            stack.callback(process.terminate)
            return process

        port = int(start(script, "lighthouse", replicas, stdin=-1, stdout=-1).stdout.readline())
        variables = torchrun_environment() | {
            "TORCHFT_LIGHTHOUSE": f"http://127.0.0.1:{port}",
            "NUM_REPLICA_GROUPS": str(replicas),
            "GLOO_SOCKET_IFNAME": "lo",
        }
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        torchrun += [f"--nproc-per-node={ranks}", f"--max-restarts={int('die' in options)}"]
        processes = [
            start(
                *torchrun, script, kind, folder, *options, env=variables | {"REPLICA_GROUP_ID": str(replica)}
            )
            for replica in range(replicas)
        ]
        assert [process.wait(PATIENCE) for process in processes] == [0] * replicas
    return results_in(folder)
