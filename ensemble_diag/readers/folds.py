"""Join the files that each hold one fold of a model's out-of-fold predictions."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import listing, option
from ensemble_diag.records import FOLDS, ID_NAME, ExampleColumn, Predictions
from ensemble_diag.scores.arrays import as_array
from ensemble_diag.scores.conversion import as_matrix, checked_values
from ensemble_diag.scores.detection import are_probabilities, surely_probabilities


def joined(by_fold: dict[str, Predictions]) -> Predictions:
    """Concatenate the folds' rows, and refuse folds that were not saved in the same way."""
    parts, first = list(by_fold.values()), next(iter(by_fold.values()))
    files = [part.provenance["source"] for part in parts]
    scores = [_in_order_of(first, part) for part in parts]
    sure = [surely_probabilities(values) for values in scores]
    other = [are_probabilities(values).mean() < 0.5 for values in scores]
    if any(sure) and any(other):
        raise ValueError(
            f"{files[sure.index(True)]} holds probabilities, but {files[other.index(True)]} does not. "
            "Save every fold alike."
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
        descriptions=_descriptions(parts, scores, files),
        provenance=first.provenance | {FOLDS: dict(zip(by_fold, map(len, scores), strict=True))},
    )


def _in_order_of(first: Predictions, part: Predictions) -> np.ndarray:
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
            f"The folds head their one column of scores {listing(dict.fromkeys(headings.values()))}, which "
            "could be for different classes. Give every fold the same heading."
        )
    return None


def _concatenated(columns: list[Any], scores: list[np.ndarray], files: list[str], what: str) -> Any:
    """Concatenate the folds' labels or ids, which must be present for all rows or for none."""
    if all(column is None for column in columns):
        return None
    for column, values, file in zip(columns, scores, files, strict=True):
        if column is None or len(column) != len(values):
            raise ValueError(
                f"{file} has {len(values):,} rows and {0 if column is None else len(column):,} {what}. "
                f"Save {what} for every row of every fold, or for none."
            )
    arrays = [as_array(column, f"The {what} of {file}") for column, file in zip(columns, files, strict=True)]
    as_text = any(array.dtype.kind == "U" for array in arrays)
    return np.concatenate([array.astype(str) if as_text else array for array in arrays])


def _descriptions(
    parts: list[Predictions], scores: list[np.ndarray], files: list[str]
) -> tuple[ExampleColumn, ...]:
    """Concatenate the folds' example columns."""
    by_name = [{(each.role, each.heading.lower()): each for each in part.descriptions} for part in parts]
    whole = []
    for name, first in {name: each for own in by_name[::-1] for name, each in own.items()}.items():
        for own, values, file in zip(by_name, scores, files, strict=True):
            if name not in own or len(own[name].cells) != len(values):
                raise ValueError(
                    f"{file} does not have a {first.heading!r} for each of its {len(values):,} rows. Save "
                    "one for every row of every fold."
                )
        cells = pd.concat([own[name].cells for own in by_name], ignore_index=True)
        whole.append(replace(first, cells=cells, file=f"{files[0]} and its other folds"))
    return tuple(whole)


def _ids(parts: list[Predictions], scores: list[np.ndarray], files: list[str]) -> Any:
    """Concatenate the folds' ids, and refuse an id that occurs in several folds."""
    ids = _concatenated([part.example_ids for part in parts], scores, files, "ids")
    if ids is None or (index := pd.Index(ids)).is_unique:
        return ids
    counting = np.array_equal(ids, np.concatenate([np.arange(len(values)) for values in scores]))
    if counting and ID_NAME not in parts[0].provenance:
        return None  # This is pandas' default index, which starts again in each file.
    repeated = listing(index[index.duplicated()].unique(), most=3)
    if (index.value_counts() == len(parts)).all():
        advice = (
            f"If each is a fold's model on the same rows, use {option('average')} in place of "
            f"{option('join')}."
        )
    else:
        advice = (
            "Out of fold, each example is in one file. For repeated cross-validation, join each repeat alone."
        )
    if counting:
        advice += f" If the ids only number each file's rows, ignore them with {option('id_column', '')}."
    raise ValueError(f"The folds {listing(files, most=3)} repeat the ids {repeated}. {advice}")
