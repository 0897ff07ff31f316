"""Which columns of a table are the scores, the labels and the ids."""

import re
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import warn
from ensemble_diag.store.readers.columns import Table, only_counts, ranges
from ensemble_diag.store.readers.combining import combined
from ensemble_diag.store.readers.layout import SCORE_NAMES, Layout, plain
from ensemble_diag.store.records import COUNTING_HEADER, Predictions, Provenance
from ensemble_diag.store.scores import SUM_TOLERANCE

_PREDICTED = (
    *("pred", "preds", "prediction", "predicted", "y_pred", "argmax", "top1"),
    *("pred_label", "pred_class", "predicted_label", "predicted_class"),
)
_BOOKKEEPING = ("fold", "kfold", "cv_fold", "fold_id", "split", "seed", "epoch", "model", "correct")
_CONFIDENCE = ("confidence", "conf", "max_prob", "top_prob")
_SUMMARIES = (
    *_CONFIDENCE,
    *("loss", "nll", "entropy", "margin", "uncertainty", "weight", "sample_weight", "time"),
)
_NUMBERED = re.compile(r"(\D*?)(-?\d+)")
_PREFIX = re.compile(
    rf"({'|'.join(SCORE_NAMES)}|log_prob|probability|score|pred|p)([_ .:]+(?=.)|(?=\d+$))", re.IGNORECASE
)


def frame_predictions(frame: pd.DataFrame, given: Predictions) -> Predictions:
    """`given` with a DataFrame's scores, and the class names, ids and labels that it holds."""
    where = "The DataFrame" if given.name is None else f"The DataFrame of {given.name!r}"
    found = table_predictions(frame, where, Layout(), options=False)
    if given.example_ids is not None and not any(Table(frame.iloc[:1], where).id_columns()):
        found = replace(found, example_ids=None)  # the caller's ids outrank an index
    return combined(found, replace(given, labels=_along_index(given.labels, frame.index)), where)


def _along_index(labels: Any, index: pd.Index) -> Any:
    """A Series with the frame's own index, in any order, goes with the frame row by row."""
    if not isinstance(labels, pd.Series):
        return labels
    if labels.index.equals(index):
        return labels.to_numpy()
    if not only_counts(index) and labels.index.is_unique and index.isin(labels.index).all():
        return labels.loc[index].to_numpy()
    return labels


def table_predictions(
    frame: pd.DataFrame, where: str, layout: Layout, *, options: bool = True
) -> Predictions:
    """What a table holds. `options` says whether the caller can pass those of `Layout`."""
    table = Table(frame, where)
    chosen = [] if layout.score_columns is None else table.positions(layout.score_columns)
    try:
        labels, ids, spare = _roles(table, layout, chosen)
        columns = chosen or _score_columns(table, spare)
        scores, classes = _scores(table, columns)
    except ValueError as error:
        if options:
            raise
        raise ValueError(
            f"{error} Those options are for files: in memory, pass only the columns of scores, "
            "with labels= and example_ids= for the others."
        ) from None
    provenance: Provenance = {} if labels is None else {"labels_from": table.show([labels])}
    provenance |= table.id_name(ids)
    is_lone = table.has_header and len(columns) == 1 and not _holds_lists(table, columns[0])
    if classes is None and table.has_header and len(columns) > 1:
        provenance[COUNTING_HEADER] = True
    return Predictions(
        None,
        scores,
        labels=None if labels is None else table.filled(labels),
        classes=classes,
        example_ids=table.ids(ids),
        provenance=provenance,
        column_name=table.names[columns[0]] if is_lone else None,
    )


def _roles(table: Table, layout: Layout, scores: list[int]) -> tuple[int | None, int | None, list[int]]:
    """The column of labels, the column of ids, and the columns that nothing explains."""
    taken = set(scores) | {
        table.position(c) for c in (layout.label_column, layout.id_column) if c not in (None, "")
    }
    label_like, id_like = table.label_columns(), table.id_columns()
    labels = table.choose(
        layout.label_column, [at for at in label_like if at not in taken], "labels", "label_column"
    )
    likeliest = next(filter(None, ([at for at in rank if at not in taken] for rank in id_like)), [])
    if not likeliest and 0 not in {*taken, *label_like} and _looks_like_ids(table, 0):
        likeliest = [0]
    ids = table.choose(layout.id_column, likeliest, "example ids", "id_column")
    if both := [at for at in scores if at in (labels, ids)]:
        raise ValueError(
            f"score_columns= takes in {table.show(both)} of {table.where}, which has another role."
        )
    known = {labels, ids, *label_like, *likeliest, *table.named((*_PREDICTED, *_BOOKKEEPING))}.union(*id_like)
    return labels, ids, [at for at in range(len(table.names)) if at not in known]


def _looks_like_ids(table: Table, at: int) -> bool:
    if table.numbers[at] is not None or not isinstance(table.cells[at].iloc[0], str):
        return False
    cells = table.cells[at]
    return bool(cells.is_unique and not cells.str.fullmatch(r"\W*\d*[.,]\d+(e.?\d+)?\W*", case=False).any())


def _score_columns(table: Table, spare: list[int]) -> list[int]:
    """The columns left over, if there is no doubt that all of them are scores."""
    if lists := [at for at in spare if _holds_lists(table, at) and plain(table.names[at]) in SCORE_NAMES]:
        return [at for at in lists if plain(table.names[at]) == "logits"] or lists
    fractional = [at for at in spare if table.fractional[at]]
    _check_not_top_class(table, fractional)
    values = table.matrix(spare) if spare else np.empty((1, 0))
    totals = np.nan_to_num(values, posinf=np.nan, neginf=np.nan).sum(axis=1, keepdims=True)
    dispensable = np.compress(_all_one(totals - values), spare).tolist()  # the others sum to 1 without it
    are_probabilities = values.min(initial=0) >= 0 and _all_one(totals).all()
    if are_probabilities:
        suspect = any(at not in fractional or plain(table.names[at]) in _SUMMARIES for at in dispensable)
        if not fractional or (table.has_header and not suspect):
            return spare
    if not fractional:
        raise ValueError(
            f"{table.where} has no column of fractions, so it seems to hold no scores. Pass a file of true "
            "classes as labels=. If whole numbers are the scores, name them with score_columns=."
        )
    prefixed = [at for at in spare if _PREFIX.match(table.names[at])]
    doubts = {
        "only whole numbers": [at for at in spare if not table.fractional[at]],
        "a name that is not like a class's": [at for at in spare if plain(table.names[at]) in _SUMMARIES],
        "another kind of name": [
            at for at in spare if prefixed and _prefix(table, at) != _prefix(table, prefixed[0])
        ],
        "numbers beside probabilities": [
            at for at in dispensable if len(spare) > 2 and not are_probabilities
        ],
        "numbers beside log-probabilities": np.compress(_beside_log_probabilities(values), spare).tolist(),
    }
    for reason, odd in doubts.items():
        if odd:
            likely = [at for at in spare if at not in odd] or spare
            raise ValueError(
                f"It is not clear which columns of {table.where} are scores: it has {reason} in "
                f"{table.show(odd)}. Name the scores, as in score_columns={ranges(likely)!r} (counted "
                "from 0), any labels with label_column=, and any ids with id_column=."
            )
    if not prefixed:
        _warn_of_unnumbered(table, spare)
    return spare


def _beside_log_probabilities(values: np.ndarray) -> np.ndarray:
    """Which columns keep the others from being log-probabilities. A few rows could be so by chance."""
    shares = np.exp(np.minimum(values, 1))  # anything above 0 is too much already
    totals = shares.sum(axis=1, keepdims=True)
    telling = len(values) >= 10 and values.shape[1] > 2 and not _all_one(totals).all()
    return _all_one(totals - shares) & telling


def _warn_of_unnumbered(table: Table, spare: list[int]) -> None:
    """Beside class_0 to class_9, "age" is hardly a class. But "other" may be, so this is no error."""
    stems = {at: match[1] for at in spare if (match := _NUMBERED.fullmatch(table.names[at]))}
    for stem, count in Counter(stems.values()).most_common(1):
        odd = [at for at in spare if stems.get(at) != stem]
        if 0 < len(odd) < count:
            likely = ranges([at for at in spare if at not in odd])
            warn(
                f"{table.where} has numbered columns, and {table.show(odd)} beside them. All were taken for "
                f"classes. If that is wrong, leave the others out (for files, with score_columns={likely!r})."
            )


def _all_one(totals: np.ndarray) -> np.ndarray:
    return (np.abs(totals - 1) <= SUM_TOLERANCE).all(axis=0)


def _check_not_top_class(table: Table, fractional: list[int]) -> None:
    if len(fractional) == 1 and (table.named(_PREDICTED) or plain(table.names[fractional[0]]) in _CONFIDENCE):
        name = table.names[fractional[0]]
        raise ValueError(
            f"{table.where} seems to hold only the top class and its confidence ({name!r}), from which the "
            "other classes' scores cannot be rebuilt. Save a score for every class. If there are two classes "
            f"and that column is always for the second, pass score_columns={name!r}."
        )


def _holds_lists(table: Table, at: int) -> bool:
    return isinstance(table.cells[at].iloc[0], list | np.ndarray)


def _prefix(table: Table, at: int) -> str:
    match = _PREFIX.match(table.names[at])
    return match[0] if match else ""


def _scores(table: Table, positions: list[int]) -> tuple[object, list[str] | None]:
    """The scores, and the class names if the header does more than count the columns."""
    if len(positions) == 1:
        listed = _holds_lists(table, positions[0])
        return table.cells[positions[0]].tolist() if listed else table.matrix(positions), None
    if not table.has_header:
        return table.matrix(positions), None
    prefixes = {_prefix(table, at) for at in positions}
    start = len(prefixes.pop()) if len(prefixes) == 1 else 0
    names = {at: table.names[at][start:] for at in positions}
    if list(names.values()) == list(map(str, range(len(names)))):
        return table.matrix(positions), None
    numbered = {at: match for at in positions if (match := _NUMBERED.fullmatch(names[at]))}
    if len(numbered) == len(names) and len({match[1] for match in numbered.values()}) == 1:
        # A label of 2 means class_2 wherever its column stands, as after class_10 in a sorted header.
        positions = sorted(
            positions, key=lambda at: int(numbered[at][2].lstrip("-" if numbered[at][1] else ""))
        )
    return table.matrix(positions), [names[at] for at in positions]
