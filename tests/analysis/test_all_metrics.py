"""What metrics="all" stands for."""

import numpy as np
import pytest

import ensemble_diag as ed
from ensemble_diag.analysis.metrics import METRICS

FOR_TWO = {"precision", "recall", "binary_f1"}
OF_COUNTS = {"accuracy", "balanced_accuracy", "f1", "mcc", "kappa", "quadratic_kappa"}


def store_of(classes):
    rng = np.random.default_rng(0)
    labels = np.arange(60) % len(classes)
    logits = rng.normal(size=(2, 60, len(classes))) + np.eye(len(classes))[labels]
    return ed.LogitStore.from_arrays(logits, labels, classes=classes)


@pytest.mark.parametrize(
    ("classes", "left_out"),
    [
        (["no", "yes"], set()),
        (["none", "mild", "severe"], FOR_TWO),
        (list("abcdef"), {"quadratic_kappa", *FOR_TWO}),
        (list("012345"), FOR_TWO),
    ],
)
def test_all_is_every_metric_that_applies(classes, left_out):
    store, expected = store_of(classes), set(METRICS) - left_out
    result = ed.evaluate(store, metrics="all")
    assert set(result) == expected
    assert np.isfinite(result.to_dataarray()).all()
    assert set(ed.calibrate(store, metrics="all")) & set(METRICS) == expected
    assert set(ed.compare(store, metrics="all", n_boot=5)["metric"].values) == expected


def test_a_vote_has_only_the_metrics_of_the_confusion_matrix():
    store = store_of(list("012"))
    assert set(ed.evaluate(store, metrics="all", poolings="vote")) == OF_COUNTS
    assert "nll" in ed.evaluate(store, metrics="all", poolings=["vote", "prob"])
    assert set(ed.compare(store, metrics="all", poolings=["vote", "prob"])["metric"].values) == OF_COUNTS


def test_a_users_metric_replaces_the_built_in_one_of_its_name():
    own = ed.Metric(lambda labels, probs: 7.0, higher_is_better=True, name="mcc")
    assert (ed.evaluate(store_of(list("012")), metrics=["all", own])["mcc"] == 7).all()
