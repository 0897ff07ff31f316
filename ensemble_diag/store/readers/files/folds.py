"""Files that each hold one fold of a model's predictions."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import listing, option
from ensemble_diag.scores.arrays import as_array
from ensemble_diag.scores.conversion import as_matrix, checked_values
from ensemble_diag.scores.kinds import are_probabilities, surely_probabilities
from ensemble_diag.store.readers.files.names import Naming, Source, look_like_folds
from ensemble_diag.store.records import FOLDS, ID_NAME, Description, Predictions


def fold_advice(files: list[Path], naming: Naming) -> str:
    """What to do about files that look like folds and were not said to be. Empty if none do."""
    alike = [] if naming.fold_field else look_like_folds(files, naming.pattern)
    if not alike:
        return ""
    field = "" if naming.pattern is None or "{fold}" in naming.pattern else " and put {fold} in the pattern"
    return (
        f"The files {listing(alike, most=3)} look like folds. If each holds its own fold's rows, pass "
        f"{option('join', 'fold')}{field}; if all hold the same rows, {option('average', 'fold')}. To keep "
        f"them as separate models, name them with {option('models')}."
    )


def missing_folds(sources: list[Source], naming: Naming) -> str:
    """A sentence on the first model that lacks a fold of another's. Empty if none does."""
    folds = list(dict.fromkeys(fold for source in sources for fold in source.files))
    for source in sources:
        if missing := [fold for fold in folds if fold not in source.files]:
            return f"{source.name!r} has no file for {naming.fold_field} {listing(missing)}, as others do."
    return ""


def joined(by_fold: dict[str, Predictions]) -> Predictions:
    """The folds' rows end to end."""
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
    return replace(
        first,
        scores=np.concatenate(scores),
        labels=_end_to_end([part.labels for part in parts], scores, files, "labels"),
        example_ids=_ids(parts, scores, files),
        column_name=_heading(by_fold),
        predicted=None
        if any(part.predicted is None for part in parts)
        else np.concatenate([part.predicted for part in parts]),
        part=replace(first.part, rows=None),
        descriptions=_descriptions(parts, scores, files),
        provenance=first.provenance | {FOLDS: dict(zip(by_fold, map(len, scores), strict=True))},
    )


def _in_order_of(first: Predictions, part: Predictions) -> np.ndarray:
    """A fold's scores, with the columns of the first fold."""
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
    """That of a lone column. Headings that number the folds, as in pred_0 and pred_1, name no class."""
    headings = {fold: part.column_name for fold, part in by_fold.items()}
    if len(set(headings.values())) == 1:
        return next(iter(headings.values()))
    if len({str(heading).replace(fold, "") for fold, heading in headings.items()}) > 1:
        raise ValueError(
            f"The folds head their one column of scores {listing(dict.fromkeys(headings.values()))}, which "
            "could be for different classes. Give every fold the same heading."
        )
    return None


def _end_to_end(columns: list[Any], scores: list[np.ndarray], files: list[str], what: str) -> Any:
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
) -> tuple[Description, ...]:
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
    ids = _end_to_end([part.example_ids for part in parts], scores, files, "ids")
    if ids is None or (index := pd.Index(ids)).is_unique:
        return ids
    counting = np.array_equal(ids, np.concatenate([np.arange(len(values)) for values in scores]))
    if counting and ID_NAME not in parts[0].provenance:
        return None  # pandas' own index, which starts again in each file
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
    numbered = (
        f" If the ids only number each file's rows, ignore them with {option('id_column', '')}."
        if counting
        else ""
    )
    raise ValueError(f"The folds {listing(files, most=3)} repeat the ids {repeated}. {advice}{numbered}")
