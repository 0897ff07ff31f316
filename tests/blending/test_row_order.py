"""Folds and held-out parts respect the order of the rows."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import ensemble_diag as ed
from benchmarks import blenders, row_order
from ensemble_diag.analysis.folds import cut, folds_of
from ensemble_diag.store import split_data
from ensemble_diag.store.clusters import Clusters
from tests.zoos import correlated


def folds(logits, labels, seed=0):
    return cut(split_data(ed.LogitStore.from_arrays(logits, labels), "test"), 5, seed)


@pytest.mark.parametrize("by_label", [False, True])
def test_a_fold_is_a_contiguous_block_of_each_class(by_label):
    logits, labels = correlated(3, 1000, 4)
    order = np.argsort(labels * by_label, kind="stable")
    fold_of, labels = folds(logits[:, order], labels[order]), labels[order]
    for label in range(4):
        own = fold_of[labels == label]
        assert (np.diff(own) >= 0).all()
        assert np.ptp(np.bincount(own, minlength=5)) <= 2


def test_classes_with_few_rows_still_give_equal_folds():
    assert np.bincount(folds(*correlated(2, 500, 400))).tolist() == [100] * 5


def test_seeds_and_repeats_give_different_cuts():
    logits, labels = correlated(2, 300, 3)
    cuts = folds_of(split_data(ed.LogitStore.from_arrays(logits, labels), "test"), 2, 5, 0).cuts
    assert len({tuple(each == each[0]) for each in cuts}) == 5
    assert (folds(logits, labels, seed=1) != folds(logits, labels)).any()


SCORES = {
    "a model's confidence": lambda probs, labels: probs[1].max(1),
    "the average's probability of a class": lambda probs, labels: -probs.mean(0)[:, 1],
    "the loss": lambda probs, labels: probs[0, np.arange(len(labels)), labels],
    "the predicted class": lambda probs, labels: probs[0].argmax(1),
}


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("classes", [2, 10])
def test_rows_sorted_by_a_score_are_cut_at_random(score, classes):
    logits, labels = correlated(3, 3000, classes)
    order = np.argsort(SCORES[score](softmax(logits, -1), labels), kind="stable")
    fold_of = folds(logits[:, order], labels[order])
    mean_positions = np.bincount(fold_of, np.arange(3000)) / 600
    assert np.abs(mean_positions - 1500).max() < 150


def test_hold_out_keeps_the_last_sites_apart():
    (logits, labels), _ = row_order.sites_in_order(np.random.default_rng(0))
    store = ed.LogitStore.from_arrays(logits, labels, split="val").hold_out("val", share=1 / 3)
    held = store.to_xarray("val-held")["example"].values
    assert len(held) == 1000
    assert np.mean(held >= 2000) > 0.8
    assert held.min() >= 1500


@pytest.mark.slow
def test_the_promise_holds_on_new_sites():
    rngs = map(np.random.default_rng, range(3))
    found = pd.DataFrame([row_order.trial(*row_order.sites_in_order(rng), rng) for rng in rngs]).mean()
    assert abs(found["default, excess"]) < 0.05 < found["random folds, excess"] - found["default, excess"]
    assert found["default"] < min(found["random folds"], found["plain average"])


def with_site_quirks(rng, sites, rows):
    """Each of 40 like models has a strong bias of its own for each site and true class."""
    site, labels = np.arange(sites).repeat(rows), rng.integers(2, size=sites * rows)
    shared = 1.3 * np.eye(2)[labels] + rng.normal(size=(len(site), 2))
    quirks = rng.normal(0, 1.5, (40, sites, 2, 2))[:, site, labels]
    return shared + quirks + rng.normal(0, 0.4, quirks.shape), labels


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_few_undeclared_sites_do_not_decide_which_of_many_models_are_kept():
    ratios = []
    for rng in map(np.random.default_rng, range(3)):
        fit, (logits, labels) = with_site_quirks(rng, 6, 200), with_site_quirks(rng, 200, 10)
        recipe = ed.select(ed.LogitStore.from_arrays(*fit, kind="logits"), steps=8)
        average = blenders.plain_average(softmax(fit[0], -1), fit[1])(softmax(logits, -1))
        served = recipe.apply({f"model{place}": own for place, own in enumerate(logits)})
        ratios.append(blenders.nll(served, labels) / blenders.nll(average, labels))
    assert np.median(ratios) < 1.02


def test_folds_reunite_the_blocks_of_one_site():
    sizes, means = np.array([60, 40, 100, 30, 70, 100]), np.array([[1.0], [1.1], [-1], [2], [2.1], [0]])
    blocks = Clusters(np.arange(6).repeat(sizes), "", (sizes, sizes[:, None] * means))
    np.testing.assert_array_equal(blocks.runs(4), np.arange(4).repeat(100))
