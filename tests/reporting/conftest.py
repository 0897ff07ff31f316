import pytest

from ensemble_diag.reporting.images import Figure
from tests.reporting import stores
from tests.reporting.pages import Page


@pytest.fixture(scope="package")
def long_tailed(tmp_path_factory):
    """The page, its store, and the arrays of each split."""
    store, splits = stores.long_tailed()
    return Page.of(store, tmp_path_factory.mktemp("tail")), store, splits


@pytest.fixture(scope="package")
def awkward(tmp_path_factory):
    return Page.of(stores.awkward(), tmp_path_factory.mktemp("names"), title="</title><script>", fit="$x$")


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Makes a page without drawing its figures, which take most of the time."""
    monkeypatch.setattr(Figure, "data_url", lambda _: "")
    return lambda store, **options: Page.of(store, tmp_path, **options)
