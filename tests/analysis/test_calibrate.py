"""Temperatures and the kernels behind them against the float64 twin, and the rules for what is fitted on."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar

import ensemble_diag as ed
from ensemble_diag.analysis import folds
from ensemble_diag.analysis.calibration import ORDERS
from ensemble_diag.analysis.temperatures import FitData
from ensemble_diag.engine.predictors import Adjustment, Predictors
from ensemble_diag.engine.resources import Resources
from ensemble_diag.poolings import POOLINGS
from ensemble_diag.store import split_data
from tests import twin
from tests import twin_calibration as plain
from tests.analysis.results import assert_survives_netcdf, half_as_many
from tests.zoos import Zoo, assert_close, correlated, zoos

POOLED = ["logit", "prob"]


def store_of(*names, unlabelled=(), examples=200):
    logits, labels = correlated(3, examples, 4)
    labels = None if names[0] in unlabelled else labels
    store = ed.LogitStore.from_arrays(logits, labels, split=names[0], models=list("abc"))
    for seed, name in enumerate(names[1:], 1):
        logits, labels = correlated(3, examples, 4, seed, scale=2)
        for model, own in zip("abc", logits, strict=True):
            store.add(model, own, labels=None if name in unlabelled else labels, split=name)
    return store


@pytest.mark.parametrize("pooling", POOLED)
@half_as_many
@given(zoo=zoos(), beta=st.sampled_from([1, 0.01, 0.4, 3, 100]), tau=st.sampled_from([0, 1, -1.5, 6]))
def test_derivatives_match_the_twin(pooling, zoo, beta, tau):
    rng, (models, examples, classes) = np.random.default_rng(0), zoo.logits.shape
    masks, class_offsets = rng.uniform(0.1, 2, (2, examples)), rng.uniform(-3, 3, classes)
    masks[1, 1::2] = 0
    evidence = FitData(split_data(zoo.store(), "test"), zoo.labels, masks, Resources.checked())
    blend = Predictors.of(np.array([0, models]), np.arange(models), zoo.weights)
    adjustment = Adjustment(np.array([[beta, 1.0]]), np.array([[tau, 0.5]]), class_offsets)
    found = evidence.moments(blend.under([POOLINGS[pooling]]), adjustment, in_tau=True)
    log_probs = twin.pool(zoo.logits, zoo.weights, pooling)
    for fit, point in enumerate([(beta, tau), (1, 0.5)]):
        expected = plain.moments(log_probs, zoo.labels, masks[fit], *point, class_offsets)
        # Float32 log-probabilities are rounded in proportion to their size, and beta multiplies that.
        rounding = 1e-5 + 3e-7 * point[0] * np.abs(log_probs).max()
        for name, value in expected.items():
            slack = rounding if name in ("nll", "slope", "tau_slope") else 100 * rounding
            spread = np.sqrt(expected["curvature"]) + 1  # a cumulant is a difference of terms of this size
            scale = spread ** {"third": 3, "fourth": 4}.get(name, 0)
            assert found[name][0, fit] == pytest.approx(value, rel=slack, abs=slack * scale), name


@pytest.mark.parametrize("pooling", POOLED)
@pytest.mark.parametrize("first", ["typical", "surest", "least sure"])
def test_the_trial_on_the_first_examples_does_not_sway_the_fit(pooling, first):
    logits, labels = correlated(3, 4_000, 5, scale=3)
    log_probs = twin.pool(logits, np.ones(3), pooling)
    order = np.argsort(
        {"typical": 0, "surest": -1, "least sure": 1}[first] * log_probs[np.arange(4_000), labels],
        stable=True,
    )
    result = ed.calibrate(
        ed.LogitStore.from_arrays(logits[:, order], labels[order]), fit="test", poolings=pooling
    )
    assert result.temperature.item() == pytest.approx(plain.temperature(log_probs, labels)[0], rel=1e-5)


@pytest.mark.parametrize("pooling", POOLED)
@half_as_many
@given(zoo=zoos())
def test_temperature_and_status_match_scipy(pooling, zoo):
    result = ed.calibrate(zoo.store(), zoo.ensemble(), fit="test", poolings=pooling, metrics="nll")
    temperature = result["temperature"].item()
    log_probs = twin.pool(zoo.logits, zoo.weights, pooling)
    assert_close(
        result["nll"], plain.nll(plain.adjusted(log_probs[None], [1], "logit", 1 / temperature), zoo.labels)
    )
    top = np.sort(log_probs)[:, -2:]
    if np.diff(top).min() > 1e-6 or len(zoo.logits) == 1:  # a tie that is rounded may fall either way
        expected, status = plain.temperature(log_probs, zoo.labels)
        assert (temperature, result["status"].item()) == (pytest.approx(expected, rel=1e-4), status)


@half_as_many
@given(zoo=zoos(least=2))
def test_a_joint_temperature_is_no_worse_than_any_on_a_grid(zoo):
    def nll(temperature):
        return plain.nll(plain.adjusted(zoo.logits, zoo.weights, "joint", 1 / temperature), zoo.labels)

    result = ed.calibrate(
        zoo.store(), zoo.ensemble(), fit="test", order="joint", poolings="prob", metrics="nll"
    )
    assert_close(result["nll"], nll(result["temperature"].item()))
    assert result["nll"].item() <= min(map(nll, np.geomspace(0.01, 100, 7))) * (1 + 1e-5) + 1e-5


def test_a_joint_temperature_matches_scipy():
    logits, labels = correlated(6, 300, 10, scale=3)
    best = minimize_scalar(
        lambda t: plain.nll(plain.adjusted(logits, np.ones(6), "joint", 1 / t), labels),
        bounds=(0.3, 10),
        options={"xatol": 1e-8},
    )
    result = ed.calibrate(ed.LogitStore.from_arrays(logits, labels), order="joint", poolings="prob")
    assert result["temperature"].item() == pytest.approx(best.x, rel=1e-4)


@half_as_many
@given(zoo=zoos())
def test_members_are_pooled_at_their_own_temperatures(zoo):
    result = ed.calibrate(zoo.store(), zoo.ensemble(), fit="test", order="calibrate-then-pool")
    own = result["model_temperature"].values
    expected = [plain.temperature(twin.pool(z[None], [1], "logit"), zoo.labels)[0] for z in zoo.logits]
    np.testing.assert_allclose(own, expected, rtol=1e-4)
    for pooling in ["single", *POOLED]:
        scores = twin.evaluate(zoo.logits / own[:, None, None], zoo.weights, zoo.labels, pooling)
        for name in ("nll", "brier"):
            assert_close(result[name].sel(pooling=pooling), scores[name], f"{name}, {pooling}")


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("classes", [5, 300])
def test_each_fold_is_scored_at_the_temperature_of_the_others(order, classes):
    zoo = Zoo(*correlated(5, 61, classes, scale=2), np.array([0.1, 0.2, 0.3, 0.15, 0.25]))
    options = {"order": order, "poolings": POOLED, "metrics": "nll", "per": "example"}
    result = ed.calibrate(zoo.store(), zoo.ensemble(), folds=3, seed=4, **options)
    for held in folds.held_out(folds.cut(split_data(zoo.store(), "test"), 3, 4)):
        store = Zoo(zoo.logits[:, ~held], zoo.labels[~held], zoo.weights).store(split="val")
        for name, logits in zip(store.models.index, zoo.logits, strict=True):
            store.add(name, logits[held], labels=zoo.labels[held], kind="logits")
        expected = ed.calibrate(store, zoo.ensemble(), splits="test", **options)
        np.testing.assert_allclose(result["nll"][..., held], expected["nll"], rtol=1e-4, atol=1e-5)


def test_repeated_cuts_are_averaged():
    store = store_of("test")
    data = store.to_xarray("test")
    log_probs, labels = twin.pool(data["logits"], np.ones(3), "logit"), data["labels"].values
    losses = []
    for seed in range(3):
        for held in folds.held_out(folds.cut(split_data(store, "test"), 2, seed)):
            beta = 1 / plain.temperature(log_probs[~held], labels[~held])[0]
            losses.append(plain.nll(plain.adjusted(log_probs[None], [1], "logit", beta), labels, held))
    assert_close(ed.calibrate(store, folds=2, repeats=3, poolings="logit")["nll"], np.mean(losses))


@half_as_many
@given(zoo=zoos(), fit=st.sampled_from(["test", None]))
def test_a_temperature_after_pooling_never_changes_accuracy(zoo, fit):
    options = {"metrics": ["accuracy", "f1"]}
    after = ed.calibrate(zoo.store(), zoo.ensemble(), fit=fit if len(zoo.labels) > 1 else "test", **options)
    before = ed.evaluate(zoo.store(), zoo.ensemble(), **options)
    for name in before:
        np.testing.assert_array_equal(after[name], before[name])


@pytest.mark.parametrize(
    ("split", "expected"), [("test", [0.945373, 0.873511]), ("cifar10.1", [1.095397, 1.027907])]
)
def test_temperatures_of_five_resnets(data, split, expected):
    folder = data / "cifar10-resnet18" / split
    store = ed.LogitStore.from_files(str(folder / "resnet18-*.npy"), labels=folder / "labels.npy")
    np.testing.assert_allclose(ed.calibrate(store, poolings=POOLED)["temperature"][0], expected, rtol=1e-5)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("margin", "labels", "temperature", "status", "nll", "accuracy"),
    [
        (2, [0, 0, 0, 1], 1.820478, "converged", 0.562335, 0.75),
        (20, [0, 0, 0, 1], 18.204785, "converged", 0.562335, 0.75),
        (0.2, [0, 0, 0, 1], 0.182048, "converged", 0.562335, 0.75),
        (2, [1, 1, 1, 0], 100, "at_bound", 0.698197, 0.25),
        (2, [0, 0, 0, 0], 0.01, "separable", 0, 1),
        (0, [0, 0, 0, 1], 1, "flat", 0.693147, 0.75),
    ],
)
def test_fits_that_are_far_away_or_have_no_optimum(order, margin, labels, temperature, status, nll, accuracy):
    store = ed.LogitStore.from_arrays(np.tile([margin, 0.0], (2, 4, 1)), labels, kind="logits")
    result = ed.calibrate(store, fit="test", order=order)
    np.testing.assert_allclose(result["temperature"], temperature, rtol=1e-5)
    assert (result["status"] == status).all()
    assert_close(result["nll"], nll)
    assert_close(result["accuracy"], accuracy)


@pytest.mark.parametrize(
    ("splits", "options", "fitted", "in_sample", "n_folds"),
    [
        (["val", "test"], {}, "val", [True, False], 0),
        (["val", "test"], {"cross_fit": True}, "val", [False, False], 5),
        (["val", "test"], {"fit": "test"}, "test", [False, True], 0),
        (["fog", "test"], {}, "test", [False, False], 5),
        (["sample", "new"], {}, "sample", [False, False], 5),
    ],
)
def test_which_split_is_fitted_on(splits, options, fitted, in_sample, n_folds):
    result = ed.calibrate(store_of(*splits, unlabelled=["new"]), **options)
    assert (result.attrs["fit"], result.attrs["cross_fit_folds"]) == (fitted, n_folds)
    assert result["in_sample"].sel(split=splits).values.tolist() == in_sample


def test_a_shifted_split_gets_the_whole_fit_and_is_never_refitted():
    store = store_of("test", "fog")
    result, fog = ed.calibrate(store, poolings="prob"), store.to_xarray("fog")
    temperature = ed.calibrate(store.sel(split="test"), fit="test", poolings="prob")["temperature"].item()
    log_probs = plain.adjusted(fog["logits"], np.ones(3), "prob", 1 / temperature)
    assert_close(result["nll"].sel(split="fog"), plain.nll(log_probs, fog["labels"].values))


@pytest.mark.parametrize("order", ORDERS)
def test_a_model_that_the_fit_split_lacks_gives_nan(order):
    store = store_of("val", "test")
    store.add("late", store.to_xarray("test")["logits"].values[0] / 2, split="test")
    with pytest.warns(UserWarning, match="lacks 'late'"):
        result = ed.calibrate(store, [["a", "b"], ["a", "late"]], splits="test", order=order)
    assert result["nll"][0].isnull().values.tolist() == [[False] * 3, [True] * 3]
    assert (result["status"][1] == "missing").all()


@pytest.mark.parametrize("order", ORDERS)
def test_threads_and_memory_change_nothing(order):
    store = store_of("test", "fog", examples=5000)
    one, other = (
        ed.calibrate(store, [[0, 1], [0, 1, 2]], order=order, n_jobs=n_jobs, memory=memory)
        for n_jobs, memory in [(1, "1GB"), (3, "2MB")]
    )
    xr.testing.assert_identical(one, other)


def test_the_result_survives_netcdf(tmp_path):
    assert_survives_netcdf(ed.calibrate(store_of("val", "test"), per="class"), tmp_path)


@pytest.mark.parametrize("analysis", [ed.calibrate, ed.select])
@pytest.mark.parametrize(
    ("splits", "options", "message"),
    [
        (["test", "new"], {"fit": "new"}, "'new' has no labels to fit on"),
        (["new"], {}, "needs a split with labels"),
        (["a", "b"], {}, "Name one of 'a', 'b' with fit="),
        (["val"], {"fit": "vall"}, "Did you mean 'val'"),
        (["val"], {"folds": 1}, "folds= must be a whole number of at least 2"),
        (["val"], {"poolings": "vote"}, "no pooling 'vote'"),
    ],
)
def test_a_fit_that_cannot_be_made_is_refused(analysis, splits, options, message):
    with pytest.raises(ValueError, match=message):
        analysis(store_of(*splits, unlabelled=["new"]), **options)
