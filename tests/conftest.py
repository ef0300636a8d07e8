import contextlib
import gc
import importlib.util
import os
import queue
import re
import signal
import threading

import pytest

# A shell starts background jobs with Ctrl-C ignored, and the programs that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


# Several tests share the cores, and torch's idle threads would spin on them.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def pytest_ignore_collect(collection_path, config):
    """`make check` does not import a module whose tests are all slow, since some take seconds to load."""
    if config.option.markexpr != "not heavy and not slow" or not collection_path.match("test_*.py"):
        return None
    marks = re.search(r"^pytestmark = \[?pytest\.mark\.(slow|heavy)\b", collection_path.read_text(), re.M)
    return True if marks else None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make many objects and little garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True, scope="module")
def _freeze_what_earlier_modules_loaded():
    """Each `ft.Job` and each recording collects garbage, which would otherwise scan all of torch again."""
    yield
    gc.collect()
    gc.freeze()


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
