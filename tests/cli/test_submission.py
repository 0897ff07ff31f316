from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ensemble_diag as ed

CLASSES = ["cat", "dog", "fox"]
IDS = [f"{number:03d}" for number in range(60)]
PREDICT = "predict sub_*.csv --pattern sub_{model} --out out.csv"


@pytest.fixture
def tables(run):
    """Out-of-fold and test tables of two useful models and one that is always wrong."""
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=60)
    for name, skill in {"a": 2, "b": 2, "bad": -9}.items():
        for kind in ("oof", "sub"):
            scores = skill * np.eye(3)[labels] + rng.normal(0, 1.5, (60, 3))
            table = pd.DataFrame(scores, pd.Index(IDS, name="Photo_ID"), CLASSES)
            if kind == "oof":
                table["target"] = np.take(CLASSES, labels)
            table.to_csv(f"{kind}_{name}.csv")


@pytest.fixture
def recipe(run, tables):
    words = run("select oof_*.csv --pattern oof_{model} --split oof --max-models 2 --out r.json").words
    assert "Cross-fitted scores on split oof" in words
    return ed.Recipe.load("r.json")


def written():
    return pd.read_csv("out.csv", index_col=0, dtype={0: str})


def subs():
    return ed.LogitStore.from_files("sub_*.csv", pattern="sub_{model}")


def test_from_out_of_fold_files_to_a_submission(run, recipe):
    expected = recipe.predict_proba(subs())
    assert recipe.members == ["a", "b"]
    Path("sub_bad.csv").write_text("not,a\ntable")
    Path("sample.csv").write_text("nor this")
    run(f"{PREDICT} sample.csv --recipe r.json")
    table = written()
    assert (table.index.name, table.index.tolist(), table.columns.tolist()) == ("Photo_ID", IDS, CLASSES)
    np.testing.assert_allclose(table, expected)


def test_without_a_recipe_all_models_are_pooled(run, tables):
    expected = ed.predict(subs(), pooling="prob")
    run(f"{PREDICT} --pooling prob")
    np.testing.assert_allclose(written(), expected)
    run(f"{PREDICT} --pooling prob --top-class animal")
    assert written()["animal"].tolist() == expected.idxmax("class").values.tolist()


def test_a_store_takes_the_name_of_its_ids_from_the_option(run, recipe):
    subs().save("store")
    run("predict store --recipe r.json --id-column photo --out out.csv")
    assert (written().index.name, written().index.tolist()) == ("photo", IDS)


def test_a_model_named_by_its_folder_keeps_its_name_when_alone(run, tables):
    for name in ("a", "bad"):
        Path(name).mkdir()
        Path(f"oof_{name}.csv").rename(f"{name}/scores.csv")
    run("select */scores.csv --max-models 1 --out r.json")
    assert "the recipe's 1 model" in run("predict */scores.csv --recipe r.json --out out.csv").words


def test_text_stays_text_in_a_spreadsheet(run):
    scores = [[[2.0, -1], [0, 3]]]
    ed.LogitStore.from_arrays(scores, classes=["-1", "@x"], example_ids=["=1+1", "ok"]).save("store")
    assert "apostrophe" in run("predict store --out out.csv").err
    assert (written().index.tolist(), written().columns.tolist()) == (["'=1+1", "ok"], ["-1", "'@x"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("predict sub_a.csv --pattern sub_{model} --recipe r.json --out out.csv", "needs the scores of 'b'"),
        (f"{PREDICT} --recipe r.json --pooling prob", "its own pooling"),
        (f"{PREDICT} --recipe oof_a.csv", "cannot be read as a recipe"),
        (f"{PREDICT} --top-class Photo_ID", "Two columns"),
        ("predict sub_*.csv --out sub_a.csv", "over or into an input"),
    ],
)
def test_nothing_is_written_after_bad_input(run, recipe, line, message):
    assert message in run(line, status=1).err
    assert not Path("out.csv").exists()
