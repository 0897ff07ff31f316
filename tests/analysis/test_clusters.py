"""Intervals on rows that are clustered, but have no declared groups."""

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import ensemble_diag as ed
from benchmarks import clusters as made
from ensemble_diag.analysis.inference import Design
from ensemble_diag.store.access import split_data
from ensemble_diag.store.clusters import find_clusters

ENDS = ["ci_low", "ci_high", "p_value"]


def gap(store, **options):
    return ed.compare(store, [[0]], baseline=[1], **options)


def clusters_of(store):
    return find_clusters(split_data(store, "test"))


@pytest.fixture(scope="module")
def in_order():
    return made.sites(np.random.default_rng(0), 4, 8)


@pytest.fixture(scope="module")
def in_a_column():
    return made.sites(np.random.default_rng(0), 4, 12, "site")


@pytest.mark.slow
@pytest.mark.parametrize("name", made.CLUSTERED)
def test_intervals_on_clustered_rows_cover_the_truth(name):
    found = made.simulate(made.CLUSTERED[name], trials=8, metrics=["nll"])
    assert found["clusters found"] > 0.9
    assert found["nll"] > 0.7


@pytest.mark.parametrize("name", made.INDEPENDENT)
@pytest.mark.parametrize("models", [2, 6])
def test_independent_rows_keep_the_interval_over_rows(name, models):
    data = made.INDEPENDENT[name](np.random.default_rng(0), models)
    found = gap(data.store(), metrics="nll")
    gaps = np.subtract(*np.logaddexp(0, -made.margins(data)[:2]))
    assert "clusters" not in found.attrs
    assert found["ci_high"].item() == pytest.approx(gaps.mean() + 1.96 * stats.sem(gaps, ddof=0), abs=1e-5)


def test_rows_sorted_by_a_model_outside_the_sample_are_independent():
    data = made.independent(np.random.default_rng(0), 100)
    assert clusters_of(data.take(np.argsort(data.log_odds[1])).store()) is None


@pytest.mark.parametrize("key", ["logit", "probability", "confidence", "prediction"])
def test_many_classes_sorted_by_a_score_are_independent(key):
    rng = np.random.default_rng(0)
    labels = rng.integers(8, size=2000)
    logits = 2 * (2 * np.eye(8)[labels] + rng.normal(size=(2000, 8)) + rng.normal(0, 0.5, (3, 2000, 8)))
    probs = np.exp(logits[1]) / np.exp(logits[1]).sum(1, keepdims=True)
    keys = {"logit": logits[1, :, 5], "probability": probs[:, 5], "confidence": probs.max(1)}
    order = np.argsort(keys.get(key, probs.argmax(1)), kind="stable")
    assert clusters_of(ed.LogitStore.from_arrays(logits[:, order], labels[order], kind="logits")) is None


@pytest.mark.parametrize("weighted", [False, True])
def test_a_detected_column_gives_the_intervals_of_declared_groups(in_a_column, weighted):
    rng = np.random.default_rng(1)
    weights = {"sample_weight": rng.integers(3, size=len(in_a_column.labels))} if weighted else {}
    detected, declared = (
        in_a_column.store(**weights, **groups) for groups in ({}, {"groups": in_a_column.columns["site"]})
    )
    for analysis in (
        lambda store: gap(store, metrics=["accuracy", "nll", "f1", "roc_auc", "ece"]),
        lambda store: ed.compare(store, ed.ensembles.subsets(store, 3), by=[]),
        ed.leaderboard,
        ed.contributions,
    ):
        found, expected = analysis(detected), analysis(declared)
        xr.testing.assert_allclose(found[ENDS[:2]], expected[ENDS[:2]])
        assert "'site'" in found.attrs["clusters"]
        assert "clusters" not in expected.attrs
        assert found.attrs["clusters"] in " ".join(str(ed.summary(found)).split())


def test_blocks_end_where_the_sites_do():
    rng, sizes = np.random.default_rng(0), [300, 900, 450, 600, 250, 500]
    site = np.repeat(np.arange(6), sizes)
    found = clusters_of(made.with_skill(rng, 0.5 + np.tile(np.eye(6), (2, 1))[:, site]).store())
    ends = np.bincount(found.cluster_of).cumsum()
    assert len(ends) < 10
    assert np.abs(ends[:, None] - np.cumsum(sizes)).min(0).max() < 25


def test_a_large_split_is_tested_on_a_sample_of_its_rows():
    rng = np.random.default_rng(0)
    skill = np.repeat(rng.lognormal(0, 0.3, (2, 10)), 15_000, axis=1)
    ends = np.bincount(clusters_of(made.with_skill(rng, skill).store()).cluster_of).cumsum()
    assert len(ends) >= 4
    assert np.abs(ends - 15_000 * np.round(ends / 15_000)).max() < 1_000


def test_a_group_for_each_row_declares_the_rows_independent(in_order):
    by_row = gap(in_order.store(groups=np.arange(len(in_order.labels))), metrics="nll")
    by_block = gap(in_order.store(), metrics="nll")
    assert "clusters" not in by_row.attrs
    assert (by_block["ci_high"] - by_block["ci_low"]).item() > 3 * (
        by_row["ci_high"] - by_row["ci_low"]
    ).item()


def test_fits_and_plain_scores_do_not_see_detected_clusters(in_order):
    store = in_order.store()
    assert Design.of(split_data(store, "test")).is_simple
    assert "clusters" not in ed.evaluate(store).attrs


def test_mcnemar_is_no_more_confident_than_compare():
    # The first model is overconfident, which helps logit pooling on some sites and harms it on others.
    rng = np.random.default_rng(0)
    data = made.with_skill(rng, np.repeat([[2, -1, 2, 0, 2, -1, 2, -1], *np.full((3, 8), 0.6)], 300, axis=1))
    data.log_odds[0] *= 10
    ensembles = [[0, 1, 2], [1, 2, 3], [0, 1, 2, 3]]
    found = ed.mcnemar(store := data.store(), ensembles)
    counts = zip(found["logit_only"].values[0], found["prob_only"].values[0], strict=True)
    exact = [stats.binomtest(int(a), int(a + b)).pvalue for a, b in counts]
    clustered = ed.compare(store, ensembles, metrics="accuracy")["p_value"].values.ravel()
    np.testing.assert_allclose(found["p_value"].values[0], np.maximum(exact, clustered))
    assert np.any((clustered > 0.05) & (np.array(exact) < 0.05))
    assert "clusters" in found.attrs


def test_the_gaps_of_blends_use_the_clusters_of_the_store(in_a_column):
    store = in_a_column.store()
    found = ed.frontier(store, fit="test", budgets=[1, 4])
    by_row = ed.frontier(in_a_column._replace(columns={}).store(), fit="test", budgets=[1, 4])
    assert "'site'" in found.attrs["clusters"]
    assert (found["ci_high"] - found["ci_low"]).min() > 1.5 * (by_row["ci_high"] - by_row["ci_low"]).min()


def test_the_report_names_the_clusters(in_order, tmp_path):
    store = in_order.store()
    ed.report(store, tmp_path / "report.html")
    assert clusters_of(store).description in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("scale", [0, 1e30])
def test_constant_and_extreme_logits_are_not_clustered(scale):
    data = made.irrelevant(np.random.default_rng(0), 2)
    assert clusters_of(data._replace(log_odds=scale * data.log_odds).store()) is None


def test_a_guarantee_is_void_on_clustered_rows(in_order):
    with pytest.warns(UserWarning, match="not independent.*one_per_group"):
        assert not ed.conformal(in_order.store(), fit="test")["guaranteed"].any()
