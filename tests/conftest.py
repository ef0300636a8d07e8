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
