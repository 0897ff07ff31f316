"""Network drives, buckets and other machines, each faked by what it refuses or reports."""

import errno
import os
import pickle
import stat
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from ensemble_diag.store import LogitStore, hdf5, open_store, split_data
from ensemble_diag.store.access import filled_store
from ensemble_diag.store.saving import examine
from tests.store.helpers import X, Y, no_folder_renames, refusing

OPTIONS = {"labels": Y, "classes": ["x", "y"], "example_ids": [7, 8, 9]}


def fill(store):
    store.add("a", X, **OPTIONS)
    store.add("b", -X, **OPTIONS)
    store.train_counts = [3, 4]


def filled():
    fill(store := LogitStore())
    return store


WRITERS = {
    "add": lambda path: fill(open_store(path, "a")),
    "import": lambda path: filled_store(path, fill),
    "save": lambda path: filled().save(path),
}


def tree(folder):
    return sorted(path.relative_to(folder) for path in folder.rglob("*"))


def no_hard_links(monkeypatch):
    monkeypatch.setattr(errno, "ENOTSUP", 45)  # as on macOS
    monkeypatch.setattr(Path, "hardlink_to", refusing(Path.hardlink_to, 45, lambda *_: True))


def no_folder_syncs(monkeypatch):
    monkeypatch.setattr(
        os, "fsync", refusing(os.fsync, errno.EINVAL, lambda file: stat.S_ISDIR(os.fstat(file).st_mode))
    )


@pytest.mark.parametrize("lack", [no_hard_links, no_folder_syncs, no_folder_renames])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_lesser_file_system_gets_the_same_store(tmp_path, monkeypatch, writer, lack):
    fill(open_store(tmp_path / "plain" / "zoo", "a"))
    lack(monkeypatch)
    WRITERS[writer](tmp_path / "lesser" / "zoo")
    assert tree(tmp_path / "lesser") == tree(tmp_path / "plain")
    assert examine(tmp_path / "lesser" / "zoo").n_sound == 2
    open_store(tmp_path / "lesser" / "zoo").save(tmp_path / "zoo.h5")
    assert open_store(tmp_path / "zoo.h5").to_xarray("test").equals(filled().to_xarray("test"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["lesser", "plain", "zoo.h5"]


@pytest.mark.parametrize("writer", ["import", "save"])
def test_an_empty_folder_is_filled_and_not_replaced(tmp_path, monkeypatch, writer):
    monkeypatch.chdir(tmp_path)
    WRITERS[writer](".")
    assert Path("store.json").exists()
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize("place", ["", "new/zoo"])
@pytest.mark.parametrize("writer", ["import", "save"])
def test_a_failure_while_files_are_moved_leaves_nothing(tmp_path, monkeypatch, writer, place):
    def is_last_model(target, _):
        return target.name.startswith("b-") and target.suffix == ".h5" and ".tmp" not in str(target)

    no_folder_renames(monkeypatch)
    monkeypatch.setattr(Path, "hardlink_to", refusing(Path.hardlink_to, errno.ENOSPC, is_last_model))
    with pytest.raises(OSError, match="No space") as caught:
        WRITERS[writer](tmp_path / place)
    assert (caught.value.filename, tree(tmp_path)) == (str(tmp_path / place), [])


def test_a_copy_that_is_moved_file_by_file_opens_only_when_whole(tmp_path, monkeypatch):
    link, had_format = Path.hardlink_to, []

    def watch(target, source):
        had_format.append((tmp_path / "store.json").exists())
        link(target, source)

    monkeypatch.setattr(Path, "hardlink_to", watch)
    filled().save(tmp_path)
    assert set(had_format) == {False}


@pytest.mark.parametrize(
    ("writer", "name"), [("add", "zoo"), ("import", "new/zoo"), ("save", "new/zoo"), ("save", "new/zoo.h5")]
)
def test_a_failed_write_names_the_users_path(tmp_path, monkeypatch, writer, name):
    open_store(tmp_path / "zoo", "a")
    before = tree(tmp_path)
    monkeypatch.setattr(os, "fsync", refusing(os.fsync, errno.EDQUOT, lambda _: True))
    with pytest.raises(OSError, match="quota") as caught:
        WRITERS[writer](tmp_path / name)
    assert (caught.value.filename, tree(tmp_path)) == (str(tmp_path / name), before)


@pytest.mark.parametrize("name", ["zoo", "zoo.h5"])
def test_another_machine_reads_the_same_file_and_notices_a_new_one(tmp_path, monkeypatch, name):
    filled().save(tmp_path / name)
    sent = pickle.loads(pickle.dumps(split_data(open_store(tmp_path / name), "test").sources[0]))

    def stat_there(file):
        real = os.stat(file)  # noqa: PTH116
        seconds = real.st_mtime_ns // 10**9 * 10**9
        return SimpleNamespace(st_dev=real.st_dev, st_ino=1, st_size=real.st_size, st_mtime_ns=seconds)

    monkeypatch.setattr(hdf5, "machine_id", lambda: "another")
    monkeypatch.setattr(hdf5, "os", SimpleNamespace(stat=stat_there))
    sent.read_into(0, 3, out := np.empty((3, 2), np.float32))
    np.testing.assert_array_equal(out, X)
    os.utime(sent.path, (0, Path(sent.path).stat().st_mtime + 5))
    with pytest.raises(ValueError, match="overwritten while it was in use"):
        sent.read_into(0, 3, out)
