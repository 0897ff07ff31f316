"""`import` says what it understood."""

import csv

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import ensemble_diag as ed
from tests.zoos import correlated

LOGITS, LABELS = correlated(3, 400, 4, scale=2)
ACCURACY = [f"{value:.4f}" for value in np.mean(LOGITS.argmax(-1) == LABELS, 1)]


def test_each_file_is_described(run):
    np.savez("a.npz", logits=LOGITS[0], targets=LABELS)
    pd.DataFrame(softmax(LOGITS[1], 1), columns=list("wxyz")).to_csv("b.csv", index=False)
    words = run("import zoo a.npz b.csv").words
    assert f"a: accuracy {ACCURACY[0]} 400 x 4 logits from a.npz[logits], labels from key 'targets'" in words
    assert f"b: accuracy {ACCURACY[1]} 400 x 4 probs from b.csv, labels from the store" in words
    assert "4 classes: 'w', 'x', 'y', 'z'" in words


def test_only_new_and_replaced_models_are_listed(run):
    for name, logits in zip("abc", LOGITS, strict=True):
        np.save(f"{name}.npy", logits)
    assert "a 400 x 4 logits from a.npy, no labels" in run("import zoo a.npy b.npy").words
    words = run("import zoo b.npy c.npy --overwrite").words
    assert [name for name in "abc" if f"{name}.npy" in words] == ["b", "c"]


def test_a_shuffled_file_draws_a_warning(run):
    np.save("good.npy", LOGITS[0])
    np.save("shuffled.npy", LOGITS[1, ::-1])
    np.save("labels.npy", LABELS)
    assert "'shuffled' is at chance level" in run("import zoo good.npy shuffled.npy --labels labels.npy").err


def test_names_that_look_like_formulas_stay_text(run):
    for seed in range(2):
        pd.DataFrame(LOGITS[seed], columns=["=1+1", "@a", "c", "d"]).to_csv(f"=cmd-{seed}.csv", index=False)
    np.save("labels.npy", LABELS)
    run("evaluate =cmd-*.csv --labels labels.npy --pattern {net}-{seed} --per class --out table.csv")
    with open("table.csv", newline="", encoding="utf-8") as file:  # noqa: PTH123
        cells = {cell for row in csv.reader(file) for cell in row}
    assert {"'=1+1", "'@a", "'=cmd"} <= cells
    assert not any(cell.startswith(("=", "@")) for cell in cells)


def test_advice_names_flags_that_exist(run, tmp_path):
    (tmp_path / "a.csv").write_text("0,1\n0.2,0.8\n0.3,0.7\n")
    assert "--no-header if" in run("import zoo a.csv", status=1).err
    for folder in "ab":
        (tmp_path / folder).mkdir()
        np.save(tmp_path / folder / "m.npy", np.eye(2) * 3)
    np.save(tmp_path / "n.npy", np.eye(2) * 3)
    assert "with --model" in run("import zoo a/m.npy b/m.npy n.npy", status=1).err


def test_one_import_fills_one_split(run, files):
    assert "names several splits" in run("import zoo erm-seed0.npy --split val,test", status=1).err


def test_naming_a_split_does_not_hide_the_one_to_fit_on(run, zoo, tmp_path):
    run("import zoo *-seed*.npy --labels labels.npy --split val")
    run("select zoo --split test --steps 2 -o recipe.json")
    assert ed.Recipe.load(tmp_path / "recipe.json").fit == "val"


def _visits():
    table = pd.DataFrame(LOGITS[0], columns=list("wxyz")).assign(label=LABELS, visit=np.arange(400) + 1000)
    return table.assign(patient=[f"{row // 8:03}" for row in range(400)], site=["north", "south"] * 200)


def test_columns_that_describe_examples(run):
    _visits().to_csv("a.csv", index=False)
    assert "--group-column" in run("import zoo a.csv --id-column visit", status=1).err
    words = run("import zoo a.csv --id-column visit --group-column patient --example-columns site").words
    assert "Columns of split 'test': groups (50), patient, site" in words
    assert "groups (50)" in run("info zoo").words
    assert "ensemble-diag annotate" in run("evaluate zoo --group-column patient", status=1).err


def test_annotating_a_store_from_a_table(run):
    visits = _visits()
    visits.drop(columns=["patient", "site"]).to_csv("a.csv", index=False)
    visits[["patient", "visit"]][::-1].to_csv("patients.csv", index=False)
    visits[["site"]].to_csv("sites.csv", index=False)
    run("import zoo a.csv --id-column visit")
    run("annotate zoo patients.csv --group-column patient")
    assert "--id-column ''" in run("annotate zoo sites.csv --example-columns site", status=1).err
    run("annotate zoo sites.csv --example-columns site --id-column", "")
    assert "groups (50), site" in run("annotate zoo --drop patient").words
    found = ed.open_store("zoo").examples("test")
    assert found[["groups", "site"]].to_numpy().tolist() == visits[["patient", "site"]].to_numpy().tolist()
    assert "--group-column" in run("annotate zoo patients.csv", status=1).err
    assert "no store" in run("annotate zo patients.csv --group-column patient", status=1).err


@pytest.mark.parametrize("classes", ["no,mild,bad", "no --classes mild,bad", "names.txt", "a,b.txt"])
def test_classes_are_a_list_or_a_file(run, files, tmp_path, classes):
    for name in ("names.txt", "a,b.txt"):
        (tmp_path / name).write_text("no\nmild\nbad\n")
    assert "3 classes: 'no', 'mild', 'bad'" in run(f"import zoo erm-seed0.npy --classes {classes}").out
