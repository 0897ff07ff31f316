"""Kernels stay within their arrays. `make test-checked` runs this with every access checked."""

import importlib
import pkgutil

import numpy as np
import pytest
import xarray as xr
from numba.extending import is_jitted

import ensemble_diag as ed
from ensemble_diag.engine import kernels
from ensemble_diag.engine.kernels import simd
from ensemble_diag.engine.kernels.jit import CHECKED, helper, kernel
from ensemble_diag.engine.tallies import LANES
from tests.zoos import correlated

pytestmark = pytest.mark.skipif(not CHECKED, reason="`make test-checked` runs these")

SIZE = 20 * LANES


def load(values, at):
    return simd.total(simd.load(values, at))


def splat(values, at):
    return simd.total(simd.splat(values, at))


def item(values, at):
    return simd.item(values, at)


def store(values, at):
    simd.store(values, at, 0.0)


def store_all(values, at):
    simd.store_all(values, at, (simd.floats(0.0), simd.floats(0.0)))


def gather(values, at):
    return simd.total(simd.gather(values, at, simd.lane_numbers() * 2))


def columns(values, at):
    return simd.total(simd.columns(values, at, simd.lane_numbers() * 3, 3)[0])


def load_by_pointer(values, at):
    return simd.total(simd.load(simd.floats_at(values.ctypes.data, len(values)), at))


def index_by_pointer(values, at):
    return simd.floats_at(values.ctypes.data, len(values))[at]


def called_by_a_kernel(function):
    inner = helper(function)
    return kernel(lambda values, at: inner(values, at))


@pytest.mark.parametrize(
    ("access", "reach"),
    [
        *[(load, LANES), (splat, 1), (item, 1), (store, LANES), (store_all, 2 * LANES)],
        *[(gather, 2 * LANES - 1), (columns, 3 * LANES), (load_by_pointer, LANES), (index_by_pointer, 1)],
    ],
)
def test_an_access_is_caught_one_step_past_either_end(access, reach):
    around = np.ones(3 * SIZE, np.float32)
    compiled, values = called_by_a_kernel(access), around[SIZE:-SIZE]
    for at in (0, SIZE - reach):
        compiled(values, at)
    for at in (-1, SIZE - reach + 1):
        with pytest.raises(IndexError, match=f"In {access.__name__}, lanes reach outside"):
            compiled(values, at)
    assert around[:SIZE].all()
    assert around[-SIZE:].all()


def test_plain_indexing_is_checked_too():
    with pytest.raises(IndexError):
        called_by_a_kernel(lambda values, at: values[at])(np.ones(2 * SIZE)[:SIZE], SIZE)


def every_analysis(models, examples, classes):
    logits, labels = correlated(models, examples, classes)
    logits[:, ::5] *= 300  # rows that need float64
    options = {"kind": "logits", "label_base": 0, "train_counts": np.arange(classes) + 1}
    zoo = ed.LogitStore.from_arrays(logits, labels, meta={"seed": range(models)}, **options)
    weights = dict(zip(zoo.models.index, np.linspace(1, 2, models), strict=True))
    # With more ensembles than models, logit pooling takes the route of products.
    some = {"weighted": weights, "pair": [0, 1]} | {f"all{i}": range(models) for i in range(models)}
    every = ["single", "logit", "prob", "vote"]
    for per in (None, "class", "example"):
        yield ed.evaluate(zoo, some, metrics="all", poolings=every, per=per)
        yield ed.decompose(zoo, some, per=per)
        yield ed.diversity(zoo, some, per=per)
    yield ed.evaluate(zoo, some, metrics="all", poolings=every, tau=1)
    yield ed.evaluate(zoo, some, metrics=["accuracy", "quadratic_kappa"])
    for loss in ("brier", "zero_one"):
        yield ed.decompose(zoo, some, loss=loss)
    for order in ("pool-then-calibrate", "calibrate-then-pool", "joint"):
        yield ed.calibrate(zoo, {"weighted": weights}, order=order, cross_fit=False)
    yield ed.curves(zoo, some)
    yield ed.pairwise(zoo, measure="double_fault")
    yield ed.compare(zoo, some, metrics=["nll", "f1", "ece"], n_boot=4)
    yield ed.predict(zoo, weights)
    if examples > 1:
        yield ed.select(zoo, poolings="prob", steps=2, folds=2).scores.to_xarray()
    yield ed.conformal(zoo, some, alpha=0.5, fit="test", poolings=["logit", "prob"])
    zoo.annotate("test", sample_weight=np.arange(examples) % 3 + 0.5)
    for per in (None, "class"):
        yield ed.evaluate(zoo, some, metrics="all", per=per)
    yield ed.pairwise(zoo)


def all_kernels():
    modules = pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}.")
    values = (each for module in modules for each in vars(importlib.import_module(module.name)).values())
    found = set(filter(is_jitted, values))
    return [each for each in found if not each.targetoptions.get("no_cpython_wrapper")]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_kernel_stays_within_its_arrays():
    # Whole vectors, and one more and one fewer; both layouts; several blocks; several stretches of classes.
    shapes = [(2, 1, 2), (5, 1041, 2), (4, 16, 3), (9, 47, 17), (3, 33, 256), (5, 17, 257), (2, 15, 2049)]
    for shape in shapes:
        assert all(isinstance(result, xr.Dataset | xr.DataArray) for result in every_analysis(*shape))
    assert all_kernels()
    assert [each.__name__ for each in all_kernels() if not each.signatures] == []
    assert [each.__name__ for each in all_kernels() if each.stats.cache_path] == []
