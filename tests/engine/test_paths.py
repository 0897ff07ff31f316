"""The general path and the tuned one agree wherever both apply."""

import os
import subprocess
import sys
import tracemalloc
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import ensemble_diag as ed
from tests.analysis.results import half_as_many
from tests.zoos import POOLINGS, assert_close, assert_same_metrics, correlated, every_metric, zoos


@contextmanager
def general():
    with mock.patch.dict(os.environ, ENSEMBLE_DIAG_PATH="general"):
        yield


@given(zoos(), st.sampled_from([None, "class", "example"]))
def test_every_metric_under_every_pooling(zoo, per):
    run = partial(ed.evaluate, zoo.store(), zoo.ensemble(), metrics=every_metric(zoo), poolings=POOLINGS)
    tuned = run(per=per)
    with general():
        plain = run(per=per)
    assert_same_metrics(zoo, plain, tuned)


@half_as_many
@given(zoo=zoos(), pooling=st.sampled_from(["logit", "prob"]))
def test_predictions(zoo, pooling):
    tuned = ed.predict(zoo.store(), pooling=pooling)
    with general():
        assert_close(ed.predict(zoo.store(), pooling=pooling), tuned)


@pytest.fixture(scope="module", params=[4, 60])
def store(request):
    logits, labels = correlated(5, 600, request.param, scale=2)
    counts = np.geomspace(500, 20, request.param).round()
    made = ed.LogitStore.from_arrays(logits[:, :300], labels[:300], split="val", train_counts=counts)
    for name, own in zip(made.models.index, logits, strict=True):
        made.add(name, own[300:], labels=labels[300:], split="test")
    return made


ANALYSES = {
    "tau": lambda store: ed.evaluate(store, tau=1, poolings=POOLINGS),
    "decompose": lambda store: ed.decompose(store, estimator="jackknife", per="class"),
    "diversity": lambda store: ed.diversity(store, per="class"),
    "pairwise": ed.pairwise,
    "curves": ed.curves,
    "shift": ed.shift,
    "mcnemar": ed.mcnemar,
    "compare": lambda store: ed.compare(store, metrics=["nll", "accuracy", "f1", "ece"], n_boot=20),
    "calibrate": lambda store: ed.calibrate(store, cross_fit=True),
    "joint": lambda store: ed.calibrate(store, order="joint", cross_fit=True),
    "own first": lambda store: ed.calibrate(store, order="calibrate-then-pool"),
    "select": lambda store: ed.select(store, steps=4, target_prior="uniform").scores.to_xarray(),
}


@pytest.mark.filterwarnings("ignore:Split 'val' has no example")
@pytest.mark.parametrize("name", ANALYSES)
def test_every_analysis(store, name):
    tuned = ANALYSES[name](store)
    with general():
        xr.testing.assert_allclose(ANALYSES[name](store), tuned, rtol=1e-3, atol=1e-4)


def test_threads_memory_and_the_disk_do_not_change_a_bit(tmp_path):
    store = ed.LogitStore.from_arrays(*correlated(6, 9000, 4))
    store.save(tmp_path / "store")
    ensembles = ed.ensembles.subsets(store, [2, 3])
    options = {"metrics": ["nll", "ece", "mcc", "roc_auc"], "poolings": ["prob", "median", "power(0.3)"]}
    xr.testing.assert_identical(
        ed.evaluate(tmp_path / "store", ensembles[::4], **options, n_jobs=3, memory="16MB"),
        ed.evaluate(store, ensembles[::4], **options, n_jobs=1),
    )


def test_all_probabilities_are_never_held_at_once():
    store = ed.LogitStore.from_arrays(*correlated(9, 2000, 30))
    ensembles = ed.ensembles.subsets(store, 4)  # These have 60 MB of probabilities.
    own = ed.Metric(lambda labels, probs: probs[0, 0], higher_is_better=True)
    ed.evaluate(store, ensembles[:1], metrics=own, poolings="prob")
    tracemalloc.start()
    try:
        ed.evaluate(store, ensembles, metrics=own, poolings="prob", memory="20MB")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20e6


@pytest.mark.slow
def test_the_general_path_needs_no_numba():
    code = "import sys, ensemble_diag as ed; ed.calibrate(ed.demo_store(), [[0, 1]], target_prior='uniform')"
    with general():
        subprocess.run([sys.executable, "-c", f"{code}; sys.exit('numba' in sys.modules)"], check=True)


def test_an_unknown_path_is_refused(store, monkeypatch):
    monkeypatch.setenv("ENSEMBLE_DIAG_PATH", "fast")
    with pytest.raises(ValueError, match=r"ENSEMBLE_DIAG_PATH.*'fast'"):
        ed.evaluate(store)
