"""The positive class: how it is decided and kept, and the results that follow it."""

import html
import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.special import expit
from sklearn import metrics

import ensemble_diag as ed

Store = ed.LogitStore
_rng = np.random.default_rng(0)
Y = _rng.random(400) < 0.2
P = {name: expit(2.5 * Y - 2 + _rng.normal(size=len(Y))) for name in "ab"}
EXPECTED = {
    "average_precision": metrics.average_precision_score(Y, P["a"]),
    "precision": metrics.precision_score(Y, P["a"] > 0.5),
    "recall": metrics.recall_score(Y, P["a"] > 0.5),
    "binary_f1": metrics.f1_score(Y, P["a"] > 0.5),
}


def store_of(positive="cat", negative="dog", *, first=True, **options):
    tables = {name: pd.DataFrame({positive: p, negative: 1 - p}) for name, p in P.items()}
    tables = tables if first else {name: table.iloc[:, ::-1] for name, table in tables.items()}
    return Store.from_arrays(tables, np.where(Y, positive, negative), **options)


def scores(store):
    result = ed.evaluate(store, [["a"]], metrics=list(EXPECTED), poolings="prob")
    return {name: result[name].item() for name in EXPECTED}


@pytest.fixture(scope="module")
def cats():
    return store_of(positive_class="cat")


@pytest.fixture(scope="module")
def recipe(cats):
    return ed.select(cats, metric="binary_f1", method="greedy", steps=3, fit="test")


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("names", [(True, False), ("yes", "no"), ("spam", "not spam")])
def test_class_names_decide_and_columns_keep_their_order(names, first):
    store = store_of(*names, first=first)
    assert store.positive_class == str(names[0])
    assert store.classes == list(map(str, names if first else names[::-1]))
    assert scores(store) == pytest.approx(EXPECTED)


def test_the_option_decides_and_otherwise_the_second_class(cats):
    assert scores(cats) == pytest.approx(EXPECTED)
    assert scores(store_of("no", "yes", positive_class="no")) == pytest.approx(EXPECTED)
    assert store_of().positive_class == "dog"


@pytest.mark.parametrize(("heading", "options"), [("prob_cat", {}), ("prob", {"positive_class": "cat"})])
def test_a_lone_column_is_for_the_positive_class(heading, options):
    store = Store.from_arrays({"a": pd.DataFrame({heading: P["a"]})}, np.where(Y, "cat", "dog"), **options)
    assert (store.classes, store.positive_class) == (["cat", "dog"], "cat")
    assert scores(store) == pytest.approx(EXPECTED)


def test_results_name_the_class_as_the_labels_do():
    store = Store.from_arrays({"a": P["a"]}, Y + 1, label_base=1)
    assert ed.evaluate(store, metrics="recall").attrs["positive_class"] == "2"


def test_a_wrong_positive_class_is_refused(cats):
    for call in (
        lambda: store_of(positive_class="fox"),
        lambda: Store.from_arrays({"a": np.eye(3)}, positive_class=1),
        lambda: cats.add("c", np.c_[P["a"], 1 - P["a"]], split="test", positive_class="dog"),
    ):
        with pytest.raises(ValueError, match="positive_class"):
            call()


@pytest.mark.parametrize("options", [{"positive_class": "cat"}, {"positive": "yes", "negative": "no"}])
def test_copies_and_views_keep_it(tmp_path, options):
    store = store_of(**options)
    store.save(tmp_path / "folder")
    store.save(tmp_path / "one.h5")
    copies = [
        *map(ed.open_store, [tmp_path / "folder", tmp_path / "one.h5"]),
        store.hold_out("test"),
        store.sel(model=["a"]),
        store.sel(example=Y | (P["a"] > 0.1)),
        Store.from_xarray(store.to_xarray("test")),
        Store.from_xarray(store.to_xarray("test").isel({"class": [1, 0]})),
    ]
    assert {copy.positive_class for copy in copies} == {store.classes[0]}


def test_an_older_store_keeps_its_second_class_until_it_is_told(tmp_path):
    store_of("yes", "no").save(tmp_path / "old")
    for record in list((tmp_path / "old").rglob("positive_by_name.json*")):  # the file and its receipt
        record.unlink()
    old = ed.open_store(tmp_path / "old", "a")
    old.add("c", np.c_[P["a"], 1 - P["a"]], split="test")
    assert scores(old)["recall"] == pytest.approx(metrics.recall_score(~Y, P["a"] < 0.5))
    assert Store.from_xarray(old.to_xarray("test")).positive_class == "no"
    old.add("d", np.c_[P["a"], 1 - P["a"]], split="test", positive_class="yes")
    assert scores(old) == pytest.approx(EXPECTED)


@pytest.mark.parametrize("metric", ["recall", "average_precision"])
@pytest.mark.parametrize(
    ("analysis", "plot"),
    [
        (lambda store, metric: ed.compare(store, baseline=["a"], metrics=metric, n_boot=100), "intervals"),
        (lambda store, metric: ed.leaderboard(store, metric=metric, n_boot=100), "leaderboard"),
        (lambda store, metric: ed.contributions(store, metric=metric, n_boot=100), "contributions"),
        (lambda store, metric: ed.calibrate(store, fit="test", metrics=metric)[[metric]], None),
        (lambda store, metric: ed.evaluate(store, metrics=metric), "pooling_scatter"),
    ],
)
def test_analyses_follow_it_in_either_column_and_name_it(cats, analysis, plot, metric):
    result = analysis(cats, metric)
    xr.testing.assert_allclose(result, analysis(store_of(first=False), metric), atol=1e-5)
    assert result.attrs["positive_class"] == "cat"
    assert "'cat'" in ed.summary(result).note
    if plot:
        assert "'cat'" in getattr(ed.plot, plot)(result).get_xlabel()


def test_a_result_names_it_only_if_it_matters(cats):
    assert "positive_class" not in ed.evaluate(cats, metrics=["accuracy", "roc_auc"]).attrs
    assert "'cat'" in ed.summary(ed.evaluate(cats, metrics="recall")["recall"]).note


def test_select_aims_at_it_and_the_recipe_records_it(recipe):
    mirrored = ed.select(store_of(first=False), metric="binary_f1", method="greedy", steps=3, fit="test")
    np.testing.assert_allclose(recipe.scores["binary_f1"], mirrored.scores["binary_f1"], atol=0.01)
    loaded = ed.Recipe.from_json(recipe.to_json())
    assert (loaded.classes, loaded.positive_class, loaded.positive_source) == (
        ["cat", "dog"],
        "cat",
        "option",
    )
    assert "'cat'" in loaded.note
    with pytest.raises(ValueError, match="positive_class"):
        ed.Recipe.from_json(json.dumps(json.loads(recipe.to_json()) | {"positive_class": "fox"}))


@pytest.mark.parametrize(
    "serve",
    [
        lambda recipe: recipe.apply({name: p[:, None] for name, p in P.items()}),
        lambda recipe: recipe.apply({name: pd.DataFrame({"prob": p}) for name, p in P.items()}),
        lambda recipe: recipe.predict_proba(Store.from_arrays(P)),
        lambda recipe: recipe.predict_proba(Store.from_arrays(P, classes=["cat", "dog"])),
        lambda recipe: recipe.predict_proba(Store.from_arrays(P, classes=["dog", "cat"])),
    ],
)
def test_a_recipe_takes_a_lone_column_for_the_positive_class(cats, recipe, serve):
    np.testing.assert_allclose(serve(recipe), recipe.predict_proba(cats), atol=1e-5)


def test_the_frontier_and_the_report_name_it(cats, tmp_path):
    result = ed.frontier(cats, metric="binary_f1", method="greedy", steps=2, fit="test", budgets=[1])
    assert "'cat'" in ed.summary(result).note
    assert "'cat'" in ed.plot.frontier(result).get_ylabel()
    ed.report(cats, tmp_path / "report.html", metric="average_precision")
    assert "average precision of 'cat'" in html.unescape((tmp_path / "report.html").read_text("utf-8"))
