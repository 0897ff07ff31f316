"""Moving a recipe to a new class mix, and estimating that mix without labels."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import ensemble_diag as ed
from ensemble_diag.scores.conversion import Reading
from tests.recipes import test_decisions as binary
from tests.recipes.test_serving import recipe_of

MIX = np.array([0.5, 0.3, 0.2])
PLAIN = recipe_of(
    {"m": Reading("logits", "all")},
    3,
    temperature=1,
    offsets=[0, 0, 0],
    classes=list("abc"),
    class_mix=MIX.tolist(),
    class_mix_examples=1000,
)


def drawn(count, mix, seed=0, trained_on=MIX):
    """Return logits that are exactly calibrated under the mix `trained_on`, and labels."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(3, count, p=mix)
    return {"m": 2 * rng.normal(2 * np.eye(3)[labels]) + np.log(trained_on)}, labels


@pytest.mark.parametrize(
    "prior",
    [[0.1, 0.2, 0.7], np.array([1, 2, 7]), {"c": 7, "a": 1, "b": 2}, pd.Series([7, 2, 1], list("cba"))],
)
def test_a_prior_moves_the_probabilities_by_bayes_rule(prior):
    scores, moved = drawn(50, MIX)[0], ed.Recipe.from_json(PLAIN.with_prior(prior).to_json())
    expected = softmax(scores["m"] + np.log([0.1, 0.2, 0.7] / MIX), axis=1)
    np.testing.assert_allclose(moved.apply(scores), expected, atol=1e-6)
    assert (moved.class_mix, moved.class_mix_examples) == (pytest.approx([0.1, 0.2, 0.7]), None)
    np.testing.assert_allclose(moved.with_prior(MIX).apply(scores), PLAIN.apply(scores))


def test_a_share_of_zero_rules_a_class_out():
    moved = PLAIN.with_prior([1, 0, 1])
    for _ in range(20):
        moved = moved.with_prior([1, 0, 3])
    found = ed.Recipe.from_json(moved.to_json()).apply({"m": [0, 500, 0]})
    np.testing.assert_allclose(found, [[2 / 17, 0, 15 / 17]])
    store = ed.LogitStore.from_arrays(*drawn(1000, MIX), classes=list("abc"))
    scores, labels = drawn(4000, [0.25, 0, 0.75], 1)
    sets = moved.with_sets(store).predict_set(scores)
    assert not sets[:, 1].any()
    assert sets[np.arange(4000), labels].mean() == pytest.approx(0.9, abs=0.04)
    assert moved.estimate_prior(scores) == pytest.approx([0.25, 0, 0.75], abs=0.02)
    with pytest.raises(ValueError, match="rules out 'b'"):
        moved.with_prior("uniform")


@pytest.mark.parametrize(
    "prior", [[1, 1], [1, -1, 1], [0, 0, 0], [1, np.nan, 1], {"a": 1, "b": 1}, "flat", None, [[1, 1, 1]]]
)
def test_a_faulty_prior_is_refused(prior):
    with pytest.raises(ValueError, match="prior"):
        PLAIN.with_prior(prior)


def test_a_recipe_without_a_class_mix_cannot_be_moved():
    old = replace(PLAIN, class_mix=None, class_mix_examples=None)
    for call, given in ((old.with_prior, "uniform"), (old.estimate_prior, drawn(5, MIX)[0])):
        with pytest.raises(ValueError, match="select again"):
            call(given)


def test_a_class_that_the_fit_lacked_has_no_share():
    recipe = replace(PLAIN, class_mix=[0.5, 0.5, 0])
    with pytest.warns(UserWarning, match="without any example of 'c'"):
        assert recipe.estimate_prior(drawn(500, MIX)[0])[2] == 0
    with pytest.raises(ValueError, match="without any example of 'c'"):
        recipe.with_prior("uniform")


@pytest.mark.parametrize("mix", [MIX, [0.1, 0.2, 0.7], [0.98, 0, 0.02]])
def test_the_mix_of_a_batch_is_estimated_without_labels(mix):
    scores, labels = drawn(3000, mix)
    found = PLAIN.estimate_prior(scores)
    assert found == pytest.approx(np.bincount(labels) / 3000, abs=0.02)
    assert found.min() > 0
    store = ed.LogitStore.from_arrays(scores, classes=list("abc"), split="new")
    assert PLAIN.estimate_prior(store) == pytest.approx(found)


@pytest.mark.parametrize(("count", "scale"), [(1, 1), (12, 1), (2000, 0.001)])
def test_a_batch_that_cannot_tell_is_said_to_be_too_small(count, scale):
    scores = {"m": np.log(MIX) + scale * (drawn(count, MIX)[0]["m"] - np.log(MIX))}
    with pytest.warns(UserWarning, match="too small"):
        assert PLAIN.estimate_prior(scores) == pytest.approx(MIX, abs=0.2)


def test_without_a_shift_little_is_lost():
    losses = []
    for seed in range(30):
        scores, labels = drawn(200, MIX, seed)
        moved = PLAIN.with_prior(PLAIN.estimate_prior(scores))
        before, after = (np.mean(each.apply(scores).argmax(axis=1) == labels) for each in (PLAIN, moved))
        losses.append(before - after)
    assert np.mean(losses) < 0.003


@pytest.mark.parametrize("options", [{}, {"target_prior": "uniform"}, {"metric": "f1"}])
def test_a_bias_from_the_training_set_is_not_taken_for_a_shift(options):
    skewed = [0.95, 0.04, 0.01]
    store = ed.LogitStore.from_arrays(*drawn(2000, MIX, trained_on=skewed), split="val")
    recipe = ed.Recipe.from_json(ed.select(store, method="greedy", steps=1, **options).to_json())
    scores, _ = drawn(5000, [0.2, 0.2, 0.6], 1, skewed)
    assert recipe.estimate_prior(scores) == pytest.approx([0.2, 0.2, 0.6], abs=0.04)
    if not options:
        with pytest.warns(UserWarning, match="with_prior"):
            recipe.with_cost_matrix(1 - np.eye(3))
        assert recipe.with_prior(recipe.class_mix).with_cost_matrix(1 - np.eye(3)).recalibration is None


def test_a_calibrated_recipe_needs_no_recalibration():
    store = ed.LogitStore.from_arrays(*drawn(2000, MIX), split="val")
    assert ed.select(store, method="greedy", steps=1).recalibration is None


def test_a_new_prior_keeps_only_the_guarantees_that_still_hold():
    store, scores = binary.store_of(binary.SCORES, binary.LABELS), {"m": binary.SCORES}
    for target in ({"recall": 0.9}, {"false_positive_rate": 0.02}):
        before = replace(binary.PLAIN, recalibration={"power": 1.5, "bias": [0, 1]}).with_threshold(
            store, **target
        )
        after = before.with_prior([0.999, 0.001])
        assert after.operating_point["void"] is None
        assert after.predict(scores).tolist() == before.predict(scores).tolist()
    everything = before.with_threshold(store, precision=0.7).with_sets(store, by_class=True)
    with pytest.warns(UserWarning, match="with_threshold and with_sets and with_abstention"):
        after = everything.with_abstention(store, max_error=0.05).with_prior("uniform")
    assert all(each["void"] for each in (after.operating_point, after.sets, after.abstention))
    assert after.with_sets(store).sets["void"] is None
    for prior in ([1, 0], [1e-20, 1]):
        with pytest.raises(ValueError, match="with_threshold"):
            before.with_prior(prior)
    with pytest.raises(ValueError, match="rules out 'fraud'"):
        binary.PLAIN.with_prior([1, 0]).with_threshold(store, recall=0.9)


@pytest.mark.parametrize("options", [{}, {"method": "greedy"}, {"metric": "f1"}])
def test_a_target_prior_may_hold_zeros(options):
    scores, labels = drawn(600, MIX)
    scores["n"] = scores["m"] + np.random.default_rng(1).normal(size=(600, 3))
    store = ed.LogitStore.from_arrays(scores, labels, split="val")
    recipe = ed.Recipe.from_json(ed.select(store, target_prior=[1, 0, 1], **options).to_json())
    found = recipe.apply(scores)
    assert not found[:, 1].any()
    assert np.mean(found.argmax(axis=1)[labels != 1] == labels[labels != 1]) > 0.87
    assert 0.1 < recipe.scores.loc["recipe", "nll"] < 0.3
    assert np.isfinite(ed.calibrate(store, target_prior=[1, 0, 1])["temperature"].sel(pooling="prob")).all()


def test_a_published_label_shift_is_corrected_without_its_labels(data):
    fit, fit_labels, new, labels = (
        np.loadtxt(data / "as-published" / "label-shift" / f"demo_{split}_{what}.txt.gz")
        for split in ("valid", "shifted_test")
        for what in ("preds", "labels")
    )
    recipe = ed.select(
        ed.LogitStore.from_arrays({"m": fit}, fit_labels, split="val"), method="greedy", steps=1
    )
    moved = recipe.with_prior(recipe.estimate_prior({"m": new}))
    assert np.mean(recipe.predict({"m": new}) == labels) < 0.75
    assert np.mean(moved.predict({"m": new}) == labels) >= 0.98
