"""`compare`, `mcnemar` and the report draw one conclusion from the same examples."""

from itertools import product

import numpy as np
import pytest
from scipy.stats import binomtest

import ensemble_diag as ed
from ensemble_diag.analysis.inference import Design
from ensemble_diag.reporting.estimates import Change, Verdict

EXAMPLES = 200
COUNTS = [(0, 0), (4, 0), (0, 5), (6, 0), (1, 7), (9, 2), (10, 2), (14, 5), (20, 21), (15, 40)]


def disagreeing(logit_only, prob_only):
    """Three models whose poolings differ on just so many examples. Their vote sides with prob pooling."""
    scores = np.full((3, EXAMPLES), 2.0)
    scores[:, :logit_only] = np.array([[9, -2, -2]]).T
    scores[:, logit_only : logit_only + prob_only] = np.array([[-9, 2, 2]]).T
    scores[:, -30:] *= -1
    logits = np.stack([0 * scores, scores], -1)
    return ed.LogitStore.from_arrays(logits, np.ones(EXAMPLES, int), kind="logits", label_base=0)


def exact(first, second):
    return binomtest(first, first + second).pvalue if first + second else 1


@pytest.mark.parametrize(("logit_only", "prob_only"), COUNTS)
@pytest.mark.parametrize("pooling", [None, "prob", "vote"])
def test_a_pair_is_never_surer_than_the_exact_test(logit_only, prob_only, pooling):
    store, expected = disagreeing(logit_only, prob_only), exact(logit_only, prob_only)
    options = {"baseline": [0], "pooling": pooling, "n_boot": 200} if pooling else {}
    found = ed.compare(store, [range(3)], metrics="accuracy", **options).squeeze()
    assert abs(found["difference"].item()) * EXAMPLES == pytest.approx(abs(logit_only - prob_only))
    assert ed.mcnemar(store, [range(3)])["p_value"].item() == pytest.approx(expected)
    assert found["p_value"] >= expected - 1e-12
    is_clear = expected < 0.05
    assert (found["p_value"] < 0.05) == is_clear
    assert (found["verdict"] != "inconclusive") == is_clear
    assert (found["ci_low"] * found["ci_high"] > 0) == is_clear


@pytest.mark.parametrize("counts", COUNTS)
def test_the_report_has_the_interval_of_compare(counts):
    found = ed.compare(disagreeing(*counts), [range(3)], metrics="accuracy")
    change = paired(*counts)
    expected = [found[name].item() for name in ("difference", "ci_low", "ci_high")]
    assert [change.value, change.low, change.high] == pytest.approx(expected)


def paired(first, second):
    rows = np.arange(EXAMPLES)
    return Change.paired(
        "accuracy", 1.0 * (rows < first), 1.0 * (rows >= EXAMPLES - second), Design(EXAMPLES)
    )


def test_the_report_calls_what_the_exact_test_calls():
    for first, second in product(range(25), repeat=2):
        clear = Verdict.BETTER if first > second else Verdict.WORSE
        assert paired(first, second).verdict == (clear if exact(first, second) < 0.05 else Verdict.UNCLEAR)


def test_with_a_rare_class_one_decision_is_worth_more():
    labels = (np.arange(1000) < 50) * 1
    store = ed.LogitStore.from_arrays(
        np.eye(2)[labels] * np.array([2.0, 3.0])[:, None, None], labels, kind="logits"
    )
    found = ed.compare(store, [[0]], baseline=[1], metrics=["accuracy", "f1"])
    assert found["ci_high"].values.ravel() == pytest.approx([3 / 1000, 3 * 0.25 / 50])


def test_four_examples_to_none_reach_back_to_the_exact_interval():
    found = ed.compare(disagreeing(4, 0), [range(3)], metrics="accuracy")
    assert found["p_value"].item() == pytest.approx(0.125)
    assert found["ci_low"].item() == pytest.approx(
        (2 * binomtest(4, 4).proportion_ci().low - 1) * 4 / EXAMPLES
    )


@pytest.mark.parametrize("metric", ["accuracy", "f1"])
def test_no_discordant_example_is_no_proof_of_no_difference(metric):
    found = ed.compare(disagreeing(0, 0), [range(3)], metrics=metric)
    assert [found["ci_low"].item(), found["ci_high"].item()] == pytest.approx([-3 / EXAMPLES, 3 / EXAMPLES])
