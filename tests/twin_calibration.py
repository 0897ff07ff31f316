"""The reference definitions of calibration and selection, in plain float64 NumPy and SciPy."""

import numpy as np
from scipy.optimize import brentq, minimize
from scipy.special import log_softmax, softmax

from tests import twin


def adjusted(logits, weights, pooling, beta=1.0, shift=0.0):
    """Log-probabilities at a beta, or a column of one for each example. `joint` scales inside the pool."""
    if pooling == "joint":
        return twin.pool(beta * np.asarray(logits, float), weights, "prob")
    return log_softmax(beta * twin.pool(logits, weights, pooling) + shift, -1)


def nll(log_probs, labels, mask=None):
    return np.average(-log_probs[np.arange(len(labels)), labels], weights=mask)


def moments(log_probs, labels, mask, beta, tau, class_offsets):
    """The NLL of softmax(beta l + tau class_offsets), and its derivatives."""
    logs = log_softmax(beta * log_probs + tau * class_offsets, -1)
    probs, gaps = np.exp(logs), log_probs - log_probs[np.arange(len(labels)), labels, None]
    offset_gaps = class_offsets - class_offsets[labels, None]
    slope, tau_slope = (probs * gaps).sum(1), (probs * offset_gaps).sum(1)
    gaps, offset_gaps = gaps - slope[:, None], offset_gaps - tau_slope[:, None]
    by_example = {
        "slope": slope,
        "tau_slope": tau_slope,
        "curvature": (probs * gaps**2).sum(1),
        "third": (probs * gaps**3).sum(1),
        "fourth": (probs * gaps**4).sum(1) - 3 * (probs * gaps**2).sum(1) ** 2,
        "tau_curvature": (probs * offset_gaps**2).sum(1),
        "cross": (probs * gaps * offset_gaps).sum(1),
    }
    means = {name: np.average(values, weights=mask) for name, values in by_example.items()}
    return means | {"nll": nll(logs, labels, mask)}


def temperature(log_probs, labels, mask=None):
    """Return the fitted temperature and its status."""
    mask = np.ones(len(labels)) if mask is None else mask
    gaps = (log_probs - log_probs[np.arange(len(labels)), labels, None])[mask > 0]

    def slope(beta):
        return (softmax(beta * gaps, -1) * gaps).sum(1) @ mask[mask > 0]

    if not gaps.any():
        return 1.0, "flat"
    if (gaps <= 0).all():
        return 0.01, "separable"
    if slope(100) <= 0:
        return 0.01, "at_bound"
    if slope(0.01) >= 0:
        return 100.0, "at_bound"
    return 1 / brentq(slope, 0.01, 100), "converged"


def temperature_and_tau(log_probs, labels, mask, class_offsets):
    def value_and_slopes(point):
        found = moments(log_probs, labels, mask, *point, class_offsets)
        return found["nll"], [found["slope"], found["tau_slope"]]

    beta, tau = minimize(value_and_slopes, [1, 0], jac=True, options={"gtol": 1e-10}).x
    return 1 / beta, tau


def balancing(labels):
    """Weights that give every class the same share."""
    return 1 / np.bincount(labels)[labels]


def blend_score(logits, picks, labels, pooling, metric, mask, beta=1.0, shift=0.0):
    log_probs = adjusted(logits[picks], np.ones(len(picks)), pooling, beta, shift)
    return np.average(twin.per_example(log_probs, labels)[metric], weights=mask)
