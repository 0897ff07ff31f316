import pytest

from ensemble_diag.store import LogitStore, open_store


@pytest.fixture(params=["memory", "folder"])
def store(request, tmp_path):
    """An empty store of each sort."""
    return LogitStore() if request.param == "memory" else open_store(tmp_path / "store", "a")
