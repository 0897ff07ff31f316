"""The weakest model, weak models and duplicates are named, with advice that agrees with the recipe."""

import numpy as np
import pytest

import ensemble_diag as ed
from tests.reporting.stores import noisy, store_of


def marked(page, mark):
    return {name for name, row in page.table("models-evidence").items() if mark in row[0].removeprefix(name)}


def test_copies_near_duplicates_and_useless_models_are_named(read):
    logits, labels = noisy(6, 2, examples=1000)
    logits[1], logits[2] = logits[0] + 3, np.roll(logits[2], 1, axis=0)
    logits[4] = logits[3] + 0.03 * np.random.default_rng(0).normal(size=logits[3].shape)
    with pytest.warns(UserWarning, match="chance"):
        store = store_of(test=(logits, labels), models=["a", "twin", "shuffled", "b", "cousin", "c"])
    page = read(store, "models")
    assert "“twin” is a copy of “a”, so you can drop it" in page.says("models")
    assert marked(page, "near-duplicate") in ({"b"}, {"cousin"})
    assert marked(page, "at chance") == {"shuffled"}
    assert "The weakest, “shuffled”" in page.says("models")
    assert "You can drop it" in page.says("models")
    assert marked(page, "weak") == {"shuffled"}


def test_models_of_equal_quality_are_not_marked(read):
    store = store_of(test=noisy(4, examples=1000))
    page = read(store, "models")
    assert all(row[0] == name for name, row in page.table("models-evidence").items())
    assert "Keep it" in page.says("models")
    assert f"{ed.leaderboard(store)['tied'].sum().item() - 1} other models are not" in page.says("models")


def test_a_weak_model_is_not_shown_as_close_although_the_test_cannot_separate_it(explain):
    logits, labels = noisy(4, 0.5, examples=200)
    logits[3, np.arange(4), labels[:4]] -= 40
    store = store_of(test=(logits, labels), models=["a", "b", "c", "tree"])
    assert ed.leaderboard(store)["tied"].sel(group="tree").item()
    page = explain(store, "models")
    assert marked(page, "weak") == {"tree"}
    assert page.table("models-evidence")["tree"][1].endswith("far behind")
    assert "2 other models are not clearly worse" in page.says("models")


def test_many_weak_models_do_not_hide_one_another(explain):
    logits, labels = noisy(24, np.repeat([0.5, 6], [4, 20])[:, None, None], examples=300)
    page = explain(store_of(test=(logits, labels)), "models")
    assert marked(page, "weak") == {f"model{number}" for number in range(4, 24)}
