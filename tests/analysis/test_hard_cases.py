"""Small inputs that trip up ensemble code, with answers worked out by hand."""

import itertools

import numpy as np
import pytest

import ensemble_diag as ed

NAN = float("nan")
X, Y = np.array([[1.0, 0.0], [0.0, 2.0], [3.0, 0.0]]), [0, 1, 1]


def assert_scores(store, tolerance=1e-5, **expected):
    result = ed.evaluate(store, metrics=list(expected), poolings=["logit", "prob"])
    for name, value in expected.items():
        assert result[name].values.ravel() == pytest.approx([value, value], abs=tolerance, nan_ok=True), name


def one_model(scores, labels, **options):
    return ed.LogitStore.from_arrays([scores], labels, **options)


CASES = {
    "logits, some within 0 and 1": ([[0.2, 0.7], [0.9, 0.4], [3.0, -1.0]], [1, 1, 0], {"nll": 0.488768}),
    "rows that sum to 0.9999": ([[0.7, 0.2, 0.0999], [0.3333] * 3], [0, 0], {"accuracy": 1, "nll": 0.727594}),
    "confidence of exactly 1": ([[60, 0], [3, 0]], [1, 0], {"ece": 0.476287}),
    "a confident mistake": ([[50, 0]], [1], {"nll": 50, "brier": 2, "ece": 1}),
    "saturated confidences": ([[40, 0], [50, 0]], [1, 0], {"cal_roc_auc": 1, "cal_pr_auc": 1, "error_ap": 1}),
    "margins past float64": ([[900, 0], [901, 0]], [1, 0], {"cal_roc_auc": 1, "nll": 450, "roc_auc": 1}),
    "margins on both sides of float32": (
        [[m, 0] for m in (30, 57, 58, 69, 70, 200)],
        [1, 0] * 3,
        {"cal_roc_auc": 2 / 3},
    ),
    "the ends of float32": ([[3e38, -3e38], [3e38, 0]], [0, 0], {"accuracy": 1, "nll": 0, "ece": 0}),
    "no mistake": (
        [[2, 0], [0, 1]],
        [0, 1],
        {"cal_roc_auc": NAN, "error_ap": NAN, "cal_pr_auc": 1, "nll": 0.220095},
    ),
    "only mistakes": (
        [[2, 0], [0, 1]],
        [1, 0],
        {"cal_roc_auc": NAN, "error_ap": 1, "cal_pr_auc": NAN, "accuracy": 0},
    ),
    "absent classes": (2 * np.eye(4)[[0, 1, 1, 2]], [0, 0, 1, 1], {"f1": 0.388889, "nll": 1.340753}),
    "half precision": (np.float16([[20, 18], [300, 296]]), [0, 1], {"nll": 2.072539, "brier": 0.978560}),
    "0.4 on its edge": ([[0.4, 0.3, 0.3], [0.45, 0.3, 0.25]], [0, 1], {"ece": 0.075}),
}


@pytest.mark.parametrize("case", CASES)
def test_one_model(case):
    scores, labels, expected = CASES[case]
    assert_scores(one_model(scores, labels), **expected)


def test_a_declared_kind_is_obeyed():
    assert_scores(one_model([[0.25, 0.75]], [1], kind="logits"), nll=0.474077)
    assert_scores(one_model([[0.25, 0.75]], [1], kind="probs"), nll=0.287682)


def test_a_confidence_on_an_edge_goes_to_the_bin_above():
    assert_scores(one_model([[0, 0, 0, 0, 0], [0.25, 0, 0, 0, 0]], [0, 1], kind="logits"), ece=0.278499)


@pytest.mark.parametrize(
    ("probs", "labels", "nll"), [([[1, 0], [0.5, 0.5]], [1, 0], 14.162084), ([[1, 1e-30, 0]], [2], 69.077553)]
)
def test_zeros_are_floored(probs, labels, nll):
    with pytest.warns(UserWarning, match="floor"):
        store = one_model(np.float32(probs), labels)
    assert_scores(store, nll=nll)


def test_two_million_rows_score_as_one():
    store = one_model(np.tile(np.float32([1, 0]), (2_000_000, 1)), np.zeros(2_000_000, int), kind="logits")
    assert_scores(store, 1e-6, nll=0.313262, ece=0.268941)


@pytest.mark.parametrize("mistake", range(5))
def test_tied_scores_in_any_order(mistake):
    store = one_model([[1, 0]] * 5, np.arange(5) == mistake, kind="logits")
    assert_scores(store, cal_roc_auc=0.5, error_ap=0.2, cal_pr_auc=0.9, aurc=0.2)


def test_equal_rows_tie_even_when_one_label_needs_the_exact_path():
    assert_scores(one_model([[1.7, 0.3, -80]] * 2, [0, 2]), cal_roc_auc=0.5)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_tie_between_classes_goes_to_the_lowest(order):
    logits = np.array([[[5.0, 1, 0]], [[0, 5, 1]], [[1, 0, 5]]])[list(order)]
    result = ed.evaluate(ed.LogitStore.from_arrays(logits, [0]), poolings=["logit", "prob", "vote"])
    assert (result["accuracy"] == 1).all()


def test_columns_are_matched_by_class_name():
    store = one_model([[2, 0, 0], [0, 0, 1]], ["owl", "elk"], classes=["owl", "bee", "elk"])
    assert_scores(store, accuracy=1, nll=0.395495)
    store.add("b", [[0, 0, 2], [0, 1, 0]], classes=["bee", "elk", "owl"])
    assert_scores(store, accuracy=1, nll=0.395495)


def test_labels_declared_to_start_at_one():
    assert_scores(one_model(2 * np.eye(3), [1, 2, 3], label_base=1), accuracy=1, nll=0.239545)


def test_rows_are_matched_by_id():
    store = one_model([[2, 0], [0, 1], [0, 3]], [0, 1, 1], example_ids=["a", "b", "c"])
    store.add("b", [[0, 3], [2, 0], [0, 1]], labels=[1, 0, 1], example_ids=["c", "a", "b"])
    assert_scores(store, accuracy=1, nll=0.162926)


def test_awkward_arrays(tmp_path):
    np.save(tmp_path / "x.npy", X)
    read_only = np.broadcast_to(X, X.shape)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    for array in (read_only, mapped, np.asfortranarray(X), np.repeat(X, 2, axis=0)[::2], X.astype(">f4")):
        assert_scores(one_model(array, Y), accuracy=0.666667, nll=1.162926)
        np.testing.assert_array_equal(array, [[1, 0], [0, 2], [3, 0]])
