"""How a split's examples were drawn: what each weighs, and which of them came together.

An estimate travels as *samples*: its value, followed by deviations whose squares add up to its variance.
The samples of a linear combination of estimates are that combination of their samples, which pairs them.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ensemble_diag.store import SplitData
from ensemble_diag.store.clusters import find_clusters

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
