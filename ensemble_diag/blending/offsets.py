"""Fit class offsets after the blend, for a metric of decisions or for a move to a new class mix.

Searching for a blend directly on a metric such as F1 overfits, because it moves in steps. The blend is
therefore fitted for the NLL, and `tuned_offsets` tunes only an offset for each class, on held-out
probabilities.

Moving a recipe to a new class mix needs probabilities that are calibrated with a bias for each class. A blend
with only a temperature can inherit a bias from its members' training set, and tuned offsets add one on
purpose. `recalibration` tests for that, and corrects it by bias-corrected temperature scaling (Alexandari et
al., 2020).
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ensemble_diag.analysis.context import examples_of
from ensemble_diag.analysis.long_tail import class_mix
from ensemble_diag.analysis.metrics import MetricSpec, apply_formulas
from ensemble_diag.blending.held_out import CrossFitted, Fitted, InMemory, with_only
from ensemble_diag.blending.problem import Problem
from ensemble_diag.engine.jobs import Score
from ensemble_diag.engine.predictors import Adjustment, Predictors
from ensemble_diag.engine.running import sweep
from ensemble_diag.poolings import log_softmax, softmax
from ensemble_diag.store import SplitData

_MAX_SCORES = 2**22  # For tuning, rows are sampled so that rows times classes stays below this.
_MAX_CLASSES = 20  # With more classes, an offset for each would overfit.
_NEVER_PREDICTED = -1e3  # A log-probability that no offset can lift.
_SMOOTHING_WIDTH = 1.5  # The standard deviation of the Gaussian kernel, in steps of the search.
_THRESHOLD_STEPS = np.arange(-25, 26) / 5  # With two classes, the log-odds move by up to 5.
_MIX_STEPS = np.arange(-5, 16) / 10  # With more, the class mix is divided out, to a power from -0.5 to 1.5.
_CLASS_STEPS = np.arange(-10, 11) / 2.5  # Then each class's offset moves by up to 4.

# For recalibration, a split is sampled down to this many probabilities, but to no fewer than this many rows.
_MAX_RECALIBRATED, _MIN_RECALIBRATED_ROWS = 2**19, 2_000
_LEAST_LOG_PROB = -700  # This is about the least whose exponential a float64 can hold.
_P_VALUE = 1e-3  # Below this p-value, the biases are taken to be real.
_RIDGE = 0.1  # A prior with a standard deviation of 3 nats keeps the biases of separable classes finite.


def needs_tuning(goal: MetricSpec) -> bool:
    """Say whether offsets can help a metric. Accuracy, the proper losses and the areas need none."""
    return goal.own is not None or (goal.defined_for_votes and not goal.is_rate)


def tuned_offsets(problem: Problem, held_out: CrossFitted, rows: np.ndarray) -> np.ndarray:
    """Tune the offsets on these rows, by one line search along each of a few directions.

    With two classes the only direction moves the threshold. With more, the first direction favours rare
    classes, and each of the others favours one class.
    """
    split, classes = problem.aimed, problem.split.n_classes
    rows = np.sort(np.random.default_rng(problem.seed).permutation(rows)[: max(_MAX_SCORES // classes, 1)])
    columns = {name: values[rows] for name, values in split.columns.items()}
    split = replace(
        split, labels=problem.labels[rows], example_ids=None, n_examples=len(rows), columns=columns
    )
    log_probs, offsets = held_out.log_probs(rows), np.zeros(classes)
    seen = np.setdiff1d(np.arange(classes), problem.unseen)
    if len(seen) < 2:
        return offsets
    log_probs[:, problem.unseen] = _NEVER_PREDICTED  # Otherwise the search would learn to suppress them.

    searches = [(np.array([-0.5, 0.5]), _THRESHOLD_STEPS)]
    if classes > 2:
        mix, size = class_mix(split)
        searches = [(-np.log(classes * np.maximum(mix, 1 / size)), _MIX_STEPS)]
        searches += [(np.arange(classes) == one, _CLASS_STEPS) for one in seen if classes <= _MAX_CLASSES]
    for direction, steps in searches:
        moved = with_only(split, [InMemory((log_probs + offsets).astype(np.float32))])
        offsets += direction * _shortest_good_step(steps, _gains(problem, moved, direction * 1.0, steps))
    offsets[problem.unseen] = offsets[seen].mean()
    return offsets


def _gains(problem: Problem, split: SplitData, direction: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Score the split's one model at each step along `direction`, so that higher is better."""
    goal, adjustment = problem.goal, Adjustment(np.ones((len(steps), 1)), steps[:, None], direction)
    job = Score(examples_of(split), goal.needs, partial(apply_formulas, [goal]))
    predictors = Predictors.alone(np.zeros(len(steps), np.int64)).adjusted(adjustment)
    scores = sweep(split, predictors, job, replace(problem.resources, client=None))[goal.name][:, 0]
    return scores if goal.higher_is_better else -scores


def _shortest_good_step(steps: np.ndarray, gains: np.ndarray) -> float:
    """Return the shortest step that is about as good as the best, or no step if that gains nothing.

    The scores are jagged, so they are smoothed first, and their scatter around the best point sets how close
    a step must come.
    """
    if not (defined := np.isfinite(gains)).any():
        return 0.0
    steps, gains, places = steps[defined], gains[defined], np.flatnonzero(defined)
    kernel = np.exp(-0.5 * ((places[:, None] - places) / _SMOOTHING_WIDTH) ** 2)
    kernel /= kernel.sum(1, keepdims=True)
    smooth = kernel @ gains
    best, start = smooth.argmax(), np.abs(steps).argmin()
    good = np.flatnonzero(smooth >= smooth[best] - np.sqrt(kernel[best] @ (gains - smooth) ** 2) / 2 - 1e-9)
    shortest = good[np.abs(steps[good]).argmin()]
    return float(steps[shortest] if gains[shortest] > gains[start] else steps[start])


def recalibration(problem: Problem, fitted: Fitted, target: np.ndarray) -> dict[str, Any] | None:
    """Fit the power and biases that calibrate a blend under its `target` class mix, if it needs any."""
    split, seen = problem.split, class_mix(problem.split)[0]
    weights = np.ones(split.n_examples) if split.weights is None else split.weights
    used = (target > 0) & (seen > 0)
    if np.count_nonzero(used) < 2:
        return None
    rows = np.flatnonzero(used[problem.labels] & (weights > 0))
    size = max(_MAX_RECALIBRATED // split.n_classes, _MIN_RECALIBRATED_ROWS)
    rows = np.sort(np.random.default_rng(0).permutation(rows)[:size])
    # The weights are scaled to the effective number of examples.
    weights = weights[rows] / weights[rows].max()
    weights *= weights.sum() / (weights @ weights)
    labels = used.cumsum()[problem.labels[rows]] - 1
    logs = CrossFitted.of_one(split, fitted).log_probs(rows)[:, used]
    logs = np.maximum(logs, _LEAST_LOG_PROB, dtype=float)
    to_split_mix = np.log(seen[used] / target[used])
    if not _is_biased(softmax(logs + to_split_mix), labels, weights):
        return None
    power, biases = _fit_power_and_biases(logs, to_split_mix, labels, weights)
    bias = np.zeros(len(used))
    bias[used] = biases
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
