"""The sentences follow the data."""

import re

import numpy as np
import pytest

import ensemble_diag as ed
from tests.reporting.stores import blundering, noisy, store_of


@pytest.mark.parametrize(
    ("arrays", "headline", "reason"),
    [
        (noisy(8, 3), "Logits are better.", "is more than their dependency"),
        (blundering(), "Probabilities are better.", "is less than their dependency"),
        (noisy(5, 0.1), "too small to matter", "about equal"),
        (noisy(3, 0.7, examples=60), "cannot tell", "not clearly different"),
        (
            noisy(5, 4, scale=3),
            "logits for accuracy, probabilities for NLL and Brier score",
            "its own temperature, averaging logits is better in NLL",
        ),
    ],
    ids=["logit", "prob", "tie", "unclear", "mixed"],
)
def test_pooling(explain, arrays, headline, reason):
    page = explain(store_of(test=arrays), "pooling")
    assert headline in page.headline("pooling")
    assert reason in page.says("pooling")


def test_families_that_disagree_are_named(explain):
    (calm, labels), (wild, _) = noisy(6, 3), blundering(6)
    meta = {"kind": ["calm"] * 6 + ["wild"] * 6}
    page = explain(store_of(test=(np.concatenate([calm, wild]), labels), meta=meta), "pooling")
    assert "not in every family" in page.headline("pooling")
    assert "accuracy favours logits in “calm”, and probabilities in “wild”" in page.says("pooling")


def test_the_luckiest_of_many_families_does_not_change_the_headline(explain):
    store = store_of(test=noisy(120, 0.25, examples=1500), meta={"net": np.arange(120) // 2})
    page = explain(store, "pooling")
    assert page.headline("pooling").endswith("too small to matter.")
    assert "one family in twenty" in page.says("pooling")


@pytest.mark.parametrize(
    ("on_val", "on_test", "headline"),
    [
        (3, 3, "needs no further temperature"),
        (0.3, 0.3, "needs no further temperature"),
        (4, 1, "underconfident"),
        (1, 3, "overconfident"),
    ],
)
def test_calibration(read, on_val, on_test, headline):
    page = read(store_of(val=noisy(2, 0.05, on_val, seed=1), test=noisy(2, 0.05, on_test)), "calibration")
    assert headline in page.headline("calibration")


def test_more_members_are_needed_where_they_are_noisier(explain):
    quiet, loud = (explain(store_of(test=noisy(12, noise)), "size") for noise in (0.5, 3))
    assert quiet.numbers("size", "Using", 1) < [4] <= loud.numbers("size", "Using", 1)


def test_a_cheaper_blend_is_offered_only_if_it_is_not_clearly_worse(read):
    quiet, loud = (read(store_of(test=noisy(5, noise, examples=600)), "size") for noise in (0.2, 3))
    cheaper = ed.Recipe.from_json(quiet.downloads()["cheaper-recipe.json"])
    assert len(cheaper.members) < len(quiet.recipe().members)
    assert list(loud.downloads()) == ["recipe.json"]
    assert "clearly worse" in loud.says("size")


def test_a_model_that_beats_the_plain_average_is_named(explain):
    logits, labels = noisy(3, 8)
    logits[1] = noisy(1, 0)[0][0]
    page = explain(store_of(test=(logits, labels), models=["a", "ace", "c"]), "gain")
    assert "less accurate than the leading model" in page.headline("gain")
    assert "“ace”, it is worse in accuracy" in page.says("gain")


@pytest.mark.parametrize(("bias", "side"), [(1, "better"), (-1, "worse"), (0, "better")])
def test_tail(read, bias, side):
    (logits, labels), counts = noisy(2, 0.5), np.array([10, 1000, 30, 300])
    page = read(store_of(test=(logits + bias * np.log(counts), labels), train_counts=counts), "tail")
    assert re.search("no clear gap|about equal", page.headline("tail"))  # The recipe removes the bias.
    assert (f"the recipe is {side} in the rare classes" in page.says("tail")) == bool(bias)


def test_the_target_is_uniform_only_where_the_scored_classes_are_balanced(read, long_tailed):
    assert "It aims at equally common classes" in long_tailed[0].says("recipe-evidence")
    assert long_tailed[0].recipe().class_mix == pytest.approx([1 / 6] * 6)
    (logits, labels), counts = noisy(2), np.array([1000, 300, 100, 50])
    kept = np.random.default_rng(0).random(len(labels)) < counts[labels] / 1000
    page = read(
        store_of(test=(logits[:, kept] + np.log(counts), labels[kept]), train_counts=counts), "recipe"
    )
    assert "It aims at the class mix of “test”" in page.says("recipe-evidence")
    assert page.recipe().class_mix[0] > 0.6


@pytest.mark.parametrize(
    ("strength", "headline"),
    [(1.2, "Accuracy falls by"), (2, "These data show no clear fall"), (3, "Accuracy holds.")],
)
def test_shift(read, strength, headline):
    page = read(store_of(test=noisy(2), other=noisy(2, strength=strength)), "shift")
    assert page.headline("shift").startswith(headline)


def test_accuracy_without_labels_is_estimated_only_from_a_good_line(explain):
    noise = np.geomspace(0.3, 6, 8)[:, None, None]
    test, (shifted, labels) = noisy(8, noise), noisy(8, 1.5 * noise, seed=5)
    mixed = shifted[[3, 7, 0, 5, 1, 6, 2, 4]]
    page = explain(store_of(test=test, wild=(shifted, None), mixed=(mixed, None)), "shift")
    actual = 100 * (shifted.mean(0).argmax(1) == labels).mean()
    assert page.numbers("shift", "estimated at", 1) == pytest.approx([actual], abs=8)
    assert "“mixed” has no labels, and the line through the models' agreements fits too poorly" in page.text


def test_what_can_be_answered(read):
    store = store_of(val=noisy(3, 2, seed=1, strength=1.5), test=noisy(3, 2, examples=6000, strength=1.5))
    page = read(store, "trust")
    answered, limit = page.numbers("trust", "can answer", 2)
    assert 10 < answered < 100
    [when_answering], [always] = (
        page.numbers("trust", f"{end}, it errs on", 1) for end in ("answers", "example")
    )
    assert when_answering < limit < always
    aim, size, held = page.numbers("trust", "hold the true class")
    assert (size > 1, held) == (True, pytest.approx(aim, abs=2))


@pytest.mark.parametrize("positive", ["no", "yes"])
def test_two_classes_get_operating_points_that_hold_on_new_rows(read, positive):
    val, test, (new, truth) = (
        noisy(3, classes=2, strength=1.5, seed=seed, examples=size)
        for seed, size in enumerate([2000, 4000, 100_000])
    )
    store = store_of(val=val, test=test, classes=["no", "yes"], positive_class=positive)
    column = store.classes.index(positive)
    page = read(store, "threshold")
    recipe, is_positive = page.recipe(), test[1] == column
    called = recipe.predict_proba(store, split="test").values.argmax(1) == column
    expected = [100 * called[is_positive].mean(), 100 * called[~is_positive].mean()]
    assert f"“{positive}”" in page.headline("threshold")
    assert page.numbers("threshold", "it finds", 2) == pytest.approx(expected, abs=0.06)

    scores = recipe.apply(dict(zip(store.models.index, new, strict=True)))[:, column]
    table = page.table("threshold")
    assert 0.9 < np.mean(scores[truth == column] >= float(table["recall of at least 90%"][1])) < 0.95
    assert 0.02 < np.mean(scores[truth != column] >= float(table["false alarms of at most 5%"][1])) < 0.05


def test_operating_points_need_two_classes_with_enough_examples(read, long_tailed):
    assert not long_tailed[0].part("threshold")
    page = read(store_of(test=noisy(2, classes=2, examples=80)), "threshold")
    assert re.search("cannot guarantee [^.]*recall of at least 99%", page.says("threshold"))
    assert "recall of at least 99%" not in page.table("threshold")


def test_ids_are_left_out_on_request_and_the_page_says_when_they_are_in(read):
    logits, labels = noisy(3, 3, examples=400)
    store = ed.LogitStore.from_arrays(logits, labels, example_ids=[f"scan-{row}" for row in range(400)])
    patients = [f"Mrs {row % 20}" for row in range(400)]
    sites = np.where(np.arange(400) % 2, "north", "south")
    store.annotate("test", groups=patients, patient=patients, site=sites)
    named, bare = read(store, "mistakes"), read(store, example_ids=False)
    for words in ("scan-", "By “patient”", "Mrs ", "holds the ids"):
        assert words in named.text
        assert words not in bare.markup
    assert "By “groups”" not in named.text
    assert "By “site”" in bare.text
    assert "measurements, not guarantees" in bare.says("trust")
