"""The level, the interval, the p-value and the verdict, for `compare`, `mcnemar` and the report alike.

An interval excludes zero exactly where its p-value is below the level.
"""

from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

LEVEL = 0.05
NORMAL = 1e9  # degrees of freedom at which Student's distribution is the normal one
RATES = ("accuracy", "top5_accuracy")  # each example is right or wrong
_Z = NormalDist().inv_cdf(1 - LEVEL / 2)
_ROUNDING = 1e-6  # a smaller difference is the kernels' own, and is given as 0


class Evidence(NamedTuple):
    """What is known of a difference. Each field is a number, or all are arrays of one shape."""

    difference: Any
    variance: Any
    freedom: Any = NORMAL
    discordant: Any = np.nan  # examples that just one of two predictors gets right, where that has a meaning


def mean_and_variance(values: np.ndarray, weights: np.ndarray | None = None) -> tuple[float, float]:
    """The mean over examples, and its variance when they are drawn again."""
    shares = np.full(len(values), 1 / len(values)) if weights is None else weights / weights.sum()
    mean = float(np.average(values, weights=weights))
    return mean, float(np.sum((shares * (values - mean)) ** 2))


def discordant_rows(metric: str, differences: np.ndarray) -> float:
    """From a difference on each example. NaN unless it is that of a rate between just two predictors."""
    is_pair = metric in RATES and np.abs(differences - np.rint(differences)).max() < _ROUNDING
    return float(np.count_nonzero(np.rint(differences))) if is_pair else np.nan


def exact_p_value(first_only: np.ndarray, second_only: np.ndarray) -> np.ndarray:
    """McNemar's, two-sided, from the counts of examples that only one predictor gets right."""
    from scipy.special import betainc

    return np.minimum(2 * betainc(*_beta_shape(first_only, second_only), 0.5), 1)


def interval(evidence: Evidence, metric: ArrayLike, n_examples: ArrayLike) -> dict[str, np.ndarray]:
    """`difference`, `ci_low`, `ci_high` and `p_value`. Metrics' names and sizes broadcast with `evidence`."""
    from scipy.special import betaincinv, stdtr, stdtrit

    difference, variance, freedom, discordant = evidence
    quantile, n_examples = stdtrit(freedom, 1 - LEVEL / 2), np.asarray(n_examples)
    # The rule of three: seeing no difference in a rate is no proof of none.
    error = np.maximum(np.sqrt(variance), np.isin(metric, RATES) * 3 / n_examples / quantile)
    lead = np.rint(np.abs(difference) * n_examples)
    difference = np.where(np.abs(difference) < _ROUNDING, 0, difference)
    size, reach = np.abs(difference), quantile * error
    with np.errstate(invalid="ignore", divide="ignore"):
        p_value = np.where(size == 0, 1, 2 * stdtr(freedom, -size / error))

    # A few discordant examples are far from normal. Where the exact test overrules the verdict, the
    # interval reaches back to the end of Clopper and Pearson's, which is past zero.
    counts = (discordant + lead) / 2, (discordant - lead) / 2
    exact = exact_p_value(*counts)
    exact_end = (2 * betaincinv(*_beta_shape(*counts), LEVEL / 2) - 1) * discordant / n_examples
    back = np.where((p_value < LEVEL) & (exact >= LEVEL), size - exact_end, reach)
    return {
        "difference": difference,
        "ci_low": difference - np.where(difference > 0, back, reach),
        "ci_high": difference + np.where(difference < 0, back, reach),
        "p_value": np.where(exact > p_value, exact, p_value),
    }


def rate_interval(right: np.ndarray, weights: np.ndarray | None = None) -> tuple[float, float, float]:
    """A rate and the ends of Wilson's interval, which stays honest at 0 and 1, and on few examples."""
    rate = float(np.average(right, weights=weights))
    size = len(right) if weights is None else weights.sum() ** 2 / (weights**2).sum()
    pull = _Z**2 / size
    centre, reach = rate + pull / 2, np.sqrt(pull * abs(rate * (1 - rate)) + pull**2 / 4)
    return rate, (centre - reach) / (1 + pull), (centre + reach) / (1 + pull)


def verdict(low: Any, high: Any, higher_is_better: Any, words: tuple[Any, Any, Any]) -> np.ndarray:
    """The first word where an interval shows a gain, the second for a loss, the third if it holds zero."""
    better, worse, unclear = words
    return np.where((low > 0) | (high < 0), np.where((low > 0) == higher_is_better, better, worse), unclear)


def _beta_shape(first_only: np.ndarray, second_only: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of the distribution whose tail is the binomial one. No counts at all weigh as little as one."""
    return np.maximum(np.maximum(first_only, second_only), 1), np.minimum(first_only, second_only) + 1
