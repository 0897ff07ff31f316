"""Merge what a file or table holds with the labels, ids and class names that were given separately.

Where both sources give the same thing, they must agree.
"""

import re
from collections.abc import Sized
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import listing, option
from ensemble_diag.readers.companions import ID_ADVICE, LabelsFile
from ensemble_diag.readers.layout import FileLayout, role_of
from ensemble_diag.readers.long_tables import is_split_key, take
from ensemble_diag.readers.tables import cell_array, factorize_text, id_name, is_default_index
from ensemble_diag.records import GIVEN_LABELS, SPLIT_KEY, UNSCORED, Predictions
from ensemble_diag.scores.arrays import as_array, count_rows
from ensemble_diag.validation.ids import is_among, positions_of, rows_by_id
from ensemble_diag.validation.labels import category_order, warn_of_renaming


def with_companions(model: Predictions, given: Predictions, layout: FileLayout, where: str) -> Predictions:
    """Return the options in `given` with one model's scores, and with whatever else only the model has."""
    if model.classes is not None and np.size(model.classes) == 1:
        model = replace(model, classes=None, column_name=str(np.ravel(model.classes)[0]))
    labels, given_ids = _rows_for_part(given.labels, model), _rows_for_part(given.example_ids, model)
    scores, classes = _in_given_order(model, given.classes, where)
    ids = _merged_ids(model.example_ids, given_ids, where)
    categories = category_order(labels) or given.categories or model.categories
    merged = replace(
        given,
        scores=scores,
        classes=classes,
        example_ids=ids,
        labels=model.labels,
        categories=categories if given.classes is None else given.categories,
        column_name=model.column_name or given.column_name,
        predicted=model.predicted,
        part=model.part,
        extra_columns=model.extra_columns + given.extra_columns,
        provenance=id_name(ids) | id_name(given_ids) | model.provenance | given.provenance,
    )
    if isinstance(labels, LabelsFile):
        merged = labels.add_to(merged, layout, where)
    elif labels is not None:
        merged = _with_labels(merged, _index_as_ids(labels, model), where)
    if labels is not None and model.labels is not None:
        _check_labels_agree(model, merged.labels, where)

    keys = [each for each in merged.extra_columns if each.role == SPLIT_KEY]
    if model.part.split and not keys:  # The labels without scores may belong to the table's other splits.
        merged.provenance.pop(UNSCORED, None)
    if not model.part.split:  # A split key of the labels stays if it will divide the model's rows.
        keys = [key for key in keys if not layout.split_column and not is_split_key(key.cells, layout)]
    return replace(merged, extra_columns=tuple(each for each in merged.extra_columns if each not in keys))


def _with_labels(model: Predictions, labels: Any, where: str) -> Predictions:
    """Add labels from memory. A Series is taken by position only if it or the model has no ids."""
    provenance = model.provenance | {"labels_from": GIVEN_LABELS}
    model = align_labels_to_ids(replace(model, labels=labels, provenance=provenance))
    if not isinstance(labels := model.labels, pd.Series):
        return model
    if model.example_ids is not None and _ids_of(labels) is not None:
        what = f"The ids of the labels of {where}"
        labels = labels.iloc[rows_by_id(model.example_ids, labels.index, what, ID_ADVICE)]
    return replace(model, labels=cell_array(labels))


def _ids_of(labels: Any) -> pd.Index | None:
    """Return the ids that index some labels, or None if the labels go by position."""
    if isinstance(labels, pd.DataFrame | pd.Series):
        return None if is_default_index(labels.index) else labels.index
    return labels.ids if isinstance(labels, LabelsFile) else None


def _rows_for_part(given: Any, model: Predictions) -> Any:
    """Narrow labels or ids that were given for a whole long table to the rows of one of its parts."""
    part = model.part
    if given is None or part.rows is None:
        return given
    if (index := _ids_of(given)) is not None and index.is_unique and model.example_ids is not None:
        has_labels = part.split is None or is_among(model.example_ids, index).any()
        return given if has_labels else None
    if isinstance(given, LabelsFile):
        return given.select_rows(part.rows) if len(given.values) == part.n_table_rows else given
    if not isinstance(given, Sized) or len(given) != part.n_table_rows:
        return given
    rows = take(given, part.rows)
    return rows.array if isinstance(rows, pd.Series) else rows


def _index_as_ids(labels: Any, model: Predictions) -> Any:
    """Mark a Series with the default index to be matched to a table's saved index, as pandas would do."""
    ids = model.example_ids
    if not isinstance(labels, pd.Series) or not isinstance(ids, pd.Index) or _ids_of(labels) is not None:
        return labels
    if ids.dtype.kind not in "iu" or ids.is_monotonic_increasing or not ids.isin(labels.index).all():
        return labels
    return labels.rename_axis("row") if role_of(ids.name or "") == "row number" else labels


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


def align_labels_to_ids(given: Predictions) -> Predictions:
    """Put labels that are indexed by id in the order of the rows, and record the ids' heading."""
    if given.example_ids is None:
        return given
    index = _ids_of(given.labels)
    aligned = given if index is None else align_labels(given, given.example_ids)
    named = id_name(given.example_ids) or ({} if aligned is given else id_name(index))
    return replace(aligned, provenance=named | aligned.provenance)


def align_labels(given: Predictions, ids: Any) -> Predictions:
    """Put the labels in the order of `ids` if their index holds each of them once, or else change nothing."""
    index = given.labels.index if isinstance(given.labels, pd.DataFrame | pd.Series) else None
    if index is None or not index.is_unique or (rows := positions_of(ids, index)).min(initial=0) < 0:
        return given
    unscored = {UNSCORED: len(index) - len(rows)} if len(index) > len(rows) else {}
    return replace(given, labels=cell_array(given.labels.iloc[rows]), provenance=given.provenance | unscored)


def _texts(names: Any) -> np.ndarray:
    return as_array(names, "The class names").astype(str).ravel()


def _positions(wanted: np.ndarray, names: np.ndarray) -> np.ndarray | None:
    """Return the position of each wanted name, or None if one is missing.

    If the exact names do not match, letter case is ignored, and so is the way in which accents are encoded.
    """
    for spell in (pd.Index, lambda texts: pd.Index(texts).str.normalize("NFC").str.lower()):
        index = spell(names)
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


def _merged_ids(own: Any, given: Any, where: str) -> Any:
    """Return the ids to use, and refuse ids from two sources that name different examples."""
    if own is None or given is None:
        return own if given is None else given
    ids, others = (as_array(each, f"The example ids of {where}").ravel() for each in (own, given))
    if len(ids) != len(others) or not is_among(own, given).all():
        raise ValueError(
            f"{where} has ids of its own ({listing(ids.astype(str), most=3)}), which are not those "
            f"of {option('example_ids')}. Leave that option out, or drop its own ids (for files, with "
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
