"""A table's columns: finding them by name or position, and reading their cells."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import pandas as pd

from ensemble_diag._messages import listing, suggestion
from ensemble_diag.scores.arrays import is_whole
from ensemble_diag.store.objects import id_name
from ensemble_diag.store.readers.layout import ID_NAMES, LABEL_NAMES, ROW_NUMBER_NAMES, Column, plain

_FILE_NAMES = ("filename", "file_name", "file", "path", "image", "image_name")
_OTHER_ID = re.compile(r"(?!(class|label|target|fold|pred\w*|model|run|batch|seed|split)_?id$)\w+_id")


class Table:
    """A DataFrame whose columns go by position, since a header may repeat a name or be absent."""

    def __init__(self, frame: pd.DataFrame, where: str) -> None:
        if frame.empty:
            raise ValueError(f"{where} is empty: its shape is {frame.shape}.")
        self.frame, self.where = frame, where
        self.has_header = not frame.attrs.get("headerless")
        self.names = [str(name) for name in frame.columns]
        self.cells = [values for _, values in frame.items()]
        self.numbers = [_numbers(values) for values in self.cells]
        self.fractional = [values is not None and _has_fractions(values) for values in self.numbers]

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
        if isinstance(columns, str) and columns not in self.names:
            columns = [name for part in columns.split(",") for name in self._expanded(part.strip())]
            if not set(columns) <= set(self.names) and all(str(name).isdigit() for name in columns):
                columns = [int(name) for name in columns]
        listed = [columns] if isinstance(columns, str) or not isinstance(columns, Iterable) else columns
        return [self.position(column) for column in listed]

    def _expanded(self, part: str) -> list[str]:
        if part not in self.names and (ends := re.fullmatch(r"(\d+)-(\d+)", part)):
            last = min(int(ends[2]), int(ends[1]) + len(self.names))
            return [str(number) for number in range(int(ends[1]), last + 1)] or [part]
        return [name for name in self.names if "*" in part and fnmatchcase(name, part)] or [part]

    def named(self, names: Iterable[str]) -> list[int]:
        """The columns with one of these names. One that holds fractions is a class, whatever its name."""
        wanted = set(names)
        return [at for at, name in enumerate(self.names) if plain(name) in wanted and not self.fractional[at]]

    def label_columns(self) -> list[int]:
        letters = {"x", "z"} <= set(map(plain, self.names))  # then "y" is one of them
        return self.named(name for name in LABEL_NAMES if not (letters and name == "y"))

    def id_columns(self) -> list[list[int]]:
        """The columns that may hold ids, in ranks from the most likely to the least."""
        others = [name for name in map(plain, self.names) if _OTHER_ID.fullmatch(name)]
        return [self.named(names) for names in (ID_NAMES, (*others, *_FILE_NAMES), ROW_NUMBER_NAMES)]

    def choose(self, chosen: Column | None, found: list[int], role: str, option: str) -> int | None:
        if chosen is not None:
            return None if chosen == "" else self.position(chosen)
        if len(found) > 1:
            raise ValueError(
                f"The {role} of {self.where} could be in {self.show(found)}. Choose with {option}=."
            )
        return next(iter(found), None)

    def filled(self, at: int) -> np.ndarray:
        """A column of labels or ids."""
        if (blank := self.cells[at].isna().to_numpy()).any():
            raise ValueError(
                f"{self.where} has an empty cell in {self.show([at])}, row {blank.argmax():,} (counted from "
                "0). Fill it in, or leave the row out."
            )
        return np.array(self.cells[at].tolist())

    def ids(self, at: int | None) -> np.ndarray | None:
        """A column's ids, or else the index's unless it only counts the rows."""
        if at is not None:
            ids = self.filled(at)
            canonical = ids.dtype.kind == "U" and pd.Series(ids).str.fullmatch(r"0|-?[1-9][0-9]{0,17}").all()
            return ids.astype(np.int64) if canonical else ids
        index = self.frame.index
        if only_counts(index):
            return None
        return index.to_numpy() if index.dtype.kind in "iuf" else np.array([str(each) for each in index])

    def id_name(self, at: int | None) -> dict[str, str]:
        """The provenance that records the heading of `ids(at)`."""
        return id_name(self.frame.index if at is None else self.cells[at]) if self.has_header else {}

    def matrix(self, positions: list[int]) -> np.ndarray:
        columns: list[Any] = [self.numbers[at] for at in positions]
        for at, values in zip(positions, columns, strict=True):
            if values is None or np.isnan(values).any():
                row = int(pd.to_numeric(self.cells[at], errors="coerce").isna().to_numpy().argmax())
                cell = self.cells[at].iloc[row]
                raise ValueError(
                    f"{self.where} has {'NaN or an empty cell' if pd.isna(cell) else repr(cell)} in "
                    f"{self.show([at])}, row {row:,} (counted from 0), where a score should be. "
                    "Mend that row, or name the columns of scores with score_columns=."
                )
        return np.column_stack(columns)

    def show(self, positions: list[int]) -> str:
        noun = "column" if len(positions) == 1 else "columns"
        return (
            f"{noun} {listing(self.names[at] for at in positions) if self.has_header else ranges(positions)}"
        )


def only_counts(index: pd.Index) -> bool:
    """Whether this is pandas' default index, which identifies nothing."""
    return bool(index.name is None and index.equals(pd.RangeIndex(len(index))))


def ranges(positions: list[int]) -> str:
    """Positions as `score_columns=` takes them: "0-9,20"."""
    runs = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _numbers(cells: pd.Series) -> np.ndarray | None:
    if cells.dtype.kind in "mM":
        return None
    try:
        return cells.to_numpy(dtype=np.float64, na_value=np.nan)
    except (ValueError, TypeError):
        return None


def _has_fractions(values: np.ndarray) -> bool:
    return bool((~is_whole(values) & ~np.isnan(values)).any())
