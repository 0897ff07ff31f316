"""From a store to a file of sets and refusals."""

import json

import numpy as np
import pandas as pd
import pytest

import ensemble_diag as ed
from tests.zoos import correlated

LOGITS, LABELS = correlated(2, 800, 3)
SCORES, CLASSES = dict(zip("ab", LOGITS, strict=True)), ["cat", "=dog", "a, b"]


@pytest.fixture
def cut(run):
    ed.LogitStore.from_arrays(SCORES, LABELS, split="val", classes=CLASSES).save("zoo")
    assert "val-fit has 400 examples for select," in run("hold-out zoo -o cut").words
    run("select cut --steps 2 -o recipe.json")


@pytest.mark.usefixtures("cut")
def test_predict_writes_the_sets_and_the_refusals_from_a_store_or_files(run):
    made = run("thresholds cut --recipe recipe.json --alpha 0.05 --max-error 0.1 -o recipe.json")
    assert "400 examples of split 'val-held'. For new examples" in made.words
    recipe = ed.Recipe.load("recipe.json")
    for name, logits in SCORES.items():
        np.save(f"{name}.npy", logits)
    for source in ("zoo", "a.npy b.npy"):
        run(f"predict {source} --recipe recipe.json --top-class label -o out.csv")
        table = pd.read_csv("out.csv")
        sets = [[name in json.loads(cell) for name in CLASSES] for cell in table["prediction_set"]]
        np.testing.assert_array_equal(sets, recipe.predict_set(SCORES))
        np.testing.assert_array_equal(table["answered"], recipe.answers(SCORES))
        np.testing.assert_array_equal(table["label"].notna(), table["answered"])
        assert 0 < table["answered"].mean() < 1
    table[["id"]].assign(label="cat").to_csv("sample.csv", index=False)
    assert "Leave out --like" in run("predict zoo --recipe recipe.json --like sample.csv -o out.csv").err
    assert "'answered'" in run("predict zoo --recipe recipe.json --top-class answered -o x.csv", status=1).err


@pytest.mark.usefixtures("cut")
@pytest.mark.parametrize("suffix", ["csv", "json", "nc"])
def test_the_analyses_say_what_is_promised(run, suffix):
    sets = run(f"conformal cut --by-class --per class -o sets.{suffix}")
    assert "at least 0.9, whichever class" in sets.words
    seen = run(f"abstain zoo --recipe recipe.json --max-error 0.0001 -o answers.{suffix}")
    assert "There is no guarantee" in seen.words
    assert "Nothing is answered" in seen.words


@pytest.mark.usefixtures("cut")
def test_bad_options_are_named(run):
    for options, words in (
        ("", "Give --alpha"),
        ("--by-class", "needs --alpha"),
        ("--max-error 5", "below 1"),
    ):
        assert words in run(f"thresholds cut --recipe recipe.json -o new.json {options}", status=1).err
