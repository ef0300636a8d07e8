"""`viceroy train`, whose trainers each trace one step on the device once the folder $TRACE_FOLDER exists.

A trace has an event on the device's streams where the library is given each bucket, and one at the end of
each backward pass. A trainer writes it in the format of Perfetto, with a summary beside it.
"""

import json
import os
import sys
import time
from pathlib import Path

from viceroy.train.data import Corpus

_marks = []


class _HostEvent:
    """For a trial without a GPU."""

    def __init__(self):
        self.time = time.perf_counter()

    def elapsed_time(self, later):
        return 1e3 * (later.time - self.time)


def _mark(name):
    import torch

    on_gpu = torch.cuda.is_initialized()
    event = (
        torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
        if on_gpu
        else _HostEvent()
    )
    _marks.append((name, event))


def _begin():
    from viceroy._base.torch_private import wrap_backward
    from viceroy.ft._collective.communicator import Communicator

    start = Communicator._start
    Communicator._start = lambda *arguments: (_mark("bucket starts"), start(*arguments))[1]
    wrap_backward(lambda backward: lambda *a, **k: (backward(*a, **k), _mark("backward ends"))[0])
    _mark("begin")


def _write(path):
    marks = sorted((_marks[0][1].elapsed_time(event) / 1e3, name) for name, event in _marks)
    events = [{"name": name, "ph": "i", "ts": 1e6 * at, "pid": 0, "tid": name} for at, name in marks]
    path.with_suffix(".json").write_text(json.dumps(events))
    first, second = [at for at, name in marks if name == "step begins"][:2]
    ends, starts = (
        [at for at, name in marks if name == kind and first < at < second]
        for kind in ("backward ends", "bucket starts")
    )
    path.write_text(json.dumps([sum(at < ends[-1] for at in starts), len(starts), ends[-1] - starts[0]]))


class TracedCorpus(Corpus):
    step = None

    def batch(self, first, end):
        folder, step = Path(os.environ["TRACE_FOLDER"]), first // self.global_batch
        if step != self.step and folder.exists() and not (path := folder / f"{os.getpid()}.summary").exists():
            if [name for name, _ in _marks].count("step begins") == 2:
                import torch

                if torch.cuda.is_initialized():
                    torch.cuda.synchronize()
                _write(path)
            else:
                _marks or _begin()
                _mark("step begins")
        self.step = step
        return super().batch(first, end)


def main():
    from viceroy import cli
    from viceroy.train import program

    def traced(config, tell, prepare=program.prepare):
        corpus = TracedCorpus(prepare(config, tell).streams, [1], config.seed)
        corpus.global_batch = config.global_batch
        return corpus

    program.prepare = traced
    sys.exit(cli.main())
