"""Whole-number weights equal repeated rows, in every analysis and on both paths."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk

import ensemble_diag as ed
from tests.analysis.results import half_as_many
from tests.engine.test_paths import general
from tests.zoos import POOLINGS, Zoo, assert_close, correlated, every_metric, undecided, zoos


def weighted_and_repeated(zoo, seed):
    times = np.random.default_rng([seed, 1]).integers(4, size=len(zoo.labels))
    times[0] += 1
    store, rows = zoo.store(), np.repeat(np.arange(len(times)), times)
    store.annotate("test", sample_weight=times)
    return store, Zoo(zoo.logits[:, rows], zoo.labels[rows], zoo.weights)


@given(zoos(), st.sampled_from([None, "class"]), st.integers(0, 9))
def test_every_metric_on_both_paths(zoo, per, seed):
    store, repeated = weighted_and_repeated(zoo, seed)
    options = {"metrics": every_metric(zoo), "poolings": POOLINGS, "per": per}
    expected, tuned = (ed.evaluate(each, zoo.ensemble(), **options) for each in (repeated.store(), store))
    with general():
        plain = ed.evaluate(store, zoo.ensemble(), **options)
    for pooling in POOLINGS:
        for name in set(expected) - undecided(zoo, pooling):
            for found in (tuned, plain):
                assert_close(
                    found[name].sel(pooling=pooling),
                    expected[name].sel(pooling=pooling),
                    f"{name}, {pooling}",
                )


@half_as_many
@given(zoo=zoos(classes=(2, 5)), scale=st.sampled_from([1e-200, 0.37, 1e200]))
def test_the_scale_of_other_weights_is_irrelevant(zoo, scale):
    weights, store = np.random.default_rng(0).lognormal(0, 2, len(zoo.labels)), zoo.store()
    store.annotate("test", sample_weight=weights)
    with general():
        expected = ed.evaluate(store, metrics=every_metric(zoo), poolings="logit")
    store.annotate("test", sample_weight=weights * scale)
    found = ed.evaluate(store, metrics=every_metric(zoo), poolings="logit")
    for name in set(found) - undecided(Zoo(zoo.logits, zoo.labels, np.ones(len(zoo.logits))), "logit"):
        assert_close(found[name], expected[name], name)


def pair_of_stores(seed, classes, n_folds=3, grouped=False):
    """Each has `val` and `test`. Their own folds keep an example with its repeats."""
    logits, labels = correlated(5, 500, classes, seed, scale=2)
    times, folds = np.random.default_rng([seed, 1]).integers(4, size=500), np.arange(500) % n_folds
    stores = ed.LogitStore(), ed.LogitStore()
    for split, rows in {"val": np.arange(250), "test": np.arange(250, 500)}.items():
        for store, own in zip(stores, (rows, np.repeat(rows, times[rows])), strict=True):
            for model, values in enumerate(logits):
                store.add(f"m{model}", values[own], labels=labels[own], split=split, kind="logits")
            store.annotate(
                split,
                folds=folds[own],
                site=own % 2,
                **({"sample_weight": times[own]} if own is rows else {}),
                **({"groups": own // (2 * n_folds) * n_folds + folds[own]} if grouped else {}),
            )
    for store in stores:
        store.train_counts = np.geomspace(500, 20, classes).round()
    return stores


def own_loss(labels, probs, sample_weight=None):
    return sk.log_loss(labels, probs, sample_weight=sample_weight)


def recipe_as_dataset(recipe):
    return recipe.scores.to_xarray().assign(
        weights=("model", recipe.weights), t=recipe.temperature, offsets=("class", recipe.offsets)
    )


def greedy(store, **options):
    """Leave out the intervals, for which an example of weight two is not two independent ones."""
    return recipe_as_dataset(ed.select(store, method="greedy", **options)).drop_vars(["ci_low", "ci_high"])


def binned(store):
    return xr.Dataset(
        {
            "members": (
                "x",
                [
                    ",".join(each)
                    for _, each in ed.ensembles.binned(store, 2, bins=2, n=9, split="test").items()
                ],
            )
        }
    )


OWN = ed.Metric(own_loss, higher_is_better=False)
ANALYSES = {
    "own metric": lambda store: ed.evaluate(store, metrics=OWN, poolings=["single", "median"]),
    "frequency": lambda store: ed.evaluate(store, per="frequency", tau=1),
    "column": lambda store: ed.evaluate(store, metrics=["all", OWN], per="site"),
    "decompose": lambda store: ed.decompose(store, estimator="jackknife", per="class"),
    "decompose by column": lambda store: ed.decompose(store, loss="zero_one", per="site"),
    "diversity": ed.diversity,
    "diversity by example": lambda store: ed.diversity(store, per="example")[["kappa", "improvement_rate"]],
    "pairwise": lambda store: ed.pairwise(store, measure="q_statistic", per="site"),
    "curves": ed.curves,
    "shift": ed.shift,
    "calibrate": lambda store: ed.calibrate(store, cross_fit=True, target_prior="uniform"),
    "joint": lambda store: ed.calibrate(store, order="joint"),
    "compare": lambda store: ed.compare(store, metrics=["nll", "f1", "aurc"], n_boot=5)[["difference"]],
    "leaderboard": lambda store: ed.leaderboard(store, metric="roc_auc")[["score", "rank", "difference"]],
    "contributions": lambda store: ed.contributions(store)[["leave_one_out", "shapley"]],
    "select": lambda store: greedy(store, steps=4, target_prior="uniform"),
    "select for an area": lambda store: greedy(store, steps=3, metric="cal_roc_auc"),
    "binned": binned,
}


@pytest.mark.parametrize("name", ANALYSES)
@half_as_many
@given(seed=st.integers(0, 1), classes=st.sampled_from([2, 5]))
def test_every_analysis(name, seed, classes):
    weighted, repeated = pair_of_stores(seed, classes)
    xr.testing.assert_allclose(ANALYSES[name](weighted), ANALYSES[name](repeated), rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize("options", [{"target_prior": "uniform"}, {"metric": "cal_roc_auc"}])
@pytest.mark.parametrize("classes", [2, 5])
def test_a_stack(options, classes):
    """Four own folds fix the inner folds too, and groups give both stores the same standard errors."""
    stores = pair_of_stores(0, classes, n_folds=4, grouped=True)
    weighted, repeated = (recipe_as_dataset(ed.select(store, steps=4, **options)) for store in stores)
    xr.testing.assert_allclose(weighted, repeated, rtol=2e-4, atol=2e-5)


def test_real_predictions(data):
    folder = data / "cifar10-resnet18" / "cifar10.1"
    logits = np.array([np.load(path) for path in sorted(folder.glob("resnet18-*.npy"))])
    store, repeated = weighted_and_repeated(Zoo(logits, np.load(folder / "labels.npy"), np.ones(5)), 0)
    for analysis in (ed.evaluate, ed.decompose, ed.diversity):
        xr.testing.assert_allclose(analysis(store), analysis(repeated.store()), atol=1e-4)


def test_a_result_says_what_it_used(tmp_path):
    store, plain = pair_of_stores(0, 2)
    store.annotate("test", groups=np.arange(250) % 6)
    for analysis in (ed.evaluate, ed.compare, ed.leaderboard, ed.contributions, ed.calibrate):
        analysis(store).to_netcdf(tmp_path / "result.nc", engine="h5netcdf")
        attrs = xr.load_dataset(tmp_path / "result.nc").attrs
        assert (attrs["sample_weight"], attrs["groups"]) == ("val, test", "test (6)")
        assert not {"sample_weight", "groups"} & set(analysis(plain).attrs)
    assert ed.calibrate(store, cross_fit=True).attrs["folds"] == "the split's own 3 folds"
    assert ed.select(store, steps=1).note.endswith("scored on the split's own 3 folds, with sample weights.")


def test_what_cannot_use_weights_refuses_by_name():
    store, _ = pair_of_stores(0, 2)
    with pytest.raises(ValueError, match=r"'val', 'test' has groups or sample weights\. Use compare"):
        ed.mcnemar(store)
    with pytest.raises(ValueError, match=r"metric 'bare' .* must take the keyword sample_weight"):
        ed.evaluate(store, metrics=ed.Metric(lambda labels, probs: 0, higher_is_better=True, name="bare"))


def test_a_column_gives_each_values_own_result():
    store, _ = pair_of_stores(0, 5)
    sites = np.array(["north", "south", None], object)[np.arange(250) % 3]
    store.annotate("test", place=sites, size=np.arange(250) % 2)
    with pytest.warns(UserWarning, match="'place' is not on 'val'"):
        found = ed.evaluate(store, metrics=["all", "mcc", "roc_auc"], per="place")
    assert found["place"].values.tolist() == ["north", "south", "(missing)"]
    assert found.sel(split="val").to_dataarray().isnull().all()
    expected = ed.evaluate(
        store.sel(example={"place": "south"}, split="test"), metrics=list(found), splits="test"
    )
    xr.testing.assert_allclose(found.sel(split=["test"], place="south", drop=True), expected, atol=1e-6)
    assert "example_size" in ed.evaluate(store, splits="test", per="size").dims
    with pytest.raises(ValueError, match="Did you mean 'place'"):
        ed.evaluate(store, per="plac")
