"""Greedy selection against the float64 twin, and what `select` makes of it."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ensemble_diag as ed
from ensemble_diag.analysis.blending.greedy import Paths, greedy, masked_scores
from ensemble_diag.analysis.blending.limits import Limit
from ensemble_diag.analysis.core import folds
from ensemble_diag.analysis.core.fitting import Evidence
from ensemble_diag.analysis.core.metrics import METRICS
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
    return Evidence(split_data(zoo.store(), "test"), zoo.labels, masks, Resources.checked())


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
    found = masked_scores(evidence, blends, [METRICS[name] for name in ("accuracy", "nll", "brier")])
    for row, pooling in enumerate(POOLED):
        log_probs = plain.adjusted(zoo.logits, zoo.weights, pooling, beta, tau * tilt)
        for name in set(found) - undecided_rows(log_probs, zoo):
            expected = evidence.masks @ twin.per_example(log_probs, zoo.labels)[name] / evidence.masks.sum(1)
            assert_close(found[name][row], expected, f"{name}, {pooling}")


@half_as_many
@given(
    zoo=zoos(classes=(2, 5, 17, 257), least=2), metric=st.sampled_from(["nll", "brier"]), adjust=st.booleans()
)
def test_each_greedy_step_is_the_twins_best(zoo, metric, adjust):
    zoo = Zoo(zoo.logits[:8, :17], zoo.labels[:17], zoo.weights[:8])
    evidence, tilt = evidence_of(zoo), np.linspace(-2, 2, zoo.logits.shape[2])
    beta, tau = (0.7, -0.5) if adjust else (1, 0)
    adjustment = Adjustment(np.full((2, 1), beta), np.full((2, 1), tau), tilt) if adjust else None
    picks, costs = greedy(
        evidence, Paths(BOTH, np.arange(2), adjustment), METRICS[metric], 7, Limit(np.ones(8))
    )
    for path, pooling in enumerate(POOLED):
        rest = zoo.labels, pooling, metric, evidence.masks[path], beta, tau * tilt
        for step in range(7):
            offers = [
                plain.blend_score(zoo.logits, [*picks[path, :step], model], *rest)
                for model in range(len(zoo.logits))
            ]
            assert_close(costs[path, step], [offers[picks[path, step]], min(offers)])


@pytest.mark.parametrize("classes", [4, 300])
def test_greedy_blends_of_many_different_models_match_the_twin(classes):
    zoo = Zoo(*correlated(12, 200, classes), np.ones(12))
    zoo.logits[:] += np.random.default_rng(1).normal(scale=2, size=zoo.logits.shape)
    evidence = evidence_of(zoo)
    picks, costs = greedy(evidence, Paths(BOTH, np.arange(2)), METRICS["nll"], 12, Limit(np.ones(12)))
    for own, cost, pooling, mask in zip(picks, costs, POOLED, evidence.masks, strict=True):
        assert len(set(own)) > 4
        assert_close(cost[-1], plain.blend_score(zoo.logits, own, zoo.labels, pooling, "nll", mask))


def test_the_best_step_is_kept_and_not_the_last():
    probs = {"A": [[0.9, 0.1], [0.3, 0.7]], "B": [[0.3, 0.7], [0.8, 0.2]], "C": [[0.2, 0.8], [0.2, 0.8]]}
    store = ed.LogitStore.from_arrays({name: np.array(rows) for name, rows in probs.items()}, [0, 0])
    recipe = ed.select(store, poolings="prob", steps=3)
    assert (recipe.members, recipe.weights) == (["A", "B"], [0.5, 0.5])
    evidence = Evidence(split_data(store, "test"), np.zeros(2, int), np.ones((1, 2)), Resources.checked())
    picks, costs = greedy(evidence, Paths(BOTH[1:], np.array([0])), METRICS["nll"], 3, Limit(np.ones(3)))
    assert picks.tolist() == [[0, 1, 0]]
    assert_close(costs, [0.654667, 0.554331, 0.559407])


def test_a_tie_goes_to_the_first_model_and_the_shortest_blend():
    logits, labels = correlated(1, 100, 3)
    store = ed.LogitStore.from_arrays(np.repeat(logits, 3, 0), labels, models=["z", "y", "x"])
    assert ed.select(store).members == ["z"]


@pytest.mark.parametrize("metric", ["nll", "accuracy", "f1"])
def test_useless_models_get_little_or_no_weight(metric):
    recipe = ed.select(with_useless_models(), metric=metric, steps=10)
    useless = [weight for name, weight in zip(recipe.members, recipe.weights, strict=True) if "noise" in name]
    assert sum(useless) <= (0 if metric == "nll" else 0.15)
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
        folds.cut(split_data(ed.LogitStore.from_arrays(logits, labels), "test"), 3, np.random.default_rng(0))
    ):
        recipe = ed.select(ed.LogitStore.from_arrays(logits[:, ~held], labels[~held]), **options)
        probs = recipe.predict_proba(ed.LogitStore.from_arrays(logits[:, held]))
        losses.append(plain.nll(np.log(probs.values), labels[held]))
    scores = ed.select(ed.LogitStore.from_arrays(logits, labels), **options).scores["nll"]
    assert_close(scores["recipe"], np.mean(losses))
    assert_close(scores["plain average"], plain.nll(twin.pool(logits, np.ones(4), "prob"), labels))


@pytest.mark.parametrize("scale", [0.001, 0.1, 20])
def test_the_temperature_is_fitted_to_the_chosen_blend(scale):
    logits, labels = correlated(3, 300, 4, scale=scale)
    recipe = ed.select(ed.LogitStore.from_arrays(logits, labels, kind="logits", models=list("012")), steps=5)
    log_probs = twin.pool(logits[list(map(int, recipe.members))], recipe.weights, recipe.pooling)
    assert recipe.temperature == pytest.approx(plain.temperature(log_probs, labels)[0], rel=1e-4)
    assert recipe.tau == 0


@pytest.mark.parametrize(("prior", "skew"), [(None, 0), ("uniform", 0), ("uniform", 1)])
def test_a_split_without_mistakes_does_not_make_the_recipe_certain(prior, skew):
    labels, counts = np.arange(30) % 3, np.array([100, 10, 1])
    logits = np.tile(2 * np.eye(3)[labels] + skew * np.log(counts), (2, 1, 1))
    store = ed.LogitStore.from_arrays(logits, labels, kind="logits", train_counts=counts)
    recipe = ed.select(store, target_prior=prior, steps=2)
    probs = recipe.predict_proba(store).values
    assert recipe.temperature == 1
    assert (probs.argmax(1) == labels).all()
    assert probs.max() < 0.95


def test_threads_and_memory_change_nothing():
    store = with_useless_models(4000)
    one, other = ed.select(store, steps=4, n_jobs=1), ed.select(store, steps=4, n_jobs=3, memory="4MB")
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
        ({"metric": "f1", "target_prior": "uniform"}, "not a mean over them"),
        ({"metric": "balanced_accuracy", "target_prior": [5, 1, 1, 1, 1]}, "use metric='accuracy'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ed.select(ed.LogitStore.from_arrays(*correlated(2, 20, 5)), **options)
