"""The input of a sweep: a list of predictors, each of which is a weighted ensemble under one pooling."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ensemble_diag.poolings import LOGIT, Pooling, code_of


@dataclass(frozen=True)
class Adjustment:
    """A temperature and a logit adjustment: pooled logits l become `beta * l + tau * class_offsets`."""

    betas: np.ndarray  # The inverse temperatures, of shape (predictor, fold).
    taus: np.ndarray  # The strengths of the logit adjustment, of the same shape.
    class_offsets: np.ndarray  # The offset of each class, which tau multiplies.
    folds: np.ndarray | None = None  # The fold of each example. By default all are in fold 0.

    @classmethod
    def scaling(cls, betas: np.ndarray, n_classes: int, folds: np.ndarray | None = None) -> "Adjustment":
        """Make an adjustment that only applies temperatures."""
        return cls(betas, np.zeros_like(betas), np.zeros(n_classes), folds)

    def take(self, rows: np.ndarray) -> "Adjustment":
        return replace(self, betas=self.betas[rows], taus=self.taus[rows])


@dataclass(frozen=True)
class Predictors:
    """A list of weighted ensembles with their poolings, stored like a sparse matrix in CSR format.

    Predictor i pools `models[offsets[i]:offsets[i + 1]]` under `poolings[i]`. Weights are positive and need
    not sum to 1, and a model may be listed twice. Integer weights keep sums exact, and so preserve ties.
    """

    offsets: np.ndarray
    models: np.ndarray
    weights: np.ndarray
    poolings: np.ndarray  # An object array of `Pooling`.
    adjustment: Adjustment | None = None

    @classmethod
    def of(cls, offsets: np.ndarray, models: np.ndarray, weights: np.ndarray) -> "Predictors":
        """Make predictors with logit pooling. `under` gives them other poolings."""
        return cls(offsets, models, weights, np.full(len(offsets) - 1, LOGIT, object))

    @classmethod
    def unweighted(cls, groups: Sequence[np.ndarray]) -> "Predictors":
        """Make an equally weighted predictor of each group of models."""
        models = np.concatenate([np.empty(0, np.int64), *groups])
        return cls.of(np.cumsum([0, *map(len, groups)]), models, np.ones(len(models)))

    @classmethod
    def alone(cls, models: np.ndarray) -> "Predictors":
        """Make a predictor of each single model."""
        return cls.of(np.arange(len(models) + 1), models, np.ones(len(models)))

    def under(self, poolings: Sequence[Pooling]) -> "Predictors":
        """Repeat every ensemble under every pooling. The poolings of one ensemble are consecutive."""
        repeated = self.take(np.repeat(np.arange(len(self)), len(poolings)))
        return replace(repeated, poolings=np.tile(np.array(poolings, object), len(self)))

    def __len__(self) -> int:
        return len(self.poolings)

    def __add__(self, other: "Predictors") -> "Predictors":
        """Concatenate two lists, and drop their adjustments."""
        return Predictors(
            np.concatenate([self.offsets, other.offsets[1:] + self.offsets[-1]]),
            np.concatenate([self.models, other.models]),
            np.concatenate([self.weights, other.weights]),
            np.concatenate([self.poolings, other.poolings]),
        )

    def take(self, rows: np.ndarray) -> "Predictors":
        sizes = self.offsets[rows + 1] - self.offsets[rows]
        offsets = np.concatenate([[0], np.cumsum(sizes)])
        members = np.arange(offsets[-1]) + np.repeat(self.offsets[rows] - offsets[:-1], sizes)
        adjustment = self.adjustment and self.adjustment.take(rows)
        return Predictors(
            offsets, self.models[members], self.weights[members], self.poolings[rows], adjustment
        )

    def adjusted(self, adjustment: Adjustment | None) -> "Predictors":
        return replace(self, adjustment=adjustment)

    def merged(self) -> "Predictors":
        """Sort each predictor's models, and list a repeated model once with the sum of its weights."""
        return self.merged_with_counts()[0]

    def merged_with_counts(self) -> tuple["Predictors", np.ndarray]:
        """Return `merged()`, and how many times each of its members was listed."""
        span = self.models.max(initial=0) + 1
        keys = np.repeat(np.arange(len(self)), self.sizes) * span + self.models
        order = np.argsort(keys, kind="stable")
        firsts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        rows, models = np.divmod(keys[order[firsts]], span)
        offsets = np.searchsorted(rows, np.arange(len(self) + 1))
        weights = np.add.reduceat(self.weights[order], firsts)
        counts = np.diff(firsts, append=len(keys))
        return replace(self, offsets=offsets, models=models, weights=weights), counts

    @cached_property
    def codes(self) -> np.ndarray:
        """The code of each predictor's pooling, as in `_pooling_codes`."""
        return np.array([code_of(pooling) for pooling in self.poolings], np.int64)

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def shares(self) -> np.ndarray:
        """The weights, normalised to sum to 1 within each predictor."""
        return self.weights / np.repeat(self.over_members(np.add, self.weights), self.sizes)

    @property
    def distinct_models(self) -> np.ndarray:
        return np.flatnonzero(np.bincount(self.models))

    def within(self, present: np.ndarray) -> np.ndarray:
        """Return the indices of the predictors whose members are all marked in the mask `present`."""
        return np.flatnonzero(self.over_members(np.logical_and, present[self.models]))

    def over_members(self, reduce: np.ufunc, values: np.ndarray) -> np.ndarray:
        """Reduce one value per member to one value per predictor."""
        return reduce.reduceat(values, self.offsets[:-1])
