"""Axes, classes and tasks that are not what the store takes them for."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from sklearn.linear_model import LinearRegression

from ensemble_diag import LogitStore
from tests.real_rows import A_ALL, P_ALL, P_FIRST, assert_scores, probabilities
from tests.zoos import correlated

make, read = LogitStore.from_arrays, LogitStore.from_files
ORDERS = [(0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0)]


@pytest.mark.parametrize("order", ORDERS)
def test_any_order_of_axes(real, tmp_path, order):
    stack, axes = real.P.transpose(order), ",".join(np.take(["model", "example", "class"], order))
    np.save(tmp_path / "zoo.npy", stack)
    assert_scores(make(stack, real.Y, axes=axes), P_ALL)
    assert_scores(read(tmp_path / "zoo.npy", labels=real.Y, axes=axes), P_ALL)
    with pytest.raises((ValueError, UserWarning), match="axes="):
        make(stack)
    with pytest.raises(ValueError, match="axes="):
        read(tmp_path / "zoo.npy")


def test_logits_with_their_models_last_name_the_option(real):
    with pytest.warns(UserWarning, match="more models than examples.*axes="):
        make(real.Z.transpose(1, 2, 0))
    with pytest.raises(ValueError, match=r"200 labels.*axes="):
        make(real.Z.transpose(1, 2, 0), real.Y)


def test_one_model_with_a_row_for_each_class(real, store, tmp_path):
    with pytest.raises(ValueError, match="axes='class,example'"):
        store.add("a", real.Z[0].T, labels=real.Y)
    store.add("a", real.Z[0].T, labels=real.Y, axes="class,example")
    np.savetxt(tmp_path / "m.csv", real.P[0].T, delimiter=",")
    for found in (
        store,
        make({"a": real.Z[0].T}, real.Y, axes="class,example"),
        make(real.Z[0].T, real.Y, axes="class,example"),
        read(tmp_path / "m.csv", labels=real.Y, axes="class,example"),
    ):
        assert_scores(found, P_FIRST)


@pytest.mark.parametrize("n_models", [2, 5])
@pytest.mark.parametrize(("form", "kind"), [(logit, "auto"), (np.asarray, "auto"), (np.asarray, "probs")])
def test_a_column_for_each_model_is_not_taken_for_classes(real, form, kind, n_models):
    columns = form(real.A.T)[:, :n_models]
    for given in (columns, [columns]):
        with pytest.raises(ValueError, match="axes='example,model'"):
            make(given, real.animal, kind=kind)


def test_a_column_for_each_model(real, tmp_path):
    names = ["lgbm", "xgb", "cat", "mlp", "knn"]
    table = pd.DataFrame(logit(real.A.T), columns=names).assign(target=real.animal).rename_axis("id")
    table.to_csv(tmp_path / "oof.csv")
    np.save(tmp_path / "oof.npy", logit(real.A.T))
    with pytest.raises(ValueError, match="axes='example,model'"):
        read(tmp_path / "oof.csv")
    for store in (make(table, axes="example,model"), read(tmp_path / "oof.csv", axes="example,model")):
        assert store.models.index.tolist() == names
        assert_scores(store, A_ALL)
    assert_scores(make(logit(real.A.T), real.animal, axes="example,model"), A_ALL)
    assert_scores(read(tmp_path / "oof.npy", labels=real.animal, axes="example,model"), A_ALL)


def test_a_model_of_many_classes_may_be_tested_on_two(real):
    for first, second in [(0, 1), (3, 5), (8, 9)]:
        rows = np.isin(real.Y, [first, second])
        assert make(real.Z[:, rows], real.Y[rows]).to_xarray("test").sizes["class"] == 10


def test_classes_in_another_order(real):
    with pytest.warns(UserWarning, match="every model is below chance.*classes=.*label_base=1"):
        store = make(np.roll(real.Z, 1, -1), real.Y)
    assert np.mean(probabilities(store)[0].argmax(1) == real.Y) == 0.005
    assert_scores(make(np.roll(real.Z, 1, -1), real.Y, classes=np.roll(np.arange(10), 1)), P_ALL)


def test_two_swapped_classes_are_named(real):
    with pytest.warns(UserWarning, match="mixes up classes.*'8' for '9'"):
        make(real.Z[..., [*range(8), 9, 8]], real.Y)


def test_a_lone_column_for_the_other_class_draws_a_warning(real):
    with pytest.warns(UserWarning, match="below chance.*'prob_0'"):
        make([1 - real.A[0]], real.animal)


@pytest.mark.parametrize(("n_rows", "n_classes"), [(8, 2), (40, 2), (40, 3), (300, 10)])
def test_models_that_know_nothing_draw_no_warning(n_rows, n_classes):
    rng = np.random.default_rng(0)
    assert (
        len(make(rng.normal(0, 3, (300, n_rows, n_classes)), rng.integers(n_classes, size=n_rows)).models)
        == 300
    )


@pytest.mark.parametrize("mark", [-1, -100, np.nan, "-1"])
@pytest.mark.parametrize("n_classes", [2, 10])
def test_hidden_labels_mean_an_unlabelled_split(tmp_path, mark, n_classes):
    logits, _ = correlated(2, 50, n_classes)
    with pytest.raises(ValueError, match=r"split is unlabelled.*leave out labels=.*label_column=''"):
        make(logits, [mark] * 50)
    np.savez(tmp_path / "m.npz", logits=logits[0], labels=[mark] * 50)
    with pytest.raises(ValueError, match="split is unlabelled"):
        read(tmp_path / "m.npz")
    assert "labels" not in read(tmp_path / "m.npz", label_column="").to_xarray("test")


NOISE = np.random.default_rng(0).normal(size=(40, 3))


@pytest.mark.parametrize(
    ("scores", "labels", "task"),
    [
        (expit(NOISE), NOISE > 0, "Multi-label"),
        (expit(NOISE), None, "Multi-label"),
        (NOISE, (NOISE > 0).astype(int), "Multi-label"),
        (NOISE, [np.flatnonzero(row > 0).tolist() for row in NOISE], "Multi-label"),
        (NOISE, ["0 2"] * 40, "Multi-label"),
        (20 + NOISE[:, 0], 20 + NOISE[:, 1], "Regression"),
        (20 + NOISE[:, 0], np.arange(40), "Regression"),
        (NOISE, NOISE + 0.1, "Regression"),
    ],
)
def test_other_tasks_are_said_to_be_unsupported(scores, labels, task):
    with pytest.raises(ValueError, match=f"{task}.* not supported"):
        make([scores], labels)


def test_a_regressor_is_said_to_be_unsupported():
    with pytest.raises(ValueError, match="Regression is not supported"):
        LogitStore.from_estimators(LinearRegression().fit(NOISE, NOISE[:, 0]), NOISE)
