"""Laws that every metric obeys. Declaring a metric enrols it."""

import re
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from hypothesis import given

import ensemble_diag as ed
from ensemble_diag.analysis.metrics import METRICS
from ensemble_diag.engine import running
from ensemble_diag.engine.kernels import tiles
from tests import twin
from tests.zoos import POOLINGS, Zoo, assert_same_metrics, correlated, every_metric, zoos


def scores(zoo):
    return ed.evaluate(zoo.store(), zoo.ensemble(), metrics=every_metric(zoo), poolings=POOLINGS)


@given(zoos())
def test_metrics_stay_in_range_and_ignore_the_order_of_examples_and_members(zoo):
    expected, order = scores(zoo), np.random.default_rng(0).permutation(len(zoo.labels))
    for name, metric in METRICS.items():
        if name in expected:
            values, (low, high) = expected.variables[name].data, metric.range
            assert not ((values < low - 1e-9) | (values > high + 1e-6)).any(), name
    shuffled = scores(Zoo(zoo.logits[:, order], zoo.labels[order], zoo.weights))
    xr.testing.assert_allclose(shuffled, expected, atol=1e-6)
    assert_same_metrics(zoo, scores(Zoo(zoo.logits[::-1], zoo.labels, zoo.weights[::-1])), expected)


@given(zoos(scales=(0.3, 1, 3, 30)))
def test_a_constant_added_to_a_row_is_irrelevant(zoo):
    zoo.logits = np.round(zoo.logits * 1024) / 1024  # float32 then holds the shifted logits exactly.
    shifts = np.random.default_rng([0, 2]).integers(-2000, 2000, (*zoo.logits.shape[:2], 1))
    assert_same_metrics(zoo, scores(Zoo(zoo.logits + shifts, zoo.labels, zoo.weights)), scores(zoo))


@given(zoos())
def test_one_model_scores_the_same_under_every_pooling_and_as_its_copies(zoo):
    alone = Zoo(zoo.logits[:1], zoo.labels, np.ones(1))
    expected = scores(alone)
    for name in expected:
        poolings = 4 if METRICS[name].defined_for_votes else 3
        assert len(np.unique(expected.variables[name].data.ravel()[:poolings])) == 1, name
    assert_same_metrics(alone, scores(Zoo(zoo.logits[[0, 0, 0, 0]], zoo.labels, np.ones(4))), expected)


@pytest.mark.parametrize("name", METRICS)
def test_a_metric_points_the_way_it_says(name):
    # The good model is sure when right and unsure of its few mistakes; the bad one errs more, and surely.
    classes, examples = 2 if name == "roc_auc" or METRICS[name].only_for_two else 10, np.arange(100)
    labels = examples % 2
    truth = np.eye(classes)[labels]
    good = truth * np.where(examples < 10, -0.1, 9)[:, None]
    bad = truth * np.where(examples < 30, -9, 0.1)[:, None]
    bad[:30, -1] += 20 * (classes > 2)
    store = ed.LogitStore.from_arrays([good, bad], labels, kind="logits")
    of_good, of_bad = (
        ed.evaluate(store, [[0], [1]], metrics=name)[name].sel(split="test", pooling="logit").values
    )
    assert of_good > of_bad if METRICS[name].higher_is_better else of_good < of_bad


@pytest.fixture(params=[(2200, 6), (60, 300)])
def sweep(request, monkeypatch):
    monkeypatch.setattr(running, "_MIN_SPAN_WORK", 1)  # Even these few examples then make several tasks.
    store = ed.LogitStore.from_arrays(*correlated(6, *request.param, scale=3))
    ensembles = ed.ensembles.subsets(store, range(2, 6))[::5]
    return lambda source=store, metrics="all", **options: ed.evaluate(
        source, ensembles, metrics=metrics, poolings=POOLINGS, **options
    ), store


@pytest.mark.parametrize("per", [None, "class", "example"])
def test_threads_do_not_change_a_bit(sweep, per):
    run, _ = sweep
    xr.testing.assert_identical(run(n_jobs=1, per=per), run(n_jobs=5, per=per))


def test_memory_and_the_disk_do_not_change_a_bit(sweep, tmp_path):
    run, store = sweep
    store.save(tmp_path / "store")
    whole = run()
    xr.testing.assert_identical(whole, run(tmp_path / "store", memory="12MB"))
    # The areas hold every probability of an ensemble at once. The other metrics need far less.
    light = [name for name in whole if name in METRICS and name not in twin.AREAS]
    xr.testing.assert_identical(run(metrics=light), run(tmp_path / "store", metrics=light, memory="1.2MB"))


@pytest.mark.parametrize(("wide", "rows"), [(False, 16), (False, 112), (True, 16), (True, 48)])
def test_the_shape_of_blocks_is_irrelevant(monkeypatch, wide, rows):
    zoo = Zoo(*correlated(5, 301, 21, scale=3), np.ones(5))
    expected = scores(zoo)
    layout = tiles.TileLayout(wide, 21, 32 if wide else 21 * 16, rows)
    monkeypatch.setattr(tiles.TileLayout, "choose", lambda *shape: layout)
    xr.testing.assert_allclose(scores(zoo), expected, atol=1e-6)


def test_the_index_lists_every_metric_with_its_direction():
    page = (Path(__file__).parents[2] / "docs" / "metrics.md").read_text(encoding="utf-8")
    listed = dict(re.findall(r"^\| `(\w+)` \| (higher|lower) \|", page, re.MULTILINE))
    assert listed == {
        name: "higher" if metric.higher_is_better else "lower" for name, metric in METRICS.items()
    }
