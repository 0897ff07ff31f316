"""The ways in which thousands of models and ensembles are kept within time and memory, against plain ones."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

import ensemble_diag as ed
from ensemble_diag.analysis import pair_counts, temperatures
from ensemble_diag.analysis.disagreement import PAIRWISE
from ensemble_diag.analysis.distribution_shift import LineFit
from ensemble_diag.analysis.inference import holm, holm_among
from tests import twin
from tests import twin_calibration as plain
from tests.peaks import traced
from tests.zoos import correlated


def subsets(models, count, sizes):
    rng = np.random.default_rng(0)
    return [rng.choice(models, rng.choice(sizes), replace=False) for _ in range(count)]


def two_splits(*shape):
    logits, labels = correlated(*shape)
    store = ed.LogitStore.from_arrays(logits, labels)
    for name, own in zip(store.models.index, correlated(*shape, seed=1)[0], strict=True):
        store.add(name, own + logits[0], split="shifted")
    return store


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("measure", PAIRWISE)
def test_matrix_products_count_what_is_counted_pair_by_pair(measure, weighted, monkeypatch):
    store = two_splits(9, 150, 12)
    if weighted:
        store.annotate("test", sample_weight=np.random.default_rng(0).uniform(0, 3, 150).round(1))
    products = ed.pairwise(store, measure=measure)
    monkeypatch.setattr(pair_counts, "_MAX_WASTE", 0)
    xr.testing.assert_allclose(products, ed.pairwise(store, measure=measure), atol=1e-12)


@pytest.mark.parametrize("most", [1, 7, 40])
@pytest.mark.parametrize("per", [None, "class"])
def test_how_pairs_are_cut_into_bands_changes_nothing(most, per, monkeypatch):
    store, ensembles = two_splits(9, 60, 3), [[4], [8, 1], [0, 0, 2, 7], range(9), [3, 5, 6]]

    def results():
        return (
            ed.diversity(store, ensembles, per=per),
            ed.pairwise(store, per=per),
            ed.shift(store, ensembles),
        )

    expected = results()
    monkeypatch.setattr(pair_counts, "_MAX_PAIRS", most)
    for found, whole in zip(results(), expected, strict=True):
        xr.testing.assert_allclose(found, whole, atol=1e-12)


@pytest.fixture(scope="module")
def many():
    return two_splits(600, 200, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        lambda store, **options: ed.diversity(store, subsets(600, 150, [100]), **options),
        lambda store, **options: ed.diversity(store, [range(600)], **options),
        lambda store, **options: ed.shift(store, [range(3)], **options),
        lambda store, **options: ed.leaderboard(store, splits="test", **options),
        lambda store, **options: ed.decompose(store, family=[], estimator="jackknife", **options),
        ed.pairwise,
    ],
)
def test_pairs_of_many_models_keep_to_the_budget(many, call):
    result, peak = traced(lambda: call(many, memory="12MB"))
    assert peak < 12e6 + result.nbytes


def test_a_leaderboard_in_bands_and_in_a_file_is_the_same():
    store = ed.LogitStore.from_arrays(*correlated(150, 2500, 2))
    for metric in ("nll", "accuracy"):
        expected = ed.leaderboard(store, metric=metric)
        xr.testing.assert_allclose(ed.leaderboard(store, metric=metric, memory="4MB"), expected, atol=1e-6)


@given(st.lists(st.sampled_from([0, 1e-4, 0.001, 0.02, 0.3, 1, np.nan]), min_size=1, max_size=12))
def test_holm_follows_its_definition(values):
    values = np.array(values, float)
    known = values[~np.isnan(values)]
    expected = [
        min(max((q * np.sum(known >= q) for q in known if q <= p), default=np.nan), 1) for p in values
    ]
    np.testing.assert_allclose(holm(values), expected)
    np.testing.assert_allclose(holm_among(values[::2], values.copy()), expected[::2])


def test_a_line_is_the_same_in_parts():
    x, noise = 1e3 + np.random.default_rng(0).normal(size=(2, 50))
    found = LineFit().add(x[:0], x[:0]).add(x[:9], noise[:9]).add(x[9:], noise[9:]).result()
    expected = *np.polyfit(x, noise, 1), np.corrcoef(x, noise)[0, 1] ** 2, np.mean((x - noise) ** 2)
    assert [found[name] for name in ("slope", "intercept", "r2", "mse")] == pytest.approx(expected)


@pytest.mark.parametrize(("models", "scale"), [(2, 1), (3, 300), (12, 4), (400, 1), (400, 30)])
def test_the_jackknife_from_a_running_sum_is_that_of_leaving_each_out(models, scale):
    logits, labels = correlated(models, 40, 5, scale=scale)
    logits = (logits + np.random.default_rng(0).normal(size=(models, 40, 1))).astype(np.float32)

    def nll(some):
        return plain.nll(log_softmax(some.mean(0, dtype=float), -1), labels)

    without = np.mean([nll(np.delete(logits, model, 0)) for model in range(models)])
    result = ed.decompose(ed.LogitStore.from_arrays(logits, labels), estimator="jackknife", poolings="logit")
    expected = models * nll(logits) - (models - 1) * without
    assert result["bias"].values.flat[0] == pytest.approx(expected, rel=2e-6, abs=2e-6)


@pytest.mark.parametrize("path", ["tuned", "general"])
@pytest.mark.parametrize("classes", [3, 300])
def test_many_temperatures_take_few_passes_and_are_exact(classes, path, monkeypatch):
    logits, labels = correlated(8, 300, classes, scale=2)
    logits *= np.linspace(0.5, 2, 8, dtype=np.float32)[:, None, None]
    ensembles, passes, moments = subsets(8, 120, [2, 3, 5]), [], temperatures.FitData.moments
    monkeypatch.setenv("ENSEMBLE_DIAG_PATH", path)
    monkeypatch.setattr(
        temperatures.FitData,
        "moments",
        lambda own, some, *rest: passes.append(len(some)) or moments(own, some, *rest),
    )
    store, named = (
        ed.LogitStore.from_arrays(logits, labels),
        dict(zip(map(str, range(120)), ensembles, strict=True)),
    )
    result = ed.calibrate(store, named, fit="test", metrics="nll", poolings=["logit", "prob"])
    assert sum(passes) < 2.4 * 240
    for row in range(0, 120, 9):
        for column, pooling in enumerate(["logit", "prob"]):
            pooled = twin.pool(logits[ensembles[row]], np.ones(len(ensembles[row])), pooling)
            expected = plain.temperature(pooled, labels)[0]
            assert result["temperature"].values[row, column] == pytest.approx(expected, rel=1e-5)
