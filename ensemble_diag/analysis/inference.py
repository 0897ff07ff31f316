"""Compute the variances, confidence intervals, p-values and verdicts of every analysis and the report.

An estimate is passed around as *samples*: an array whose first entry is its value, followed by deviations
whose squares add up to its variance. The samples of a linear combination of estimates are the same
combination of their samples, which makes every comparison a paired one.

An interval excludes zero exactly when its uncorrected p-value is below `LEVEL`.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ensemble_diag.store import SplitData
from ensemble_diag.store.clusters import find_clusters

LEVEL = 0.05  # The significance level of every test, so that intervals have 95% confidence.
NORMAL = 1e9  # With this many degrees of freedom, Student's distribution is the normal one.
_ROUNDING = 1e-6  # A smaller difference is the kernels' rounding error, and is reported as 0.
_BLOCK_SIZE = 2**16  # Holm's correction scales this many p-values at a time, to limit its memory.


@dataclass(frozen=True, eq=False)
class Design:
    """The sampling design of a split: the weight of each example, and the groups in which they were drawn.

    The independent *units* are the groups if there are any, or else the examples. An example of weight zero
    belongs to no unit.
    """

    n_examples: int
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None  # The group of each example, counting from 0.

    @classmethod
    def of(cls, split: SplitData) -> "Design":
        """Return the design that the user declared with weights and groups. Folds and fits use this one."""
        return cls.plainest(split.n_examples, split.weights, split.groups)

    @classmethod
    def for_intervals(cls, split: SplitData) -> "Design":
        """Return the design for intervals, in which detected clusters stand in for undeclared groups."""
        clusters = find_clusters(split)
        return (
            cls(split.n_examples, cls.of(split).weights, clusters.cluster_of) if clusters else cls.of(split)
        )

    @classmethod
    def plainest(cls, n_examples: int, weights: np.ndarray | None, groups: np.ndarray | None) -> "Design":
        """Make a design, dropping the weights if they are equal and the groups if each has one example."""
        if groups is not None and np.bincount(groups).max() == 1:
            groups = None
        return cls(
            n_examples,
            None if weights is None or np.ptp(weights) <= 1e-12 * weights.max() else weights,
            groups,
        )

    def take(self, rows: np.ndarray, factors: np.ndarray | float = 1.0) -> "Design":
        """Return the design of some examples, with their weights multiplied by `factors`."""
        weights = self.shares[rows] * factors
        return Design.plainest(len(weights), weights, None if self.groups is None else self.groups[rows])

    @property
    def is_simple(self) -> bool:
        return self.weights is None and self.groups is None

    @cached_property
    def shares(self) -> np.ndarray:
        """The examples' weights, scaled to sum to 1."""
        weights = np.ones(self.n_examples) if self.weights is None else self.weights
        return weights / weights.sum()

    @cached_property
    def effective_size(self) -> float:
        """Kish's effective sample size: the number of unweighted examples that give the same variance."""
        return float(self.n_examples if self.weights is None else 1 / np.sum(self.shares**2))

    @cached_property
    def unit_of(self) -> np.ndarray:
        """The unit of each example, counting from 0, or -1 for an example of weight zero."""
        counts, units = self.shares > 0, np.full(self.n_examples, -1)
        names = np.flatnonzero(counts) if self.groups is None else self.groups[counts]
        units[counts] = np.unique(names, return_inverse=True)[1]
        return units

    @cached_property
    def n_units(self) -> int:
        return self.n_examples if self.is_simple else int(self.unit_of.max()) + 1

    @property
    def freedom(self) -> float:
        """The degrees of freedom of a variance that is estimated from these units."""
        return NORMAL if self.groups is None else max(self.n_units - 1, 1)

    def samples_of_mean(self, values: np.ndarray) -> np.ndarray:
        """Return the samples of the mean over the last axis. With groups, this is the jackknife."""
        if self.weights is not None:
            values = np.where(self.weights > 0, values, 0)  # A loss may be infinite, and inf * 0 is NaN.
        mean = values.mean(-1) if self.weights is None else (values * self.shares).sum(-1)
        with np.errstate(invalid="ignore"):
            return self.samples(mean, values - mean[..., None])

    def samples(self, value: np.ndarray, influence: np.ndarray) -> np.ndarray:
        """Return the samples of an estimate from its value and each example's influence on it."""
        found = np.empty((*np.shape(value), 1 + self.n_units))
        found[..., 0], deviations = value, found[..., 1:]
        if self.n_units == 1:  # One unit says nothing about the variance.
            deviations[...] = np.nan
        elif self.is_simple:
            np.divide(influence, self.n_examples, out=deviations)
        else:
            moves = (self._to_units @ influence.reshape(-1, self.n_examples).T).T
            deviations[...] = (moves - moves.mean(-1, keepdims=True)).reshape(deviations.shape)
        return found

    @cached_property
    def _to_units(self) -> Any:
        """The sparse (unit, example) array that turns influences into deviations.

        Dividing by the weight that remains without a unit keeps a heavy unit's variance from being
        understated.
        """
        from scipy.sparse import csr_array

        rows = np.flatnonzero(self.unit_of >= 0)
        units, shares, kept = self.unit_of[rows], self.shares[rows], 1 - 1 / self.n_units
        rest = np.maximum(1 - np.bincount(units, shares), 1e-12)
        factors = (kept if self.groups is None else np.sqrt(kept)) / rest
        return csr_array((shares * factors[units], (units, rows)), (self.n_units, self.n_examples))


def value_and_variance(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the value and the variance that these samples stand for."""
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


class Estimate(NamedTuple):
    """An estimated difference and its uncertainty. The fields are numbers, or arrays that broadcast."""

    difference: Any
    variance: Any
    freedom: Any = NORMAL
    discordant: Any = np.nan  # For two accuracies, the number of examples that only one gets right.

    @classmethod
    def of(cls, samples: np.ndarray, design: Design, *, is_rate: bool = False) -> "Estimate":
        """Summarise the samples of one estimate. The variance covers only the sampling of examples."""
        estimate = cls(*value_and_variance(samples), design.freedom)
        if is_rate and design.groups is None and np.isclose(design.effective_size, design.n_units):
            differences = samples[0] + design.n_units * samples[1:]
            # Whole numbers show that just two predictors are compared, so McNemar's test applies.
            if np.abs(differences - np.rint(differences)).max() < _ROUNDING:
                return estimate._replace(discordant=float(np.count_nonzero(np.rint(differences))))
        return estimate

    def plus(self, variance: Any, freedom: Any) -> "Estimate":
        """Add an independent source of variance, with Satterthwaite's degrees of freedom."""
        total = self.variance + variance
        with np.errstate(invalid="ignore", divide="ignore"):
            both = np.divide(total**2, self.variance**2 / self.freedom + variance**2 / freedom)
        return self._replace(
            variance=total, freedom=np.where(variance > 0, np.minimum(both, NORMAL), self.freedom)
        )


def exact_p_value(first_only: np.ndarray, second_only: np.ndarray) -> np.ndarray:
    """Compute McNemar's two-sided p-value from the counts of examples that only one predictor gets right."""
    from scipy.special import betainc

    return np.minimum(2 * betainc(*_beta_shape(first_only, second_only), 0.5), 1)


def interval(estimate: Estimate, step: ArrayLike, size: ArrayLike) -> dict[str, np.ndarray]:
    """Return the ``difference``, ``ci_low``, ``ci_high`` and ``p_value`` of an estimate.

    `step` comes from `sampling.step_of`, and `size` is the effective number of examples.
    """
    from scipy.special import betaincinv, stdtr, stdtrit

    difference, variance, freedom, discordant = estimate
    quantile, size = stdtrit(freedom, 1 - LEVEL / 2), np.asarray(size)
    # By the rule of three, a rate that was never observed in N examples may still be as high as 3 / N.
    error = np.maximum(np.sqrt(variance), np.asarray(step) * 3 / size / quantile)
    lead = np.rint(np.abs(difference) * size)
    difference = np.where(np.abs(difference) < _ROUNDING, 0, difference)
    gap, half_width = np.abs(difference), quantile * error
    with np.errstate(invalid="ignore", divide="ignore"):
        p_value = np.where(gap == 0, 1, 2 * stdtr(freedom, -gap / error))

    # With few discordant examples the normal approximation is poor. Where the exact test overrules it, the
    # near end of the interval is taken from the Clopper-Pearson interval, which includes zero.
    counts = (discordant + lead) / 2, (discordant - lead) / 2
    exact = exact_p_value(*counts)
    overruled = (p_value < LEVEL) & (exact >= LEVEL)
    exact_end = 2 * betaincinv(*_beta_shape(*counts), np.where(overruled, LEVEL / 2, np.nan)) - 1
    back = np.where(overruled, gap - exact_end * discordant / size, half_width)
    return {
        "difference": difference,
        "ci_low": difference - np.where(difference > 0, back, half_width),
        "ci_high": difference + np.where(difference < 0, back, half_width),
        "p_value": np.where(exact > p_value, exact, p_value),
    }


def rate_interval(estimate: Estimate, size: float) -> tuple[np.ndarray, np.ndarray]:
    """Compute Wilson's interval for a rate, which keeps its coverage near 0 and 1 and on few examples.

    With groups, weights or seeds, the sample size is the one that would give the same variance (Korn and
    Graubard 1998), but at most the effective `size`.
    """
    from scipy.special import stdtrit

    rate = np.clip(estimate.difference, 0, 1)
    with np.errstate(invalid="ignore", divide="ignore"):
        inverse_size = np.where(estimate.variance < _ROUNDING**2, 0, estimate.variance / (rate * (1 - rate)))
    shrinkage = stdtrit(estimate.freedom, 1 - LEVEL / 2) ** 2 * np.maximum(inverse_size, 1 / size)
    centre, half_width = rate + shrinkage / 2, np.sqrt(shrinkage * rate * (1 - rate) + shrinkage**2 / 4)
    return (centre - half_width) / (1 + shrinkage), (centre + half_width) / (1 + shrinkage)


def score_interval(
    estimate: Estimate, is_rate: bool, ends: tuple[float, float], size: float
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the interval of a score rather than of a difference, clipped to the `ends` of its range."""
    if is_rate:
        return rate_interval(estimate, size)
    found = interval(estimate, False, size)
    return np.clip(found["ci_low"], *ends), np.clip(found["ci_high"], *ends)


def holm(p_values: np.ndarray) -> np.ndarray:
    """Apply Holm's correction to the whole array, which keeps the family-wise error within `LEVEL`."""
    return holm_among(p_values, p_values.flatten())


def holm_among(p_values: np.ndarray, family: np.ndarray) -> np.ndarray:
    """Apply Holm's correction to some of a `family` of p-values. `family` is overwritten to save memory."""
    family.sort()
    count = np.searchsorted(family, np.inf)  # NaN is sorted last.
    if not count:
        return np.full(p_values.shape, np.nan)
    places = np.minimum(np.searchsorted(family, p_values), count - 1)
    for start in range(0, count, _BLOCK_SIZE):
        some = family[start : min(start + _BLOCK_SIZE, count)]
        some *= count - start - np.arange(len(some))
    np.maximum.accumulate(family, out=family)
    return np.where(np.isnan(p_values), np.nan, np.minimum(family[places], 1))


def verdict(low: Any, high: Any, higher_is_better: Any, words: tuple[Any, Any, Any]) -> np.ndarray:
    """Choose the first of `words` for a clear gain, the second for a clear loss, and otherwise the third."""
    better, worse, unclear = words
    return np.where((low > 0) | (high < 0), np.where((low > 0) == higher_is_better, better, worse), unclear)


def _beta_shape(first_only: np.ndarray, second_only: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the shape of the beta distribution that gives the binomial tail. No counts act as one."""
    return np.maximum(np.maximum(first_only, second_only), 1), np.minimum(first_only, second_only) + 1
