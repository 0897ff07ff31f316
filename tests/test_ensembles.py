import json
from collections import Counter
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from ensemble_diag.ensembles import Ensembles, binned, families, heterogeneous, sample, subsets
from ensemble_diag.ensembles.resolved import resolve
from ensemble_diag.store import LogitStore

NAMES = ["e0", "e1", "e2", "b0", "b1", "w0"]


def zoo(n_models, **options):
    return LogitStore.from_arrays(np.zeros((n_models, 2, 2)), [0, 1], kind="logits", **options)


@pytest.fixture(scope="module")
def store():
    meta = {"loss": ["erm"] * 3 + ["balanced"] * 2 + ["weighted"], "seed": [0, 1, 2, 0, 1, 0]}
    return zoo(6, models=NAMES, meta=meta)


def test_collection_gives_back_what_it_was_given():
    mine = Ensembles({"twice": ["b", "a", "b"], "blend": {"a": 0.7, "b": 0.3, "c": 0}})
    assert list(mine.items()) == [("twice", ("b", "a", "b")), ("blend", {"a": 0.7, "b": 0.3, "c": 0})]
    assert (len(mine), mine.sizes.tolist()) == (2, [3, 2])
    assert mine["blend"] == mine[-1] == mine[1:][0]
    assert "blend" in mine
    assert ("a",) not in mine
    with pytest.raises(ValueError, match="Did you mean 'blend'"):
        mine["blnd"]


def test_joining_keeps_every_ensemble_under_a_name_of_its_own():
    joined = Ensembles({"x": ["a"], "x#2": ["b"]}) + Ensembles({"x": {"c": 2, "a": 1}})
    assert list(joined.items()) == [("x", ("a",)), ("x#2", ("b",)), ("x#3", {"c": 2, "a": 1})]


def test_collection_prints_its_first_few(store):
    lines = repr(subsets(store, [2, 3])).splitlines()
    assert lines[:2] == ["<Ensembles: 35 of size 2 to 3>", "  size2/0  e0, e1"]
    assert lines[-1] == "  and 29 more"


def test_collection_needs_names():
    with pytest.raises(ValueError, match="nothing without a store"):
        Ensembles([[0, 1]])


def test_families_are_those_of_two_or_more_and_all(store):
    expected = {"erm": NAMES[:3], "balanced": NAMES[3:5], "all": NAMES}
    assert families(store) == Ensembles(expected)
    assert resolve(store, None).names == list(expected)
    assert families(store, family="seed").names == ["0", "1", "all"]
    assert families(store, by="seed") == families(store, family="seed")
    assert families(store, by=[]).names == ["all"]
    with pytest.raises(ValueError, match="by= and family="):
        families(store, by="seed", family="loss")


def test_one_family_gives_all_alone(store):
    assert families(store.sel(loss="erm")).names == families(zoo(1)).names == ["all"]


def test_subsets_are_every_combination(store):
    assert list(subsets(store, range(2, 4))) == [*combinations(NAMES, 2), *combinations(NAMES, 3)]


def test_subsets_stay_in_their_group_and_name_groups_that_are_too_small(store):
    with pytest.warns(UserWarning, match="fewer models: 'weighted'"):
        pairs = subsets(store, 2, by="loss")
    assert list(pairs) == [*combinations(NAMES[:3], 2), ("b0", "b1")]
    assert pairs.names[-1] == "balanced/size2/0"


@pytest.mark.parametrize("size", [4, 70])
def test_too_many_subsets_are_refused(size):
    with pytest.raises(ValueError, match=r"too many.*sample"):
        subsets(zoo(137), size)


@pytest.mark.parametrize(("n", "expected"), [(5, 5), (9, 9), (15, 15), (20, 20), (10**9, 20)])
def test_samples_are_distinct_subsets(store, n, expected):
    drawn = sample(store, 3, n)
    assert len(drawn) == len(set(drawn)) == expected
    assert set(drawn) <= set(combinations(NAMES, 3))


def test_samples_are_uniform(store):
    counts = Counter(members for seed in range(400) for members in sample(store, 3, 5, seed=seed))
    assert len(counts) == 20
    assert all(65 < count < 135 for count in counts.values())  # 100, give or take 4 standard deviations


@pytest.mark.parametrize(
    "build",
    [
        lambda store, seed: sample(store, 3, 5, seed=seed),
        lambda store, seed: heterogeneous(store, seed=seed),
        lambda store, seed: binned(store, 3, bins=1, n=5, split="test", seed=seed),
    ],
)
def test_the_seed_decides(store, build):
    assert build(store, 1) == build(store, 1) != build(store, 2)


def test_shuffles_cut_the_families_models_into_the_same_sizes(store):
    first, second = heterogeneous(store, shuffles=1)
    assert (len(first), len(second)) == (3, 2)
    assert sorted(first + second) == sorted(NAMES[:5])
    many = heterogeneous(store, shuffles=200)
    assert len(many) == len(set(many)) == 20


@pytest.mark.parametrize(
    ("spacing", "expected"),
    [("quantile", [NAMES[1::2], NAMES[::2]]), ("width", [["e1", "e2", "b0", "b1", "w0"], ["e0"]])],
)
def test_bins_hold_models_of_like_accuracy(monkeypatch, spacing, expected):
    # Blocks of 7 examples, the last one short.
    monkeypatch.setattr("ensemble_diag.store.access._VALUES_PER_READ", 14)
    n_right = np.array([20, 1, 5, 2, 4, 3])
    right = np.arange(20)[::-1] < n_right[:, None]
    store = LogitStore.from_arrays(np.eye(2)[right.astype(int)] * 3, np.ones(20, int), models=NAMES)
    alone = binned(store, 1, bins=2, n=10, split="test", spacing=spacing)
    assert [[model for name, (model,) in alone.items() if f"bin{k}" in name] for k in (0, 1)] == expected


def test_bins_leave_out_models_that_lack_the_split_with_a_warning():
    store = zoo(3, models=["a", "b", "c"])
    for name in "ac":
        store.add(name, np.eye(2) * 3, labels=[0, 1], split="val")
    with pytest.warns(UserWarning, match="no bin: 'b'"):
        assert list(binned(store, 2, bins=1, n=5, split="val")) == [("a", "c")]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda store: subsets(store, 0), "at least 1"),
        (lambda store: subsets(store, 2.5), "whole number"),
        (lambda store: subsets(store, range(0)), "no sizes"),
        (lambda store: subsets(store, range(1, 10**12)), "store's 6 models"),
        (lambda store: subsets(store, 4, by="loss"), "the largest, 'erm', has 3"),
        (lambda store: subsets(store, 2, by="los"), "Did you mean 'loss'"),
        (lambda store: sample(store, 2, 0), "n= must be"),
        (lambda store: sample(store, 2, 1, seed=-1), "seed= must be"),
        (lambda store: heterogeneous(store, family=[]), "at least two families"),
        (lambda store: binned(store, 2, bins=0, n=1, split="test"), "bins= must be"),
        (lambda store: binned(store, 2, bins=1, n=1, split="tset"), "Did you mean 'test'"),
        (
            lambda _: binned(LogitStore.from_arrays([np.eye(2) * 3]), 1, bins=1, n=1, split="test"),
            "no labels",
        ),
    ],
)
def test_builders_refuse(store, build, message):
    with pytest.raises(ValueError, match=message):
        build(store)


@pytest.mark.parametrize(
    "ensembles",
    [
        [["b0", "e1"], ["b0", "e1"]],
        [[3, "e1"], np.array([1, 3])],
        np.array([[3, 1], [1, 3]], np.uint8),
        np.array([["b0", "e1"]] * 2),
        {"x": ("e1", "b0"), "y": {"b0": 1, 1: 1, "w0": 0}},
        {"x": pd.Series({"b0": 1, "e1": 1}), "y": pd.Series(["b0", "e1"])},
        Ensembles([["b0", "e1"]] * 2),
    ],
)
def test_every_form_gives_the_same_resolved(store, ensembles):
    resolved = resolve(store, ensembles)
    assert len(set(resolved.names)) == 2
    assert (resolved.predictors.offsets.tolist(), resolved.predictors.models.tolist()) == (
        [0, 2, 4],
        [1, 3, 1, 3],
    )
    assert (resolved.predictors.weights.tolist(), resolved.sizes.tolist()) == ([1, 1, 1, 1], [2, 2])
    assert (
        resolved.predictors.offsets.dtype
        == resolved.predictors.models.dtype
        == resolved.counts.dtype
        == np.int64
    )


lists = st.lists(st.sampled_from(NAMES), min_size=1, max_size=9)
blends = st.dictionaries(st.sampled_from(NAMES), st.floats(0.01, 100), min_size=1)


@given(st.lists(lists | blends, min_size=1, max_size=6))
def test_resolved_agrees_with_counting_by_hand(store, ensembles):
    resolved = resolve(store, ensembles)
    members = resolved.coords()["members"][1]
    for row, ensemble in enumerate(ensembles):
        weights, span = Counter(ensemble), slice(*resolved.predictors.offsets[row : row + 2])
        models = sorted(weights, key=NAMES.index)
        assert [NAMES[model] for model in resolved.predictors.models[span]] == models
        assert resolved.predictors.weights[span].tolist() == [weights[model] for model in models]
        assert resolved.counts[span].tolist() == [list(ensemble).count(model) for model in models]
        assert resolved.sizes[row] == len(ensemble)
        assert json.loads(members[row]) == pytest.approx({m: w / weights.total() for m, w in weights.items()})


def test_ensembles_follow_names_into_a_view(store):
    view = store.sel(loss="balanced")
    assert resolve(view, families(store)[1:2]).predictors.models.tolist() == [0, 1]
    with pytest.raises(ValueError, match="'erm' names the model 'e0'"):
        resolve(view, families(store))


def test_coordinates_survive_netcdf(tmp_path):
    names = ['a "b"', "模型", "c\\d"]
    store = zoo(3, models=names, meta={"loss": ["é", "é", None], "seed": [0, 1, 1]})
    coords = resolve(store, [[0, 1], [1, 2], [2]]).coords()
    xr.Dataset(coords=coords).to_netcdf(tmp_path / "result.nc", engine="h5netcdf")
    back = xr.load_dataset(tmp_path / "result.nc", engine="h5netcdf")
    assert back["loss"].values.tolist() == ["é", "mixed", ""]
    assert back["seed"].values.tolist() == ["mixed", "1", "1"]
    assert [list(json.loads(text)) for text in back["members"].values] == [names[:2], names[1:], names[2:]]


@pytest.mark.parametrize(
    ("ensembles", "message"),
    [
        ([], "no ensembles"),
        (np.empty((0, 4), int), "no ensembles"),
        ("all", "not a collection"),
        (["e0", "e1"], "not a list of members"),
        (np.array([0, 1]), "not a list of members"),
        ({"e0": 0.7, "e1": 0.3}, "not a list of members"),
        ([["e0"], []], "'ensemble1' has no members"),
        ({"x": ["e0"], "y": ["e0", "W0"]}, "'y' names the model 'W0'.*Did you mean 'w0'"),
        ({"x": {"e0": 1, "nope": 0}}, "'nope'"),
        ([[0, 6]], "positions 0 to 5"),
        (np.array([[0, 1], [2, -1]]), "'ensemble1' holds the position -1"),
        (np.array([[0.5, 0.5]]), "neither"),
        (np.array([[True, False]]), "neither"),
        ({"x": {"e0": -0.1, "e1": 1}}, "'e0' the weight -0.1"),
        ({"x": {"e0": np.nan}}, "finite"),
        ({"x": {"e0": "1"}}, "number"),
        ({"x": {"e0": 0}}, "add up to 0"),
        ({"x": {"e0": 1e308, "e1": 1e308}}, "add up to inf"),
    ],
)
def test_bad_ensembles_are_refused(store, ensembles, message):
    with pytest.raises(ValueError, match=message):
        resolve(store, ensembles)
