"""Scores that contradict their reading are refused, and honest scores that resemble them are not."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, log_softmax, softmax
from sklearn.datasets import make_classification
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LinearRegression, RidgeClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

import ensemble_diag as ed
from ensemble_diag.records import Predictions
from ensemble_diag.store.admission import admit

pytestmark = pytest.mark.filterwarnings("ignore:Zero probabilities")


def simulated(n_rows=600, n_classes=2, skill=2.0, prior=None, seed=0):
    """Return labels and calibrated logits."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(n_classes, size=n_rows, p=prior)
    evidence = rng.normal(size=(n_rows, n_classes)) + skill * np.eye(n_classes)[labels]
    return labels, skill * evidence + (0 if prior is None else np.log(prior))


def make(scores, labels=None, **options):
    return ed.LogitStore.from_arrays({"net": scores}, labels, **options)


def with_predicted(column, predicted, labels=None, **fields):
    store = ed.LogitStore()
    admit(store._backend, "test", [Predictions("net", column, labels=labels, predicted=predicted, **fields)])
    return store


def assert_read_as(store, probabilities):
    found = ed.predict(store, pooling="prob").values
    np.testing.assert_allclose(
        found if np.ndim(probabilities) == 2 else found[:, 1], probabilities, atol=1e-5
    )


@pytest.mark.parametrize(("n_rows", "n_classes"), [(600, 2), (100, 3), (600, 4), (25, 10), (5000, 5)])
@pytest.mark.parametrize("labelled", [True, False])
def test_ranks_are_refused(n_rows, n_classes, labelled):
    labels, logits = simulated(n_rows, n_classes, skill=1.2)
    ascending = np.sort(softmax(logits, axis=1))
    for scores in (ascending, ascending[:, ::-1], ascending[:, ::-1].round(3), -np.sort(-logits)):
        with pytest.raises(ValueError, match=r"ranks.*axes='example,class'"):
            make(scores, labels if labelled else None)


def test_only_the_axes_settle_whether_columns_are_ranks(tmp_path):
    ranked = -np.sort(-softmax(simulated(n_classes=4)[1], axis=1))
    pd.DataFrame(ranked).add_prefix("prob_").to_csv(path := tmp_path / "net.csv", index=False)
    for options in (
        {},
        {"kind": "probs"},
        {"score_columns": "0-3"},
        {"score_columns": "0-2", "kind": "probs"},
    ):
        with pytest.raises(ValueError, match="ranks"):
            ed.LogitStore.from_files(path, **options)
    assert_read_as(ed.LogitStore.from_files(path, axes="example,class"), ranked)
    assert_read_as(make(ranked, axes="example,class"), ranked)
    assert_read_as(ed.LogitStore.from_arrays(ranked[None], axes="model,example,class"), ranked)


@pytest.mark.parametrize("prior", [[0.98, 0.02], [0.02, 0.98], [0.9, 0.09, 0.01]])
@pytest.mark.parametrize("n_rows", [5, 40, 3000])
def test_a_weak_model_of_rare_classes_may_order_every_row_alike(prior, n_rows):
    labels, logits = simulated(n_rows, len(prior), 0.3, prior)
    assert len(np.unique(logits.argsort(), axis=0)) == 1
    probabilities = softmax(logits, axis=1)
    for given in (labels, None):
        assert_read_as(make(probabilities, given), probabilities)
        if len(prior) == 2:
            assert_read_as(make(probabilities[:, 1], given), probabilities)


def test_a_biased_model_may_always_predict_one_class():
    labels, logits = simulated(skill=1.0)
    logits[:, 0] += 7
    assert_read_as(make(logits, labels), softmax(logits, axis=1))


@pytest.mark.parametrize(("n_rows", "n_classes"), [(8, 2), (600, 2), (600, 3), (50, 20)])
@pytest.mark.parametrize(("scale", "kind"), [(1, "auto"), (1, "probs"), (100, "percent"), (100, "auto")])
def test_a_confidence_beside_the_predicted_class_is_refused(n_rows, n_classes, scale, kind):
    labels, logits = simulated(n_rows, n_classes, skill=1.0)
    confidence, predicted = scale * softmax(logits, axis=1).max(axis=1), logits.argmax(axis=1)
    for cells, given in [(predicted, labels), (pd.Series(predicted).map("class {}".format), None)]:
        with pytest.raises(ValueError, match="top class"):
            with_predicted(confidence, cells, given, kind=kind)


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("options", [{}, {"score_columns": "2"}, {"score_columns": "2", "kind": "probs"}])
def test_naming_the_column_does_not_make_a_files_confidence_a_class(tmp_path, n_classes, options):
    labels, logits = simulated(n_classes=n_classes)
    table = pd.DataFrame({"target": labels, "prediction_label": logits.argmax(axis=1)})
    table["prediction_score"] = softmax(logits, axis=1).max(axis=1)
    table.to_csv(path := tmp_path / "net.csv", index=False)
    with pytest.raises(ValueError, match=r"top class.*predicted class"):
        ed.LogitStore.from_files(path, **options)


@pytest.mark.parametrize("heading", ["confidence", "Max Prob", "top1_score", "pred_conf", "score", None])
def test_a_confidence_alone_is_refused_unless_its_heading_names_a_class(heading):
    labels, logits = simulated(skill=1.0)
    confidence = softmax(logits, axis=1).max(axis=1)
    for given in (labels, None):
        with pytest.raises(ValueError, match=r"top class.*'prob_1'"):
            make(pd.Series(confidence, name=heading), given)
    assert_read_as(make(pd.Series(confidence, name="prob_1")), confidence)


@pytest.mark.parametrize("n_rows", [3, 600])
def test_the_probability_of_one_class_is_read_beside_the_predicted_class(n_rows):
    labels, logits = simulated(n_rows)
    second = softmax(logits, axis=1)[:, 1]
    assert_read_as(with_predicted(second, second > 0.5, labels), second)
    assert_read_as(with_predicted(second, second > 0.1, labels), second)


def test_a_high_threshold_explains_a_predicted_class_that_varies():
    labels, logits = simulated(skill=0.4, prior=[0.1, 0.9])
    second = softmax(logits, axis=1)[:, 1]
    assert second.min() > 0.5
    assert_read_as(with_predicted(second, second > 0.9, labels), second)


def test_a_lone_column_is_checked_for_the_positive_class_when_that_is_the_first():
    options = {"classes": ["yes", "no"]}
    labels, logits = simulated(skill=0.15, prior=[0.9, 0.1])
    first = softmax(logits, axis=1)[:, 0]
    assert first.min() > 0.5
    assert_read_as(make(first, labels, **options), 1 - first)
    labels, logits = simulated(skill=1.0)
    with pytest.raises(ValueError, match="top class"):
        make(softmax(logits, axis=1).max(axis=1), labels, **options)
    with pytest.raises(ValueError, match="regression"):
        make(0.85 - 0.7 * labels + 0.2 * np.random.default_rng(1).normal(size=600), labels, **options)


FOLDS = {
    "first": slice(120),
    "last": slice(-20, None),
    "scattered": np.random.default_rng(1).random(600) < 0.2,
}


@pytest.mark.parametrize("rows", FOLDS)
@pytest.mark.parametrize("form", ["logits", "rounded", "log_probs", "probs", "log_odds", "probability"])
def test_rows_that_were_never_predicted_are_refused(rows, form):
    labels, logits = simulated()
    scores, kind = {
        "logits": (logits, "logits"),
        "rounded": (logits.round(1), "logits"),
        "log_probs": (log_softmax(logits, axis=1), "log_probs"),
        "probs": (softmax(logits, axis=1), "probs"),
        "log_odds": (logits[:, 1] - logits[:, 0], "logits"),
        "probability": (softmax(logits, axis=1)[:, 1], "probs"),
    }[form]
    scores[FOLDS[rows]] = 0
    needs_labels = (rows, form) == ("scattered", "probability")
    for options in ({"labels": labels}, {"labels": labels if needs_labels else None, "kind": kind}):
        with pytest.raises(ValueError, match="never predicted"):
            make(scores, **options)


def test_unpredicted_rows_are_found_among_clipped_logits():
    labels, logits = simulated()
    log_odds = (logits[:, 1] - logits[:, 0]).clip(-3, 3)
    assert_read_as(make(log_odds, labels), expit(log_odds))
    log_odds[FOLDS["scattered"]] = 0
    with pytest.raises(ValueError, match="never predicted"):
        make(log_odds, labels)


def test_rows_are_checked_against_the_labels_of_their_ids():
    labels, logits = simulated()
    store = make(logits, labels, example_ids=np.arange(600), classes=["a", "b"])
    order, second = np.random.default_rng(0).permutation(600), softmax(logits, axis=1)[:, 1]
    second[FOLDS["scattered"]] = 0
    with pytest.raises(ValueError, match="never predicted"):
        store.add("other", second[order], example_ids=order)


def test_real_zeros_can_be_given_in_another_form():
    labels, logits = simulated()
    logits[:100] = 0
    assert_read_as(make(logits + 1, labels), softmax(logits, axis=1))
    second = np.where(np.arange(600) < 100, 0, softmax(logits, axis=1)[:, 1])
    assert_read_as(make(np.c_[1 - second, second], labels), second)


@pytest.mark.parametrize(
    "model",
    [
        DecisionTreeClassifier(random_state=0),
        DecisionTreeClassifier(min_samples_leaf=5, random_state=0),
        RandomForestClassifier(30, random_state=0),
        KNeighborsClassifier(weights="distance"),
    ],
)
def test_the_zeros_of_trees_and_neighbours_pass_in_any_order(model):
    X, y = make_classification(1500, 6, weights=[0.8], class_sep=1.5, random_state=0)
    second, labels = model.fit(X[:700], y[:700]).predict_proba(X[700:])[:, 1], y[700:]
    assert np.mean(second == 0) > 0.1
    for order in (np.arange(800), np.argsort(labels, kind="stable"), np.argsort(second)):
        for given in (labels[order], None):
            assert_read_as(make(second[order], given, kind="probs"), second[order])


@pytest.mark.parametrize("n_zeros", [160, 1500])
def test_a_trees_small_pure_leaves_may_be_wrong_as_often_as_a_skipped_fold(n_zeros):
    rng = np.random.default_rng(0)
    leaves = np.r_[0, 0.001, rng.uniform(0.01, 0.3, 40)]
    second = rng.permutation(np.repeat(leaves, [n_zeros, 5000, *[70] * 40]))
    labels = (rng.random(len(second)) < np.where(second == 0, 0.06, second)).astype(int)
    assert_read_as(make(second, labels), second)
    second[:800] = 0
    with pytest.raises(ValueError, match="never predicted"):
        make(second, labels)


def test_a_scattered_fold_is_found_among_rounded_probabilities():
    labels, logits = simulated(4000, skill=1.0, prior=[0.85, 0.15])
    second = softmax(logits, axis=1)[:, 1].round(2)
    assert_read_as(make(second, labels), second)
    second[::10] = 0
    with pytest.raises(ValueError, match="never predicted"):
        make(second, labels)


def test_rounded_and_rectified_logits_may_be_zero():
    labels, logits = simulated(skill=1.0)
    for scores in (logits.round(), np.maximum(logits, 0)):
        assert (~scores.any(axis=1)).sum() > 10
        assert_read_as(make(scores, labels, kind="logits"), softmax(scores, axis=1))
    log_odds = (logits[:, 1] - logits[:, 0]).round(1)
    assert_read_as(make(log_odds, labels), expit(log_odds))


@pytest.mark.parametrize(("n_rows", "share"), [(60, 0.5), (1000, 0.5), (1000, 0.1), (1000, 0.85)])
def test_a_regression_on_labels_of_0_and_1_is_refused(n_rows, share):
    X, y = make_classification(n_rows, 6, weights=[1 - share], class_sep=1.5, random_state=1)
    scores = LinearRegression().fit(X, y).predict(X)
    for labels in (y, 2 * y - 1, y == 1):
        with pytest.raises(ValueError, match="kind='logits'"):
            make(scores, labels)
    with pytest.raises(ValueError, match="kind='logits'"):
        make(pd.Series(scores, name="prob_0"), 1 - y)
    assert_read_as(make(scores.clip(0, 1), y), scores.clip(0, 1))
    assert_read_as(make(scores, kind="logits"), expit(scores))


def test_a_regression_is_recognised_without_labels_by_its_two_clusters():
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match=r"regression.*kind='logits'"):
        make(0.15 + 0.7 * rng.integers(2, size=1000) + rng.normal(0, 0.2, 1000))


def test_a_regression_on_labels_of_minus_1_and_1_is_cut_at_0():
    X, y = make_classification(500, 6, random_state=1)
    scores = LinearRegression().fit(X, 2 * y - 1).predict(X)
    accuracy = ed.evaluate(make(scores, 2 * y - 1), poolings="prob").accuracy.item()
    assert accuracy == pytest.approx(np.mean((scores > 0) == y))


@pytest.mark.parametrize(("skill", "share", "scale"), [(0.3, 0.62, 1), (2, 0.5, 0.05), (1, 0.1, 0.2)])
def test_small_log_odds_are_not_taken_for_a_regression(skill, share, scale):
    labels, logits = simulated(2000, skill=skill, prior=[1 - share, share])
    log_odds = scale * (logits[:, 1] - logits[:, 0])
    for given in (labels, None):
        assert_read_as(make(log_odds, given), expit(log_odds))


@pytest.mark.parametrize(
    ("model", "share", "separation"),
    [
        (SVC(), 0.9, 0.2),
        (RidgeClassifier(), 0.9, 1.5),
        (GradientBoostingClassifier(n_estimators=5, random_state=0), 0.7, 1.5),
    ],
)
def test_small_margins_for_a_common_class_are_not_taken_for_a_regression(model, share, separation):
    X, y = make_classification(
        1000, 8, n_informative=5, weights=[1 - share], class_sep=separation, random_state=2
    )
    margins = model.fit(X[:400], y[:400]).decision_function(X[400:])
    assert_read_as(make(margins, y[400:]), expit(margins))


@pytest.mark.parametrize("n_classes", [3, 4, 6])
def test_margins_between_pairs_of_classes_are_refused(n_classes):
    X, y = make_classification(600, 8, n_informative=6, n_classes=n_classes, random_state=0)
    model = SVC(decision_function_shape="ovo").fit(X[:300], y[:300])
    margins = model.decision_function(X[300:])
    logits = simulated(40, n_classes)[1]
    differences = np.stack([logits[:, i] - logits[:, j] for i, j in combinations(range(n_classes), 2)], 1)
    for scores, labels in [(margins, y[300:]), (-margins, y[300:]), (differences, None)]:
        with pytest.raises(ValueError, match=r"pairs.*axes='example,class'"):
            make(scores, labels, kind="logits")
    assert_read_as(make(differences, axes="example,class"), softmax(differences, axis=1))
    by_class = model.set_params(decision_function_shape="ovr").decision_function(X[300:])
    assert_read_as(make(by_class, y[300:], kind="logits"), softmax(by_class, axis=1))


def test_labels_of_only_the_first_classes_do_not_make_logits_margins():
    labels, logits = simulated(n_classes=10)
    logits, labels = logits[labels < 5], labels[labels < 5]
    assert_read_as(make(logits, labels), softmax(logits, axis=1))


@pytest.mark.parametrize("order", [[0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]])
def test_classes_in_another_order_are_not_taken_for_margins(order):
    labels, logits = simulated(n_classes=3)
    with pytest.warns(UserWarning, match="classes="):
        make(logits[:, order], labels)


def test_a_recipe_serves_any_small_batch_and_warns_of_a_large_doubtful_one():
    labels, logits = simulated(n_classes=3)
    recipe = ed.select(make(logits, labels, split="val"))
    ranked = -np.sort(-logits)
    ranked[:4] = 0
    for size in (1, 2, 10, 29):
        served = recipe.apply({"net": pd.DataFrame(ranked[:size])})
        np.testing.assert_allclose(served, recipe.apply({"net": ranked[:size]}), atol=1e-6)
    with pytest.warns(UserWarning, match="ranks"):
        recipe.apply({"net": pd.DataFrame(ranked[4:])})


def test_the_votes_of_neighbours_may_never_reach_a_majority_for_a_rare_class():
    votes = np.repeat(np.arange(11), [60, 312, 509, 448, 313, 204, 91, 42, 16, 4, 1]) / 25
    rng = np.random.default_rng(0)
    probs = np.column_stack([1 - votes, votes])[rng.permutation(len(votes))]
    store = ed.LogitStore.from_arrays(probs[None], (rng.random(len(votes)) < probs[:, 1]).astype(int))
    np.testing.assert_allclose(np.exp(store.to_xarray("test")["logits"][0]), probs, atol=1e-6)
