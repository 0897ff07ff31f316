"""A table's columns: finding them by name or position, and reading their cells."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from ensemble_diag._messages import listing, option, suggestion
from ensemble_diag.readers.layout import (
    ID_NAMES,
    ID_ROLES,
    LABEL_NAMES,
    SCORE_NAMES,
    Column,
    describing_options,
    plain,
    role_of,
)
from ensemble_diag.records import ID_NAME, UNSCORED, Predictions
from ensemble_diag.scores.arrays import as_array, is_whole
from ensemble_diag.scores.conversion import SUM_TOLERANCE

Found = TypeVar("Found")

MISSING = ("NA", "N/A", "n/a", "#N/A", "nan", "NaN", "None", "null", "NULL", "?", "-")


class Table:
    """A DataFrame whose columns go by position, since a header may repeat a name or be absent."""

    def __init__(self, frame: pd.DataFrame, where: str) -> None:
        if frame.empty:
            raise ValueError(f"{where} is empty: its shape is {frame.shape}. Give a row for each example.")
        self.frame, self.where = frame, where
        self.has_header = not frame.attrs.get("headerless")
        self.names = [str(name) for name in frame.columns]
        self.plain = [plain(name) for name in self.names]
        self.roles = [role_of(name) for name in self.names]
        for at in (at for at, name in enumerate(self.plain) if name == "id"):
            if re.fullmatch(r"Fold\d+", str(frame.iloc[0, at])):  # as tidymodels writes its folds
                self.roles[at] = "fold"
        self.values = np.full(frame.shape, np.nan, order="F")  # NaN where a cell is no number
        numeric = np.array([dtype.kind in "fiub" for dtype in frame.dtypes])
        self.values[:, numeric] = frame.loc[:, numeric].to_numpy(np.float64, na_value=np.nan)
        for at in np.flatnonzero(~numeric).tolist():
            if not self.holds_lists(at):
                codes, distinct = pd.factorize(self.cells(at))  # an empty cell has the code -1
                numbers = as_numbers(distinct)
                self.values[:, at], numeric[at] = (
                    np.append(numbers, np.nan)[codes],
                    not np.isnan(numbers).any(),
                )
        self.numeric = numeric
        self.fractional = numeric & _have_fractions(self.values[:100])
        unsure = numeric & ~self.fractional & [dtype.kind not in "iub" for dtype in frame.dtypes]
        self.fractional[unsure] = _have_fractions(self.values[:, unsure])

    def of_rows(self, rows: np.ndarray, where: str) -> "Table":
        frame = self.frame.iloc[rows]
        return Table(frame.reset_index(drop=True) if only_counts(self.frame.index) else frame, where)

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

    def with_role(self, *roles: str) -> list[int]:
        """Return the columns whose headings imply these roles. A column of fractions may be a class."""
        found = (at for role in roles for at, own in enumerate(self.roles) if own == role)
        return [at for at in found if not self.fractional[at]]

    def label_columns(self) -> list[int]:
        """One that holds fractions is a class, whatever its name, unless the fractions head the others."""
        letters = {"x", "z"} <= set(self.plain)  # then "y" is one of them
        found = self.named(name for name in LABEL_NAMES if not (letters and name == "y"))
        return [at for at in found if not self.fractional[at] or self.cells(at).isin(self.names).all()]

    def id_columns(self) -> list[list[int]]:
        """The columns that may hold ids, in ranks from the most likely to the least."""
        headed = [at for at, name in enumerate(self.plain) if name or at == 0 or self.plain.count("") == 1]
        ranks = ([at for at in headed if self.roles[at] == role] for role in ID_ROLES)
        return [[at for at in rank if not self._could_be_class(at)] for rank in ranks]

    def _could_be_class(self, at: int) -> bool:
        """Ids may look like fractions, but "id" is also the code of a language."""
        if not self.fractional[at]:
            return False
        values = self.values[:, at]
        mostly = np.mean(np.isfinite(values) & ~is_whole(values)) > 0.5
        return bool(look_computed(values) or np.nanmax(values) <= 1 + SUM_TOLERANCE or (at > 0 and mostly))

    def check_filled(self, at: int, optional: np.ndarray | bool = False) -> None:
        if (blank := self.cells(at).isna().to_numpy() & ~np.asarray(optional)).any():
            raise ValueError(
                f"{self.where} has an empty cell in {self.show([at])}, row {blank.argmax():,} (counted from "
                "0). Fill it in, or leave the row out."
            )

    def unlabelled_rows(self, label: int, split: int | None) -> np.ndarray:
        """Mark the rows of the splits that have no labels at all, as a competition's test set has none."""
        labelled = self.cells(label).notna().to_numpy()
        if split is None or labelled.all():
            return np.zeros(len(labelled), bool)
        return ~self.cells(split).isin(self.cells(split)[labelled].unique()).to_numpy()

    def filled(self, at: int, optional: np.ndarray | bool = False) -> np.ndarray:
        """Return a column of labels. Only the `optional` rows may be empty; their values are arbitrary."""
        self.check_filled(at, optional)
        cells = self.cells(at)
        if self.holds_lists(at):
            return cell_array(cells)
        codes, distinct = pd.factorize(cells)
        return cell_array(pd.Series(distinct))[codes]

    def ids(self, at: int | None) -> pd.Index | None:
        """A column's ids, or else the index's unless it only counts the rows, under their heading."""
        if at is None:
            index = self.frame.index
            return None if only_counts(index) else index if index.dtype.kind in "iuf" else index.map(str)
        self.check_filled(at)
        name = self.names[at] if self.has_header else ""
        if self.cells(at).dtype == np.int64:
            return pd.Index(self.cells(at).to_numpy(), name=name)
        codes, distinct = pd.factorize(self.cells(at))
        ids = pd.Index(cell_array(pd.Series(distinct)), name=name)
        are_plain = ids.inferred_type == "string" and ids.str.fullmatch(r"0|-?[1-9][0-9]{0,17}").all()
        return (ids.astype(np.int64) if are_plain else ids)[codes]

    def holds_lists(self, at: int) -> bool:
        cells = self.cells(at)
        return cells.dtype == object and not pd.api.types.is_hashable(cells.iloc[cells.notna().argmax()])

    def lists(self, at: int, rows: int | None = None) -> list[Any] | None:
        """Return a column's lists of numbers, perhaps written as "[0.6, -0.7]", or None if it has none."""
        cells = self.cells(at).iloc[:rows]
        if self.holds_lists(at):
            if not _are_numbers(cells.iloc[cells.notna().argmax()]):
                return None
            self.check_filled(at)
            return cells.tolist()
        if not _are_numbers(_parsed_list(cells.iloc[0])):
            return None
        lists = [_parsed_list(cell) for cell in cells.tolist()]
        if (row := next((row for row, each in enumerate(lists) if not _are_numbers(each)), None)) is not None:
            raise ValueError(
                f"{self.where} has {str(cells.iloc[row])[:60]!r} in {self.show([at])}, row {row:,} (counted "
                "from 0), where a list of scores should be. Fix that row."
            )
        return lists

    def matrix(self, positions: list[int]) -> np.ndarray:
        values = self.values[:, positions]
        if (faults := np.isnan(values)).any():
            column = faults.any(axis=0).argmax()
            at, row = positions[column], faults[:, column].argmax()
            cell = self.frame.iloc[row, at]
            raise ValueError(
                f"{self.where} has {'NaN or an empty cell' if pd.isna(cell) is True else repr(cell)} in "
                f"{self.show([at])}, row {row:,} (counted from 0), where a score should be. Fix that row, "
                f"or name the scores with {option('score_columns')}, and any labels and ids with "
                f"{option('label_column')} and {option('id_column')}. {describing_options()}"
            )
        return values

    def show(self, positions: list[int]) -> str:
        shown = listing(self.names[at] for at in positions) if self.has_header else ranges(positions)
        return f"column {shown}" if len(positions) == 1 else f"columns {shown}"


def _have_fractions(values: np.ndarray) -> np.ndarray:
    return np.asarray((~is_whole(values) & ~np.isnan(values)).any(axis=0))


def _parsed_list(cell: Any) -> list[float]:
    """Read a list as Python, NumPy or torch prints it. Anything that is no number becomes NaN."""
    inside = re.fullmatch(r"(?:\w+\()?\[([^][]*)\][^][]*", str(cell))
    return list(map(_number, re.findall(r"[^\s,()]+", re.sub(r"np\.\w+", "", inside[1])))) if inside else []


def _are_numbers(cell: Any) -> bool:
    values = np.asarray(cell if np.ndim(cell[:1] if isinstance(cell, list) else cell) == 1 else [])
    return values.size > 0 and values.dtype.kind in "fi" and not np.isnan(values).any()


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


# Any library's table as pandas', and what its index says of the rows.


def as_table(given: Any) -> pd.DataFrame | None:
    """Convert a table of any library, or a list of records, to a DataFrame. Return None for anything else."""
    table = in_pandas(given)
    return table if isinstance(table, pd.DataFrame) else None


def in_pandas(given: Any) -> Any:
    """Convert a table, a column or a list of records to pandas, and return anything else as it is."""
    if given is None or isinstance(given, pd.DataFrame | pd.Series | np.ndarray):
        return given
    if are_records(given):
        table = pd.json_normalize([{str(key): _cell(cell) for key, cell in row.items()} for row in given])
        orders = {tuple(row) for row in given if row.keys() == given[0].keys()}
        return table.sort_index(axis=1) if len(orders) > 1 else table  # no one row may decide the order
    if type(given).__module__.startswith("pyarrow") and hasattr(given, "to_pandas"):
        return given.to_pandas(integer_object_nulls=True)  # floats would round large integers
    found = nw.from_native(given, allow_series=True, pass_through=True)
    if isinstance(found, nw.LazyFrame):
        raise ValueError(
            f"A {type(given).__name__} is a lazy table, whose rows are not computed yet. "
            "Compute them first, as with .collect() in polars, and pass the result."
        )
    if isinstance(found, nw.DataFrame):
        return pd.DataFrame({column.name: in_pandas(column) for column in found.iter_columns()})
    if not isinstance(found, nw.Series):
        return given
    if isinstance(found.dtype, nw.Enum):
        values = pd.Categorical(found.to_list(), found.dtype.categories, ordered=True)
    elif found.dtype.is_integer() and found.null_count():
        values = np.array(found.to_list(), object)
    else:
        values = found.to_numpy()  # polars' own to_pandas needs pyarrow
    return pd.Series(list(values) if values.ndim > 1 else values, name=found.name or None)


def are_records(given: Any) -> bool:
    """Return whether this is a list with a dict for each example, rather than for each batch."""
    if not isinstance(given, list | tuple) or not given or not all(isinstance(x, Mapping) for x in given):
        return False
    named = [np.array(_cell(cell), object) for key, cell in given[0].items() if plain(key) in SCORE_NAMES]
    if any(getattr(cell, "ndim", 0) > 1 for cell in named or given[0].values()):
        return False
    keys = [key for key in given[0] if plain(key) in (*LABEL_NAMES, *ID_NAMES)]
    cells = (_cell(row.get(key)) for key in keys for row in given)
    return not any(isinstance(cell, list) and np.count_nonzero(cell) != 1 for cell in cells)  # not one-hot


def _cell(value: Any) -> Any:
    """Convert an array or a tensor to Python values, and unpack a list that holds only one."""
    value = value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, tuple) else value
    return _cell(value[0]) if isinstance(value, list) and len(value) == 1 else value


def id_name(ids: Any) -> dict[str, str]:
    """The provenance that records the heading of some ids, unless it is only pandas' mark for none."""
    name = getattr(ids, "name", None)
    return {} if name in (None, "", "Unnamed: 0", "__index_level_0__") else {ID_NAME: str(name)}


def cell_array(cells: pd.DataFrame | pd.Series) -> np.ndarray:
    """Cells in the type that their values call for. Lists of different lengths stay objects."""
    try:
        return np.array(cells.to_numpy(dtype=object).tolist())
    except ValueError:
        return cells.to_numpy()


def only_counts(index: pd.Index) -> bool:
    """Whether this is pandas' default index, which identifies nothing."""
    return bool(index.name is None and index.equals(pd.RangeIndex(len(index))))


def with_ids(given: Predictions) -> Predictions:
    """Labels that are indexed by the example ids go by id. The heading of the ids is noted."""
    if given.example_ids is None:
        return given
    named = id_name(given.example_ids)
    if isinstance(labels := given.labels, pd.DataFrame | pd.Series) and not only_counts(labels.index):
        given = labels_along(given, given.example_ids)
        named = named or (id_name(labels.index) if given.labels is not labels else {})
    return replace(given, provenance=named | given.provenance)


def index_ids(table: Any) -> np.ndarray | None:
    """The index of a pandas object as example ids, unless it only counts the rows or repeats itself."""
    if not isinstance(table, pd.DataFrame | pd.Series) or table.index.equals(pd.RangeIndex(len(table))):
        return None
    index = table.index
    return (index if index.dtype.kind in "iu" else index.map(str)).to_numpy() if index.is_unique else None


def labels_along(given: Predictions, ids: Any) -> Predictions:
    """With the labels in the order of `ids`, if their index holds each of those once. Otherwise as it is."""
    index = given.labels.index if isinstance(given.labels, pd.DataFrame | pd.Series) else None
    if index is None or not index.is_unique:
        return given
    wanted = as_array(ids.map(str) if isinstance(ids, pd.Index) else ids, "The example ids").astype(str)
    for known in (index.map(str), index.to_flat_index().astype(str)):  # they differ for dates
        if known.is_unique and (rows := known.get_indexer(wanted.ravel())).min(initial=0) >= 0:
            labels = cell_array(given.labels.iloc[rows])
            unscored = {UNSCORED: len(index) - len(rows)} if len(index) > len(rows) else {}
            return replace(given, labels=labels, provenance=given.provenance | unscored)
    return given
