from itertools import combinations

import numpy as np
import pytest
from scipy import stats
from scipy.special import ndtr, ndtri

import ensemble_diag as ed
from tests import twin
from tests.analysis.results import add_split, assert_survives_netcdf
from tests.zoos import assert_close, correlated

LOGITS, LABELS = correlated(5, 200, 4)
NOISE = np.random.default_rng(1).normal(size=(5, 90, 4)) * np.arange(1, 6)[:, None, None]
SHIFTED = (LOGITS[:, :90] + NOISE).astype(np.float32)


def probit(rates, size):
    return ndtri(np.clip(rates, 0.5 / size, 1 - 0.5 / size))


def points(logits, labels):
    guesses = logits.argmax(-1)
    agreements = [np.mean(one == two) for one, two in combinations(guesses, 2)]
    rates = {"accuracy": np.mean(guesses == labels, 1), "agreement": agreements}
    return {name: probit(values, len(labels)) for name, values in rates.items()}


def nested(accuracies, size=20_000):
    """Each model errs on the first examples, so a pair's disagreement is its difference in accuracy."""
    wrong = np.arange(size) < np.round((1 - accuracies[:, None]) * size)
    return 3 * np.eye(2)[wrong.astype(int)], np.zeros(size, int)


def test_a_known_line_is_found():
    known = np.linspace(0.2, 1.6, 6)
    store = ed.LogitStore.from_arrays(*nested(ndtr(known)))
    add_split(store, "fog", *nested(ndtr(0.8 * known - 0.5)))
    result = ed.shift(store)[["accuracy_slope", "accuracy_intercept", "accuracy_r2"]]
    np.testing.assert_allclose(result.sel(split="fog").to_dataarray(), [0.8, -0.5, 1], atol=1e-3)
    assert_close(result.sel(split="test").to_dataarray(), [1, 0, 1])


@pytest.mark.parametrize("labelled", [True, False])
def test_lines_and_estimates_match_the_twin(labelled, tmp_path):
    logits = LOGITS.copy()
    logits[0] = 5 * np.eye(4)[LABELS]  # an accuracy of 1 has no probit until it is clipped
    store, poolings = ed.LogitStore.from_arrays(logits, LABELS), ["single", "logit", "prob", "vote"]
    add_split(store, "fog", SHIFTED, LABELS[:90] if labelled else None)
    result = ed.shift(store, [[1, 2, 2, 3]], splits="fog", poolings=poolings)
    x, y = points(logits, LABELS), points(SHIFTED, LABELS[:90])
    lines = {name: stats.linregress(x[name], y[name]) for name in x}
    for name, line in lines.items():
        expected = [line.slope, line.intercept, line.rvalue**2] if labelled or name == "agreement" else np.nan
        assert_close([result[f"{name}_{part}"].item() for part in ("slope", "intercept", "r2")], expected)

    def accuracies(logits):
        labels = LABELS[: logits.shape[1]]
        return [twin.evaluate(logits[1:4], [1, 2, 1], labels, pooling)["accuracy"] for pooling in poolings]

    line = lines["agreement"]
    single = np.average(ndtr(line.slope * x["accuracy"][1:4] + line.intercept), weights=[1, 2, 1])
    pooled = ndtr(line.slope * probit(accuracies(logits)[1:], 200) + line.intercept)
    assert_close(result["estimated_accuracy"][0, 0], [single, *pooled])
    assert_close(result["accuracy"][0, 0], accuracies(SHIFTED) if labelled else np.nan)
    assert_survives_netcdf(result, tmp_path)


@pytest.mark.parametrize("poolings", ["single", "prob"])
def test_models_that_lack_the_split_are_left_out(poolings):
    store = ed.LogitStore.from_arrays(LOGITS, LABELS)
    add_split(store, "fog", SHIFTED[:4], LABELS[:90])
    with pytest.warns(UserWarning, match="split 'fog' lacks"):
        result = ed.shift(store, [[0, 1], [3, 4]], poolings=poolings).sel(split="fog")
    x, y = points(LOGITS[:4], LABELS), points(SHIFTED[:4], LABELS[:90])
    assert_close(result["agreement_slope"], stats.linregress(x["agreement"], y["agreement"]).slope)
    for name in ("accuracy", "estimated_accuracy"):
        assert result[name].isnull().values.ravel().tolist() == [False, True]


def test_identical_models_have_no_line():
    store = ed.LogitStore.from_arrays(LOGITS[[0, 0, 0]], LABELS)
    add_split(store, "fog", SHIFTED[[0, 0, 0]])
    result = ed.shift(store)
    assert result["agreement_r2"].isnull().all()
    assert result["estimated_accuracy"].isnull().all()


def test_plain_messages():
    store = ed.LogitStore.from_arrays(LOGITS[:2], LABELS)
    with pytest.raises(ValueError, match="second split besides 'test'"):
        ed.shift(store)
    add_split(store, "fog", SHIFTED)
    with pytest.raises(ValueError, match=r"at least 3 models .* there are 2"):
        ed.shift(store)
    with pytest.raises(ValueError, match="'fog' has no labels"):
        ed.shift(store, reference="fog")
    with pytest.raises(ValueError, match="Did you mean 'test'"):
        ed.shift(store, reference="tset")


@pytest.mark.parametrize(
    ("labelled", "bare", "reference"),
    [
        (["clean"], ["fog"], "clean"),
        (["fog", "val"], [], "val"),
        (["val", "test"], [], "test"),
        (["fog", "snow"], [], None),
    ],
)
@pytest.mark.parametrize("analysis", [ed.shift, ed.detect])
def test_the_default_reference(analysis, labelled, bare, reference):
    store = ed.LogitStore()
    for split in labelled + bare:
        for name, logits in zip("abc", SHIFTED, strict=False):
            store.add(name, logits, labels=LABELS[:90] if split in labelled else None, split=split)
    if reference:
        assert analysis(store, poolings="prob").attrs["reference"] == reference
    else:
        with pytest.raises(ValueError, match="reference="):
            analysis(store)


def test_a_test_split_without_labels_is_estimated_from_the_labelled_one():
    store = ed.LogitStore.from_arrays(SHIFTED)
    add_split(store, "val", LOGITS, LABELS)
    assert ed.shift(store).attrs["reference"] == "val"
    assert ed.detect(store, poolings="prob").attrs["reference"] == "test"
