"""A recipe's arithmetic. Every route to a prediction ends here, and each row is computed alone."""

from dataclasses import dataclass

import numpy as np

from ensemble_diag.poolings import LOGIT, PROB, Pooling, code_of, log_softmax, pooled_by, softmax
from ensemble_diag.recipes.stacking import Stack
from ensemble_diag.scores.zeros import floored_by_row

_TINY = 1e-280  # below this, a sum of probabilities may have lost terms to underflow
_LEAST_PROBABILITY = float(np.finfo(np.float64).tiny)


@dataclass(frozen=True, eq=False)
class Blend:
    pooling: Pooling | Stack
    shares: np.ndarray  # (member, 1, 1), summing to 1
    log_floors: np.ndarray  # likewise
    temperature: float
    offsets: np.ndarray  # for each class
    masks: bool = False  # whether a class that every member gives a zero keeps probability 0

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """(example, class), from (member, example, class) logits in which a zero is -inf."""
        scores = self._scores(logits)
        if not self.masks:
            return softmax(scores)
        # Only a masked class gets exactly 0, so that prediction sets can tell it from one that underflowed.
        return np.where(scores == -np.inf, 0, np.maximum(softmax(scores), _LEAST_PROBABILITY))

    def log_probabilities(self, logits: np.ndarray, masked: np.ndarray | None = None) -> np.ndarray:
        """Where the zeros have been floored already, as in a store, `masked` marks the masked classes."""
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
        shifted = logits - logits.max(-1, keepdims=True)
        odds = np.exp(shifted)
        shares = self.shares / odds.sum(-1, keepdims=True)
        mean = (shares * odds).sum(0)
        if mean.min() > _TINY:
            return np.log(mean)
        exact = np.logaddexp.reduce(shifted + np.log(shares), axis=0)
        return np.log(mean, out=exact, where=mean > _TINY)
