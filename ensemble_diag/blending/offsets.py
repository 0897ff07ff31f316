"""Tune class offsets for a metric of decisions, such as F1, on held-out probabilities.

Searching for a blend directly on such a metric overfits, because it moves in steps. The blend is therefore
fitted for the NLL, and only these few offsets are tuned for the metric.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from ensemble_diag.analysis.context import examples_of
from ensemble_diag.analysis.long_tail import class_mix
from ensemble_diag.analysis.metrics import MetricSpec, apply_formulas
from ensemble_diag.blending.held_out import CrossFitted, InMemory, with_only
from ensemble_diag.blending.problem import Problem
from ensemble_diag.engine.jobs import Score
from ensemble_diag.engine.predictors import Adjustment, Predictors
from ensemble_diag.engine.running import sweep
from ensemble_diag.store import SplitData

_MAX_SCORES = 2**22  # Rows are sampled so that rows times classes stays below this.
_MAX_CLASSES = 20  # With more classes, an offset for each would overfit.
_NEVER_PREDICTED = -1e3  # A log-probability that no offset can lift.
_SMOOTHING_WIDTH = 1.5  # The standard deviation of the Gaussian kernel, in steps of the search.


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

    searches = [(np.array([-0.5, 0.5]), np.arange(-25, 26) / 5)]
    if classes > 2:
        mix, size = class_mix(split)
        searches = [(-np.log(classes * np.maximum(mix, 1 / size)), np.arange(-5, 16) / 10)]
        searches += [
            (np.arange(classes) == one, np.arange(-10, 11) / 2.5) for one in seen if classes <= _MAX_CLASSES
        ]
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
