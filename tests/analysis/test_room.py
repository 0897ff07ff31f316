"""What `memory=` does not bound is either small, or counted before any work."""

import tracemalloc
from functools import partial
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import xarray as xr

import ensemble_diag as ed
from tests.peaks import traced
from tests.zoos import correlated

MODELS, EXAMPLES, BUDGET = 200, 4_000, 1_500_000
A_ROW_FOR_EACH_MODEL = 8 * MODELS * EXAMPLES
ANALYSES = {
    "evaluate": partial(ed.evaluate, per="example"),
    "decompose": partial(ed.decompose, per="example"),
    "calibrate": partial(ed.calibrate, per="example", fit="test", metrics=["nll", "brier"]),
    "diversity": partial(ed.diversity, per="example"),
    "curves": partial(ed.curves, fractions=np.arange(EXAMPLES) / EXAMPLES),
    "compare": partial(ed.compare, by=[]),
}


@pytest.fixture(scope="module")
def store():
    meta = {"net": np.arange(MODELS) // 2, "seed": np.arange(MODELS) % 2}
    return ed.LogitStore.from_arrays(*correlated(MODELS, EXAMPLES, 2), meta=meta)


def peak_of(analysis, store, ensembles):
    ANALYSES[analysis](store, [[0, 1]])  # imports and compiling take memory too
    tracemalloc.start()
    try:
        ANALYSES[analysis](store, ensembles, memory=BUDGET, n_jobs=1)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("analysis", ANALYSES)
def test_models_outside_the_ensembles_take_no_room(store, analysis):
    assert peak_of(analysis, store, [[50, 151]]) < A_ROW_FOR_EACH_MODEL / 2


def test_a_mean_whose_samples_exceed_the_budget_is_divided():
    store, budget = ed.LogitStore.from_arrays(*correlated(10, 40_000, 2)), 10_000_000
    call = partial(ed.compare, store, list(combinations(range(10), 9)), by=[], metrics=["nll", "brier"])
    whole, (divided, peak) = call(), traced(partial(call, memory=budget, n_jobs=1))
    assert peak < budget
    assert whole["seed_noise"].all()
    xr.testing.assert_allclose(divided, whole, atol=1e-6)


def test_calibrate_scores_the_members_only_for_the_pooling_single(store):
    call = partial(
        ANALYSES["calibrate"], store, [range(MODELS)], poolings="prob", memory=2 * BUDGET, n_jobs=1
    )
    assert traced(call)[1] < A_ROW_FOR_EACH_MODEL


@pytest.mark.parametrize("analysis", [name for name in ANALYSES if name != "compare"])
def test_a_machine_without_room_for_the_members_scores_is_refused(store, analysis, monkeypatch):
    ensembles = np.arange(32).reshape(2, 16)
    beyond_the_budget = peak_of(analysis, store, ensembles) - BUDGET
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=beyond_the_budget))
    with pytest.raises(ValueError, match="memory"):
        ANALYSES[analysis](store, ensembles, memory=BUDGET, n_jobs=1)
