import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax, logsumexp

import ensemble_diag as ed
from tests import twin
from tests.zoos import assert_close, correlated, zoos

META = {"net": list("aaabbbb"), "seed": [0, 1, 2, 0, 1, 2, 3]}
FAMILIES = [[0, 1, 2]] * 3 + [[3, 4, 5, 6]] * 4


@pytest.fixture(scope="module")
def zoo():
    logits, labels = correlated(7, 90, 6, scale=2)
    return logits, labels, ed.LogitStore.from_arrays(logits, labels, meta=META)


@pytest.mark.parametrize("per", [None, "class", "example"])
@pytest.mark.parametrize(
    ("loss", "estimator"),
    [
        ("nll", "plugin"),
        ("nll", "jackknife"),
        ("brier", "plugin"),
        ("brier", "jackknife"),
        ("zero_one", "plugin"),
    ],
)
def test_every_term_matches_its_definition(zoo, loss, estimator, per):
    logits, labels, store = zoo
    members, weights = [1, 3, 6], [0.5, 0.2, 0.3]
    poolings = ["prob", "logit"] + ["vote"] * (loss == "zero_one")
    blend = {"blend": dict(zip(store.models.index[members], weights, strict=True))}
    result = ed.decompose(store, blend, loss=loss, estimator=estimator, per=per, poolings=poolings)

    estimate = twin.jackknifed if estimator == "jackknife" else twin.bias_and_variance
    bias, variance = np.average([estimate(logits[FAMILIES[m]], labels, loss) for m in members], 0, weights)
    each = [twin.loss_by_example(logits[[m]], [1], labels, loss, "logit") for m in members]
    member_loss = np.average(each, 0, weights)
    reduce = {
        None: np.mean,
        "class": lambda x: np.bincount(labels, x) / np.bincount(labels),
        "example": np.array,
    }[per]
    for pooling in poolings:
        ensemble_loss = twin.loss_by_example(logits[members], weights, labels, loss, pooling)
        expected = {
            "member_loss": member_loss,
            "ensemble_loss": ensemble_loss,
            "gap": member_loss - ensemble_loss,
            "bias": bias,
            "variance": variance,
            "residual": member_loss - bias - variance,
        }
        for name, values in expected.items():
            assert_close(result[name].sel(pooling=pooling), reduce(values), f"{name}, {pooling}")


@given(zoos(least=2, scales=(0.01, 1, 3, 10, 30)))
def test_diversity_and_dependency_are_divergences(zoo):
    result = ed.decompose(zoo.store(), zoo.ensemble(), poolings="prob")
    logs, shares = log_softmax(zoo.logits.astype(float), -1), zoo.weights / zoo.weights.sum()
    true = logs[:, np.arange(len(zoo.labels)), zoo.labels]
    assert_close(result["diversity"], -logsumexp(np.tensordot(shares, logs, 1), -1).mean())
    assert_close(result["dependency"], np.mean(logsumexp(true, 0, shares[:, None]) - shares @ true))


CENTROIDS = {"nll": "logit", "brier": "prob", "zero_one": "vote"}


@given(zoos(least=2), st.sampled_from(list(CENTROIDS)))
def test_the_terms_add_up_and_a_whole_family_pooled_as_its_centroid_has_its_bias(zoo, loss):
    store = zoo.store()
    ensembles = {
        "blend": dict(zip(store.models.index, zoo.weights, strict=True)),
        "family": store.models.index,
    }
    poolings = ["logit", "prob", "vote"] if loss == "zero_one" else ["logit", "prob"]
    result = ed.decompose(store, ensembles, loss=loss, poolings=poolings, per="example")
    assert_close(result.bias + result.variance - result.gap + result.residual, result.ensemble_loss)
    if loss == "nll":
        assert result.diversity.min() >= 0
        assert result.dependency.min() >= 0
        losses = result.ensemble_loss
        assert_close(
            result.diversity - result.dependency, losses.sel(pooling="prob") - losses.sel(pooling="logit")
        )
    family = result.sel(ensemble="family", pooling=CENTROIDS[loss])
    assert_close(family.bias, family.ensemble_loss)
    assert_close(family.variance, family.gap)
    assert_close(family.residual, 0)


@given(zoos())
def test_identical_members_have_no_gap(zoo):
    store = ed.LogitStore.from_arrays(zoo.logits[[0, 0, 0]], zoo.labels, kind="logits", label_base=0)
    result = ed.decompose(store)
    assert_close(result.gap, 0)
    assert result.gap.min() >= 0


def test_the_residual_averages_to_zero_over_subsets(zoo):
    residual = ed.decompose(zoo[2], ed.ensembles.subsets(zoo[2], 2, by="net")).residual
    assert np.abs(residual).max() > 1e-3
    assert_close(residual.groupby("net").mean(), 0)


def test_three_members_worked_by_hand():
    store = ed.LogitStore.from_arrays(
        [[[4, 0], [0, 1]], [[0, 1], [0, 2]], [[0, 1], [1, 0]]], [0, 1], kind="logits"
    )
    terms = ["member_loss", "gap", "ensemble_loss"]
    nll, brier = ed.decompose(store, poolings="logit"), ed.decompose(store, loss="brier", poolings="prob")
    assert_close([nll[term].item() for term in terms], [0.733021, 0.318651, 0.414370])
    assert_close([brier[term].item() for term in terms], [0.563401, 0.180810, 0.382591])


def test_the_brier_gap_of_logit_pooling_can_be_negative():
    store = ed.LogitStore.from_arrays([[[0, 0]], [[0, 10]]], [0], kind="logits")
    assert_close(ed.decompose(store, loss="brier", poolings="logit").gap, -0.723409)


@pytest.mark.parametrize(("loss", "centroid"), [("nll", "logit"), ("brier", "prob")])
def test_without_labels_only_the_label_free_terms_are_given(zoo, loss, centroid):
    logits, _, store = zoo
    labelled = ed.decompose(store, loss=loss)
    unlabelled = ed.decompose(ed.LogitStore.from_arrays(logits, meta=META), loss=loss)
    expected = xr.full_like(labelled, np.nan)
    expected["gap"], expected["variance"] = (
        labelled.gap.where(labelled.pooling == centroid),
        labelled.variance,
    )
    if loss == "nll":
        expected["diversity"] = labelled.diversity
    xr.testing.assert_allclose(unlabelled, expected, atol=1e-6)


def test_a_family_of_one_has_no_bias_or_variance(zoo):
    store = zoo[2].sel(model=zoo[2].models.index[:4])
    with pytest.warns(UserWarning, match="family=") as caught:
        result = ed.decompose(store)
    assert len(caught) == 1
    assert result.attrs["family"] == "models equal in net"
    undefined = result.sel(ensemble="all", pooling="logit", split="test").isnull()
    assert {name for name in result if undefined[name]} == {"bias", "variance", "residual"}

    whole = ed.decompose(store, family=[])
    assert whole.attrs["family"] == "all models"
    assert whole.bias.notnull().all()
