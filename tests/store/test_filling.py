"""A new store appears only once it has been filled."""

import numpy as np
import pytest

import ensemble_diag as ed
from ensemble_diag.cli import main
from ensemble_diag.store.filling import filled_store

LOGITS = np.array([[2.0, -1.0], [0.5, 3.0]])


def test_an_import_that_fails_leaves_no_store(tmp_path, capsys):
    np.save(tmp_path / "bad.npy", LOGITS * np.nan)
    with pytest.raises(SystemExit, match="1"):
        main(["import", str(tmp_path / "new" / "zoo"), str(tmp_path / "bad.npy")])
    assert "hold NaN" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["bad.npy"]


def test_a_store_that_another_job_creates_meanwhile_is_joined(tmp_path):
    path = tmp_path / "new" / "zoo"

    def fill(store):
        if not path.exists():
            filled_store(path, lambda other: other.add("theirs", LOGITS))
        store.add("ours", LOGITS)

    filled_store(path, fill)
    assert ed.open_store(path).models.index.tolist() == ["theirs", "ours"]
    assert [entry.name for entry in tmp_path.iterdir()] == ["new"]
