"""Greedy selection against the float64 twin, and what `select` makes of it."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

import ensemble_diag as ed
from benchmarks import blenders
from ensemble_diag.analysis import folds
from ensemble_diag.analysis.metrics import METRICS
from ensemble_diag.analysis.temperatures import FitData
from ensemble_diag.blending.greedy import masked_scores, pooled_losses, search, select_probabilities
from ensemble_diag.blending.problem import Limit
from ensemble_diag.engine.predictors import Adjustment, Predictors
from ensemble_diag.engine.resources import Resources
from ensemble_diag.poolings import POOLINGS
from ensemble_diag.store import split_data
from tests import twin
from tests import twin_calibration as plain
from tests.analysis.results import half_as_many
from tests.zoos import Zoo, assert_close, correlated, undecided_rows, zoos

POOLED = ["logit", "prob"]
BOTH = np.array([POOLINGS[pooling] for pooling in POOLED])


def evidence_of(zoo):
    masks = np.random.default_rng(0).uniform(0.1, 2, (2, len(zoo.labels)))
    masks[1, 1::2] = 0
    return FitData(split_data(zoo.store(), "test"), zoo.labels, masks, Resources.checked())


def with_useless_models(examples=1000):
    logits, labels = correlated(4, examples, 5)
    noise = np.random.default_rng(1).normal(scale=8, size=(3, examples, 5))
    names = ["noise0", "noise1", "noise2", "a", "b", "c", "d"]
    with pytest.warns(UserWarning, match="chance level"):
        return ed.LogitStore.from_arrays(np.concatenate([noise, logits]), labels, models=names, split="val")


@half_as_many
@given(zoo=zoos(), beta=st.sampled_from([1, 0.05, 3]), tau=st.sampled_from([0, 1, -1.5, 8]))
def test_weighted_sums_of_adjusted_blends_match_the_twin(zoo, beta, tau):
    evidence, (models, _, classes) = evidence_of(zoo), zoo.logits.shape
    tilt = np.random.default_rng(0).uniform(-3, 3, classes)
    blends = Predictors.of(np.array([0, models]), np.arange(models), zoo.weights).under(BOTH)
    blends = blends.adjusted(Adjustment(np.full((2, 1), beta), np.full((2, 1), tau), tilt))
    found = {name: masked_scores(evidence, blends, METRICS[name]) for name in ("accuracy", "nll", "brier")}
    for row, pooling in enumerate(POOLED):
        log_probs = plain.adjusted(zoo.logits, zoo.weights, pooling, beta, tau * tilt)
        for name in set(found) - undecided_rows(log_probs, zoo):
            expected = evidence.masks @ twin.per_example(log_probs, zoo.labels)[name] / evidence.masks.sum(1)
            assert_close(found[name][row], expected, f"{name}, {pooling}")


def searched(evidence, pooling, steps):
    """The picks and the losses of one search on each mask."""
    models, masks = len(evidence.split.present), np.arange(len(evidence.masks))
    losses = partial(pooled_losses, evidence, POOLINGS[pooling], masks)
    return search(losses, np.ones((len(masks), models), bool), Limit(np.ones(models)), steps)


def greedy(store, **options):
    return ed.select(store, method="greedy", **options)


@half_as_many
@given(zoo=zoos(classes=(2, 5, 17, 257), least=2), pooling=st.sampled_from(POOLED))
def test_each_greedy_step_is_the_twins_best(zoo, pooling):
    zoo = Zoo(zoo.logits[:8, :17], zoo.labels[:17], zoo.weights[:8])
    evidence = evidence_of(zoo)
    for picks, costs, mask in zip(*searched(evidence, pooling, 7), evidence.masks, strict=True):
        for step in range(7):
            offers = [
                plain.blend_score(zoo.logits, [*picks[:step], model], zoo.labels, pooling, "nll", mask)
                for model in range(len(zoo.logits))
            ]
            assert_close(costs[step], [offers[picks[step]], min(offers)])


@pytest.mark.parametrize("classes", [4, 300])
@pytest.mark.parametrize("pooling", POOLED)
def test_greedy_blends_of_many_different_models_match_the_twin(classes, pooling):
    zoo = Zoo(*correlated(12, 200, classes), np.ones(12))
    zoo.logits[:] += np.random.default_rng(1).normal(scale=2, size=zoo.logits.shape)
    evidence = evidence_of(zoo)
    for own, losses, mask in zip(*searched(evidence, pooling, 12), evidence.masks, strict=True):
        assert len(set(own)) > 4
        assert_close(losses[-1], plain.blend_score(zoo.logits, own, zoo.labels, pooling, "nll", mask))


def test_the_search_on_true_classes_picks_what_the_reference_does():
    logits, labels = correlated(6, 300, 4)
    probs = softmax(logits.astype(float), -1)
    picks = select_probabilities(probs[:, np.arange(300), labels], np.ones(300), Limit(np.ones(6)), 20)
    expected = blenders.greedy_weights(probs, lambda pooled: blenders.nll(pooled, labels), 20)
    np.testing.assert_allclose(np.bincount(picks, minlength=6) / len(picks), expected)


def test_the_best_step_is_kept_and_not_the_last():
    probs = {"A": [[0.9, 0.1], [0.3, 0.7]], "B": [[0.3, 0.7], [0.8, 0.2]], "C": [[0.2, 0.8], [0.2, 0.8]]}
    store = ed.LogitStore.from_arrays({name: np.array(rows) for name, rows in probs.items()}, [0, 0])
    recipe = ed.select(store, poolings="prob", steps=3)
    assert (recipe.members, recipe.weights) == (["A", "B"], [0.5, 0.5])
    evidence = FitData(split_data(store, "test"), np.zeros(2, int), np.ones((1, 2)), Resources.checked())
    picks, costs = searched(evidence, "prob", 3)
    assert picks.tolist() == [[0, 1, 0]]
    assert_close(costs, [0.654667, 0.554331, 0.559407])


def test_a_tie_goes_to_the_first_model_and_the_shortest_blend():
    logits, labels = correlated(1, 100, 3)
    store = ed.LogitStore.from_arrays(np.repeat(logits, 3, 0), labels, models=["z", "y", "x"])
    assert ed.select(store).members == ["z"]


@pytest.mark.parametrize("metric", ["nll", "accuracy", "f1"])
def test_useless_models_get_no_weight(metric):
    recipe = greedy(with_useless_models(), metric=metric, steps=10)
    useless = [weight for name, weight in zip(recipe.members, recipe.weights, strict=True) if "noise" in name]
    assert sum(useless) <= 0
    assert recipe.scores.columns[0] == metric
    assert recipe.scores.loc["recipe", "nll"] < recipe.scores.loc["plain average", "nll"]


@pytest.mark.parametrize("metric", ["nll", "accuracy", "cal_roc_auc"])
@pytest.mark.parametrize("most", [1, 2])
def test_max_models_limits_the_members(metric, most):
    recipe = ed.select(with_useless_models(300), metric=metric, max_models=most, steps=6)
    assert 1 <= len(recipe.members) <= most
    assert sum(recipe.weights) == pytest.approx(1)


def test_scores_come_from_recipes_made_without_each_fold():
    logits, labels = correlated(4, 150, 3)
    options, losses = {"poolings": "logit", "steps": 4, "folds": 3}, []
    for held in folds.held_out(
        folds.cut(split_data(ed.LogitStore.from_arrays(logits, labels), "test"), 3, seed=0)
    ):
        recipe = ed.select(ed.LogitStore.from_arrays(logits[:, ~held], labels[~held]), **options)
        probs = recipe.predict_proba(ed.LogitStore.from_arrays(logits[:, held]))
        losses.append(plain.nll(np.log(probs.values), labels[held]))
    scores = ed.select(ed.LogitStore.from_arrays(logits, labels), **options).scores["nll"]
    assert scores["recipe"] == pytest.approx(np.mean(losses), rel=2e-3)


@pytest.mark.parametrize("scale", [0.03, 1, 20, 100])
@pytest.mark.parametrize("pooling", ["logit", "median"])
def test_the_temperature_is_fitted_to_the_chosen_blend(scale, pooling):
    logits, labels = correlated(3, 300, 4, scale=scale)
    store = ed.LogitStore.from_arrays(logits, labels, kind="logits", models=list("012"))
    recipe = ed.select(store, poolings=pooling, steps=5)
    unscaled = replace(recipe, temperature=1.0).apply(dict(zip("012", logits, strict=True)))
    best = plain.temperature(np.log(unscaled), labels)[0]
    assert (recipe.pooling, recipe.temperature) == (pooling, pytest.approx(best, rel=0.1))
    assert not any(recipe.offsets)


@pytest.mark.parametrize(("prior", "skew"), [(None, 0), ("uniform", 0), ("uniform", 1)])
def test_a_split_without_mistakes_does_not_make_the_recipe_certain(prior, skew):
    labels, counts = np.arange(30) % 3, np.array([100, 10, 1])
    logits = np.tile(2 * np.eye(3)[labels] + skew * np.log(counts), (2, 1, 1))
    store = ed.LogitStore.from_arrays(logits, labels, kind="logits", train_counts=counts)
    recipe = ed.select(store, target_prior=prior, steps=2)
    probs = recipe.predict_proba(store).values
    assert (probs.argmax(1) == labels).all()
    assert probs.max(1).mean() < 0.999


def test_threads_and_memory_change_nothing():
    store = with_useless_models(4000)
    one, other = greedy(store, steps=4, n_jobs=1), greedy(store, steps=4, n_jobs=3, memory="4MB")
    assert (one.members, one.weights, one.temperature) == (other.members, other.weights, other.temperature)
    pd.testing.assert_frame_equal(one.scores, other.scores, check_exact=True)


def test_a_model_that_the_split_lacks_is_not_chosen():
    store = with_useless_models(100)
    store.add("late", correlated(1, 20, 5)[0][0], split="new")
    with pytest.warns(UserWarning, match="lacks 'late', which cannot be chosen"):
        assert "late" not in ed.select(store, steps=3).members


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "all"}, "no metric 'all'"),
        ({"steps": 0}, "steps= must be"),
        ({"max_models": 0}, "max_models= must be"),
        ({"metric": "balanced_accuracy", "target_prior": [5, 1, 1, 1, 1]}, "use metric='accuracy'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ed.select(ed.LogitStore.from_arrays(*correlated(2, 20, 5)), **options)


@pytest.mark.parametrize("options", [{}, {"target_prior": "uniform"}, {"max_models": 2}])
def test_both_methods_have_the_same_rivals(options):
    store = ed.LogitStore.from_arrays(*correlated(4, 400, 3, scale=3))
    stack, only_greedy = (ed.select(store, method=each, **options).scores for each in (None, "greedy"))
    rivals = np.s_[1:, :-3]
    pd.testing.assert_frame_equal(stack.iloc[rivals], only_greedy.iloc[rivals], atol=1e-3)


@pytest.mark.parametrize("method", [None, "greedy"])
def test_a_target_prior_needs_no_training_counts(method):
    rng = np.random.default_rng(0)
    labels = (rng.random(4000) < 0.05).astype(int)
    log_odds = 2 * (2 * labels - 1 + rng.normal(size=4000)) + np.log(0.05 / 0.95)
    store = ed.LogitStore.from_arrays({"a": log_odds, "b": log_odds + rng.normal(size=4000)}, labels)
    recipe = ed.select(store, method=method, target_prior="uniform")
    predicted = recipe.predict_proba(store).values.argmax(1)
    assert min(np.mean(predicted[labels == each] == each) for each in (0, 1)) > 0.78  # The best is 0.84.
    assert (recipe.class_mix, recipe.class_mix_examples) == ([0.5, 0.5], None)


@pytest.mark.parametrize("options", [{}, {"method": "greedy"}, {"metric": "f1"}, {"target_prior": "uniform"}])
@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.filterwarnings("ignore:Split 'test' has no example")
def test_a_class_that_the_split_lacks_keeps_its_probability(options, classes):
    logits, labels = correlated(4, 3000, classes)
    lacking = labels == 1
    store = ed.LogitStore.from_arrays(logits[:, ~lacking], labels[~lacking], label_base=0)
    served = ed.select(store, **options).apply(dict(zip(store.models.index, logits[:, lacking], strict=True)))
    assert served[:, 1].mean() == pytest.approx(softmax(logits[:, lacking], -1)[..., 1].mean(), abs=0.1)


@pytest.mark.parametrize(("models", "leaked"), [(6, ["model1"]), (6, ["model1", "model4"]), (2, ["model0"])])
def test_a_member_that_is_implausibly_good_is_named(models, leaked):
    logits, labels = correlated(models, 500, 3)
    logits[[int(name[-1]) for name in leaked]] += 5 * np.eye(3)[labels]
    with pytest.warns(UserWarning, match="likely leak"):
        recipe = ed.select(ed.LogitStore.from_arrays(logits, labels))
    assert sorted(re.findall(r"model\d", recipe.note.partition(":")[0])) == leaked


@pytest.mark.parametrize(("classes", "push"), [(2, 0.1), (3, 0.1), (50, 0.03)])
def test_a_partial_leak_is_named_although_its_nll_is_plausible(classes, push):
    logits, labels = correlated(4, 1_000, classes)
    store = ed.LogitStore.from_arrays(logits, labels)
    assert "leak" not in greedy(store).note
    pushed = (1 - push) * softmax(logits[0], -1) + push * np.eye(classes)[labels]
    store.add("in-sample", pushed, kind="probs")
    with pytest.warns(UserWarning, match="leak in 'in-sample': .* difference"):
        greedy(store)


def test_few_groups_get_greedy_selection():
    store = ed.LogitStore.from_arrays(*correlated(3, 90, 3))
    store.annotate("test", groups=np.arange(90) % 3)
    assert ed.select(store).to_json() == greedy(store).to_json()


def test_exact_zeros_rule_out_logit_pooling():
    logits, labels = correlated(5, 600, 3)
    probs = softmax(logits.astype(float), -1)
    assert greedy(ed.LogitStore.from_arrays(probs, labels)).pooling == "logit"
    probs[0, 0] = np.eye(3)[labels[0]]
    with pytest.warns(UserWarning, match="(?i)zero"):
        store = ed.LogitStore.from_arrays(probs, labels)
    assert greedy(store).pooling == "prob"


def cost(labels, probs):
    """A missed positive costs 10, and a false alarm 1."""
    predicted = probs.argmax(1)
    return float(np.mean(10 * (predicted < labels) + (predicted > labels)))


@pytest.mark.parametrize("method", [None, "greedy"])
@pytest.mark.filterwarnings("ignore:Zero")
def test_a_cost_metric_is_served_on_a_real_table(data, method):
    with np.load(data / "tabular-zoos" / "kc1.npz") as zoo:
        store = ed.LogitStore.from_arrays(zoo["val"], zoo["val_labels"])
        recipe = ed.select(store, method=method, metric=ed.Metric(cost, higher_is_better=False))
        served = recipe.apply(dict(zip(store.models.index, zoo["test"], strict=True)))
        assert cost(zoo["test_labels"], served) == pytest.approx(0.5, abs=0.07)
