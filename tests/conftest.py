import contextlib
import importlib.util
import queue
import signal
import threading

import pytest

# A shell starts background jobs with Ctrl-C ignored, and the programs that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"train", "start", "cluster"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture
def faults(monkeypatch):
    """The failures that reach the client. Where there is no Viceroy, the tests are run on Monarch."""
    ours = importlib.util.find_spec("viceroy")
    actor = importlib.import_module("viceroy.actor" if ours else "monarch.actor")
    seen = queue.Queue()
    monkeypatch.setattr(actor, "unhandled_fault_hook", seen.put)
    yield seen
    if ours:
        # A report that is still on its way would reach the next test, or the default hook.
        actor.this_proc().initialized.get(60)
        for thread in threading.enumerate():
            if thread.name == "viceroy-fault":
                thread.join()


@pytest.fixture
def train(tmp_path, tmp_path_factory, monkeypatch):
    """Starts `viceroy train`, or with `script=` `viceroy run`, and ends it with the test."""
    from runs import Run  # Late, since the tests that also run on Monarch have no Viceroy to import.

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
    runs = []

    def start(*flags, **options):
        runs.append(Run(tmp_path, *flags, **options))
        return runs[-1]

    yield start
    for run in runs:
        run.close()


@pytest.fixture
def cluster(tmp_path, tmp_path_factory, monkeypatch):
    """Hosts in network namespaces, which do not see the test's own folder."""
    from namespaces import Cluster, lacks

    if lack := lacks("tc", "nft"):
        pytest.skip(lack)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with contextlib.ExitStack() as stack:
        yield Cluster(stack, tmp_path, tmp_path_factory.mktemp("job"))
