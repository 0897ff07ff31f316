"""A file for each fold: joined out of fold, and averaged on the test set."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ensemble_diag as ed
from ensemble_diag.store.folder import FolderBackend
from tests.readers.helpers import CLASSES, IDS, P, Y, Z, assert_clean, frame, ids, read
from tests.real_rows import assert_scores, probabilities

PATTERN = "{model}_fold{fold}"
FOLDS = [np.arange(fold, 12, 3) for fold in range(3)]


def save_folds(model="lgbm", change=lambda table, fold: table):
    for fold, rows in enumerate(FOLDS):
        change(frame().iloc[rows], fold).to_csv(f"{model}_fold{fold}.csv", index=False)


@pytest.fixture
def stratified(real):
    by_class = [np.flatnonzero(real.animal == label)[:60].reshape(3, 20) for label in (0, 1)]
    for fold, rows in enumerate(np.hstack(by_class)):
        pd.DataFrame({"prob": real.A[0, rows], "label": real.animal[rows]}).to_csv(
            f"lgbm_fold{fold}.csv", index=False
        )


@pytest.mark.parametrize("pattern", [None, PATTERN, "lgbm_fold{fold}"])
def test_fold_files_are_one_model(stratified, pattern):
    store = read("lgbm_*.csv", pattern=pattern, join="fold")
    assert (store.models.index.tolist(), store.models.shape[1]) == (["lgbm"], 0)
    assert_scores(store, (0.991667, 0.017257, 0.047444))


@pytest.mark.parametrize("pattern", [None, "lgbm_fold{fold}"])
def test_fold_files_are_not_taken_for_models_in_silence(stratified, pattern):
    with pytest.warns(UserWarning, match="join='fold'.*models="):
        read("lgbm_*.csv", pattern=pattern)
    assert len(read("lgbm_*.csv", pattern=pattern, models=list("abc")).models) == 3


@pytest.mark.parametrize("pattern", [None, PATTERN])
def test_an_error_about_fold_files_names_the_option(pattern):
    save_folds()
    with pytest.raises(ValueError, match="join='fold'"):
        read("*.csv", pattern=pattern)


def test_models_with_other_folds_are_lined_up_by_id():
    save_folds(change=lambda table, fold: table.iloc[:, ::-1] if fold == 1 else table)
    frame()[:5].to_csv("mlp_fold0.csv", index=False)
    frame()[5:].to_csv("mlp_fold1.csv", index=False)
    with pytest.warns(UserWarning, match="joined from different folds"):
        store = read("*.csv", pattern=PATTERN, join="fold")
    order = np.concatenate(FOLDS)
    assert (store.classes, ids(store)) == (CLASSES, np.take(IDS, order).tolist())
    np.testing.assert_allclose(probabilities(store), [P[order]] * 2, atol=1e-6)


def test_one_file_of_labels_serves_all_the_folds():
    save_folds(change=lambda table, fold: table.drop(columns="label"))
    frame()[["id", "label"]].to_csv("train.csv", index=False)
    store = read("lgbm*.csv", join="fold", labels="train.csv")
    assert store.to_xarray("test")["labels"].values.tolist() == Y[np.concatenate(FOLDS)].tolist()


def test_folds_in_folders_keep_the_other_fields_as_meta():
    for seed in (1, 2):
        for fold in range(12):
            Path(f"net-s{seed}/cv{fold}").mkdir(parents=True)
            np.savez(f"net-s{seed}/cv{fold}/out.npz", logits=Z[[fold]], labels=Y[[fold]])
    store = read("*/*/out.npz", pattern="net-s{seed}/cv{k}/out", join="k")
    assert store.models["seed"].to_dict() == {"net-s1/out": 1, "net-s2/out": 2}
    assert_clean(store, n_models=2)


def test_labels_in_the_order_of_the_training_set_are_noticed(real):
    for fold in range(4):
        np.save(f"net_fold{fold}.npy", real.Z[0, fold::4])
    with pytest.warns(UserWarning, match="no joined model beats chance"):
        read("*.npy", join="fold", labels=real.Y)


def test_fold_models_on_the_test_set_are_averaged_as_probabilities():
    logits = np.random.default_rng(1).normal(0, 3, (3, 12, 3))
    for fold, values in enumerate(logits):
        table = pd.DataFrame(values, pd.Index(IDS, name="id"), CLASSES)
        (table.iloc[::-1, ::-1] if fold else table).to_csv(f"net_fold{fold}.csv")
    expected = (np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)).mean(0)
    np.testing.assert_allclose(probabilities(read("*.csv", average="fold")), [expected], atol=1e-6)
    assert len(read("*.csv").models) == 3  # their ids show that they are of the same examples
    with pytest.raises(ValueError, match="use average= in place of join="):
        read("*.csv", join="fold")


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda table, fold: table, {"join": None, "average": "fold"}, "use join= in its place"),
        (lambda table, fold: table, {"average": "fold"}, "join=.*average="),
        (lambda table, fold: table, {"pattern": "{model}"}, "pattern '{model}' lacks"),
        (lambda table, fold: table, {"join": "part"}, "no numbered part"),
        (lambda table, fold: table.drop(columns="label") if fold else table, {}, "4 rows and 0 labels"),
        (
            lambda table, fold: table.rename(columns={"dog": f"dog{fold}"}),
            {},
            "Give every fold the same columns",
        ),
        (
            lambda table, fold: table.assign(id=[f"{fold}a", f"{fold}b", f"{fold}c", "x"]),
            {},
            "repeat the ids 'x'",
        ),
        (
            lambda table, fold: table.assign(**dict(zip(CLASSES, Z[:4].T, strict=True))) if fold else table,
            {},
            "fold0.csv holds probabilities",
        ),
    ],
)
def test_folds_that_do_not_fit_together_are_refused(change, options, message):
    save_folds(change=change)
    with pytest.raises(ValueError, match=message):
        read("*.csv", **{"join": "fold"} | options)


def test_a_missing_fold_is_named():
    save_folds("a"), save_folds("b")
    Path("b_fold1.csv").unlink()
    with pytest.raises(ValueError, match="'b' has no file for fold '1'"):
        read("*.csv", join="fold")


def test_an_interrupted_import_can_be_run_again(monkeypatch):
    for name in "abc":
        np.save(f"{name}.npy", Z)
    publish = FolderBackend.publish

    def interrupted(self, split, model, *rest):
        if model == "b":
            raise KeyboardInterrupt
        return publish(self, split, model, *rest)

    def add():
        ed.open_store("zoo", "a").add_files("*.npy", split="test", labels=Y, train_counts=[3, 2, 1])

    with monkeypatch.context() as patch:
        patch.setattr(FolderBackend, "publish", interrupted)
        with pytest.raises(KeyboardInterrupt):
            add()
    assert ed.open_store("zoo").models.index.tolist() == ["a"]
    add()
    assert_clean(ed.open_store("zoo"), n_models=3)
    assert ed.open_store("zoo").train_counts.tolist() == [3, 2, 1]
    np.save("b.npy", Z + 1)
    with pytest.raises(ValueError, match="already has the model 'b'"):
        add()
