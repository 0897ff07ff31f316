"""`tau` and `per` mean in every analysis what they mean in `evaluate`."""

from functools import partial

import numpy as np
import pytest
import xarray as xr
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

import ensemble_diag as ed
from tests.zoos import correlated

COUNTS = np.array([900, 300, 100, 30, 10, 5])
SHIFT = -np.log(COUNTS / COUNTS.sum())
LOGITS, LABELS = correlated(3, 600, 6)
SITES = np.array(["north", "south"])[np.random.default_rng(0).integers(2, size=600)]


def store_of(logits):
    store = ed.LogitStore.from_arrays(logits, LABELS, kind="logits", train_counts=COUNTS)
    store.annotate("test", site=SITES)
    return store


STORE, ADJUSTED = store_of(LOGITS - SHIFT), store_of(LOGITS - SHIFT / 2)


@pytest.mark.parametrize(
    "call",
    [
        partial(ed.predict, pooling="logit"),
        partial(ed.curves, poolings=["single", "logit"]),
        partial(ed.conformal, poolings=["single", "logit"]),
        partial(ed.conformal, poolings="logit", by_class=True, per="class"),
        partial(ed.abstain, max_error=0.4, poolings="logit"),
        lambda store, **tau: ed.compare(store, baseline="single", **tau).drop_vars("verdict"),
    ],
)
def test_tau_is_an_offset_to_the_logits(call):
    found = call(STORE, tau=0.5)
    xr.testing.assert_allclose(found, call(ADJUSTED), atol=1e-4)
    assert found.attrs["tau"] == 0.5


def test_tau_follows_pooling_in_mcnemar():
    accuracy = ed.evaluate(STORE, metrics="accuracy", poolings=["logit", "prob"], tau=1)["accuracy"]
    found = ed.mcnemar(STORE, tau=1)
    lead = 600 * (accuracy.sel(pooling="logit") - accuracy.sel(pooling="prob"))
    np.testing.assert_allclose(found["logit_only"] - found["prob_only"], lead, atol=1e-6)
    assert not found.equals(ed.mcnemar(STORE))


def test_tau_follows_a_recipe():
    recipe = ed.select(STORE, method="greedy")
    true = ed.predict(STORE, recipe, tau=1).values[np.arange(600), LABELS]
    expected = ed.evaluate(STORE, recipe, metrics="nll", tau=1)["nll"].item()
    assert -np.log(true).mean() == pytest.approx(expected, rel=1e-5)


def test_a_temperature_is_fitted_with_tau_in_place():
    pooled = LOGITS.mean(0) - SHIFT
    best = minimize_scalar(lambda beta: -log_softmax(beta * pooled + SHIFT, 1)[np.arange(600), LABELS].mean())
    found = ed.calibrate(STORE, [[0, 1, 2]], fit="test", metrics="nll", poolings="logit", tau=1)
    assert (found["temperature"].item(), found["nll"].item()) == pytest.approx((1 / best.x, best.fun), 1e-4)
    with pytest.raises(ValueError, match="tau"):
        ed.calibrate(STORE, order="joint", tau=1)


@pytest.mark.parametrize("per", ["class", "frequency", "site"])
def test_differences_are_broken_down_as_scores_are(per):
    found = ed.compare(STORE, [[0, 1, 2]], baseline="single", per=per)
    scores = ed.evaluate(STORE, [[0, 1, 2]], per=per)
    for metric in found["metric"].values:
        expected = scores[metric].sel(pooling="logit") - scores[metric].sel(pooling="single")
        np.testing.assert_allclose(found["difference"].sel(metric=metric), expected, atol=1e-5)
    assert list(found[per]) == list(scores[per])
    assert len(ed.summary(found)) == 3 * found.sizes[per]


def test_a_cell_has_the_interval_of_its_examples_alone():
    found = ed.compare(STORE, per="site").sel(site="north", drop=True)
    alone = ed.LogitStore.from_arrays((LOGITS - SHIFT)[:, SITES == "north"], LABELS[SITES == "north"])
    for name in ("ci_low", "ci_high", "p_value"):
        np.testing.assert_allclose(found[name], ed.compare(alone)[name], atol=1e-5)


@pytest.mark.parametrize("options", [{"per": "example"}, {"per": "class", "metrics": "f1"}])
def test_a_breakdown_without_an_interval_is_refused(options):
    with pytest.raises(ValueError, match="per"):
        ed.compare(STORE, **options)
