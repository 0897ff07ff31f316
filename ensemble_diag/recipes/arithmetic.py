"""The arithmetic that turns the members' logits into a recipe's probabilities.

A `Blend` pools the members, divides by a temperature and adds class offsets. Its pooling may be a `Stack`.
Each row is computed independently of the others, so its result is the same in any batch.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ensemble_diag.poolings import LOGIT, PROB, Pooling, code_of, log_softmax, pooled_by, softmax
from ensemble_diag.scores.conversion import floored_by_row

STACK = "stack"
SMOOTHING = 1e-3  # Trees and nearest neighbours give exact zeros, which would otherwise veto a class.
_TINY = 1e-280  # Below this, a sum of probabilities may have lost terms to underflow.
_LEAST_PROBABILITY = float(np.finfo(np.float64).tiny)
RULED_OUT = -1e5  # An offset this low gives a class a probability of exactly 0, and JSON can hold it.


def log_of_shares(mix: np.ndarray) -> np.ndarray:
    """Take the logarithm of a class mix, with a finite stand-in where a share is 0."""
    return np.log(mix, out=np.full(len(mix), RULED_OUT), where=mix > 0)


@dataclass(frozen=True, eq=False)
class StackPart:
    """One multinomial regression on the members' probabilities. docs/recipe-format.md gives its formula."""

    share: float  # The part's weight in the mixture.
    pooling: str  # Either "prob" or "logit".
    weights: np.ndarray  # The members' weights in the pool, summing to 1.
    floor: float  # The lower bound on the pooled probability or, under logit pooling, on each member's.
    power: float  # The coefficient of the pooled log-probability.
    logs: np.ndarray  # The coefficient of each member's smoothed log-probability.
    roots: np.ndarray  # The coefficient of the square root of each member's probability.
    bias: np.ndarray  # The intercept of each class.
    crossed: np.ndarray | None  # The coefficients of all classes' square roots, as (class, member * class).

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "StackPart":
        """Build a part from its entry in a recipe's file."""
        given = {name: fields[name] for name in cls.__dataclass_fields__}
        arrays: dict[str, Any] = {
            name: np.array(given[name], float)
            for name in given
            if isinstance(given[name], list | tuple | np.ndarray)
        }
        return cls(**given | arrays)

    def fields(self) -> dict[str, Any]:
        """Return the part's entry in a recipe's file."""
        return {
            name: value.tolist() if hasattr(value, "tolist") else value
            for name, value in asdict(self).items()
        }


@dataclass(frozen=True, eq=False)
class Stack:
    """A mixture of `StackPart`s, which are all computed at once.

    The sums use `einsum`, which adds in the same order for any batch size, whereas BLAS may not.
    """

    parts: Sequence[StackPart]

    def __call__(self, log_probs: np.ndarray, masked: np.ndarray | None = None) -> np.ndarray:
        """Pool (member, example, class) log-probabilities into (example, class) ones."""
        table, roots = self._table, np.exp(log_probs / 2)
        probs = roots * roots
        pooled = np.log(np.maximum(_weighted(table["weights"], probs), table["floor"][:, None, None]))
        for own, part in zip(pooled, self.parts, strict=True):
            if part.pooling == "logit":
                own[:] = _weighted(part.weights[None], np.maximum(log_probs, math.log(part.floor)))[0]
        scores = table["power"][:, None, None] * pooled + table["bias"][:, None]
        scores += _weighted(table["logs"], smoothed_logs(probs, probs.shape[2])) + _weighted(
            table["roots"], roots
        )
        for own, part in zip(scores, self.parts, strict=True):
            if part.crossed is not None:
                own += np.einsum("nd,cd->nc", roots.transpose(1, 0, 2).reshape(len(own), -1), part.crossed)
        if masked is not None:
            scores[:, masked] = -np.inf
        shares = np.log(table["share"] / table["share"].sum())
        return np.logaddexp.reduce(log_softmax(scores) + shares[:, None, None], axis=0)

    @cached_property
    def _table(self) -> dict[str, np.ndarray]:
        """The parts' coefficients, stacked along a first axis."""
        names = (name for name in StackPart.__dataclass_fields__ if name != "crossed")
        return {name: np.array([getattr(part, name) for part in self.parts]) for name in names}


def smoothed_logs(probs: np.ndarray, n_classes: int) -> np.ndarray:
    """Take the logarithm of probabilities that are mixed with a small uniform share."""
    return np.log((1 - SMOOTHING) * probs + SMOOTHING / n_classes)


def _weighted(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Sum (member, example, class) values over members, with each part's (part, member) weights."""
    return np.einsum("pm,mnc->pnc", weights, values)


@dataclass(frozen=True, eq=False)
class Blend:
    """Pooling, a temperature and class offsets: `softmax(pooled / temperature + offsets)`."""

    pooling: Pooling | Stack
    shares: np.ndarray  # The members' weights as (member, 1, 1), summing to 1.
    log_floors: np.ndarray  # The log-probability to which each member's zeros are raised, as (member, 1, 1).
    temperature: float
    offsets: np.ndarray  # One for each class.
    masks: bool = False  # Whether a class that every member gives a zero keeps probability 0.
    ruled_out: np.ndarray | None = None  # For each class, whether a target prior gives it a share of 0.

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Blend (member, example, class) logits, in which a zero is -inf, into probabilities."""
        scores = self._scores(logits)
        if not self.has_exact_zeros:
            return softmax(scores)
        return np.where(scores == -np.inf, 0, np.maximum(softmax(scores), self.least_probability))

    @property
    def has_exact_zeros(self) -> bool:
        """Whether a probability of 0 means that the class is masked or ruled out, and never an underflow."""
        return self.masks or self.ruled_out is not None

    @property
    def least_probability(self) -> np.ndarray | float:
        """The value to which a probability that underflows is raised, if the blend has exact zeros."""
        return (
            _LEAST_PROBABILITY if self.ruled_out is None else np.where(self.ruled_out, 0, _LEAST_PROBABILITY)
        )

    def log_probabilities(self, logits: np.ndarray, masked: np.ndarray | None = None) -> np.ndarray:
        """Blend logits into log-probabilities.

        If the zeros have been floored already, as in a store, `masked` marks the masked classes.
        """
        return log_softmax(self._scores(logits, masked))

    def _scores(self, logits: np.ndarray, masked: np.ndarray | None = None) -> np.ndarray:
        values = logits.astype(np.float64)
        if values.min() == -np.inf:
            if self.masks:
                masked = values.max(axis=0) == -np.inf
            values = floored_by_row(values, self.log_floors)
        scores = self._pooled(values, masked) / self.temperature + self.offsets
        return scores if masked is None else np.where(masked, -np.inf, scores)

    def _pooled(self, logits: np.ndarray, masked: np.ndarray | None) -> np.ndarray:
        if isinstance(self.pooling, Stack):
            return self.pooling(log_softmax(logits), masked)
        if code_of(self.pooling) == code_of(LOGIT):
            return (self.shares * logits).sum(0)
        if code_of(self.pooling) == code_of(PROB):
            return self._log_mean(logits)
        return pooled_by(self.pooling, log_softmax(logits), self.shares.ravel())

    def _log_mean(self, logits: np.ndarray) -> np.ndarray:
        """Compute the log of the mean probability, in log space only where the mean underflows."""
        largest = logits.max(-1, keepdims=True)
        odds = logits - largest
        shares = self.shares / np.exp(odds, out=odds).sum(-1, keepdims=True)
        mean = np.multiply(odds, shares, out=odds).sum(0)
        if mean.min() > _TINY:
            return np.log(mean)
        exact = np.logaddexp.reduce(logits - largest + np.log(shares), axis=0)
        return np.log(mean, out=exact, where=mean > _TINY)
