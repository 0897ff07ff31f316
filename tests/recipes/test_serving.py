"""A row's prediction depends on that row alone, and a bad row is named."""

import json
import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, log_softmax, logit, logsumexp, softmax
from sklearn.base import clone, is_classifier
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

import ensemble_diag as ed
from ensemble_diag.recipes import labelled
from ensemble_diag.scores.conversion import Reading
from tests.optional import needs
from tests.zoos import correlated

pytestmark = pytest.mark.filterwarnings("ignore:Zero probabilities")
make = ed.LogitStore.from_arrays
GOLDEN = Path(__file__).parents[1] / "golden"


def recipe_of(readings, n_classes=2, **changes):
    fields = {
        "members": list(readings),
        "weights": list(range(1, len(readings) + 1)),
        "pooling": "logit",
        "temperature": 0.7,
        "classes": [str(position) for position in range(n_classes)],
        "offsets": np.linspace(0.5, -0.5, n_classes).tolist(),
        "fit": "val",
        "scores": {},
        "readings": {name: reading for name, reading in readings.items() if reading},
    }
    return ed.Recipe(**fields | changes)


def by_hand(recipe, log_probs):
    shares = np.divide(recipe.weights, sum(recipe.weights))[:, None, None]
    pooled = (shares * log_probs).sum(0) if recipe.pooling == "logit" else logsumexp(log_probs, 0, shares)
    return softmax(pooled / recipe.temperature + np.array(recipe.offsets), axis=1)


def member(form, rng, n_rows, n_classes):
    """Scores with exact zeros and tiny probabilities, how to read them, and their exact logarithms."""
    logits = rng.normal(size=(n_rows, n_classes)) * rng.choice([1, 5, 40], (n_rows, 1))
    if form != "log-odds":
        logits[(rng.random(logits.shape) < 0.3) & (logits < logits.max(1, keepdims=True))] = -np.inf
    logs, floor = log_softmax(logits, axis=1), float(rng.choice([np.log(1e-12), -60, -300]))
    scores, reading = {
        "logits": (logits, Reading("logits", "all", log_floor=floor)),
        "probs": (np.exp(logs), Reading("probs", "all", log_floor=floor)),
        "scaled": (100 * np.exp(logs), Reading("probs", "all", True, floor)),
        "log-odds": (
            np.diff(np.nan_to_num(logits, neginf=0))[:, 0],
            Reading("logits", "second", log_floor=floor),
        ),
    }[form]
    least = np.where(np.isinf(logs), 0, logs).min(1, keepdims=True)
    return scores, reading, np.where(np.isinf(logs), np.minimum(least, floor), logs)


@pytest.mark.slow
@given(
    seed=st.integers(0, 2**32),
    forms=st.lists(st.sampled_from(["logits", "probs", "scaled", "log-odds"]), min_size=1, max_size=4),
    n_rows=st.integers(1, 12),
    n_classes=st.integers(2, 5),
    pooling=st.sampled_from(["logit", "prob"]),
    remembers=st.booleans(),
)
def test_a_row_is_the_same_alone_in_any_batch_and_from_any_source(
    tmp_path_factory, seed, forms, n_rows, n_classes, pooling, remembers
):
    rng, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("rows")
    n_classes, forms = (
        (2 if "log-odds" in forms else n_classes),
        (forms if remembers else ["probs"] * len(forms)),
    )
    names = [f"m{position}" for position in range(len(forms))]
    scores, readings, logs = (
        dict(zip(names, part, strict=True))
        for part in zip(*(member(form, rng, n_rows, n_classes) for form in forms), strict=True)
    )
    recipe = recipe_of(readings if remembers else dict.fromkeys(names), n_classes, pooling=pooling)
    expected = recipe.apply(scores)
    if remembers:
        np.testing.assert_allclose(expected, by_hand(recipe, np.stack(list(logs.values()))), atol=2e-5)

    store = ed.LogitStore()
    for name, values in scores.items():
        store.add(name, values, kind=readings[name].kind)
        np.save(folder / f"{name}.npy", values)
    store.save(folder / "store.h5")
    some = rng.permutation(n_rows)[: rng.integers(1, n_rows + 1)]
    for rows, found in [
        (some, recipe.apply([values[some] for values in scores.values()])),
        (
            ...,
            np.vstack([recipe.apply({name: scores[name][row] for name in names}) for row in range(n_rows)]),
        ),
        (..., recipe.predict_proba(scores)),
        (..., recipe.predict_proba(store)),
        (..., recipe.predict_proba(folder / "store.h5")),
        (..., labelled.of_files(recipe, [folder / "*.npy"], "test", {})),
    ]:
        np.testing.assert_allclose(found, expected[rows], rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("table", ["kc1", "vowel"])
def test_a_fitted_recipe_serves_real_rows_one_at_a_time(data, table):
    zoo = np.load(data / "tabular-zoos" / f"{table}.npz")
    store = make(zoo["val"], zoo["val_labels"], models=zoo["models"].tolist())
    recipe = ed.select(store, poolings="logit", steps=8)
    fitted, new = (dict(zip(zoo["models"].tolist(), zoo[split], strict=True)) for split in ("val", "test"))
    stored = store.to_xarray("test")["logits"].sel(model=recipe.members).values.astype(float)
    np.testing.assert_allclose(recipe.apply(fitted), by_hand(recipe, stored), atol=1e-6)
    alone = [
        recipe.apply({name: rows[row] for name, rows in new.items()}) for row in range(len(zoo["test"][0]))
    ]
    np.testing.assert_allclose(np.vstack(alone), recipe.apply(new), atol=1e-12)
    np.testing.assert_allclose(np.vstack(alone), recipe.predict_proba(make(new)), atol=1e-12)


def test_a_recipe_knows_its_kind(real):
    recipe = ed.select(make(list(logit(real.A)), real.animal), method="greedy", steps=4)
    new = dict.fromkeys(recipe.members, np.array([0.3, 0.8]))
    for found in (recipe.apply(new), recipe.predict_proba(new).values):
        np.testing.assert_allclose(found[:, 1], expit(np.array([0.3, 0.8]) / recipe.temperature), atol=1e-6)
    with pytest.warns(UserWarning, match="read as probabilities, but the recipe was fitted on logits.*kind="):
        recipe.predict_proba(make(new))
    np.testing.assert_allclose(recipe.predict_proba(make(new, kind="logits")), recipe.apply(new))


@pytest.mark.parametrize("reading", [Reading("probs", "all"), None])
def test_two_numbers_are_one_example_for_a_member_of_two_columns(reading):
    recipe = recipe_of({"a": reading, "b": reading})
    new = {"a": [0.9, 0.1], "b": np.array([0.9, 0.1])}
    for found in (recipe.apply(new), recipe.predict_proba(new), recipe.apply(np.array([[0.9, 0.1]] * 2))):
        np.testing.assert_allclose(found, by_hand(recipe, np.log([[[0.9, 0.1]]] * 2)), atol=1e-6)
    assert recipe.predict(new).tolist() == ["0"]


def test_a_lone_column_stays_that_of_its_class(real):
    table = pd.DataFrame({"p_cat": 1 - real.A[0], "label": np.take(["cat", "dog"], real.animal)})
    recipe = ed.select(make({"m": table}), steps=1)
    truth = table["label"].to_numpy(str)
    for new in (table["p_cat"].to_numpy(), table[["p_cat"]], pd.Series(real.A[0], name="p_dog")):
        assert np.mean(recipe.predict({"m": new}) == truth) == 0.995
        np.testing.assert_allclose(recipe.predict_proba(make({"m": new})), recipe.apply({"m": new}))


def test_scores_of_another_kind_are_never_read_in_silence():
    logits = {"a": correlated(1, 40, 3)[0][0]}
    probs = {"a": softmax(logits["a"].astype(float), axis=1)}
    for kind, fitted, other in (("logits", logits, probs), ("probs", probs, logits)):
        recipe, right = recipe_of({"a": Reading(kind, "all")}, 3), "probs" if kind == "logits" else "logits"
        with pytest.raises((ValueError, UserWarning), match="kind="):
            recipe.apply({"a": other["a"][0]})
        np.testing.assert_allclose(recipe.apply(other, kind=right), recipe.apply(fitted), atol=1e-6)
        for call in (recipe.apply, recipe.predict_proba):
            for scale in (1, 100):
                with pytest.raises(ValueError, match="kind="):
                    call({"a": scale * other["a"]})


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([np.nan, 0.5, 0.5], "NaN"),
        ([np.inf, 0.5, 0.5], r"\+inf"),
        ([1.7, -0.7, 0], "out of range"),
        ([0.2, 0.2, 0.2], "do not sum to 1"),
        ([0, 0, 0], "probability of zero"),
    ],
)
def test_a_bad_row_names_its_model_and_row(row, message):
    recipe, good = (
        recipe_of(dict.fromkeys("abc", Reading("probs", "all")), 3),
        np.tile([0.2, 0.3, 0.5], (5, 1)),
    )
    for call in (recipe.apply, recipe.predict, recipe.predict_proba):
        with pytest.raises(ValueError, match=rf"'b'.*{message}.*first: row 3"):
            call({"a": good, "b": np.vstack([good[:3], row, good[:1]]), "c": good})


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        ({"a": [[0.5, 0.5]]}, "needs the scores of 'b'"),
        (np.full((3, 4, 2), 0.5), "stack of its 2 members"),
        ("scores.csv", "got a str"),
        ([[[0.5, 0.5]], [[0.5, 0.5]] * 2], "'b' have 2 rows"),
        ([[[0.5, 0.5]], [[0.5, 0.3, 0.2]]], r"'b' have shape \(1, 3\)"),
        ([[0.5, 0.3, 0.2]] * 2, "fitted on two columns of 'a'"),
        ([[0.5, 0.5], [0.5, None]], "'b' must be all numbers"),
        ([[0.5, 0.5], ["0.5", "0.5"]], "'b' must be real numbers"),
    ],
)
def test_scores_of_the_wrong_shape_are_refused(scores, message):
    with pytest.raises(ValueError, match=message):
        recipe_of(dict.fromkeys("ab", Reading("probs", "all"))).apply(scores)


def test_tables_are_matched_by_class_name_and_arrays_by_position():
    recipe = recipe_of(dict.fromkeys("abc", Reading("probs", "all")), classes=["no", "yes"])
    rows = np.array([[0.9, 0.1], [0.3, 0.7]])
    turned = {"yes": rows[:, 1], "no": rows[:, 0]}
    new = {"a": pd.DataFrame(turned), "b": rows, "c": needs("polars").DataFrame(turned)}
    np.testing.assert_allclose(recipe.apply(new), recipe.apply([rows] * 3))
    np.testing.assert_allclose(recipe.apply([pd.DataFrame(turned).iloc[1]] * 3), recipe.apply([rows[1]] * 3))


@pytest.mark.parametrize(
    ("spelling", "options", "expected"),
    [
        ([0, 1], {}, [0, 1]),
        ([0.0, 1.0], {}, [0, 1]),
        ([1, 2], {"label_base": 1}, [1, 2]),
        ([-1, 1], {}, [-1, 1]),
        ([False, True], {}, [False, True]),
        (["0", "1"], {}, ["0", "1"]),
        ([10, 20], {"classes": [10, 20]}, [10, 20]),
        ([0, 1], {"classes": ["no", "yes"]}, ["no", "yes"]),
    ],
)
def test_predict_gives_labels_of_the_type_that_was_given(tmp_path, spelling, options, expected):
    make({"m": [0.1, 0.6, 0.4, 0.8] * 5}, np.take(spelling, [0, 0, 1, 1] * 5), **options).save(tmp_path / "s")
    ed.select(ed.open_store(tmp_path / "s"), method="greedy", steps=1).save(tmp_path / "r.json")
    found = ed.Recipe.load(tmp_path / "r.json").predict({"m": [0.01, 0.99]}).tolist()
    assert [(each, type(each)) for each in found] == [(each, type(each)) for each in expected]


@pytest.mark.parametrize("names", [["b", "c", "a"], [10, 2, 7], [False, True], [1.0, 2.0]])
def test_a_recipe_as_a_scikit_learn_classifier(names):
    X, y = make_classification(400, 6, n_informative=4, n_classes=len(names), random_state=0)
    y = np.take(names, y)
    models = {
        "linear": LogisticRegression(),
        "bayes": GaussianNB(),
        "tree": DecisionTreeClassifier(max_depth=4),
    }
    for model in models.values():
        model.fit(X[:200], y[:200])
    store = ed.LogitStore.from_estimators(models, X[200:], y[200:])
    recipe = ed.select(store, steps=6)
    blend = pickle.loads(pickle.dumps(recipe.to_sklearn(models)))
    assert is_classifier(blend)
    assert blend.classes_.tolist() == sorted(names)
    predicted = recipe.predict({name: model.predict_proba(X) for name, model in models.items()})
    np.testing.assert_array_equal(predicted, blend.predict(X), strict=True)
    np.testing.assert_allclose(blend.predict_proba(X[200:]), recipe.predict_proba(store), atol=1e-9)
    assert log_loss(y[200:], blend.predict_proba(X[200:])) < log_loss(
        y[200:], models["tree"].predict_proba(X[200:])
    )
    assert make_pipeline(clone(blend)).fit(X, y).score(X, y) == np.mean(blend.predict(X) == y) > 0.6


def test_a_member_that_was_fitted_on_margins_gives_margins():
    X, y = make_classification(200, 6, random_state=0)
    svm = LinearSVC().fit(X[:100], y[:100])
    scores = {"svm": svm.decision_function(X[100:])}
    recipe = ed.select(make(scores, y[100:]), steps=1)
    np.testing.assert_allclose(recipe.to_sklearn({"svm": svm}).predict_proba(X[100:]), recipe.apply(scores))
    with pytest.raises(ValueError, match="no classes_"):
        recipe.to_sklearn({"svm": LinearSVC()})
    with pytest.raises(ValueError, match="estimators predict '0', '1', '2'"):
        recipe.to_sklearn({"svm": LinearSVC().fit(X, np.arange(200) % 3)})


def test_loading_applying_and_saving_need_numpy_alone(tmp_path):
    script = f"""
import sys
before = set(sys.modules)
import ensemble_diag as ed
recipe = ed.Recipe.load({str(GOLDEN / "recipe-2" / "recipe.json")!r})
print(*recipe.predict([[0.2, 0.8], 97, 2.5]))
assert "réseau" in repr(recipe)
recipe.save({str(tmp_path / "again.json")!r})
decided = ed.Recipe.load({str(GOLDEN / "recipe-3" / "recipe.json")!r})
scores = {{"forest": [[0.2, 0.7, 0.1]] * 99, "votes": [[30, 60, 10]] * 99, "réseau": [[0.3, 2, -1]] * 99}}
decided = decided.with_prior(decided.estimate_prior(scores))
decided.with_cost_matrix([[0, 1, 1], [1, 0, 1], [9, 9, 0]]).predict(scores)
print(*{{name.partition(".")[0] for name in set(sys.modules) - before}} - sys.stdlib_module_names)
"""
    printed = subprocess.run(
        [sys.executable, "-c", script], check=True, capture_output=True, text=True
    ).stdout
    answer, packages = printed.splitlines()
    assert answer == "sí"
    assert {name for name in packages.split() if not name.startswith("_")} == {"ensemble_diag", "numpy"}
    assert ed.Recipe.load(tmp_path / "again.json").members == ["forest", "votes", "réseau"]


def test_the_golden_recipe_predicts_what_it_always_did():
    expected = json.loads((GOLDEN / "recipe-2" / "expected.json").read_bytes())
    found = ed.Recipe.load(GOLDEN / "recipe-2" / "recipe.json").apply(expected["scores"])
    np.testing.assert_allclose(found, expected["probabilities"], rtol=1e-5)


def test_zeros_in_a_store_that_records_only_its_floor_are_found():
    probs = {"a": np.array([[1, 0], [0.4, 0.6]]), "b": np.array([[1e-9, 1], [0.5, 0.5]])}
    with warnings.catch_warnings(action="ignore"):
        store = make(probs)
    provenance = store._backend.logits("test", "a").provenance
    del provenance["log_floor"], provenance["columns"]
    recipe = recipe_of(dict.fromkeys("ab", Reading("probs", "all", log_floor=-50)))
    np.testing.assert_allclose(recipe.predict_proba(store), recipe.apply(probs))


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("key", [str, int])
def test_a_dict_of_class_to_score_is_matched_by_name(n_classes, key):
    recipe = recipe_of({"a": Reading("logits", "all"), "b": Reading("logits", "all")}, n_classes)
    arrays = dict(zip("ab", correlated(2, 4, n_classes)[0], strict=True))
    named = {
        name: [{key(at): row[at] for at in reversed(range(n_classes))} for row in rows.tolist()]
        for name, rows in arrays.items()
    }
    expected = recipe.apply(arrays)
    np.testing.assert_allclose(recipe.apply(named), expected, rtol=1e-6)
    np.testing.assert_allclose(recipe.predict_proba(named), expected, rtol=1e-6)
    np.testing.assert_allclose(
        recipe.apply({"a": named["a"][0], "b": arrays["b"][0]}), expected[:1], rtol=1e-6
    )


@pytest.mark.parametrize(("columns", "lone"), [("first", 0.2), ("second", 0.8)])
def test_a_dict_of_both_classes_serves_a_member_of_one_column(columns, lone):
    recipe = recipe_of({"a": Reading("probs", columns)})
    np.testing.assert_allclose(
        recipe.apply({"a": {"1": 0.8, "0": 0.2}}), recipe.apply({"a": lone}), rtol=1e-6
    )


@pytest.mark.parametrize("row", [{"0": 1.0}, {"0": 0.5, "2": 0.5}, {0: 0.1, "0": 0.5, "1": 0.5}, [0.5, 0.5]])
def test_a_dict_of_other_classes_is_named(row):
    with pytest.raises(ValueError, match="classes '0', '1', but row 1 of 'a' names"):
        recipe_of({"a": Reading("probs", "all")}).apply({"a": [{"0": 0.5, "1": 0.5}, row]})
