"""`viceroy run --launcher` without `--replicas`: a program whose local jobs get the cluster's hosts."""

import contextlib

from viceroy import actor
from viceroy.actor import _workers
from viceroy.job import _local
from viceroy.launch import allocation, commands, hosts
from viceroy.launch.provider import HostProvider
from viceroy.launch.schedulers import make_job
from viceroy.settings.run import RunConfig
from viceroy.spmd import run_as_main


def run_on_cluster(config: RunConfig, arguments: list[str]) -> int:
    with contextlib.ExitStack() as stack:
        with allocation.as_usage_error():
            job = make_job(config)
            assert job
            if config.dry_run:
                print(job.dry_run())
                return 0
            stack.enter_context(commands.occupy(config.out))
            stack.enter_context(allocation.cleanup_process(config.out))
            stack.enter_context(allocation.Watch(config.out, job))
            stack.callback(allocation.release, job)
            job.apply()
            hosts.take_up(HostProvider(job, config, arguments), workers := job.workers())
        _local.lent, _workers.launched = (job, workers), True
        # Procs that the program leaves running end with their hosts, which is no failure.
        stack.callback(setattr, actor, "unhandled_fault_hook", lambda failure: None)
        run_as_main(arguments)
    return 0
