"""The areas of a class against the rest: ROC AUC and average precision."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ensemble_diag.engine.outcomes import Outcomes

_ROUNDING = 5e-7  # of a float32 logit, relative; it must not part the equal probabilities of a forest


@dataclass(frozen=True)
class Ranking:
    """Scores that should be higher for the positive examples."""

    scores: np.ndarray
    positive: np.ndarray
    tie: float  # the relative distance within which scores are equal

    def below(self, among: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How many of some examples are below each of `scores`, without those that tie and with them."""
        ordered, slack = np.sort(self.scores[among]), self.tie * (2 + np.abs(scores))
        return np.searchsorted(ordered, scores - slack), np.searchsorted(ordered, scores + slack, "right")


def roc_area(ranking: Ranking) -> float:
    fewer, more = ranking.below(~ranking.positive, np.sort(ranking.scores[ranking.positive]))
    return (fewer + more).sum() / (2 * ranking.positive.sum() * (~ranking.positive).sum())


def precision_area(ranking: Ranking) -> float:
    scores, positive = np.sort(ranking.scores[ranking.positive]), ranking.positive
    true, false = (side.sum() - ranking.below(side, scores)[0] for side in (positive, ~positive))
    return np.sum(true / (true + false)) / positive.sum()


def mean_area(area: Callable[[Ranking], float], outcomes: Outcomes) -> np.ndarray:
    """As (predictor, 1): that of the second of two classes, or the mean over those that have examples."""
    found = np.full((len(outcomes), 1), np.nan)

    def fill(row: int) -> None:
        with np.errstate(invalid="ignore"):
            found[row] = np.mean([area(ranking) for ranking in rankings(outcomes, row)])

    outcomes.workers.run(fill, range(len(outcomes)))
    return found


def rankings(outcomes: Outcomes, row: int) -> Iterator[Ranking]:
    """By log-odds, since probabilities near 1 lose their order."""
    if outcomes.n_classes == 2:
        yield Ranking(outcomes.order_of_second_class(row), outcomes.labels == 1, 0)
        return
    probabilities, tiny = outcomes.tallies.probabilities[row], np.finfo(float).tiny
    beside_top = probabilities.sum(1, where=probabilities <= 0.5)
    for place in np.flatnonzero(outcomes.support):
        own = probabilities[:, place]
        odds = np.maximum(own, tiny) / np.maximum(np.where(own > 0.5, beside_top, 1 - own), tiny)
        yield Ranking(np.log(odds), outcomes.labels == place, _ROUNDING)
