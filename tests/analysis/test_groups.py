"""Intervals and folds where examples come in groups."""

from itertools import combinations

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as sk

import ensemble_diag as ed
from benchmarks import intervals
from ensemble_diag.analysis import folds
from ensemble_diag.analysis.inference import holm
from ensemble_diag.analysis.sampling import of_sampled_subsets
from ensemble_diag.store import split_data
from tests import twin
from tests.analysis.results import half_as_many
from tests.zoos import correlated, zoos

LOGITS, LABELS = correlated(6, 600, 3)


def annotated(logits=LOGITS, labels=LABELS, **columns):
    store = ed.LogitStore.from_arrays(logits, labels, kind="logits", label_base=0)
    if columns:
        store.annotate("test", **columns)
    return store


def reach(store, metrics, ensembles=((0,),), **options):
    found = ed.compare(store, ensembles, metrics=metrics, **({"baseline": [1]} | options))
    return ((found["ci_high"] - found["ci_low"]) / 2).values.ravel()


@pytest.mark.parametrize(("count", "tolerance"), [(7, 1e-4), (150, 0.03)])
def test_the_interval_is_the_jackknife_over_groups(count, tolerance):
    rng, names = np.random.default_rng(0), ["accuracy", "nll", "f1", "mcc", "roc_auc", "cal_roc_auc"]
    groups, times = (
        np.sort(np.append(range(count), rng.integers(count, size=600 - count))),
        rng.integers(1, 3, 600),
    )
    logs = [twin.pool(LOGITS[[model]], [1], "logit") for model in (0, 1)]

    def without(group):
        rows = np.repeat(np.arange(600), times * (groups != group))
        found = []
        for own in logs:
            labels, guesses, probs = LABELS[rows], own[rows].argmax(1), np.exp(own[rows])
            found.append([
                np.mean(guesses == labels),
                -own[rows, labels].mean(),
                np.mean(twin.f1_by_class(guesses, labels, 3)),
                sk.matthews_corrcoef(labels, guesses),
                np.mean([twin.area_under_roc(labels == c, probs[:, c]) for c in range(3)]),
                twin.area_under_roc(guesses == labels, probs.max(1)),
            ])  # fmt: skip
        return np.subtract(*found)

    variance = (count - 1) * np.var([without(group) for group in range(count)], axis=0)
    expected = stats.t.ppf(0.975, count - 1) * np.sqrt(variance)
    assert reach(annotated(groups=groups, sample_weight=times), names) == pytest.approx(
        expected, rel=tolerance
    )


@pytest.mark.parametrize(
    "columns", [{}, {"groups": np.arange(600) // 4, "sample_weight": 1 + np.arange(600) % 3}]
)
def test_influence_values_agree_with_resampling(columns):
    def copy_of(name, function):
        return ed.Metric(function, higher_is_better=True, name=f"own_{name}")

    def kappa(labels, probs, sample_weight=None):
        weights = np.ones(len(labels)) if sample_weight is None else sample_weight
        table = np.bincount(3 * labels + probs.argmax(1), weights, 9).reshape(3, 3)
        costs = np.subtract.outer(range(3), range(3)) ** 2
        return 1 - np.sum(costs * table) / np.sum(costs * np.outer(table.sum(1), table.sum(0)) / table.sum())

    found = reach(annotated(**columns), ["quadratic_kappa", copy_of("kappa", kappa)], n_boot=2000)
    assert found[0] == pytest.approx(found[1], rel=0.06)


@half_as_many
@given(zoo=zoos(classes=(2, 5), least=2))
def test_groups_of_one_row_agree_with_no_groups(zoo):
    plain, store = zoo.store(), zoo.store()
    store.annotate("test", groups=np.arange(len(zoo.labels))[::-1])
    for analysis in (ed.compare, ed.leaderboard):
        xr.testing.assert_equal(analysis(store), analysis(plain))


def test_groups_of_nearly_one_row_nearly_agree():
    names = ["accuracy", "nll", "f1", "roc_auc"]
    assert reach(annotated(groups=np.arange(600).clip(1)), names) == pytest.approx(
        reach(annotated(), names), rel=0.01
    )


def test_copies_of_rows_in_a_group_add_no_certainty():
    rows, names = np.repeat(np.arange(600), 5), ["nll", "f1", "ece"]
    copied = annotated(LOGITS[:, rows], LABELS[rows], groups=rows)
    assert reach(copied, names, n_boot=400) == pytest.approx(reach(annotated(), names, n_boot=400), rel=0.02)


def test_one_group_gives_no_interval_and_no_folds():
    store = annotated(groups=np.zeros(600, int))
    found = ed.compare(store, metrics=["accuracy", "nll", "f1"])
    assert found["difference"].notnull().all()
    assert found["ci_low"].isnull().all()
    assert (found["verdict"] == "inconclusive").all()
    assert ed.leaderboard(store, metric="accuracy")["ci_low"].isnull().all()
    with pytest.raises(ValueError, match="at least two groups"):
        ed.select(store)


@pytest.mark.slow
def test_the_interval_holds_on_speakers_with_or_without_their_groups(monkeypatch):
    speakers = intervals.Setting(groups=12)
    assert min(intervals.coverage(speakers, 80, truth_rounds=3).values()) > 0.87
    monkeypatch.setattr(ed.LogitStore, "annotate", lambda *_, **__: None)
    assert intervals.coverage(speakers, 40, truth_rounds=1)["nll"] > 0.87


def test_disjoint_ensembles_are_the_units_of_seed_noise():
    logits, labels = correlated(18, 3000, 3)
    store = annotated(logits * np.random.default_rng(0).lognormal(0, 0.6, (18, 1, 1)), labels)
    ensembles = np.arange(18).reshape(6, 3)
    each = ed.compare(store, ensembles, metrics="nll")["difference"].values.ravel()
    expected = stats.t.ppf(0.975, 5) * stats.sem(each)
    assert reach(store, "nll", ensembles, by=[], baseline=None) == pytest.approx(expected, rel=0.05)


def test_the_sampling_of_subsets_is_estimated_without_bias():
    rng = np.random.default_rng(0)
    effects, everyone = rng.normal(0, 5, 12), list(combinations(range(12), 4))
    scores = {members: effects[list(members)].mean() + rng.normal() for members in everyone}
    errors, variances = [], []
    for _ in range(300):
        windows = (np.arange(12)[:, None] + np.arange(4)) % 12
        subsets = [np.sort(row) for _ in range(4) for row in rng.permutation(12)[windows]]
        own = np.array([scores[tuple(members)] for members in subsets])
        errors.append(own.mean() - np.mean(list(scores.values())))
        variances.append(of_sampled_subsets(subsets, own, 12).variance)
    assert np.mean(variances) == pytest.approx(np.mean(np.square(errors)), rel=0.25)
    assert of_sampled_subsets(np.array(everyone), np.array(list(scores.values())), 12).variance == 0


def test_holm():
    assert holm(np.array([0.01, np.nan, 0.04, 0.03, 0.5])) == pytest.approx(
        [0.04, np.nan, 0.09, 0.09, 0.5], nan_ok=True
    )
    pairs = list(combinations(range(6), 2))
    plain, corrected = (ed.compare(annotated(), pairs, correction=how) for how in (None, "holm"))
    assert corrected["p_value"].values == pytest.approx(holm(plain["p_value"].values))
    assert ((corrected["verdict"] != "inconclusive") == (corrected["p_value"] < 0.05)).all()
    assert (corrected["verdict"] != plain["verdict"]).any()


@given(st.integers(2, 300), st.integers(2, 7), st.booleans(), st.booleans(), st.integers(0, 99))
def test_no_fold_splits_a_group_or_weighs_nothing(count, asked, weighted, one_class_each, seed):
    rng = np.random.default_rng(seed)
    groups = np.append([0, 1], rng.zipf(1.3, 598) % count)
    weights = np.append([1, 1], rng.integers(0, 2, 598)) if weighted else np.ones(600)
    labels = groups % 3 if one_class_each else LABELS
    split = split_data(
        annotated(labels=labels, logits=np.eye(3)[None, labels] * 2, groups=groups, sample_weight=weights),
        "test",
    )
    [fold_of] = folds.folds_of(split, asked, 1, seed).cuts
    counted = weights > 0
    assert len(set(zip(groups[counted], fold_of[counted], strict=True))) == len(set(groups[counted]))
    assert (
        np.count_nonzero(np.bincount(fold_of, weights))
        == min(asked, len(set(groups[counted])))
        == fold_of.max() + 1
    )


def test_a_rare_class_is_spread_over_the_folds():
    groups = np.arange(600) // 10
    labels = (groups < 5) * 1
    split = split_data(annotated(np.eye(2)[None, labels] * 2, labels, groups=groups), "test")
    [fold_of] = folds.folds_of(split, 5, 1, 0).cuts
    assert np.bincount(fold_of, labels).tolist() == [10] * 5
    assert np.bincount(fold_of).tolist() == [120] * 5


def test_a_splits_own_folds_are_used_or_refused():
    own = np.arange(600) % 4
    store = annotated(folds=own)
    assert folds.folds_of(split_data(store, "test"), 5, 1, 0).cuts[0].tolist() == own.tolist()
    with pytest.warns(UserWarning, match="has 4 folds of its own"):
        ed.calibrate(store, folds=3)
    with pytest.warns(UserWarning, match="cut through"):
        store.annotate("test", groups=[f"p{row // 10}" for row in range(600)])
    with pytest.raises(ValueError, match="cut through 60 groups, such as 'p0'"):
        ed.select(store)
    store.annotate("test", folds=store.examples("test")["groups"].to_numpy())
    assert "keep the split's own 60 whole" in ed.select(store, steps=1).note


@pytest.mark.slow
def test_select_promises_what_new_groups_bear_out():
    """Each of many poor models is good on a few groups, which only a fit that saw those groups can use."""
    rng, promised, got = np.random.default_rng(0), [], []
    for _ in range(18):  # With six groups to fit on, one trial's promise is often off by a third.
        margins, columns = intervals.draw(
            rng, intervals.Setting(groups=106, sizes=(80, 80)), np.full(40, 0.3)
        )
        store = intervals.store_of(margins[:, :480], columns["labels"][:480], groups=columns["groups"][:480])
        blind = intervals.store_of(margins[:, :480], columns["labels"][:480])
        recipes = [ed.select(each, steps=4) for each in (store, blind)]
        promised.append([recipe.scores["nll"].iloc[0] for recipe in recipes])
        probs = recipes[0].predict_proba(intervals.store_of(margins[:, 480:], columns["labels"][480:]))
        got.append(sk.log_loss(columns["labels"][480:], probs))
    by_group, by_row = np.mean(promised, 0) / np.mean(got)
    assert 0.9 < by_group < 1.15
    assert 0.9 < by_row < 1.15  # Undeclared groups are detected from the order of the rows.
