import numpy as np
import pytest

import ensemble_diag as ed
from tests.plot.drawn import AWKWARD, results_of, zoo


@pytest.fixture(scope="session")
def store():
    meta = {"loss": ["erm"] * 4 + ["weighted"] * 4, "seed": [0, 1, 2, 3] * 2}
    return zoo(8, meta=meta, classes=["b", "d", "a", "c"], train_counts=[300, 10, 2000, 40])


@pytest.fixture(scope="session")
def results(store):
    """By the name of the plot that draws each."""
    return results_of(store, ed.ensembles.subsets(store, [2, 3], by="loss"))


@pytest.fixture(scope="session")
def joint():
    """Three runs of two members at each of three gammas, then four models trained separately."""
    meta = {
        "architecture": ["net"] * 22,
        "gamma": [*np.repeat([10, 0.5, 1], 6), *[None] * 4],
        "run": [*np.tile([0, 0, 1, 1, 2, 2], 3), *[None] * 4],
        "seed": range(22),
    }
    return zoo(22, meta=meta)


@pytest.fixture(scope="session")
def awkward():
    names = [f"{name}{seed}" for name in AWKWARD for seed in ("", "2")]
    meta = {"loss": np.repeat(AWKWARD, 2), "seed": [0, 1] * len(AWKWARD)}
    store = zoo(len(names), len(AWKWARD), ("test", "$y$"), models=names, meta=meta, classes=AWKWARD)
    return results_of(store, ed.ensembles.families(store)[:-1])
