"""The formulas of prediction sets, abstention and operating points, and descriptions of their guarantees.

Recipes and analyses share them. A threshold is one example's own probability, lowered slightly. Examples that
tie with that one then pass however they were rounded: in float32 or float64, and from a store or an array.
"""

import math
from collections.abc import Mapping
from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np

from ensemble_diag._messages import counted, option

CANDIDATES = 20  # Abstention and a precision target each try this many thresholds.
RISK = 0.05  # The probability that a fitted threshold misses its target.
CANDIDATE_RISK = RISK / CANDIDATES  # Bonferroni's correction divides that risk among the candidates.
NEVER = np.inf  # No confidence reaches this threshold, so nothing is answered.
TARGETS = ("recall", "precision", "false_positive_rate")  # An operating point can guarantee one of these.

_SLACK = 1e-4  # This is ten times the relative error of a pooled float32.
_SPACING = 1e-15  # This is a few steps of a float64 near 1.


def checked_share(name: str, value: object) -> float:
    """Return an option as a float, after checking that it lies strictly between 0 and 1."""
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ValueError(f"{option(name)} must be above 0 and below 1, as 0.05 is for 5%, not {value!r}.")
    return float(value)


def examples_for_sets(alpha: float) -> int:
    """Return the smallest number of examples with which a set can leave a class out."""
    return math.ceil(1 / _rounded_up(alpha)) - 1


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
        return _class_thresholds(losses, labels, n_classes, alpha)
    if prior is None:
        return _marginal_thresholds(losses, alpha)[:, None]
    return reweighted_thresholds(losses, labels, prior, alpha)[:, None]


def _marginal_thresholds(losses: np.ndarray, alpha: float) -> np.ndarray:
    """Find the `floor(alpha (n + 1))`-th smallest q[y], or 0, from (predictor, example) losses."""
    count = losses.shape[1]
    rank = min(math.floor(_rounded_up(alpha) * (count + 1)), count)
    if not rank:
        return np.zeros(len(losses))
    return _just_below(np.partition(losses, count - rank, axis=1)[:, count - rank])


def reweighted_thresholds(
    losses: np.ndarray, labels: np.ndarray, prior: np.ndarray, alpha: float
) -> np.ndarray:
    """Compute thresholds whose sets cover `1 - alpha` of new examples with the class mix `prior`.

    Each example's weight is its class's share divided by its class's count. The threshold is the largest q[y]
    such that the examples below it have a total weight of at most `alpha - reserved_share`. It is 0 if that
    limit is negative.

    The guarantee holds for this reason. Without the reserve, the examples below the threshold have a total
    weight of at most alpha, so the same is true on average of one example of each class. Replacing an example
    with a new one of the same class changes that total by at most the largest weight, which the reserve
    covers.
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
    """Compute the part of alpha that is set aside: the largest weight, plus the unseen classes' share."""
    return float((prior / np.maximum(counts, 1))[counts > 0].max() + prior[counts == 0].sum())


def _just_below(losses: np.ndarray) -> np.ndarray:
    """Convert losses `-log q` to thresholds that lie slightly below q."""
    # Near 1 the slack shrinks with 1 - q, so that confident examples are still told apart.
    losses = losses.astype(float)
    return np.exp(-losses - np.minimum(10 * _SLACK * losses, _SLACK) - _SPACING)


def _class_thresholds(losses: np.ndarray, labels: np.ndarray, n_classes: int, alpha: float) -> np.ndarray:
    """Compute (predictor, class) thresholds, each from the examples of that class."""
    ends = np.bincount(labels, minlength=n_classes).cumsum()[:-1]
    by_class = np.split(np.argsort(labels, kind="stable"), ends)
    return np.stack([_marginal_thresholds(losses.take(rows, axis=1), alpha) for rows in by_class], axis=1)


def candidate_places(count: int) -> np.ndarray:
    """Return the positions at which the first 5%, 10%, ... 100% of `count` sorted examples end."""
    return -(-np.arange(1, CANDIDATES + 1) * count // CANDIDATES) - 1


def confidence_thresholds(uncertainties: np.ndarray) -> np.ndarray:
    """Compute the thresholds that examples with these values of `1 - confidence` just reach."""
    return np.maximum(1 - (uncertainties.astype(float) * (1 + _SLACK) + _SPACING), 0)


def safest_threshold(
    candidates: np.ndarray, answered: np.ndarray, errors: np.ndarray, max_error: float
) -> np.ndarray:
    """Choose, along the last axis, the lowest threshold whose error bound is within `max_error`."""
    return np.where(_is_within(answered, errors, max_error), candidates, NEVER).min(axis=-1)


def examples_for_abstention(answered: np.ndarray, errors: np.ndarray, max_error: float) -> np.ndarray:
    """Find how many examples it would take for some candidate to pass at the same error rates.

    The result is infinite if every candidate's error rate is at least `max_error`.
    """
    count = answered[..., -1:]
    low, high = np.zeros(answered.shape), np.full(answered.shape, 40.0)  # These bracket log2 of the count.
    for _ in range(40):
        middle = (low + high) / 2
        scale = 2**middle / count
        passes = _is_within(answered * scale, errors * scale, max_error)
        low, high = np.where(passes, low, middle), np.where(passes, middle, high)
    return np.where(errors < max_error * answered, np.ceil(2**high), np.inf).min(axis=-1)


def _is_within(answered: np.ndarray, errors: np.ndarray, max_error: float) -> np.ndarray:
    """Test whether the Clopper-Pearson upper bound on the error rate is within `max_error`."""
    from scipy.special import betainc

    is_below = errors < max_error * answered
    p_value = np.ones(answered.shape)  # The probability of so few errors, if their rate were `max_error`.
    p_value[is_below] = betainc((answered - errors)[is_below], errors[is_below] + 1, 1 - max_error)
    return p_value <= CANDIDATE_RISK


def examples_for_rate(miss_rate: float, risk: float = RISK) -> int:
    """Return the smallest number of examples that can show a miss rate below this, if none is missed."""
    return math.ceil(math.log(risk) / math.log1p(-miss_rate))


def allowed_misses(count: int, miss_rate: float) -> int:
    """Return the largest k with `BinomialCDF(k; count, miss_rate) <= RISK`, or -1 if there is none."""
    from scipy.special import betainc

    misses = np.arange(min(math.ceil(count * miss_rate), count))
    return int(np.count_nonzero(betainc(count - misses, misses + 1, 1 - miss_rate) <= RISK)) - 1


def precision_places(count: int, positive_share: float, precision: float) -> np.ndarray:
    """Choose the candidates for a precision target, as positions among examples sorted by falling score.

    They are spread evenly from the fewest predicted positives that could prove the target to the most that
    could meet it. They must not depend on these examples' labels, so `positive_share` comes from elsewhere.
    """
    fewest = min(examples_for_rate(1 - precision, CANDIDATE_RISK), count)
    most = np.clip(count * positive_share / precision, min(2 * fewest, count), count)
    return np.linspace(fewest, most, CANDIDATES).astype(int) - 1


def precision_at(rates: Mapping[str, Any], positive_share: float) -> float | None:
    """Compute the precision that a recall and a false positive rate give under a class mix, if defined."""
    if rates["recall"] is None or rates["false_positive_rate"] is None:
        return None
    true, false = positive_share * rates["recall"], (1 - positive_share) * rates["false_positive_rate"]
    return float(true / (true + false)) if true + false else None


def nudged(probabilities: np.ndarray, direction: int) -> np.ndarray:
    """Move probabilities slightly up (1) or down (-1), so that examples tied with them fall on one side."""
    step = np.minimum(_SLACK * probabilities, 10 * _SLACK * (1 - probabilities) + _SPACING)
    return np.maximum(probabilities + direction * (step + np.finfo(float).tiny), 0)


def _rounded_up(share: float) -> Fraction:
    """Raise a share by its rounding error, so that it gives the intended rank.

    In floating point, 0.29 * 100 is below 29, and 1 - 0.9 is below 0.1.
    """
    return Fraction(share) + Fraction(_SPACING)


# Descriptions of the guarantees. Each function takes the thresholds' entry in a recipe's file.

UNKNOWN_MIX = (
    "The recipe does not record the class mix that it is for, and the thresholds hold only under the mix of "
    "the split that they were fitted on. Select again, or use sets by class, which hold under any mix."
)


def of_sets(fields: Mapping[str, Any]) -> str:
    """Describe what prediction sets were fitted on, and what they guarantee."""
    for_each_class = ", whichever class that is" if fields["by_class"] else ""
    guarantee = (
        f"a set holds the true class with probability at least {1 - fields['alpha']:.10g}{for_each_class}"
    )
    text = _with_guarantee("Sets were", guarantee, fields)
    if worst := fields.get("worst_class"):
        text += (
            f" The class that they cover least there is {worst['class']!r}, in {worst['coverage']:.1%} of "
            f"its {counted(worst['n_examples'], 'example')}."
        )
        if not fields["by_class"] and worst["coverage"] < 1 - fields["alpha"]:
            text += f" To cover every class, fit them with {option('by_class', True)}."
    return text


def of_operating_point(fields: Mapping[str, Any], positive: str) -> str:
    """Describe a decision threshold, what it guarantees, and its rates on the examples used to fit it."""
    words = {name: name.replace("_", " ") for name in TARGETS}
    bound = "at most" if fields["target"] == "false_positive_rate" else "at least"
    guarantee = (
        f"the {words[fields['target']]} is {bound} {fields['level']:g}, with {1 - RISK:.0%} confidence"
    )
    rates = ", ".join(f"{words[name]} {fields[name]:.3g}" for name in TARGETS if fields[name] is not None)
    return (
        f"It predicts {positive!r} from a probability of {fields['threshold']:.6g}. "
        f"{_with_guarantee('That threshold was', guarantee, fields)} At the fit it gave {rates}."
    )


def of_abstention(fields: Mapping[str, Any]) -> str:
    """Describe what an abstention threshold was fitted on, and what it guarantees."""
    if "threshold" in fields and fields["threshold"] is None:  # An analysis passes no threshold.
        return (
            f"{_origin('Abstention was', fields)} No threshold could guarantee an error of at most "
            f"{fields['max_error']:g}, so every example is refused."
        )
    guarantee = (
        f"the error among the answers is at most {fields['max_error']:g}, with {1 - RISK:.0%} confidence"
    )
    return _with_guarantee("Abstention was", guarantee, fields)


def of_cascade(fields: Mapping[str, Any]) -> str:
    """Describe what a cascade costs, what it was tested on, and what it guarantees."""
    guarantee = (
        f"at most {100 * fields['max_change']:g}% of predictions differ from those with all members, with "
        f"{1 - RISK:.0%} confidence"
    )
    return (
        f"With the cascade, an example costs {fields['mean_cost']:.3g} on average instead of "
        f"{fields['stages'][-1]['cost']:.3g}, and {fields['changed']:.2%} of held-out predictions changed. "
        + _with_guarantee("Its exits were", guarantee, fields)
    )


def _origin(subject: str, fields: Mapping[str, Any]) -> str:
    each = ", one from each group" if fields["one_per_group"] else ""
    return f"{subject} fitted on {counted(fields['n_examples'], 'example')} of split {fields['fit']!r}{each}."


def _with_guarantee(subject: str, guarantee: str, fields: Mapping[str, Any]) -> str:
    start = _origin(subject, fields)
    if fields["void"]:
        return f"{start} There is no guarantee. {fields['void']}"
    mix = ", but with the class mix of the target prior" if fields["reweighted"] else ""
    return f"{start} For new examples drawn like those{mix}, {guarantee}."
