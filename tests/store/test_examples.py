"""Columns that describe examples, and views of some rows."""

import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from ensemble_diag.store import LogitStore, accuracies, disk, open_store, split_data
from ensemble_diag.store.saving import examine
from tests.store.helpers import logits_of, refused

IDS, LABELS = ["007", "7", "c", "d"], [0, 1, 1, 0]
LOGITS = np.array([[2.0, -1], [-1, 3], [4, -2], [5, 0]])
KINDS = {
    "text": ["007", None, "é", "NA"],
    "count": [3, 1, 2**60, 0],
    "size": [0.5, np.nan, 2, 3],
    "flag": [True, False, True, True],
    "day": pd.to_datetime(["2020-01-02", None, "1960-05-06", "2020-01-02"]),
}


def filled(store, ids=IDS):
    store.add("a", LOGITS, labels=LABELS, example_ids=ids, classes=["no", "yes"])
    return store


@pytest.fixture(params=["memory", "folder"])
def small(request, tmp_path):
    return filled(LogitStore() if request.param == "memory" else open_store(tmp_path / "zoo", mode="a"))


def column(store, name, split="test"):
    return store.examples(split)[name].tolist()


def version(folder):
    return json.loads((folder / "store.json").read_bytes())["version"]


def test_columns_are_added_replaced_and_dropped(small):
    small.annotate("test", groups=list("ppqq"), site=list("wxyz"))
    small.annotate("test", sample_weight=[1, 0, 2, 1], site=pd.Categorical([1, 1, 2, 2]))
    assert small.examples("test").to_dict("list") == {
        "label": ["no", "yes", "yes", "no"],
        "groups": list("ppqq"),
        "site": [1, 1, 2, 2],
        "sample_weight": [1, 0, 2, 1],
    }
    assert accuracies(split_data(small, "test"), np.array([0])) == [0.5]
    assert "groups (2), site, sample_weight" in repr(small)
    small.drop_columns("test", "sample_weight")
    assert accuracies(split_data(small, "test"), np.array([0])) == [0.75]


@pytest.mark.parametrize("form", [dict, pd.Series])
def test_values_go_by_id_and_may_cover_other_examples(small, form):
    small.annotate("test", age=form({"d": 4, "7": 2, "other": 9, "c": 3, "007": 1}))
    assert column(small, "age") == [1, 2, 3, 4]


def test_an_index_that_could_mean_two_things_is_refused():
    by_position, shuffled = filled(LogitStore(), None), filled(LogitStore(), [2, 0, 3, 1])
    values = pd.Series([10, 11, 12, 13])
    by_position.annotate("test", age=values)
    shuffled.annotate("test", age=values.rename_axis("id"))
    assert (column(by_position, "age"), column(shuffled, "age")) == ([10, 11, 12, 13], [12, 10, 13, 11])
    with refused(by_position, "no ids to match"):
        by_position.annotate("test", age=values[::-1])
    with refused(shuffled, "default index"):
        shuffled.annotate("test", age=values)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"sample_weight": [1, -1, 1, 1]}, r"negative in 1 of 4 rows \(first: id '7'\)"),
        ({"sample_weight": [1, None, 1, 1]}, "missing in 1 of 4"),
        ({"sample_weight": [1, np.inf, 1, 1]}, "infinite"),
        ({"sample_weight": [0, 0, 0, 0]}, "zero in every row"),
        ({"sample_weight": ["1", "heavy", "1", "1"]}, "'heavy'"),
        ({"groups": ["p", np.nan, "q", "q"]}, "missing"),
        ({"groups": ["p", " ", "q", "q"]}, "missing"),
        ({"folds": pd.array([0, 1, None, 1])}, "missing"),
        ({"folds": np.ma.masked_equal([0, 1, 9, 1], 9)}, "missing"),
        ({"groups": [1, 2, 3]}, "3 values, but there are 4"),
        ({"groups": "patient"}, "one value for each example"),
        ({"groups": np.ones((4, 2))}, "1-D"),
        ({"groups": [[1, 2]] * 4}, "1-D"),
        ({"groups": {"007": 1, "7": 1, "c": 2, "x": 2}}, "Missing: id 'd'.*id 'x'"),
        ({"groups": pd.Series(range(5), [*IDS, "c"])}, "repeat id 'c'"),
        *(({name: LABELS}, "cannot be called") for name in ["label", "class", "frequency", "a/b", ".", ""]),
    ],
)
def test_bad_columns_change_nothing(small, given, message):
    with refused(small, message):
        small.annotate("test", fine=[1, 2, 3, 4], **given)


@pytest.mark.parametrize("name", ["group", "weight", "weights", "sample_weights", "fold"])
def test_a_near_miss_is_an_ordinary_column(name):
    store = filled(LogitStore())
    with pytest.warns(UserWarning, match=f"'{name}' is kept as an ordinary column"):
        store.annotate("test", **{name: LABELS})
    assert list(split_data(store, "test").columns) == [name]


def test_folds_that_cut_a_group_draw_a_warning(small):
    small.annotate("test", groups=list("ppqq"))
    with pytest.warns(UserWarning, match="cut through 1 group, such as 'q'"):
        small.annotate("test", folds=[0, 0, 0, 1])


def test_every_kind_of_column_survives_every_copy(small, tmp_path):
    small.annotate("test", groups=list("ppqq"), **KINDS)
    expected = small.examples("test")
    given = pd.DataFrame(KINDS, expected.index).mask(pd.isna)  # pandas 2 would keep None as it is
    pd.testing.assert_frame_equal(expected[list(KINDS)], given)
    small.save(tmp_path / "copy")
    small.save(tmp_path / "copy.h5")
    small.to_xarray("test").to_netcdf(tmp_path / "split.nc", engine="h5netcdf")
    datasets = [
        small.to_xarray("test"),
        xr.load_dataset(tmp_path / "split.nc", engine="h5netcdf"),
        xr.load_dataset(tmp_path / "copy.h5", group="split0", engine="h5netcdf"),
    ]
    saved = [open_store(tmp_path / name) for name in ("copy", "copy.h5")]
    for copy in (*saved, *map(LogitStore.from_xarray, datasets)):
        found = copy.examples("test").astype({"day": expected["day"].dtype})  # xarray picks its own unit
        pd.testing.assert_frame_equal(found, expected, check_like=True)


@pytest.mark.parametrize(
    ("example", "rows"),
    [
        (["d", "007", "d"], [3, 0]),
        (7, [1]),
        ([True, False, False, True], [0, 3]),
        (pd.Series([True, False, False, False], IDS[::-1]), [3]),
        ({"label": "yes"}, [1, 2]),
        ({"flag": True, "size": [2, 3]}, [2, 3]),
        ({"text": [None, "007"]}, [0, 1]),
        ({"day": "2020-01-02"}, [0, 3]),
    ],
)
def test_a_view_holds_those_rows(small, example, rows):
    small.annotate("test", **KINDS)
    view = pickle.loads(pickle.dumps(small.sel(example=example)))
    pd.testing.assert_frame_equal(view.examples("test"), small.examples("test").iloc[rows])
    np.testing.assert_array_equal(logits_of(view, "a"), LOGITS[rows])


@pytest.mark.parametrize(
    ("example", "message"),
    [
        (["c", "x"], "has id 'x'"),
        ([True, False], "2 values, but there are 4"),
        ([False] * 4, "leaves no example"),
        ([], "leaves no example"),
        ({"label": "yse"}, "Did you mean 'yes'"),
        ({"lable": "yes"}, "Did you mean 'label'"),
        (["7"], "sample_weight of zero"),
    ],
)
def test_a_wrong_choice_of_rows(small, example, message):
    small.annotate("test", sample_weight=[1, 0, 1, 1])
    with refused(small, message):
        small.sel(example=example)


def test_views_of_several_splits(small):
    small.add("a", LOGITS, split="val", example_ids=list("wxyz"))
    small.annotate("test", site=list("nnss"))
    assert small.sel(example=["x"]).splits == ["val"]
    assert small.sel(example=["x", "c"]).splits == ["test", "val"]
    with refused(small, "mask is for one split.*Add split="):
        small.sel(example=[True] * 4)
    with refused(small, r"not on 1 split: 'val'. Add split=\['test'\]"):
        small.sel(example={"site": "n"})
    small.annotate("val", site=list("nnne"))
    assert [small.sel(example={"site": site}).splits for site in "ns"] == [["test", "val"], ["test"]]


@pytest.mark.parametrize("form", ["zoo", "zoo.h5"])
def test_views_of_a_long_file_compose_and_save(tmp_path, form):
    rng = np.random.default_rng(0)
    logits, rows = rng.normal(size=(2, 3000, 200)).astype(np.float32), rng.permutation(3000)[:500]
    LogitStore.from_arrays(logits, train_counts=range(1, 201)).save(tmp_path / form)
    view = open_store(tmp_path / form).sel(example=rows).sel(model="model1")
    view.sel(example=rows[::-2]).save(tmp_path / "part")
    part = open_store(tmp_path / "part")
    np.testing.assert_array_equal(logits_of(part, "model1"), logits[1, rows[::-2]])
    assert part.examples("test").index.tolist() == rows[::-2].tolist()
    assert (part.train_counts[-1], version(tmp_path / "part")) == (200, 2)
    with refused(view, "read-only"):
        view.annotate("test", age=rows)


def test_columns_never_show_in_format_1_or_in_part(tmp_path, monkeypatch):
    store, publish, moments = filled(open_store(tmp_path / "zoo", mode="a")), disk.publish, []
    (tmp_path / "zoo" / "store.json").write_text('{"format": "ensemble-diag store", "version": 1}')

    def look():
        copy = shutil.copytree(tmp_path / "zoo", tmp_path / f"crash{len(moments)}")
        moments.append((version(copy), list(split_data(open_store(copy), "test").columns)))
        assert examine(copy).damage == []

    def watched(*arguments, **options):
        look()
        return publish(*arguments, **options)

    monkeypatch.setattr(disk, "publish", watched)
    store.annotate("test", groups=LABELS, age=LABELS)
    look()
    assert moments == [(1, []), (2, []), (2, ["groups", "age"])]


def test_writers_lose_none_of_each_others_columns(tmp_path):
    filled(open_store(tmp_path, mode="a"))

    def write(number):
        store = open_store(tmp_path, mode="a")
        store.annotate("test", **{f"c{number}": [number] * 4})
        store.add(f"m{number}", LOGITS)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(8)))
    store = open_store(tmp_path)
    assert [column(store, f"c{number}")[0] for number in range(8)] == list(range(8))
    assert len(store.models) == 9


@pytest.mark.parametrize("lost", [True, False])
@pytest.mark.parametrize("number", [1, 2])
def test_a_lost_or_changed_column_is_not_ignored(tmp_path, number, lost):
    store = filled(open_store(tmp_path, mode="a"))
    store.annotate("test", groups=["north"] * 4)
    store.annotate("test", site=["north"] * 4)
    (file,) = tmp_path.glob(f"splits/*/columns/00000{number}.h5")
    file.unlink() if lost else file.write_bytes(file.read_bytes().replace(b"north", b"south"))
    assert [path for path, _ in examine(tmp_path).damage] == [file]
    with pytest.raises(ValueError, match="damaged or incomplete"):
        open_store(tmp_path).examples("test")
