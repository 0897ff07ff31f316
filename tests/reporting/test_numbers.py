"""The quoted numbers, against plain NumPy."""

import re
from itertools import combinations

import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, logsumexp
from scipy.stats import binomtest

import ensemble_diag as ed
from tests.reporting.stores import noisy, store_of


def pool(logits, pooling):
    logs = log_softmax(np.asarray(logits, float), -1)
    return log_softmax(logs.mean(0) if pooling == "logit" else logsumexp(logs, 0), -1)


def right(logs, labels):
    return 100.0 * (logs.argmax(-1) == labels)


def nll(logs, labels):
    return -log_softmax(logs, -1)[..., np.arange(len(labels)), labels]


def interval(values, digits):
    reach = 1.96 * values.std() / np.sqrt(len(values))
    return pytest.approx(values.mean() + np.array([0, -reach, reach]), abs=0.6 * 10**-digits)


@pytest.fixture(scope="module")
def pooling(long_tailed):
    logits, labels = long_tailed[2]["val"]
    return min(["logit", "prob"], key=lambda name: nll(pool(logits, name), labels).mean())


def test_gain(long_tailed, pooling):
    page, _, splits = long_tailed
    logits, labels = splits["test"]
    pooled = pool(logits, pooling)
    accuracy, alone = right(pooled, labels), right(logits, labels).mean(0)
    assert page.numbers("gain", "gives", 2) == pytest.approx([accuracy.mean(), alone.mean()], abs=0.06)
    assert page.numbers("gain", "That is better in accuracy by") == interval(accuracy - alone, 2)
    assert page.numbers("gain", "better in NLL by") == interval(
        nll(logits, labels).mean(0) - nll(pooled, labels), 3
    )
    best = nll(logits, labels).mean(1).argmin()
    after = f"“{'abcdef'[best]}”, it is better in accuracy by"
    assert page.numbers("gain", after) == interval(accuracy - right(logits[best], labels), 2)


def test_pooling(long_tailed):
    page, _, splits = long_tailed
    logits, labels = splits["test"]
    logit, prob = (nll(pool(logits, name), labels) for name in ("logit", "prob"))
    assert page.numbers("pooling", "worse in NLL by") == interval(logit - prob, 3)
    members = nll(logits, labels).mean()
    terms = [members - logit.mean(), members - prob.mean()]
    assert page.numbers("pooling", "diversity", 2) == pytest.approx(terms, abs=6e-4)


def test_size(long_tailed, pooling):
    page, _, splits = long_tailed
    logits, labels = splits["test"]
    size, share = page.numbers("size", "Using", 2)
    one, some, everyone = (
        np.mean([nll(pool(members, pooling), labels) for members in combinations(logits, count)], 0)
        for count in (1, int(size), 6)
    )
    assert share == pytest.approx(100 * (one - some).mean() / (one - everyone).mean(), abs=0.6)
    ends = re.search(r"Using.* in NLL [^(]*\(([\d.]+) to ([\d.]+)", page.says("size")).groups()
    low, high = map(float, ends)
    assert [(low + high) / 2, low, high] == interval(some - everyone, 3)


def test_calibration(long_tailed, pooling):
    page, _, splits = long_tailed
    (val, val_labels), (test, labels) = ((pool(splits[s][0], pooling), splits[s][1]) for s in ("val", "test"))
    weights = 1 / np.bincount(val_labels)[val_labels]
    fitted = minimize_scalar(lambda t: weights @ nll(val / t, val_labels), bounds=(0.1, 10)).x
    change = page.numbers("calibration", "with a temperature it is better in NLL by")
    assert change == interval(nll(test, labels) - nll(test / fitted, labels), 3)


def served(long_tailed, split):
    page, store, _ = long_tailed
    return np.log(page.recipe().predict_proba(store, split=split).values)


def test_tail(long_tailed):
    page, _, splits = long_tailed
    labels = splits["test"][1]
    hits = right(served(long_tailed, "test"), labels)
    head, _, tail = np.reshape([hits[labels == each].mean() for each in range(6)], (3, 2)).mean(1)
    assert page.numbers("tail", "gets", 1) == pytest.approx([tail], abs=0.06)
    assert page.numbers("tail", "Accuracy is", 1) == pytest.approx([abs(tail - head)], abs=0.06)


def test_a_recipe_that_helps_most_between_head_and_tail_says_so(read):
    store = ed.demo_store().sel(loss="erm", split=["val", "test"])
    data = store.to_xarray("test")
    logits, labels = data["logits"].values, data["labels"].values
    page = read(store, "gain", "tail")
    plain = pool(logits, "logit" if "Averaging the logits" in page.says("gain") else "prob")
    probs = page.recipe().predict_proba(store, split="test").values
    gain = (right(probs, labels) - right(plain, labels))[np.isin(labels, [4, 5, 6])].mean()
    assert page.numbers("tail", "between, it is better in accuracy by", 1) == pytest.approx([gain], abs=0.06)


def test_shift(long_tailed):
    page, _, splits = long_tailed
    home, away = (right(served(long_tailed, name), splits[name][1]) for name in ("test", "fog"))
    change, reach = home.mean() - away.mean(), 1.96 * np.sqrt(home.var() / len(home) + away.var() / len(away))
    assert page.numbers("shift", "so it is worse in accuracy by") == pytest.approx(
        [change, change - reach, change + reach], abs=0.1
    )


def test_the_opening(long_tailed):
    page, _, splits = long_tailed
    labels, logs = splits["test"][1], served(long_tailed, "test")
    balanced = np.average(nll(logs, labels), weights=1 / np.bincount(labels)[labels])
    assert page.numbers("recipe", "“val”, and", 1) == pytest.approx([balanced], abs=6e-4)


def test_the_mistakes(long_tailed):
    page, _, splits = long_tailed
    labels, logs = splits["test"][1], served(long_tailed, "test")
    table = np.bincount(6 * labels + logs.argmax(1), minlength=36).reshape(6, 6)
    recalls, wrong = np.diag(table) / table.sum(1), table - np.diag(np.diag(table))
    assert page.numbers("mistakes", "on the class", 2) == pytest.approx(
        [recalls.argmin(), 100 * recalls.min()], abs=0.06
    )
    expected = [*divmod(wrong.argmax(), 6), 100 * wrong.max() / wrong.sum()]
    assert page.numbers("mistakes", "mistake takes") == pytest.approx(expected, abs=0.5)
    surest = np.where(logs.argmax(1) != labels, logs.max(1), -np.inf).argmax()
    assert f"Predicted row {surest} {labels[surest]}" in page.says("mistakes-evidence")


def test_one_model_has_wilsons_interval(read):
    logits, labels = noisy(1, examples=80)
    hits = int((logits[0].argmax(1) == labels).sum())
    expected = 100 * np.array([hits / 80, *binomtest(hits, 80).proportion_ci(method="wilson")])
    assert read(store_of(test=(logits, labels)), "gain").numbers("gain", "has") == pytest.approx(
        expected, abs=0.06
    )


def test_the_gain_without_labels_holds_for_any_labels(read):
    logits, labels = noisy(3, 2)
    gain = nll(logits, labels).mean(0) - nll(pool(logits, "logit"), labels)
    assert read(store_of(test=(logits, None))).numbers("gain", "gives an NLL") == interval(gain, 3)
