"""Check the reading of one model's scores against the data, whether they came from a file or from memory.

The readers decide what each column is from headings and options. The checks here look for patterns that
class scores would not have:

- A lone column is the confidence of the predicted class, not the probability of one fixed class.
- Some rows are exactly 0 because they were never predicted.
- The rows are shuffled, but the labels are in the order of their ids.
- Every row is sorted, so that the columns are ranks.
- The columns are the margins of one-against-one classifiers.
- A lone column is the output of a regression on labels of 0 and 1, not log-odds.

Valid scores can resemble each of these: a model of a rare class always ranks it last, and a tree gives exact
zeros. Each check therefore asks for evidence that chance would rarely produce, and passes if there are too
few rows to tell. An option switches off only the check whose question it answers.
"""

import math
import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ensemble_diag._messages import listing, option
from ensemble_diag.records import Predictions
from ensemble_diag.scores.arrays import count_rows
from ensemble_diag.scores.conversion import ModelLabel, Reading
from ensemble_diag.scores.detection import ENOUGH_ROWS
from ensemble_diag.validation.labels import named_class

_TOP_HEADING = re.compile(r"(max(imum)?|top1?|highest)(class)?(p|prob(a|s|ability)?|score|conf(idence)?)")
_CONFIDENCE_HEADING = re.compile(r"(pred(icted|iction)?|model)?(conf|confidences?|certainty)(score|pct)?")
_HALF = {"auto": 0.5, "probs": 0.5, "percent": 50.0, "logits": 0.0, "log_probs": math.log(0.5)}
_VARIED = 10  # The number of distinct values below which scores are treated as discrete.
_SHORTEST_RUN = 10  # The number of consecutive rows that count as a run.
_NEAREST = 128  # The number of rows nearest to a tie that are used to estimate the density there.
_SAMPLE = 20_000  # The most rows that are compared with one another.
_MISSING_ROWS = 15  # If this many rows are expected to be out of order, chance cannot explain finding none.


@dataclass(frozen=True, eq=False)
class ScoresAsRead:
    """One model's scores and their reading. Rows, columns and labels are in the order that the user gave."""

    values: np.ndarray
    logits: np.ndarray  # The values after conversion, with two columns in place of a lone one.
    labels: np.ndarray | None  # Positions among the columns of `logits`.
    reading: Reading
    given: Predictions
    owner: ModelLabel
    classes: list[str]


def check_not_top_confidence(
    column: np.ndarray, given: Predictions, owner: ModelLabel, *, serving: bool
) -> None:
    """Refuse a lone column that its heading or the predicted classes show to be the top class's confidence.

    This runs before the labels are matched to the columns, which would fail with a less helpful message.
    """
    if serving and len(column) < ENOUGH_ROWS:
        return
    heading = re.sub(r"[\W_]", "", (given.column_name or "").lower())
    cells = pd.Series(np.ravel([] if given.predicted is None else given.predicted))
    predicted, names = pd.factorize(cells.mask(cells.isin([""])))
    half = _HALF[given.own_kind] * (100 if given.own_kind == "auto" and column.max() > 50 else 1)
    never_below_half = bool(column.min() >= half - 1e-6)
    remedy = "leave out the column of predicted classes"
    if len(names) > 2:
        sign = f"the predicted class takes {len(names):,} values ({listing(names, most=4)})"
    elif never_below_half and len(names) == 2 and _contradicts(predicted, column, half):
        sign = "it is never below a half, although the predicted class varies"
    elif _TOP_HEADING.fullmatch(heading) or (never_below_half and _CONFIDENCE_HEADING.fullmatch(heading)):
        sign = f"it is headed {given.column_name!r}" + (" and never below a half" if never_below_half else "")
        remedy = "head it with that class's name, as in 'prob_1'"
    else:
        return
    raise ValueError(_top_confidence(owner, sign, remedy))


def contradiction(scores: ScoresAsRead, *, serving: bool) -> str | None:
    """Return a message that says how the scores contradict their reading, or None if they do not.

    When `serving`, two things are not checked: small batches, whose rows may have been selected in any way,
    and the kind of the scores, which the recipe already knows.
    """
    if scores.given.trained_here or (serving and len(scores.values) < ENOUGH_ROWS):
        return None
    if message := _unpredicted_rows(scores) or _labels_in_order_of_ids(scores):
        return message
    if scores.reading.is_one_column:
        return _folded_column(scores) or (None if serving else _regression(scores))
    return None if scores.given.axes_given else _ranks(scores) or _pairwise_margins(scores)


# The confidence of the predicted class


def _top_confidence(owner: ModelLabel, sign: str, remedy: str) -> str:
    return (
        f"The one column of scores of {owner} seems to hold only the top class's confidence: {sign}. Save a "
        "score for every class. With two classes, use 1 minus the confidence in the rows where the first "
        f"class is predicted. If the column really is for one fixed class of two, {remedy}."
    )


def _contradicts(predicted: np.ndarray, column: np.ndarray, half: float) -> bool:
    """Return whether two predicted classes vary in a way that no threshold on the column explains."""
    if len(predicted) != len(column):
        return False
    first, second = (column[(predicted == code) & (column > half + 1e-6)] for code in (0, 1))
    if not len(first) or not len(second):
        return False
    is_threshold = first.max() < second.min() or second.max() < first.min()
    # A few rows can fall on two sides of a threshold by chance.
    return not is_threshold or len(column) < ENOUGH_ROWS


def _folded_column(scores: ScoresAsRead) -> str | None:
    """Detect a column of top-class confidences from its values, without a heading or predicted classes."""
    if not scores.reading.is_probability or named_class(scores.given.column_name, scores.classes) is not None:
        return None
    if not _is_sorted(scores, (int(scores.reading.columns == "second"),)):
        return None
    remedy = "give it as a table or Series headed with that class's name, as in 'prob_1'"
    return _top_confidence(scores.owner, "it is never below a half", remedy)


# Ranks


def _ranks(scores: ScoresAsRead) -> str | None:
    if not _is_sorted(scores, (0, -1)):
        return None
    return (
        f"The scores of {scores.owner} are sorted within every row, so the columns seem to be ranks (the top "
        "score, the second, and so on) and not classes. Save a score for every class, with the classes in "
        f"the same order in every row. {_if_they_are_classes()}"
    )


def _if_they_are_classes() -> str:
    return (
        f"If each column really is a class, pass {option('axes', 'example,class')}, or for an array of "
        f"several models {option('axes', 'model,example,class')}."
    )


def _is_sorted(scores: ScoresAsRead, tops: tuple[int, ...]) -> bool:
    """Return whether the rows were sorted, with their largest value in one of the end columns `tops`.

    A weak model of unbalanced classes also has the same order in every row. Sorting leaves two further signs:
    neighbouring columns come right up to a tie without ever crossing, or the labels disagree with the order.
    """
    for top in tops:
        step = 1 if top == 0 else -1
        logits = scores.logits[:, ::step]
        if not all((rows[:, :-1] >= rows[:, 1:]).all() for rows in (logits[:16], logits)):
            continue
        with np.errstate(invalid="ignore"):  # Two zero probabilities have no gap.
            gaps = -np.diff(logits[:, :21].astype(np.float64), axis=1)
        if sum(map(_expected_crossings, gaps.T)) >= _MISSING_ROWS:
            return True
        if scores.labels is not None:
            return _labels_deny_top_column(logits, scores.labels == top % logits.shape[1])
    return False


def _expected_crossings(gaps: np.ndarray) -> float:
    """Estimate how many gaps would be negative if their density continued smoothly through 0.

    The smallest gaps are counted in two bins of equal width, and the counts are extrapolated geometrically to
    the bin below 0. A tail that thins out before it reaches 0 gives an estimate near 0.
    """
    has_ties = (gaps == 0).any()  # Rounding turns the smallest gaps into ties.
    gaps = np.sort(gaps[np.isfinite(gaps) & (gaps > 0)])
    distinct = np.unique(gaps)
    if len(distinct) < _VARIED:
        return 0.0
    # Each bin must span about two distinct values, or the counts of rounded scores would be erratic.
    width = max(gaps[min(_NEAREST, len(gaps) * 3 // 4)], distinct[3]) / 2
    near, both = np.searchsorted(gaps, [width, 2 * width], side="right")
    if not has_ties and distinct[0] * np.searchsorted(distinct, width) > 5 * width:
        return 0.0  # The gaps stop well short of 0.
    return float(near**2 / max(near, both - near))


def _labels_deny_top_column(logits: np.ndarray, is_top: np.ndarray) -> bool:
    """Return whether the first column is the label far less often than it claims, and barely predicts it.

    A model that is merely biased towards one class still scores that class's examples higher.
    """
    claimed = 1 / np.exp(logits.astype(np.float64) - logits[:, :1]).sum(axis=1)
    if len(claimed) < 2 * _VARIED or np.ptp(claimed) == 0 or not is_top.any() or is_top.all():
        return False
    shortfall = claimed.mean() - is_top.mean()
    error = math.sqrt((claimed * (1 - claimed)).sum() + 1) / len(claimed)
    n_top, n_other = int(is_top.sum()), int((~is_top).sum())
    auc = (pd.Series(claimed).rank().to_numpy()[is_top].mean() - (n_top + 1) / 2) / n_other
    # With two classes, a model that has learned nothing often leans to one side throughout.
    least = 0.3 if logits.shape[1] == 2 else 0.2
    return bool(shortfall > max(least, 4 * error) and auc < 0.7)


# Rows that were never predicted


def _unpredicted_rows(scores: ScoresAsRead) -> str | None:
    """Detect rows that were left at 0. Rows of several probabilities are refused when they are converted."""
    values, lone = scores.values, scores.reading.is_one_column
    if values[:, 0].all():
        return None
    zero = np.count_nonzero(values, axis=1) == 0
    if zero.sum() < 3 or zero.all():
        return None
    others = values[~zero]
    n_distinct = len(_repeats(others))
    if lone and (scores.reading.kind != "logits" or others.min() > 0):
        # Zero is the end of the scale, where trees, rounding and clipping all put valid values.
        found = _is_unpredicted_run(zero, values, scores.labels, n_distinct) or (
            n_distinct >= ENOUGH_ROWS
            and not _may_be_leaves(int(zero.sum()), others)
            and _zeros_ignore_labels(zero, np.abs(values[:, 0]), scores.labels)
        )
    else:
        is_rectified = others.min() == 0 and (others == 0).any(axis=0).all()
        found = _is_unpredicted_run(zero, values, None, n_distinct) or (
            not is_rectified and n_distinct >= _VARIED and _is_spike(int(zero.sum()), others)
        )
    if not found:
        return None
    remedy = "give a column of probabilities for each class" if lone else "add 1 to all of its logits"
    return (
        f"The scores of {scores.owner} are exactly 0 in {count_rows(zero)}, which suggests that those rows "
        "were never predicted, as when a fold is skipped or a time-series split leaves out its first block. "
        "Predict them, or leave them out for every model. If the model really gave those scores, "
        f"{remedy}, which leaves its predictions unchanged."
    )


def _repeats(rows: np.ndarray) -> np.ndarray:
    """Estimate how often each distinct row occurs, from a sample of the rows and their first columns."""
    step = 1 + len(rows) // _SAMPLE
    return 1 + step * (np.unique(rows[::step, :16], axis=0, return_counts=True)[1] - 1)


def _is_spike(n_zeros: int, others: np.ndarray) -> bool:
    """Return whether rows of 0 are far more frequent than rows near 0, which rounding repeats as often."""
    if len(_repeats(others)) >= 0.9 * len(others):  # Rows hardly ever repeat.
        return n_zeros >= (6 if others.shape[1] == 1 else 3)
    sizes = np.abs(others).max(axis=1)
    near = others[sizes <= np.quantile(sizes, 0.25, method="lower")]
    return bool(n_zeros >= 4 * _repeats(near).max() + 5)


def _may_be_leaves(n_zeros: int, others: np.ndarray) -> bool:
    """Return whether a lone column looks like a tree's: its values repeat as 0 does, and are unevenly spaced.

    A tree's small pure leaves are often wrong on new rows, so their labels can look like a random sample.
    Rounded scores and shares of votes repeat too, but they are evenly spaced.
    """
    gaps = np.diff(np.unique(others))
    return not _is_spike(n_zeros, others) and bool(np.median(gaps) > 2.5 * gaps.min())


def _is_unpredicted_run(
    zero: np.ndarray, values: np.ndarray, labels: np.ndarray | None, n_distinct: int
) -> bool:
    """Return whether the zeros form a run that neither chance nor the order of the rows explains."""
    starts, stops = np.flatnonzero(np.diff(zero, prepend=False, append=False)).reshape(-1, 2).T
    lengths, column = stops - starts, values[:, 0]
    longest = int(lengths.max())
    if longest < _SHORTEST_RUN or (column[1:] >= column[:-1]).all() or (column[1:] <= column[:-1]).all():
        return False
    if labels is None:
        return bool(lengths.min() >= _SHORTEST_RUN and n_distinct >= _VARIED)
    run = np.zeros(len(zero), dtype=bool)
    run[starts[lengths.argmax()] : stops[lengths.argmax()]] = True
    share_elsewhere = (lengths[2 * lengths < longest].sum() + 1) / ((~zero).sum() + 1)
    if len(zero) * (share_elsewhere / (1 + share_elsewhere)) ** longest > 1e-9:
        return False
    if np.count_nonzero((lengths >= _SHORTEST_RUN) & (2 * lengths < longest)) > 0.2 * len(lengths):
        return False  # Long runs are usual here, as they are when the rows come in groups.
    # A run of real zeros is nearly all of one class. A run that was never predicted has the usual class mix.
    rarer = int(labels[run].mean() < 0.5)
    inside, outside = (labels[run] == rarer), (labels[~run] == rarer)
    return bool(inside.sum() >= 3 and 0.5 * outside.mean() <= inside.mean() <= 2 * outside.mean())


def _zeros_ignore_labels(zero: np.ndarray, sizes: np.ndarray, labels: np.ndarray | None) -> bool:
    """Return whether the rows of 0 have the labels of a random sample, unlike the rows that are near 0."""
    if labels is None:
        return False
    ordered = labels[~zero][np.argsort(sizes[~zero], kind="stable")]
    near, far = np.array_split(ordered, 2)
    direction = np.sign(far.mean() - near.mean())
    unlike_near = direction * _z_score(labels[zero], near) > 4
    return bool(unlike_near and abs(_z_score(labels[zero], ordered)) < 3)


def _z_score(first: np.ndarray, second: np.ndarray) -> float:
    """Return the difference between two samples' means, in standard errors under a common distribution."""
    error = np.concatenate([first, second]).std() * math.sqrt(1 / len(first) + 1 / len(second))
    return float((first.mean() - second.mean()) / max(error, 1e-12))


# Labels in another order than the rows


def _labels_in_order_of_ids(scores: ScoresAsRead) -> str | None:
    """Detect labels that were taken row by row, but fit far better in the order of the sorted ids."""
    ids = np.asarray(scores.given.example_ids)
    if scores.labels is None or ids.shape != scores.labels.shape or pd.Index(ids).is_monotonic_increasing:
        return None
    rows = np.arange(len(ids))[:: len(ids) // 20_000 + 1]
    ranks = np.argsort(np.argsort(ids, kind="stable"))[rows]
    logits = scores.logits[rows].astype(np.float64)
    probabilities = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
    by_id, by_row = (probabilities[np.arange(len(rows)), scores.labels[each]] for each in (ranks, rows))
    if (by_id - by_row).mean() * math.sqrt(len(rows)) <= 5 * (by_id - by_row).std():
        return None
    return (
        f"The rows of {scores.owner} are not in the order of their ids, but the labels seem to be: the true "
        f"class has a mean probability of {by_id.mean():.2f} that way, and {by_row.mean():.2f} row by row. "
        "Give the labels with their ids, as a table `id,label` or a Series indexed by id, or sort the rows."
    )


# Margins between pairs of classes


def _pairwise_margins(scores: ScoresAsRead) -> str | None:
    """Detect the k (k - 1) / 2 columns of a one-against-one classifier of k classes."""
    n_rows, n_columns = scores.values.shape
    n_classes = (1 + math.isqrt(1 + 8 * n_columns)) // 2
    if scores.reading.kind != "logits" or math.comb(n_classes, 2) != n_columns or n_rows < _VARIED:
        return None
    rows = slice(None, None, max(n_rows // 2000, 1))
    margins = scores.values[rows].astype(np.float64)
    if not np.isfinite(margins).all():
        return None
    first, second = np.triu_indices(n_classes, 1)
    # Differences of class scores are determined by the margins of the first class against the others.
    behind = np.c_[np.zeros(len(margins)), margins[:, : n_classes - 1]]
    residual = np.abs(behind[:, second] - behind[:, first] - margins).max()
    are_differences = residual < 0.02 * margins.std(axis=0).min() and len(np.unique(margins)) >= 2 * _VARIED
    if not are_differences and (
        scores.labels is None
        or scores.labels.max() >= n_classes
        or not any(_votes_fit_labels(margins, sign, scores.labels[rows], n_classes) for sign in (1, -1))
    ):
        return None
    return (
        f"The {n_columns:,} columns of scores of {scores.owner} seem to be margins between pairs of "
        f"{n_classes:,} classes (one against one), and not scores of classes. Save a score for each class, "
        f"as predict_proba or decision_function_shape='ovr' gives in scikit-learn. {_if_they_are_classes()}"
    )


def _votes_fit_labels(margins: np.ndarray, sign: int, labels: np.ndarray, n_classes: int) -> bool:
    """Return whether voting is clearly more accurate than argmax. `sign` favours a pair's first class."""
    first, second = np.triu_indices(n_classes, 1)
    winners = np.where(sign * margins > 0, first, second)
    votes = np.stack([(winners == each).sum(axis=1) for each in range(n_classes)], axis=1)
    by_vote, by_column = votes.argmax(axis=1) == labels, margins.argmax(axis=1) == labels
    gained, lost = (by_vote & ~by_column).sum(), (by_column & ~by_vote).sum()
    if gained - lost <= 4 * math.sqrt(gained + lost):  # McNemar's test
        return False
    if n_classes > 3:  # The labels also name fewer classes than there are columns.
        return True
    # Three class scores in the wrong order can also gain from voting, but leave some pair unseparated.
    sides = [(own[labels == i], own[labels == j]) for own, i, j in zip(margins.T, first, second, strict=True)]
    separations = [sign * _z_score(*pair) for pair in sides if min(map(len, pair)) >= 5]
    return bool(separations) and min(separations) > 2.5


# A regression on labels of 0 and 1


def _regression(scores: ScoresAsRead) -> str | None:
    """Detect a column that was taken for log-odds only because it runs a little past 0 and 1."""
    if scores.given.own_kind != "auto" or scores.reading.kind != "logits":
        return None
    column = scores.values[:, 0].astype(np.float64)
    if len(column) < 2 * _VARIED or not np.isfinite(column).all() or np.mean(abs(column - 0.5) <= 1) < 0.8:
        return None
    if scores.labels is None or np.ptp(scores.labels) == 0:
        found, sign = _clusters_at_0_and_1(column), "they cluster near 0 and near 1"
    else:
        is_own = scores.labels == int(scores.reading.columns == "second")
        found, sign = _estimates_labels(column, is_own), "they fit the labels far better as probabilities"
    if not found:
        return None
    return (
        f"The scores of {scores.owner} run from {column.min():.3g} to {column.max():.3g}, but seem to come "
        f"from a regression on labels of 0 and 1, and not to be log-odds: {sign}. As log-odds they would be "
        "cut at 0 instead of 0.5. Clip them to [0, 1] or calibrate them. If they are log-odds, pass "
        f"{scores.owner.kind('logits')}."
    )


def _estimates_labels(column: np.ndarray, is_own: np.ndarray) -> bool:
    """Return whether the Brier score and accuracy are clearly better as probabilities than as log-odds."""
    as_probability = (column.clip(0, 1) - is_own) ** 2
    gain = ((1 + np.tanh(column / 2)) / 2 - is_own) ** 2 - as_probability
    if gain.mean() <= 3 * gain.std() / math.sqrt(len(gain)) or as_probability.mean() > 1.1 * is_own.var():
        return False
    # Small margins, as boosting or class weights give, also gain. But they put the classes on two sides of 0.
    low, high = column[~is_own].mean(), column[is_own].mean()
    if low <= -0.25 * high:
        return False
    # A regression's mean is near that of its labels, or near a half if it weighted the classes.
    if column.mean() > max(is_own.mean(), 0.5) + 0.05 + 1 / math.sqrt(len(column)):
        return False
    # Between the two cuts, most examples must be of the other class.
    between = is_own[(column > 0) & (column < 0.5)]
    return bool(len(between) - 2 * between.sum() > 2 * math.sqrt(len(between)))


def _clusters_at_0_and_1(column: np.ndarray) -> bool:
    low, high = column[column < 0.5], column[column >= 0.5]
    if len(column) < 100 or min(len(low), len(high)) < _VARIED:
        return False
    standard = (column - column.mean()) / column.std()
    # Kurtosis minus squared skewness is 1 for two points and 3 for a normal distribution.
    is_bimodal = np.mean(standard**4) - np.mean(standard**3) ** 2 < 2.4 - 5 / math.sqrt(len(column))
    return bool(is_bimodal and -0.15 < low.mean() < 0.3 and 0.7 < high.mean() < 1.15)
