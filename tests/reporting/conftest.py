import pytest

from ensemble_diag.reporting import leaks, page
from ensemble_diag.reporting.images import Figure
from ensemble_diag.reporting.scope import MissingInput
from tests.reporting import stores
from tests.reporting.pages import Page


def undrawn(store, folder, only=None, with_recipe=True, **options):
    """Make a page without its figures, which take most of the time. `only` lists the questions to answer."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Figure, "data_url", lambda _: "")
        for key, module in (page._ADVICE | page._EXPLANATION).items():
            if only is not None and key not in only:
                patch.setattr(module, "answer", lambda *_: MissingInput.LABELS)
        if only is not None and "size" not in only:
            patch.setattr("ensemble_diag.reporting.recommendation._BUDGETS", 2)
        if not with_recipe:
            patch.setattr(leaks, "recommend", lambda _: MissingInput.EXAMPLES)
        return Page.of(store, folder, **options)


@pytest.fixture(scope="package")
def long_tailed(tmp_path_factory):
    """The page, its store, and the arrays of each split."""
    store, splits = stores.long_tailed()
    return undrawn(store, tmp_path_factory.mktemp("tail")), store, splits


@pytest.fixture(scope="package")
def awkward(tmp_path_factory):
    return Page.of(stores.awkward(), tmp_path_factory.mktemp("names"), title="</title><script>", fit="$x$")


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(Figure, "data_url", lambda _: "")


@pytest.fixture
def read(tmp_path):
    """Make a page that answers the named questions, or all of them."""
    return lambda store, *only, **options: undrawn(store, tmp_path, only or None, **options)


@pytest.fixture
def explain(tmp_path):
    """Make a page that answers the named questions, without the time that it takes to choose a recipe."""
    return lambda store, *only, **options: undrawn(store, tmp_path, only, with_recipe=False, **options)
