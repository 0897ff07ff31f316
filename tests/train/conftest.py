import pytest

from tests.cli.conftest import run  # noqa: F401


@pytest.fixture
def recipe(tmp_path):
    """Writes the tiny recipe with some keys changed. None removes a key, and a list replaces a table."""
    from tests.train.tiny import RECIPE, save_colours, write

    save_colours(tmp_path / "train.npz", 80)
    save_colours(tmp_path / "test.npz", 20, seed=1)

    def recipe(**changes):
        tables = {
            name: RECIPE.get(name, {}) | change if isinstance(change, dict) else change
            for name, change in changes.items()
        }
        return write(tmp_path / "recipe.toml", RECIPE | tables)

    return recipe
