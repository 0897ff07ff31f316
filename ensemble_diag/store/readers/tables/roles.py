"""Which columns of a table are the scores, the labels and the ids."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd

from ensemble_diag._messages import option, warn
from ensemble_diag.scores.arrays import is_whole
from ensemble_diag.scores.conversion import SLACK
from ensemble_diag.scores.kinds import ENOUGH_ROWS
from ensemble_diag.store.readers.descriptions import of_table
from ensemble_diag.store.readers.layout import (
    ID_NAMES,
    LABEL_NAMES,
    SCORE_NAMES,
    FileLayout,
    describing_options,
)
from ensemble_diag.store.readers.tables.columns import Table, look_computed, only, ranges
from ensemble_diag.store.readers.tables.combining import combined
from ensemble_diag.store.readers.tables.frames import id_name, labels_along, only_counts
from ensemble_diag.store.records import COUNTING_HEADER, Predictions, Provenance
from ensemble_diag.store.validation.class_order import category_order

_PREDICTED = (
    *("pred", "preds", "prediction", "predicted", "y_pred", "argmax", "top1"),
    *("pred_label", "pred_class", "predicted_label", "predicted_class"),
)
_BOOKKEEPING = ("fold", "kfold", "cv_fold", "fold_id", "split", "seed", "epoch", "model", "correct")
_CONFIDENCE = ("confidence", "conf", "max_prob", "top_prob")
_SUMMARIES = (
    *_CONFIDENCE,
    *("loss", "nll", "entropy", "margin", "uncertainty", "weight", "sample_weight", "time"),
    *("weights", "sample_weights"),
)
_ESTIMATE = re.compile(r"(^|_)(pred(s|icted|ictions?)?|oof|y_?hat|outputs?)(_|$)")
_NUMBERED = re.compile(r"(\D*?)(-?\d{1,18})")
_PREFIX = re.compile(
    rf"({'|'.join(SCORE_NAMES)}|log_prob|probability|score|pred|p)([_ .:]+(?=.)|(?=\d+$))", re.IGNORECASE
)


def frame_predictions(frame: pd.DataFrame, given: Predictions, layout: FileLayout) -> Predictions:
    """`given` with a DataFrame's scores, and the class names, ids and labels that it holds."""
    where = "The DataFrame" if given.name is None else f"The DataFrame of {given.name!r}"
    try:
        found = table_predictions(frame, where, layout, given.n_columns)
    except ValueError as error:
        advice = (
            " Those options are for files. In memory, drop the other columns, or pass the scores as an "
            f"array, with {option('classes')}, {option('labels')} and {option('example_ids')}."
        )
        raise ValueError(f"{error}{advice if '=' in str(error) else ''}") from None
    if given.example_ids is not None and not any(Table(frame, where).id_columns()):
        found = replace(found, example_ids=None)  # the caller's ids outrank an index
    if isinstance(given.labels, pd.Series) and given.labels.index.equals(frame.index):
        given = replace(given, labels=given.labels.to_numpy())
    return combined(found, given if only_counts(frame.index) else labels_along(given, frame.index), where)


def table_predictions(
    frame: pd.DataFrame, where: str, layout: FileLayout, n_columns: int | None = None
) -> Predictions:
    """`n_columns` is how many columns of scores to expect, if that is known."""
    table = Table(frame, where)
    chosen = [] if layout.score_columns is None else table.positions(layout.score_columns)
    descriptions, described = of_table(table, layout)
    labels_at, ids_at, spare = _roles(table, layout, chosen, described)
    if not chosen and n_columns:
        chosen = _expected_columns(table, layout, spare, n_columns)
        labels_at = None if labels_at in chosen else labels_at
    columns = chosen or _score_columns(table, spare, of_models="model" in layout.axis_names)
    ids = None if layout.id_column == "" else table.ids(ids_at)
    provenance: Provenance = {} if labels_at is None else {"labels_from": table.show([labels_at])}
    labels = None if labels_at is None else table.filled(labels_at)
    found = Predictions(None, None, labels=labels, example_ids=ids, provenance=provenance | id_name(ids))
    categories = () if labels_at is None else category_order(table.cells(labels_at))
    found = replace(found, descriptions=descriptions, categories=categories)
    if len(columns) == 1 and _holds_lists(table, columns[0]):
        return replace(found, scores=table.cells(columns[0]).tolist())
    found = replace(found, scores=table.matrix(columns))
    _check_no_totals(found.scores, where)
    return _with_header(found, [table.names[at] for at in columns]) if table.has_header else found


def _roles(
    table: Table, layout: FileLayout, scores: list[int], described: set[int]
) -> tuple[int | None, int | None, list[int]]:
    """The column of labels, the column of ids, and the columns that nothing explains."""
    given = (layout.label_column, layout.id_column)
    labels, ids = (None if name is None or name == "" else table.position(name) for name in given)
    if both := [at for at in scores if at in (labels, ids, *described)]:
        raise ValueError(
            f"{option('score_columns')} takes in {table.show(both)} of {table.where}, which has another "
            "role. Give each column one role."
        )
    taken = {*scores, labels, ids, *described.difference(table.id_columns()[0])}  # "id" is still the ids
    label_like = [at for at in table.label_columns() if at not in taken]
    id_like = [[at for at in rank if at not in taken] for rank in table.id_columns()]
    first = [0] if 0 not in {*taken, *label_like} and _starts_with_ids(table) else []
    likeliest = next(filter(None, id_like), first)
    if layout.label_column is None:
        labels = only(
            label_like,
            f"The labels of {table.where}",
            table.show(label_like),
            f"Choose with {option('label_column')}.",
        )
    if layout.id_column is None:
        ids = only(
            likeliest,
            f"The example ids of {table.where}",
            table.show(likeliest),
            f"Choose with {option('id_column')}.",
        )
    unwanted = [at for at in table.named((*_PREDICTED, *_BOOKKEEPING)) if not table.fractional[at]]
    known = taken.union(label_like, likeliest, unwanted, *id_like)
    return labels, ids, [at for at in range(len(table.names)) if at not in known]


def _starts_with_ids(table: Table) -> bool:
    cells = table.cells(0)
    if not isinstance(cells.iloc[0], str):
        return False
    if table.numeric[0]:  # no score is written 007
        return bool(cells.is_unique and cells.str.isdigit().all() and cells.str.match(r"0\d").any())
    return bool(cells.is_unique and not cells.str.fullmatch(r"\W*\d*[.,]\d+(e.?\d+)?\W*", case=False).any())


def _expected_columns(table: Table, layout: FileLayout, spare: list[int], n_columns: int) -> list[int]:
    """The scores, where their number settles it. In a few rows they may all be whole, as 0.0 is."""
    if len(spare) < n_columns:  # then a "target" or "pred" of 0.0 was taken for a class
        names = (*_PREDICTED, *(LABEL_NAMES if layout.label_column is None else ()))
        spare = sorted({*spare, *filter(table.has_decimals, table.named(names))})
    if len(spare) != n_columns or not table.numeric[spare].all():
        return []
    whole = ~table.fractional[spare]
    return spare if whole.all() or (whole.any() and len(table.frame) < ENOUGH_ROWS) else []


def _score_columns(table: Table, spare: list[int], *, of_models: bool) -> list[int]:
    """The columns left over, if there is no doubt that all of them are scores."""
    if lists := [at for at in table.named(SCORE_NAMES) if at in spare and _holds_lists(table, at)]:
        return [at for at in lists if table.plain[at] == "logits"] or lists
    _check_not_top_class(table, [at for at in spare if table.fractional[at]])
    values, names = table.matrix(spare), np.array(table.plain, dtype=object)[spare]
    masked = (values == values[0]).all(axis=0) & (values[0] <= -1e4)
    whole, summary = ~table.fractional[spare] & ~masked, np.isin(names, _SUMMARIES)
    if of_models and not whole.all():
        whole &= ~np.isin(values, (0, 1)).all(axis=0)  # a tree is sure of every row
    shares, dispensable = _shares(values)
    suspect = dispensable & (whole | summary)
    if len(values) < ENOUGH_ROWS:  # so few rows may all give a class 0.0
        suspect[suspect] = [
            table.plain[at] in _SUMMARIES or not table.has_decimals(at) for at in np.compress(suspect, spare)
        ]
    if shares and ((table.has_header and not suspect.any()) or (whole.all() and values.max() == 1)):
        return spare
    if whole.all():
        advice = (
            f"pass {option('score_columns', ranges(spare))}"
            if spare
            else f"name them with {option('score_columns')}"
        )
        raise ValueError(
            f"{table.where} has no column of fractions, so it seems to hold no scores. Pass a file of true "
            f"classes as {option('labels')}. If whole numbers are the scores, {advice}; votes also need "
            f"{option('kind', 'probs')}. Name any ids with {option('id_column')}."
        )
    _check_task(table, spare, values[:, whole])
    prefixes = np.array([_prefix(table.names[at]) for at in spare])
    doubts = {
        "only whole numbers": whole,
        "a name that is not like a class's": summary | np.isin(names, ID_NAMES) & ~look_computed(values),
        "another kind of name": prefixes != next(filter(None, prefixes), ""),
        "numbers beside probabilities": dispensable & (len(spare) > 2 and not shares),
        "numbers beside log-probabilities": _beside_log_probabilities(values),
    }
    for reason, odd in doubts.items():
        if odd.any():
            raise ValueError(
                f"It is not clear which columns of {table.where} are scores: it has {reason} in "
                f"{table.show(np.compress(odd, spare).tolist())}. Name the scores, as in "
                f"{option('score_columns', ranges(np.compress(~odd | odd.all(), spare).tolist()))} (counted "
                f"from 0; {ranges(spare)!r} if all are), any labels with {option('label_column')}, and any "
                f"ids with {option('id_column')}. {describing_options()}"
            )
    if not any(prefixes) and (odd := _out_of_place(table, spare)):
        likely = ranges(sorted(set(spare) - set(odd)))
        warn(
            f"{table.where} has columns of scores, and {table.show(odd)} beside them. All were taken for "
            "classes. If that is wrong, leave the others out (for files, with "
            f"{option('score_columns', likely)}, or {option('id_column')} for ids); regression is not "
            f"supported. {describing_options()}"
        )
    return spare


def _shares(values: np.ndarray) -> tuple[bool, np.ndarray]:
    """Whether the rows are probabilities or percentages, and which columns they are so without."""
    bounded = values.clip(-1e6, 1e6)
    totals = bounded.sum(axis=1, keepdims=True)
    for total in (1, 100, 255):
        miss, miss_without = _miss(totals / total)[0], _miss((totals - bounded) / total)
        # A column of small numbers moves a sum of 100 only a little, but rounding moves it less.
        intrudes = total > 1 and miss > 2 * miss_without.min(initial=1) + 1e-6
        shares = miss <= SLACK and bounded.min() >= -SLACK * total and not intrudes
        if shares or (miss_without <= SLACK).any():
            return bool(shares), miss_without <= (min(SLACK, miss / 2) if intrudes else SLACK)
    return False, np.zeros(values.shape[1], dtype=bool)


def _beside_log_probabilities(values: np.ndarray) -> np.ndarray:
    """Which columns keep the others from being log-probabilities. A few rows could be so by chance."""
    shares = np.exp(np.minimum(values, 1))  # anything above 0 is too much already
    totals = shares.sum(axis=1, keepdims=True)
    return (
        (_miss(totals - shares) <= SLACK)
        & (len(values) >= 10 and values.shape[1] > 2)
        & (_miss(totals) > SLACK)
    )


def _miss(totals: np.ndarray) -> np.ndarray:
    return np.abs(totals - 1).max(axis=0)


def _out_of_place(table: Table, spare: list[int]) -> list[int]:
    """Columns that may be classes, but hardly are: "age" beside class_0 to class_9, or a lone "target"."""
    stems = {at: match[1] for at in spare if (match := _NUMBERED.fullmatch(table.names[at]))}
    for stem, count in Counter(stems.values()).most_common(1):
        if 0 < len(odd := [at for at in spare if stems.get(at) != stem]) < count:
            return odd
    paired = len(spare) == 1 or table.named(("nontarget", "non_target", "n", "x")) or table.label_columns()
    return [] if paired else [at for at in table.named(LABEL_NAMES) if at in spare]


def _check_not_top_class(table: Table, fractional: list[int]) -> None:
    predicted = set(table.named(_PREDICTED)) - set(fractional)
    if len(fractional) == 1 and (predicted or table.plain[fractional[0]] in _CONFIDENCE):
        name = table.names[fractional[0]]
        raise ValueError(
            f"{table.where} seems to hold only the top class and its confidence ({name!r}), from which the "
            "other classes' scores cannot be rebuilt. Save a score for every class. If there are two classes "
            f"and that column is always for the second, pass {option('score_columns', name)}. Regression is "
            "not supported."
        )


def _check_task(table: Table, spare: list[int], whole: np.ndarray) -> None:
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
    with np.errstate(all="ignore"):
        misses = np.abs(scores[:-1].sum(axis=0) / scores[-1] - 1)
    if len(scores) > 5 and misses.max() < 1e-5 and not is_whole(scores).all():
        raise ValueError(f"The last row of {where} holds the totals of the rows above it. Leave it out.")


def _holds_lists(table: Table, at: int) -> bool:
    return isinstance(table.frame.iloc[0, at], list | np.ndarray)


def _prefix(name: str) -> str:
    return match[0] if (match := _PREFIX.match(name)) else ""


def _with_header(found: Predictions, names: list[str]) -> Predictions:
    """With the class names, if the header does more than count the columns."""
    if len(names) == 1:
        return replace(found, column_name=names[0])
    if len(prefixes := set(map(_prefix, names))) == 1:
        names = [name.removeprefix(*prefixes) for name in names]
    if names == list(map(str, range(len(names)))):
        return replace(found, provenance=found.provenance | {COUNTING_HEADER: True})
    numbered = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    if len(numbered) == len(names) and len({match[1] for match in numbered}) == 1:
        # A label of 2 means class_2 wherever its column stands, as after class_10 in a sorted header.
        order = np.argsort(
            [int(match[2].lstrip("-" if match[1] else "")) for match in numbered], kind="stable"
        )
        return replace(found, scores=found.scores[:, order], classes=[names[at] for at in order])
    return replace(found, classes=names)
