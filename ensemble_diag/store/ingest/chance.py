"""Whether a model's scores tell the classes apart, however unbalanced the classes are.

Accuracy cannot say. A useful model may be less accurate than always guessing the commonest class, or may
never predict a rare class although it ranks that class's examples first. So each class's probability is
divided by its mean over the examples, which removes the model's own prior, and the top class is then tested
for agreement with the labels.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_VALUES_PER_BLOCK = 1 << 20
_AVOIDED = (
    -3
)  # standard errors, below which a class is predicted less often on its own examples than on others


class Agreement(NamedTuple):
    """How the prior-corrected predictions agree with the labels."""

    z_score: float  # of Cohen's kappa, if predictions and labels were independent
    is_permuted: bool  # whether several classes are predicted clearly less often where they are the label


def agreement(
    read: Callable[[int, int], np.ndarray],
    labels: np.ndarray,
    n_classes: int,
    weights: np.ndarray | None = None,
) -> Agreement:
    """Test one model against chance. `read(start, stop)` gives the logits of a block of examples."""
    shares = np.full(len(labels), 1 / len(labels)) if weights is None else weights / weights.sum()
    size = 1 / (shares @ shares)
    step = max(1, _VALUES_PER_BLOCK // n_classes)
    blocks = [(start, min(start + step, len(labels))) for start in range(0, len(labels), step)]
    mean = sum(shares[start:stop] @ _softmax(read(start, stop)) for start, stop in blocks)
    predicted = np.concatenate(
        [(_softmax(read(*block)) / np.maximum(mean, 1e-300)).argmax(1) for block in blocks]
    )

    true, said = (np.bincount(classes, shares, n_classes) for classes in (labels, predicted))
    excess = np.bincount(labels, shares * (predicted == labels), n_classes) - true * said
    chance = true @ said
    variance = chance + chance**2 - (true * said) @ (true + said)  # Fleiss, Cohen and Everitt (1969)
    by_class = true * (1 - true) * said * (1 - said)
    # The least variance is that of one example, so that constant predictions have a z-score of 0.
    total, each = (np.sqrt(np.maximum(spread, 1 / size) / size) for spread in (variance, by_class))
    return Agreement(float(excess.sum() / total), bool(np.count_nonzero(excess / each < _AVOIDED) > 1))


def _softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(np.subtract(logits, logits.max(1, keepdims=True), dtype=np.float64))
    return np.asarray(powers / powers.sum(1, keepdims=True))
