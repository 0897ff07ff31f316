import errno
import json
import os
import pickle
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray as xr

from ensemble_diag.store import LogitStore, open_store, split_data
from ensemble_diag.store.folder import FolderBackend
from tests.store.helpers import X, Y, labels_of, logits_of

LOGITS = np.random.default_rng(0).normal(size=(5000, 10)).astype(np.float32)


@pytest.fixture
def folder(tmp_path):
    LogitStore.from_arrays({"a": LOGITS, "b": -LOGITS}, np.arange(5000) % 10).save(tmp_path / "zoo")
    return tmp_path / "zoo"


def file_of(folder, pattern):
    (path,) = folder.rglob(pattern)
    return path


def read(data, start, stop):
    out = np.empty((1, stop - start, data.n_classes), dtype=np.float32)
    data.read(np.array([0]), start, stop, out)
    return out[0]


def test_any_rows_can_be_read_from_many_threads(folder):
    data = split_data(open_store(folder), "test")
    edges = [0, 1, 1023, 1024, 1025, 3000, 4096, 4999, 5000]
    spans = [(start, stop) for start in edges for stop in edges if start <= stop]
    with ThreadPoolExecutor(4) as pool:
        for (start, stop), rows in zip(spans, pool.map(lambda span: read(data, *span), spans), strict=True):
            np.testing.assert_array_equal(rows, LOGITS[start:stop])


def test_a_split_pickles_without_its_logits(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    packed = pickle.dumps(split_data(open_store("zoo"), "test"))
    monkeypatch.chdir(folder)
    assert len(packed) < LOGITS.nbytes / 5
    np.testing.assert_array_equal(read(pickle.loads(packed), 0, 5000), LOGITS)


def test_a_file_is_readable_without_this_package(folder):
    path = file_of(folder, "a-*.h5")
    dataset = xr.load_dataset(path, engine="h5netcdf")
    assert dataset["logits"].dims == ("example", "class")
    assert (dataset.attrs["model"], json.loads(dataset.attrs["provenance"])["kind"]) == ("a", "logits")
    np.testing.assert_array_equal(dataset["logits"], LOGITS)
    rows = dataset["crc32"].attrs["run_rows"]
    assert dataset["crc32"][1] == zlib.crc32(LOGITS[rows : 2 * rows].tobytes())


def zero_some_logits(path):
    with h5py.File(path) as file:
        offset = file["logits"].id.get_offset()
    with path.open("r+b") as file:
        file.seek(offset + 1024 * 40)
        file.write(bytes(1024 * 40))


@pytest.mark.parametrize(
    "spoil",
    [
        zero_some_logits,
        lambda path: path.write_bytes(path.read_bytes()[:100_000]),
        lambda path: path.write_bytes(b""),
        Path.unlink,
        lambda path: shutil.copy(file_of(path.parent, "b-*.h5"), path),
    ],
)
def test_damaged_logits_are_named_when_read_but_not_when_opened(folder, spoil):
    path = file_of(folder, "a-*.h5")
    spoil(path)
    store = open_store(folder, "a")
    np.testing.assert_array_equal(logits_of(store.sel(model="b"), "b"), -LOGITS)
    with pytest.raises(ValueError, match=f"{path.name} is damaged"):
        read(split_data(store, "test"), 1500, 1501)
    store.add("a", LOGITS, overwrite=True)
    np.testing.assert_array_equal(logits_of(store, "a"), LOGITS)


@pytest.mark.parametrize("pattern", ["labels.h5", "split.json", "a-*.json", "n_classes.json", "store.json"])
def test_other_damaged_files_are_named(folder, pattern):
    path = file_of(folder, pattern)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content[:-1])
    with pytest.raises(ValueError, match=f"{path.name} is damaged"):
        open_store(folder).to_xarray("test")


@pytest.mark.parametrize(
    "pattern",
    [
        *("labels.h5", "example_ids.h5", "a-*.h5", "split.json", "a-*.json"),
        *("n_classes.json", "class_names.json", "train_counts.json", "store.json"),
    ],
)
def test_a_missing_file_is_named(tmp_path, pattern):
    options = {"classes": ["x", "y"], "example_ids": [7, 8, 9], "train_counts": [5, 6]}
    LogitStore.from_arrays({"a": X, "b": X}, Y, **options).save(tmp_path)
    path = file_of(tmp_path, pattern)
    path.unlink()
    with pytest.raises(ValueError, match=f"{path.name} is damaged.*it is missing"):
        open_store(tmp_path).to_xarray("test")


@pytest.mark.parametrize(
    ("source", "target"), [("val-*/labels.h5", "test-*/labels.h5"), ("b-*.json", "a-*.json")]
)
def test_a_sound_file_in_the_wrong_place_is_named(folder, source, target):
    open_store(folder, "a").add("a", LOGITS, labels=np.arange(5000) % 7, split="val")
    path = Path(shutil.copy(file_of(folder, source), file_of(folder, target)))
    with pytest.raises(ValueError, match=f"{path.name} is damaged"):
        open_store(folder).to_xarray("test")


def test_what_file_managers_leave_is_ignored(folder):
    path = file_of(folder, "a-*.h5")
    for stray in (f"._{path.name}", f"{path.stem} (conflicted copy).h5", "../../Thumbs.db"):
        (path.parent / stray).write_bytes(b"stray")
    (folder / "receipts" / ".DS_Store").touch()
    assert open_store(folder).to_xarray("test")["model"].to_numpy().tolist() == ["a", "b"]


def test_a_changed_label_is_noticed(folder):
    with h5py.File(file_of(folder, "labels.h5"), "r+") as file:
        file["labels"][0] = (file["labels"][0] + 1) % 10
    with pytest.raises(ValueError, match=r"labels\.h5 is damaged.*checksum"):
        open_store(folder).to_xarray("test")


def test_old_and_new_logits_are_never_mixed(folder):
    reader = open_store(folder)
    data = split_data(reader, "test")
    read(data, 0, 10)
    open_store(folder, "a").add("a", 2 * LOGITS, overwrite=True)
    with pytest.raises(ValueError, match="overwritten while it was in use"):
        read(data, 10, 20)
    np.testing.assert_array_equal(logits_of(reader, "a"), 2 * LOGITS)


def test_changes_last(folder):
    store = open_store(folder, "a")
    store.add("0", LOGITS)
    store.add("a", LOGITS[:5], split="fog", meta={"seed": 3})
    store.train_counts = range(10)
    again = open_store(folder)
    assert (again.models.index.tolist(), again.splits) == (["a", "b", "0"], ["test", "fog"])
    assert (again.models.loc["a", "seed"], again.train_counts.tolist()) == (3, list(range(10)))
    store.train_counts = None
    assert open_store(folder).train_counts is None


def race(monkeypatch, rival):
    """Let a rival write after the next writer has checked its input, and before it publishes."""
    settle = FolderBackend.settle

    def late_settle(*arguments):
        monkeypatch.undo()
        rival()
        return settle(*arguments)

    monkeypatch.setattr(FolderBackend, "settle", late_settle)


@pytest.mark.parametrize(
    ("name", "labels", "message"), [("b", [1, 0, 0], "labels.*differ"), ("a", Y, "already has the model 'a'")]
)
def test_the_loser_of_a_race_is_told(tmp_path, monkeypatch, name, labels, message):
    race(monkeypatch, lambda: open_store(tmp_path, "a").add("a", X, labels=Y, meta={"seed": 1}))
    with pytest.raises(ValueError, match=message):
        open_store(tmp_path, "a").add(name, -X, labels=labels, meta={"seed": 2})
    store = open_store(tmp_path)
    assert (store.models["seed"].to_dict(), labels_of(store)) == ({"a": 1}, Y)
    np.testing.assert_array_equal(logits_of(store, "a"), X)


def test_the_loser_of_a_race_takes_the_winners_order(tmp_path, monkeypatch):
    race(
        monkeypatch, lambda: open_store(tmp_path, "a").add("a", X, classes=["x", "y"], example_ids=[1, 2, 3])
    )
    open_store(tmp_path, "a").add("b", X[::-1, ::-1], classes=["y", "x"], example_ids=[3, 2, 1])
    np.testing.assert_array_equal(logits_of(open_store(tmp_path), "b"), X)


def failing(code):
    def fail(*arguments):
        raise OSError(code, os.strerror(code))

    return fail


def test_a_full_disk_leaves_the_folder_as_it_was(folder, monkeypatch):
    before = set(folder.parent.rglob("*"))
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    with pytest.raises(OSError, match="No space"):
        open_store(folder, "a").add("c", LOGITS, split="val")
    with pytest.raises(OSError, match="No space"):
        open_store(folder).save(folder.parent / "copy")
    assert set(folder.parent.rglob("*")) == before


def test_a_file_system_without_hard_links_serves_one_writer(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "hardlink_to", failing(errno.EPERM))
    open_store(tmp_path, "a").add("a", X, labels=Y)
    np.testing.assert_array_equal(logits_of(open_store(tmp_path), "a"), X)


def test_what_cannot_be_opened_or_written(folder):
    attempts = {
        'no store at.*mode="a"': lambda: open_store(folder / "missing"),
        "not a store": lambda: open_store(folder.parent, "a"),
        "file is in the way": lambda: open_store(folder / "store.json", "a"),
        "no mode 'w'": lambda: open_store(folder, "w"),
        'read-only.*mode="a"': lambda: open_store(folder).add("c", LOGITS),
    }
    for message, attempt in attempts.items():
        with pytest.raises(ValueError, match=message):
            attempt()


def test_a_newer_format_is_refused(folder):
    (folder / "store.json").write_text('{"format": "ensemble-diag store", "version": 3}')
    with pytest.raises(ValueError, match=r"version 3.*Upgrade"):
        open_store(folder)
