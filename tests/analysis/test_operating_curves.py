"""ROC and precision-recall curves, their operating points, and their plots."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy.special import expit
from sklearn import metrics

import ensemble_diag as ed
from tests.recipes.test_decisions import LABELS, PLAIN, SCORES, store_of


@pytest.mark.parametrize("positive", [0, 1])
@pytest.mark.parametrize("weighted", [False, True])
def test_the_curves_are_those_of_scikit_learn(positive, weighted):
    scores, weights = SCORES.round(), np.arange(len(LABELS)) % 3 if weighted else None
    store = ed.LogitStore.from_arrays({"m": np.c_[0 * scores, scores]}, LABELS, positive_class=positive)
    if weighted:
        store.annotate("test", sample_weight=weights)
    found = ed.operating_curves(store, poolings="prob").squeeze()
    truth, own = positive == LABELS, expit(scores if positive else -scores)
    false, recall, cuts = metrics.roc_curve(truth, own, sample_weight=weights, drop_intermediate=False)
    first = np.searchsorted(recall, found["recall"].values - 1e-12)
    np.testing.assert_allclose(found["false_positive_rate"], false[first])
    np.testing.assert_allclose(found["threshold"], cuts[first], rtol=1e-5)
    flagged = own >= cuts[first[150]]
    assert found["precision"][150] == pytest.approx(
        metrics.precision_score(truth, flagged, sample_weight=weights)
    )
    likeliest = (scores > 0) == positive
    assert found["operating_recall"] == pytest.approx(
        metrics.recall_score(truth, likeliest, sample_weight=weights)
    )


def test_the_plots_mark_the_operating_point_of_a_recipe():
    store = store_of(SCORES, LABELS)
    store.add("m", SCORES, split="unlabelled")
    recipe = PLAIN.with_threshold(store, recall=0.9)
    found, point = ed.operating_curves(store, recipe), recipe.operating_point
    for plot, rates in [
        (ed.plot.roc, ["false_positive_rate", "recall"]),
        (ed.plot.precision_recall, ["recall", "precision"]),
    ]:
        ax = plot(found, ax=Figure().subplots())
        (ring,) = (line for line in ax.lines if line.get_marker() == "o")
        assert ring.get_xydata()[0] == pytest.approx([point[rate] for rate in rates])
        assert "'fraud'" in ax.get_xlabel() + ax.get_ylabel()
    assert found.sel(split="unlabelled").to_dataarray().isnull().all()
    assert ed.summary(found)["operating_recall"].dropna().to_numpy() == pytest.approx(point["recall"])


def test_more_than_two_classes_are_refused():
    with pytest.raises(ValueError, match="two classes"):
        ed.operating_curves(ed.LogitStore.from_arrays({"m": np.diag([2.0, 3, 4]) - 1}, [0, 1, 2]))
