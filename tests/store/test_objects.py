"""Predictions that arrive as objects in memory."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, log_expit, softmax

import ensemble_diag as ed
from tests.optional import needs
from tests.zoos import correlated

LOGITS, LABELS = correlated(3, 400, 4, scale=2)


class PredictionOutput(NamedTuple):
    predictions: Any
    label_ids: Any
    metrics: Any = None


def logits_of(store):
    return store.to_xarray("test")["logits"].values


def labels_of(store):
    return store.to_xarray("test")["labels"].values


def test_bfloat16_tensors_are_widened_exactly():
    torch = needs("torch")
    tensor = torch.tensor([[20, 18], [300, 296]], dtype=torch.bfloat16, requires_grad=True)
    result = ed.evaluate(ed.LogitStore.from_arrays([tensor], torch.tensor([0, 1])), poolings="logit")
    assert [result.nll.item(), result.brier.item()] == pytest.approx([2.072539, 0.978560], abs=1e-5)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "float8_e4m3fn", "int8"])
def test_a_stacked_tensor_of_any_type(dtype):
    torch = needs("torch")
    values = np.round(LOGITS).clip(-8, 8)
    store = ed.LogitStore.from_arrays(
        torch.tensor(values).to(getattr(torch, dtype)), list(torch.tensor(LABELS))
    )
    np.testing.assert_array_equal(logits_of(store), values)
    np.testing.assert_array_equal(labels_of(store), LABELS)


@pytest.mark.gpu
def test_a_tensor_on_a_gpu():
    torch = needs("torch")
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    np.testing.assert_array_equal(logits_of(ed.LogitStore.from_arrays(torch.tensor(LOGITS).cuda())), LOGITS)


def test_data_frames_are_aligned_by_index_and_header():
    ids, classes = [f"row{n}" for n in range(400)], list("wxyz")
    first, second = (pd.DataFrame(logits, ids, classes) for logits in LOGITS[:2])
    labels = pd.Series(np.array(classes)[LABELS], ids).sample(frac=1, random_state=0)
    store = ed.LogitStore.from_arrays({"a": first, "b": second.iloc[::-1, ::-1]}, labels)
    assert store.classes == classes
    np.testing.assert_array_equal(logits_of(store), LOGITS[:2])
    np.testing.assert_array_equal(labels_of(store), LABELS)


def test_a_prediction_output_brings_its_labels():
    outputs = [PredictionOutput(LOGITS[0], LABELS), PredictionOutput((LOGITS[1], np.zeros((400, 9))), None)]
    store = ed.LogitStore.from_arrays(outputs)
    np.testing.assert_array_equal(logits_of(store), LOGITS[:2])
    np.testing.assert_array_equal(labels_of(store), LABELS)
    assert len(ed.LogitStore.from_arrays(outputs[0]).models) == 1
    with pytest.raises(ValueError, match=r"label_ids of 'c'.* differ"):
        store.add("c", PredictionOutput(LOGITS[2], LABELS[::-1]), labels=LABELS)


def test_ignored_labels_are_named():
    with pytest.raises(ValueError, match=r"-100, the usual mark .* \(first: row 7\)"):
        ed.LogitStore.from_arrays([PredictionOutput(LOGITS[0], np.where(np.arange(400) == 7, -100, LABELS))])


@pytest.mark.parametrize("shape", [np.ravel, np.vstack, pd.Series])
@pytest.mark.parametrize(("form", "kind"), [(np.array, "auto"), (expit, "auto"), (log_expit, "log_probs")])
def test_one_column_is_the_second_class(form, kind, shape):
    odds = np.array([-2.5, 0.3, 9.0])
    store = ed.LogitStore.from_arrays([shape(form(odds))], [-1, 1, 1], kind=kind)
    np.testing.assert_allclose(softmax(logits_of(store)[0], 1)[:, 1], expit(odds), rtol=1e-5)
    assert labels_of(store).tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("logits", "message"),
    [
        ([np.array([3, 0, 7])], "predicted classes"),
        ([np.array([-0.2, -3.1, -1.0])], "ambiguous"),
        ([[0.2, 0.8], [0.6, 0.4]], "for one model, \\[logits\\]"),
        ([np.broadcast_to(np.float32(2), (200_000_000, 2))], "past the limit of 100,000,000"),
        ([np.broadcast_to(np.float32(2), (2, 2_000_000))], "2,000,000 classes"),
        ([np.broadcast_to(np.float32(2), (10_000_000, 900_000))], "GB of memory"),
        (np.broadcast_to(np.float32(2), (100_001, 2, 2)), "100,001 models"),
    ],
)
def test_what_cannot_be_read_is_refused(logits, message):
    with pytest.raises(ValueError, match=message):
        ed.LogitStore.from_arrays(logits)


def test_a_background_column_is_noticed():
    labels = np.arange(50)
    scores = 5 * np.eye(1001)[labels + 1]
    with pytest.raises(ValueError, match="background"):
        ed.LogitStore.from_arrays([scores], labels)
    assert ed.evaluate(ed.LogitStore.from_arrays([scores], labels + 1)).accuracy.min() == 1


def test_a_shuffled_model_beside_good_ones_draws_a_warning(tmp_path):
    with pytest.warns(UserWarning, match=r"'shuffled' is at chance level .* another order"):
        ed.LogitStore.from_arrays({"shuffled": LOGITS[0, ::-1], "good": LOGITS[1]}, LABELS)
    ed.LogitStore.from_arrays(LOGITS, LABELS).save(tmp_path / "zoo")
    with pytest.warns(UserWarning, match="'late' is at chance level"):
        ed.open_store(tmp_path / "zoo", "a").add("late", LOGITS[0, ::-1])
    with warnings.catch_warnings(action="error"):
        assert len(ed.LogitStore.from_arrays(LOGITS[:, ::-1], LABELS).models) == 3


def test_a_shuffled_table_beside_a_plain_one_is_refused():
    plain, other = (pd.DataFrame(logits) for logits in LOGITS[:2])
    with pytest.raises(ValueError, match=r"index of 'b' .* Use .sort_index"):
        ed.LogitStore.from_arrays({"a": plain, "b": other.iloc[::-1]})
    store = ed.LogitStore.from_arrays({"a": plain})
    with pytest.raises(ValueError, match="other models have no ids"):
        store.add("b", other.iloc[::-1])


@pytest.mark.parametrize("scores", [LOGITS[0], softmax(LOGITS[0], 1)])
def test_labels_stacked_beside_the_scores_are_not_a_class(scores):
    with pytest.raises(ValueError, match="whole numbers in column 4"):
        ed.LogitStore.from_arrays([np.c_[scores, LABELS]], LABELS)


@pytest.fixture(params=["polars", "Arrow table", "Arrow batch"])
def make_table(request):
    if request.param == "polars":
        return needs("polars").DataFrame
    return needs("pyarrow").table if request.param == "Arrow table" else needs("pyarrow").record_batch


def test_other_libraries_tables_are_matched_by_name(make_table):
    first = pd.DataFrame({"id": ["a", "b", "007"], "no": [0.8, 0.3, 0.1], "yes": [0.2, 0.7, 0.9]})
    second = make_table(first.iloc[::-1, ::-1].assign(label=["yes", "yes", "no"]).to_dict("list"))
    store = ed.LogitStore.from_arrays({"a": first, "b": second})
    np.testing.assert_allclose(softmax(logits_of(store), 2), [first[["no", "yes"]]] * 2, rtol=1e-6)
    assert labels_of(store).tolist() == [0, 1, 1]


@pytest.mark.parametrize("scores", [[0.2, 0.7], [[0.8, 0.2], [0.3, 0.7]]])
def test_other_libraries_columns_serve_as_scores_labels_and_ids(make_table, scores):
    table = make_table({"probs": scores, "truth": ["no", "yes"], "key": ["1.10", "b"]})
    options = {"example_ids": table["key"], "classes": ["no", "yes"]}
    store = ed.LogitStore.from_arrays([table["probs"]], table["truth"], **options)
    np.testing.assert_allclose(softmax(logits_of(store)[0], 1)[:, 1], [0.2, 0.7], rtol=1e-6)
    assert labels_of(store).tolist() == [0, 1]
    assert store.to_xarray("test")["example"].values.tolist() == ["1.10", "b"]


def test_a_lazy_table_must_be_collected():
    lazy = needs("polars").LazyFrame({"no": [0.8, 0.3], "yes": [0.2, 0.7]})
    with pytest.raises(ValueError, match=r"lazy table.*\.collect\(\)"):
        ed.LogitStore.from_arrays([lazy])
    assert ed.LogitStore.from_arrays([lazy.collect()]).classes == ["no", "yes"]
