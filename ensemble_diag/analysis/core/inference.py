"""The level, the interval, the p-value and the verdict, for every analysis and the report alike.

An interval excludes zero exactly where its p-value, before any correction, is below the level.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ensemble_diag.analysis.core.design import NORMAL, Design, value_and_variance

LEVEL = 0.05
_ROUNDING = 1e-6  # a smaller difference is the kernels' own, and is given as 0
_AT_ONCE = 2**16


class Evidence(NamedTuple):
    """What is known of a difference. Each field is a number, or all are arrays that broadcast."""

    difference: Any
    variance: Any
    freedom: Any = NORMAL
    discordant: Any = np.nan  # examples that just one of two predictors gets right, where that has a meaning

    @classmethod
    def of(cls, samples: np.ndarray, design: Design, *, is_rate: bool = False) -> "Evidence":
        """From one estimate's samples, over the examples alone."""
        evidence = cls(*value_and_variance(samples), design.freedom)
        if is_rate and design.is_simple:
            differences = samples[0] + design.n_examples * samples[1:]
            if (
                np.abs(differences - np.rint(differences)).max() < _ROUNDING
            ):  # so it is of just two predictors
                return evidence._replace(discordant=float(np.count_nonzero(np.rint(differences))))
        return evidence

    def plus(self, variance: Any, freedom: Any) -> "Evidence":
        """With another source of variance. The degrees of freedom are Satterthwaite's."""
        total = self.variance + variance
        with np.errstate(invalid="ignore", divide="ignore"):
            both = np.divide(total**2, self.variance**2 / self.freedom + variance**2 / freedom)
        return self._replace(
            variance=total, freedom=np.where(variance > 0, np.minimum(both, NORMAL), self.freedom)
        )


def exact_p_value(first_only: np.ndarray, second_only: np.ndarray) -> np.ndarray:
    """McNemar's, two-sided, from the counts of examples that only one predictor gets right."""
    from scipy.special import betainc

    return np.minimum(2 * betainc(*_beta_shape(first_only, second_only), 0.5), 1)


def interval(evidence: Evidence, step: ArrayLike, size: ArrayLike) -> dict[str, np.ndarray]:
    """`difference`, `ci_low`, `ci_high` and `p_value`. `step` is `step_of`'s, and `size` is effective."""
    from scipy.special import betaincinv, stdtr, stdtrit

    difference, variance, freedom, discordant = evidence
    quantile, size = stdtrit(freedom, 1 - LEVEL / 2), np.asarray(size)
    # The rule of three: seeing no difference in a count of decisions is no proof of none.
    error = np.maximum(np.sqrt(variance), np.asarray(step) * 3 / size / quantile)
    lead = np.rint(np.abs(difference) * size)
    difference = np.where(np.abs(difference) < _ROUNDING, 0, difference)
    gap, reach = np.abs(difference), quantile * error
    with np.errstate(invalid="ignore", divide="ignore"):
        p_value = np.where(gap == 0, 1, 2 * stdtr(freedom, -gap / error))

    # A few discordant examples are far from normal. Where the exact test overrules the verdict, the
    # interval reaches back to the end of Clopper and Pearson's, which is past zero.
    counts = (discordant + lead) / 2, (discordant - lead) / 2
    exact = exact_p_value(*counts)
    overruled = (p_value < LEVEL) & (exact >= LEVEL)
    exact_end = 2 * betaincinv(*_beta_shape(*counts), np.where(overruled, LEVEL / 2, np.nan)) - 1
    back = np.where(overruled, gap - exact_end * discordant / size, reach)
    return {
        "difference": difference,
        "ci_low": difference - np.where(difference > 0, back, reach),
        "ci_high": difference + np.where(difference < 0, back, reach),
        "p_value": np.where(exact > p_value, exact, p_value),
    }


def rate_interval(evidence: Evidence, size: float) -> tuple[np.ndarray, np.ndarray]:
    """The ends of Wilson's interval for a rate, which stays honest at 0 and 1, and on few examples.

    With groups, weights or seeds it takes as many examples as would give the same variance (Korn and
    Graubard 1998), but no more than the effective `size`.
    """
    from scipy.special import stdtrit

    rate = np.clip(evidence.difference, 0, 1)
    with np.errstate(invalid="ignore", divide="ignore"):
        inverse_size = np.where(evidence.variance < _ROUNDING**2, 0, evidence.variance / (rate * (1 - rate)))
    pull = stdtrit(evidence.freedom, 1 - LEVEL / 2) ** 2 * np.maximum(inverse_size, 1 / size)
    centre, reach = rate + pull / 2, np.sqrt(pull * rate * (1 - rate) + pull**2 / 4)
    return (centre - reach) / (1 + pull), (centre + reach) / (1 + pull)


def score_interval(
    evidence: Evidence, is_rate: bool, ends: tuple[float, float], size: float
) -> tuple[np.ndarray, np.ndarray]:
    """Of a score itself, within the `ends` of its range."""
    if is_rate:
        return rate_interval(evidence, size)
    found = interval(evidence, False, size)
    return np.clip(found["ci_low"], *ends), np.clip(found["ci_high"], *ends)


def holm(p_values: np.ndarray) -> np.ndarray:
    """Holm's adjustment over the whole array, so that any false verdict is as rare as the level."""
    return holm_among(p_values, p_values.flatten())


def holm_among(p_values: np.ndarray, family: np.ndarray) -> np.ndarray:
    """The same for some of a `family` of p-values, which may be large, and is overwritten."""
    family.sort()
    count = np.searchsorted(family, np.inf)  # NaN comes last
    if not count:
        return np.full(p_values.shape, np.nan)
    places = np.minimum(np.searchsorted(family, p_values), count - 1)
    for start in range(0, count, _AT_ONCE):
        some = family[start : min(start + _AT_ONCE, count)]
        some *= count - start - np.arange(len(some))
    np.maximum.accumulate(family, out=family)
    return np.where(np.isnan(p_values), np.nan, np.minimum(family[places], 1))


def verdict(low: Any, high: Any, higher_is_better: Any, words: tuple[Any, Any, Any]) -> np.ndarray:
    """The first word where an interval shows a gain, the second for a loss, the third if it holds zero."""
    better, worse, unclear = words
    return np.where((low > 0) | (high < 0), np.where((low > 0) == higher_is_better, better, worse), unclear)


def _beta_shape(first_only: np.ndarray, second_only: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of the distribution whose tail is the binomial one. No counts at all weigh as little as one."""
    return np.maximum(np.maximum(first_only, second_only), 1), np.minimum(first_only, second_only) + 1
