"""Decide which columns of a table are the scores, and read them with the class names in their header.

A column that is wrongly taken for a class gives wrong results in silence, so any doubt is an error.
"""

import re
from collections import Counter
from dataclasses import replace

import numpy as np

from ensemble_diag._messages import option, warn
from ensemble_diag.readers.layout import LABEL_NAMES, SCORE_NAMES, FileLayout, column_advice
from ensemble_diag.readers.tables import Table, as_ranges, look_like_scores
from ensemble_diag.records import COUNTING_HEADER, Predictions
from ensemble_diag.scores.arrays import is_whole
from ensemble_diag.scores.conversion import SLACK
from ensemble_diag.scores.detection import ENOUGH_ROWS

_ROWS_FOR_ROLES = 100_000  # An even sample of this many rows shows which columns sum to 1.
_ESTIMATE = re.compile(r"(^|_)(pred(s|icted|ictions?)?|oof|y_?hat|outputs?)(_|$)")
_NUMBERED = re.compile(r"(\D*?)(-?\d{1,18})")
_PREFIX = re.compile(
    rf"\.?({'|'.join(SCORE_NAMES)}|log_prob|probability|score|pred|p)([_ .:]+(?=.)|(?=\d+$))", re.IGNORECASE
)


def with_scores(found: Predictions, table: Table, columns: list[int]) -> Predictions:
    """Add the scores in `columns` to `found`, with any class names that their header gives."""
    if len(columns) == 1 and (lists := table.lists(columns[0])):
        return replace(found, scores=np.array(lists) if len(set(map(len, lists))) == 1 else lists)
    found = replace(found, scores=table.matrix(columns))
    _check_no_totals(found.scores, table.where)
    return _with_header(found, [table.names[at] for at in columns]) if table.has_header else found


def expected_columns(table: Table, layout: FileLayout, spare: list[int], n_columns: int) -> list[int]:
    """Return the score columns if their known number settles the choice, or else an empty list.

    In a table of few rows, the scores of a class may all be whole numbers, such as 0.0.
    """
    if len(spare) < n_columns:  # A class called "target" or "pred" may have scores of only 0.0.
        roles = ["predicted", "label"] if layout.label_column is None else ["predicted"]
        spare = sorted({*spare, *filter(table.has_decimals, table.with_role(*roles))})
    if len(spare) != n_columns or not table.numeric[spare].all():
        return []
    whole = ~table.fractional[spare]
    return spare if whole.all() or (whole.any() and len(table.frame) < ENOUGH_ROWS) else []


def detect_score_columns(table: Table, spare: list[int], *, of_models: bool) -> list[int]:
    """Return the `spare` columns as the scores, and raise an error if any of them is doubtful.

    With `of_models`, each column is a model rather than a class.
    """
    if lists := [at for at in spare if not table.numeric[at] and table.lists(at, rows=1)]:
        for names in (SCORE_NAMES, ["logits"]):  # Prefer a heading for scores, and logits most of all.
            lists = [at for at in lists if table.plain[at] in names] or lists
        table.choose(None, lists, "scores", "score_columns")  # This refuses several.
        return lists
    values, roles = table.matrix(spare), np.array(table.roles, dtype=object)[spare]
    masked = values[0] <= -1e4  # A class that is masked in every row has one very low, whole number.
    masked[masked] = (values[:, masked] == values[0, masked]).all(axis=0)
    whole, summary = ~table.fractional[spare] & ~masked, roles == "summary"
    if len(spare) == 1 and table.with_role("predicted") and re.search("conf|prob", table.plain[spare[0]]):
        return spare  # The check against the data tells whether it is the top class's confidence.
    if of_models and not whole.all():
        whole &= ~np.isin(values, (0, 1)).all(axis=0)  # A tree may give only 0 and 1.
    have_total, is_extra = _sum_to_a_total(values[:: len(values) // _ROWS_FOR_ROLES + 1])
    suspect = is_extra & (whole | summary)
    if len(values) < ENOUGH_ROWS:  # So few rows may all give a class 0.0.
        suspect[suspect] = [
            table.roles[at] == "summary" or not table.has_decimals(at) for at in np.compress(suspect, spare)
        ]
    if have_total and ((table.has_header and not suspect.any()) or (whole.all() and values.max() == 1)):
        return spare
    if whole.all():
        advice = f"name them with {option('score_columns')}"
        if spare:
            advice = f"pass {option('score_columns', as_ranges(spare))}"
        raise ValueError(
            f"{table.where} has no column of fractions, so it seems to hold no scores. Pass a file of true "
            f"classes as {option('labels')}. If whole numbers are the scores, {advice}; votes also need "
            f"{option('kind', 'probs')}. Name any ids with {option('id_column')}."
        )
    _check_task(table, spare, values[:, whole])
    prefixes = np.array([_prefix(table.names[at]) for at in spare])
    doubts = {
        "only whole numbers": whole,
        "a name that is not like a class's": summary | (roles == "id") & ~look_like_scores(values),
        "only a few distinct values": _look_like_settings(values) & (not of_models),  # A tree has few.
        "another kind of name": prefixes != next(filter(None, prefixes), ""),
        "numbers beside probabilities": is_extra & (len(spare) > 2 and not have_total),
        "numbers beside log-probabilities": _beside_log_probabilities(values),
    }
    for reason, odd in doubts.items():
        if odd.any():
            likely = as_ranges(np.compress(~odd | odd.all(), spare).tolist())
            raise ValueError(
                f"It is not clear which columns of {table.where} are scores: it has {reason} in "
                f"{table.show(np.compress(odd, spare).tolist())}. Name the scores, as in "
                f"{option('score_columns', likely)} (counted from 0; {as_ranges(spare)!r} if all are), any "
                f"labels with {option('label_column')}, and any ids with {option('id_column')}. "
                f"{column_advice()}"
            )
    if not any(prefixes) and (odd := _unlikely_classes(table, spare)):
        likely = as_ranges(sorted(set(spare) - set(odd)))
        warn(
            f"{table.where} has columns of scores, and {table.show(odd)} beside them. All were taken for "
            "classes. If that is wrong, leave the others out (for files, with "
            f"{option('score_columns', likely)}, or {option('id_column')} for ids); regression is not "
            f"supported. {column_advice()}"
        )
    return spare


def _sum_to_a_total(values: np.ndarray) -> tuple[bool, np.ndarray]:
    """Return whether the rows sum to 1, 100 or 255, and mark each column without which they do."""
    bounded = values.clip(-1e6, 1e6)
    totals = bounded.sum(axis=1, keepdims=True)
    for total in (1, 100, 255):
        error, error_without = _sum_error(totals / total)[0], _sum_error((totals - bounded) / total)
        # A column of small numbers moves a sum of 100 only a little, but rounding moves it less.
        has_extra = total > 1 and error > 2 * error_without.min(initial=1) + 1e-6
        have_total = error <= SLACK and bounded.min() >= -SLACK * total and not has_extra
        if have_total or (error_without <= SLACK).any():
            return bool(have_total), error_without <= (min(SLACK, error / 2) if has_extra else SLACK)
    return False, np.zeros(values.shape[1], dtype=bool)


def _beside_log_probabilities(values: np.ndarray) -> np.ndarray:
    """Mark each column without which the rows are log-probabilities.

    At least ten rows are required, because a few could be so by chance.
    """
    probabilities = np.exp(np.minimum(values, 1))  # The limit avoids overflow.
    totals = probabilities.sum(axis=1, keepdims=True)
    is_enough = len(values) >= 10 and values.shape[1] > 2
    return (_sum_error(totals - probabilities) <= SLACK) & (_sum_error(totals) > SLACK) & is_enough


def _look_like_settings(values: np.ndarray) -> np.ndarray:
    """Mark the columns with few values, such as a learning rate, among columns that hardly ever repeat."""
    sample = np.sort(values[:: len(values) // 1000 + 1], axis=0)
    counts = 1 + (sample[1:] != sample[:-1]).sum(axis=0)
    is_rare_class = sample[-1] <= sample[0, counts.argmax()]  # It is masked, or floored in every row.
    are_log_probabilities = _sum_error(np.exp(np.minimum(values[:1000], 1)).sum(axis=1)) <= SLACK
    are_varied = counts.max() > len(sample) / 10 and counts.max() >= ENOUGH_ROWS and not are_log_probabilities
    return (counts <= min(counts.max() / 20, 20)) & np.isfinite(sample[0]) & ~is_rare_class & are_varied


def _sum_error(totals: np.ndarray) -> np.ndarray:
    """Return the largest distance of the totals from 1."""
    return np.abs(totals - 1).max(axis=0)


def _unlikely_classes(table: Table, spare: list[int]) -> list[int]:
    """Return columns that are unlikely to be classes, such as "age" beside class_0 to class_9."""
    stems = {at: match[1] for at in spare if (match := _NUMBERED.fullmatch(table.names[at]))}
    for stem, count in Counter(stems.values()).most_common(1):
        if 0 < len(odd := [at for at in spare if stems.get(at) != stem]) < count:
            return odd
    paired = len(spare) == 1 or table.named(("nontarget", "non_target", "n", "x")) or table.label_columns()
    return [] if paired else [at for at in table.named(LABEL_NAMES) if at in spare]


def _check_task(table: Table, spare: list[int], whole: np.ndarray) -> None:
    """Refuse a table that seems to come from regression or from a multi-label task."""
    targets = [at for at in table.named(LABEL_NAMES) if at in spare]
    if targets and any(_ESTIMATE.search(table.plain[at]) for at in spare):
        task = f"regression: it has fractions in {table.show(targets)}, where true classes would be"
    elif (
        1 < whole.shape[1] == len(spare) / 2 and np.isin(whole, (0, 1)).all() and whole.sum(axis=1).max() > 1
    ):
        task = "a multi-label task: it has a column of 0 and 1 for each score, and rows with several 1s"
    else:
        return
    raise ValueError(
        f"{table.where} seems to be from {task}. That is not supported: each example needs one true class. "
        f"If it does hold the scores of classes, name them with {option('score_columns')}."
    )


def _check_no_totals(scores: np.ndarray, where: str) -> None:
    """Refuse a last row that holds the column totals, as a spreadsheet may have."""
    with np.errstate(all="ignore"):
        misses = np.abs(scores[:-1].sum(axis=0) / scores[-1] - 1)
    if len(scores) > 5 and misses.max() < 1e-5 and not is_whole(scores).all():
        raise ValueError(f"The last row of {where} holds the totals of the rows above it. Leave it out.")


def _prefix(name: str) -> str:
    """Return the start of a heading that says that it is a score, such as "prob_", or ""."""
    return match[0] if (match := _PREFIX.match(name)) else ""


def _with_header(found: Predictions, names: list[str]) -> Predictions:
    """Add the class names that a header gives, unless it only numbers the columns."""
    if len(names) == 1:
        return replace(found, column_name=names[0])
    if len(prefixes := set(map(_prefix, names))) == 1:
        names = [name.removeprefix(*prefixes) for name in names]
    if names == list(map(str, range(len(names)))):
        return replace(found, provenance=found.provenance | {COUNTING_HEADER: True})
    numbered = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    if len(numbered) == len(names) and len({match[1] for match in numbered}) == 1:
        # A label of 2 means class_2 wherever its column stands, as after class_10 in a sorted header.
        numbers = [int(match[2].lstrip("-" if match[1] else "")) for match in numbered]
        order = np.argsort(numbers, kind="stable")
        scores = found.scores if (np.diff(order) > 0).all() else found.scores[:, order]
        return replace(found, scores=scores, classes=[names[at] for at in order])
    return replace(found, classes=names)
