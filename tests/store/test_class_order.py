"""The order of named grades: setting it, changing it, and being told when it is in doubt."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn.linear_model import LogisticRegression

import ensemble_diag as ed
from ensemble_diag import LogitStore
from ensemble_diag.analysis.metric_names import warn_of_sorted_grades

GRADES = ["none", "mild", "moderate", "severe"]
SORTED = sorted(GRADES)
CODES = np.arange(40) % 4
NAMES = np.array(GRADES)[CODES]
ORDERED = pd.Categorical(NAMES, GRADES, ordered=True)
TABLE = pd.DataFrame(0.1 + 0.6 * np.eye(4)[CODES], columns=GRADES)[SORTED]


def assert_graded(store, classes=GRADES, names=NAMES):
    data = store.to_xarray("test")
    assert store.classes == classes
    assert store.examples("test")["label"].tolist() == list(names)
    np.testing.assert_array_equal(data["logits"][0].argmax("class"), data["labels"])


@pytest.fixture
def dataset():
    return LogitStore.from_arrays([TABLE], NAMES, train_counts=[1, 2, 3, 4]).to_xarray("test")


def test_labels_follow_a_reordering(dataset, tmp_path):
    assert dataset["labels"].values[:4].tolist() == [2, 0, 1, 3]
    dataset.sel({"class": GRADES}).to_netcdf(tmp_path / "moved.nc", engine="h5netcdf")
    moved = xr.load_dataset(tmp_path / "moved.nc", engine="h5netcdf")
    assert_graded(store := LogitStore.from_xarray(moved))
    assert store.train_counts.tolist() == [3, 1, 2, 4]
    assert_graded(LogitStore.from_xarray(moved[["logits", "labels"]]))
    renamed = store.to_xarray("test").assign_coords({"class": list("wxyz")})
    assert_graded(LogitStore.from_xarray(renamed), list("wxyz"), list("wxyz") * 10)


def test_labels_follow_a_subset(dataset):
    dataset = dataset.sel({"class": GRADES[:3]})
    with pytest.raises(ValueError, match="class that it does not have in 10 "):
        LogitStore.from_xarray(dataset)
    kept = dataset.sel(example=CODES < 3)
    assert_graded(LogitStore.from_xarray(kept), GRADES[:3], NAMES[CODES < 3])


def test_labels_that_were_moved_by_hand_are_not_moved_again(dataset):
    moved = dataset.sel({"class": GRADES}).assign(labels=("example", CODES))
    assert_graded(LogitStore.from_xarray(moved))


def test_renaming_real_names_shows_the_pairs_once(dataset):
    new = ["No DR", "Mild DR", "Moderate DR", "Severe DR"]
    with pytest.warns(UserWarning, match="'mild' as 'No DR', 'moderate' as 'Mild DR'") as caught:
        LogitStore.from_arrays([TABLE, TABLE], classes=new)
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.warns(UserWarning, match="'mild' as 'none'.*dataset.sel"):
        LogitStore.from_xarray(dataset, classes=GRADES)


@pytest.mark.parametrize("heading", ["{}", "p{}", "prob_{}", "LABEL_{}", "class {} score"])
def test_numbered_columns_are_named_in_silence(heading):
    table = TABLE[GRADES].set_axis([heading.format(at) for at in range(4)], axis=1)
    assert_graded(LogitStore.from_arrays([table], NAMES, classes=GRADES))


def test_ordered_categories_set_the_order(tmp_path):
    TABLE.to_csv(tmp_path / "a.csv", index=False)
    assert_graded(LogitStore.from_arrays([TABLE, TABLE], ORDERED))
    assert_graded(LogitStore.from_arrays([TABLE], pd.Series(ORDERED)))
    assert_graded(LogitStore.from_arrays([TABLE.assign(label=ORDERED)]))
    assert_graded(LogitStore.from_files(tmp_path / "a.csv", labels=pd.Series(ORDERED)))
    fitted = LogisticRegression().fit(TABLE, ORDERED)
    assert_graded(LogitStore.from_estimators(fitted, TABLE, ORDERED))
    assert_graded(LogitStore.from_estimators(fitted, TABLE, ORDERED, classes=SORTED), SORTED)
    assert_graded(LogitStore.from_arrays([TABLE], ORDERED, classes=SORTED), SORTED)
    assert_graded(LogitStore.from_arrays([TABLE], ORDERED.as_unordered()), SORTED)


def test_ordered_categories_that_cannot_be_followed():
    store = LogitStore.from_arrays([TABLE.to_numpy()])
    with pytest.warns(UserWarning, match="stay in the order 'mild'"):
        store.add("later", TABLE, labels=ORDERED)
    assert_graded(store, SORTED)
    with pytest.warns(UserWarning, match="stay in the order 'mild'"):
        assert_graded(LogitStore.from_arrays([TABLE], ORDERED, train_counts=[1, 2, 3, 4]), SORTED)
    with pytest.raises(ValueError, match="classes= names the columns"):
        LogitStore.from_arrays([TABLE.to_numpy()], ORDERED)


@pytest.mark.parametrize("classes", [SORTED, ["1", "10", "2"], ["g1", "g10", "g2"], ["high", "Low", "mid"]])
def test_grades_in_text_order_are_doubted(classes):
    with pytest.warns(UserWarning, match=f"order: {classes[0]!r}, {classes[1]!r}.*classes=.*from_xarray"):
        warn_of_sorted_grades(classes)


@pytest.mark.parametrize("call", [ed.evaluate, ed.leaderboard, ed.contributions, ed.select])
def test_an_analysis_doubts_sorted_grades_once(call):
    store = LogitStore.from_arrays([TABLE, (TABLE + 0.25) / 2], NAMES)
    with pytest.warns(UserWarning, match="alphabetical order") as caught:
        call(store, **{"metrics" if call is ed.evaluate else "metric": "quadratic_kappa"})
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "classes", ["none mild severe", "0 1 2", "-1 0 0.5", "g-1 g-2 g-3", "0_no 1_mild 2_bad", "ill well"]
)
def test_other_orders_are_trusted(classes):
    assert warn_of_sorted_grades(classes.split()) is None
