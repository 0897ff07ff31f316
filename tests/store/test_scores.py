import numpy as np
import pytest
from scipy.special import softmax

from ensemble_diag.store import LogitStore
from tests.store.helpers import X, Y, logits_of, nll, refused


def near(value):
    return pytest.approx(value, abs=1e-5)


def test_kind_is_judged_from_the_whole_array(store):
    scores = np.array([[0.2, 0.7], [0.9, 0.4], [3.0, -1.0]])
    with refused(store, "ambiguous.*kind=.logits"):
        store.add("a", scores[:2], labels=[1, 1])
    store.add("a", scores, labels=[1, 1, 0])
    assert nll(store, "a") == near(0.488768)


@pytest.mark.parametrize(
    ("kind", "expected"), [("logits", 0.474077), ("probs", 0.287682), ("auto", 0.287682)]
)
def test_a_declared_kind_is_never_overruled(store, kind, expected):
    store.add("a", [[0.25, 0.75]], labels=[1], kind=kind)
    assert nll(store, "a") == near(expected)


def test_rounded_probabilities_are_rescaled(store):
    store.add("a", [[0.7, 0.2, 0.0999], [0.3333, 0.3333, 0.3333]], labels=[0, 0])
    assert nll(store, "a") == near(0.727594)
    np.testing.assert_allclose(np.exp(logits_of(store, "a")).sum(axis=1), 1, atol=1e-6)


def test_a_probability_a_rounding_error_above_one_is_not_a_logit(store):
    store.add("a", [[1.0000001, 1e-9], [0.5, 0.5]], labels=[0, 0])
    assert nll(store, "a") == near(np.log(2) / 2)


def test_declared_probabilities_far_from_one_are_rescaled_with_a_warning(store):
    with pytest.warns(UserWarning, match="divided by its sum"):
        store.add("a", [[0.2, 0.6]], labels=[1], kind="probs")
    assert nll(store, "a") == near(0.287682)


@pytest.mark.parametrize("kind", ["auto", "log_probs"])
def test_log_probabilities_are_kept_as_given(store, kind):
    scores = np.log(softmax(X, axis=1))
    store.add("a", scores, kind=kind)
    np.testing.assert_array_equal(logits_of(store, "a"), scores.astype(np.float32))


@pytest.mark.parametrize(
    ("scores", "labels", "expected"),
    [
        (np.float32([[1, 0], [0.5, 0.5]]), [1, 0], 14.162084),
        (np.float32([[1, 1e-30, 0]]), [2], 69.077553),
        ([[7, -np.inf], [3, 3]], [1, 0], 14.162084),
        ([[100, 0, -np.inf]], [2], 100),
    ],
)
def test_zeros_are_floored_but_never_above_a_real_value(store, scores, labels, expected):
    with pytest.warns(UserWarning, match="floor"):
        store.add("a", scores, labels=labels)
    assert nll(store, "a") == near(expected)


def test_one_warning_covers_all_the_models_of_a_call():
    with pytest.warns(UserWarning, match="'a', 'b'.*1e-12") as caught:
        LogitStore.from_arrays({"a": np.eye(2), "b": np.eye(2)})
    assert [warning.filename for warning in caught] == [__file__]


def test_half_precision_is_widened(store):
    store.add("a", np.float16([[20, 18], [300, 296]]), labels=[0, 1])
    assert logits_of(store, "a").dtype == np.float32
    assert nll(store, "a") == near(2.072539)


@pytest.mark.parametrize("form", ["read-only", "mapped", "fortran", "strided", "big-endian", "objects"])
def test_awkward_arrays_give_the_same_numbers(store, tmp_path, form):
    np.save(tmp_path / "x.npy", X)
    given = {
        "read-only": np.broadcast_to(X, X.shape),
        "mapped": np.load(tmp_path / "x.npy", mmap_mode="r"),
        "fortran": np.asfortranarray(X),
        "strided": np.repeat(X, 2, axis=0)[::2],
        "big-endian": X.astype(">f4"),
        "objects": X.astype(object),
    }[form]
    store.add("a", given, labels=Y)
    assert nll(store, "a") == near(1.162926)
    np.testing.assert_array_equal(given, X)


def test_the_store_shares_no_memory_with_the_caller(store):
    logits, labels, ids = X.astype(np.float32), np.int32(Y), np.arange(3)
    store.add("a", logits, labels=labels, example_ids=ids)
    logits[:], labels[:], ids[:] = 0, 0, 0
    store.to_xarray("test")["logits"][:] = 0
    assert nll(store, "a") == near(1.162926)
    assert store.to_xarray("test")["example"].to_numpy().tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("scores", "kind", "message"),
    [
        ([], "auto", "empty"),
        (np.empty((0, 2)), "auto", "empty"),
        (X[:, :1], "auto", "one class"),
        (X[:, 0], "auto", "one column of whole numbers"),
        (X[None], "auto", r"shape \(1, 3, 2\)"),
        ([[1, 2], 3], "auto", "rectangular"),
        (X.astype(str), "auto", "real numbers"),
        (X.astype(complex), "auto", "real numbers"),
        (np.ma.masked_equal(X, 3), "auto", "masked"),
        (
            [[1, 2], [np.nan, 0], [0, 3]],
            "auto",
            r"'b' on split 'test' hold NaN in 1 of 3 rows \(first: row 1\)",
        ),
        ([[1, 2], [0, 0], [np.inf, 3]], "auto", r"\+inf.*row 2"),
        (X * 1e300, "auto", "too large for float32"),
        ([[1, 2], [-np.inf, -np.inf], [0, 3]], "auto", "every class.*row 1"),
        ([[1, 0], [0, 0], [0, 1]], "probs", "every class.*row 1"),
        (X - 1, "probs", "declared probabilities"),
        (X, "log_probs", "never positive"),
        (X, "prob", "Did you mean 'probs'"),
        (X[:2], "auto", "2 rows, but the split has 3"),
        (np.ones((3, 4)) * 2, "auto", "4 columns, but the store has 2"),
    ],
)
def test_bad_scores_are_refused(store, scores, kind, message):
    store.add("a", X, labels=Y)
    with refused(store, message):
        store.add("b", scores, kind=kind)
