from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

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


def test_a_store_remembers_the_name_of_its_ids(run, recipe):
    run("import store oof_*.csv --pattern oof_{model}")
    run("predict store --recipe r.json --out out.csv")
    assert written().index.name == "Photo_ID"
    run("evaluate store --per example --metric nll --pooling prob --out rows.csv")
    assert pd.read_csv("rows.csv", dtype=str)["Photo_ID"].tolist() == IDS


@pytest.fixture
def binary(run):
    """Fold files with one column, for the first class, and with ids that look like numbers."""
    rng, ids = np.random.default_rng(0), np.array([f"{number}e3" for number in range(90)])
    labels = rng.integers(2, size=90)
    for name in "ab":
        for fold in range(3):
            table = pd.DataFrame({"row_key": ids, "prob_0": expit(1 - 2 * labels + rng.normal(size=90))})
            table.assign(label=labels)[fold::3].to_csv(f"oof_{name}_fold{fold}.csv", index=False)
            table.to_csv(f"sub_{name}_fold{fold}.csv", index=False)
    run(
        "select oof_*.csv --pattern oof_{model}_fold{fold} --join fold --id-column row_key --steps 4 -o "
        "r.json"
    )
    return pd.Series(labels, ids)


AVERAGE = (
    "predict sub_*.csv --pattern sub_{model}_fold{fold} --average fold --id-column row_key --recipe r.json"
)


def test_a_submission_like_the_sample(run, binary):
    pd.DataFrame({"id": binary.index[::-1], "target": 0.5}).to_csv("sample.csv", index=False)
    assert "probability of class 1" in run(f"{AVERAGE} --like sample.csv -o out.csv").words
    table, recipe = written(), ed.Recipe.load("r.json")
    assert (table.index.name, table.columns.tolist()) == ("id", ["target"])
    assert table.index.tolist() == binary.index[::-1].tolist()
    means = {
        name: np.mean([pd.read_csv(f"sub_{name}_fold{k}.csv")["prob_0"] for k in range(3)], 0)
        for name in "ab"
    }
    np.testing.assert_allclose(table["target"][::-1], recipe.apply(means)[:, 1], atol=1e-6)
    run(f"{AVERAGE} --like sample.csv --top-class target -o out.csv")
    assert (written()["target"][binary.index] == binary).mean() > 0.95


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"fox": 0.3, "cat": 0.3, "dog": 0.3}, ["fox", "cat", "dog"]),
        ({"Prob_Dog": 0, "Prob_Cat": 0, "Prob_Fox": 1}, ["dog", "cat", "fox"]),
        ({"animal": "cat"}, None),
    ],
)
def test_a_sample_of_several_classes(run, recipe, columns, expected):
    pd.DataFrame({"photo": IDS, **columns}).to_csv("sample.csv", index=False)
    run(f"{PREDICT} --recipe r.json --like sample.csv")
    found = recipe.predict_proba(subs()).to_pandas()
    assert written().columns.tolist() == list(columns)
    if expected:
        np.testing.assert_allclose(written(), found[expected])
    else:
        assert written()["animal"].tolist() == found.idxmax(axis=1).tolist()


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"id": [*IDS[1:], "999"], "target": 0}, "Missing: id '000'. Not in the split: id '999'"),
        ({"id": range(60), "target": 0}, "Missing: id '000'"),
        ({"id": [*IDS, "000"], "target": 0}, "repeats the ids '000'"),
        ({"id": IDS, "cat": 0, "dog": 0, "owl": 0}, "but the classes are 'cat', 'dog', 'fox'"),
        ({"id": IDS}, "a column of ids and one for predictions"),
    ],
)
def test_a_sample_that_does_not_fit_is_refused(run, recipe, sample, message):
    pd.DataFrame(sample).to_csv("sample.csv", index=False)
    assert message in run(f"{PREDICT} --recipe r.json --like sample.csv", status=1).err
    assert not Path("out.csv").exists()
