"""Stores as each format version wrote them. They are never regenerated: a new version adds a folder."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from ensemble_diag.store import open_store, split_data
from ensemble_diag.store.hdf5 import VERSION
from ensemble_diag.store.saving import examine

GOLDEN = Path(__file__).parents[1] / "golden"


def contents(store):
    splits = {}
    for split in store.splits:
        data, logits = split_data(store, split), store.to_xarray(split)["logits"]
        splits[split] = {
            "labels": None if data.labels is None else data.labels.tolist(),
            "example_ids": data.example_ids.tolist(),
            "logits": dict(zip(logits["model"].to_numpy(), logits.to_numpy().tolist(), strict=True)),
        }
        if data.columns:
            splits[split]["columns"] = {
                name: [values.dtype.kind, values.astype(str).tolist()]
                for name, values in data.columns.items()
            }
    return {
        "classes": store.classes,
        "train_counts": store.train_counts.tolist(),
        "models": store.models.to_dict("index"),
        "splits": splits,
    }


@pytest.mark.parametrize("version", range(1, VERSION + 1))
@pytest.mark.parametrize("form", ["zoo", "zoo.h5"])
def test_an_old_store_gives_the_same_numbers(version, form):
    folder = GOLDEN / f"format-{version}"
    expected = json.loads((folder / "expected.json").read_bytes())
    store = open_store(folder / form)
    assert contents(store) == expected
    assert (store.splits, store.models.index.tolist()) == (list(expected["splits"]), list(expected["models"]))
    assert examine(folder / form).damage == []


def stated_version(path):
    if path.is_dir():
        return json.loads((path / "store.json").read_bytes())["version"]
    with h5py.File(path) as file:
        return file.attrs["version"]


@pytest.mark.parametrize("source", ["zoo", "zoo.h5"])
@pytest.mark.parametrize("target", ["copy", "copy.h5"])
def test_a_copy_of_a_format_1_store_has_the_current_format(tmp_path, source, target):
    old = open_store(GOLDEN / "format-1" / source)
    old.save(tmp_path / target)
    assert stated_version(tmp_path / target) == VERSION
    assert contents(open_store(tmp_path / target)) == contents(old)


def test_a_new_folder_has_the_current_format(tmp_path):
    open_store(tmp_path, mode="a")
    assert stated_version(tmp_path) == VERSION


@pytest.mark.parametrize(("form", "mode"), [("zoo", "r"), ("zoo", "a"), ("zoo.h5", "r")])
def test_reading_a_format_1_store_writes_nothing(tmp_path, form, mode):
    folder = shutil.copytree(GOLDEN / "format-1", tmp_path / "old")

    def modified():
        return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}

    before = modified()
    assert contents(open_store(folder / form, mode)) == json.loads((folder / "expected.json").read_bytes())
    assert modified() == before


def test_a_format_1_folder_takes_new_models_and_columns(tmp_path):
    folder = shutil.copytree(GOLDEN / "format-1" / "zoo", tmp_path / "zoo")
    store = open_store(folder, mode="a")
    before = contents(store)
    logits = store.to_xarray("val")["logits"].to_numpy()[0]
    store.add("new", logits, split="val", kind="logits")
    store.annotate("val", age=np.arange(len(logits)))
    after = contents(open_store(folder))["splits"]
    assert after["val"]["logits"].pop("new") == logits.tolist()
    assert after["val"].pop("columns") == {"age": ["i", [str(row) for row in range(len(logits))]]}
    assert after == before["splits"]
    assert stated_version(folder) == VERSION
    assert examine(folder).damage == []
