"""Which models are said to be at chance, on import and in the report, when classes are unbalanced."""

import numpy as np
import pytest

import ensemble_diag as ed
from ensemble_diag.reporting.models import Fault, at_chance
from ensemble_diag.store import split_data
from ensemble_diag.store.review import agreement

SKEWED, RARE = [0.7, 0.1, 0.1, 0.1], [0.97, 0.03]


def drawn(mix, size=3000):
    """Labels, and a function that gives the calibrated logits of a model of some strength."""
    rng = np.random.default_rng(0)
    labels = rng.choice(len(mix), size, p=mix)

    def model(strength):
        evidence = rng.normal(size=(size, len(mix))) + strength * np.eye(len(mix))[labels]
        return strength * evidence + np.log(mix)

    return labels, model


def faults(labels, **logits):
    store = ed.LogitStore.from_arrays(logits, labels, kind="logits")
    found = at_chance(split_data(store, "test"))
    return {store.models.index[model]: fault for model, fault in found.items()}


@pytest.mark.filterwarnings("error")
def test_a_model_that_favours_the_rare_classes_raises_no_alarm():
    labels, model = drawn(SKEWED)
    fair = model(1.45) - 1.6 * np.log(SKEWED)
    right = fair.argmax(1) == labels
    assert right.mean() == pytest.approx(0.51, abs=0.03)
    assert np.mean([right[labels == each].mean() for each in range(4)]) == pytest.approx(0.68, abs=0.03)
    assert faults(labels, usual=model(1.45), fair=fair) == {}


@pytest.mark.filterwarnings("error")
def test_a_model_that_never_predicts_the_rare_class_raises_no_alarm():
    labels, model = drawn(RARE, 10_000)
    assert faults(labels, good=model(2.5), timid=model(1) - [0, 20]) == {}


@pytest.mark.parametrize("mix", [SKEWED, RARE, [0.25] * 4])
@pytest.mark.parametrize(
    "spoilt",
    [
        lambda logits: np.roll(logits, 1, axis=0),
        lambda logits: np.roll(logits, 1, axis=1),
        lambda logits: 0 * logits + logits.mean(0),
    ],
    ids=["rows", "classes", "constant"],
)
def test_a_useless_model_is_flagged(mix, spoilt):
    labels, model = drawn(mix)
    with pytest.warns(UserWarning, match="'bad' is at chance level"):
        found = faults(labels, good=model(2), bad=spoilt(model(2)))
    assert found.keys() == {"bad"}
    assert found["bad"] in (Fault.CHANCE, Fault.PERMUTED)


def test_two_swapped_classes_are_flagged():
    labels, model = drawn(SKEWED)
    with pytest.warns(UserWarning, match="'bad'"):
        assert faults(labels, good=model(2), bad=model(2)[:, [1, 0, 2, 3]]) == {"bad": Fault.PERMUTED}


@pytest.mark.parametrize("weighted", [False, True])
def test_the_z_score_of_a_useless_model_is_standard_normal(weighted):
    rng = np.random.default_rng(0)
    weights = rng.exponential(size=500) if weighted else None

    def z_score():
        logits = rng.normal(size=(500, 4)) * [0.2, 1, 2, 3] + np.log(SKEWED)
        return agreement(
            lambda start, stop: logits[start:stop], rng.choice(4, 500, p=SKEWED), 4, weights
        ).z_score

    scores = [z_score() for _ in range(500)]
    assert np.mean(scores) == pytest.approx(0, abs=0.15)
    assert np.std(scores) == pytest.approx(1, abs=0.1)
