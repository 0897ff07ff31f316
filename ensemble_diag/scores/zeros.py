"""Zero probabilities: raised to a floor for the store, and found there again for a recipe."""

import numpy as np

from ensemble_diag.scores.reading import LOG_FLOOR

# A stored zero lies this far below every real value, in nats, so that the two can be told apart.
GAP = 2e-7
# How far a masked class lies below the rest of its row, for the engine. No temperature up to 100 revives it.
_MASK_DEPTH = 1e4
_LEAST_LOGIT = -1e30


def floored(logits: np.ndarray) -> tuple[np.ndarray, float | None]:
    """Raise each -inf to a floor below all that the model really gave. Also gives the floor's logarithm."""
    if logits.min() > -np.inf:
        return logits, None
    zero, normaliser = np.isneginf(logits), _normaliser(logits)
    log_floor = float(np.min(logits - normaliser, where=~zero, initial=LOG_FLOOR))
    level = (normaliser + log_floor - GAP).astype(np.float32)
    rounded_up = level - normaliser >= log_floor - GAP * 0.75
    level[rounded_up] = np.nextafter(level[rounded_up], np.float32(-np.inf))
    return np.where(zero, level, logits), log_floor


def restore_zeros(logits: np.ndarray, below: float) -> None:
    """Undo `floored` in place: a log-probability under `below` was a zero."""
    logits[logits - _normaliser(logits) < below] = -np.inf


def floored_by_row(logits: np.ndarray, log_floor: np.ndarray) -> np.ndarray:
    """Raise each -inf to a floor that is known already, but never above a real value of its own row."""
    zero = logits == -np.inf
    least = logits.min(-1, keepdims=True, where=~zero, initial=np.inf)
    return np.where(zero, np.minimum(least, _normaliser(logits) + log_floor), logits)


def finite_logits(logits: np.ndarray) -> np.ndarray:
    """Replace each -inf by a logit so low that its class stays masked, since the engine needs finite ones."""
    if logits.min() > _LEAST_LOGIT:
        return logits
    masked, logits = logits == -np.inf, np.maximum(logits, _LEAST_LOGIT)
    least = logits.min(-1, keepdims=True, where=~masked, initial=np.inf)
    return np.where(masked, least - _MASK_DEPTH, logits)


def _normaliser(logits: np.ndarray) -> np.ndarray:
    top = logits.max(-1, keepdims=True).astype(np.float64)
    return top + np.log(np.exp(logits - top).sum(-1, keepdims=True))
