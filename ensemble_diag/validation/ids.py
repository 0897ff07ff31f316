"""Match rows by example id. Scores, labels, example columns and submissions are all aligned here."""

from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import option
from ensemble_diag.scores.arrays import as_array, count_rows, frozen, is_whole


class OtherRowsError(ValueError):
    """Some rows are not those of the examples with which they must be aligned."""


def rows_by_id(wanted: Any, ids: Any, what: str, advice: str, *, allow_extra: bool = True) -> np.ndarray:
    """Return the row of each wanted id among `ids`, and raise an error if one is missing or repeated.

    `what` is the plural subject of the error message, such as "The ids of labels.csv", and `advice` ends it.
    """
    ids = _as_index(ids)
    _check_unique(ids, what)
    rows = positions_of(wanted, ids)
    if rows.min(initial=0) >= 0 and (allow_extra or len(ids) == len(rows)):
        return rows
    missing, extra = _as_index(wanted)[rows < 0], ids.delete(rows[rows >= 0])
    raise OtherRowsError(
        f"{what} do not match the examples. Missing: {show_ids(missing) or 'none'}. "
        f"Not in the split: {show_ids(extra) or 'none'}. {advice}"
    )


def positions_of(wanted: Any, ids: Any) -> np.ndarray:
    """Return the position of each wanted id among `ids`, or -1 if it is absent. `ids` must be unique.

    Ids of different types are compared as text, so that 7 in one file and "7" in another are one example.
    """
    wanted, ids = _as_index(wanted), _as_index(ids)
    if wanted.inferred_type == ids.inferred_type and ids.inferred_type in ("integer", "string"):
        return np.arange(len(ids)) if wanted.equals(ids) else np.asarray(ids.get_indexer(wanted))
    best = np.full(len(wanted), -1)
    for spell in (_as_printed, _as_saved, _as_stored):
        if best.min(initial=0) < 0 and (known := spell(ids)).is_unique:
            best = max(best, known.get_indexer(spell(wanted)), key=lambda rows: np.count_nonzero(rows >= 0))
    return best


def is_among(wanted: Any, ids: Any) -> np.ndarray:
    """Mark the wanted ids that occur among `ids`, which may have repeats."""
    return positions_of(wanted, _as_index(ids).unique()) >= 0


def _as_printed(ids: pd.Index) -> pd.Index:
    return ids.map(str)


def _as_saved(ids: pd.Index) -> pd.Index:
    """Spell ids as pandas writes them to a file, where a date has no time of day."""
    return ids.astype(str)


def _as_stored(ids: pd.Index) -> pd.Index:
    """Spell ids as a store keeps them, where 7.0 is 7 and a date is in ISO form."""
    return pd.Index(as_text(ids.to_numpy())) if ids.dtype.kind in "fM" else ids.map(str)


def _as_index(ids: Any) -> pd.Index:
    if isinstance(ids, pd.Index):
        return ids.to_flat_index()
    return pd.Index(as_array(ids, "The example ids").ravel())


def as_text(values: np.ndarray) -> np.ndarray:
    """Convert an array to text, writing 7.0 as "7"."""
    if values.dtype.kind == "f":
        return np.array([str(value).removesuffix(".0") for value in values.tolist()], str)
    return values.astype(str)


def checked_ids(given: Any, n_rows: int, owner: str) -> np.ndarray:
    """Return a model's ids as a read-only array of int64 or text, with one unique id for each row."""
    what = f"The example ids of {owner}"
    ids = as_array(given, what)
    if ids.shape != (n_rows,):
        raise ValueError(
            f"{what} have shape {ids.shape}, but the scores have {n_rows:,} rows. Give one id for each row."
        )
    if ids.dtype.kind == "f" and (broken := ~is_whole(ids)).any():
        raise ValueError(f"{what} must be whole numbers or text, but are not in {count_rows(broken)}.")
    fits_int64 = ids.dtype.kind in "fiu" and max(int(ids.max()), -int(ids.min())) < 2**63
    ids = ids.astype(np.int64 if fits_int64 else str)
    advice = (
        "A distributed sampler repeats examples to even out its workers. If a file's ids name groups of "
        f"examples, such as patients, say so with {option('group_column')}. If it holds several models or "
        f"splits, name the column that tells them apart with {option('model_column')} or "
        f"{option('split_column')}."
    )
    _check_unique(ids, what, advice)
    return frozen(ids)


def _check_unique(ids: Any, what: str, advice: str = "") -> None:
    if not (index := _as_index(ids)).is_unique:
        repeated = show_ids(index[index.duplicated()].unique())
        raise ValueError(f"{what} repeat {repeated}. Keep one row for each id. {advice}".strip())


def show_ids(ids: Any) -> str:
    """List the first few ids for a message."""
    more = f" and {len(ids) - 5:,} more" if len(ids) > 5 else ""
    return ", ".join(f"id {one!r}" for one in ids[:5].tolist()) + more
