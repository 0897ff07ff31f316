"""Each example's influence on a predictor's metric: the slope in the example's share of the weight."""

from collections.abc import Callable

import numpy as np

from ensemble_diag.analysis.core.areas import Ranking, rankings
from ensemble_diag.engine.outcomes import Counts, Outcomes

_STEP = 1e-5  # relative, so that a class with no example stays without


def on_accuracy(outcomes: Outcomes, row: int) -> np.ndarray:
    right = outcomes.predictions[row] == outcomes.examples.labels
    return right - np.average(right, weights=outcomes.examples.weights)


def on_counts(function: Callable[[Counts], np.ndarray], outcomes: Outcomes, row: int) -> np.ndarray:
    """The delta method. The slopes are central differences, so a new metric need not bring its own."""
    counts = np.array([each[row] if each.ndim > 1 else each for each in outcomes.counts], float)
    steps = _STEP * np.diag(counts.ravel()).reshape(-1, *counts.shape)
    up, down = (function(Counts(*np.moveaxis(counts + side, 1, 0))) for side in (steps, -steps))
    slopes = Counts(*np.where(counts > 0, (up - down).reshape(counts.shape) / (2 * _STEP * counts), 0))
    true, taken = outcomes.examples.labels, outcomes.predictions[row]
    hit_or_miss = np.where(
        true == taken, slopes.hits[true], slopes.squared_distance[true] * (true - 1.0 * taken) ** 2
    )
    return (slopes.support[true] + slopes.predicted[taken] + hit_or_miss) * outcomes.examples.support.sum()


def on_roc_auc(outcomes: Outcomes, row: int) -> np.ndarray:
    total, count = np.zeros(len(outcomes.examples)), 0
    for ranking in rankings(outcomes, row):
        total, count = total + _on_area(ranking), count + 1
    return total / count


def on_cal_roc_auc(outcomes: Outcomes, row: int) -> np.ndarray:
    right = outcomes.tallies.sort_keys[row, : len(outcomes.examples)] & 1 == 0
    return _on_area(Ranking(outcomes.order_of_confidence(row), right, outcomes.examples.places))


def _on_area(ranking: Ranking) -> np.ndarray:
    """From the placements of DeLong et al. (1988): the share of the other side that an example beats."""
    found, order = np.empty(len(ranking.scores)), np.argsort(ranking.scores)
    for side, sign in ((ranking.positive, 1), (~ranking.positive, -1)):
        rows = order[side[order]]
        weights = ranking.weights_of(rows)
        placements = sign * np.add(*ranking.below(~side, ranking.scores[rows])) / (2 * ranking.mass(~side))
        centred = placements - np.sum(placements * weights) / weights.sum()
        found[rows] = centred * (1 + ranking.mass(~side) / weights.sum())
    return found
