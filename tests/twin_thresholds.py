"""The reference definitions of prediction sets and abstention, in plain float64 NumPy."""

import math
from decimal import Decimal

import numpy as np
from scipy.stats import beta


def set_threshold(true_probabilities, alpha):
    rank = math.floor(Decimal(str(alpha)) * (len(true_probabilities) + 1))
    return np.sort(true_probabilities)[rank - 1] if rank else 0.0


def set_thresholds(probabilities, labels, alpha, by_class):
    true = probabilities[np.arange(len(labels)), labels]
    classes = range(probabilities.shape[1])
    return np.array([set_threshold(true[labels == c] if by_class else true, alpha) for c in classes])


def abstention_threshold(probabilities, labels, max_error):
    confidence, wrong = probabilities.max(1), probabilities.argmax(1) != labels
    for step in range(20, 0, -1):
        threshold = np.sort(confidence)[::-1][math.ceil(step * len(labels) / 20) - 1]
        count, errors = (confidence >= threshold).sum(), wrong[confidence >= threshold].sum()
        if errors < count and beta.ppf(1 - 0.05 / 20, errors + 1, count - errors) <= max_error:
            return threshold
    return np.inf
