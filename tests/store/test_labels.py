import numpy as np
import pandas as pd
import pytest

from tests.store.helpers import X, Y, labels_of, logits_of, nll, refused


@pytest.mark.parametrize(
    "labels",
    [
        np.uint8(Y),
        np.float32(Y),
        np.array(Y)[:, None],
        np.eye(2)[Y],
        np.eye(2, dtype=bool)[Y],
        np.bool_(Y),
        ["no", "yes", "yes"],
        np.array([b"no", b"yes", b"yes"]),
        pd.Series(["no", "yes", "yes"], dtype="category"),
    ],
)
def test_forms_of_labels(store, labels):
    store.add("a", X, labels=labels, classes=["no", "yes"])
    assert labels_of(store) == Y


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 1], "3 rows, but there are 2 labels"),
        ([0, 1, 2], r"out of range in 1 of 3 rows \(first: row 2\), such as 2"),
        ([0, -7, 1], "out of range.*-7"),
        (np.uint64([0, 2**32, 1]), "out of range"),
        ([0, 0.5, 1], "not whole numbers.*row 1"),
        ([0, np.nan, 1], "not whole numbers.*nan"),
        (["0", None, "1"], "row 1 holds None"),
        ([[0.5, 0.5], [0, 1], [0, 1]], "not one-hot.*row 0"),
        (np.eye(3), "one-hot rows of 2"),
        (["cat", "dog", "dog"], "'cat'.*classes="),
        ("labels.npy", "one for each example"),
    ],
)
def test_bad_labels_are_refused(store, labels, message):
    with refused(store, message):
        store.add("a", X, labels=labels)


def test_booleans_need_two_classes(store):
    with refused(store, "booleans, but there are 3 classes"):
        store.add("a", 2 * np.eye(3), labels=np.bool_(Y))


def test_labels_from_one_are_shifted_only_when_declared(store):
    with refused(store, "look 1-based.*label_base=1"):
        store.add("a", 2 * np.eye(3), labels=[1, 2, 3])
    with refused(store, "run from 1 to 3"):
        store.add("a", 2 * np.eye(3), labels=[0, 1, 2], label_base=1)
    with refused(store, "0 or 1"):
        store.add("a", 2 * np.eye(3), labels=[2, 3, 4], label_base=2)
    store.add("a", 2 * np.eye(3), labels=[1, 2, 3], label_base=1)
    assert nll(store, "a") == pytest.approx(0.239545, abs=1e-5)


@pytest.mark.parametrize("classes", [[10, 20], ["10", "20"], [1, 0], [1, 2]])
def test_classes_named_by_numbers(store, classes):
    store.add("a", X, labels=[int(classes[label]) for label in Y], classes=classes)
    assert labels_of(store) == Y


def test_a_number_that_could_be_a_name_or_a_position_is_refused(store):
    with refused(store, "ambiguous.*label_base=0"):
        store.add("a", X, labels=Y, classes=["1", "0"])
    store.add("a", X, labels=Y, classes=["1", "0"], label_base=0)
    assert labels_of(store) == Y


@pytest.mark.parametrize("labels", [["owl", "elk"], [2, 1]])
def test_columns_are_matched_by_class_name(store, labels):
    store.add("a", [[2, 0, 0], [0, 0, 1]], labels=["owl", "elk"], classes=["owl", "bee", "elk"])
    store.add("b", [[0, 0, 2], [0, 1, 0]], labels=labels, classes=["bee", "elk", "owl"])
    assert store.classes == ["owl", "bee", "elk"]
    np.testing.assert_array_equal(logits_of(store, "b"), logits_of(store, "a"))
    assert nll(store, "b") == pytest.approx(0.395495, abs=1e-5)
    with refused(store, "'yak'"):
        store.add("c", [[2, 0, 0], [0, 0, 1]], labels=["owl", "yak"])


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        (["no", "maybe"], "Missing: 'yes'. Not in the store: 'maybe'"),
        (["no", "no"], "repeat 'no'"),
        (["no"], "one name for each column"),
    ],
)
def test_bad_classes_are_refused(store, classes, message):
    store.add("a", X, classes=["no", "yes"])
    with refused(store, message):
        store.add("b", X, classes=classes, split="val")


def test_rows_are_matched_by_id(store):
    store.add("a", [[2, 0], [0, 1], [0, 3]], labels=[0, 1, 1], example_ids=["a", "b", "c"])
    shuffled = [[0, 3], [2, 0], [0, 1]]
    with refused(store, "labels.*differ.*example_ids="):
        store.add("b", shuffled, labels=[1, 0, 1])
    with refused(store, "labels.*differ.*matched by id"):
        store.add("b", shuffled, labels=[0, 1, 1], example_ids=["c", "a", "b"])
    store.add("b", shuffled, labels=[1, 0, 1], example_ids=["c", "a", "b"])
    np.testing.assert_array_equal(logits_of(store, "b"), logits_of(store, "a"))
    assert nll(store, "b") == pytest.approx(0.162926, abs=1e-5)


def test_an_id_is_the_same_as_a_number_and_as_text(store):
    store.add("a", X, example_ids=[7, 8, 9])
    store.add("b", X[::-1], example_ids=["9", "8", "7"])
    np.testing.assert_array_equal(logits_of(store, "b"), X)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([0, 1, 2, 3, 4, 0], "repeat id 0"),
        ([0, 1, 2, 3], "Missing: id 4"),
        ([0, 1, 2, 3, 4, 5], "Not in the split: id 5"),
        ([0, 1, 2, 3, np.nan], "whole numbers or text"),
        ([[0, 1]] * 5, "ids .* have shape"),
    ],
)
def test_padded_or_dropped_batches_are_refused(store, ids, message):
    store.add("a", np.full((5, 2), 2), example_ids=range(5))
    with refused(store, message):
        store.add("b", np.full((len(ids), 2), 2), example_ids=ids)


def test_a_split_gains_labels_ids_and_class_names_later(store):
    store.add("a", X)
    assert "labels" not in store.to_xarray("test")
    assert store.classes == ["0", "1"]
    store.add("b", X, example_ids=["p", "q", "r"], classes=["no", "yes"])
    store.add("c", X[::-1], labels=Y[::-1], example_ids=["r", "q", "p"])
    assert labels_of(store) == Y
    assert store.classes == ["no", "yes"]


def test_a_label_that_differs_only_in_how_its_accent_is_stored_says_so(store):
    with refused(store, r"looks the same.* '\\xe9meu' and yours is 'e\\u0301meu'"):
        store.add("a", [[2.0, -1.0]], labels=["e\u0301meu"], classes=["cat", "émeu"])
