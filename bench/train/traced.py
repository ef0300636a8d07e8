"""`viceroy train`, with a line in $TRACE for each micro-batch that any trainer starts to compute."""

import os
import sys

from viceroy.train.data import Corpus


class TracedCorpus(Corpus):
    def batch(self, first, end):
        from viceroy.ft._step import work

        batch = getattr(work._thread, "batch", None)
        if not batch or batch.counts:  # Otherwise it checks another replica's.
            with open(os.environ["TRACE"], "ab", buffering=0) as trace:
                trace.write(b"%d %d\n" % (os.getpid(), first))
        return super().batch(first, end)


def main():
    from viceroy import cli
    from viceroy.train import program

    prepare = program.prepare
    program.prepare = lambda config, tell: TracedCorpus(prepare(config, tell).streams, [1], config.seed)
    sys.exit(cli.main())
