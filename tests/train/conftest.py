import contextlib

import pytest
from namespaces import Cluster, lacks
from runs import Run


@pytest.fixture
def train(tmp_path, tmp_path_factory, monkeypatch):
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
    """Its hosts do not see the test's own folder."""
    if lack := lacks("tc", "nft"):
        pytest.skip(lack)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with contextlib.ExitStack() as stack:
        yield Cluster(stack, tmp_path, tmp_path_factory.mktemp("job"))
