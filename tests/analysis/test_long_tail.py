"""Logit adjustment, frequency groups and target priors."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ensemble_diag as ed
from ensemble_diag.analysis.temperatures import FitData, fit_temperatures, fit_with_tau
from ensemble_diag.engine.predictors import Predictors
from ensemble_diag.engine.resources import Resources
from ensemble_diag.poolings import POOLINGS
from ensemble_diag.store import split_data
from tests import twin
from tests import twin_calibration as plain
from tests.analysis.results import half_as_many
from tests.zoos import assert_close, correlated, undecided_rows, zoos

TRAIN = np.array([4500, 2697, 1616, 969, 581, 348, 209, 125, 75, 45])
VAL = [500, 300, 180, 108, 64, 39, 23, 14, 8, 5]
LOG_PRIOR = np.log(TRAIN / TRAIN.sum())


def long_tailed(logits, labels, val=VAL, test=500, **options):
    """A store whose `val` is the first few rows of each class, and whose `test` is the last."""
    by_class = [np.flatnonzero(labels == c) for c in range(10)]
    first = np.concatenate([rows[:count] for rows, count in zip(by_class, val, strict=True)])
    last = np.concatenate([rows[-test:] for rows in by_class])
    options = {"kind": "logits", "split": "val", "train_counts": TRAIN} | options
    store = ed.LogitStore.from_arrays(logits[:, first], labels[first], **options)
    for name, own in zip(store.models.index, logits, strict=True):
        store.add(name, own[last], labels=labels[last], kind="logits")
    return store


def made_up(scale=1.0, skew=1.0, **options):
    logits, labels = correlated(5, 6000, 10)
    return long_tailed(scale * (logits + skew * LOG_PRIOR), labels, test=50, **options)


@pytest.fixture(scope="module")
def resnets(data):
    folder = data / "cifar10-resnet18" / "test"
    logits = np.stack([np.load(path) for path in sorted(folder.glob("resnet18-*.npy"))])
    return logits.astype(float), np.load(folder / "labels.npy")


def accuracy_on_test(recipe, store):
    guesses = recipe.predict_proba(store, split="test").values.argmax(1)
    return np.mean(guesses == store.to_xarray("test")["labels"].values)


@half_as_many
@given(zoo=zoos(), tau=st.sampled_from([1, 0.3, -2, 40]))
def test_logit_adjustment_matches_the_twin(zoo, tau):
    counts = np.random.default_rng(0).integers(1, 5000, zoo.logits.shape[2])
    shift, poolings = -tau * np.log(counts / counts.sum()), ["single", "logit", "prob", "vote"]
    names = ["accuracy", "f1", "nll", "brier", "ece"]
    result = ed.evaluate(
        zoo.store(train_counts=counts), zoo.ensemble(), metrics=names, poolings=poolings, tau=tau
    )
    for pooling in ("logit", "prob"):
        log_probs = plain.adjusted(zoo.logits, zoo.weights, pooling, shift=shift)
        expected = twin.metrics(log_probs, zoo.labels)
        for name in set(names) - undecided_rows(log_probs, zoo):
            assert_close(result[name].sel(pooling=pooling), expected[name], f"{name}, {pooling}")
    for pooling, name in [("single", "nll"), ("single", "accuracy"), ("vote", "accuracy")]:
        expected = twin.evaluate(zoo.logits + shift, zoo.weights, zoo.labels, pooling)
        assert_close(result[name].sel(pooling=pooling), expected[name], f"{name}, {pooling}")


@pytest.mark.parametrize("analysis", [ed.evaluate, ed.calibrate])
@pytest.mark.parametrize(
    ("rule", "groups"), [("thirds", [[1, 4], [0, 2], [3]]), ("thresholds", [[1], [0, 2, 3, 4], []])]
)
def test_frequency_groups_average_their_classes(analysis, rule, groups):
    logits, labels = correlated(3, 200, 5)
    labels[labels == 2] = 0  # so class 2 has no accuracy
    store = ed.LogitStore.from_arrays(logits, labels, train_counts=[20, 101, 20, 20, 100])
    by_class = analysis(store, metrics="accuracy", per="class")["accuracy"]
    result = analysis(store, metrics="accuracy", per="frequency", frequency=rule)["accuracy"]
    for name, group in zip(["head", "medium", "tail"], groups, strict=True):
        expected = by_class[..., group].mean("class") if group else np.nan
        assert_close(result.sel(frequency=name), expected, name)


@pytest.mark.parametrize("pooling", ["logit", "prob"])
@pytest.mark.parametrize(("scale", "skew"), [(1, 1), (1, 0), (0.05, 1), (20, 1), (1, -1), (1, 4)])
def test_temperature_and_tau_match_scipy(pooling, scale, skew):
    store, ensemble = made_up(scale, skew), Predictors.unweighted([np.arange(5)]).under([POOLINGS[pooling]])
    logits, labels = (store.to_xarray("val")[name].values for name in ("logits", "labels"))
    evidence = FitData(split_data(store, "val"), labels, plain.balancing(labels)[None], Resources.checked())
    found = fit_with_tau(evidence, ensemble, fit_temperatures(evidence, ensemble)[0], -LOG_PRIOR)
    log_probs = twin.pool(logits, np.ones(5), pooling)
    expected = plain.temperature_and_tau(log_probs, labels, plain.balancing(labels), -LOG_PRIOR)
    assert (1 / found.betas.item(), found.taus.item()) == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_select_undoes_the_skew_of_real_models_from_val_alone(resnets):
    logits, labels = resnets
    store = long_tailed(logits / 2 + LOG_PRIOR, labels)
    options = {"splits": "test", "metrics": "accuracy"}
    assert ed.evaluate(store, poolings="prob", **options)["accuracy"].item() == pytest.approx(0.642, abs=5e-4)
    assert ed.evaluate(store, poolings="logit", tau=1, **options)["accuracy"].item() == pytest.approx(0.9474)
    recipe = ed.select(store, metric="balanced_accuracy", fit="val")
    assert accuracy_on_test(recipe, store) >= 0.90
    blind = ed.select(store.sel(split="val"), metric="balanced_accuracy", fit="val")
    assert blind.to_json() == recipe.to_json()


def test_select_does_not_harm_models_that_have_no_skew(resnets):
    store = long_tailed(*resnets)
    average = ed.evaluate(store, splits="test", metrics="accuracy", poolings="prob")["accuracy"].item()
    assert accuracy_on_test(ed.select(store, metric="balanced_accuracy"), store) >= average - 0.01


@pytest.mark.parametrize(
    "prior", [np.arange(1, 11), {c: c + 1 for c in range(9, -1, -1)}, pd.Series(np.arange(1, 11))[::-1]]
)
def test_a_target_prior_reweights_the_fit(prior):
    store = made_up()
    val = store.to_xarray("val")
    labels, log_probs = val["labels"].values, twin.pool(val["logits"], np.ones(5), "logit")
    expected, _ = plain.temperature(log_probs, labels, (labels + 1) * plain.balancing(labels))
    result = ed.calibrate(store, target_prior=prior, poolings="logit")
    assert result["temperature"].item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("analysis", [ed.calibrate, ed.select])
def test_doubtful_fits_warn(analysis):
    with pytest.warns(UserWarning, match="far from that of 'test'.*target_prior="):
        analysis(made_up())
    with pytest.warns(UserWarning, match="'val' has no example of '9'"):
        analysis(made_up(val=[*VAL[:9], 0]), target_prior="uniform")


@pytest.mark.parametrize(
    ("analysis", "counts", "options", "message"),
    [
        (ed.evaluate, None, {"tau": 1}, "tau= needs the number of training examples.*train_counts="),
        (ed.evaluate, None, {"per": "frequency"}, "per='frequency' needs the number of training examples"),
        (ed.evaluate, [5, 0, 1], {"tau": 1}, "0 for '1'"),
        (ed.evaluate, [5, 2, 1], {"tau": np.nan}, "tau= must be a number"),
        (ed.calibrate, None, {"target_prior": "uniformm"}, "Did you mean 'uniform'"),
        (ed.calibrate, None, {"target_prior": [1, 1]}, "each of the 3 classes"),
        (ed.calibrate, None, {"target_prior": [1, 0, 0]}, "at least two"),
        (ed.calibrate, None, {"target_prior": {"0": 1, "1": 1}}, "nothing for '2'"),
    ],
)
def test_bad_options_are_refused(analysis, counts, options, message):
    with pytest.raises(ValueError, match=message):
        analysis(ed.LogitStore.from_arrays(*correlated(2, 30, 3), train_counts=counts), **options)
