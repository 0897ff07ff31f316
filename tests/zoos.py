"""Random zoos for hypothesis, and which metrics rounding leaves decided on them."""

from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

import ensemble_diag as ed
from ensemble_diag.analysis.metrics import METRICS
from tests import twin

POOLINGS = ("single", "logit", "prob", "vote")


@dataclass
class Zoo:
    logits: np.ndarray
    labels: np.ndarray
    weights: np.ndarray  # of the one ensemble, a weight for every model

    def __repr__(self):
        return f"Zoo(shape={self.logits.shape}, weights={self.weights})"

    def store(self, **options):
        return ed.LogitStore.from_arrays(self.logits, self.labels, kind="logits", label_base=0, **options)

    def ensemble(self, copies=1):
        """Whole weights become repeats. With enough copies, logit pooling takes the route of products."""
        if (self.weights % 1).any():
            names = self.store().models.index
            return {f"copy{i}": dict(zip(names, self.weights, strict=True)) for i in range(copies)}
        return [np.repeat(np.arange(len(self.logits)), self.weights.astype(int)).tolist()] * copies


def correlated(models, examples, classes, seed=0, scale=1.0):
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=examples)
    common = rng.normal(size=(examples, classes))
    common[np.arange(examples), labels] += rng.gamma(2, 1.5, examples)
    return (scale * (common + rng.normal(size=(models, examples, classes)))).astype(np.float32), labels


@st.composite
def zoos(draw, classes=(2, 3, 5, 6, 10, 17, 100, 257, 1000), scales=(0.01, 0.3, 1, 3, 10, 30, 1000), least=1):
    models = draw(st.sampled_from([size for size in (4, 2, 3, 5, 1, 8, 9, 19) if size >= least]))
    examples, seed = draw(st.sampled_from([37, 16, 1, 2, 15, 17, 83])), draw(st.integers(0, 2**16))
    logits, labels = correlated(models, examples, draw(st.sampled_from(classes)), seed)
    rng = np.random.default_rng([seed, 1])  # with the labels' own stream, each label would pick one row
    if draw(st.booleans()):  # classes tie
        logits = np.round(logits)
    if draw(st.booleans()):  # examples tie, some with other labels
        logits = logits[:, rng.integers(max(examples // 3, 1), size=examples)]
    weights = [np.ones(models), rng.integers(1, 4, models).astype(float), rng.uniform(0.01, 1, models)]
    return Zoo(logits * np.float32(draw(st.sampled_from(scales))), labels, weights[draw(st.integers(0, 2))])


def every_metric(zoo):
    classes = zoo.logits.shape[2]
    names = [name for name, metric in METRICS.items() if classes == 2 or not metric.only_for_two]
    return [name for name in names if classes <= twin.MOST_FOR_AREAS or name not in twin.AREAS]


def undecided(zoo, pooling):
    """The metrics that rounding may turn: a confidence on a bin's edge, or unequal rows that all but tie."""
    if pooling == "vote":
        return set()
    if pooling == "single":
        return set().union(*(undecided(Zoo(z[None], zoo.labels, np.ones(1)), "logit") for z in zoo.logits))
    log_probs = twin.pool(zoo.logits, zoo.weights, pooling)
    summed_exactly = (pooling == "logit" and not (zoo.weights % 1).any()) or len(zoo.logits) == 1
    return undecided_rows(log_probs, zoo, summed_exactly)


def undecided_rows(log_probs, zoo, summed_exactly=False):
    found = set()
    ordered = -np.sort(-log_probs, axis=1)
    if not summed_exactly:
        if (ordered[:, 0] - ordered[:, 1] < 1e-11).any():
            found |= {*twin.COUNTING, *twin.RANKING, "ece"}
        if log_probs.shape[1] > 5 and (ordered[:, 4] - ordered[:, 5] < 1e-11).any():
            found.add("top5_accuracy")
    place = 15 * (np.exp(ordered[:, 0]) + 1e-6)
    if ((np.abs(place - np.round(place)) < 1e-5) & (place < 14.5)).any():
        found.add("ece")

    _, distinct = np.unique(zoo.logits.swapaxes(0, 1).reshape(len(zoo.labels), -1), axis=0, return_index=True)
    scores = np.sort(twin.sureness(log_probs)[distinct])
    if (np.diff(scores) < 5e-7 * np.maximum(scores[1:], 1)).any():
        found |= set(twin.RANKING)
    if (
        2 < log_probs.shape[1] <= twin.MOST_FOR_AREAS
    ):  # odds tie within rounding, and stop where a probability underflows
        odds = np.sort(twin.log_odds(log_probs[distinct], np.unique(zoo.labels)), axis=0)
        gaps = np.diff(odds, axis=0)
        if ((gaps > 1e-12) & (gaps < 2e-6 * (2 + np.abs(odds[1:])))).any() or np.abs(odds).max() > 700:
            found |= set(twin.AREAS)
    return found


def assert_close(got, expected, what=""):
    got, expected = np.broadcast_arrays(np.asarray(got, float), np.asarray(expected, float))
    close = np.abs(got - expected) <= 1e-5 * np.maximum(1, np.abs(expected))
    assert (close | (np.isnan(got) & np.isnan(expected))).all(), f"{what}: {got} != {expected}"


def assert_same_metrics(zoo, got, expected):
    """Compare two results of `evaluate` under `POOLINGS`, except where rounding may decide a metric."""
    got, expected = (each.transpose("pooling", ...) for each in (got, expected))
    for place, pooling in enumerate(POOLINGS):
        for name in set(expected) - undecided(zoo, pooling):
            assert_close(
                got.variables[name].data[place], expected.variables[name].data[place], (name, pooling)
            )
