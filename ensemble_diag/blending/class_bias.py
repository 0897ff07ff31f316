"""Testing whether a recipe's probabilities favour some classes, and fitting a correction if they do.

Moving a recipe to a new class mix needs probabilities that are calibrated with a bias for each class. A blend
with only a temperature can inherit a bias from its members' training set, and offsets that are tuned for a
metric add one on purpose. The correction is bias-corrected temperature scaling (Alexandari et al., 2020).
"""

from typing import Any

import numpy as np

from ensemble_diag.analysis.long_tail import class_mix
from ensemble_diag.poolings import log_softmax, softmax
from ensemble_diag.recipes import Recipe
from ensemble_diag.recipes.labelled import BoundRecipe
from ensemble_diag.store import LogitStore, SplitData

_MAX_VALUES = 2**21  # A larger split is sampled down to this many probabilities.
_P_VALUE = 1e-3  # Below this p-value, the biases are taken to be real.
_RIDGE = 0.1  # A prior with a standard deviation of 3 nats keeps the biases of separable classes finite.


def recalibration(recipe: Recipe, store: LogitStore, split: SplitData) -> dict[str, Any] | None:
    """Fit the power and biases that calibrate a recipe under its class mix, if it needs any."""
    assert split.labels is not None
    target, seen = np.array(recipe.class_mix), class_mix(split)[0]
    weights = np.ones(split.n_examples) if split.weights is None else split.weights
    used = (target > 0) & (seen > 0)
    if np.count_nonzero(used) < 2:
        return None
    rows = np.flatnonzero(used[split.labels] & (weights > 0))
    rows = np.sort(np.random.default_rng(0).permutation(rows)[: max(_MAX_VALUES // split.n_classes, 1)])
    # The weights are scaled to the effective number of examples.
    weights = weights[rows] / weights[rows].max()
    weights *= weights.sum() / (weights @ weights)
    labels = used.cumsum()[split.labels[rows]] - 1
    logs = np.log(np.maximum(BoundRecipe.of(recipe, store, split).probabilities(rows)[:, used], 1e-300))
    to_split_mix = np.log(seen[used] / target[used])
    if not _is_biased(softmax(logs + to_split_mix), labels, weights):
        return None
    power, fitted = _fit_power_and_biases(logs, to_split_mix, labels, weights)
    bias = np.zeros(len(used))
    bias[used] = fitted
    return {"power": power, "bias": bias.tolist()}


def _is_biased(probabilities: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> bool:
    """Test whether the classes' counts differ from the sums of their probabilities, by a score test."""
    from scipy.special import chdtrc

    count = probabilities.shape[1]
    excess = np.bincount(labels, weights, count) - weights @ probabilities
    # Adding 1 keeps a single surprise in a rare class from deciding the test.
    variances = weights @ (probabilities * (1 - probabilities)) + 1
    return bool(chdtrc(count - 1, np.sum(excess**2 / variances) * (count - 1) / count) < _P_VALUE)


def _fit_power_and_biases(
    logs: np.ndarray, offsets: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray]:
    """Minimise the weighted NLL of `softmax(power * logs + offsets + bias)`."""
    from scipy.optimize import minimize

    true, start = (np.arange(len(labels)), labels), np.append(1, np.zeros(len(offsets)))

    def loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        fitted = log_softmax(parameters[0] * logs + offsets + parameters[1:])
        errors, change = np.exp(fitted), parameters - start
        errors[true] -= 1
        gradient = np.append(weights @ np.einsum("nc,nc->n", errors, logs), weights @ errors)
        return _RIDGE * (change @ change) / 2 - weights @ fitted[true], gradient + _RIDGE * change

    bounds = [(0.1, 10), *[(-30, 30)] * len(offsets)]
    found = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-7).x
    return float(found[0]), found[1:]
