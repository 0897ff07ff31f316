"""The areas of a class against the rest: ROC AUC and average precision."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ensemble_diag.engine.outcomes import Outcomes

_ROUNDING = 5e-7  # of a float32 logit, relative; it must not part the equal probabilities of a forest


@dataclass(frozen=True)
class Ranking:
    """Scores that should be higher for the positive examples. A *side* flags some of the examples."""

    scores: np.ndarray
    positive: np.ndarray
    weights: np.ndarray | None
    tie: float = 0  # the relative distance within which scores are equal

    def mass(self, side: np.ndarray) -> float:
        return side.sum() if self.weights is None else self.weights[side].sum()

    def weights_of(self, rows: np.ndarray) -> np.ndarray:
        return np.ones(len(rows)) if self.weights is None else self.weights[rows]

    def ordered(self, side: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Its scores from the lowest up, and their weights."""
        rows = np.flatnonzero(side)
        if self.weights is None:
            return np.sort(self.scores[rows]), np.ones(len(rows))
        rows = rows[np.argsort(self.scores[rows])]
        return self.scores[rows], self.weights[rows]

    def below(self, side: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The side's weight below each of `scores`, without what ties and with it."""
        (ordered, weights), slack = self.ordered(side), self.tie * (2 + np.abs(scores))
        places = np.searchsorted(ordered, scores - slack), np.searchsorted(ordered, scores + slack, "right")
        if self.weights is None:
            return places
        so_far = np.append(0, weights.cumsum())
        return so_far[places[0]], so_far[places[1]]


def roc_area(ranking: Ranking) -> float:
    scores, weights = ranking.ordered(ranking.positive)
    beaten = np.add(*ranking.below(~ranking.positive, scores)) / 2
    return np.sum(weights * beaten) / (weights.sum() * ranking.mass(~ranking.positive))


def precision_area(ranking: Ranking) -> float:
    turned = replace(ranking, scores=-ranking.scores)  # so that what is at least as high is summed directly
    scores, weights = turned.ordered(ranking.positive)
    true, false = (turned.below(side, scores)[1] for side in (ranking.positive, ~ranking.positive))
    return np.sum(weights * true / (true + false), where=weights > 0) / weights.sum()


def mean_area(area: Callable[[Ranking], float], outcomes: Outcomes, positive: int = 1) -> np.ndarray:
    """As (predictor, 1): that of the `positive` of two classes, or the mean over those that have examples."""
    found = np.full((len(outcomes), 1), np.nan)

    def fill(row: int) -> None:
        with np.errstate(invalid="ignore"):
            found[row] = np.mean([area(ranking) for ranking in rankings(outcomes, row, positive)])

    outcomes.workers.run(fill, range(len(outcomes)))
    return found


def rankings(outcomes: Outcomes, row: int, positive: int = 1) -> Iterator[Ranking]:
    """By log-odds, since probabilities near 1 lose their order."""
    examples = outcomes.examples
    if examples.n_classes == 2:
        scores = outcomes.order_of_confidence(row) * np.where(outcomes.predictions[row] == positive, 1, -1)
        yield Ranking(scores, examples.labels == positive, examples.places)
        return
    probabilities, tiny = outcomes.tallies.probabilities[row], np.finfo(float).tiny
    beside_top = probabilities.sum(1, where=probabilities <= 0.5)
    for place in np.flatnonzero(examples.support):
        own = probabilities[:, place]
        odds = np.maximum(own, tiny) / np.maximum(np.where(own > 0.5, beside_top, 1 - own), tiny)
        yield Ranking(np.log(odds), examples.labels == place, examples.places, _ROUNDING)
