"""A new store appears only once it has been filled."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest

import ensemble_diag as ed
from ensemble_diag.cli import main
from ensemble_diag.store import disk
from ensemble_diag.store.access import filled_store

LOGITS = np.array([[2.0, -1.0], [0.5, 3.0]])


@pytest.mark.parametrize("store", ["new/zoo", "empty"])
def test_an_import_that_fails_leaves_no_store(tmp_path, capsys, store):
    (tmp_path / "empty").mkdir()
    np.save(tmp_path / "bad.npy", LOGITS * np.nan)
    with pytest.raises(SystemExit, match="1"):
        main(["import", str(tmp_path / store), str(tmp_path / "bad.npy")])
    assert "hold NaN" in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["bad.npy", "empty"]


@pytest.mark.parametrize("empty_folder", [False, True])
def test_a_store_that_another_job_creates_meanwhile_is_joined(tmp_path, empty_folder):
    path = tmp_path / "new" / "zoo"
    if empty_folder:
        path.mkdir(parents=True)

    def fill(store):
        if not (path / "store.json").exists():
            filled_store(path, lambda other: other.add("theirs", LOGITS))
        store.add("ours", LOGITS)

    filled_store(path, fill)
    assert ed.open_store(path).models.index.tolist() == ["theirs", "ours"]
    assert [entry.name for entry in tmp_path.iterdir()] == ["new"]


KILLED = """
import os, sys
from ensemble_diag.store.access import filled_store
filled_store(sys.argv[1], lambda store: (store.add("a", [[2.0, -1.0]]), os._exit(9)))
"""


def test_a_rerun_clears_the_draft_of_a_killed_import(tmp_path):
    path = tmp_path / "new" / "zoo"
    assert subprocess.run([sys.executable, "-c", KILLED, path], check=False).returncode == 9
    assert len(list(tmp_path.glob(".*"))) == 1
    path.mkdir(parents=True)
    filled_store(path, lambda store: store.add("a", LOGITS))
    assert not list(tmp_path.rglob(".*"))


def test_a_draft_from_another_machine_is_cleared_only_after_a_week(tmp_path, monkeypatch):
    ed.open_store(tmp_path, "a")
    living, users = disk.temporary_name(tmp_path), tmp_path / ".notes.tmp"
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(disk, "machine_id", lambda: "0" * 12)
        elsewhere.setattr(os, "getpid", lambda: 99_999_999)
        recent, old = disk.temporary_name(tmp_path), disk.temporary_name(tmp_path)
    for file, days in {living: 30, users: 30, recent: 6, old: 8}.items():
        file.touch()
        os.utime(file, (0, time.time() - days * 24 * 3600))
    filled_store(tmp_path, lambda store: store.add("a", LOGITS))
    assert set(tmp_path.glob(".*")) == {living, users, recent}
