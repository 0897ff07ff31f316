from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ensemble_diag import LogitStore
from tests.optional import needs
from tests.readers.helpers import CLASSES, IDS, P, Y, Z, assert_clean, frame, ids, log_probs, read, saved

CSV = frame().to_csv(index=False)
SPELLINGS = {
    "clean": CSV,
    "tabs": CSV.replace(",", "\t"),
    "spaces": CSV.replace(",", "  "),
    "padded": CSV.replace(",", " , "),
    "decimal comma": frame().to_csv(index=False, sep=";", decimal=","),
    "quoted decimal comma": frame().to_csv(index=False, decimal=","),
    "windows": "\ufeff" + CSV.replace("\n", "\r\n"),
    "blank rows": "\n" + CSV.replace("\n", "\n\n,,,,\n", 3),
    "title": "Run 7, test set\n\n" + CSV,
    "padded title": "Run 7,,,,\n" + CSV,
    "letter case": CSV.replace("id,", "ID,").replace("label", "True Label"),
    "separator line": "sep=,\n" + CSV,
    "labels in capitals": frame().assign(label=frame()["label"].str.upper()).to_csv(index=False),
    "unnamed index": frame().to_csv(),
    "trailing commas": CSV.replace("\n", ",\n"),
    "bookkeeping": frame().assign(fold=np.arange(12) % 3, pred="cat").to_csv(index=False),
    "prefixes": frame().rename(columns={name: f"prob_{name}" for name in CLASSES}).to_csv(index=False),
    "class numbers": frame().assign(label=Y.astype(float)).to_csv(index=False),
    "row names from R": CSV.removeprefix("id,"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_clean_numbers(spelling):
    store = read(saved(SPELLINGS[spelling]))
    assert_clean(store)
    assert (store.classes, ids(store)) == (CLASSES, IDS)


def test_rows_and_columns_in_another_order():
    frame().to_csv("a.csv.gz", index=False)
    frame().iloc[::-1, ::-1].to_csv("b.tsv", sep="\t", index=False)
    store = read(["a.csv.gz", "b.tsv"])
    assert_clean(store, n_models=2)
    assert store.models.index.tolist() == ["a", "b"]


@pytest.mark.parametrize("scores", [P, Z])
@pytest.mark.parametrize(
    "save",
    [
        lambda scores: np.savetxt("m.txt", scores),
        lambda scores: np.savetxt("m.txt", scores, header="0 1 2"),
        lambda scores: pd.DataFrame(scores).to_csv("m.txt"),
        lambda scores: pd.DataFrame(scores).to_csv("m.txt", index=False),
        lambda scores: pd.DataFrame(scores)[[2, 0, 1]].to_csv("m.txt", index=False),
    ],
)
def test_numbered_headers_are_not_examples(scores, save):
    save(scores)
    assert_clean(read("m.txt", labels=Y))


@pytest.mark.filterwarnings("ignore:Zero probabilities")
@pytest.mark.parametrize(("header", "n_rows"), [(True, 2), (False, 3)])
def test_a_first_row_of_zero_and_one_is_a_doubt(header, n_rows):
    path = saved("0,1\n0.2,0.8\n0.6,0.4\n")
    with pytest.raises(ValueError, match="header=True"):
        read(path)
    assert log_probs(read(path, header=header)).shape == (1, n_rows, 2)


@pytest.mark.parametrize(
    "extra",
    [{"group": np.arange(12) % 2}, {"loss": np.linspace(0.1, 2, 12)}, {"note": "fine"}],
)
@pytest.mark.parametrize("columns", ["cat,NA,dog", "1-3", CLASSES, range(1, 4), slice(1, 4)])
def test_other_columns_are_never_taken_for_classes(extra, columns):
    frame().assign(**dict(zip(CLASSES, Z.T, strict=True)), **extra).to_csv("m.csv", index=False)
    with pytest.raises(ValueError, match=f"{next(iter(extra))}.*score_columns="):
        read("m.csv")
    assert_clean(read("m.csv", score_columns=columns))


def test_a_column_beside_log_probabilities_is_not_taken_for_a_class():
    table = pd.DataFrame(np.log(P), columns=CLASSES)
    table.assign(age=np.linspace(-1.5, 60.5, 12)).to_csv("m.csv", index=False)
    with pytest.raises(ValueError, match=r"beside log-probabilities in column 'age'.*score_columns='0-2'"):
        read("m.csv")
    table.assign(never=-30.5).to_csv("m.csv", index=False)
    assert read("m.csv").classes == [*CLASSES, "never"]


@pytest.mark.parametrize("stem", ["", "class_"])
def test_a_named_column_beside_numbered_logits_draws_a_warning(stem):
    table = pd.DataFrame(Z + np.arange(12)[:, None]).add_prefix(stem)
    table.assign(age=np.linspace(20.5, 60.5, 12)).to_csv("m.csv", index=False)
    with pytest.warns(UserWarning, match=r"column 'age' beside them.*score_columns='0-2'"):
        assert read("m.csv").classes[-1] == "age"
    assert_clean(read("m.csv", score_columns="0-2", labels=Y))


def test_labels_among_headerless_scores():
    np.savetxt("m.csv", np.c_[P, Y + 1], delimiter=",")
    with pytest.raises(ValueError, match=r"score_columns='0-2'.*label_column="):
        read("m.csv")
    assert_clean(read("m.csv", label_column=-1, label_base=1))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("id,a,b\n", "no rows under it"),
        ("0.1,,0.9\n0.2,,0.8\n", "empty cell in column 1"),
        ("a,b,part\n0.1,0.9,0\n0.2,0.8,0\n", "whole numbers in column 'part'"),
        ("a,b,time\n0.1,0.9,0.001\n0.2,0.8,0.002\n", "column 'time'"),
        ("a,b\n0.1,0.9\n0.2,oops\n0.3,0.7\n0.3,0.7\n", "'oops' in column 'b', row 1"),
        ("a,b\n0.1,0.9\n0.2,\n", "empty cell in column 'b', row 1"),
        ("a,b\n0.1,0.9\n0.1,0.9\n0.1,0.9\n0.2,0.7,0.1\n", "same number of cells"),
        ("a,b,y\n0.1,0.9,a\n0.2,0.8,\n", "empty cell in column 'y'"),
        ("y,pred,prob\n0,0,0.9\n1,1,0.8\n", "only the top class"),
        ("a,b,c\n0.1,0.9,3.5\n0.2,0.8,2.5\n", "beside probabilities in column 'c'"),
        ("a,b,y,target\n0.1,0.9,0,1\n", "label_column="),
    ],
)
def test_faulty_tables_are_refused(text, message):
    with pytest.raises(ValueError, match=message):
        read(saved(text))


def test_text_in_another_encoding_is_refused():
    Path("m.csv").write_text(CSV, encoding="utf-16")
    with pytest.raises(ValueError, match="UTF-8"):
        read("m.csv")


@pytest.mark.parametrize("header", [True, False, ["Picture", "Animal"]])
def test_a_labels_file_is_matched_by_id(header):
    frame().drop(columns="label").to_csv("m.csv", index=False)
    frame()[["id", "label"]][::-1].to_csv("truth.csv", index=False, header=header)
    assert_clean(read("*.csv", labels="truth.csv"))


def test_labels_with_ids_are_not_matched_by_position():
    np.save("m.npy", Z)
    frame()[["id", "label"]].to_csv("truth.csv", index=False)
    with pytest.raises(ValueError, match=r"example_ids='truth\.csv'"):
        read("m.npy", labels="truth.csv", classes=CLASSES)
    classes, counts = saved("\n".join(CLASSES), "classes.txt"), saved("5\n6\n7\n", "counts.txt")
    store = read("m.npy", labels="truth.csv", example_ids="truth.csv", classes=classes, train_counts=counts)
    assert_clean(store)
    assert (ids(store), store.train_counts.tolist()) == (IDS, [5, 6, 7])


def test_a_labels_file_headed_by_zero():
    np.save("m.npy", Z)
    pd.Series(Y).to_csv("truth.csv", index=False)
    with pytest.raises(ValueError, match="header=True"):
        read("m.npy", labels="truth.csv")
    assert_clean(read("m.npy", labels="truth.csv", header=True))


def test_given_classes_reorder_named_columns():
    frame().assign(label=Y).iloc[:, ::-1].to_csv("m.csv", index=False)
    assert_clean(read("m.csv", classes=["Cat", "na", "Dog"]))


def test_parquet_with_an_index_or_a_column_of_lists():
    needs("pyarrow")
    frame().set_index("id").to_parquet("a.parquet")
    pd.DataFrame({"id": IDS, "logits": list(Z), "label": Y})[::-1].to_parquet("b.parquet")
    assert_clean(read("*.parquet"), n_models=2)


def test_dataframes_bring_classes_ids_and_labels():
    store = LogitStore.from_arrays({"a": frame(), "b": frame().set_index("id").iloc[::-1, ::-1]})
    assert_clean(store, n_models=2)
    assert (store.classes, ids(store)) == (CLASSES, IDS)


def test_a_series_of_labels_follows_the_index():
    table = frame().set_index("id")
    assert_clean(LogitStore.from_arrays([table[CLASSES]], table["label"][::-1]))
    table = frame().assign(id=np.arange(12)[::-1])
    assert_clean(LogitStore.from_arrays([table.drop(columns="label")], table["label"]))


NUMBERS = ["0", "1", "10", "11", *"23456789"]  # as text sorts them
TWELVE = np.random.default_rng(0).normal(size=(5, 12))


@pytest.mark.parametrize(
    ("prefix", "classes"), [("", None), ("", NUMBERS), ("p_", None), ("class_", NUMBERS)]
)
def test_numbers_out_of_order_are_names(tmp_path, prefix, classes):
    store = LogitStore.from_arrays([TWELVE], classes=NUMBERS)
    pd.DataFrame(TWELVE, columns=NUMBERS).add_prefix(prefix).to_csv(tmp_path / "b.csv", index=False)
    store.add_files(tmp_path / "b.csv", split="test", classes=classes)
    np.testing.assert_allclose(*log_probs(store), atol=1e-6)


def test_a_counting_header_beside_numbers_out_of_order_must_be_explained():
    store = LogitStore.from_arrays([TWELVE], classes=NUMBERS)
    with pytest.raises(ValueError, match="could give names or positions"):
        store.add("unclear", pd.DataFrame(TWELVE))
    store.add("positions", pd.DataFrame(TWELVE), classes=NUMBERS)
    store.add("names", pd.DataFrame(TWELVE[:, np.argsort(np.array(NUMBERS, int))]), classes=list(range(12)))
    np.testing.assert_array_equal(log_probs(store), log_probs(store)[[0, 0, 0]])


def test_a_list_of_training_counts_follows_the_classes_given_with_it(tmp_path):
    store = LogitStore.from_arrays([Z], classes=CLASSES)
    np.save(tmp_path / "b.npy", Z[:, ::-1])
    store.add_files(tmp_path / "b.npy", split="test", classes=CLASSES[::-1], train_counts=[5, 50, 500])
    assert store.train_counts.tolist() == [500, 50, 5]


def tree_table(classes, dtype=float):
    """Return a decision tree's probabilities of 0 and 1, whose last class is rare, and its predictions."""
    predicted = np.append(np.arange(98) % (len(classes) - 1), [len(classes) - 1] * 2)
    return pd.DataFrame(np.eye(len(classes), dtype=dtype)[predicted], columns=classes), predicted


@pytest.mark.filterwarnings("ignore:Zero probabilities")
@pytest.mark.parametrize("dtype", [float, int])
@pytest.mark.parametrize(
    "classes", ["A N U Y", "N Y", "other target", "wrong correct", "walk run", "call raise fold", "en id y"]
)
def test_a_class_with_the_heading_of_a_role_may_have_only_zeros_and_ones(classes, dtype):
    table, predicted = tree_table(classes.split(), dtype)
    store = read(saved(table.to_csv(index_label="example_id")))
    assert store.classes == classes.split()
    assert log_probs(store)[0].argmax(1).tolist() == predicted.tolist()
    assert "labels" not in store.to_xarray("test")


@pytest.mark.filterwarnings("ignore:Zero probabilities")
@pytest.mark.parametrize(("classes", "heading"), [("N Y", "label"), ("no yes", "y")])
def test_labels_of_zero_and_one_stay_labels_beside_a_tree(classes, heading):
    table, predicted = tree_table(classes.split())
    table.insert(0, heading, predicted)
    store = read(saved(table.to_csv(index=False)))
    assert store.classes == classes.split()
    assert store.to_xarray("test")["labels"].values.tolist() == predicted.tolist()


@pytest.mark.filterwarnings("ignore:Zero probabilities")
def test_one_hot_labels_may_have_a_class_called_y():
    table, predicted = tree_table(["A", "N", "Y"], int)
    text = table.to_csv(index_label="id")
    store = read(saved(text), labels=saved(text, "labels.csv"))
    assert store.to_xarray("test")["labels"].values.tolist() == predicted.tolist()
