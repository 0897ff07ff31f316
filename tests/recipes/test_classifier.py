"""`Recipe.to_sklearn` serves what `apply` gives on the outputs that the recipe was fitted on."""

import json
import warnings
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_classification
from sklearn.ensemble import AdaBoostClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.svm import SVC, LinearSVC

import ensemble_diag as ed

pytestmark = pytest.mark.filterwarnings("ignore:Zero probabilities")

TRAIN, FIT, NEW = slice(0, 150), slice(150, 300), slice(300, 400)
METHODS = ["predict_proba", "predict_log_proba", "decision_function"]


@cache
def problem(n_classes):
    X, y = make_classification(400, 6, n_informative=4, n_classes=n_classes, class_sep=2, random_state=0)
    models = {
        "ada": AdaBoostClassifier(n_estimators=10, random_state=0),
        "svc": SVC(probability=True, random_state=0),
        "linear": LogisticRegression(),
        "sgd": SGDClassifier(loss="log_loss", alpha=0.05, random_state=0),
        "forest": RandomForestClassifier(5, random_state=0),
        "bayes": GaussianNB(),
    }
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # SVC(probability=True)
        return X, y, {name: model.fit(X[TRAIN], y[TRAIN]) for name, model in models.items()}


def outputs(models, method, X):
    with np.errstate(divide="ignore"):
        return {name: getattr(model, method)(X) for name, model in models.items() if hasattr(model, method)}


def recipe_of_each(store):
    """A recipe for each model alone, so that no model escapes the test by being left out of the blend."""
    return [
        ed.select(store.sel(model=name), method="greedy", steps=1, folds=2) for name in store.models.index
    ]


def assert_serves(recipe, models, X, scores, **options):
    classifier = recipe.to_sklearn(models, **options)
    np.testing.assert_allclose(classifier.predict_proba(X), recipe.apply(scores), rtol=1e-5, atol=1e-12)
    assert classifier.predict(X).astype(str).tolist() == recipe.predict(scores).astype(str).tolist()


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    ("method", "kind"),
    [*((method, "auto") for method in METHODS), *(("predict_log_proba", k) for k in ("logits", "log_probs"))],
)
def test_each_estimator_is_called_as_it_was_at_the_fit(n_classes, method, kind):
    X, y, models = problem(n_classes)
    store = ed.LogitStore.from_arrays(outputs(models, method, X[FIT]), y[FIT], kind=kind)
    for recipe in recipe_of_each(store):
        loaded = ed.Recipe.from_json(recipe.to_json())
        assert_serves(loaded, models, X[NEW], outputs(models, method, X[NEW]))


def test_a_stack_of_different_outputs_from_a_saved_store(tmp_path):
    X, y, models = problem(3)
    methods = dict(zip(["forest", "ada", "svc"], METHODS, strict=True))

    def scores(rows):
        return {name: getattr(models[name], method)(X[rows]) for name, method in methods.items()}

    ed.LogitStore.from_arrays(scores(FIT), y[FIT]).save(tmp_path / "zoo.h5")
    recipe = ed.select(tmp_path / "zoo.h5", method="stack", folds=2)
    assert recipe.to_sklearn(models).response_methods_ == methods
    assert_serves(recipe, models, X[NEW], scores(NEW))


@pytest.mark.parametrize("column", [0, 1])
@pytest.mark.parametrize(
    ("method", "kind", "scale"),
    [("predict_proba", "auto", 1), ("predict_proba", "percent", 100), ("predict_log_proba", "log_probs", 1)],
)
def test_one_column_of_two(column, method, kind, scale):
    X, y, models = problem(2)
    store = ed.LogitStore()
    for name, scores in outputs(models, method, X[FIT]).items():
        store.add(name, pd.Series(scale * scores[:, column], name=f"prob_{column}"), labels=y[FIT], kind=kind)
    far = 4 * X[NEW]  # so that naive Bayes rounds some probabilities to 1
    new = {name: scale * scores[:, column] for name, scores in outputs(models, method, far).items()}
    for recipe in recipe_of_each(store):
        assert_serves(recipe, models, far, new)


@pytest.mark.parametrize("as_dataset", [False, True])
def test_a_store_from_estimators(as_dataset):
    X, y, models = problem(3)
    store = ed.LogitStore.from_estimators(models, X[FIT], y[FIT])
    for recipe in recipe_of_each(ed.LogitStore.from_xarray(store.to_xarray("test")) if as_dataset else store):
        expected = recipe.apply(outputs(models, "predict_proba", X[NEW]), kind="probs")
        np.testing.assert_allclose(recipe.to_sklearn(models).predict_proba(X[NEW]), expected, atol=1e-6)


@pytest.mark.parametrize("classes", [["zebra", "ant", "bee"], [30, 10, 20]])
def test_classes_in_another_order_and_one_that_no_member_saw(classes):
    X, y, _ = problem(3)
    labels, seen = np.take(classes, y), np.flatnonzero(y[TRAIN] > 0)
    models = {"linear": LogisticRegression().fit(X[seen], labels[seen])}
    store = ed.LogitStore.from_estimators(models, X[FIT], labels[FIT], classes=classes)
    (recipe,) = recipe_of_each(store)
    classifier, expected = recipe.to_sklearn(models), recipe.predict_proba(store).to_numpy()
    assert classifier.classes_.tolist() == sorted(classes)
    np.testing.assert_allclose(classifier.predict_proba(X[FIT]), expected[:, [1, 2, 0]], atol=1e-6)
    assert classifier.predict(X[FIT]).tolist() == np.take(classes, expected.argmax(axis=1)).tolist()


@pytest.mark.parametrize("method", METHODS[1:])
def test_a_format_2_recipe_of_logits_asks_for_the_method(method):
    X, y, models = problem(3)
    scores = {"ada": getattr(models["ada"], method)(X[FIT])}
    (recipe,) = recipe_of_each(ed.LogitStore.from_arrays(scores, y[FIT]))
    content = json.loads(recipe.to_json()) | {"version": 2, "tau": 0, "log_prior_ratio": [0, 0, 0]}
    del content["readings"]["ada"]["normalized"]
    old = ed.Recipe.from_json(json.dumps(content))
    with pytest.raises(ValueError, match=r"'ada'.*response_method="):
        old.to_sklearn(models)
    assert_serves(old, models, X[FIT], scores, response_method=method)
    assert_serves(old, models, X[FIT], scores, response_method={"ada": method})


def test_two_columns_made_from_one_margin_are_not_guessed():
    X, y, models = problem(2)
    margins = models["svc"].decision_function(X[FIT])
    (recipe,) = recipe_of_each(ed.LogitStore.from_arrays({"svc": np.c_[-margins, margins]}, y[FIT]))
    with pytest.raises(ValueError, match=r"'svc'.*response_method="):
        recipe.to_sklearn(models)


def test_a_method_that_is_misspelt_or_missing_is_refused():
    X, y, models = problem(2)
    (recipe,) = recipe_of_each(ed.LogitStore.from_estimators({"svc": models["svc"]}, X[FIT], y[FIT]))
    with pytest.raises(ValueError, match="response_method 'predict'"):
        recipe.to_sklearn(models, response_method="predict")
    with pytest.raises(ValueError, match="estimator 'svm'"):
        recipe.to_sklearn(models, response_method={"svm": "predict_proba"})
    with pytest.raises(ValueError, match=r"predict_proba of 'svc'.*response_method="):
        recipe.to_sklearn({"svc": LinearSVC().fit(X, y)})


def test_log_probabilities_of_an_estimator_without_predict_log_proba():
    X, y, _ = problem(3)
    models = {"svm": CalibratedClassifierCV(LinearSVC(), cv=2).fit(X[TRAIN], y[TRAIN])}
    scores = {"svm": np.log(models["svm"].predict_proba(X[FIT]))}
    (recipe,) = recipe_of_each(ed.LogitStore.from_arrays(scores, y[FIT]))
    assert_serves(recipe, models, X[FIT], scores)


def test_feature_names_and_log_probabilities():
    X, y, unnamed = problem(3)
    table = pd.DataFrame(X, columns=list("abcdef"))
    models = {"linear": LogisticRegression().fit(table[TRAIN], y[TRAIN])}
    (recipe,) = recipe_of_each(ed.LogitStore.from_estimators(models, X=table[FIT], y=y[FIT]))
    classifier = replace(recipe, temperature=2.0).to_sklearn(models)
    assert (classifier.feature_names_in_.tolist(), classifier.n_features_in_) == (list("abcdef"), 6)
    assert not hasattr(recipe.to_sklearn(unnamed), "feature_names_in_")
    halved = models["linear"].decision_function(table) / 2
    expected = halved - np.logaddexp.reduce(halved, axis=1, keepdims=True)
    np.testing.assert_allclose(classifier.predict_log_proba(table), expected, atol=1e-5)
