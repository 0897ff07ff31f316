"""Stores at the edge of what can be reported on. Most are drawn in full."""

import numpy as np
import pytest

import ensemble_diag as ed
from tests.reporting.pages import Page
from tests.reporting.stores import NAMES, noisy, store_of


def small(models=3, **options):
    return noisy(models, **{"examples": 200} | options)


def test_one_model(tmp_path):
    store = store_of(test=small(1, scale=3), fog=small(1, strength=1), train_counts=[90, 50, 20, 5])
    page = Page.of(store, tmp_path)
    assert page.headline("gain") == page.headline("pooling") == "This needs a second model."
    assert page.headline("calibration").endswith("further temperature.")
    assert "the ensemble" not in page.says("tail") + page.says("shift") + page.says("recipe")


@pytest.mark.parametrize("models", [1, 3])
def test_no_labels(tmp_path, models):
    page = Page.of(store_of(test=(small(models)[0], None)), tmp_path)
    assert page.headline("calibration") == page.headline("recipe") == "This needs labels."
    assert len(page.figures()) == (models > 1)


def test_two_classes(tmp_path):
    page = Page.of(store_of(test=small(2, classes=2), train_counts=[10, 90]), tmp_path)
    assert "in the rarest class (10 training examples) and" in page.says("tail")
    assert page.headline("size") == "This needs at least three models."


@pytest.mark.slow
def test_a_thousand_classes(tmp_path):
    store = store_of(
        test=small(2, classes=1000, strength=3.5, examples=100), train_counts=np.arange(1000) + 1
    )
    page = Page.of(store, tmp_path)
    assert "333 rarest classes" in page.says("tail")
    assert "has no example of" in page.says("recipe-evidence")


@pytest.mark.parametrize(
    ("size", "subject"),
    [(3, "137 models in 46 families"), (4, "136 of them in 34 families"), (1, "137 models, on")],
)
def test_a_large_zoo_gives_a_short_page(explain, size, subject):
    page = explain(store_of(test=small(137, examples=60), meta={"net": np.arange(137) // size}), "gain")
    assert subject in page.text
    assert len(page.table("gain-evidence")) <= 7


@pytest.mark.slow
def test_a_large_zoo_is_drawn(tmp_path):
    page = Page.of(store_of(test=small(137, examples=60), meta={"net": np.arange(137) // 4}), tmp_path)
    assert "The 6 largest of 34 families are shown." in page.text
    assert page.markup.count("<tr>") < 137 + 120
    assert not page.says("notes")
    assert page.path.stat().st_size < 1e6


def test_models_that_lack_a_split(read):
    splits = {"extra": small(5, seed=1), "test": small(4), "val": small(3, seed=2), "fog": small(2, seed=3)}
    store = store_of(splits, models=list("abcde"))
    page = read(store)
    assert "on 'test', and are left out: 'e'." in page.says("notes")
    assert "Nothing is fitted on 'val', which lacks 'd'." in page.says("notes")
    assert "200 examples, 2 models" in page.says("shift-evidence")
    assert set(page.recipe().members) <= set("abcd")
    with pytest.raises(ValueError, match="'val', which fit= names, lacks 'd'"):
        ed.report(store, page.path, fit="val")


@pytest.mark.parametrize(
    ("labelled", "options", "scored", "fitted"),
    [
        ({"val": True}, {}, "val", "val"),
        ({"my split": True}, {}, "my split", "my split"),
        ({"test": False, "val": True}, {}, "val", "val"),
        ({"val": True, "holdout": True}, {}, "holdout", "val"),
        ({"dev": True, "holdout": True}, {"fit": "dev"}, "holdout", "dev"),
        ({"test": True, "fog": True}, {"reference": "fog"}, "fog", "fog"),
    ],
)
def test_which_splits_are_scored_and_fitted_on(read, labelled, options, scored, fitted):
    logits, labels = small(2)
    store = store_of({name: (logits, labels if has else None) for name, has in labelled.items()})
    page = read(store, "recipe", **options)
    assert f"in the split “{scored}”" in page.text
    assert page.recipe().fit == fitted
    assert ("never saw" in page.says("recipe")) == (scored != fitted)


def test_many_splits(read):
    fogs = {f"fog_{level}": small(2, strength=2 - level / 10) for level in range(1, 16)}
    page = read(store_of({"test": small(2)} | fogs), "shift")
    assert "points on “fog_15”." in page.headline("shift")
    assert "Of all 15 other labelled splits" in page.says("shift")
    assert page.part("shift-evidence").count('scope="row"') == 15


def test_identical_models(tmp_path):
    logits, labels = small(3, noise=0)
    page = Page.of(store_of(test=(logits, labels), fog=(logits, labels), wild=(logits, None)), tmp_path)
    assert page.headline("gain") == "It gains nothing that matters."
    assert page.headline("size") == "The recipe takes 1 of the 3."
    assert "almost identical" in page.says("pooling")


def test_perfect_models(tmp_path):
    page = Page.of(
        store_of(test=small(strength=30), fog=small(strength=30), train_counts=[9, 9, 3, 1]), tmp_path
    )
    assert "100.0% accuracy" in page.says("gain")
    assert page.headline("calibration") == "This needs some mistakes."


@pytest.mark.parametrize("examples", [1, 12])
def test_tiny_splits_get_no_verdict(tmp_path, examples):
    arrays = small(noise=4, examples=examples)
    page = Page.of(store_of(val=arrays, test=arrays, fog=arrays, train_counts=[90, 50, 20, 5]), tmp_path)
    assert "most differences have no interval" in page.text
    assert 'class="range"' not in page.part("gain") + page.part("pooling")
    assert page.headline("pooling") == "These data cannot tell."
    assert page.headline("recipe") == "This needs more examples."


@pytest.mark.parametrize(
    ("counts", "headline"),
    [(None, "This needs the training counts."), ([9, 9, 8, 9], "There is no tail."), ([90, 50, 9, 0], "The")],
)
def test_training_counts(read, counts, headline):
    page = read(store_of(test=small(2), train_counts=counts), "tail")
    assert page.headline("tail").startswith(headline)


def test_names_appear_as_typed_in_the_page(awkward):
    assert "<script" not in awkward.markup
    assert "<i>" not in awkward.markup
    assert awkward.text.startswith("</title><script> 8 models in 4 families")
    assert "share their “<i>”" in awkward.text
    assert "in the split “<script>”" in awkward.text
    for name in NAMES:
        assert f"{name} 2 models" in awkward.says("gain-evidence")
        assert name in awkward.says("tail-evidence").split("Head")[1]
    assert awkward.recipe().fit == "$x$"


def test_names_appear_as_typed_in_the_figures(awkward):
    figures = awkward.figures()
    for title in (
        "Where the loss comes from",
        "What each pooling saves, class by class",
        "Logit minus prob pooling, in NLL",
    ):
        assert set(NAMES) <= set(figures[title])
    by_class = figures["Disagreement, from the commonest class to the rarest"]
    assert [by_class.count(name) for name in NAMES] == [2] * 4  # as a class and as a family
    assert set(NAMES) <= set(" ".join(figures["How often two models predict different classes"]).split())


def test_names_that_matplotlib_has_no_glyphs_for(tmp_path):
    page = Page.of(store_of(test=(small(2)[0], None), models=["模型", "bell\a"]), tmp_path)
    [texts] = page.figures().values()
    assert any("模型" in text for text in texts)
    assert not page.says("notes")


def test_a_collapse_on_a_few_examples_is_not_called_unclear(read):
    labels = np.repeat([0, 1, 2], [300, 100, 25])
    # The last class looks like the first.
    logits = np.random.default_rng(0).normal(size=(3, 425, 3)) + 4 * np.eye(3)[labels % 2]
    store = store_of(test=(logits, labels), fog=(logits[:, -25:], labels[-25:]), train_counts=[50, 10, 1])
    page = read(store, "tail", "shift")
    assert page.headline("tail").endswith("points lower on rare classes than on common ones.")
    assert page.headline("shift").startswith("Accuracy falls by")


def test_copies_of_one_model(explain):
    logits, labels = small(1)
    page = explain(store_of(test=(logits[[0, 0, 0]], labels)), "gain", "pooling")
    assert "nothing that matters" in page.headline("gain")
    assert "no difference" in page.headline("pooling")


@pytest.mark.slow
def test_meta_columns_named_like_results(tmp_path):
    meta = {name: [1, 1, 2, 2] for name in ["accuracy", "nll", "temperature", "bias", "difference"]}
    page = Page.of(store_of(test=small(4), fog=small(4), meta=meta), tmp_path)
    assert "4 models in 2 families" in page.text
