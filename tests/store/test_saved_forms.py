"""What holds of a saved store in either form, and what is particular to the single file."""

import pickle
import re
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from ensemble_diag.store import LogitStore, disk, open_store, split_data
from ensemble_diag.store.saving import is_store
from tests.store.helpers import X, Y

LOGITS = np.random.default_rng(0).normal(size=(3, 5000, 10)).astype(np.float32)
both_forms = pytest.mark.parametrize("form", ["zoo", "zoo.h5"])


@pytest.fixture
def rich():
    """A store with some of everything, and nothing in alphabetical order."""
    store = LogitStore()
    meta = {"seed": 1, "rate": 1.0, "tuned": True, "loss": "1"}
    store.add("z", X, labels=Y, split="val", classes=["y", "x"], example_ids=["c", "a", "b"], meta=meta)
    store.add("m", [[0.25, 0.75]], split="fog", example_ids=[2**40], meta={"seed": 2})
    store.add("a", X + 1, split="val")
    store.add("z", [[1.0, -2.0]], split="fog")
    store.train_counts = [9, 1]
    return store


@pytest.fixture
def single(tmp_path):
    LogitStore.from_arrays(LOGITS, models=["a", "b", "c"]).save(tmp_path / "zoo.h5")
    return tmp_path / "zoo.h5"


def assert_same(got, expected):
    assert (got.splits, got.classes) == (expected.splits, expected.classes)
    assert repr(got.models.to_dict()) == repr(expected.models.to_dict())  # as text, 1 is not 1.0 or True
    for split in expected.splits:
        xr.testing.assert_identical(got.to_xarray(split), expected.to_xarray(split))
        assert provenance(got, split) == provenance(expected, split)


def provenance(store, split):
    return [source and source.provenance for source in split_data(store, split).sources]


def test_everything_survives_a_trip_through_both_forms(rich, tmp_path):
    store = rich
    for name in ("one.h5", "new/folder", "newer/two.NC"):
        store.save(tmp_path / name)
        store = open_store(tmp_path / name)
        assert_same(store, rich)


@both_forms
def test_a_view_saves_only_itself(rich, tmp_path, form):
    rich.sel(split="fog").save(tmp_path / form)
    assert_same(open_store(tmp_path / form), rich.sel(split="fog", model=["z", "m"]))


@both_forms
def test_an_empty_store_can_be_saved(tmp_path, form):
    LogitStore().save(tmp_path / form)
    assert repr(open_store(tmp_path / form)).endswith("empty")


@both_forms
def test_any_name_stays_inside_the_store_and_comes_back(tmp_path, form):
    names = ["lab/net", "lab_net", "Lab_Net", "réseau", "模型", "../x", "../../../../x", "CON", "n" * 400]
    store = LogitStore()
    for n, name in enumerate(names):
        store.add(name, X + n, split="../模", classes=["chèvre", "n/a"], example_ids=["é", "", "模"])
    store.save(tmp_path / form)
    again = open_store(tmp_path / form)
    assert_same(again, store)
    assert [(type(name), name) for name in again.models.index] == [(str, name) for name in names]
    assert (again.splits, again.classes) == (["../模"], ["chèvre", "n/a"])
    assert [path.name for path in tmp_path.iterdir()] == [form]
    assert not [path for path in tmp_path.rglob("*") if path.name.split(".")[0].upper() == "CON"]


@both_forms
def test_saving_takes_memory_for_one_model(tmp_path, form):
    store = LogitStore.from_arrays([np.full((50_000, 10), 2.0, dtype=np.float32)] * 12)
    tracemalloc.start()
    try:
        store.save(tmp_path / form)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * 2_000_000


@both_forms
def test_the_format_pages_code_reads_a_store(rich, tmp_path, monkeypatch, form):
    page = (Path(__file__).parents[2] / "docs" / "store-format.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (code,) = [code for code in blocks if f'"{form}"' in code and "logits" in code]
    monkeypatch.chdir(tmp_path)
    rich.save(form)
    exec(code, found := {})
    assert sorted(found["logits"]) == [("fog", "m"), ("fog", "z"), ("val", "a"), ("val", "z")]
    np.testing.assert_array_equal(found["logits"]["val", "a"], X + 1)
    assert {split: labels.tolist() for split, labels in found["labels"].items()} == {"val": Y}


def test_each_group_opens_in_xarray(rich, tmp_path):
    rich.save(tmp_path / "zoo.nc")
    for number, split in enumerate(rich.splits):
        group = xr.load_dataset(tmp_path / "zoo.nc", group=f"split{number}", engine="h5netcdf")
        expected = rich.to_xarray(split)["logits"].reset_coords(drop=True)
        xr.testing.assert_equal(group["logits"], expected)
        again = LogitStore.from_xarray(group).to_xarray(split)["logits"]
        xr.testing.assert_equal(again, expected)


@pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")  # on importing netCDF4
@pytest.mark.parametrize("engine", ["h5netcdf", "netCDF4"])
def test_text_is_read_as_text_by_either_engine_of_xarray(tmp_path, engine):
    pytest.importorskip(engine)  # no extra has netCDF4, which would become xarray's default in all tests
    store = LogitStore.from_arrays({"é": LOGITS[0, :2, :2]}, [0, 1], classes=["猫", "d"], kind="logits")
    store.annotate("test", site=["Zürich", "b"])
    store.save(tmp_path / "zoo.h5")
    group = xr.load_dataset(tmp_path / "zoo.h5", group="split0", engine=engine.lower())
    found = [group[name].to_numpy().tolist() for name in ("model", "class", "site")]
    assert found == [["é"], ["猫", "d"], ["Zürich", "b"]]
    np.testing.assert_array_equal(group["logits"][0], LOGITS[0, :2, :2])
    with h5py.File(tmp_path / "zoo.h5") as file:
        assert file["split0/site"].attrs.get_id("_Encoding").get_type().get_class() == h5py.h5t.ARRAY


def test_a_split_pickles_small_and_reads_any_rows(single):
    packed = pickle.dumps(split_data(open_store(single), "test"))
    assert len(packed) < 2000
    for start, stop in [(0, 5000), (1023, 1025), (4999, 5000)]:
        out = np.empty((2, stop - start, 10), dtype=np.float32)
        pickle.loads(packed).read(np.array([2, 0]), start, stop, out)
        np.testing.assert_array_equal(out, LOGITS[[2, 0], start:stop])


def test_damage_is_met_only_by_those_who_read_that_model(single):
    single.write_bytes(single.read_bytes().replace(LOGITS[1, 2000].tobytes(), bytes(40)))
    store = open_store(single)
    np.testing.assert_array_equal(store.sel(model=["a", "c"]).to_xarray("test")["logits"], LOGITS[[0, 2]])
    with pytest.raises(ValueError, match=r"zoo\.h5 is damaged.*'b' on split 'test'.*row 1,024") as caught:
        store.to_xarray("test")
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize("length", [0, 100, 300_000, -1])
def test_a_half_copied_file_is_refused_when_opened(single, length):
    single.write_bytes(single.read_bytes()[:length])
    with pytest.raises(ValueError, match=r"zoo\.h5 is damaged"):
        open_store(single)


def test_a_replaced_file_is_never_mixed_with_the_old(single):
    unread, read = open_store(single), open_store(single)
    read.to_xarray("test")
    LogitStore.from_arrays(-LOGITS, models=["a", "b", "c"]).save(single.with_name("new.h5"))
    single.with_name("new.h5").replace(single)
    for store in (unread, read):
        with pytest.raises(ValueError, match="overwritten while it was in use"):
            store.to_xarray("test")


@pytest.mark.parametrize(
    ("n_examples", "n_classes", "message"),
    [
        (10**12, 10, "examples, past the limit"),
        (5, 10**9, "classes, past the limit"),
        (10**7, 10**5, "smaller than"),
    ],
)
def test_a_header_that_claims_too_much_is_refused(single, n_examples, n_classes, message):
    with h5py.File(single, "r+") as file:
        catalogue = disk.decode_record(file["catalogue"][()])
        catalogue["splits"][0]["n_examples"], catalogue["n_classes"] = n_examples, n_classes
        del file["catalogue"]
        file["catalogue"] = np.bytes_(disk.encode_record(catalogue))
    with pytest.raises(ValueError, match=message):
        open_store(single)


def test_a_newer_file_is_refused(single):
    with h5py.File(single, "r+") as file:
        file.attrs["version"] = 3
    with pytest.raises(ValueError, match=r"version 3.*Upgrade"):
        open_store(single)


def test_a_single_file_is_never_changed(single):
    before = single.read_bytes()
    attempts = {
        "already exists": lambda: LogitStore.from_arrays([X]).save(single),
        "read-only.*Add models to a folder": lambda: open_store(single, "a"),
        "read-only": lambda: open_store(single).add("d", LOGITS[0]),
    }
    for message, attempt in attempts.items():
        with pytest.raises(ValueError, match=message):
            attempt()
    assert (single.read_bytes(), list(single.parent.iterdir())) == (before, [single])


def test_a_store_is_told_from_a_users_own_files(single, tmp_path):
    with h5py.File(tmp_path / "own.h5", "w") as file:
        file["logits"], file.attrs["format"] = X, [1, 2]
    pd.DataFrame(X).to_csv(tmp_path / "own.csv")
    open_store(single).save(tmp_path / "folder")
    single.rename(tmp_path / "download")
    names = ["download", "folder", "own.h5", "own.csv", "absent.h5", "."]
    assert [name for name in names if is_store(tmp_path / name)] == ["download", "folder"]
    assert open_store(tmp_path / "download").splits == ["test"]
    with pytest.raises(ValueError, match=r"not a store.*from_files"):
        open_store(tmp_path / "own.h5")
