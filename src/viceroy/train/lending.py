"""`viceroy run --launcher` without `--replicas`: a program whose local jobs get the cluster's hosts."""

import contextlib

from viceroy import actor
from viceroy.actor import _workers
from viceroy.job import _local
from viceroy.spmd import run_as_main
from viceroy.train import hosts, launching, visits
from viceroy.train.fleet import Fleet
from viceroy.train.schedulers import make_job
from viceroy.train.supply import Supply


def run_with_hosts(fleet: Fleet, arguments: list[str]) -> int:
    with contextlib.ExitStack() as stack:
        with launching.as_usage_error():
            job = make_job(fleet)
            assert job
            if fleet.dry_run:
                print(job.dry_run())
                return 0
            stack.enter_context(visits.occupy(fleet.out))
            stack.enter_context(launching.undertaker(fleet.out))
            stack.enter_context(launching.Watch(fleet.out, job))
            stack.callback(launching.release, job)
            job.apply()
            hosts.take_up(Supply(job, fleet, arguments), workers := job.workers())
        _local.lent, _workers.launched = (job, workers), True
        # Procs that the program leaves running end with their hosts, which is no failure.
        stack.callback(setattr, actor, "unhandled_fault_hook", lambda failure: None)
        run_as_main(arguments)
    return 0
