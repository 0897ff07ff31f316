"""A class that every member masks keeps probability 0, and a forest's zeros are no masks."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import log_softmax, softmax

import ensemble_diag as ed
from ensemble_diag.analysis.masks import masking_models
from ensemble_diag.store import split_data
from tests import twin_calibration

pytestmark = pytest.mark.filterwarnings("ignore:Zero probabilities")

FORMS = {
    "-inf": lambda logits: logits,
    "-1e9": lambda logits: np.maximum(logits, -1e9),
    "log_probs": lambda logits: log_softmax(logits, axis=1),
    "probs": lambda logits: softmax(logits, axis=1),
}


def questions(n_rows, n_classes=5, seed=0):
    """Three overconfident models on questions with two or more options, and where the padding is."""
    rng = np.random.default_rng(seed)
    padding = np.arange(n_classes) >= rng.integers(2, n_classes + 1, (n_rows, 1))
    truth = np.where(padding, -np.inf, rng.normal(0, 1.2, padding.shape))
    labels = (truth + rng.gumbel(size=truth.shape)).argmax(axis=1)
    return {name: 4 * (truth + rng.normal(0, 0.6, truth.shape)) for name in "abc"}, labels, padding


def forests(n_rows, trees, seed):
    rng = np.random.default_rng(seed)
    chances = softmax(rng.normal(0, 3, (n_rows, 4)), axis=1)
    labels = rng.multinomial(1, chances).argmax(axis=1)
    return {name: rng.multinomial(trees, chances) / trees for name in "abc"}, labels


def masking(scores, labels):
    split = split_data(ed.LogitStore.from_arrays(scores, labels), "test")
    return masking_models(split, np.arange(len(scores))).tolist()


def nll(probabilities, labels):
    return -np.log(probabilities[np.arange(len(labels)), labels]).mean()


@pytest.mark.parametrize("form", FORMS)
def test_padding_keeps_probability_zero_by_every_route(form):
    logits, labels, padding = questions(400)
    scores = {name: FORMS[form](each) for name, each in logits.items()}
    store = ed.LogitStore.from_arrays(scores, labels, split="val")
    recipe = ed.Recipe.from_json(ed.select(store).to_json())
    expected = recipe.apply(scores)
    for found in (
        expected,
        recipe.predict_proba(scores),
        recipe.predict_proba(store),
        ed.predict(store, recipe),
    ):
        np.testing.assert_array_equal(np.asarray(found) == 0, padding)
        np.testing.assert_allclose(found, expected, atol=1e-6)
    assert ed.evaluate(store, recipe, metrics="nll")["nll"].item() == pytest.approx(
        nll(expected, labels), 1e-5
    )
    assert recipe.scores.loc["recipe", "nll"] == pytest.approx(nll(expected, labels), rel=0.04)
    assert ed.calibrate(store, recipe)["temperature"].item() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("n_classes", [5, 60])
def test_a_stack_is_not_swayed_by_padding(n_classes):
    logits, labels, padding = questions(3400, n_classes)
    recipe = ed.select(ed.LogitStore.from_arrays({k: v[:400] for k, v in logits.items()}, labels[:400]))
    found = recipe.apply(logits)
    best = softmax(sum(logits.values()) / 3 / 4.33, axis=1)  # the temperature that the noise calls for
    assert not found[padding].any()
    assert nll(found[400:], labels[400:]) < 1.015 * nll(best[400:], labels[400:])


def test_a_set_of_every_class_leaves_out_the_padding():
    logits, labels, padding = questions(200)
    store = ed.LogitStore.from_arrays(logits, labels, split="val").hold_out("val")
    with pytest.warns(UserWarning, match="every set holds"):
        recipe = ed.select(store).with_sets(store, alpha=0.001)
    np.testing.assert_array_equal(recipe.predict_set(logits), ~padding)
    rows = store.examples("val-held").index.to_numpy()
    for ensemble in (recipe, [list("abc")]):
        with pytest.warns(UserWarning, match="every set holds"):
            found = ed.conformal(store, ensemble, alpha=0.001, splits="val-held")
        np.testing.assert_allclose(found["set_size"], (~padding[rows]).sum(axis=1).mean())


@pytest.mark.parametrize("form", ["-inf", "probs"])
@pytest.mark.parametrize("order", ["pool-then-calibrate", "calibrate-then-pool", "joint"])
def test_temperatures_ignore_padding(form, order):
    logits, labels, _ = questions(400)
    stores = [
        ed.LogitStore.from_arrays({name: given(each) for name, each in logits.items()}, labels, split="val")
        for given in (FORMS[form], lambda each: np.maximum(each, -3000))
    ]
    found, expected = (ed.calibrate(store, order=order, metrics=["nll", "brier"]) for store in stores)
    for name in ("temperature", "nll", "brier"):
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-4)
    alone = twin_calibration.temperature(log_softmax(np.maximum(logits["a"], -3000), axis=1), labels)[0]
    assert found["model_temperature"][0] == pytest.approx(alone, rel=1e-4)


def test_logits_may_be_masked_for_the_first_time_when_they_are_served():
    logits, labels, padding = questions(800)
    full = ~padding.any(axis=1)
    recipe = ed.select(ed.LogitStore.from_arrays({k: v[full] for k, v in logits.items()}, labels[full]))
    np.testing.assert_array_equal(recipe.apply(logits) == 0, padding)
    one_disagrees = {name: np.array([0.0, 1, -np.inf, -np.inf, -np.inf]) for name in "abc"}
    one_disagrees[recipe.members[0]][2] = 0
    assert (recipe.apply(one_disagrees) > 0).tolist() == [[True, True, True, False, False]]


def test_which_zeros_are_masks():
    logits, labels, padding = questions(300)
    probs = {name: softmax(each, axis=1) for name, each in logits.items()}
    assert masking(probs, labels) == [0, 1, 2]
    assert masking({"a": probs["a"]}, labels) == [0]
    assert masking({name: each[:, ::-1] for name, each in probs.items()}, 4 - labels) == [0, 1, 2]
    # Alone, scattered zeros among smooth probabilities may be those of neighbours weighted by distance.
    assert masking({"a": probs["a"][:, ::-1]}, 4 - labels) == []
    votes = np.random.default_rng(0).multinomial(10, probs["b"]) / 10
    assert masking({"a": probs["a"], "forest": votes}, labels) == [0]
    assert masking(logits, np.where(np.arange(300) == padding[:, 4].argmax(), 4, labels)) == []


@pytest.mark.parametrize("trees", [5, 100])
@pytest.mark.parametrize("names", ["a", "abc"])
@pytest.mark.parametrize("logs", [False, True])
def test_forests_keep_their_floor_even_if_no_zero_fell_on_a_true_class(trees, names, logs):
    votes, labels = forests(20_000, trees, 0)
    with np.errstate(divide="ignore"):
        scores = {name: np.log(votes[name]) if logs else votes[name] for name in names}
    on_true = np.array([votes[name][np.arange(len(labels)), labels] for name in names])
    lucky = np.flatnonzero(on_true.all(axis=0))[:200]
    assert not on_true.any(axis=0).all()
    recipe = ed.select(ed.LogitStore.from_arrays({k: v[lucky] for k, v in scores.items()}, labels[lucky]))
    floored = replace(recipe, readings={k: replace(v, masks=False) for k, v in recipe.readings.items()})
    assert nll(recipe.apply(scores), labels) == nll(floored.apply(scores), labels) < np.inf
