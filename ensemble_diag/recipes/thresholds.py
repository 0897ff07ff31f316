"""The formulas of prediction sets and of abstention, for recipes and analyses alike.

A threshold is an example's own probability, lowered by a hair. Examples that tie with that one then pass
however they were rounded: in float32 or float64, and from a store or an array.
"""

import math
from collections.abc import Mapping
from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np

from ensemble_diag._messages import counted, option

CANDIDATES = 20  # thresholds that abstention tries
RISK = 0.05  # the chance that the one which it takes errs too often
NEVER = np.inf  # the threshold that answers nothing

_SLACK = 1e-4  # ten times the relative error of a pooled float32
_SPACING = 1e-15  # a few steps of a float64 near 1


def checked_share(name: str, value: object) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ValueError(f"{option(name)} must be above 0 and below 1, as 0.05 is for 5%, not {value!r}.")
    return float(value)


def examples_for_sets(alpha: float) -> int:
    """The fewest with which a set can leave a class out."""
    return math.ceil(1 / _as_meant(alpha)) - 1


def thresholds_for_sets(
    losses: np.ndarray,
    labels: np.ndarray,
    n_classes: int,
    alpha: float,
    by_class: bool,
    prior: np.ndarray | None,
) -> np.ndarray:
    """Compute (predictor, class) thresholds if `by_class`, and (predictor, 1) otherwise, from `-log q[y]`."""
    if by_class:
        return class_thresholds(losses, labels, n_classes, alpha)
    if prior is None:
        return set_thresholds(losses, alpha)[:, None]
    return reweighted_thresholds(losses, labels, prior, alpha)[:, None]


def set_thresholds(losses: np.ndarray, alpha: float) -> np.ndarray:
    """The `floor(alpha (n + 1))`-th smallest q[y], or 0, from `-log q[y]` as (predictor, example)."""
    count = losses.shape[1]
    rank = min(math.floor(_as_meant(alpha) * (count + 1)), count)
    if not rank:
        return np.zeros(len(losses))
    return _just_below(np.partition(losses, count - rank, axis=1)[:, count - rank])


def reweighted_thresholds(
    losses: np.ndarray, labels: np.ndarray, prior: np.ndarray, alpha: float
) -> np.ndarray:
    """Compute thresholds whose sets cover `1 - alpha` of new examples with the class mix `prior`.

    An example weighs its class's share over its class's count. The threshold is the largest q[y] below which
    lies a weight of at most `alpha - reserved_share`, or 0 if that is negative.

    Why it holds: without the reserve, the examples below the threshold weigh at most alpha, so the same is
    true on average of one example of each class. Putting a new example in the place of one of its own class
    moves no more than the largest weight, which the reserve covers.
    """
    counts = np.bincount(labels, minlength=len(prior))
    allowed = alpha - reserved_share(counts, prior) + 1e-12
    if allowed < 0:
        return np.zeros(len(losses))
    order = np.argsort(-losses, axis=1)
    passed = (prior[labels] / counts[labels])[order].cumsum(axis=1) <= allowed
    rows, places = np.arange(len(losses)), np.minimum(passed.sum(axis=1), len(labels) - 1)
    return _just_below(losses[rows, order[rows, places]])


def reserved_share(counts: np.ndarray, prior: np.ndarray) -> float:
    """The part of alpha that is set aside: the largest weight, and the share of classes with no example."""
    return float((prior / np.maximum(counts, 1))[counts > 0].max() + prior[counts == 0].sum())


def _just_below(losses: np.ndarray) -> np.ndarray:
    # Near 1 the slack shrinks with 1 - q, so that confident examples are still told apart.
    losses = losses.astype(float)
    return np.exp(-losses - np.minimum(10 * _SLACK * losses, _SLACK) - _SPACING)


def class_thresholds(losses: np.ndarray, labels: np.ndarray, n_classes: int, alpha: float) -> np.ndarray:
    """(predictor, class), each from the examples of that class."""
    ends = np.bincount(labels, minlength=n_classes).cumsum()[:-1]
    by_class = np.split(np.argsort(labels, kind="stable"), ends)
    return np.stack([set_thresholds(losses.take(rows, axis=1), alpha) for rows in by_class], axis=1)


def candidate_places(count: int) -> np.ndarray:
    """Among examples in falling order of confidence, the last of the first 5%, 10%, ... 100%."""
    return -(-np.arange(1, CANDIDATES + 1) * count // CANDIDATES) - 1


def confidence_thresholds(uncertainties: np.ndarray) -> np.ndarray:
    """The thresholds that just answer examples with these values of `1 - confidence`."""
    return np.maximum(1 - (uncertainties.astype(float) * (1 + _SLACK) + _SPACING), 0)


def safest_threshold(
    candidates: np.ndarray, answered: np.ndarray, errors: np.ndarray, max_error: float
) -> np.ndarray:
    """Along the last axis, the one that answers most with its bound on the error within `max_error`."""
    return np.where(_is_within(answered, errors, max_error), candidates, NEVER).min(axis=-1)


def examples_for_abstention(answered: np.ndarray, errors: np.ndarray, max_error: float) -> np.ndarray:
    """How many it would take for some candidate to pass at the same rates; inf if all err too often."""
    count = answered[..., -1:]
    low, high = np.zeros(answered.shape), np.full(answered.shape, 40.0)  # log2 of the number of examples
    for _ in range(40):
        middle = (low + high) / 2
        scale = 2**middle / count
        passes = _is_within(answered * scale, errors * scale, max_error)
        low, high = np.where(passes, low, middle), np.where(passes, middle, high)
    return np.where(errors < max_error * answered, np.ceil(2**high), np.inf).min(axis=-1)


def _is_within(answered: np.ndarray, errors: np.ndarray, max_error: float) -> np.ndarray:
    """Whether Clopper and Pearson's upper bound is."""
    from scipy.special import betainc

    hopeful = errors < max_error * answered
    chance = np.ones(answered.shape)  # of so few errors, if their rate were `max_error`
    chance[hopeful] = betainc((answered - errors)[hopeful], errors[hopeful] + 1, 1 - max_error)
    return chance <= RISK / CANDIDATES


def _as_meant(share: float) -> Fraction:
    """Raise a share by its rounding error, so that it gives the intended rank.

    In floating point, 0.29 * 100 is below 29, and 1 - 0.9 is below 0.1.
    """
    return Fraction(share) + Fraction(_SPACING)


# What thresholds promise, in words. Each function takes the fields that a recipe's file has for them.

UNKNOWN_MIX = (
    "The recipe does not record the class mix that it is for, and the thresholds hold only under the mix of "
    "the split that they were fitted on. Select again, or use sets by class, which hold under any mix."
)


def of_sets(fields: Mapping[str, Any]) -> str:
    whose = ", whichever class that is" if fields["by_class"] else ""
    promise = f"a set holds the true class with probability at least {1 - fields['alpha']:.10g}{whose}"
    return _stated("Sets were", promise, fields)


def of_abstention(fields: Mapping[str, Any]) -> str:
    if "threshold" in fields and fields["threshold"] is None:  # an analysis has one for each ensemble
        return (
            f"{_origin('Abstention was', fields)} No threshold could promise an error of at most "
            f"{fields['max_error']:g}, so every example is refused."
        )
    promise = (
        f"the error among the answers is at most {fields['max_error']:g}, with {1 - RISK:.0%} confidence"
    )
    return _stated("Abstention was", promise, fields)


def _origin(subject: str, fields: Mapping[str, Any]) -> str:
    each = ", one from each group" if fields["one_per_group"] else ""
    return f"{subject} fitted on {counted(fields['n_examples'], 'example')} of split {fields['fit']!r}{each}."


def _stated(subject: str, promise: str, fields: Mapping[str, Any]) -> str:
    start = _origin(subject, fields)
    if fields["void"]:
        return f"{start} There is no guarantee. {fields['void']}"
    mix = ", but with the class mix of the target prior" if fields["reweighted"] else ""
    return f"{start} For new examples drawn like those{mix}, {promise}."
