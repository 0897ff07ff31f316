"""Join the files that each hold one fold of a model's out-of-fold predictions."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import listing, option
from ensemble_diag.records import FOLDS, ID_NAME, ExampleColumn, Predictions
from ensemble_diag.scores.arrays import as_array
from ensemble_diag.scores.conversion import as_matrix, checked_values
from ensemble_diag.scores.detection import are_probabilities, surely_probabilities


def join_folds(by_fold: dict[str, Predictions]) -> Predictions:
    """Concatenate the folds' rows, and refuse folds that were not saved in the same way."""
    parts, first = list(by_fold.values()), next(iter(by_fold.values()))
    files = [part.provenance["source"] for part in parts]
    scores = [_in_class_order(first, part) for part in parts]
    sure = [surely_probabilities(values) for values in scores]
    other = [are_probabilities(values).mean() < 0.5 for values in scores]
    if any(sure) and any(other):
        raise ValueError(
            f"{files[sure.index(True)]} holds probabilities, but {files[other.index(True)]} does not. "
            "Save the same kind of scores for every fold."
        )
    predicted = [part.predicted for part in parts]
    return replace(
        first,
        scores=np.concatenate(scores),
        labels=_concatenated([part.labels for part in parts], scores, files, "labels"),
        example_ids=_ids(parts, scores, files),
        column_name=_heading(by_fold),
        predicted=None if any(each is None for each in predicted) else np.concatenate(predicted),
        part=replace(first.part, rows=None),
        extra_columns=tuple(_example_columns(parts, scores, files)),
        provenance=first.provenance | {FOLDS: dict(zip(by_fold, map(len, scores), strict=True))},
    )


def _in_class_order(first: Predictions, part: Predictions) -> np.ndarray:
    """Return a fold's scores with their columns in the order of the first fold."""
    file = part.provenance["source"]
    values = checked_values(as_matrix(part.scores, file)[None], [file])[0]
    own, wanted = (pd.Index(_class_names(each)) for each in (part, first))
    if own.equals(wanted):
        return values
    # A label that is a number counts the columns from the left, so it would not survive a new order.
    by_name = part.labels is None or np.isin(np.asarray(part.labels).astype(str), own).all()
    if own.is_unique and sorted(own) == sorted(wanted) and by_name:
        return values[:, own.get_indexer(wanted)]
    raise ValueError(
        f"{file} has the columns {listing(own)}, but {first.provenance['source']} has {listing(wanted)}. "
        "Give every fold the same columns, with zeros for a class that its model never saw."
    )


def _class_names(part: Predictions) -> np.ndarray:
    shape = np.shape(part.scores)
    names = np.arange(shape[1] if len(shape) > 1 else 1) if part.classes is None else part.classes
    return as_array(names, "The class names").astype(str)


def _heading(by_fold: dict[str, Predictions]) -> str | None:
    """Return the heading of a single score column. Headings such as pred_0 and pred_1 only number folds."""
    headings = {fold: part.column_name for fold, part in by_fold.items()}
    if len(set(headings.values())) == 1:
        return next(iter(headings.values()))
    if len({str(heading).replace(fold, "") for fold, heading in headings.items()}) > 1:
        raise ValueError(
            f"The folds' single columns of scores are headed {listing(dict.fromkeys(headings.values()))}, so "
            "they could be for different classes. Give every fold the same heading."
        )
    return None


def _concatenated(columns: list[Any], scores: list[np.ndarray], files: list[str], what: str) -> Any:
    """Concatenate the folds' labels or ids, if they have any."""
    if all(column is None for column in columns):
        return None
    _check_complete(columns, scores, files, what)
    arrays = [as_array(column, f"The {what} of {file}") for column, file in zip(columns, files, strict=True)]
    as_text = any(array.dtype.kind == "U" for array in arrays)
    return np.concatenate([array.astype(str) if as_text else array for array in arrays])


def _check_complete(columns: list[Any], scores: list[np.ndarray], files: list[str], what: str) -> None:
    """Require a value for every row of every fold. A fold that lacks the column has None."""
    for column, values, file in zip(columns, scores, files, strict=True):
        if column is None or len(column) != len(values):
            raise ValueError(
                f"{file} has {len(values):,} rows and {0 if column is None else len(column):,} {what}. "
                f"Save {what} for every row of every fold, or for none."
            )


def _example_columns(
    parts: list[Predictions], scores: list[np.ndarray], files: list[str]
) -> Iterator[ExampleColumn]:
    """Concatenate the folds' example columns."""
    by_name = [{(each.role, each.heading.lower()): each for each in part.extra_columns} for part in parts]
    for name, first in {name: each for own in by_name[::-1] for name, each in own.items()}.items():
        cells = [own[name].cells if name in own else None for own in by_name]
        _check_complete(cells, scores, files, f"values of {first.heading!r}")
        yield replace(
            first, cells=pd.concat(cells, ignore_index=True), file=f"{files[0]} and its other folds"
        )


def _ids(parts: list[Predictions], scores: list[np.ndarray], files: list[str]) -> Any:
    """Concatenate the folds' ids, and refuse an id that occurs in several folds."""
    ids = _concatenated([part.example_ids for part in parts], scores, files, "ids")
    if ids is None or (index := pd.Index(ids)).is_unique:
        return ids
    counting = np.array_equal(ids, np.concatenate([np.arange(len(values)) for values in scores]))
    if counting and ID_NAME not in parts[0].provenance:
        return None  # This is pandas' default index, which starts again in each file.
    repeated = listing(index[index.duplicated()].unique(), most=3)
    advice = "Each example belongs in one fold. For repeated cross-validation, join each repeat alone."
    if (index.value_counts() == len(parts)).all():
        advice = f"If the files hold the same rows, use {option('average')} in place of {option('join')}."
    if counting:
        advice += f" If the ids only number each file's rows, ignore them with {option('id_column', '')}."
    raise ValueError(f"The folds {listing(files, most=3)} repeat the ids {repeated}. {advice}")
