"""Applying, saving and loading a recipe. The golden file is never regenerated."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.special import softmax

import ensemble_diag as ed
from tests.zoos import correlated

GOLDEN = Path(__file__).parents[1] / "golden" / "recipe-1"
EXPECTED = json.loads((GOLDEN / "expected.json").read_bytes())
LOGITS = {name: np.array(rows) for name, rows in EXPECTED["logits"].items()}


@pytest.fixture
def recipe():
    return ed.Recipe.load(GOLDEN / "recipe.json")


def assert_golden(probs, classes=("cat", "dog", "émeu")):
    assert tuple(probs["class"].values) == classes
    np.testing.assert_allclose(probs, EXPECTED["probabilities"], atol=1e-6)


def test_the_golden_recipe_predicts_what_it_always_did(recipe):
    assert_golden(recipe.predict_proba(LOGITS | {"unused": "not even scores"}))


def test_an_old_recipe_is_saved_in_the_current_format(recipe):
    content = json.loads(recipe.to_json())
    assert (content["version"], content["class_mix"]) == (3, None)
    assert "tau" not in content
    assert_golden(ed.Recipe.from_json(recipe.to_json()).predict_proba(LOGITS))


def test_each_row_is_read_alone(recipe):
    for row, expected in enumerate(EXPECTED["probabilities"]):
        logits = {name: rows[row] for name, rows in LOGITS.items()}
        for scores in (logits, {name: softmax(each) for name, each in logits.items()}):
            np.testing.assert_allclose(recipe.apply(scores)[0], expected, atol=1e-6)


@pytest.mark.parametrize(
    "rows",
    [
        [[0.2, 0.8], [1.5, -2]],
        [[20.0, 80]],
        [[0.3]],
        [[-2.0], [0.3]],
        np.random.default_rng(0).random((40, 2)) / 3,
    ],
)
def test_scores_whose_rows_do_not_show_their_kind_are_refused(recipe, rows):
    binary, scores = replace(recipe, classes=["no", "yes"], offsets=[0, 0]), dict.fromkeys(LOGITS, rows)
    for call in (binary.apply, binary.predict_proba):
        with pytest.raises(ValueError, match="kind='logits'"):
            call(scores)
        assert len(call(scores, kind="logits")) == len(rows)


def test_a_reloaded_recipe_predicts_the_same(tmp_path):
    store = ed.LogitStore.from_arrays(*correlated(4, 200, 3), train_counts=[50, 20, 5])
    recipe = ed.select(store, metric="balanced_accuracy", steps=4)
    recipe.save(tmp_path / "recipe.json")
    again = ed.Recipe.load(tmp_path / "recipe.json")
    xr.testing.assert_identical(again.predict_proba(store), recipe.predict_proba(store))
    pd.testing.assert_frame_equal(again.scores, recipe.scores)
    assert "plain average" in repr(again)


def test_columns_are_matched_by_name_and_ids_are_kept(recipe):
    backwards = {name: logits[:, ::-1] for name, logits in LOGITS.items()}
    store = ed.LogitStore.from_arrays(backwards, classes=recipe.classes[::-1], example_ids=["x", "y", "z"])
    for scores in (store, store.to_xarray("test")):
        probs = recipe.predict_proba(scores)
        assert_golden(probs)
        assert probs["example"].values.tolist() == ["x", "y", "z"]


def test_tables_with_their_columns_in_different_orders_are_aligned(recipe):
    tables = {name: pd.DataFrame(logits + 0.25, columns=recipe.classes) for name, logits in LOGITS.items()}
    tables["forest"] = tables["forest"].iloc[:, ::-1]
    assert_golden(recipe.predict_proba(tables))


def test_a_recipe_without_class_names_takes_those_of_the_scores(recipe):
    unnamed = replace(recipe, classes=["0", "1", "2"])
    assert_golden(unnamed.predict_proba(ed.LogitStore.from_arrays(LOGITS, classes=list("abc"))), tuple("abc"))
    with pytest.raises(ValueError, match="Give scores for the same classes"):
        unnamed.predict_proba(ed.LogitStore.from_arrays(LOGITS, classes=["1", "2", "3"]))


def test_a_missing_model_is_named(recipe):
    store = ed.LogitStore.from_arrays(LOGITS, split="val")
    store.add("forest", LOGITS["forest"], split="test")
    for scores in ({"forest": LOGITS["forest"]}, store.sel(model="forest"), store):
        with pytest.raises(ValueError, match="needs the scores of 'réseau', and has 'forest'"):
            recipe.predict_proba(scores)


def test_other_classes_and_bad_scores_are_refused(recipe):
    with pytest.raises(ValueError, match=r"for the 3 classes 'cat'.* the 2 classes"):
        recipe.predict_proba({name: logits[:, :2] for name, logits in LOGITS.items()})
    with pytest.raises(ValueError, match="'fox'"):
        recipe.predict_proba(ed.LogitStore.from_arrays(LOGITS, classes=["cat", "dog", "fox"]))
    with pytest.raises(ValueError, match="NaN"):
        recipe.predict_proba(LOGITS | {"forest": np.full((3, 3), np.nan)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 4}, "Upgrade ensemble-diag"),
        ({"format": "other"}, "its format is 'other'"),
        ({"weights": [1]}, "one number for each of its members"),
        ({"temperature": -1}, "must be positive"),
        ({"members": ["a", "a"]}, "different names"),
        ({"pooling": "vote"}, "no pooling 'vote'"),
        ({"tau": None}, "cannot be read as a recipe"),
    ],
)
def test_a_damaged_recipe_is_refused(tmp_path, change, message):
    content = json.loads((GOLDEN / "recipe.json").read_bytes()) | change
    (tmp_path / "recipe.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match=message):
        ed.Recipe.load(tmp_path / "recipe.json")


@pytest.mark.parametrize("content", [b"", b"[]", b"{}", b"\x89HDF"])
def test_another_kind_of_file_is_refused(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(ValueError, match="cannot be read as a recipe"):
        ed.Recipe.load(tmp_path / "file")


def test_classes_named_by_numbers_out_of_order():
    logits, labels = correlated(2, 60, 3)
    store = ed.LogitStore.from_arrays(logits, labels, classes=["2", "1", "0"], label_base=0)
    recipe = ed.select(store, steps=2)
    expected = recipe.predict_proba(store).values
    arrays = dict(zip(store.models.index, logits, strict=True))
    for scores in (
        arrays,
        {name: pd.DataFrame(values, columns=[2, 1, 0]) for name, values in arrays.items()},
        ed.LogitStore.from_arrays(logits[:, :, ::-1], classes=[0, 1, 2]),
    ):
        np.testing.assert_allclose(recipe.predict_proba(scores), expected, atol=1e-6)
    with pytest.raises(ValueError, match="could give names or positions"):
        recipe.predict_proba({name: pd.DataFrame(values) for name, values in arrays.items()})
