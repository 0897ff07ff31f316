"""Merge what a file or table holds with the labels, ids and class names that were given separately.

Where both sources give the same thing, they must agree.
"""

import re
from collections.abc import Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import listing, option
from ensemble_diag.readers.companions import SPELL_ALIKE, LabelsFile
from ensemble_diag.readers.layout import (
    FileLayout,
    role_of,
)
from ensemble_diag.readers.long_tables import names_splits, take
from ensemble_diag.readers.tables import (
    cell_array,
    factorize_text,
    id_name,
    only_counts,
)
from ensemble_diag.records import GIVEN_LABELS, SPLIT_KEY, UNSCORED, Predictions
from ensemble_diag.scores.arrays import as_array, count_rows
from ensemble_diag.validation.ids import positions_of, rows_by_id
from ensemble_diag.validation.labels import category_order, warn_of_renaming


def with_companions(model: Predictions, given: Predictions, layout: FileLayout, where: str) -> Predictions:
    """Add the labels, ids, class names and example columns of `given` to one model's predictions."""
    labels = _of_part(given.labels, model)
    given = replace(given, labels=None, example_ids=_of_part(given.example_ids, model))
    if isinstance(labels, LabelsFile):
        unlabelled = combined(model, given, where)
        values, origin = labels.attached(unlabelled, layout, where), Path(labels.file).name
    else:
        values, origin = _by_saved_index(labels, model), GIVEN_LABELS
    if labels is not None:
        given = replace(given, labels=values, provenance=given.provenance | {"labels_from": origin})
    whole = combined(model, given, where)
    columns = whole.descriptions + (labels.described(unlabelled) if isinstance(labels, LabelsFile) else ())

    keys = [each for each in columns if each.role == SPLIT_KEY]
    if keys and UNSCORED in whole.provenance:  # Only the labels of these splits should have had scores.
        in_these_splits = labels.descriptions[-1].cells.isin(keys[0].cells.unique())
        whole.provenance[UNSCORED] = int(in_these_splits.sum()) - len(model.scores)
    elif model.part.split:
        whole.provenance.pop(UNSCORED, None)
    if not model.part.split:
        keys = [key for key in keys if not layout.split_column and not names_splits(key.cells, layout)]
    return replace(whole, descriptions=tuple(each for each in columns if each not in keys))


def _of_part(given: Any, model: Predictions) -> Any:
    """Narrow labels or ids that were given for a whole long table to the rows of one of its parts."""
    part = model.part
    if given is None or part.rows is None:
        return given
    index = (
        given.ids if isinstance(given, LabelsFile) else given.index if isinstance(given, pd.Series) else None
    )
    if index is not None and model.example_ids is not None and index.is_unique and not only_counts(index):
        has_labels = part.split is None or positions_of(model.example_ids, index).max() >= 0
        return given if has_labels else None
    if isinstance(given, LabelsFile):
        return given.of_rows(part.rows) if len(given.values) == part.n_table_rows else given
    if not isinstance(given, Sized) or len(given) != part.n_table_rows:
        return given
    rows = take(given, part.rows)
    return rows.array if isinstance(rows, pd.Series) else rows


def _by_saved_index(labels: Any, model: Predictions) -> Any:
    """Mark a Series with the default index to be matched to a table's saved index, as pandas would do."""
    ids = model.example_ids
    if not isinstance(labels, pd.Series) or not isinstance(ids, pd.Index) or not only_counts(labels.index):
        return labels
    if ids.dtype.kind not in "iu" or ids.is_monotonic_increasing or not ids.isin(labels.index).all():
        return labels
    return labels.rename_axis("row") if role_of(ids.name or "") == "row number" else labels


def combined(found: Predictions, given: Predictions, where: str) -> Predictions:
    """Return `given` with the scores of `found`, and with whatever else only `found` has."""
    if found.classes is not None and np.size(found.classes) == 1:
        found = replace(found, classes=None, column_name=str(np.ravel(found.classes)[0]))
    scores, classes = _in_given_order(found, given.classes, where)
    given = replace(given, part=found.part, predicted=found.predicted)
    if given.classes is None:
        given = replace(
            given, categories=category_order(given.labels) or given.categories or found.categories
        )
    ids = _one_set_of_ids(found.example_ids, given.example_ids, where)
    provenance = id_name(given.example_ids) | found.provenance | given.provenance
    joined = with_ids(replace(given, scores=scores, classes=classes, example_ids=ids, provenance=provenance))
    if isinstance(labels := joined.labels, pd.Series):
        # Labels are taken by position only if they or the scores have no ids.
        if ids is not None and not only_counts(labels.index):
            labels = labels.iloc[
                rows_by_id(ids, labels.index, f"The ids of the labels of {where}", SPELL_ALIKE)
            ]
        labels = cell_array(labels)
    if labels is not None and found.labels is not None:
        _check_labels_agree(found, labels, where)
    column_name = found.column_name or given.column_name
    labels, descriptions = found.labels if labels is None else labels, found.descriptions + given.descriptions
    return replace(joined, labels=labels, column_name=column_name, descriptions=descriptions)


def typed_labels(labels: Any, classes: Any, base: int | None) -> Any:
    """Convert labels that were read as text to class names, or else to numbers or booleans if possible."""
    if not isinstance(labels, np.ndarray) or labels.dtype.kind != "U" or not labels.size:
        return labels
    codes, texts = factorize_text(labels.ravel())
    return _typed_texts(texts.astype(str), None if base is not None else classes)[codes].reshape(labels.shape)


def _typed_texts(texts: np.ndarray, classes: Any) -> np.ndarray:
    if classes is not None and (positions := _positions(texts, names := _texts(classes))) is not None:
        return names[positions]
    if np.isin(lower := np.strings.lower(texts), ["true", "false"]).all():
        return np.asarray(lower == "true")
    try:
        return np.strings.replace(texts, ",", ".").astype(np.float64)
    except ValueError:
        return texts


def with_ids(given: Predictions) -> Predictions:
    """Put labels that are indexed by id in the order of the rows, and record the ids' heading."""
    if given.example_ids is None:
        return given
    named = id_name(given.example_ids)
    if isinstance(labels := given.labels, pd.DataFrame | pd.Series) and not only_counts(labels.index):
        given = labels_along(given, given.example_ids)
        named = named or (id_name(labels.index) if given.labels is not labels else {})
    return replace(given, provenance=named | given.provenance)


def labels_along(given: Predictions, ids: Any) -> Predictions:
    """Put the labels in the order of `ids` if their index holds each of them once, or else change nothing."""
    index = given.labels.index if isinstance(given.labels, pd.DataFrame | pd.Series) else None
    if index is None or not index.is_unique or (rows := positions_of(ids, index)).min(initial=0) < 0:
        return given
    unscored = {UNSCORED: len(index) - len(rows)} if len(index) > len(rows) else {}
    return replace(given, labels=cell_array(given.labels.iloc[rows]), provenance=given.provenance | unscored)


def _texts(given: Any, what: str = "The class names") -> np.ndarray:
    return as_array(given, what).astype(str).ravel()


def _positions(wanted: np.ndarray, names: np.ndarray) -> np.ndarray | None:
    """Return the position of each wanted name, ignoring case if need be, or None if one is missing."""
    for spell in (np.asarray, np.strings.lower):
        index = pd.Index(spell(names))
        if index.is_unique and (positions := index.get_indexer(spell(wanted))).min(initial=0) >= 0:
            return positions
    return None


def _in_given_order(found: Predictions, given: Any, where: str) -> tuple[Any, Any]:
    """Return the scores and class names under `classes=`.

    If it has the file's own names, it reorders the columns. If it has entirely different names, it renames
    them.
    """
    if given is None or found.classes is None:
        return found.scores, found.classes if given is None else given
    own, wanted = _texts(found.classes), _texts(given)
    numbers = np.array([re.sub(r"^\D+(?=\d+$)", "", name) for name in own])  # class_10 is class 10.
    for names in (own, numbers):
        if len(names) == len(wanted) and (order := _positions(wanted, names)) is not None:
            return as_array(found.scores, f"The scores of {where}")[:, order], given
    if np.isin(np.strings.lower(own), np.strings.lower(wanted)).any():
        raise ValueError(
            f"{where} names its classes {listing(own)}, but {option('classes')} has {listing(wanted)}. Give "
            "the same names in any order, or a new name for every column."
        )
    warn_of_renaming(own.tolist(), wanted.tolist(), "To reorder the columns, give their own names.")
    return found.scores, given


def _one_set_of_ids(own: Any, given: Any, where: str) -> Any:
    """Return the ids to use, and refuse ids from two sources that name different examples."""
    if own is None or given is None:
        return own if given is None else given
    texts = [_texts(ids, f"The example ids of {where}") for ids in (own, given)]
    if not np.array_equal(np.sort(texts[0]), np.sort(texts[1])):
        raise ValueError(
            f"{where} has ids of its own ({listing(texts[0], most=3)}), which are not those of "
            f"{option('example_ids')}. Leave that option out, or drop its own ids (for files, with "
            f"{option('id_column', '')})."
        )
    return own


def _check_labels_agree(found: Predictions, given: Any, where: str) -> None:
    """Refuse labels from two sources that disagree.

    One source may hold names and the other numbers, so only the grouping of the rows is compared.
    """
    arrays = [as_array(labels, f"The labels of {where}") for labels in (found.labels, given)]
    flat = [each.argmax(axis=1) if each.ndim == 2 and each.shape[1] > 1 else each.ravel() for each in arrays]
    own, other = (pd.factorize(labels)[0] for labels in flat)
    if len(own) == len(other) and (own != other).any():
        raise ValueError(
            f"{where} has labels of its own, in {found.provenance['labels_from']}, which disagree with "
            f"{option('labels')} in {count_rows(own != other)}. Its rows may be in another order. Leave out "
            f"{option('labels')}, or drop its own (for files, with {option('label_column', '')})."
        )
