"""`compare` sets a recipe against the best single model and the plain average, and names every baseline."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

import ensemble_diag as ed
from ensemble_diag.cli import main

BEST, AVERAGE = "best single model", "plain average"
EVEN, SKEWED = (1 / 3,) * 3, (0.85, 0.1, 0.05)


def split_of(seed, noises, size=1500, mix=EVEN, trained_on=EVEN):
    """Overconfident models, which expect the class mix that they were trained on."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(3, size, p=mix)
    noises = np.array(noises)[:, None, None]
    evidence = (np.eye(3)[labels] + noises * rng.normal(size=(3, size, 3))) / noises**2
    return 2 * (evidence + np.log(trained_on)), labels


def store_of(**splits):
    store = ed.LogitStore()
    for split, (logits, labels) in splits.items():
        for name, own in zip("abc", logits, strict=True):
            store.add(name, own, split=split, labels=labels)
    return store


def nll(scores, labels):
    return -log_softmax(scores, -1)[np.arange(len(labels)), labels].mean()


def average(logits):
    return np.log(softmax(logits, -1).mean(0))


VAL, TEST = split_of(0, [1, 0.7, 1.2]), split_of(1, [0.6, 0.8, 1.2])  # b is the best on val, and a on test


@pytest.fixture(scope="module")
def store():
    return store_of(val=VAL, test=TEST)


@pytest.fixture(scope="module")
def recipe(store):
    return ed.select(store)


def rival_scores(store, recipe, metric="nll"):
    own = ed.evaluate(store, recipe, splits="test", metrics=metric)[metric].item()
    return (
        own - ed.compare(store, recipe, splits="test", metrics=metric)["difference"].squeeze()
    ).to_series()


def test_the_rivals_are_chosen_and_calibrated_on_the_fit_split(store, recipe):
    found = rival_scores(store, recipe)
    for name, pool in {BEST: lambda logits: logits[1], AVERAGE: average}.items():
        beta = minimize_scalar(lambda beta, pool=pool: nll(beta * pool(VAL[0]), VAL[1])).x
        assert found[name] == pytest.approx(nll(beta * pool(TEST[0]), TEST[1]), rel=1e-3)
    assert "'b'" in ed.summary(ed.compare(store, recipe)).note


def test_they_agree_with_the_recipes_own_table(store, recipe):
    result = ed.compare(store, recipe, splits="val", metrics="nll").squeeze()
    for name in (BEST, AVERAGE):
        assert result["difference"].sel(baseline=name) == pytest.approx(recipe.scores["gap"][name], abs=0.015)


def test_they_are_moved_to_a_target_prior():
    val, test = (
        split_of(0, [1, 0.7, 1.2], 4000, SKEWED, SKEWED),
        split_of(1, [1, 0.7, 1.2], 4000, EVEN, SKEWED),
    )
    store = store_of(val=val, test=test)
    found = rival_scores(store, ed.select(store, target_prior="uniform"))
    ideal = nll(test[0][1] / 2 - np.log(SKEWED), test[1])
    assert found[BEST] == pytest.approx(ideal, rel=0.02)
    assert nll(test[0][1] / 2, test[1]) > 1.2 * ideal


@pytest.mark.filterwarnings("ignore:The class mix")
@pytest.mark.parametrize("is_recorded", [True, False])
@pytest.mark.parametrize("options", [{}, {"target_prior": SKEWED}, {"metric": "f1"}], ids=str)
def test_a_model_does_not_beat_itself(options, is_recorded):
    store = store_of(val=split_of(0, [1, 0.7, 1.2], 300, SKEWED), test=TEST).sel(model="b")
    recipe = ed.select(store, method="greedy", **options)
    recipe = ed.Recipe.from_json(recipe.to_json()) if is_recorded else replace(recipe, rivals=None)
    assert (recipe.rivals is not None) == is_recorded
    result = ed.compare(store, recipe, splits="test", metrics=["nll", "accuracy"])
    np.testing.assert_allclose(result["difference"], 0, atol=1e-7)
    assert (result["verdict"] == "inconclusive").all()


@pytest.mark.parametrize("is_moved", [False, True], ids=["target_prior", "with_prior"])
def test_the_scores_are_weighted_to_a_target_prior(store, recipe, is_moved):
    aimed = recipe.with_prior(SKEWED) if is_moved else ed.select(store, target_prior=SKEWED, method="greedy")
    (logits, labels), rows = TEST, np.arange(len(TEST[1]))
    single = ed.select(store.sel(model="b"), method="greedy", target_prior=None if is_moved else SKEWED)
    own, rival = (
        -np.log(each.apply(dict(zip("abc", logits, strict=True)))[rows, labels])
        for each in (aimed, single.with_prior(SKEWED) if is_moved else single)
    )
    weighted = np.average(own - rival, weights=(SKEWED / np.bincount(labels))[labels])
    found = ed.compare(store, aimed, splits="test", metrics="nll")["difference"].sel(baseline=BEST).item()
    assert found == pytest.approx(weighted, rel=0.01)
    assert found != pytest.approx(np.mean(own - rival), rel=0.1)


@pytest.mark.filterwarnings("ignore:.*expected costs")
def test_the_rivals_decide_by_the_same_costs(store, recipe):
    costs, (logits, labels) = np.array([[0, 1, 1], [1, 0, 1], [30, 30, 0]]), TEST
    shipped = recipe.with_cost_matrix(costs)
    # Half of model b's logits are its true log-odds on the fit split.
    ideal = np.mean((softmax(logits[1] / 2, 1) @ costs).argmin(1) == labels)
    assert rival_scores(store, shipped, "accuracy")[BEST] == pytest.approx(ideal, abs=0.03)
    assert np.mean(logits[1].argmax(1) == labels) > ideal + 0.1


def test_without_the_fit_split_nothing_is_fitted_on_the_scored_one(store, recipe):
    view = store.sel(split="test")
    assert rival_scores(view, recipe).to_dict() == pytest.approx(rival_scores(store, recipe).to_dict())
    recipe = replace(recipe, rivals=None)  # A file of an older format has no record of them.
    found = rival_scores(view, recipe)
    heaviest = "abc".index(recipe.members[np.argmax(recipe.weights)])
    assert found[BEST] == pytest.approx(nll(TEST[0][heaviest], TEST[1]), rel=1e-4)
    assert found[AVERAGE] == pytest.approx(nll(average(TEST[0]), TEST[1]), rel=1e-4)
    assert "lacks" in ed.compare(view, recipe).attrs["rivals"]


def test_each_recipe_meets_its_own_rivals(store, recipe, tmp_path):
    other, options = replace(recipe, fit="test"), {"splits": "test", "metrics": "nll"}
    result = ed.compare(store, {"one": recipe, "b": ["b"], "other": other}, **options)
    for name, each in {"one": recipe, "other": other}.items():
        alone = ed.compare(store, each, **options)
        np.testing.assert_allclose(result["difference"].sel(group=[name]), alone["difference"], rtol=1e-5)
    plain = result["difference"].sel(group="b", baseline=BEST).item()
    assert plain == pytest.approx(nll(TEST[0][1], TEST[1]) - rival_scores(store, recipe)[BEST], rel=1e-4)
    result.to_netcdf(tmp_path / "result.nc")


def test_the_plot_has_a_row_for_each_rival(store, recipe):
    result = ed.compare(store, recipe, splits="test", metrics="nll")
    labels = [label.get_text() for label in ed.plot.intervals(result).get_yticklabels()]
    assert [AVERAGE in label for label in labels] == [False, True]
    [label] = ed.plot.intervals(result.sel(baseline=AVERAGE)).get_yticklabels()
    assert AVERAGE in label.get_text()


def test_the_command_prints_a_table_for_each_rival(store, recipe, tmp_path, capsys):
    zoo, file, out = (str(tmp_path / name) for name in ("zoo", "ship.json", "out.csv"))
    store.save(zoo)
    recipe.save(file)
    with pytest.raises(SystemExit, match="0"):
        main(["compare", zoo, "--recipe", file, "--split", "test", "--metric", "nll", "--out", out])
    printed = capsys.readouterr().out
    expected = ed.compare(store, recipe, splits="test", metrics="nll")["difference"].squeeze().to_series()
    assert pd.read_csv(out, index_col="baseline")["difference"].to_dict() == pytest.approx(expected.to_dict())
    assert printed.index(BEST) < printed.index(f"{expected[BEST]:.4f}") < printed.index(AVERAGE)


@pytest.mark.parametrize(
    ("baseline", "name"), [("single", "single"), ("c", "(c)"), ("pair", "pair"), (["b", "c"], "'b', 'c'")]
)
def test_a_table_names_its_baseline(store, baseline, name):
    result = ed.compare(store, {"pair": ["a", "b"], "all": ["a", "b", "c"]}, baseline=baseline)
    assert name in ed.summary(result).note
