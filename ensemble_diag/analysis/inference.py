"""The level, the interval, the p-value and the verdict, for every analysis and the report alike.

An interval excludes zero exactly where its p-value, before any correction, is below the level.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ensemble_diag.store import SplitData
from ensemble_diag.store.clusters import find_clusters

# How a split's examples were drawn: what each weighs, and which of them came together.
#
# An estimate travels as *samples*: its value, followed by deviations whose squares add up to its variance.
# The samples of a linear combination of estimates are that combination of their samples, which pairs them.

NORMAL = 1e9  # degrees of freedom at which Student's distribution is the normal one


@dataclass(frozen=True, eq=False)
class Design:
    """The independent *units* are the groups, or else the examples. One that weighs nothing is none."""

    n_examples: int
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None  # by example, counting from 0

    @classmethod
    def of(cls, split: SplitData) -> "Design":
        """The weights and groups that the user declared. Folds and fits use this design."""
        return cls.plainest(split.n_examples, split.weights, split.groups)

    @classmethod
    def for_intervals(cls, split: SplitData) -> "Design":
        """The design of every interval and p-value: without declared groups, detected clusters are used."""
        clusters = find_clusters(split)
        return (
            cls(split.n_examples, cls.of(split).weights, clusters.cluster_of) if clusters else cls.of(split)
        )

    @classmethod
    def plainest(cls, n_examples: int, weights: np.ndarray | None, groups: np.ndarray | None) -> "Design":
        """Equal weights, and groups of one example, are as good as none."""
        if groups is not None and np.bincount(groups).max() == 1:
            groups = None
        return cls(
            n_examples,
            None if weights is None or np.ptp(weights) <= 1e-12 * weights.max() else weights,
            groups,
        )

    def take(self, rows: np.ndarray, factors: np.ndarray | float = 1.0) -> "Design":
        """Some examples, their weights multiplied by `factors`."""
        weights = self.shares[rows] * factors
        return Design.plainest(len(weights), weights, None if self.groups is None else self.groups[rows])

    @property
    def is_simple(self) -> bool:
        return self.weights is None and self.groups is None

    @cached_property
    def shares(self) -> np.ndarray:
        weights = np.ones(self.n_examples) if self.weights is None else self.weights
        return weights / weights.sum()

    @cached_property
    def effective_size(self) -> float:
        """Kish's: so many examples of equal weight would give a mean the same variance."""
        return float(self.n_examples if self.weights is None else 1 / np.sum(self.shares**2))

    @cached_property
    def unit_of(self) -> np.ndarray:
        """By example, counting from 0; -1 for one that weighs nothing."""
        counts, units = self.shares > 0, np.full(self.n_examples, -1)
        names = np.flatnonzero(counts) if self.groups is None else self.groups[counts]
        units[counts] = np.unique(names, return_inverse=True)[1]
        return units

    @cached_property
    def n_units(self) -> int:
        return self.n_examples if self.is_simple else int(self.unit_of.max()) + 1

    @property
    def freedom(self) -> float:
        return NORMAL if self.groups is None else max(self.n_units - 1, 1)

    def samples_of_mean(self, values: np.ndarray) -> np.ndarray:
        """From (..., example). With groups, this is exactly the jackknife that leaves out one at a time."""
        if self.weights is not None:
            values = np.where(self.weights > 0, values, 0)  # a loss may be infinite
        mean = values.mean(-1) if self.weights is None else (values * self.shares).sum(-1)
        with np.errstate(invalid="ignore"):
            return self.samples(mean, values - mean[..., None])

    def samples(self, value: np.ndarray, influence: np.ndarray) -> np.ndarray:
        """From an estimate, and the influence (..., example) on it: its slope in each example's share."""
        found = np.empty((*np.shape(value), 1 + self.n_units))
        found[..., 0], deviations = value, found[..., 1:]
        if self.n_units == 1:  # every draw would be the same, which is no sign of certainty
            deviations[...] = np.nan
        elif self.is_simple:
            np.divide(influence, self.n_examples, out=deviations)
        else:
            moves = (self._to_units @ influence.reshape(-1, self.n_examples).T).T
            deviations[...] = (moves - moves.mean(-1, keepdims=True)).reshape(deviations.shape)
        return found

    @cached_property
    def _to_units(self) -> Any:
        """Sparse (unit, example). Dividing by what is left without a unit keeps a heavy one's full pull."""
        from scipy.sparse import csr_array

        rows = np.flatnonzero(self.unit_of >= 0)
        units, shares, kept = self.unit_of[rows], self.shares[rows], 1 - 1 / self.n_units
        rest = np.maximum(1 - np.bincount(units, shares), 1e-12)
        factors = (kept if self.groups is None else np.sqrt(kept)) / rest
        return csr_array((shares * factors[units], (units, rows)), (self.n_units, self.n_examples))


def value_and_variance(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return samples[..., 0], np.einsum("...i,...i->...", samples[..., 1:], samples[..., 1:])


def described(splits: Iterable[SplitData], *, intervals: bool = False) -> dict[str, str]:
    """Return a result's attributes that name the splits whose weights and groups it used.

    For a result that has `intervals` or p-values, they also name any clusters that were detected.
    """
    by_name = {split.name: split for split in splits}
    found = {
        "sample_weight": [name for name, split in by_name.items() if split.weights is not None],
        "groups": [
            f"{name} ({Design.of(split).n_units:,})"
            for name, split in by_name.items()
            if split.groups is not None
        ],
        "clusters": [
            f"{name} ({clusters.description})"
            for name, split in by_name.items()
            if intervals and (clusters := find_clusters(split))
        ],
    }
    return {name: ", ".join(some) for name, some in found.items() if some}


# The level, the interval, the p-value and the verdict, for every analysis and the report alike.
#
# An interval excludes zero exactly where its p-value, before any correction, is below the level.

LEVEL = 0.05
_ROUNDING = 1e-6  # a smaller difference is the kernels' own, and is given as 0
_AT_ONCE = 2**16


class Estimate(NamedTuple):
    """What is known of a difference. Each field is a number, or all are arrays that broadcast."""

    difference: Any
    variance: Any
    freedom: Any = NORMAL
    discordant: Any = np.nan  # examples that just one of two predictors gets right, where that has a meaning

    @classmethod
    def of(cls, samples: np.ndarray, design: Design, *, is_rate: bool = False) -> "Estimate":
        """From one estimate's samples, over the examples alone."""
        evidence = cls(*value_and_variance(samples), design.freedom)
        if is_rate and design.is_simple:
            differences = samples[0] + design.n_examples * samples[1:]
            if (
                np.abs(differences - np.rint(differences)).max() < _ROUNDING
            ):  # so it is of just two predictors
                return evidence._replace(discordant=float(np.count_nonzero(np.rint(differences))))
        return evidence

    def plus(self, variance: Any, freedom: Any) -> "Estimate":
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


def interval(evidence: Estimate, step: ArrayLike, size: ArrayLike) -> dict[str, np.ndarray]:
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


def rate_interval(evidence: Estimate, size: float) -> tuple[np.ndarray, np.ndarray]:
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
    evidence: Estimate, is_rate: bool, ends: tuple[float, float], size: float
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
