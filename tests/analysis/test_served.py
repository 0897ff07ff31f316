"""A recipe as an ensemble: its scores are those of the probabilities that it serves."""

import json
import warnings
from dataclasses import replace

import numpy as np
import pytest
import xarray as xr
from scipy.special import softmax

import ensemble_diag as ed

CLASSES, ALL = ["ant", "bee", "cow"], ["a", "b", "c", "d"]
TEST = {"splits": "test"}


def scores(seed, size=240):
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=size)
    probs = softmax(1.5 * np.eye(3)[labels] + rng.normal(0, 1.5, (4, size, 3)), -1)
    probs[1][probs[1] < 0.05] = 0  # zeros, which the recipe floors in its own way
    return dict(zip(ALL, probs / probs.sum(-1, keepdims=True), strict=True)), labels


def make_store():
    with pytest.warns(UserWarning, match="Zero probabilities"):
        store = ed.LogitStore.from_arrays(*scores(0), split="val", classes=CLASSES)
    add(store, "test", *scores(1))
    return store


def add(store, split, given, labels=None):
    with warnings.catch_warnings(action="ignore"):  # of the zeros again
        for name, values in given.items():
            store.add(name, values, labels=labels, split=split)


@pytest.fixture(scope="module")
def store():
    return make_store()


@pytest.fixture(scope="module")
def recipe():
    """Its classes are in another order than the store's, and so are its members."""
    return ed.Recipe(
        members=["c", "b", "a"],
        weights=[0.5, 0.3, 0.2],
        pooling="logit",
        temperature=0.4,
        classes=["bee", "cow", "ant"],
        offsets=[-0.3, 0.1, 0.2],
        fit="val",
        scores={},
    )


def served(store, recipe, split):
    return recipe.predict_proba(store, split=split).sel({"class": CLASSES}).values


def twin_of(store, recipe):
    """The store with what the recipe serves as a model, `recipe`."""
    twin = make_store()
    for split in store.splits:
        twin.add("recipe", np.log(served(store, recipe, split)), split=split, kind="logits")
    return twin


def assert_same(got, expected, names):
    for name in names:
        np.testing.assert_allclose(got[name], expected[name], rtol=2e-5, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("pooling", ["logit", "prob", "median"])
def test_scores_are_those_of_what_is_served(store, recipe, pooling):
    recipe = replace(recipe, pooling=pooling)
    result = ed.evaluate(store, recipe, per="example", metrics=["nll", "accuracy"], **TEST).squeeze()
    probs, labels = served(store, recipe, "test"), scores(1)[1]
    np.testing.assert_allclose(result["nll"], -np.log(probs[np.arange(240), labels]), rtol=1e-5, atol=1e-6)
    np.testing.assert_array_equal(result["accuracy"], probs.argmax(1) == labels)
    assert (result["ensemble"], result["pooling"], result["size"]) == ("recipe", "recipe", 3)
    assert json.loads(result["members"].item()) == {"a": 0.2, "b": 0.3, "c": 0.5}


@pytest.mark.parametrize(
    ("analysis", "options", "names"),
    [
        (ed.evaluate, {"per": "class"}, ["nll", "accuracy", "brier"]),
        (ed.calibrate, {"cross_fit": True}, ["nll", "temperature"]),
        (ed.calibrate, TEST, ["nll", "temperature"]),
        (ed.curves, {}, ["bin_count", "risk"]),
        (ed.shift, {"splits": "val"}, ["accuracy", "reference_accuracy"]),
    ],
)
def test_it_scores_as_a_model_with_its_predictions_would(store, recipe, analysis, options, names):
    result = analysis(store, recipe, **options)
    assert_same(result, analysis(twin_of(store, recipe), [["recipe"]], poolings="logit", **options), names)
    assert len(ed.summary(result))


def test_beside_ensembles_it_has_one_value_but_for_single(store, recipe):
    options = {"poolings": ["single", "logit", "prob", "vote", ed.Pooling.power(2)], **TEST}
    result = ed.evaluate(store, {"ship": recipe, "all": ALL}, **options)
    plain = ed.evaluate(store, {"ship": {"c": 0.5, "b": 0.3, "a": 0.2}, "all": ALL}, **options)
    expected = plain["nll"].copy()
    expected[0, 0, 1:] = ed.evaluate(store, recipe, **TEST)["nll"].item()
    xr.testing.assert_allclose(result["nll"], expected)
    assert "A recipe ('ship') is scored as it is served" in ed.summary(result).note
    listed = ed.evaluate(store, iter([recipe, ALL, recipe]))
    assert listed["ensemble"].values.tolist() == ["recipe", "ensemble1", "recipe#2"]


def test_comparisons_and_ranks_use_weights_and_groups(recipe):
    store = make_store()
    twin = twin_of(store, recipe)
    for each in (store, twin):
        each.annotate("test", groups=np.arange(240) // 2, sample_weight=1 + np.arange(240) % 3)
    names, alone = ["difference", "ci_low", "p_value"], [["recipe"]]
    for ours, theirs in [
        ({"ensembles": recipe, "baseline": ALL}, {"ensembles": alone, "baseline": ALL}),
        ({"ensembles": [ALL], "baseline": recipe}, {"ensembles": [ALL], "baseline": "recipe"}),
        (
            {"ensembles": {"r": recipe, "all": ALL}, "baseline": "r"},
            {"ensembles": [*alone, ALL], "baseline": "recipe"},
        ),
    ]:
        assert_same(ed.compare(store, **ours, **TEST), ed.compare(twin, **theirs, **TEST), names)
    board = ed.leaderboard(store, [recipe, ["a"], ["b"]], **TEST)
    assert_same(board, ed.leaderboard(twin, [*alone, ["a"], ["b"]], **TEST), ["score", *names])


def test_two_recipes_are_compared(store, recipe):
    other = replace(recipe, temperature=2.0)
    first, second = ed.evaluate(store, [recipe, other], **TEST)["nll"].values.ravel()
    result = ed.compare(store, recipe, baseline=other, metrics="nll", **TEST)
    assert result["difference"].item() == pytest.approx(first - second, rel=1e-5)


def test_a_recipe_is_never_averaged_with_others(store, recipe):
    board = ed.leaderboard(store, {"x": ALL[:3], "ship": recipe, "y": ALL[1:]}, by=[], **TEST)
    assert board["ensembles"].to_series().to_dict() == {"size3": 2, "ship": 1}


def test_its_gap_is_from_its_members_and_may_be_negative(store, recipe):
    bold = replace(recipe, temperature=0.02)
    options = {"family": [], **TEST}
    result = ed.decompose(store, {"bold": bold, "members": {"c": 0.5, "b": 0.3, "a": 0.2}}, **options)
    single, own = ed.evaluate(store, bold, poolings=["single", "recipe"], **TEST)["nll"].values.ravel()
    assert single < own
    np.testing.assert_allclose(result["gap"].sel(ensemble="bold"), single - own, rtol=1e-5)
    for name in ("diversity", "dependency", "bias"):
        np.testing.assert_allclose(result[name][:, 0], result[name][:, 1])
    assert ed.decompose(store, bold, **options)["gap"].item() == pytest.approx(single - own, rel=1e-5)
    compared = ed.compare(store, bold, baseline="single", metrics="nll", **TEST)
    assert compared["difference"].item() == pytest.approx(own - single, rel=1e-5)
    assert compared.attrs["baseline"] == "single"


def test_diversity_and_contributions_are_of_its_members(store, recipe):
    weights = {"c": 0.5, "b": 0.3, "a": 0.2}
    xr.testing.assert_identical(ed.diversity(store, recipe), ed.diversity(store, {"recipe": weights}))
    result = ed.contributions(store, replace(recipe, pooling="prob"))
    xr.testing.assert_equal(result, ed.contributions(store, weights, pooling="prob"))
    assert "without its temperature" in ed.summary(result).note


def test_predict_gives_the_stores_order_of_classes(store, recipe):
    np.testing.assert_array_equal(ed.predict(store, recipe, memory="20kB"), served(store, recipe, "test"))


def test_the_split_of_its_fit_is_marked(store, recipe, tmp_path):
    for result in (
        ed.evaluate(store, recipe),
        ed.calibrate(store, recipe, cross_fit=True),
        ed.leaderboard(store, [recipe, ALL]),
        ed.compare(store, [ALL], baseline=recipe),
    ):
        assert result.attrs["in_sample"] == "val"
        assert "in-sample" in ed.summary(result).note
        result.to_netcdf(tmp_path / "result.nc")
    assert "in_sample" not in ed.evaluate(store, recipe, **TEST).attrs


def test_a_split_that_lacks_a_member_is_nan_and_one_without_labels_has_no_gap(recipe):
    store = make_store()
    store.add("a", scores(2)[0]["a"], labels=scores(2)[1], split="part")
    add(store, "new", scores(3)[0])
    with pytest.warns(UserWarning, match="split 'part' lacks 'b', 'c'"):
        result = ed.evaluate(store, recipe, splits=["test", "part"])
    assert result["nll"].isnull().values.ravel().tolist() == [False, True]
    assert ed.decompose(store, recipe, splits="new", family=[])["gap"].isnull().all()
    assert ed.shift(store, recipe, splits="new")["estimated_accuracy"].notnull().all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s, r: ed.mcnemar(s, r), "has a pooling of its own. Use compare"),
        (lambda s, r: ed.compare(s, r, poolings=["logit", "prob"]), "no two to compare"),
        (lambda s, r: ed.calibrate(s, r, order="joint"), "Leave the order out"),
        (lambda s, r: ed.predict(s, r, pooling="prob"), "has its own pooling"),
        (lambda s, r: ed.evaluate(s, [r, ALL], poolings="recipe"), "no pooling 'recipe'"),
        (lambda s, r: ed.evaluate(s.sel(model=["a", "b"]), r), "'c', which is not in the store"),
        (lambda s, r: ed.compare(s.sel(model=["a", "b"]), baseline=r), "needs the scores of 'c'"),
        (lambda s, r: ed.evaluate(s, replace(r, classes=["x", "y", "z"])), "same classes"),
        (lambda s, r: ed.Ensembles({"ship": r}), "'ship' is a recipe"),
    ],
)
def test_what_has_no_meaning_is_refused(store, recipe, call, message):
    with pytest.raises(ValueError, match=message):
        call(store, recipe)


def test_memory_changes_nothing(store, recipe, tmp_path):
    store.save(tmp_path / "store")
    expected = ed.evaluate(store, recipe, per="example")
    xr.testing.assert_identical(
        ed.evaluate(tmp_path / "store", recipe, per="example", memory="1MB"), expected
    )


def test_plots_draw_it(store, recipe):
    curves = ed.curves(store, recipe)
    assert "in-sample" in ed.plot.reliability(curves, split="val").get_title()
    assert "in-sample" not in ed.plot.risk_coverage(curves).get_title()
    for ax in (
        ed.plot.decomposition(ed.decompose(store, recipe, family=[])),
        ed.plot.intervals(ed.compare(store, recipe)),
        ed.plot.leaderboard(ed.leaderboard(store, [recipe, ALL])),
        ed.plot.accuracy_line(ed.shift(store, recipe)),
        ed.plot.size_curve(ed.evaluate(store, recipe)),
    ):
        assert ax.has_data()


def test_a_stack_is_scored_as_it_is_served(store):
    recipe = ed.select(store, method="stack")
    expected = -np.log(served(store, recipe, "test")[np.arange(240), scores(1)[1]]).mean()
    assert ed.evaluate(store, recipe, **TEST)["nll"].item() == pytest.approx(expected, rel=1e-5)
    assert ed.contributions(store, recipe, shapley=False)["model"].values.tolist() == sorted(recipe.members)
