"""A recipe's arithmetic. Every route to a prediction ends here, and each row is computed alone."""

from dataclasses import dataclass

import numpy as np

from ensemble_diag.scores.zeros import floored_by_row


@dataclass(frozen=True, eq=False)
class Blend:
    pooling: str
    shares: np.ndarray  # (member, 1, 1), summing to 1
    log_floors: np.ndarray  # likewise
    temperature: float
    offsets: np.ndarray  # for each class

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """(example, class), from (member, example, class) logits in which a zero is -inf."""
        values = logits.astype(np.float64)
        has_zeros = values.min() == -np.inf
        if has_zeros or self.pooling == "prob":
            values -= values.max(-1, keepdims=True)
            values -= np.log(np.exp(values).sum(-1, keepdims=True))
        if has_zeros:
            values = floored_by_row(values, self.log_floors)
        if self.pooling == "prob":
            top = values.max(0)
            pooled = top + np.log((self.shares * np.exp(values - top)).sum(0))
        else:
            pooled = (self.shares * values).sum(0)
        pooled = pooled / self.temperature + self.offsets
        pooled = np.exp(pooled - pooled.max(-1, keepdims=True))
        return np.divide(pooled, pooled.sum(-1, keepdims=True), out=pooled)
