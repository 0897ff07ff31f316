import numpy as np
import pandas as pd
import pytest
import xarray as xr

from ensemble_diag.store import LogitStore, as_store, family_ids, open_store, split_data
from tests.store.helpers import X, Y, labels_of, logits_of, refused


@pytest.fixture
def zoo(store):
    for n, (loss, seed) in enumerate([("focal", 0), ("ce", 0), ("focal", 1), ("ce", 1)]):
        meta = {"loss": loss, "seed": seed}
        store.add(f"{loss}{seed}", X + n, labels=Y, meta=meta, classes=["no", "yes"], example_ids=list("pqr"))
    store.add("ce1", X[:2], split="a-val")
    store.train_counts = {"yes": 5, "no": 50}
    return store


@pytest.mark.parametrize("logits", [np.stack([X, 2 * X]), [X, 2 * X], {"model0": X, "model1": 2 * X}])
def test_from_arrays(logits):
    store = LogitStore.from_arrays(logits, Y, meta={"seed": [3, 4], "loss": "ce"}, train_counts=[9, 1])
    np.testing.assert_array_equal(logits_of(store, "model1"), 2 * X)
    assert store.models.loc["model1"].to_dict() == {"seed": 4, "loss": "ce"}
    assert store.train_counts.tolist() == [9, 1]


def test_meta_indexed_by_name_is_matched_by_name():
    meta = pd.DataFrame({"seed": [2, 1]}, index=["b", "a"])
    assert LogitStore.from_arrays({"a": X, "b": X}, meta=meta).models["seed"].to_dict() == {"a": 1, "b": 2}


@pytest.mark.parametrize(
    ("logits", "options", "message"),
    [
        ([], {}, "empty"),
        (X, {}, r"for one model, \[logits\]"),
        ("*.npy", {}, "from_files"),
        ([X, X[:2]], {}, "'model1'.*2 rows"),
        ([X, X], {"models": ["a"]}, "1 model names for 2"),
        ([X, X], {"models": ["a", "a"]}, "Two models are named 'a'"),
        ({"a": X}, {"models": ["b"]}, "already name"),
        ([X, X], {"meta": {"seed": [1]}}, "1 values, but there are 2"),
        ({"a": X}, {"meta": pd.DataFrame({"seed": [1]}, index=["b"])}, "no row for 'a'"),
        ([X], {"train_counts": [1, 2, 3]}, "each of the 2 classes"),
    ],
)
def test_from_arrays_refuses(logits, options, message):
    with pytest.raises(ValueError, match=message):
        LogitStore.from_arrays(logits, **options)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("ce0", {}, "already has.*overwrite=True"),
        ("", {}, "model needs a name"),
        (3, {}, "model needs a name"),
        ("new", {"split": 3}, "split needs a name"),
        ("new", {"meta": {"size": 3}}, "'size'.*results use"),
        ("new", {"meta": {"layers": [1, 2]}}, "text, a number or a boolean"),
        ("new", {"meta": "focal"}, "must be a dict"),
    ],
)
def test_add_refuses(zoo, name, options, message):
    with refused(zoo, message):
        zoo.add(name, X, **options)


def test_overwriting_keeps_the_place_and_the_meta(zoo):
    zoo.add("ce0", -X, overwrite=True)
    np.testing.assert_array_equal(logits_of(zoo, "ce0"), -X)
    assert zoo.models.iloc[1].to_dict() == {"loss": "ce", "seed": 0}
    zoo.add("ce0", -X, overwrite=True, meta={"loss": "hinge", "seed": 7})
    assert zoo.models.iloc[1].to_dict() == {"loss": "hinge", "seed": 7}


@pytest.mark.parametrize("counts", [[1], [1, -1], [0, 0], [0.5, 0.5], {"no": 1}])
def test_bad_train_counts_are_refused(zoo, counts):
    with refused(zoo, "train_counts"):
        zoo.train_counts = counts


def test_saving_keeps_everything_and_its_order(zoo, tmp_path):
    zoo.add("odd", X, meta={"tuned": True, "rate": 0.1, "tag": "3", "depth": np.int64(3), "note": None})
    zoo.save(tmp_path / "copy")
    copy = open_store(tmp_path / "copy")
    pd.testing.assert_frame_equal(copy.models, zoo.models)
    values = copy.models.loc["odd", ["tuned", "tag", "depth"]]
    assert [repr(value) for value in values] == ["True", "'3'", "3"]
    assert copy.splits == ["test", "a-val"]
    assert copy.train_counts.tolist() == [50, 5]
    for split in zoo.splits:
        xr.testing.assert_identical(copy.to_xarray(split), zoo.to_xarray(split))
    with pytest.raises(ValueError, match="already exists"):
        zoo.save(tmp_path / "copy")


def test_editing_the_table_of_models_leaves_the_store_alone(zoo):
    table = zoo.models
    table["seed"] = 9
    assert zoo.models["seed"].tolist() == [0, 0, 1, 1]


def test_views(zoo, tmp_path):
    assert zoo.sel(loss="ce").models.index.tolist() == ["ce0", "ce1"]
    assert zoo.sel(loss=["ce", "focal"]).sel(seed=1).models.index.tolist() == ["focal1", "ce1"]
    assert zoo.sel(loss="focal").splits == ["test"]
    view = zoo.sel(model=["ce1", "focal0"], split="test")
    np.testing.assert_array_equal(view.to_xarray("test")["logits"], [X + 3, X])
    view.save(tmp_path / "part")
    part = open_store(tmp_path / "part")
    assert (part.models.index.tolist(), part.splits) == (["ce1", "focal0"], ["test"])
    with refused(zoo, "view.*read-only"):
        view.add("new", X)


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ({"model": "focal_0"}, "Did you mean 'focal0'"),
        ({"split": "tets"}, "Did you mean 'test'"),
        ({"los": "ce"}, "Did you mean 'loss'"),
        ({"loss": "focl"}, "Did you mean 'focal'"),
        ({"seed": "1"}, r"Did you mean 1\?"),
        ({"model": "ce0", "split": "a-val"}, "No model has model='ce0' and split='a-val'"),
    ],
)
def test_a_wrong_selection_offers_the_nearest(zoo, selection, message):
    with pytest.raises(ValueError, match=message):
        zoo.sel(**selection)


def test_a_dataset_comes_back_the_same_through_netcdf(zoo, tmp_path):
    dataset = zoo.to_xarray("test")
    dataset.transpose().to_netcdf(tmp_path / "zoo.nc", engine="h5netcdf")
    again = as_store(xr.load_dataset(tmp_path / "zoo.nc", engine="h5netcdf"))
    xr.testing.assert_identical(again.to_xarray("test"), dataset)


def test_a_dataset_leaves_nothing_to_guess(store):
    store.add("a", [[0.25, 0.75]], kind="logits", labels=[0], label_base=0, classes=["1", "0"])
    again = LogitStore.from_xarray(store.to_xarray("test"))
    assert (logits_of(again, "a").tolist(), labels_of(again)) == ([[0.25, 0.75]], [0])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (X, "Expected a LogitStore"),
        (xr.Dataset({"scores": ("example", Y)}), "needs a variable logits"),
        (xr.DataArray(X, dims=["example", "class"]), "need the dimensions"),
    ],
)
def test_what_is_not_a_store_is_refused(given, message):
    with pytest.raises(ValueError, match=message):
        as_store(given)


def test_split_data(zoo):
    val = split_data(zoo, "a-val")
    assert (val.n_examples, val.n_classes, val.labels) == (2, 2, None)
    assert val.present.tolist() == [False, False, False, True]
    out = np.full((2, 3, 2), -1, dtype=np.float32)
    split_data(zoo.sel(loss="ce"), "test").read(np.array([1, 0]), 1, 3, out)
    np.testing.assert_array_equal(out[:, :2], [X[1:] + 3, X[1:] + 1])
    assert (out[:, 2] == -1).all()
    with pytest.raises(ValueError, match="Did you mean 'test'"):
        split_data(zoo, "Test")


@pytest.mark.parametrize(
    ("family", "numbers", "columns"),
    [
        (None, [0, 1, 0, 1, 2, 2], ["loss"]),
        ("seed", [0, 0, 1, 1, 2, 2], ["seed"]),
        (["loss", "seed"], [0, 1, 2, 3, 4, 4], ["loss", "seed"]),
        ([], [0] * 6, []),
    ],
)
def test_families(zoo, family, numbers, columns):
    zoo.add("bare", X)
    zoo.add("blank", X, meta={"loss": np.nan})
    ids, used = family_ids(zoo, family)
    assert (ids.tolist(), used) == (numbers, columns)


def test_a_wrong_family_column_offers_the_nearest(zoo):
    with pytest.raises(ValueError, match="Did you mean 'loss'"):
        family_ids(zoo, "los")


def test_printing(zoo):
    zoo.add("<b>bold</b>", X, split="<i>", meta={"<u>": "<s>"})
    assert "5 models, 3 splits, 2 classes" in repr(zoo)
    assert "focal1" in repr(zoo)
    assert "empty" in repr(LogitStore())
    page = zoo._repr_html_()
    assert "&lt;b&gt;bold" in page
    assert [tag for tag in ("<b>", "<i>", "<u>", "<s>") if tag in page] == []
