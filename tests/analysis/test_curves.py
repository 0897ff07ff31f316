import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import ensemble_diag as ed
from tests import twin
from tests.analysis.results import add_split, all_nan, assert_survives_netcdf, half_as_many
from tests.zoos import assert_close, correlated, undecided, zoos

LOGITS, LABELS = correlated(3, 100, 4)


def sums(log_probs, labels):
    right, bins = log_probs.argmax(-1) == labels, twin.confidence_bins(log_probs)
    size, risks = len(labels), np.append(np.nan, twin.risks(right, twin.sureness(log_probs)))
    counts = np.arange(101) * size // 100
    return {
        "bin_count": np.bincount(bins, minlength=15),
        "bin_confidence": np.bincount(bins, np.exp(log_probs.max(-1)), 15),
        "bin_accuracy": np.bincount(bins, right, 15),
        "risk": risks[counts],
        "oracle_accuracy": 1 - np.nan_to_num(risks[size - counts]) * (size - counts) / size,
    }


def expected_curves(zoo, pooling):
    if pooling == "single":
        each = [sums(twin.pool(member[None], [1], "logit"), zoo.labels) for member in zoo.logits]
        found = {name: np.average([one[name] for one in each], 0, zoo.weights) for name in each[0]}
    else:
        found = sums(twin.pool(zoo.logits, zoo.weights, pooling), zoo.labels)
    with np.errstate(invalid="ignore"):
        return found | {name: found[name] / found["bin_count"] for name in ("bin_confidence", "bin_accuracy")}


@half_as_many
@given(zoos(), st.sampled_from(["single", "logit", "prob"]))
def test_curves_match_the_twin(zoo, pooling):
    result = ed.curves(zoo.store(), zoo.ensemble(), poolings=pooling)
    open_questions = undecided(zoo, pooling)
    for name, expected in expected_curves(zoo, pooling).items():
        if ("ece" if name.startswith("bin") else "aurc") not in open_questions:
            assert_close(result[name][0, 0, 0], expected, name)


def test_curves_add_up_to_the_metrics():
    store, poolings = ed.LogitStore.from_arrays(LOGITS, LABELS), ["logit", "prob"]
    result, scores = ed.curves(store, poolings=poolings), ed.evaluate(store, metrics="all", poolings=poolings)
    excess = result["bin_count"] * abs(result["bin_accuracy"] - result["bin_confidence"])
    assert_close(excess.sum("bin") / 100, scores["ece"])
    assert_close(result["risk"].mean("fraction"), scores["aurc"])
    assert_close(result["oracle_accuracy"].sel(fraction=0), scores["accuracy"])


def test_tied_examples_share_their_mistakes():
    store = ed.LogitStore.from_arrays([[[2.0, 0.0]] * 5], [1, 0, 0, 0, 0])
    result = ed.curves(store, [[0]], fractions=[0.2, 0.5, 1])
    assert_close(result["risk"], 0.2)
    assert_close(result["oracle_accuracy"], [0.84, 0.88, 1])


def test_missing_labels_and_models_give_nan(tmp_path):
    store = ed.LogitStore.from_arrays(LOGITS, LABELS)
    add_split(store, "new", LOGITS)
    add_split(store, "some", LOGITS[:2], LABELS)
    with pytest.warns(UserWarning, match="split 'some' lacks"):
        result = ed.curves(store, {"two": [0, 1], "three": [0, 1, 2]})
    assert all_nan(result.sel(split="new"))
    assert all_nan(result.sel(split="some", ensemble="three"))
    two = result.sel(ensemble="two")
    xr.testing.assert_allclose(two.sel(split="some", drop=True), two.sel(split="test", drop=True))
    assert_survives_netcdf(result, tmp_path)


@pytest.mark.parametrize("fractions", [[], [10], [-0.1], [np.nan], ["half"]])
def test_fractions_are_from_0_to_1(fractions):
    with pytest.raises(ValueError, match="from 0 to 1"):
        ed.curves(ed.LogitStore.from_arrays(LOGITS, LABELS), fractions=fractions)


def test_a_vote_has_no_curves():
    with pytest.raises(ValueError, match="no pooling 'vote'"):
        ed.curves(ed.LogitStore.from_arrays(LOGITS, LABELS), poolings="vote")
