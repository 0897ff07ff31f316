"""Detect whether scores are probabilities or logits. The rules are in docs/your-predictions.md.

Damaged probabilities must never be taken for logits in silence, and real logits must cause no warning.
"""

import numpy as np

from ensemble_diag._messages import option, warn
from ensemble_diag.scores.arrays import count_rows, is_whole
from ensemble_diag.scores.conversion import SLACK, ModelLabel

ENOUGH_ROWS = 30  # A pattern in this many rows is unlikely to be an accident.
_NEARLY_ALL = 0.9  # If this share of the rows fits a kind, the others are taken to be damaged.
_SAMPLE = 2000  # The slower checks look at an even sample of about this many rows.
_USUAL_SUMS = np.array([100, 255])  # These are the totals of percentages and of 8-bit probabilities.


def _kind_advice(owner: ModelLabel) -> str:
    return f"Say what they are with {option('kind', 'logits')} or {owner.kind('probs')}."


def detect_kind(values: np.ndarray, owner: ModelLabel) -> str:
    """Return the kind of one model's (example, column) scores: "probs", at any scale, or "logits"."""
    if values.shape[1] == 1:
        return _kind_of_column(values[:, 0], owner)
    lowest, highest = float(values.min()), float(values.max())
    if lowest >= -SLACK and highest <= 1 + SLACK:
        fitting = sums_to_one(values)
        # Rows of zeros were never predicted. They are refused as such once the kind is known.
        if fitting.any() and (fitting | ~values.any(axis=1)).all():
            return "probs"
        if _never_negative(lowest, highest):
            raise ValueError(
                f"The scores of {owner} are ambiguous: all lie in [0, 1], like probabilities, but "
                f"{count_rows(~fitting)} do not sum to 1. {_kind_advice(owner)} If each column is a model, "
                f"or each row a class, say so with {option('axes')}. Multi-label outputs, where several "
                "classes may be true at once, are not supported."
            )
    sample = values[:: max(len(values) // _SAMPLE, 1)]
    _check_no_whole_column(sample, owner)
    _check_not_mostly_probabilities(values, sample, owner)
    return "probs" if _are_scaled_probabilities(sample, owner) else "logits"


def are_log_probabilities(values: np.ndarray) -> bool:
    """Return whether the exponentials of every row sum to 1, as the output of a log-softmax does."""
    return bool(values.max() <= SLACK and sums_to_one(np.exp(values)).all())


def sums_to_one(values: np.ndarray) -> np.ndarray:
    """Mark the rows that sum to 1, within the tolerance for rounded probabilities."""
    return np.abs(values.sum(axis=-1, dtype=np.float64) - 1) <= SLACK


def are_probabilities(values: np.ndarray) -> np.ndarray:
    """Mark the rows that could be probabilities."""
    in_range = (values.min(axis=-1) >= -SLACK) & (values.max(axis=-1) <= 1 + SLACK)
    return in_range if values.shape[-1] == 1 else in_range & sums_to_one(values)


def surely_probabilities(values: np.ndarray) -> bool:
    """Return whether logits could hardly look like this: many rows, or unrounded ones, sum to 1."""
    if not are_probabilities(values).all():
        return False
    if len(values) >= ENOUGH_ROWS:
        return bool((values != values[0]).any())
    rounded = np.allclose(values, values.round(2), rtol=0, atol=1e-6)
    return values.shape[1] > 1 and not rounded and np.allclose(values.sum(axis=1), 1, rtol=0, atol=1e-5)


def _never_negative(lowest: float, highest: float) -> bool:
    """Return whether no score is negative by more than rounding, relative to the scores' scale."""
    return lowest >= -SLACK * highest


def _kind_of_column(column: np.ndarray, owner: ModelLabel) -> str:
    """Return the kind of a single column of scores for two classes."""
    lowest, highest = float(column.min()), float(column.max())
    if is_whole(column).all():
        raise ValueError(
            f"The scores of {owner} are one column of whole numbers: one class, or predicted classes. Scores "
            "for at least two classes are needed. If these are the scores of the second of two classes, say "
            f"so with {option('kind', 'probs')}, {option('kind', 'percent')} or {owner.kind('logits')}."
        )
    inside = are_probabilities(column[:, None])
    if inside.all() and (highest > 0 or lowest > -1e-6):
        return "probs"
    if highest <= 0:
        raise ValueError(
            f"The scores of {owner} are one column with no positive value, which is ambiguous. Say what it "
            f"is with {option('kind', 'logits')} or {owner.kind('log_probs')}."
        )
    many = len(column) >= ENOUGH_ROWS
    if many and inside.mean() >= _NEARLY_ALL and np.ptp(column[inside]) > 0.5:
        raise ValueError(
            f"The scores of {owner} look like probabilities, except in {count_rows(~inside)}. Fix those "
            f"rows, or pass {owner.kind('logits')} if they are log-odds."
        )
    if _never_negative(lowest, highest):
        advice = (
            f"they are never negative and reach {highest:.4g}. If they are percentages, pass "
            f"{owner.kind('percent')}; on another scale, divide by it. If they are log-odds, pass "
            f"{owner.kind('logits')}."
        )
        if many:
            raise ValueError(f"The scores of {owner} are ambiguous: {advice}")
        # A few log-odds can all be positive by chance.
        warn(f"The scores of {owner} were read as log-odds, though {advice}")
    return "logits"


def _check_no_whole_column(sample: np.ndarray, owner: ModelLabel) -> None:
    """Refuse a column of whole numbers among fractions, which is probably labels or ids."""
    whole = is_whole(sample)
    counts = whole.all(axis=0) & (sample != sample[0]).any(axis=0)
    if len(sample) >= ENOUGH_ROWS and counts.any() and not counts.all() and whole[:, ~counts].mean() < 0.1:
        raise ValueError(
            f"The scores of {owner} have only whole numbers in column {counts.argmax():,}, as labels or ids "
            f"would. Leave it out (for files, with {option('id_column')}, {option('label_column')} or "
            f"{option('score_columns')}), or pass {owner.kind('logits')} if it holds scores too."
        )


def _check_not_mostly_probabilities(values: np.ndarray, sample: np.ndarray, owner: ModelLabel) -> None:
    """Refuse scores of which many rows, but not all, are probabilities.

    Small whole logits such as 1 and 0 often sum to 1, so they are weaker evidence than fractions are.
    """
    fitting = are_probabilities(sample)
    fractional = fitting & ~is_whole(sample).all(axis=1)
    many = len(sample) >= ENOUGH_ROWS
    has_evidence = fractional.sum() > 1 and fractional.mean() >= (0.2 if many else 0.5)
    if has_evidence or (many and fitting.mean() >= _NEARLY_ALL):
        raise ValueError(
            f"The scores of {owner} look like probabilities, except in "
            f"{count_rows(~are_probabilities(values))}. Fix those rows, or pass {owner.kind('logits')} if "
            "all are logits."
        )


def _are_scaled_probabilities(sample: np.ndarray, owner: ModelLabel) -> bool:
    """Return whether the rows are shares of one total, such as 100.

    Raise an error if they could equally be shifted logits.
    """
    rows = sample[sample.any(axis=1) & np.isfinite(sample).all(axis=1)].astype(np.float64)
    if not len(rows):
        return False
    sums = rows.sum(axis=1)
    total, n_classes = float(np.median(sums)), rows.shape[1]
    positive = rows.min(axis=1) >= -SLACK * total
    if total <= 0 or positive.mean() < _NEARLY_ALL:
        return False
    errors = np.abs(sums - total)
    usual = bool((np.abs(total / _USUAL_SUMS - 1) <= SLACK).any())
    # Logits that only mark one class have one sum too, but few distinct rows, and all of one shape.
    diverse = len(np.unique(rows, axis=0)) > n_classes or np.ptp(rows.max(axis=1)) > 0
    varied = diverse or (usual and (rows > 0).sum(axis=1).max() > 1)
    # Probabilities come near zero. Logits that were shifted above it stay far away, as weak ones do.
    flat = np.median(rows.min(axis=1)) > 0.25 * total / n_classes
    rounding = 0.65 * np.sqrt(n_classes) * _rounding_step(rows, fewest=1 if flat else 2)
    if len(rows) < ENOUGH_ROWS:
        exact = len(np.unique(rows, axis=0)) > 2 and errors.max() <= 1e-3 * total and not is_whole(rows).all()
        constant = exact or (varied and usual and errors.max() <= max(SLACK * total, rounding))
    else:
        constant = varied and np.mean(errors <= max(SLACK * total, rounding)) >= _NEARLY_ALL
        if flat and not usual:  # Any logits have nearly equal sums if they are shifted far enough.
            constant = constant and np.median(errors) <= max(0.1 * np.ptp(rows, axis=1).mean(), rounding)
    if not constant:
        return False
    certain = len(rows) >= ENOUGH_ROWS and diverse and not flat
    if certain and positive.all() and errors.max() <= SLACK * total:
        return True
    raise ValueError(
        f"The scores of {owner} are ambiguous: their rows sum to about {total:.4g} and are not negative, "
        f"like percentages or counts of votes, but logits can be so too. {_kind_advice(owner)}"
    )


def _rounding_step(rows: np.ndarray, fewest: int) -> float:
    """Return the spacing of the grid on which the values lie, allowing for noise, or 0 if there is none."""
    gaps = np.diff(np.unique(rows))
    steps = gaps[gaps > 1e-3 * gaps.max(initial=0)]
    return float(steps.min()) if len(steps) >= fewest else 0
