"""Cascades: what they save, what they guarantee, how they combine, and `Recipe.run`."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.special import softmax
from scipy.stats import binom

import ensemble_diag as ed
from benchmarks import cascades
from tests.optional import needs

NAMES = ["a", "b", "c", "d"]


def drawn(seed, size, mix=(1 / 3,) * 3, noises=(1, 1, 1, 1)):
    rng = np.random.default_rng(seed)
    labels = rng.choice(len(mix), size, p=mix)
    shared = 3 * np.eye(len(mix))[labels] + rng.normal(size=(size, len(mix))) + np.log(mix)
    noisy = [shared + noise * rng.normal(size=shared.shape) for noise in noises]
    return dict(zip(NAMES, noisy, strict=True)), labels


def store_of(**splits):
    store = ed.LogitStore()
    for split, (scores, labels) in splits.items():
        for name, own in scores.items():
            store.add(name, own, labels=labels, split=split)
    return store


def looked_up(scores):
    """Models whose inputs are row numbers."""
    return {name: own.__getitem__ for name, own in scores.items()}


NEW, NEW_LABELS = drawn(2, 20_000)
ROWS = np.arange(20_000)
STORE = store_of(val=drawn(0, 1_500), test=drawn(1, 2_000))


@pytest.fixture(scope="module")
def whole():
    return ed.select(STORE)


@pytest.fixture(scope="module")
def recipe(whole):
    return whole.with_cascade(STORE)


@pytest.fixture(scope="module")
def fraud():
    mix = (0.97, 0.03)
    store = store_of(val=drawn(0, 4_000, mix), test=drawn(1, 4_000, mix))
    return store, ed.select(store, method="greedy"), *drawn(2, 60_000, mix)


def test_it_saves_what_it_says_and_changes_few_predictions(whole, recipe):
    calls = []
    models = {
        name: lambda rows, own=own: (calls.append(len(rows)), own[rows])[1] for name, own in NEW.items()
    }
    found = recipe.run(models, ROWS, outputs=["label", "stage"])
    assert calls == [np.sum(found["stage"] >= stage) for stage in range(4)]
    assert sum(calls) / len(ROWS) == pytest.approx(recipe.cascade["mean_cost"], abs=0.05)
    assert recipe.cascade["mean_cost"] < 2
    assert 0 < np.mean(found["label"] != whole.predict(NEW)) < 0.01


def test_what_it_records_is_what_the_analyses_score(whole, recipe):
    scores = ed.evaluate(STORE, {"cascade": recipe, "all members": whole}, splits="test").squeeze()
    for row, values in recipe.cascade["scores"].items():
        assert values == pytest.approx({name: scores[name].sel(ensemble=row).item() for name in values}, 1e-4)
    held, _ = drawn(1, 2_000)
    changes = np.sum(recipe.predict(held) != whole.predict(held))
    assert changes / 2_000 == recipe.cascade["changed"]
    assert binom.cdf(changes, 2_000, 0.01) <= 0.05
    for text in (repr(recipe), recipe._repr_html_()):
        assert f"{recipe.cascade['stages'][0]['share']:.1%}" in text
        assert f"{recipe.cascade['scores']['cascade']['nll']:.4f}" in text


@given(st.lists(st.integers(0, 299), max_size=40))
def test_run_equals_apply_in_any_batch(recipe, rows):
    expected = recipe.apply({name: own[:300] for name, own in NEW.items()})[rows]
    np.testing.assert_allclose(recipe.run(looked_up(NEW), np.array(rows, int)), expected, rtol=1e-12)


def test_a_recipe_without_a_cascade_runs_every_member(whole):
    np.testing.assert_allclose(whole.run(looked_up(NEW), ROWS), whole.apply(NEW), rtol=1e-12)


@pytest.mark.filterwarnings("ignore:.*likely leak")
def test_the_order_follows_cost_and_usefulness():
    noises = (2.5, 0.5, 2.5, 2.5)
    store = store_of(val=drawn(0, 1_500, noises=noises), test=drawn(1, 1_500, noises=noises))
    whole = replace(ed.select(store, method="greedy"), members=NAMES, weights=[1, 4, 1, 1], readings={})

    def order(cost):
        return [
            name
            for stage in whole.with_cascade(store, cost=cost).cascade["stages"]
            for name in stage["members"]
        ]

    assert order(None)[0] == "b"
    assert order({"a": 50, "b": 30, "c": 1, "d": 50})[:2] == ["c", "b"]


def test_many_members_run_in_few_stages():
    scores, labels = drawn(0, 1_500)
    rng = np.random.default_rng(0)
    store = ed.LogitStore.from_arrays(scores["a"] + rng.normal(size=(12, 1_500, 3)), labels, split="val")
    store = store.hold_out("val")
    names = list(store.models.index)
    whole = replace(ed.select(store, method="greedy"), members=names, weights=[1] * 12, readings={})
    stages = whole.with_cascade(store, max_change=0.03).cascade["stages"]
    assert [len(stage["members"]) for stage in stages] == [1, 1, 1, 1, 2, 3, 3]


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (list, np.array),
        (lambda rows: pd.DataFrame({"row": rows}, index=rows[::-1]), lambda table: table["row"].to_numpy()),
        (
            lambda rows: {"row": rows, "text": list(map(str, rows))},
            lambda batch: np.array(batch["text"], int),
        ),
        (lambda rows: sparse.coo_array(rows[:, None]), lambda matrix: matrix.toarray()[:, 0]),
        (lambda rows: needs("torch").as_tensor(rows), lambda tensor: tensor.numpy()),
        (lambda rows: needs("pyarrow").table({"row": rows}), lambda table: table["row"].to_numpy()),
    ],
    ids=["list", "table", "dict", "sparse", "tensor", "arrow"],
)
def test_inputs_keep_their_container(recipe, pack, unpack):
    models = {name: lambda batch, own=own: own[unpack(batch)] for name, own in NEW.items()}
    np.testing.assert_array_equal(
        recipe.run(models, pack(ROWS[:200])), recipe.run(looked_up(NEW), ROWS[:200])
    )


def test_tensors_of_scores_are_not_read_as_tables(recipe, monkeypatch):
    torch = needs("torch")
    monkeypatch.setattr("ensemble_diag.recipes.labelled.logits_of_object", pytest.fail)  # It is far slower.
    models = looked_up({name: torch.tensor(own, requires_grad=True) for name, own in NEW.items()})
    np.testing.assert_array_equal(recipe.run(models, ROWS[:200]), recipe.run(looked_up(NEW), ROWS[:200]))


def test_rows_that_come_back_in_another_order_are_refused(recipe):
    table = pd.DataFrame({"row": ROWS[:200]}, index=ROWS[:200][::-1] + 7)

    def models(finish):
        return {
            name: lambda batch, own=own: finish(pd.DataFrame(own[batch["row"]], batch.index))
            for name, own in NEW.items()
        }

    for finish in (pd.DataFrame.copy, lambda scores: scores.reset_index(drop=True)):
        np.testing.assert_allclose(recipe.run(models(finish), table), recipe.run(looked_up(NEW), ROWS[:200]))
    with pytest.raises(ValueError, match=f"{recipe.cascade['stages'][0]['members'][0]!r}.*order"):
        recipe.run(models(pd.DataFrame.sort_index), table)


def test_a_table_of_scores_is_matched_by_class_name(recipe):
    named = replace(recipe, classes=["cat", "dog", "fox"], labels=None, label_type=None)
    models = {
        name: lambda rows, own=own: pd.DataFrame(own[rows, ::-1], columns=["fox", "dog", "cat"])
        for name, own in NEW.items()
    }
    np.testing.assert_allclose(named.run(models, ROWS[:200]), recipe.run(looked_up(NEW), ROWS[:200]))


@pytest.mark.parametrize(
    "faulty",
    [
        lambda rows: 1 / 0,
        lambda rows: NEW["a"][:200],
        lambda rows: NEW["a"][rows] * np.nan,
        "weights.pt",
        None,
    ],
)
def test_a_faulty_model_is_named(recipe, faulty):
    [second] = recipe.cascade["stages"][1]["members"]
    models = {name: model for name, model in (looked_up(NEW) | {second: faulty}).items() if model}
    with pytest.raises(ValueError, match=repr(second)):
        recipe.run(models, ROWS[:200])


@pytest.mark.parametrize(
    ("inputs", "options", "named"),
    [
        ("some text", {}, "inputs"),
        ({"x": [1], "y": [1, 2]}, {}, "inputs"),
        ([0], {"outputs": "labels"}, "output"),
        ([0], {"outputs": "prediction_set"}, "with_sets"),
    ],
)
def test_a_bad_call_runs_no_model(recipe, inputs, options, named):
    with pytest.raises(ValueError, match=named):
        recipe.run(dict.fromkeys(NAMES, pytest.fail), inputs, **options)


@pytest.mark.parametrize(
    ("options", "named"),
    [({"max_change": 0}, "max_change"), ({"max_change": 0.001}, "2,995"), ({"cost": {"a": 1}}, "cost")],
)
def test_bad_options_are_refused(whole, options, named):
    with pytest.raises(ValueError, match=named):
        whole.with_cascade(STORE, **options)


def test_the_recipes_own_split_gives_no_guarantee(whole):
    with pytest.warns(UserWarning, match="no guarantee"):
        assert whole.with_cascade(STORE, fit="val").cascade["void"]


def test_without_its_own_split_a_third_is_set_aside(whole):
    fitted = whole.with_cascade(STORE.sel(split="test")).cascade
    assert (fitted["n_examples"], fitted["void"]) == (1_334, None)


@pytest.mark.filterwarnings("ignore:The cascade saves nothing")
def test_the_advice_for_too_few_examples_works(whole):
    few = store_of(test=drawn(1, 300))
    with pytest.raises(ValueError, match=r"449 examples.*max_change=0\.015"):
        whole.with_cascade(few)
    assert whole.with_cascade(few, max_change=0.015).cascade["void"] is None
    assert whole.with_cascade(store_of(test=drawn(1, 449))).cascade["void"] is None


def test_one_member_saves_nothing():
    with pytest.warns(UserWarning, match="one member"):
        found = ed.select(STORE, max_models=1, method="greedy").with_cascade(STORE)
    assert (found.cascade["mean_cost"], found.cascade["changed"]) == (1, 0)


def test_sets_and_abstention_are_fitted_on_what_is_served(whole, recipe):
    before = whole.with_sets(STORE, alpha=0.02).with_abstention(STORE, max_error=0.03)
    after = recipe.with_sets(STORE, alpha=0.02).with_abstention(STORE, max_error=0.03)
    found = before.with_cascade(STORE)
    assert (found.sets, found.abstention, found.cascade) == (after.sets, after.abstention, recipe.cascade)
    assert found.sets != before.sets
    served = found.run(looked_up(NEW), ROWS, outputs=["prediction_set", "answered"])
    np.testing.assert_array_equal(served["answered"], found.answers(NEW))
    assert served["prediction_set"][ROWS, NEW_LABELS].mean() == pytest.approx(0.98, abs=0.007)


def test_sets_whose_split_is_gone_lose_their_guarantee(whole):
    with_sets = whole.with_sets(store_of(other=drawn(5, 500)), fit="other")
    with pytest.warns(UserWarning, match="with_sets"):
        assert with_sets.with_cascade(STORE).sets["void"]


def test_a_threshold_keeps_its_guarantee(fraud):
    store, whole, new, labels = fraud
    before = whole.with_threshold(store, recall=0.9)
    found = before.with_cascade(store)
    assert found.cascade["void"] is found.operating_point["void"] is None
    assert found.cascade["mean_cost"] < len(found.members) / 2
    assert found.predict(new)[labels == 1].mean() >= 0.9
    assert np.mean(found.predict(new) != before.predict(new)) < 0.01


def test_exits_follow_a_cost_matrix(whole):
    costly = whole.with_cost_matrix([[0, 1, 1], [1, 0, 1], [30, 30, 0]])
    found = costly.with_cascade(STORE)
    assert found.cascade["mean_cost"] < 2.2
    assert np.mean(found.predict(NEW) != costly.predict(NEW)) < 0.01


def test_a_rare_class_is_not_given_up(fraud):
    store, whole, new, _ = fraud
    flagged = whole.predict(new) == 1
    assert whole.with_cascade(store).predict(new)[flagged].mean() > 0.93


@pytest.mark.filterwarnings("ignore:.*expected costs")
def test_a_later_change_of_predictions_voids_the_guarantee(fraud):
    store, whole, new, _ = fraud
    cascade = whole.with_cascade(store)
    for change in (
        lambda: cascade.with_threshold(store, recall=0.9),
        lambda: cascade.with_cost_matrix([[0, 1], [9, 0]]),
    ):
        with pytest.warns(UserWarning, match="with_cascade"):
            changed = change()
        assert changed.cascade["void"]
        np.testing.assert_array_equal(changed.apply(new), cascade.apply(new))
        assert changed.with_cascade(store).cascade["void"] is None


@pytest.mark.filterwarnings("ignore:Zero probabilities")
def test_masked_classes_stay_impossible():
    def masked(seed):
        scores, labels = drawn(seed, 1_000)
        is_short = (labels < 2) & (np.random.default_rng(seed).random(1_000) < 0.5)
        for own in scores.values():
            own[is_short, 2] = -np.inf
        return scores, labels

    store, (new, _) = store_of(val=masked(0), test=masked(1)), masked(2)
    found = ed.select(store, method="greedy").with_cascade(store)
    assert found.cascade["stages"][0]["share"] > 0.5
    np.testing.assert_array_equal(found.apply(new) == 0, new["a"] == -np.inf)


def test_the_classifier_calls_estimators_on_open_rows_only(recipe):
    needs("sklearn")
    sizes = []

    class Stored:
        classes_ = np.arange(3)

        def __init__(self, logits):
            self.logits = logits

        def predict_proba(self, rows):
            sizes.append(len(rows))
            return softmax(self.logits[rows[:, 0]], axis=1)

    model = recipe.to_sklearn(
        {name: Stored(own) for name, own in NEW.items()}, response_method="predict_proba"
    )
    np.testing.assert_allclose(model.predict_proba(ROWS[:500, None]), recipe.apply(NEW)[:500], atol=1e-5)
    assert sizes[0] == 500 > 2 * sizes[1]


def test_a_saved_cascade_runs_on_numpy_alone(recipe, tmp_path):
    recipe.save(path := tmp_path / "recipe.json")
    np.testing.assert_array_equal(ed.Recipe.load(path).apply(NEW), recipe.apply(NEW))
    program = (
        "import sys, numpy as np, ensemble_diag as ed; r = ed.Recipe.load(sys.argv[1]); repr(r);"
        "r.run(dict.fromkeys('abcd', np.negative), np.eye(3), outputs=['label', 'stage']);"
        "assert not {'scipy', 'pandas', 'numba'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, path], check=True)


@pytest.mark.parametrize(
    ("stage", "change"),
    [
        (0, {"margin": None}),
        (0, {"members": ["z"]}),
        (1, {"members": NAMES}),
        (-1, {"margin": 1}),
        (0, {"part": {}}),
    ],
)
def test_a_damaged_stage_is_refused(recipe, stage, change):
    content = json.loads(recipe.to_json())
    content["cascade"]["stages"][stage] |= change
    with pytest.raises(ValueError, match=r"cascade\.stages"):
        ed.Recipe.from_json(json.dumps(content))


@pytest.mark.slow
def test_the_guarantee_holds_over_cuts_of_real_predictions(data):
    found = cascades.exact(data, count=20).loc["mean"]
    assert found["missed"] <= 0.15  # Three of twenty is within sampling error of 5%.
    assert found["cost"] < 1.35
    found = cascades.cuts(data, count=2).loc["mean"]
    assert found["cost"] < found["running means"]


def test_a_prior_moves_every_stage_and_is_fitted_for(whole, recipe):
    prior = [0.7, 0.3, 0]
    with pytest.warns(UserWarning, match="with_cascade"):
        moved = recipe.with_prior(prior)
    new, _ = drawn(3, 20_000, (0.7, 0.3 - 1e-9, 1e-9))
    new = {name: own - np.log([0.7, 0.3, 1e-9]) for name, own in new.items()}
    expected = whole.with_prior(prior).predict(new)
    assert moved.cascade["void"]
    assert not moved.apply(new)[:, 2].any()
    refitted = moved.with_cascade(STORE)
    assert (refitted.cascade["void"], refitted.cascade["reweighted"]) == (None, True)
    assert np.mean(refitted.predict(new) != expected) < 0.01
    assert np.mean(moved.predict(new) != expected) < 0.02


def test_a_prior_changes_the_exits_and_so_voids_a_recall(fraud):
    store, whole, *_ = fraud
    with pytest.warns(UserWarning, match="with_threshold"):
        moved = whole.with_threshold(store, recall=0.9).with_cascade(store).with_prior([0.9, 0.1])
    assert moved.operating_point["void"]
