"""A guarantee holds under the class mix that the recipe is for, or is void."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax

import ensemble_diag as ed
from ensemble_diag.recipes import thresholds

GOLDEN = Path(__file__).parents[1] / "golden"
OLD_PRIOR_NOTE = (
    "Its classes are moved from the fit split's mix to the target's, to which all scores are weighted."
)
MIX, UNIFORM = [0.9, 0.07, 0.03], [1 / 3] * 3


def drawn(n_rows, mix, seed):
    """Two models for which the rare classes are hard."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(3, n_rows, p=mix)
    signal = np.diag([3, 1.2, 1.0])[labels] + rng.normal(size=(n_rows, 3))
    return {name: signal + rng.normal(0, 0.5, signal.shape) for name in "ab"}, labels


def store_of(n_rows, mix, seed=0, **options):
    return ed.LogitStore.from_arrays(*drawn(n_rows, mix, seed), **options)


def recipe_for(mix, examples=None):
    fields = {"members": ["a", "b"], "weights": [1, 1], "pooling": "logit", "temperature": 1, "fit": "val"}
    return ed.Recipe(
        **fields, classes=list("012"), offsets=[0] * 3, class_mix=mix, class_mix_examples=examples, scores={}
    )


def coverage(recipe, scores, labels):
    return recipe.predict_set(scores)[np.arange(len(labels)), labels].mean()


@pytest.mark.slow
def test_sets_and_abstention_hold_under_a_target_prior():
    store = store_of(8000, MIX, split="val").hold_out("val")
    recipe = ed.select(store, target_prior="uniform").with_sets(store).with_abstention(store, max_error=0.15)
    scores, labels = drawn(30_000, UNIFORM, 1)
    assert recipe.sets["void"] is recipe.abstention["void"] is None
    assert 0.87 < coverage(recipe, scores, labels) < 0.95
    answered = recipe.answers(scores)
    assert answered.mean() > 0.2
    assert np.mean(recipe.apply(scores).argmax(axis=1)[answered] != labels[answered]) < 0.15
    assert "target prior" in repr(ed.Recipe.from_json(recipe.to_json()))


def test_the_analyses_fit_each_recipe_for_its_own_mix():
    store = store_of(4000, MIX)
    recipes = {
        "uniform": recipe_for(UNIFORM),
        "natural": recipe_for(MIX, 4000),
        "two": recipe_for([0.5, 0.5, 0]),
    }
    ensembles = {"plain": ["a", "b"], **recipes}
    sets = ed.conformal(store, ensembles, poolings="logit")
    answers = ed.abstain(store, ensembles, poolings="logit", max_error=0.2)
    assert sets["guaranteed"].all()
    assert answers["guaranteed"].all()
    for name, recipe in recipes.items():
        own = recipe.with_sets(store).with_abstention(store, max_error=0.2)
        assert sets["threshold"].sel(ensemble=name).item() == pytest.approx(own.sets["thresholds"][0], 1e-4)
        assert answers["threshold"].sel(ensemble=name).item() == pytest.approx(
            own.abstention["threshold"], 1e-4
        )
    plain, uniform, natural, _ = sets["threshold"].values.ravel()
    assert uniform < plain / 2
    assert natural == pytest.approx(plain, rel=1e-4)


@pytest.mark.parametrize("counts", [(300, 20, 6), (30, 30, 30), (9, 200, 9)])
def test_reweighted_thresholds_cover_on_average_with_few_examples(counts):
    rng, labels, prior = np.random.default_rng(0), np.repeat(range(3), counts), np.array([0.2, 0.3, 0.5])
    powers = np.array([8, 1, 0.5])  # the probability of the true class has the distribution function t**power
    losses = -np.log(rng.random((4000, len(labels)))) / powers[labels]
    missed = thresholds.reweighted_thresholds(losses, labels, prior, 0.2)[:, None] ** powers @ prior
    assert 0.2 - np.max(prior / counts) <= missed.mean() <= 0.2 + 3 * missed.std() / 4000**0.5


def test_offsets_that_were_tuned_for_a_metric_keep_the_guarantee():
    rng = np.random.default_rng(0)
    labels = (rng.random(3000) < 0.1).astype(int)
    logits = np.log([0.9, 0.1]) + 1.2 * np.eye(2)[labels] + rng.normal(size=(3000, 2))
    store = ed.LogitStore.from_arrays({"a": softmax(logits, axis=1)}, labels, split="val").hold_out("val")
    recipe = ed.select(store, metric="binary_f1")
    assert any(recipe.offsets)
    assert recipe.with_sets(store).sets["void"] is None


def test_a_split_with_another_mix_than_the_fit_gives_no_guarantee():
    store = store_of(1000, UNIFORM)
    with pytest.warns(UserWarning, match="target_prior"):
        assert recipe_for(MIX, 1000).with_sets(store).sets["void"]
    assert recipe_for(MIX, 1000).with_sets(store, by_class=True).sets["void"] is None
    assert recipe_for([0.6, 0.2, 0.2], 10).with_sets(store).sets["void"] is None


def test_a_class_of_the_prior_with_no_example():
    store, recipe = store_of(500, [0.5, 0.5, 0]), recipe_for(UNIFORM)
    with pytest.warns(UserWarning, match="more examples of '2'"):
        assert recipe.with_sets(store).sets["thresholds"] == [0, 0, 0]
    with pytest.warns(UserWarning, match="no guarantee.*'2'"):
        assert recipe.with_abstention(store, max_error=0.3).abstention["void"]


def test_a_store_may_order_the_classes_of_the_prior_otherwise():
    (scores, labels), recipe = drawn(2000, MIX, 0), replace(recipe_for([0.2, 0.1, 0.7]), classes=list("xyz"))
    same = ed.LogitStore.from_arrays(scores, labels, classes=list("xyz"))
    rolled = {name: np.roll(each, 1, axis=1) for name, each in scores.items()}
    other = ed.LogitStore.from_arrays(rolled, (labels + 1) % 3, classes=list("zxy"))
    for by_class in (False, True):
        found, expected = (recipe.with_sets(each, by_class=by_class).sets for each in (other, same))
        assert found["thresholds"] == pytest.approx(expected["thresholds"])


def test_an_old_recipe_is_guaranteed_only_by_class():
    store, content = store_of(500, MIX), json.loads((GOLDEN / "recipe-2" / "stack.json").read_bytes())
    with pytest.warns(UserWarning, match="does not record the class mix"):
        assert recipe_for(None).with_sets(store).sets["void"]
    with pytest.warns(UserWarning, match="does not record the class mix"):
        assert not ed.abstain(store, recipe_for(None), max_error=0.3)["guaranteed"].any()
    origin = {"fit": "test", "n_examples": 500, "one_per_group": False, "void": None}
    for by_class in (False, True):
        content["sets"] = {"alpha": 0.1, "by_class": by_class, "thresholds": [0.2] * 3, **origin}
        content["abstention"] = {"max_error": 0.1, "threshold": 0.8, **origin}
        plain = ed.Recipe.from_json(json.dumps(content))  # Without a target prior, what was saved holds.
        assert (plain.sets["void"], plain.abstention["void"]) == (None, None)
        recipe = ed.Recipe.from_json(json.dumps(content | {"note": f"{content['note']} {OLD_PRIOR_NOTE}"}))
        assert (recipe.sets["void"] is None) == by_class
        assert recipe.abstention["void"]
        assert (recipe.sets["thresholds"], recipe.abstention["threshold"]) == ([0.2] * 3, 0.8)
