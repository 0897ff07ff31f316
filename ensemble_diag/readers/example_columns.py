"""Read and check the columns that describe examples, such as groups, weights and folds."""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import advice_for, counted, listing, option, warn
from ensemble_diag.readers.layout import ROLES, Column, FileLayout, plain_name
from ensemble_diag.readers.tables import MISSING, Table, as_numbers, as_pandas
from ensemble_diag.records import (
    FOLDS,
    GROUPS,
    ID_NAME,
    OWN_FOLDS,
    SAMPLE_WEIGHT,
    SPECIAL_COLUMNS,
    Axes,
    Columns,
    ExampleColumn,
    Provenance,
)
from ensemble_diag.scores.arrays import as_array, count_rows, frozen, is_whole
from ensemble_diag.validation.ids import as_text, rows_by_id, show_ids

_RESERVED = (  # These are used by `per=`, by the dimensions of results, or by the variables of a saved split.
    *("label", "class", "example", "frequency", "model", "split", "ensemble", "pooling"),
    *("labels", "logits", "train_counts", "crc32", "run"),
)
_SAFE_NAME = re.compile(r"\w[^/\x00-\x1f\x7f\ud800-\udfff]{0,62}(?<!\s)")  # HDF5 and netCDF allow these.
_SPELLINGS = {GROUPS: "groups?", SAMPLE_WEIGHT: "(sample_?)?weights?", OWN_FOLDS: "folds?"}


def is_column_name(name: object) -> bool:
    """Return whether a store can keep an example column under this name."""
    return isinstance(name, str) and name not in _RESERVED and bool(_SAFE_NAME.fullmatch(name))


def check_column_name(name: object) -> None:
    if name in _RESERVED:
        raise ValueError(
            f"A column cannot be called {name!r}, which already has a meaning. Choose a name other than "
            f"{listing(_RESERVED, most=len(_RESERVED))}."
        )
    if not is_column_name(name):
        raise ValueError(
            f"A column cannot be called {name!r}. A name has 1 to 63 characters, starts with a letter, a "
            "digit or _, holds no / or control character, and does not end in a space."
        )


def warn_of_columns(new: Columns, stored: Columns, split: str) -> None:
    """Warn of new columns that are named almost like special ones, and of folds that split a group."""
    together = {**stored, **new}
    for name, (column_option, special) in product(new, ROLES.items()):
        if special not in together and re.fullmatch(_SPELLINGS[special], plain_name(name)):
            flag = option(column_option)
            keyword = f"{option(special)} (for files, {flag})"
            warn(
                f"{name!r} is kept as an ordinary column, and no analysis uses it as {special}. "
                f"For that, give it as {advice_for(python=keyword, command=flag)}."
            )
    if (GROUPS in new or OWN_FOLDS in new) and (fault := divided_groups_note(together, split)):
        warn(fault)


def checked_column(
    name: str, given: Any, axes: Axes, where: str, heading: str = "", origin: Provenance | None = None
) -> np.ndarray:
    """Return a column as a read-only array with one value for each example, in the split's order.

    `where` is a phrase such as "split 'val'". `origin` is the provenance of the model that fixed the order of
    the rows.
    """
    check_column_name(name)
    what = f"The column {heading or name!r} of {where}"
    values = per_example_values(given, axes, what, origin)
    if name in _SPELLINGS and (missing := is_missing(values)).any():
        need = {GROUPS: "a group, even if it is alone in it", SAMPLE_WEIGHT: "a weight", OWN_FOLDS: "a fold"}
        raise ValueError(
            f"{what} is missing in {_count_examples(missing, axes)}. Give every example {need[name]}."
        )
    return frozen(_checked_weights(values, axes, what) if name == SAMPLE_WEIGHT else values)


def per_example_values(given: Any, axes: Axes, what: str, origin: Provenance | None = None) -> np.ndarray:
    """Convert values that are given by position or by id to an array in the split's order."""
    values = typed_array(_in_split_order(as_pandas(given), axes, what, origin or {}), what)
    if len(values) != axes.n_examples:
        raise ValueError(
            f"{what} has {counted(len(values), 'value')}, but there are {axes.n_examples:,} examples. "
            "Give one value for each example."
        )
    return values


def _count_examples(faulty: np.ndarray, axes: Axes) -> str:
    """Count the faulty rows and name the first, by id if possible, since the user's order may differ."""
    if axes.example_ids is None:
        return count_rows(faulty)
    return f"{faulty.sum():,} of {len(faulty):,} rows (first: {show_ids(axes.example_ids[faulty][:1])})"


def _checked_weights(values: np.ndarray, axes: Axes, what: str) -> np.ndarray:
    if values.dtype.kind not in "biuf":
        word = values[np.isnan(as_numbers(values.astype(str))).argmax()]
        raise ValueError(f"{what} must hold numbers, but has values such as {str(word)!r}.")
    weights = values.astype(np.float64)
    for fault, rows in {"infinite": np.isinf(weights), "negative": weights < 0}.items():
        if rows.any():
            raise ValueError(
                f"{what} is {fault} in {_count_examples(rows, axes)}. A weight is a finite number, 0 or more."
            )
    if not weights.any():
        raise ValueError(f"{what} is zero in every row. At least one example needs a weight above 0.")
    if weights.max() > np.finfo(np.float64).max / len(weights):
        raise ValueError(f"{what} is too large to add up. Divide the weights by a constant.")
    return weights


def is_missing(values: np.ndarray) -> np.ndarray:
    return np.asarray(values == "" if values.dtype.kind == "U" else pd.isna(values))


def differences(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Mark the rows in which two columns disagree. 7, 7.0 and "7" agree, as do two missing values."""
    missing = is_missing(one) & is_missing(other)
    if one.dtype.kind == other.dtype.kind == "f":  # Fractions may have been saved with fewer digits.
        missing |= np.isclose(one, other, rtol=1e-5, atol=0) & ~(is_whole(one) & is_whole(other))
    if one.dtype.kind != other.dtype.kind:
        one, other = as_text(one), as_text(other)
    return np.asarray((one != other) & ~missing)


def typed_array(given: Any, what: str) -> np.ndarray:
    """Copy values into an array of booleans, int64, float64, dates or text. A gap becomes NaN, NaT or ""."""
    if not isinstance(given, pd.Series | pd.Index | pd.api.extensions.ExtensionArray | list | tuple | range):
        given = given if isinstance(given, np.ndarray) else as_array(given, what)
        if given.ndim != 1:
            raise ValueError(f"{what} has shape {given.shape}. Give one value for each example, in 1-D.")
    series = pd.Series(given, dtype=object if isinstance(given, list | tuple) else None)
    missing = series.isna().to_numpy()
    known = series[~missing]
    if not isinstance(known.dtype, np.dtype) or known.dtype.kind in "OS":
        known = known.astype(object)
        if any(map(pd.api.types.is_list_like, known)):
            raise ValueError(f"{what} has several values in a row. Give one value for each example, in 1-D.")
        if pd.api.types.infer_dtype(known) in ("date", "datetime", "datetime64"):
            known = pd.to_datetime(known, utc=True).dt.tz_localize(None)
        known = known.infer_objects()
    values, kind = known.to_numpy(), known.dtype.kind
    largest = max(int(values.max()), -int(values.min())) if kind in "iu" and len(values) else 0
    if not missing.any() and kind in "biu" and largest < 2**63:
        return values.astype(bool if kind == "b" else np.int64)
    if kind == "M":
        whole = np.full(len(series), "NaT", values.dtype)
    elif kind in "iuf" and largest <= 2**53:
        whole = np.full(len(series), np.nan)
    else:
        texts = (each.decode() if isinstance(each, bytes) else str(each) for each in known)
        values = np.array([text if text.strip() else "" for text in texts], str)
        whole = np.zeros(len(series), values.dtype)
    whole[~missing] = values
    return whole


def fold_order_note(origin: Provenance) -> str:
    """Return a sentence that warns that the rows were joined from folds, ending in a space, or else ""."""
    if len(origin.get(FOLDS, ())) < 2:
        return ""
    return "The split's rows are in fold order, one fold's file after another, not in the training table's. "


def _in_split_order(given: Any, axes: Axes, what: str, origin: Provenance) -> Any:
    """Put a dict or Series in the split's order by its ids, which may include other examples."""
    by_position = f"{fold_order_note(origin)}If the values are in the order of the examples, pass .to_numpy()"
    counting = np.arange(axes.shape[0])
    if isinstance(given, Mapping):
        given, by_position = pd.Series(list(given.values()), list(given), object), ""
        ids = counting if axes.example_ids is None else axes.example_ids
    elif not isinstance(given, pd.Series):
        return given
    elif axes.example_ids is None:
        if given.index.equals(pd.RangeIndex(len(given))):
            if fold_order_note(origin):
                warn(f"{what} is taken by position, since the examples have no ids. {by_position}.")
            return given
        raise ValueError(
            f"{what} has an index of its own, but the examples have no ids to match it with. {by_position}; "
            "if the index gives row numbers, use .sort_index()."
        )
    else:
        ids = axes.example_ids
        is_default = isinstance(given.index, pd.RangeIndex) and given.index.name is None
        if is_default and given.index.equals(pd.RangeIndex(len(given))):
            if np.array_equal(ids.astype(str), counting.astype(str)):
                return given
            raise ValueError(
                f"{what} has the default index 0, 1, 2, ..., which need not be the examples' ids. To match "
                f"by id, take it from table.set_index({origin.get(ID_NAME, 'id')!r}), or name the index if "
                f"it holds the ids. {by_position}."
            )
    keys = typed_array(given.index.to_flat_index(), f"The index of {what[0].lower()}{what[1:]}")
    advice = "Give a value for each example's id."
    if by_position:
        advice += advice_for(python=f" {by_position}.", command="")
    return given.iloc[rows_by_id(ids, keys, f"The ids of {what[0].lower()}{what[1:]}", advice)]


# Reading example columns from a file.

_WHOLE = re.compile(r"(0|-?[1-9][0-9]{0,14})(\.0)?")
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]{0,14})([.,][0-9]+([eE][-+]?[0-9]+)?|[eE]-[0-9]+)?")
_THOUSANDS = re.compile(r"[0-9]{1,3}|[1-9][0-9]{0,2},[0-9]{3}")


def has_column(contents: Any, column: Column) -> bool:
    """Return whether a table or a dict of arrays has a column. Every table is taken to have any position."""
    if isinstance(contents, pd.DataFrame) and is_position(column):
        return True
    wanted, *present = (str(name).rpartition("/")[2].lower() for name in (column, *contents))
    return wanted in present


def is_position(column: Column) -> bool:
    return str(column).lstrip("-").isdigit()


def table_columns(table: Table, layout: FileLayout) -> tuple[tuple[ExampleColumn, ...], set[int]]:
    """Return the example columns that the options name in a table, and their positions."""
    found, places = [], set()
    for role, column in layout.column_options:
        places.add(at := table.position(column))
        heading = table.heading(at)
        if str(column).lower() == heading.lower():  # "Site" and "site" in two files become one column.
            heading = str(column)
        found.append(ExampleColumn(role, heading, table.cells(at), table.where))
    return tuple(found), places


def array_column(role: str | None, key: str, values: np.ndarray, file: object) -> ExampleColumn:
    """Return an array from a file as an example column."""
    if values.shape[1:] not in ((), (1,)):
        raise ValueError(f"{key!r} in {file} has shape {values.shape}. Give one value for each example.")
    return ExampleColumn(role, key.rpartition("/")[2], pd.Series(values.ravel()), str(file))


def take_rows(extra_columns: tuple[ExampleColumn, ...], rows: Any) -> tuple[ExampleColumn, ...]:
    """Select the same rows of each example column."""
    return tuple(replace(each, cells=each.cells.iloc[rows]) for each in extra_columns)


def as_columns(column: ExampleColumn) -> dict[str, np.ndarray]:
    """Return a column's typed values under its special role, and under its heading if that is allowed."""
    role, heading = column.role, column.heading
    values = typed_array(column.cells, f"The column {heading!r} of {column.file}")
    if values.dtype.kind == "U":
        values = _parse_text(values, column)
    keeps_heading = role is None or (is_column_name(heading) and heading not in SPECIAL_COLUMNS)
    return ({role: values} if role else {}) | ({heading: values} if keeps_heading else {})


def _parse_text(cells: np.ndarray, column: ExampleColumn) -> np.ndarray:
    """Convert text to numbers or booleans if that loses nothing. "007" and "1.10" may be names."""
    texts, places = np.unique(cells, return_inverse=True)
    absent = np.isin(texts, ("", *MISSING))
    known, numbers = texts[~absent].tolist(), np.where(absent, np.nan, as_numbers(texts))
    what = f"The column {column.heading!r} of {column.file}"
    if not known:
        return np.full(len(cells), "")
    if all(map(_WHOLE.fullmatch, known)):
        return (numbers if absent.any() else numbers.astype(np.int64))[places]
    if column.role in (GROUPS, OWN_FOLDS):
        if marks := [text for text in texts[absent].tolist() if text]:
            if not np.isnan(numbers[~absent]).any():
                return np.where(absent, "", texts)[places]
            warn(f"{what} has {marks[0]!r}, which was taken for a name. If it marks a gap, fill the gap in.")
        return cells
    if all(map(_THOUSANDS.fullmatch, known)) and len({"," in text for text in known}) == 2:
        if column.role != SAMPLE_WEIGHT:
            return cells
        raise ValueError(
            f"{what} has {next(text for text in known if ',' in text)!r}, where the comma could mark "
            f"thousands or decimals. Save the {option('weight_column')} with no commas."
        )
    if column.role == SAMPLE_WEIGHT and not np.isnan(numbers[~absent]).any():
        return numbers[places]
    if all(map(_DECIMAL.fullmatch, known)) and len(set(numbers[~absent])) == len(known):
        return numbers[places]
    if not absent.any() and {text.lower() for text in known} <= {"true", "false"}:
        return np.strings.lower(cells) == "true"
    return cells


def divided_groups_note(columns: Mapping[str, np.ndarray], split: str) -> str:
    """Return a message if the folds split a group, or else "". Annotating warns, and a fit refuses."""
    if GROUPS not in columns or OWN_FOLDS not in columns:
        return ""
    n_folds = pd.Series(columns[OWN_FOLDS]).groupby(columns[GROUPS]).nunique()
    if not len(cut := n_folds.index[n_folds > 1]):
        return ""
    return (
        f"The folds of split {split!r} cut through {counted(len(cut), 'group')}, such as {str(cut[0])!r}. "
        "Scores from such folds are too optimistic, so a fit refuses to use them. Give folds that keep each "
        "group together, or use the groups themselves as folds."
    )
