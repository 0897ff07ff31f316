"""Columns of files that describe the examples."""

import h5py
import numpy as np
import pandas as pd
import pytest

from ensemble_diag.store import LogitStore
from tests.store.helpers import logits_of, refused

read = LogitStore.from_files
TABLE = pd.DataFrame(
    {
        "id": list("uvwxyz"),
        "patient": ["007", "007", "7", "7", "12", "12"],
        "w": [0.5, 1.5, 2.25, 0, 1, 1],
        "kfold": [0, 0, 1, 1, 2, 2],
        "age": [30.5, None, 41, 41, 8, 8],
        "label": [0, 1, 1, 0, 1, 0],
        "cat": [2.5, -1.5, -0.5, 3.5, -2.5, 1.5],
        "dog": [-1.5, 2.5, 1.5, 0.5, 0.25, -0.5],
    }
)
SCORES = TABLE[["cat", "dog"]].to_numpy()
OPTIONS = {"group_column": "patient", "weight_column": "w", "fold_column": "kfold", "example_columns": "age"}
JOIN = {"pattern": "{model}_fold{fold}", "join": "fold"}


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(store):
    found = store.examples("test").loc[TABLE["id"]].reset_index(drop=True)
    expected = TABLE[["patient", "w", "kfold", "age"]]
    expected = expected.assign(groups=TABLE["patient"], sample_weight=TABLE["w"], folds=TABLE["kfold"])
    pd.testing.assert_frame_equal(found.drop(columns="label"), expected, check_like=True)
    for model in store.models.index:
        np.testing.assert_array_equal(logits_of(store.sel(example=TABLE["id"]), model), SCORES)


def save_folds(model, folds, table=TABLE[["id", "label", "cat", "dog"]]):
    for fold, rows in table.groupby(np.array(folds)):
        rows.to_csv(f"{model}_fold{fold}.csv", index=False)


@pytest.mark.parametrize("style", [{}, {"sep": ";", "decimal": ","}])
def test_score_tables_in_any_order_and_one_without_the_columns(style):
    TABLE[["id", "cat", "dog"]][::-1].to_csv("a.csv", index=False, **style)
    TABLE.to_csv("b.csv", index=False, **style)
    TABLE.sample(frac=1, random_state=0).rename(columns={"age": "AGE"}).to_csv("c.csv", index=False, **style)
    store = read("*.csv", **OPTIONS)
    check(store)
    assert (store.classes, store.examples("test").index.name) == (["cat", "dog"], "id")


def test_a_table_of_labels():
    TABLE.drop(columns=["cat", "dog"]).to_csv("truth.csv", index=False)
    TABLE[["id", "cat", "dog"]][::-1].to_csv("a.csv", index=False)
    np.save("b.npy", SCORES)
    check(read("a.csv", labels="truth.csv", **OPTIONS))
    check(read("b.npy", labels="truth.csv", example_ids="truth.csv", **OPTIONS))


def test_arrays():
    arrays = {name: np.array(TABLE[name].tolist()) for name in TABLE.columns[:-2]}
    np.savez("a.npz", out=SCORES, **arrays)
    with h5py.File("b.h5", "w") as file:
        file["test/out"] = SCORES[::-1]
        for name, values in arrays.items():
            file[f"test/{name}"] = values[::-1].tolist()
    check(read(["a.npz", "b.h5"], **OPTIONS))
    np.savez("truth.npz", **arrays)
    np.savez("c.npz", out=SCORES[::-1], id=arrays["id"][::-1])
    check(read("c.npz", labels="truth.npz", **OPTIONS))


def test_a_group_is_not_taken_for_ids_or_weights_for_scores():
    TABLE[["patient", "label", "dog"]].rename(columns={"patient": "patient_id"}).to_csv("a.csv", index=False)
    with pytest.raises(ValueError, match=r"repeat id.*group_column="):
        read("a.csv")
    assert read("a.csv", group_column="patient_id").examples("test")["groups"].nunique() == 3
    np.savez("b.npz", margin=SCORES[:, 1], w=TABLE["w"])
    assert logits_of(read("b.npz", weight_column="w"), "b")[:, 1].tolist() == TABLE["dog"].tolist()


@pytest.mark.parametrize(
    "extra", [{"patient": list("ppqqrr")}, {"patient": TABLE.kfold}, {"weight": TABLE.w}]
)
def test_an_unexplained_column_is_refused_with_the_options(extra):
    TABLE[["id", "cat", "dog"]].assign(**extra).to_csv("a.csv", index=False)
    with pytest.raises(ValueError, match="group_column=, weight_column=, fold_column= or example_columns="):
        read("a.csv")


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (
            {"patient": ["007"] * 2 + ["7"] * 3 + ["12"]},
            {},
            "'patient' of b.csv disagrees.*id 'y'.*'7', not '12'",
        ),
        ({"patient": [1, 1, "NA", 2, 3, 3]}, {}, "'patient' of b.csv is missing in 1 of 6"),
        ({"w": [1, -1, 1, 1, 1, 1]}, {}, "'w' of b.csv is negative"),
        ({"w": [1, "1,250", 1, 1, 1, 1]}, {}, "thousands or decimals"),
        ({}, {"group_column": "patinet"}, "no column 'patinet'. Did you mean 'patient'"),
        ({}, {"group_column": TABLE["patient"]}, "Values themselves go to store.annotate"),
        ({}, {"score_columns": "w,cat"}, "one role"),
    ],
)
def test_a_bad_column_adds_nothing(change, options, message):
    TABLE.to_csv("a.csv", index=False)
    TABLE.assign(**change).to_csv("b.csv", index=False)
    store = read("a.csv", **OPTIONS)
    with refused(store, message):
        store.add_files("b.csv", split="test", **OPTIONS | options)


def test_averaged_files_must_agree_too():
    TABLE.to_csv("a_fold0.csv", index=False)
    TABLE.assign(w=2).to_csv("a_fold1.csv", index=False)
    with pytest.raises(ValueError, match=r"'w' of a_fold1\.csv disagrees with a_fold0\.csv"):
        read("*.csv", average="fold", **OPTIONS)


def test_joined_files_keep_their_columns_and_named_folds_come_first():
    save_folds("a", [1, 0, 1, 0, 1, 0], TABLE)
    check(read("*.csv", **JOIN, **OPTIONS))


def test_a_joined_field_is_the_folds_whatever_each_model_calls_them():
    save_folds("a", [2, 10, 2, 10, 10, 2])
    save_folds("b", [1, 0, 1, 0, 0, 1])
    assert read("*.csv", **JOIN).examples("test")["folds"].sort_index().tolist() == [2, 10, 2, 10, 10, 2]


def test_folds_that_models_do_not_share():
    for model, folds in {"a": [0, 0, 0, 1, 1, 1], "b": [0, 1, 0, 1, 0, 1], "c": [0, 0, 1, 1, 0, 0]}.items():
        save_folds(model, folds)
    with pytest.warns(UserWarning, match="different folds, so split 'test' keeps none"):
        together = read("[ab]_*.csv", **JOIN)
    together.add_files("c_*.csv", split="test", **JOIN)
    assert "folds" not in together.examples("test")
    in_turn = read("a_*.csv", **JOIN)
    with pytest.warns(UserWarning, match="'b' was joined from other folds.*which stay"):
        in_turn.add_files("b_*.csv", split="test", **JOIN)
    assert in_turn.examples("test")["folds"].tolist() == [0, 0, 0, 1, 1, 1]
