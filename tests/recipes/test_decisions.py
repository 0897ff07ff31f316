"""Decision rules: a threshold that meets a target, and a cost matrix."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.special import expit, logit
from scipy.stats import binom, norm
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

import ensemble_diag as ed
from ensemble_diag.recipes import thresholds
from ensemble_diag.scores.conversion import Reading
from tests.recipes.test_serving import recipe_of

SHARE, GAP = 0.1, 2.5  # A positive's feature is normal around GAP, and a negative's around 0.
CLASSES = ["fine", "fraud"]
PLAIN = recipe_of(
    {"m": Reading("logits", "second")},
    temperature=1,
    offsets=[0, 0],
    classes=CLASSES,
    positive_class="fraud",
    class_mix=[1 - SHARE, SHARE],
    class_mix_examples=1000,
)


def drawn(count, seed=0, share=SHARE):
    """Return exact log-odds under the mix SHARE, and labels."""
    rng = np.random.default_rng(seed)
    labels = (rng.random(count) < share).astype(int)
    return logit(SHARE) + GAP * (rng.normal(GAP * labels) - GAP / 2), labels


def store_of(scores, labels, **options):
    return ed.LogitStore.from_arrays({"m": scores}, labels, kind="logits", **{"classes": CLASSES} | options)


def true_rates(threshold):
    cut = (logit(threshold) - logit(SHARE)) / GAP + GAP / 2
    recall, false = norm.sf(cut - GAP), norm.sf(cut)
    precision = SHARE * recall / (SHARE * recall + (1 - SHARE) * false)
    return {"recall": recall, "precision": precision, "false_positive_rate": false}


SCORES, LABELS = drawn(3000)


@pytest.fixture(scope="module")
def store():
    return store_of(SCORES, LABELS)


@pytest.fixture(scope="module")
def decided(store):
    return PLAIN.with_threshold(store, recall=0.9)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:There is no guarantee")  # Some of so many draws look clustered by chance.
def test_each_target_is_met_with_95_percent_confidence():
    targets, rates = {"recall": 0.9, "precision": 0.7, "false_positive_rate": 0.05}, []
    for seed in range(200):
        store = store_of(*drawn(2000, seed))
        recipe = replace(PLAIN, class_mix_examples=100)
        points = {name: recipe.with_threshold(store, **{name: level}) for name, level in targets.items()}
        rates.append([true_rates(each.operating_point["threshold"])[name] for name, each in points.items()])
    margins = (np.array(rates) - list(targets.values())) * [1, 1, -1]
    assert ((margins < 0).sum(axis=0) <= binom.ppf(0.99, 200, 0.05)).all()
    assert (margins.mean(axis=0) < [0.04, 0.15, 0.012]).all()


@pytest.mark.parametrize(("count", "rate"), [(28, 0.1), (29, 0.1), (300, 0.1), (5000, 0.001), (3, 0.999)])
def test_the_allowed_misses_are_those_of_the_binomial(count, rate):
    expected = np.count_nonzero(binom.cdf(np.arange(count + 1), count, rate) <= 0.05) - 1
    assert thresholds.allowed_misses(count, rate) == expected
    assert (expected >= 0) == (count >= thresholds.examples_for_rate(rate))


def test_a_threshold_changes_predictions_and_no_probability(decided):
    served = ed.Recipe.from_json(decided.to_json())
    np.testing.assert_array_equal(served.apply({"m": SCORES}), PLAIN.apply({"m": SCORES}))
    flagged = served.predict({"m": SCORES}) == "fraud"
    assert np.sum(~flagged[LABELS == 1]) == thresholds.allowed_misses(LABELS.sum(), 0.1)
    assert served.operating_point["recall"] == flagged[LABELS == 1].mean()
    assert served.operating_point["precision"] == LABELS[flagged].mean()
    assert served.operating_point["void"] is None
    assert "'fraud'" in repr(served)


def test_tied_scores_fall_on_the_safe_side():
    votes = np.round(expit(SCORES) * 4) / 4
    with pytest.warns(UserWarning, match="Zero probabilities"):
        store = ed.LogitStore.from_arrays({"m": votes}, LABELS, classes=CLASSES)
    recipe = replace(PLAIN, readings={"m": Reading("probs", "second")})
    for given in (votes, votes.astype(np.float32)):
        assert (
            np.mean(recipe.with_threshold(store, recall=0.6).predict({"m": given})[LABELS == 1] == "fraud")
            > 0.6
        )
        careful = recipe.with_threshold(store, false_positive_rate=0.03)
        assert 0 < np.mean(careful.predict({"m": given})[LABELS == 0] == "fraud") < 0.03


def test_the_positive_class_may_come_first(decided, store):
    first = replace(
        PLAIN, classes=CLASSES[::-1], class_mix=[SHARE, 1 - SHARE], readings={"m": Reading("logits", "first")}
    )
    found = first.with_threshold(store, recall=0.9)
    assert found.predict({"m": SCORES}).tolist() == decided.predict({"m": SCORES}).tolist()
    assert ed.evaluate(store, found, metrics="recall")["recall"].item() == decided.operating_point["recall"]
    with pytest.raises(ValueError, match="positive_class='fine'"):
        PLAIN.with_threshold(store_of(-SCORES, LABELS, positive_class="fine"), recall=0.9)


@pytest.mark.parametrize("rule", ["threshold", "costs"])
def test_the_analyses_follow_the_rule_in_metrics_of_decisions_only(store, decided, rule):
    recipe = decided if rule == "threshold" else PLAIN.with_cost_matrix([[0, 1], [9, 0]])
    flagged, both = recipe.predict({"m": SCORES}) == "fraud", {"rule": recipe, "plain": PLAIN}
    found = ed.evaluate(store, both, metrics="all").squeeze()
    own, plain = found.sel(ensemble="rule"), found.sel(ensemble="plain")
    assert own["recall"] == pytest.approx(metrics.recall_score(LABELS, flagged))
    assert own["mcc"] == pytest.approx(metrics.matthews_corrcoef(LABELS, flagged))
    assert own["accuracy"] == pytest.approx(np.mean(flagged == LABELS)) != plain["accuracy"]
    for name in ("nll", "brier", "ece", "roc_auc", "average_precision"):
        assert own[name] == plain[name]
    counts = ed.confusion(store, recipe)["count"].squeeze()
    np.testing.assert_array_equal(counts, metrics.confusion_matrix(LABELS, flagged))
    names = ["accuracy", "recall", "nll"]
    gaps = ed.compare(store, recipe, baseline=PLAIN, metrics=names)["difference"].squeeze()
    np.testing.assert_allclose(gaps, [own[name] - plain[name] for name in names], atol=1e-6)
    rows = ed.inspect(store, recipe)
    np.testing.assert_array_equal(rows["prediction"] == "fraud", flagged)
    np.testing.assert_allclose(rows["confidence"], expit(np.where(flagged, SCORES, -SCORES)), atol=1e-5)


def test_a_classifier_follows_the_rule(decided):
    model = LogisticRegression().fit(SCORES[:, None], np.take(CLASSES, LABELS))
    expected = decided.predict({"m": model.decision_function(SCORES[:, None])})
    assert decided.to_sklearn({"m": model}).predict(SCORES[:, None]).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one of recall="),
        ({"recall": 0.9, "precision": 0.5}, "exactly one"),
        ({"recall": 1}, "recall= must be above 0"),
        ({"precision": "0.9"}, "precision= must be above 0"),
        ({"recall": 0.999}, "2,995 examples of class 'fraud'"),
        ({"false_positive_rate": 1e-4}, "29,956 examples of class 'fine'"),
        ({"precision": 0.96}, "precision=0.96"),
        ({"precision": 0.999}, "precision=0.999"),
    ],
)
def test_a_target_that_cannot_be_met_is_refused(store, options, message):
    with pytest.raises(ValueError, match=message):
        PLAIN.with_threshold(store, **options)


def test_a_threshold_is_for_two_classes(store):
    with pytest.raises(ValueError, match="with_cost_matrix"):
        recipe_of({"m": None}, 3).with_threshold(store, recall=0.9)


def test_only_precision_depends_on_the_class_mix():
    other = store_of(*drawn(2000, share=0.4))
    assert PLAIN.with_threshold(other, recall=0.9).operating_point["void"] is None
    with pytest.warns(UserWarning, match="no guarantee"):
        assert PLAIN.with_threshold(other, precision=0.7).operating_point["void"]
    point = replace(PLAIN, class_mix_examples=None).with_threshold(other, precision=0.7).operating_point
    assert (point["void"], point["reweighted"]) == (None, True)
    assert true_rates(point["threshold"])["precision"] > 0.7


def test_a_split_that_the_recipe_saw_gives_no_guarantee(store):
    with pytest.warns(UserWarning, match="hold_out"):
        assert replace(PLAIN, fit="test").with_threshold(store, recall=0.9).operating_point["void"]


@pytest.mark.parametrize("metric", ["recall", "precision"])
def test_selecting_for_one_side_alone_is_refused(store, metric):
    for call in (ed.select, ed.frontier):
        with pytest.raises(ValueError, match=rf"with_threshold\(store, {metric}="):
            call(store, metric=metric)


def test_abstention_is_fitted_on_the_rule_and_voided_by_a_later_one(store, decided):
    both = decided.with_abstention(store, max_error=0.02)
    answered, flagged = both.answers({"m": SCORES}), both.predict({"m": SCORES}) == "fraud"
    assert both.abstention["void"] is both.operating_point["void"] is None
    assert answered.mean() > 0.5
    assert np.mean(flagged[answered] != LABELS[answered]) < 0.02
    earlier = PLAIN.with_sets(store, by_class=False).with_abstention(store, max_error=0.02)
    with pytest.warns(UserWarning, match="with_abstention"):
        later = earlier.with_cost_matrix([[0, 1], [9, 0]])
    assert later.abstention["void"]
    assert later.sets["void"] is earlier.abstention["void"] is None
    with pytest.raises(ValueError, match="with_abstention"):
        ed.abstain(store, decided, max_error=0.02)


def test_a_recipe_has_one_rule(store, decided):
    with pytest.raises(ValueError, match="before with_threshold"):
        decided.with_cost_matrix([[0, 1], [9, 0]])
    with pytest.raises(ValueError, match="before with_cost_matrix"):
        PLAIN.with_cost_matrix([[0, 1], [9, 0]]).with_threshold(store, recall=0.9)


def test_sets_name_the_class_that_they_cover_least(store):
    recipe = ed.Recipe.from_json(PLAIN.with_sets(store, by_class=False).to_json())
    covered = recipe.predict_set({"m": SCORES})[LABELS == 1, 1].mean()
    assert recipe.sets["worst_class"] == {"class": "fraud", "coverage": covered, "n_examples": LABELS.sum()}
    assert f"{covered:.1%}" in repr(recipe)
    assert "by_class=True" in repr(recipe)


def test_default_sets_warn_of_a_class_that_they_mostly_miss(store):
    with pytest.warns(UserWarning, match=r"'fraud'.*by_class=True"):
        default = PLAIN.with_sets(store, alpha=0.2)
    assert default.sets == PLAIN.with_sets(store, alpha=0.2, by_class=False).sets


@pytest.mark.parametrize("by_class", [None, False])
def test_sets_beside_a_rule_hold_its_prediction_and_by_default_cover_each_class(store, decided, by_class):
    scores, labels = drawn(20_000, seed=1)
    for rule in (decided, PLAIN.with_cost_matrix([[0, 1], [2, 0]])):
        recipe = rule.with_sets(store, by_class=by_class)
        found = recipe.run({"m": np.asarray}, scores, outputs=["label", "prediction_set"])
        sets = found["prediction_set"]
        assert sets[np.arange(len(sets)), (found["label"] == "fraud").astype(int)].all()
        assert recipe.sets["by_class"] == (by_class is None)
        if by_class is None:  # The 300 positives of the fit give a standard error of 0.017.
            assert min(sets[labels == each, each].mean() for each in (0, 1)) > 0.85
        worst = recipe.sets["worst_class"]
        own = CLASSES.index(worst["class"])
        assert worst["coverage"] == recipe.predict_set({"m": SCORES})[own == LABELS, own].mean()


def test_the_precision_is_for_the_recipes_class_mix(store, decided):
    scores, labels = drawn(50_000, seed=1, share=0.4)
    for recipe in (decided.with_prior([6, 4]), PLAIN.with_prior([6, 4]).with_threshold(store, recall=0.9)):
        expected = labels[recipe.predict({"m": scores}) == "fraud"].mean()
        assert recipe.operating_point["precision"] == pytest.approx(expected, abs=0.02)


COSTS = np.array([[0, 1, 4], [2, 0, 1], [30, 3, 0]])
TABLE = pd.DataFrame(COSTS, list("abc"), list("abc")).loc[list("cab"), list("bca")]
THREE = recipe_of({"m": Reading("logits", "all")}, 3, classes=list("abc"))


@pytest.mark.parametrize(
    "matrix",
    [
        COSTS,
        COSTS.tolist(),
        pd.DataFrame(COSTS),
        TABLE,
        TABLE.T.to_dict(),
        xr.DataArray(TABLE, dims=("class", "predicted")).T,
    ],
)
def test_a_cost_matrix_predicts_the_least_expected_cost(matrix):
    recipe = ed.Recipe.from_json(THREE.with_cost_matrix(matrix).to_json())
    scores = {"m": np.random.default_rng(0).normal(size=(200, 3))}
    expected = np.take(list("abc"), (THREE.apply(scores) @ COSTS).argmin(axis=1))
    assert recipe.predict(scores).tolist() == expected.tolist() != THREE.predict(scores).tolist()


def test_a_masked_class_is_never_the_cheapest():
    recipe = replace(THREE, readings={"m": Reading("logits", "all", masks=True)}).with_cost_matrix(COSTS)
    assert recipe.predict({"m": [[0, -50, 0], [0, -np.inf, 0]]}).tolist() == ["b", "c"]


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (np.eye(2), r"shape \(3, 3\)"),
        ([[0, 1], [1]], "numbers"),
        ("costs.csv", "numbers"),
        (np.where(COSTS, np.inf, 0), "finite"),
        (TABLE.rename(columns={"a": "z"}), "columns are named"),
        (np.ones((3, 3)), "same cost"),
    ],
)
def test_a_faulty_cost_matrix_is_refused(matrix, message):
    with pytest.raises(ValueError, match=message):
        THREE.with_cost_matrix(matrix)


def test_a_matrix_of_gains_is_questioned():
    with pytest.warns(UserWarning, match="negative"):
        THREE.with_cost_matrix(np.eye(3))


def test_the_file_of_a_rule_is_checked(decided):
    content = json.loads(decided.to_json())
    for change, message in [
        ({"operating_point": content["operating_point"] | {"threshold": 2}}, "operating_point.threshold"),
        ({"cost_matrix": [[0, 1]]}, "cost_matrix must be"),
        ({"cost_matrix": [[0, 1], [1, 0]]}, "no cost_matrix"),
    ]:
        with pytest.raises(ValueError, match=message):
            ed.Recipe.from_json(json.dumps(content | change))
