"""What a sweep scores: ensembles, each under one pooling."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ensemble_diag.poolings import LOGIT, Pooling, code_of


@dataclass(frozen=True)
class Adjustment:
    """Pooled log-probabilities l become `beta * l + tau * tilt`, with a beta and a tau for each fold."""

    betas: np.ndarray  # (predictor, fold)
    taus: np.ndarray  # the same
    tilt: np.ndarray  # by class
    folds: np.ndarray | None = None  # by example; without it all are in fold 0

    @classmethod
    def scaling(cls, betas: np.ndarray, n_classes: int, folds: np.ndarray | None = None) -> "Adjustment":
        return cls(betas, np.zeros_like(betas), np.zeros(n_classes), folds)

    def take(self, rows: np.ndarray) -> "Adjustment":
        return replace(self, betas=self.betas[rows], taus=self.taus[rows])


@dataclass(frozen=True)
class Predictors:
    """Predictor i pools `models[offsets[i]:offsets[i + 1]]` under `poolings[i]`.

    Weights are positive and need not sum to 1, and a model may be listed twice.
    Whole numbers keep sums, and so ties, exact.
    """

    offsets: np.ndarray
    models: np.ndarray
    weights: np.ndarray
    poolings: np.ndarray  # of `Pooling` objects
    adjustment: Adjustment | None = None

    @classmethod
    def of(cls, offsets: np.ndarray, models: np.ndarray, weights: np.ndarray) -> "Predictors":
        return cls(offsets, models, weights, np.full(len(offsets) - 1, LOGIT, object))

    @classmethod
    def unweighted(cls, groups: Sequence[np.ndarray]) -> "Predictors":
        models = np.concatenate([np.empty(0, np.int64), *groups])
        return cls.of(np.cumsum([0, *map(len, groups)]), models, np.ones(len(models)))

    @classmethod
    def alone(cls, models: np.ndarray) -> "Predictors":
        """Each model by itself."""
        return cls.of(np.arange(len(models) + 1), models, np.ones(len(models)))

    def under(self, poolings: Sequence[Pooling]) -> "Predictors":
        """Every ensemble under every pooling; an ensemble's poolings stand next to each other."""
        repeated = self.take(np.repeat(np.arange(len(self)), len(poolings)))
        return replace(repeated, poolings=np.tile(np.array(poolings, object), len(self)))

    def __len__(self) -> int:
        return len(self.poolings)

    def __add__(self, other: "Predictors") -> "Predictors":
        """Both lists, unadjusted."""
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
        """With each predictor's models ascending, and a repeated one listed once, with its weights added."""
        return self.merged_with_counts()[0]

    def merged_with_counts(self) -> tuple["Predictors", np.ndarray]:
        span = self.models.max(initial=0) + 1
        keys = np.repeat(np.arange(len(self)), self.sizes) * span + self.models
        order = np.argsort(keys, kind="stable")
        firsts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        rows, models = np.divmod(keys[order[firsts]], span)
        offsets, weights = (
            np.searchsorted(rows, np.arange(len(self) + 1)),
            np.add.reduceat(self.weights[order], firsts),
        )
        return replace(self, offsets=offsets, models=models, weights=weights), np.diff(
            firsts, append=len(keys)
        )

    @cached_property
    def codes(self) -> np.ndarray:
        return np.array([code_of(pooling) for pooling in self.poolings], np.int64)

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def shares(self) -> np.ndarray:
        """The weights, summing to 1 in each predictor."""
        return self.weights / np.repeat(self.over_members(np.add, self.weights), self.sizes)

    @property
    def distinct_models(self) -> np.ndarray:
        return np.flatnonzero(np.bincount(self.models))

    def within(self, present: np.ndarray) -> np.ndarray:
        """The predictors all of whose models are present."""
        return np.flatnonzero(self.over_members(np.logical_and, present[self.models]))

    def over_members(self, reduce: np.ufunc, values: np.ndarray) -> np.ndarray:
        """Reduce a value for each member to one for each predictor."""
        return reduce.reduceat(values, self.offsets[:-1])
