"""Joining what a file holds with what the caller gave. Where both speak, they must agree."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import listing, option
from ensemble_diag.scores.arrays import as_array, count_rows
from ensemble_diag.store.readers.tables.frames import cell_array, id_name, only_counts, with_ids
from ensemble_diag.store.records import Predictions
from ensemble_diag.store.validation.class_order import category_order, warn_of_renaming


def combined(found: Predictions, given: Predictions, where: str) -> Predictions:
    """`given`, with the scores of `found` and whatever else only `found` has."""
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
    labels = _unmatched(joined.labels, ids, where) if isinstance(joined.labels, pd.Series) else joined.labels
    if labels is not None and found.labels is not None:
        _check_labels_agree(found, labels, where)
    column_name = found.column_name or given.column_name
    labels, descriptions = found.labels if labels is None else labels, found.descriptions + given.descriptions
    return replace(joined, labels=labels, column_name=column_name, descriptions=descriptions)


def typed_labels(labels: Any, classes: Any, base: int | None) -> Any:
    """Labels read as text: class names if they all are, or else numbers or booleans if they can be."""
    if not isinstance(labels, np.ndarray) or labels.dtype.kind != "U" or not labels.size:
        return labels
    codes, texts = pd.factorize(labels.ravel())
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


def _unmatched(labels: pd.Series, ids: Any, where: str) -> np.ndarray:
    """Labels are taken in order only if either side has no ids."""
    if ids is None or only_counts(labels.index):
        return cell_array(labels)
    known = labels.index.map(str)
    if not known.is_unique:
        repeated = listing(known[known.duplicated()], most=5)
        raise ValueError(f"The labels of {where} repeat the ids {repeated}. Keep one of each.")
    wanted = pd.Index(_texts(ids, f"The example ids of {where}"))
    raise ValueError(
        f"{where} has ids with no label: {listing(wanted[~wanted.isin(known)], most=5)}. The labels' ids are "
        f"{listing(known, most=3)}. Check that the two belong together, and spell their ids alike."
    )


def _texts(given: Any, what: str = "The class names") -> np.ndarray:
    return as_array(given, what).astype(str).ravel()


def _positions(wanted: np.ndarray, names: np.ndarray) -> np.ndarray | None:
    """Where each is among the names, as spelled or else in any letter case. None if one is missing."""
    for spell in (np.asarray, np.strings.lower):
        index = pd.Index(spell(names))
        if index.is_unique and (positions := index.get_indexer(spell(wanted))).min(initial=0) >= 0:
            return positions
    return None


def _in_given_order(found: Predictions, given: Any, where: str) -> tuple[Any, Any]:
    """`classes=` puts columns of those names in its order, and renames columns of quite other names."""
    if given is None or found.classes is None:
        return found.scores, found.classes if given is None else given
    own, wanted = _texts(found.classes), _texts(given)
    numbers = np.array([re.sub(r"^\D+(?=\d+$)", "", name) for name in own])  # class_10 is the class 10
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
    """One may hold names and the other numbers, so compare only which rows share a label."""
    arrays = [as_array(labels, f"The labels of {where}") for labels in (found.labels, given)]
    flat = [each.argmax(axis=1) if each.ndim == 2 and each.shape[1] > 1 else each.ravel() for each in arrays]
    own, other = (pd.factorize(labels)[0] for labels in flat)
    if len(own) == len(other) and (own != other).any():
        raise ValueError(
            f"{where} has labels of its own, in {found.provenance['labels_from']}, which disagree with "
            f"{option('labels')} in {count_rows(own != other)}. Its rows may be in another order. Leave out "
            f"{option('labels')}, or drop its own (for files, with {option('label_column', '')})."
        )
