"""The columns of a file that describe examples: finding them, and reading their cells."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import option, warn
from ensemble_diag.store.readers.example_columns import is_column_name, typed
from ensemble_diag.store.readers.layout import Column, FileLayout
from ensemble_diag.store.readers.tables.columns import MISSING, Table, as_numbers
from ensemble_diag.store.records import GROUPS, OWN_FOLDS, SAMPLE_WEIGHT, SPECIAL_COLUMNS, Description

_WHOLE = re.compile(r"(0|-?[1-9][0-9]{0,14})(\.0)?")
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]{0,14})([.,][0-9]+([eE][-+]?[0-9]+)?|[eE]-[0-9]+)?")
_THOUSANDS = re.compile(r"[0-9]{1,3}|[1-9][0-9]{0,2},[0-9]{3}")


def has_column(contents: Any, column: Column) -> bool:
    """Whether a table or a container of arrays has it. A position is in every table."""
    if isinstance(contents, pd.DataFrame) and is_position(column):
        return True
    wanted, *present = (str(name).rpartition("/")[2].lower() for name in (column, *contents))
    return wanted in present


def is_position(column: Column) -> bool:
    return str(column).lstrip("-").isdigit()


def of_table(table: Table, layout: FileLayout) -> tuple[tuple[Description, ...], set[int]]:
    """The columns that the options name, and their positions."""
    found, places = [], set()
    for role, column in layout.describing:
        places.add(at := table.position(column))
        heading = table.names[at] if table.has_header else f"column_{at}"
        if str(column).lower() == heading.lower():  # so that files with "Site" and "site" make one column
            heading = str(column)
        found.append(Description(role, heading, table.cells(at), table.where))
    return tuple(found), places


def of_array(role: str | None, key: str, values: np.ndarray, file: object) -> Description:
    if values.shape[1:] not in ((), (1,)):
        raise ValueError(f"{key!r} in {file} has shape {values.shape}. Give one value for each example.")
    return Description(role, key.rpartition("/")[2], pd.Series(values.ravel()), str(file))


def rows_of(descriptions: tuple[Description, ...], rows: Any) -> tuple[Description, ...]:
    return tuple(replace(each, cells=each.cells.iloc[rows]) for each in descriptions)


def as_columns(description: Description) -> dict[str, np.ndarray]:
    """The values under their role, and under their own heading if a column can have that name."""
    role, heading = description.role, description.heading
    values = typed(description.cells, f"The column {heading!r} of {description.file}")
    if values.dtype.kind == "U":
        values = _parsed(values, description)
    keeps_heading = role is None or (is_column_name(heading) and heading not in SPECIAL_COLUMNS)
    return ({role: values} if role else {}) | ({heading: values} if keeps_heading else {})


def _parsed(cells: np.ndarray, column: Description) -> np.ndarray:
    """Text as numbers or booleans, where that loses nothing: "007" and "1.10" may be names."""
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
