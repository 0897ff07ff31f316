"""The sentences follow the data."""

import numpy as np
import pytest

from tests.reporting.stores import blundering, noisy, store_of


@pytest.mark.parametrize(
    ("arrays", "headline", "reason"),
    [
        (noisy(8, 3), "Logits.", "Logits win in NLL because"),
        (blundering(), "Probabilities.", "is less than their dependency"),
        (noisy(5, 0.1), "The difference is too small to matter.", "too little to matter"),
        (noisy(3, 0.7, examples=60), "These data cannot tell.", "too uncertain to call"),
        (
            noisy(5, 4, scale=3),
            "It depends on the metric: logits for accuracy, probabilities for NLL and Brier score.",
            "Once each pooling has its own temperature, averaging logits lowers NLL",
        ),
    ],
    ids=["logit", "prob", "tie", "unclear", "mixed"],
)
def test_pooling(read, arrays, headline, reason):
    page = read(store_of(test=arrays))
    assert page.headline("pooling") == headline
    assert reason in page.says("pooling")


def test_families_that_disagree_are_named(read):
    (calm, labels), (wild, _) = noisy(6, 3), blundering(6)
    meta = {"kind": ["calm"] * 6 + ["wild"] * 6}
    page = read(store_of(test=(np.concatenate([calm, wild]), labels), meta=meta))
    assert "not in every family" in page.headline("pooling")
    assert "accuracy favours logits in “calm”, and probabilities in “wild”" in page.says("pooling")


def test_the_luckiest_of_many_families_does_not_change_the_headline(read):
    page = read(store_of(test=noisy(120, 0.25, examples=1500), meta={"net": np.arange(120) // 2}))
    assert page.headline("pooling") == "The difference is too small to matter."
    assert "one family in twenty" in page.says("pooling")


@pytest.mark.parametrize(
    ("on_val", "on_test", "headline"),
    [
        (3, 3, "Yes: the recipe needs no further temperature."),
        (0.3, 0.3, "Yes: the recipe needs no further temperature."),
        (4, 1, "On “test” the recipe is underconfident."),
        (1, 3, "On “test” the recipe is overconfident."),
    ],
)
def test_calibration(read, on_val, on_test, headline):
    page = read(store_of(val=noisy(2, 0.05, on_val, seed=1), test=noisy(2, 0.05, on_test)))
    assert page.headline("calibration") == headline
    assert page.numbers("recipe", "temperature of", 1) == pytest.approx([on_val], rel=0.1)
    assert ("does not carry over" in page.says("recipe")) == (on_val > on_test)


def test_more_members_are_needed_where_they_are_noisier(read):
    quiet, loud = (read(store_of(test=noisy(12, noise))) for noise in (0.5, 3))
    assert quiet.numbers("size", "Using", 1) < [4] <= loud.numbers("size", "Using", 1)
    assert "A cheaper blend ties with it" in read(store_of(test=noisy(12, 0.2))).says("recipe")
    assert "No cheaper blend" in loud.says("recipe")


def test_a_model_that_beats_the_ensemble_is_named(read):
    logits, labels = noisy(3, 8)
    logits[1] = noisy(1, 0)[0][0]
    page = read(store_of(test=(logits, labels), models=["a", "ace", "c"]))
    assert page.headline("gain").endswith("points less accurate than the best model alone.")
    assert "“ace”, it lowers accuracy" in page.says("gain")
    assert page.headline("recipe").startswith("Use “ace” alone")


def test_choices_are_made_on_val(read):
    (val, val_labels), (test, labels) = noisy(3, 3, seed=1), noisy(3, 3)
    val[0], test[2] = noisy(1, 0, seed=1)[0][0], noisy(1, 0)[0][0]
    page = read(store_of(val=(val, val_labels), test=(test, labels), models=["lucky", "b", "c"]))
    assert "best single model, “lucky”" in page.says("gain")


def test_a_recipe_is_not_credited_with_what_it_has_memorised(read):
    """Among many useless models, a blend beats chance only on the examples that chose it."""
    rng = np.random.default_rng(0)
    page = read(store_of(test=(rng.normal(0, 3, (100, 100, 2)), rng.integers(2, size=100))))
    assert page.numbers("recipe", "gets NLL", 1)[0] > np.log(2) - 0.02


@pytest.mark.parametrize(("bias", "moved"), [(1, "raises"), (-1, "lowers"), (0, "raises")])
def test_tail(read, bias, moved):
    (logits, labels), counts = noisy(2, 0.5), np.array([10, 1000, 30, 300])
    page = read(store_of(test=(logits + bias * np.log(counts), labels), train_counts=counts))
    assert page.headline("tail").startswith(
        ("These data show no clear gap", "As well")
    )  # the recipe mends it
    assert (f"the recipe {moved} the rare classes' accuracy" in page.says("tail")) == bool(bias)


def test_the_target_is_uniform_only_where_the_scored_classes_are_balanced(read, long_tailed):
    assert "It aims at equally common classes" in long_tailed[0].says("recipe")
    (logits, labels), counts = noisy(2), np.array([1000, 300, 100, 50])
    kept = np.random.default_rng(0).random(len(labels)) < counts[labels] / 1000
    page = read(store_of(test=(logits[:, kept] + np.log(counts), labels[kept]), train_counts=counts))
    assert "It aims at the class mix of “test”" in page.says("recipe")
    assert "ed.select(store, fit='test')" in page.code()


@pytest.mark.parametrize(
    ("strength", "headline"),
    [(1.2, "Accuracy falls by"), (2, "These data show no clear fall"), (3, "Accuracy holds.")],
)
def test_shift(read, strength, headline):
    page = read(store_of(test=noisy(2), other=noisy(2, strength=strength)))
    assert page.headline("shift").startswith(headline)


def test_accuracy_without_labels_is_estimated_only_from_a_good_line(read):
    noise = np.geomspace(0.3, 6, 8)[:, None, None]
    test, (shifted, labels) = noisy(8, noise), noisy(8, 1.5 * noise, seed=5)
    page = read(store_of(test=test, wild=(shifted, None), mixed=(shifted[[3, 7, 0, 5, 1, 6, 2, 4]], None)))
    actual = 100 * (shifted.mean(0).argmax(1) == labels).mean()
    assert page.numbers("shift", "estimated at", 1) == pytest.approx([actual], abs=8)
    assert "“mixed” has no labels, and the line through the models' agreements fits too poorly" in page.text
