import pytest
from cluster import Training


@pytest.fixture
def start(tmp_path, tmp_path_factory, monkeypatch):
    """Starts `viceroy train` on a model that costs little, and follows it even if it is detached."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
    runs = []

    def start(*flags, **options):
        runs.append(Training(tmp_path, *flags, before=(), **options))
        return runs[-1]

    yield start
    for run in runs:
        run.close()
