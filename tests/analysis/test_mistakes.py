"""`inspect` and `confusion`."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import confusion_matrix

import ensemble_diag as ed
from tests import twin, twin_mistakes
from tests.zoos import correlated, undecided, zoos

LOGITS, LABELS = correlated(4, 300, 4)
CLASSES = ["=cat()", "dog", "ant", "bee"]


def store_of(labels=LABELS, **options):
    return ed.LogitStore.from_arrays(LOGITS, labels, kind="logits", classes=CLASSES, **options)


@settings(max_examples=40)
@given(zoos(scales=(0.3, 1, 3, 30)), st.sampled_from(["logit", "prob"]), st.booleans())
def test_inspect_is_its_twin(zoo, pooling, weighted):
    store, weights = zoo.store(), None
    if weighted:
        store.annotate("test", sample_weight=(weights := (np.arange(len(zoo.labels)) + 1.0) % 4))
    found = ed.inspect(store, dict(zip(store.models.index, zoo.weights, strict=True)), pooling=pooling)
    logs, rows = twin.pool(zoo.logits, zoo.weights, pooling), np.arange(len(zoo.labels))
    np.testing.assert_allclose(found["confidence"], np.exp(logs.max(1)), rtol=1e-9)
    np.testing.assert_allclose(found["loss"], -logs[rows, zoo.labels], rtol=1e-9, atol=1e-12)
    np.testing.assert_array_equal(found["members_right"], (zoo.logits.argmax(2) == zoo.labels).sum(0))
    information = twin_mistakes.mutual_information(zoo.logits, zoo.weights)
    np.testing.assert_allclose(found["mutual_information"], information, atol=2e-5)
    if not np.any(undecided(zoo, pooling)):
        np.testing.assert_array_equal(found["prediction"].astype(int), logs.argmax(1))
        suspect = twin_mistakes.suspect(np.exp(logs), zoo.labels, weights)
        np.testing.assert_array_equal(found["suspect_label"], suspect)


def test_a_label_is_suspect_only_where_another_class_reaches_its_threshold():
    # The thresholds are 0.5 for class 0 and 0.8 for class 1. Class 2 has no example, and so none.
    probs = [
        [0.95, 0.04, 0.01],
        [0.9, 0.09, 0.01],
        [0.05, 0.9, 0.05],
        [0.1, 0.1, 0.8],
        *[[0.1, 0.8, 0.1]] * 3,
    ]
    store = ed.LogitStore.from_arrays(np.array([probs]), [0, 0, 0, 0, 1, 1, 1], kind="probs")
    assert np.flatnonzero(ed.inspect(store)["suspect_label"]).tolist() == [2]


def test_rows_carry_their_ids_and_columns_and_export_as_text(tmp_path):
    ids = [f"@{number}" for number in range(300)]
    table = pd.DataFrame(LOGITS[0], columns=list("abcd")).assign(label=np.array(list("abcd"))[LABELS])
    table.assign(scan=ids).to_csv(tmp_path / "net.csv", index=False)
    store = ed.LogitStore.from_files(tmp_path / "net.csv", id_column="scan", label_column="label")
    store.annotate("test", site=["=A1", "B"] * 150, loss=np.arange(300))
    found = ed.inspect(store)
    assert found["scan"].values.tolist() == ids
    assert found["example_loss"].values.tolist() == list(range(300))
    found.to_netcdf(tmp_path / "found.nc")
    xr.testing.assert_equal(xr.load_dataset(tmp_path / "found.nc"), found)

    rows = ed.summary(found)
    assert rows.index.name == "scan"
    assert rows["loss"].is_monotonic_decreasing
    rows.sort_values("example_loss").to_csv(tmp_path / "rows.csv")
    written = pd.read_csv(tmp_path / "rows.csv")
    assert written.loc[0, ["scan", "site", "label"]].tolist() == ["'@0", "'=A1", "abcd"[LABELS[0]]]


def test_without_labels_inspect_gives_what_needs_none():
    bare, labelled = ed.inspect(store_of(None)), ed.inspect(store_of())
    assert list(bare) == ["prediction", "confidence", "mutual_information"]
    xr.testing.assert_allclose(bare, labelled[list(bare)], atol=1e-5)
    assert ed.summary(bare)["confidence"].is_monotonic_increasing


@pytest.mark.parametrize("pooling", [None, "median"])
def test_a_recipe_and_any_pooling_predict_as_predict_does(pooling):
    store = store_of()
    members = None if pooling else ed.select(store, steps=4)
    found, probs = ed.inspect(store, members, pooling=pooling), ed.predict(store, members, pooling=pooling)
    np.testing.assert_allclose(found["confidence"], probs.max("class"), rtol=1e-5)
    counts = ed.confusion(store, members or [store.models.index], poolings=pooling)["count"].squeeze()
    np.testing.assert_array_equal(
        counts, confusion_matrix(found["label"], found["prediction"], labels=CLASSES)
    )
    assert ("in_sample" in found.attrs) == (members is not None)


def test_inspect_refuses():
    store = store_of()
    store.add("late", LOGITS[0], labels=LABELS, split="val")
    with pytest.raises(ValueError, match="'test' has no predictions of 'late'"):
        ed.inspect(store)
    with pytest.raises(ValueError, match="no pooled probabilities"):
        ed.inspect(store, pooling="vote")


@pytest.mark.slow
def test_inspect_never_holds_the_probabilities(tmp_path):
    logits, labels = correlated(2, 6000, 500)
    ed.LogitStore.from_arrays(logits, labels).save(tmp_path / "zoo")
    roomy = ed.inspect(tmp_path / "zoo")
    tracemalloc.start()
    tight = ed.inspect(tmp_path / "zoo", memory="12MB", n_jobs=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12e6  # they would take twice that
    xr.testing.assert_identical(tight, roomy)


@pytest.mark.parametrize("weights", [None, np.linspace(0, 3, 300)])
def test_confusion_is_scikit_learns(weights, tmp_path):
    store = store_of(meta={"predicted": ["x"] * 4})
    store.annotate("test", sample_weight=weights)
    found = ed.confusion(store, {"three": [0, 1, 2]}, poolings=["single", "logit", "prob", "vote"])
    pooled = [twin.pool(LOGITS[:3], [1] * 3, pooling).argmax(1) for pooling in ("logit", "prob")]
    everyone = [*LOGITS[:3].argmax(2), *pooled, twin.vote(LOGITS[:3], [1] * 3)]
    matrices = [confusion_matrix(LABELS, each, sample_weight=weights) for each in everyone]
    assert found["count"].dims == ("split", "ensemble", "pooling", "class", "predicted")
    np.testing.assert_allclose(found["count"][0, 0], [np.mean(matrices[:3], 0), *matrices[3:]])
    assert found["predicted"].values.tolist() == CLASSES
    found.to_netcdf(tmp_path / "found.nc")
    xr.testing.assert_equal(xr.load_dataset(tmp_path / "found.nc"), found)


def test_the_summary_lists_the_most_confused_pairs():
    found = ed.confusion(store_of(), {"a": [0, 1], "b": [2, 3]}, poolings="prob")
    mean = found["count"].mean("ensemble").squeeze().to_pandas()
    table = ed.summary(found, by=[]).droplevel(["split", "pooling"])
    assert table["count"].tolist() == sorted(mean.to_numpy()[~np.eye(4, dtype=bool)], reverse=True)[:10]
    for (label, predicted), share in table["share"].items():
        assert share == pytest.approx(mean.loc[label, predicted] / mean.loc[label].sum())
    assert ed.summary(found).index.unique("ensemble").tolist() == ["a", "b"]
    assert "share" not in ed.summary(found.sel(predicted=["dog", "ant"]))


def test_without_labels_there_are_no_pairs():
    found = ed.confusion(store_of(None))
    assert found["count"].isnull().all()
    assert ed.summary(found).empty


def test_matrices_too_large_to_hold_are_refused():
    store = ed.LogitStore.from_arrays(*correlated(2, 3, 20_000), kind="logits", label_base=0)
    with pytest.raises(ValueError, match="20,000 x 20,000 cells"):
        ed.confusion(store, [[0, 1]] * 1000)


def test_tau_adjusts_the_pooled_prediction():
    store, counts = store_of(), np.array([500, 120, 40, 5])
    store.train_counts = counts
    adjusted = np.exp(twin.pool(LOGITS, [1] * 4, "prob")) / counts
    adjusted /= adjusted.sum(1, keepdims=True)
    found = ed.inspect(store, pooling="prob", tau=1)
    np.testing.assert_allclose(found["confidence"], adjusted.max(1), rtol=1e-6)
    matrix = ed.confusion(store, [store.models.index], poolings="prob", tau=1)["count"].squeeze()
    np.testing.assert_array_equal(matrix, confusion_matrix(LABELS, adjusted.argmax(1)))
