import numpy as np
import pytest

from ensemble_diag.store import LogitStore, open_store
from tests.store.helpers import X, Y, labels_of, logits_of, nll, refused


@pytest.fixture
def runs(tmp_path):
    folder = tmp_path / "runs"
    folder.mkdir()
    for seed in (10, 2):
        np.save(folder / f"focal-loss-seed{seed}.npy", X * seed)
    np.save(folder / "labels.npy", Y)
    return folder


@pytest.mark.parametrize("pattern", ["{loss}-seed{seed}", "{loss}-seed{seed}.npy"])
def test_a_glob_and_a_pattern(store, runs, pattern):
    store.add_files(runs / "*.npy", split="test", labels=runs / "labels.npy", pattern=pattern)
    assert store.models.index.tolist() == ["focal-loss-seed2", "focal-loss-seed10"]
    assert store.models.to_dict("list") == {"loss": ["focal-loss"] * 2, "seed": [2, 10]}
    assert labels_of(store) == Y
    np.testing.assert_array_equal(logits_of(store, "focal-loss-seed10"), X * 10)


def test_a_pattern_can_name_the_model(store, tmp_path):
    for prefix in ("oof", "sub"):
        np.save(tmp_path / f"{prefix}_lgbm.npy", X)
    store.add_files(tmp_path / "oof_*", split="val", pattern="oof_{model}", meta={"depth": [6]})
    store.add_files(tmp_path / "sub_*", split="test", pattern="*_{model}")
    assert store.models.to_dict("index") == {"lgbm": {"depth": 6}}
    assert store.splits == ["val", "test"]


def test_files_of_one_name_are_told_apart_by_their_folders(tmp_path):
    for model in ("a", "b"):
        (tmp_path / model).mkdir()
        np.save(tmp_path / model / "scores.npy", X)
    for pattern in (None, "{model}/scores"):
        store = LogitStore.from_files(tmp_path / "*/scores.npy", pattern=pattern)
        assert store.models.index.tolist() == ["a", "b"]
    np.save(tmp_path / "a/other.npy", X)
    with pytest.raises(ValueError, match=r"'\{model\}/scores'"):
        LogitStore.from_files(tmp_path / "*/*.npy")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: np.save(path, X * np.nan), "NaN"),
        (lambda path: np.save(path, X[:2]), "2 rows"),
        (lambda path: np.save(path, X.astype(object)), "Python objects"),
        (lambda path: path.write_bytes(path.read_bytes()[:-8]), "complete"),
        (lambda path: path.write_bytes(b""), "cannot be read"),
    ],
)
def test_one_bad_file_is_named_and_none_is_added(store, runs, spoil, message):
    spoil(runs / "focal-loss-seed10.npy")
    with refused(store, rf"seed10\.npy.*{message}"):
        store.add_files(runs / "focal*", split="test", labels=Y)


@pytest.mark.parametrize(
    ("paths", "options", "message"),
    [
        ("missing*.npy", {}, "No file matches"),
        (".", {}, "is a folder"),
        ("notes.txt", {}, "hold no scores"),
        ("notes.docx", {}, "not in a format that can be read"),
        ("*.npy", {}, "pass the file as labels="),
        ("focal*", {"pattern": "{loss}_run{seed}"}, "does not match 'focal-loss-seed2'"),
        ("focal*", {"pattern": "{}-seed{seed}"}, "plain name"),
        ("focal*", {"pattern": "{size}-seed{seed}"}, "results use"),
        ("focal*", {"labels": "missing.npy"}, "No file matches 'missing.npy'"),
        ("focal*", {"train_counts": [1, 2, 3]}, "train_counts"),
    ],
)
def test_bad_paths_and_options_are_refused(store, runs, paths, options, message):
    (runs / "notes.txt").write_text("1 2")
    (runs / "notes.docx").write_text("1 2")
    with refused(store, message):
        store.add_files(runs / paths, split="test", **options)


def test_real_logits_through_files_and_a_folder(data, tmp_path):
    store = open_store(tmp_path / "zoo", "a")
    for split in ("test", "cifar10.1"):
        folder = data / "cifar10-resnet18" / split
        store.add_files(folder / "*.npy", split=split, labels=folder / "labels.npy")
    store = open_store(tmp_path / "zoo")
    assert nll(store, "resnet18-seed0") == pytest.approx(0.261217, abs=1e-5)
    assert nll(store, "resnet18-seed4", "cifar10.1") == pytest.approx(0.568550, abs=1e-5)
