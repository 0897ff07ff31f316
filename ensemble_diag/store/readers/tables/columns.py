"""A table's columns: finding them by name or position, and reading their cells."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from ensemble_diag._messages import listing, option, suggestion
from ensemble_diag.scores.arrays import is_whole
from ensemble_diag.scores.reading import SUM_TOLERANCE
from ensemble_diag.store.readers.layout import (
    ID_NAMES,
    LABEL_NAMES,
    ROW_NUMBER_NAMES,
    Column,
    describing_options,
    plain,
)
from ensemble_diag.store.readers.tables.frames import cell_array, only_counts

Found = TypeVar("Found")

MISSING = ("NA", "N/A", "n/a", "#N/A", "nan", "NaN", "None", "null", "NULL", "?", "-")
_ROW_NUMBERS = (*ROW_NUMBER_NAMES, "index_level_0")  # the last is pandas' index in an Arrow table
_OTHER_ID = re.compile(
    r"(?!(class|label|target|fold|pred\w*|model|run|batch|seed|split)_?id$)\w+_id"
    r"|filename|file_name|file|path|image|image_name"
)


class Table:
    """A DataFrame whose columns go by position, since a header may repeat a name or be absent."""

    def __init__(self, frame: pd.DataFrame, where: str) -> None:
        if frame.empty:
            raise ValueError(f"{where} is empty: its shape is {frame.shape}. Give a row for each example.")
        self.frame, self.where = frame, where
        self.has_header = not frame.attrs.get("headerless")
        self.names = [str(name) for name in frame.columns]
        self.plain = [plain(name) for name in self.names]
        self.values = np.full(frame.shape, np.nan, order="F")  # NaN where a cell is no number
        numeric = np.array([dtype.kind in "fiub" for dtype in frame.dtypes])
        self.values[:, numeric] = frame.loc[:, numeric].to_numpy(np.float64, na_value=np.nan)
        for at in np.flatnonzero(~numeric).tolist():
            self.values[:, at] = as_numbers(self.cells(at))
            numeric[at] = (np.isnan(self.values[:, at]) == self.cells(at).isna()).all()
        self.numeric = numeric
        self.fractional = numeric & (~is_whole(self.values) & ~np.isnan(self.values)).any(axis=0)

    def cells(self, at: int) -> pd.Series:
        return self.frame.iloc[:, at]

    def has_decimals(self, at: int) -> bool:
        """Whether a column is written as scores are, such as 0.0, even if its numbers are whole."""
        cells = self.cells(at)
        return bool(self.numeric[at] and (cells.dtype.kind == "f" or re.search("[.,]", str(cells.iloc[0]))))

    def position(self, column: Column) -> int:
        """Text is a name if a column has it, in any letter case. Otherwise a number counts from 0."""
        if isinstance(column, str):
            for spell in (str, str.lower):
                if found := [at for at, name in enumerate(self.names) if spell(name) == spell(column)]:
                    return found[0]
        if re.fullmatch(r"-?\d+", str(column)) and -len(self.names) <= int(column) < len(self.names):
            return int(column) % len(self.names)
        advice = (
            suggestion(column, self.names) if self.has_header else f"They are 0 to {len(self.names) - 1}."
        )
        raise ValueError(f"{self.where} has no column {column!r}. {advice}")

    def positions(self, columns: Column | Iterable[Column] | slice) -> list[int]:
        """Several columns. Text may hold commas, a range such as "11-20", or a * as in "prob_*"."""
        if isinstance(columns, slice):
            return list(range(len(self.names))[columns])
        known: dict[Column, int] = {name: at for at, name in reversed(list(enumerate(self.names)))}
        if isinstance(columns, str) and columns not in known:
            columns = [name for part in columns.split(",") for name in self._expanded(part.strip())]
            if not set(columns) <= set(known) and all(str(name).isdigit() for name in columns):
                columns = [int(name) for name in columns]
        listed = [columns] if isinstance(columns, str) or not isinstance(columns, Iterable) else columns
        return [known[column] if column in known else self.position(column) for column in listed]

    def _expanded(self, part: str) -> list[str]:
        if (ends := re.fullmatch(r"(\d+)-(\d+)", part)) and part not in self.names:
            last = min(int(ends[2]), int(ends[1]) + len(self.names))
            return [str(number) for number in range(int(ends[1]), last + 1)] or [part]
        return ("*" in part and [name for name in self.names if fnmatchcase(name, part)]) or [part]

    def named(self, names: Iterable[str]) -> list[int]:
        """The columns with one of these names, whatever they hold."""
        wanted = set(names)
        return [at for at, name in enumerate(self.plain) if name in wanted]

    def label_columns(self) -> list[int]:
        """One that holds fractions is a class, whatever its name, unless the fractions head the others."""
        letters = {"x", "z"} <= set(self.plain)  # then "y" is one of them
        found = self.named(name for name in LABEL_NAMES if not (letters and name == "y"))
        return [at for at in found if not self.fractional[at] or self.cells(at).isin(self.names).all()]

    def id_columns(self) -> list[list[int]]:
        """The columns that may hold ids, in ranks from the most likely to the least."""
        ranks = (ID_NAMES, filter(_OTHER_ID.fullmatch, self.plain), _ROW_NUMBERS)
        return [[at for at in self.named(names) if not self._could_be_class(at)] for names in ranks]

    def _could_be_class(self, at: int) -> bool:
        """Ids may look like fractions, but "id" is also the code of a language."""
        if not self.fractional[at]:
            return False
        values = self.values[:, at]
        mostly = np.mean(np.isfinite(values) & ~is_whole(values)) > 0.5
        return bool(look_computed(values) or np.nanmax(values) <= 1 + SUM_TOLERANCE or (at > 0 and mostly))

    def filled(self, at: int) -> np.ndarray:
        """A column of labels or ids."""
        if (blank := self.cells(at).isna().to_numpy()).any():
            raise ValueError(
                f"{self.where} has an empty cell in {self.show([at])}, row {blank.argmax():,} (counted from "
                "0). Fill it in, or leave the row out."
            )
        return cell_array(self.cells(at))

    def ids(self, at: int | None) -> pd.Index | None:
        """A column's ids, or else the index's unless it only counts the rows, under their heading."""
        if at is None:
            index = self.frame.index
            return None if only_counts(index) else index if index.dtype.kind in "iuf" else index.map(str)
        ids = pd.Index(self.filled(at), name=self.names[at] if self.has_header else "")
        are_plain = ids.inferred_type == "string" and ids.str.fullmatch(r"0|-?[1-9][0-9]{0,17}").all()
        return ids.astype(np.int64) if are_plain else ids

    def matrix(self, positions: list[int]) -> np.ndarray:
        values = self.values[:, positions]
        if (faults := np.isnan(values)).any():
            column = faults.any(axis=0).argmax()
            at, row = positions[column], faults[:, column].argmax()
            cell = self.frame.iloc[row, at]
            raise ValueError(
                f"{self.where} has {'NaN or an empty cell' if pd.isna(cell) is True else repr(cell)} in "
                f"{self.show([at])}, row {row:,} (counted from 0), where a score should be. Mend that row, "
                f"or name the scores with {option('score_columns')}, and any labels and ids with "
                f"{option('label_column')} and {option('id_column')}. {describing_options()}"
            )
        return values

    def show(self, positions: list[int]) -> str:
        shown = listing(self.names[at] for at in positions) if self.has_header else ranges(positions)
        return f"column {shown}" if len(positions) == 1 else f"columns {shown}"


def has_role(heading: str) -> bool:
    """Whether a column of this name may hold ids or labels."""
    name = plain(heading)
    return name in (*ID_NAMES, *_ROW_NUMBERS, *LABEL_NAMES) or bool(_OTHER_ID.fullmatch(name))


def look_computed(values: np.ndarray) -> np.ndarray:
    """Which columns have numbers that nobody would choose as ids."""
    small = np.nan_to_num(values).clip(-1, 100)
    return np.any((small < 0) | (small != small.round(3)), axis=0)


def only(found: Sequence[Found], what: str, places: str, advice: str) -> Found | None:
    """What was found for a role, if anything. Several are an error."""
    if len(found) > 1:
        raise ValueError(f"{what} could be in {places}. {advice}")
    return found[0] if found else None


def ranges(positions: list[int]) -> str:
    """Positions as `score_columns=` takes them: "0-9,20"."""
    runs = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs if len(run))


def as_numbers(cells: Any) -> np.ndarray:
    """Cells as numbers, with a decimal point or comma, and NaN for the others."""
    return np.array([_number(cell) for cell in cells.tolist()])


def _number(cell: Any) -> float:
    try:
        return float(cell.replace(",", ".") if isinstance(cell, str) else cell)
    except (ValueError, TypeError, OverflowError):
        return np.nan
